#include "text/big_numbers.h"

#include <string.h>

#include "base/macros.h"

/* Of the run of a number's characters at the start of the text. */
static size_t number_size(lks_text text)
{
    size_t size = 0;

    while (size < text.size && text.data[size] && strchr("0123456789+-.eE", text.data[size]))
        size++;
    return size;
}

static bool is_big(lks_text text)
{
    json_error_t error;

    if (text.size < strlen("1e309") || number_size(text) < text.size)
        return false;

    json_t *value = json_loadb(text.data, text.size, JSON_DECODE_ANY, &error);
    const bool big = !value && json_error_code(&error) == json_error_numeric_overflow &&
                     (size_t)error.position == text.size;

    json_decref(value);
    return big;
}

static void quote_big_numbers(lks_text text, lks_buf *out)
{
    bool in_string = false;

    for (size_t at = 0, size; at < text.size; at += size) {
        const lks_text rest = lks_text_slice(text, at, text.size);

        size = !in_string ? number_size(rest) : rest.data[0] == '\\' ? 2 : 1;
        size = LKS_MIN(LKS_MAX(size, 1), rest.size);
        in_string ^= rest.data[0] == '"';

        const bool big = is_big(lks_text_slice(rest, 0, size));

        lks_buf_puts(out, big ? "\"\\u0000" : "");
        lks_buf_add(out, rest.data, size);
        lks_buf_puts(out, big ? "\"" : "");
    }
}

json_t *lks_json_load_big(lks_text text, size_t flags, json_error_t *error)
{
    json_error_t own;
    lks_buf quoted = {0};

    error = error ? error : &own;

    json_t *value = json_loadb(text.data, text.size, flags, error);

    if (value || json_error_code(error) != json_error_numeric_overflow)
        return value;
    quote_big_numbers(text, &quoted);
    value = json_loadb(quoted.data, quoted.size, flags | JSON_ALLOW_NUL, error);
    lks_buf_free(&quoted);
    return value;
}

lks_text lks_big_number(const json_t *value)
{
    const char *text = json_string_value(value);
    const size_t size = json_string_length(value);

    if (size == 0 || text[0] != '\0' || !is_big((lks_text){text + 1, size - 1}))
        return (lks_text){0};
    return (lks_text){text + 1, size - 1};
}
