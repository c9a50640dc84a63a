#include "model/quant/dummy.h"

#include <math.h>
#include <pthread.h>

#include "base/half.h"

static uint8_t bells[LKS_CODE_E4M3 + 1][256]; /* each code's quantiles */

/* Standard deviations, in the codes' own values. A group's largest weight is at about 2 of them if
 * it has 16, at 3 if it has 128, and at 4 if it is a row or a block. */
static const float deviations[LKS_CODE_E4M3 + 1] = {
    [LKS_CODE_UINT4] = 2.6f, [LKS_CODE_UINT8] = 42, [LKS_CODE_E2M1] = 2.9f, [LKS_CODE_E4M3] = 110};

/* Tukey's lambda distribution, which with these constants is close to the normal one. */
static float normal_quantile(float p)
{
    return 4.91f * (powf(p, 0.14f) - powf(1 - p, 0.14f));
}

static uint8_t nearest_code(lks_code code, float x)
{
    const float *value = lks_code_values(code);
    int best = 0;

    for (int other = 1; other < 256; other++) {
        if (fabsf(value[other] - x) < fabsf(value[best] - x))
            best = other;
    }
    return (uint8_t)best;
}

static void make_bells(void)
{
    for (lks_code code = LKS_CODE_UINT4; code <= LKS_CODE_E4M3; code++) {
        for (int i = 0; i < 256; i++)
            bells[code][i] =
                nearest_code(code, (float)lks_middle_code(code) +
                                       deviations[code] * normal_quantile(((float)i + 0.5f) / 256));
    }
}

/* The finaliser of SplitMix64 (Steele, Lea and Flood, 2014). */
static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static uint64_t noise(uint64_t seed, int index)
{
    return mix(seed + 0x9e3779b97f4a7c15 * (uint64_t)(index + 1));
}

static void make_scales(const lks_piece *piece, int row, lks_codes out)
{
    const lks_scheme *s = &piece->scheme;
    const uint64_t seed = noise(noise(~(uint64_t)piece->tensor, 0), row / s->block_rows);
    /* Dense dummy weights are uniform, so they deviate by their scale over the root of 3. */
    const float mean = piece->scale / sqrtf(3) / deviations[s->code];

    for (int g = 0; g < lks_groups_in(s->group, piece->first_column, piece->columns); g++) {
        const uint64_t bits = noise(seed, piece->first_column / s->group + g);
        const float scale = mean * (0.75f + (float)(bits & 0xffff) * 0x1p-17f);

        /* Checkpoints keep scales in 16 bits, but a global scale makes full floats of them. */
        out.scales[g] = s->global_scale ? scale : lks_bf16_to_float(lks_float_to_bf16(scale));
        if (s->e8m0_scales)
            out.scales[g] = ldexpf(1, ilogbf(scale * (float)M_SQRT2));
        out.zeros[g] =
            (uint8_t)(lks_middle_code(s->code) + (s->asymmetric ? (int)((bits >> 16) % 3) - 1 : 0));
    }
}

void lks_dummy_codes(const lks_piece *piece, int row, lks_codes out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const uint64_t seed = noise(noise(piece->tensor, 0), row);
    const uint8_t *restrict bell = bells[piece->scheme.code];
    const int first = piece->first_column, columns = piece->columns;

    pthread_once(&once, make_bells);
    for (int c = 0; c < columns; c += 8) {
        const uint64_t bits = noise(seed, (first + c) / 8);

#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            out.codes[c + i] = bell[bits >> 8 * i & 0xff];
    }
    make_scales(piece, row, out);
}
