/* What Hopper's prefill kernels share: persistent blocks of three warpgroups, of which two own 64
 * rows each. The third gathers K and V from their pages into a ring of swizzled tiles. It uses
 * cp.async, which takes any page size and can write zeros past kv_len. It also decodes FP8, so the
 * other two do the same for either cache. */
#pragma once

#include "kernels/cuda/attention/prefill_rows.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace lks
{

constexpr int CONSUMERS = 2 * WARPGROUP, RING_THREADS = CONSUMERS + WARPGROUP;
constexpr int TILE_ROW = SWIZZLE_BYTES / 16, TILE_PANEL = SPAN * TILE_ROW; /* in a descriptor */
constexpr int QUERY_BARRIER = 1, TURN_BARRIER = 3; /* named ones; each consumer has one of either */

/* How far a descriptor moves to a column of a swizzled tile of 128 rows. */
__device__ constexpr int to_column(int column)
{
    return column / 64 * TILE_PANEL + column % 64 / 8;
}

template <int D>
struct Ring {
    using Tile = SpanTile<PART<D>>;

    /* The queries lie behind the ring, which gets what room they leave. */
    static constexpr int QUERY_BYTES = SwizzledTile<PREFILL_ROWS, D>::BYTES;
    static constexpr int SLOTS = LKS_MIN(6, (224 * 1024 - QUERY_BYTES) / Tile::BYTES);
    static constexpr int BYTES = SWIZZLE_ALIGN + 16 * SLOTS + SLOTS * Tile::BYTES + QUERY_BYTES;

    uint32_t barriers, tiles;
    RingSlot slot;

    /* All of the block's threads call it. */
    __device__ __forceinline__ explicit Ring(const void *memory)
        : barriers(uniform(shared_address(memory))),
          tiles(LKS_ROUND_UP(barriers + 16 * SLOTS, SWIZZLE_ALIGN))
    {
        if (threadIdx.x < SLOTS) {
            barrier_init(barriers + 16 * threadIdx.x, WARPGROUP);
            barrier_init(barriers + 16 * threadIdx.x + 8, CONSUMERS / 32);
        }
        __syncthreads();
    }

    __device__ Tile tile() const
    {
        return {tiles + slot.stage * Tile::BYTES};
    }
    __device__ uint32_t full() const
    {
        return barriers + 16 * slot.stage;
    }
    __device__ uint32_t empty() const
    {
        return full() + 8;
    }
    __device__ SwizzledTile<PREFILL_ROWS, D> queries() const
    {
        return {tiles + SLOTS * Tile::BYTES};
    }

    __device__ uint64_t descriptor() const
    {
        return describe_tile(tile().start, Tile::PANEL_BYTES);
    }
    __device__ Ring next() const
    {
        Ring ahead = *this;

        ahead.slot.advance(SLOTS);
        return ahead;
    }

    __device__ __forceinline__ void wait() const
    {
        barrier_wait_briefly(full(), slot.lap);
    }

    /* A consumer waits for the tile, and gets its descriptor. */
    __device__ __forceinline__ uint64_t acquire() const
    {
        wait();
        fence_async_proxy();
        return descriptor();
    }

    __device__ __forceinline__ void release()
    {
        if (threadIdx.x % 32 == 0)
            barrier_arrive(empty());
        slot.advance(SLOTS);
    }
};

/* Brings a consumer's queries behind the ring, and returns their descriptor. */
template <int D, class Rows>
__device__ __forceinline__ uint64_t load_queries(const Ring<D> &ring, int group, const Rows &rows)
{
    sync_named(QUERY_BARRIER + group, WARPGROUP);
    rows.copy_queries(ring.queries());
    commit_copies();
    wait_for_copies<0>();
    fence_async_proxy();
    sync_named(QUERY_BARRIER + group, WARPGROUP);
    return describe_tile(ring.queries().start) + group * 64 * TILE_ROW;
}

/* Nothing hides the consumers' wait for their queries, so those should at least be in L2. */
template <int D>
__device__ __forceinline__ void prefetch_queries(const Attention &a, const PrefillItem &item)
{
    const Query mine(a, item.tile.seq, item.kv_head,
                     item.tile.first_row + threadIdx.x % WARPGROUP * a.row_step);

#pragma unroll
    for (int column = 0; mine.valid && column < D; column += 64)
        prefetch_l2(mine.q(a) + column);
}

/* Calls fill(item, keys) for each span of the block's share, in the consumers' order. */
template <int D, class F>
__device__ __forceinline__ void each_span(const Attention &a, F fill)
{
    each_prefill_item<D>(a, [&](const PrefillItem item) {
        SpanWalk spans = spans_of(a, item);
        Seen seen = spans.next(a.mask);
        Keys keys(a, item.tile.seq, item.kv_head, seen.span, seen.halves);

        prefetch_queries<D>(a, item);
        pdl_wait();
#pragma unroll 1
        while (seen.halves) {
            seen = spans.next(a.mask);
            const Keys next(a, item.tile.seq, item.kv_head, seen.span, seen.halves);

            fill(item, keys);
            keys = next;
        }
    });
    pdl_wait(); /* In case there were no tiles. */
    commit_copies();
    wait_for_copies<0>();
}

template <int D>
__device__ __forceinline__ void produce_plain(const Attention &a, Ring<D> ring)
{
    each_span<D>(a, [&](const PrefillItem &item, const Keys &keys) {
#pragma unroll(D > 128 ? 1 : 2)
        for (int stage = 0; stage < Stages<D>::ALL; stage++) {
            barrier_wait_briefly(ring.empty(), ring.slot.lap ^ 1);
            Stages<D>::template load<false>(a, item, keys, stage, ring.tile());
            barrier_arrive_after_copies(ring.full());
            ring.slot.advance(ring.SLOTS);
        }
    });
}

/* Decodes each stage while the next one's codes are on their way. */
template <class T, int D>
__device__ __forceinline__ void produce_fp8(const Attention &a, Ring<D> ring)
{
    Ring<D> behind = ring;
    uint32_t scales_behind = 0;
    int stage_behind = -1;
    const auto finish = [&] {
        if (stage_behind < 0)
            return;
        Keys::expand<T, 4>(behind.tile(), scales_behind, stage_behind >= Stages<D>::K);
        barrier_arrive(behind.full());
    };

    each_span<D>(a, [&](const PrefillItem &item, const Keys &keys) {
        const uint32_t scales = keys.scales(a);

#pragma unroll 1
        for (int stage = 0; stage < Stages<D>::ALL; stage++) {
            barrier_wait_briefly(ring.empty(), ring.slot.lap ^ 1);
            Stages<D>::template load<true>(a, item, keys, stage, ring.tile());
            commit_copies();
            wait_for_copies<1>();
            finish();
            behind = ring;
            scales_behind = scales;
            stage_behind = stage;
            ring.slot.advance(ring.SLOTS);
        }
    });
    finish();
}

/* The body of a kernel, whose two first warpgroups call consume(ring, group). */
template <class T, int D, class F>
__device__ __forceinline__ void run_ring(const Attention &a, F consume)
{
    extern __shared__ __align__(16) char memory[];
    const Ring<D> ring(memory);
    const int group = uniform(threadIdx.x / WARPGROUP);

    pdl_launch_dependents();
    if (group == CONSUMERS / WARPGROUP) {
        give_registers();
        if (a.cache.scales)
            produce_fp8<T>(a, ring);
        else
            produce_plain(a, ring);
    } else {
        take_registers();
        consume(ring, group);
    }
}

} // namespace lks
