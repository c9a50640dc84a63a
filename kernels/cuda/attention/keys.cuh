/* Brings a span's keys or values from their pages to shared memory, and decodes FP8 ones.
 *
 * They come in parts of at most 128 columns, so that a head of any size takes the same room. Sums
 * go on from one part to the next, so the parts change no bit. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

namespace lks
{

template <int D>
constexpr int PART = LKS_MIN(D, 128);

/* WORDS counts 16 bits: an element, or two FP8 codes. */
template <int WORDS>
using SpanTile = SwizzledTile<SPAN, WORDS>;

/* Which two bytes of a register hold a pair's codes, as prmt's selector that extends their signs.
 */
enum CodePair : uint32_t {
    BYTES_01 = 0x9180,
    BYTES_23 = 0xb3a2,
    BYTES_02 = 0xa280,
    BYTES_13 = 0xb391
};

/* round(code * scale) for two codes. Their fields are moved to T's places, where they are off by
 * the difference of the exponents' biases; subnormals too. Conversion instructions are slower. */
template <class T>
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes, CodePair which, uint32_t scales)
{
    using Pair = std::conditional_t<is_bf16<T>, __nv_bfloat162, __half2>;
    const auto times = [](uint32_t x, uint32_t y) {
        const Pair product =
            __hmul2_rn(reinterpret_cast<const Pair &>(x), reinterpret_cast<const Pair &>(y));

        return reinterpret_cast<const uint32_t &>(product);
    };

    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(codes) : "r"(uint32_t(which)));
    if constexpr (is_bf16<T>)
        return times(times(codes << 4 & 0x87f087f0, 0x7b807b80 /* 2^120 */), scales);
    else
        return times(times(codes << 7 & 0xbf80bf80, 0x5c005c00 /* 2^8 */), scales);
}

template <class T>
__device__ __forceinline__ uint4 decode_eight(uint32_t low, uint32_t high, uint32_t scales)
{
    return {decode_pair<T>(low, BYTES_01, scales), decode_pair<T>(low, BYTES_23, scales),
            decode_pair<T>(high, BYTES_01, scales), decode_pair<T>(high, BYTES_23, scales)};
}

/* Of two tokens' words of scales, those of their keys or of their values, as a pair. */
__device__ __forceinline__ uint32_t pair_scales(uint32_t first, uint32_t second, bool values)
{
    return __byte_perm(first, second, values ? 0x7632 : 0x5410);
}

/* How eight threads share the codes of eight keys, 16 codes to a thread. If a key has only 64, they
 * take two keys at a time. */
template <int COLUMNS>
struct CodeLane {
    static constexpr int STEP = COLUMNS == 64 ? 2 : 1;

    static __device__ __forceinline__ int chunk()
    {
        return threadIdx.x % (8 / STEP);
    }

    static __device__ __forceinline__ int first_key()
    {
        return threadIdx.x % 8 / (8 / STEP);
    }

    static __device__ __forceinline__ bool works()
    {
        return COLUMNS % 64 == 0 || chunk() < COLUMNS / 16;
    }

    /* Whether its codes wait in the second of their two chunks, so that the eight share no bank. */
    static __device__ __forceinline__ bool second()
    {
        return chunk() >= 4;
    }

    static __device__ __forceinline__ uint32_t place(SpanTile<COLUMNS> tile, int row, int i)
    {
        return tile.panel(16 * chunk()).at(row, i, 0, 2 * chunk() % 8 + second());
    }
};

/* A thread's part in loading a span: 128 threads, eight of them side by side on eight neighbouring
 * keys. A page of 8 tokens or more holds all eight, so their addresses differ by constants.
 *
 * HEAD is the words that a token's head takes in the cache. */
struct Keys {
    const int32_t *pages;
    int kv_head, first;
    unsigned valid; /* a bit for each of the eight */
    int page;       /* of the first; loaded here, well before it is needed */

    /* `halves` has a bit for each half of the span that is wanted. */
    __device__ __forceinline__ Keys(const Attention &a, const Sequence &seq, int head, int span,
                                    unsigned halves)
        : pages(a.pages + seq.page_start), kv_head(head), first(span * SPAN + row())
    {
        const auto before = [&](int key) { return (1U << min(max(key - first, 0), 8)) - 1; };

        valid = before(seq.kv_len) & ~before(oldest_key(a.mask, seq.kv_len - seq.q_len));
        valid = halves >> row() / (SPAN / 2) & 1 ? valid : 0;
        page = valid ? pages[first >> a.page_shift] : 0;
    }

    /* Starts to copy a part as it is, from the keys or the values in `cache`. */
    template <int HEAD, int WORDS, class... Policy>
    __device__ __forceinline__ void load(const Attention &a, const void *cache, int part,
                                         SpanTile<WORDS> to, Policy... policy) const
    {
        const auto copy = [&](int i, const uint4 *from, auto... hint) {
#pragma unroll
            for (int chunk = 0; chunk < WORDS / 8; chunk += 8)
                if (WORDS % 64 == 0 || chunk + threadIdx.x % 8 < WORDS / 8)
                    copy_async(to.at(row(), i, chunk, threadIdx.x % 8),
                               from + part * (WORDS / 8) + chunk, valid >> i & 1, hint...);
        };

        each_key<HEAD>(a, cache, copy, policy...);
    }

