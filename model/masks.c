/* Which keys each layer sees: sliding windows and block-sparse masks. These are what make a model's
 * layers differ, so this is where they get their types. */
#include <string.h>

#include "base/mem.h"
#include "model/settings.h"

enum { MAX_BLOCK = 1 << 12, MAX_STRIDE = 1 << 16, DEFAULT_FULL_LAYERS = 28 };

void lks_set_layer_type(lks_config *c, int layer, const lks_layer_type *type)
{
    int i = 0;

    /* The types have no padding, and floats that differ only in their bits may stay apart. */
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c) */
    while (i < c->n_types && memcmp(&c->types[i], type, sizeof *type) != 0)
        i++;
    if (i == c->n_types)
        c->types[c->n_types++] = *type;
    c->layer[layer].type = (uint8_t)i;
}

/* The window, and the first layer to have it unless layer_types says otherwise. */
static lks_status read_window(const json_t *root, const lks_config *c, int *window, int *first,
                              lks_error *err)
{
    const char *key = lks_key_name(root, c->arch, LKS_KEY_WINDOW);
    bool used = !(c->features & LKS_WINDOW_SWITCH);

    *window = *first = 0;
    if (!used) {
        *first = c->features & LKS_WINDOW_BY_LAYER ? DEFAULT_FULL_LAYERS : 0;
        LKS_TRY(lks_setting_bool(root, "use_sliding_window", &used, err));
    }
    if (!used)
        return LKS_OK;
    if (*first)
        LKS_TRY(lks_setting_int(root, "max_window_layers", 0, INT32_MAX, first, err));
    *window = key && json_object_get(root, key) ? 0 : c->arch->window;
    return lks_setting_int(root, key, 1, INT32_MAX, window, err);
}

static lks_status read_layer_type(const json_t *list, int layer, const lks_config *c, int window,
                                  bool *slides, lks_error *err)
{
    const char *name = json_string_value(json_array_get(list, (size_t)layer));

    if (json_array_size(list) != (size_t)c->layers)
        return lks_fail(err, LKS_EFORMAT, "layer_types must list each of the %d layers", c->layers);
    *slides = name && strcmp(name, "sliding_attention") == 0;
    if (!*slides && !(name && strcmp(name, "full_attention") == 0))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "layer_types[%d] is neither full_attention nor sliding_attention", layer);
    if (*slides && !window)
        return lks_fail(err, LKS_EFORMAT,
                        "layer_types[%d] is sliding_attention, but no sliding_window is in force",
                        layer);
    if (!*slides && window && !(c->features & LKS_WINDOW_BY_LAYER))
        return lks_fail(err, LKS_EFORMAT,
                        "layer_types[%d] is full_attention, but %s has its window in every layer",
                        layer, c->architecture);
    return LKS_OK;
}

lks_status lks_window_read(const json_t *root, const lks_config *c, int *window,
                           bool slides[LKS_MAX_LAYERS], lks_error *err)
{
    const json_t *list = lks_setting(root, "layer_types");
    int first;

    LKS_TRY(read_window(root, c, window, &first, err));
    for (int layer = 0; layer < c->layers; layer++) {
        slides[layer] = layer >= first;
        if (list)
            LKS_TRY(read_layer_type(list, layer, c, *window, &slides[layer], err));
    }
    return LKS_OK;
}

int lks_window_in_force(const lks_config *c, int window)
{
    return window < (c->max_positions ? c->max_positions : LKS_MAX_CONTEXT) ? window : 0;
}

static lks_status read_windows(const json_t *root, lks_config *c, lks_layer_type type,
                               lks_error *err)
{
    bool slides[LKS_MAX_LAYERS];
    int window;

    LKS_TRY(lks_window_read(root, c, &window, slides, err));
    for (int layer = 0; layer < c->layers; layer++) {
        type.mixer.window = slides[layer] ? lks_window_in_force(c, window) : 0;
        lks_set_layer_type(c, layer, &type);
    }
    return LKS_OK;
}

static lks_status read_sparsity(const json_t *root, lks_mixer *mixer, int *dense_every,
                                lks_error *err)
{
    lks_sparsity *s = &mixer->sparsity;
    bool same_for_all = false, same_in_group = false;
    const struct {
        const char *key;
        int low, high, *value;
    } fields[] = {
        {"blocksparse_block_size", 16, MAX_BLOCK, &s->block},
        {"blocksparse_num_local_blocks", 1, MAX_STRIDE, &s->local_blocks},
        {"blocksparse_vert_stride", 1, MAX_STRIDE, &s->stride},
        {"dense_attention_every_n_layers", 0, INT32_MAX, dense_every},
    };

    for (size_t i = 0; i < LKS_COUNT(fields); i++) {
        LKS_TRY(lks_setting_present(root, fields[i].key, err));
        LKS_TRY(lks_setting_int(root, fields[i].key, fields[i].low, fields[i].high, fields[i].value,
                                err));
        if (*fields[i].value < fields[i].low)
            return lks_fail(err, LKS_EFORMAT, "%s must be a number", fields[i].key);
    }
    if (s->block % 16 != 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "%s is %d, but must be a multiple of 16",
                        fields[0].key, s->block);
    LKS_TRY(lks_setting_bool(root, "blocksparse_homo_head_pattern", &same_for_all, err));
    LKS_TRY(lks_setting_bool(root, "blocksparse_homo_head_group", &same_in_group, err));
    s->heads_per_offset = same_in_group ? mixer->heads / mixer->kv_heads : 1;
    s->offset_step =
        same_for_all ? 0 : LKS_MAX(1, s->stride / (mixer->heads / s->heads_per_offset));
    return LKS_OK;
}

/* The last of every so many layers is dense. */
static lks_status read_blocks(const json_t *root, lks_config *c, lks_layer_type dense,
                              lks_error *err)
{
    lks_layer_type sparse = dense;
    int every = 0;

    LKS_TRY(read_sparsity(root, &sparse.mixer, &every, err));
    for (int layer = 0; layer < c->layers; layer++)
        lks_set_layer_type(c, layer, every && (layer + 1) % every == 0 ? &dense : &sparse);
    return LKS_OK;
}

lks_status lks_masks_read(const json_t *root, lks_config *config, lks_error *err)
{
    const lks_layer_type unmasked = config->types[0];

    config->n_types = 0;
    if (config->features & LKS_BLOCK_SPARSE)
        return read_blocks(root, config, unmasked, err);
    return read_windows(root, config, unmasked, err);
}
