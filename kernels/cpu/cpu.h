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

/* fp8_input.c */

/* Takes one leaf of a token to its q, in place, and returns its s. */
float lks_cpu_round_to_fp8(float *x, int count);

/* memory.c */

void lks_cpu_memory(lks_device *dev, size_t *free_bytes, size_t *total_bytes);
void *lks_cpu_alloc(lks_device *dev, size_t bytes);
void lks_cpu_free(lks_device *dev, void *memory);
void lks_cpu_unmap(lks_device *dev, void *memory, size_t bytes);
bool lks_cpu_remap(lks_device *dev, void *memory, size_t bytes);

/* At least `bytes`, aligned like `alloc`. The old contents are lost. Release scratch->data with
 * free(). */
void *lks_scratch_reserve(lks_scratch *scratch, size_t bytes);

size_t lks_cpu_attention_workspace(lks_device *dev, const lks_attention_limits *limits);
size_t lks_cpu_experts_workspace(lks_device *dev, const lks_experts_args *args);

/* The kernels. simd/simd.h declares those that are compiled twice. */
#define LKS_KERNEL(name, arguments) void lks_cpu_##name(lks_device *dev, const arguments *args);
#define LKS_SIMD_KERNEL(name, arguments)
#include "kernels/kernels.def"
