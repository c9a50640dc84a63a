/* A rank's weights and the tables that its config gives, in one block of device memory. */
#pragma once

#include "worker/model/tables.h"

typedef struct {
    lks_weight source;
    lks_dtype dtype;      /* on the device; if it is quantised, the one that it is decoded to */
    size_t offset, bytes; /* with any scales, which come after all the codes */
    lks_matrix matrix;    /* Its data is NULL if the model lacks it, and until it is loaded. */
} lks_device_weight;

typedef struct {
    lks_device_weight *items; /* in the order of their offsets */
    int count;
    size_t tables_offset, bytes;
    char *memory;
    uint64_t digest; /* of the stored bytes that were loaded: see lks_weight_read */
    lks_tables tables;
} lks_weights;

/* From the start of the block. */
static inline size_t lks_scales_offset(const lks_device_weight *w)
{
    return w->offset + LKS_CEIL_DIV(w->matrix.n, LKS_STRIP_ROWS) * lks_strip_code_bytes(&w->matrix);
}

/* Lays the block out, and touches no device. */
void lks_weights_plan(const lks_setup *setup, const lks_checkpoint *checkpoint, lks_weights *out);

/* What the weights of setup->shard would take, without the tables. */
uint64_t lks_weights_shard_bytes(const lks_setup *setup, const lks_checkpoint *checkpoint);

/* Sets every pointer into the block, from weights->memory. Loading does this, and a block that is
 * copied elsewhere needs it again. */
void lks_weights_place(lks_weights *weights, const lks_setup *setup);

/* Fills weights->memory, which the caller owns and has set to `bytes` zeros, and waits for that. */
lks_status lks_weights_load(lks_weights *weights, lks_device *dev, const lks_setup *setup,
                            const lks_checkpoint *checkpoint, int threads, lks_error *err);

/* `layer` is ignored below LKS_FIRST_LAYER_WEIGHT. A tied head is the embedding. */
const lks_device_weight *lks_weights_get(const lks_weights *weights, lks_weight_kind kind,
                                         int layer);

lks_matrix lks_weights_matrix(const lks_weights *weights, lks_weight_kind kind, int layer);

/* A norm's weight, a bias or the table of positions, in FP32. NULL if the model lacks it. */
static inline const float *lks_weights_vector(const lks_weights *weights, lks_weight_kind kind,
                                              int layer)
{
    return lks_weights_get(weights, kind, layer)->matrix.data;
}

/* Whether two layers' matrices have the same shapes and formats. */
bool lks_weights_alike(const lks_weights *weights, int layer, int other);

/* What a decode step reads: all but the experts, and the tables that it only looks rows up in. */
uint64_t lks_weights_step_bytes(const lks_weights *weights);

uint64_t lks_weights_expert_bytes(const lks_weights *weights);

/* The matrices that have fp8_input: the same on every rank. */
int lks_weights_fp8_products(const lks_weights *weights);

/* Accepts the zero value. */
void lks_weights_free(lks_weights *weights);
