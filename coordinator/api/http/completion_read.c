/* Reads the fields that only HTTP has, and leaves the rest to coordinator/request/request.h. */
#include "coordinator/api/http/body.h"
#include "coordinator/api/http/completion.h"
#include "coordinator/request/messages.h"
#include "coordinator/request/routed_experts.h"

enum {
    DEFAULT_MAX_TOKENS = 16, /* for a completion; a chat goes on to the context's end */
    MAX_CHOICES = 1 << 16,   /* of all the prompts together */
    MAX_ROLE = 64,           /* bytes of a role that each choice repeats */
    SCORE_BYTES = 64,        /* roughly, in a reply */
};

static const char *const own_fields[] = {"prompt",
                                         "messages",
                                         "stream",
                                         "stream_options",
                                         "return_tokens_as_token_ids",
                                         "return_prompt_text",
                                         "return_weight_versions",
                                         "max_completion_tokens",
                                         "logprobs",
                                         "top_logprobs",
                                         "seed",
                                         "request_id",
                                         NULL};

/* Refuses the fields that only the other route can honour. */
static lks_status check_route(const lks_completion *c, const json_t *body, lks_error *err)
{
    static const struct {
        const char *name;
        bool chat;
    } fields[] = {{"prompt", false},
                  {"messages", true},
                  {"top_logprobs", true},
                  {"return_prompt_text", true},
                  {"chat_template_kwargs", true},
                  {"add_generation_prompt", true},
                  {"continue_final_message", true}};

    for (size_t i = 0; i < LKS_COUNT(fields); i++) {
        const json_t *value = json_object_get(body, fields[i].name);
        const bool empty = json_is_false(value) ||
                           (json_is_integer(value) && !json_integer_value(value)) ||
                           (json_is_object(value) && !json_object_size(value));

        if (fields[i].chat != c->chat && lks_is_given(value) && !empty)
            return lks_fail_field(err, fields[i].name, LKS_EUNSUPPORTED,
                                  "%s belongs to /v1/%scompletions", fields[i].name,
                                  c->chat ? "" : "chat/");
    }
    return LKS_OK;
}

static lks_status read_stream_options(lks_completion *c, json_t *options, lks_error *err)
{
    /* Obfuscation is padding, which says nothing to the client. */
    static const char *const known[] = {"include_usage", "continuous_usage_stats",
                                        "include_obfuscation", NULL};

    LKS_TRY(lks_body_boolean(options, "include_usage", &c->include_usage, err));
    LKS_TRY(lks_body_boolean(options, "continuous_usage_stats", &c->continuous_usage, err));
    c->continuous_usage &= c->include_usage;
    return lks_check_members(options, known, err);
}

static lks_status read_switches(lks_completion *c, const lks_serve_options *server, json_t *body,
                                lks_error *err)
{
    json_t *options = json_object_get(body, "stream_options");

    c->tokens_as_ids = server->tokens_as_ids;
    LKS_TRY(lks_body_boolean(body, "stream", &c->stream, err));
    LKS_TRY(lks_body_boolean(body, "return_token_ids", &c->return_token_ids, err));
    LKS_TRY(lks_body_boolean(body, "return_tokens_as_token_ids", &c->tokens_as_ids, err));
    LKS_TRY(lks_body_boolean(body, "return_prompt_text", &c->return_prompt_text, err));
    LKS_TRY(lks_body_boolean(body, "return_weight_versions", &c->return_weight_versions, err));
    c->tokens_as_ids |= !c->tokenizer;
    if (lks_is_given(options) && !json_is_object(options))
        return lks_body_wrong_value("stream_options", "an object", options, err);
    if (read_stream_options(c, options, err) != LKS_OK) {
        lks_error_blame(err, "stream_options");
        return lks_error_wrap(err, "stream_options");
    }
    c->include_usage |= server->force_include_usage;
    c->continuous_usage |= server->force_include_usage;
    return LKS_OK;
}

