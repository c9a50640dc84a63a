/* Typed, range-checked fields of a config file. Internal to model/.
 * A field that is null counts as absent, and an absent one leaves *value as it was. */
#pragma once

#include <jansson.h>

#include "model/arch.h"

/* NULL if the field is absent. `object` may be NULL, and so may `key`. */
const json_t *lks_setting(const json_t *object, const char *key);

/* For a setting whose null has a meaning of its own, so that leaving it out would be ambiguous. */
lks_status lks_setting_present(const json_t *object, const char *key, lks_error *err);

lks_status lks_setting_number(const json_t *object, const char *key, double low, double high,
                              double *value, lks_error *err);
lks_status lks_setting_int(const json_t *object, const char *key, int low, int high, int *value,
                           lks_error *err);
lks_status lks_setting_bool(const json_t *object, const char *key, bool *value, lks_error *err);

/* *value is borrowed from `object`. */
lks_status lks_setting_string(const json_t *object, const char *key, const char **value,
                              lks_error *err);

/* The name under which this file has the setting, else its usual one. NULL if the family has none.
 */
const char *lks_key_name(const json_t *root, const lks_arch *arch, lks_key key);

/* RoPE's settings that may stand beside its object as well as in it. The list ends with NULL. */
extern const char *const lks_rope_shared_keys[];

/* Changes config.json's object as the JSON text of --hf-overrides says. */
lks_status lks_overrides_apply(json_t *root, const char *text, lks_error *err);

/* Fails if a key of `object`, which may be NULL, is no key of `known` but a slip for one. */
lks_status lks_refuse_near_misses(const char *flag, json_t *object, json_t *known, lks_error *err);

/* Adds the ids of eos_token_id, which either config file may have. */
lks_status lks_eos_read(const json_t *root, lks_config *config, lks_error *err);
bool lks_config_has_eos(const lks_config *config, double token);

/* Gives a layer this type, which joins the config's unless it is there. */
void lks_set_layer_type(lks_config *config, int layer, const lks_layer_type *type);

/* These read the whole of config.json, in this order, once the sizes are known. */
lks_status lks_features_read(const json_t *root, lks_config *config, lks_error *err);
lks_status lks_rope_read(const json_t *root, lks_config *config, lks_mixer *mixer, lks_error *err);
lks_status lks_masks_read(const json_t *root, lks_config *config, lks_error *err);
lks_status lks_experts_read(const json_t *root, lks_config *config, lks_error *err);

/* The window, or 0, and the layers that have it. */
lks_status lks_window_read(const json_t *root, const lks_config *config, int *window,
                           bool slides[LKS_MAX_LAYERS], lks_error *err);

/* 0 if it hides nothing. Call it once RoPE is read, which may lengthen the context. */
int lks_window_in_force(const lks_config *config, int window);

lks_status lks_check_head_size(int head_dim, lks_error *err);

/* For lks_arch's read_layers. */
lks_status lks_gpt_oss_read(const json_t *root, lks_config *config, lks_error *err);
lks_status lks_gemma3_read(const json_t *root, lks_config *config, lks_error *err);
lks_status lks_gemma4_read(const json_t *root, lks_config *config, lks_error *err);
lks_status lks_ministral3_read(const json_t *root, lks_config *config, lks_error *err);
lks_status lks_delta_nets_read(const json_t *root, lks_config *config, lks_error *err);
