/* Turns flags into the engine's limits: the defaults, their ranges, and what the memory allows. */
#pragma once

#include "coordinator/engine/sampling.h"
#include "coordinator/runtime/model_files.h"

/* Checks the flags' ranges, which the other calls take on trust. */
lks_status lks_limits_check(const lks_options *o, lks_error *err);

/* Sets all that is known before the workers start: not the pages, the vocabulary or EOS. */
lks_status lks_limits_choose(const lks_options *options, const lks_model_files *model, bool cuda,
                             lks_engine_config *out, lks_error *err);

/* Sizes the cache, given that the tightest rank has room for `max_pages`. If one whole context
 * does not fit, that lowers a default max_model_len, and is LKS_EFULL for a given one. */
lks_status lks_limits_fit(const lks_options *options, bool cuda, uint64_t max_pages,
                          lks_engine_config *config, lks_error *err);
