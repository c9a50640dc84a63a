/* What the files of the CPU back end share.
 *
 * Threads only ever share out whole results, never the terms of one sum, so neither their number
 * nor their timing can change a bit. */
#pragma once

#include "kernels/kernels.h"

enum { LKS_CACHE_LINE = 64 };

typedef struct lks_simd lks_simd;

/* Working memory that grows to the largest size asked of it. */
typedef struct {
    void *data;
    size_t size;
} lks_scratch;

typedef struct {
    lks_device device;
    const lks_simd *simd;
    int threads;
    lks_scratch activations; /* a GEMM's x, widened to FP32 */
    lks_scratch per_thread;
} lks_cpu;

static inline lks_cpu *lks_cpu_of(lks_device *dev)
{
    return (lks_cpu *)dev;
}

/* threads.c */

/* Independent items of work. `run` does those from `first` up to `end`, on any thread. */
typedef struct {
    void (*run)(const void *context, int64_t first, int64_t end, void *scratch);
    const void *context;
    int64_t items;
    int64_t work;         /* about how many elements it touches; a small job wakes no threads */
    size_t scratch_bytes; /* for each thread; aligned, and not zeroed */
} lks_cpu_job;

/* Returns when every item is done. */
void lks_cpu_run(lks_cpu *cpu, const lks_cpu_job *job);

/* memory.c */

void lks_cpu_memory(lks_device *dev, size_t *free_bytes, size_t *total_bytes);
void *lks_cpu_alloc(lks_device *dev, size_t bytes);
void lks_cpu_free(lks_device *dev, void *memory);

/* At least `bytes`, aligned like `alloc`. The old contents are lost. Release scratch->data with
 * free(). */
void *lks_scratch_reserve(lks_scratch *scratch, size_t bytes);

/* plan.c */

size_t lks_cpu_attention_workspace(lks_device *dev, const lks_attention_limits *limits);
void lks_cpu_attention_plan(lks_device *dev, const lks_attention_batch *batch);

/* batch.c */

void lks_cpu_scatter(lks_device *dev, const lks_scatter_args *args);
void lks_cpu_prepare(lks_device *dev, const lks_prepare_args *args);
void lks_cpu_commit(lks_device *dev, const lks_commit_args *args);

/* operators.c */

void lks_cpu_metadata(lks_device *dev, const lks_metadata_args *args);
void lks_cpu_kv_lengths(lks_device *dev, const lks_kv_lengths_args *args);
void lks_cpu_pack_rows(lks_device *dev, const lks_pack_rows_args *args);
void lks_cpu_unpack_sampled(lks_device *dev, const lks_unpack_sampled_args *args);

/* sample.c */

void lks_cpu_sample(lks_device *dev, const lks_sample_args *args);

/* speculate.c */

void lks_cpu_propose(lks_device *dev, const lks_propose_args *args);
void lks_cpu_ngram(lks_device *dev, const lks_ngram_args *args);
void lks_cpu_rejection_sample(lks_device *dev, const lks_rejection_args *args);
