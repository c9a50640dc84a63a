/* Which keys a query sees (lks_mask), worked out from positions alone: first coarsely, to skip
 * what a whole block of rows cannot see, and then for each score. Skipping changes no bits, since
 * a masked key adds zeros. ALiBi is here too: s = fma(slope / scale, j - p, s). */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

namespace lks
{

constexpr int HALF_SPAN = SPAN / 2;

/* A run of a sequence's packed rows, as the ranges of their positions and heads. */
struct Viewers {
    int first_position, last_position, first_head, last_head;

    /* `count` rows, `step` apart. A step other than 1 is the group's size: the rows of one head. */
    __device__ __forceinline__ Viewers(const Attention &a, const Sequence &seq, int kv_head,
                                       int first_row, int count, int step)
    {
        const Query first(a, seq, kv_head, first_row);
        const Query last(a, seq, kv_head, first_row + (count - 1) * step);
        const int group_start = kv_head * a.heads.group - a.heads.phase;

        first_position = first.position;
        last_position = min(last.position, seq.kv_len - 1);
        first_head = max(step > 1 ? first.head : group_start, 0);
        last_head =
            min(step > 1 ? first.head : group_start + a.heads.group - 1, a.heads.q_heads - 1);
    }

    /* Whether any of them may see one of the 64 keys from `key` on. */
    __device__ __forceinline__ bool see(const lks_mask &m, int key) const
    {
        if (key > last_position || key + HALF_SPAN <= oldest_key(m, first_position))
            return false;
        if (!m.block)
            return true;

        const int first = key / m.block, last = (key + HALF_SPAN - 1) / m.block;
        bool seen = first_position / m.block - last < m.local_blocks;
#pragma unroll 1
        for (int head = first_head; head <= last_head; head++)
            seen |= (last + offset_of(m, head) + 1) % m.stride <= last - first;
        return seen;
    }

    static __device__ __forceinline__ int offset_of(const lks_mask &m, int head)
    {
        return (m.first_head + head) / m.heads_per_offset * m.offset_step;
    }
};

/* A span, and which of its halves are seen: 1 for the first, 2 for the second. */
struct Seen {
    int span;
    unsigned halves;
};

/* Walks the spans that some viewer sees. A warp calls it together, and tests 16 spans at once. */
class SpanWalk
{
  public:
    /* Starts `skip` spans after the oldest key's. */
    __device__ __forceinline__ SpanWalk(const lks_mask &m, const Viewers &v, int skip = 0)
        : viewers(v), base(oldest_key(m, v.first_position) / SPAN + skip - AT_ONCE)
    {
    }

    /* After the last, a span that lies past every viewer, with no halves. */
    __device__ __forceinline__ Seen next(const lks_mask &m)
    {
        while (!pending) {
            if ((base + AT_ONCE) * SPAN > viewers.last_position)
                return {viewers.last_position / SPAN + 1, 0};
            base += AT_ONCE;
            pending = __ballot_sync(ALL_LANES,
                                    viewers.see(m, base * SPAN + threadIdx.x % 32 * HALF_SPAN));
        }
        const int i = (__ffs(pending) - 1) / 2;
        const unsigned halves = pending >> 2 * i & 3;

        pending ^= halves << 2 * i;
        return {base + i, halves};
    }

  private:
    static constexpr int AT_ONCE = 16;

    Viewers viewers;
    int base;
    unsigned pending = 0;
};

/* The two rows that a thread has in an accumulator (see ptx.cuh). PLAIN promises no mask and no
 * slopes, and then only the positions take registers. */
template <bool PLAIN>
struct RowMasks {
    int position[2];
    int local_from[2], residue[2]; /* the first local key; kb % stride of the other blocks seen */
    float slope[2];

    __device__ __forceinline__ void set(const Attention &a, int row, const Query &query)
    {
        const lks_mask &m = a.mask;

        position[row] = query.position;
        local_from[row] = residue[row] = 0;
        slope[row] = !PLAIN && a.slopes && query.valid ? a.slopes[query.head] / a.scale : 0;
        if (!PLAIN && m.block) {
            local_from[row] = max(query.position / m.block - m.local_blocks + 1, 0) * m.block;
            residue[row] = m.stride - 1 - Viewers::offset_of(m, query.head) % m.stride;
        }
    }

    /* To the scores of the 2N keys from `first_key` on. */
    template <int N>
    __device__ __forceinline__ void apply(const Attention &a, int first_key, float (&s)[N]) const
    {
        const int key = first_key + threadIdx.x % 4 * 2;
        const auto behind = [&](int i) { return position[i % 4 / 2] - key - (i / 4 * 8 + i % 2); };
        const unsigned reach = !PLAIN && a.mask.window ? a.mask.window : INT_MAX;

        if (!PLAIN && a.slopes) {
#pragma unroll
            for (int i = 0; i < N; i++)
                s[i] = fmaf(slope[i % 4 / 2], float(-behind(i)), s[i]);
        }
        if (!PLAIN && a.mask.block)
            hide_blocks(a.mask, first_key, s);
        if (__any_sync(ALL_LANES, position[0] < first_key + 2 * N - 1 ||
                                      (!PLAIN && unsigned(position[1] - first_key) >= reach))) {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (PLAIN ? behind(i) < 0 : unsigned(behind(i)) >= reach)
                    s[i] = -INFINITY;
        }
    }

  private:
    /* Sixteen keys lie in one block. */
    template <int N>
    __device__ __forceinline__ void hide_blocks(const lks_mask &m, int first_key,
                                                float (&s)[N]) const
    {
        int within = first_key % m.block, phase = first_key / m.block % m.stride;

#pragma unroll
        for (int first = 0; first < N; first += 8) {
#pragma unroll
            for (int i = first; i < first + 8; i++)
                if (first_key + 2 * first < local_from[i % 4 / 2] && phase != residue[i % 4 / 2])
                    s[i] = -INFINITY;
            within += 16;
            if (within == m.block) {
                within = 0;
                phase = phase + 1 == m.stride ? 0 : phase + 1;
            }
        }
    }
};

} // namespace lks
