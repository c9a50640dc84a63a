/* The engine's insides. check.c checks a plan, step.c applies it, finish.c takes its report, and
 * engine.c answers questions. rounds.c adds speculation to a plan. */
#pragma once

#include "coordinator/engine/id_map.h"
#include "coordinator/engine/message.h"
#include "coordinator/engine/pace.h"

/* One run of a plan, from its check to its report. */
typedef struct {
    lks_sequence *seq;
    lks_prefix prefix; /* to take from the cache first */
    int32_t start;     /* a round in flight may yet move it on */
    int32_t n_tokens;  /* 0 for a no-op */
    int32_t n_logits;
    bool samples;     /* from its last row of logits; the other rows score the prompt */
    int32_t n_drafts; /* more tokens and rows of logits, if it is a round */
    int32_t draft_lag, draft_tokens; /* see Step */
    int32_t place, first_row;        /* among the runs and the rows of the message */
} lks_flight_run;

typedef LKS_VEC(lks_flight_run) lks_flight;

struct lks_engine {
    lks_engine_config config;
    lks_pool *pool;
    lks_id_map sequences;
    int64_t live_tokens; /* their max_length together */
    int32_t *free_slots; /* a stack */
    int32_t n_free_slots;
    uint64_t doomed_family; /* the latest, whose sequences may not all have been admitted; or 0 */

    uint64_t plans;       /* checked so far, refused ones included */
    lks_engine_load load; /* the totals, and in_flight */
    lks_flight flights[LKS_MAX_IN_FLIGHT];
    lks_pace_step paced[LKS_MAX_IN_FLIGHT]; /* beside the flights */
    lks_pace pace;
    lks_message message;
    LKS_VEC(lks_result) results;
    LKS_VEC(lks_scored_token) picks;
};

static inline bool lks_in_doomed_family(const lks_engine *engine, const lks_sequence *seq)
{
    return engine->doomed_family && seq->sampling->family == engine->doomed_family;
}

static inline lks_flight *lks_engine_flight(lks_engine *engine, uint64_t step_number)
{
    return &engine->flights[step_number % LKS_MAX_IN_FLIGHT];
}

static inline lks_pace_step *lks_engine_paced(lks_engine *engine, uint64_t step_number)
{
    return &engine->paced[step_number % LKS_MAX_IN_FLIGHT];
}

static inline lks_sequence *lks_engine_find(const lks_engine *engine, uint64_t id)
{
    return lks_id_map_get(&engine->sequences, id);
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

/* Gives drafts to the runs that can be rounds, and describes the step. */
lks_pace_step lks_rounds_choose(const lks_engine *engine, lks_flight_run *runs, size_t n_runs);

/* Shares the draft model's tokens out, once the runs have their cached pages. A run for which it
 * cannot catch up yet is no round. Returns whether it has any catching up to do. */
bool lks_rounds_plan_model(const lks_engine *engine, lks_flight *flight);

/* The device drops the run of a sequence that an earlier step finished, but keeps its rows. */
static inline bool lks_flight_run_skipped(const lks_flight_run *run)
{
    const lks_sequence *seq = run->seq;

    return run->n_tokens == 0 || seq->released || seq->doomed || seq->finish != LKS_REASON_NONE;
}

/* Whether a report's lists agree with each other, and hold this many picks. */
bool lks_report_has_shape(const Lks__Wire__StepDone *done, size_t rows);

/* Ends a run's hold on its sequence. */
void lks_flight_run_end(const lks_flight_run *run);
