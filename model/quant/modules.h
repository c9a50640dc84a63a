/* Gives schemes to matrices, by the names that a config has for their modules. Internal to model/.
 */
#pragma once

#include "model/settings.h"

enum { LKS_MAX_TENSOR_NAME = 256 };

/* What the config says of a role. Its code is LKS_CODE_NONE if it is dense. */
lks_scheme lks_configured_scheme(const lks_config *config, lks_role role, int layer);

/* Whether it is a matrix that --quantization fp8 and "all linear layers" mean, or the head. */
bool lks_is_linear(lks_role role);

/* Names the module whose weight has this role, such as "model.layers.3.mlp.up_proj". */
void lks_module_name(const lks_arch *arch, const char *prefix, lks_role role, int layer,
                     char name[LKS_MAX_TENSOR_NAME]);

/* The same for a role that each expert has, such as "model.layers.3.mlp.experts.7.up_proj". */
void lks_expert_name(const lks_arch *arch, const char *prefix, lks_role role, int layer, int expert,
                     char name[LKS_MAX_TENSOR_NAME]);

/* Each of these overrules the calls before it. Scheme 0 is dense. */

/* Finds or adds a scheme, and refuses a shape of group that the kernels lack. */
lks_status lks_scheme_add(lks_config *config, lks_scheme scheme, int *index, lks_error *err);

/* Every matrix of the layers. */
void lks_assign_layers(lks_config *config, int index);

/* `pattern` is "Linear", or "re:" and an expression that matches from a name's start, or a glob
 * that matches whole parts of a name. A layer's first expert stands for them all. */
lks_status lks_assign(lks_config *config, const char *pattern, int index, lks_error *err);

/* The same for each pattern in the list `key` of `object`, if it is there. */
lks_status lks_assign_list(lks_config *config, const json_t *object, const char *key, int index,
                           lks_error *err);
