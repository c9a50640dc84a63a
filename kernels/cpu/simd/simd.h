/* The kernels that do arithmetic. This folder is compiled twice, with and without LKS_AVX2, into
 * two tables that give the same bits (a NaN's payload aside). */
#pragma once

#include "kernels/cpu/cpu.h"

enum { LKS_LANES = 8 };

struct lks_simd {
#define LKS_KERNEL(name, arguments)
#define LKS_SIMD_KERNEL(name, arguments) void (*name)(lks_cpu * cpu, const arguments *args);
#include "kernels/kernels.def"
    unsigned (*row_parallel_gemm)(lks_cpu *cpu, const lks_row_parallel_gemm_args *args);
    void (*read)(lks_cpu *cpu, const void *memory, size_t bytes);

    /* Passes over n floats, a multiple of LKS_LANES, on the calling thread. */
    float (*largest)(const float *x, int n);              /* NaN if there is one */
    float (*sum_exp)(const float *x, int n, float shift); /* of exp(x - shift) */
    void (*divide)(float *x, int n, float by);
};

extern const lks_simd lks_portable_table, lks_avx2_table;

#ifdef LKS_AVX2
#define LKS_SIMD(name) lks_avx2_##name
#else
#define LKS_SIMD(name) lks_portable_##name
#endif

#define LKS_KERNEL(name, arguments)
#define LKS_SIMD_KERNEL(name, arguments) void LKS_SIMD(name)(lks_cpu * cpu, const arguments *args);
#include "kernels/kernels.def"
unsigned LKS_SIMD(row_parallel_gemm)(lks_cpu *cpu, const lks_row_parallel_gemm_args *args);
void LKS_SIMD(read)(lks_cpu *cpu, const void *memory, size_t bytes);
float LKS_SIMD(largest)(const float *x, int n);
float LKS_SIMD(sum_exp)(const float *x, int n, float shift);
void LKS_SIMD(divide)(float *x, int n, float by);
