/* --quantization, and what the log says of a model's formats. */
#pragma once

#include "model/checkpoint.h"

/* Checks the flag's value without a model. NULL is fine. */
lks_status lks_quantization_check(const char *name, lks_error *err);

/* "fp8" has a dense model quantised as it loads. Otherwise `name` is NULL, or must be one of vLLM's
 * names for the checkpoint's own method. Call it before the checkpoint is opened. */
lks_status lks_quantization_choose(lks_config *config, const char *name, lks_error *err);

/* Says nothing of a dense model. `whose` is "model" or "draft model". */
void lks_quantization_log(const char *whose, const lks_config *config,
                          const lks_checkpoint *checkpoint);
