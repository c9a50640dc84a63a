/* The arithmetic of attention, which decode and the prefill kernels share, and their plan.
 *
 * Keys are cut into spans of 128 at absolute positions. For one query row, with c = scale·log2(e),
 * each span is a softmax of its own:
 *
 *     s = q·k, -inf for a key it cannot see      tensor cores, ascending steps of 16 elements
 *     m = max(s)·c        p = 2^fma(s, c, -m)
 *     l = sum(p)                                 see exponentiate() and span_sum()
 *     o = round(p)·v                             tensor cores from 0, steps of 16 ascending keys
 *
 * and the spans fold left to right, from (M, L, O) = (-inf, 0, 0):
 *
 *     M' = max(M, m)      keep = 2^(M - M')      add = 2^(m - M')
 *     L' = fma(l, add, L·keep)                   O' = fma(o, add, O·keep)
 *
 * A sink comes last, as a span with m = sink·log2(e), l = 1 and o = 0. That fold is made at M's
 * scale, where it is just L' = L + 2^(m - M), and an overflow gives the right limit of zero.
 *
 * The output is round(O·(1/L)). No span needs anything from another, so decode can run them on
 * different blocks and prefill in turn. A span that is wholly masked has keep = 1 and add = 0,
 * which leaves the state's bits alone. Keys and values that may be stale, past kv_len or behind
 * the window, are loaded as zeros.
 *
 * The query heads that share a KV head are packed together: row r of a sequence is its token
 * r / group and head r % group of the group. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks
{

constexpr float LOG2_E = 1.44269504f;
constexpr int SPAN = 128;
constexpr int DECODE_ROWS = 16;       /* the most in a decode tile */
constexpr int MOST_DECODE_BLOCKS = 4; /* on a multiprocessor */
constexpr int PREFILL_ROWS = 128;     /* in a prefill tile */

struct alignas(16) Sequence {
    int q_start, q_len, kv_len, page_start;
};

/* Decode splits the keys (split-KV). Its work is a list of KV tiles: for each decode tile and KV
 * head, each span that is seen. A decode tile is a sequence's few rows, or some of them with the
 * keys up to the last. */
struct DecodeTile {
    Sequence seq;
    int spans;       /* for each head; a head that sees fewer ends with empty ones */
    int first_state; /* in Plan::states; -1 if there was no room, so that it may not be cut */
    int64_t first_kv_tile;
    int shared_spans; /* before those; the prefix pass folds them */
    int first_token;  /* in Plan::prefix_tokens, if there are any */
};

/* One block's equal part of that list: where it starts, and how many KV tiles it has. */
struct WorkItem {
    int decode_tile, head, index, kv_tiles;
    int skip; /* the head's spans before this one, with those that its mask hides */
};

/* A head that several work items share, and that so is left as `count` states for each of its rows.
 */
struct Merge {
    Sequence seq;
    int head, first_state, count;
};

struct PrefillTile {
    Sequence seq;
    int first_row; /* the others follow at Attention::row_step */
};

/* What a sequence shares with others: see shared_prefix.cu. */
struct Prefix {
    int leader, spans; /* the first sequence that has it, and its length, which may be 0 */
    int q_len, first_token;

    struct Group {
        int first; /* sequence */
        int tokens,
            before; /* of the whole group, or 0 if it is too small; before this sequence's */
        int start;  /* in Plan::prefix_tokens, or -1; only the first sequence has it */
    } group;
};

/* The parts of the workspace. */
struct Plan {
    int n_items, n_states;
    WorkItem *items;
    DecodeTile *decode_tiles;
    int *seen_spans; /* for each sequence, under a block-sparse mask */
    int *n_merges, *n_prefill_tiles;
    Merge *merges;
    int *merge_of; /* [rows][kv_heads]: a place in `merges`, or -1 */
    PrefillTile *prefill_tiles;
    float *states; /* [n_states][head_dim + 4]: o, m, l. By decode tile, KV head, span and row */

