/* Rounds a GEMM's input as kernels/fp8_input.h says. */
#include "kernels/fp8_input.h"

#include <math.h>

#include "kernels/cpu/cpu.h"

float lks_cpu_round_to_fp8(float *x, int count)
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
