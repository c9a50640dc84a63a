/* Python's operators. Integers have 64 bits, and an overflow is an error. */
#include <math.h>

#include "text/jinja/value.h"

/* The left string grows in place if nothing else has extended it, so that a template which gathers
 * its text in a variable takes linear time. */
static lks_value join_strings(lks_render *run, lks_value left, lks_text right)
{
    if (!left.origin || left.origin->size != left.text.size) {
        left.origin = lks_render_alloc(run, 1, sizeof *left.origin);
        lks_builder_add(run, left.origin, left.text);
    }
    lks_builder_add(run, left.origin, right);
    left.text = lks_builder_text(left.origin);
    return left;
}

lks_value lks_string_as_markup(lks_render *run, lks_value string)
{
    static const char special[] = "&<>'\"";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    lks_builder out = {0};

    if (string.markup)
        return string;
    for (size_t i = 0; i < string.text.size; i++) {
        const char *found = memchr(special, string.text.data[i], LKS_COUNT(entities));

        lks_builder_add(run, &out,
                        found ? lks_text_of(entities[found - special])
                              : lks_text_slice(string.text, i, i + 1));
    }
    return (lks_value){.type = LKS_V_STRING, .markup = true, .text = lks_builder_text(&out)};
}

static void append_items(lks_render *run, lks_values *to, const lks_values *from)
{
    for (size_t i = 0; i < from->count; i++)
        lks_values_push(run, to, from->items[i]);
}

static lks_value add_sequences(lks_render *run, lks_value a, lks_value b)
{
    if (a.type == LKS_V_STRING && (a.markup || b.markup)) /* even with autoescape off */
        return join_strings(run, lks_string_as_markup(run, a), lks_string_as_markup(run, b).text);
    if (a.type == LKS_V_STRING)
        return join_strings(run, a, b.text);

    const lks_value sum = lks_value_container(run, a.type);
    append_items(run, sum.values, a.values);
    append_items(run, sum.values, b.values);
    return sum;
}

