#include "text/jinja/value.h"

#include "text/big_numbers.h"

lks_value lks_value_container(lks_render *run, lks_value_type type)
{
    return (lks_value){.type = type, .values = lks_render_alloc(run, 1, sizeof(lks_values))};
}

void lks_values_push(lks_render *run, lks_values *values, lks_value item)
{
    values->items =
        lks_render_grow(run, values->items, values->count, &values->capacity, sizeof item);
    values->items[values->count++] = item;
}

lks_value *lks_dict_find(lks_render *run, const lks_values *dict, lks_value key)
{
    for (size_t i = 0; i < dict->count; i += 2)
        if (lks_value_equal(run, dict->items[i], key))
            return &dict->items[i + 1];
    return NULL;
}

void lks_dict_set(lks_render *run, lks_values *dict, lks_value key, lks_value value)
{
    lks_value *place = lks_dict_find(run, dict, key);

    if (place) {
        *place = value;
    } else {
        lks_values_push(run, dict, key);
        lks_values_push(run, dict, value);
    }
}

lks_value lks_dict_pairs(lks_render *run, const lks_values *dict)
{
    const lks_value pairs = lks_value_container(run, LKS_V_LIST);

    for (size_t i = 0; i < dict->count; i += 2) {
        const lks_value pair = lks_value_container(run, LKS_V_TUPLE);

        *pair.values = (lks_values){dict->items + i, 2, 2};
        lks_values_push(run, pairs.values, pair);
    }
    return pairs;
}

static lks_value container_from_json(lks_render *run, json_t *json)
{
    const lks_value result =
        lks_value_container(run, json_is_array(json) ? LKS_V_LIST : LKS_V_DICT);

    lks_render_enter(run);
    for (size_t i = 0; i < json_array_size(json); i++)
        lks_values_push(run, result.values, lks_value_from_json(run, json_array_get(json, i)));
    for (void *it = json_object_iter(json); it; it = json_object_iter_next(json, it)) {
        lks_values_push(run, result.values, LKS_STRING(lks_text_of(json_object_iter_key(it))));
        lks_values_push(run, result.values, lks_value_from_json(run, json_object_iter_value(it)));
    }
    lks_render_leave(run);
    return result;
}

lks_value lks_value_from_json(lks_render *run, const json_t *json)
{
    const char *big = lks_big_number(json).data;

    if (big)
        return (lks_value){.type = LKS_V_FLOAT, .real = strtod(big, NULL), .spelling = big};
    switch (json_typeof(json)) {
    case JSON_OBJECT:
    case JSON_ARRAY:
        return container_from_json(run, (json_t *)json); /* jansson's iterators lack const */
    case JSON_STRING:
        return LKS_STRING(((lks_text){json_string_value(json), json_string_length(json)}));
    case JSON_INTEGER:
        return LKS_INT(json_integer_value(json));
    case JSON_REAL:
        return LKS_FLOAT(json_real_value(json));
    case JSON_NULL:
        return LKS_NONE;
    default:
        return LKS_BOOL(json_is_true(json));
    }
}

const char *lks_value_type_name(lks_value value)
{
    static const char *const names[] = {"a missing argument",
                                        "an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "a generator",
                                        "a dict",
                                        "a namespace",
                                        "a loop",
                                        "a macro",
                                        "a function"};

    return names[value.type];
}

void lks_value_refuse(lks_render *run, const char *action, lks_value value)
{
    if (value.type == LKS_V_UNDEFINED)
        lks_render_fail(run, LKS_EINVAL, "'%.*s' is undefined", LKS_QUOTE(value.text));
    lks_render_fail(run, LKS_EINVAL, "cannot %s %s", action, lks_value_type_name(value));
}

bool lks_value_true(lks_value value)
{
    if (lks_value_is(value, LKS_INTEGERS))
        return value.integer != 0;
    if (value.type == LKS_V_FLOAT)
        return value.real != 0;
    if (value.type == LKS_V_STRING)
        return value.text.size > 0;
    if (lks_value_is(value, LKS_ARRAYS | LKS_TYPE(DICT)))
        return value.values->count > 0;
    return !lks_value_is(value, LKS_NOT_GIVEN | LKS_TYPE(UNDEFINED));
}

/* The first index at which two lists differ, or the shorter one's length. */
static size_t common_start(lks_render *run, const lks_values *a, const lks_values *b)
{
    size_t i = 0;

    while (i < a->count && i < b->count && lks_value_equal(run, a->items[i], b->items[i]))
        i++;
    return i;
}

static bool containers_equal(lks_render *run, lks_value a, lks_value b)
{
    if (a.values->count != b.values->count)
        return false;
    if (a.type != LKS_V_DICT)
        return common_start(run, a.values, b.values) == a.values->count;
    for (size_t i = 0; i < a.values->count; i += 2) {
        const lks_value *other = lks_dict_find(run, b.values, a.values->items[i]);

        if (!other || !lks_value_equal(run, a.values->items[i + 1], *other))
            return false;
    }
    return true;
}

