/* Asks NVIDIA's driver about the GPUs. It loads libcuda, which no process can undo or fork after:
 * call it through lks_isolate. It needs no toolkit, so it also works in a build without CUDA. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"
#include "base/tree.h"

/* Values of CUresult. */
enum {
    LKS_CUDA_OUT_OF_MEMORY = 2,
    LKS_CUDA_STUB_LIBRARY = 34,
    LKS_CUDA_DEVICE_UNAVAILABLE = 46,
    LKS_CUDA_NO_DEVICE = 100,
    LKS_CUDA_ECC_UNCORRECTABLE = 214,
    LKS_CUDA_SYSTEM_NOT_READY = 802,
    LKS_CUDA_DRIVER_MISMATCH = 803,
    LKS_CUDA_COMPAT_NOT_SUPPORTED = 804,
};

typedef struct {
    int result; /* 0, or the CUresult of the first call that failed */
    char text[160];
} lks_driver_error;

typedef struct {
    lks_driver_error error;
    char name[128];
    int major, minor; /* the compute capability */
    bool exclusive;   /* to one process */
    size_t free_bytes, total_bytes;
    unsigned peers; /* bit g: it can reach GPU g's memory */
} lks_gpu_facts;

typedef struct {
    int wanted; /* in: the most GPUs to look at */

    lks_driver_error error;
    int version; /* the newest CUDA that it supports: 12040 is 12.4 */
    int count;   /* of all visible GPUs */
    lks_gpu_facts gpus[LKS_MAX_RANKS];
} lks_driver_facts;

/* Fills in a lks_driver_facts. Fails, with LKS_ENOTFOUND, only if the library cannot be used. */
lks_status lks_driver_ask(void *facts, lks_error *err);
