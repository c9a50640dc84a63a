#include "model/stored.h"

#include <string.h>

#include <xxhash.h>

void lks_stored_copy(const lks_stored *m, int first_row, int rows, int first_column, int columns,
                     char *out, size_t out_step)
{
    const size_t size = lks_dtype_size(m->dtype);

    if (!lks_stored_is_transposed(m)) {
        for (int r = 0; r < rows; r++)
            memcpy(out + r * out_step, lks_stored_at(m, first_row + r, first_column),
                   columns * size);
        return;
    }
    const char *column = lks_stored_at(m, first_row, first_column); /* It has only one group. */
    for (size_t c = 0; c < (size_t)columns; c++, column += m->column_step) {
        for (size_t r = 0; r < (size_t)rows; r++) {
            if (size == 4) /* A constant size makes the copy one instruction. */
                memcpy(out + r * out_step + c * 4, column + r * 4, 4);
            else
                memcpy(out + r * out_step + c * 2, column + r * 2, 2);
        }
    }
}

uint64_t lks_stored_hash(const lks_stored *m, int row, int cell, const char *bytes)
{
    /* XXH3 hardly mixes the seed of a short input, so nearby places are spread out first. */
    const uint64_t spread = 0x9e3779b97f4a7c15;
    const uint64_t place = (uint64_t)m->tensor << 32 | (uint64_t)row << 7 | cell << 4 | m->dtype;
    const size_t columns = m->cell_bounds[cell + 1] - m->cell_bounds[cell];

    return XXH3_64bits_withSeed(bytes, columns * lks_dtype_size(m->dtype), place * spread);
}
