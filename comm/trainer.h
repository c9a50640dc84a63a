/* The group in which a trainer broadcasts weights to the ranks. It is formed as vLLM forms it, so a
 * trainer that was written for vLLM needs no change. One thread only.
 *
 * The trainer is another program, which may die or stall at any time. So every wait can be given
 * up, and no failure harms the device. After one, the group is only good for closing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

enum { LKS_NCCL_ID_BYTES = 128 };

/* Called again and again during a wait. It sleeps for a moment, and fails to end the wait. */
typedef struct {
    lks_status (*wait)(void *context, lks_error *err);
    void *context;
} lks_patience;

typedef struct {
    char id[LKS_NCCL_ID_BYTES];
    int rank, ranks; /* in the group, which has the trainer's ranks too */
    bool remote;     /* the trainer may be on another host */
    void *stream;    /* a cudaStream_t of the calling thread's current GPU; NULL on the CPU */
    float *zero;     /* on that GPU, for the all-reduce with which a trainer tests the group */
    lks_patience patience;
} lks_trainer_options;

typedef struct lks_trainer lks_trainer;

/* Each implementation extends this with its own state. */
struct lks_trainer {
    /* Takes one broadcast from rank `root` into device memory, and waits for it. */
    lks_status (*receive)(lks_trainer *self, void *buffer, size_t bytes, int root, lks_error *err);

    /* Waits for no other rank. */
    void (*close)(lks_trainer *self);
};

/* Loads NCCL, and returns once the whole group has joined. The caller owns *out, which is NULL on
 * failure. */
lks_status lks_trainer_open(const lks_trainer_options *options, lks_trainer **out, lks_error *err);

/* Joins the PyTorch TCPStore that a trainer keeps at this address, and waits for NCCL's id. */
lks_status lks_trainer_fetch_id(const char *host, int port, lks_patience patience,
                                char id[LKS_NCCL_ID_BYTES], lks_error *err);
