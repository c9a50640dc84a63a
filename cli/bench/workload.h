/* A table of lengths, run as random token ids: greedy, with EOS ignored, all
 * submitted at once and in order. */
#pragma once

#include "cli/bench/lengths.h"
#include "coordinator/request/acceptance.h"
#include "coordinator/runtime/runtime.h"

typedef struct {
    double seconds;
    uint64_t steps;
} lks_wait;

typedef struct {
    uint64_t prompt_tokens, output_tokens, scored_tokens, steps, preemptions;
    int32_t peak_pages; /* that sequences held at once */
    /* The longest that any request waited for its first token, and from a token to the next. */
    lks_wait longest_wait, longest_gap;
    double seconds, device_seconds;
    double cpu_seconds; /* of the coordinator, all threads */
    lks_acceptance acceptance;
} lks_workload_timing;

lks_status lks_workload_time(lks_runtime *runtime, const lks_workload *workload,
                             lks_workload_timing *out, lks_error *err);
