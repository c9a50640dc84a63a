#include "kernels/cpu/simd/simd.h"

const lks_simd LKS_SIMD(table) = {
    .row_parallel_gemm = LKS_SIMD(row_parallel_gemm),
    .read = LKS_SIMD(read),
    .largest = LKS_SIMD(largest),
    .sum_exp = LKS_SIMD(sum_exp),
    .divide = LKS_SIMD(divide),
#define LKS_KERNEL(name, arguments)
#define LKS_SIMD_KERNEL(name, arguments) .name = LKS_SIMD(name),
#include "kernels/kernels.def"
};
