/* Lockstep's kernels, for the CPU and CUDA: the ones that its server runs, with the same bits.
 * A row's result depends on that row's inputs alone, never on the batch around it.
 *
 * Arguments   Each call takes a struct whose first field is its size. Zero the rest, then set what
 *             you need: `lockstep_linear_args a = {.struct_size = sizeof a, ...}`. Later versions
 *             only add fields at the end, for which zero means what it does today. Structs are
 *             borrowed for the call.
 * Arrays      are in the device's memory, row-major and dense unless they have a stride, which
 *             counts elements. Activations, weights, gains, biases, tables, caches and workspaces
 *             start at multiples of 16 bytes. Outputs overlap nothing else.
 * Streams     On CUDA, `stream` is a cudaStream_t of the context's GPU, which must be the thread's
 *             current device. A call only queues kernels. It never allocates, waits or reads device
 *             memory, so a graph can capture it. On the CPU, `stream` is ignored and the work is
 *             done on return.
 * Errors      A call that returns LOCKSTEP_INVALID or LOCKSTEP_UNSUPPORTED has done nothing. The
 *             indices inside arrays are checked on the CPU. On CUDA, positions, slots and page
 *             numbers are not, and must be in range.
 * Threads     Any thread may use a context. Its calls take turns. */
#ifndef LOCKSTEP_KERNELS_H
#define LOCKSTEP_KERNELS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    LOCKSTEP_OK = 0,
    LOCKSTEP_INVALID = 1,     /* a bad argument */
    LOCKSTEP_UNSUPPORTED = 2, /* beyond this version, build or machine */
    LOCKSTEP_FAILED = 3,      /* CUDA failed; a context that says so can only be closed */
} lockstep_status;

/* CUDA takes the 16-bit types. round() below rounds to the call's dtype. */
enum { LOCKSTEP_FLOAT32 = 1, LOCKSTEP_BFLOAT16 = 2, LOCKSTEP_FLOAT16 = 3 };

/* "MAJOR.MINOR.PATCH". */
const char *lockstep_version(void);

/* Why this thread's last failed call failed. Valid until its next call. */
const char *lockstep_last_error(void);

/* ---- Contexts ---- */

typedef struct lockstep_context lockstep_context;

enum { LOCKSTEP_CPU = 0, LOCKSTEP_CUDA = 1 };

typedef struct {
    uint64_t struct_size;
    int64_t device;
    int64_t ordinal; /* CUDA: among the visible GPUs */
    int64_t threads; /* CPU: 0 means 1 */
} lockstep_open_args;

/* The caller owns *out, which is NULL on failure. On CUDA this makes the GPU current. Neither
 * function may be called while a stream is being captured. */
lockstep_status lockstep_open(const lockstep_open_args *args, lockstep_context **out);
void lockstep_close(lockstep_context *context); /* accepts NULL */

/* ---- Quantised weights ----
 *
 * A weight is round((value(code) - zero) * scale), and a GEMM has the bits that it would have
 * with a dense matrix of those. Column c has the scale and zero point of group (phase + c) / group.
 */

enum { LOCKSTEP_UINT4 = 1, LOCKSTEP_UINT8 = 2, LOCKSTEP_E2M1 = 3, LOCKSTEP_E4M3 = 4 };

/* Packs a weight for the GEMMs, in host memory; copy the result to the device. Its bytes may
 * differ between versions, so do not store them. */
typedef struct {
    uint64_t struct_size;
    int64_t format;
    int64_t n, k;  /* k is a multiple of 16 */
    int64_t group; /* a power of two from 16 up, or 0 for the whole row */
    int64_t phase; /* a multiple of 16 below `group` (or 128), for a shard that starts inside one */
    const uint8_t *codes; /* [n][k], one in each byte; no NaN */
    const float *scales;  /* [n][groups]; finite */
    const uint8_t *zeros; /* [n][groups], for the integers; NULL for 8 or 128 */
    void *packed;         /* or NULL to learn its size */
    int64_t *bytes;       /* is written */
} lockstep_pack_weight_args;

lockstep_status lockstep_pack_weight(const lockstep_pack_weight_args *args);

