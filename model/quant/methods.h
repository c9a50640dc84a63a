/* Each method's quantization_config, read into config->quantization once the sizes are known.
 * Internal to model/. */
#pragma once

#include "model/quant/fields.h"
#include "model/quant/modules.h"

/* Where ModelOpt's older releases keep their settings. */
#define LKS_MODELOPT_FILE "hf_quant_config.json"

/* `root` is config.json's object, and `dir` its folder. */
lks_status lks_quantization_read(const json_t *root, const char *dir, lks_config *config,
                                 lks_error *err);

lks_status lks_compressed_tensors_read(const json_t *settings, lks_config *config, lks_error *err);
lks_status lks_modelopt_read(const json_t *settings, lks_config *config, lks_error *err);

/* Some releases list a mixture's layers in LKS_MODELOPT_FILE alone. */
bool lks_modelopt_lacks_layers(const json_t *settings);
