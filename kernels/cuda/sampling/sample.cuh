/* What the sampler's two kernels share. kernels/sample.h has the definition.
 *
 * The first reads the logits once and sums up each group of 128 tokens in a few numbers. The second
 * finishes a row from those, and goes back only to the groups that can still matter. Nothing is
 * sorted. */
#pragma once

#include "kernels/cuda/block_reduce.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/noise.h"

namespace lks
{

constexpr int GROUP_TOKENS = 128; /* four for each lane of a warp */

/* A value and a token as one integer, in which a larger value or else a lower id is larger. */
using Ranked = unsigned long long;

__device__ __forceinline__ uint32_t ordered(float x)
{
    const uint32_t bits = __float_as_uint(x + 0.0f); /* -0 and +0 are a tie. */

    return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float from_ordered(uint32_t key)
{
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

__device__ __forceinline__ Ranked ranked(float value, int token)
{
    return Ranked(ordered(value)) << 32 | uint32_t(~token);
}

__device__ __forceinline__ float value_of(Ranked r)
{
    return from_ordered(r >> 32);
}

__device__ __forceinline__ int token_of(Ranked r)
{
    return ~int(r);
}

/* Of a set of tokens, which may be NULL: this token's bit, and those after it in its word. */
__device__ __forceinline__ uint32_t bits_from(const uint32_t *set, unsigned token)
{
    return set ? set[token / 32] >> token % 32 : 0;
}

struct Group {
    float raw_max, raw_sum; /* the sum of exp(z - raw_max) */
    float y_max;
    Ranked best; /* of y + noise, or if greedy of y; all ones if it was not worked out */
};

struct Sampler {
    lks_sample_args args;
    int n_groups;
    Group *groups; /* [rows][n_groups] */
    float *y;      /* [rows][n_groups * GROUP_TOKENS], where the second kernel needs it */

    __device__ __forceinline__ const float *logit(int row, int token) const
    {
        return args.logits + token / args.shard_tokens * args.shard_stride +
               int64_t(row) * args.shard_tokens + token % args.shard_tokens;
    }

    __device__ __forceinline__ float *y_row(int row) const
    {
        return y + int64_t(row) * n_groups * GROUP_TOKENS;
    }

    /* The four logits at `from`, with -inf past the vocabulary and for unused tokens. */
    __device__ __forceinline__ void load_raw(const float *from, int token, float (&z)[4]) const
    {
        const float4 v = *reinterpret_cast<const float4 *>(from);
        const uint32_t past = 0xfu << min(max(args.vocab - token, 0), 4);
        const uint32_t hidden = bits_from(args.unused, token) | past;

#pragma unroll
        for (int i = 0; i < 4; i++)
            z[i] = hidden >> i & 1 ? -INFINITY : (&v.x)[i];
    }
};

/* Both kernels are built with and without REJECTION: the arguments for rejection sampling, which
 * plain decoding then does not pay for. */
inline bool for_rejection(const lks_sample_args &args)
{
    return args.purpose != LKS_NOISE_SAMPLE || args.probs || args.n_given;
}

/* Where a row's noise comes from. */
struct Noise {
    const lks_seq &seq;
    int position;
    uint32_t purpose;
};

template <bool REJECTION>
__device__ __forceinline__ Noise noise_of(const Sampler &s, const lks_seq &seq, int position)
{
    return {seq, position, REJECTION ? s.args.purpose : uint32_t(LKS_NOISE_SAMPLE)};
}

/* The best y + noise among the four tokens from `token` on for which `allowed` holds, or 0. */
template <class Allowed>
__device__ __forceinline__ Ranked draw_four(Noise noise, int token, const float (&y)[4],
                                            Allowed allowed)
{
    const lks_seq &seq = noise.seq;
    const lks_bits bits = lks_noise(seq.seed_low, seq.seed_high, seq.choice, noise.position,
                                    token / 4, noise.purpose);
    Ranked best = 0;

#pragma unroll
    for (int i = 0; i < 4; i++)
        if (allowed(y[i], token + i))
            best = max(best, ranked(y[i] + lks_gumbel(bits.word[i]), token + i));
    return best;
}

void summarize_groups(Device &d, const Sampler &s);

} // namespace lks
