/* Builds the list of operations. interpret.c runs it. */
#include "worker/model/forward.h"

#include <string.h>

typedef struct {
    lks_forward *forward;
    const lks_setup *setup;
    const lks_weights *weights;
    const lks_workspace *space;
    int layer;
    const float *bias; /* of the last row-parallel GEMM: the next add_norm adds it, once */
    bool has_residual;
    const void *embedded; /* the embedding's norm, if the next add_norm starts from it */
} builder;

/* The result is valid until the next call. */
static lks_op *add(builder *b, lks_op_kind kind, const char *name)
{
    LKS_PUSH(&b->forward->ops, (lks_op){.kind = kind, .name = name, .layer = b->layer});
    return &b->forward->ops.items[b->forward->ops.count - 1];
}

static const lks_device_weight *weight(const builder *b, lks_weight_kind kind)
{
    return lks_weights_get(b->weights, kind, b->layer);
}

static void add_embedding(builder *b)
{
    const lks_device_weight *table = weight(b, LKS_W_EMBEDDING);

    add(b, LKS_OP_EMBED, "embed")->embed = (lks_embed_args){
        .dtype = b->setup->dtype,
        .weight_dtype = table->dtype,
        .hidden = b->setup->config.hidden,
        .first_token = b->setup->shard.first_token,
        .n_tokens = b->setup->shard.n_tokens,
        .tokens = b->space->step.tokens,
        .table = table->data,
        .out = b->space->partials,
    };
    add(b, LKS_OP_REDUCE, "reduce");
}

static lks_op *add_norm(builder *b, lks_weight_kind norm_weight, lks_weight_kind norm_bias)
{
    const lks_config *config = &b->setup->config;
    lks_op *op = add(b, LKS_OP_ADD_NORM, "add_norm");

    op->add_norm = (lks_add_norm_args){
        .dtype = b->setup->dtype,
        .norm = config->features & LKS_LAYER_NORM ? LKS_NORM_LAYER : LKS_NORM_RMS,
        .hidden = config->hidden,
        .eps = config->norm_eps,
        .first = !b->has_residual,
        .bias = b->bias,
        .norm_weight = weight(b, norm_weight)->data,
        .norm_bias = weight(b, norm_bias)->data,
        .position_table = b->has_residual ? NULL : weight(b, LKS_W_POSITIONS)->data,
        .positions = b->space->step.positions,
        .residual = b->space->residual,
        .out = b->space->normed,
    };
    if (b->embedded)
        op->add_norm.parts.at[0] = b->embedded;
    else if (!b->has_residual && (config->features & LKS_MUP))
        op->add_norm.first_scale = config->embedding_scale;
    b->has_residual = true;
    b->embedded = NULL;
    return op;
}

/* The norm's output replaces the residual, so the first layer starts afresh from it. */
static void add_embedding_norm(builder *b)
{
    add_norm(b, LKS_W_EMBEDDING_NORM, LKS_W_EMBEDDING_NORM_BIAS)->add_norm.out = b->space->embedded;
    b->embedded = b->space->embedded;
    b->has_residual = false;
}

static lks_op *add_gemm(builder *b, const char *name, lks_weight_kind kind, lks_epilogue epilogue,
                        void *out, int out_stride)
{
    const lks_device_weight *w = weight(b, kind);
    lks_op *op = add(b, LKS_OP_LINEAR, name);

    op->gemm = (lks_gemm_args){
        .dtype = b->setup->dtype,
        .weight_dtype = w->dtype,
        .epilogue = epilogue,
        .n = w->source.rows,
        .k = w->source.columns,
        .x = b->space->normed,
        .w = w->data,
        .out = out,
        .out_stride = out_stride,
    };
    return op;
}

