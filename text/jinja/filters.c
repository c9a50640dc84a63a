/* Jinja's filters: the names that can follow `|`. tojson is that of transformers. */
#include <math.h>

#include "text/jinja/builtins.h"

static lks_value given_or(lks_value argument, lks_value otherwise)
{
    return argument.type == LKS_V_ABSENT ? otherwise : argument;
}

/* Follows a path such as "function.name" or "0". No path gives the item itself. */
static lks_value follow(lks_render *run, lks_value item, lks_value path)
{
    if (lks_value_is(path, LKS_NOT_GIVEN))
        return item;
    if (path.type != LKS_V_STRING)
        return lks_value_item(run, item, path);
    lks_render_spend(run, path.text.size);
    for (size_t start = 0, end; start <= path.text.size; start = end + 1) {
        int64_t index = 0;
        size_t at = start;

        end = lks_text_find(path.text, start, lks_text_of("."));
        for (;
             at < end && at - start < 18 && path.text.data[at] >= '0' && path.text.data[at] <= '9';
             at++)
            index = 10 * index + (path.text.data[at] - '0');
        item = lks_value_item(run, item,
                              at == end && end > start
                                  ? LKS_INT(index)
                                  : LKS_STRING(lks_text_slice(path.text, start, end)));
    }
    return item;
}

/* Each item's value at `path`, in lower case if it is a string and case is not to matter. */
static lks_values *keys_of(lks_render *run, const lks_values *items, lks_value path, bool keep_case)
{
    lks_values *keys = lks_value_container(run, LKS_V_LIST).values;

    for (size_t i = 0; i < items->count; i++) {
        const lks_jinja_call key = {.self = follow(run, items->items[i], path),
                                    .variant = LKS_CASE_LOWER};

        lks_values_push(run, keys,
                        key.self.type == LKS_V_STRING && !keep_case ? lks_string_case(run, &key)
                                                                    : key.self);
    }
    return keys;
}

static lks_value filter_default(lks_render *run, const lks_jinja_call *call)
{
    const bool lacking = call->self.type == LKS_V_UNDEFINED ||
                         (lks_value_true(call->arg[1]) && !lks_value_true(call->self));

    (void)run;
    return lacking ? given_or(call->arg[0], LKS_STRING(lks_text_of(""))) : call->self;
}

static lks_value filter_length(lks_render *run, const lks_jinja_call *call)
{
    return LKS_INT(lks_value_length(run, call->self));
}

/* The variant is 1 for `safe`. */
static lks_value filter_string(lks_render *run, const lks_jinja_call *call)
{
    return (lks_value){.type = LKS_V_STRING,
                       .markup = call->self.markup || call->variant,
                       .text = lks_value_print(run, call->self)};
}

static lks_value filter_list(lks_render *run, const lks_jinja_call *call)
{
    return (lks_value){.type = LKS_V_LIST, .values = lks_value_items(run, call->self)};
}

static lks_value filter_items(lks_render *run, const lks_jinja_call *call)
{
    if (call->self.type == LKS_V_UNDEFINED)
        return lks_value_container(run, LKS_V_GENERATOR);
    if (call->self.type != LKS_V_DICT)
        lks_value_refuse(run, "take the items of", call->self);
    return (lks_value){.type = LKS_V_GENERATOR,
                       .values = lks_dict_pairs(run, call->self.values).values};
}

static lks_value filter_end(lks_render *run, const lks_jinja_call *call)
{
    lks_value items = call->self.type == LKS_V_STRING ? call->self : filter_list(run, call);

    items.markup &= call->variant < 0; /* jinja2 indexes for the last, but iterates for the first */
    return lks_value_item(run, items, LKS_INT(call->variant));
}

static lks_value filter_reverse(lks_render *run, const lks_jinja_call *call)
{
    const lks_value bounds[] = {LKS_NONE, LKS_NONE, LKS_INT(-1)};

    if (call->self.type == LKS_V_STRING)
        return lks_value_slice(run, call->self, bounds);
    lks_value reversed = lks_value_slice(run, filter_list(run, call), bounds);
    if (call->self.type != LKS_V_GENERATOR)
        reversed.type = LKS_V_GENERATOR;
    return reversed;
}

