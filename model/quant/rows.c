#include "model/quant/rows.h"

#include <math.h>
#include <string.h>

#include "model/quant/dummy.h"
#include "model/stored.h"

/* Where a piece's row, counted from 0, lands in its weight. */
static int landing(const lks_piece *piece, int row)
{
    return piece->to_row + row + (piece->run ? row / piece->run * piece->run : 0);
}

/* How many of a piece's rows land before the weight's row `end`. */
static int rows_before(const lks_piece *piece, int end)
{
    const int run = piece->run, span = LKS_MAX(end - piece->to_row, 0);
    const int rows = run ? span / (2 * run) * run + LKS_MIN(span % (2 * run), run) : span;

    return LKS_MIN(rows, piece->rows);
}

static bool are_finite(const float *x, int n)
{
    bool all = true;

    for (int i = 0; i < n; i++)
        all &= isfinite(x[i]) != 0;
    return all;
}

static lks_status refuse_row(const lks_tensor *t, const char *fault, lks_error *err)
{
    return lks_fail(err, LKS_EFORMAT, "%s: tensor %s has %s", t->path, t->name, fault);
}

static lks_status unpack_row(const lks_band *band, int r, lks_codes out, lks_error *err)
{
    const lks_packed *p = &band->stored->packed;
    const size_t groups = (size_t)band->groups;

    lks_packed_expand(p, band->bytes + r * band->step, band->columns, out.codes);
    memcpy(out.scales, band->scales + r * groups, groups * sizeof *out.scales);
    memcpy(out.zeros, band->zeros + r * groups, groups);
    if (!lks_codes_are_valid(p->scheme.code, out.codes, band->columns))
        return refuse_row(p->codes,
                          p->scheme.code == LKS_CODE_E4M3 ? "a weight that is NaN"
                                                          : "a weight that does not fit in 4 bits",
                          err);
    if (!are_finite(out.scales, band->groups))
        return refuse_row(p->scales.tensor, "a scale that is not finite", err);
    if (!lks_codes_are_valid(p->scheme.code, out.zeros, band->groups))
        return refuse_row(p->zeros.tensor, "a zero point that does not fit in 4 bits", err);
    return LKS_OK;
}

/* The band has whole rows, so that every rank finds the same scale. `wide` holds one. */
static lks_status quantise_row(const lks_band *band, int r, const lks_piece *piece, float *wide,
                               lks_codes out, lks_error *err)
{
    lks_convert(wide, LKS_F32, band->bytes + r * band->step, band->stored->dtype,
                (size_t)band->columns);
    out.scales[0] = lks_e4m3_scale(wide, band->columns);
    if (!isfinite(out.scales[0]))
        return refuse_row(band->stored->source, "a weight that is not finite", err);
    lks_e4m3_quantise(wide + piece->first_column, out.scales[0], piece->columns, out.codes);
    return LKS_OK;
}

typedef struct {
    const lks_piece *piece;
    int first, end; /* of the piece's rows */
    lks_row_sink *sink;
    void *context;
    lks_codes row;
} reader;

static lks_status read_stored(const reader *r, const lks_stored *m, uint64_t *digest,
                              lks_error *err)
{
    const lks_piece *piece = r->piece;
    lks_band band = lks_band_alloc(m, piece->first_column, piece->columns);
    float *wide = m->packed.codes ? NULL : lks_alloc((size_t)band.columns, sizeof *wide);
    lks_status rc = LKS_OK;

    for (int first = r->first; rc == LKS_OK && first < r->end; first += band.rows) {
        lks_band_read(&band, piece->first_row + first, r->end - first);
        for (int i = 0; rc == LKS_OK && i < band.rows; i++) {
            for (int cell = 0; cell < m->n_cells; cell++)
                *digest += lks_band_hash(&band, i, cell);
            rc = wide ? quantise_row(&band, i, piece, wide, r->row, err)
                      : unpack_row(&band, i, r->row, err);
            if (rc == LKS_OK)
                r->sink(r->context, piece, landing(piece, first + i), r->row);
        }
    }
    free(wide);
    lks_band_free(&band);
    return rc;
}

lks_status lks_piece_read_codes(const lks_checkpoint *checkpoint, const lks_piece *piece,
                                int first_row, int end_row, lks_row_sink *sink, void *context,
                                uint64_t *digest, lks_error *err)
{
    const int groups = lks_groups_in(piece->scheme.group, piece->first_column, piece->columns);
    const reader r = {piece,
                      rows_before(piece, first_row),
                      rows_before(piece, end_row),
                      sink,
                      context,
                      lks_codes_alloc(1, LKS_ROUND_UP(piece->columns, 8), groups)};
    lks_status rc = LKS_OK;

    if (checkpoint && r.first < r.end)
        rc = read_stored(&r, lks_checkpoint_stored(checkpoint, piece->tensor), digest, err);
    for (int row = r.first; !checkpoint && row < r.end; row++) {
        lks_dummy_codes(piece, piece->first_row + row, r.row);
        sink(context, piece, landing(piece, row), r.row);
    }
    lks_codes_free(r.row);
    return rc;
}
