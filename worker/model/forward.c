#include "worker/model/forward.h"

#include "worker/model/attention.h"
#include "worker/model/delta_net.h"
#include "worker/model/experts.h"
#include "worker/model/ffn.h"
#include "worker/model/head.h"
#include "worker/model/stand_in.h"
#include "worker/model/states.h"

static void prepare(const lks_pass *pass)
{
    lks_prepare_args args = pass->model->space.step;

    args.n_runs = pass->shape.runs;
    args.runs = pass->runs;
    LKS_LAUNCH(pass, "prepare", prepare, &args, (lks_cost){0});
}

/* Each rank looks up the tokens that it holds, and has zeros for the others. The sum over ranks is
 * then the embedding, so it is reduced like any other branch. */
static lks_branch embed(const lks_pass *pass)
{
    const lks_model *model = pass->model;
    const lks_shard *shard = &model->setup.shard;
    const lks_embed_args args = {
        .dtype = model->setup.dtype,
        .rows = pass->shape.rows,
        .first_token = shard->first_token,
        .tokens = model->space.step.tokens,
        .table = lks_weights_matrix(&model->weights, LKS_W_EMBEDDING, 0),
        .out = model->space.partials,
    };
    const size_t plane = lks_activation_bytes(pass, args.rows, args.table.k);
    const unsigned mask =
        lks_subtree_mask(shard->first_leaf, shard->first_leaf + shard->n_leaves, LKS_LEAVES);

    lks_op_begin(pass, "embed");
    if (lks_stands_in_with_experts(pass))
        lks_embed_noise(model, &args);
    else
        model->dev->k->embed(model->dev, &args);
    /* Where a rank's leaves make several subtrees, the lookup is the first and the rest are 0. */
    for (int i = 1; i < shard->n_leaves; i++) {
        if (mask >> (shard->first_leaf + i) & 1)
            model->dev->k->zero(model->dev, (char *)args.out + i * plane, plane);
    }
    lks_op_end(pass, "embed", (lks_cost){.bytes = 2 * plane});
    return (lks_branch){.parts = lks_run_reduce(pass, mask)};
}

/* Adds `branch` to the residual stream, and leaves the stream's norm in the workspace's `normed`.
 */
static lks_add_norm_args add_norm_args(const lks_pass *pass, lks_branch branch,
                                       lks_weight_kind norm, int layer)
{
    const lks_model *model = pass->model;
    const lks_config *config = &model->setup.config;

    return (lks_add_norm_args){
        .dtype = model->setup.dtype,
        .norm = config->features & LKS_LAYER_NORM ? LKS_NORM_LAYER : LKS_NORM_RMS,
        .rows = pass->shape.rows,
        .hidden = config->hidden,
        .eps = lks_type_of(config, layer)->norm_eps,
        .parts = branch.parts,
        .bias = branch.bias,
        .branch_norm = branch.norm,
        .norm_weight = lks_weights_vector(&model->weights, norm, layer),
        .norm_bias = config->features & LKS_LAYER_NORM
                         ? lks_weights_vector(&model->weights, lks_norm_bias_of(norm), layer)
                         : NULL,
        .residual = model->space.residual,
        .out = model->space.normed,
        .fp8_out = lks_norms_round_to_fp8(model) ? model->space.fp8_input : NULL,
    };
}

static lks_cost add_norm_cost(const lks_pass *pass, const lks_add_norm_args *args)
{
    const uint64_t residual_passes = !args->first + (lks_new_residual(args) != NULL);

    return (lks_cost){.bytes = 2 * lks_activation_bytes(pass, args->rows, args->hidden) +
                               residual_passes * args->rows * args->hidden * sizeof(float)};
}

static void run_add_norm(const lks_pass *pass, lks_add_norm_args args)
{
    lks_run_reduce_add_norm(pass, &args, add_norm_cost(pass, &args));
}

/* BLOOM's residual stream starts from a norm of the embedding. */
static lks_branch norm_embedding(const lks_pass *pass, lks_branch embedding)
{
    lks_add_norm_args args = add_norm_args(pass, embedding, LKS_W_EMBEDDING_NORM, 0);

    args.first = true;
    args.out = pass->model->space.embedded;
    run_add_norm(pass, args);
    return (lks_branch){.parts = {{args.out}}};
}

