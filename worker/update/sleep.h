/* Gives a rank's device memory back, and takes it again at the same addresses, so that the graphs
 * stay valid. The device must be idle. After a failure, either call may be made again. */
#pragma once

#include "worker/rank.h"
#include "worker/update/host_copy.h"

typedef struct {
    lks_rank *rank;             /* borrowed */
    lks_host_copy *target_copy; /* borrowed, and left alone while the weights sleep */

    /* Private. */
    lks_host_copy draft_copy;
    bool weights_asleep, cache_asleep;
    bool kept; /* the target's weights are in their copy */
} lks_sleeper;

/* A draft model's weights are always kept, as no update brings them. */
lks_status lks_sleeper_sleep(lks_sleeper *sleeper, bool keep_weights, lks_error *err);

/* All but the weights that were kept comes back as zeros. */
lks_status lks_sleeper_wake(lks_sleeper *sleeper, const Lks__Wire__Wake *wake, lks_error *err);

/* What waking the KV cache would take: 0 if it is awake. */
size_t lks_sleeper_cache_bytes(const lks_sleeper *sleeper);

void lks_sleeper_free(lks_sleeper *sleeper);
