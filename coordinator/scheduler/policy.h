/* Chooses what the next step does: who keeps pages, who starts, and who gets how many tokens. */
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/engine/id_map.h"
#include "coordinator/scheduler/shares.h"

typedef struct {
    const lks_engine *engine;
    lks_id_map jobs;  /* all that have not ended */
    lks_jobs running; /* in order of arrival */
    lks_queue queue;  /* of the new and the preempted */
    lks_shares shares;
    double slow_masks; /* seconds for one mask of each slow job, as of the last plan */

    /* The plan being made. */
    LKS_VEC(uint64_t) preempts;
    LKS_VEC(lks_plan_admit) admits;
    LKS_VEC(lks_sampling) samplings; /* one for each admit */
    LKS_VEC(lks_plan_fork) forks;
    LKS_VEC(lks_plan_run) runs;
    LKS_VEC(lks_save_hint) hints; /* one for each run */
    lks_jobs leaders;             /* running or starting, with a prompt that is not all confirmed */
    lks_jobs started, deferred;
    LKS_VEC(lks_open_request *) passed_over;
} lks_policy;

void lks_policy_init(lks_policy *policy, const lks_engine *engine);

/* The engine knows no ended job and has room for a step in flight. Jobs move between running and
 * waiting as the plan says, so it must be applied. It is valid until the next call. */
lks_plan lks_policy_plan(lks_policy *policy);

/* Frees the collections, but not the jobs in them. */
void lks_policy_free(lks_policy *policy);
