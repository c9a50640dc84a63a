/* A mixture-of-experts layer. */
#include <math.h>

#include "kernels/library/weights.h"

typedef struct {
    const lockstep_experts_args *args;
    int64_t *bytes;
} size_request;

static void check_sizes(lks_op_call *call, lockstep_experts_args a)
{
    LKS_RANGE(activation, LOCKSTEP_OUTPUT_SWIGLU, LOCKSTEP_OUTPUT_GELU_MUL);
    lks_require(call, a.limit >= 0, "limit is %g, and must not be negative", a.limit);
    LKS_RANGE(rows, 0, LKS_MAX_STEP_TOKENS);
    LKS_MULTIPLE(hidden, 16, 16, LKS_MAX_HIDDEN);
    LKS_MULTIPLE(width, 16, 16, LKS_MAX_WIDTH / 2);
    LKS_RANGE(experts, 1, LKS_MAX_EXPERTS);
    LKS_RANGE(top_k, 1, LKS_MIN(a.experts, LKS_MAX_ACTIVE_EXPERTS));
    lks_check_leaves(call, a.leaves);
    if (lks_passed(call))
        LKS_MULTIPLE(first_leaf, (int)a.leaves, 0, LKS_LEAVES - 1);
}

static lks_matrix stack_of(lks_op_call *call, lks_dtype dtype, int experts, int64_t n, int64_t k,
                           const void *weight, lockstep_weight_layout layout)
{
    lks_matrix stack = lks_check_weight(call, dtype, experts * n, k, weight, layout);

    stack.experts = experts;
    return stack;
}

/* Checks all but the arrays. */
static bool describe(lks_op_call *call, lockstep_experts_args a, lks_experts_args *layer)
{
    const lks_dtype dtype = lks_check_dtype(call, a.dtype);
    lks_shared_expert shared = {.gate = a.shared_gate};

    check_sizes(call, a);
    lks_check_bounds(call, a.shared_bounds, a.leaves, shared.bounds);
    if (!lks_passed(call))
        return false;

    const int64_t shared_width = shared.bounds[a.leaves];
    const int own = lks_leaf_start((int)(a.first_leaf + a.leaves), (int)a.experts) -
                    lks_leaf_start((int)a.first_leaf, (int)a.experts);

    shared.up =
        lks_check_weight(call, dtype, 2 * shared_width, a.hidden, a.shared_up, a.shared_up_layout);
    shared.down =
        lks_check_weight(call, dtype, a.hidden, shared_width, a.shared_down, a.shared_down_layout);
    *layer = (lks_experts_args){
        .dtype = dtype,
        .rows = (int)a.rows,
        .hidden = (int)a.hidden,
        .n_experts = (int)a.experts,
        .top_k = (int)a.top_k,
        .first_leaf = (int)a.first_leaf,
        .n_leaves = (int)a.leaves,
        .x = a.x,
        .router = {a.router_x, lks_dense_matrix(dtype, (int)a.experts, (int)a.hidden, a.router),
                   a.router_bias, a.expert_scale, a.renormalise != 0},
        .ids = a.ids,
        .weights = a.weights,
        .up = stack_of(call, dtype, own, 2 * a.width, a.hidden, a.up, a.up_layout),
        .down = stack_of(call, dtype, own, a.hidden, a.width, a.down, a.down_layout),
        .up_bias = a.up_bias,
        .down_bias = a.down_bias,
        .epilogue = lks_epilogue_of(a.activation),
        .limit = a.limit > 0 ? (float)a.limit : INFINITY,
        .shared = shared,
        .workspace = a.workspace,
        .out = a.out,
    };
    return lks_passed(call);
}

static void experts(lks_op_call *call, const void *args)
{
    lockstep_experts_args a;
    lks_experts_args layer;

    lks_read_args(call, args, &a, sizeof a);
    if (!describe(call, a, &layer) || !a.rows)
        return;
    LKS_DATA(x, true);
    lks_require(call, !a.router == !a.router_x, "router and router_x go together");
    LKS_DATA(router_x, false);
    LKS_DATA(router, false);
    LKS_ARRAY(router_bias, false);
    LKS_ARRAY(expert_scale, false);
    LKS_ARRAY(ids, true);
    LKS_ARRAY(weights, true);
    LKS_DATA(up, layer.up.experts);
    LKS_DATA(down, layer.up.experts);
    LKS_DATA(up_bias, false);
    LKS_DATA(down_bias, false);
    LKS_DATA(shared_up, layer.shared.down.k);
    LKS_DATA(shared_down, layer.shared.down.k);
    LKS_DATA(shared_gate, false);
    LKS_DATA(out, true);
    lks_check_workspace(call, a.workspace, a.workspace_bytes,
                        call->dev->k->experts_workspace(call->dev, &layer));
    if (lks_passed(call))
        call->dev->k->experts(call->dev, &layer);
}

LKS_ENTRY(experts)

static void workspace_size(lks_op_call *call, const void *args)
{
    const size_request *r = args;
    lockstep_experts_args a;
    lks_experts_args layer;

    lks_read_args(call, r->args, &a, sizeof a);
    lks_require(call, r->bytes, "bytes is NULL");
    if (describe(call, a, &layer))
        *r->bytes = (int64_t)call->dev->k->experts_workspace(call->dev, &layer);
}

lockstep_status lockstep_experts_workspace(lockstep_context *context,
                                           const lockstep_experts_args *args, int64_t *bytes)
{
    return lks_call_run("experts_workspace", context, NULL, workspace_size,
                        &(size_request){.args = args, .bytes = bytes});
}
