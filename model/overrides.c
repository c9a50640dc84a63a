/* --hf-overrides. As in vLLM, each of its fields replaces that of config.json. But RoPE's settings
 * may be in several places, and an override must win wherever the file has them. */
#include <string.h>

#include "base/macros.h"
#include "model/files.h"
#include "model/settings.h"

static const char *const rope_objects[] = {"rope_parameters", "rope_scaling"};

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

lks_status lks_overrides_apply(json_t *root, const char *text, lks_error *err)
{
    json_t *overrides;

    LKS_TRY(lks_parse_json("--hf-overrides", text, strlen(text), &overrides, err));
    if (json_object_get(overrides, rope_objects[0]) || json_object_get(overrides, rope_objects[1]))
        remove_scaling(root);
    for (const char *const *key = lks_rope_shared_keys; *key; key++) {
        if (lks_setting(overrides, *key) || is_in_rope_object(overrides, *key))
            remove_everywhere(root, *key);
    }
    if (lks_setting(overrides, "architectures")) /* vLLM's way to choose the family */
        json_object_del(root, "model_type");
    json_object_update(root, overrides);
    json_decref(overrides);
    return LKS_OK;
}
