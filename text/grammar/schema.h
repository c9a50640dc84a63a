/* Makes a JSON schema ready for the grammar engine. Safe from any thread. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "base/buf.h"
#include "base/error.h"

/* Zero is the default. */
typedef struct {
    bool compact;           /* no white space */
    const char *whitespace; /* a regex for each run of it; NULL: up to 32 characters */
    bool closed;            /* an object with `properties` has no others, unless it says so */
} lks_schema_options;

/* Appends the source of a LKS_GRAMMAR_JSON, which may also follow %json in a Lark grammar. Fails,
 * naming the keyword, if the engine would pass over one. `options` may be NULL. */
lks_status lks_schema_write(const json_t *schema, const lks_schema_options *options, lks_buf *out,
                            lks_error *err);
