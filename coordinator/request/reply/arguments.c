#include "coordinator/request/reply/arguments.h"

#include "coordinator/request/json_text.h"
#include "text/big_numbers.h"

bool lks_arguments_put_json(lks_arguments *a, char byte)
{
    if (a->in_string ? (unsigned char)byte < ' ' : byte == '<')
        return false;
    if (a->escaped)
        a->escaped = false;
    else if (byte == '"')
        a->in_string = !a->in_string;
    else if (a->in_string)
        a->escaped = byte == '\\';
    else
        a->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    lks_buf_putc(&a->json, byte);
    return true;
}

void lks_arguments_put_raw(lks_arguments *a, char byte)
{
    if (a->open_value == LKS_VALUE_UNTYPED)
        lks_buf_putc(&a->value, byte);
    else if (a->open_value == LKS_VALUE_JSON)
        lks_arguments_put_json(a, byte);
    else if ((unsigned char)byte >= 0x80) /* a part of a character */
        lks_buf_putc(&a->json, byte);
    else
        lks_json_characters(&a->json, &byte, 1);
}

void lks_arguments_put_key(lks_arguments *a, lks_text key)
{
    lks_json_string(&a->json, key.data, key.size);
    lks_buf_puts(&a->json, ": ");
}

static void close_tag(lks_arguments *a)
{
    if (a->open_value == LKS_VALUE_STRING)
        lks_buf_putc(&a->json, '"');
    else if (a->open_value == LKS_VALUE_UNTYPED)
        lks_parameter_write(a->types, lks_buf_text(&a->value), &a->json);
    lks_buf_truncate(&a->value, 0);
    a->open_value = LKS_VALUE_NONE;
}

void lks_arguments_open_tag(lks_arguments *a, lks_text key, const json_t *schema, bool enforced)
{
    const lks_parameter parameter = lks_parameter_find(schema, key);

    close_tag(a);
    lks_buf_puts(&a->json, a->json.size > 0 ? ", " : "{");
    lks_arguments_put_key(a, key);
    a->types = parameter.types;
    if (enforced && !parameter.is_text) {
        a->open_value = LKS_VALUE_JSON;
    } else if (parameter.types == LKS_TYPE_STRING) {
        a->open_value = LKS_VALUE_STRING;
        lks_buf_putc(&a->json, '"');
    } else {
        a->open_value = LKS_VALUE_UNTYPED;
    }
}

void lks_arguments_close_tags(lks_arguments *a)
{
    close_tag(a);
    lks_buf_puts(&a->json, a->json.size > 0 ? "}" : "{}");
}

bool lks_arguments_are_valid(const lks_arguments *a)
{
    json_t *value = lks_json_load_big(lks_buf_text(&a->json), JSON_ALLOW_NUL, NULL);
    const bool valid = json_is_object(value);

    json_decref(value);
    return valid;
}

void lks_arguments_clear(lks_arguments *a)
{
    lks_buf_free(&a->json);
    lks_buf_free(&a->value);
    *a = (lks_arguments){0};
}
