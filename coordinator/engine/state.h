/* The engine's private state. check.c checks a plan, step.c applies it, finish.c takes its report,
 * and engine.c answers questions. rounds.c adds speculation to a plan, masks.c its masks, and
 * recurrent.c and saves.c its recurrent states. */
#pragma once

#include "coordinator/engine/draft_length.h"
#include "coordinator/engine/id_map.h"
#include "coordinator/engine/message.h"

/* See saves.h. When pages are short, the first have them. */
typedef enum {
    LKS_SAVE_SHARED,
    LKS_SAVE_FORK,
    LKS_SAVE_PROMPT,
    LKS_SAVE_LATEST,
    LKS_SAVE_KINDS
} lks_save_kind;

typedef struct {
    int32_t run; /* among those of the message */
    const lks_saved_state *state;
} lks_save_order;

/* One run of a plan, from its check to its report. */
typedef struct {
    lks_sequence *seq;
    lks_prefix prefix; /* to take from the cache first */
    int32_t start;     /* the drafts that a round in flight accepts will add to this */
    int32_t n_tokens;  /* 0 for a no-op */
    int32_t n_logits;
    bool samples;     /* from its last row of logits; the other rows score the prompt */
    int32_t n_drafts; /* more tokens and rows of logits, if it is a round */
    int32_t draft_lag, draft_tokens; /* see Step */
    int32_t index, first_row;        /* among the runs and the rows of the message */

    bool routed;             /* the report has its routes */
    int32_t first_route_row; /* among those of the report */

    lks_saved_state *source;                /* to start from, until the plan is applied; or NULL */
    lks_saved_state *saves[LKS_SAVE_KINDS]; /* references, or NULL */

    bool masked;          /* by its sequence's constraint or the plan's mask */
    int32_t mask_number;  /* see Step.run_masks */
    uint32_t *given_mask; /* a copy of the plan's, or NULL */
    bool allows_nothing;
} lks_flight_run;

/* The runs of one step in flight. */
typedef LKS_VEC(lks_flight_run) lks_flight;
typedef LKS_VEC(lks_flight_run *) lks_masked_runs;

struct lks_engine {
    lks_engine_config config;
    lks_pool *pool;
    lks_id_map sequences;
    int64_t live_tokens; /* their max_length together */
    int32_t *free_slots; /* a stack */
    int32_t n_free_slots;
    /* The request that was last blamed for killing the workers, or 0. It is kept because more of
     * its sequences may be admitted later. */
    uint64_t poison_request;

    uint64_t plans;       /* checked so far, refused ones included */
    lks_engine_load load; /* the totals, and in_flight */
    lks_flight flights[LKS_MAX_IN_FLIGHT];
    lks_draft_stats draft_stats[LKS_MAX_IN_FLIGHT]; /* one for each flight */
    lks_masked_runs masked[LKS_MAX_IN_FLIGHT];      /* likewise */
    lks_draft_length draft_length;
    lks_message message;

    /* While a plan is applied. */
    int64_t spare_pages;               /* available, and not needed by it */
    LKS_VEC(lks_saved_state *) pinned; /* references to those that it writes */
    LKS_VEC(lks_save_order) save_orders;

    LKS_VEC(lks_result) results;
    LKS_VEC(lks_scored_token) rows; /* of the latest report; the results point into these */
};

static inline bool lks_of_poison_request(const lks_engine *engine, const lks_sequence *seq)
{
    return engine->poison_request && seq->sampling->request_id == engine->poison_request;
}

static inline lks_flight *lks_engine_flight(lks_engine *engine, uint64_t step_number)
{
    return &engine->flights[step_number % LKS_MAX_IN_FLIGHT];
}

static inline lks_draft_stats *lks_engine_draft_stats(lks_engine *engine, uint64_t step_number)
{
    return &engine->draft_stats[step_number % LKS_MAX_IN_FLIGHT];
}

static inline lks_sequence *lks_engine_find(const lks_engine *engine, uint64_t id)
{
    return lks_id_map_get(&engine->sequences, id);
}

/* Those that a plan may take. */
static inline int32_t lks_engine_available_pages(const lks_engine *engine)
{
    return lks_pool_count(engine->pool).available -
           lks_reserved_pages(&engine->config, engine->n_free_slots);
}

/* Makes a sequence unknown, without destroying it. */
static inline void lks_engine_forget(lks_engine *engine, const lks_sequence *seq)
{
    lks_id_map_remove(&engine->sequences, seq->id);
    engine->live_tokens -= seq->max_length;
}

/* On success the plan's new sequences exist, with no pages yet, and `flight` has its runs.
 * `flight` may be NULL if it has none. */
lks_status lks_engine_check(lks_engine *engine, const lks_plan *plan, lks_flight *flight,
                            lks_error *err);

static inline const uint32_t *lks_plan_mask(const lks_plan *plan, size_t run)
{
    return plan->masks ? plan->masks[run] : NULL;
}

/* Numbers the masked runs of a plan that is being applied, and copies the masks that it gives. */
void lks_flight_list_masked(lks_flight *flight, const lks_plan *plan, int32_t vocab,
                            lks_masked_runs *masked);

/* Gives drafts to the runs that can be rounds, and describes the step. */
lks_draft_stats lks_rounds_choose(const lks_engine *engine, lks_flight_run *runs, size_t n_runs);

/* Decides what the draft model computes for each run, once the runs have their cached pages. A run
 * loses its drafts if the draft model cannot reach its end in this step. Returns whether the draft
 * model has a backlog. */
bool lks_rounds_plan_model(const lks_engine *engine, lks_flight *flight);

/* The device drops the run of a sequence that an earlier step finished, but keeps its rows. */
static inline bool lks_flight_run_skipped(const lks_flight_run *run)
{
    const lks_sequence *seq = run->seq;

    return run->n_tokens == 0 || seq->released || seq->poisoned || seq->finish != LKS_REASON_NONE;
}

/* Whether a report's lists agree with each other, and hold this many rows of logits. */
bool lks_report_has_shape(const Lks__Wire__StepDone *done, size_t rows);

/* Ends a run's hold on its sequence. */
void lks_flight_run_end(const lks_flight_run *run);
