/* What a request asks of the engine, and the one check of it that every front end shares.
 * Fields have the names and meanings of vLLM's, and kernels/sample.h says how they act. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "base/sampler_params.h"
#include "coordinator/engine/cache/salt.h"
#include "coordinator/engine/config.h"
#include "coordinator/engine/constraint.h"

/* How each LKS_ECONTEXT begins. Clients such as LiteLLM know the error by these words of OpenAI's.
 */
#define LKS_CONTEXT_IS "This model's maximum context length is %zu tokens"

typedef struct {
    int32_t token;
    float bias; /* clamped to [-100, 100] on use */
} lks_token_bias;

/* The arrays are borrowed: whoever keeps a lks_sampling copies it. */
typedef struct {
    int32_t max_tokens; /* 0 samples nothing, and only computes or scores the prompt */
    int32_t min_tokens;
    /* The prompt's last tokens that are output from earlier. They are scored as they were sampled,
     * and count as output for the sampler, min_tokens and the constraint, but not for max_tokens.
     */
    int32_t output_prefix;
    lks_sampler_params params;
    uint64_t seed;
    uint32_t choice;         /* with the seed, it keys the noise */
    int32_t logprobs;        /* alternatives for each output token; -1: none, and no rank */
    int32_t prompt_logprobs; /* alternatives for each prompt token; -1: the prompt is not scored */
    bool processed_logprobs; /* of the output: under the distribution that was sampled from */
    bool routed_experts;     /* see lks_result.routes */
    int32_t routes_start;    /* the first position that has them reported */
    bool ignore_eos;
    const int32_t *logprob_token_ids; /* if any, the output's alternatives, in place of the best */
    size_t n_logprob_token_ids;
    const int32_t *stop_token_ids;
    size_t n_stop_token_ids;
    const lks_token_bias *logit_bias;
    size_t n_logit_bias;
    lks_salt cache_salt;
    lks_constraint *constraint; /* or NULL; it sees to min_tokens itself */
    uint64_t request_id;        /* set by the built-in scheduler, else 0: see lks_engine_poison */
} lks_sampling;

/* 16 tokens at temperature 1 with seed 0, and everything else off. */
lks_sampling lks_sampling_defaults(void);

/* The first position of a prompt of this length that is scored, or the length. Only what comes
 * before the token that predicts it may be taken from the prefix cache. */
static inline int32_t lks_first_scored(const lks_sampling *sampling, int32_t n_prompt)
{
    return sampling->prompt_logprobs >= 0 ? 1 : n_prompt - sampling->output_prefix;
}

/* LKS_ECONTEXT, or LKS_EINVAL with a message that names the field, unless the engine can run this
 * to its end. */
lks_status lks_sampling_check(const lks_sampling *sampling, const int32_t *prompt, size_t n_prompt,
                              const lks_engine_config *config, lks_error *err);

/* LKS_EINVAL, naming `field`, unless each of ids[n] is from 0 to vocab - 1. */
lks_status lks_check_token_ids(const char *field, const int32_t *ids, size_t n, int32_t vocab,
                               lks_error *err);

/* A deep copy, which holds the constraint too. */
lks_sampling *lks_sampling_copy(const lks_sampling *sampling);
void lks_sampling_destroy(lks_sampling *copy);

/* Fills ids[LKS_MAX_STOP_IDS] with the distinct tokens that min_tokens masks, and returns their
 * number, or -1 if they do not fit. The first *n_stop of them end the sequence. */
int lks_sampling_stop_ids(const lks_sampling *sampling, const lks_engine_config *config,
                          int32_t *ids, int *n_stop);
