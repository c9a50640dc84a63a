/* The inboxes of kernels/peers.h, shared among the ranks of one host. All ranks call each function
 * together. */
#pragma once

#include "comm/collective.h"
#include "worker/model/setup.h"

/* Zero is none. */
typedef struct {
    lks_device *dev;      /* borrowed */
    lks_collective *host; /* borrowed */
    lks_peers peers;
    lks_packet *inboxes[LKS_MAX_RANKS]; /* this rank's own, and its mappings of the others' */
    char *barrier;
} lks_peer_memory;

/* Makes room for the steps of `setup`, up to a fixed size. If one process stands for the first of
 * several ranks, it exchanges with itself. Fails on all ranks or on none. Close *out either way. */
lks_status lks_peer_memory_open(lks_device *dev, lks_collective *host, const lks_setup *setup,
                                lks_peer_memory *out, lks_error *err);

/* The device must be idle. */
void lks_peer_memory_close(lks_peer_memory *memory);

/* Call it before each step is queued. Now and then it queues the clearing of the inboxes, so that
 * no flag is still there when its number comes round again. `group` is NULL for one process. */
void lks_peer_memory_begin_step(const lks_peer_memory *memory, lks_collective *group,
                                uint64_t step);

/* Fails once a kernel has given up waiting. A rank may call it alone. */
lks_status lks_peer_memory_check(const lks_peer_memory *memory, lks_error *err);
