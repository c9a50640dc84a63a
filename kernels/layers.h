/* Arguments of the kernels that make up a layer: embedding, GEMMs, norms and RoPE.
 *
 * Activations are row-major and dense, and every array starts at a multiple
 * of 16 bytes. `dtype` is the type of activations, and round() rounds to it. On CUDA it is
 * bfloat16 or float16 and dense weights have the same type; the CPU also takes float32 activations
 * with dense weights of any type. Norm weights, biases and tables are always FP32.
 *
 * A row's result depends on that row's inputs alone, and an output column's on its own weights:
 * never on how many rows or columns the call has. A call with no rows or columns does nothing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/bounds.h"
#include "base/tree.h"
#include "kernels/kv_cache.h"
#include "kernels/matrix.h"

/* Sets a block of a matrix to scale * lks_dummy_weight(tensor, first_row + r, first_column + c). */
typedef struct {
    lks_dtype dtype;
    uint32_t tensor;
    int first_row, first_column, rows, columns;
    float scale;
    void *out;
    int64_t stride; /* elements from row to row */
    int run;        /* 0, or LKS_GATE_RUN: leave a gap of `run` rows after every `run` rows */
} lks_fill_args;

/* out[t] = table[tokens[t] - first_token], or zeros for a token that this shard lacks. */
typedef struct {
    lks_dtype dtype;
    int rows, first_token;
    const int32_t *tokens; /* [rows] */
    lks_matrix table;      /* n tokens of k elements; dense */
    void *out;             /* [rows][k] */
} lks_embed_args;

/* What becomes of the sums s = x·wᵀ. With u = round(s) + bias: */
typedef enum {
    LKS_EPILOGUE_PLAIN,  /* out = round(s); no bias */
    LKS_EPILOGUE_F32,    /* out = s, as FP32; no bias */
    LKS_EPILOGUE_GELU,   /* out = round(gelu(u)), the tanh form */
    LKS_EPILOGUE_SWIGLU, /* out = round(silu(u_gate) * u_up): n/2 columns; see LKS_GATE_RUN */
    /* As SWIGLU, but out = round(a * sigmoid(1.702a) * (b + 1)), with a = min(u_gate, limit) and
     * b = clamp(u_up, -limit, limit). An infinite u is not clamped. */
    LKS_EPILOGUE_GEGELU,
    LKS_EPILOGUE_GELU_MUL, /* As SWIGLU, but out = round(gelu(u_gate) * u_up), the tanh form. */
} lks_epilogue;

LKS_ANY_DEVICE bool lks_is_gated(lks_epilogue epilogue)
{
    return epilogue == LKS_EPILOGUE_SWIGLU || epilogue == LKS_EPILOGUE_GEGELU ||
           epilogue == LKS_EPILOGUE_GELU_MUL;
}

/* A column-parallel GEMM: each sum runs over all of k, in an order that k alone fixes. */
typedef struct {
    lks_dtype dtype;
    lks_epilogue epilogue;
    int rows;
    const void *x;     /* [rows][k] */
    lks_matrix w;      /* n and k are multiples of 16, but LKS_EPILOGUE_F32 takes any n */
    const float *bias; /* [n], or NULL */
    void *out;         /* [rows][out_stride] */
    int out_stride;    /* in elements, a multiple of 8 */
    void *scratch;     /* [rows][n] of dtype, for an activation: CUDA may put round(s) here */
    float limit;       /* of LKS_EPILOGUE_GEGELU; may be infinite */
    void *fp8_scratch; /* lks_fp8_input_bytes, if w has fp8_input */
    bool fp8_ready;    /* x is an add_norm's `out`, and fp8_scratch was its fp8_out */
} lks_gemm_args;

/* A row-parallel GEMM over a rank's leaves (base/tree.h). Leaf first_leaf + i sums the columns
 * [bounds[i], bounds[i+1]) of x and w, and is +0 if there are none. The kernel joins leaves into
 * aligned subtrees as far as suits it, and returns the mask of those that it wrote. The one that
 * starts at leaf first_leaf + i is at out[i]. */
typedef struct {
    lks_dtype dtype;
    int rows;
    int first_leaf, n_leaves;
    int bounds[LKS_LEAVES + 1]; /* multiples of 16, from 0 to k */
    const void *x;              /* [rows][k] */
    lks_matrix w;               /* n is a multiple of 16, and k may be 0 */
    void *out;                  /* [n_leaves][rows][n] */
    void *fp8_scratch;          /* as above */
    bool leaves_apart;          /* join none */
    bool fp8_ready;             /* x is an attention's `out`, and fp8_scratch was in its `fp8` */
} lks_row_parallel_gemm_args;

/* Subtrees that tile one aligned subtree. at[i] holds the one that starts at leaf i, or NULL.
 * Their root: for gap = 1, 2, 4, each i that is a multiple of 2*gap becomes
 * round(at[i] + at[i + gap]) if both are there. */
typedef struct {
    const void *at[LKS_LEAVES];
} lks_partials;

/* out = the root of `parts`. `out` may be one of them. */
typedef struct {
    lks_dtype dtype;
    int64_t count; /* elements, a multiple of 16 */
    lks_partials parts;
    void *out;
} lks_combine_args;

typedef enum { LKS_NORM_RMS, LKS_NORM_LAYER } lks_norm;

