/* What the implementations of a GEMM share.
 *
 * Maths:  s[t][i] = sum over a leaf's k of x[t][k] * w[i][k]. A column-parallel GEMM is one leaf.
 * Order:  one FP32 accumulator for each leaf, through the tensor cores in steps of 16 ascending k.
 *         Leaves are rounded and joined as base/tree.h says. mma.sync, wgmma and the cuBLASLt
 *         algorithms that pass the check all give these bits, so the choice among them is free.
 *
 * Our kernels compute the transpose: weights take the tensor cores' fixed dimension, and tokens the
 * one that can be as small as 8. Four warps own 64 weight rows, 16 each. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"

namespace lks
{

template <lks_epilogue EPILOGUE>
constexpr bool GATED = EPILOGUE == LKS_EPILOGUE_SWIGLU || EPILOGUE == LKS_EPILOGUE_GEGELU ||
                       EPILOGUE == LKS_EPILOGUE_GELU_MUL;

/* `count` rows of x and of the output, from `first` on, which all go to one expert. */
struct alignas(8) ExpertTile {
    int first;
    int16_t expert, count;
};

/* Makes a GEMM a grouped one: `w` is a stack, `n` counts one expert's rows, and a list on the
 * device says which tokens each expert takes. It has one leaf.
 *
 * A kernel may load `tokens` rows from any tile's first, which is a multiple of TILE_ALIGNMENT. It
 * lets the next one launch only when the list is complete, so that one may call it `settled`. */
struct Grouping {
    static constexpr int TILE_ALIGNMENT = 4;

    int experts; /* 0 in any other GEMM */
    int tokens;  /* the most in a tile */
    int most_tiles, likely_tiles;
    bool settled; /* the list may be read before pdl_wait() */
    const ExpertTile *tiles;
    const int *n_tiles;

    /* Null, unless the input is rounded to FP8. Row i is then x's row sources[i], if that is one of
     * its `source_rows`: the rounding gathers them. */
    const int32_t *sources;
    int source_rows;

    __device__ __forceinline__ void wait_for_list() const
    {
        if (!settled)
            pdl_wait();
    }

    /* These two go past L1, which may still hold the last layer's list. */
    __device__ __forceinline__ int count() const
    {
        return __ldcg(n_tiles);
    }

    __device__ __forceinline__ ExpertTile tile(int index) const
    {
        const int2 words = __ldcg(reinterpret_cast<const int2 *>(tiles) + index);

        return {words.x, int16_t(words.y), int16_t(words.y >> 16)};
    }
};

/* An expert's last tile is seldom full. In MXFP4 and bfloat16 that would cost most, so Hopper's
 * tiles of LEAST to MOST tokens skip those of their PARTS that have no token. */
struct Narrowing {
    static constexpr int LEAST = 64, MOST = 128, PARTS = 4;
};

struct Gemm {
    lks_dtype dtype;
    lks_epilogue epilogue;
    int rows, n, k;
    const void *x, *w;
    const float *bias;
    float limit;
    void *out, *scratch, *fp8_scratch;
    bool fp8_ready;
    int64_t out_stride;
    int first_leaf, n_leaves, bounds[LKS_LEAVES + 1];
    bool leaves_apart;
    Grouping grouping;

    /* Subtree i joins the leaves [subtree[i], subtree[i + 1]), counted from first_leaf. */
    int n_subtrees, subtree[LKS_LEAVES + 1];

    /* Joins leaves into subtrees of at most `most`, and returns their mask. */
    unsigned join(int most)
    {
        const unsigned mask =
            lks_subtree_mask(first_leaf, first_leaf + n_leaves, leaves_apart ? 1 : most);

        n_subtrees = 0;
        for (int i = 0; i < n_leaves; i++)
            if (mask >> (first_leaf + i) & 1)
                subtree[n_subtrees++] = i;
        subtree[n_subtrees] = n_leaves;
        return mask;
    }

    /* The part that the weight rows [first, first + count) give. */
    Gemm columns(int first, int count) const
    {
        const int first_byte = epilogue == LKS_EPILOGUE_F32 ? 4 * first
                               : lks_is_gated(epilogue)     ? first
                                                            : 2 * first;
        Gemm part = *this;

        part.n = count;
        part.w = static_cast<const uint16_t *>(w) + int64_t(first) * k;
        part.bias = bias ? bias + first : nullptr;
        part.out = static_cast<char *>(out) + first_byte;
        return part;
    }

    __host__ __device__ bool grouped() const
    {
        return grouping.experts > 0;
    }

    /* How many tokens may meet one weight in a block. */
    int most_tokens() const
    {
        return grouped() ? grouping.tokens : rows;
    }

    /* Of all the matrices in `w`. */
    int stack_rows() const
    {
        return grouped() ? grouping.experts * n : n;
    }

