/* The one dot product, behind the GEMMs and attention's scores.
 *
 * Order: lane l sums the terms l, l + 8, ... by FMA, from +0; the lanes then join as
 *        ((0+1)+(2+3)) + ((4+5)+(6+7)). The tile's shape only decides which sums share loads. */
#pragma once

#include "kernels/cpu/simd/vec.h"

enum {
    LKS_DOT_ROWS = 3,    /* 3 x 4 sums, 3 vectors of x and one of w fill AVX2's 16 registers */
    LKS_DOT_COLUMNS = 4, /* a tile's width is this or, for one row, twice this */
};

typedef struct {
    const float *x;
    int64_t x_stride;
    const void *w[2 * LKS_DOT_COLUMNS];
    int length; /* a multiple of LKS_LANES */
    float *out;
    int64_t out_stride;
    const char *ahead; /* NULL, or where to start prefetching */
    int ahead_step;    /* bytes for each 8 terms, and no more than they read of w */
} lks_dots;

/* out[r][c] = x[r] · w[c]. All but `d` must be constants. */
LKS_INLINE void lks_dot_tile(const lks_dots *d, lks_dtype w_dtype, int rows, int columns)
{
    const int step_bytes = columns * LKS_LANES * (int)lks_dtype_size(w_dtype);
    const char *ahead = d->ahead;
    vec sums[LKS_DOT_ROWS][2 * LKS_DOT_COLUMNS], x[LKS_DOT_ROWS];

    LKS_UNROLL
    for (int r = 0; r < rows; r++) {
        LKS_UNROLL
        for (int c = 0; c < columns; c++)
            sums[r][c] = vec_all(0);
    }
    for (int64_t j = 0; j < d->length; j += LKS_LANES) {
        if (ahead) {
            LKS_UNROLL
            for (int line = 0; line < step_bytes; line += LKS_CACHE_LINE)
                __builtin_prefetch(ahead + line);
            ahead += d->ahead_step;
        }
        LKS_UNROLL
        for (int r = 0; r < rows; r++)
            x[r] = vec_load(d->x, LKS_F32, r * d->x_stride + j);
        LKS_UNROLL
        for (int c = 0; c < columns; c++) {
            const vec w = vec_load(d->w[c], w_dtype, j);

            LKS_UNROLL
            for (int r = 0; r < rows; r++)
                sums[r][c] = vec_fma(x[r], w, sums[r][c]);
        }
    }
    LKS_UNROLL
    for (int r = 0; r < rows; r++) {
        LKS_UNROLL
        for (int c = 0; c < columns; c += LKS_DOT_COLUMNS)
            vec_sum4(d->out + r * d->out_stride + c, &sums[r][c]);
    }
}
