/* Runs one request on a tiny made-up model, by the path that any model takes: mpirun, the workers,
 * their kernels and their collectives. It has no time-out of its own: call it through lks_isolate.
 */
#pragma once

#include <stdint.h>

#include "base/reduce_plan.h"
#include "coordinator/runtime/launcher.h"

enum {
    LKS_TRIAL_TOKENS = 4,
    LKS_TIMED_WIDTH = 8192, /* Llama-70B's, at which GPUs time their paths */
};

typedef struct {
    lks_launcher launcher;
    int ranks;
    bool share_gpu, disable_custom_all_reduce;

    lks_reduce_plan reduce_plan;
    struct {
        int32_t token;
        uint32_t logprob; /* its bits */
    } output[LKS_TRIAL_TOKENS];
} lks_doctor_trial;

/* Fills in the plan and the output of a lks_doctor_trial. */
lks_status lks_trial_run(void *trial, lks_error *err);
