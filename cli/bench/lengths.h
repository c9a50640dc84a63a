/* Reads a workload: a table of prompt and output lengths. docs/benchmarking.md has its format. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/mem.h"

enum { LKS_MAX_WORKLOAD_REQUESTS = 1 << 16, LKS_MAX_WORKLOAD_TOKENS = 1 << 28 };

typedef struct {
    int32_t prompt_tokens, output_tokens;
    int32_t prompt_logprobs; /* as in a request; -1 if the prompt is not scored */
    uint64_t line;
} lks_lengths;

typedef LKS_VEC(lks_lengths) lks_workload;

/* Refuses a line that could be read in two ways. The caller frees the items, even on failure. */
lks_status lks_workload_read(const char *path, lks_workload *out, lks_error *err);
