/* Finds the method, and reads those whose settings are flat: fp8, MXFP4, AWQ and GPTQ. */
#include "model/quant/methods.h"

#include <string.h>

#include "base/mem.h"
#include "model/files.h"

/* Gives the scheme to all of the layers' matrices, but for those that the config leaves out. */
static lks_status assign_all(const json_t *settings, lks_scheme scheme, lks_config *c,
                             lks_error *err)
{
    int index;

    LKS_TRY(lks_scheme_add(c, scheme, &index, err));
    lks_assign_layers(c, index);
    if (json_is_true(lks_setting(settings, "lm_head")))
        LKS_TRY(lks_assign(c, "lm_head", index, err));
    LKS_TRY(lks_assign_list(c, settings, "ignored_layers", 0, err));
    return lks_assign_list(c, settings, "modules_to_not_convert", 0, err);
}

static lks_status read_fp8(const json_t *settings, lks_config *c, lks_error *err)
{
    lks_scheme scheme = {LKS_CODE_E4M3, LKS_WHOLE_AXIS, LKS_WHOLE_AXIS, .input_bits = 8};

    LKS_TRY(lks_read_choice(settings, "fmt", LKS_CHOICES("e4m3"), NULL, err));
    LKS_TRY(lks_read_choice(settings, "expert_dtype", LKS_CHOICES("fp8"), NULL, err));
    LKS_TRY(lks_read_choice(settings, "activation_scheme", LKS_CHOICES("dynamic", "static"), NULL,
                            err));
    LKS_TRY(lks_read_block_size(settings, "weight_block_size", &scheme, err));
    return assign_all(settings, scheme, c, err);
}

/* As gpt-oss is published: only the experts are quantised. */
static lks_status read_mxfp4(const json_t *settings, lks_config *c, lks_error *err)
{
    const lks_scheme scheme = {LKS_CODE_E2M1, .block_rows = 1, .group = 32, .e8m0_scales = true};
    int index;

    LKS_TRY(lks_scheme_add(c, scheme, &index, err));
    LKS_TRY(lks_assign(c, "experts", index, err));
    return lks_assign_list(c, settings, "modules_to_not_convert", 0, err);
}

static lks_status read_awq(const json_t *settings, lks_config *c, lks_error *err)
{
    lks_scheme scheme = {LKS_CODE_UINT4, .block_rows = 1, .group = 128};
    bool zero_point = true;

    LKS_TRY(lks_read_choice(settings, "version", LKS_CHOICES("gemm"), NULL, err));
    LKS_TRY(lks_read_choice(settings, "format", LKS_CHOICES("gemm"), NULL, err));
    if (json_string_value(lks_setting(settings, "backend")) &&
        strcasecmp(json_string_value(lks_setting(settings, "backend")), "llm-awq") == 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "llm-awq's layout is not supported; AutoAWQ's is");
    LKS_TRY(lks_read_integer_bits(settings, "bits", &scheme, err));
    if (scheme.code != LKS_CODE_UINT4)
        return lks_fail(err, LKS_EUNSUPPORTED, "AWQ is supported in 4 bits only");
    LKS_TRY(lks_read_group_size(settings, &scheme, err));
    LKS_TRY(lks_setting_bool(settings, "zero_point", &zero_point, err));
    scheme.asymmetric = zero_point;
    return assign_all(settings, scheme, c, err);
}

typedef struct {
    lks_scheme scheme;
    bool act_order, static_groups;
} gptq_settings;

static lks_status read_gptq_settings(const json_t *object, gptq_settings *g, lks_error *err)
{
    bool symmetric = !g->scheme.asymmetric;

    LKS_TRY(lks_read_integer_bits(object, "bits", &g->scheme, err));
    LKS_TRY(lks_read_group_size(object, &g->scheme, err));
    LKS_TRY(lks_setting_bool(object, "sym", &symmetric, err));
    LKS_TRY(lks_setting_bool(object, "desc_act", &g->act_order, err));
    LKS_TRY(lks_setting_bool(object, "static_groups", &g->static_groups, err));
    g->scheme.asymmetric = !symmetric;
    if (g->act_order && !g->static_groups && g->scheme.group != LKS_WHOLE_AXIS)
        return lks_fail(err, LKS_EUNSUPPORTED, "desc_act: " LKS_ACT_ORDER_REFUSAL);
    return LKS_OK;
}

/* A key of `dynamic` is an expression, after "-:" to leave modules out or an optional "+:". */
static lks_status read_gptq_rule(const char *key, const json_t *changes, gptq_settings g,
                                 lks_config *c, lks_error *err)
{
    const bool excludes = strncmp(key, "-:", 2) == 0;
    int index = 0;

    if (!excludes) {
        LKS_TRY(read_gptq_settings(changes, &g, err));
        LKS_TRY(lks_scheme_add(c, g.scheme, &index, err));
    }

    char *pattern = lks_format("re:%s", excludes || strncmp(key, "+:", 2) == 0 ? key + 2 : key);
    const lks_status rc = lks_assign(c, pattern, index, err);
    free(pattern);
    return rc;
}

