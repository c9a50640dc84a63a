/* The part of a model that one rank holds, and how its weights are cut from the checkpoint.
 * All of these are plain values and pure functions, safe from any thread. */
#pragma once

#include "base/tree.h"
#include "model/checkpoint.h"
#include "model/quant/codes.h"

/* A rank's part of one type of layer. */
typedef struct {
    /* Both counts may be 0. Local query head h reads local KV head (phase + h) / group. */
    int first_q_head, q_heads, first_kv_head, kv_heads, group, phase;
    int attention_bounds[LKS_LEAVES + 1]; /* n_leaves + 1 columns of LKS_W_ATTN_OUT, from 0 */

    /* Of a delta net. The rank has the value heads of its key heads, and may have none. */
    int first_key_head, key_heads, first_value_head, value_heads;
    int delta_bounds[LKS_LEAVES + 1]; /* n_leaves + 1 columns of its output projection, from 0 */

    int first_ffn, ffn;             /* whole LKS_FFN_TILEs, padding included; ffn may be 0 */
    int ffn_bounds[LKS_LEAVES + 1]; /* n_leaves + 1 columns of LKS_W_DOWN, from 0 */

    int first_expert, experts; /* whole ones; there may be none */
    int expert_ffn;            /* the width of each, padded to whole LKS_FFN_TILEs */
} lks_layer_shard;

typedef struct {
    int rank, ranks;
    int first_leaf, n_leaves;
    lks_layer_shard types[LKS_MAX_LAYER_TYPES];

    int shard_tokens; /* the same on every rank: a multiple of LKS_VOCAB_BLOCK */
    int first_token;  /* rank * shard_tokens */
    int n_tokens;     /* at most shard_tokens; may be 0 */
} lks_shard;

/* 0 <= rank < ranks <= LKS_MAX_RANKS. */
lks_shard lks_shard_plan(const lks_config *config, int rank, int ranks);

/* Where each part starts in a row of a delta net's inputs, which is z, q, k, v, b and a. The last
 * two are too narrow to split, so every rank has them for all heads. */
typedef struct {
    int q, b, a, width;
} lks_delta_row;

enum { LKS_GATE_PADDING = 8 }; /* of b and of a, so that the two fill a GEMM's tiles */

static inline lks_delta_row lks_delta_row_of(const lks_delta_net *net, const lks_layer_shard *s)
{
    const int gates = LKS_ROUND_UP(net->value_heads, LKS_GATE_PADDING);
    const int b = 2 * (s->key_heads + s->value_heads) * LKS_DELTA_DIM;

    return (lks_delta_row){s->value_heads * LKS_DELTA_DIM, b, b + gates, b + 2 * gates};
}

/* A rank's weights, in the layouts of kernels/layers.h. A vector is a matrix of one column. */
typedef enum {
    LKS_W_EMBEDDING, /* [n_tokens][hidden] */
    LKS_W_POSITIONS, /* [max_positions][hidden] */
    LKS_W_EMBEDDING_NORM,
    LKS_W_EMBEDDING_NORM_BIAS,
    LKS_W_FINAL_NORM, /* This and its bias carry the config's logit_scale. */
    LKS_W_FINAL_NORM_BIAS,
    LKS_W_HEAD, /* [n_tokens][hidden]; absent if tied */

    LKS_W_ATTN_NORM, /* From here on, one for each layer. */
    LKS_W_ATTN_NORM_BIAS,
    LKS_W_QKV, /* [(q_heads + 2 * kv_heads) * head_dim][hidden], then any gate; no V if that is K */
    LKS_W_QKV_BIAS,
    LKS_W_Q_NORM, /* [head_dim], as is LKS_W_K_NORM */
    LKS_W_K_NORM,
    LKS_W_ATTN_OUT,      /* [hidden][q_heads * head_dim] */
    LKS_W_ATTN_OUT_BIAS, /* whole on every rank, as is LKS_W_DOWN_BIAS */
    LKS_W_FFN_NORM,
    LKS_W_FFN_NORM_BIAS,
    LKS_W_UP, /* [ffn][hidden]; if gated [2 * ffn][hidden], in runs of LKS_GATE_RUN */
    LKS_W_UP_BIAS,
    LKS_W_DOWN, /* [hidden][ffn] */
    LKS_W_DOWN_BIAS,
    LKS_W_SINKS,  /* [heads], whole on every rank, as are the next three */
    LKS_W_ROUTER, /* [experts][hidden] */
    LKS_W_ROUTER_BIAS,
    LKS_W_SHARED_WEIGHT, /* [1][hidden]; the shared expert itself is LKS_W_UP and LKS_W_DOWN */
    LKS_W_EXPERT_UP,     /* These four have a matrix for each of the rank's experts. */
    LKS_W_EXPERT_UP_BIAS,
    LKS_W_EXPERT_DOWN,
    LKS_W_EXPERT_DOWN_BIAS,
    LKS_W_ATTN_POST_NORM,
    LKS_W_FFN_POST_NORM,
    LKS_W_LAYER_SCALAR,
    LKS_W_DENSE_POST_NORM, /* This and the next four are for LKS_PARALLEL_EXPERTS. */
    LKS_W_EXPERTS_NORM,
    LKS_W_EXPERTS_POST_NORM,
    LKS_W_ROUTER_NORM,   /* It carries the router's 1 / sqrt(hidden). */
    LKS_W_EXPERT_SCALES, /* [experts]: factors of the routing weights */
    LKS_W_DELTA_IN,      /* gives an lks_delta_row, or what LKS_W_DELTA_GATES leaves of it */
    LKS_W_DELTA_GATES,   /* b and a, if they are not quantised as the rest is; else absent */
    LKS_W_DELTA_TAPS,    /* [channels of q, k and v][LKS_CONV_TAPS] */
    LKS_W_DELTA_A_LOG,   /* [value heads], whole on every rank, as are the next two */
    LKS_W_DELTA_DT_BIAS,
    LKS_W_DELTA_NORM,
    LKS_W_DELTA_OUT, /* [hidden][value_heads * LKS_DELTA_DIM] */

    LKS_WEIGHT_KINDS,
    LKS_FIRST_LAYER_WEIGHT = LKS_W_ATTN_NORM,
} lks_weight_kind;

