/* The tables that a model's config gives, and the FP8 cache's scales. */
#pragma once

#include "worker/model/setup.h"

/* Each is NULL if the model has none. */
typedef struct {
    char *memory;
    size_t bytes;
    float *ropes[LKS_MAX_ROPES];
    float *query_scales[LKS_MAX_ROPES];               /* by position */
    float *slopes[LKS_MAX_LAYER_TYPES];               /* ALiBi's, of the rank's query heads */
    float *kv_scales;                                 /* see lks_tables_kv_scales */
    uint32_t *unused, *suppressed, *suppressed_first; /* as lks_sample_args has them */
} lks_tables;

/* Lays them out in `memory`, which stays the caller's. With NULL, it only finds the size. */
lks_tables lks_tables_layout(const lks_setup *setup, void *memory);

/* Writes tables that are laid out in host memory. */
void lks_tables_fill(const lks_setup *setup, const lks_tables *tables);

/* Adds the checkpoint's scales to those. */
void lks_tables_fill_kv_scales(const lks_setup *setup, const lks_checkpoint *checkpoint,
                               const lks_tables *tables);

/* A layer's fixed_scales, as lks_rope_args has them. */
float *lks_tables_kv_scales(const lks_setup *setup, const lks_tables *tables, int layer);
