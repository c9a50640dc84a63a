/* What a request asks of the engine, and the one check of it that every front end shares.
 * Fields have the names and meanings of vLLM's, and kernels/sample.h says how they act. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/bounds.h"
#include "base/error.h"

enum { LKS_MAX_CACHE_SALT = 1024 /* bytes */, LKS_MAX_API_KEYS = 32 };

/* How each LKS_ECONTEXT begins. Clients such as LiteLLM know the error by these words of OpenAI's.
 */
#define LKS_CONTEXT_IS "This model's maximum context length is %zu tokens"

/* Speculative decoding. Zero is none. */
typedef struct {
    int32_t tokens; /* drafts in a round, at most; up to LKS_MAX_DRAFTS */
    bool model;     /* a draft model proposes them, and otherwise n-grams do */
    bool rejection; /* --accept rejection, under which every round has all of its drafts */
    bool fixed;     /* so do the rounds of --accept match, even at a loss */
    int32_t spoil;  /* for verify; see lks_propose_args */
} lks_speculation;

/* Fixed at start-up. The workers were set up with the same values. */
typedef struct {
    int32_t vocab; /* valid token ids are below this */
    int32_t max_model_len;
    int32_t max_seqs;        /* slots on the device */
    int32_t max_step_tokens; /* tokens that one step may compute */
    int32_t page_size, n_pages;
    bool prefix_caching;
    int32_t n_eos;
    int32_t eos[LKS_MAX_STOP_IDS];
    int32_t window; /* position p sees only the tokens after p - window; 0 if it sees all */
    lks_speculation speculation;
} lks_engine_config;

static inline bool lks_has_draft_model(const lks_engine_config *config)
{
    return config->speculation.tokens > 0 && config->speculation.model;
}

typedef struct {
    int32_t token;
    float bias; /* clamped to [-100, 100] on use */
} lks_token_bias;

/* Sequences share cached pages only if their salts are equal. */
typedef struct {
    const char *data; /* the client's: any bytes, or none */
    size_t size;
    int32_t api_key; /* the server's part, below LKS_MAX_API_KEYS; it is in no page's hash */
} lks_salt;

static inline bool lks_salt_equal(lks_salt a, lks_salt b)
{
    return a.api_key == b.api_key && a.size == b.size &&
           (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

/* The arrays are borrowed: whoever keeps a lks_sampling copies it. */
typedef struct {
    int32_t max_tokens; /* 0 samples nothing, and only computes or scores the prompt */
    int32_t min_tokens;
    float temperature; /* below 1e-5: greedy */
    float top_p;       /* 1: off; 0 keeps the best token */
    float min_p;       /* 0: off */
    int32_t top_k;     /* 0 or -1: off */
    float repetition_penalty, frequency_penalty, presence_penalty;
    uint64_t seed;
    uint32_t choice;         /* with the seed, it keys the noise */
    int32_t logprobs;        /* alternatives for each sampled token; -1: none, and no rank */
    int32_t prompt_logprobs; /* alternatives for each prompt token; -1: the prompt is not scored */
    bool processed_logprobs; /* of sampled tokens: under the distribution that was sampled from */
    bool ignore_eos;
    const int32_t *stop_token_ids;
    size_t n_stop_token_ids;
    const lks_token_bias *logit_bias;
    size_t n_logit_bias;
    lks_salt cache_salt;
    uint64_t family; /* shared by the sequences of one request, which are doomed together; or 0 */
} lks_sampling;

/* 16 tokens at temperature 1 with seed 0, and everything else off. */
lks_sampling lks_sampling_defaults(void);

/* LKS_ECONTEXT, or LKS_EINVAL with a message that names the field, unless the engine can run this
 * to its end. */
lks_status lks_sampling_check(const lks_sampling *sampling, const int32_t *prompt, size_t n_prompt,
                              const lks_engine_config *config, lks_error *err);

/* LKS_EINVAL, naming `field`, unless each of ids[n] is from 0 to vocab - 1. */
lks_status lks_check_token_ids(const char *field, const int32_t *ids, size_t n, int32_t vocab,
                               lks_error *err);

/* A deep copy in one allocation. Release it with free(). */
lks_sampling *lks_sampling_copy(const lks_sampling *sampling);

/* Fills ids[LKS_MAX_STOP_IDS] with the distinct tokens that min_tokens masks, and returns their
 * number, or -1 if they do not fit. The first *n_stop of them end the sequence. */
int lks_sampling_stop_ids(const lks_sampling *sampling, const lks_engine_config *config,
                          int32_t *ids, int *n_stop);
