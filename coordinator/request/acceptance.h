/* Counts of speculative decoding. They are taken after every cut, at a stop token, a stop string or
 * max_tokens, so only real output is accepted or emitted. Zero is the start. */
#pragma once

#include <stdint.h>

#include "base/bounds.h"
#include "base/buf.h"

typedef struct {
    uint64_t rounds, drafted;
    uint64_t accepted; /* drafts that were output */
    uint64_t emitted;  /* those, and the model's own token after them */
    uint64_t drafted_at[LKS_MAX_DRAFTS], accepted_at[LKS_MAX_DRAFTS]; /* by place in the round */
} lks_acceptance;

/* Counts a run that tried n_drafts and output n_tokens. One without drafts counts for nothing. */
void lks_acceptance_add(lks_acceptance *counts, int32_t n_drafts, int32_t n_accepted,
                        int32_t n_tokens);

/* Accepted over drafted, and emitted over rounds. Both are 0 before the first round. */
double lks_acceptance_rate(const lks_acceptance *counts);
double lks_acceptance_length(const lks_acceptance *counts);

/* The most drafts that a round has had. */
int lks_acceptance_positions(const lks_acceptance *counts);

/* Appends them all in words, on one line. */
void lks_acceptance_describe(const lks_acceptance *counts, lks_buf *out);
