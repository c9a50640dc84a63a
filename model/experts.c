/* Which layers have experts, and their sizes. */
#include <string.h>

#include "model/settings.h"

enum { MAX_WIDTH = 1 << 18 };

static lks_status read_required(const json_t *root, const lks_config *c, lks_key key, int least,
                                int most, int *value, lks_error *err)
{
    const char *name = lks_key_name(root, c->arch, key);

    if (!lks_setting(root, name))
        return lks_fail(err, LKS_EFORMAT, "%s is missing", name);
    return lks_setting_int(root, name, least, most, value, err);
}

static lks_status read_shape(const json_t *root, const lks_config *c, lks_experts *e,
                             lks_error *err)
{
    const char *normalise_key = lks_key_name(root, c->arch, LKS_KEY_NORMALISE);
    bool normalise = c->arch->normalise || !normalise_key;

    LKS_TRY(read_required(root, c, LKS_KEY_EXPERTS, 1, LKS_MAX_EXPERTS, &e->count, err));
    LKS_TRY(read_required(root, c, LKS_KEY_TOP_K, 1, LKS_MIN(e->count, LKS_MAX_ACTIVE_EXPERTS),
                          &e->top_k, err));
    LKS_TRY(read_required(root, c, LKS_KEY_EXPERT_FFN, 1, MAX_WIDTH, &e->width, err));
    LKS_TRY(lks_setting_bool(root, normalise_key, &normalise, err));
    e->normalise = normalise;
    return LKS_OK;
}

static lks_status read_dense_layers(const json_t *root, const lks_config *c,
                                    bool dense[LKS_MAX_LAYERS], lks_error *err)
{
    const char *key = lks_key_name(root, c->arch, LKS_KEY_DENSE_LAYERS);
    const json_t *list = lks_setting(root, key);
    int step = 1;

    LKS_TRY(lks_setting_int(root, lks_key_name(root, c->arch, LKS_KEY_EXPERT_STEP), 1, INT32_MAX,
                            &step, err));
    for (int layer = 0; layer < c->layers; layer++)
        dense[layer] = (layer + 1) % step != 0;
    if (list && !json_is_array(list))
        return lks_fail(err, LKS_EFORMAT, "%s must be a list of layers' numbers", key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        const double layer = json_number_value(entry);

        if (!json_is_number(entry) || layer < 0 || layer > INT32_MAX || layer != (int)layer)
            return lks_fail(err, LKS_EFORMAT, "%s[%zu] is not a layer's number", key, i);
        if (layer < c->layers) /* A model that was cut short may still list its old layers. */
            dense[(int)layer] = true;
    }
    return LKS_OK;
}

lks_status lks_experts_read(const json_t *root, lks_config *config, lks_error *err)
{
    lks_layer_type types[LKS_MAX_LAYER_TYPES];
    bool dense[LKS_MAX_LAYERS] = {0};
    lks_experts experts = {0};
    int shared_width = 0;
    bool has_experts = !lks_key_name(root, config->arch, LKS_KEY_HAS_EXPERTS);

    LKS_TRY(lks_setting_bool(root, lks_key_name(root, config->arch, LKS_KEY_HAS_EXPERTS),
                             &has_experts, err));
    if (!has_experts || !lks_key_name(root, config->arch, LKS_KEY_EXPERTS))
        return LKS_OK;
    LKS_TRY(read_shape(root, config, &experts, err));
    LKS_TRY(read_dense_layers(root, config, dense, err));
    if (config->features & LKS_SHARED_EXPERT)
        LKS_TRY(read_required(root, config, LKS_KEY_SHARED_FFN, 1, MAX_WIDTH, &shared_width, err));

    memcpy(types, config->types, sizeof types);
    config->n_types = 0;
    for (int layer = 0; layer < config->layers; layer++) {
        lks_layer_type type = types[config->layer[layer].type];

        if (!dense[layer]) {
            type.ffn.experts = experts;
            if (!(config->features & LKS_PARALLEL_EXPERTS))
                type.ffn.width = shared_width;
        }
        lks_set_layer_type(config, layer, &type);
    }
    return LKS_OK;
}
