/* Python's two ways to format a string: the % operator, and str.format. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>

#include "text/jinja/builtins.h"

/* How one value is written. A character that was not given is 0. */
typedef struct {
    lks_text fill;
    char align, sign, type;
    bool alternate;
    int width, precision; /* the precision is -1 if it was not given */
    int min_digits;       /* of an integer */
} format_spec;

typedef struct {
    lks_render *run;
    lks_text format;
    size_t at;
    lks_builder out;
} formatter;

static const format_spec plain = {.fill = {" ", 1}, .precision = -1};

static bool is_one_of(char c, const char *set)
{
    return c && strchr(set, c);
}

/* Moves over the next character if it is in `set`, and returns it. Otherwise 0. */
static char accept(formatter *f, const char *set)
{
    if (f->at == f->format.size || !is_one_of(f->format.data[f->at], set))
        return 0;
    return f->format.data[f->at++];
}

/* Moves up to the first character in `set`, or to the end, and returns what it passed. */
static lks_text read_until(formatter *f, const char *set)
{
    const size_t start = f->at;

    while (f->at < f->format.size && !is_one_of(f->format.data[f->at], set))
        f->at++;
    return lks_text_slice(f->format, start, f->at);
}

static noreturn void refuse_format(const formatter *f)
{
    lks_render_fail(f->run, LKS_EUNSUPPORTED, "the format '%.*s' is malformed or not supported",
                    LKS_QUOTE(f->format));
}

/* Digits, of which none mean 0. */
static int read_count(formatter *f)
{
    int count = 0;

    for (char digit; (digit = accept(f, "0123456789")) != 0;) {
        count = 10 * count + (digit - '0');
        if (count > LKS_JINJA_MAX_STRING)
            refuse_format(f);
    }
    lks_render_spend(f->run, (size_t)count);
    return count;
}

/* ---- One value ---- */

static void put_repeated(formatter *f, lks_text text, int times)
{
    for (int i = 0; i < times; i++)
        lks_builder_add(f->run, &f->out, text);
}

/* `prefix` is a number's sign and base, which the alignment '=' puts before the padding. */
static void put_padded(formatter *f, const format_spec *spec, lks_text prefix, lks_text body)
{
    const int length = (int)(prefix.size + lks_value_length(f->run, LKS_STRING(body)));
    const int gap = LKS_MAX(spec->width - length, 0);
    const int before = spec->align == '<' ? 0 : spec->align == '^' ? gap / 2 : gap;

    put_repeated(f, spec->fill, spec->align == '=' ? 0 : before);
    lks_builder_add(f->run, &f->out, prefix);
    put_repeated(f, spec->fill, spec->align == '=' ? before : 0);
    lks_builder_add(f->run, &f->out, body);
    put_repeated(f, spec->fill, gap - before);
}

static void put_text(formatter *f, const format_spec *spec, lks_text text)
{
    const lks_value bounds[] = {LKS_NONE, spec->precision < 0 ? LKS_NONE : LKS_INT(spec->precision),
                                LKS_NONE};

    put_padded(f, spec, lks_text_of(""), lks_value_slice(f->run, LKS_STRING(text), bounds).text);
}

static lks_builder sign_of(formatter *f, const format_spec *spec, bool negative)
{
    lks_builder sign = {0};

    if (negative || is_one_of(spec->sign, "+ "))
        lks_builder_put_char(f->run, &sign, negative ? '-' : (uint32_t)spec->sign);
    return sign;
}

static void put_integer(formatter *f, const format_spec *spec, int64_t n)
{
    const char *digits = spec->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef";
    const unsigned base = is_one_of(spec->type, "xX") ? 16
                          : spec->type == 'o'         ? 8
                          : spec->type == 'b'         ? 2
                                                      : 10;
    const size_t room = 64 + (size_t)spec->min_digits;
    char *text = lks_render_alloc(f->run, room, 1);
    lks_builder prefix = sign_of(f, spec, n < 0);
    uint64_t rest = n < 0 ? -(uint64_t)n : (uint64_t)n;
    size_t size = 0;

    do {
        text[room - ++size] = digits[rest % base];
        rest /= base;
    } while (rest > 0 || size < (size_t)spec->min_digits);
    if (spec->alternate && base != 10)
        lks_builder_printf(f->run, &prefix, "0%c", spec->type);
    put_padded(f, spec, lks_builder_text(&prefix), (lks_text){text + room - size, size});
}

