#include "coordinator/messages.h"

#include <string.h>

#include "coordinator/request.h"

/* Of all the calls together. Parsed, a byte can take 80. */
enum { MAX_ARGUMENT_BYTES = 4 << 20 };

static lks_status add_part(const json_t *part, size_t index, lks_buf *text, lks_error *err)
{
    const char *type = json_string_value(json_object_get(part, "type"));
    const json_t *string = json_is_object(part) ? json_object_get(part, "text") : part;

    if (type && strcmp(type, "text") != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "content[%zu] has the type '%.40s', and only text is supported", index,
                        type);
    if (!json_is_string(string))
        return lks_fail(
            err, LKS_EINVAL,
            "content[%zu] must be a part such as {\"type\": \"text\", \"text\": \"Hi\"}", index);
    lks_buf_puts(text, index ? "\n" : "");
    lks_buf_add(text, json_string_value(string), json_string_length(string));
    return LKS_OK;
}

static lks_status join_content(json_t *message, lks_error *err)
{
    const json_t *content = json_object_get(message, "content");
    lks_status rc = LKS_OK;
    lks_buf text = {0};

    if (json_is_string(content))
        return LKS_OK;
    if (lks_is_given(content) && !json_is_array(content))
        return lks_fail(err, LKS_EINVAL, "content must be a string or a list of parts");
    for (size_t i = 0; i < json_array_size(content) && rc == LKS_OK; i++)
        rc = add_part(json_array_get(content, i), i, &text, err);
    json_object_set_new(message, "content", json_stringn(text.data ? text.data : "", text.size));
    lks_buf_free(&text);
    return rc;
}

/* The API sends a call's arguments as text. An empty list goes, or templates would take it for a
 * call. */
static lks_status parse_tool_calls(json_t *message, size_t *argument_bytes, lks_error *err)
{
    const json_t *given = json_object_get(message, "tool_calls");

    if (lks_is_given(given) && !json_is_array(given))
        return lks_fail(err, LKS_EINVAL, "tool_calls must be a list");
    if (json_array_size(given) == 0) {
        json_object_del(message, "tool_calls");
        return LKS_OK;
    }

    json_t *calls = json_deep_copy(given);

    json_object_set_new(message, "tool_calls", calls);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = json_object_get(json_array_get(calls, i), "function");
        const char *text = json_string_value(json_object_get(function, "arguments"));

        *argument_bytes += text ? strlen(text) : 0;
        if (*argument_bytes > MAX_ARGUMENT_BYTES)
            return lks_fail(err, LKS_EINVAL, "the arguments of tool_calls pass the limit of %d MiB",
                            MAX_ARGUMENT_BYTES >> 20);
        if (text && json_object_set_new(function, "arguments",
                                        json_loads(*text ? text : "{}", 0, NULL)) != 0)
            return lks_fail(err, LKS_EINVAL, "tool_calls[%zu].function.arguments is not JSON", i);
    }
    return LKS_OK;
}

static lks_status add_message(json_t *list, json_t *given, size_t *argument_bytes, lks_error *err)
{
    static const char *const unsupported[] = {"audio", "function_call", "images"};

    if (!json_is_string(json_object_get(given, "role")))
        return lks_fail(err, LKS_EINVAL, "a message must be an object whose role is a string");
    for (size_t i = 0; i < LKS_COUNT(unsupported); i++) {
        const json_t *value = json_object_get(given, unsupported[i]);

        if (json_is_array(value) ? json_array_size(value) > 0 : lks_is_given(value))
            return lks_fail(err, LKS_EUNSUPPORTED, "%s is not supported: leave it out",
                            unsupported[i]);
    }

    json_t *message = json_copy(given);

    json_array_append_new(list, message);
    LKS_TRY(join_content(message, err));
    return parse_tool_calls(message, argument_bytes, err);
}

lks_status lks_messages_prepare(const json_t *messages, json_t **out, lks_error *err)
{
    *out = NULL;
    if (json_array_size(messages) == 0)
        return lks_fail(err, LKS_EINVAL, "messages must be a list of at least one message");

    json_t *list = json_array();
    size_t argument_bytes = 0;

    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (add_message(list, json_array_get(messages, i), &argument_bytes, err) != LKS_OK) {
            json_decref(list);
            return lks_error_wrap(err, "messages[%zu]", i);
        }
    }
    *out = list;
    return LKS_OK;
}
