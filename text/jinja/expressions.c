#include "text/jinja/builtins.h"
#include "text/jinja/eval.h"

static lks_value look_up(lks_render *run, const lks_scope *scope, lks_text name)
{
    for (; scope; scope = scope->outer) {
        const lks_value *value = lks_dict_find(run, &scope->variables, LKS_STRING(name));

        if (value)
            return *value;
    }
    const lks_builtin *global = lks_find_builtin(lks_globals, name);
    return global ? (lks_value){.type = LKS_V_BUILTIN, .builtin = global} : LKS_UNDEFINED(name);
}

static lks_value make_container(lks_render *run, lks_scope *scope, const lks_node *node)
{
    const lks_value result = lks_value_container(run, (lks_value_type)node->variant);

    for (const lks_node *item = node->a; item; item = item->next) {
        const lks_value value = lks_evaluate(run, scope, item);

        if (result.type == LKS_V_DICT) {
            item = item->next;
            lks_dict_set(run, result.values, value, lks_evaluate(run, scope, item));
        } else {
            lks_values_push(run, result.values, value);
        }
    }
    return result;
}

static void unpack(lks_render *run, lks_value value, bool by_name, lks_jinja_arguments *arguments)
{
    if (by_name && value.type != LKS_V_DICT)
        lks_value_refuse(run, "apply ** to", value);

    const lks_values *items = by_name ? value.values : lks_value_items(run, value);

    for (size_t i = 0; i < items->count; i += 1 + by_name) {
        if (by_name)
            lks_dict_set(run, &arguments->named, LKS_STRING(lks_value_string(run, items->items[i])),
                         items->items[i + 1]);
        else
            lks_values_push(run, &arguments->positional, items->items[i]);
    }
}

static lks_jinja_arguments gather(lks_render *run, lks_scope *scope, const lks_node *list)
{
    lks_jinja_arguments arguments = {0};

    for (; list; list = list->next) {
        if (list->kind == LKS_N_NAMED)
            lks_dict_set(run, &arguments.named, LKS_STRING(list->name),
                         lks_evaluate(run, scope, list->a));
        else if (list->kind == LKS_N_UNPACK)
            unpack(run, lks_evaluate(run, scope, list->a), list->variant == 2, &arguments);
        else
            lks_values_push(run, &arguments.positional, lks_evaluate(run, scope, list));
    }
    return arguments;
}

static lks_value call_macro(lks_render *run, lks_value macro, const lks_jinja_arguments *arguments)
{
    const lks_values *positional = &arguments->positional;
    lks_scope *scope = lks_scope_create(run, macro.closure);
    size_t used = 0, i = 0;

    for (const lks_node *parameter = macro.macro->a; parameter; parameter = parameter->next, i++) {
        const lks_value name = LKS_STRING(parameter->name);
        const lks_value *given = i < positional->count
                                     ? &positional->items[i]
                                     : lks_dict_find(run, &arguments->named, name);

        used += given != NULL;
        lks_dict_set(run, &scope->variables, name,
                     given          ? *given
                     : parameter->a ? lks_evaluate(run, scope, parameter->a)
                                    : LKS_UNDEFINED(parameter->name));
    }
    if (used < positional->count + arguments->named.count / 2)
        lks_render_fail(run, LKS_EINVAL,
                        "the macro '%.*s' has no parameter for an argument (varargs and kwargs are "
                        "not supported)",
                        LKS_QUOTE(macro.macro->name));
    return LKS_STRING(lks_execute(run, scope, macro.macro->b));
}

static lks_value call(lks_render *run, lks_scope *scope, const lks_node *node, lks_value callee)
{
    const lks_jinja_arguments arguments = gather(run, scope, node->b);

    if (callee.type == LKS_V_MACRO)
        return call_macro(run, callee, &arguments);
    if (callee.type == LKS_V_BUILTIN)
        return lks_call_builtin(run, callee.builtin, callee.self ? *callee.self : LKS_NONE,
                                &arguments);
    if (callee.type == LKS_V_UNDEFINED && node->a->kind == LKS_N_ATTRIBUTE)
        lks_render_fail(run, LKS_EINVAL, "the method '%.*s' is not supported for this value",
                        LKS_QUOTE(node->a->name));
    lks_value_refuse(run, "call", callee);
}

