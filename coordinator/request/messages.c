#include "coordinator/request/messages.h"

#include <ctype.h>
#include <string.h>

#include "base/spelling.h"
#include "coordinator/request/request.h"
#include "text/big_numbers.h"
#include "text/files.h"

/* Of all the calls together. Parsed, a byte can take 80. */
enum { MAX_ARGUMENT_BYTES = 4 << 20 };

/* The fields of a message that are known to mean something. "context" holds Azure's citations, and
 * is listed lest it be taken for a slip. */
static const char *const fields[] = {"role",        "content",      "name",
                                     "tool_calls",  "tool_call_id", "function_call",
                                     "refusal",     "reasoning",    "reasoning_content",
                                     "thinking",    "audio",        "images",
                                     "annotations", "context"};

/* The known field that `key` is, or else the first that it nearly is, or NULL. */
static const char *nearest_field(const char *key)
{
    const size_t length = strlen(key);

    for (size_t i = 0; i < LKS_COUNT(fields); i++)
        if (strcmp(key, fields[i]) == 0)
            return fields[i];
    for (size_t i = 0; i < LKS_COUNT(fields); i++) {
        const size_t slips = strlen(fields[i]) > 6 ? 2 : 1;

        if (length <= strlen(fields[i]) + slips && lks_edit_distance(key, fields[i]) <= slips)
            return fields[i];
    }
    return NULL;
}

/* Other fields go to the template. One that looks like a slip is refused, unless the template names
 * it. One that stands in for the content is refused even then, since many templates name the "text"
 * of a part; but a system message may bring a list or an object, such as its tools. */
static lks_status check_fields(const lks_chat *chat, json_t *message, lks_error *err)
{
    const json_t *content = json_object_get(message, "content");
    const bool is_reply = lks_field_is(message, "role", "assistant"); /* may have null content */
    const bool is_user = lks_field_is(message, "role", "user");
    const bool empty =
        is_reply ? !content && !json_object_get(message, "tool_calls") : !lks_is_given(content);

    for (void *it = json_object_iter(message); it; it = json_object_iter_next(message, it)) {
        const char *key = json_object_iter_key(it), *meant = nearest_field(key);
        const json_t *value = json_object_iter_value(it);
        const bool holds_text = empty && (is_user || json_is_string(value));

        if (!lks_is_given(value) || (meant ? strcmp(key, meant) == 0 : !empty))
            continue;
        if (holds_text || !lks_chat_has_field(chat, key))
            return lks_fail(err, LKS_EINVAL, "unknown field '%.*s'; did you mean %s?",
                            (int)lks_utf8_valid(key, strnlen(key, 60)), key,
                            meant ? meant : "content");
    }
    if (json_object_size(message) == 1 && json_is_string(json_object_get(message, "role")) &&
        !is_reply)
        return lks_fail(err, LKS_EINVAL, "content is missing");
    return LKS_OK;
}

/* Whether `typed` is `role` but for case, blanks and punctuation. */
static bool resembles(const char *typed, const char *role)
{
    for (; *typed; typed++) {
        const unsigned char c = (unsigned char)*typed;

        if (!isspace(c) && !ispunct(c) && tolower(c) != *role++)
            return false;
    }
    return !*role;
}

/* Many templates print any role, so "User" would give a prompt that the model has never seen. */
static lks_status check_role(const lks_chat *chat, const json_t *message, lks_error *err)
{
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    const char *role = json_string_value(json_object_get(message, "role"));

    for (size_t i = 0; role && i < LKS_COUNT(roles); i++)
        if (strcmp(role, roles[i]) != 0 && resembles(role, roles[i]) &&
            !lks_chat_has_string(chat, role))
            return lks_fail(err, LKS_EINVAL, "unknown role '%.40s'; did you mean %s?", role,
                            roles[i]);
    return LKS_OK;
}

lks_status lks_messages_check_fields(const lks_chat *chat, const json_t *messages, lks_error *err)
{
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (check_role(chat, json_array_get(messages, i), err) != LKS_OK ||
            check_fields(chat, json_array_get(messages, i), err) != LKS_OK)
            return lks_error_wrap(err, "messages[%zu]", i);
    return LKS_OK;
}

