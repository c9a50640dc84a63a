/* What --enable-weight-updates adds to a runtime: orders to the workers, between steps.
 *
 * One order is given at a time. None of these calls blocks, or fails: lks_runtime_receive takes the
 * reports, and recovers from any fault. After new weights or a sleep, the workers' KV is computed
 * again by a replay, as after a fault, once the runtime is no longer held. */
#pragma once

#include "coordinator/runtime/runtime.h"

typedef enum {
    LKS_ORDER_LOST, /* the present workers have had none */
    LKS_ORDER_PENDING,
    LKS_ORDER_DONE,
    LKS_ORDER_REFUSED,
} lks_order_state;

/* Of the latest order. Fills *refusal if it was refused. */
lks_order_state lks_runtime_order_state(const lks_runtime *runtime, lks_error *refusal);

/* Whether the workers have started. Every order needs that. */
bool lks_runtime_takes_orders(const lks_runtime *runtime);

/* Whether they compute nothing. All orders but to stage need that, and `held`. */
bool lks_runtime_is_quiet(const lks_runtime *runtime);

/* Whether they failed in their sleep. The memory may be another program's by now, so new ones start
 * only at lks_runtime_wake. */
bool lks_runtime_is_dormant(const lks_runtime *runtime);

/* Loads new weights beside the old, from a folder or as `header` describes what was received. The
 * weights must be awake. */
void lks_runtime_stage_folder(lks_runtime *runtime, const char *dir);
void lks_runtime_stage_received(lks_runtime *runtime, const char *header);

/* Follows an order to stage that is done. From this call on, every result is of the new weights,
 * and the prefix cache has nothing of the old. A `version` of NULL stands for their fingerprint. */
void lks_runtime_commit(lks_runtime *runtime, const char *version);

/* Gives up the present weights: no step runs until others are committed. */
void lks_runtime_drop_weights(lks_runtime *runtime);

void lks_runtime_sleep(lks_runtime *runtime, bool keep_weights);

/* `memory` is of lks_memory. A dormant runtime starts new workers instead, with no order. */
void lks_runtime_wake(lks_runtime *runtime, unsigned memory);

/* If either is refused, the workers leave the trainer's group. */
void lks_runtime_join(lks_runtime *runtime, Lks__Wire__Join join);
void lks_runtime_receive_weights(lks_runtime *runtime, Lks__Wire__Receive receive);

/* Whether the present workers are in a trainer's group. */
bool lks_runtime_has_trainer(const lks_runtime *runtime);

/* They leave it, and refuse a pending order that waits for the trainer. Not while they stage. */
void lks_runtime_leave(lks_runtime *runtime);
