/* One sequence inside the engine, and its hold on the pool.
 *
 *     tokens            [ prompt | confirmed output ][ pending ]
 *     each page table   [ published | written, or to be by a step in flight ]    up to `computed`
 *                       [ behind | held                                     ]    with a window
 *
 * Invariants: a page that is shared or cached is full, so that no run changes it. Two sequences
 * that hold the same page of group 0 also share all that both hold before it there. */
#pragma once

#include "coordinator/engine/cache/prefix.h"
#include "coordinator/engine/cache/saved.h"
#include "coordinator/engine/engine.h"
#include "coordinator/engine/id_map.h"

enum { LKS_NO_SLOT = -1 };

typedef struct lks_sequence lks_sequence;

/* See recurrent.h and saves.h. All zeros if the model has no recurrent layers. */
typedef struct {
    int32_t *pages; /* [state_pages] while it has a slot, and otherwise NULL */

    /* Its references to saved states. Each may be NULL, or lost. */
    lks_saved_state *fork_point, *latest;
    int32_t saved_to;      /* where it started, or last saved a state that it does not supersede */
    int32_t shared_prefix; /* see lks_shared_save_position */

    /* Only while the plan that forks it is checked and applied. */
    lks_sequence *parent;
    bool copies_parent; /* whose own state is the one that it needs */
} lks_sequence_state;

struct lks_sequence {
    const lks_engine_config *config;
    uint64_t id;
    uint64_t plan; /* the latest plan to release, preempt or run it */
    uint64_t fork; /* the plan that forked it, or 0 */
    lks_finish_reason finish;
    int32_t slot; /* its sequence slot on the device, or LKS_NO_SLOT */

    int32_t *tokens; /* room for max_length */
    int32_t prompt_length, length, max_length;
    int32_t pending;    /* tokens that steps in flight will sample, at the least */
    int32_t computed;   /* counting steps in flight, but not their drafts */
    int32_t drafts;     /* in flight */
    int32_t draft_lag;  /* of the computed tokens, the last ones that a draft model may lack */
    int32_t lag_before; /* draft_lag, as it was before its latest run */
    int32_t next_score; /* the first prompt position that no step scores; prompt_length if none */
    int32_t next_route; /* the first position whose routes are yet to be reported, or INT32_MAX */
    int32_t prefix_hit;

    /* Each has room for max_length tokens and a round's drafts. */
    int32_t *tables[LKS_MAX_CACHE_GROUPS];
    lks_footprint held;
    int32_t published; /* leading entries whose pages have been put in the prefix cache */
    int32_t synced;    /* leading entries that the device's tables have right */
    int32_t marked;    /* leading entries whose pages have been marked as drafted */
    bool uncacheable;  /* its pages predate a clearing of the cache, and stay out of it */
    lks_sequence_state state;

    bool has_run;
    bool poisoned;     /* it is blamed for killing the workers: see lks_engine_poison */
    bool released;     /* it lives on only for the steps in flight */
    int32_t in_flight; /* its runs in those steps */
    lks_sampling *sampling;
    void *constraint_state; /* see lks_constraint.narrow */
    double mask_seconds;    /* see lks_sequence_info */
};

/* Copies the tokens and the parameters, which lks_sampling_check has passed. Borrows `config`. */
lks_sequence *lks_sequence_create(const lks_engine_config *config, uint64_t id,
                                  const int32_t *tokens, int32_t length, int32_t prompt_length,
                                  const lks_sampling *sampling);

/* Does not touch the pool. */
void lks_sequence_destroy(lks_sequence *seq);

/* Whether its next run starts with what the prefix cache has. */
static inline bool lks_sequence_is_empty(const lks_sequence *seq)
{
    return seq->computed == 0 && seq->held.length == 0;
}

/* Where computing must stop until another token is sampled. */
int32_t lks_sequence_goal(const lks_sequence *seq);

/* Where the output starts for the sampler and the constraint: see lks_sampling.output_prefix. */
static inline int32_t lks_sequence_output_start(const lks_sequence *seq)
{
    return seq->prompt_length - seq->sampling->output_prefix;
}

/* Where its next run must stop. That is its goal, unless it has output to score under a constraint:
 * a run has one mask, and so takes one such token. */
int32_t lks_sequence_run_end(const lks_sequence *seq);

/* See lks_sequence_info.left. */
int32_t lks_sequence_left(const lks_sequence *seq);

/* How far the device may write if the sequence computes up to `end` and then a round of `drafts`.
 * The device runs all of a round's drafts, so the last round may write past max_length. */
static inline int32_t lks_sequence_reach(const lks_sequence *seq, int32_t end, int32_t drafts)
{
    const int32_t most = seq->max_length - 1 + seq->config->speculation.tokens;

    return LKS_MAX(end, LKS_MIN(end + seq->drafts + drafts, most));
}

/* What a sequence with no pages may take from the cache: nothing that must still give logits or
 * routes. */
lks_prefix lks_sequence_find_prefix(const lks_sequence *seq, const lks_pool *pool);

/* Makes the prefix the sequence's first pages. */
void lks_sequence_take_prefix(lks_sequence *seq, lks_pool *pool, const lks_prefix *prefix);

/* Shares the parent's full pages that a run from seq->computed reads. */
void lks_sequence_share(lks_sequence *seq, lks_pool *pool, const lks_sequence *parent);

/* Takes pages until every group has those for n tokens. */
void lks_sequence_grow(lks_sequence *seq, lks_pool *pool, int32_t n);

/* Puts the pages that lie wholly below `confirmed` into the prefix cache. `all` are the engine's
 * sequences, among which are those that share its pages. */
void lks_sequence_publish(lks_sequence *seq, lks_pool *pool, const lks_id_map *all,
                          int32_t confirmed);

/* Marks the pages that lie wholly below `drafted`: see lks_pool_mark_drafted. */
void lks_sequence_mark(lks_sequence *seq, lks_pool *pool, int32_t drafted);

/* Gives up the pages that lie behind each group's window at `position`. */
void lks_sequence_slide(lks_sequence *seq, lks_pool *pool, int32_t position);

/* Leaves it with no pages and nothing computed. */
void lks_sequence_drop_pages(lks_sequence *seq, lks_pool *pool);
