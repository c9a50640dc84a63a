/* What an engine is made for. It is fixed at start-up, and the workers have the same values. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/bounds.h"
#include "base/macros.h"

/* Speculative decoding. Zero is none. */
typedef struct {
    int32_t tokens; /* drafts in a round, at most; up to LKS_MAX_DRAFTS */
    bool model;     /* a draft model proposes them, and otherwise n-grams do */
    bool rejection; /* --accept rejection, under which every round has all of its drafts */
    bool fixed;     /* --fixed-speculation: all drafts in every round, even if that is slower */
    int32_t spoil;  /* for verify; see lks_propose_args */
} lks_speculation;

typedef struct {
    int32_t vocab; /* valid token ids are below this */
    int32_t max_model_len;
    int32_t max_seqs;        /* sequence slots on the device */
    int32_t max_step_tokens; /* tokens that one step may compute */
    int32_t page_size;
    int32_t n_pages; /* in the pool, for all cache groups together */
    bool prefix_caching;
    int32_t max_logprobs; /* see lks_max_logprobs */
    int32_t n_eos;
    int32_t eos[LKS_MAX_STOP_IDS];

    /* The cache groups (cache/groups.h). In group g, position p sees only the tokens after
     * p - windows[g], or all if that is 0. No group sees more than group 0. */
    int32_t n_groups;
    int32_t windows[LKS_MAX_CACHE_GROUPS];

    /* A token's routes name route_top_k of n_experts for each layer. All 0 without experts. */
    int32_t route_layers, route_top_k, n_experts;

    /* Recurrent state (recurrent.h), which goes with one cache group and no window. */
    int32_t state_pages;   /* that one state takes; 0 if the model has none */
    int32_t state_spacing; /* a saved state must spare this many tokens: whole pages */
    /* Every slot's state is set aside, so that a scheduler need count only pages and slots. */
    bool reserves_states;

    lks_speculation speculation;
} lks_engine_config;

/* Of one token's routes. */
static inline size_t lks_route_bytes(const lks_engine_config *config)
{
    return sizeof(uint16_t) * (size_t)config->route_layers * (size_t)config->route_top_k;
}

static inline bool lks_has_draft_model(const lks_engine_config *config)
{
    return config->speculation.tokens > 0 && config->speculation.model;
}

/* A draft model may fall behind, and the engine has it catch up (rounds.c). Beside recurrent state
 * it follows every run instead, as only the workers need know: see Step.draft_follows. */
static inline bool lks_draft_may_lag(const lks_engine_config *config)
{
    return lks_has_draft_model(config) && !config->state_pages;
}

/* The alternatives that one position may report. */
static inline int32_t lks_max_logprobs(const lks_engine_config *config)
{
    return LKS_MAX(config->max_logprobs, LKS_DEFAULT_TOP_LOGPROBS);
}
