/* Reads the fields that only HTTP has, and leaves the rest to coordinator/request.h. */
#include "coordinator/http/body.h"
#include "coordinator/http/completion.h"

enum {
    DEFAULT_MAX_TOKENS = 16, /* for a completion; a chat goes on to the context's end */
    MAX_CHOICES = 1 << 16,   /* of all the prompts together */
    ID_BYTES = 8,            /* rough sizes in a reply */
    SCORE_BYTES = 64,
};

static const char *const own_fields[] = {"prompt",
                                         "messages",
                                         "stream",
                                         "stream_options",
                                         "return_tokens_as_token_ids",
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
                  {"echo", false},
                  {"messages", true},
                  {"top_logprobs", true},
                  {"chat_template_kwargs", true},
                  {"add_generation_prompt", true},
                  {"continue_final_message", true}};

    for (size_t i = 0; i < LKS_COUNT(fields); i++) {
        const json_t *value = json_object_get(body, fields[i].name);
        const bool empty = json_is_false(value) ||
                           (json_is_integer(value) && !json_integer_value(value)) ||
                           (json_is_object(value) && !json_object_size(value));

        if (fields[i].chat != c->chat && lks_is_given(value) && !empty)
            return lks_fail(err, LKS_EUNSUPPORTED, "%s belongs to /v1/%scompletions",
                            fields[i].name, c->chat ? "" : "chat/");
    }
    return LKS_OK;
}

static lks_status read_stream_options(lks_completion *c, json_t *options, lks_error *err)
{
    const char *name;
    json_t *value;

    LKS_TRY(lks_body_boolean(options, "include_usage", &c->include_usage, err));
    LKS_TRY(lks_body_boolean(options, "continuous_usage_stats", &c->continuous_usage, err));
    c->continuous_usage &= c->include_usage;
    json_object_foreach (options, name, value) {
        /* Obfuscation is padding, which says nothing to the client. */
        if (lks_is_given(value) && strcmp(name, "include_usage") != 0 &&
            strcmp(name, "continuous_usage_stats") != 0 && strcmp(name, "include_obfuscation") != 0)
            return lks_fail(err, LKS_EINVAL, "unknown field '%.80s'", name);
    }
    return LKS_OK;
}

static lks_status read_switches(lks_completion *c, json_t *body, lks_error *err)
{
    json_t *options = json_object_get(body, "stream_options");

    LKS_TRY(lks_body_boolean(body, "stream", &c->stream, err));
    LKS_TRY(lks_body_boolean(body, "return_token_ids", &c->return_token_ids, err));
    LKS_TRY(lks_body_boolean(body, "return_tokens_as_token_ids", &c->tokens_as_ids, err));
    c->tokens_as_ids |= !c->tokenizer;
    if (lks_is_given(options) && !json_is_object(options))
        return lks_wrong_value("stream_options", "an object", options, err);
    if (read_stream_options(c, options, err) != LKS_OK)
        return lks_error_wrap(err, "stream_options");
    return LKS_OK;
}

/* Leaves *out as it is if the member is absent. */
static lks_status read_count(const json_t *body, const char *name, int32_t most, int32_t *out,
                             lks_error *err)
{
    const json_t *value = json_object_get(body, name);
    int64_t count;

    if (!lks_is_given(value))
        return LKS_OK;
    if (!lks_as_integer(value, 0, most, &count)) {
        char *wanted = lks_format("an integer from 0 to %d", most);

        lks_wrong_value(name, wanted, value, err);
        free(wanted);
        return LKS_EINVAL;
    }
    *out = (int32_t)count;
    return LKS_OK;
}

/* A completion's logprobs is a number. A chat's is a switch, and top_logprobs the number. */
static lks_status read_logprobs(lks_completion *c, const json_t *body, lks_error *err)
{
    bool wanted = false;
    int32_t top = 0;

    c->logprobs = -1;
    if (!c->chat && json_is_false(json_object_get(body, "logprobs")))
        return LKS_OK;
    if (!c->chat)
        return read_count(body, "logprobs", LKS_MAX_TOP_LOGPROBS, &c->logprobs, err);
    LKS_TRY(lks_body_boolean(body, "logprobs", &wanted, err));
    LKS_TRY(read_count(body, "top_logprobs", LKS_MAX_TOP_LOGPROBS, &top, err));
    if (top > 0 && !wanted)
        return lks_fail(err, LKS_EINVAL, "top_logprobs needs logprobs to be true");
    c->logprobs = wanted ? top : -1;
    return LKS_OK;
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
    LKS_TRY(check_limit("n times the number of prompts", choices, MAX_CHOICES, "fixed", err));
    LKS_TRY(check_limit("logit_bias entries", request->sampling.n_logit_bias, LKS_MAX_LOGIT_BIAS,
                        "fixed", err));
    return check_limit("the bytes of stop times the number of choices", stop_bytes * choices,
                       limits->max_body_bytes, "--max-body-bytes", err);
}

