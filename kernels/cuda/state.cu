/* The kernels that plan and copy recurrent states. See kernels/state.h. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/state_rules.h"

namespace lks
{
namespace
{

constexpr int STATE_THREADS = 256;

/* Launch: a thread for each run. */
__global__ void __launch_bounds__(STATE_THREADS) plan_runs(const lks_plan_states_args a)
{
    const int b = blockIdx.x * STATE_THREADS + threadIdx.x;

    pdl_wait();
    if (b < a.n_runs)
        lks_plan_state_run(&a, b);
}

/* Launch: a block for each page and cache layer. */
__global__ void __launch_bounds__(STATE_THREADS) copy_blocks(const lks_copy_states_args a)
{
    const int count = (1 << a.pool.block_shift) / sizeof(uint4);

    pdl_wait();

    const uint4 *__restrict__ from =
        reinterpret_cast<const uint4 *>(lks_state_block(&a.pool, a.from[blockIdx.x], blockIdx.y));
    uint4 *__restrict__ to =
        reinterpret_cast<uint4 *>(lks_state_block(&a.pool, a.to[blockIdx.x], blockIdx.y));

#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += STATE_THREADS)
        to[i] = from[i];
}

} // namespace

void plan_states(lks_device *dev, const lks_plan_states_args *args)
{
    device(dev).launch("plan_states", {LKS_CEIL_DIV(args->n_runs, STATE_THREADS), STATE_THREADS},
                       plan_runs, *args);
    device(dev).serialize();
}

void copy_states(lks_device *dev, const lks_copy_states_args *args)
{
    device(dev).launch("copy_states", {dim3(args->n_pages, args->pool.layers), STATE_THREADS},
                       copy_blocks, *args);
    device(dev).serialize();
}

} // namespace lks
