/* A weight matrix on the device: n outputs by k inputs.
 *
 * A dense one is row-major. A quantised one has a code for each weight, and a scale for each row
 * and group of columns; an integer format has a zero point too. Its weight is
 *
 *     (value(code) - zero) * scale        in FP32, and then rounded to the activations' type
 *
 * and kernels sum such weights exactly as they would a dense matrix of them.
 *
 * Codes and scales lie in strips of 16 rows, the last of which is padded:
 *
 *     data     [strip][k / 16][32 lanes][8 codes]     a lane's A operand for mma.m16n8k16
 *     scales   [strip][group]{16 scales, and then any 16 zero points as bytes}
 *
 * A scale is a float, or in MXFP4 one byte. Within a group, the rows are in the order 0, 8, 1, 9,
 * ..., as a lane needs rows r and r + 8. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

#include "base/dtype.h"

LKS_BEGIN_C

/* Switch over it without a default, so that the compiler lists what a new format must reach. */
typedef enum {
    LKS_MATRIX_F32,
    LKS_MATRIX_BF16,
    LKS_MATRIX_F16,
    LKS_MATRIX_UINT4,
    LKS_MATRIX_UINT8,
    LKS_MATRIX_E2M1,
    LKS_MATRIX_E4M3,  /* without its two NaNs */
    LKS_MATRIX_MXFP4, /* E2M1, with scales in E8M0: byte b, up to 254, is 2^(b - 127) */
} lks_matrix_format;

enum {
    LKS_STRIP_ROWS = 16,
    LKS_WHOLE_ROW = 1 << 30, /* as a group */
};

/* What is known of all of a matrix's scales. Each class promises what the one before it does, and
 * lets a kernel decode in fewer instructions, to the same weights but for the sign of a zero, which
 * no sum shows. */
typedef enum {
    LKS_SCALES_ANY,
    LKS_SCALES_NARROW,    /* the activations' type holds each exactly */
    LKS_SCALES_SYMMETRIC, /* UINT4 to bfloat16: each is 0, or under 1/2 with the zero point 8 */
} lks_scale_class;

typedef struct {
    lks_matrix_format format;
    int n, k;
    const void *data;

    /* If quantised, k is a multiple of 16, and column c is in group (phase + c) / group. */
    const void *scales;
    int group; /* a power of two, from 16 up */
    int phase; /* a multiple of 16 below `group`, for a shard that starts inside one */
    lks_scale_class scale_class;
    bool fp8_input; /* its products round their inputs to FP8, as fp8_input.h says */

    /* A stack holds this many experts' matrices, one after another and each of whole strips. `n`
     * counts the rows of them all. 0 for any other matrix. */
    int experts;
} lks_matrix;

typedef struct {
    int bits;
    bool quantised, has_zeros;
    lks_dtype dtype; /* of a dense matrix's elements */
} lks_format_traits;

LKS_ANY_DEVICE lks_format_traits lks_traits_of(lks_matrix_format format)
{
    lks_format_traits traits = {0, true, false, LKS_F32};

    switch (format) {
    case LKS_MATRIX_F32:
    case LKS_MATRIX_BF16:
    case LKS_MATRIX_F16:
        traits.quantised = false;
        traits.bits = format == LKS_MATRIX_F32 ? 32 : 16;
        traits.dtype = format == LKS_MATRIX_F32    ? LKS_F32
                       : format == LKS_MATRIX_BF16 ? LKS_BF16
                                                   : LKS_F16;
        break;
    case LKS_MATRIX_UINT4:
    case LKS_MATRIX_UINT8:
        traits.has_zeros = true;
        traits.bits = format == LKS_MATRIX_UINT4 ? 4 : 8;
        break;
    case LKS_MATRIX_E2M1:
    case LKS_MATRIX_MXFP4:
        traits.bits = 4;
        break;
    case LKS_MATRIX_E4M3:
        traits.bits = 8;
        break;
    }
    return traits;
}

