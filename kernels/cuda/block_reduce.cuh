/* Reductions and scans over a warp or a block, in an order that the block's size alone fixes.
 * Every thread must call them, and every thread gets the result. */
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace lks
{

struct Sum {
    template <class V>
    __device__ V operator()(V a, V b) const
    {
        return a + b;
    }
};

struct Max {
    template <class V>
    __device__ V operator()(V a, V b) const
    {
        return max(a, b);
    }
};

struct Min {
    template <class V>
    __device__ V operator()(V a, V b) const
    {
        return min(a, b);
    }
};

/* Lanes combine at XOR distances 16, 8, 4, 2, 1. */
template <class V, class Op>
__device__ __forceinline__ V warp_reduce(V value, Op op)
{
#pragma unroll
    for (int gap = 16; gap > 0; gap /= 2)
        value = op(value, __shfl_xor_sync(ALL_LANES, value, gap));
    return value;
}

/* Each warp, then the warps' results as one warp, padded with `identity`. */
template <class V, class Op>
__device__ __forceinline__ V block_reduce(V value, Op op, V identity = 0)
{
    __shared__ V of_warp[32];
    const unsigned lane = threadIdx.x % 32;

    value = warp_reduce(value, op);
    if (lane == 0)
        of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = lane < blockDim.x / 32 ? of_warp[lane] : identity;
    __syncthreads();
    return warp_reduce(value, op);
}

/* Combines this lane's value with those of the lanes before it. */
template <class V, class Op>
__device__ __forceinline__ V warp_scan(V value, Op op)
{
#pragma unroll
    for (unsigned gap = 1; gap < 32; gap *= 2) {
        const V before = __shfl_up_sync(ALL_LANES, value, gap);

        if (threadIdx.x % 32 >= gap)
            value = op(before, value);
    }
    return value;
}

/* Returns `total` plus the values of the threads before this one, and adds all to `total`. */
template <class V>
__device__ __forceinline__ V block_offset(V value, V &total)
{
    __shared__ V of_warp[32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const V through_lane = warp_scan(value, Sum());

    if (lane == 31)
        of_warp[warp] = through_lane;
    __syncthreads();
    const V sum = lane < blockDim.x / 32 ? of_warp[lane] : 0;
    __syncthreads();
    const V offset = total + warp_reduce(lane < warp ? sum : 0, Sum()) + through_lane - value;
    total += warp_reduce(sum, Sum());
    return offset;
}

} // namespace lks
