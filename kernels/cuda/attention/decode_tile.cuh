/* What a block of decode does with one KV tile in shared memory. See decode.cuh. */
#pragma once

#include "kernels/cuda/attention/keys.cuh"
#include "kernels/cuda/attention/mask.cuh"

namespace lks
{

constexpr int DECODE_THREADS = SPAN, DECODE_WARPS = DECODE_THREADS / 32;

/* What a kernel can read. */
enum Cache {
    PLAIN_CACHE,
    FP8_CACHE, /* codes stay as they are in shared memory, and a lane decodes its own B operands */
    EITHER_CACHE, /* codes are expanded in shared memory, as in prefill */
};

/* 16 rows in shared memory that are an odd number of chunks apart, for ldmatrix. */
template <int COLUMNS>
struct Padded {
    static constexpr int PITCH = 2 * COLUMNS + 16;
    uint32_t start;

    __device__ __forceinline__ uint32_t operator()(int row, int chunk) const
    {
        return start + row * PITCH + 16 * chunk;
    }

    /* This lane's address for the A operand at `column`. */
    __device__ __forceinline__ uint32_t operand(int column) const
    {
        return (*this)(threadIdx.x % 16, column / 8 + threadIdx.x / 16 % 2);
    }
};

/* A thread has two of the 16 rows. */
__device__ __forceinline__ int row_of(int half)
{
    return threadIdx.x % 32 / 4 + 8 * half;
}

/* Most tiles have no more than eight rows, and skip each thread's second row. */
struct Halves {
    bool both;

    template <class F>
    __device__ __forceinline__ void each(F f) const
    {
        f(0);
        if (both)
            f(1);
    }
};

/* A thread's share of COLUMNS columns of o. Its warp has every fourth block of 16 of them.
 * Within a block it has the accumulator's columns, or in FP8 the four from 4t on. */
template <int COLUMNS, bool FP8>
struct Columns {
    static constexpr int WIDTH = COLUMNS, BLOCKS = LKS_CEIL_DIV(COLUMNS / 16, DECODE_WARPS);

    float o[BLOCKS][8] = {};

    template <class F>
    static __device__ __forceinline__ void each_block(F f)
    {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            const int column = 16 * (i * DECODE_WARPS + threadIdx.x / 32);

            if (COLUMNS % (16 * DECODE_WARPS) == 0 || column < COLUMNS)
                f(i, column);
        }
    }

    /* These four take one of the thread's rows. */

    __device__ __forceinline__ void fold(int half, Fold fold, const Columns &span)
    {
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            if (i % 4 / 2 == half)
                o[i / 8][i % 8] = fold(o[i / 8][i % 8], span.o[i / 8][i % 8]);
    }

    __device__ __forceinline__ void save(int half, float2 *to) const
    {
        each_block([&](int i, int column) {
            const float *x = o[i] + 2 * half;

            to[pair_at(column, 0)] = {x[0], x[FP8 ? 4 : 1]};
            to[pair_at(column, 1)] = {x[FP8 ? 1 : 4], x[5]};
        });
    }

    __device__ __forceinline__ void load(int half, const float2 *from)
    {
        each_block([&](int i, int column) {
            const float2 left = from[pair_at(column, 0)], right = from[pair_at(column, 1)];
            float *x = o[i] + 2 * half;

            x[0] = left.x, x[FP8 ? 4 : 1] = left.y;
            x[FP8 ? 1 : 4] = right.x, x[5] = right.y;
        });
    }

    /* All lanes must call it. */
    template <class T>
    __device__ __forceinline__ void store(int half, uint16_t *out, bool valid, float inverse) const
    {
        each_block([&](int i, int column) {
            const float *x = o[i] + 2 * half;

            if constexpr (!FP8)
                store_output<T>(out + column, valid, o[i], half, inverse);
            else if (valid)
                *reinterpret_cast<uint2 *>(out + 2 * pair_at(column, 0)) = {
                    pack<T>(x[0] * inverse, x[4] * inverse),
                    pack<T>(x[1] * inverse, x[5] * inverse)};
        });
    }

  private:
    /* Where the thread's first or second pair of columns in a block lies, counted in pairs. */
    static __device__ __forceinline__ int pair_at(int column, int second)
    {
        return column / 2 + (FP8 ? threadIdx.x % 4 * 2 + second : threadIdx.x % 4 + 4 * second);
    }
};