/* Leaves *out as it is if the member is absent. */
static lks_status read_count(const json_t *body, const char *name, int32_t least, int32_t most,
                             int32_t *out, lks_error *err)
{
    const json_t *value = json_object_get(body, name);
    int64_t count;

    if (!lks_is_given(value))
        return LKS_OK;
    if (!lks_as_integer(value, least, most, &count)) {
        char *wanted = lks_format("an integer from %d to %d", least, most);

        lks_body_wrong_value(name, wanted, value, err);
        free(wanted);
        return LKS_EINVAL;
    }
    *out = (int32_t)count;
    return LKS_OK;
}

/* A completion's logprobs is a number. A chat's is a switch, and top_logprobs the number. */
static lks_status read_logprobs(lks_completion *c, const json_t *body, int32_t most, lks_error *err)
{
    bool wanted = false;
    int32_t top = 0;

    c->logprobs = -1;
    if (!c->chat && json_is_false(json_object_get(body, "logprobs")))
        return LKS_OK;
    if (!c->chat)
        return read_count(body, "logprobs", 0, most, &c->logprobs, err);
    LKS_TRY(lks_body_boolean(body, "logprobs", &wanted, err));
    LKS_TRY(read_count(body, "top_logprobs", 0, most, &top, err));
    if (top > 0 && !wanted)
        return lks_fail_field(err, "top_logprobs", LKS_EINVAL,
                              "top_logprobs needs logprobs to be true");
    c->logprobs = wanted ? top : -1;
    return LKS_OK;
}

/* What a message says of how to raise a limit. */
static const char *raised_by(const lks_serve_options *limits, const char *flag)
{
    return limits->limits_are_fixed ? "fixed" : flag;
}

static lks_status check_limit(const char *what, size_t count, int most, const char *flag,
                              lks_error *err)
{
    if (count <= (size_t)most)
        return LKS_OK;
    return lks_fail(err, LKS_EINVAL, "%s: %zu is more than the limit of %d (%s)", what, count, most,
                    flag);
}

/* Each choice gets a copy of these, and a small body must not be able to ask for much memory. */
static lks_status check_copies(const lks_request *request, size_t n_prompts,
                               const lks_serve_options *limits, lks_error *err)
{
    const size_t choices = n_prompts * (size_t)request->n;
    size_t stop_bytes = 0;

    for (size_t i = 0; i < request->stops.count; i++)
        stop_bytes += request->stops.items[i].size;
    LKS_TRY_FIELD(err, "n",
                  check_limit("n times the number of prompts", choices, MAX_CHOICES, "fixed", err));
    LKS_TRY_FIELD(err, "logit_bias",
                  check_limit("logit_bias entries", request->sampling.n_logit_bias,
                              LKS_MAX_LOGIT_BIAS, "fixed", err));
    LKS_TRY_FIELD(err, "output_prefix",
                  check_limit("the tokens of output_prefix times the number of prompts",
                              request->output_prefix.count * n_prompts, limits->max_body_bytes,
                              raised_by(limits, "--max-body-bytes"), err));
    LKS_TRY_FIELD(err, "stop",
                  check_limit("the bytes of stop times the number of choices", stop_bytes * choices,
                              limits->max_body_bytes, raised_by(limits, "--max-body-bytes"), err));
    return LKS_OK;
}

/* Before the other fields, so that a refusal has this server's range. */
static lks_status read_n(lks_request *request, const json_t *body, const lks_serve_options *limits,
                         lks_error *err)
{
    const int most = limits->max_n;
    int64_t n;

    if (lks_as_integer(json_object_get(body, "n"), 1, INT64_MAX, &n))
        LKS_TRY_FIELD(err, "n",
                      check_limit("n", (size_t)n, most, raised_by(limits, "--max-n"), err));
    return read_count(body, "n", 1, most, &request->n, err);
}

static lks_status read_max_completion_tokens(lks_request *request, const json_t *body,
                                             lks_error *err)
{
    const json_t *value = json_object_get(body, "max_completion_tokens");
    int64_t count;

    if (!lks_is_given(value))
        return LKS_OK;
    if (!lks_as_integer(value, 0, INT32_MAX, &count))
        return lks_body_wrong_value("max_completion_tokens",
                                    "an integer from 0 to the context's length", value, err);
    request->sampling.max_tokens = (int32_t)count;
    return LKS_OK;
}

