/* Runs one request on a tiny made-up model, by the path that any model takes: mpirun, the workers,
 * their kernels and their collectives. It has no time-out of its own: call it through lks_isolate.
 */
#pragma once

#include <stdint.h>

#include "coordinator/runtime/launcher.h"

enum { LKS_TRIAL_TOKENS = 4 };

typedef struct {
    lks_launcher launcher;
    int ranks;
    bool share_gpu;

    struct {
        int32_t token;
        uint32_t logprob; /* its bits */
    } output[LKS_TRIAL_TOKENS];
} lks_doctor_trial;

/* Fills in the output of a lks_doctor_trial. */
lks_status lks_trial_run(void *trial, lks_error *err);
