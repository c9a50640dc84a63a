#include "model/quant/kv_cache.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include <xxhash.h>

#include "base/log.h"
#include "model/quant/modules.h"
#include "model/stored.h"

/* Below a layer's attention module: for keys, and for values. */
static const char *const scale_names[][2] = {
    {"k_scale", "v_scale"},
    {"k_proj.k_scale", "v_proj.v_scale"},     /* ModelOpt's */
    {"qkv_proj.k_scale", "qkv_proj.v_scale"}, /* the same, where one matrix has all three */
    {"attn.k_scale", "attn.v_scale"},         /* as vLLM names them */
    {"kv_scale", "kv_scale"},                 /* AutoFP8's first releases */
};

void lks_kv_cache_choose(lks_config *config, const char *name)
{
    if (!name || strncmp(name, "fp8", 3) != 0)
        return;
    config->quantization.kv_type =
        strcmp(name, "fp8_per_token_head") == 0 ? LKS_KV_FP8_BY_TOKEN : LKS_KV_FP8;
    for (int g = 0; g < config->n_cache_groups; g++)
        config->cache_groups[g].fp8 = true;
}

lks_status lks_kv_cache_check_dtype(const char *name, lks_dtype dtype, lks_error *err)
{
    lks_dtype asked;

    if (name && lks_dtype_parse(name, &asked) && asked != dtype)
        return lks_fail(err, LKS_EINVAL,
                        "--kv-cache-dtype is %s, but the model runs in %s; pass --dtype %s too",
                        name, lks_dtype_name(dtype), name);
    return LKS_OK;
}

bool lks_takes_kv_scales(const lks_config *config)
{
    const lks_quantization *q = &config->quantization;

    return q->kv_type == LKS_KV_FP8 && q->method && !q->at_load &&
           q->kv_scheme != LKS_KV_SCHEME_OTHER;
}

/* NULL if there is none to take. */
static const lks_tensor *find_scales(const lks_config *config, const lks_checkpoint *checkpoint,
                                     int layer, bool values)
{
    if (!checkpoint || !lks_takes_kv_scales(config) || !lks_has_role(config, LKS_ROLE_K, layer))
        return NULL;

    /* Such as model.layers.0.self_attn.k_proj.weight. */
    const char *k =
        lks_checkpoint_stored(checkpoint, lks_tensor_number(LKS_ROLE_K, layer))->source->name;
    const char *module_end = memrchr(k, '.', (size_t)(strrchr(k, '.') - k));
    const lks_tensor *found = NULL;

    for (size_t i = 0; !found && i < LKS_COUNT(scale_names); i++) {
        char name[2 * LKS_MAX_TENSOR_NAME];

        snprintf(name, sizeof name, "%.*s.%s", (int)(module_end - k), k, scale_names[i][values]);
        found = lks_tensor_find(lks_checkpoint_tensors(checkpoint), name);
    }
    return found;
}

/* Of a tensor that has one scale, or one for each head. NaN if its type is not a float's. */
static float scale_in(const lks_tensor *t, int kv_head)
{
    lks_dtype dtype;
    float scale = NAN;

    if (lks_tensor_dtype(t, &dtype))
        lks_convert(&scale, LKS_F32, t->data + kv_head * lks_dtype_size(dtype) % t->bytes, dtype,
                    1);
    return scale;
}

static lks_status check_scales(const lks_tensor *t, int kv_heads, lks_error *err)
{
    static const char remedy[] = "--kv-cache-dtype fp8_per_token_head does without it";
    lks_dtype dtype;

    if (!lks_tensor_dtype(t, &dtype) ||
        (t->bytes != lks_dtype_size(dtype) && t->bytes != kv_heads * lks_dtype_size(dtype)))
        return lks_fail(err, LKS_EFORMAT,
                        "%s: tensor %s must hold one floating-point scale, or one for each of %d "
                        "KV heads; %s",
                        t->path, t->name, kv_heads, remedy);
    for (int head = 0; head < kv_heads; head++) {
        const float scale = scale_in(t, head);

        if (!(scale > 0 && scale < INFINITY))
            return lks_fail(err, LKS_EFORMAT,
                            "%s: tensor %s has the scale %g, which must be finite and above 0; %s",
                            t->path, t->name, scale, remedy);
    }
    return LKS_OK;
}

lks_status lks_kv_scales_check(const lks_config *config, const lks_checkpoint *checkpoint,
                               lks_error *err)
{
    for (int i = 0; i < 2 * config->layers; i++) {
        const lks_tensor *t = find_scales(config, checkpoint, i / 2, i % 2);

        if (t)
            LKS_TRY(check_scales(t, lks_type_of(config, i / 2)->mixer.kv_heads, err));
    }
    return LKS_OK;
}

float lks_kv_scale_of(const lks_config *config, const lks_checkpoint *checkpoint, int layer,
                      int kv_head, bool values)
{
    const lks_tensor *t = find_scales(config, checkpoint, layer, values);

    return t ? scale_in(t, kv_head) : 0;
}

uint64_t lks_kv_scales_hash(const lks_config *config, const lks_checkpoint *checkpoint)
{
    uint64_t hash = 0;

    for (int i = 0; i < 2 * config->layers; i++) {
        const lks_tensor *t = find_scales(config, checkpoint, i / 2, i % 2);

        for (int head = 0; t && head < lks_type_of(config, i / 2)->mixer.kv_heads; head++) {
            const float scale = scale_in(t, head);

            hash = XXH3_64bits_withSeed(&scale, sizeof scale, hash + (uint64_t)i);
        }
    }
    return hash;
}

void lks_kv_cache_log(const char *whose, const lks_config *config, const lks_checkpoint *checkpoint)
{
    const lks_quantization *q = &config->quantization;
    int caches = 0, stored = 0;

    for (int i = 0; i < 2 * config->layers; i++) {
        caches += !lks_is_recurrent(config, i / 2);
        stored += find_scales(config, checkpoint, i / 2, i % 2) != NULL;
    }
    if (!q->kv_type && q->kv_scheme)
        lks_info("the %s's config calls for a quantised KV cache; it is not quantised without "
                 "--kv-cache-dtype fp8",
                 whose);
    else if (q->kv_type && stored == 0)
        lks_info("the %s's KV cache is FP8, with a scale for each token and head", whose);
    else if (q->kv_type)
        lks_info("the %s's KV cache is FP8, with the checkpoint's scales%s", whose,
                 stored < caches ? " where it has them, and else one for each token and head" : "");
}
