/* What the files of bench_kernels share. */
#pragma once

#include "base/mem.h"
#include "kernels/kernels.h"

enum { CALLS = 16, PREFILL_CALLS = 4 }; /* fewer, to end before the power limiter slows the GPU */
enum { MAX_SEQS = 1024, MAX_ROWS = 8192, MAX_LENGTH = 131072 }; /* the engine's defaults */
enum { CACHES = 4 }; /* or layers; used in turn, so that L2 holds none of them */

typedef struct {
    const lks_kernels *k;
    lks_device *dev;
    LKS_VEC(void *) buffers; /* of the present case */
    float *logits;           /* [LOGIT_ROWS][LOGIT_STRIDE] on the host, made on first use */
    int calls;               /* in a sample */
    lks_attention_args attention[CACHES];
    lks_sample_args sample;
    lks_experts_args experts[CACHES];
    lks_delta_net_args delta;
} bench;

typedef void call_fn(bench *b, int call);

/* Zeroed device memory, which lasts until the case ends. */
void *bench_allocate(bench *b, size_t bytes);

void *bench_upload(bench *b, const void *data, size_t bytes);

/* first, first + step, ... */
const int32_t *bench_upload_series(bench *b, int count, int first, int step);

/* Uniform, with variance 1. */
uint16_t *bench_random_matrix(bench *b, int rows, int columns);

/* Waits for the device, and exits if it failed. */
void bench_finish(const bench *b);

/* Reads `prefix` and a number from 1 to `most`, and moves past them. Otherwise 0. */
int bench_take(const char **text, const char *prefix, int most);

/* experts.c. NULL if `name` is not one of its cases. */
call_fn *bench_plan_experts(bench *b, const char *name);

/* delta_net.c. The same. */
call_fn *bench_plan_delta_net(bench *b, const char *name);
