#include "model/stored.h"

#include <string.h>

#include <xxhash.h>

enum {
    BAND_ROWS = 16,
    TRANSPOSED_ROWS = 128, /* a cache line of AWQ's codes */
    LINE_BYTES = 64,
    PACKED_TYPE = 8, /* past every lks_dtype; the identity has the scheme */
};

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
    const char *column = lks_stored_at(m, first_row, first_column);
    /* It has only one group, or groups of one row. */
    const size_t step = size * (m->group_rows == 1 ? m->group_step : 1);

    for (size_t c = 0; c < (size_t)columns; c++, column += m->column_step) {
        for (size_t r = 0; r < (size_t)rows; r++) {
            if (size == 4) /* A constant size makes the copy one instruction. */
                memcpy(out + r * out_step + c * 4, column + r * step, 4);
            else
                memcpy(out + r * out_step + c * 2, column + r * step, 2);
        }
    }
}

/* `type` is below 16. */
static uint64_t seed_of(const lks_stored *m, int row, int cell, unsigned type)
{
    /* XXH3 hardly mixes the seed of a short input, so nearby places are spread out first. */
    const uint64_t spread = 0x9e3779b97f4a7c15;

    return ((uint64_t)m->tensor << 32 | (uint64_t)row << 7 | cell << 4 | type) * spread;
}

uint64_t lks_stored_hash(const lks_stored *m, int row, int cell, const char *bytes)
{
    const size_t columns = m->cell_bounds[cell + 1] - m->cell_bounds[cell];

    return XXH3_64bits_withSeed(bytes, columns * lks_dtype_size(m->dtype),
                                seed_of(m, row, cell, m->dtype));
}

/* What so many columns take in a band. */
static size_t bytes_of(const lks_stored *m, int columns)
{
    return m->packed.codes ? LKS_CEIL_DIV((size_t)columns * lks_packed_bits(&m->packed), 8)
                           : columns * lks_dtype_size(m->dtype);
}

lks_band lks_band_alloc(const lks_stored *m, int first_column, int columns)
{
    const size_t rows = lks_stored_is_transposed(m) ? TRANSPOSED_ROWS : BAND_ROWS;
    int start = first_column, end = first_column + columns;

    for (int cell = 0; cell < m->n_cells; cell++) {
        if (lks_stored_has_cell(m, cell, first_column, columns)) {
            start = LKS_MIN(start, m->cell_bounds[cell]);
            end = LKS_MAX(end, m->cell_bounds[cell + 1]);
        }
    }

    /* An odd number of cache lines, so that a column's bytes do not compete for one set. */
    const size_t step = (LKS_CEIL_DIV(bytes_of(m, end - start), LINE_BYTES) | 1) * LINE_BYTES;
    const int groups = m->packed.codes ? lks_groups_in(m->scheme.group, start, end - start) : 0;
    return (lks_band){
        .stored = m,
        .most_rows = (int)rows,
        .first_column = start,
        .columns = end - start,
        .bytes = lks_alloc(rows, step),
        .step = step,
        .groups = groups,
        .scales = lks_alloc(rows * groups, sizeof(float)),
        .zeros = lks_alloc(rows * groups, 1),
    };
}

void lks_band_free(lks_band *band)
{
    free(band->bytes);
    free(band->scales);
    free(band->zeros);
}

void lks_band_read(lks_band *b, int first_row, int rows)
{
    const lks_stored *m = b->stored;
    int source_rows[TRANSPOSED_ROWS];

    b->first_row = first_row;
    b->rows = LKS_MIN(rows, b->most_rows);
    if (!m->packed.codes) {
        lks_stored_copy(m, first_row, b->rows, b->first_column, b->columns, b->bytes, b->step);
        return;
    }
    for (size_t r = 0; r < (size_t)b->rows; r++) {
        source_rows[r] = (int)lks_stored_row(m, first_row + r);
        lks_packed_scales(&m->packed, source_rows[r], b->first_column / m->scheme.group, b->groups,
                          b->scales + r * b->groups, b->zeros + r * b->groups);
    }
    lks_packed_copy(&m->packed, source_rows, b->rows, b->first_column, b->columns, b->bytes,
                    b->step);
}

uint64_t lks_band_hash(const lks_band *b, int row, int cell)
{
    const lks_stored *m = b->stored;
    const int start = m->cell_bounds[cell], columns = m->cell_bounds[cell + 1] - start;

    if (!lks_stored_has_cell(m, cell, b->first_column, b->columns))
        return 0;

    const char *bytes = b->bytes + row * b->step + bytes_of(m, start - b->first_column);
    if (!m->packed.codes)
        return lks_stored_hash(m, b->first_row + row, cell, bytes);

    const int group = m->scheme.group;
    const size_t first = (size_t)row * b->groups + start / group - b->first_column / group;
    const size_t groups = (size_t)lks_groups_in(group, start, columns);
    const unsigned type = PACKED_TYPE + (m->packed.packing == LKS_PACKED_SIGNED);
    uint64_t hash = seed_of(m, b->first_row + row, cell, type);

    hash = XXH3_64bits_withSeed(b->zeros + first, groups, hash);
    hash = XXH3_64bits_withSeed(b->scales + first, groups * sizeof(float), hash);
    return XXH3_64bits_withSeed(bytes, bytes_of(m, columns), hash);
}
