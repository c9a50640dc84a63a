/* What a warp does in prefill between its GEMMs: it owns 16 rows of a tile, and walks the
 * spans in turn. See attention.cuh for the maths and the order. */
#pragma once

#include "kernels/cuda/attention/mask.cuh"

namespace lks
{

/* Calls f(tile, kv_head) for this block's share. A sequence's tiles are listed longest first, and
 * the blocks take them back and forth, which evens out their loads. */
template <class F>
__device__ __forceinline__ void each_prefill_tile(const Attention &a, F f)
{
    const int items = *a.plan.n_prefill_tiles * a.heads.kv_heads, blocks = gridDim.x;

    for (int first = 0, forth = 1; first < items; first += blocks, forth ^= 1) {
        const int item = first + (forth ? blockIdx.x : blocks - 1 - blockIdx.x);

        if (item < items)
            f(a.plan.prefill_tiles[item / a.heads.kv_heads], item % a.heads.kv_heads);
    }
}

/* A block with no tile leaves at once, to make room for the next kernel. The first stays, to keep
 * the order of launches. */
__device__ __forceinline__ bool is_idle(const Attention &a)
{
    return blockIdx.x > 0 && blockIdx.x >= *a.plan.n_prefill_tiles * a.heads.kv_heads;
}

/* In the prefix pass every row sees all of the tile's keys, as if it stood at the last. */
__device__ __forceinline__ SpanWalk spans_of(const Attention &a, const PrefillTile &tile,
                                             int kv_head)
{
    Viewers viewers(a, tile.seq, kv_head, tile.first_row, PREFILL_ROWS, a.row_step);

    if (a.prefix_pass)
        viewers.first_position = viewers.last_position = tile.seq.kv_len - 1;
    return SpanWalk(a.mask, viewers);
}

template <class T, int D, bool PLAIN>
struct PrefillRows {
    uint32_t q[D / 4]; /* A operands, four for each 16 elements */
    float o[D / 2];
    RowState state[2];
    RowMasks<PLAIN> masks;

    static __device__ __forceinline__ Query query(const Attention &a, const PrefillTile &tile,
                                                  int kv_head, int row)
    {
        const int in_tile = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row;

        return Query(a, tile.seq, kv_head, tile.first_row + in_tile * a.row_step);
    }

    __device__ __forceinline__ PrefillRows(const Attention &a, const PrefillTile &tile, int kv_head)
        : o{}
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            Query mine = query(a, tile, kv_head, row);

            if (!PLAIN && a.prefix_pass) {
                mine.token = mine.valid ? a.plan.prefix_tokens[mine.token] : 0;
                mine.position = tile.seq.kv_len - 1;
            }
            const auto *from = reinterpret_cast<const uint32_t *>(mine.q(a)) + threadIdx.x % 4;

            masks.set(a, row, mine);
#pragma unroll
            for (int i = 0; i < D / 8; i++)
                q[2 * i + row] = mine.valid ? from[4 * i] : 0;
        }
    }

    /* Turns the scores of a span, or of the only half of one that is seen, into p, and says how its
     * o is to be folded. A hidden half would add zeros to l, in whichever place. */
    template <int N>
    __device__ __forceinline__ void softmax(const Attention &a, int first_key, float (&s)[N],
                                            uint32_t (&p)[N / 2], Fold (&folds)[2])
    {
        masks.apply(a, first_key, s);

        const float m[2] = {row_max(s, 0) * a.exponent, row_max(s, 1) * a.exponent};
        float quarters[2][4] = {};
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

    __device__ __forceinline__ void store(const Attention &a, const PrefillTile &tile,
                                          int kv_head) const
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const Query mine = query(a, tile, kv_head, row);
            const float inverse = state[row].inverse(a, mine);

            if (!PLAIN && a.prefix_pass) {
                if (mine.valid)
                    save(a.prefix_state(mine.token, mine.head), row);
                continue;
            }
#pragma unroll
            for (int c = 0; c < D; c += 16)
                store_output<T>(mine.valid ? mine.out(a) + c : nullptr, o + c / 2, row, inverse);
        }
    }

  private:
    __device__ __forceinline__ void save(float2 *to, int row) const
    {
#pragma unroll
        for (int c = 0; c < D; c += 8)
            to[c / 2 + threadIdx.x % 4] = {o[c / 2 + 2 * row], o[c / 2 + 2 * row + 1]};
        if (threadIdx.x % 4 == 0)
            to[D / 2] = {state[row].m, state[row].l};
    }
};

} // namespace lks