static void put_real(formatter *f, const format_spec *spec, double x)
{
    const lks_builder sign = sign_of(f, spec, signbit(x) && !isnan(x));
    const int precision = spec->precision < 0 ? 6 : spec->precision;
    const size_t room = (size_t)precision + 320; /* The largest double has 309 digits. */
    char *text = lks_render_alloc(f->run, room, 1), format[8];

    if (!spec->type) {
        put_padded(f, spec, lks_builder_text(&sign), lks_value_print(f->run, LKS_FLOAT(fabs(x))));
        return;
    }
    lks_render_spend(f->run, room);
    snprintf(format, sizeof format, "%%%s.*%c", spec->alternate ? "#" : "", spec->type);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* The type is one of "eEfFgG". */
    snprintf(text, room, format, precision, fabs(x));
#pragma GCC diagnostic pop
    put_padded(f, spec, lks_builder_text(&sign), lks_text_of(text));
}

static formatter start(lks_render *run, lks_value format)
{
    if (format.markup) /* jinja2 would escape the values for HTML. */
        lks_render_fail(run, LKS_EUNSUPPORTED, "a format that is marked safe is not supported");
    lks_render_spend(run, format.text.size);
    return (formatter){.run = run, .format = format.text};
}

static noreturn void fail_for_values(formatter *f, const char *how_many)
{
    lks_render_fail(f->run, LKS_EINVAL, "the format '%.*s' was given too %s values",
                    LKS_QUOTE(f->format), how_many);
}

static lks_value named_value(formatter *f, const lks_values *dict, lks_text name)
{
    const lks_value *found = lks_dict_find(f->run, dict, LKS_STRING(name));

    if (!found)
        lks_render_fail(f->run, LKS_EINVAL, "a format was given no value named '%.*s'",
                        LKS_QUOTE(name));
    return *found;
}

/* ---- %(name)-08.3f ---- */

static format_spec read_percent_spec(formatter *f)
{
    format_spec spec = plain;
    bool zeros = false;

    for (char flag; (flag = accept(f, "-+ #0")) != 0;) {
        if (flag == '-')
            spec.align = '<';
        else if (flag == '+' || (flag == ' ' && !spec.sign))
            spec.sign = flag;
        spec.alternate |= flag == '#';
        zeros |= flag == '0';
    }
    spec.width = read_count(f);
    if (accept(f, "."))
        spec.precision = read_count(f);
    spec.type = accept(f, "srdiuoxXeEfFgG");
    if (!spec.type)
        refuse_format(f);
    if (zeros && !spec.align && !is_one_of(spec.type, "sr")) {
        spec.align = '=';
        spec.fill = lks_text_of("0");
    }
    spec.min_digits = LKS_MAX(spec.precision, 0);
    return spec;
}

static void put_percent(formatter *f, lks_value value)
{
    const format_spec spec = read_percent_spec(f);

    if (spec.type == 's')
        put_text(f, &spec, lks_value_print(f->run, value));
    else if (spec.type == 'r')
        put_text(f, &spec, lks_value_repr(f->run, value));
    else if (is_one_of(spec.type, "eEfFgG"))
        put_real(f, &spec, lks_value_real(f->run, value));
    else if (is_one_of(spec.type, "diu") && value.type == LKS_V_FLOAT && fabs(value.real) < 0x1p63)
        put_integer(f, &spec, (int64_t)value.real);
    else
        put_integer(f, &spec, lks_value_integer(f->run, value));
}

lks_value lks_string_percent(lks_render *run, lks_value format, lks_value given)
{
    const lks_values values =
        given.type == LKS_V_TUPLE ? *given.values : (lks_values){&given, 1, 1};
    formatter f = start(run, format);
    size_t used = 0;

    for (;;) {
        lks_builder_add(run, &f.out, read_until(&f, "%"));
        if (!accept(&f, "%"))
            break;
        if (accept(&f, "%")) {
            lks_builder_puts(run, &f.out, "%");
        } else if (accept(&f, "(")) {
            const lks_text name = read_until(&f, "()");

            if (given.type != LKS_V_DICT || !accept(&f, ")"))
                refuse_format(&f);
            put_percent(&f, named_value(&f, given.values, name));
        } else if (used < values.count) {
            put_percent(&f, values.items[used++]);
        } else {
            fail_for_values(&f, "few");
        }
    }
    if (used < values.count && given.type != LKS_V_DICT)
        fail_for_values(&f, "many");
    return LKS_STRING(lks_builder_text(&f.out));
}

