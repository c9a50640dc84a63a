/* step.cuh for many items, with TMA bringing their states into shared memory.
 *
 * Loads into registers pass through L1, which is left with 28 KiB beside the most shared memory.
 * That is too little in flight to keep memory busy. L2's evict-first policy is 8% slower here. */
#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/recurrent/step.cuh"

namespace lks::delta
{
namespace
{

constexpr int STAGES = 2;

struct Stage {
    char *first;

    __device__ __forceinline__ char *at(int offset) const
    {
        return first + offset;
    }
};

struct Staged {
    static constexpr int AHEAD = STAGES;
    static constexpr bool BESIDE_GEMM = false;

    char *stages;
    uint64_t *barriers;

    __device__ __forceinline__ Stage stage(unsigned n) const
    {
        return {stages + n % STAGES * LKS_DELTA_HEAD_BYTES};
    }

    __device__ __forceinline__ uint32_t barrier(unsigned n) const
    {
        return shared_address(barriers + n % STAGES);
    }

    __device__ __forceinline__ void prefetch(const char *, int) const
    {
    }

    __device__ __forceinline__ void fetch(unsigned n, const char *tile, int bytes) const
    {
        const int lane = threadIdx.x % 32;

        if (lane == 0)
            barrier_expect(barrier(n), bytes);
        __syncwarp();
        if (in_own_tile(bytes) > 0)
            load_bytes(shared_address(stage(n).at(lane * LKS_STATE_TILE)), tile, in_own_tile(bytes),
                       barrier(n));
    }

    __device__ __forceinline__ Stage wait(unsigned n, const FoundItem &) const
    {
        barrier_wait_briefly(barrier(n), n / STAGES % 2);
        return stage(n);
    }

    static __device__ __forceinline__ void read(Column &column, const float *from)
    {
        column.read(from);
    }
};

template <class T>
__global__ void __launch_bounds__(STEP_THREADS, 1)
    staged_step(const __grid_constant__ lks_delta_net_args a)
{
    extern __shared__ __align__(128) char stages[];
    __shared__ uint64_t barriers[STAGES];
    __shared__ Shared<Staged> s;
    const Staged source = {stages, barriers};

    if (threadIdx.x == 32 * SCOUT) {
        for (int n = 0; n < STAGES; n++)
            barrier_init(source.barrier(n), 1);
        fence_async_proxy();
    }
    __syncwarp();
    run_step<T>(a, s, source);
}

} // namespace

void launch_staged_step(Device &d, const lks_delta_net_args &a)
{
    d.launch("delta_net", {step_blocks(d, a), STEP_THREADS, STAGES * LKS_DELTA_HEAD_BYTES},
             LKS_FOR_DTYPE(a.dtype, staged_step<T>), a);
}

} // namespace lks::delta
