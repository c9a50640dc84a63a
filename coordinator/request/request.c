#include "coordinator/request/request.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "coordinator/request/seeds.h"
#include "coordinator/request/sequence.h"
#include "coordinator/scheduler/scheduler.h"
#include "text/utf8.h"

typedef enum {
    COUNT,
    SAMPLER_COUNT,
    CHOICES,
    CHOICE_INDEX,
    ALTERNATIVES,
    TRUNCATION,
    BUDGET,
    SIDE,
    NUMBER,
    BOOLEAN,
    OPTIONAL_BOOLEAN,
    INTEGER,
    SEED,
    STOPS,
    STOP_IDS,
    LOGPROB_IDS,
    OUTPUT_PREFIX,
    BIASES,
    SALT,
    OBJECT,
    RESPONSE_FORMAT,
    STRUCTURED_OUTPUTS,
    ALLOWED_IDS,
    BAD_WORDS,
    TOOLS,
    TOOL_CHOICE,
    EFFORT,
} kind;

typedef struct {
    lks_request_flag flag;
    kind kind;
    size_t offset; /* in lks_request, for the kinds that need one */
} field;

#define OWN(name, kind, value, help)                                                               \
    {                                                                                              \
        {#name, value, help}, kind, offsetof(lks_request, name)                                    \
    }
#define SAMPLING(name, kind, value, help)                                                          \
    {                                                                                              \
        {#name, value, help}, kind, offsetof(lks_request, sampling.name)                           \
    }
#define KIND_OF(type) _Generic((type)0, float : NUMBER, int32_t : SAMPLER_COUNT)
#define SAMPLER(type, name, neutral, low, high, value, help)                                       \
    {{#name, value, help}, KIND_OF(type), offsetof(lks_request, sampling.params.name)},

static const field fields[] = {
    SAMPLING(max_tokens, COUNT, "N", "most tokens to generate (default 256)"),
    SAMPLING(min_tokens, COUNT, "N", "tokens before anything may stop the output"),
    LKS_SAMPLER_FIELDS(SAMPLER) /* temperature, top_p and the rest */
    SAMPLING(logit_bias, BIASES, "JSON", "added to logits, as in '{\"13\": -100}'"),
    SAMPLING(seed, SEED, "N", "seed for sampling (default: random, and reported)"),
    OWN(n, CHOICES, "N", "choices for each prompt"),
    {{"choice_index", "N", "sample the first choice as choice N of a larger n would be"},
     CHOICE_INDEX,
     offsetof(lks_request, sampling.choice)},
    OWN(output_prefix, OUTPUT_PREFIX, "ID,...",
        "start the output with these tokens, and score them"),
    {{"stop", "TEXT", "stop at this text; may be repeated"}, STOPS, 0},
    SAMPLING(stop_token_ids, STOP_IDS, "ID,...", "stop at any of these tokens"),
    SAMPLING(ignore_eos, BOOLEAN, NULL, "go on past the model's end-of-text tokens"),
    {{"response_format", "JSON", "hold the output to JSON, as in '{\"type\": \"json_object\"}'"},
     RESPONSE_FORMAT,
     0},
    {{"structured_outputs", "JSON", "hold it to a schema, regex, choice or grammar"},
     STRUCTURED_OUTPUTS,
     0},
    {{"allowed_token_ids", "ID,...", "sample only these tokens"}, ALLOWED_IDS, 0},
    {{"bad_words", "TEXT", "never sample this word; may be repeated"}, BAD_WORDS, 0},
    OWN(include_stop_str_in_output, BOOLEAN, NULL, "keep the stop text in the output"),
    OWN(skip_special_tokens, BOOLEAN, NULL, "hide special tokens in the text (default)"),
    OWN(add_special_tokens, OPTIONAL_BOOLEAN, NULL,
        "let the tokenizer add BOS (default, except for a chat)"),
    OWN(truncate_prompt_tokens, TRUNCATION, "N", "keep N tokens of the prompt; -1: all that fit"),
    {{"truncation_side", "SIDE", "the end that is cut: left (default) or right"},
     SIDE,
     offsetof(lks_request, truncate_right)},
    OWN(echo, BOOLEAN, NULL, "put the prompt's text before the output"),
    OWN(add_generation_prompt, BOOLEAN, NULL, "end a chat with the start of a reply (default)"),
    OWN(continue_final_message, BOOLEAN, NULL, "go on with a chat's last message"),
    OWN(chat_template_kwargs, OBJECT, "JSON", "more variables for the chat template"),
    OWN(tools, TOOLS, "JSON", "a list of the functions that a chat's reply may call"),
    {{"tool_choice", "CHOICE", "auto (default), none, required, or JSON that names a function"},
     TOOL_CHOICE,
     offsetof(lks_request, tools)},
    OWN(parallel_tool_calls, BOOLEAN, NULL, "allow several calls in a reply (default)"),
    OWN(reasoning_effort, EFFORT, "LEVEL", "for the chat template: none, low, medium, high..."),
    OWN(thinking_token_budget, BUDGET, "N", "most tokens of reasoning; -1 sets no limit"),
    OWN(include_reasoning, BOOLEAN, NULL, "show the model's reasoning (default)"),
    SAMPLING(logprobs, ALTERNATIVES, "N", "report the N best tokens at each step"),
    SAMPLING(logprob_token_ids, LOGPROB_IDS, "ID,...", "report these tokens in place of the best"),
    SAMPLING(prompt_logprobs, ALTERNATIVES, "N", "score the prompt, with the N best tokens"),
    {{"return_routed_experts", NULL, "report the experts that each token took"},
     BOOLEAN,
     offsetof(lks_request, sampling.routed_experts)},
    {{"routed_experts_prompt_start", "N", "leave out those of the prompt's first N tokens"},
     COUNT,
     offsetof(lks_request, sampling.routes_start)},
    OWN(priority, INTEGER, "N", "lower runs first"),
    SAMPLING(cache_salt, SALT, "TEXT", "share cached prefixes only within this salt"),
};

bool lks_request_flag_at(size_t index, lks_request_flag *out)
{
    if (index >= LKS_COUNT(fields))
        return false;
    *out = fields[index].flag;
    return true;
}

static const field *find_field(const char *name)
{
    for (size_t i = 0; i < LKS_COUNT(fields); i++)
        if (strcmp(fields[i].flag.name, name) == 0)
            return &fields[i];
    return NULL;
}

static lks_status check_unread(const json_t *object, const char *name, const char *const *others,
                               int *n_ignored, lks_error *err)
{
    const char *names[LKS_COUNT(fields) + 1] = {0};

    for (size_t i = 0; i < LKS_COUNT(fields); i++)
        names[i] = fields[i].flag.name;
    return lks_request_check_unread(object, name, names, others, n_ignored, err);
}

static float as_float(const json_t *value)
{
    const double number = json_number_value(value);

    return (float)(fabs(number) > FLT_MAX ? copysign(INFINITY, number) : number);
}

static lks_status read_id_list(const char *name, const json_t *value, lks_token_list *ids,
                               lks_error *err)
{
    if (!json_is_array(value))
        return lks_wrong_value(name, "a list of token ids", value, err);
    ids->count = 0;
    return lks_read_ids(name, value, ids, err);
}

static lks_status read_id_array(const char *name, const json_t *value, const int32_t **array,
                                size_t *count, lks_error *err)
{
    lks_token_list ids = {0};
    const lks_status rc = read_id_list(name, value, &ids, err);

    free((void *)*array);
    *array = ids.items;
    *count = ids.count;
    return rc;
}

void lks_request_clear_stops(lks_request *request)
{
    while (request->stops.count > 0)
        free((void *)request->stops.items[--request->stops.count].text);
}

static lks_status read_stops(lks_request *request, const json_t *value, lks_error *err)
{
    const bool list = json_is_array(value);

    lks_request_clear_stops(request);
    for (size_t i = 0; i < (list ? json_array_size(value) : 1); i++) {
        const json_t *stop = list ? json_array_get(value, i) : value;
        const size_t size = json_string_length(stop);

        if (!json_is_string(stop))
            return lks_wrong_value("stop", "a string or a list of strings", value, err);
        LKS_PUSH(&request->stops,
                 (lks_stop_string){lks_memdup(json_string_value(stop), size), size});
    }
    return lks_stops_check(request->stops.items, request->stops.count, err);
}

static lks_status read_biases(lks_sampling *sampling, json_t *value, lks_error *err)
{
    lks_token_bias *biases;
    const char *key;
    json_t *bias;
    char *end;

    if (!json_is_object(value))
        return lks_wrong_value("logit_bias", "an object from token ids to numbers", value, err);
    free((void *)sampling->logit_bias);
    sampling->logit_bias = biases = lks_alloc(json_object_size(value), sizeof *biases);
    sampling->n_logit_bias = 0;
    json_object_foreach (value, key, bias) {
        const long long id = strtoll(key, &end, 10);

        if (end == key || *end || id < INT32_MIN || id > INT32_MAX)
            return lks_fail(err, LKS_EINVAL, "logit_bias has the key '%.40s', not a token id", key);
        if (!json_is_number(bias))
            return lks_wrong_value("each value of logit_bias", "a number", bias, err);
        biases[sampling->n_logit_bias++] = (lks_token_bias){(int32_t)id, as_float(bias)};
    }
    return LKS_OK;
}

static lks_status read_salt(lks_salt *salt, const json_t *value, lks_error *err)
{
    if (!json_is_string(value))
        return lks_wrong_value("cache_salt", "a string", value, err);
    free((void *)salt->data);
    salt->size = json_string_length(value);
    salt->data = lks_memdup(json_string_value(value), salt->size);
    return LKS_OK;
}

/* The upper limits are checked once the request is complete, but a message must have them here. */
static lks_status read_count(const lks_request *request, const field *f, const json_t *value,
                             int32_t *out, lks_error *err)
{
    const int least = f->kind == SAMPLER_COUNT ? (int)lks_sampler_find(f->flag.name)->low
                      : f->kind == TRUNCATION || f->kind == BUDGET ? -1
                                                                   : 0;
    int64_t count;
    char wanted[64];

    if (lks_as_integer(value, least, INT32_MAX, &count) && (count != 0 || f->kind != TRUNCATION)) {
        *out = (int32_t)count;
        return LKS_OK;
    }
    if (f->kind == CHOICES)
        snprintf(wanted, sizeof wanted, "an integer from 1 to %d", LKS_MAX_CHOICES);
    else if (f->kind == ALTERNATIVES)
        snprintf(wanted, sizeof wanted, "an integer from 0 to %d", request->max_logprobs);
    else if (f->kind == SAMPLER_COUNT || f->kind == BUDGET || f->kind == CHOICE_INDEX)
        snprintf(wanted, sizeof wanted, "an integer from %d to 2^31 - 1", least);
    else
        snprintf(wanted, sizeof wanted, "an integer from %s",
                 f->kind == TRUNCATION ? "1 to the context's length, or -1"
                                       : "0 to the context's length");
    return lks_wrong_value(f->flag.name, wanted, value, err);
}

static lks_status read_side(const char *name, const json_t *value, bool *right, lks_error *err)
{
    const lks_text side = {json_string_value(value), json_string_length(value)};

    *right = lks_text_is(side, "right");
    if (*right || lks_text_is(side, "left"))
        return LKS_OK;
    return lks_wrong_value(name, "\"left\" or \"right\"", value, err);
}

static lks_status read_field(lks_request *request, const field *f, json_t *value, lks_error *err)
{
    const char *name = f->flag.name;
    void *at = (char *)request + f->offset;
    int64_t integer;

    switch (f->kind) {
    case COUNT:
    case SAMPLER_COUNT:
    case CHOICES:
    case CHOICE_INDEX:
    case ALTERNATIVES:
    case TRUNCATION:
    case BUDGET:
        return read_count(request, f, value, at, err);
    case SIDE:
        return read_side(name, value, at, err);
    case INTEGER:
    case SEED:
        if (!lks_as_integer(value, INT64_MIN, INT64_MAX, &integer))
            return lks_wrong_value(name, "a signed 64-bit integer", value, err);
        memcpy(at, &integer, sizeof integer);
        if (f->kind == SEED)
            request->has_seed = integer != -1; /* As in vLLM. */
        break;
    case NUMBER:
        if (!json_is_number(value))
            return lks_wrong_value(name, "a number", value, err);
        *(float *)at = as_float(value);
        break;
    case BOOLEAN:
    case OPTIONAL_BOOLEAN:
        if (!json_is_boolean(value))
            return lks_wrong_value(name, "true or false", value, err);
        *(int8_t *)at = json_is_true(value);
        break;
    case OBJECT:
        if (!json_is_object(value))
            return lks_wrong_value(name, "an object", value, err);
        json_decref(*(json_t **)at);
        *(json_t **)at = json_incref(value);
        break;
    case RESPONSE_FORMAT:
        return lks_read_response_format(&request->constraint, value, err);
    case STRUCTURED_OUTPUTS:
        return lks_read_structured_outputs(&request->constraint, value, err);
    case ALLOWED_IDS:
        return lks_read_allowed_token_ids(&request->constraint, value, err);
    case BAD_WORDS:
        return lks_read_bad_words(&request->constraint, value, err);
    case TOOLS:
        return lks_read_tools(at, value, err);
    case TOOL_CHOICE:
        return lks_read_tool_choice(at, value, err);
    case EFFORT:
        return lks_read_reasoning_effort(at, value, err);
    case STOPS:
        return read_stops(request, value, err);
    case STOP_IDS:
        return read_id_array(name, value, at, &request->sampling.n_stop_token_ids, err);
    case LOGPROB_IDS:
        return read_id_array(name, value, at, &request->sampling.n_logprob_token_ids, err);
    case OUTPUT_PREFIX:
        return read_id_list(name, value, at, err);
    case BIASES:
        return read_biases(&request->sampling, value, err);
    case SALT:
        return read_salt(at, value, err);
    }
    return LKS_OK;
}

static void take_models_lists(lks_request *request, const lks_model_files *model)
{
    const lks_generation_config *given = &model->config.sampling;
    LKS_VEC(lks_token_bias) biases = {0};
    const char *stop = given->stops;

    for (int i = 0; i < given->n_biases; i++) {
        if (given->biased_ids[i] < model->vocab) /* Padding is never sampled. */
            LKS_PUSH(&biases, (lks_token_bias){given->biased_ids[i], given->biases[i]});
    }
    request->sampling.logit_bias = biases.items;
    request->sampling.n_logit_bias = biases.count;
    for (int i = 0; i < given->n_stops && model->tokenizer; i++, stop += strlen(stop) + 1)
        LKS_PUSH(&request->stops, (lks_stop_string){lks_strdup(stop), strlen(stop)});
}

void lks_request_init(lks_request *request, const lks_model_files *model)
{
    const lks_generation_config *given = &model->config.sampling;

    *request = (lks_request){.sampling = lks_sampling_defaults(),
                             .n = 1,
                             .skip_special_tokens = !given->keep_special_tokens,
                             .model_max_tokens = given->max_tokens ? given->max_tokens : INT32_MAX,
                             .model_min_tokens = given->min_tokens,
                             .max_logprobs = model->max_logprobs,
                             .max_tokens_is_limit = given->max_tokens_is_limit,
                             .add_special_tokens = -1,
                             .add_generation_prompt = true,
                             .parallel_tool_calls = true,
                             .include_reasoning = true,
                             .thinking_token_budget = -1,
                             .tokenizer = model->tokenizer};
    request->constraint.schema_defaults = model->schema_defaults;
    request->sampling.max_tokens = request->sampling.min_tokens = -1;
    request->sampling.params = given->params;
    request->sampling.processed_logprobs = model->processed_logprobs;
    take_models_lists(request, model);
}

lks_status lks_request_check_names(json_t *object, const char *const *others, lks_error *err)
{
    const char *name;
    json_t *value;
    int n_ignored = 0;

    json_object_foreach (object, name, value) {
        if (!json_is_null(value) && !lks_is_listed(name, others) && !find_field(name))
            LKS_TRY_FIELD(err, name, check_unread(object, name, others, &n_ignored, err));
    }
    return LKS_OK;
}

lks_status lks_request_read(lks_request *request, json_t *object, const char *const *others,
                            lks_error *err)
{
    const char *name;
    json_t *value;
    int n_ignored = 0;

    if (!json_is_object(object))
        return lks_wrong_value("a request", "a JSON object such as {\"prompt\": \"Hi\"}", object,
                               err);
    LKS_TRY(lks_check_one_grammar(object, err));
    json_object_foreach (object, name, value) {
        if (json_is_null(value) || lks_is_listed(name, others))
            continue;

        const field *f = find_field(name);

        LKS_TRY_FIELD(err, name,
                      f ? read_field(request, f, value, err)
                        : check_unread(object, name, others, &n_ignored, err));
    }
    return LKS_OK;
}

static lks_status check_output_prefix(const lks_request *request, const lks_engine_config *config,
                                      lks_error *err)
{
    const lks_token_list *prefix = &request->output_prefix;

    if (prefix->count > 0 && request->n > 1)
        return lks_fail(err, LKS_EINVAL,
                        "output_prefix is for one choice: leave out n, and give choice_index");
    if (prefix->count > (size_t)request->sampling.max_tokens)
        return lks_fail(err, LKS_EINVAL,
                        "output_prefix has %zu tokens, but max_tokens, which counts them, is %d",
                        prefix->count, request->sampling.max_tokens);
    return lks_check_token_ids("output_prefix", prefix->items, prefix->count, config->vocab, err);
}

lks_status lks_request_complete(lks_request *request, const lks_engine_config *config,
                                int32_t max_tokens, lks_error *err)
{
    if (request->sampling.min_tokens < 0)
        max_tokens = LKS_MAX(max_tokens, request->model_min_tokens);
    max_tokens = LKS_MIN(max_tokens, request->model_max_tokens);
    max_tokens = LKS_MAX(max_tokens, (int32_t)LKS_MIN(request->output_prefix.count, INT32_MAX));
    if (request->max_tokens_is_limit)
        request->sampling.max_tokens =
            LKS_MIN(request->sampling.max_tokens, request->model_max_tokens);
    lks_request_truncate(request, config->max_model_len, max_tokens);

    lks_sampling *sampling = &request->sampling;
    const int64_t room = config->max_model_len - (int64_t)request->prompt.count;

    if (request->n < 1 || request->n > LKS_MAX_CHOICES)
        return lks_fail_field(err, "n", LKS_EINVAL, "n must be from 1 to %d, not %d",
                              LKS_MAX_CHOICES, request->n);
    if (sampling->max_tokens < 0 && room == 0)
        return lks_fail(err, LKS_ECONTEXT,
                        LKS_CONTEXT_IS
                        ", and the prompt has as many, which leaves none for the output",
                        request->prompt.count);
    if (sampling->max_tokens < 0)
        sampling->max_tokens =
            (int32_t)LKS_MAX(LKS_MIN(max_tokens, room), LKS_MAX(sampling->min_tokens, 0));
    if (sampling->min_tokens < 0) /* The model's gives way to a shorter output. */
        sampling->min_tokens = (int32_t)LKS_MIN(
            request->model_min_tokens, (int64_t)sampling->max_tokens + sampling->output_prefix);
    if (!request->has_seed)
        LKS_TRY(lks_seeds_draw(request->api_key, &sampling->seed, err));
    request->has_seed = true;
    sampling->cache_salt.api_key = request->api_key;
    if (sampling->n_logprob_token_ids > 0)
        sampling->logprobs = (int32_t)LKS_MIN(sampling->n_logprob_token_ids, INT32_MAX);
    if ((size_t)sampling->routes_start > request->prompt.count)
        return lks_fail_field(err, "routed_experts_prompt_start", LKS_EINVAL,
                              "routed_experts_prompt_start is %d, but the prompt has %zu tokens",
                              sampling->routes_start, request->prompt.count);
    LKS_TRY_FIELD(err, "output_prefix", check_output_prefix(request, config, err));
    return lks_sampling_check(sampling, request->prompt.items, request->prompt.count, config, err);
}

/* The engine asks a grammar only what may come next, which it never does of a whole answer. */
static lks_status follow_output_prefix(const lks_request *request, const lks_engine_config *config,
                                       lks_error *err)
{
    if (!request->sampling.constraint || request->output_prefix.count == 0)
        return LKS_OK;

    const lks_request_sequence seq = lks_request_to_sequence(request, config);
    const int32_t *prefix = request->output_prefix.items, count = seq.sampling.output_prefix;
    const int32_t taken = lks_constraint_follow(seq.sampling.constraint, prefix, count, seq.stops);

    free(seq.tokens);
    if (taken < count)
        return lks_fail_field(
            err, "output_prefix", LKS_EINVAL,
            "output_prefix[%d] is token %d, which the grammar of %s does not allow there", taken,
            prefix[taken], request->constraint.field);
    return LKS_OK;
}

lks_status lks_requests_compile(lks_request *requests, size_t count, const lks_model_files *model,
                                const lks_engine_config *config, lks_error *err)
{
    for (lks_request *r = requests; r < requests + count; r++) {
        LKS_TRY(lks_constraint_build(&r->constraint, model->grammars, config, &r->sampling, err));
        LKS_TRY(follow_output_prefix(r, config, err));
    }
    return LKS_OK;
}

void lks_request_free(lks_request *request)
{
    lks_constraint_spec_free(&request->constraint);
    lks_constraint_release(request->sampling.constraint);
    lks_request_clear_stops(request);
    free(request->stops.items);
    free(request->prompt.items);
    free(request->output_prefix.items);
    lks_buf_free(&request->echoed);
    json_decref(request->chat_template_kwargs);
    lks_tools_free(&request->tools);
    json_decref(request->reply.functions);
    free((void *)request->sampling.stop_token_ids);
    free((void *)request->sampling.logprob_token_ids);
    free((void *)request->sampling.logit_bias);
    free((void *)request->sampling.cache_salt.data);
    *request = (lks_request){0};
}

/* What does not parse stays a string, for read_field to refuse in its own words. */
static json_t *flag_value(kind k, const char *text)
{
    json_t *value = NULL;
    char *end;

    if (k == STOPS || k == BAD_WORDS)
        return json_pack("[s]", text);
    if (k == NUMBER) { /* JSON has no ".5". */
        const double number = strtod(text, &end);

        value = end > text && !*end ? json_real(number) : NULL;
    } else if ((k == STOP_IDS || k == LOGPROB_IDS || k == OUTPUT_PREFIX || k == ALLOWED_IDS) &&
               text[0] != '[') {
        char *list = lks_format("[%s]", text);

        value = json_loads(list, 0, NULL);
        free(list);
    } else if (k != SALT) {
        value = json_loads(text, JSON_DECODE_ANY | LKS_REQUEST_JSON_FLAGS, NULL);
    }
    return value ? value : json_string(text);
}

lks_status lks_request_add_flag(json_t *object, const char *name, const char *text, lks_error *err)
{
    const field *f = find_field(name);

    if (!f)
        return lks_fail(err, LKS_EINVAL, "unknown field '%s'", name);

    json_t *value = flag_value(f->kind, text), *before = json_object_get(object, name);

    if (!value)
        return lks_fail(err, LKS_EINVAL, "%s is not valid UTF-8", name);
    if (json_is_array(before) && json_is_array(value))
        json_array_extend(before, value);
    else
        json_object_set(object, name, value);
    json_decref(value);
    return LKS_OK;
}
