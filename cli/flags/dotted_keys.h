/* vLLM's way to write a JSON flag piece by piece:
 *
 *     --flag.a.b 1 --flag.c x --flag.d+ y,z      is      --flag
 * '{"a":{"b":1},"c":"x","d":["y","z"]}'
 *
 * A value is JSON if it can be, or else a size such as 32k, or else a string. */
#pragma once

#include "cli/flags/flags.h"

/* Sets the keys of `uses` in the JSON object `text`. The caller frees *out, NULL on failure. */
lks_status lks_set_dotted_keys(const char *text, const lks_flag_use *uses, size_t count, char **out,
                               lks_error *err);