static inline lks_matrix lks_dense_matrix(lks_dtype dtype, int n, int k, const void *data)
{
    lks_matrix matrix = {LKS_MATRIX_F32, n,     k, data, NULL, LKS_WHOLE_ROW, 0,
                         LKS_SCALES_ANY, false, 0};

    switch (dtype) {
    case LKS_F32:
        break;
    case LKS_BF16:
        matrix.format = LKS_MATRIX_BF16;
        break;
    case LKS_F16:
        matrix.format = LKS_MATRIX_F16;
        break;
    }
    return matrix;
}

/* Sizes of a quantised matrix. */

LKS_ANY_DEVICE int lks_matrix_groups(const lks_matrix *m)
{
    return m->k ? (m->phase + m->k - 1) / m->group + 1 : 0;
}

LKS_ANY_DEVICE int lks_group_bytes(lks_matrix_format format)
{
    return LKS_STRIP_ROWS * (format == LKS_MATRIX_MXFP4 ? 1 : 4 + lks_traits_of(format).has_zeros);
}

LKS_ANY_DEVICE size_t lks_strip_code_bytes(const lks_matrix *m)
{
    return (size_t)m->k * LKS_STRIP_ROWS * lks_traits_of(m->format).bits / 8;
}

LKS_ANY_DEVICE size_t lks_strip_scale_bytes(const lks_matrix *m)
{
    return (size_t)lks_matrix_groups(m) * lks_group_bytes(m->format);
}

/* Of any matrix, with its scales. */
static inline uint64_t lks_matrix_bytes(const lks_matrix *m)
{
    const lks_format_traits traits = lks_traits_of(m->format);

    if (!traits.quantised)
        return (uint64_t)m->n * m->k * traits.bits / 8;
    return LKS_CEIL_DIV(m->n, LKS_STRIP_ROWS) *
           (lks_strip_code_bytes(m) + lks_strip_scale_bytes(m));
}

/* One matrix of a stack. */
static inline lks_matrix lks_matrix_expert(const lks_matrix *stack, int expert)
{
    lks_matrix m = *stack;

    m.n /= stack->experts;
    m.experts = 0;

    const size_t strips = (size_t)expert * m.n / LKS_STRIP_ROWS;
    m.data = (const char *)m.data + strips * lks_strip_code_bytes(&m);
    if (m.scales)
        m.scales = (const char *)m.scales + strips * lks_strip_scale_bytes(&m);
    return m;
}

/* Places within a strip. */

/* Counted in codes; of two 4-bit codes, the first is the low half of its byte. Those are in the
 * order 0, 2, 4, 6, 1, 3, 5, 7 of the operand, so that one mask takes out the two of a register.
 * Of 8-bit codes, those of row r come first: each word is then a register for the FP8 wgmma. */
LKS_ANY_DEVICE int lks_code_index(int bits, int row, int column)
{
    const int lane = row % 8 * 4 + column % 8 / 2, lower = row / 8, right = column / 8 % 2;

    return (column / 16 * 32 + lane) * 8 +
           (bits == 4 ? lower + 2 * right + column % 2 * 4 : 4 * lower + 2 * right + column % 2);
}

LKS_ANY_DEVICE int lks_scale_index(int row)
{
    return row % 8 * 2 + row / 8;
}

/* The float that an E8M0 scale stands for, as bits. The least is subnormal. */
LKS_ANY_DEVICE uint32_t lks_e8m0_bits(uint32_t byte)
{
    return LKS_MAX(byte << 23, 1U << 22);
}

/* One strip as plain arrays in host memory. */
typedef struct {
    const uint8_t *codes; /* [16][k], one in each byte */
    const float *scales;  /* [16][groups]; in MXFP4, powers of two, or 0 for codes of 0 */
    const uint8_t *zeros; /* [16][groups]; unused by a format that has none */
} lks_strip;

/* Writes it to `data` and `scales` in host memory, laid out for `m`, whose pointers are unused. */
void lks_matrix_pack_strip(const lks_matrix *m, lks_strip strip, void *data, void *scales);

/* The best class that a strip is of, for activations of `dtype`. */
lks_scale_class lks_matrix_classify_strip(const lks_matrix *m, lks_strip strip, lks_dtype dtype);

/* Sets out[16][k] to a strip's weights, not yet rounded. `m` is in host memory. */
void lks_matrix_decode_strip(const lks_matrix *m, int strip, float *out);

LKS_END_C
