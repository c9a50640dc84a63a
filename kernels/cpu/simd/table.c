#include "kernels/cpu/simd/simd.h"

const lks_simd LKS_SIMD(table) = {
    .gemm = LKS_SIMD(gemm),
    .row_parallel_gemm = LKS_SIMD(row_parallel_gemm),
    .combine = LKS_SIMD(combine),
    .add_norm = LKS_SIMD(add_norm),
    .rope_append = LKS_SIMD(rope_append),
    .attention = LKS_SIMD(attention),
    .read = LKS_SIMD(read),
    .largest = LKS_SIMD(largest),
    .sum_exp = LKS_SIMD(sum_exp),
    .divide = LKS_SIMD(divide),
};
