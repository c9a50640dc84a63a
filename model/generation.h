/* What generation_config.json says about sampling, with the flags that change it. */
#pragma once

#include "base/buf.h"
#include "model/config.h"

/* Adds the sampling defaults, the suppressed tokens and further EOS ids to a config that was
 * loaded from `dir`, and warns of each field that it does not apply.
 *
 * `source` is --generation-config: NULL or "auto" for the model's own file, "vllm" for its EOS ids
 * alone, or a folder. `overrides` is --override-generation-config: NULL or a JSON object. */
lks_status lks_generation_load(const char *dir, const char *source, const char *overrides,
                               lks_config *config, lks_error *err);

/* Appends what it read but the EOS ids, for a fingerprint. */
void lks_generation_describe(const lks_config *config, lks_buf *facts);

/* Logs what a request that sets nothing gets. */
void lks_generation_log(const lks_config *config);