static lks_value repeat(lks_render *run, lks_value sequence, int64_t times)
{
    const bool is_string = sequence.type == LKS_V_STRING;
    lks_value result = is_string ? lks_string_like(sequence, lks_text_of(""))
                                 : lks_value_container(run, sequence.type);

    for (int64_t i = 0; i < times; i++) {
        lks_render_spend(run, 1);
        if (is_string)
            result = join_strings(run, result, sequence.text);
        else
            append_items(run, result.values, sequence.values);
    }
    return result;
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent > 0; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* Division rounds down, and a remainder has the divisor's sign. */
static lks_value on_integers(lks_render *run, lks_operator op, int64_t a, int64_t b)
{
    int64_t result = 0;
    bool overflow;

    if (op == LKS_OP_ADD) {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (op == LKS_OP_SUBTRACT) {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (op == LKS_OP_MULTIPLY) {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (op == LKS_OP_POWER) {
        overflow = power_overflows(a, b, &result);
    } else {
        overflow = b == 0 || (a == INT64_MIN && b == -1);
        if (!overflow) {
            const bool down = a % b != 0 && (a < 0) != (b < 0);

            result = op == LKS_OP_MODULO ? a % b + down * b : a / b - down;
        }
    }
    if (overflow)
        lks_render_fail(run, LKS_EINVAL, "an integer needs more than 64 bits");
    return LKS_INT(result);
}

static double on_reals(lks_operator op, double a, double b)
{
    switch (op) {
    case LKS_OP_ADD:
        return a + b;
    case LKS_OP_SUBTRACT:
        return a - b;
    case LKS_OP_MULTIPLY:
        return a * b;
    case LKS_OP_DIVIDE:
        return a / b;
    case LKS_OP_POWER:
        return pow(a, b);
    default: {
        double rest = fmod(a, b);

        rest = rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
        return op == LKS_OP_MODULO ? rest : round((a - rest) / b);
    }
    }
}

static lks_value on_numbers(lks_render *run, lks_operator op, lks_value a, lks_value b)
{
    const bool divides = op == LKS_OP_DIVIDE || op == LKS_OP_FLOOR_DIVIDE || op == LKS_OP_MODULO;

    if (divides && !lks_value_true(b))
        lks_render_fail(run, LKS_EINVAL, "division by zero");
    if (a.type == LKS_V_FLOAT || b.type == LKS_V_FLOAT || op == LKS_OP_DIVIDE ||
        (op == LKS_OP_POWER && b.integer < 0))
        return LKS_FLOAT(on_reals(op, lks_value_real(run, a), lks_value_real(run, b)));
    return on_integers(run, op, a.integer, b.integer);
}

static lks_value arithmetic(lks_render *run, lks_operator op, lks_value a, lks_value b)
{
    static const char *const symbols[] = {"+", "-", "*", "/", "//", "%", "**"};
    const unsigned sequences = LKS_ARRAYS | LKS_TYPE(STRING);

    if (lks_value_is(a, LKS_NUMBERS) && lks_value_is(b, LKS_NUMBERS))
        return on_numbers(run, op, a, b);
    if (op == LKS_OP_ADD && a.type == b.type && lks_value_is(a, sequences))
        return add_sequences(run, a, b);
    if (op == LKS_OP_MULTIPLY && lks_value_is(a, sequences) && lks_value_is(b, LKS_INTEGERS))
        return repeat(run, a, b.integer);
    if (op == LKS_OP_MULTIPLY && lks_value_is(b, sequences) && lks_value_is(a, LKS_INTEGERS))
        return repeat(run, b, a.integer);
    if (op == LKS_OP_MODULO && a.type == LKS_V_STRING)
        return lks_string_percent(run, a, b);
    if (a.type == LKS_V_UNDEFINED || b.type == LKS_V_UNDEFINED)
        lks_value_refuse(run, "use", a.type == LKS_V_UNDEFINED ? a : b);
    lks_render_fail(run, LKS_EINVAL, "cannot apply %s to %s and %s", symbols[op],
                    lks_value_type_name(a), lks_value_type_name(b));
}

static bool contains(lks_render *run, lks_value whole, lks_value part)
{
    if (whole.type == LKS_V_STRING) {
        const lks_text needle = lks_value_string(run, part);

        lks_render_spend_bytes(run, whole.text.size);
        return needle.size == 0 || lks_text_find(whole.text, 0, needle) < whole.text.size;
    }
    if (whole.type == LKS_V_DICT)
        return lks_dict_find(run, whole.values, part) != NULL;

    const lks_values *items = lks_value_items(run, whole);
    for (size_t i = 0; i < items->count; i++)
        if (lks_value_equal(run, items->items[i], part))
            return true;
    return false;
}

lks_value lks_value_operate(lks_render *run, lks_operator op, lks_value a, lks_value b)
{
    switch (op) {
    case LKS_OP_CONCAT:
        if (a.type != LKS_V_STRING || a.markup)
            a = LKS_STRING(lks_value_print(run, a));
        return join_strings(run, a, lks_value_print(run, b));
    case LKS_OP_EQUAL:
    case LKS_OP_UNEQUAL:
        return LKS_BOOL(lks_value_equal(run, a, b) == (op == LKS_OP_EQUAL));
    case LKS_OP_LESS:
    case LKS_OP_GREATER_OR_EQUAL:
        return LKS_BOOL((lks_value_order(run, a, b) < 0) == (op == LKS_OP_LESS));
    case LKS_OP_GREATER:
    case LKS_OP_LESS_OR_EQUAL:
        return LKS_BOOL((lks_value_order(run, a, b) > 0) == (op == LKS_OP_GREATER));
    case LKS_OP_IN:
    case LKS_OP_NOT_IN:
        return LKS_BOOL(contains(run, b, a) == (op == LKS_OP_IN));
    default:
        return arithmetic(run, op, a, b);
    }
}
