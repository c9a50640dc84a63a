/* The tensors in which a checkpoint stores an FP8 cache's scales. Internal to model/. */
#pragma once

#include "model/safetensors.h"

/* Finds a layer's scales of keys and of values, beside `k`, the weights of its keys. Either may be
 * NULL. Fails on one that is misshapen, or is not a positive number. */
lks_status lks_kv_scales_bind(const lks_tensor_set *set, const lks_tensor *k, int kv_heads,
                              const lks_tensor *out[2], lks_error *err);

/* Such a tensor has one scale, or one for each head. */
float lks_kv_scale_in(const lks_tensor *t, int kv_head);
