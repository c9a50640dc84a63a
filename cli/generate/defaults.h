/* The request fields that were given as flags, as a JSON object. */
#pragma once

#include <jansson.h>

#include "cli/commands.h"
#include "coordinator/runtime/model_files.h"

enum { LKS_BATCH_MAX_TOKENS = 256 }; /* where neither a flag nor a native line sets max_tokens */

lks_status lks_batch_read_flags(const lks_generate_options *options, json_t *defaults,
                                lks_error *err);

/* Checks them on their own, before the workers start. It loads the tokenizer only for a constraint.
 */
lks_status lks_batch_check_defaults(json_t *defaults, lks_model_files *model, lks_error *err);
