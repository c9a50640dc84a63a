/* Rounds a GEMM's input as kernels/fp8_input.h says. */
#include "kernels/fp8_input.h"

#include <math.h>

#include "kernels/cpu/cpu.h"

static float round_group(float *x, int count)
{
    float top = LKS_FP8_FLOOR;

    for (int i = 0; i < count; i++)
        top = fabsf(x[i]) > top ? fabsf(x[i]) : top;

    const float factor = LKS_E4M3_MAX / top;
    for (int i = 0; i < count; i++) {
        const float q = x[i] * factor;

        x[i] = isnan(q) ? q : 0x1p8f * lks_f16_to_float(lks_e4m3_as_f16(lks_float_to_e4m3(q)));
    }
    return top / LKS_E4M3_MAX;
}

void lks_cpu_round_to_fp8(const lks_matrix *w, const int *bounds, float *x, float *scales)
{
    for (; bounds[0] < w->k; bounds++) {
        for (int first = bounds[0], end; first < bounds[1]; first = end) {
            end = lks_fp8_group_end(w, first, bounds[1]);
            scales[first / 16] = round_group(x + first, end - first);
        }
    }
}
