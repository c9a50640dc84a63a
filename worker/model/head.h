/* The LM head. Logits are made in blocks of up to LKS_HEAD_ROWS rows, which bounds their buffer.
 *
 * A rank computes its part of the vocabulary for all rows of a block. An all-to-all then gives it
 * the whole vocabulary for its share of the rows, which it samples. */
#pragma once

#include "worker/model/pass.h"

typedef struct {
    int first, rows; /* among the pass's rows of logits */
    int unit;        /* rows that one rank must sample together: a round's, under rejection */
    int share;       /* rank r samples the block's rows from r * share on */
} lks_logit_block;

/* The block that starts at row `first`. */
lks_logit_block lks_logit_block_at(const lks_pass *pass, int first);

/* The last ranks may have less than a share, or nothing. */
static inline int lks_rows_of_rank(lks_logit_block block, int rank)
{
    return LKS_MAX(0, LKS_MIN(block.share, block.rows - rank * block.share));
}

/* Reads the workspace's `normed`. This rank's rows end up in its `logits` if there is one rank, and
 * else in its `received_logits`. */
void lks_run_head(const lks_pass *pass, lks_logit_block block);

void lks_tune_head(const lks_model *model);