    bool activates() const
    {
        return epilogue == LKS_EPILOGUE_GELU || lks_is_gated(epilogue);
    }
};

/* Each returns the mask of the subtrees that it wrote, or 0 if it cannot serve this GEMM. */
unsigned gemm_hopper(Device &d, Gemm p);
unsigned gemm_hopper_quantised(Device &d, const Gemm &p, const lks_matrix &w);
unsigned gemm_hopper_fp8(Device &d, const Gemm &p, const lks_matrix &w);
unsigned gemm_cublaslt(Device &d, const Gemm &p);
unsigned gemm_portable(Device &d, Gemm p, int most_leaves = LKS_LEAVES);
unsigned gemm_quantised(Device &d, const Gemm &p, const lks_matrix &w);

/* Whether a grouped GEMM of `w` has a tile of this width, which is one of the dense kernel's. */
bool takes_tiles_of(const Device &d, const lks_matrix &w, int tokens);

/* Whether Narrowing applies to it. */
bool narrows_tiles(const Device &d, const lks_matrix &w, lks_dtype dtype);

/* `args.w` is a stack, and `args.rows` counts all the rows of x. */
void grouped_gemm(Device &d, const lks_gemm_args &args, const Grouping &grouping);

/* False if some row counts are left to the portable kernel, for want of an algorithm. */
bool tune_cublaslt(Device &d, const Gemm &p);

constexpr int TILE_ROWS = 64; /* of weights, for four warps */
constexpr int TILE_K = 64;

/* A thread's part of the reduction tree, as packed pairs. */
template <class T, int TOKENS>
struct Tree {
    static constexpr int PAIRS = TOKENS / 4;

    uint32_t top[PAIRS]; /* the newest subtree; after the last leaf, the root */

    /* Leaves 0-1 or 4-5, and 0-3, while they wait for their siblings. Wide tiles have no registers
     * for them, and index them at run time so that they live in local memory. */
    struct alignas(16) Waiting {
        uint32_t at[2][PAIRS];
    };

    /* Adds leaf `index` of a subtree of `count`. */
    __device__ __forceinline__ void add(const float (&sums)[2 * PAIRS], int index, int count,
                                        Waiting &waiting)
    {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            const uint32_t leaf = pack<T>(sums[2 * i], sums[2 * i + 1]);

            top[i] = index % 2 ? add_pairs<T>(top[i], leaf) : leaf;
        }
        if (index % 4 == 3)
            join(waiting.at[0]);
        if (index == 7)
            join(waiting.at[1]);
        if (index % 2 == 0 || index == count - 1)
            return;
        if constexpr (TOKENS > 32)
            keep(waiting.at[index / 2 % 2]);
        else if (index == 3)
            keep(waiting.at[1]);
        else
            keep(waiting.at[0]);
    }

  private:
    __device__ __forceinline__ void join(const uint32_t (&left)[PAIRS])
    {
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            top[i] = add_pairs<T>(left[i], top[i]);
    }

    __device__ __forceinline__ void keep(uint32_t (&place)[PAIRS]) const
    {
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            place[i] = top[i];
    }
};

/* x / (1 + e^-y). SiLU has y = x, and GELU's tanh form y = 2·sqrt(2/π)·(x + 0.044715x³). */
__device__ __forceinline__ float gate(float x, float y)
{
    return __fdividef(x, 1.0f + exp2_fast(y * -1.44269504f));
}

__device__ __forceinline__ float gelu(float x)
{
    return gate(x, x * fmaf(x * x, 0.0713548163f, 1.59576912f));
}

__device__ __forceinline__ float gegelu(float a, float b, float limit)
{
    a = a > limit && !isinf(a) ? limit : a;
    b = fabsf(b) > limit && !isinf(b) ? copysignf(limit, b) : b;
    return gate(a, 1.702f * a) * (b + 1);
}

/* Writes eight outputs of one token, from the rounded sums at `sums` of the weight rows from
 * `column` on: eight of them, or for a gated output eight gates and their eight ups. */
template <class T, lks_epilogue EPILOGUE>
__device__ __forceinline__ void finish(const Gemm &p, void *out, int token, int column,
                                       const uint4 *sums, int stack_row = 0)
{
    const auto biased = [&](int run) {
        Float8 u = unpack<T>(sums[run]);

        return p.bias ? u += float8(p.bias, stack_row + column + run * LKS_GATE_RUN) : u;
    };
    uint4 result = sums[0];

    if constexpr (EPILOGUE == LKS_EPILOGUE_GELU) {
        Float8 u = biased(0);
#pragma unroll
        for (float &x : u.at)
            x = gelu(x);
        result = pack<T>(u);
    } else if constexpr (GATED<EPILOGUE>) {
        Float8 u = biased(0);
        const Float8 up = biased(1);
#pragma unroll
        for (int i = 0; i < 8; i++)
            u.at[i] = EPILOGUE == LKS_EPILOGUE_SWIGLU     ? gate(u.at[i], u.at[i]) * up.at[i]
                      : EPILOGUE == LKS_EPILOGUE_GELU_MUL ? gelu(u.at[i]) * up.at[i]
                                                          : gegelu(u.at[i], up.at[i], p.limit);
        result = pack<T>(u);
    }
    half8(out, token * p.out_stride + (GATED<EPILOGUE> ? column / 2 : column)) = result;
}

