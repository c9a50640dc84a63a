/* The settings of NVIDIA's ModelOpt, from config.json or LKS_MODELOPT_FILE. */
#include <string.h>

#include "model/quant/methods.h"

static const char *const algorithms[] = {
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", NULL,
};
static const lks_scheme schemes[LKS_COUNT(algorithms) - 1] = {
    {LKS_CODE_E4M3, LKS_WHOLE_AXIS, LKS_WHOLE_AXIS, .input_bits = 8},
    {LKS_CODE_E4M3, 1, LKS_WHOLE_AXIS, .input_bits = 8},
    {LKS_CODE_E4M3, 128, 128, .input_bits = 0},
    {LKS_CODE_E2M1, 1, 16, .global_scale = true, .input_bits = 4},
    {LKS_CODE_E2M1, 1, 16, .global_scale = true},
};

static lks_status read_algorithm(const json_t *object, lks_config *c, int *index, lks_error *err)
{
    int algorithm = -1;

    LKS_TRY(lks_read_choice(object, "quant_algo", algorithms, &algorithm, err));
    if (algorithm < 0)
        return lks_fail(err, LKS_EFORMAT, "quant_algo is missing");

    lks_scheme scheme = schemes[algorithm];
    if (scheme.code == LKS_CODE_E2M1)
        LKS_TRY(lks_read_group_size(object, &scheme, err));
    return lks_scheme_add(c, scheme, index, err);
}

static bool is_mixture(const json_t *settings)
{
    const char *algorithm = json_string_value(lks_setting(settings, "quant_algo"));

    return algorithm && strcasecmp(algorithm, "MIXED_PRECISION") == 0;
}

bool lks_modelopt_lacks_layers(const json_t *settings)
{
    return is_mixture(settings) && !lks_setting(settings, "quantized_layers");
}

static lks_status read_mixture(const json_t *settings, lks_config *c, lks_error *err)
{
    const char *module;
    json_t *entry;
    int index;

    LKS_TRY(lks_setting_present(settings, "quantized_layers", err));
    json_object_foreach (json_object_get(settings, "quantized_layers"), module, entry) {
        if (read_algorithm(entry, c, &index, err) != LKS_OK ||
            lks_assign(c, module, index, err) != LKS_OK)
            return lks_error_wrap(err, "quantized_layers: %.200s", module);
    }
    return LKS_OK;
}

lks_status lks_modelopt_read(const json_t *settings, lks_config *config, lks_error *err)
{
    const char *algorithm = NULL;
    int index;

    if (lks_setting(settings, "quantization"))
        settings = lks_setting(settings, "quantization");
    config->quantization.kv_scheme = lks_read_kv_scheme(settings);
    LKS_TRY(lks_setting_string(settings, "quant_algo", &algorithm, err));
    if (is_mixture(settings)) {
        LKS_TRY(read_mixture(settings, config, err));
    } else if (algorithm) { /* A checkpoint may quantise its cache alone. */
        LKS_TRY(read_algorithm(settings, config, &index, err));
        LKS_TRY(lks_assign(config, "Linear", index, err));
    }
    LKS_TRY(lks_assign_list(config, settings, "exclude_modules", 0, err));
    return lks_assign_list(config, settings, "ignore", 0, err);
}