/* Gemma was trained with its scale rounded to the activations' type. muP's multiplier was not. */
static float embedding_scale(const lks_setup *setup)
{
    float scale = setup->config.embedding_scale, narrow;

    if (!(setup->config.features & LKS_MUP)) {
        lks_convert(&narrow, setup->dtype, &scale, LKS_F32, 1);
        lks_convert(&scale, LKS_F32, &narrow, setup->dtype, 1);
    }
    return scale;
}

/* The first layer's add_norm, which starts the residual stream. */
static void start_residual(const lks_pass *pass)
{
    const lks_model *model = pass->model;
    const lks_config *config = &model->setup.config;
    lks_branch branch = embed(pass);

    if (config->features & LKS_EMBEDDING_NORM)
        branch = norm_embedding(pass, branch);

    lks_add_norm_args args = add_norm_args(pass, branch, LKS_W_ATTN_NORM, 0);
    args.first = true;
    args.first_scale = embedding_scale(&model->setup);
    args.position_table = lks_weights_vector(&model->weights, LKS_W_POSITIONS, 0);
    args.positions = model->space.step.positions;
    if (config->features & LKS_EMBEDDING_NORM) /* Every rank has all of that branch. */
        LKS_LAUNCH(pass, "add_norm", add_norm, &args, add_norm_cost(pass, &args));
    else
        run_add_norm(pass, args);
}

static lks_add_norm_args of_logit_rows(const lks_pass *pass, lks_add_norm_args args)
{
    args.rows = pass->shape.logit_rows;
    args.gather = pass->model->space.step.gather;
    return args;
}

static lks_branch run_mixer(const lks_pass *pass, int layer)
{
    return lks_is_recurrent(&pass->model->setup.config, layer) ? lks_run_delta_net(pass, layer)
                                                               : lks_run_attention(pass, layer);
}

static bool has_experts(const lks_model *model, int layer)
{
    return lks_type_of(&model->setup.config, layer)->ffn.experts.count > 0;
}

static bool has_dense_ffn(const lks_model *model, int layer)
{
    return !has_experts(model, layer) || (model->setup.config.features & LKS_PARALLEL_EXPERTS);
}

/* The norms of the attention's result, and of what comes after it beside the dense FFN. */
static lks_branch with_attention_norms(const lks_model *model, lks_branch branch, int layer)
{
    const lks_weights *w = &model->weights;

    branch.norm.weight = lks_weights_vector(w, LKS_W_ATTN_POST_NORM, layer);
    if (model->setup.config.features & LKS_PARALLEL_EXPERTS) {
        branch.norm.extra[0] = (lks_extra_norm){lks_weights_vector(w, LKS_W_EXPERTS_NORM, layer),
                                                model->space.expert_input};
        branch.norm.extra[1] = (lks_extra_norm){lks_weights_vector(w, LKS_W_ROUTER_NORM, layer),
                                                model->space.router_input};
    }
    return branch;
}

static lks_add_norm_args ffn_norm_args(const lks_pass *pass, lks_branch mixed, int layer)
{
    const lks_model *model = pass->model;
    lks_add_norm_args args =
        add_norm_args(pass, with_attention_norms(model, mixed, layer), LKS_W_FFN_NORM, layer);

    /* Routed experts round their tokens as they gather them. */
    if (!has_dense_ffn(model, layer) && !(model->setup.config.features & LKS_SHARED_EXPERT))
        args.fp8_out = NULL;
    return args;
}

/* Each of the two is normed before they meet, so each has a reduction of its own. */
static lks_branch run_ffn_and_experts(const lks_pass *pass, int layer)
{
    const lks_model *model = pass->model;
    lks_add_norm_args dense =
        add_norm_args(pass, lks_run_ffn(pass, layer), LKS_W_DENSE_POST_NORM, layer);

    dense.first = true;
    dense.residual = NULL;
    dense.out = model->space.dense_output;
    run_add_norm(pass, dense);

    lks_branch experts = lks_run_experts(pass, layer);
    experts.norm.inner_weight = lks_weights_vector(&model->weights, LKS_W_EXPERTS_POST_NORM, layer);
    experts.norm.sibling = dense.out;
    return experts;
}

