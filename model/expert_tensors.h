/* Where a checkpoint keeps a layer's experts. Internal to model/.
 *
 *     separate      experts.3.gate_proj.weight [I][H], and likewise up_proj and down_proj
 *     stacked       experts.gate_up_proj [E][2I][H] and experts.down_proj [E][H][I]
 *     transposed    the same names, but [E][H][2I] and [E][I][H]
 *
 * One family comes in several layouts, so the tensors decide. Stacks are first cut into views, such
 * as experts.down_proj[3].weight, and then every expert is a module like any other. */
#pragma once

#include "model/quant/modules.h"
#include "model/safetensors.h"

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
