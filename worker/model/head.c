#include "worker/model/head.h"

lks_logit_block lks_logit_block_at(const lks_pass *pass, int first)
{
    const lks_setup *setup = &pass->model->setup;
    const bool rejects = pass->drafting.rejection && !setup->is_draft_model;
    const int unit = rejects ? pass->drafting.drafts + 1 : 1;
    const int rows = LKS_MIN(LKS_HEAD_ROWS / unit * unit, pass->shape.logit_rows - first);
    const int even_share = LKS_CEIL_DIV(rows, setup->shard.ranks);

    return (lks_logit_block){first, rows, unit, LKS_ROUND_UP(even_share, unit)};
}

static lks_gemm_args head_gemm(const lks_model *model, int first, int rows)
{
    const lks_matrix w = lks_weights_matrix(&model->weights, LKS_W_HEAD, 0);
    const size_t row_bytes = w.k * lks_dtype_size(model->setup.dtype);

    return (lks_gemm_args){
        .dtype = model->setup.dtype,
        .epilogue = LKS_EPILOGUE_F32,
        .rows = rows,
        .x = (const char *)model->space.normed + first * row_bytes,
        .w = w,
        .out = model->space.logits,
        .out_stride = model->setup.shard.shard_tokens,
    };
}

static void cap_logits(const lks_pass *pass, const lks_gemm_args *head)
{
    const lks_soft_cap_args args = {.rows = head->rows,
                                    .columns = head->w.n,
                                    .stride = head->out_stride,
                                    .cap = pass->model->setup.config.logit_cap,
                                    .x = head->out};
    const lks_cost cost = {.bytes = 2 * sizeof(float) * args.rows * args.columns};

    LKS_LAUNCH(pass, "soft_cap", soft_cap, &args, cost);
}

static void share_logits(const lks_pass *pass, lks_logit_block block)
{
    const lks_model *model = pass->model;
    const lks_shard *shard = &model->setup.shard;
    const size_t row = sizeof(float) * shard->shard_tokens;
    lks_all_to_all e = {.send = model->space.logits, .receive = model->space.received_logits};
    lks_cost cost = {0};

    for (int rank = 0; rank < shard->ranks; rank++) {
        const size_t offset = (size_t)rank * block.share * row;

        if (shard->n_tokens && lks_rows_of_rank(block, rank))
            e.to[rank] = (lks_extent){offset, lks_rows_of_rank(block, rank) * row};
        if (rank * shard->shard_tokens < model->setup.config.vocab)
            e.from[rank] = (lks_extent){offset, lks_rows_of_rank(block, shard->rank) * row};
        cost.bytes += rank == shard->rank ? 0 : e.to[rank].bytes;
    }
    lks_op_begin(pass, "share_logits");
    if (pass->group)
        pass->group->all_to_all(pass->group, &e);
    lks_op_end(pass, "share_logits", cost);
}

void lks_run_head(const lks_pass *pass, lks_logit_block block)
{
    const lks_gemm_args args = head_gemm(pass->model, block.first, block.rows);

    if (args.w.n)
        lks_run_gemm(pass, "head", &args);
    if (args.w.n && pass->model->setup.config.logit_cap > 0)
        cap_logits(pass, &args);
    if (pass->model->setup.shard.ranks > 1)
        share_logits(pass, block);
}

void lks_tune_head(const lks_model *model)
{
    const lks_gemm_args args = head_gemm(model, 0, LKS_MIN(model->setup.max_rows, LKS_HEAD_ROWS));

    lks_tune_gemm(model, &args);
}