/* The first rule that matches a module counts, so they are applied from the last. */
static lks_status read_gptq_rules(const json_t *rules, gptq_settings g, lks_config *c,
                                  lks_error *err)
{
    LKS_VEC(const char *) keys = {0};
    lks_status rc = LKS_OK;
    const char *key;
    json_t *changes;

    json_object_foreach ((json_t *)rules, key, changes)
        LKS_PUSH(&keys, key);
    while (rc == LKS_OK && keys.count > 0) {
        key = keys.items[--keys.count];
        rc = read_gptq_rule(key, json_object_get(rules, key), g, c, err);
    }
    free(keys.items);
    return rc == LKS_OK ? rc : lks_error_wrap(err, "dynamic");
}

static lks_status read_gptq(const json_t *settings, lks_config *c, lks_error *err)
{
    static const char *const formats[] = {"gptq", "gptq_v2", NULL};
    gptq_settings g = {.scheme = {LKS_CODE_UINT4, .block_rows = 1, .group = 128}};
    int format = 0;

    LKS_TRY(lks_read_choice(settings, "format", formats, &format, err));
    LKS_TRY(lks_read_choice(settings, "checkpoint_format", formats, &format, err));
    LKS_TRY(lks_read_choice(settings, "pack_dtype", LKS_CHOICES("int32"), NULL, err));
    if (json_is_true(lks_setting(settings, "is_marlin_format")))
        return lks_fail(err, LKS_EUNSUPPORTED, "Marlin's layout is not supported; GPTQ's is");
    if (lks_setting(settings, "rotation") || lks_setting(settings, "adapter"))
        return lks_fail(err, LKS_EUNSUPPORTED, "GPTQ with a rotation or adapter is not supported");
    c->quantization.zeros_less_one = format == 0;
    LKS_TRY(read_gptq_settings(settings, &g, err));
    LKS_TRY(assign_all(settings, g.scheme, c, err));
    return read_gptq_rules(lks_setting(settings, "dynamic"), g, c, err);
}

static lks_status read_method(const json_t *settings, lks_config *c, lks_error *err)
{
    static lks_status (*const readers[LKS_METHODS])(const json_t *, lks_config *, lks_error *) = {
        [LKS_METHOD_FP8] = read_fp8,
        [LKS_METHOD_COMPRESSED_TENSORS] = lks_compressed_tensors_read,
        [LKS_METHOD_AWQ] = read_awq,
        [LKS_METHOD_GPTQ] = read_gptq,
        [LKS_METHOD_MODELOPT] = lks_modelopt_read,
        [LKS_METHOD_MXFP4] = read_mxfp4,
    };
    const char *names[LKS_METHODS] = {0};
    int index = lks_setting(settings, "quant_algo") ? LKS_METHOD_MODELOPT - 1 : -1;

    memcpy(names, lks_method_names + 1, (LKS_METHODS - 1) * sizeof *names);
    LKS_TRY(lks_read_choice(settings, "quant_method", names, &index, err));
    if (index < 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "it names no quant_method");
    c->quantization.method = (lks_quant_method)(index + 1);
    return readers[index + 1](settings, c, err);
}

static lks_status read_modelopt_file(const char *dir, lks_config *c, lks_error *err)
{
    char *path = lks_format("%s/" LKS_MODELOPT_FILE, dir);
    json_t *root;
    lks_status rc = lks_read_json(path, &root, err);

    c->quantization.method = LKS_METHOD_MODELOPT;
    if (rc == LKS_OK && lks_modelopt_read(root, c, err) != LKS_OK)
        rc = lks_error_wrap(err, LKS_MODELOPT_FILE);
    json_decref(root);
    free(path);
    return rc;
}

lks_status lks_quantization_read(const json_t *root, const char *dir, lks_config *config,
                                 lks_error *err)
{
    static const char *const keys[] = {"quantization_config", "compression_config"};
    const bool has_file = lks_file_exists(dir, LKS_MODELOPT_FILE);

    if (lks_setting(root, "quantization"))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "this checkpoint is quantised for MLX, which is not supported");
    for (size_t i = 0; i < LKS_COUNT(keys); i++) {
        const json_t *settings = lks_setting(root, keys[i]);

        if (settings && !(has_file && lks_modelopt_lacks_layers(settings)))
            return read_method(settings, config, err) == LKS_OK
                       ? LKS_OK
                       : lks_error_wrap(err, "%s", keys[i]);
    }
    return has_file ? read_modelopt_file(dir, config, err) : LKS_OK;
}
