/* Attention over FlashInfer's description of a batch. The workspace holds, in order: on the CPU, a
 * copy of the batch that was planned; each sequence's kv_len; and the back end's plan. */
#include <inttypes.h>
#include <string.h>

#include "kernels/library/call.h"

typedef struct {
    lks_attention_batch batch;
    lks_kv_lengths_args lengths;
    size_t plan_offset, bytes;
    lockstep_attention_batch sizes; /* the caller's struct, less its pointers */
} layout;

_Static_assert(sizeof(lockstep_attention_batch) <= LKS_WORKSPACE_ALIGN, "the copy has one unit");

typedef struct {
    const lockstep_attention_batch *batch;
    const lockstep_attention_args *args;
    int64_t *bytes;
} request;

static void check_sizes(lks_op_call *call, lockstep_attention_batch a)
{
    LKS_RANGE(sequences, 0, LKS_MAX_SEQUENCES);
    LKS_RANGE(rows, 0, LKS_MAX_STEP_TOKENS);
    LKS_RANGE(max_q_len, 0, INT32_MAX);
    LKS_RANGE(n_indices, 0, INT32_MAX);
    LKS_RANGE(q_heads, 1, LKS_MAX_HEADS);
    LKS_RANGE(kv_heads, 1, a.q_heads);
    lks_check_head_dim(call, a.head_dim);
    lks_check_page_size(call, a.page_size);
    LKS_RANGE(first_head, 0, LKS_MAX_HEADS);
    LKS_RANGE(group, 0, LKS_MAX_HEADS);
    LKS_RANGE(window, 0, LKS_MAX_CONTEXT);
    LKS_MULTIPLE(sparse_block, 16, 0, LKS_MAX_CONTEXT);
    LKS_RANGE(local_blocks, a.sparse_block > 0, LKS_MAX_CONTEXT);
    LKS_RANGE(vertical_stride, a.sparse_block > 0, LKS_MAX_CONTEXT);
    LKS_RANGE(heads_per_offset, 0, LKS_MAX_HEADS);
    LKS_RANGE(fp8_cache, 0, 1);
    LKS_RANGE(offset_step, 0, LKS_MAX_HEADS);
    lks_require(call, a.sparse_block || !(a.local_blocks || a.vertical_stride),
                "local_blocks and vertical_stride need a sparse_block");
}

static lks_heads heads_of(lks_op_call *call, const lockstep_attention_batch *a)
{
    const int group = (int)(a->group ? a->group : a->q_heads / a->kv_heads);
    const int phase = (int)(a->first_head % group);

    lks_require(call, LKS_CEIL_DIV(phase + a->q_heads, group) == a->kv_heads,
                "%" PRId64 " query heads from head %" PRId64 " on, in groups of %d, do not read "
                "%" PRId64 " KV heads",
                a->q_heads, a->first_head, group, a->kv_heads);
    return (lks_heads){.q_heads = (int)a->q_heads,
                       .kv_heads = (int)a->kv_heads,
                       .group = group,
                       .phase = phase,
                       .head_dim = (int)a->head_dim,
                       .page_size = (int)a->page_size};
}

static lks_mask mask_of(const lockstep_attention_batch *a)
{
    if (!a->sparse_block)
        return (lks_mask){.window = (int)a->window};
    return (lks_mask){.window = (int)a->window,
                      .block = (int)a->sparse_block,
                      .local_blocks = (int)a->local_blocks,
                      .stride = (int)a->vertical_stride,
                      .first_head = (int)a->first_head,
                      .heads_per_offset = (int)LKS_MAX(a->heads_per_offset, 1),
                      .offset_step = (int)a->offset_step};
}

/* Fills all of *out that needs no pointer. */
static bool measure(lks_op_call *call, const lockstep_attention_batch *a, layout *out)
{
    check_sizes(call, *a);
    if (!lks_passed(call))
        return false;

    const int n_seqs = (int)a->sequences, rows = (int)a->rows;
    const int longest = (int)LKS_MIN(a->n_indices * a->page_size, LKS_MAX_CONTEXT);
    *out = (layout){
        .batch = {.dtype = LKS_BF16, /* No plan depends on it. */
                  .limits = {heads_of(call, a), n_seqs, rows, longest, .fp8_cache = a->fp8_cache},
                  .mask = mask_of(a),
                  .n_seqs = n_seqs,
                  .rows = rows,
                  .max_q_len = a->max_q_len ? (int)LKS_MIN(a->max_q_len, rows) : rows},
        .plan_offset =
            LKS_WORKSPACE_ALIGN + LKS_ROUND_UP(n_seqs * sizeof(int32_t), LKS_WORKSPACE_ALIGN),
        .sizes = *a,
    };
    out->sizes.qo_indptr = out->sizes.kv_indptr = NULL;
    out->sizes.kv_indices = out->sizes.kv_last_page_len = NULL;
    out->sizes.workspace = NULL;
    if (lks_passed(call))
        out->bytes =
            out->plan_offset + call->dev->k->attention_workspace(call->dev, &out->batch.limits);
    return lks_passed(call);
}

static void check_sequences(lks_op_call *call, const lks_kv_lengths_args *a)
{
    lks_require(call, a->q_start[0] == 0 && a->q_start[a->n_seqs] == a->rows,
                "qo_indptr runs from %d to %d, and must from 0 to %d", a->q_start[0],
                a->q_start[a->n_seqs], a->rows);
    for (int b = 0; b < a->n_seqs; b++) {
        const int32_t *q = a->q_start + b, *page = a->page_start + b;

        lks_require(call, (page[0] == page[1] && q[0] <= q[1]) || lks_kv_length(a, b) > 0,
                    "sequence %d cannot have the rows from %d to %d (at most %d), the indices from "
                    "%d to %d (of %d) and %d tokens in its last page (of %d)",
                    b, q[0], q[1], a->max_q_len, page[0], page[1], a->n_pages, a->last_page_len[b],
                    a->page_size);
    }
}

