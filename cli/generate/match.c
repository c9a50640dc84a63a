#include "cli/generate/match.h"

#include <inttypes.h>
#include <string.h>

#include "cli/generate/settings.h"

const char *lks_result_string(const json_t *line, const char *name)
{
    return json_string_value(json_object_get(line, name));
}

/* What is checked of a line in OpenAI's format, by the names that the native one has for it. */
static json_t *from_openai(const json_t *line)
{
    const json_t *body = json_object_get(json_object_get(line, "response"), "body");

    return json_pack("{sO sO sO* sO* sO*}", "id", json_object_get(line, "custom_id"), "digest",
                     json_object_get(line, "id"), "error",
                     json_object_get(json_object_get(line, "error"), "message"), "fingerprint",
                     json_object_get(body, "system_fingerprint"), "chat_template_date",
                     json_object_get(body, "chat_template_date"));
}

json_t *lks_result_parse(const char *text, size_t size)
{
    json_t *line =
        size <= LKS_MAX_RESULT_BYTES ? json_loadb(text, size, JSON_ALLOW_NUL, NULL) : NULL;

    if (json_object_get(line, "id") && (json_is_array(json_object_get(line, "token_ids")) ||
                                        json_is_string(json_object_get(line, "error"))))
        return line;

    json_t *converted = json_object_get(line, "response") ? from_openai(line) : NULL;

    json_decref(line);
    return converted;
}

static const char *id_of(const lks_batch_item *item)
{
    return item->id ? item->id : "null";
}

static bool has_id(const json_t *line, const char *id)
{
    char *text = json_dumps(json_object_get(line, "id"), JSON_ENCODE_ANY);
    const bool same = text && strcmp(text, id) == 0;

    free(text);
    return same;
}

static bool has_tokens(const json_t *list, const lks_token_list *tokens)
{
    bool same = json_array_size(list) == tokens->count;

    for (size_t i = 0; same && i < tokens->count; i++)
        same = json_integer_value(json_array_get(list, i)) == tokens->items[i];
    return same;
}

const char *lks_find_other_request(const json_t *line, const lks_batch_item *item, int32_t index)
{
    const json_t *choice = json_object_get(line, "index");
    const char *digest = lks_result_string(line, "digest");
    const bool error = lks_result_string(line, "error");

    /* A line that could not be read had no id. */
    if (!has_id(line, id_of(item)) && !(error && has_id(line, "null")))
        return "the id differs";
    if (error)
        return index == 0 ? NULL : "it is an error";
    if (item->error)
        return NULL;
    if (!digest != !item->digest)
        return "the one is in OpenAI's format, and the other is not";
    if (digest)
        return strcmp(digest, item->digest) == 0 ? NULL
                                                 : "its body, or a flag that it takes, differs";
    if (!choice != (item->requests->n == 1) || json_integer_value(choice) != index)
        return "n differs";
    if ((uint64_t)json_integer_value(json_object_get(line, "seed")) !=
        item->requests->sampling.seed)
        return "the seed differs";
    return NULL;
}

const char *lks_find_other_settings(const json_t *line, const lks_batch_item *item)
{
    const lks_request *request = item->requests;
    const char *reason = lks_result_string(line, "finish_reason");
    const char *settings = lks_result_string(line, "settings_hash");
    const int64_t length = (int64_t)json_array_size(json_object_get(line, "token_ids"));

    if (item->error)
        return "that request is now refused";
    if (item->digest)
        return NULL;
    if (!has_tokens(json_object_get(line, "prompt_token_ids"), &request->prompt))
        return request->chat_date[0] && !lks_result_string(line, "chat_template_date")
                   ? "the prompt's tokens differ (give the day of the first run with "
                     "--chat-template-date)"
                   : "the prompt's tokens differ";
    if (length > request->sampling.max_tokens ||
        (length < request->sampling.max_tokens && reason && strcmp(reason, "length") == 0))
        return "max_tokens differs";
    if (!settings || strcmp(settings, lks_hash_settings(request).hex) != 0)
        return "temperature, stop or another such field differs, in that line or in a flag or "
               "default that it takes";
    return NULL;
}

void lks_describe_mismatch(const lks_batch_item *item, const char *difference, lks_error *out)
{
    lks_error_set(out, LKS_EEXIST,
                  "is not the result of line %" PRIu64 " of the input (id %.100s): %s%s%.300s",
                  item->line, id_of(item), difference, item->error ? "; " : "",
                  item->error ? item->error->message : "");
}