/* A block's shared memory. The parts of a span's K and then of its V take turns in two tiles. */
template <class T, int D, Cache CACHE>
struct DecodeBlock {
    static constexpr bool FP8 = CACHE == FP8_CACHE;
    /* Hopper has room for wider parts, and memory delivers long runs of a row faster. */
    static constexpr int WIDTH = CACHE == EITHER_CACHE ? PART<D> : LKS_MIN(D, 256);
    static constexpr int PARTS = D / WIDTH, HEAD = FP8 ? D / 2 : D;
    using Tile = SpanTile<HEAD / PARTS>;
    using Part = Columns<WIDTH, FP8>;

    char tiles[2][Tile::BYTES];
    char q[DECODE_ROWS * Padded<D>::PITCH], p[DECODE_ROWS * Padded<SPAN>::PITCH];
    float4 most[DECODE_ROWS]; /* from each warp */
    float4 sums[2][32];       /* for each row of each lane, from each warp */
    /* Each token's two, for K and again for V, as those are not loaded together. */
    uint32_t scales[2][CACHE == PLAIN_CACHE ? 2 : SPAN];

    static __device__ __forceinline__ bool expands(const Attention &a)
    {
        return CACHE == EITHER_CACHE && a.cache.scales;
    }

    /* Of a key's 16 FP8 codes, ldmatrix gives lane 4g + t those from 4t on, where an operand has
     * 2t, 2t + 1, 2t + 8 and 2t + 9. So in FP8 the queries take that order too. Hopper's tensor
     * cores add 16 products at once, and their order changes no bit. */
    __device__ __forceinline__ void load_queries(const Attention &a, const Sequence &seq, int head)
    {
        const Padded<D> to = {shared_address(q)};
        const int row = threadIdx.x / 8;
        const Query mine(a, seq, head, row);
        const int i = threadIdx.x % 8;

        if constexpr (FP8) {
#pragma unroll
            for (int column = 0; column < D; column += 16)
                copy_word_async(to(row, column / 8 + i % 2) + i / 2 * 4, mine.q(a) + column + 2 * i,
                                mine.valid);
        } else {
            for (int chunk = i; chunk < D / 8; chunk += 8)
                copy_async(to(row, chunk), mine.q(a) + 8 * chunk, mine.valid);
        }
    }

    /* Rows 8 to 15 of p, which small tiles multiply but never write. Their results are dropped, and
     * zeros draw the least power. */
    __device__ __forceinline__ void clear_weights()
    {
        for (int i = threadIdx.x; i < sizeof p / 2 / sizeof(uint4); i += DECODE_THREADS)
            reinterpret_cast<uint4 *>(p + sizeof p / 2)[i] = {};
    }

    __device__ __forceinline__ void prefetch(const Attention &a, const Keys &keys) const
    {
        if (!expands(a)) {
            keys.prefetch<HEAD>(a, a.cache.k);
            keys.prefetch<HEAD>(a, a.cache.v);
        }
    }

    /* The stages of a span are the parts of K, and then those of V. */
    __device__ __forceinline__ void load(const Attention &a, const Keys &keys, int stage,
                                         uint64_t policy)
    {
        const bool values = stage >= PARTS;
        const void *cache = values ? a.cache.v : a.cache.k;

        if (!expands(a))
            keys.load<HEAD>(a, cache, stage % PARTS, tile(stage), policy);
        else if constexpr (CACHE == EITHER_CACHE)
            keys.load_codes<D>(a, cache, stage % PARTS, tile(stage));
        if ((FP8 || expands(a)) && stage % PARTS == 0)
            keys.load_scales(a, scales[values]);
    }

    /* Until the whole block may read a stage. The next one stays on its way. */
    __device__ __forceinline__ void wait(const Attention &a, int stage) const
    {
        wait_for_copies<1>();
        if constexpr (CACHE == EITHER_CACHE)
            if (expands(a))
                Keys::expand<T>(tile(stage), scales[stage >= PARTS][threadIdx.x], stage >= PARTS);
        __syncthreads();
    }

