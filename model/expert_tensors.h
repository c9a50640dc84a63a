/* Where a checkpoint keeps a layer's experts. Internal to model/.
 *
 *     separate      experts.3.gate_proj.weight [I][H], and likewise up_proj and down_proj
 *     stacked       experts.gate_up_proj [E][2I][H] and experts.down_proj [E][H][I]
 *     transposed    the same names, but [E][H][2I] and [E][I][H]
 *     packed        experts.gate_up_proj.weight_packed [E][2I][...], and so for a module's other
 *                   tensors; or gate_proj and up_proj apart
 *
 * One family comes in several layouts, so the tensors decide. Stacks are first cut into views, such
 * as experts.down_proj[3].weight, and then every expert is a module like any other. Packed ones
 * were quantised apart, so their views have the names of separate experts. */
#pragma once

#include "model/quant/modules.h"
#include "model/safetensors.h"

/* The family, with those of its rules that name the experts as this set does. */
lks_arch lks_find_expert_names(const lks_tensor_set *set, const lks_arch *arch, const char *prefix);

/* Replaces the model's stacks, with their biases and scales, by views of each expert. */
lks_status lks_unstack_experts(lks_tensor_set *set, const lks_config *config, const char *prefix,
                               lks_error *err);

typedef struct {
    char module[LKS_MAX_TENSOR_NAME];
    bool fused;      /* it holds both gate and up */
    bool transposed; /* if it is dense */
} lks_expert_module;

/* For a role that each expert has. If the set has no such module, this names the usual one. */
lks_expert_module lks_find_expert(const lks_tensor_set *set, const lks_config *config,
                                  const char *prefix, lks_role role, int layer, int expert);