static lks_status read_parameters(lks_completion *c, lks_request *request, json_t *body,
                                  size_t n_prompts, const lks_serve_options *limits, lks_error *err)
{
    lks_sampling *sampling = &request->sampling;

    LKS_TRY(read_n(request, body, limits, err));
    sampling->routed_experts = limits->routed_experts && !c->stream && !c->fitted;
    LKS_TRY(lks_request_read(request, body, own_fields, err));
    if (sampling->routed_experts && c->stream)
        return lks_fail_field(err, "return_routed_experts", LKS_EUNSUPPORTED,
                              "return_routed_experts cannot go with stream");
    LKS_TRY(read_max_completion_tokens(request, body, err));
    LKS_TRY_FIELD(err, "stop",
                  check_limit("stop strings", request->stops.count, limits->max_stop_strings,
                              raised_by(limits, "--max-stop-strings"), err));
    LKS_TRY(check_copies(request, n_prompts, limits, err));
    if (sampling->n_logprob_token_ids > 0 && c->logprobs < 0)
        return lks_fail_field(err, "logprob_token_ids", LKS_EINVAL,
                              "logprob_token_ids needs logprobs to be %s",
                              c->chat ? "true" : "given");
    c->n = request->n;
    c->echo = request->echo;
    if (c->chat) /* The request echoes the rendered prompt, and the reply only a message. */
        request->echo = c->return_prompt_text;
    c->prompt_logprobs = sampling->prompt_logprobs;
    sampling->logprobs = c->logprobs;
    if (c->echo && !c->chat)
        sampling->prompt_logprobs = LKS_MAX(c->prompt_logprobs, c->logprobs);
    return LKS_OK;
}

/* A list has a seed for each prompt, as the reply does when they were drawn at random. */
static lks_status read_seed(lks_request *request, json_t *seed, size_t index, size_t n_prompts,
                            lks_error *err)
{
    if (json_is_array(seed) && json_array_size(seed) != n_prompts)
        return lks_body_wrong_value("seed", "an integer, or a list with one for each prompt", seed,
                                    err);

    json_t *own =
        json_pack("{sO?}", "seed", json_is_array(seed) ? json_array_get(seed, index) : seed);
    const lks_status rc = lks_request_read(request, own, (const char *const[]){NULL}, err);

    json_decref(own);
    return rc;
}

/* With no room at all, it is the prompt that will be refused. */
static void fit_max_tokens(lks_request *request, int32_t context)
{
    const int64_t room = context - (int64_t)request->prompt.count;

    if (request->sampling.max_tokens > room && !request->truncate_prompt_tokens)
        request->sampling.max_tokens = room > 0 ? (int32_t)room : -1;
}

static lks_status set_input(const lks_completion *c, lks_request *request,
                            const lks_runtime *runtime, const json_t *input, lks_error *err)
{
    LKS_TRY(c->chat ? lks_request_set_messages(request, runtime->model, input, err)
                    : lks_request_set_prompt(request, runtime->model, input, err));
    if (c->fitted)
        fit_max_tokens(request, runtime->capacity.max_model_len);
    return lks_request_complete(request, &runtime->capacity,
                                c->chat ? INT32_MAX : DEFAULT_MAX_TOKENS, err);
}

/* As in vLLM, a reply without a generation prompt goes on in the last message's role, and `echo`
 * repeats that message if the reply has its role. */
static lks_status set_reply_start(lks_completion *c, lks_request *request, const json_t *messages,
                                  lks_error *err)
{
    const json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    const char *role = json_string_value(json_object_get(last, "role"));
    json_t *prepared;

    c->role = lks_format("%.*s", MAX_ROLE, request->add_generation_prompt ? "assistant" : role);
    c->prompt_text = request->echoed;
    request->echoed = (lks_buf){0};
    if (!c->echo || strcmp(c->role, role) != 0)
        return LKS_OK;
    LKS_TRY(lks_messages_prepare(messages, &prepared, err));

    const json_t *content =
        json_object_get(json_array_get(prepared, json_array_size(prepared) - 1), "content");

    lks_buf_add(&request->echoed, json_string_value(content), json_string_length(content));
    json_decref(prepared);
    return LKS_OK;
}

