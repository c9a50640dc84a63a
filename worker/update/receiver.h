/* Takes a trainer's broadcasts into a file in memory, from which they are loaded as a checkpoint
 * is. Every rank takes part in each broadcast, but a host has one such file, which its first rank
 * writes.
 *
 * All ranks make each call together, while no step is in flight. After a failure, leave. */
#pragma once

#include "comm/trainer.h"
#include "worker/start/device_context.h"

/* It must not move. */
typedef struct {
    char path[64]; /* of the file, while there is a group */

    /* Private. */
    const lks_device_context *context;
    lks_patience listen;
    bool remote;
    int timeout; /* seconds */
    double deadline;
    lks_trainer *trainer; /* or NULL */
    int file;             /* -1 but on a host's first rank */
} lks_receiver;

/* `context` is borrowed. `listen` is called during every wait, and may end it. */
void lks_receiver_init(lks_receiver *receiver, const lks_device_context *context,
                       const Lks__Wire__Setup *setup, lks_patience listen);

/* Leaves any earlier group. */
lks_status lks_receiver_join(lks_receiver *receiver, const Lks__Wire__Join *join, lks_error *err);

lks_status lks_receiver_receive(lks_receiver *receiver, const Lks__Wire__Receive *receive,
                                lks_error *err);

/* Empties the file, which no rank may be reading. */
void lks_receiver_forget(lks_receiver *receiver);

/* Drops the group and the file, if there are any. */
void lks_receiver_leave(lks_receiver *receiver);