/* All zeros for a dense weight. */
typedef struct {
    int64_t format, group, phase; /* as it was packed */
    int64_t scale_dtype; /* a dtype that holds every scale exactly, or 0; the call's is quickest */
    int64_t bytes;

    /* 1 rounds x to E4M3, with the scale max|x| / 448 for each row and leaf, as the server's FP8
     * activations do. It needs E4M3 weights in groups of 128 or more, and Hopper or the CPU. */
    int64_t fp8_input;
} lockstep_weight_layout;

/* Of the fp8_workspace that a GEMM with fp8_input needs. */
#define LOCKSTEP_FP8_WORKSPACE_BYTES(rows, k) (((int64_t)(rows) + 7) * ((k) + 1184))

/* ---- GEMMs ---- */

/* What becomes of the FP32 sums s = x·weightᵀ. With u = round(s) + bias: */
enum {
    LOCKSTEP_OUTPUT_PLAIN = 0,   /* round(s) */
    LOCKSTEP_OUTPUT_FLOAT32 = 1, /* s */
    LOCKSTEP_OUTPUT_GELU = 2,    /* round(gelu(u)), in the tanh form */
    LOCKSTEP_OUTPUT_SWIGLU = 3,  /* round(silu(gate) * up) */
    /* round(a * sigmoid(1.702a) * (b + 1)), a = min(gate, limit), b = clamp(up, -limit, limit) */
    LOCKSTEP_OUTPUT_GEGELU = 4,
    LOCKSTEP_OUTPUT_GELU_MUL = 5, /* round(gelu(gate) * up) */
};

/* A gated GEMM has n / 2 columns. Its weight's rows alternate: 8 of gate, 8 of up, and so on. */
enum { LOCKSTEP_GATE_RUN = 8 };

/* A GEMM that may be split by output columns: each sum runs over all of k. */
typedef struct {
    uint64_t struct_size;
    int64_t dtype, output;
    int64_t rows, n, k; /* k is a multiple of 16, and so is n unless the output is FLOAT32 */
    const void *x;      /* [rows][k] */
    const void *weight; /* [n][k], or packed */
    const float *bias;  /* [n], or NULL; only with an activation */
    double limit;       /* GEGELU's; 0 for none */
    void *out;          /* [rows][out_stride] */
    int64_t out_stride; /* a multiple of 8 */
    void *workspace;    /* [rows][n] of dtype; only with an activation */
    lockstep_weight_layout layout;
    void *fp8_workspace;
    double cap; /* only with FLOAT32: out = cap * tanh(s / cap); 0 for none */
} lockstep_linear_args;

lockstep_status lockstep_linear(lockstep_context *context, void *stream,
                                const lockstep_linear_args *args);

/* A GEMM that may be split along k. Leaf i sums the columns [bounds[i], bounds[i + 1]) in FP32.
 * The leaves are added as a balanced tree, ((0+1)+(2+3))+..., and each leaf and node is rounded.
 * The server has 8 leaves. Of U units (heads, or tiles of 64 FFN columns), leaf i starts at unit
 * i * U / 8. */
typedef struct {
    uint64_t struct_size;
    int64_t dtype;
    int64_t rows, n;    /* n is a multiple of 16 */
    int64_t leaves;     /* 1, 2, 4 or 8 */
    int64_t bounds[9];  /* multiples of 16 that never fall, from 0 to k = bounds[leaves] */
    const void *x;      /* [rows][k] */
    const void *weight; /* [n][k], or packed */
    void *out;          /* [rows][n] */
    void *workspace;    /* [leaves][rows][n] of dtype */
    lockstep_weight_layout layout;
    void *fp8_workspace;
} lockstep_linear_tree_args;

lockstep_status lockstep_linear_tree(lockstep_context *context, void *stream,
                                     const lockstep_linear_tree_args *args);

/* ---- Experts ----
 *
 * A token takes the top_k experts with the largest FP32 logits l = router_x·routerᵀ + router_bias.
 * Ties go to the lowest id, and a NaN ranks highest. An expert's weight is its share of softmax(l),
 * or with `renormalise` of the softmax of the chosen logits, times its expert_scale. Its result is
 * y = round(a·downᵀ) + down_bias, where a is what lockstep_linear gives for `up`.
 *
 * Leaf i owns the experts from i * experts / 8 on. It is the FP32 sum of weight * y over the
 * token's experts there, by rising id, and last of the shared expert's leaf times
 * sigmoid(shared_gate·x). Leaves are rounded and added as in lockstep_linear_tree. */
