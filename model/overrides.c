/* --hf-overrides. As in vLLM, each of its fields replaces that of config.json. But RoPE's settings
 * may be in several places, and an override must win wherever the file has them. */
#include <string.h>

#include "base/macros.h"
#include "base/spelling.h"
#include "model/files.h"
#include "model/settings.h"

static const char flag_name[] = "--hf-overrides";
static const char *const rope_objects[] = {"rope_parameters", "rope_scaling"};

/* Fields that a config.json may lack, beside those that the families' tables name. */
static const char *const config_keys[] = {
    "architectures", "auto_map", "dtype", "dual_chunk_attention_config", "eos_token_id",
    "is_causal", "layer_types", "max_window_layers", "model_type", "quantization_config",
    "rope_parameters", "rope_scaling", "tie_word_embeddings", "torch_dtype", "use_sliding_window",
    "vocab_size",
    /* These are not read, but are no slips for their neighbours. */
    "bos_token_id", "pad_token_id", "sep_token_id", "max_length", "min_length", "top_k", "top_p",
    NULL};

static const char *const rope_keys[] = {
    "attention_factor", "beta_fast",      "beta_slow",   "factor",
    "high_freq_factor", "long_factor",    "long_mscale", "low_freq_factor",
    "mscale",           "mscale_all_dim", "rope_type",   "short_factor",
    "short_mscale",     "truncate",       "type",        NULL};

/* Sets of names are JSON objects. Accepts NULL. */
static void add_name(json_t *names, const char *name)
{
    if (name)
        json_object_set(names, name, json_null());
}

static json_t *names_with(const char *const *list)
{
    json_t *names = json_object();

    for (; *list; list++)
        add_name(names, *list);
    for (list = lks_rope_shared_keys; *list; list++)
        add_name(names, *list);
    return names;
}

static void add_family_keys(json_t *names, const lks_arch *arch)
{
    for (int key = 0; key < LKS_KEYS; key++) {
        add_name(names, arch->keys[key][0]);
        add_name(names, arch->keys[key][1]);
    }
    for (const lks_switch *s = arch->switches; s && s->key; s++)
        add_name(names, s->key);
}

lks_status lks_refuse_near_misses(const char *flag, json_t *object, json_t *known, lks_error *err)
{
    const char *key, *name;
    json_t *value, *unused;

    json_object_foreach (object, key, value) {
        if (json_object_get(known, key))
            continue;
        json_object_foreach (known, name, unused) {
            if (lks_is_near_miss(key, name))
                return lks_fail(err, LKS_EINVAL, "%s: unknown field '%.80s'; did you mean '%.80s'?",
                                flag, key, name);
        }
    }
    return LKS_OK;
}

static lks_status check_spelling(json_t *root, json_t *overrides, lks_error *err)
{
    json_t *outer = names_with(config_keys), *inner = names_with(rope_keys);

    json_object_update(outer, root);
    for (const lks_arch *arch = lks_archs; arch->name; arch++)
        add_family_keys(outer, arch);

    lks_status rc = lks_refuse_near_misses(flag_name, overrides, outer, err);

    for (size_t i = 0; i < LKS_COUNT(rope_objects) && rc == LKS_OK; i++)
        rc = lks_refuse_near_misses(flag_name, json_object_get(overrides, rope_objects[i]), inner,
                                    err);
    json_decref(outer);
    json_decref(inner);
    return rc;
}

static bool is_in_rope_object(const json_t *root, const char *key)
{
    return lks_setting(lks_setting(root, rope_objects[0]), key) ||
           lks_setting(lks_setting(root, rope_objects[1]), key);
}

static void remove_everywhere(json_t *root, const char *key)
{
    json_object_del(root, key);
    for (size_t i = 0; i < LKS_COUNT(rope_objects); i++)
        json_object_del(json_object_get(root, rope_objects[i]), key);
}

/* The base and the rotated share are the model's own, and outlast a change of scaling. */
static void remove_scaling(json_t *root)
{
    static const char *const kept[] = {"rope_theta", "partial_rotary_factor"};

    for (size_t i = 0; i < LKS_COUNT(rope_objects); i++) {
        const json_t *object = lks_setting(root, rope_objects[i]);

        for (size_t k = 0; k < LKS_COUNT(kept); k++) {
            if (lks_setting(object, kept[k]))
                json_object_set(root, kept[k], json_object_get(object, kept[k]));
        }
        json_object_del(root, rope_objects[i]);
    }
}

/* Neither of these says which type of layer it is for. */
static lks_status check_rope_by_layer_type(const json_t *root, const json_t *overrides,
                                           lks_error *err)
{
    if (lks_setting(lks_setting(root, "rope_parameters"), "full_attention") &&
        (json_object_get(overrides, "rope_scaling") || lks_setting(overrides, "rope_theta")))
        return lks_fail(err, LKS_EINVAL,
                        "%s: this model has a RoPE for each type of layer, so give all of "
                        "rope_parameters, with full_attention and sliding_attention",
                        flag_name);
    return LKS_OK;
}

static void apply(json_t *root, json_t *overrides)
{
    if (json_object_get(overrides, rope_objects[0]) || json_object_get(overrides, rope_objects[1]))
        remove_scaling(root);
    for (const char *const *key = lks_rope_shared_keys; *key; key++) {
        if (lks_setting(overrides, *key) || is_in_rope_object(overrides, *key))
            remove_everywhere(root, *key);
    }
    if (lks_setting(overrides, "architectures")) /* vLLM's way to choose the family */
        json_object_del(root, "model_type");
    json_object_update(root, overrides);
}

/* A wrapper's config is its language model's by now, so the fields may be given at either level. */
static void lift_text_config(json_t *overrides)
{
    json_t *text = json_object_get(overrides, "text_config");

    if (!json_is_object(text))
        return;
    json_incref(text);
    json_object_del(overrides, "text_config");
    json_object_update_new(overrides, text);
}

lks_status lks_overrides_apply(json_t *root, const char *text, lks_error *err)
{
    json_t *overrides;

    LKS_TRY(lks_parse_json(flag_name, text, strlen(text), &overrides, err));
    lift_text_config(overrides);

    lks_status rc = check_spelling(root, overrides, err);

    if (rc == LKS_OK)
        rc = check_rope_by_layer_type(root, overrides, err);
    if (rc == LKS_OK)
        apply(root, overrides);
    json_decref(overrides);
    return rc;
}
