#include "coordinator/api/http/body.h"

#include "text/big_numbers.h"
#include "text/files.h"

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

/* Whether there is one outside the input of a tool_use block, which is the model's own writing. */
static bool has_big_number(json_t *value)
{
    const bool is_call = lks_field_is(value, "type", "tool_use");
    bool found = lks_big_number(value).data != NULL;

    for (size_t i = 0; i < json_array_size(value) && !found; i++)
        found = has_big_number(json_array_get(value, i));
    for (void *it = json_object_iter(value); it && !found; it = json_object_iter_next(value, it))
        found = !(is_call && strcmp(json_object_iter_key(it), "input") == 0) &&
                has_big_number(json_object_iter_value(it));
    return found;
}

static json_t *load(lks_text text, json_error_t *cause)
{
    const size_t flags = LKS_REQUEST_JSON_FLAGS | JSON_DECODE_ANY;
    json_t *body = json_loadb(text.data, text.size, flags, cause);

    if (body || json_error_code(cause) != json_error_numeric_overflow)
        return body;
    body = lks_json_load_big(text, flags, NULL);
    if (!has_big_number(body))
        return body;
    json_decref(body);
    return NULL;
}

static lks_status parse(lks_text text, int most_depth, json_t **out, lks_error *err)
{
    json_error_t cause;

    if (lks_text_starts_with(text, lks_text_of(BYTE_ORDER_MARK)))
        text = lks_text_slice(text, strlen(BYTE_ORDER_MARK), text.size);
    if (text.size == 0)
        return lks_fail(err, LKS_EINVAL, "the body is empty: send a JSON object");
    LKS_TRY(check_shape(text, most_depth, err));
    *out = load(text, &cause);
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
        return lks_body_wrong_value("model", "a string", model, err);

    const char *name = json_string_value(model);

    if (json_string_length(model) == 0 ||
        lks_server_has_model(x->server, name, json_string_length(model)))
        return LKS_OK;
    return lks_fail_field(err, "model", LKS_ENOTFOUND,
                          "the model '%.200s' does not exist: this server has '%s'", name,
                          x->server->model_name);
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
        lks_api_error_classify(error);
    json_decref(body);
}

lks_status lks_body_wrong_value(const char *name, const char *wanted, const json_t *value,
                                lks_error *err)
{
    lks_wrong_value(name, wanted, value, err);
    lks_error_blame(err, name);
    return LKS_EINVAL;
}

lks_status lks_body_blame_input(lks_error *err, const char *input)
{
    return err->field[0] ? err->status : lks_error_blame(err, input);
}

lks_status lks_body_boolean(const json_t *object, const char *name, bool *out, lks_error *err)
{
    const json_t *value = json_object_get(object, name);

    if (json_is_boolean(value))
        *out = json_is_true(value);
    else if (lks_is_given(value))
        return lks_body_wrong_value(name, "true or false", value, err);
    return LKS_OK;
}