typedef struct {
    uint64_t struct_size;
    int64_t dtype, activation;   /* a gated LOCKSTEP_OUTPUT_* */
    double limit;                /* GEGELU's; 0 for none */
    int64_t rows, hidden, width; /* the last two are multiples of 16; hidden is up to 16384 */
    int64_t experts, top_k;      /* of the whole model: up to 512 and 16 */
    int64_t first_leaf, leaves;  /* 1, 2, 4 or 8 leaves, from a multiple of that number */
    const void *x;               /* [rows][hidden] */

    /* Without a router, ids and weights are read. An id out of range then stands for no expert. */
    const void *router_x, *router;           /* [rows][hidden] and [experts][hidden], or NULL */
    const float *router_bias, *expert_scale; /* [experts] each, or NULL */
    int64_t renormalise;
    int32_t *ids;   /* [rows][top_k], best first */
    float *weights; /* [rows][top_k] */

    /* For the E experts in these leaves. A packed stack is packed as one matrix of all its rows. */
    const void *up, *down;               /* [E][2 * width][hidden] and [E][hidden][width] */
    const void *shared_up, *shared_down; /* [2 * S][hidden] and [hidden][S] */
    lockstep_weight_layout up_layout, down_layout, shared_up_layout, shared_down_layout;
    const float *up_bias, *down_bias; /* [E][2 * width] and [E][hidden], or NULL */
    const float *shared_gate;         /* [hidden], or NULL for a factor of 1 */
    int64_t shared_bounds[9]; /* from 0 to S = shared_bounds[leaves]; zeros for no shared expert */

    void *out; /* [rows][hidden] */
    void *workspace;
    int64_t workspace_bytes;
} lockstep_experts_args;

/* Reads no array. The size serves fewer rows too. */
lockstep_status lockstep_experts_workspace(lockstep_context *context,
                                           const lockstep_experts_args *args, int64_t *bytes);
lockstep_status lockstep_experts(lockstep_context *context, void *stream,
                                 const lockstep_experts_args *args);

/* ---- Norms ---- */

enum { LOCKSTEP_NORM_RMS = 0, LOCKSTEP_NORM_LAYER = 1 };

/* residual += x + bias, in FP32; out = round(norm(residual) * gain + shift). */
typedef struct {
    uint64_t struct_size;
    int64_t dtype, norm;
    int64_t rows, hidden; /* hidden is a multiple of 16, up to 16384 */
    double eps;
    const void *x;                    /* [rows][hidden] */
    float *residual;                  /* [rows][hidden] */
    const float *gain, *shift, *bias; /* [hidden]; the last two may be NULL */
    void *out;                        /* [rows][hidden] */
    /* Or NULL. With RMS only: x + bias is RMS-normalised by this gain before it is added. */
    const float *branch_gain;
    const float *layer_scalar; /* [1], or NULL. With branch_gain only: scales the new residual */
} lockstep_add_norm_args;

lockstep_status lockstep_add_norm(lockstep_context *context, void *stream,
                                  const lockstep_add_norm_args *args);

/* ---- RoPE and the paged cache ----
 *
 * Element c of head h, for the token in slot p * page_size + e, is at
 *     p * page_stride + (h * page_size + e) * head_dim + c
 * in both k_cache and v_cache. head_dim is 64, 80, 96, 128, 256 or 512, page_size is a power of two
 * up to 256, and page_stride is a multiple of 8.
 *
 * With kv_scales the cache is FP8. Its elements are E4M3 codes, never a NaN, and page_stride is a
 * multiple of 16. Each token and head has a scale of the call's dtype for its key and then one for
 * its value, at p * scale_stride + (h * page_size + e) * 2. Attention gives the bits that it would
 * over a plain cache of round(code * scale). */

/* The server's RoPE table for a model, in host memory. */
typedef struct {
    uint64_t struct_size;
    const char *folder;  /* holds the model's config.json */
    int64_t positions;   /* the context length, as the server's --max-model-len */
    float *table;        /* [positions][rotary_dim], or NULL to learn rotary_dim */
    int64_t *rotary_dim; /* is written; 0 if the model has no RoPE */
    int64_t layer;       /* whose table it is, in a model that has several */
} lockstep_rope_table_args;

