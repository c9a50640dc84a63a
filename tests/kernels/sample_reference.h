/* kernels/sample.h done the slow way, by sorting. */
#pragma once

#include "kernels/kernels.h"

/* A sampled token with its alternatives. */
typedef struct {
    int32_t token, finish, rank, n_top;
    float logprob;
    lks_top_token top[LKS_MAX_TOP_LOGPROBS];
} sample_result;

typedef struct {
    sample_result result;
    double margin;                /* by which the drawn token's score won */
    int last_kept, first_dropped; /* at the edge of steps 6 to 8, or -1 */
} reference_result;

/* One row's part of the arguments. */
typedef struct {
    uint32_t purpose;
    int32_t given; /* or -1 */
    float *probs;  /* or NULL */
    const int32_t *listed;
} reference_options;

/* `state` is on the host. */
reference_result reference_sample(const lks_batch_state *state, lks_logit_row row,
                                  const float *logits, int vocab, reference_options options);

float reference_noise(const lks_seq *seq, int position, int token, uint32_t purpose);
