/* Collectives among the ranks of one group: MPI over host memory, NCCL over device memory.
 *
 * Every rank makes the same calls in the same order, from one thread. MPI's are done when they
 * return. NCCL's are queued on a stream like kernels, and can be captured in a graph. A call keeps
 * its first failure for `check`, after which the group is only good for ending the process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/tree.h"

typedef struct {
    size_t offset, bytes;
} lks_extent;

/* The part to[r] of `send` goes to rank r, and rank r's message lands in the part from[r] of
 * `receive`. Both ends agree on its size, which may be 0. No two parts overlap. */
typedef struct {
    const void *send;
    void *receive;
    lks_extent to[LKS_MAX_RANKS], from[LKS_MAX_RANKS];
} lks_all_to_all;

typedef struct lks_collective lks_collective;

/* Each implementation extends this with its own state. */
struct lks_collective {
    int rank, ranks;

    /* Rank r's `send` lands at receive + r * bytes, which is where `send` may already be. */
    void (*all_gather)(lks_collective *self, const void *send, void *receive, size_t bytes);
    void (*all_to_all)(lks_collective *self, const lks_all_to_all *exchange);
    /* data = round(rank 0's + rank 1's). For two ranks only, where order cannot matter. */
    void (*all_reduce)(lks_collective *self, void *data, size_t count, lks_dtype dtype);

    lks_status (*check)(lks_collective *self, lks_error *err);
    /* All ranks close together, once their work is done and their graphs are destroyed. */
    void (*close)(lks_collective *self);
};

/* Gives every rank the first failure that any has, where `status` and *err are this rank's. `host`
 * works over host memory. */
lks_status lks_collective_agree(lks_collective *host, lks_status status, lks_error *err);

/* Over MPI's world, which must be initialised. A waiting rank yields its core and then sleeps.
 * An error inside MPI ends the job. The caller owns *out, which is NULL on failure. */
lks_status lks_collective_open_mpi(lks_collective **out, lks_error *err);

typedef struct {
    void *stream;      /* a cudaStream_t of the calling thread's current GPU */
    bool one_host;     /* no rank needs to be reachable from the network */
    bool share_gpu;    /* ranks on one host use the same GPU */
    bool with_trainer; /* the process may join a trainer's group too: see trainer.h */
} lks_nccl_options;

/* Over the ranks of `host`, which carries NCCL's id. Loads NCCL, and sets some of its environment
 * variables: see docs/gpus.md. Ownership as above. */
lks_status lks_collective_open_nccl(lks_collective *host, const lks_nccl_options *options,
                                    lks_collective **out, lks_error *err);
