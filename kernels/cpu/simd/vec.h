/* Vectors of 8 floats, on the compiler's vector types, so + - * / work lane by lane.
 * Each operation is defined to the bit, and the AVX2 and portable forms agree. */
#pragma once

#include <math.h>

#include "base/half.h"
#include "kernels/cpu/simd/simd.h"

#ifdef LKS_AVX2
#include <immintrin.h>
#endif

/* Kernels pass these constants for types and tile sizes, and rely on getting a loop for each. */
#define LKS_INLINE static inline __attribute__((always_inline))
#define LKS_UNROLL _Pragma("GCC unroll 8")

typedef float vec __attribute__((vector_size(LKS_LANES * sizeof(float))));
typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

LKS_INLINE vec vec_all(float x)
{
    return (vec){x, x, x, x, x, x, x, x};
}

#ifdef LKS_AVX2

LKS_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm256_fmadd_ps(a, b, c);
}

LKS_INLINE vec vec_max(vec a, vec b)
{
    return _mm256_max_ps(a, b);
}

LKS_INLINE vec vec_min(vec a, vec b)
{
    return _mm256_min_ps(a, b);
}

LKS_INLINE vec vec_load_f16(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

LKS_INLINE vec vec_load_bf16(const uint16_t *from)
{
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)),
                                  16);
}

LKS_INLINE void vec_store_f16(uint16_t *to, vec x)
{
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

LKS_INLINE void vec_store_bf16(uint16_t *to, vec x)
{
    const vec_bits bits = (vec_bits)x, nan = (vec_bits)_mm256_cmp_ps(x, x, _CMP_UNORD_Q);
    const vec_bits nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const __m256i words = (__m256i)((nearest & ~nan) | ((bits >> 16 | 0x40) & nan));

    _mm_storeu_si128((__m128i *)to, _mm_packus_epi32(_mm256_castsi256_si128(words),
                                                     _mm256_extracti128_si256(words, 1)));
}

#else

LKS_INLINE vec vec_fma(vec a, vec b, vec c)
{
    LKS_UNROLL
    for (int i = 0; i < LKS_LANES; i++)
        c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

/* As on x86, these two give b if either is a NaN. */
LKS_INLINE vec vec_max(vec a, vec b)
{
    for (int i = 0; i < LKS_LANES; i++)
        a[i] = LKS_MAX(a[i], b[i]);
    return a;
}

LKS_INLINE vec vec_min(vec a, vec b)
{
    for (int i = 0; i < LKS_LANES; i++)
        a[i] = LKS_MIN(a[i], b[i]);
    return a;
}

LKS_INLINE vec vec_load_f16(const uint16_t *from)
{
    vec x = {0};

    for (int i = 0; i < LKS_LANES; i++)
        x[i] = lks_f16_to_float(from[i]);
    return x;
}

LKS_INLINE void vec_store_f16(uint16_t *to, vec x)
{
    for (int i = 0; i < LKS_LANES; i++)
        to[i] = lks_float_to_f16(x[i]);
}

LKS_INLINE vec vec_load_bf16(const uint16_t *from)
{
    vec x = {0};

    for (int i = 0; i < LKS_LANES; i++)
        x[i] = lks_bf16_to_float(from[i]);
    return x;
}

LKS_INLINE void vec_store_bf16(uint16_t *to, vec x)
{
    for (int i = 0; i < LKS_LANES; i++)
        to[i] = lks_float_to_bf16(x[i]);
}

#endif

/* The 8 elements from `index` on, of an array of `dtype`. */
LKS_INLINE vec vec_load(const void *array, lks_dtype dtype, int64_t index)
{
    vec x;

    switch (dtype) {
    case LKS_F32:
        memcpy(&x, (const float *)array + index, sizeof x);
        return x;
    case LKS_BF16:
        return vec_load_bf16((const uint16_t *)array + index);
    case LKS_F16:
        return vec_load_f16((const uint16_t *)array + index);
    }
    abort();
}

LKS_INLINE void vec_store(void *array, lks_dtype dtype, int64_t index, vec x)
{
    switch (dtype) {
    case LKS_F32:
        memcpy((float *)array + index, &x, sizeof x);
        break;
    case LKS_BF16:
        vec_store_bf16((uint16_t *)array + index, x);
        break;
    case LKS_F16:
        vec_store_f16((uint16_t *)array + index, x);
        break;
    }
}

LKS_INLINE vec vec_round(vec x, lks_dtype dtype)
{
    uint16_t stored[sizeof x / sizeof(uint16_t)];

    vec_store(stored, dtype, 0, x);
    return vec_load(stored, dtype, 0);
}

/* x + addends[index...], or x if there are no addends. */
LKS_INLINE vec vec_add_optional(vec x, const float *addends, int64_t index)
{
    return addends ? x + vec_load(addends, LKS_F32, index) : x;
}

LKS_INLINE float vec_sum(vec x)
{
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

/* out[i] = vec_sum(x[i]) for four vectors. */
LKS_INLINE void vec_sum4(float *out, const vec *x)
{
#ifdef LKS_AVX2
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));

    _mm_storeu_ps(out, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
#else
    for (int i = 0; i < 4; i++)
        out[i] = vec_sum(x[i]);
#endif
}

/* exp(x) = 2^n * exp(r) with |r| <= log(2) / 2, by the Taylor series up to r^7: within 2 units in
 * the last place. It is 0 below -87, stops growing at 88, and keeps a NaN. */
LKS_INLINE vec vec_exp(vec x)
{
    static const float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    const float whole = 0x1.8p23f; /* A sum with this has the rounded addend in its low bits. */
    const vec_bits tiny = (vec_bits)(x < vec_all(-87));

    x = vec_min(vec_all(88), vec_max(vec_all(-87), x));

    const vec shifted = vec_fma(x, vec_all((float)M_LOG2E), vec_all(whole)), n = shifted - whole;
    const vec rough = vec_fma(n, vec_all(-(float)M_LN2), x);
    const vec r = vec_fma(n, vec_all((float)((float)M_LN2 - M_LN2)), rough);
    vec sum = vec_all(1.0f / 5040);

    LKS_UNROLL
    for (size_t i = 0; i < LKS_COUNT(series); i++)
        sum = vec_fma(sum, r, vec_all(series[i]));
    return (vec)((vec_bits)(sum * (vec)(((vec_bits)shifted + 127) << 23)) & ~tiny);
}