static void add_row_split(builder *b, const char *name, lks_weight_kind kind, lks_weight_kind bias,
                          const int *bounds, const void *x)
{
    lks_row_parallel_gemm_args *leaves = &add(b, LKS_OP_LEAVES, name)->leaves;

    *leaves = (lks_row_parallel_gemm_args){
        .dtype = b->setup->dtype,
        .weight_dtype = weight(b, kind)->dtype,
        .n = b->setup->config.hidden,
        .first_leaf = b->setup->shard.first_leaf,
        .n_leaves = b->setup->shard.n_leaves,
        .x = x,
        .w = weight(b, kind)->data,
        .out = b->space->partials,
    };
    memcpy(leaves->bounds, bounds, sizeof leaves->bounds);
    add(b, LKS_OP_REDUCE, "reduce");
    b->bias = weight(b, bias)->data;
}

/* But for the step's shape. */
static lks_attention_batch attention_batch(const builder *b, bool sparse)
{
    const lks_prepare_args *step = &b->space->step;
    const lks_sparsity *s = &b->setup->config.sparsity;
    const lks_mask blocks = {
        .block = s->block,
        .local_blocks = s->local_blocks,
        .stride = s->stride,
        .first_head = b->setup->shard.first_q_head,
        .heads_per_offset = s->heads_per_offset,
        .offset_step = s->offset_step,
    };

    return (lks_attention_batch){
        .dtype = b->setup->dtype,
        .limits = b->space->limits,
        .mask = sparse ? blocks : (lks_mask){.window = b->setup->config.window},
        .q_start = step->q_start,
        .kv_len = step->kv_len,
        .page_start = step->page_start,
        .pages = step->pages,
        .workspace = b->space->attention[sparse],
    };
}

static void add_heads(builder *b)
{
    const bool sparse = lks_layer_is_sparse(&b->setup->config, b->layer);
    const int width = weight(b, LKS_W_QKV)->source.rows;

    add_gemm(b, "qkv", LKS_W_QKV, LKS_EPILOGUE_PLAIN, b->space->qkv, width);
    add(b, LKS_OP_ROPE, "rope_append")->rope = (lks_rope_args){
        .dtype = b->setup->dtype,
        .heads = b->setup->heads,
        .rotary_dim = b->setup->config.rope.dim,
        .rope = b->weights->rope,
        .bias = weight(b, LKS_W_QKV_BIAS)->data,
        .positions = b->space->step.positions,
        .kv_slots = b->space->step.kv_slots,
        .qkv = b->space->qkv,
        .q_norm = weight(b, LKS_W_Q_NORM)->data,
        .k_norm = weight(b, LKS_W_K_NORM)->data,
        .eps = b->setup->config.norm_eps,
    };
    add(b, LKS_OP_ATTENTION, sparse ? "sparse_attention" : "attention")->attention =
        (lks_attention_args){
            .batch = attention_batch(b, sparse),
            .scale = b->setup->config.attention_scale,
            .slopes = b->weights->slopes,
            .q = b->space->qkv,
            .q_stride = width,
            .out = b->space->attended,
        };
}

static void add_layer(builder *b)
{
    const lks_shard *shard = &b->setup->shard;
    const lks_config *config = &b->setup->config;
    const lks_epilogue gated =
        config->features & LKS_GEGELU ? LKS_EPILOGUE_GEGELU : LKS_EPILOGUE_SWIGLU;
    const lks_epilogue activation = config->features & LKS_GATED_FFN ? gated : LKS_EPILOGUE_GELU;

    add_norm(b, LKS_W_ATTN_NORM, LKS_W_ATTN_NORM_BIAS);
    if (shard->q_heads)
        add_heads(b);
    add_row_split(b, "attention_out", LKS_W_ATTN_OUT, LKS_W_ATTN_OUT_BIAS, shard->attention_bounds,
                  b->space->attended);

    add_norm(b, LKS_W_FFN_NORM, LKS_W_FFN_NORM_BIAS);
    if (shard->ffn) {
        lks_op *up = add_gemm(b, "ffn_up", LKS_W_UP, activation, b->space->activated, shard->ffn);

        up->gemm.bias = weight(b, LKS_W_UP_BIAS)->data;
        up->gemm.scratch = b->space->scratch;
        up->gemm.limit = config->gegelu_limit;
    }
    add_row_split(b, "ffn_down", LKS_W_DOWN, LKS_W_DOWN_BIAS, shard->ffn_bounds,
                  b->space->activated);
}