static lks_value apply(lks_render *run, lks_scope *scope, const lks_node *node, lks_value subject)
{
    const lks_builtin *table = node->kind == LKS_N_FILTER ? lks_filters : lks_tests;
    const lks_jinja_arguments arguments = gather(run, scope, node->b);

    return lks_call_builtin(run, lks_need_builtin(run, table, node->name), subject, &arguments);
}

static lks_value slice(lks_render *run, lks_scope *scope, const lks_node *node, lks_value whole)
{
    const lks_node *const nodes[] = {node->b, node->c, node->d};
    lks_value bounds[LKS_COUNT(nodes)];

    for (size_t i = 0; i < LKS_COUNT(nodes); i++)
        bounds[i] = nodes[i] ? lks_evaluate(run, scope, nodes[i]) : LKS_NONE;
    return lks_value_slice(run, whole, bounds);
}

static bool compare(lks_render *run, lks_scope *scope, const lks_node *links, lks_value left)
{
    for (; links; links = links->next) {
        const lks_value right = lks_evaluate(run, scope, links->b);

        if (!lks_value_true(lks_value_operate(run, (lks_operator)links->variant, left, right)))
            return false;
        left = right;
    }
    return true;
}

/* The rest of a node whose operand `a` is always evaluated, and first. */
static lks_value continue_from(lks_render *run, lks_scope *scope, const lks_node *node, lks_value a)
{
    switch (node->kind) {
    case LKS_N_ATTRIBUTE:
        return lks_value_attribute(run, a, node->name);
    case LKS_N_ITEM:
        return lks_value_item(run, a, lks_evaluate(run, scope, node->b));
    case LKS_N_SLICE:
        return slice(run, scope, node, a);
    case LKS_N_CALL:
        return call(run, scope, node, a);
    case LKS_N_FILTER:
    case LKS_N_TEST:
        return apply(run, scope, node, a);
    case LKS_N_NOT:
        return LKS_BOOL(!lks_value_true(a));
    case LKS_N_SIGN:
        lks_value_real(run, a); /* A string could be multiplied, but has no sign. */
        return lks_value_operate(run, LKS_OP_MULTIPLY, a, LKS_INT(node->variant));
    case LKS_N_AND:
    case LKS_N_OR:
        return lks_value_true(a) == (node->kind == LKS_N_OR) ? a
                                                             : lks_evaluate(run, scope, node->b);
    case LKS_N_OPERATOR:
        return lks_value_operate(run, (lks_operator)node->variant, a,
                                 lks_evaluate(run, scope, node->b));
    case LKS_N_COMPARE:
        return LKS_BOOL(compare(run, scope, node->b, a));
    case LKS_N_CHOICE: {
        const lks_node *chosen = lks_value_true(a) ? node->b : node->c;

        return chosen ? lks_evaluate(run, scope, chosen) : LKS_UNDEFINED(lks_text_of("else"));
    }
    default:
        abort(); /* The parser puts no statement here. */
    }
}

lks_value lks_evaluate(lks_render *run, lks_scope *scope, const lks_node *expression)
{
    lks_value value;

    run->line = expression->line;
    lks_render_enter(run);
    if (expression->kind == LKS_N_LITERAL)
        value = expression->value;
    else if (expression->kind == LKS_N_NAME)
        value = look_up(run, scope, expression->name);
    else if (expression->kind == LKS_N_CONTAINER)
        value = make_container(run, scope, expression);
    else if (expression->kind == LKS_N_CAPTURE)
        value = LKS_STRING(lks_execute(run, lks_scope_create(run, scope), expression->a));
    else
        value = continue_from(run, scope, expression, lks_evaluate(run, scope, expression->a));
    lks_render_leave(run);
    return value;
}