static lks_branch run_ffn(const lks_pass *pass, int layer)
{
    const lks_model *model = pass->model;
    lks_branch branch = !has_experts(model, layer)    ? lks_run_ffn(pass, layer)
                        : has_dense_ffn(model, layer) ? run_ffn_and_experts(pass, layer)
                                                      : lks_run_experts(pass, layer);

    branch.norm.weight = lks_weights_vector(&model->weights, LKS_W_FFN_POST_NORM, layer);
    branch.norm.layer_scalar = lks_weights_vector(&model->weights, LKS_W_LAYER_SCALAR, layer);
    return branch;
}

/* Returns the FFN's branch, which the next norm adds. */
static lks_branch run_layer(const lks_pass *pass, int layer)
{
    run_add_norm(pass, ffn_norm_args(pass, run_mixer(pass, layer), layer));
    return run_ffn(pass, layer);
}

/* Only logits come of the last FFN, so in a prefill it can skip nearly every row. Experts take them
 * all, as a request may ask for each token's routes. gathered_residual has room for max_seqs. */
static bool last_ffn_skips_rows(const lks_pass *pass, int layer)
{
    return pass->shape.logit_rows < pass->shape.rows &&
           pass->shape.logit_rows <= pass->model->setup.max_seqs &&
           !has_experts(pass->model, layer);
}

static void finish_logit_rows(const lks_pass *pass, lks_branch mixed, int layer)
{
    lks_add_norm_args norm = of_logit_rows(pass, ffn_norm_args(pass, mixed, layer));
    float *residual = pass->model->space.gathered_residual;
    lks_pass narrow = *pass;

    norm.gathered = residual;
    run_add_norm(pass, norm);

    narrow.shape.rows = norm.rows;
    norm = add_norm_args(&narrow, run_ffn(&narrow, layer), LKS_W_FINAL_NORM, 0);
    norm.residual = residual;
    run_add_norm(&narrow, norm);
}

/* Leaves the final norm of the rows that need logits in the workspace's `normed`. */
static void run_last_layer(const lks_pass *pass, int layer)
{
    const bool skips = last_ffn_skips_rows(pass, layer);
    const lks_branch branch = skips ? run_mixer(pass, layer) : run_layer(pass, layer);

    if (!pass->shape.logit_rows)
        return;
    if (skips)
        finish_logit_rows(pass, branch, layer);
    else
        run_add_norm(pass, of_logit_rows(pass, add_norm_args(pass, branch, LKS_W_FINAL_NORM, 0)));
}

void lks_forward(const lks_pass *pass)
{
    const int last = pass->model->setup.config.layers - 1;

    prepare(pass);
    lks_plan_states(pass);
    lks_plan_attention(pass);
    start_residual(pass);
    for (int layer = 0; layer < last; layer++)
        run_add_norm(pass, add_norm_args(pass, run_layer(pass, layer), LKS_W_ATTN_NORM, layer + 1));
    run_last_layer(pass, last);
    if (pass->shape.logit_rows)
        lks_run_head(pass, lks_logit_block_at(pass, 0));
}

/* Layers of one type may still be quantised in different ways. */
static bool is_like_an_earlier_layer(const lks_model *model, int layer)
{
    const lks_layer *layers = model->setup.config.layer;

    for (int earlier = 0; earlier < layer; earlier++) {
        if (layers[earlier].type == layers[layer].type &&
            lks_weights_alike(&model->weights, earlier, layer))
            return true;
    }
    return false;
}

void lks_forward_tune(const lks_model *model)
{
    for (int layer = 0; layer < model->setup.config.layers; layer++) {
        if (is_like_an_earlier_layer(model, layer))
            continue;
        if (lks_is_recurrent(&model->setup.config, layer))
            lks_tune_delta_net(model, layer);
        else
            lks_tune_attention(model, layer);
        if (has_dense_ffn(model, layer))
            lks_tune_ffn(model, layer);
    }
    lks_tune_head(model);
}
