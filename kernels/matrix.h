/* A weight matrix on the device. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

#include "base/dtype.h"

/* How its elements are stored. This is apart from lks_dtype, the type that kernels compute in,
 * because a format need not be one. Switch over it without a default, so that the compiler lists
 * the places that a new format must reach. */
typedef enum { LKS_MATRIX_F32, LKS_MATRIX_BF16, LKS_MATRIX_F16 } lks_matrix_format;

typedef struct {
    lks_matrix_format format;
    int n, k;         /* a row for each of n outputs, of k inputs */
    const void *data; /* [n][k] */
} lks_matrix;

static inline lks_matrix lks_dense_matrix(lks_dtype dtype, int n, int k, const void *data)
{
    lks_matrix matrix = {LKS_MATRIX_F32, n, k, data};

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

/* The type of its elements, for a kernel that reads them as they lie. */
static inline lks_dtype lks_matrix_dtype(const lks_matrix *matrix)
{
    switch (matrix->format) {
    case LKS_MATRIX_F32:
        return LKS_F32;
    case LKS_MATRIX_BF16:
        return LKS_BF16;
    case LKS_MATRIX_F16:
        return LKS_F16;
    }
    abort();
}

static inline uint64_t lks_matrix_row_bytes(const lks_matrix *matrix)
{
    return matrix->k * lks_dtype_size(lks_matrix_dtype(matrix));
}
