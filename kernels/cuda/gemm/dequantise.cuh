/* Turns codes into weights, in registers. See kernels/matrix.h for the maths and the layout.
 *
 * Conversion instructions are slow, so a code's bits are moved into a float16 by hand. Every
 * format's (value - zero) is exact there, and the only rounding is that of the product. */
#pragma once

#include "kernels/cuda/number.cuh"
#include "kernels/matrix.h"

namespace lks
{

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from)
{
    To to;

    static_assert(sizeof to == sizeof from);
    memcpy(&to, &from, sizeof to);
    return to;
}

/* (bits & mask) | rest. With two constants, the compiler would take two instructions. */
__device__ __forceinline__ uint32_t masked_or(uint32_t bits, uint32_t mask, uint32_t rest)
{
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

/* The first or the second pair of E2M1 codes in `bits`, times 2^-126. The product copies each code
 * to the sign's place and to the exponent's low end. */
__device__ __forceinline__ __nv_bfloat162 tiny_e2m1(uint32_t bits, int second)
{
    return bit_cast<__nv_bfloat162>((bits & 0x000f000f << 4 * second) * (0x1040 >> 4 * second) &
                                    0x81c081c0);
}

/* Decodes one group of a strip's rows `row` and `row` + 8. NARROW is for scales that T holds: the
 * FP32 product is then exact, so one multiplication in T gives the same bits. */
template <class T, lks_matrix_format FORMAT, bool NARROW = false>
class Decoder
{
  public:
    static constexpr bool MX = FORMAT == LKS_MATRIX_MXFP4, E2M1 = MX || FORMAT == LKS_MATRIX_E2M1;
    static constexpr int BITS = FORMAT == LKS_MATRIX_UINT4 || E2M1 ? 4 : 8;
    static constexpr bool INTEGER = FORMAT == LKS_MATRIX_UINT4 || FORMAT == LKS_MATRIX_UINT8;
    static constexpr int GROUP_BYTES = LKS_STRIP_ROWS * (MX ? 1 : sizeof(float) + INTEGER);

    /* A lane's eight codes of a 16 x 16 block. */
    using Codes = std::conditional_t<BITS == 4, uint32_t, uint2>;

    Decoder() = default;

    __device__ __forceinline__ Decoder(const char *group, int row)
    {
        if constexpr (MX) {
            const uint32_t bytes = reinterpret_cast<const uint16_t *>(group)[row];

            scales[0] = from_e8m0(bytes, 0);
            scales[1] = from_e8m0(bytes, 1);
        } else {
            const float2 both = reinterpret_cast<const float2 *>(group)[row];

            scales[0] = from_float(both.x);
            scales[1] = from_float(both.y);
        }
        if constexpr (INTEGER) {
            const uint32_t bytes =
                reinterpret_cast<const uint16_t *>(group + LKS_STRIP_ROWS * sizeof(float))[row];

            zeros[0] = __byte_perm(bytes, MAGIC, 0x5050);
            zeros[1] = IN_PLACE ? __byte_perm(bytes << 4, MAGIC_SIXTEENTHS, 0x5151)
                                : __byte_perm(bytes, MAGIC, 0x5151);
        }
    }

    /* Register 2 * right + lower of the A operand: two neighbouring weights, as a pair of T. */
    __device__ __forceinline__ uint32_t pair(Codes codes, int right, int lower) const
    {
        const Scale scale = scales[lower];
        Pair value;

        if constexpr (BITS == 4)
            value = values(codes >> 8 * right, lower, lower);
        else
            value = values(lower ? codes.y : codes.x, right, lower);

        if constexpr (NARROW)
            return bit_cast<uint32_t>(__hmul2_rn(value, bit_cast<Pair>(scale)));
        else
            return pack<T>(__low2float(value) * scale, __high2float(value) * scale);
    }

  private:
    static constexpr bool IN_BF16 = NARROW && is_bf16<T>;
    static_assert(!IN_BF16 || FORMAT == LKS_MATRIX_UINT4 || MX);
    using Pair = std::conditional_t<IN_BF16, __nv_bfloat162, __half2>;
    using Scale = std::conditional_t<NARROW, uint32_t, float>; /* the former as a pair of T */

    /* 128 or 1,024, where the mantissa counts in ones: to OR an integer into it is to add it. */
    static constexpr uint32_t MAGIC = IN_BF16 ? 0x43004300 : 0x64006400;

    /* A float16 has room for a byte's high code where it lies, as the mantissa of 64 counts in
     * sixteenths. That saves a shift. */
    static constexpr bool IN_PLACE = FORMAT == LKS_MATRIX_UINT4 && !IN_BF16;
    static constexpr uint32_t MAGIC_SIXTEENTHS = 0x54005400;

    static __device__ __forceinline__ Scale from_float(float scale)
    {
        if constexpr (NARROW)
            return pack<T>(scale, scale);
        else
            return scale;
    }

    static __device__ __forceinline__ Scale from_e8m0(uint32_t bytes, int which)
    {
        if constexpr (IN_BF16) /* lks_e8m0_bits' upper half, twice */
            return max(__byte_perm(bytes, 0, 0x4040 + 0x101 * which) << 7, 0x00400040u);
        else
            return __uint_as_float(lks_e8m0_bits(bytes >> 8 * which & 0xff));
    }

    /* Of the first or the second pair of codes in `bits`. */
    __device__ __forceinline__ Pair values(uint32_t bits, int second, int lower) const
    {
        if constexpr (INTEGER) {
            if (BITS == 8)
                bits = __byte_perm(bits, MAGIC, second ? 0x5352 : 0x5150);
            else if (IN_PLACE && second)
                bits = masked_or(bits, 0x00f000f0, MAGIC_SIXTEENTHS);
            else
                bits = masked_or(bits >> 4 * second, 0x000f000f, MAGIC);
            return __hsub2_rn(bit_cast<Pair>(bits), bit_cast<Pair>(zeros[lower]));
        } else if constexpr (IN_BF16) {
            return __hmul2_rn(tiny_e2m1(bits, second), __float2bfloat162_rn(0x1p126f));
        } else if constexpr (E2M1) {
            bits = masked_or(bits << (12 - 4 * second), 0x80008000,
                             bits << (9 - 4 * second) & 0x0e000e00);
            return rebias<1>(bits);
        } else {
            static_assert(FORMAT == LKS_MATRIX_E4M3);
            /* Extends each byte's sign to 16 bits, which __byte_perm cannot. */
            asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bits) : "r"(second ? 0xb3a2 : 0x9180));
            return rebias<7>(bits << 7 & 0xbf80bf80);
        }
    }

    /* For a small float's fields in a float16's places. Subnormals come out right too. */
    template <int BIAS>
    static __device__ __forceinline__ __half2 rebias(uint32_t bits)
    {
        return __hmul2_rn(bit_cast<__half2>(bits), __float2half2_rn(1 << (15 - BIAS)));
    }

    Scale scales[2];
    uint32_t zeros[2];
};

