/* Where an open checkpoint keeps each of the model's tensors, and the hash of their bytes.
 * Internal to model/.
 *
 * What is hashed is a cell: the part of one row that lies in one leaf, or the whole row if the
 * ranks do not split the columns. A quantised cell comes with the scales and zero points of the
 * groups that it touches. Every rank reads whole cells. So the sum of the hashes of the cells that
 * a rank has copied can be checked against the coordinator's. */
#pragma once

#include "base/tree.h"
#include "model/arch.h"
#include "model/checkpoint.h"
#include "model/quant/packed.h"

/* One role's matrix [out][in]. Its rows lie in groups, with other roles' rows between. */
typedef struct {
    const lks_tensor *source;                 /* of its weights or codes */
    size_t first_row, group_rows, group_step; /* see lks_stored_row */
    lks_scheme scheme;                        /* as it is stored, or as it is to be quantised */
    lks_packed packed;

    /* Of a dense tensor. The steps are in bytes, and one is the size of an element. */
    lks_dtype dtype;
    size_t row_step, column_step;

    uint32_t tensor;
    int rows, columns;
    int n_cells, cell_bounds[LKS_LEAVES + 1]; /* the columns of a row's cells; some may be empty */
} lks_stored;

/* `tensor` is an lks_tensor_number, or an lks_expert_tensor, that the model has. */
const lks_stored *lks_checkpoint_stored(const lks_checkpoint *checkpoint, uint32_t tensor);

/* The scales that the cache takes for a layer's keys or values, or NULL. */
const lks_tensor *lks_checkpoint_kv_scales(const lks_checkpoint *checkpoint, int layer,
                                           bool values);

/* By the tensors, or for dummy weights by the config. */
lks_scheme lks_scheme_of(const lks_config *config, const lks_checkpoint *checkpoint, lks_role role,
                         int layer);

/* The source's row that holds one of the role's. */
static inline size_t lks_stored_row(const lks_stored *m, size_t row)
{
    return m->first_row + row / m->group_rows * m->group_step + row % m->group_rows;
}

/* An element of a dense tensor. It is not aligned. */
static inline const char *lks_stored_at(const lks_stored *m, size_t row, size_t column)
{
    return m->source->data + lks_stored_row(m, row) * m->row_step + column * m->column_step;
}

static inline bool lks_stored_is_transposed(const lks_stored *m)
{
    return m->packed.codes ? lks_packed_is_transposed(&m->packed)
                           : m->column_step != lks_dtype_size(m->dtype);
}

/* Whether a rank that needs so many columns from `first` on reads this cell. */
static inline bool lks_stored_has_cell(const lks_stored *m, int cell, int first, int columns)
{
    const int start = m->cell_bounds[cell], end = m->cell_bounds[cell + 1];

    return start < end && start < first + columns && first < end;
}

/* Copies a rectangle of a dense tensor as it is stored, to rows that are `out_step` bytes apart. */
void lks_stored_copy(const lks_stored *m, int first_row, int rows, int first_column, int columns,
                     char *out, size_t out_step);

/* `bytes` are a dense cell's elements, side by side. The hash covers their place and type too. */
uint64_t lks_stored_hash(const lks_stored *m, int row, int cell, const char *bytes);

/* A copy of some rows' cells, dense or quantised. It is row-major, and otherwise as stored. */
typedef struct {
    const lks_stored *stored;
    int first_row, rows, most_rows;
    int first_column, columns;
    char *bytes;
    size_t step;

    /* Of a quantised tensor: [rows][groups], from the first column's group on. */
    int groups;
    float *scales;
    uint8_t *zeros;
} lks_band;

/* For the cells that hold these columns. */
lks_band lks_band_alloc(const lks_stored *m, int first_column, int columns);
void lks_band_free(lks_band *band);

/* Reads as many of the rows as the band holds, which is a multiple of 16. */
void lks_band_read(lks_band *band, int first_row, int rows);

/* `row` counts from the band's first. 0 for a cell that it lacks. */
uint64_t lks_band_hash(const lks_band *band, int row, int cell);
