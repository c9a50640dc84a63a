/* A gated delta net's part of a state, which has LKS_DELTA_HEAD_BYTES for each value head:
 *
 *     S        [column of v][row of k]          FP32
 *     history  [q, k, v][LKS_CONV_HISTORY][D]   its last rows of x, the oldest first
 *     header   lks_delta_log_header             these two on CUDA alone
 *     log      [LKS_DELTA_LOG]                  lks_delta_update
 *
 * Each value head has its own copy of its key head's history, so that heads share nothing.
 *
 * Writing S at every token would double a decode's traffic. So on CUDA a store to the state that
 * was loaded leaves S as it is if the log has a slot for each of its tokens' updates. Whoever loads
 * the state applies them in turn, as S = fma(k, d, S * decay), which gives the bits that the first
 * run held. Any other store writes S and empties the log. */
#pragma once

#include "kernels/recurrent.h"

enum { LKS_DELTA_LOG = 5 }; /* as many as fit two tiles with the history and the header */

typedef struct {
    float k[LKS_DELTA_DIM], d[LKS_DELTA_DIM];
} lks_delta_update;

typedef struct {
    uint32_t first; /* S lacks the updates from this slot up to that of the next token */
    float decays[LKS_DELTA_LOG];
} lks_delta_log_header;

enum {
    LKS_DELTA_MATRIX_BYTES = LKS_DELTA_DIM * LKS_DELTA_DIM * 4,
    LKS_DELTA_HEAD_BYTES = LKS_DELTA_MATRIX_BYTES + 2 * LKS_STATE_TILE,
    LKS_DELTA_HEADER_OFFSET =
        LKS_DELTA_MATRIX_BYTES + LKS_DELTA_PARTS * LKS_CONV_HISTORY * LKS_DELTA_DIM * 2,
    LKS_DELTA_LOG_OFFSET = LKS_DELTA_HEAD_BYTES - LKS_DELTA_LOG * sizeof(lks_delta_update),
};

/* Where the update of the token at `position` goes. At LKS_DELTA_LOG there is no slot, and S is
 * written. The heads take turns at that, so that all steps take as long. */
LKS_ANY_DEVICE int lks_delta_log_slot(int position, int head)
{
    return (int)((unsigned)(position + head) % (LKS_DELTA_LOG + 1));
}

LKS_ANY_DEVICE int lks_delta_column_offset(int column)
{
    return column * LKS_DELTA_DIM * 4;
}

LKS_ANY_DEVICE int lks_delta_history_offset(int element_bytes, int part, int row)
{
    return LKS_DELTA_MATRIX_BYTES + (part * LKS_CONV_HISTORY + row) * LKS_DELTA_DIM * element_bytes;
}

LKS_ANY_DEVICE int lks_delta_update_offset(int slot)
{
    return LKS_DELTA_LOG_OFFSET + slot * (int)sizeof(lks_delta_update);
}

/* `offset` is within the head's bytes. */
LKS_ANY_DEVICE char *lks_delta_at(const lks_delta_net_args *a, int32_t state, int head, int offset)
{
    return lks_state_at(&a->pool, state, a->offset + (int64_t)head * LKS_DELTA_HEAD_BYTES + offset);
}

static inline int64_t lks_delta_state_bytes(int value_heads)
{
    return (int64_t)value_heads * LKS_DELTA_HEAD_BYTES;
}
