#pragma once

#include <stdint.h>

#define LKS_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LKS_MIN(a, b) ((a) < (b) ? (a) : (b))
#define LKS_MAX(a, b) ((a) > (b) ? (a) : (b))
#define LKS_CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define LKS_ROUND_UP(a, b) (LKS_CEIL_DIV(a, b) * (b))

#define LKS_PRINTF(format_at, args_at) __attribute__((format(printf, format_at, args_at)))

/* A function in a header that both the host and CUDA kernels call. */
#ifdef __CUDACC__
#define LKS_ANY_DEVICE __host__ __device__ static inline
#else
#define LKS_ANY_DEVICE static inline
#endif

#ifdef __cplusplus
#define LKS_BEGIN_C extern "C" {
#define LKS_END_C }
#else
#define LKS_BEGIN_C
#define LKS_END_C
#endif
