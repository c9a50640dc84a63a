/* The quantised weights of --load-format dummy. Internal to model/.
 *
 * A GPU's clock falls with the bits that toggle, so timings need codes that are spread as a real
 * model's are: a bell that fills the range. Each depends on its place in the whole tensor alone. */
#pragma once

#include "model/quant/codes.h"
#include "model/shard.h"

/* Makes the piece's columns of one of the tensor's rows. out.codes has room for a multiple of 8. */
void lks_dummy_codes(const lks_piece *piece, int row, lks_codes out);
