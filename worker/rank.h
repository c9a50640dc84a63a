/* All that one rank keeps on its device, and the start-up that puts it there. One thread only.
 * All ranks call each function together. After a failure, one is only good for lks_rank_free. */
#pragma once

#include "worker/start/device_context.h"
#include "worker/step/graphs.h"

/* Its parts point to one another, so it must not move. */
typedef struct {
    const lks_device_context *context; /* borrowed */
    lks_model target;
    lks_model draft; /* zero if there is none */
    lks_graphs graphs;
    uint64_t most_shard_bytes; /* of the target, with which a rank like this one could start */
} lks_rank;

/* Loads the shard, tunes and warms up. `loaded` borrows from the device. */
lks_status lks_rank_load(lks_rank *rank, const lks_device_context *context,
                         const Lks__Wire__Setup *wire, Lks__Wire__Loaded *loaded, lks_error *err);

/* Makes the KV cache and records the graphs. */
lks_status lks_rank_allocate(lks_rank *rank, uint32_t pages, Lks__Wire__Ready *ready,
                             lks_error *err);

/* How large a shard could replace the target's, once `unmapped` bytes are mapped again. A rank
 * calls this alone. */
uint64_t lks_rank_shard_room(const lks_rank *rank, uint64_t unmapped);

/* Tunes and records the graphs anew, once the target's weights have another layout or address. */
lks_status lks_rank_record_again(lks_rank *rank, lks_error *err);

/* The device's read bandwidth, while no step runs. */
lks_status lks_rank_measure(const lks_rank *rank, double *bytes_per_second, lks_error *err);

/* A pass of the target that reaches the other ranks. The rest is for the caller to fill in. */
lks_pass lks_rank_pass(const lks_rank *rank);

/* The first failure of a collective or of the device so far. */
lks_status lks_rank_check(const lks_rank *rank, lks_error *err);

/* The device must be idle. Accepts the zero value. */
void lks_rank_free(lks_rank *rank);
