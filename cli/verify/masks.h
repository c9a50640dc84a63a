/* The conditions of constrained requests. They have probes and a baseline of their own, since one
 * masked row changes how a whole step is queued. */
#pragma once

#include "cli/verify/traffic.h"

/* Holds some of the probes to a grammar, if the model has a tokenizer, and some to a list of
 * tokens.
 */
lks_status lks_probes_constrain(lks_probes *probes, const lks_model_files *model,
                                const lks_engine_config *config, lks_error *err);

/* All of them at once: the baseline. It occurs if the masks change what `baseline` has. */
lks_trial_function lks_masks_baseline;