    int max_prefix_tokens;
    Prefix *prefixes; /* for each sequence */
    int *n_prefix_tiles;
    PrefillTile *prefix_tiles; /* whose sequences are runs of prefix_tokens */
    int *prefix_tokens;        /* rows of q, by group */
    float *prefix_states;      /* [max_prefix_tokens][q_heads][head_dim + 4] */
};

struct Attention {
    Plan plan;
    lks_heads heads;
    lks_mask mask;
    int decode_tokens; /* a sequence with at most this many goes to decode */
    int row_step; /* in a prefill tile: 1, or the group's size if its heads see different blocks */
    bool shares;  /* the plan looks for shared prefixes */
    bool prefix_pass; /* this launch of prefill runs their tiles */
    int page_shift, q_stride;
    float scale, exponent; /* the latter is c */
    const float *slopes, *sinks;
    const int32_t *pages;
    const void *q;
    lks_kv_cache cache;
    int64_t page_words; /* its page_stride, in units of 16 bits */
    void *out;

    /* Causal, and nothing else. */
    bool plain() const
    {
        return !mask.window && !mask.block && !slopes && !prefix_pass;
    }

    __device__ __forceinline__ float2 *prefix_state(int token, int head) const
    {
        return reinterpret_cast<float2 *>(
            plan.prefix_states + (int64_t(token) * heads.q_heads + head) * (heads.head_dim + 4));
    }
};

/* The blocks of decode that the GPU holds at once. */
int resident_decode_blocks(Device &d, int head_dim, bool fp8);

void attend_decode(Device &d, lks_dtype dtype, const Attention &a);
void merge_states(Device &d, const lks_attention_batch &batch, const Attention &a);
void merge_states_to_fp8(Device &d, const lks_attention_batch &batch, const Attention &a,
                         const lks_attention_fp8 &to);
void attend_prefill(Device &d, lks_dtype dtype, const Attention &a, int blocks);
void attend_prefill_hopper(Device &d, lks_dtype dtype, const Attention &a, int blocks);
void attend_prefill_hopper_wide(Device &d, lks_dtype dtype, const Attention &a, int blocks);

inline bool has_hopper_prefill(int head_dim)
{
    return head_dim % 64 == 0;
}

/* Registers hold 256 columns of a prefill tile's output. A wider head is cut into slices, and each
 * of them works out all of the scores. */
__host__ __device__ constexpr int slices_of(int head_dim)
{
    return LKS_CEIL_DIV(head_dim, 256);
}

/* Calls f with the head size as a type. */
template <int... SIZES, class F>
bool with_size(int size, F f)
{
    return ((size == SIZES && (f(std::integral_constant<int, SIZES>()), true)) || ...);
}

template <class F>
bool with_head_size(int size, F f)
{
    return with_size<64, 80, 96, 128, 256, 512>(size, f);
}

__device__ __forceinline__ int oldest_key(const lks_mask &m, int position)
{
    return m.window ? max(position - m.window + 1, 0) : 0;
}

/* A packed row of a sequence, for one KV head. */
struct Query {
    int token, head, position;
    bool valid; /* the token exists, and this rank has the head */

    __device__ __forceinline__ Query(const Attention &a, const Sequence &seq, int kv_head, int row)
    {
        const int i = row / a.heads.group;

        token = seq.q_start + i;
        head = (kv_head - i) * a.heads.group + row - a.heads.phase;
        position = seq.kv_len - seq.q_len + i;
        valid = i < seq.q_len && head >= 0 && head < a.heads.q_heads;
    }

    __device__ __forceinline__ const uint16_t *q(const Attention &a) const
    {
        return static_cast<const uint16_t *>(a.q) + int64_t(token) * a.q_stride +
               head * a.heads.head_dim;
    }

    __device__ __forceinline__ uint16_t *out(const Attention &a) const
    {
        return static_cast<uint16_t *>(a.out) +
               (int64_t(token) * a.heads.q_heads + head) * a.heads.head_dim;
    }
};

/* The functions below work on accumulators (see ptx.cuh), so each thread has two rows. */