/* Returns the workspace, or NULL if the batch is wrong. */
static char *lay_out(lks_op_call *call, const lockstep_attention_batch *theirs, layout *out)
{
    lockstep_attention_batch a;

    lks_read_args(call, theirs, &a, sizeof a);
    if (!measure(call, &a, out))
        return NULL;
    LKS_ARRAY(qo_indptr, true);
    LKS_ARRAY(kv_indptr, true);
    LKS_ARRAY(kv_indices, a.n_indices);
    LKS_ARRAY(kv_last_page_len, a.sequences);
    lks_check_workspace(call, a.workspace, a.workspace_bytes, out->bytes);
    if (!lks_passed(call))
        return NULL;

    char *workspace = a.workspace;
    out->lengths = (lks_kv_lengths_args){.n_seqs = out->batch.n_seqs,
                                         .rows = out->batch.rows,
                                         .max_q_len = out->batch.max_q_len,
                                         .n_pages = (int)a.n_indices,
                                         .page_size = (int)a.page_size,
                                         .q_start = a.qo_indptr,
                                         .page_start = a.kv_indptr,
                                         .last_page_len = a.kv_last_page_len,
                                         .kv_len = (int32_t *)(workspace + LKS_WORKSPACE_ALIGN)};
    out->batch.q_start = a.qo_indptr;
    out->batch.kv_len = out->lengths.kv_len;
    out->batch.page_start = a.kv_indptr;
    out->batch.pages = a.kv_indices;
    out->batch.workspace = workspace + out->plan_offset;
    if (lks_can_read(call))
        check_sequences(call, &out->lengths);
    return lks_passed(call) ? workspace : NULL;
}

static void workspace_size(lks_op_call *call, const void *args)
{
    const request *r = args;
    lockstep_attention_batch a;
    layout l;

    lks_read_args(call, r->batch, &a, sizeof a);
    lks_require(call, r->bytes, "bytes is NULL");
    if (measure(call, &a, &l))
        *r->bytes = (int64_t)l.bytes;
}

static void plan(lks_op_call *call, const void *batch)
{
    layout l;
    char *workspace = lay_out(call, batch, &l);

    if (!workspace)
        return;
    if (lks_can_read(call))
        memcpy(workspace, &l.sizes, sizeof l.sizes);
    call->dev->k->kv_lengths(call->dev, &l.lengths);
    call->dev->k->attention_plan(call->dev, &l.batch);
}

static void check_plan(lks_op_call *call, const layout *l, const char *workspace, int64_t pages)
{
    const lks_attention_batch *batch = &l->batch;
    bool planned = memcmp(workspace, &l->sizes, sizeof l->sizes) == 0;

    for (int b = 0; planned && b < batch->n_seqs; b++) {
        planned = batch->kv_len[b] == lks_kv_length(&l->lengths, b);
        for (int i = batch->page_start[b]; i < batch->page_start[b + 1]; i++)
            lks_check_range(call, "a page in kv_indices", batch->pages[i], 0, pages - 1, 1);
    }
    lks_require(call, planned,
                "the workspace holds no plan for this batch; give the plan the same arguments");
}

static void run(lks_op_call *call, const void *args)
{
    const request *r = args;
    lockstep_attention_args a;
    layout l;
    const char *workspace = lay_out(call, r->batch, &l);

    if (!workspace)
        return;
    lks_read_args(call, r->args, &a, sizeof a);
    const lks_heads *heads = &l.batch.limits.heads;
    const lks_kv_cache cache = {(void *)a.k_cache, (void *)a.v_cache, a.page_stride,
                                (void *)a.kv_scales, a.scale_stride};
    const float scale = (float)(a.scale == 0 ? 1 / sqrt(heads->head_dim) : a.scale);

    l.batch.dtype = lks_check_dtype(call, a.dtype);
    LKS_DATA(q, l.batch.rows);
    LKS_MULTIPLE(q_stride, 8, (int64_t)heads->q_heads * heads->head_dim, INT32_MAX);
    lks_check_cache(call, heads, cache, a.pages);
    lks_require(call, scale > 0 && isfinite(scale), "scale is %g, and must be positive", a.scale);
    LKS_ARRAY(alibi_slopes, false);
    LKS_ARRAY(sinks, false);
    LKS_DATA(out, l.batch.rows);
    if (lks_can_read(call))
        check_plan(call, &l, workspace, a.pages);
    if (!lks_passed(call))
        return;
    call->dev->k->attention(call->dev, &(lks_attention_args){.batch = l.batch,
                                                             .scale = scale,
                                                             .slopes = a.alibi_slopes,
                                                             .sinks = a.sinks,
                                                             .q = a.q,
                                                             .q_stride = (int)a.q_stride,
                                                             .cache = cache,
                                                             .out = a.out});
}

lockstep_status lockstep_attention_workspace(lockstep_context *context,
                                             const lockstep_attention_batch *batch, int64_t *bytes)
{
    return lks_call_run("attention_workspace", context, NULL, workspace_size,
                        &(request){.batch = batch, .bytes = bytes});
}

lockstep_status lockstep_attention_plan(lockstep_context *context, void *stream,
                                        const lockstep_attention_batch *batch)
{
    return lks_call_run("attention_plan", context, stream, plan, batch);
}

lockstep_status lockstep_attention_run(lockstep_context *context, void *stream,
                                       const lockstep_attention_batch *batch,
                                       const lockstep_attention_args *args)
{
    return lks_call_run("attention_run", context, stream, run,
                        &(request){.batch = batch, .args = args});
}