static lks_status read_parameters(lks_completion *c, lks_request *request, json_t *body,
                                  size_t n_prompts, const lks_serve_options *limits, lks_error *err)
{
    lks_sampling *sampling = &request->sampling;

    LKS_TRY(lks_request_read(request, body, own_fields, err));
    LKS_TRY(read_count(body, "max_completion_tokens", INT32_MAX, &sampling->max_tokens, err));
    LKS_TRY(check_limit("n", (size_t)request->n, limits->max_n, "--max-n", err));
    LKS_TRY(check_limit("stop strings", request->stops.count, limits->max_stop_strings,
                        "--max-stop-strings", err));
    LKS_TRY(check_copies(request, n_prompts, limits, err));
    c->n = request->n;
    c->echo = request->echo;
    c->prompt_logprobs = sampling->prompt_logprobs;
    sampling->logprobs = c->logprobs;
    if (c->echo)
        sampling->prompt_logprobs = LKS_MAX(c->prompt_logprobs, c->logprobs);
    return LKS_OK;
}

/* A list has a seed for each prompt, as the reply does when they were drawn at random. */
static lks_status read_seed(lks_request *request, json_t *seed, size_t index, size_t n_prompts,
                            lks_error *err)
{
    if (json_is_array(seed) && json_array_size(seed) != n_prompts)
        return lks_wrong_value("seed", "an integer, or a list with one for each prompt", seed, err);

    json_t *own =
        json_pack("{sO?}", "seed", json_is_array(seed) ? json_array_get(seed, index) : seed);
    const lks_status rc = lks_request_read(request, own, (const char *const[]){NULL}, err);

    json_decref(own);
    return rc;
}

static lks_status set_input(const lks_completion *c, lks_request *request,
                            const lks_runtime *runtime, const json_t *input, lks_error *err)
{
    LKS_TRY(c->chat ? lks_request_set_messages(request, runtime->assets, input, err)
                    : lks_request_set_prompt(request, runtime->assets, input, err));
    return lks_request_complete(request, &runtime->capacity,
                                c->chat ? INT32_MAX : DEFAULT_MAX_TOKENS, err);
}

static size_t prompt_bytes(const lks_completion *c, const lks_request *request)
{
    const int32_t echoed_scores = c->echo ? c->logprobs + 1 : 0;
    const size_t each = (size_t)(echoed_scores + c->prompt_logprobs + 1) * SCORE_BYTES +
                        (c->return_token_ids ? ID_BYTES : 0);

    return (size_t)(c->chat ? 1 : c->n) * (request->echoed.size + request->prompt.count * each);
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
    const json_t *first = json_array_get(input, 0);
    const bool list = !c->chat && (json_is_string(first) || json_is_array(first));
    const size_t count = list ? json_array_size(input) : 1;

    c->tokenizer = server->runtime->assets->tokenizer;
    LKS_TRY(check_route(c, body, err));
    LKS_TRY(read_switches(c, body, err));
    LKS_TRY(read_logprobs(c, body, err));
    LKS_TRY(check_limit("prompt list", count, limits->max_prompts, "--max-prompts", err));
    for (size_t i = 0; i < count; i++) {
        LKS_PUSH(&c->requests, (lks_request){0});

        lks_request *request = &c->requests.items[i];

        lks_request_init(request, server->runtime->assets);
        request->api_key = c->api_key;
        LKS_TRY(read_parameters(c, request, body, count, limits, err));
        LKS_TRY(read_seed(request, json_object_get(body, "seed"), i, count, err));
        if (set_input(c, request, server->runtime, list ? json_array_get(input, i) : input, err) !=
            LKS_OK)
            return i > 0 ? lks_error_wrap(err, "prompt[%zu]", i) : err->status;
        c->prompt_tokens += request->prompt.count;
        c->prompt_bytes += prompt_bytes(c, request);
        LKS_TRY(check_limit("the reply's bytes for echo, prompt_logprobs and return_token_ids",
                            c->prompt_bytes, limits->max_unsent_bytes, "--max-unsent-bytes", err));
    }
    return LKS_OK;
}
