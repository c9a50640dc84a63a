/* Products with FP8 activations: those of an E4M3 matrix that has `fp8_input`.
 *
 * A token's x has one scale in each leaf, since a rank's share of the row would give another
 * maximum. A column-parallel product is one leaf. In FP32:
 *
 *     top = max(|x|, LKS_FP8_FLOOR)     q = E4M3(x * (448 / top))     s = top / 448
 *
 * A group is the part of a leaf that lies in one block of 128 absolute columns, and has one scale
 * of the weights. Its products q * value(code) are summed from zero, to p. Then, by rising column:
 *
 *     sum = fma(p, scale, sum)          and the leaf is sum * s
 *
 * That also keeps short the sums of Hopper's FP8 tensor cores, which have only 13 bits. */
#pragma once

#include "base/bounds.h"
#include "base/e4m3.h"
#include "base/tree.h"
#include "kernels/matrix.h"

enum { LKS_FP8_GROUP = 128 };

#define LKS_FP8_FLOOR 0x1p-64f

/* Whether a matrix may have `fp8_input`. It then serves any epilogue but LKS_EPILOGUE_F32. */
static inline bool lks_takes_fp8_input(const lks_matrix *w)
{
    return w->format == LKS_MATRIX_E4M3 && w->group >= LKS_FP8_GROUP;
}

/* Where the block that holds this column of `w` starts. A shard's first may start below 0. */
LKS_ANY_DEVICE int lks_fp8_block_start(const lks_matrix *w, int column)
{
    return column - (w->phase + column) % LKS_FP8_GROUP;
}

/* What a product of so many rows and columns needs to keep its q and s in. */
static inline size_t lks_fp8_input_bytes(int rows, int k)
{
    const size_t groups = LKS_CEIL_DIV(k, LKS_FP8_GROUP) + LKS_LEAVES; /* with padding */

    return LKS_ROUND_UP((size_t)rows, 8) * (groups * LKS_FP8_GROUP + LKS_LEAVES * sizeof(float));
}