bool lks_value_equal(lks_render *run, lks_value a, lks_value b)
{
    lks_render_spend(run, 1);
    if (lks_value_is(a, LKS_INTEGERS) && lks_value_is(b, LKS_INTEGERS))
        return a.integer == b.integer;
    if (lks_value_is(a, LKS_NUMBERS) && lks_value_is(b, LKS_NUMBERS))
        return lks_value_real(run, a) == lks_value_real(run, b);
    if (a.type != b.type)
        return false;
    switch (a.type) {
    case LKS_V_STRING:
        lks_render_spend(run, a.text.size == b.text.size ? a.text.size / 16 : 0);
        return lks_text_equal(a.text, b.text);
    case LKS_V_LIST:
    case LKS_V_TUPLE:
    case LKS_V_DICT: {
        lks_render_enter(run);
        const bool equal = a.values == b.values || containers_equal(run, a, b);
        lks_render_leave(run);
        return equal;
    }
    case LKS_V_GENERATOR:
    case LKS_V_NAMESPACE:
    case LKS_V_LOOP:
        return a.values == b.values;
    case LKS_V_MACRO:
        return a.macro == b.macro;
    case LKS_V_BUILTIN:
        return a.builtin == b.builtin && a.self == b.self;
    default:
        return true;
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int lks_value_order(lks_render *run, lks_value a, lks_value b)
{
    if (lks_value_is(a, LKS_INTEGERS) && lks_value_is(b, LKS_INTEGERS))
        return ORDER(a.integer, b.integer);
    if (lks_value_is(a, LKS_NUMBERS))
        return ORDER(lks_value_real(run, a), lks_value_real(run, b));
    if (a.type == LKS_V_STRING) { /* UTF-8 sorts as its characters do. */
        const size_t common = LKS_MIN(a.text.size, lks_value_string(run, b).size);
        const int order = memcmp(a.text.data, b.text.data, common);

        lks_render_spend_bytes(run, common);
        return order ? order : ORDER(a.text.size, b.text.size);
    }
    if (a.type != b.type || !lks_value_is(a, LKS_ARRAYS))
        lks_value_refuse(run, "order", a);

    const size_t at = common_start(run, a.values, b.values);
    if (at == a.values->count || at == b.values->count)
        return ORDER(a.values->count, b.values->count);
    lks_render_enter(run);
    const int order = lks_value_order(run, a.values->items[at], b.values->items[at]);
    lks_render_leave(run);
    return order;
}

/* A merge sort of our own, since a comparison that fails could not jump out of qsort. */
lks_value lks_values_sort(lks_render *run, const lks_values *items, const lks_value *keys,
                          bool reverse)
{
    const size_t count = items->count;
    const lks_value sorted = lks_value_container(run, LKS_V_LIST);
    size_t *order = lks_render_alloc(run, count, sizeof *order);
    size_t *merged = lks_render_alloc(run, count, sizeof *merged);

    for (size_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        lks_render_spend(run, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            const size_t middle = LKS_MIN(start + width, count),
                         end = LKS_MIN(middle + width, count);

            for (size_t i = start, left = start, right = middle; i < end; i++) {
                const bool take_right =
                    left == middle ||
                    (right < end && lks_value_order(run, keys[order[reverse ? left : right]],
                                                    keys[order[reverse ? right : left]]) < 0);

                merged[i] = order[take_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    for (size_t i = 0; i < count; i++)
        lks_values_push(run, sorted.values, items->items[order[i]]);
    return sorted;
}

size_t lks_value_length(lks_render *run, lks_value value)
{
    size_t length = 0;

    if (lks_value_is(value, LKS_ARRAYS))
        return value.values->count;
    if (value.type == LKS_V_DICT)
        return value.values->count / 2;
    if (value.type == LKS_V_UNDEFINED)
        return 0;
    if (value.type != LKS_V_STRING)
        lks_value_refuse(run, "take the length of", value);
    lks_render_spend_bytes(run, value.text.size);
    for (size_t i = 0; i < value.text.size; i++)
        length += (value.text.data[i] & 0xC0) != 0x80;
    return length;
}

lks_values *lks_value_items(lks_render *run, lks_value value)
{
    if (lks_value_is(value, LKS_ARRAYS | LKS_TYPE(GENERATOR)))
        return value.values;
    lks_values *items = lks_value_container(run, LKS_V_LIST).values;

    if (value.type == LKS_V_DICT) {
        for (size_t i = 0; i < value.values->count; i += 2)
            lks_values_push(run, items, value.values->items[i]);
    } else if (value.type == LKS_V_STRING) {
        for (size_t start = 0, end = 0; start < value.text.size; start = end) {
            lks_utf8_next(value.text.data, &end);
            lks_values_push(run, items, LKS_STRING(lks_text_slice(value.text, start, end)));
        }
    } else if (value.type != LKS_V_UNDEFINED) {
        lks_value_refuse(run, "loop over", value);
    }
    return items;
}

static void expect(lks_render *run, lks_value value, unsigned types, const char *wanted)
{
    if (value.type == LKS_V_UNDEFINED)
        lks_value_refuse(run, "use", value);
    if (!lks_value_is(value, types))
        lks_render_fail(run, LKS_EINVAL, "expected %s, not %s", wanted, lks_value_type_name(value));
}

int64_t lks_value_integer(lks_render *run, lks_value value)
{
    expect(run, value, LKS_INTEGERS, "an integer");
    return value.integer;
}

double lks_value_real(lks_render *run, lks_value value)
{
    expect(run, value, LKS_NUMBERS, "a number");
    return value.type == LKS_V_FLOAT ? value.real : (double)value.integer;
}

lks_text lks_value_string(lks_render *run, lks_value value)
{
    expect(run, value, LKS_TYPE(STRING), "a string");
    return value.text;
}
