/* --kv-cache-dtype, and the scales that a checkpoint stores for an FP8 cache. */
#pragma once

#include "model/checkpoint.h"

/* `name` is one of the flag's values, or NULL. Call it before the checkpoint is opened. */
void lks_kv_cache_choose(lks_config *config, const char *name);

/* Fails if `name` asks for a plain cache of another type than the activations'. */
lks_status lks_kv_cache_check_dtype(const char *name, lks_dtype dtype, lks_error *err);

/* `whose` is "model" or "draft model". */
void lks_kv_cache_log(const char *whose, const lks_config *config,
                      const lks_checkpoint *checkpoint);

/* Whether the cache takes the scales that a checkpoint of this config may have. */
static inline bool lks_takes_kv_scales(const lks_config *config)
{
    const lks_quantization *q = &config->quantization;

    return q->kv_type == LKS_KV_FP8 && q->method && !q->at_load &&
           q->kv_scheme != LKS_KV_SCHEME_OTHER;
}

/* The stored scale of a KV head's keys or values, or 0 if there is none to take. */
float lks_kv_scale_of(const lks_checkpoint *checkpoint, int layer, int kv_head, bool values);

/* Of all those, for the identity and for every rank's digest. 0 if there are none. */
uint64_t lks_kv_scales_hash(const lks_config *config, const lks_checkpoint *checkpoint);
