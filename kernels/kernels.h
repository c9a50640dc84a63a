/* The one interface to the CPU and CUDA back ends: a table of functions over plain pointers.
 *
 * A device runs its calls in order. On CUDA they are queued on one stream, and a kernel neither
 * allocates nor waits; on the CPU they are done when they return. Argument structs are borrowed
 * for the call, and the arrays that they point to are in device memory.
 *
 * A call without a status keeps its first failure in the device, for `check`, `sync` or
 * `event_wait` to report. One thread owns a device; only `event_wait` and `event_seconds` may be
 * called from another. */
#pragma once

#include "base/error.h"
#include "kernels/attention.h"
#include "kernels/batch.h"
#include "kernels/experts.h"
#include "kernels/layers.h"
#include "kernels/operators.h"
#include "kernels/peers.h"
#include "kernels/recurrent.h"
#include "kernels/sample.h"
#include "kernels/speculate.h"
#include "kernels/state.h"

LKS_BEGIN_C

typedef struct lks_kernels lks_kernels;
typedef struct lks_event lks_event;
typedef struct lks_graph lks_graph;

/* Each back end extends this with its own state. */
typedef struct {
    const lks_kernels *k;
    char name[128];  /* the device model, and any library version that the bits depend on */
    void *stream;    /* the cudaStream_t; NULL on the CPU */
    char bus_id[32]; /* a GPU's PCI address, as /sys has it; or empty */
    bool fp8_inputs; /* its GEMMs take matrices that have fp8_input */
} lks_device;

typedef struct {
    int ordinal;   /* CUDA: among the visible GPUs */
    int threads;   /* CPU: at least 1 */
    bool portable; /* use the twins of the AVX2 or Hopper kernels, which give the same bits */
} lks_device_options;

/* Names device memory to another process on the same host. */
typedef struct {
    char bytes[64];
} lks_ipc_handle;

struct lks_kernels {
    const char *name; /* "cpu" or "cuda" */
    bool host_memory; /* the host can use device pointers */

    /* On CUDA, fails with the remedy if there is no usable driver or GPU. */
    lks_status (*count)(int *devices, lks_error *err);
    lks_status (*open)(const lks_device_options *options, lks_device **out, lks_error *err);
    void (*close)(lks_device *dev);

    /* Memory. `alloc` returns zeroed memory aligned to 256 bytes, also for 0 bytes, or NULL.
     * Copies to and from `alloc_host` memory are queued like kernels. The frees accept NULL. */
    void (*memory)(lks_device *dev, size_t *free_bytes, size_t *total_bytes);
    void *(*alloc)(lks_device *dev, size_t bytes);
    void (*free)(lks_device *dev, void *memory);
    void *(*alloc_host)(lks_device *dev, size_t bytes);
    void (*free_host)(lks_device *dev, void *memory);
    void (*copy)(lks_device *dev, void *to, const void *from, size_t bytes); /* any direction */
    void (*zero)(lks_device *dev, void *to, size_t bytes);

    /* Sleep. After `use_virtual_memory`, which is NULL on the CPU, a whole block of `alloc` can
     * give its memory back and keep its addresses. `remap` makes it zeros again, or finds no room
     * and returns false. Such a block cannot be exported. */
    void (*use_virtual_memory)(lks_device *dev);
    void (*unmap)(lks_device *dev, void *memory, size_t bytes);
    bool (*remap)(lks_device *dev, void *memory, size_t bytes);

    /* NULL on the CPU. Maps a whole block of another process's `alloc`, which may be on another
     * GPU. The device stays usable if either fails. Close each mapping before its block is freed.
     */
    lks_status (*ipc_export)(lks_device *dev, void *memory, lks_ipc_handle *out, lks_error *err);
    lks_status (*ipc_open)(lks_device *dev, const lks_ipc_handle *handle, void **out,
                           lks_error *err);
    void (*ipc_close)(lks_device *dev, void *mapping);

    /* Ordering. `event_wait` sleeps until the work queued before `event_record` is done. */
    lks_status (*check)(lks_device *dev, lks_error *err);
    lks_status (*sync)(lks_device *dev, lks_error *err);
    lks_event *(*event_create)(lks_device *dev);
    void (*event_destroy)(lks_device *dev, lks_event *event);
    void (*event_record)(lks_device *dev, lks_event *event);
    lks_status (*event_wait)(lks_device *dev, lks_event *event, lks_error *err);
    double (*event_seconds)(lks_device *dev, lks_event *from, lks_event *to); /* both done */

    /* NULL on the CPU. Later calls go to this cudaStream_t, and the next of them waits for all that
     * is in it. Put the device's own stream back before `close`. */
    void (*use_stream)(lks_device *dev, void *stream);

    /* Graphs; NULL on the CPU. The calls between begin and end are recorded and not run. */
    void (*graph_begin)(lks_device *dev);
    lks_status (*graph_end)(lks_device *dev, lks_graph **out, lks_error *err);
    void (*graph_launch)(lks_device *dev, lks_graph *graph);
    void (*graph_destroy)(lks_device *dev, lks_graph *graph);

    /* Measuring. Ranges are NVTX's, and do nothing on the CPU. `read` reads memory as fast as the
     * device can; `bytes` is a multiple of 256. */
    void (*range_push)(lks_device *dev, const char *name);
    void (*range_pop)(lks_device *dev);
    void (*read)(lks_device *dev, const void *memory, size_t bytes);

    /* Call these once for each shape before it is used, with real weights, the most rows that it
     * will see and buffers that they may overwrite (x too). They choose among library algorithms
     * and hold each to the reference kernel's bits. Without them a GEMM is slower, not wrong.
     * They may allocate, so they come before any graph.
     * False: for some row counts every algorithm was rejected. */
    bool (*tune_gemm)(lks_device *dev, const lks_gemm_args *args);
    bool (*tune_row_parallel_gemm)(lks_device *dev, const lks_row_parallel_gemm_args *args);

    /* The bytes that these kernels need to work in. */
    size_t (*attention_workspace)(lks_device *dev, const lks_attention_limits *limits);
    size_t (*experts_workspace)(lks_device *dev, const lks_experts_args *args);
    size_t (*sample_workspace)(lks_device *dev, int max_rows, int vocab);

    /* The one kernel with a result, and then all the others. */
    unsigned (*row_parallel_gemm)(lks_device *dev, const lks_row_parallel_gemm_args *args);
/* NOLINTNEXTLINE(bugprone-macro-parentheses): both are parts of a declaration. */
#define LKS_KERNEL(name, arguments) void (*name)(lks_device * dev, const arguments *args);
#include "kernels/kernels.def"
};

const lks_kernels *lks_cpu_kernels(void);

/* Loads the CUDA back end, a module of its own so that a process without a GPU never maps the CUDA
 * libraries. Fails with the remedy if this build lacks it or it cannot be loaded. */
lks_status lks_cuda_kernels(const lks_kernels **out, lks_error *err);

LKS_END_C
