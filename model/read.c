/* Copies rows of a rank's weight out of the mapped checkpoint. A file can change under its mapping,
 * so each byte is read from it once, and both the hash and the weight come from that copy. */
#include <assert.h>
#include <string.h>

#include "model/quant/rows.h"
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

typedef struct {
    const target *to;
    float *wide; /* a row */
} decoder;

static void decode_row(void *context, const lks_piece *piece, int to_row, lks_codes row)
{
    const decoder *d = context;
    const lks_scheme *s = &piece->scheme;

    lks_codes_decode(s->code, s->group, piece->first_column % s->group, row, piece->columns,
                     d->wide);
    lks_convert(d->to->data + (to_row - d->to->first) * d->to->row_step, d->to->dtype, d->wide,
                LKS_F32, (size_t)piece->columns);
}

static lks_status decode_piece(const target *to, const lks_checkpoint *checkpoint,
                               const lks_piece *piece, uint64_t *digest, lks_error *err)
{
    decoder d = {to, lks_alloc((size_t)piece->columns, sizeof(float))};
    const lks_status rc =
        lks_piece_read_codes(checkpoint, piece, to->first, to->end, decode_row, &d, digest, err);

    free(d.wide);
    return rc;
}

lks_status lks_weight_read(const lks_checkpoint *checkpoint, const lks_weight *weight,
                           int first_row, int n_rows, lks_dtype dtype, void *out, uint64_t *digest,
                           lks_error *err)
{
    const target to = {out, dtype, weight->columns * lks_dtype_size(dtype), first_row,
                       first_row + n_rows};

    assert(first_row >= 0 && n_rows >= 0 && first_row + n_rows <= weight->rows);
    if (has_padding(weight))
        memset(out, 0, n_rows * to.row_step);
    for (int i = 0; i < weight->n_pieces; i++) {
        const lks_piece *piece = &weight->pieces[i];

        if (piece->scheme.code)
            LKS_TRY(decode_piece(&to, checkpoint, piece, digest, err));
        else
            *digest += copy_piece(&to, lks_checkpoint_stored(checkpoint, piece->tensor), piece);
    }
    assert((weight->addend == 0 && weight->factor == 1) || dtype == LKS_F32);
    for (int i = 0; weight->addend != 0 && i < n_rows * weight->columns; i++)
        ((float *)out)[i] += weight->addend;
    for (int i = 0; weight->factor != 1 && i < n_rows * weight->columns; i++)
        ((float *)out)[i] *= weight->factor;
    return LKS_OK;
}

typedef struct {
    const lks_weight *weight;
    int first_row;
    lks_codes rows;
} coded_target;

/* The weight's code may be wider than the piece's, and its groups smaller. */
static void place_row(void *context, const lks_piece *piece, int to_row, lks_codes row)
{
    const coded_target *to = context;
    const lks_weight *w = to->weight;
    const size_t r = (size_t)(to_row - to->first_row);
    const size_t first = r * lks_groups_in(w->group, w->phase, w->columns);
    const int groups = lks_groups_in(w->group, w->phase, piece->columns);
    const int shift = __builtin_ctz(piece->scheme.group / w->group);
    const int skipped = piece->first_column % piece->scheme.group / w->group;
    uint8_t *codes = to->rows.codes + r * w->columns;

    for (int g = 0; g < groups; g++) {
        to->rows.scales[first + g] = row.scales[(skipped + g) >> shift];
        to->rows.zeros[first + g] = row.zeros[(skipped + g) >> shift];
    }
    memcpy(codes, row.codes, (size_t)piece->columns);
    lks_codes_widen(piece->scheme.code, w->code, codes, piece->columns);

    /* Padding in the last group must decode to zero too. */
    const int end = LKS_MIN(w->columns, groups * w->group - w->phase);
    memset(codes + piece->columns, to->rows.zeros[first + groups - 1],
           (size_t)(end - piece->columns));
}

lks_status lks_weight_read_codes(const lks_checkpoint *checkpoint, const lks_weight *weight,
                                 int first_row, int n_rows, lks_codes out, uint64_t *digest,
                                 lks_error *err)
{
    coded_target to = {weight, first_row, out};

    assert(weight->code && first_row >= 0 && n_rows >= 0);
    for (int i = 0; i < weight->n_pieces; i++)
        LKS_TRY(lks_piece_read_codes(checkpoint, &weight->pieces[i], first_row, first_row + n_rows,
                                     place_row, &to, digest, err));
    return LKS_OK;
}