lockstep_status lockstep_rope_table(const lockstep_rope_table_args *args);

/* Adds the bias; with gains, RMS-normalises each head of q and k; rotates q and k; and rounds
 * once. q stays in place, and k and v go to the cache. For i < rotary_dim / 2, the pair (a, b) at
 * (i, i + rotary_dim / 2) becomes (a*cos - b*sin, b*cos + a*sin). On CUDA, the part of a v that is
 * not finite is stored as zeros, with a NaN in its k.
 *
 * With no KV heads this is RoPE alone, and needs no cache or slots. With no query heads and no
 * rotation it only appends. A row whose slot (without slots, position) is negative is skipped. */
typedef struct {
    uint64_t struct_size;
    int64_t dtype;
    int64_t rows, q_heads, kv_heads, head_dim;
    void *qkv;                    /* [rows][q_heads + 2 * kv_heads][head_dim]: q, k, then v */
    const float *bias;            /* as a row of qkv, or NULL */
    const float *q_gain, *k_gain; /* [head_dim] each, or both NULL */
    double eps;
    int64_t rotary_dim; /* a multiple of 16; 0 needs no table or positions */
    int64_t table_rows;
    const float *table;       /* [table_rows][rotary_dim]: a position's cosines, then its sines */
    const int32_t *positions; /* [rows] */
    const int32_t *slots;     /* [rows] */
    void *k_cache, *v_cache;
    int64_t pages, page_size, page_stride;
    void *kv_scales;      /* or NULL */
    int64_t scale_stride; /* an even number */
    /* [kv_heads][k, v], or NULL. Where there is none above 0, a head's scale is max|x| / 448. */
    const float *fixed_scales;
    int64_t proportional;  /* 1: the pairs are at (i, i + head_dim / 2) */
    int64_t v_norm;        /* 1, with gains: each head of v is RMS-normalised too, with no gain */
    const float *q_scales; /* [table_rows], or NULL: a factor of q for each position */
} lockstep_rope_append_args;

lockstep_status lockstep_rope_append(lockstep_context *context, void *stream,
                                     const lockstep_rope_append_args *args);

/* ---- Causal attention ----
 *
 * Sequence b has the pages kv_indices[kv_indptr[b] .. kv_indptr[b + 1]), of which the last holds
 * kv_last_page_len[b] tokens, at least one. Its last tokens are the query rows
 * [qo_indptr[b], qo_indptr[b + 1]). A sequence with no pages is skipped, and its rows of the output
 * are left alone. On CUDA, so is one whose lengths contradict each other, but qo_indptr must never
 * fall: rows that two sequences claim may overrun the workspace. There, too, a cached value that is
 * not finite spoils rows that cannot see it; lockstep_rope_append never stores one.
 *
 * A query at position p sees the keys j <= p. With a window, it also needs j > p - window. With a
 * sparse_block, it also needs, for qb = p / sparse_block and kb = j / sparse_block:
 *     qb - kb < local_blocks   or   (kb + offset + 1) % vertical_stride == 0
 * where query head h has offset = (first_head + h) / heads_per_offset * offset_step. */
typedef struct {
    uint64_t struct_size;
    int64_t sequences;
    int64_t rows;                         /* qo_indptr[sequences] */
    int64_t max_q_len;                    /* no sequence has more rows; 0 if unknown */
    int64_t n_indices;                    /* at least kv_indptr[sequences] */
    const int32_t *qo_indptr, *kv_indptr; /* [sequences + 1] */
    const int32_t *kv_indices;            /* [n_indices] */
    const int32_t *kv_last_page_len;      /* [sequences] */
    int64_t q_heads, kv_heads, head_dim, page_size;
    /* For a shard of a model's heads. Head h reads KV head (first_head % group + h) / group. */
    int64_t first_head;
    int64_t group; /* 0 means q_heads / kv_heads */
    int64_t window;
    int64_t sparse_block; /* a multiple of 16 */
    int64_t local_blocks, vertical_stride;
    int64_t heads_per_offset; /* 0 means 1 */
    int64_t offset_step;
    void *workspace; /* holds the plan; one stream at a time may use it */
    int64_t workspace_bytes;
    int64_t fp8_cache; /* 1 plans for an FP8 cache's speed; either plan serves either cache */
} lockstep_attention_batch;

