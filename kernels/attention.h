/* Causal attention over a paged cache. A plan is made once a step and run for each layer.
 *
 * Sequence b owns the query rows [q_start[b], q_start[b+1]), which are the last of its kv_len[b]
 * tokens, and the pages pages[page_start[b]...]. A sequence with kv_len 0 is skipped, and its rows
 * of the output are left as they were. The keys and values of its earlier tokens must be in the
 * cache before the plan is made, as they may be read while the rows' own are being appended.
 *
 * A row's bits depend on its query, its position and the keys and values that it can see. They do
 * not depend on the batch, the page size, the other heads, or stale bytes in its pages. On CUDA
 * they do assume that the sequence's later values are finite, as those are weighted by zero. */
#pragma once

#include "kernels/layers.h"

enum { LKS_SHORTEST_PREFIX = 128 };

/* Fixes the size of the workspace. */
typedef struct {
    lks_heads heads;
    int max_seqs, max_rows, max_kv_len;
    bool shared_prefixes; /* a batch may set its own */
    bool fp8_cache;       /* the plan is quickest for such a cache, but serves either kind */
} lks_attention_limits;

/* Which keys j <= p a query at position p sees. All zeros: every one.
 *
 * With a window, it also needs j > p - window. Keys that no row of the sequence sees for that
 * reason are never read, and their entries of `pages` may name any page of the cache.
 *
 * With blocks, it also needs, for qb = p / block and kb = j / block:
 *     qb - kb < local_blocks   or   (kb + offset + 1) % stride == 0
 * where local query head h has offset = (first_head + h) / heads_per_offset * offset_step. */
typedef struct {
    int window;
    int block;                /* 0, or a multiple of 16 */
    int local_blocks, stride; /* at least 1 */
    int first_head;           /* the rank's first query head, counted over all ranks */
    int heads_per_offset;     /* at least 1 */
    int offset_step;          /* 0 if all heads see the same blocks */
} lks_mask;

/* The arrays are on the device, so the host's numbers alone decide what is launched. */
typedef struct {
    lks_dtype dtype;
    lks_attention_limits limits;
    lks_mask mask; /* each mask needs a plan, and a workspace, of its own */
    int n_seqs;
    int rows;                  /* q_start[n_seqs] */
    int max_q_len;             /* no sequence has more rows */
    const int32_t *q_start;    /* [n_seqs + 1] */
    const int32_t *kv_len;     /* [n_seqs] */
    const int32_t *page_start; /* [n_seqs] */
    const int32_t *pages;      /* a plan serves any, unless it looks for shared prefixes */
    void *workspace;           /* holds the plan, from one call of plan to the next */

    /* The plan looks for decoding sequences that begin with the same LKS_SHORTEST_PREFIX tokens or
     * more, in the same pages, so as to read those once. That costs every layer a launch, and rules
     * out slopes. */
    bool shared_prefixes;
} lks_attention_batch;

enum { LKS_ATTENTION_FP8_COLUMNS = 4096 };

/* Where a back end may also leave attention's output as a row-parallel GEMM with an FP8 input wants
 * it, which saves that a kernel. Heads and leaves are whole groups of that GEMM (fp8_input.h), and
 * no leaf has over LKS_ATTENTION_FP8_COLUMNS columns. */
typedef struct {
    void *scratch; /* the GEMM's fp8_scratch, or NULL */
    int n_leaves, bounds[LKS_LEAVES + 1];
} lks_attention_fp8;

/* out = round(softmax(scale * q·kᵀ + slope * (j - p)) · v), over the keys j that position p sees.
 *
 * A head's sink is one more logit in that softmax, unscaled, with a value of zero. It is taken in
 * once, after the last key. */
typedef struct {
    lks_attention_batch batch; /* as it was planned */
    float scale;               /* positive */
    const float *slopes;       /* ALiBi's, [q_heads], or NULL */
    const float *sinks;        /* [q_heads], or NULL */
    const void *q;             /* [rows][q_stride], of which the first q_heads * head_dim */
    int q_stride;
    lks_kv_cache cache;
    void *out; /* [rows][q_heads][head_dim] */
    lks_attention_fp8 fp8;
} lks_attention_args;

/* Gated attention: out = round(out * sigmoid(gate)), in place. */
typedef struct {
    lks_dtype dtype;
    int rows, columns; /* the second is a multiple of 8, as is the stride */
    const void *gate;  /* [rows][gate_stride], of which the first `columns` */
    int gate_stride;
    void *out; /* [rows][columns] */
} lks_attention_gate_args;
