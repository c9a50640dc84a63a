/* Kernels for measuring: dummy weights, and a read at the memory's full speed. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/noise.h"

namespace lks
{
namespace
{

constexpr int MEMORY_THREADS = 512, LOADS_IN_FLIGHT = 4;

/* Launch: a block for each row. */
template <class T>
__global__ void __launch_bounds__(MEMORY_THREADS) fill_rows(const lks_fill_args a)
{
    const int r = blockIdx.x;
    T *out = static_cast<T *>(a.out) + (a.run ? r + r / a.run * a.run : r) * a.stride;

    pdl_wait();
    for (int c = threadIdx.x; c < a.columns; c += MEMORY_THREADS)
        out[c] = T(a.scale * lks_dummy_weight(a.tensor, a.first_row + r, a.first_column + c));
}

struct ReadArgs {
    const uint4 *memory;
    size_t count;
};

__device__ uint32_t read_sink;

__global__ void __launch_bounds__(MEMORY_THREADS) read_all(const ReadArgs a)
{
    const size_t first = size_t(blockIdx.x) * MEMORY_THREADS * LOADS_IN_FLIGHT + threadIdx.x;
    uint32_t mix = 0;

    pdl_wait();
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
        const uint4 v = __ldcg(a.memory + min(first + i * MEMORY_THREADS, a.count - 1));

        mix += v.x ^ v.y ^ v.z ^ v.w;
    }
    if (mix == 0x5eed5eed) /* Rare, but the compiler cannot drop the loads. */
        read_sink = mix;
}

} // namespace

void fill(lks_device *dev, const lks_fill_args *args)
{
    device(dev).launch("fill", {args->rows, MEMORY_THREADS},
                       args->dtype == LKS_F32 ? fill_rows<float>
                                              : LKS_FOR_DTYPE(args->dtype, fill_rows<T>),
                       *args);
    device(dev).serialize();
}

void read(lks_device *dev, const void *memory, size_t bytes)
{
    const ReadArgs args = {static_cast<const uint4 *>(memory), bytes / sizeof(uint4)};

    /* Launched plainly: loads in flight need the L1 space that other kernels give away. */
    if (args.count)
        read_all<<<LKS_CEIL_DIV(args.count, MEMORY_THREADS * LOADS_IN_FLIGHT), MEMORY_THREADS, 0,
                   device(dev).queue()>>>(args);
    device(dev).serialize();
}

} // namespace lks
