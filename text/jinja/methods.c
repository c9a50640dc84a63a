/* Python's methods of strings and dicts. None of them changes its owner. */
#include "text/jinja/builtins.h"

/* `self` as text, paid for as if it were read once. */
static lks_text subject(lks_render *run, const lks_jinja_call *call)
{
    const lks_text text = lks_value_print(run, call->self);

    lks_render_spend_bytes(run, text.size);
    return text;
}

/* A count that is negative or not given means "all". */
static uint64_t how_many(lks_render *run, lks_value count)
{
    return lks_value_is(count, LKS_NOT_GIVEN) ? UINT64_MAX
                                              : (uint64_t)lks_value_integer(run, count);
}

static bool is_among(lks_render *run, lks_text set, lks_text character)
{
    lks_render_spend_bytes(run, set.size);
    return lks_text_find(set, 0, character) < set.size;
}

lks_value lks_string_strip(lks_render *run, const lks_jinja_call *call)
{
    const lks_text text = subject(run, call);
    size_t start = 0, end = text.size;

    if (lks_value_is(call->arg[0], LKS_NOT_GIVEN))
        return lks_string_like(call->self, lks_text_strip(text, (lks_ends)call->variant));
    const lks_text set = lks_value_string(run, call->arg[0]);
    for (size_t at = start; call->variant & LKS_LEFT && start < end; start = at) {
        lks_utf8_next(text.data, &at);
        if (!is_among(run, set, lks_text_slice(text, start, at)))
            break;
    }
    for (size_t at = end; call->variant & LKS_RIGHT && start < end; end = at) {
        lks_utf8_previous(text.data, &at);
        if (!is_among(run, set, lks_text_slice(text, at, end)))
            break;
    }
    return lks_string_like(call->self, lks_text_slice(text, start, end));
}

static void push_text(lks_render *run, lks_value list, lks_text text, size_t start, size_t end)
{
    lks_values_push(run, list.values, LKS_STRING(lks_text_slice(text, start, end)));
}

/* Cuts at most `cuts` times. An empty separator is found at both ends and between characters. */
static lks_value split_at(lks_render *run, lks_text text, lks_text separator, uint64_t cuts)
{
    const lks_value parts = lks_value_container(run, LKS_V_LIST);
    size_t done = 0;

    for (; cuts > 0; cuts--) {
        size_t at = done;

        if (separator.size > 0) {
            at = lks_text_find(text, done, separator);
            if (at == text.size)
                break;
        } else if (parts.values->count > 0) {
            if (at == text.size)
                break;
            lks_utf8_next(text.data, &at);
        }
        push_text(run, parts, text, done, at);
        done = at + separator.size;
    }
    push_text(run, parts, text, done, text.size);
    return parts;
}

static lks_value split_words(lks_render *run, lks_text text, uint64_t cuts)
{
    const lks_value words = lks_value_container(run, LKS_V_LIST);

    for (; (text = lks_text_strip(text, LKS_LEFT)).size > 0; cuts--) {
        size_t end = cuts > 0 ? 0 : text.size;

        for (size_t at = end;
             end < text.size && !lks_char_is_python_space(lks_utf8_next(text.data, &at));)
            end = at;
        push_text(run, words, text, 0, end);
        text = lks_text_slice(text, end, text.size);
    }
    return words;
}

/* Gives a new list of strings the mark of the one that they came from. */
static lks_value parts_of(lks_value source, lks_value parts)
{
    for (size_t i = 0; i < parts.values->count; i++)
        parts.values->items[i].markup = source.markup;
    return parts;
}

/* A string that one of `owner`'s methods puts into its result. */
static lks_value taken_in(lks_render *run, lks_value owner, lks_value string)
{
    lks_value_string(run, string);
    return owner.markup ? lks_string_as_markup(run, string) : string;
}

static lks_value method_split(lks_render *run, const lks_jinja_call *call)
{
    if (lks_value_is(call->arg[0], LKS_NOT_GIVEN))
        return parts_of(call->self,
                        split_words(run, subject(run, call), how_many(run, call->arg[1])));
    if (lks_value_string(run, call->arg[0]).size == 0)
        lks_render_fail(run, LKS_EINVAL, "split was given an empty separator");
    return parts_of(call->self, split_at(run, subject(run, call), call->arg[0].text,
                                         how_many(run, call->arg[1])));
}

