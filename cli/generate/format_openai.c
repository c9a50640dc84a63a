/* The lines around the bodies. The HTTP API's own code reads and writes what is inside. */
#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "cli/arguments.h"
#include "cli/generate/conversation.h"
#include "cli/generate/format.h"
#include "coordinator/api/http/completion.h"
#include "coordinator/api/http/error.h"
#include "coordinator/request/json_text.h"
#include "text/utf8.h"

#define ID_PREFIX "batch_req_"

typedef struct {
    lks_completion *completion;
    char id[sizeof ID_PREFIX "0123456789abcdef"];
} call;

static bool is_text(const json_t *value, const char *text)
{
    return json_is_string(value) &&
           lks_text_is((lks_text){json_string_value(value), json_string_length(value)}, text);
}

static lks_status read_envelope(const lks_batch_item *item, json_t *line, bool *chat,
                                lks_error *err)
{
    static const char *const members[] = {"custom_id", "method", "url", "body", NULL};
    const json_t *method = json_object_get(line, "method"), *url = json_object_get(line, "url");
    const json_t *body = json_object_get(line, "body");

    if (!item->id || !lks_is_given(url) || !lks_is_given(body))
        return lks_fail(err, LKS_EINVAL,
                        "a line in OpenAI's batch format needs custom_id, url and body");
    LKS_TRY(lks_check_members(line, members, err));
    *chat = is_text(url, "/v1/chat/completions");
    if (!*chat && !is_text(url, "/v1/completions"))
        return lks_wrong_value("url", "/v1/completions or /v1/chat/completions", url, err);
    if (lks_is_given(method) && !is_text(method, "POST"))
        return lks_wrong_value("method", "POST", method, err);
    if (!json_is_object(body))
        return lks_wrong_value("body", "a JSON object", body, err);
    if (json_is_true(json_object_get(body, "stream")))
        return lks_fail_field(err, "stream", LKS_EUNSUPPORTED,
                              "a batch cannot stream: leave stream out");
    if (!*chat && item->setup->options->chat)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "--chat cannot apply to /v1/completions: use /v1/chat/completions");
    return LKS_OK;
}

static void set_default(json_t *body, const char *name, json_t *value)
{
    if (!lks_is_given(json_object_get(body, name)))
        json_object_set(body, name, value);
}

static void add_flags(json_t *body, json_t *flags, bool chat)
{
    const char *name;
    json_t *value;

    json_object_foreach (flags, name, value) {
        if (!chat || strcmp(name, "logprobs") != 0) {
            set_default(body, name, value);
        } else if (!json_is_false(json_object_get(body, name))) { /* A chat's is a switch. */
            set_default(body, name, json_true());
            set_default(body, "top_logprobs", value);
        }
    }
}

/* A tool that rewrites the file may turn 32 into 32.0, which must not change the id. */
static void make_whole_numbers_integers(json_t *body)
{
    const char *name;
    json_t *value;
    int64_t whole;

    json_object_foreach (body, name, value) {
        if (json_is_real(value) && lks_as_integer(value, INT64_MIN, INT64_MAX, &whole))
            json_object_set_new(body, name, json_integer(whole));
    }
}

/* A reply shows little of its request, so the id stands for all of it, flags included. */
static void set_id(call *c, const lks_batch_item *item, const json_t *body)
{
    char *text = json_dumps(body, JSON_COMPACT | JSON_SORT_KEYS);
    const uint64_t seed = XXH3_64bits(item->id, strlen(item->id));

    snprintf(c->id, sizeof c->id, ID_PREFIX "%016" PRIx64,
             XXH3_64bits_withSeed(text, text ? strlen(text) : 0, seed));
    free(text);
}

/* All of a server that a body needs. */
static lks_server server_of(const lks_batch_item *item, const lks_serve_options *options)
{
    return (lks_server){.options = options,
                        .model_name = item->setup->model,
                        .runtime = (lks_runtime *)item->setup->runtime};
}

static lks_status read_line(lks_batch_item *item, json_t *line, lks_error *err)
{
    lks_serve_options limits = lks_command_defaults(LKS_SERVE).serve;
    const lks_server server = server_of(item, &limits);
    json_t *body = json_object_get(line, "body");
    call *c = item->state = lks_alloc(1, sizeof *c);
    bool chat;

    limits.max_n = LKS_MAX_CHOICES;
    limits.limits_are_fixed = true;
    LKS_TRY(read_envelope(item, line, &chat, err));
    add_flags(body, item->setup->defaults, chat);
    lks_conversation_lead(json_object_get(body, "messages"), item->setup->options->system_prompt);
    LKS_TRY(lks_completion_create(&server, chat, 0, body, &c->completion, err));
    LKS_TRY(lks_requests_compile(c->completion->requests.items, c->completion->requests.count,
                                 server.runtime->model, &server.runtime->capacity, err));
    make_whole_numbers_integers(body);
    set_id(c, item, body);
    item->requests = c->completion->requests.items;
    item->answers = c->completion->answers;
    item->n_requests = c->completion->requests.count;
    item->n_results = 1;
    item->digest = c->id;
    return LKS_OK;
}

static void gather(lks_batch_item *item, const lks_delta *delta)
{
    const call *c = item->state;

    lks_completion_gather(c->completion, delta);
}

/* Up to the reply's body. */
static void open_line(lks_buf *out, const lks_batch_item *item, const char *id, int status)
{
    lks_buf_printf(out,
                   "{\"id\": \"%s\", \"custom_id\": %s, \"response\": {\"status_code\": %d, "
                   "\"request_id\": \"%s\", \"body\": ",
                   id, item->id ? item->id : "null", status, id + strlen(ID_PREFIX));
}

static void write_result(lks_batch_item *item, int32_t index, lks_buf *out)
{
    const call *c = item->state;
    const lks_server server = server_of(item, NULL);
    char *id =
        lks_format("%scmpl-%s", c->completion->chat ? "chat" : "", c->id + strlen(ID_PREFIX));

    (void)index;
    open_line(out, item, c->id, 200);
    lks_completion_write_envelope(c->completion, &server, id);
    lks_completion_write_whole(c->completion, out);
    lks_buf_puts(out, "}, \"error\": null}\n");
    free(id);
}

/* OpenAI reports a refusal in the response, and vLLM in "error". Their readers get both. */
static void write_error(const lks_batch_item *item, lks_buf *out)
{
    lks_api_error error = {.status = 500, .cause = *item->error};
    char *id = lks_format(ID_PREFIX "line_%" PRIu64, item->line);

    if (error.cause.status != LKS_EWORKER)
        lks_api_error_classify(&error);
    open_line(out, item, id, error.status);
    lks_api_error_write(out, &error);
    lks_buf_printf(out, "}, \"error\": {\"code\": \"%s\", \"message\": ",
                   error.code            ? error.code
                   : error.status == 500 ? "server_error"
                                         : "invalid_request_error");
    lks_json_string(out, error.cause.message, strlen(error.cause.message));
    lks_buf_puts(out, "}}\n");
    free(id);
}

static void free_line(lks_batch_item *item)
{
    call *c = item->state;

    if (c)
        lks_completion_free(c->completion);
    free(c);
    item->state = NULL;
    item->n_requests = 0;
}

const lks_batch_format lks_openai_format = {"custom_id",  read_line,   gather,
                                            write_result, write_error, free_line};
