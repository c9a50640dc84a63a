/* A multimodal checkpoint wraps a language model, which is all that Lockstep runs of it. Internal
 * to model/. */
#pragma once

#include "model/settings.h"

/* If `root` is a wrapper's config.json, makes it the language model's. */
lks_status lks_unwrap_config(json_t *root, lks_error *err);

/* What may stand for "model." before a tensor's name. Tools mix them up, so any goes with any
 * family. The list ends with NULL. */
extern const char *const lks_wrapped_prefixes[];

/* What stands before the head's name, given the other tensors' prefix. */
const char *lks_head_prefix(const char *prefix);

/* Whether it belongs to an encoder of images or sound, or to a draft head. */
bool lks_is_outside_language_model(const char *tensor);
