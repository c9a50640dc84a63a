/* The forward pass, in two parts. Each queues its kernels and returns.
 *
 *     lks_forward   prepare, plan attention, embed
 *                   each layer:  add_norm, attention, add_norm, FFN
 *                   add_norm, and the first block of logits
 *     lks_sample    that block's tokens; any further blocks' logits and tokens; commit
 *
 * Only the second part depends on how the rows are sampled. */
#pragma once

#include "worker/model/pass.h"

void lks_forward(const lks_pass *pass);

/* After lks_forward of the same pass. A draft model proposes its tokens, and commits nothing. */
void lks_sample(const lks_pass *pass);

/* After lks_sample, for a step that reports alternatives: brings all rows' to rank 0. */
void lks_gather_tops(const lks_pass *pass);

/* Before the first pass: tunes each distinct GEMM for the most rows that it will see. */
void lks_forward_tune(const lks_model *model);