/* A Decoder of MXFP4 to bfloat16, for scales of at most 1. Such a scale has room for the factor of
 * 2^126, which saves one of a pair's five instructions. */
class SmallMxDecoder
{
  public:
    static constexpr int BITS = 4, GROUP_BYTES = LKS_STRIP_ROWS;
    static constexpr uint32_t TOO_LARGE = 0x80808080; /* in four scales */

    using Codes = uint32_t;

    SmallMxDecoder() = default;

    __device__ __forceinline__ SmallMxDecoder(const char *group, int row)
    {
#pragma unroll
        for (int i = 0; i < 2; i++)
            scales[i] = (uint8_t(group[2 * row + i]) + 126) * 0x00800080u;
    }

    __device__ __forceinline__ uint32_t pair(Codes codes, int right, int lower) const
    {
        return bit_cast<uint32_t>(__hmul2_rn(tiny_e2m1(codes >> 8 * right, lower),
                                             bit_cast<__nv_bfloat162>(scales[lower])));
    }

  private:
    uint32_t scales[2];
};

/* A Decoder of LKS_SCALES_SYMMETRIC to bfloat16, in which one multiply-add does both steps.
 *
 * Alone in bits 4 to 7, a code q reads as q * 2^-129: subnormals and the first binade have the same
 * spacing. Both s * 2^129 and 8s are exact, so q * s - 8s is rounded once. */
class SymmetricDecoder
{
  public:
    static constexpr bool MX = false;
    static constexpr int BITS = 4, GROUP_BYTES = Decoder<bf16, LKS_MATRIX_UINT4>::GROUP_BYTES;

    using Codes = uint32_t;

    SymmetricDecoder() = default;

    __device__ __forceinline__ SymmetricDecoder(const char *group, int row)
    {
        const float2 both = reinterpret_cast<const float2 *>(group)[row];

#pragma unroll
        for (int i = 0; i < 2; i++) {
            offsets[i] = __float2bfloat162_rn(-8 * (i ? both.y : both.x));
            scales[i] = __hmul2_rn(offsets[i], __float2bfloat162_rn(-0x1p126f));
        }
    }

    __device__ __forceinline__ uint32_t pair(Codes codes, int right, int lower) const
    {
        const int from = 8 * right + 4 * lower;
        const uint32_t bits = (from ? codes >> (from - 4) : codes << 4) & 0x00f000f0;

        return bit_cast<uint32_t>(
            __hfma2(bit_cast<__nv_bfloat162>(bits), scales[lower], offsets[lower]));
    }

  private:
    __nv_bfloat162 scales[2], offsets[2];
};

/* Calls f with a null pointer to the Decoder for `w`. */
template <class T, class F>
__device__ __forceinline__ void with_decoder(const lks_matrix &w, F f)
{
    switch (w.format) {
    case LKS_MATRIX_UINT4:
        if constexpr (is_bf16<T>)
            if (w.scale_class == LKS_SCALES_SYMMETRIC)
                return f(static_cast<SymmetricDecoder *>(nullptr));
        if (w.scale_class != LKS_SCALES_ANY)
            return f(static_cast<Decoder<T, LKS_MATRIX_UINT4, true> *>(nullptr));
        return f(static_cast<Decoder<T, LKS_MATRIX_UINT4> *>(nullptr));
    case LKS_MATRIX_UINT8:
        return f(static_cast<Decoder<T, LKS_MATRIX_UINT8> *>(nullptr));
    case LKS_MATRIX_E2M1:
        return f(static_cast<Decoder<T, LKS_MATRIX_E2M1> *>(nullptr));
    case LKS_MATRIX_MXFP4:
        return f(static_cast<Decoder<T, LKS_MATRIX_MXFP4, is_bf16<T>> *>(nullptr));
    case LKS_MATRIX_E4M3:
        return f(static_cast<Decoder<T, LKS_MATRIX_E4M3> *>(nullptr));
    case LKS_MATRIX_F32:
    case LKS_MATRIX_BF16:
    case LKS_MATRIX_F16:
        __trap();
    }
}

} // namespace lks