/* The same norm with another weight, for a second reader of the residual stream. */
typedef struct {
    const float *weight; /* [hidden] */
    void *out;           /* [rows][hidden], or NULL for none */
} lks_extra_norm;

enum { LKS_EXTRA_NORMS = 2 };

/* What a model with norms on both sides of a branch adds to add_norm. All zeros for none. The
 * branch b, in FP32, goes through these steps, of which only the second is always there:
 *
 *     b = b * rstd(b) * inner_weight + sibling[t]
 *     b = b * rstd(b) * weight
 *     h = (residual[t] + b) * *layer_scalar                                                      */
typedef struct {
    const float *weight;       /* [hidden] */
    const float *inner_weight; /* [hidden], or NULL */
    const void *sibling;       /* [][hidden], with inner_weight: a parallel branch's result */
    const float *layer_scalar; /* or NULL */
    lks_extra_norm extra[LKS_EXTRA_NORMS];
} lks_branch_norm;

/* Finishes a row-parallel GEMM and starts the next block. For output row i, with t = gather[i]:
 *
 *     h = residual[t] + (root(parts)[t] + bias)                 in FP32
 *     out[i] = round((h - mean) * rstd * norm_weight + norm_bias)   RMS: mean = 0
 *
 * Without `gather`, t = i and h is stored back to residual[t]. With it, h goes to gathered[i],
 * unless that is NULL.
 *
 * With `first`, the old residual is not read: position_table[positions[t]] stands for it, or zero
 * if there is no table, and the root is first multiplied by first_scale unless that is 0. Then
 * `residual` may be NULL, for a norm alone. */
typedef struct {
    lks_dtype dtype;
    lks_norm norm;
    int rows, hidden;
    float eps;
    bool first;
    lks_partials parts;                   /* each [][hidden]; together, all 8 leaves */
    const float *bias;                    /* [hidden], or NULL */
    const float *norm_weight, *norm_bias; /* [hidden]; the bias may be NULL */
    const float *position_table;          /* [][hidden], or NULL */
    const int32_t *positions;
    const int32_t *gather; /* [rows], or NULL */
    float *residual;       /* [][hidden] */
    float *gathered;       /* [rows][hidden], or NULL */
    void *out;             /* [rows][hidden] */
    float first_scale;
    lks_branch_norm branch_norm; /* only with LKS_NORM_RMS, and without `first` */

    /* NULL, or where a back end may also leave `out` as a GEMM with an FP8 input wants it, which
     * saves that a kernel. Only without branch_norm, and if hidden is a multiple of 128. */
    void *fp8_out;
} lks_add_norm_args;

/* The rows that take h, or NULL. */
LKS_ANY_DEVICE float *lks_new_residual(const lks_add_norm_args *a)
{
    return a->gather ? a->gathered : a->residual;
}

/* A rank's heads. Query head h reads KV head (phase + h) / group, where phase is the rank's first
 * global query head modulo group. */
typedef struct {
    int q_heads, kv_heads; /* both may be 0 */
    int group, phase;
    int head_dim;  /* 64, 80, 96, 128, 256 or 512 */
    int page_size; /* a power of two, up to LKS_MAX_PAGE_SIZE */
} lks_heads;

/* Adds the bias to q, k and v; takes each head of q to x * rstd * q_norm (RMS) if there is such a
 * weight, and k likewise; rotates q and k; and rounds once. q stays in place, and k and v go to the
 * cache. For i < rotary_dim / 2, the pair (a, b) at (i, i + rotary_dim / 2) becomes
 * (a*cos - b*sin, b*cos + a*sin).
 *
 * A row whose KV slot is negative is left alone. A v that is not finite may be stored in any way
 * that spoils just the rows that attend to it. */
typedef struct {
    lks_dtype dtype;
    int rows;
    lks_heads heads;
    int rotary_dim;           /* a multiple of 16; 0 for no rotation */
    const float *rope;        /* [position][rotary_dim]: the cosines, then the sines */
    const float *bias;        /* as a row of qkv, or NULL */
    const int32_t *positions; /* [rows] */
    const int32_t *kv_slots;  /* [rows] */
    void *qkv;                /* [rows][q_heads + 2 * kv_heads][head_dim]: all q, all k, all v */
    lks_kv_cache cache;
    const float *q_norm, *k_norm; /* [head_dim] each, or both NULL */
    float eps;
    int stride;            /* elements from row to row of qkv, a multiple of 8; 0 if it is dense */
    bool pairs_halves;     /* the pairs are at (i, i + head_dim / 2), however few of them turn */
    bool v_norm;           /* with k_norm: each head of v becomes v * rstd */
    bool v_is_k;           /* qkv has no v, which is k as it is before its norm */
    const float *q_scales; /* [position], or NULL: a factor of q, once it is rotated */
    const float *fixed_scales; /* of an FP8 cache: [kv_heads][k, v], or NULL; see lks_kv_scale */
} lks_rope_args;

LKS_ANY_DEVICE int64_t lks_qkv_stride(const lks_rope_args *a)
{
    const int heads = a->heads.q_heads + (a->v_is_k ? 1 : 2) * a->heads.kv_heads;

    return a->stride ? a->stride : heads * a->heads.head_dim;
}

/* x = cap * tanh(x / cap), in place. */
typedef struct {
    int rows, columns;
    int64_t stride;
    float cap;
    float *x; /* [rows][stride] */
} lks_soft_cap_args;
