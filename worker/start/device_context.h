/* Where a rank runs: its neighbours on the host, its device, and its way to the other ranks. */
#pragma once

#include "base/reduce_plan.h"
#include "worker/start/peer_memory.h"

typedef struct {
    lks_collective *host; /* over host memory; borrowed */
    lks_device *dev;
    lks_collective *group; /* over the device's memory; NULL for one rank */
    unsigned neighbours;   /* a mask of the ranks on this host, with this one */
    unsigned sharers; /* a mask of the ranks that draw on this device's memory, with this one */
    int threads;      /* this rank's share of the cores, or what the user chose */
    bool one_host;    /* all ranks are on this one */
    size_t free_before_group; /* of a GPU's bytes, before NCCL took any; 0 without NCCL */

    /* From lks_plan_reductions on. */
    lks_peer_memory peer_memory;
    lks_reduce_plan reduce_plan;
} lks_device_context;

/* Opens the device, and NCCL if there are several GPU ranks. All ranks call it together. */
lks_status lks_device_context_open(lks_collective *host, const Lks__Wire__Setup *wire,
                                   lks_device_context *out, lks_error *err);

/* Accepts the zero value. All ranks call it together. */
void lks_device_context_close(lks_device_context *context);

/* Waits for all ranks, and returns the sum of `value` over those that share this one's memory. */
uint64_t lks_device_context_sum(const lks_device_context *context, uint64_t value);

static inline int lks_device_context_sharers(const lks_device_context *context)
{
    return __builtin_popcount(context->sharers);
}
