/* Copies rows of a rank's weight out of the mapped checkpoint. A file can change under its mapping,
 * so each byte is read from it once, and both the hash and the weight come from that copy. */
#include <assert.h>
#include <string.h>

#include "model/shard.h"
#include "model/stored.h"

/* A transposed tensor is read in bands, so that each cache line is fetched once. */
enum { TRANSPOSED_ROWS = 32 };

/* It holds the weight's rows from `first` up to `end`. */
typedef struct {
    char *data;
    lks_dtype dtype;
    size_t row_step;
    int first, end;
} target;

static uint64_t hash_row(const lks_stored *from, const lks_piece *piece, int row, const char *bytes)
{
    const size_t size = lks_dtype_size(from->dtype);
    uint64_t sum = 0;

    for (int cell = 0; cell < from->n_cells; cell++) {
        if (lks_stored_has_cell(from, cell, piece->first_column, piece->columns))
            sum += lks_stored_hash(from, row, cell,
                                   bytes + (from->cell_bounds[cell] - piece->first_column) * size);
    }
    return sum;
}

/* `spare` is NULL if the types are the same, and otherwise holds `rows` rows as they are stored. */
static uint64_t copy_rows(const target *to, int to_row, const lks_stored *from, int from_row,
                          int rows, const lks_piece *piece, char *spare)
{
    char *out = to->data + (to_row - to->first) * to->row_step, *copy = spare ? spare : out;
    const size_t step = spare ? piece->columns * lks_dtype_size(from->dtype) : to->row_step;
    uint64_t sum = 0;

    lks_stored_copy(from, from_row, rows, piece->first_column, piece->columns, copy, step);
    for (int r = 0; r < rows; r++) {
        sum += hash_row(from, piece, from_row + r, copy + r * step);
        if (spare)
            lks_convert(out + r * to->row_step, to->dtype, copy + r * step, from->dtype,
                        piece->columns);
    }
    return sum;
}

static uint64_t copy_piece(const target *to, const lks_stored *from, const lks_piece *piece)
{
    const int run = piece->run ? piece->run : piece->rows;
    const int band = lks_stored_is_transposed(from) ? TRANSPOSED_ROWS : 1;
    char *spare = to->dtype == from->dtype
                      ? NULL
                      : lks_alloc((size_t)band * piece->columns, lks_dtype_size(from->dtype));
    uint64_t sum = 0;

    for (int row = 0; row < piece->rows; row += run) {
        const int lands = piece->to_row + 2 * row;
        const int high = LKS_MIN(lands + LKS_MIN(run, piece->rows - row), to->end);
        const int shift = piece->first_row + row - lands;

        for (int low = LKS_MAX(lands, to->first); low < high; low += band)
            sum += copy_rows(to, low, from, low + shift, LKS_MIN(band, high - low), piece, spare);
    }
    free(spare);
    return sum;
}

static bool has_padding(const lks_weight *weight)
{
    int64_t covered = 0;

    for (int i = 0; i < weight->n_pieces; i++)
        covered += (int64_t)weight->pieces[i].rows * weight->pieces[i].columns;
    return covered < (int64_t)weight->rows * weight->columns;
}

uint64_t lks_weight_read(const lks_checkpoint *checkpoint, const lks_weight *weight, int first_row,
                         int n_rows, lks_dtype dtype, void *out)
{
    const target to = {out, dtype, weight->columns * lks_dtype_size(dtype), first_row,
                       first_row + n_rows};
    uint64_t digest = 0;

    assert(first_row >= 0 && n_rows >= 0 && first_row + n_rows <= weight->rows);
    if (has_padding(weight))
        memset(out, 0, n_rows * to.row_step);
    for (int i = 0; i < weight->n_pieces; i++) {
        const lks_piece *piece = &weight->pieces[i];

        digest += copy_piece(&to, lks_checkpoint_stored(checkpoint, piece->tensor), piece);
    }
    assert(weight->factor == 1 || dtype == LKS_F32);
    for (int i = 0; weight->factor != 1 && i < n_rows * weight->columns; i++)
        ((float *)out)[i] *= weight->factor;
    return digest;
}
