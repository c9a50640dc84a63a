/* The ring of stages in shared memory, through which a block of a Hopper GEMM gets its operands.
 *
 * One thread loads weights, from before the input exists. Another loads tokens, half of them for
 * each block of the pair. Some warpgroups then multiply, and hand the stage back to both. */
#pragma once

#include <algorithm>

#include "kernels/cuda/gemm/tiling.cuh"
#include "kernels/cuda/hopper.cuh"

namespace lks
{

constexpr int RING_SHARED_BYTES = 224 << 10; /* leaves room for a norm to wait beside the block */

struct RingShape {
    static constexpr int MOST_STAGES = 16, STAGE_BARRIER_BYTES = 24;
    static constexpr int BARRIER_BYTES = MOST_STAGES * STAGE_BARRIER_BYTES;

    /* Enough to keep the memory busy. More only queue, and every load of another kernel waits
     * behind them: a norm beside a whole ring of loads takes 6 µs, not 2. With few rows, such waits
     * are most of those kernels' time. */
    static constexpr int weight_bytes_in_flight(int rows)
    {
        return (rows <= 16 ? 3500 : 6000) << 10;
    }

    int groups;        /* the warpgroups that multiply */
    int staging_bytes; /* for the results of each */
    int stages, stage_bytes;
    int in_flight; /* the most stages whose weights are on their way */

    /* `weight_bytes` are those of one stage in all of the launch's blocks. */
    static RingShape fit(int rows, int groups, int staging_bytes, int stage_bytes, int weight_bytes)
    {
        const int room = RING_SHARED_BYTES - BARRIER_BYTES - groups * staging_bytes - SWIZZLE_ALIGN;
        const int stages = std::min(room / stage_bytes, MOST_STAGES);
        const int in_flight = std::max(LKS_CEIL_DIV(weight_bytes_in_flight(rows), weight_bytes), 2);

        return {groups, staging_bytes, stages, stage_bytes, std::min(in_flight, stages)};
    }
};

/* One warp's way round. Shared memory holds the barriers, the staging, padding and the stages. */
class Ring
{
  public:
    __device__ __forceinline__ Ring(const RingShape &shape, const char *memory)
        : shape(shape), barriers(uniform(shared_address(memory))),
          stages(
              LKS_ROUND_UP(barriers + RingShape::BARRIER_BYTES + shape.groups * shape.staging_bytes,
                           SWIZZLE_ALIGN))
    {
    }

    /* Every warp calls it first. A barrier takes 30 ns to set up, so five warps share the work. The
     * weights' loader sets up its own, and need not wait for the others during its first lap. */
    __device__ __forceinline__ void init(int warp, bool loads_weights) const
    {
        if ((loads_weights || warp < 4) && elect_one()) {
            const Barrier which = loads_weights ? WEIGHTS : warp % 2 ? EMPTY : TOKENS;

#pragma unroll 1
            for (int i = loads_weights ? 0 : warp / 2; i < shape.stages; i += loads_weights ? 1 : 2)
                barrier_init(barrier(which, i), which == EMPTY ? 4 * shape.groups * PAIR : 1);
            fence_async_proxy();
        }
        __syncwarp();
        publish_barriers();
        if (!loads_weights)
            wait_for_cluster();
    }

    __device__ __forceinline__ uint32_t stage() const
    {
        return stages + slot.stage * shape.stage_bytes;
    }

    __device__ __forceinline__ int index() const
    {
        return slot.stage;
    }

    __device__ __forceinline__ void advance()
    {
        slot.advance(shape.stages);
    }

    /* These two wait until the stage may be loaded, and return the barrier for the loads. */
    __device__ __forceinline__ uint32_t expect_weights(int bytes)
    {
        if (loaded >= shape.in_flight) {
            barrier_wait_briefly(barrier(WEIGHTS, oldest.stage), oldest.lap);
            oldest.advance(shape.stages);
        }
        if (loaded == shape.stages) {
            wait_for_cluster();
            pdl_wait(); /* the next wait may be a long one */
        }
        if (loaded++ >= shape.stages)
            wait_until_empty();
        return expect(WEIGHTS, bytes);
    }

    __device__ __forceinline__ uint32_t expect_tokens(int bytes) const
    {
        wait_until_empty();
        return expect(TOKENS, bytes);
    }

    __device__ __forceinline__ void wait_until_full() const
    {
        const uint32_t tokens = barrier(TOKENS, slot.stage), weights = barrier(WEIGHTS, slot.stage);

        /* A test takes 100 cycles, so the two overlap. */
        if (barrier_test(tokens, slot.lap) & barrier_test(weights, slot.lap))
            return;
        barrier_wait_briefly(tokens, slot.lap);
        barrier_wait_briefly(weights, slot.lap);
    }

    /* Tells both blocks' loaders that this warp is done with the stage of that index. */
    __device__ __forceinline__ void release(int index) const
    {
        if (threadIdx.x % 32 < PAIR)
            barrier_arrive_at(barrier(EMPTY, index), threadIdx.x % 32);
    }

    /* The other block still signals this one's barriers, so one loader must outlast it. */
    __device__ __forceinline__ void drain()
    {
        for (int i = 0; i < shape.stages; i++, advance())
            wait_until_empty();
    }

  private:
    enum Barrier { WEIGHTS, TOKENS, EMPTY };

    __device__ __forceinline__ uint32_t barrier(Barrier which, int index) const
    {
        return barriers + RingShape::STAGE_BARRIER_BYTES * index + 8 * which;
    }

    __device__ __forceinline__ void wait_until_empty() const
    {
        barrier_wait_briefly(barrier(EMPTY, slot.stage), slot.lap ^ 1);
    }

    __device__ __forceinline__ uint32_t expect(Barrier which, int bytes) const
    {
        barrier_expect(barrier(which, slot.stage), bytes);
        return barrier(which, slot.stage);
    }

    const RingShape &shape;
    const uint32_t barriers, stages;
    RingSlot slot, oldest; /* of the weights that may still be on their way */
    int loaded = 0;
};

/* The body of a GEMM kernel, whose loaders are the first two warps of its last warpgroup. Calls
 * load_weights(ring) and load_tokens(ring) in one thread each, and multiply(ring, group, staging)
 * in the ring's groups. Unless TAKEN is 0, those get so many registers, and the loaders keep KEPT.
 */
template <int KEPT, int TAKEN, class W, class X, class M>
__device__ __forceinline__ void run_ring(const RingShape &shape, W load_weights, X load_tokens,
                                         M multiply)
{
    extern __shared__ __align__(16) char memory[];
    const Ring ring(shape, memory);
    const int warp = uniform(threadIdx.x / 32), group = warp / 4;
    const int loader = (blockDim.x - 1) / WARPGROUP * 4;

    ring.init(warp, warp == loader);
    if (warp >= loader) {
        if constexpr (TAKEN > 0)
            give_registers<KEPT>();
        if (warp == loader && elect_one())
            load_weights(ring);
        else if (warp == loader + 1 && elect_one())
            load_tokens(ring);
    } else {
        if constexpr (TAKEN > 0)
            take_registers<TAKEN>();
        if (group < shape.groups)
            multiply(ring, group, memory + RingShape::BARRIER_BYTES + group * shape.staging_bytes);
    }
}

} // namespace lks
