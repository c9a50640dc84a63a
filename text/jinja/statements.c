#include "text/jinja/eval.h"

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static flow run_list(lks_render *run, lks_scope *scope, const lks_node *list, lks_builder *out);

lks_scope *lks_scope_create(lks_render *run, lks_scope *outer)
{
    lks_scope *scope = lks_render_alloc(run, 1, sizeof *scope);

    scope->outer = outer;
    return scope;
}

static void assign(lks_render *run, lks_scope *scope, const lks_node *target, lks_value value)
{
    if (target->kind == LKS_N_NAME) {
        lks_dict_set(run, &scope->variables, LKS_STRING(target->name), value);
    } else if (target->kind == LKS_N_ATTRIBUTE) {
        const lks_value owner = lks_evaluate(run, scope, target->a);

        if (owner.type != LKS_V_NAMESPACE)
            lks_value_refuse(run, "set an attribute of", owner);
        lks_dict_set(run, owner.values, LKS_STRING(target->name), value);
    } else {
        const lks_values *items = lks_value_items(run, value);
        const lks_node *part = target->a;
        size_t i = 0;

        for (; part && i < items->count; part = part->next)
            assign(run, scope, part, items->items[i++]);
        if (part || i < items->count)
            lks_render_fail(run, LKS_EINVAL,
                            "%zu values do not match the names to unpack them into", items->count);
    }
}

static lks_values *items_to_visit(lks_render *run, lks_scope *scope, const lks_node *loop)
{
    lks_values *items = lks_value_items(run, lks_evaluate(run, scope, loop->b));

    if (!loop->filter)
        return items;
    lks_values *kept = lks_value_container(run, LKS_V_LIST).values;
    lks_scope *inner = lks_scope_create(run, scope);
    for (size_t i = 0; i < items->count; i++) {
        assign(run, inner, loop->a, items->items[i]);
        if (lks_value_true(lks_evaluate(run, inner, loop->filter)))
            lks_values_push(run, kept, items->items[i]);
    }
    return kept;
}

static flow run_for(lks_render *run, lks_scope *scope, const lks_node *loop, lks_builder *out)
{
    lks_values *items = items_to_visit(run, scope, loop);
    lks_scope *inner = lks_scope_create(run, scope);
    bool completed = false; /* jinja2 runs `else` unless some pass reached the body's end. */
    flow last = FLOW_ON;

    for (size_t i = 0; i < items->count && last != FLOW_BREAK; i++) {
        inner->variables.count = 0;
        lks_dict_set(run, &inner->variables, LKS_STRING(lks_text_of("loop")),
                     (lks_value){.type = LKS_V_LOOP, .values = items, .position = i});
        assign(run, inner, loop->a, items->items[i]);
        last = run_list(run, inner, loop->c, out);
        completed = completed || last == FLOW_ON;
    }
    return completed ? FLOW_ON : run_list(run, lks_scope_create(run, scope), loop->d, out);
}

static flow run_one(lks_render *run, lks_scope *scope, const lks_node *node, lks_builder *out)
{
    switch (node->kind) {
    case LKS_N_PRINT:
        lks_builder_add(run, out, lks_value_print(run, lks_evaluate(run, scope, node->a)));
        return FLOW_ON;
    case LKS_N_IF:
        return run_list(run, scope,
                        lks_value_true(lks_evaluate(run, scope, node->a)) ? node->b : node->c, out);
    case LKS_N_FOR:
        return run_for(run, scope, node, out);
    case LKS_N_SET:
        assign(run, scope, node->a, lks_evaluate(run, scope, node->b));
        return FLOW_ON;
    case LKS_N_MACRO:
        lks_dict_set(run, &scope->variables, LKS_STRING(node->name),
                     (lks_value){.type = LKS_V_MACRO, .macro = node, .closure = scope});
        return FLOW_ON;
    case LKS_N_BREAK:
        return FLOW_BREAK;
    case LKS_N_CONTINUE:
        return FLOW_CONTINUE;
    default:
        abort(); /* The parser puts no expression here. */
    }
}

static flow run_list(lks_render *run, lks_scope *scope, const lks_node *list, lks_builder *out)
{
    flow result = FLOW_ON;

    lks_render_enter(run);
    for (; list && result == FLOW_ON; list = list->next)
        result = run_one(run, scope, list, out);
    lks_render_leave(run);
    return result;
}

lks_text lks_execute(lks_render *run, lks_scope *scope, const lks_node *statements)
{
    lks_builder out = {0};

    run_list(run, scope, statements, &out);
    return lks_builder_text(&out);
}
