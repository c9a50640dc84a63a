/* Brings the partial sums of all ranks together, in the order of base/tree.h.
 *
 *     1 rank     nothing: add_norm adds the subtrees that the GEMM left
 *     2 ranks    combine, all-reduce
 *     more       combine to the rank's largest aligned subtrees, and then
 *                  few rows:  all-gather, and add_norm adds them
 *                  many rows: all-to-all, combine a share of the elements, all-gather
 */
#pragma once

#include "comm/collective.h"
#include "worker/model/setup.h"

/* Up to here, a second collective would cost more than the bytes that it saves. */
enum { LKS_GATHER_ROWS = 64 };

typedef struct {
    lks_device *dev;
    lks_collective *group; /* NULL skips the collectives, which leaves a wrong sum */
    const lks_setup *setup;
    int rows;
    unsigned mask;  /* the subtrees in `partials`, as `leaves` returns and places them */
    char *partials; /* lks_reduce_partial_bytes; overwritten */
    char *received; /* lks_reduce_received_bytes */
} lks_reduce_args;

size_t lks_reduce_partial_bytes(const lks_setup *setup);
size_t lks_reduce_received_bytes(const lks_setup *setup);

/* Returns subtrees that tile all the leaves, and adds the bytes that this rank sends to *sent. */
lks_partials lks_reduce(const lks_reduce_args *args, uint64_t *sent);