/* The field that makes a reply large before it has any output. */
static const char *dearest_field(const lks_completion *c)
{
    return c->echo                                        ? "echo"
           : c->prompt_logprobs >= 0                      ? "prompt_logprobs"
           : c->requests.items[0].sampling.routed_experts ? "return_routed_experts"
           : c->return_token_ids                          ? "return_token_ids"
                                                          : "return_prompt_text";
}

static size_t prompt_bytes(const lks_completion *c, const lks_request *request)
{
    const int32_t echoed_scores = c->echo && !c->chat ? c->logprobs + 1 : 0;
    const size_t each = (size_t)(echoed_scores + c->prompt_logprobs + 1) * SCORE_BYTES +
                        (c->return_token_ids ? LKS_ID_BYTES : 0);
    const size_t routed = request->sampling.routed_experts
                              ? request->prompt.count - (size_t)request->sampling.routes_start
                              : 0;

    return (size_t)c->n * (request->echoed.size + lks_routed_experts_bytes(routed, c->config)) +
           c->prompt_text.size + (size_t)(c->chat ? 1 : c->n) * request->prompt.count * each;
}

/* The fields are read once for each prompt, and only nulls can be there in any number. */
static void drop_nulls(json_t *body)
{
    const char *name;
    json_t *value;
    void *next;

    json_object_foreach_safe (body, next, name, value) {
        if (json_is_null(value))
            json_object_del(body, name);
    }
}

lks_status lks_completion_read(lks_completion *c, const lks_server *server, json_t *body,
                               lks_error *err)
{
    drop_nulls(body);

    const lks_serve_options *limits = server->options;
    const json_t *input = json_object_get(body, c->chat ? "messages" : "prompt");
    const json_t *id = json_object_get(body, "request_id");
    const json_t *first = json_array_get(input, 0);
    const bool list = !c->chat && (json_is_string(first) || json_is_array(first));
    const size_t count = list ? json_array_size(input) : 1;

    c->config = &server->runtime->capacity;
    c->tokenizer = server->runtime->model->tokenizer;
    if (json_is_string(id))
        c->request_id = lks_format("%s", json_string_value(id));
    LKS_TRY(check_route(c, body, err));
    LKS_TRY(read_switches(c, limits, body, err));
    LKS_TRY(read_logprobs(c, body, lks_max_logprobs(c->config), err));
    LKS_TRY(check_limit("prompt list", count, limits->max_prompts,
                        raised_by(limits, "--max-prompts"), err));
    for (size_t i = 0; i < count; i++) {
        LKS_PUSH(&c->requests, (lks_request){0});

        lks_request *request = &c->requests.items[i];

        lks_request_init(request, server->runtime->model);
        request->api_key = c->api_key;
        LKS_TRY(read_parameters(c, request, body, count, limits, err));
        LKS_TRY(read_seed(request, json_object_get(body, "seed"), i, count, err));
        if (set_input(c, request, server->runtime, list ? json_array_get(input, i) : input, err) !=
            LKS_OK)
            return i > 0 ? lks_error_wrap(err, "prompt[%zu]", i) : err->status;
        if (c->chat)
            LKS_TRY(set_reply_start(c, request, input, err));
        c->prompt_tokens += request->prompt.count;
        c->prompt_bytes += prompt_bytes(c, request);
        LKS_TRY_FIELD(
            err, dearest_field(c),
            check_limit("the reply's bytes for echo, prompt_logprobs, routes and return_token_ids",
                        c->prompt_bytes, limits->max_unsent_bytes,
                        raised_by(limits, "--max-unsent-bytes"), err));
    }
    return LKS_OK;
}
