#include "model/quant/kv_cache.h"

#include <string.h>

#include <xxhash.h>

#include "base/log.h"
#include "model/quant/kv_scales.h"
#include "model/stored.h"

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

float lks_kv_scale_of(const lks_checkpoint *checkpoint, int layer, int kv_head, bool values)
{
    const lks_tensor *t = lks_checkpoint_kv_scales(checkpoint, layer, values);

    return t ? lks_kv_scale_in(t, kv_head) : 0;
}

uint64_t lks_kv_scales_hash(const lks_config *config, const lks_checkpoint *checkpoint)
{
    uint64_t hash = 0;

    for (int i = 0; i < 2 * config->layers; i++) {
        const lks_tensor *t = lks_checkpoint_kv_scales(checkpoint, i / 2, i % 2);

        for (int head = 0; t && head < lks_type_of(config, i / 2)->mixer.kv_heads; head++) {
            const float scale = lks_kv_scale_in(t, head);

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
        stored += lks_checkpoint_kv_scales(checkpoint, i / 2, i % 2) != NULL;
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
