/* What gpt-oss assumes of its layers where config.json says nothing. */
#include "model/settings.h"

lks_status lks_gpt_oss_read(const json_t *root, lks_config *config, lks_error *err)
{
    const double usual_alpha = 1.702; /* of LKS_GEGELU */
    lks_layer_type type = config->types[0];
    bool slides[LKS_MAX_LAYERS];
    double alpha = usual_alpha;
    int window;

    LKS_TRY(lks_setting_number(root, "swiglu_alpha", usual_alpha, usual_alpha, &alpha, err));
    if (!lks_setting(root, "rope_scaling") && !lks_setting(root, "rope_parameters"))
        return lks_fail(err, LKS_EFORMAT, "rope_scaling is missing, and %s is trained with YaRN",
                        config->architecture);
    LKS_TRY(lks_rope_read(root, config, &type.mixer, err));
    LKS_TRY(lks_window_read(root, config, &window, slides, err));

    config->n_types = 0;
    for (int layer = 0; layer < config->layers; layer++) {
        const bool has_window = lks_setting(root, "layer_types") ? slides[layer] : layer % 2 == 0;

        type.mixer.window = has_window ? lks_window_in_force(config, window) : 0;
        lks_set_layer_type(config, layer, &type);
    }
    return LKS_OK;
}