template <int N>
__device__ __forceinline__ float row_max(const float (&s)[N], int row)
{
    float even = s[2 * row], odd = s[2 * row + 1];

#pragma unroll
    for (int i = 4 + 2 * row; i < N; i += 4) {
        even = fmaxf(even, s[i]);
        odd = fmaxf(odd, s[i + 1]);
    }
    even = fmaxf(even, odd);
    /* Three shuffles side by side are sooner done than two in turn. */
    return fmaxf(fmaxf(even, __shfl_xor_sync(ALL_LANES, even, 1)),
                 fmaxf(__shfl_xor_sync(ALL_LANES, even, 2), __shfl_xor_sync(ALL_LANES, even, 3)));
}

/* Subtracting this in place of m keeps -inf - -inf out of a masked span. */
__device__ __forceinline__ float finite(float m)
{
    return m == -INFINITY ? 0 : m;
}

/* One row of a quarter of a span: s[0..16) becomes the A operands p[0..8). Returns the sum of this
 * thread's eight p, taken in ascending order. */
template <class T>
__device__ __forceinline__ float exponentiate(const float *s, int row, float c, float m,
                                              uint32_t *p)
{
    float sum = 0;

#pragma unroll
    for (int i = row; i < 8; i += 2) {
        const float even = exp2_fast(fmaf(s[2 * i], c, -finite(m)));
        const float odd = exp2_fast(fmaf(s[2 * i + 1], c, -finite(m)));

        sum = (i == row ? even : sum + even) + odd;
        p[i] = pack<T>(even, odd);
    }
    return sum;
}

/* l, from a thread's four quarters and then the row's four threads. */
__device__ __forceinline__ float span_sum(const float (&quarter)[4])
{
    float l = (quarter[0] + quarter[1]) + (quarter[2] + quarter[3]);

    l += __shfl_xor_sync(ALL_LANES, l, 1);
    return l + __shfl_xor_sync(ALL_LANES, l, 2);
}

struct Fold {
    float keep, add;

    static __device__ __forceinline__ Fold of(float total_m, float span_m)
    {
        const float most = finite(fmaxf(total_m, span_m));

        return {exp2_fast(total_m - most), exp2_fast(span_m - most)};
    }

    __device__ __forceinline__ float operator()(float total, float span) const
    {
        return fmaf(span, add, total * keep);
    }
};

struct RowState {
    float m = -INFINITY, l = 0;

    /* Takes in a span, and returns how to take in its o. */
    __device__ __forceinline__ Fold fold(RowState span)
    {
        const Fold f = Fold::of(m, span.m);

        m = fmaxf(m, span.m);
        l = f(l, span.l);
        return f;
    }

    /* 1/L, once all of the row's spans are in. A sink of -inf is none. */
    __device__ __forceinline__ float inverse(float sink) const
    {
        return 1.0f / (sink == -INFINITY ? l : l + exp2_fast(fmaf(sink, LOG2_E, -m)));
    }

    __device__ __forceinline__ float inverse(const Attention &a, const Query &row) const
    {
        return inverse(a.sinks && row.valid ? a.sinks[row.head] : -INFINITY);
    }
};

/* Writes one row of the 16 columns in o[0..8). Neighbours swap halves, so that the row's four
 * threads write one whole sector. All lanes must call it. */
template <class T>
__device__ __forceinline__ void store_output(uint16_t *out, bool valid, const float *o, int row,
                                             float inverse)
{
    const uint32_t left = pack<T>(o[2 * row] * inverse, o[2 * row + 1] * inverse);
    const uint32_t right = pack<T>(o[2 * row + 4] * inverse, o[2 * row + 5] * inverse);
    const bool odd = threadIdx.x % 2;
    const uint32_t other = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);

    if (valid)
        *reinterpret_cast<uint2 *>(out + 8 * odd + threadIdx.x % 4 / 2 * 4) =
            odd ? uint2{other, right} : uint2{left, other};
}

} // namespace lks
