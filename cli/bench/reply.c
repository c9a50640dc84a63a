#include "cli/bench/reply.h"

#include <jansson.h>
#include <string.h>

enum { MAX_QUOTED = 300 };

/* OpenAI's shape, and the flatter ones of other servers. NULL if there is none. */
static const char *message_in(const json_t *object)
{
    const json_t *error = json_object_get(object, "error");

    if (json_is_string(error))
        return json_string_value(error);
    return json_string_value(json_object_get(json_is_object(error) ? error : object, "message"));
}

char *lks_describe_http_error(long status, const lks_buf *body)
{
    const char *text = body->size ? body->data : "no message";
    json_t *object = json_loads(text, 0, NULL);
    const char *message = message_in(object);
    char *description = lks_format("HTTP %ld: %.*s", status, MAX_QUOTED, message ? message : text);

    json_decref(object);
    return description;
}

static void fail(lks_reply *reply, const char *what, const char *detail)
{
    if (!reply->failure)
        reply->failure = lks_format("%s%.*s", what, MAX_QUOTED, detail ? detail : "");
}

/* Bounded, so that no sum of them overflows. */
static int64_t count_in(const json_t *object, const char *name)
{
    const json_int_t count = json_integer_value(json_object_get(object, name));

    return LKS_MAX(0, LKS_MIN(count, INT32_MAX));
}

static void read_event(lks_reply *reply, const json_t *event, double now)
{
    const json_t *choice = json_array_get(json_object_get(event, "choices"), 0);
    const json_t *usage = json_object_get(event, "usage");

    if (message_in(event))
        fail(reply, "the stream reports an error: ", message_in(event));
    if (choice)
        LKS_PUSH(&reply->chunks, now);
    reply->finished |= json_is_string(json_object_get(choice, "finish_reason"));
    if (json_is_object(usage)) {
        reply->has_usage = true;
        reply->prompt_tokens = count_in(usage, "prompt_tokens");
        reply->output_tokens = count_in(usage, "completion_tokens");
        reply->cached_tokens =
            count_in(json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
    }
}

/* Servers of this API put each event's JSON on one line. */
static void read_line(lks_reply *reply, const char *line, double now)
{
    static const char field[] = "data:", done[] = "[DONE]";

    if (strncmp(line, field, strlen(field)) != 0)
        return;
    line += strlen(field);
    line += strspn(line, " ");
    if (strncmp(line, done, strlen(done)) == 0) {
        reply->finished = true;
        return;
    }

    json_t *event = json_loads(line, JSON_ALLOW_NUL, NULL);

    if (event)
        read_event(reply, event, now);
    else
        fail(reply, "an event is not JSON: ", line);
    json_decref(event);
}

bool lks_reply_add(lks_reply *reply, long http_status, const char *data, size_t size, double now)
{
    lks_buf *pending = &reply->pending;

    for (const char *end; http_status == 200 && (end = memchr(data, '\n', size)) != NULL;) {
        const size_t length = (size_t)(end - data) + 1;

        lks_buf_add(pending, data, length - 1);
        if (pending->size > 0)
            read_line(reply, pending->data, now);
        lks_buf_truncate(pending, 0);
        data += length;
        size -= length;
    }
    lks_buf_add(pending, data, size);
    if (pending->size > LKS_MAX_REPLY_LINE)
        fail(reply, "the reply has a line of more than 1 MiB", NULL);
    return !reply->failure;
}

void lks_reply_end(lks_reply *reply, long http_status, const char *broke)
{
    if (!reply->failure && http_status != 200 && http_status != 0)
        reply->failure = lks_describe_http_error(http_status, &reply->pending);
    else if (broke)
        fail(reply, "", broke);
    else if (reply->chunks.count == 0)
        fail(reply, "the reply is not a stream of completions", NULL);
    else if (!reply->finished)
        fail(reply, "the stream ended before the completion did", NULL);
    lks_buf_free(&reply->pending);
}

void lks_reply_free(lks_reply *reply)
{
    free(reply->chunks.items);
    free(reply->failure);
    lks_buf_free(&reply->pending);
    *reply = (lks_reply){0};
}
