/* Prefill attention on wgmma, for head sizes 64 and 128. See attention.cuh for the maths and the
 * order; prefill.cu is its portable twin.
 *
 * Launch: persistent blocks of three warpgroups. One gathers K and V from their pages into a ring
 *         of swizzled tiles. It uses cp.async, which takes any page size and can write zeros past
 *         kv_len. The other two own 64 rows each, and take turns on the tensor cores: one does its
 *         softmax while the other multiplies. */
#include "kernels/cuda/attention/prefill_rows.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace lks
{
namespace
{

constexpr int CONSUMERS = 2 * WARPGROUP, THREADS = CONSUMERS + WARPGROUP;
constexpr int STAGES = 6; /* K and V alternate */

template <int D>
struct Ring {
    static constexpr int STAGE_BYTES = SpanTile<D>::BYTES;
    static constexpr int BYTES = SWIZZLE_ALIGN + 16 * STAGES + STAGES * STAGE_BYTES;

    uint32_t barriers, tiles;
    RingSlot slot;

    __device__ uint32_t tile() const
    {
        return tiles + slot.stage * STAGE_BYTES;
    }
    __device__ uint32_t full() const
    {
        return barriers + 16 * slot.stage;
    }
    __device__ uint32_t empty() const
    {
        return full() + 8;
    }

    __device__ __forceinline__ void fill(const Attention &a, const Keys<D> &keys, const void *cache)
    {
        barrier_wait(empty(), slot.lap ^ 1);
        keys.load(a, cache, {tile()});
        barrier_arrive_after_copies(full());
        slot.advance(STAGES);
    }

    /* Runs the wgmmas of `multiply` on the next tile, when it is this warpgroup's turn. */
    template <int N, class F>
    __device__ __forceinline__ void use(int group, float (&sums)[N], F multiply)
    {
        barrier_wait(full(), slot.lap);
        fence_async_proxy();
        sync_named(1 + group, CONSUMERS);
        wgmma_begin();
        multiply(describe_tile(tile(), SpanTile<D>::PANEL_BYTES));
        wgmma_commit();
        arrive_named(2 - group, CONSUMERS);
        wgmma_wait<0>();
        pin(sums);
        if (threadIdx.x % 32 == 0)
            barrier_arrive(empty());
        slot.advance(STAGES);
    }
};

template <int D>
__device__ __forceinline__ void produce(const Attention &a, Ring<D> ring)
{
    each_prefill_tile(a, [&](const PrefillTile tile, int kv_head) {
        SpanWalk spans = spans_of(a, tile, kv_head);
        Seen seen = spans.next(a.mask);
        Keys<D> keys(a, tile.seq, kv_head, seen.span, seen.halves);

        pdl_wait();
#pragma unroll 1
        while (seen.halves) {
            seen = spans.next(a.mask);
            const Keys<D> next(a, tile.seq, kv_head, seen.span, seen.halves);

            ring.fill(a, keys, a.cache.k);
            ring.fill(a, keys, a.cache.v);
            keys = next;
        }
    });
    pdl_wait(); /* In case there were no tiles. */
    commit_copies();
    wait_for_copies<0>();
}

/* The KEYS keys from `first_key` on: a span, or half of one. */
template <int KEYS, class T, int D, bool PLAIN>
__device__ __forceinline__ void attend_keys(const Attention &a, Ring<D> &ring, int group,
                                            PrefillRows<T, D, PLAIN> &rows, int first_key)
{
    constexpr int ROW = SWIZZLE_BYTES / 16; /* in a descriptor's units */
    const int start = KEYS < SPAN ? first_key % SPAN * ROW : 0;
    float s[KEYS / 2], part[D / 2];
    uint32_t p[KEYS / 4];
    Fold folds[2];

    pin(rows.q);
    ring.use(group, s, [&](uint64_t k) {
#pragma unroll
        for (int c = 0; c < D; c += 16)
            wgmma<T, false>(s, rows.q + c / 4, k + start + c / 64 * SPAN * ROW + c % 64 / 8, c > 0);
    });
    rows.softmax(a, first_key, s, p, folds);
    pin(p);
    ring.use(group, part, [&](uint64_t v) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 16)
            wgmma<T, true>(part, p + key / 4, v + start + key * ROW, key > 0);
    });
    rows.fold(folds, 0, part);
}

template <class T, int D, bool PLAIN>
__device__ __forceinline__ void consume(const Attention &a, Ring<D> ring, int group)
{
    if (group == 1)
        arrive_named(1, CONSUMERS);
    each_prefill_tile(a, [&](const PrefillTile tile, int kv_head) {
        pdl_wait();
        PrefillRows<T, D, PLAIN> rows(a, tile, kv_head);

        if constexpr (PLAIN) {
            const int last =
                Viewers(a, tile.seq, kv_head, tile.first_row, PREFILL_ROWS, 1).last_position;
#pragma unroll 1
            for (int key = 0; key <= last; key += SPAN)
                attend_keys<SPAN>(a, ring, group, rows, key);
        } else {
            SpanWalk spans = spans_of(a, tile, kv_head);
#pragma unroll 1
            for (Seen seen = spans.next(a.mask); seen.halves; seen = spans.next(a.mask)) {
                const int key = uniform(seen.span * SPAN + (seen.halves == 2) * HALF_SPAN);

                if (uniform(seen.halves) == 3)
                    attend_keys<SPAN>(a, ring, group, rows, key);
                else
                    attend_keys<HALF_SPAN>(a, ring, group, rows, key);
            }
        }
        rows.store(a, tile, kv_head);
    });
    if (group == 0)
        sync_named(1, CONSUMERS); /* The other's last turn. */
}

template <class T, int D, bool PLAIN>
__global__ void __launch_bounds__(THREADS, 1) hopper_attention(const __grid_constant__ Attention a)
{
    extern __shared__ __align__(16) char memory[];
    const uint32_t barriers = uniform(shared_address(memory));
    const Ring<D> ring = {barriers, LKS_ROUND_UP(barriers + 16 * STAGES, SWIZZLE_ALIGN), {}};
    const int group = uniform(threadIdx.x / WARPGROUP);

    if (!PLAIN && is_idle(a))
        return;
    if (threadIdx.x < STAGES) {
        barrier_init(barriers + 16 * threadIdx.x, WARPGROUP);
        barrier_init(barriers + 16 * threadIdx.x + 8, CONSUMERS / 32);
    }
    __syncthreads();
    pdl_launch_dependents();
    if (group == CONSUMERS / WARPGROUP) {
        give_registers();
        produce(a, ring);
    } else {
        take_registers();
        consume<T, D, PLAIN>(a, ring, group);
    }
}

} // namespace

void attend_prefill_hopper(Device &d, lks_dtype dtype, const Attention &a, int most_tiles)
{
    with_size<64, 128>(a.heads.head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;
        const int blocks = LKS_MIN(most_tiles * a.heads.kv_heads, d.multiprocessors);

        d.launch("prefill attention", {blocks, THREADS, Ring<D>::BYTES},
                 a.plain() ? LKS_FOR_DTYPE(dtype, hopper_attention<T, D, true>)
                           : LKS_FOR_DTYPE(dtype, hopper_attention<T, D, false>),
                 a);
    });
}

} // namespace lks
