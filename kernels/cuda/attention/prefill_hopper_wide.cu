/* Prefill attention on wgmma, for head sizes 256 and 512. See attention.cuh for the maths and the
 * order; prefill.cu is its portable twin.
 *
 * Launch: see prefill_ring.cuh. 256 columns of O and a span's scores fill a thread's registers. So
 *         a span's o is made 64 columns at a time. The two consumers take no turns, as one could
 *         hold the turn while the ring waits for the other. */
#include "kernels/cuda/attention/prefill_ring.cuh"

namespace lks
{
namespace
{

template <class T, int D, bool PLAIN>
__device__ __forceinline__ void attend_span(const Attention &a, Ring<D> &ring, uint64_t q,
                                            PrefillRows<T, D, PLAIN> &rows, int first_key)
{
    float s[SPAN / 2];
    uint32_t p[SPAN / 4];
    Fold folds[2];

#pragma unroll
    for (int first = 0; first < D; first += PART<D>) {
        const uint64_t k = ring.acquire();

        wgmma_begin();
#pragma unroll
        for (int c = 0; c < PART<D>; c += 16)
            wgmma<T>(s, q + to_column(first + c), k + to_column(c), first + c > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin(s);
        ring.release();
    }
    rows.softmax(a, first_key, s, p, folds);
    pin(p);
#pragma unroll
    for (int first = 0; first < SLICE<D>; first += PART<D>) {
        const uint64_t v = ring.acquire();

#pragma unroll
        for (int c = 0; c < PART<D>; c += 64) {
            float sums[32];

            wgmma_begin();
#pragma unroll
            for (int key = 0; key < SPAN; key += 16)
                wgmma<T, true>(sums, p + key / 4, v + to_column(c) + key * TILE_ROW, key > 0);
            wgmma_commit();
            wgmma_wait<0>();
            pin(sums);
            if (c + 64 == PART<D>)
                ring.release();
            rows.fold(folds, first + c, sums);
        }
    }
}

template <class T, int D, bool PLAIN>
__device__ __forceinline__ void consume(const Attention &a, Ring<D> ring, int group)
{
    each_prefill_item<D>(a, [&](const PrefillItem item) {
        pdl_wait();
        PrefillRows<T, D, PLAIN> rows(a, item);
        const uint64_t q = load_queries(ring, group, rows);

        if constexpr (PLAIN) {
            const int last = viewers_of(a, item).last_position;
#pragma unroll 1
            for (int key = 0; key <= last; key += SPAN)
                attend_span(a, ring, q, rows, key);
        } else {
            SpanWalk spans = spans_of(a, item);
#pragma unroll 1
            for (Seen seen = spans.next(a.mask); seen.halves; seen = spans.next(a.mask))
                attend_span(a, ring, q, rows, uniform(seen.span * SPAN));
        }
        rows.store(a, item);
    });
}

template <class T, int D, bool PLAIN>
__global__ void __launch_bounds__(RING_THREADS, 1)
    hopper_wide_attention(const __grid_constant__ Attention a)
{
    if (PLAIN || !is_idle<D>(a))
        run_ring<T, D>(a, [&](Ring<D> ring, int group) { consume<T, D, PLAIN>(a, ring, group); });
}

} // namespace

void attend_prefill_hopper_wide(Device &d, lks_dtype dtype, const Attention &a, int blocks)
{
    with_size<256, 512>(a.heads.head_dim, [&](auto size) {
        constexpr int D = decltype(size)::value;

        /* Heads of 512 gain nothing from a build without masks. */
        d.launch("prefill attention", {blocks, RING_THREADS, Ring<D>::BYTES},
                 a.plain() ? LKS_FOR_DTYPE(dtype, hopper_wide_attention<T, D, D == 256>)
                           : LKS_FOR_DTYPE(dtype, hopper_wide_attention<T, D, false>),
                 a);
    });
}

} // namespace lks
