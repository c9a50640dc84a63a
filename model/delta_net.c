/* Which layers are gated delta nets, and their sizes. */
#include <string.h>

#include "model/settings.h"

enum { USUAL_KEY_HEADS = 16, USUAL_VALUE_HEADS = 32, USUAL_INTERVAL = 4, MAX_HEADS = 1024 };

static lks_status check_fixed_sizes(const json_t *root, lks_error *err)
{
    static const struct {
        const char *key;
        int size;
    } sizes[] = {
        {"linear_key_head_dim", LKS_DELTA_DIM},
        {"linear_value_head_dim", LKS_DELTA_DIM},
        {"linear_conv_kernel_dim", LKS_CONV_TAPS},
    };

    for (size_t i = 0; i < LKS_COUNT(sizes); i++) {
        int size = sizes[i].size;

        LKS_TRY(lks_setting_int(root, sizes[i].key, 1, INT32_MAX, &size, err));
        if (size != sizes[i].size)
            return lks_fail(err, LKS_EUNSUPPORTED, "%s is %d, but only %d is supported",
                            sizes[i].key, size, sizes[i].size);
    }
    return LKS_OK;
}

static lks_status read_net(const json_t *root, lks_delta_net *net, lks_error *err)
{
    static const char keys[] = "linear_num_key_heads", values[] = "linear_num_value_heads";
    const char *gate = "silu";

    *net = (lks_delta_net){.key_heads = USUAL_KEY_HEADS, .value_heads = USUAL_VALUE_HEADS};
    LKS_TRY(check_fixed_sizes(root, err));
    LKS_TRY(lks_setting_int(root, keys, 1, MAX_HEADS, &net->key_heads, err));
    LKS_TRY(lks_setting_int(root, values, 1, MAX_HEADS, &net->value_heads, err));
    if (net->value_heads % net->key_heads != 0)
        return lks_fail(err, LKS_EFORMAT, "%s (%d) is not a multiple of %s (%d)", values,
                        net->value_heads, keys, net->key_heads);
    LKS_TRY(lks_setting_string(root, "output_gate_type", &gate, err));
    net->sigmoid_gate = strcmp(gate, "sigmoid") == 0;
    if (!net->sigmoid_gate && strcmp(gate, "silu") != 0 && strcmp(gate, "swish") != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "output_gate_type \"%.40s\" is not supported; silu, swish and sigmoid are",
                        gate);
    return LKS_OK;
}

static lks_status read_attends(const json_t *root, int layers, bool attends[LKS_MAX_LAYERS],
                               lks_error *err)
{
    const json_t *list = lks_setting(root, "layer_types");
    int interval = USUAL_INTERVAL;

    if (!list)
        LKS_TRY(lks_setting_int(root, "full_attention_interval", 1, INT32_MAX, &interval, err));
    else if (json_array_size(list) != (size_t)layers)
        return lks_fail(err, LKS_EFORMAT, "layer_types must list each of the %d layers", layers);
    for (int layer = 0; layer < layers; layer++) {
        const char *name = json_string_value(json_array_get(list, (size_t)layer));

        attends[layer] =
            list ? name && strcmp(name, "full_attention") == 0 : (layer + 1) % interval == 0;
        if (list && !attends[layer] && !(name && strcmp(name, "linear_attention") == 0))
            return lks_fail(err, LKS_EUNSUPPORTED,
                            "layer_types[%d] is neither full_attention nor linear_attention",
                            layer);
    }
    return LKS_OK;
}

lks_status lks_delta_nets_read(const json_t *root, lks_config *config, lks_error *err)
{
    lks_layer_type attention = config->types[0], recurrent = attention;
    bool attends[LKS_MAX_LAYERS] = {0}, any_attends = false;

    recurrent.mixer = (lks_mixer){.kind = LKS_DELTA_NET, .rope = LKS_NO_ROPE};
    LKS_TRY(lks_rope_read(root, config, &attention.mixer, err));
    LKS_TRY(read_net(root, &recurrent.mixer.delta, err));
    LKS_TRY(read_attends(root, config->layers, attends, err));
    config->n_types = 0;
    for (int layer = 0; layer < config->layers; layer++) {
        lks_set_layer_type(config, layer, attends[layer] ? &attention : &recurrent);
        any_attends |= attends[layer];
    }
    if (!any_attends) /* States are stored in the pages of the KV cache. */
        return lks_fail(err, LKS_EUNSUPPORTED, "at least one layer must have full_attention");
    return LKS_OK;
}