    /* Adds one part's products to the scores of this warp's 32 keys. */
    __device__ __forceinline__ void score(int part, float (&s)[16]) const
    {
        const Padded<D> from = {shared_address(q)};
        const int first_key = threadIdx.x / 32 * 32;
        uint32_t factors[4];

#pragma unroll
        for (int i = 0; FP8 && i < 4; i++) {
            const uint32_t both = scales[0][first_key + 8 * i + row_of(0)];

            factors[i] = pair_scales(both, both, false);
        }
#pragma unroll
        for (int c = 0; c < WIDTH; c += 16) {
            uint32_t queries[4], keys[4];

            load_matrices(queries, from.operand(part * WIDTH + c));
            if constexpr (FP8) {
                load_matrices(keys, tile(part).at(threadIdx.x, c / 16));
#pragma unroll
                for (int i = 0; i < 4; i++)
                    mma<T>(s + 4 * i, queries, decode_pair<T>(keys[i], BYTES_01, factors[i]),
                           decode_pair<T>(keys[i], BYTES_23, factors[i]));
            } else {
#pragma unroll
                for (int key = 0; key < 32; key += 16) {
                    load_matrices(keys, tile(part).across(first_key + key, c));
                    mma_16x16<T>(s + key / 2, queries, keys);
                }
            }
        }
    }

    /* The next three take one of the thread's rows. */

    __device__ __forceinline__ void share_maximum(int half, const float (&s)[16])
    {
        const float mine = row_max(s, half);

        if (threadIdx.x % 4 == 0)
            (&most[row_of(half)].x)[threadIdx.x / 32] = mine;
    }

    /* Shares this warp's p and their sums, and returns the span's m. */
    __device__ __forceinline__ float weigh(const Attention &a, int half, const float (&s)[16])
    {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        const float4 all = most[row_of(half)];
        const float m = fmaxf(fmaxf(all.x, all.y), fmaxf(all.z, all.w)) * a.exponent;
        auto *to = reinterpret_cast<uint32_t *>(p + row_of(half) * Padded<SPAN>::PITCH);
        uint32_t weights[8];

        (&sums[half][lane].x)[warp] = exponentiate<T>(s, half, a.exponent, m, weights);
#pragma unroll
        for (int i = 0; i < 4; i++)
            to[16 * warp + 4 * i + lane % 4] = weights[2 * i + half];
        return m;
    }

    /* The span's l. */
    __device__ __forceinline__ float add_sums(int half) const
    {
        const float4 all = sums[half][threadIdx.x % 32];

        return span_sum({all.x, all.y, all.z, all.w});
    }

    /* One part of the span's o. */
    __device__ __forceinline__ Part gather(int part) const
    {
        const Padded<SPAN> from = {shared_address(p)};

        if constexpr (FP8)
            return gather_codes(from, tile(PARTS + part));
        else
            return gather_plain(from, tile(PARTS + part));
    }

  private:
    __device__ __forceinline__ Tile tile(int stage) const
    {
        return {shared_address(tiles[stage % 2])};
    }

    static __device__ __forceinline__ Part gather_plain(Padded<SPAN> from, Tile v)
    {
        Part span;

#pragma unroll
        for (int key = 0; key < SPAN; key += 16) {
            uint32_t weights[4], values[4];

            load_matrices(weights, from.operand(key));
            Part::each_block([&](int i, int column) {
                load_matrices_transposed(values, v.down(key, column));
                mma_16x16<T>(span.o[i], weights, values);
            });
        }
        return span;
    }

    /* Transposed as 16-bit words, a lane's register has two keys of two neighbouring columns. So
     * one product takes a block's even columns, and another the odd. */
    __device__ __forceinline__ Part gather_codes(Padded<SPAN> from, Tile v) const
    {
        const auto *tokens = reinterpret_cast<const uint2 *>(scales[1]) + threadIdx.x % 4;
        Part span;

#pragma unroll
        for (int key = 0; key < SPAN; key += 32) {
            uint32_t weights[2][4], factors[4], codes[4];

            load_matrices(weights[0], from.operand(key));
            load_matrices(weights[1], from.operand(key + 16));
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const uint2 two = tokens[key / 2 + 4 * j];

                factors[j] = pair_scales(two.x, two.y, true);
            }
            Part::each_block([&](int i, int column) {
                load_matrices_transposed(codes, v.at(threadIdx.x % 32, column / 16) + key * 128);
#pragma unroll
                for (int j = 0; j < 4; j += 2)
                    mma_16x16<T>(span.o[i], weights[j / 2],
                                 {decode_pair<T>(codes[j], BYTES_02, factors[j]),
                                  decode_pair<T>(codes[j + 1], BYTES_02, factors[j + 1]),
                                  decode_pair<T>(codes[j], BYTES_13, factors[j]),
                                  decode_pair<T>(codes[j + 1], BYTES_13, factors[j + 1])});
            });
        }
        return span;
    }
};

} // namespace lks
