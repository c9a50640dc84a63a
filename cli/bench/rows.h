/* Times one kind of step through the whole engine: scheduler, channel and workers. A step's time
 * is the wall-clock time from the result before it, with two steps in flight. */
#pragma once

#include "coordinator/runtime/runtime.h"

enum { LKS_MAX_BENCH_ROWS = 64 };

typedef struct {
    int32_t sequences; /* 0 for a prefill */
    int32_t tokens;    /* a decode's mean context, or the prompt's length */
} lks_bench_row;

/* One operation of the forward pass, for each step. */
typedef struct {
    char name[48];
    double calls, seconds, bytes, flops;
} lks_op_cost;

typedef struct {
    int warm_up, samples;
    double seconds, fastest, slowest; /* the median first */
    double device_seconds;            /* the mean */
    LKS_VEC(lks_op_cost) ops;         /* empty unless profiled; the caller frees the items */
} lks_row_timing;

/* Parses --rows, which may be NULL. rows[] has room for LKS_MAX_BENCH_ROWS. */
lks_status lks_rows_parse(const char *text, bool cuda, lks_bench_row *rows, int *count,
                          lks_error *err);

/* False, with the reason, if the runtime's limits leave no room for the row. */
bool lks_row_fits(const lks_runtime *runtime, lks_bench_row row, lks_error *reason);

/* False if a decode row that fits has no room for all of its drafts to be accepted. */
bool lks_row_fits_drafts(const lks_runtime *runtime, lks_bench_row row);

/* A decode row finds its prompts in the prefix cache if a row of the same context ran just before.
 * Its steps are plain, or with `drafting` have all the drafts that the runtime was set up for.
 * With `profile`, steps run without graphs and are slower. */
lks_status lks_row_time(lks_runtime *runtime, lks_bench_row row, bool drafting, bool profile,
                        lks_row_timing *out, lks_error *err);
