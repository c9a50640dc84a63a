/* Prefill attention on mma.sync, for every head size. See attention.cuh for the maths and the
 * order.
 *
 * Launch: persistent blocks of eight warps, 16 rows each. The stages of a span take turns in two
 *         tiles. The first four warps load one and the others the other, each while the block works
 *         on the tile that is not theirs. */
#include "kernels/cuda/attention/prefill_rows.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 2 * PREFILL_ROWS;

template <class T, int D>
struct Tiles {
    using Tile = SpanTile<PART<D>>;

    uint32_t start;
    uint32_t scales = 0; /* of the codes that this thread is loading */

    __device__ __forceinline__ Tile of(int stage) const
    {
        return {start + stage % 2 * Tile::BYTES};
    }

    static __device__ __forceinline__ bool is_mine(int stage)
    {
        return threadIdx.x / SPAN == stage % 2;
    }

    __device__ __forceinline__ void load(const Attention &a, const PrefillItem &item, Seen seen,
                                         int stage)
    {
        if (!is_mine(stage) || !seen.halves)
            return;

        const Keys keys(a, item.tile.seq, item.kv_head, seen.span, seen.halves);
        if (a.cache.scales) {
            Stages<D>::template load<true>(a, item, keys, stage, of(stage));
            scales = keys.scales(a);
        } else {
            Stages<D>::template load<false>(a, item, keys, stage, of(stage));
        }
        commit_copies();
    }

    /* Also frees the other tile. */
    __device__ __forceinline__ Tile wait(const Attention &a, int stage) const
    {
        wait_for_copies<0>();
        if (a.cache.scales && is_mine(stage))
            Keys::expand<T>(of(stage), scales, stage >= Stages<D>::K);
        __syncthreads();
        return of(stage);
    }
};

template <class T, int D>
__device__ __forceinline__ void attend_item(const Attention &a, const PrefillItem &item,
                                            Tiles<T, D> tiles)
{
    using S = Stages<D>;
    SpanWalk spans = spans_of(a, item);
    Seen seen = spans.next(a.mask);

    __syncthreads();
    tiles.load(a, item, seen, 0);
    PrefillRows<T, D, false> rows(a, item);
    if (S::K == 1)
        rows.load_queries(0);
    while (seen.halves) {
        float s[SPAN / 2] = {};
        uint32_t p[SPAN / 4], b[4];
        Fold folds[2];

#pragma unroll 1
        for (int stage = 0; stage < S::K; stage++) {
            if (S::K > 1)
                rows.load_queries(stage);
            const auto k = tiles.wait(a, stage);

            tiles.load(a, item, seen, stage + 1);
#pragma unroll
            for (int c = 0; c < PART<D>; c += 16) {
#pragma unroll
                for (int key = 0; key < SPAN; key += 16) {
                    load_matrices(b, k.across(key, c));
                    mma_16x16<T>(s + key / 2, rows.q + c / 4, b);
                }
            }
        }
        rows.softmax(a, seen.span * SPAN, s, p, folds);
#pragma unroll
        for (int stage = S::K; stage < S::ALL; stage++) {
            if (stage == S::ALL - 1)
                seen = spans.next(a.mask);
            const auto v = tiles.wait(a, stage);

            tiles.load(a, item, seen, (stage + 1) % S::ALL);
#pragma unroll
            for (int c = 0; c < PART<D>; c += 16) {
                float sums[8] = {};

#pragma unroll
                for (int key = 0; key < SPAN; key += 16) {
                    load_matrices_transposed(b, v.down(key, c));
                    mma_16x16<T>(sums, p + key / 4, b);
                }
                rows.fold(folds, (stage - S::K) * PART<D> + c, sums);
            }
        }
    }
    rows.store(a, item);
}

template <class T, int D>
__global__ void __launch_bounds__(THREADS) prefill_attention(const __grid_constant__ Attention a)
{
    extern __shared__ __align__(128) char memory[];
    const Tiles<T, D> tiles = {shared_address(memory)};

    pdl_launch_dependents();
    if (is_idle<D>(a))
        return;
    pdl_wait();
    each_prefill_item<D>(a, [&](const PrefillItem item) { attend_item(a, item, tiles); });
}

} // namespace

void attend_prefill(Device &d, lks_dtype dtype, const Attention &a, int blocks)
{
    with_head_size(a.heads.head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;

        d.launch("prefill attention", {blocks, THREADS, 2 * SpanTile<PART<D>>::BYTES},
                 LKS_FOR_DTYPE(dtype, prefill_attention<T, D>), a);
    });
}

} // namespace lks
