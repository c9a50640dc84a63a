/* JSON numbers that jansson refuses: integers past 64 bits, and reals past a double's range. A
 * model may write them in a call, which then comes back in a chat. In a tree, such a number is a
 * string of a NUL and its text. A template gets it as a float that prints as that text. */
#pragma once

#include <jansson.h>

#include "text/utf8.h"

/* json_loadb, but for those numbers. */
json_t *lks_json_load_big(lks_text text, size_t flags, json_error_t *error);

/* The text of one, which ends with a NUL. `data` is NULL for any other value. */
lks_text lks_big_number(const json_t *value);
