/* The two 16-bit formats, handled as packed pairs and as vectors of eight. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "base/dtype.h"

namespace lks
{

using bf16 = __nv_bfloat16;
using f16 = __half;

template <class T>
constexpr bool is_bf16 = std::is_same_v<T, bf16>;

template <class F>
auto for_dtype(lks_dtype dtype, F f) -> decltype(f(bf16()))
{
    switch (dtype) {
    case LKS_BF16:
        return f(bf16());
    case LKS_F16:
        return f(f16());
    case LKS_F32:
        break;
    }
    return nullptr;
}

/* The instance of a kernel template for a dtype: LKS_FOR_DTYPE(dtype, kernel<T, 128>). It is null
 * if there is none, and its launch then fails. */
#define LKS_FOR_DTYPE(dtype, ...)                                                                  \
    lks::for_dtype(dtype, [](auto zero) {                                                          \
        using T = decltype(zero);                                                                  \
        return __VA_ARGS__;                                                                        \
    })

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high)
{
    uint32_t pair;

    if constexpr (is_bf16<T>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair)
{
    if constexpr (is_bf16<T>)
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
    else
        return __half22float2(reinterpret_cast<const __half2 &>(pair));
}

/* A node of the reduction tree: both sums, correctly rounded. sm_80 has no add for bfloat16. */
template <class T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b)
{
    uint32_t sum;

    if constexpr (is_bf16<T>)
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3f803f80), "r"(b));
    else
        asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

template <class T>
__device__ __forceinline__ uint4 add_pairs(uint4 a, uint4 b)
{
    return {add_pairs<T>(a.x, b.x), add_pairs<T>(a.y, b.y), add_pairs<T>(a.z, b.z),
            add_pairs<T>(a.w, b.w)};
}

struct alignas(16) Float8 {
    float at[8];

    __device__ __forceinline__ Float8 &operator+=(const Float8 &other)
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            at[i] += other.at[i];
        return *this;
    }
};

template <class T>
__device__ __forceinline__ Float8 unpack(uint4 v)
{
    const float2 a = unpack<T>(v.x), b = unpack<T>(v.y), c = unpack<T>(v.z), d = unpack<T>(v.w);

    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class T>
__device__ __forceinline__ uint4 pack(const Float8 &v)
{
    return {pack<T>(v.at[0], v.at[1]), pack<T>(v.at[2], v.at[3]), pack<T>(v.at[4], v.at[5]),
            pack<T>(v.at[6], v.at[7])};
}

/* The eight 16-bit elements, or the eight floats, from element `index` on. */
__device__ __forceinline__ uint4 &half8(void *array, int64_t index)
{
    return *reinterpret_cast<uint4 *>(static_cast<uint16_t *>(array) + index);
}

__device__ __forceinline__ const uint4 &half8(const void *array, int64_t index)
{
    return half8(const_cast<void *>(array), index);
}

__device__ __forceinline__ Float8 &float8(float *array, int64_t index)
{
    return *reinterpret_cast<Float8 *>(array + index);
}

__device__ __forceinline__ const Float8 &float8(const float *array, int64_t index)
{
    return float8(const_cast<float *>(array), index);
}

} // namespace lks
