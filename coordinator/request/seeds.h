/* The seeds of requests that give none. Like a random number generator, there is one for the whole
 * process. Each is below 2^53, so that a client which reads JSON's numbers as doubles keeps it. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* From now on seeds are not random: each API key gets a sequence that depends only on `seed` and on
 * the key's number. Call it before starting threads. */
void lks_seeds_fix(uint64_t seed);

/* Any thread. */
lks_status lks_seeds_draw(int32_t api_key, uint64_t *out, lks_error *err);