    /* Starts to copy a part's codes into a tile of 16-bit elements. Each 16 of them go to one of
     * the two chunks that they will fill, so the thread that copies them can expand() them alone.
     */
    template <int D>
    __device__ __forceinline__ void load_codes(const Attention &a, const void *cache, int part,
                                               SpanTile<PART<D>> to) const
    {
        using Lane = CodeLane<PART<D>>;
        const int ahead = part * (PART<D> / 16) + Lane::chunk() - int(threadIdx.x % 8);

        each_key<D / 2>(a, cache, [&](int i, const uint4 *from) {
            if (Lane::works() && i % Lane::STEP == Lane::first_key())
                copy_async(Lane::place(to, row(), i), from + ahead, valid >> i & 1);
        });
    }

    /* Once this thread's codes have landed. `scales` is what its scales() gave. */
    template <class T, int UNROLL = 1, int COLUMNS>
    static __device__ __forceinline__ void expand(SpanTile<COLUMNS> tile, uint32_t scales,
                                                  bool values)
    {
        using Lane = CodeLane<COLUMNS>;
        const bool second = Lane::second();
        uint4 next = chunk_at(Lane::place(tile, row(), Lane::first_key()));

        scales = pair_scales(scales, scales, values);
#pragma unroll UNROLL
        for (int step = 0; step < 8; step += Lane::STEP) {
            const int i = step + Lane::first_key();
            const uint32_t place = Lane::place(tile, row(), i);
            const uint32_t scale = __shfl_sync(ALL_LANES, scales, i, 8);
            const uint4 c = next;

            /* Before the stores, which the compiler would not let it pass. */
            if (step + Lane::STEP < 8)
                next = chunk_at(Lane::place(tile, row(), i + Lane::STEP));
            if (Lane::works()) {
                chunk_at(place) = decode_eight<T>(second ? c.z : c.x, second ? c.w : c.y, scale);
                chunk_at(place ^ 16) =
                    decode_eight<T>(second ? c.x : c.z, second ? c.y : c.w, scale);
            }
        }
    }

    /* Thread i looks after the scales of the span's key i. Zeros if that is not wanted. */
    __device__ __forceinline__ uint32_t scales(const Attention &a) const
    {
        return owns_key() ? *find_scales(a) : 0;
    }

    /* Starts to copy the same, to to[i]. */
    __device__ __forceinline__ void load_scales(const Attention &a, uint32_t *to) const
    {
        copy_word_async(shared_address(to + threadIdx.x % SPAN), find_scales(a), owns_key());
    }

    template <int HEAD>
    __device__ __forceinline__ void prefetch(const Attention &a, const void *cache) const
    {
        const int i = threadIdx.x % 8;

        for (int chunk = 0; owns_key() && i < a.heads.page_size && chunk < HEAD / 8; chunk += 8)
            prefetch_l2(find<HEAD>(a, cache, page, first + i) + chunk);
    }

  private:
    static __device__ __forceinline__ int row()
    {
        return threadIdx.x % SPAN / 8 * 8;
    }

    __device__ __forceinline__ bool owns_key() const
    {
        return valid >> threadIdx.x % 8 & 1;
    }

    static __device__ __forceinline__ uint4 &chunk_at(uint32_t address)
    {
        return *static_cast<uint4 *>(__cvta_shared_to_generic(address));
    }

    /* Calls f(i, from, policy...) with this thread's first chunk of each of its eight keys. */
    template <int HEAD, class F, class... Policy>
    __device__ __forceinline__ void each_key(const Attention &a, const void *cache, F f,
                                             Policy... policy) const
    {
        if (a.heads.page_size >= 8) {
            const uint4 *from = find<HEAD>(a, cache, page, first) + threadIdx.x % 8;
#pragma unroll
            for (int i = 0; i < 8; i++)
                f(i, from + i * (HEAD / 8), policy...);
            return;
        }
        /* No policy, as the counter would be a uniform part of the address: see copy_async(). */
#pragma unroll 1
        for (int i = 0; i < 8; i++)
            f(i, find<HEAD>(a, cache, page_of(a, i), first + i) + threadIdx.x % 8);
    }

    __device__ __forceinline__ int page_of(const Attention &a, int i) const
    {
        return valid >> i & 1 ? pages[(first + i) >> a.page_shift] : 0;
    }

    __device__ __forceinline__ int within_page(const Attention &a, int key) const
    {
        return (kv_head << a.page_shift) + (key & (a.heads.page_size - 1));
    }

    template <int HEAD>
    __device__ __forceinline__ const uint4 *find(const Attention &a, const void *cache, int in_page,
                                                 int key) const
    {
        return &half8(cache, in_page * a.page_words + within_page(a, key) * HEAD);
    }

    __device__ __forceinline__ const uint32_t *find_scales(const Attention &a) const
    {
        const int i = threadIdx.x % 8, in_page = a.heads.page_size >= 8 ? page : page_of(a, i);

        return static_cast<const uint32_t *>(a.cache.scales) +
               in_page * (a.cache.scale_stride >> 1) + within_page(a, first + i);
    }
};

} // namespace lks