/* out = round(softmax(scale * q·kᵀ + slope * (j - p)) · v) */
typedef struct {
    uint64_t struct_size;
    int64_t dtype;
    const void *q;    /* [rows][q_stride], of which the first q_heads * head_dim */
    int64_t q_stride; /* a multiple of 8 */
    const void *k_cache, *v_cache;
    int64_t pages, page_stride;
    double scale;              /* 0 means 1 / sqrt(head_dim) */
    const float *alibi_slopes; /* [q_heads], or NULL */
    void *out;                 /* [rows][q_heads][head_dim] */
    const float *sinks; /* [q_heads], or NULL: one more logit, unscaled, whose value is zero */
    const void *kv_scales;
    int64_t scale_stride;
} lockstep_attention_args;

/* Reads no pointer of `batch`. The size also serves any batch with fewer sequences, rows and
 * indices. */
lockstep_status lockstep_attention_workspace(lockstep_context *context,
                                             const lockstep_attention_batch *batch, int64_t *bytes);

/* Plan once a step, and run for each layer with the same batch, whose arrays must not change. */
lockstep_status lockstep_attention_plan(lockstep_context *context, void *stream,
                                        const lockstep_attention_batch *batch);
lockstep_status lockstep_attention_run(lockstep_context *context, void *stream,
                                       const lockstep_attention_batch *batch,
                                       const lockstep_attention_args *args);

/* ---- Sampling and scoring ---- */

enum { LOCKSTEP_VOCAB_BLOCK = 2048, LOCKSTEP_MAX_TOP_LOGPROBS = 1024 };

/* Samples a token from each row: penalties, temperature, min_p, top_k, top_p, then a draw that is a
 * function of (seed, choice, position). With `scored`, takes those tokens instead, and if
 * `processed` gives them the bits that drawing them would: -inf for one that a filter drops.
 *
 * Arrays are [rows] unless they say otherwise. One that is NULL has the value in its comment. A row
 * gets token -1 and NaNs if it has a negative position or scored token, a parameter out of range,
 * a logit that is NaN or +inf, or nothing to choose from. */
typedef struct {
    uint64_t struct_size;
    int64_t rows, vocab;   /* rows is at most 65535 */
    const float *logits;   /* [rows][logits_stride], all readable; past vocab, any values */
    int64_t logits_stride; /* a multiple of LOCKSTEP_VOCAB_BLOCK */
    const int32_t *scored;
    const int32_t *positions; /* of the token in its sequence; needed to draw, or for history */
    const int64_t *seeds;     /* needed unless scoring */
    const int32_t *choices;   /* 0 */
    const float *temperature; /* 1; below 1e-5 is greedy */
    const int32_t *top_k;     /* 0, which keeps all */
    const float *top_p;       /* 1 */
    const float *min_p;       /* 0 */
    const float *repetition_penalty;                   /* 1 */
    const float *frequency_penalty, *presence_penalty; /* 0 */
    const int32_t
        *history; /* for penalties, [rows][history_stride]: the tokens before `position` */
    int64_t history_stride;
    const int32_t *prompt_lengths; /* for penalties: how many of those are the prompt */
    int64_t processed; /* 1: report the distribution that was drawn from; 0: the model's */
    int64_t n_top;     /* best tokens to report */
    int32_t *tokens;   /* may be NULL when scoring */
    float *logprobs;
    int32_t *top_tokens; /* [rows][n_top] */
    float *top_logprobs; /* [rows][n_top] */
    void *workspace;
    int64_t workspace_bytes;
} lockstep_sample_args;

/* Reads no pointer of `args`. The size is the same for any n_top up to 20. */
lockstep_status lockstep_sample_workspace(lockstep_context *context,
                                          const lockstep_sample_args *args, int64_t *bytes);
lockstep_status lockstep_sample(lockstep_context *context, void *stream,
                                const lockstep_sample_args *args);

enum { LOCKSTEP_MAX_DRAFTS = 256 };

