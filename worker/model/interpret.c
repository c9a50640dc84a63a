/* Runs the list of operations, kernel by kernel, and has the handlers of the model's layers. */
#include "worker/model/interpret.h"

#include "worker/model/reduce.h"

static lks_cost prepare(lks_machine *m, const lks_op *op)
{
    lks_prepare_args args = m->space->step;

    (void)op;
    args.n_runs = m->pass->shape.runs;
    args.runs = m->pass->runs;
    m->k->prepare(m->dev, &args);
    return (lks_cost){0};
}

static lks_attention_batch with_shape(const lks_machine *m, lks_attention_batch batch)
{
    batch.n_seqs = m->pass->shape.runs;
    batch.rows = m->pass->shape.rows;
    batch.max_q_len = m->pass->shape.longest_run;
    return batch;
}

static lks_cost plan_attention(lks_machine *m, const lks_op *op)
{
    const lks_attention_batch batch = with_shape(m, op->plan);

    m->k->attention_plan(m->dev, &batch);
    return (lks_cost){0};
}

/* The rank's rows stand for its first subtree, and zeros for any other. */
static lks_cost embed(lks_machine *m, const lks_op *op)
{
    const lks_shard *shard = &m->setup->shard;
    const size_t plane = m->rows * op->embed.hidden * m->element;
    lks_embed_args args = op->embed;

    args.rows = (int)m->rows;
    m->k->embed(m->dev, &args);
    m->mask = lks_subtree_mask(shard->first_leaf, shard->first_leaf + shard->n_leaves, LKS_LEAVES);
    for (int i = 1; i < shard->n_leaves; i++) {
        if (m->mask >> (shard->first_leaf + i) & 1)
            m->k->zero(m->dev, (char *)args.out + i * plane, plane);
    }
    return (lks_cost){.bytes = plane + m->rows * args.hidden * lks_dtype_size(args.weight_dtype)};
}

static lks_cost gemm_cost(const lks_machine *m, uint64_t n, uint64_t k, lks_dtype weight_dtype,
                          uint64_t out_row_bytes)
{
    return (lks_cost){
        .bytes = n * k * lks_dtype_size(weight_dtype) + m->rows * (k * m->element + out_row_bytes),
        .flops = 2 * m->rows * n * k,
    };
}

static lks_cost gemm(lks_machine *m, const lks_op *op)
{
    lks_gemm_args args = op->gemm;
    const bool gated = args.epilogue == LKS_EPILOGUE_SWIGLU || args.epilogue == LKS_EPILOGUE_GEGELU;
    const int columns = gated ? args.n / 2 : args.n;

    args.rows = (int)m->rows;
    args.x = (const char *)args.x + m->first_row * args.k * m->element;
    m->k->gemm(m->dev, &args);
    return gemm_cost(m, args.n, args.k, args.weight_dtype,
                     columns * (args.epilogue == LKS_EPILOGUE_F32 ? sizeof(float) : m->element));
}

static lks_cost rope(lks_machine *m, const lks_op *op)
{
    lks_rope_args args = op->rope;
    const int width = (args.heads.q_heads + 2 * args.heads.kv_heads) * args.heads.head_dim;

    args.rows = (int)m->rows;
    args.cache = lks_kv_pool_layer(m->pass->cache, op->layer);
    m->k->rope_append(m->dev, &args);
    return (lks_cost){.bytes = 2 * m->rows * width * m->element};
}

/* Leaves out what the layer's mask hides. */
static lks_attention_work visible(const lks_setup *setup, int layer, lks_attention_work c)
{
    const double read = lks_far_share(&setup->config, layer, setup->heads.group);
    const double seen = lks_far_share(&setup->config, layer, 1);

    c.keys -= (uint64_t)((1 - read) * (double)c.far_keys);
    c.pairs -= (uint64_t)((1 - seen) * (double)c.far_pairs);
    return c;
}

