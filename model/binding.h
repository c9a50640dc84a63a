/* Finds the tensor for each of a model's roles, and checks it against the config. Internal to
 * model/. `dir` only names the checkpoint in messages. */
#pragma once

#include "model/stored.h"

struct lks_checkpoint {
    lks_tensor_set set;
    lks_stored **stored; /* [tensor number][expert]; NULL for a role that the layer lacks */
    uint32_t n_numbers;
    const lks_tensor *kv_scales[LKS_MAX_LAYERS][2];
};

/* Fills in all but the set, which is open. Close the checkpoint whether or not this succeeds. */
lks_status lks_bind_tensors(lks_checkpoint *c, const char *dir, const lks_config *config,
                            lks_error *err);

/* A fine-tune that trains the head apart is often saved with its base model's config. */
void lks_untie_trained_head(lks_checkpoint *c, const char *dir, lks_config *config);