static lks_status add_part(const json_t *part, size_t index, lks_buf *text, lks_error *err)
{
    const char *type = json_string_value(json_object_get(part, "type"));
    const char *key = lks_field_is(part, "type", "refusal") ? "refusal" : "text";
    const json_t *string = json_is_object(part) ? json_object_get(part, key) : part;

    if (type && strcmp(type, key) != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "content[%zu] has the type '%.40s', and only text is supported", index,
                        type);
    if (!json_is_string(string))
        return lks_fail(
            err, LKS_EINVAL,
            "content[%zu] must be a part such as {\"type\": \"text\", \"text\": \"Hi\"}", index);
    lks_buf_add(text, json_string_value(string), json_string_length(string));
    return LKS_OK;
}

/* Mistral's API has a list of text parts here, and vLLM a string. */
static lks_status add_thinking(const json_t *part, size_t index, lks_buf *text, lks_error *err)
{
    const json_t *thinking = json_object_get(part, "thinking");
    lks_status rc = json_is_array(thinking) ? LKS_OK : add_part(thinking, 0, text, err);

    for (size_t i = 0; i < json_array_size(thinking) && rc == LKS_OK; i++)
        rc = add_part(json_array_get(thinking, i), i, text, err);
    if (rc != LKS_OK)
        return lks_fail(err, LKS_EINVAL,
                        "content[%zu].thinking must be a string or a list of text parts", index);
    return LKS_OK;
}

static lks_status join_content(json_t *message, lks_error *err)
{
    const json_t *content = json_object_get(message, "content");
    const bool is_reply = lks_field_is(message, "role", "assistant");
    lks_status rc = LKS_OK;
    lks_buf text = {0}, reasoning = {0};

    if (json_is_string(content))
        return LKS_OK;
    if (lks_is_given(content) && !json_is_array(content))
        return lks_fail(err, LKS_EINVAL, "content must be a string or a list of parts");
    for (size_t i = 0, n_texts = 0; i < json_array_size(content) && rc == LKS_OK; i++) {
        const json_t *part = json_array_get(content, i);

        if (is_reply && lks_field_is(part, "type", "thinking")) {
            lks_buf_puts(&reasoning, reasoning.size > 0 ? "\n" : "");
            rc = add_thinking(part, i, &reasoning, err);
        } else {
            lks_buf_puts(&text, n_texts++ > 0 ? "\n" : "");
            rc = add_part(part, i, &text, err);
        }
    }
    if (reasoning.size > 0)
        json_object_set_new(message, "reasoning_content",
                            json_stringn(reasoning.data, reasoning.size));
    lks_buf_free(&reasoning);
    json_object_set_new(message, "content", json_stringn(text.data ? text.data : "", text.size));
    lks_buf_free(&text);
    return rc;
}

/* When a model declines, the API puts its words in a field that no template reads. */
static void use_refusal(json_t *message)
{
    json_t *refusal = json_object_get(message, "refusal");

    if (json_is_string(refusal) && json_string_length(json_object_get(message, "content")) == 0)
        json_object_set(message, "content", refusal);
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
        const lks_text text = lks_field_text(json_object_get(function, "arguments"));
        json_error_t error;

        *argument_bytes += text.size;
        if (*argument_bytes > MAX_ARGUMENT_BYTES)
            return lks_fail(err, LKS_EINVAL, "the arguments of tool_calls pass the limit of %d MiB",
                            MAX_ARGUMENT_BYTES >> 20);
        if (!text.data)
            continue;

        json_t *parsed =
            text.size ? lks_json_load_big(text, JSON_ALLOW_NUL, &error) : json_object();

        if (json_object_set_new(function, "arguments", parsed) != 0)
            return lks_fail(err, LKS_EINVAL, "tool_calls[%zu].function.arguments is not JSON: %s",
                            i, error.text);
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
    use_refusal(message);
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
