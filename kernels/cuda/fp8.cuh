/* Rounds activations for a GEMM with an FP8 input: see kernels/fp8_input.h.
 *
 * The GEMM's scratch holds the codes as [rows][columns], and then the scales as [leaf][rows], with
 * the rows rounded up to eight. Each 16 columns are in the order 0, 1, 8, 9, 2, 3, 10, 11, ..., as
 * a strip holds its weights. */
#pragma once

#include "kernels/cuda/number.cuh"
#include "kernels/fp8_input.h"

namespace lks
{

__host__ __device__ inline int fp8_rows(int rows)
{
    return LKS_ROUND_UP(rows, 8);
}

__host__ __device__ inline float *fp8_scales(void *scratch, int rows, int columns)
{
    return static_cast<float *>(scratch) + int64_t(fp8_rows(rows)) * columns / sizeof(float);
}

__device__ __forceinline__ float largest(const Float8 &x, float top)
{
#pragma unroll
    for (const float value : x.at)
        top = fmaxf(top, fabsf(value));
    return top;
}

/* For a leaf whose largest size is `top`. */
struct Fp8Rounding {
    float top;

    __device__ __forceinline__ float scale() const
    {
        return __fdiv_rn(top, LKS_E4M3_MAX);
    }

    /* Eight codes, in order. Only Hopper ever runs this. */
    __device__ __forceinline__ uint2 codes(const Float8 &x) const
    {
        uint32_t words[2] = {};

#if __CUDA_ARCH__ >= 900
        const float factor = __fdiv_rn(LKS_E4M3_MAX, top);
#pragma unroll
        for (int i = 0; i < 8; i += 4)
            asm("{ .reg .b16 low, high;\n"
                "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
                "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
                "mov.b32 %0, {low, high}; }"
                : "=r"(words[i / 4])
                : "f"(x.at[i] * factor), "f"(x.at[i + 1] * factor), "f"(x.at[i + 2] * factor),
                  "f"(x.at[i + 3] * factor));
#endif
        return {words[0], words[1]};
    }
};

/* Eight of 16 stored codes, from four of the first eight columns and the four that lie 8 further.
 */
__device__ __forceinline__ uint2 interleave(uint32_t left, uint32_t right)
{
    return {__byte_perm(left, right, 0x5410), __byte_perm(left, right, 0x7632)};
}

} // namespace lks