/* ---- {name!r:*^+8.3f} ---- */

static void read_alignment(formatter *f, format_spec *spec)
{
    const size_t first = f->at;

    if (first < f->format.size && f->format.data[first] != '}') {
        lks_utf8_next(f->format.data, &f->at);
        spec->fill = lks_text_slice(f->format, first, f->at);
        spec->align = accept(f, "<>^=");
    }
    if (!spec->align) {
        f->at = first;
        spec->fill = (lks_text){0};
        spec->align = accept(f, "<>^=");
    }
}

/* What follows the colon, if there is one. */
static format_spec read_field_spec(formatter *f, bool is_number)
{
    format_spec spec = plain;

    read_alignment(f, &spec);
    spec.sign = accept(f, "+- ");
    spec.alternate = accept(f, "#") != 0;

    const bool zeros = accept(f, "0") != 0;

    if (!spec.fill.data)
        spec.fill = lks_text_of(zeros ? "0" : " ");
    if (!spec.align)
        spec.align = (char)(!is_number ? '<' : zeros ? '=' : '>');
    spec.width = read_count(f);
    if (accept(f, "."))
        spec.precision = read_count(f);
    spec.type = accept(f, is_number ? "bdoxXeEfFgG" : "s");
    return spec;
}

static void put_with_spec(formatter *f, lks_value value)
{
    const format_spec spec = read_field_spec(f, lks_value_is(value, LKS_NUMBERS));

    if (!lks_value_is(value, LKS_NUMBERS))
        put_text(f, &spec, lks_value_string(f->run, value));
    else if (!is_one_of(spec.type, "eEfFgG") &&
             (spec.precision >= 0 || (spec.alternate && value.type == LKS_V_FLOAT)))
        refuse_format(f);
    else if (is_one_of(spec.type, "bdoxX") || (!spec.type && value.type != LKS_V_FLOAT))
        put_integer(f, &spec, lks_value_integer(f->run, value));
    else
        put_real(f, &spec, lks_value_real(f->run, value));
}

/* A field names its value, numbers it, or takes the next. */
static lks_value read_field_value(formatter *f, const lks_jinja_arguments *given, size_t *next)
{
    size_t index;

    if (f->at < f->format.size && isdigit((uint8_t)f->format.data[f->at])) {
        index = (size_t)read_count(f);
    } else {
        const lks_text name = read_until(f, "!:{}.[");

        if (name.size > 0)
            return named_value(f, &given->named, name);
        index = (*next)++;
    }
    if (index >= given->positional.count)
        fail_for_values(f, "few");
    return given->positional.items[index];
}

static void put_field(formatter *f, lks_value value)
{
    if (accept(f, "!")) {
        const char conversion = accept(f, "rs");

        if (!conversion)
            refuse_format(f);
        value = LKS_STRING((conversion == 'r' ? lks_value_repr : lks_value_print)(f->run, value));
    }

    const bool has_colon = accept(f, ":") != 0;

    if (accept(f, "}")) {
        lks_builder_add(f->run, &f->out, lks_value_print(f->run, value));
        return;
    }
    if (has_colon)
        put_with_spec(f, value);
    if (!accept(f, "}"))
        refuse_format(f);
}

lks_value lks_string_format(lks_render *run, const lks_jinja_call *call)
{
    formatter f = start(run, call->self);
    size_t next = 0;

    for (;;) {
        lks_builder_add(run, &f.out, read_until(&f, "{}"));

        const char brace[] = {accept(&f, "{}"), '\0'};

        if (!*brace)
            return LKS_STRING(lks_builder_text(&f.out));
        if (accept(&f, brace))
            lks_builder_puts(run, &f.out, brace);
        else if (*brace == '{')
            put_field(&f, read_field_value(&f, call->given, &next));
        else
            refuse_format(&f);
    }
}