static lks_cost attend(lks_machine *m, const lks_op *op)
{
    const lks_heads *heads = &m->setup->heads;
    lks_attention_args args = op->attention;
    const lks_attention_work context = visible(m->setup, op->layer, m->pass->context);

    args.batch = with_shape(m, args.batch);
    args.cache = lks_kv_pool_layer(m->pass->cache, op->layer);
    m->k->attention(m->dev, &args);
    return (lks_cost){
        .bytes = 2 * (context.keys * heads->kv_heads + m->rows * heads->q_heads) * heads->head_dim *
                 m->element,
        .flops = 4 * context.pairs * heads->q_heads * heads->head_dim,
    };
}

static lks_cost leaves(lks_machine *m, const lks_op *op)
{
    lks_row_parallel_gemm_args args = op->leaves;

    args.rows = (int)m->rows;
    m->mask = m->k->row_parallel_gemm(m->dev, &args);
    return gemm_cost(m, args.n, args.bounds[args.n_leaves], args.weight_dtype, args.n * m->element);
}

static lks_cost reduce(lks_machine *m, const lks_op *op)
{
    const lks_reduce_args args = {
        .dev = m->dev,
        .group = m->pass->group,
        .setup = m->setup,
        .rows = (int)m->rows,
        .mask = m->mask,
        .partials = m->space->partials,
        .received = m->space->received_partials,
    };
    lks_cost cost = {0};

    (void)op;
    m->parts = lks_reduce(&args, &cost.bytes);
    return cost;
}

static lks_cost add_norm(lks_machine *m, const lks_op *op)
{
    lks_add_norm_args args = op->add_norm;
    const int residual_passes = !args.first + !args.gather;

    args.rows = (int)m->rows;
    if (!args.parts.at[0])
        args.parts = m->parts;
    m->k->add_norm(m->dev, &args);
    return (lks_cost){.bytes = m->rows * args.hidden *
                               (2 * m->element + residual_passes * sizeof(float))};
}

static lks_cost (*const handlers[])(lks_machine *, const lks_op *) = {
    [LKS_OP_PREPARE] = prepare,
    [LKS_OP_ATTENTION_PLAN] = plan_attention,
    [LKS_OP_EMBED] = embed,
    [LKS_OP_LINEAR] = gemm,
    [LKS_OP_ROPE] = rope,
    [LKS_OP_ATTENTION] = attend,
    [LKS_OP_LEAVES] = leaves,
    [LKS_OP_REDUCE] = reduce,
    [LKS_OP_ADD_NORM] = add_norm,
    [LKS_OP_SHARE_LOGITS] = lks_run_share_logits,
    [LKS_OP_SAMPLE] = lks_run_sample,
    [LKS_OP_GATHER_PICKS] = lks_run_gather_picks,
    [LKS_OP_REJECT] = lks_run_reject,
    [LKS_OP_COMMIT] = lks_run_commit,
    [LKS_OP_PROPOSE] = lks_run_propose,
};

static void choose_rows(lks_machine *m, const lks_op *op)
{
    const lks_shape *shape = &m->pass->shape;
    const uint64_t block = LKS_HEAD_ROWS / m->unit * m->unit;

    m->first_row = op->block * block;
    m->rows = op->rows == LKS_TOKEN_ROWS ? shape->rows : shape->logit_rows;
    if (op->rows == LKS_BLOCK_ROWS)
        m->rows = LKS_MIN(block, m->rows - LKS_MIN(m->rows, m->first_row));
}

void lks_forward_run(const lks_forward *forward, const lks_pass *pass)
{
    const bool rejects = pass->drafting.rejection && !forward->setup->is_draft_model;
    lks_machine m = {
        .dev = forward->dev,
        .k = forward->dev->k,
        .setup = forward->setup,
        .space = forward->space,
        .pass = pass,
        .element = lks_dtype_size(forward->setup->dtype),
        .unit = rejects ? pass->drafting.drafts + 1 : 1,
    };

    for (size_t i = 0; i < forward->ops.count; i++) {
        const lks_op *op = &forward->ops.items[i];
        const bool queues_work = op->kind != LKS_OP_REDUCE || m.setup->shard.ranks > 1;

        choose_rows(&m, op);
        if (!m.rows)
            continue;
        m.k->range_push(m.dev, op->name);
        const lks_cost cost = handlers[op->kind](&m, op);
        m.k->range_pop(m.dev);
        if (pass->profile && queues_work)
            lks_profile_mark(pass->profile, m.dev, op->name, cost);
    }
}
