/* Settings that several methods share. Internal to model/. An absent one changes nothing. */
#pragma once

#include "model/settings.h"

lks_status lks_read_integer_bits(const json_t *object, const char *key, lks_scheme *scheme,
                                 lks_error *err);
lks_status lks_read_group_size(const json_t *object, lks_scheme *scheme, lks_error *err);
lks_status lks_read_block_size(const json_t *object, const char *key, lks_scheme *scheme,
                               lks_error *err);

/* Refuses a string setting that is there and is none of `choices`, a list that ends with NULL.
 * Case is ignored. `index` may be NULL. */
lks_status lks_read_choice(const json_t *object, const char *key, const char *const *choices,
                           int *index, lks_error *err);

#define LKS_CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})

#define LKS_ACT_ORDER_REFUSAL                                                                      \
    "act-order with groups is not supported, as it scatters each group over the ranks; use a "     \
    "checkpoint that was quantised without it, or with static groups"

/* From kv_cache_quant_algo or kv_cache_scheme. It refuses none, as any cache serves any model. */
lks_kv_scheme lks_read_kv_scheme(const json_t *settings);
