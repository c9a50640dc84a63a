/* Scalar conversions for FP8's E4M3, which has no infinity. */
#pragma once

#include "base/half.h"

#define LKS_E4M3_MAX 448.0f

/* The float16 that has 2^-8 of a code's value. The two NaNs count as 480 and -480. */
static inline uint16_t lks_e4m3_as_f16(uint8_t code)
{
    return (uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7);
}

/* Rounds to nearest even, and saturates: a NaN too. It has no branch, so loops over it vectorise.
 */
static inline uint8_t lks_float_to_e4m3(float x)
{
    const int32_t most = (int32_t)lks_float_bits(LKS_E4M3_MAX);
    const int32_t magnitude = (int32_t)(lks_float_bits(x) & 0x7fffffff);
    const int32_t size = magnitude < most ? magnitude : most;
    /* Beside 2^14, a float's last bit is worth 2^-9, the step of E4M3's subnormals. */
    const int32_t subnormal =
        (int32_t)lks_float_bits(lks_bits_float((uint32_t)size) + 0x1p14f) & 15;
    const int32_t normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    const int32_t is_small = -(size < (int32_t)lks_float_bits(0x1p-6f));

    return (uint8_t)((subnormal & is_small) | (normal & ~is_small) |
                     (int32_t)(lks_float_bits(x) >> 24 & 0x80));
}
