#include "model/expert_tensors.h"

#include <stdio.h>
#include <string.h>

#include "model/quant/packed.h"

enum { GATE_UP, DOWN, STACKS };
static const char *const stack_names[STACKS] = {"gate_up_proj", "down_proj"};

/* What follows a stack's name, and what a module of its own would call that tensor. */
static const struct {
    const char *suffix, *part;
} parts[] = {
    {"", "weight"},
    {"_bias", "bias"},
    {"_blocks", "weight"}, /* MXFP4 */
    {"_scales", "weight_scale"},
    {"_scale_inv", "weight_scale_inv"}, /* FP8 */
    {"_activation_scale", "activation_scale"},
};

/* Such as "model.layers.2.mlp.experts.down_proj". */
static void name_stack(const lks_config *config, const char *prefix, int layer, int stack,
                       char name[LKS_MAX_TENSOR_NAME])
{
    const char *own = lks_arch_rule(config->arch, LKS_ROLE_EXPERT_DOWN)->name;
    const int length = (int)(strstr(own, "experts.") - own);

    snprintf(name, LKS_MAX_TENSOR_NAME, "%s%s%d.%.*sexperts.%s", prefix, config->arch->layer_prefix,
             layer, length, own, stack_names[stack]);
}

static lks_tensor view_of(const lks_tensor *stack, uint64_t expert)
{
    lks_tensor view = *stack;

    view.rank--;
    memcpy(view.shape, stack->shape + 1, (size_t)view.rank * sizeof *view.shape);
    if (view.rank == 3) /* MXFP4 has an axis for the bytes of a block. */
        view.shape[1] *= view.shape[--view.rank];
    view.bytes /= stack->shape[0];
    view.data += expert * view.bytes;
    return view;
}

static lks_status unstack(lks_tensor_set *set, const char *module, int experts,
                          lks_tensor_changes *changes, lks_error *err)
{
    char name[2 * LKS_MAX_TENSOR_NAME];

    for (size_t i = 0; i < LKS_COUNT(parts); i++) {
        snprintf(name, sizeof name, "%s%s", module, parts[i].suffix);

        const lks_tensor *stack = lks_tensor_find(set, name);
        if (!stack)
            continue;
        if (stack->rank == 0 || stack->shape[0] != (uint64_t)experts)
            return lks_fail(
                err, LKS_EFORMAT,
                "%s: tensor %s does not stack the %d experts that config.json calls for",
                stack->path, stack->name, experts);
        LKS_PUSH(&changes->removed, stack);
        for (int expert = 0; expert < experts; expert++) {
            lks_tensor view = view_of(stack, (uint64_t)expert);

            LKS_PUSH(&set->names, lks_format("%s[%d].%s", module, expert, parts[i].part));
            view.name = set->names.items[set->names.count - 1];
            LKS_PUSH(&changes->added, view);
        }
    }
    return LKS_OK;
}

/* The weights of one expert of a stack, or NULL. Sets `module` to their module's name. */
static const lks_tensor *find_view(const lks_tensor_set *set, const lks_config *config,
                                   const char *prefix, int layer, int stack, int expert,
                                   char module[LKS_MAX_TENSOR_NAME])
{
    name_stack(config, prefix, layer, stack, module);

    const size_t length = strlen(module);
    snprintf(module + length, LKS_MAX_TENSOR_NAME - length, "[%d]", expert);
    return lks_module_weights(set, module);
}

/* Only one stack's shape may show whether both are transposed, and quantised ones never are. */
static lks_status check_alike(const lks_tensor_set *set, const lks_config *config,
                              const char *prefix, int layer, lks_error *err)
{
    char module[LKS_MAX_TENSOR_NAME];
    const lks_tensor *up = find_view(set, config, prefix, layer, GATE_UP, 0, module);
    const lks_tensor *down = find_view(set, config, prefix, layer, DOWN, 0, module);

    if (up && down ? strcmp(up->dtype, down->dtype) == 0 : up == down)
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED,
                    "%s: the experts of layer %d must have both %s and %s stacked, in one type",
                    (up ? up : down)->path, layer, stack_names[GATE_UP], stack_names[DOWN]);
}

lks_status lks_unstack_experts(lks_tensor_set *set, const lks_config *config, const char *prefix,
                               lks_error *err)
{
    char module[LKS_MAX_TENSOR_NAME];
    lks_tensor_changes changes = {0};
    lks_status rc = LKS_OK;

    for (int layer = 0; layer < config->layers; layer++) {
        const int experts = lks_type_of(config, layer)->ffn.experts.count;

        for (int stack = 0; rc == LKS_OK && experts && stack < STACKS; stack++) {
            name_stack(config, prefix, layer, stack, module);
            rc = unstack(set, module, experts, &changes, err);
        }
    }
    if (rc == LKS_OK && changes.added.count)
        rc = lks_tensor_set_change(set, &changes, err);
    for (int layer = 0; rc == LKS_OK && changes.added.count && layer < config->layers; layer++)
        rc = check_alike(set, config, prefix, layer, err);
    free(changes.removed.items);
    free(changes.added.items);
    return rc;
}

/* One of the two matrices may be square, but never both. */
static bool is_transposed(const lks_tensor_set *set, const lks_config *config, const char *prefix,
                          int layer)
{
    const int width = lks_type_of(config, layer)->ffn.experts.width;
    const bool by_down = 2 * width == config->hidden;
    char module[LKS_MAX_TENSOR_NAME];
    const lks_tensor *t =
        find_view(set, config, prefix, layer, by_down ? DOWN : GATE_UP, 0, module);

    return t && t->rank == 2 && t->shape[0] == (uint64_t)(by_down ? width : config->hidden);
}

lks_expert_module lks_find_expert(const lks_tensor_set *set, const lks_config *config,
                                  const char *prefix, lks_role role, int layer, int expert)
{
    const int stack = lks_roles[role].rows == LKS_AXIS_HIDDEN ? DOWN : GATE_UP;
    lks_expert_module found = {0};

    if (find_view(set, config, prefix, layer, stack, expert, found.module)) {
        found.fused = stack == GATE_UP;
        found.transposed =
            lks_roles[role].columns != LKS_AXIS_NONE && is_transposed(set, config, prefix, layer);
    } else {
        lks_expert_name(config->arch, prefix, role, layer, expert, found.module);
    }
    return found;
}
