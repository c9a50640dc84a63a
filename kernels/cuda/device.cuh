/* The CUDA device, and how kernels are launched on it.
 *
 * From Hopper on, consecutive kernels overlap by programmatic dependent launch (PDL), so that a
 * GEMM loads its first weights while the kernels before it finish. Every kernel keeps three rules:
 *   - Before pdl_wait() it writes nothing, and reads only what cannot be in flight: weights,
 *     tables, and the output of a launch that was followed by Device::serialize(), or by a kernel
 *     that lets its dependents launch only after its own pdl_wait().
 *   - At least one of its blocks calls pdl_wait(), which makes the order transitive.
 *   - It calls pdl_launch_dependents() when the next kernel may begin to take up room. One thread's
 *     call counts for its whole block. */
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <unordered_map>

#include "kernels/kernels.h"

namespace lks
{

struct CublasLt;
struct Device;

/* Room for one quantised matrix as a dense one. */
struct Decoded {
    void *data = nullptr;
    size_t bytes = 0;

    /* May move `data`, so no graph may be captured yet. */
    void reserve(const lks_matrix &w);

    /* Queues the decoding of `w`, and returns where it will be. Null if there is no room. */
    const void *fill(Device &d, lks_dtype dtype, const lks_matrix &w) const;

    static size_t size_of(const lks_matrix &w)
    {
        return size_t(w.n) * w.k * 2;
    }
};

struct Grid {
    dim3 blocks;
    int threads;
    size_t shared = 0;
};

struct Device : lks_device {
    int ordinal = 0, multiprocessors = 0;
    size_t max_shared = 0;
    bool hopper = false;          /* use wgmma and TMA */
    CublasLt *cublaslt = nullptr; /* cuBLASLt, from the first tuning on */
    Decoded decoded;

    /* The blocks that were allocated since use_virtual_memory. */
    struct Reservation {
        size_t bytes;
        bool mapped;
    };
    size_t granule = 0; /* of their sizes; 0 before that call */
    std::unordered_map<void *, Reservation> reservations;

    cudaStream_t queue() const
    {
        return static_cast<cudaStream_t>(stream);
    }

    /* The next kernel starts only when all that is queued has finished. */
    void serialize()
    {
        overlap = false;
    }

    /* These keep the first failure for status(). */
    void fail(lks_status status, const char *format, ...) LKS_PRINTF(3, 4);
    bool ok(cudaError_t result, const char *what);
    lks_status status(lks_error *err);

    /* Fails unless the matrix is dense, and of the activations' type. */
    bool reads_as_is(const lks_matrix &matrix, lks_dtype dtype);

    /* Every kernel takes one struct by value, and always the same amount of shared memory. */
    template <class Args>
    void launch(const char *what, const Grid &grid, void (*kernel)(Args), const Args &args)
    {
        launch(what, grid, reinterpret_cast<const void *>(kernel),
               static_cast<const void *>(&args));
    }

    /* How many such blocks one multiprocessor holds at once. */
    template <class Args>
    int occupancy(const Grid &grid, void (*kernel)(Args))
    {
        return configure("a query of occupancy", grid, reinterpret_cast<const void *>(kernel))
            .occupancy;
    }

  private:
    struct Kernel {
        int occupancy;
        bool pdl; /* It has pdl_wait(). Code for sm_80 does not, even where a later GPU runs it. */
    };

    const Kernel &configure(const char *what, const Grid &grid, const void *kernel);
    void launch(const char *what, const Grid &grid, const void *kernel, const void *args);

    bool overlap = false;
    std::unordered_map<const void *, Kernel> configured;
    std::mutex failure_lock;
    lks_error failure = {};
};

inline Device &device(lks_device *dev)
{
    return *static_cast<Device *>(dev);
}

/* The entries of the table in kernels/kernels.h that have files of their own. */
void read(lks_device *dev, const void *memory, size_t bytes);
void use_virtual_memory(lks_device *dev);
void unmap(lks_device *dev, void *memory, size_t bytes);
bool remap(lks_device *dev, void *memory, size_t bytes);
bool tune_gemm(lks_device *dev, const lks_gemm_args *args);
bool tune_row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args);
size_t attention_workspace(lks_device *dev, const lks_attention_limits *limits);
size_t experts_workspace(lks_device *dev, const lks_experts_args *args);
size_t sample_workspace(lks_device *dev, int max_rows, int vocab);
unsigned row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args);
#define LKS_KERNEL(name, arguments) void name(lks_device *dev, const arguments *args);
#include "kernels/kernels.def"

void destroy(CublasLt *cublaslt);

/* `alloc` and `free`, in virtual memory. */
void *reserve(Device &d, size_t bytes);
void unreserve(Device &d, void *memory);

} // namespace lks
