/* Prefill attention on wgmma, for head sizes 64 and 128. See attention.cuh for the maths and the
 * order; prefill.cu is its portable twin.
 *
 * Launch: see prefill_ring.cuh. The exponentials set the pace, so the two consumers take turns at
 *         them: meanwhile the other gets its next scores and their maxima. Each quarter of p goes
 *         to the tensor cores as soon as it is made. */
#include "kernels/cuda/attention/prefill_ring.cuh"

namespace lks
{
namespace
{

/* A warpgroup's work on KEYS keys: a span, or half of one. */
template <class T, int D, bool PLAIN, int KEYS>
class SpanWork
{
  public:
    __device__ __forceinline__ SpanWork(PrefillRows<T, D, PLAIN> &of, Ring<D> &from, int consumer)
        : rows(of), ring(from), group(consumer)
    {
    }

    __device__ __forceinline__ void start_scores(uint64_t q, uint64_t k)
    {
        wgmma_begin();
#pragma unroll
        for (int c = 0; c < D; c += 16)
            wgmma<T>(s, q + to_column(c), k + to_column(c), c > 0);
        wgmma_commit();
    }

    __device__ __forceinline__ void finish_scores()
    {
        wgmma_wait<0>();
        pin(s);
        ring.release();
    }

    __device__ __forceinline__ void find_maxima(const Attention &a, int first_key)
    {
        rows.find_maxima(a, first_key, s, m);
    }

    __device__ __forceinline__ void start_values(const Attention &a, uint64_t v)
    {
        sync_named(TURN_BARRIER + group, CONSUMERS);
#pragma unroll
        for (int i = 0; i < KEYS / 32; i++) {
            uint32_t p[8];

#pragma unroll
            for (int row = 0; row < 2; row++)
                quarters[row][i] = exponentiate<T>(s + 16 * i, row, a.exponent, m[row], p);
            if (i == KEYS / 32 - 1)
                arrive_named(TURN_BARRIER + 1 - group, CONSUMERS);
            pin(p);
            wgmma_begin();
            wgmma<T, true>(part, p, v + 32 * i * TILE_ROW, i > 0);
            wgmma<T, true>(part, p + 4, v + (32 * i + 16) * TILE_ROW, true);
            wgmma_commit();
        }
    }

    __device__ __forceinline__ void finish_values()
    {
#pragma unroll
        for (int row = 0; row < 2; row++)
            folds[row] = rows.state[row].fold({m[row], span_sum(quarters[row])});
        wgmma_wait<0>();
        pin(part);
        ring.release();
    }

    __device__ __forceinline__ void fold()
    {
        pin(part);
        pin(rows.o);
        rows.fold(folds, 0, part);
        pin(rows.o);
    }

  private:
    PrefillRows<T, D, PLAIN> &rows;
    Ring<D> &ring;
    const int group;
    float s[KEYS / 2], part[D / 2], m[2], quarters[2][4] = {};
    Fold folds[2];
};

/* Every span up to the key `last`. The next span's scores hide each fold, and the waits for tiles.
 * ptxas moves nothing across those waits, which keeps the fold between them.
 *
 * It waits two tiles ahead, and produce_fp8() runs one further, so the ring needs four slots. */
template <class T, int D>
__device__ __forceinline__ void attend_all(const Attention &a, Ring<D> &ring, int group, uint64_t q,
                                           PrefillRows<T, D, true> &rows, int last)
{
    SpanWork<T, D, true, SPAN> span(rows, ring, group);

    span.start_scores(q, ring.acquire());
    ring.next().wait();
    if (SPAN <= last)
        ring.next().next().wait();
    fence_async_proxy();
    span.finish_scores();
#pragma unroll 1
    for (int key = 0;; key += SPAN) {
        span.find_maxima(a, key);
        span.start_values(a, ring.descriptor());
        span.finish_values();
        if (key + SPAN > last)
            break;
        span.start_scores(q, ring.descriptor());
        ring.next().wait();
        span.fold();
        if (key + 2 * SPAN <= last)
            ring.next().next().wait();
        fence_async_proxy();
        span.finish_scores();
    }
    span.fold();
}

/* The KEYS keys from `first_key` on. */
template <int KEYS, class T, int D, bool PLAIN>
__device__ __forceinline__ void attend_keys(const Attention &a, Ring<D> &ring, int group,
                                            uint64_t q, PrefillRows<T, D, PLAIN> &rows,
                                            int first_key)
{
    const int start = KEYS < SPAN ? first_key % SPAN * TILE_ROW : 0;
    SpanWork<T, D, PLAIN, KEYS> span(rows, ring, group);

    span.start_scores(q, ring.acquire() + start);
    const uint64_t v = ring.next().acquire() + start;
    span.finish_scores();
    span.find_maxima(a, first_key);
    span.start_values(a, v);
    span.finish_values();
    span.fold();
}

template <class T, int D, bool PLAIN>
__device__ __forceinline__ void consume(const Attention &a, Ring<D> ring, int group)
{
    if (group == 1)
        arrive_named(TURN_BARRIER, CONSUMERS);
    each_prefill_item<D>(a, [&](const PrefillItem item) {
        pdl_wait();
        PrefillRows<T, D, PLAIN> rows(a, item);
        const uint64_t q = load_queries(ring, group, rows);

        if constexpr (PLAIN) {
            attend_all(a, ring, group, q, rows, viewers_of(a, item).last_position);
        } else {
            SpanWalk spans = spans_of(a, item);
#pragma unroll 1
            for (Seen seen = spans.next(a.mask); seen.halves; seen = spans.next(a.mask)) {
                const int key = uniform(seen.span * SPAN + (seen.halves == 2) * HALF_SPAN);

                if (uniform(seen.halves) == 3)
                    attend_keys<SPAN>(a, ring, group, q, rows, key);
                else
                    attend_keys<HALF_SPAN>(a, ring, group, q, rows, key);
            }
        }
        rows.store(a, item);
    });
    if (group == 0)
        sync_named(TURN_BARRIER, CONSUMERS); /* The other's last turn. */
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