/* Where four warps' results go. */
struct TileCoord {
    int leaf, column, token, tokens;
    int stack_row = 0; /* where the expert starts in a stack of weights, and of biases */
};

/* Results are transposed through shared memory, this many tokens at a time. */
template <int TOKENS>
constexpr int STAGED_TOKENS = TOKENS < 64 ? TOKENS : 64;
constexpr int STAGED_PITCH = 2 * TILE_ROWS + 16; /* an odd number of chunks: no bank conflicts */
template <int TOKENS>
constexpr int STAGED_BYTES = (STAGED_TOKENS<TOKENS>)*STAGED_PITCH;

/* Finishes the tokens that are staged. Neighbouring threads take neighbouring columns. */
template <class T, lks_epilogue EPILOGUE, int UNROLL>
__device__ __forceinline__ void finish_staged(const Gemm &p, TileCoord at, const char *staging)
{
    constexpr int ACROSS = GATED<EPILOGUE> ? 4 : 8;
    const int thread = threadIdx.x % 128, column = thread % ACROSS * (TILE_ROWS / ACROSS);
    void *out = static_cast<T *>(p.out) + int64_t(at.leaf) * p.rows * p.out_stride;

    if (at.column + column >= p.n)
        return;
#pragma unroll UNROLL
    for (int t = thread / ACROSS; t < at.tokens; t += 128 / ACROSS)
        finish<T, EPILOGUE>(
            p, out, at.token + t, at.column + column,
            reinterpret_cast<const uint4 *>(staging + t * STAGED_PITCH + 2 * column), at.stack_row);
}

/* Called by the four warps together, which own `staging` and the named `barrier`. */
template <class T, int TOKENS>
__device__ __forceinline__ void store_tile(const Gemm &p, TileCoord at,
                                           const uint32_t (&pairs)[TOKENS / 4], char *staging,
                                           int barrier)
{
    constexpr int STEP = STAGED_TOKENS<TOKENS>;
    constexpr bool MANY = TOKENS > 64;
    const uint32_t mine = shared_address(staging) + threadIdx.x % 128 / 32 * 32;

#pragma unroll 1
    for (int first = 0; first < at.tokens; first += STEP) {
        const TileCoord staged = {at.leaf, at.column, at.token + first,
                                  min(STEP, at.tokens - first), at.stack_row};

        sync_named(barrier, 128);
        /* Registers need constant indices, and unrolling the whole loop would bloat the code. */
#pragma unroll
        for (int t = 0; t < TOKENS; t += 8)
            if (t / STEP * STEP == first)
                store_transposed(mine + t % STEP * STAGED_PITCH, STAGED_PITCH, pairs[t / 4],
                                 pairs[t / 4 + 1]);
        sync_named(barrier, 128);
        if (p.epilogue == LKS_EPILOGUE_PLAIN)
            finish_staged<T, LKS_EPILOGUE_PLAIN, MANY ? 4 : 1>(p, staged, staging);
        else if (p.epilogue == LKS_EPILOGUE_SWIGLU)
            finish_staged<T, LKS_EPILOGUE_SWIGLU, MANY ? 2 : 1>(p, staged, staging);
        else if (p.epilogue == LKS_EPILOGUE_GEGELU)
            finish_staged<T, LKS_EPILOGUE_GEGELU, 1>(p, staged, staging);
        else if (p.epilogue == LKS_EPILOGUE_GELU_MUL)
            finish_staged<T, LKS_EPILOGUE_GELU_MUL, 1>(p, staged, staging);
        else
            finish_staged<T, LKS_EPILOGUE_GELU, 1>(p, staged, staging);
    }
}

/* For LKS_EPILOGUE_F32. Eight lanes write one whole sector, so no staging is needed. */
template <int TOKENS>
__device__ __forceinline__ void store_tile(const Gemm &p, TileCoord at,
                                           const float (&sums)[TOKENS / 2])
{
    const int column = at.column + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    const int token = at.token + threadIdx.x % 4 * 2;
    float *out = static_cast<float *>(p.out) + token * p.out_stride + column;

#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
        const int t = i / 4 * 8 + i % 2, c = i % 4 / 2 * 8;

        if (token + t < at.token + at.tokens && column + c < p.n)
            out[t * p.out_stride + c] = sums[i];
    }
}

} // namespace lks
