#include "model/expert_tensors.h"

#include <stdio.h>
#include <string.h>

#include "model/quant/packed.h"

enum { GATE_UP, DOWN, STACKS };
static const char *const stack_names[STACKS] = {"gate_up_proj", "down_proj"};

typedef struct {
    int count;
    lks_role roles[2];
} stack_roles;

static const stack_roles roles_of[STACKS] = {
    [GATE_UP] = {2, {LKS_ROLE_EXPERT_GATE, LKS_ROLE_EXPERT_UP}},
    [DOWN] = {1, {LKS_ROLE_EXPERT_DOWN}},
};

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

/* The tensors of a module, each of which compressed-tensors may stack. */
static const char *const module_parts[] = {
    ".weight",
    ".weight_packed",
    ".weight_scale",
    ".weight_global_scale",
    ".weight_zero_point",
    ".weight_shape",
    ".bias",
};

static bool has_router(const lks_tensor_set *set, const lks_arch *arch, const char *prefix)
{
    char module[LKS_MAX_TENSOR_NAME];

    lks_module_name(arch, prefix, LKS_ROLE_ROUTER, 0, module);
    return lks_module_weights(set, module);
}

/* Stacked experts have no module of their own, so then the router tells. */
lks_arch lks_find_expert_names(const lks_tensor_set *set, const lks_arch *arch, const char *prefix)
{
    char expert[LKS_MAX_TENSOR_NAME];
    lks_arch other = *arch;

    for (size_t i = 0; arch->other_rules && arch->other_rules[i]; i++) {
        other.rules = arch->other_rules[i];
        lks_expert_name(&other, prefix, LKS_ROLE_EXPERT_DOWN, 0, 0, expert);
        if (lks_module_weights(set, expert) ||
            (has_router(set, &other, prefix) && !has_router(set, arch, prefix)))
            return other;
    }
    return *arch;
}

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

/* Cuts one layer's stacks into views. */
typedef struct {
    lks_tensor_set *set;
    const lks_config *config;
    const char *prefix;
    int layer, experts;
    lks_tensor_changes *changes;
} cutter;

static const lks_tensor *find_stack(const cutter *c, const char *module, const char *suffix)
{
    char name[2 * LKS_MAX_TENSOR_NAME];

    snprintf(name, sizeof name, "%s%s", module, suffix);
    return lks_tensor_find(c->set, name);
}

static lks_status remove_stack(const cutter *c, const lks_tensor *stack, lks_error *err)
{
    if (stack->rank == 0 || stack->shape[0] != (uint64_t)c->experts)
        return lks_fail(err, LKS_EFORMAT,
                        "%s: tensor %s does not stack the %d experts that config.json calls for",
                        stack->path, stack->name, c->experts);
    LKS_PUSH(&c->changes->removed, stack);
    return LKS_OK;
}

/* The set takes over `name`. */
static void add_view(const cutter *c, lks_tensor view, char *name)
{
    LKS_PUSH(&c->set->names, name);
    view.name = name;
    LKS_PUSH(&c->changes->added, view);
}

/* Gives each expert a module with the stack's name, in which gate and up stay fused. */
static lks_status unstack(const cutter *c, const lks_tensor *stack, const char *module,
                          const char *part, lks_error *err)
{
    LKS_TRY(remove_stack(c, stack, err));
    for (int expert = 0; expert < c->experts; expert++)
        add_view(c, view_of(stack, (uint64_t)expert),
                 lks_format("%s[%d].%s", module, expert, part));
    return LKS_OK;
}

/* Gives the stack to the modules of separate experts. Gate and up take half of its rows each, or
 * share the only one. */
static lks_status separate(const cutter *c, const lks_tensor *stack, stack_roles of,
                           const char *part, lks_error *err)
{
    const lks_arch *arch = c->config->arch;
    const bool halves = of.count == 2 && stack->rank > 1 && stack->shape[1] > 1;
    char module[LKS_MAX_TENSOR_NAME];

    LKS_TRY(remove_stack(c, stack, err));
    /* Where a family's gate and up take turns, nothing says whether they still do. */
    if (halves && (stack->shape[1] % 2 || lks_arch_rule(arch, of.roles[0])->layout == LKS_BY_ROW))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%s: tensor %s cannot be divided between gate and up; store the two apart",
                        stack->path, stack->name);
    for (int expert = 0; expert < c->experts; expert++) {
        for (int i = 0; i < of.count; i++) {
            lks_tensor view = view_of(stack, (uint64_t)expert);

            if (halves) {
                view.shape[0] /= 2;
                view.bytes /= 2;
                view.data += i * view.bytes;
            }
            lks_expert_name(arch, c->prefix, of.roles[i], c->layer, expert, module);
            add_view(c, view, lks_format("%s.%s", module, part));
        }
    }
    return LKS_OK;
}

static lks_status cut_module(const cutter *c, const char *module, stack_roles of, lks_error *err)
{
    for (size_t i = 0; i < LKS_COUNT(module_parts); i++) {
        const lks_tensor *stack = find_stack(c, module, module_parts[i]);

        if (stack)
            LKS_TRY(separate(c, stack, of, module_parts[i] + 1, err));
    }
    return LKS_OK;
}

/* Blocks that were laid over gate and up together may be as many as those of the two apart, and
 * yet cover other rows. */
static lks_status check_blocks(const cutter *c, const char *module, lks_error *err)
{
    const lks_tensor *scales = find_stack(c, module, "_scale_inv");
    const int rows = c->config->quantization.schemes[1].block_rows; /* FP8 has one scheme. */
    const int width = lks_type_of(c->config, c->layer)->ffn.experts.width;

    if (!scales || !rows || width % rows <= rows / 2)
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED,
                    "%s: tensor %s cannot be divided between gate and up, whose %d rows are not "
                    "whole blocks; stack both the weights and the scales, or neither",
                    scales->path, scales->name, width);
}

/* transformers may save FP8 experts apart, and leave their scales stacked. */
static lks_status cut_parameters(const cutter *c, const char *module, stack_roles of,
                                 lks_error *err)
{
    const bool has_weights = find_stack(c, module, "") || find_stack(c, module, "_blocks");

    if (!has_weights && of.count == 2)
        LKS_TRY(check_blocks(c, module, err));
    for (size_t i = 0; i < LKS_COUNT(parts); i++) {
        const lks_tensor *stack = find_stack(c, module, parts[i].suffix);

        if (stack)
            LKS_TRY(has_weights ? unstack(c, stack, module, parts[i].part, err)
                                : separate(c, stack, of, parts[i].part, err));
    }
    return LKS_OK;
}

static lks_status cut_layer(const cutter *c, lks_error *err)
{
    char module[LKS_MAX_TENSOR_NAME];

    for (int stack = 0; stack < STACKS; stack++) {
        const stack_roles of = roles_of[stack];

        name_stack(c->config, c->prefix, c->layer, stack, module);
        LKS_TRY(cut_parameters(c, module, of, err));
        if (stack == GATE_UP)
            LKS_TRY(cut_module(c, module, of, err));
        for (int i = 0; i < of.count; i++) {
            lks_module_name(c->config->arch, c->prefix, of.roles[i], c->layer, module);
            LKS_TRY(cut_module(c, module, (stack_roles){1, {of.roles[i]}}, err));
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
    lks_tensor_changes changes = {0};
    lks_status rc = LKS_OK;

    for (int layer = 0; rc == LKS_OK && layer < config->layers; layer++) {
        const int experts = lks_type_of(config, layer)->ffn.experts.count;

        if (experts)
            rc = cut_layer(&(cutter){set, config, prefix, layer, experts, &changes}, err);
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
