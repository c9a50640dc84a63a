/* The codes of a piece's rows: as they are stored, quantised here, or made up. Internal to model/.
 */
#pragma once

#include "model/shard.h"

/* Takes the piece's columns of a row, in the piece's scheme. */
typedef void lks_row_sink(void *context, const lks_piece *piece, int to_row, lks_codes row);

/* Gives `sink` each row of a quantised piece that lands from `first_row` up to `end_row`, and adds
 * to *digest. */
lks_status lks_piece_read_codes(const lks_checkpoint *checkpoint, const lks_piece *piece,
                                int first_row, int end_row, lks_row_sink *sink, void *context,
                                uint64_t *digest, lks_error *err);
