/* The `settings_hash` of a result, by which --resume knows that a request has been edited. */
#pragma once

#include "coordinator/request/request.h"

typedef struct {
    char hex[17];
} lks_settings_hash;

/* Covers every field that shapes a result, as it stands after flags and defaults. The prompt, n,
 * the seed and max_tokens are left out, since the result shows them. */
lks_settings_hash lks_hash_settings(const lks_request *request);
