/* A mixture-of-experts layer, from its normed input to a rank's subtrees of the reduction tree.
 *
 * The conventions are those of layers.h. A token's result depends on its own inputs alone: sorting
 * tokens by expert moves rows and changes no sum. No token is dropped, however uneven the load. */
#pragma once

#include "kernels/layers.h"

/* Chooses each token's experts. Every rank runs all of it.
 *
 *     l      = x·wᵀ + bias                as LKS_EPILOGUE_F32 sums it; never rounded
 *     ids    = the top_k largest, largest first. Ties go to the lowest id, and a NaN ranks highest
 *     weight = exp(l[id] - max l) / Σ exp(l - max l) * scale[id]
 *
 * Σ runs over the chosen experts with `renormalise`, and otherwise over all. */
typedef struct {
    const void *x;      /* [rows][hidden]; NULL if the caller has set `ids` and `weights` */
    lks_matrix w;       /* n_experts x hidden */
    const float *bias;  /* [n_experts], or NULL */
    const float *scale; /* [n_experts], or NULL */
    bool renormalise;
} lks_router;

/* An FFN that every token takes. It is cut by columns, as a dense layer's is. */
typedef struct {
    lks_matrix up;              /* gated, 2 * down.k rows; none if this rank has no share */
    lks_matrix down;            /* hidden x this rank's columns */
    int bounds[LKS_LEAVES + 1]; /* of down's leaves, as in lks_row_parallel_gemm_args */
    const float *gate;          /* [hidden]: g = sigmoid(gate·x), in FP32; or NULL for g = 1 */
    void *fp8_x;                /* NULL, or the fp8_out of the add_norm that gave x */
} lks_shared_expert;

/* Leaf j owns the experts from lks_leaf_start(j, n_experts) up to the next leaf's, each whole.
 *
 *     a    = x·up[e]ᵀ through `epilogue`, with up_bias[e]       as `gemm` gives it
 *     y[e] = round(a·down[e]ᵀ) + down_bias[e]                   one accumulator, as in `gemm`
 *     leaf = round(Σ weight[e] * y[e] + g * s)
 *
 * Σ is in FP32, by FMA from +0, over the token's experts in that leaf by rising id. s comes last:
 * it is the shared expert's rounded leaf, if the rank has any of its columns.
 *
 * The kernel joins the leaves into the subtrees of lks_subtree_mask(first_leaf, first_leaf +
 * n_leaves, LKS_LEAVES). The one that starts at leaf first_leaf + i is at out[i]. */
typedef struct {
    lks_dtype dtype;
    int rows, hidden;
    int n_experts, top_k; /* of the whole model: up to LKS_MAX_EXPERTS and LKS_MAX_ACTIVE_EXPERTS */
    int first_leaf, n_leaves;
    const void *x; /* [rows][hidden] */

    /* [rows], or NULL. The router gives a row with a negative entry the ids -1, so that a graph's
     * padding makes no expert's weights be read. The step's KV slots are such an array. */
    const int32_t *live;

    lks_router router;
    int32_t *ids;   /* [rows][top_k]. One outside [0, n_experts) stands for no expert */
    float *weights; /* [rows][top_k] */

    /* Stacks of this rank's experts, which may be none. A width is a multiple of 16. */
    lks_matrix up;          /* each 2 * width x hidden, gate and up in runs of LKS_GATE_RUN rows */
    lks_matrix down;        /* each hidden x width */
    const float *up_bias;   /* [up.n], or NULL */
    const float *down_bias; /* [down.n], or NULL */
    lks_epilogue epilogue;  /* a gated one; the shared expert's too */
    float limit;            /* as in lks_gemm_args */

    lks_shared_expert shared; /* all zero if there is none */

    /* Has experts_workspace() bytes for these shapes and at least these rows; that function reads
     * no pointer. Nothing in it lasts from call to call, or needs to start at zero. */
    void *workspace;
    void *out; /* [n_leaves][rows][hidden] */
} lks_experts_args;

/* The id of the first expert in `up` and `down`. */
static inline int lks_first_expert(const lks_experts_args *a)
{
    return lks_leaf_start(a->first_leaf, a->n_experts);
}
