/* Prefill attention on wgmma, for head sizes 64 and 128. See attention.cuh for the maths and the
 * order; prefill.cu is its portable twin.
 *
 * Launch: see prefill_ring.cuh. The two consumers take turns on the tensor cores: one does its
 *         softmax while the other multiplies. */
#include "kernels/cuda/attention/prefill_ring.cuh"

namespace lks
{
namespace
{

/* Runs the wgmmas of `multiply` on the next tile, when it is this warpgroup's turn. */
template <int D, int N, class F>
__device__ __forceinline__ void take_turn(Ring<D> &ring, int group, float (&sums)[N], F multiply)
{
    const uint64_t tile = ring.acquire();

    sync_named(1 + group, CONSUMERS);
    wgmma_begin();
    multiply(tile);
    wgmma_commit();
    arrive_named(2 - group, CONSUMERS);
    wgmma_wait<0>();
    pin(sums);
    ring.release();
}

/* The KEYS keys from `first_key` on: a span, or half of one. */
template <int KEYS, class T, int D, bool PLAIN>
__device__ __forceinline__ void attend_keys(const Attention &a, Ring<D> &ring, int group,
                                            PrefillRows<T, D, PLAIN> &rows, int first_key)
{
    const int start = KEYS < SPAN ? first_key % SPAN * TILE_ROW : 0;
    float s[KEYS / 2], part[D / 2];
    uint32_t p[KEYS / 4];
    Fold folds[2];

    pin(rows.q);
    take_turn(ring, group, s, [&](uint64_t k) {
#pragma unroll
        for (int c = 0; c < D; c += 16)
            wgmma<T, false>(s, rows.q + c / 4, k + start + to_column(c), c > 0);
    });
    rows.softmax(a, first_key, s, p, folds);
    pin(p);
    take_turn(ring, group, part, [&](uint64_t v) {
#pragma unroll
        for (int key = 0; key < KEYS; key += 16)
            wgmma<T, true>(part, p + key / 4, v + start + key * TILE_ROW, key > 0);
    });
    rows.fold(folds, 0, part);
}

template <class T, int D, bool PLAIN>
__device__ __forceinline__ void consume(const Attention &a, Ring<D> ring, int group)
{
    if (group == 1)
        arrive_named(1, CONSUMERS);
    each_prefill_item<D>(a, [&](const PrefillItem item) {
        pdl_wait();
        PrefillRows<T, D, PLAIN> rows(a, item);

        if constexpr (PLAIN) {
            const int last = viewers_of(a, item).last_position;
#pragma unroll 1
            for (int key = 0; key <= last; key += SPAN)
                attend_keys<SPAN>(a, ring, group, rows, key);
        } else {
            SpanWalk spans = spans_of(a, item);
#pragma unroll 1
            for (Seen seen = spans.next(a.mask); seen.halves; seen = spans.next(a.mask)) {
                const int key = uniform(seen.span * SPAN + (seen.halves == 2) * HALF_SPAN);

                if (uniform(seen.halves) == 3)
                    attend_keys<SPAN>(a, ring, group, rows, key);
                else
                    attend_keys<HALF_SPAN>(a, ring, group, rows, key);
            }
        }
        rows.store(a, item);
    });
    if (group == 0)
        sync_named(1, CONSUMERS); /* The other's last turn. */
}

template <class T, int D, bool PLAIN>
__global__ void __launch_bounds__(RING_THREADS, 1)
    hopper_attention(const __grid_constant__ Attention a)
{
    if (PLAIN || !is_idle<D>(a))
        run_ring<T, D>(a, [&](Ring<D> ring, int group) { consume<T, D, PLAIN>(a, ring, group); });
}

} // namespace

void attend_prefill_hopper(Device &d, lks_dtype dtype, const Attention &a, int blocks)
{
    with_size<64, 128>(a.heads.head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;

        d.launch("prefill attention", {blocks, RING_THREADS, Ring<D>::BYTES},
                 a.plain() ? LKS_FOR_DTYPE(dtype, hopper_attention<T, D, true>)
                           : LKS_FOR_DTYPE(dtype, hopper_attention<T, D, false>),
                 a);
    });
}

} // namespace lks