/* Of one of the four norms that can have one. */
static inline lks_weight_kind lks_norm_bias_of(lks_weight_kind norm)
{
    return (lks_weight_kind)(norm + 1);
}

/* A rectangle, never empty, of one of the model's tensors seen as [out][in]. It lands at column 0
 * of the weight. With `to_row`, the fields are those of lks_fill_args. */
typedef struct {
    uint32_t tensor; /* the same for any number of ranks */
    int first_row, first_column, rows, columns;
    int to_row;
    int run;     /* 0, or LKS_GATE_RUN: a gap of `run` rows follows every `run` rows */
    float scale; /* of dummy weights; keeps activations near 1 */
    lks_scheme scheme;
} lks_piece;

typedef struct {
    bool present;    /* the model has it, though this rank's part may be empty */
    bool fp32;       /* a norm weight, bias or table, which kernels take as FP32 */
    lks_dtype dtype; /* holds it exactly: float32 if `fp32`, else as stored (dummy: the config's) */
    int rows, columns;
    bool per_expert;
    int stack; /* matrices of that shape, one after another: the rank's experts, or else 1 */
    float addend, factor; /* a stored x becomes (addend + x) * factor; 0 and 1 unless `fp32` */

    /* What holds all of its pieces exactly. With LKS_CODE_NONE, any quantised ones are decoded.
     * Column c is in group (phase + c) / group. */
    lks_code code;
    int group, phase;
    bool calls_for_fp8_input, e8m0_scales; /* as all of their schemes say */

    int n_pieces; /* what they leave uncovered is zero */
    lks_piece pieces[6];
} lks_weight;

/* `layer` is ignored below LKS_FIRST_LAYER_WEIGHT. An absent weight is all zeros. */
lks_weight lks_shard_weight(const lks_config *config, const lks_checkpoint *checkpoint,
                            const lks_shard *shard, lks_weight_kind kind, int layer);

/* A weight's pieces are those of the first matrix in its stack. This has those of another. */
lks_weight lks_weight_in_stack(const lks_weight *weight, int index);

/* Writes all of out[n_rows][weight->columns], padding included, from the weight's rows that start
 * at `first_row`. `checkpoint` is not NULL. Touches only the pages of the files that hold them.
 * Adds to *digest the stored bytes that it used: see lks_identity_digest. Fails on a quantised
 * weight that is not finite. */
lks_status lks_weight_read(const lks_checkpoint *checkpoint, const lks_weight *weight,
                           int first_row, int n_rows, lks_dtype dtype, void *out, uint64_t *digest,
                           lks_error *err);

/* The same for a weight that has a code, into arrays of zeros. Rows past its end stay so. Without a
 * checkpoint it makes the weights up. */
lks_status lks_weight_read_codes(const lks_checkpoint *checkpoint, const lks_weight *weight,
                                 int first_row, int n_rows, lks_codes out, uint64_t *digest,
                                 lks_error *err);

/* The elements of a token's keys in one layer of this type. */
static inline int lks_shard_key_width(const lks_config *config, const lks_shard *shard, int type)
{
    return shard->types[type].kv_heads * config->types[type].mixer.head_dim;
}

/* The elements that each place in a page has for a token's keys. */
int lks_shard_place_width(const lks_config *config, const lks_shard *shard);

/* One token's key and value for one KV head, with any scales. */
uint64_t lks_kv_head_bytes(const lks_config *config, int type, lks_dtype dtype);

/* What one token takes in a page of a rank's KV pool, which holds one cache group's layers. */
uint64_t lks_shard_token_bytes(const lks_config *config, const lks_shard *shard, lks_dtype dtype);
