/* What a warp does in prefill between its GEMMs: it owns 16 rows of a tile, and walks the
 * spans in turn. See attention.cuh for the maths and the order. */
#pragma once

#include "kernels/cuda/attention/keys.cuh"
#include "kernels/cuda/attention/mask.cuh"

namespace lks
{

/* The columns of O that a block has: see slices_of(). */
template <int D>
constexpr int SLICE = D / slices_of(D);

struct PrefillItem {
    PrefillTile tile;
    int kv_head;
    int column; /* where its slice starts */
};

template <int D>
__device__ __forceinline__ int count_items(const Attention &a)
{
    return *a.plan.n_prefill_tiles * a.heads.kv_heads * slices_of(D);
}

/* Calls f(item) for this block's share. A sequence's tiles are listed longest first, and the blocks
 * take them back and forth, which evens out their loads. */
template <int D, class F>
__device__ __forceinline__ void each_prefill_item(const Attention &a, F f)
{
    const int items = count_items<D>(a), blocks = gridDim.x;

    for (int first = 0, forth = 1; first < items; first += blocks, forth ^= 1) {
        const int item = first + (forth ? blockIdx.x : blocks - 1 - blockIdx.x);
        const int head = item / slices_of(D);

        if (item < items)
            f({a.plan.prefill_tiles[head / a.heads.kv_heads], head % a.heads.kv_heads,
               item % slices_of(D) * SLICE<D>});
    }
}

/* A block with no item leaves at once, to make room for the next kernel. The first stays, to keep
 * the order of launches. */
template <int D>
__device__ __forceinline__ bool is_idle(const Attention &a)
{
    return blockIdx.x > 0 && blockIdx.x >= count_items<D>(a);
}

__device__ __forceinline__ Viewers viewers_of(const Attention &a, const PrefillItem &item)
{
    return Viewers(a, item.tile.seq, item.kv_head, item.tile.first_row, PREFILL_ROWS, a.row_step);
}

/* In the prefix pass every row sees all of the tile's keys, as if it stood at the last. */
__device__ __forceinline__ SpanWalk spans_of(const Attention &a, const PrefillItem &item)
{
    Viewers viewers = viewers_of(a, item);

    if (a.prefix_pass)
        viewers.first_position = viewers.last_position = item.tile.seq.kv_len - 1;
    return SpanWalk(a.mask, viewers);
}

/* What an item reads of a span, in turn: each part of K, and then its slice's parts of V. */
template <int D>
struct Stages {
    static constexpr int K = D / PART<D>, ALL = K + SLICE<D> / PART<D>;

    template <bool FP8>
    static __device__ __forceinline__ void load(const Attention &a, const PrefillItem &item,
                                                const Keys &keys, int stage, SpanTile<PART<D>> to)
    {
        const void *cache = stage < K ? a.cache.k : a.cache.v;
        const int part = K == 1 ? 0 : stage < K ? stage : stage - K + item.column / PART<D>;

        if constexpr (FP8)
            keys.load_codes<D>(a, cache, part, to);
        else
            keys.load<D>(a, cache, part, to);
    }
};

template <class T, int D, bool PLAIN>
struct PrefillRows {
    const uint32_t *queries[2]; /* NULL for an invalid row */
    uint32_t q[PART<D> / 4];    /* A operands, four for each 16 elements */
    float o[SLICE<D> / 2];
    RowState state[2];
    RowMasks<PLAIN> masks;

    static __device__ __forceinline__ int in_tile(int row)
    {
        return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;
    }

    static __device__ __forceinline__ Query query(const Attention &a, const PrefillItem &item,
                                                  int row)
    {
        return Query(a, item.tile.seq, item.kv_head,
                     item.tile.first_row + in_tile(row) * a.row_step);
    }

    __device__ __forceinline__ PrefillRows(const Attention &a, const PrefillItem &item) : o{}
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            Query mine = query(a, item, row);

            if (!PLAIN && a.prefix_pass) {
                mine.token = mine.valid ? a.plan.prefix_tokens[mine.token] : 0;
                mine.position = item.tile.seq.kv_len - 1;
            }
            queries[row] = mine.valid ? reinterpret_cast<const uint32_t *>(mine.q(a)) : nullptr;
            masks.set(a, row, mine);
        }
    }

    __device__ __forceinline__ void load_queries(int part)
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const int first = part * PART<D> / 2 + threadIdx.x % 4;

#pragma unroll
            for (int i = 0; i < PART<D> / 8; i++)
                q[2 * i + row] = queries[row] ? queries[row][first + 4 * i] : 0;
        }
    }

    /* Starts to copy the warp's rows to shared memory, whole. */
    __device__ __forceinline__ void copy_queries(SwizzledTile<PREFILL_ROWS, D> to) const
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
#pragma unroll 4
            for (int chunk = threadIdx.x % 4; chunk < D / 8; chunk += 4)
                copy_async(to.at(in_tile(row), chunk), queries[row] + 4 * chunk, queries[row]);
        }
    }

    /* Masks the scores of a span, or of the only half of one that is seen, and sets its m. A hidden
     * half would add zeros to l, in whichever place. */
    template <int N>
    __device__ __forceinline__ void find_maxima(const Attention &a, int first_key, float (&s)[N],
                                                float (&m)[2]) const
    {
        masks.apply(a, first_key, s);
#pragma unroll
        for (int row = 0; row < 2; row++)
            m[row] = row_max(s, row) * a.exponent;
    }

    /* Turns such scores into p, and says how their o is to be folded. */
    template <int N>
    __device__ __forceinline__ void softmax(const Attention &a, int first_key, float (&s)[N],
                                            uint32_t (&p)[N / 2], Fold (&folds)[2])
    {
        float m[2], quarters[2][4] = {};

        find_maxima(a, first_key, s, m);
#pragma unroll
        for (int i = 0; i < N / 16; i++)
#pragma unroll
            for (int row = 0; row < 2; row++)
                quarters[row][i] = exponentiate<T>(s + 16 * i, row, a.exponent, m[row], p + 8 * i);
#pragma unroll
        for (int row = 0; row < 2; row++)
            folds[row] = state[row].fold({m[row], span_sum(quarters[row])});
    }

    /* Folds in the columns from `first` on of a span's o. */
    template <int N>
    __device__ __forceinline__ void fold(const Fold (&folds)[2], int first, const float (&part)[N])
    {
#pragma unroll
        for (int i = 0; i < N; i++)
            o[first / 2 + i] = folds[i % 4 / 2](o[first / 2 + i], part[i]);
    }

    __device__ __forceinline__ void store(const Attention &a, const PrefillItem &item) const
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const Query mine = query(a, item, row);
            const float inverse = state[row].inverse(a, mine);

            if (!PLAIN && a.prefix_pass) {
                if (mine.valid)
                    save(a.prefix_state(mine.token, mine.head), item.column, row);
                continue;
            }
            uint16_t *out = mine.out(a) + item.column;
#pragma unroll
            for (int c = 0; c < SLICE<D>; c += 16)
                store_output<T>(out + c, mine.valid, o + c / 2, row, inverse);
        }
    }

  private:
    __device__ __forceinline__ void save(float2 *to, int column, int row) const
    {
#pragma unroll
        for (int c = 0; c < SLICE<D>; c += 8)
            to[(column + c) / 2 + threadIdx.x % 4] = {o[c / 2 + 2 * row], o[c / 2 + 2 * row + 1]};
        if (column == 0 && threadIdx.x % 4 == 0)
            to[D / 2] = {state[row].m, state[row].l};
    }
};

} // namespace lks
