#include "worker/model/attention.h"

#include <string.h>

#include "kernels/fp8_input.h"

enum { MOST_ROUNDED_ROWS = 128 };

static lks_mask mask_of(const lks_setup *setup, int type)
{
    const lks_mixer *mixer = &setup->config.types[type].mixer;
    const lks_sparsity *s = &mixer->sparsity;

    return (lks_mask){
        .window = mixer->window,
        .block = s->block,
        .local_blocks = s->local_blocks,
        .stride = s->stride,
        .first_head = setup->shard.types[type].first_q_head,
        .heads_per_offset = s->heads_per_offset,
        .offset_step = s->offset_step,
    };
}

static lks_attention_batch batch_of(const lks_pass *pass, int type, int cache_group)
{
    const lks_model *model = pass->model;
    const lks_prepare_args *step = &model->space.step;

    return (lks_attention_batch){
        .dtype = model->setup.dtype,
        .limits = lks_setup_attention_limits(&model->setup, type),
        .mask = mask_of(&model->setup, type),
        .n_seqs = pass->shape.runs,
        .rows = pass->shape.rows,
        .max_q_len = pass->shape.longest_run,
        .q_start = step->q_start,
        .kv_len = step->kv_len,
        .page_start = step->page_start,
        .pages = step->pages[cache_group],
        .workspace = model->space.attention_plans[type],
        .shared_prefixes = pass->shared_prefixes && model->setup.shares_prefixes[type],
    };
}

/* Layers of one type share a plan, whatever their cache groups. */
void lks_plan_attention(const lks_pass *pass)
{
    const lks_setup *setup = &pass->model->setup;

    for (int type = 0; type < setup->config.n_types; type++) {
        const lks_attention_batch batch = batch_of(pass, type, 0);

        if (batch.limits.heads.q_heads)
            LKS_LAUNCH(pass, "attention_plan", attention_plan, &batch, (lks_cost){0});
    }
}

static lks_gemm_args qkv_gemm(const lks_model *model, int layer, int rows)
{
    const lks_matrix w = lks_weights_matrix(&model->weights, LKS_W_QKV, layer);

    return (lks_gemm_args){
        .dtype = model->setup.dtype,
        .epilogue = LKS_EPILOGUE_PLAIN,
        .rows = rows,
        .x = model->space.normed,
        .w = w,
        .out = model->space.qkv,
        .out_stride = w.n,
    };
}

static lks_row_parallel_gemm_args output_gemm(const lks_model *model, int layer, int rows)
{
    return lks_row_parallel_args(model, rows, model->space.attended,
                                 lks_weights_matrix(&model->weights, LKS_W_ATTN_OUT, layer),
                                 lks_setup_layer_shard(&model->setup, layer)->attention_bounds);
}

static void rope_append(const lks_pass *pass, int layer, int qkv_width)
{
    const lks_model *model = pass->model;
    const lks_config *config = &model->setup.config;
    const lks_layer *at = &config->layer[layer];
    const lks_mixer *mixer = &config->types[at->type].mixer;
    const int rope = mixer->rope;
    const lks_rope_args args = {
        .dtype = model->setup.dtype,
        .rows = pass->shape.rows,
        .heads = lks_setup_attention_limits(&model->setup, at->type).heads,
        .rotary_dim = rope == LKS_NO_ROPE ? 0 : config->ropes[rope].dim,
        .rope = rope == LKS_NO_ROPE ? NULL : model->weights.tables.ropes[rope],
        .bias = lks_weights_vector(&model->weights, LKS_W_QKV_BIAS, layer),
        .positions = model->space.step.positions,
        .kv_slots = model->space.step.kv_slots[at->cache_group],
        .qkv = model->space.qkv,
        .stride = qkv_width,
        .cache = lks_kv_pool_layer(&model->kv_pool, &model->setup, layer),
        .fixed_scales = lks_tables_kv_scales(&model->setup, &model->weights.tables, layer),
        .q_norm = lks_weights_vector(&model->weights, LKS_W_Q_NORM, layer),
        .k_norm = lks_weights_vector(&model->weights, LKS_W_K_NORM, layer),
        .eps = config->types[at->type].norm_eps,
        .pairs_halves = rope != LKS_NO_ROPE && config->ropes[rope].type == LKS_ROPE_PROPORTIONAL,
        .v_norm = mixer->v_norm,
        .v_is_k = mixer->v_is_k,
        .q_scales = rope == LKS_NO_ROPE ? NULL : model->weights.tables.query_scales[rope],
    };
    const lks_cost cost = {.bytes = 2 * lks_activation_bytes(pass, args.rows, qkv_width)};

    LKS_LAUNCH(pass, "rope_append", rope_append, &args, cost);
}

