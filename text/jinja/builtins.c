/* How built-in functions are found and called, and the global ones. */
#include "text/jinja/builtins.h"

enum { MAX_RANGE = 100000 }; /* as in jinja2's sandbox */

const lks_builtin *lks_find_builtin(const lks_builtin *table, lks_text name)
{
    for (; table->name && name.size > 0; table++)
        if (table->name[0] == name.data[0] && lks_text_is(name, table->name))
            return table;
    return NULL;
}

static void bind_arguments(lks_render *run, const lks_builtin *builtin, lks_jinja_call *call)
{
    const lks_values *positional = &call->given->positional, *named = &call->given->named;
    size_t used = 0;

    for (size_t i = 0; i < LKS_MAX_PARAMETERS && builtin->parameters[i]; i++) {
        const lks_value *given =
            i < positional->count
                ? &positional->items[i]
                : lks_dict_find(run, named, LKS_STRING(lks_text_of(builtin->parameters[i])));

        if (given) {
            call->arg[i] = *given;
            used++;
        } else if (i < (size_t)builtin->required) {
            lks_render_fail(run, LKS_EINVAL, "%s needs the argument '%s'", builtin->name,
                            builtin->parameters[i]);
        }
    }
    if (used < positional->count + named->count / 2)
        lks_render_fail(run, LKS_EUNSUPPORTED, "%s was given an argument that is not supported",
                        builtin->name);
}

lks_value lks_call_builtin(lks_render *run, const lks_builtin *builtin, lks_value self,
                           const lks_jinja_arguments *arguments)
{
    lks_jinja_call call = {.self = self, .given = arguments, .variant = builtin->variant};

    if (!builtin->parameters[0] || builtin->parameters[0][0] != '*')
        bind_arguments(run, builtin, &call);
    lks_render_enter(run);
    const lks_value result = builtin->function(run, &call);
    lks_render_leave(run);
    return result;
}

static lks_value global_range(lks_render *run, const lks_jinja_call *call)
{
    const bool has_start = call->arg[1].type != LKS_V_ABSENT;
    const int64_t start = has_start ? lks_value_integer(run, call->arg[0]) : 0;
    const int64_t stop = lks_value_integer(run, call->arg[has_start]);
    const int64_t step =
        call->arg[2].type != LKS_V_ABSENT ? lks_value_integer(run, call->arg[2]) : 1;
    const uint64_t count = lks_range_length(run, start, stop, step);
    const lks_value range = lks_value_container(run, LKS_V_LIST);

    if (count > MAX_RANGE)
        lks_render_fail(run, LKS_EFULL, "a range is longer than the limit of %d", MAX_RANGE);
    range.values->items = lks_render_alloc(run, count, sizeof(lks_value));
    range.values->capacity = count;
    for (uint64_t i = 0; i < count; i++)
        lks_values_push(run, range.values, LKS_INT((uint64_t)start + i * (uint64_t)step));
    return range;
}

/* dict() and namespace(): from a dict or a list of pairs, and then from named arguments. */
static lks_value global_mapping(lks_render *run, const lks_jinja_call *call)
{
    const lks_values *positional = &call->given->positional, *named = &call->given->named;
    const lks_value result = lks_value_container(run, (lks_value_type)call->variant);

    if (positional->count > 1)
        lks_render_fail(run, LKS_EINVAL, "dict and namespace take at most one unnamed argument");
    if (positional->count == 1) {
        const lks_value source = positional->items[0];
        const lks_values *pairs = lks_value_items(
            run, source.type == LKS_V_DICT ? lks_dict_pairs(run, source.values) : source);

        for (size_t i = 0; i < pairs->count; i++) {
            const lks_values *pair = lks_value_items(run, pairs->items[i]);

            if (pair->count != 2)
                lks_render_fail(run, LKS_EINVAL, "dict and namespace need pairs");
            lks_dict_set(run, result.values, pair->items[0], pair->items[1]);
        }
    }
    for (size_t i = 0; i < named->count; i += 2)
        lks_dict_set(run, result.values, named->items[i], named->items[i + 1]);
    return result;
}

static lks_value global_raise(lks_render *run, const lks_jinja_call *call)
{
    const lks_text message = lks_value_print(run, call->arg[0]);

    run->line = 0; /* The message is for the template's user, not for its author. */
    lks_render_fail(run, LKS_EINVAL, "%.*s", LKS_QUOTE(message));
}

/* Replaces the directives in which a Python datetime without a zone differs from C. Seconds since
 * the epoch are counted in UTC, so that the host's zone cannot show. */
static const char *format_for_c(lks_render *run, lks_text format)
{
    lks_builder out = {0};

    lks_builder_puts(run, &out, " "); /* so that 0 from strftime means "too long" */
    for (size_t at = 0, end; at < format.size; at = end) {
        struct tm now = run->clock->now;

        end = at + 1;
        if (format.data[at] == '%')
            while (end < format.size && strchr("_-^#0123456789EO", format.data[end++]))
                ;
        const int directive = end - at > 1 ? format.data[end - 1] : 0;

        if (directive == 'f')
            lks_builder_puts(run, &out, "000000");
        else if (directive == 's')
            lks_builder_printf(run, &out, "%lld", (long long)timegm(&now));
        else if (directive != 'z' && directive != 'Z')
            lks_builder_add(run, &out, lks_text_slice(format, at, end));
    }
    lks_builder_put_char(run, &out, 0);
    return out.data;
}

static lks_value global_strftime(lks_render *run, const lks_jinja_call *call)
{
    const lks_text given = lks_value_string(run, call->arg[0]);
    const char *format = format_for_c(run, given);
    lks_builder out = {0};
    char date[1024];

    lks_render_spend(run, sizeof date / 16 + given.size);
    run->clock->read = true;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* No format of strftime reads arguments. */
    const size_t size = strftime(date, sizeof date, format, &run->clock->now);
#pragma GCC diagnostic pop
    if (size == 0)
        lks_render_fail(run, LKS_EFULL, "a date is longer than the limit of %zu bytes",
                        sizeof date - 2);
    lks_builder_add(run, &out, (lks_text){date + 1, lks_utf8_valid(date + 1, size - 1)});
    return LKS_STRING(lks_builder_text(&out));
}

const lks_builtin lks_globals[] = {
    {"dict", global_mapping, {"*"}, 0, LKS_V_DICT},
    {"namespace", global_mapping, {"*"}, 0, LKS_V_NAMESPACE},
    {"raise_exception", global_raise, {"message"}, 1, 0},
    {"range", global_range, {"start", "stop", "step"}, 1, 0},
    {"strftime_now", global_strftime, {"format"}, 1, 0},
    {0},
};
