/* Brings the partial sums of all ranks together, in the order of base/tree.h, and norms the result.
 *
 *     1 rank                nothing: add_norm adds the subtrees that the GEMM left
 *     one-shot, two-shot    one kernel does it all, over peer memory: see kernels/peers.h
 *
 * The other paths first combine to the rank's largest aligned subtrees, and end with add_norm:
 *
 *     all-reduce            for 2 ranks, whose sum has only one order
 *     all-gather            and add_norm adds them
 *     all-to-all            combine a share of the elements, and all-gather
 */
#pragma once

#include "base/reduce_plan.h"
#include "comm/collective.h"
#include "worker/model/setup.h"

/* The most that the all-gather path has room for. Past here it would send too many bytes. */
enum { LKS_GATHER_ROWS = 64 };

typedef struct {
    lks_device *dev;
    lks_collective *group; /* NULL skips the collectives, which leaves a wrong sum */
    const lks_setup *setup;
    int rows;
    unsigned mask;          /* the subtrees in `partials`, as `leaves` returns and places them */
    char *partials;         /* lks_reduce_partial_bytes; overwritten */
    char *received;         /* lks_reduce_received_bytes */
    lks_reduce_path path;   /* it fits; ignored for one rank */
    const lks_peers *peers; /* for the paths over peer memory */
} lks_reduce_args;

size_t lks_reduce_partial_bytes(const lks_setup *setup);
size_t lks_reduce_received_bytes(const lks_setup *setup);

/* Whether the path has room for so many rows. */
bool lks_reduce_fits(const lks_setup *setup, const lks_peers *peers, lks_reduce_path path,
                     int rows);

/* The path `asked` for, if it works here and fits, and otherwise the plan's. */
lks_reduce_path lks_reduce_path_for(const lks_setup *setup, const lks_peers *peers,
                                    const lks_reduce_plan *plan, lks_reduce_path asked, int rows);

/* Returns the parts for lks_reduce_add_norm, and adds the bytes that the path sends to *sent. They
 * tile all the leaves, but over peer memory only this rank's: then this queues nothing. */
lks_partials lks_reduce(const lks_reduce_args *args, uint64_t *sent);

/* Ends the reduction. It may be left out, on all ranks alike, if nothing needs the sum. */
void lks_reduce_add_norm(const lks_reduce_args *args, const lks_add_norm_args *norm);