static lks_value filter_join(lks_render *run, const lks_jinja_call *call)
{
    const lks_value separator = given_or(call->arg[0], LKS_STRING(lks_text_of("")));

    return lks_string_join(run, lks_value_print(run, separator),
                           keys_of(run, lks_value_items(run, call->self), call->arg[1], true));
}

static lks_value filter_sort(lks_render *run, const lks_jinja_call *call)
{
    const lks_values *items = lks_value_items(run, call->self);
    const lks_values *keys = keys_of(run, items, call->arg[2], lks_value_true(call->arg[1]));

    return lks_values_sort(run, items, keys->items, lks_value_true(call->arg[0]));
}

static lks_value filter_dictsort(lks_render *run, const lks_jinja_call *call)
{
    const bool by_value = lks_value_equal(run, call->arg[1], LKS_STRING(lks_text_of("value")));

    if (call->self.type != LKS_V_DICT)
        lks_value_refuse(run, "apply dictsort to", call->self);
    return filter_sort(run,
                       &(lks_jinja_call){.self = lks_dict_pairs(run, call->self.values),
                                         .arg = {call->arg[2], call->arg[0], LKS_INT(by_value)}});
}

static lks_value filter_unique(lks_render *run, const lks_jinja_call *call)
{
    const lks_values *items = lks_value_items(run, call->self);
    const lks_values *keys = keys_of(run, items, call->arg[1], lks_value_true(call->arg[0]));
    const lks_value result = lks_value_container(run, LKS_V_GENERATOR);
    const lks_value seen = lks_value_container(run, LKS_V_LIST);

    for (size_t i = 0; i < keys->count; i++) {
        if (lks_value_true(lks_value_operate(run, LKS_OP_NOT_IN, keys->items[i], seen))) {
            lks_values_push(run, seen.values, keys->items[i]);
            lks_values_push(run, result.values, items->items[i]);
        }
    }
    return result;
}

/* The variant is 1 for max. */
static lks_value filter_extreme(lks_render *run, const lks_jinja_call *call)
{
    const lks_jinja_call sort = {.self = call->self,
                                 .arg = {LKS_BOOL(call->variant), call->arg[0], call->arg[1]}};

    return lks_value_item(run, filter_sort(run, &sort), LKS_INT(0));
}

static lks_value filter_sum(lks_render *run, const lks_jinja_call *call)
{
    const lks_values *terms = keys_of(run, lks_value_items(run, call->self), call->arg[0], true);
    lks_value sum = given_or(call->arg[1], LKS_INT(0));

    for (size_t i = 0; i < terms->count; i++)
        sum = lks_value_operate(run, LKS_OP_ADD, sum, terms->items[i]);
    return sum;
}

/* For map and select, anything false counts as empty. */
static const lks_values *items_if_true(lks_render *run, lks_value value)
{
    static const lks_values empty;

    return lks_value_true(value) ? lks_value_items(run, value) : &empty;
}

/* Applies the filter or test that argument `at` names, with the arguments after it. */
static lks_value apply_named(lks_render *run, const lks_builtin *table,
                             const lks_jinja_arguments *given, size_t at, lks_value item)
{
    const lks_value *name = &given->positional.items[at];
    const size_t count = given->positional.count - at - 1;
    const lks_jinja_arguments rest = {{given->positional.items + at + 1, count, count},
                                      given->named};

    return lks_call_builtin(run, lks_need_builtin(run, table, lks_value_string(run, *name)), item,
                            &rest);
}

