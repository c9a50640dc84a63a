/* Attributes and items. What is missing is undefined, and only using it is an error. */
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
            return value.type == LKS_V_STRING ? lks_value_take(run, value, at, 1, 1)
                                              : value.values->items[at];
    }
    lks_builder name = {0};
    lks_builder_printf(run, &name, "item %lld", (long long)key.integer);
    return LKS_UNDEFINED(lks_builder_text(&name));
}
