#include "kernels/matrix.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

#include "base/half.h"

enum { UNIT_COLUMNS = 16, UNIT_CODES = LKS_STRIP_ROWS * UNIT_COLUMNS };

static void pack_unit(int bits, const uint8_t *codes, int k, uint8_t *out)
{
    uint8_t ordered[UNIT_CODES];

    for (int row = 0; row < LKS_STRIP_ROWS; row++) {
#pragma GCC unroll 16
        for (int column = 0; column < UNIT_COLUMNS; column++)
            ordered[lks_code_index(bits, row, column)] = codes[(size_t)row * k + column];
    }
    if (bits == 8)
        memcpy(out, ordered, sizeof ordered);
    for (size_t i = 0; bits == 4 && i < UNIT_CODES / 2; i++)
        out[i] = (uint8_t)(ordered[2 * i] | ordered[2 * i + 1] << 4);
}

void lks_matrix_pack_strip(const lks_matrix *m, lks_strip strip, void *data, void *scales)
{
    const lks_format_traits traits = lks_traits_of(m->format);
    const int groups = lks_matrix_groups(m);

    for (int column = 0; column < m->k; column += UNIT_COLUMNS)
        pack_unit(traits.bits, strip.codes + column, m->k,
                  (uint8_t *)data + (size_t)column * LKS_STRIP_ROWS * traits.bits / 8);
    for (int group = 0; group < groups; group++) {
        float *to = (float *)((char *)scales + (size_t)group * lks_group_bytes(m->format));
        uint8_t *zeros = (uint8_t *)(to + LKS_STRIP_ROWS);

        for (int row = 0; row < LKS_STRIP_ROWS; row++) {
            const float scale = strip.scales[row * groups + group];

            if (m->format == LKS_MATRIX_MXFP4)
                ((uint8_t *)to)[lks_scale_index(row)] = (uint8_t)(lks_float_bits(scale) >> 23);
            else
                to[lks_scale_index(row)] = scale;
            if (traits.has_zeros)
                zeros[lks_scale_index(row)] = strip.zeros[row * groups + group];
        }
    }
}

static bool holds_exactly(lks_dtype dtype, const float *values, size_t n)
{
    enum { RUN = 256 };
    float narrow[RUN], back[RUN];

    for (size_t i = 0; i < n; i += RUN) {
        const size_t count = LKS_MIN((size_t)RUN, n - i);

        lks_convert(narrow, dtype, values + i, LKS_F32, count);
        lks_convert(back, LKS_F32, narrow, dtype, count);
        if (memcmp(back, values + i, count * sizeof *back) != 0)
            return false;
    }
    return true;
}

lks_scale_class lks_matrix_classify_strip(const lks_matrix *m, lks_strip strip, lks_dtype dtype)
{
    const size_t n = (size_t)LKS_STRIP_ROWS * lks_matrix_groups(m);
    bool symmetric = m->format == LKS_MATRIX_UINT4 && dtype == LKS_BF16;

    if (!holds_exactly(dtype, strip.scales, n))
        return LKS_SCALES_ANY;
    for (size_t i = 0; symmetric && i < n; i++)
        symmetric = fabsf(strip.scales[i]) < 0.5f && (strip.zeros[i] == 8 || strip.scales[i] == 0);
    return symmetric ? LKS_SCALES_SYMMETRIC : LKS_SCALES_NARROW;
}

static float values[LKS_MATRIX_MXFP4 + 1][256]; /* of each format's codes */

/* A sign, an exponent and a mantissa, with subnormals and no infinity. */
static float small_float(int code, int exponent_bits, int mantissa_bits)
{
    const int bias = (1 << (exponent_bits - 1)) - 1, one = 1 << mantissa_bits;
    const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
    const float size = ldexpf((float)(code % one + (exponent ? one : 0)),
                              LKS_MAX(exponent, 1) - bias - mantissa_bits);

    return code >> (exponent_bits + mantissa_bits) & 1 ? -size : size;
}

static void make_values(void)
{
    for (int code = 0; code < 256; code++) {
        values[LKS_MATRIX_UINT4][code] = values[LKS_MATRIX_UINT8][code] = (float)code;
        values[LKS_MATRIX_E2M1][code] = values[LKS_MATRIX_MXFP4][code] = small_float(code, 2, 1);
        values[LKS_MATRIX_E4M3][code] = small_float(code, 4, 3);
    }
}

static void decode_unit(const lks_matrix *m, const uint8_t *data, const float *scales, float *out)
{
    const lks_format_traits traits = lks_traits_of(m->format);
    const uint8_t *bytes = (const uint8_t *)scales;
    uint8_t codes[UNIT_CODES];

    for (int i = 0; i < UNIT_CODES; i++)
        codes[i] = traits.bits == 8 ? data[i] : data[i / 2] >> i % 2 * 4 & 15;
    for (int row = 0; row < LKS_STRIP_ROWS; row++) {
        const int at = lks_scale_index(row);
        const float zero =
            traits.has_zeros ? (float)bytes[LKS_STRIP_ROWS * sizeof *scales + at] : 0;
        const float scale =
            m->format == LKS_MATRIX_MXFP4 ? lks_bits_float(lks_e8m0_bits(bytes[at])) : scales[at];

#pragma GCC unroll 16
        for (int column = 0; column < UNIT_COLUMNS; column++)
            out[(size_t)row * m->k + column] =
                (values[m->format][codes[lks_code_index(traits.bits, row, column)]] - zero) * scale;
    }
}

void lks_matrix_decode_strip(const lks_matrix *m, int strip, float *out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const uint8_t *data = (const uint8_t *)m->data + strip * lks_strip_code_bytes(m);
    const char *scales = (const char *)m->scales + strip * lks_strip_scale_bytes(m);
    const size_t unit_bytes = UNIT_CODES * lks_traits_of(m->format).bits / 8;

    pthread_once(&once, make_values);
    for (int column = 0; column < m->k; column += UNIT_COLUMNS, data += unit_bytes) {
        const size_t group = (m->phase + column) / m->group;

        decode_unit(m, data, (const float *)(scales + group * lks_group_bytes(m->format)),
                    out + column);
    }
}
