/* Values as text: Python's str() and repr(), and its json.dumps(). */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

#include "text/jinja/value.h"

typedef struct {
    lks_render *run;
    const lks_json_style *json; /* NULL for repr() */
    lks_builder out;
    int level;
} printer;

static void print_value(printer *p, lks_value value);

static void put(printer *p, const char *text)
{
    lks_builder_puts(p->run, &p->out, text);
}

/* The fewest digits that read back as x, with an exponent only below 1e-4 and from 1e16. */
static void print_float(printer *p, double x)
{
    char text[32];
    int decimals = 0;

    if (!isfinite(x)) {
        put(p, x < 0 ? "-" : "");
        put(p, isnan(x) ? (p->json ? "NaN" : "nan") : (p->json ? "Infinity" : "inf"));
        return;
    }
    for (;; decimals++) {
        lks_render_spend(p->run, 16);
        snprintf(text, sizeof text, "%.*e", decimals, x);
        if (strtod(text, NULL) == x)
            break;
    }
    const int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        put(p, text);
    else
        lks_builder_printf(p->run, &p->out, "%.*f", LKS_MAX(decimals - exponent, 1), x);
}

static bool is_printable(uint32_t c)
{
    return c == ' ' || (utf8proc_category((int32_t)c) > UTF8PROC_CATEGORY_CN &&
                        utf8proc_category((int32_t)c) < UTF8PROC_CATEGORY_ZS);
}

static void print_code(printer *p, uint32_t c)
{
    lks_render_spend(p->run, 4);
    if (c > 0xFFFF && p->json)
        lks_builder_printf(p->run, &p->out, "\\u%04x\\u%04x", 0xD7C0 + (c >> 10),
                           0xDC00 + (c & 0x3FF));
    else if (c > 0xFFFF)
        lks_builder_printf(p->run, &p->out, "\\U%08x", c);
    else if (c > 0xFF || p->json)
        lks_builder_printf(p->run, &p->out, "\\u%04x", c);
    else
        lks_builder_printf(p->run, &p->out, "\\x%02x", c);
}

static void print_string(printer *p, lks_text text)
{
    const bool double_quotes =
        p->json || (memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size));
    const char *quote = double_quotes ? "\"" : "'";
    const char *escaped = p->json ? "\\\n\r\t\b\f" : "\\\n\r\t", *letters = "\\nrtbf";

    lks_render_spend_bytes(p->run, text.size);
    put(p, quote);
    for (size_t at = 0; at < text.size;) {
        const uint32_t c = lks_utf8_next(text.data, &at);
        const char *escape = c > 0 && c < 0x80 ? strchr(escaped, (int)c) : NULL;

        if (escape || c == (uint32_t)*quote) {
            put(p, "\\");
            lks_builder_put_char(p->run, &p->out, escape ? (uint32_t)letters[escape - escaped] : c);
        } else if (p->json ? c < ' ' || (c > '~' && p->json->ensure_ascii) : !is_printable(c)) {
            print_code(p, c);
        } else {
            lks_builder_put_char(p->run, &p->out, c);
        }
    }
    put(p, quote);
}

static void start_line(printer *p)
{
    if (!p->json || !p->json->indent.data)
        return;
    put(p, "\n");
    lks_render_spend(p->run, (size_t)p->level);
    for (int i = 0; i < p->level; i++)
        lks_builder_add(p->run, &p->out, p->json->indent);
}

static void print_pair(printer *p, const lks_value pair[2])
{
    const bool add_quotes = p->json && pair[0].type != LKS_V_STRING;

    if (add_quotes && !lks_value_is(pair[0], LKS_NUMBERS | LKS_TYPE(NONE)))
        lks_value_refuse(p->run, "make a JSON key of", pair[0]);
    put(p, add_quotes ? "\"" : "");
    print_value(p, pair[0]);
    put(p, add_quotes ? "\"" : "");
    lks_builder_add(p->run, &p->out, p->json ? p->json->colon : lks_text_of(": "));
    print_value(p, pair[1]);
}

static void print_container(printer *p, lks_value value)
{
    const bool is_dict = value.type == LKS_V_DICT, is_tuple = value.type == LKS_V_TUPLE && !p->json;
    const lks_values *items = is_dict ? lks_dict_pairs(p->run, value.values).values : value.values;

    if (is_dict && p->json && p->json->sort_keys)
        items = lks_values_sort(p->run, items, items->items, false).values;
    put(p, is_dict ? "{" : is_tuple ? "(" : "[");
    p->level++;
    for (size_t i = 0; i < items->count; i++) {
        if (i > 0)
            lks_builder_add(p->run, &p->out, p->json ? p->json->comma : lks_text_of(", "));
        start_line(p);
        if (is_dict)
            print_pair(p, items->items[i].values->items);
        else
            print_value(p, items->items[i]);
    }
    p->level--;
    if (items->count > 0)
        start_line(p);
    put(p, is_dict ? "}" : !is_tuple ? "]" : items->count == 1 ? ",)" : ")");
}

static void print_value(printer *p, lks_value value)
{
    lks_render_enter(p->run);
    if (value.type == LKS_V_NONE)
        put(p, p->json ? "null" : "None");
    else if (value.type == LKS_V_BOOL)
        put(p, value.integer ? (p->json ? "true" : "True") : (p->json ? "false" : "False"));
    else if (value.type == LKS_V_INT)
        lks_builder_printf(p->run, &p->out, "%" PRId64, value.integer);
    else if (value.type == LKS_V_FLOAT && value.spelling)
        put(p, value.spelling);
    else if (value.type == LKS_V_FLOAT)
        print_float(p, value.real);
    else if (value.type == LKS_V_STRING)
        print_string(p, value.text);
    else if (lks_value_is(value, LKS_ARRAYS | LKS_TYPE(DICT)))
        print_container(p, value);
    else if (value.type == LKS_V_UNDEFINED && !p->json)
        put(p, "Undefined");
    else /* Python would print an address. */
        lks_value_refuse(p->run, "print", value);
    lks_render_leave(p->run);
}

lks_text lks_value_to_json(lks_render *run, lks_value value, const lks_json_style *style)
{
    printer p = {run, style, .level = 0};

    print_value(&p, value);
    return lks_builder_text(&p.out);
}

lks_text lks_value_repr(lks_render *run, lks_value value)
{
    return lks_value_to_json(run, value, NULL);
}

lks_text lks_value_print(lks_render *run, lks_value value)
{
    if (value.type == LKS_V_STRING)
        return value.text;
    return value.type == LKS_V_UNDEFINED ? lks_text_of("") : lks_value_repr(run, value);
}