static void add_logit_block(builder *b, int block)
{
    const lks_shard *shard = &b->setup->shard;
    const size_t first_op = b->forward->ops.count;

    if (shard->n_tokens)
        add_gemm(b, "head", LKS_W_HEAD, LKS_EPILOGUE_F32, b->space->logits, shard->shard_tokens);
    if (shard->ranks > 1)
        add(b, LKS_OP_SHARE_LOGITS, "share_logits");
    if (b->space->target_probs)
        add(b, LKS_OP_REJECT, "reject")->unused = b->weights->unused;
    add(b, LKS_OP_SAMPLE, "sample")->unused = b->weights->unused;
    if (shard->ranks > 1)
        add(b, LKS_OP_GATHER_PICKS, "gather_picks");
    for (size_t i = first_op; i < b->forward->ops.count; i++) {
        b->forward->ops.items[i].rows = LKS_BLOCK_ROWS;
        b->forward->ops.items[i].block = block;
    }
}

void lks_forward_build(lks_device *dev, const lks_setup *setup, const lks_weights *weights,
                       const lks_workspace *space, lks_forward *out)
{
    builder b = {.forward = out, .setup = setup, .weights = weights, .space = space};

    *out = (lks_forward){.dev = dev, .setup = setup, .space = space};
    add(&b, LKS_OP_PREPARE, "prepare");
    for (int sparse = 0; sparse < 2; sparse++) {
        if (space->attention[sparse])
            add(&b, LKS_OP_ATTENTION_PLAN, "attention_plan")->plan = attention_batch(&b, sparse);
    }
    add_embedding(&b);
    if (setup->config.features & LKS_EMBEDDING_NORM)
        add_embedding_norm(&b);
    for (b.layer = 0; b.layer < setup->config.layers; b.layer++)
        add_layer(&b);

    lks_op *last = add_norm(&b, LKS_W_FINAL_NORM, LKS_W_FINAL_NORM_BIAS);
    last->rows = LKS_LOGIT_ROWS;
    last->add_norm.gather = space->step.gather;
    for (int block = 0; block * (LKS_HEAD_ROWS - setup->max_drafts) < setup->max_rows; block++)
        add_logit_block(&b, block);
    if (setup->is_draft_model)
        add(&b, LKS_OP_PROPOSE, "propose")->rows = LKS_LOGIT_ROWS;
    else
        add(&b, LKS_OP_COMMIT, "commit");
}

void lks_forward_free(lks_forward *forward)
{
    free(forward->ops.items);
    *forward = (lks_forward){0};
}

/* Layers are alike, and so are the blocks of logits: the first of each has every shape. */
void lks_forward_tune(const lks_forward *forward)
{
    const int rows = forward->setup->max_rows;

    for (size_t i = 0; i < forward->ops.count; i++) {
        lks_op op = forward->ops.items[i];
        const bool in_block = op.rows == LKS_BLOCK_ROWS;

        if (in_block ? op.block > 0 : op.layer > 0)
            continue;
        if (op.kind == LKS_OP_LINEAR) {
            op.gemm.rows = in_block ? LKS_MIN(rows, LKS_HEAD_ROWS) : rows;
            forward->dev->k->tune_gemm(forward->dev, &op.gemm);
        } else if (op.kind == LKS_OP_LEAVES) {
            op.leaves.rows = rows;
            forward->dev->k->tune_row_parallel_gemm(forward->dev, &op.leaves);
        }
    }
}