lks_value lks_string_lines(lks_render *run, lks_text text)
{
    const lks_value lines = lks_value_container(run, LKS_V_LIST);
    size_t start = 0;

    for (size_t at = 0; at < text.size;) {
        const size_t end = at;
        const uint32_t c = lks_utf8_next(text.data, &at);

        if ((c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 ||
            c == 0x2029) {
            push_text(run, lines, text, start, end);
            at += c == '\r' && at < text.size && text.data[at] == '\n';
            start = at;
        }
    }
    if (start < text.size)
        push_text(run, lines, text, start, text.size);
    return lines;
}

static lks_value method_splitlines(lks_render *run, const lks_jinja_call *call)
{
    return parts_of(call->self, lks_string_lines(run, subject(run, call)));
}

lks_value lks_string_join(lks_render *run, lks_text separator, const lks_values *items)
{
    lks_builder out = {0};

    lks_render_spend(run, items->count);
    for (size_t i = 0; i < items->count; i++) {
        if (i > 0)
            lks_builder_add(run, &out, separator);
        lks_builder_add(run, &out, lks_value_print(run, items->items[i]));
    }
    return LKS_STRING(lks_builder_text(&out));
}

static lks_value method_join(lks_render *run, const lks_jinja_call *call)
{
    const lks_values *items = lks_value_items(run, call->arg[0]);
    lks_values *strings = lks_value_container(run, LKS_V_LIST).values;

    for (size_t i = 0; i < items->count; i++)
        lks_values_push(run, strings, taken_in(run, call->self, items->items[i]));
    return lks_string_like(call->self, lks_string_join(run, call->self.text, strings).text);
}

lks_value lks_string_replace(lks_render *run, const lks_jinja_call *call)
{
    const lks_value parts = split_at(run, subject(run, call), lks_value_print(run, call->arg[0]),
                                     how_many(run, call->arg[2]));

    return lks_string_join(run, lks_value_print(run, call->arg[1]), parts.values);
}

static lks_value method_replace(lks_render *run, const lks_jinja_call *call)
{
    lks_jinja_call plain = *call;

    plain.arg[1] = taken_in(run, call->self, call->arg[1]);
    return lks_string_like(call->self, lks_string_replace(run, &plain).text);
}

static lks_value method_count(lks_render *run, const lks_jinja_call *call)
{
    const lks_text part = lks_value_string(run, call->arg[0]);

    return LKS_INT(split_at(run, subject(run, call), part, UINT64_MAX).values->count - 1);
}

static lks_value method_find(lks_render *run, const lks_jinja_call *call)
{
    const lks_text part = lks_value_string(run, call->arg[0]);
    const lks_values *sides = split_at(run, subject(run, call), part, 1).values;

    return sides->count == 2 ? LKS_INT(lks_value_length(run, sides->items[0])) : LKS_INT(-1);
}

static bool has_affix(lks_render *run, const lks_jinja_call *call, lks_value affix)
{
    const lks_text text = call->self.text, part = lks_value_string(run, affix);
    const size_t skip =
        call->variant == LKS_RIGHT && text.size > part.size ? text.size - part.size : 0;

    lks_render_spend_bytes(run, part.size);
    return lks_text_starts_with(lks_text_slice(text, skip, text.size), part);
}

static lks_value method_has_affix(lks_render *run, const lks_jinja_call *call)
{
    const lks_value affix = call->arg[0];

    if (affix.type != LKS_V_TUPLE)
        return LKS_BOOL(has_affix(run, call, affix));
    for (size_t i = 0; i < affix.values->count; i++)
        if (has_affix(run, call, affix.values->items[i]))
            return LKS_BOOL(true);
    return LKS_BOOL(false);
}

static lks_value method_remove_affix(lks_render *run, const lks_jinja_call *call)
{
    const lks_text text = call->self.text;
    const size_t cut = has_affix(run, call, call->arg[0]) ? call->arg[0].text.size : 0;

    return lks_string_like(call->self, call->variant == LKS_LEFT
                                           ? lks_text_slice(text, cut, text.size)
                                           : lks_text_slice(text, 0, text.size - cut));
}

static lks_value method_get(lks_render *run, const lks_jinja_call *call)
{
    const lks_value *found = lks_dict_find(run, call->self.values, call->arg[0]);

    return found ? *found : call->arg[1].type == LKS_V_ABSENT ? LKS_NONE : call->arg[1];
}

static lks_value method_items(lks_render *run, const lks_jinja_call *call)
{
    return lks_dict_pairs(run, call->self.values);
}

/* The keys for variant 0, and the values for 1. */
static lks_value method_column(lks_render *run, const lks_jinja_call *call)
{
    const lks_value column = lks_value_container(run, LKS_V_LIST);

    for (size_t i = (size_t)call->variant; i < call->self.values->count; i += 2)
        lks_values_push(run, column.values, call->self.values->items[i]);
    return column;
}

static const lks_builtin string_methods[] = {
    {"capitalize", lks_string_case, {0}, 0, LKS_CASE_CAPITAL},
    {"count", method_count, {"sub"}, 1, 0},
    {"endswith", method_has_affix, {"suffix"}, 1, LKS_RIGHT},
    {"find", method_find, {"sub"}, 1, 0},
    {"format", lks_string_format, {"*"}, 0, 0},
    {"join", method_join, {"iterable"}, 1, 0},
    {"lower", lks_string_case, {0}, 0, LKS_CASE_LOWER},
    {"lstrip", lks_string_strip, {"chars"}, 0, LKS_LEFT},
    {"removeprefix", method_remove_affix, {"prefix"}, 1, LKS_LEFT},
    {"removesuffix", method_remove_affix, {"suffix"}, 1, LKS_RIGHT},
    {"replace", method_replace, {"old", "new", "count"}, 2, 0},
    {"rstrip", lks_string_strip, {"chars"}, 0, LKS_RIGHT},
    {"split", method_split, {"sep", "maxsplit"}, 0, 0},
    {"splitlines", method_splitlines, {0}, 0, 0},
    {"startswith", method_has_affix, {"prefix"}, 1, LKS_LEFT},
    {"strip", lks_string_strip, {"chars"}, 0, LKS_BOTH_ENDS},
    {"title", lks_string_case, {0}, 0, LKS_CASE_TITLE_METHOD},
    {"upper", lks_string_case, {0}, 0, LKS_CASE_UPPER},
    {0},
};

static const lks_builtin dict_methods[] = {
    {"get", method_get, {"key", "default"}, 1, 0},
    {"items", method_items, {0}, 0, 0},
    {"keys", method_column, {0}, 0, 0},
    {"values", method_column, {0}, 0, 1},
    {0},
};

const lks_builtin *lks_find_method(lks_value value, lks_text name)
{
    if (value.type == LKS_V_STRING)
        return lks_find_builtin(string_methods, name);
    return value.type == LKS_V_DICT ? lks_find_builtin(dict_methods, name) : NULL;
}
