/* The gated delta net (Yang, Kautz and Hatamizadeh, 2024), which mixes a sequence's tokens through
 * a state of fixed size. delta_state.h has its layout.
 *
 * Prefill and decode run the same recurrence, a token at a time, and a state comes back exactly as
 * it was held between tokens. So a row's bits depend on the sequence's inputs alone: not on where
 * it was cut into runs, on the batch, or on the other heads. */
#pragma once

#include <stdbool.h>

#include "base/dtype.h"
#include "kernels/state.h"

enum { LKS_CONV_HISTORY = LKS_CONV_TAPS - 1 };

typedef enum { LKS_DELTA_Q, LKS_DELTA_K, LKS_DELTA_V, LKS_DELTA_PARTS } lks_delta_part;

/* Rows that are kept, to be run again once it is known how many of them count. */
typedef struct {
    int runs, rows; /* the last `rows` rows of each of the first `runs` runs, unless dropped */
    int columns;    /* of x, from the first; a multiple of 8 */
    void *out;      /* [runs][rows][columns] */
} lks_delta_keep;

/* With D = LKS_DELTA_DIM, a row of x starts with all heads of q, of k and of v, D channels each.
 * Value head h uses key head h / (value_heads / key_heads). For each token, in FP32:
 *
 *     u[t]  = silu(sum over j of taps[j] * x[t - 3 + j])        for each channel
 *     k     = k / sqrt(sum(k^2) + 1e-6)                         and q likewise, over sqrt(D) too
 *     beta  = sigmoid(b)
 *     decay = exp(-exp(a_log) * softplus(a + dt_bias))
 *     d     = beta * (v - decay * Sᵀk)
 *     o     = round(decay * Sᵀq + (k·q) d)                      which is Sᵀq for the new S
 *     S     = decay * S + k dᵀ
 *     out   = round(o / sqrt(mean(o^2) + eps) * norm_weight * silu(z))
 *
 * Rows of `out` that are in no run may get any value. On CUDA the runs and the states are read
 * early, so a kernel that writes them must be followed by Device::serialize(). */
typedef struct {
    lks_dtype dtype;
    int key_heads, value_heads;
    int rows, n_runs;
    int longest_run; /* no run has more tokens */
    const lks_state_run *runs;
    lks_state_pool pool;
    int64_t offset; /* of this layer's part of a state; a multiple of LKS_STATE_TILE */

    const void *x;                /* [rows][stride] */
    int stride;                   /* in elements, a multiple of 8 */
    int b_column, a_column;       /* where a row of x has those, one for each value head */
    const float *taps;            /* [channel][LKS_CONV_TAPS] */
    const float *a_log, *dt_bias; /* [value_heads] */
    lks_delta_keep keep;
    void *workspace; /* see lks_delta_workspace_bytes */

    void *out;                /* [rows][value_heads][D]; with NULL, the rest is not used */
    const void *z;            /* [rows][stride], of which the first value_heads * D */
    const float *norm_weight; /* [D] */
    float eps;
    bool sigmoid_gate; /* in place of silu(z) */
} lks_delta_net_args;

/* For each row's normalised q and k, and their product. A call whose runs are no longer than a
 * round of drafts needs none. */
static inline size_t lks_delta_workspace_bytes(int rows, int key_heads)
{
    return sizeof(float) * rows * key_heads * (2 * LKS_DELTA_DIM + 4);
}

/* Where a row of x has one part of a value head's inputs. */
LKS_ANY_DEVICE int lks_delta_channel(const lks_delta_net_args *a, int head, int part)
{
    const int own = part == LKS_DELTA_V ? head : head / (a->value_heads / a->key_heads);

    return (part * a->key_heads + own) * LKS_DELTA_DIM;
}