/* Rejection sampling over a chain of k drafts x, with their distributions D, the target's P and
 * uniforms u. For each row:
 *
 *     accepted  = n, the first i < k where u[i] * D[i][x[i]] < P[i][x[i]] fails, or k
 *     w         = max(P[n] - D[n], 0) if n < k and that has any mass, else P[n]
 *     tokens[i] = x[i] for i < n, and -1 for i > n
 *     tokens[n] = the smallest v where w[0] + ... + w[v] > u[k] * sum(w), or 0 without any mass
 *
 * The sums are exact, over w cut to multiples of 2^-40 from 0 to 1, so every device gives the same
 * tokens. A NaN has no mass, and a draft outside the vocabulary fails. */
typedef struct {
    uint64_t struct_size;
    int64_t rows, k, vocab;
    const float *draft_probs;       /* [rows][k][vocab], or NULL: each draft has probability 1 */
    const int32_t *draft_token_ids; /* [rows][k] */
    const float *target_probs;      /* [rows][k + 1][vocab] */
    const float *uniforms;          /* [rows][k + 1], independent, in [0, 1) */
    int32_t *tokens;                /* [rows][k + 1] */
    int32_t *accepted;              /* [rows], or NULL */
} lockstep_chain_speculative_sampling_args;

lockstep_status
lockstep_chain_speculative_sampling(lockstep_context *context, void *stream,
                                    const lockstep_chain_speculative_sampling_args *args);

/* ---- Batch metadata, with the names and meanings of Text Generation Inference ----
 *
 * A cu_ array has requests + 1 prefix sums, and the other arrays of lengths and starts have one
 * entry for each request. Each rule holds for every request b and 0 <= j < cu[b + 1] - cu[b], with
 * t = cu[b] + j. Other elements stay as they are, and so does one whose source or destination is
 * outside its array or row. */

/* This struct never grows. */
typedef struct {
    void *data;
    int64_t count;
    int64_t item_bytes; /* 4 for int32_t, 8 for int64_t */
} lockstep_ints;

/* block_tables[b][j] = ragged[t] */
typedef struct {
    uint64_t struct_size;
    int64_t requests, width;
    lockstep_ints cu_seqlen, block_tables, ragged;
} lockstep_block_tables_to_padded_args;

/* ragged[t] = block_tables[b][j], where cu sums cache_lengths + input_lengths */
typedef struct {
    uint64_t struct_size;
    int64_t requests, width;
    lockstep_ints block_tables, input_lengths, cache_lengths, ragged;
} lockstep_block_tables_to_ragged_args;

/* all_input_ids[b][p] = next_input_ids[t], if p = cache_lengths[b] + input_lengths[b] + j is at
 * least prompt_lengths[b] */
typedef struct {
    uint64_t struct_size;
    int64_t requests, width;
    lockstep_ints all_input_ids, cache_lengths, input_lengths, prompt_lengths;
    lockstep_ints next_input_ids, cu_accepted_ids;
} lockstep_copy_next_input_ids_args;

/* With cu = cu_seqlen: position_ids[t] = cache_lengths[b] + j, and
 * slot_indices[t] = cu_slots[b] + cache_lengths[b] + j */
typedef struct {
    uint64_t struct_size;
    int64_t requests;
    lockstep_ints cache_lengths, cu_seqlen, cu_slots, position_ids, slot_indices;
} lockstep_prepare_position_slot_ids_args;

/* filtered_slots[t] = slots[slots_start[b] + j] */
typedef struct {
    uint64_t struct_size;
    int64_t requests;
    lockstep_ints slots, filtered_slots, cu_slots, slots_start;
} lockstep_slots_filtering_args;

lockstep_status lockstep_block_tables_to_padded(lockstep_context *context, void *stream,
                                                const lockstep_block_tables_to_padded_args *args);
lockstep_status lockstep_block_tables_to_ragged(lockstep_context *context, void *stream,
                                                const lockstep_block_tables_to_ragged_args *args);
lockstep_status lockstep_copy_next_input_ids(lockstep_context *context, void *stream,
                                             const lockstep_copy_next_input_ids_args *args);
lockstep_status
lockstep_prepare_position_slot_ids(lockstep_context *context, void *stream,
                                   const lockstep_prepare_position_slot_ids_args *args);
lockstep_status lockstep_slots_filtering(lockstep_context *context, void *stream,
                                         const lockstep_slots_filtering_args *args);

#ifdef __cplusplus
}
#endif

#endif