static lks_value filter_map(lks_render *run, const lks_jinja_call *call)
{
    const lks_values *items = items_if_true(run, call->self), *named = &call->given->named;
    const lks_value *path = lks_dict_find(run, named, LKS_STRING(lks_text_of("attribute")));
    const lks_value *otherwise = lks_dict_find(run, named, LKS_STRING(lks_text_of("default")));
    const lks_value result = lks_value_container(run, LKS_V_GENERATOR);

    for (size_t i = 0; i < items->count; i++) {
        lks_value item = items->items[i];

        if (call->given->positional.count > 0) {
            item = apply_named(run, lks_filters, call->given, 0, item);
        } else if (path) {
            item = follow(run, item, *path);
            if (item.type == LKS_V_UNDEFINED && otherwise && otherwise->type != LKS_V_NONE)
                item = *otherwise;
        } else {
            lks_render_fail(run, LKS_EINVAL, "map needs a filter or an attribute");
        }
        lks_values_push(run, result.values, item);
    }
    return result;
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static lks_value filter_select(lks_render *run, const lks_jinja_call *call)
{
    const lks_values *items = items_if_true(run, call->self), *given = &call->given->positional;
    const size_t test_at = call->variant & BY_ATTRIBUTE ? 1 : 0;
    const lks_value result = lks_value_container(run, LKS_V_GENERATOR);

    if (given->count < test_at)
        lks_render_fail(run, LKS_EINVAL, "selectattr and rejectattr need an attribute");
    lks_render_spend(run, items->count);
    for (size_t i = 0; i < items->count; i++) {
        lks_value verdict = follow(run, items->items[i], test_at ? given->items[0] : LKS_NONE);

        if (given->count > test_at)
            verdict = apply_named(run, lks_tests, call->given, test_at, verdict);
        if (lks_value_true(verdict) != (call->variant & REJECT))
            lks_values_push(run, result.values, items->items[i]);
    }
    return result;
}

/* False if the value is not a number and does not spell one in decimal. */
static bool read_number(lks_render *run, lks_value value, double *x)
{
    lks_builder copy = {0};
    char *end;

    if (value.type == LKS_V_UNDEFINED || lks_value_is(value, LKS_NUMBERS)) {
        *x = lks_value_real(run, value);
        return true;
    }
    if (value.type != LKS_V_STRING)
        return false;
    lks_render_spend_bytes(run, value.text.size);
    lks_builder_add(run, &copy, lks_text_strip(value.text, LKS_BOTH_ENDS));
    lks_builder_put_char(run, &copy, 0);
    *x = strtod(copy.data, &end);
    return end > copy.data && end == copy.data + copy.size - 1 && !strpbrk(copy.data, "xX");
}

static lks_value filter_float(lks_render *run, const lks_jinja_call *call)
{
    double x;

    return read_number(run, call->self, &x) ? LKS_FLOAT(x) : given_or(call->arg[0], LKS_FLOAT(0));
}

static lks_value filter_int(lks_render *run, const lks_jinja_call *call)
{
    double x;

    if (lks_value_is(call->self, LKS_INTEGERS))
        return LKS_INT(call->self.integer);
    if (!read_number(run, call->self, &x) || !isfinite(x))
        return given_or(call->arg[0], LKS_INT(0));
    if (fabs(x) >= 0x1p53)
        lks_render_fail(run, LKS_EUNSUPPORTED, "int is not supported from 2**53 on");
    return LKS_INT(x);
}

static lks_value filter_abs(lks_render *run, const lks_jinja_call *call)
{
    const bool negative = signbit(lks_value_real(run, call->self));

    return lks_value_operate(run, LKS_OP_MULTIPLY, call->self, LKS_INT(negative ? -1 : 1));
}

/* A string as it is, or a number of spaces. */
static lks_text indentation(lks_render *run, lks_value width)
{
    if (width.type == LKS_V_STRING)
        return width.text;
    return lks_value_operate(run, LKS_OP_MULTIPLY, LKS_STRING(lks_text_of(" ")), width).text;
}

static lks_value filter_indent(lks_render *run, const lks_jinja_call *call)
{
    const lks_text indent = indentation(run, given_or(call->arg[0], LKS_INT(4)));
    const lks_value ended =
        lks_value_operate(run, LKS_OP_ADD, call->self, LKS_STRING(lks_text_of("\n")));
    const lks_values *lines = lks_string_lines(run, ended.text).values;
    lks_builder out = {0};

    for (size_t i = 0; i < lines->count; i++) {
        const lks_text line = lines->items[i].text;

        lks_builder_puts(run, &out, i > 0 ? "\n" : "");
        if (i == 0 ? lks_value_true(call->arg[1]) : line.size > 0 || lks_value_true(call->arg[2]))
            lks_builder_add(run, &out, indent);
        lks_builder_add(run, &out, line);
    }
    return lks_string_like(call->self, lks_builder_text(&out));
}

static lks_value filter_format(lks_render *run, const lks_jinja_call *call)
{
    lks_jinja_arguments given = *call->given;

    if (given.named.count > 0 && given.positional.count > 0)
        lks_render_fail(run, LKS_EINVAL, "format takes named or unnamed arguments, not both");
    return lks_string_percent(run, filter_string(run, call),
                              given.named.count > 0
                                  ? (lks_value){.type = LKS_V_DICT, .values = &given.named}
                                  : (lks_value){.type = LKS_V_TUPLE, .values = &given.positional});
}

static lks_value filter_tojson(lks_render *run, const lks_jinja_call *call)
{
    lks_json_style style = {.comma = lks_text_of(", "),
                            .colon = lks_text_of(": "),
                            .ensure_ascii = lks_value_true(call->arg[0]),
                            .sort_keys = lks_value_true(call->arg[3])};

    if (!lks_value_is(call->arg[1], LKS_NOT_GIVEN)) {
        style.indent = indentation(run, call->arg[1]);
        style.comma = lks_text_of(",");
    }
    if (!lks_value_is(call->arg[2], LKS_NOT_GIVEN)) {
        style.comma = lks_value_string(run, lks_value_item(run, call->arg[2], LKS_INT(0)));
        style.colon = lks_value_string(run, lks_value_item(run, call->arg[2], LKS_INT(1)));
    }
    return LKS_STRING(lks_value_to_json(run, call->self, &style));
}

const lks_builtin lks_filters[] = {
    {"abs", filter_abs, {0}, 0, 0},
    {"capitalize", lks_string_case, {0}, 0, LKS_CASE_CAPITAL},
    {"count", filter_length, {0}, 0, 0},
    {"d", filter_default, {"default_value", "boolean"}, 0, 0},
    {"default", filter_default, {"default_value", "boolean"}, 0, 0},
    {"dictsort", filter_dictsort, {"case_sensitive", "by", "reverse"}, 0, 0},
    {"first", filter_end, {0}, 0, 0},
    {"float", filter_float, {"default"}, 0, 0},
    {"format", filter_format, {"*"}, 0, 0},
    {"indent", filter_indent, {"width", "first", "blank"}, 0, 0},
    {"int", filter_int, {"default"}, 0, 0},
    {"items", filter_items, {0}, 0, 0},
    {"join", filter_join, {"d", "attribute"}, 0, 0},
    {"last", filter_end, {0}, 0, -1},
    {"length", filter_length, {0}, 0, 0},
    {"list", filter_list, {0}, 0, 0},
    {"lower", lks_string_case, {0}, 0, LKS_CASE_LOWER},
    {"map", filter_map, {"*"}, 0, 0},
    {"max", filter_extreme, {"case_sensitive", "attribute"}, 0, 1},
    {"min", filter_extreme, {"case_sensitive", "attribute"}, 0, 0},
    {"reject", filter_select, {"*"}, 0, REJECT},
    {"rejectattr", filter_select, {"*"}, 0, REJECT | BY_ATTRIBUTE},
    {"replace", lks_string_replace, {"old", "new", "count"}, 2, 0},
    {"reverse", filter_reverse, {0}, 0, 0},
    {"safe", filter_string, {0}, 0, 1},
    {"select", filter_select, {"*"}, 0, 0},
    {"selectattr", filter_select, {"*"}, 0, BY_ATTRIBUTE},
    {"sort", filter_sort, {"reverse", "case_sensitive", "attribute"}, 0, 0},
    {"string", filter_string, {0}, 0, 0},
    {"sum", filter_sum, {"attribute", "start"}, 0, 0},
    {"title", lks_string_case, {0}, 0, LKS_CASE_TITLE_FILTER},
    {"tojson", filter_tojson, {"ensure_ascii", "indent", "separators", "sort_keys"}, 0, 0},
    {"trim", lks_string_strip, {"chars"}, 0, LKS_BOTH_ENDS},
    {"unique", filter_unique, {"case_sensitive", "attribute"}, 0, 0},
    {"upper", lks_string_case, {0}, 0, LKS_CASE_UPPER},
    {0},
};

const lks_builtin *lks_need_builtin(lks_render *run, const lks_builtin *table, lks_text name)
{
    const lks_builtin *builtin = lks_find_builtin(table, name);

    if (!builtin)
        lks_render_fail(run, LKS_EUNSUPPORTED, "the %s '%.*s' is not supported",
                        table == lks_filters ? "filter" : "test", LKS_QUOTE(name));
    return builtin;
}
