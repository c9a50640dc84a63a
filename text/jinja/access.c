/* Attributes, items and slices. What is missing is undefined, and only using it is an error. */
#include "text/jinja/builtins.h"

static lks_value loop_attribute(lks_render *run, lks_value loop, lks_text name)
{
    const size_t at = loop.position, count = loop.values->count;
    const struct {
        const char *name;
        lks_value value;
    } attributes[] = {
        {"index0", LKS_INT(at)},
        {"index", LKS_INT(at + 1)},
        {"first", LKS_BOOL(at == 0)},
        {"last", LKS_BOOL(at + 1 == count)},
        {"length", LKS_INT(count)},
        {"revindex", LKS_INT(count - at)},
        {"revindex0", LKS_INT(count - at - 1)},
        {"previtem", at > 0 ? loop.values->items[at - 1] : LKS_UNDEFINED(name)},
        {"nextitem", at + 1 < count ? loop.values->items[at + 1] : LKS_UNDEFINED(name)},
    };

    for (size_t i = 0; i < LKS_COUNT(attributes); i++)
        if (lks_text_is(name, attributes[i].name))
            return attributes[i].value;
    lks_render_fail(run, LKS_EUNSUPPORTED, "loop.%.*s is not supported", LKS_QUOTE(name));
}

static lks_value bind_method(lks_render *run, const lks_builtin *method, lks_value value)
{
    lks_value *self = lks_render_alloc(run, 1, sizeof *self);

    *self = value;
    return (lks_value){.type = LKS_V_BUILTIN, .builtin = method, .self = self};
}

static const lks_value *find_entry(lks_render *run, lks_value value, lks_value key)
{
    if (value.type == LKS_V_UNDEFINED)
        lks_value_refuse(run, "look into", value);
    if (!lks_value_is(value, LKS_TYPE(DICT) | LKS_TYPE(NAMESPACE)))
        return NULL;
    return lks_dict_find(run, value.values, key);
}

lks_value lks_value_attribute(lks_render *run, lks_value value, lks_text name)
{
    const lks_builtin *method = lks_find_method(value, name);

    if (method)
        return bind_method(run, method, value);
    if (value.type == LKS_V_LOOP)
        return loop_attribute(run, value, name);

    const lks_value *entry = find_entry(run, value, LKS_STRING(name));
    return entry ? *entry : LKS_UNDEFINED(name);
}

/* Moves over `count` characters, in either direction. They must be there. */
static size_t move_over(lks_text text, size_t at, int64_t count)
{
    for (; count > 0; count--)
        lks_utf8_next(text.data, &at);
    for (; count < 0; count++)
        lks_utf8_previous(text.data, &at);
    return at;
}

/* The `count` items at start, start + step and so on, which must be there. */
static lks_value take(lks_render *run, lks_value value, int64_t start, int64_t step, int64_t count)
{
    if (value.type != LKS_V_STRING) {
        const lks_value part = lks_value_container(run, value.type);

        if (step == 1 && count > 0)
            *part.values = (lks_values){value.values->items + start, (size_t)count, (size_t)count};
        for (int64_t i = 0; step != 1 && i < count; i++)
            lks_values_push(run, part.values, value.values->items[start + i * step]);
        return part;
    }
    const lks_text text = value.text;
    size_t at = count > 0 ? move_over(text, 0, start) : 0;
    lks_builder out = {0};

    if (step == 1)
        return lks_string_like(value, lks_text_slice(text, at, move_over(text, at, count)));
    for (int64_t i = 0; i < count; i++) {
        at = move_over(text, at, i > 0 ? step : 0);
        lks_builder_add(run, &out, lks_text_slice(text, at, move_over(text, at, 1)));
    }
    return lks_string_like(value, lks_builder_text(&out));
}

lks_value lks_value_item(lks_render *run, lks_value value, lks_value key)
{
    const lks_value *entry = find_entry(run, value, key);

    if (entry)
        return *entry;
    if (key.type == LKS_V_STRING)
        return lks_value_attribute(run, value, key.text);
    if (!lks_value_is(key, LKS_INTEGERS))
        return LKS_UNDEFINED(lks_text_of("item"));
    if (lks_value_is(value, LKS_ARRAYS | LKS_TYPE(STRING))) {
        const int64_t length = (int64_t)lks_value_length(run, value);
        const int64_t at = key.integer < 0 ? key.integer + length : key.integer;

        if (at >= 0 && at < length)
            return value.type == LKS_V_STRING ? take(run, value, at, 1, 1)
                                              : value.values->items[at];
    }
    lks_builder name = {0};
    lks_builder_printf(run, &name, "item %lld", (long long)key.integer);
    return LKS_UNDEFINED(lks_builder_text(&name));
}

static int64_t clamp_bound(lks_render *run, lks_value bound, int64_t length, bool back,
                           int64_t otherwise)
{
    if (bound.type == LKS_V_NONE)
        return otherwise;
    const int64_t at = lks_value_integer(run, bound);
    return at < 0 ? LKS_MAX(at + length, -(int64_t)back) : LKS_MIN(at, length - back);
}

lks_value lks_value_slice(lks_render *run, lks_value value, const lks_value bounds[3])
{
    if (!lks_value_is(value, LKS_ARRAYS | LKS_TYPE(STRING)))
        lks_value_refuse(run, "slice", value);
    const int64_t length = (int64_t)lks_value_length(run, value);
    const int64_t step = bounds[2].type == LKS_V_NONE ? 1 : lks_value_integer(run, bounds[2]);
    const bool back = step < 0;
    const int64_t start = clamp_bound(run, bounds[0], length, back, back ? length - 1 : 0);
    const int64_t stop = clamp_bound(run, bounds[1], length, back, back ? -1 : length);

    return take(run, value, start, step, (int64_t)lks_range_length(run, start, stop, step));
}
