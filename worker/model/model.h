/* One model on a rank's device: its shard of the target, or the whole of a draft model. */
#pragma once

#include "worker/model/kv_pool.h"
#include "worker/model/weights.h"
#include "worker/model/workspace.h"

/* Zero is no model. */
typedef struct {
    lks_device *dev; /* borrowed */
    lks_setup setup;
    lks_checkpoint *checkpoint; /* until it is loaded; NULL with dummy weights */
    lks_weights weights;
    lks_workspace space;
    lks_kv_pool kv_pool;
} lks_model;

/* Once `setup` is set: opens the checkpoint of `stored`, which is NULL for dummy weights, and works
 * out weights.bytes and space.bytes. */
lks_status lks_model_plan(lks_model *model, lks_device *dev, const Lks__Wire__Model *stored,
                          lks_error *err);

/* Plans it again, for a shorter context. */
void lks_model_lower_context(lks_model *model, int context);

/* Plans it again, for fewer sequence slots. */
void lks_model_lower_seqs(lks_model *model, int max_seqs);

/* Puts the weights on the device. A draft model works on the batch state of `target`, which is
 * otherwise NULL. */
lks_status lks_model_load(lks_model *model, const lks_model *target, int threads, lks_error *err);

/* Its KV pool, as the kernels of recurrent layers see it. */
lks_state_pool lks_model_states(const lks_model *model);

/* The device must be idle. */
void lks_model_free(lks_model *model);
