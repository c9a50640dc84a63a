/* Where an open checkpoint keeps each of the model's tensors, and the hash of their bytes.
 * Internal to model/.
 *
 * What is hashed is a cell: the part of one row that lies in one leaf, or the whole row if the
 * ranks do not split the columns. Every rank's share is made of whole cells. So the sum of the
 * hashes of the cells that a rank has copied can be checked against the coordinator's. */
#pragma once

#include "base/tree.h"
#include "model/checkpoint.h"
#include "model/safetensors.h"

/* The rows of the matrix [out][in] lie in groups, with other roles' rows between. Element (r, c) is
 * unaligned, at
 *     data + r / group_rows * group_step + r % group_rows * row_step + c * column_step
 * One of the last two steps is the size of an element. */
typedef struct {
    const char *data; /* NULL for a role that the model lacks */
    lks_dtype dtype;
    size_t group_rows, group_step, row_step, column_step;

    uint32_t tensor;
    int rows, columns;
    int n_cells, cell_bounds[LKS_LEAVES + 1]; /* the columns of a row's cells; some may be empty */
} lks_stored;

/* `tensor` is an lks_tensor_number. */
const lks_stored *lks_checkpoint_stored(const lks_checkpoint *checkpoint, uint32_t tensor);

static inline const char *lks_stored_at(const lks_stored *m, size_t row, size_t column)
{
    return m->data + row / m->group_rows * m->group_step + row % m->group_rows * m->row_step +
           column * m->column_step;
}

static inline bool lks_stored_is_transposed(const lks_stored *m)
{
    return m->column_step != lks_dtype_size(m->dtype);
}

/* Whether so many columns from `first` on hold this cell, and it is not empty. */
static inline bool lks_stored_has_cell(const lks_stored *m, int cell, int first, int columns)
{
    const int start = m->cell_bounds[cell], end = m->cell_bounds[cell + 1];

    return first <= start && start < end && end <= first + columns;
}

/* Copies a rectangle as it is stored, to rows that are `out_step` bytes apart. */
void lks_stored_copy(const lks_stored *m, int first_row, int rows, int first_column, int columns,
                     char *out, size_t out_step);

/* `bytes` are the cell's elements, side by side. The hash covers their place and type too. */
uint64_t lks_stored_hash(const lks_stored *m, int row, int cell, const char *bytes);
