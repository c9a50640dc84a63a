/* Prefill attention on mma.sync, for every head size. See attention.cuh for the maths and the
 * order.
 *
 * Launch: persistent blocks of eight warps, 16 rows each. The first four load K and the others V,
 *         each while the block works on the other. */
#include "kernels/cuda/attention/prefill_rows.cuh"

namespace lks
{
namespace
{

constexpr int THREADS = 2 * PREFILL_ROWS;

template <class T, int D>
__device__ __forceinline__ void attend_tile(const Attention &a, const PrefillTile &tile,
                                            int kv_head, SpanTile<D> k, SpanTile<D> v)
{
    const bool loads_k = threadIdx.x < SPAN;
    const auto load = [&](Seen seen) {
        Keys<D>(a, tile.seq, kv_head, seen.span, seen.halves)
            .load(a, loads_k ? a.cache.k : a.cache.v, loads_k ? k : v);
        commit_copies();
    };
    SpanWalk spans = spans_of(a, tile, kv_head);
    Seen seen = spans.next(a.mask);

    __syncthreads();
    if (loads_k)
        load(seen);
    PrefillRows<T, D, false> rows(a, tile, kv_head);
    while (seen.halves) {
        float s[SPAN / 2] = {};
        uint32_t p[SPAN / 4], b[4];
        Fold folds[2];

        wait_for_copies<0>();
        __syncthreads();
        if (!loads_k)
            load(seen);
#pragma unroll
        for (int c = 0; c < D; c += 16) {
#pragma unroll
            for (int key = 0; key < SPAN; key += 16) {
                load_matrices(b, k.across(key, c));
                mma_16x16<T>(s + key / 2, rows.q + c / 4, b);
            }
        }
        rows.softmax(a, seen.span * SPAN, s, p, folds);
        seen = spans.next(a.mask);

        wait_for_copies<0>();
        __syncthreads();
        if (loads_k && seen.halves)
            load(seen);
#pragma unroll
        for (int c = 0; c < D; c += 16) {
            float part[8] = {};

#pragma unroll
            for (int key = 0; key < SPAN; key += 16) {
                load_matrices_transposed(b, v.down(key, c));
                mma_16x16<T>(part, p + key / 4, b);
            }
            rows.fold(folds, c, part);
        }
    }
    rows.store(a, tile, kv_head);
}

template <class T, int D>
__global__ void __launch_bounds__(THREADS) prefill_attention(const __grid_constant__ Attention a)
{
    extern __shared__ __align__(128) char memory[];
    const SpanTile<D> k = {shared_address(memory)}, v = {k.start + k.BYTES};

    pdl_launch_dependents();
    if (is_idle(a))
        return;
    pdl_wait();
    each_prefill_tile(
        a, [&](const PrefillTile tile, int head) { attend_tile<T>(a, tile, head, k, v); });
}

} // namespace

void attend_prefill(Device &d, lks_dtype dtype, const Attention &a, int most_tiles)
{
    with_head_size(a.heads.head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;
        const int blocks = LKS_MIN(most_tiles * a.heads.kv_heads, d.multiprocessors);

        d.launch("prefill attention", {blocks, THREADS, 2 * SpanTile<D>::BYTES},
                 LKS_FOR_DTYPE(dtype, prefill_attention<T, D>), a);
    });
}

} // namespace lks
