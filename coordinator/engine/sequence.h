/* One sequence inside the engine, and its hold on the pool.
 *
 *     tokens   [ prompt | confirmed output ][ pending ]
 *     pages    [ published | written, or to be by a step in flight ]    up to `computed`
 *              [ behind | held                                     ]    with a sliding window
 *
 * Invariants: two sequences that hold the same page also share all that both hold before it, and a
 * page that is shared or cached is full, so that no run writes it. */
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/engine/pool.h"
#include "coordinator/engine/window.h"

enum { LKS_NO_SLOT = -1 };

typedef struct {
    uint64_t id;
    uint64_t plan; /* the latest plan to release, preempt or run it */
    uint64_t fork; /* the plan that forked it, or 0 */
    lks_finish_reason finish;
    int32_t slot;

    int32_t *tokens; /* room for max_length */
    int32_t prompt_length, length, max_length;
    int32_t pending;    /* tokens that steps in flight will sample, at the least */
    int32_t computed;   /* counting steps in flight, but not their drafts */
    int32_t drafts;     /* in flight */
    int32_t draft_lag;  /* of the computed tokens, the last ones that a draft model may lack */
    int32_t lag_before; /* draft_lag, as its latest run found it */
    int32_t next_score; /* the first prompt position that no step scores; prompt_length if none */
    int32_t prefix_hit;

    int32_t *pages; /* room for max_length tokens and a round's drafts */
    int32_t page_size, n_pages;
    int32_t behind;    /* leading pages that it does not hold */
    int32_t published; /* leading pages that have been put in the prefix cache */
    int32_t synced;    /* leading pages that the device's table has right */
    int32_t marked;    /* leading pages that have been marked as drafted */
    bool sealed;       /* its pages predate a clearing of the cache, and stay out of it */

    bool has_run;
    bool doomed;       /* see lks_engine_doom */
    bool released;     /* it lives on only for the steps in flight */
    int32_t in_flight; /* its runs there */
    lks_sampling *sampling;
} lks_sequence;

/* Copies the tokens and the parameters, which lks_sampling_check has passed. */
lks_sequence *lks_sequence_create(uint64_t id, const int32_t *tokens, int32_t length,
                                  int32_t prompt_length, const lks_sampling *sampling,
                                  int32_t page_size);

/* Does not touch the pool. */
void lks_sequence_destroy(lks_sequence *seq);

/* Where computing must stop until another token is sampled. */
int32_t lks_sequence_goal(const lks_sequence *seq);

/* See lks_sequence_info.left. */
int32_t lks_sequence_left(const lks_sequence *seq);

/* How far the device may write if the sequence computes up to `end` and then a round of `drafts`.
 * A round is never cut short, so this may pass max_length, but only by the last one. */
static inline int32_t lks_sequence_reach(const lks_sequence *seq, int32_t end, int32_t drafts,
                                         const lks_engine_config *config)
{
    return LKS_MAX(
        end, LKS_MIN(end + seq->drafts + drafts, seq->max_length - 1 + config->speculation.tokens));
}

/* The pages that hold n tokens. */
static inline int32_t lks_sequence_pages(const lks_sequence *seq, int32_t n)
{
    return (n + seq->page_size - 1) >> __builtin_ctz((unsigned)seq->page_size);
}

/* A path in the prefix cache, from a sequence's start. */
typedef struct {
    int32_t n_pages;
    int32_t behind; /* leading pages that the sequence does not need, and that may be gone */
    const lks_link *last;
} lks_prefix;

/* The longest path over the first max_pages pages of `tokens` that has the pages to go on from. */
lks_prefix lks_prefix_find(const lks_pool *pool, const int32_t *tokens, int32_t max_pages,
                           const lks_engine_config *config, lks_salt salt);

/* What a sequence with no pages may take from the cache: nothing that must still give logits. */
lks_prefix lks_sequence_find_prefix(const lks_sequence *seq, const lks_pool *pool,
                                    const lks_engine_config *config);

/* Makes the prefix the sequence's first pages. */
void lks_sequence_take_prefix(lks_sequence *seq, lks_pool *pool, lks_prefix prefix);

/* Shares the parent's pages from seq->behind on that lie wholly below seq->computed. */
void lks_sequence_share(lks_sequence *seq, lks_pool *pool, const lks_sequence *parent);

/* Takes pages until it has those for n tokens. */
void lks_sequence_grow(lks_sequence *seq, lks_pool *pool, int32_t n);

/* Puts the pages that lie wholly below `confirmed` into the prefix cache. */
void lks_sequence_publish(lks_sequence *seq, lks_pool *pool, int32_t confirmed);

/* Marks the pages that lie wholly below `drafted`. */
void lks_sequence_mark(lks_sequence *seq, lks_pool *pool, int32_t drafted);

/* Gives up what it holds of its first `behind` pages. */
void lks_sequence_slide(lks_sequence *seq, lks_pool *pool, int32_t behind);

/* Leaves it with no pages and nothing computed. */
void lks_sequence_drop_pages(lks_sequence *seq, lks_pool *pool);
