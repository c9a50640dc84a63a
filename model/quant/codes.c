#include "model/quant/codes.h"

#include <float.h>
#include <math.h>
#include <pthread.h>

#include "base/e4m3.h"
#include "base/mem.h"

enum { E4M3_NAN = 0x7f };

/* E4M3's code for each of E2M1's: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives. */
static const uint8_t widened[16] = {0x00, 0x30, 0x38, 0x3c, 0x40, 0x44, 0x48, 0x4c,
                                    0x80, 0xb0, 0xb8, 0xbc, 0xc0, 0xc4, 0xc8, 0xcc};

static float values[LKS_CODE_E4M3 + 1][256];

lks_codes lks_codes_alloc(int rows, int columns, int groups)
{
    const size_t n = (size_t)rows;

    return (lks_codes){lks_alloc(n * columns, 1), lks_alloc(n * groups, sizeof(float)),
                       lks_alloc(n * groups, 1)};
}

void lks_codes_free(lks_codes codes)
{
    free(codes.codes);
    free(codes.scales);
    free(codes.zeros);
}

static float e4m3_value(int code)
{
    return (code & E4M3_NAN) == E4M3_NAN
               ? NAN
               : lks_f16_to_float(lks_e4m3_as_f16((uint8_t)code)) * 0x1p8f;
}

static void make_values(void)
{
    for (int code = 0; code < 256; code++) {
        values[LKS_CODE_UINT4][code] = code < 16 ? (float)code : NAN;
        values[LKS_CODE_UINT8][code] = (float)code;
        values[LKS_CODE_E2M1][code] = code < 16 ? e4m3_value(widened[code]) : NAN;
        values[LKS_CODE_E4M3][code] = e4m3_value(code);
    }
}

const float *lks_code_values(lks_code code)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, make_values);
    return values[code];
}

bool lks_codes_are_valid(lks_code code, const uint8_t *codes, int n)
{
    const uint8_t mask = code == LKS_CODE_E4M3 ? E4M3_NAN : 0xff;
    const int last = code == LKS_CODE_E4M3 ? E4M3_NAN - 1 : (1 << lks_code_bits(code)) - 1;
    uint8_t highest = 0;

    for (int i = 0; i < n; i++) {
        const uint8_t size = codes[i] & mask;

        highest = LKS_MAX(highest, size);
    }
    return highest <= last;
}

void lks_codes_widen(lks_code from, lks_code to, uint8_t *codes, int n)
{
    for (int i = 0; from == LKS_CODE_E2M1 && to == LKS_CODE_E4M3 && i < n; i++)
        codes[i] = widened[codes[i]];
}

void lks_codes_decode(lks_code code, int group, int phase, lks_codes row, int columns, float *out)
{
    const float *value = lks_code_values(code);

    for (int g = 0, c = 0; c < columns; g++) {
        const float zero = row.zeros[g], scale = row.scales[g];

        for (const int end = LKS_MIN(columns, (g + 1) * group - phase); c < end; c++)
            out[c] = (value[row.codes[c]] - zero) * scale;
    }
}

/* As integers, magnitudes keep their order, and NaN is above them all. */
static int32_t magnitude(float x)
{
    return (int32_t)(lks_float_bits(x) & 0x7fffffff);
}

float lks_e4m3_scale(const float *row, int columns)
{
    int32_t most = magnitude(LKS_E4M3_MAX * FLT_MIN);

    for (int c = 0; c < columns; c++)
        most = LKS_MAX(most, magnitude(row[c]));
    return lks_bf16_to_float(lks_float_to_bf16(lks_bits_float((uint32_t)most) / LKS_E4M3_MAX));
}

void lks_e4m3_quantise(const float *restrict x, float scale, int n, uint8_t *restrict codes)
{
    for (int i = 0; i < n; i++)
        codes[i] = lks_float_to_e4m3(x[i] / scale);
}
