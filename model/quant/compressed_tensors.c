/* The settings of compressed-tensors, which llm-compressor writes. */
#include <string.h>

#include "base/mem.h"
#include "model/quant/methods.h"

static lks_status check_format(const json_t *object, lks_error *err)
{
    return lks_read_choice(object, "format",
                           LKS_CHOICES("float-quantized", "int-quantized", "naive-quantized",
                                       "pack-quantized", "nvfp4-pack-quantized",
                                       "mxfp4-pack-quantized", "mxfp8-quantized",
                                       "mixed-precision"),
                           NULL, err);
}

static lks_status read_code(const json_t *weights, lks_scheme *s, lks_error *err)
{
    int is_float = 0, bits = 8;
    bool symmetric = true;

    LKS_TRY(lks_read_choice(weights, "type", LKS_CHOICES("int", "float"), &is_float, err));
    LKS_TRY(lks_setting_bool(weights, "symmetric", &symmetric, err));
    s->asymmetric = !symmetric;
    s->code = LKS_CODE_UINT8;
    if (!is_float)
        return lks_read_integer_bits(weights, "num_bits", s, err);
    LKS_TRY(lks_setting_int(weights, "num_bits", 1, 64, &bits, err));
    if ((bits != 4 && bits != 8) || !symmetric)
        return lks_fail(err, LKS_EUNSUPPORTED, "%sFP%d is not supported; symmetric FP4 and FP8 are",
                        symmetric ? "" : "asymmetric ", bits);
    s->code = bits == 4 ? LKS_CODE_E2M1 : LKS_CODE_E4M3;
    return LKS_OK;
}

static lks_status read_strategy(const json_t *weights, lks_scheme *s, lks_error *err)
{
    enum { TENSOR, CHANNEL, GROUP, TENSOR_GROUP, BLOCK };
    int strategy = lks_setting(weights, "group_size") ? GROUP : TENSOR;

    LKS_TRY(lks_read_choice(weights, "strategy",
                            LKS_CHOICES("tensor", "channel", "group", "tensor_group", "block"),
                            &strategy, err));
    s->block_rows = strategy == TENSOR ? LKS_WHOLE_AXIS : 1;
    s->group = LKS_WHOLE_AXIS;
    s->global_scale = strategy == TENSOR_GROUP;
    if (strategy == TENSOR || strategy == CHANNEL)
        return LKS_OK;
    LKS_TRY(
        lks_setting_present(weights, strategy == BLOCK ? "block_structure" : "group_size", err));
    s->e8m0_scales = s->code == LKS_CODE_E2M1 && strategy == GROUP;
    return strategy == BLOCK ? lks_read_block_size(weights, "block_structure", s, err)
                             : lks_read_group_size(weights, s, err);
}

/* "weight" and "static" order the columns only while quantising. */
static lks_status check_order(const json_t *weights, const lks_scheme *s, lks_error *err)
{
    const json_t *order = lks_setting(weights, "actorder");
    const char *name = json_string_value(order);

    if (!order || json_is_false(order) || s->group == LKS_WHOLE_AXIS ||
        (name && (strcasecmp(name, "weight") == 0 || strcasecmp(name, "static") == 0)))
        return LKS_OK;
    return lks_fail(err, LKS_EUNSUPPORTED, "actorder: " LKS_ACT_ORDER_REFUSAL);
}

static lks_status read_group(const json_t *group, lks_config *c, int *index, lks_error *err)
{
    const json_t *weights = lks_setting(group, "weights");
    lks_scheme s = {0};

    *index = 0;
    if (!json_is_object(group) || (weights && !json_is_object(weights)))
        return lks_fail(err, LKS_EFORMAT,
                        "it must be an object, with the weights' settings in one");
    if (!weights) /* It quantises activations alone. */
        return LKS_OK;
    LKS_TRY(check_format(group, err));
    LKS_TRY(read_code(weights, &s, err));
    LKS_TRY(read_strategy(weights, &s, err));
    LKS_TRY(check_order(weights, &s, err));
    LKS_TRY(lks_setting_int(lks_setting(group, "input_activations"), "num_bits", 1, 64,
                            &s.input_bits, err));
    return lks_scheme_add(c, s, index, err);
}

typedef struct {
    const char *pattern;
    int scheme;
} target;

typedef LKS_VEC(target) target_list;

static lks_status add_targets(const json_t *group, lks_config *c, target_list *list, lks_error *err)
{
    const json_t *patterns = lks_setting(group, "targets");
    int scheme;

    LKS_TRY(read_group(group, c, &scheme, err));
    for (size_t i = 0; scheme && i < json_array_size(patterns); i++) {
        const char *pattern = json_string_value(json_array_get(patterns, i));

        if (!pattern)
            return lks_fail(err, LKS_EFORMAT, "targets must be a list of strings");
        LKS_PUSH(list, (target){pattern, scheme});
    }
    return LKS_OK;
}

static int generality(const char *pattern)
{
    return strcmp(pattern, "Linear") == 0 ? 2 : strncmp(pattern, "re:", 3) == 0;
}

/* As in the library: a module's name beats the expressions, in the order of their text, and they
 * beat its class. */
static int by_precedence(const void *left, const void *right)
{
    const char *a = ((const target *)left)->pattern, *b = ((const target *)right)->pattern;

    return generality(a) != generality(b) ? generality(a) - generality(b) : strcmp(a, b);
}

static lks_status read_groups(const json_t *groups, lks_config *c, lks_error *err)
{
    target_list list = {0};
    lks_status rc = LKS_OK;
    const char *name;
    json_t *group;

    json_object_foreach ((json_t *)groups, name, group) {
        if (rc == LKS_OK && add_targets(group, c, &list, err) != LKS_OK)
            rc = lks_error_wrap(err, "%.100s", name);
    }
    if (list.count > 1)
        qsort(list.items, list.count, sizeof *list.items, by_precedence);
    for (size_t i = list.count; rc == LKS_OK && i-- > 0;)
        rc = lks_assign(c, list.items[i].pattern, list.items[i].scheme, err);
    free(list.items);
    return rc;
}

static bool quantises_weights(const json_t *groups)
{
    const char *name;
    json_t *group;

    json_object_foreach ((json_t *)groups, name, group) {
        if (lks_setting(group, "weights"))
            return true;
    }
    return false;
}

lks_status lks_compressed_tensors_read(const json_t *settings, lks_config *config, lks_error *err)
{
    const json_t *groups = lks_setting(settings, "config_groups");

    if (lks_read_choice(lks_setting(settings, "sparsity_config"), "format", LKS_CHOICES("dense"),
                        NULL, err) != LKS_OK)
        return lks_error_wrap(err, "sparsity_config");
    if (json_object_size(lks_setting(settings, "transform_config")) > 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "transform_config is not supported");
    if (quantises_weights(groups))
        LKS_TRY(check_format(settings, err));
    config->quantization.kv_scheme = lks_read_kv_scheme(settings);
    LKS_TRY(read_groups(groups, config, err));
    return lks_assign_list(config, settings, "ignore", 0, err);
}