static lks_cost attention_cost(const lks_pass *pass, int type, const lks_heads *heads)
{
    const lks_attention_work work = pass->attention[type];
    const lks_setup *setup = &pass->model->setup;
    const uint64_t cached = (uint64_t)work.keys * heads->kv_heads;
    const uint64_t queries = (uint64_t)pass->shape.rows * heads->q_heads;

    return (lks_cost){
        .bytes = cached * lks_kv_head_bytes(&setup->config, type, setup->dtype) +
                 2 * lks_activation_bytes(pass, queries, heads->head_dim),
        .flops = 4 * (uint64_t)work.pairs * heads->q_heads * heads->head_dim,
    };
}

/* Whether attention should round its result for `output`. That pays while launches set the pace. */
static bool rounds_to_fp8(const lks_pass *pass, int layer, const lks_row_parallel_gemm_args *output)
{
    const lks_config *config = &pass->model->setup.config;

    for (int i = 0; i < output->n_leaves; i++) {
        if (output->bounds[i + 1] - output->bounds[i] > LKS_ATTENTION_FP8_COLUMNS)
            return false;
    }
    return output->w.fp8_input && output->w.k > 0 && pass->shape.rows <= MOST_ROUNDED_ROWS &&
           lks_type_of(config, layer)->mixer.head_dim % LKS_FP8_GROUP == 0 &&
           !(config->features & LKS_GATED_ATTENTION);
}

static void attend(const lks_pass *pass, int layer, int qkv_width,
                   const lks_row_parallel_gemm_args *output)
{
    const lks_model *model = pass->model;
    const lks_layer *at = &model->setup.config.layer[layer];
    const float *sinks = lks_weights_vector(&model->weights, LKS_W_SINKS, layer);
    lks_attention_args args = {
        .batch = batch_of(pass, at->type, at->cache_group),
        .scale = model->setup.config.types[at->type].mixer.scale,
        .slopes = model->weights.tables.slopes[at->type],
        .sinks = sinks ? sinks + model->setup.shard.types[at->type].first_q_head : NULL,
        .q = model->space.qkv,
        .q_stride = qkv_width,
        .cache = lks_kv_pool_layer(&model->kv_pool, &model->setup, layer),
        .out = model->space.attended,
    };
    const char *name = args.batch.mask.block ? "sparse_attention" : "attention";

    if (output->fp8_ready) {
        args.fp8.scratch = output->fp8_scratch;
        args.fp8.n_leaves = output->n_leaves;
        memcpy(args.fp8.bounds, output->bounds, sizeof args.fp8.bounds);
    }
    LKS_LAUNCH(pass, name, attention, &args,
               attention_cost(pass, at->type, &args.batch.limits.heads));
}

/* The gate ends each row of qkv. */
static void gate(const lks_pass *pass, int columns, int qkv_width)
{
    const lks_model *model = pass->model;
    const lks_attention_gate_args args = {
        .dtype = model->setup.dtype,
        .rows = pass->shape.rows,
        .columns = columns,
        .gate = (char *)model->space.qkv + lks_activation_bytes(pass, 1, qkv_width - columns),
        .gate_stride = qkv_width,
        .out = model->space.attended,
    };
    const lks_cost cost = {.bytes = 3 * lks_activation_bytes(pass, args.rows, columns)};

    LKS_LAUNCH(pass, "attention_gate", attention_gate, &args, cost);
}

lks_branch lks_run_attention(const lks_pass *pass, int layer)
{
    const lks_model *model = pass->model;
    const lks_gemm_args qkv = qkv_gemm(model, layer, pass->shape.rows);
    lks_row_parallel_gemm_args output = output_gemm(model, layer, pass->shape.rows);

    output.fp8_ready = rounds_to_fp8(pass, layer, &output);
    /* A rank with no head still has leaves, which are zero. */
    if (qkv.w.n) {
        lks_run_gemm(pass, "qkv", &qkv);
        rope_append(pass, layer, qkv.w.n);
        attend(pass, layer, qkv.w.n, &output);
        if (model->setup.config.features & LKS_GATED_ATTENTION)
            gate(pass, output.w.k, qkv.w.n);
    }
    return (lks_branch){.parts = lks_run_row_parallel_gemm(pass, "attention_out", &output),
                        .bias = lks_weights_vector(&model->weights, LKS_W_ATTN_OUT_BIAS, layer)};
}

void lks_tune_attention(const lks_model *model, int layer)
{
    const lks_gemm_args qkv = qkv_gemm(model, layer, model->setup.max_rows);
    const lks_row_parallel_gemm_args output = output_gemm(model, layer, model->setup.max_rows);

    lks_tune_gemm(model, &qkv);
    lks_tune_row_parallel_gemm(model, &output);
}
