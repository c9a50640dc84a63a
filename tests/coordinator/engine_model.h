/* A naive model of the engine, which follows the plans that it accepts and predicts its results. */
#pragma once

#include "tests/coordinator/router.h"

enum { N_IDS = 12 };

typedef struct {
    bool live, has_slot, has_run;
    uint64_t life; /* tells apart the sequences that have had this id */
    int32_t computed, pending, next_score, prefix_hit;
    int32_t slid_to; /* it holds no page that lies behind the windows of this position */
    int32_t shared;  /* a fork holds the pages of this many tokens, wherever it starts */
    bool copies;     /* a fork of this plan, whose parent has just the state that it needs */
    fake_answer answer;
} model_seq;

typedef struct {
    uint64_t id, life;
    int32_t n_tokens, end;
    bool samples;
} model_run;

typedef struct {
    model_run runs[N_IDS];
    size_t n_runs;
} model_flight;

typedef struct {
    uint64_t random, lives;
    lks_engine_config config;
    lks_engine *engine, *twin;
    fake_device *device;
    router router;
    model_seq seqs[N_IDS];
    model_flight flights[LKS_MAX_IN_FLIGHT];
    int32_t in_flight;
} world;

/* What a test saw, to show that it reached each case. */
typedef struct {
    int hits, copies, dropped, nonfinite, resumed_scoring, short_of_pages, rewrites, faults;
    int late_forks, longer_than_cache, gained;
    int forks_from_parents, forks_from_saved, forks_set_back;
} model_cases;

extern model_cases seen;

static inline int32_t pages(const world *w, int32_t tokens)
{
    return LKS_CEIL_DIV(tokens, w->config.page_size);
}

/* The most that a run could compute now. */
int32_t left(const model_seq *s);

/* What a fork of `length` tokens starts with. */
int32_t inherited(const world *w, const model_seq *parent, int32_t length);

/* After the engine has applied the plan, and given `step` or NULL. `before` is the router of then.
 */
void model_apply(world *w, const router *before, const lks_plan *plan, const Lks__Wire__Step *step);

void model_finish(world *w, model_run *run, const lks_result *result);

/* Fails the test unless the engine's queries agree with the model. */
void model_check(const world *w);
