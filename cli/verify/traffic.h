/* The conditions that need no other kind of workers: ways of sending the probes through an engine.
 */
#pragma once

#include "cli/verify/probes.h"

enum { LKS_CROWD = 300, LKS_CROWD_PROMPT = 3 }; /* other requests, and their longest prompt */

/* Of the drafts that were put to the test: those up to a round's first wrong one. */
typedef struct {
    uint64_t right, wrong;
} lks_guesses;

typedef struct {
    lks_answer *answer;
    lks_guesses guesses;
    int32_t choice; /* the one that is compared */
} lks_probe_tally;

/* One run of the probes under one condition. */
typedef struct {
    lks_runtime *runtime;
    const lks_probes *probes;
    const lks_answers *baseline;
    size_t longest_prompt; /* longer probes are left out, unless it is 0 */
    lks_speculation speculation;

    lks_answers answers;
    lks_probe_tally tallies[LKS_MAX_PROBES];
    lks_buf evidence; /* what happened, in words */
    bool occurred;    /* the condition really came about */

    lks_service *service; /* that the probes were last sent to */
} lks_trial;

typedef lks_status lks_trial_function(lks_trial *trial, lks_error *err);

typedef struct {
    const char *name;
    lks_trial_function *run;
    bool thorough; /* --quick leaves it out */
} lks_traffic;

/* Each probe by itself, in one chunk, with no prefix cache: the baseline. */
lks_trial_function lks_traffic_alone;

/* All probes at once. It takes as many steps as a probe has output tokens. */
lks_trial_function lks_traffic_batched;

/* For a condition that breaks in: returns once some probes decode, while others are still being
 * prefilled. Drain the service to end them. */
lks_trial_function lks_traffic_start;

lks_trial_function lks_traffic_in_crowd, lks_traffic_chunks_and_hits, lks_traffic_preempted,
    lks_traffic_displaced, lks_traffic_recovered, lks_traffic_rescored;

/* The conditions of plain decoding. The last has no name. */
extern const lks_traffic lks_traffics[];

/* Those that only a model with recurrent state has, and the ones of them for each number of ranks.
 */
extern const lks_traffic lks_state_traffics[], lks_state_traffics_on_ranks[];

void lks_trial_free(lks_trial *trial);
