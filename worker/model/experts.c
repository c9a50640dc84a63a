#include "worker/model/experts.h"

#include "worker/model/ffn.h"

static lks_experts_args experts_args(const lks_model *model, int layer, int rows)
{
    const lks_weights *w = &model->weights;
    const lks_ffn *ffn = &lks_type_of(&model->setup.config, layer)->ffn;
    lks_experts_args args = lks_setup_experts(&model->setup, model->setup.config.layer[layer].type);

    args.rows = rows;
    args.x = model->space.expert_input;
    args.router.x = model->space.router_input;
    args.router.scale = lks_weights_vector(w, LKS_W_EXPERT_SCALES, layer);
    args.live = model->space.step.kv_slots[0];
    args.router.w = lks_weights_matrix(w, LKS_W_ROUTER, layer);
    args.router.bias = lks_weights_vector(w, LKS_W_ROUTER_BIAS, layer);
    args.router.renormalise = ffn->experts.normalise;
    args.ids = model->space.routes + layer * lks_route_stride(&model->setup, rows);
    args.weights = model->space.route_weights;
    args.up = lks_weights_matrix(w, LKS_W_EXPERT_UP, layer);
    args.down = lks_weights_matrix(w, LKS_W_EXPERT_DOWN, layer);
    args.up_bias = lks_weights_vector(w, LKS_W_EXPERT_UP_BIAS, layer);
    args.down_bias = lks_weights_vector(w, LKS_W_EXPERT_DOWN_BIAS, layer);
    args.epilogue = lks_epilogue_of(ffn->activation);
    args.limit = ffn->limit;
    if (args.shared.down.k) {
        args.shared.up = lks_weights_matrix(w, LKS_W_UP, layer);
        args.shared.down = lks_weights_matrix(w, LKS_W_DOWN, layer);
        args.shared.gate = lks_weights_vector(w, LKS_W_SHARED_WEIGHT, layer);
        args.shared.fp8_x = lks_norms_round_to_fp8(model) ? model->space.fp8_input : NULL;
    }
    args.workspace = model->space.experts;
    args.out = model->space.partials;
    return args;
}

static uint64_t count_weights(const lks_matrix *m)
{
    return (uint64_t)m->n * m->k;
}

/* The host does not know the routes, so this takes them to be spread evenly. */
static lks_cost experts_cost(const lks_pass *pass, const lks_experts *experts,
                             const lks_experts_args *a)
{
    const lks_matrix *const whole[] = {&a->router.w, &a->shared.up, &a->shared.down};
    const double routed_bytes = (double)(lks_matrix_bytes(&a->up) + lks_matrix_bytes(&a->down));
    uint64_t bytes = (uint64_t)(routed_bytes * lks_touched_share(experts, a->rows));
    uint64_t weights = (count_weights(&a->up) + count_weights(&a->down)) * a->top_k / a->n_experts;

    for (size_t i = 0; i < LKS_COUNT(whole); i++) {
        bytes += lks_matrix_bytes(whole[i]);
        weights += count_weights(whole[i]);
    }
    return (lks_cost){.bytes = bytes + 2 * lks_activation_bytes(pass, a->rows, a->hidden),
                      .flops = 2 * weights * a->rows};
}

lks_branch lks_run_experts(const lks_pass *pass, int layer)
{
    const lks_experts *experts = &lks_type_of(&pass->model->setup.config, layer)->ffn.experts;
    const lks_experts_args args = experts_args(pass->model, layer, pass->shape.rows);
    const int end_leaf = args.first_leaf + args.n_leaves;

    LKS_LAUNCH(pass, "experts", experts, &args, experts_cost(pass, experts, &args));
    return (lks_branch){
        .parts = lks_run_reduce(pass, lks_subtree_mask(args.first_leaf, end_leaf, LKS_LEAVES))};
}
