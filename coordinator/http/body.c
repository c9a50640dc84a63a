#include "coordinator/http/body.h"

#include <ctype.h>
#include <stdio.h>

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* Three bytes of "{}," take 240 in memory. */
enum { MAX_CONTAINERS = 1 << 18 };

/* Before the parse, because jansson's limit on depth is fixed, and it has none on memory. */
static lks_status check_shape(lks_text text, int most_depth, lks_error *err)
{
    bool in_string = false;
    int64_t depth = 0, containers = 0;

    for (size_t i = 0; i < text.size && depth <= most_depth; i++) {
        const char c = text.data[i];

        if (in_string && c == '\\') {
            i++;
        } else if (c == '"') {
            in_string = !in_string;
        } else if (!in_string) {
            containers += c == '[' || c == '{';
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        }
    }
    if (depth > most_depth)
        return lks_fail(err, LKS_EINVAL,
                        "the JSON nests deeper than the limit of %d (--max-json-depth)",
                        most_depth);
    if (containers > MAX_CONTAINERS)
        return lks_fail(err, LKS_EINVAL, "the JSON has more lists and objects than the limit of %d",
                        MAX_CONTAINERS);
    return LKS_OK;
}

static lks_status parse(lks_text text, int most_depth, json_t **out, lks_error *err)
{
    json_error_t cause;

    if (lks_text_starts_with(text, lks_text_of(BYTE_ORDER_MARK)))
        text = lks_text_slice(text, strlen(BYTE_ORDER_MARK), text.size);
    if (text.size == 0)
        return lks_fail(err, LKS_EINVAL, "the body is empty: send a JSON object");
    LKS_TRY(check_shape(text, most_depth, err));
    *out = json_loadb(text.data, text.size, LKS_REQUEST_JSON_FLAGS | JSON_DECODE_ANY, &cause);
    if (!*out)
        return lks_fail(err, LKS_EINVAL, "invalid JSON at line %d, column %d: %s%s", cause.line,
                        cause.column, cause.text,
                        json_error_code(&cause) == json_error_numeric_overflow
                            ? "; a seed, like any integer, must fit in 64 bits with a sign"
                            : "");
    return json_is_object(*out) ? LKS_OK : lks_wrong_value("the body", "a JSON object", *out, err);
}

static lks_status check_model(lks_exchange *x, const json_t *model, lks_error *err)
{
    if (!lks_is_given(model))
        return LKS_OK;
    if (!json_is_string(model))
        return lks_wrong_value("model", "a string", model, err);

    const char *name = json_string_value(model);

    if (json_string_length(model) == 0 ||
        lks_server_has_model(x->server, name, json_string_length(model)))
        return LKS_OK;
    x->error.code = "model_not_found";
    return lks_fail(err, LKS_ENOTFOUND, "the model '%.200s' does not exist: this server has '%s'",
                    name, x->server->model_name);
}

/* Every refusal names its field, so that is the first word of the message that the body has as a
 * key. A chat's prompt is its messages. */
static void find_param(lks_api_error *error, const json_t *body, const char *input)
{
    for (const char *at = error->cause.message; *at; at++) {
        int length = 0;

        while (isalnum((unsigned char)at[length]) || at[length] == '_' || at[length] == '-')
            length++;
        if (length == 0)
            continue;
        snprintf(error->param, sizeof error->param, "%.*s", length, at);
        if (json_object_get(body, error->param))
            return;
        if (at == error->cause.message && strcmp(error->param, "prompt") == 0)
            break;
        at += length - 1;
    }
    snprintf(error->param, sizeof error->param, "%s", input);
}

void lks_body_read(lks_exchange *x)
{
    lks_api_error *error = &x->error;
    json_t *body = NULL;
    lks_status rc =
        parse(lks_buf_text(&x->body), x->server->options->max_json_depth, &body, &error->cause);

    lks_buf_free(&x->body);
    if (rc == LKS_OK)
        rc = check_model(x, json_object_get(body, "model"), &error->cause);
    if (rc == LKS_OK)
        rc = x->route->read(x, body, &error->cause);
    if (rc != LKS_OK)
        error->status = rc == LKS_ENOTFOUND ? 404 : rc == LKS_EIO ? 500 : 400;
    if (rc == LKS_EUNSUPPORTED)
        error->code = "unsupported_parameter";
    if (rc == LKS_ECONTEXT)
        error->code = "context_length_exceeded";
    if (rc != LKS_OK && json_is_object(body))
        find_param(error, body, x->route->input);
    json_decref(body);
}

lks_status lks_body_boolean(const json_t *object, const char *name, bool *out, lks_error *err)
{
    const json_t *value = json_object_get(object, name);

    if (json_is_boolean(value))
        *out = json_is_true(value);
    else if (lks_is_given(value))
        return lks_wrong_value(name, "true or false", value, err);
    return LKS_OK;
}
