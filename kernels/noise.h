/* Sampling noise as a pure function of where it is used, so there is no generator state to lose.
 * Shared by both back ends. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "base/macros.h"

/* Rejection sampling is exact only if its three draws are independent. */
enum { LKS_NOISE_SAMPLE, LKS_NOISE_DRAFT, LKS_NOISE_ACCEPT, LKS_NOISE_RECOVER };

typedef struct {
    uint32_t word[4];
} lks_bits;

/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), with the seed as its key and
 * (group, position, choice, purpose) as its counter. */
LKS_ANY_DEVICE lks_bits lks_noise(uint32_t seed_low, uint32_t seed_high, uint32_t choice,
                                  uint32_t position, uint32_t group, uint32_t purpose)
{
    lks_bits c = {{group, position, choice, purpose}};

    for (int round = 0; round < 10; round++) {
        const uint64_t a = (uint64_t)0xD2511F53U * c.word[0], b = (uint64_t)0xCD9E8D57U * c.word[2];

        c.word[0] = (uint32_t)(b >> 32) ^ c.word[1] ^ seed_low;
        c.word[1] = (uint32_t)b;
        c.word[2] = (uint32_t)(a >> 32) ^ c.word[3] ^ seed_high;
        c.word[3] = (uint32_t)a;
        seed_low += 0x9E3779B9U;
        seed_high += 0xBB67AE85U;
    }
    return c;
}

/* In (0, 1). */
LKS_ANY_DEVICE float lks_uniform(uint32_t bits)
{
    return ((float)(bits >> 9) + 0.5f) * 0x1p-23f;
}

/* In [0, 1), for a draw from cumulative sums. With a float's steps, most tokens of a large
 * vocabulary could never be drawn. */
LKS_ANY_DEVICE double lks_fine_uniform(lks_bits bits)
{
    return (double)((uint64_t)bits.word[0] << 21 | bits.word[1] >> 11) * 0x1p-53;
}

/* -log(-log(1 - u)) for a uniform u in (0, 1). The large values, which decide whether a rare token
 * wins, come from small u, where a float keeps all 32 bits. */
LKS_ANY_DEVICE float lks_gumbel(uint32_t bits)
{
    const float u = fminf(((float)bits + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);

#ifdef __CUDA_ARCH__
    /* Within 2e-5 of the formula, in a quarter of the instructions. */
    const float series = u * fmaf(u, fmaf(u, fmaf(u, 0.25f, 1.0f / 3), 0.5f), 1.0f);

    return -__logf(u < 0x1p-5f ? series : -__logf(1.0f - u));
#else
    return -logf(-log1pf(-u));
#endif
}

/* A weight of --load-format dummy, uniform in (-1, 1), from its place in the whole tensor. */
LKS_ANY_DEVICE float lks_dummy_weight(uint32_t tensor, uint32_t row, uint32_t column)
{
    uint32_t h = (tensor * 0x9E3779B9U + row) * 0x85EBCA6BU;

    h = ((h ^ h >> 15) + column) * 0xC2B2AE35U;
    h = (h ^ h >> 13) * 0x27D4EB2FU;
    return ((float)((h ^ h >> 16) >> 9) + 0.5f) * 0x1p-22f - 1.0f;
}
