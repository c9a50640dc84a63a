/* The paths by which the ranks' partial sums can meet, and which of them serves a step of each
 * size. All give the same bits, so the choice is about speed alone. */
#pragma once

#include <stdbool.h>

#include "base/buf.h"

typedef enum {
    LKS_REDUCE_PLANNED, /* no path: whichever the plan has */

    /* Over peer memory: see kernels/peers.h. */
    LKS_REDUCE_ONE_SHOT,
    LKS_REDUCE_TWO_SHOT,

    /* By NCCL or MPI: see worker/model/reduce.h. */
    LKS_REDUCE_ALL_REDUCE,
    LKS_REDUCE_ALL_GATHER,
    LKS_REDUCE_ALL_TO_ALL,

    LKS_REDUCE_PATHS,
} lks_reduce_path;

enum { LKS_REDUCE_SIZES = 10 }; /* the powers of two up to 512 rows */

typedef struct {
    int rows;
    lks_reduce_path path;            /* for more rows than the size before, and up to these */
    float seconds[LKS_REDUCE_PATHS]; /* of one reduction with its norm; 0 if it was not timed */
} lks_reduce_size;

/* A plain value, equal on all ranks. Zero is the plan of one rank. */
typedef struct {
    int ranks;
    unsigned paths; /* a mask of those that work here */
    int n_sizes;
    lks_reduce_size sizes[LKS_REDUCE_SIZES];
    char peer_fault[200]; /* why peer memory was tried and given up; or empty */
} lks_reduce_plan;

static inline bool lks_over_peer_memory(lks_reduce_path path)
{
    return path == LKS_REDUCE_ONE_SHOT || path == LKS_REDUCE_TWO_SHOT;
}

/* It takes any number of rows, so it serves past the plan's last size. */
static inline lks_reduce_path lks_bulk_path(int ranks)
{
    return ranks == 2 ? LKS_REDUCE_ALL_REDUCE : LKS_REDUCE_ALL_TO_ALL;
}

const char *lks_reduce_path_name(lks_reduce_path path);

/* Appends, for example, "one-shot up to 4 rows, two-shot up to 256 rows, then all-to-all". */
void lks_reduce_plan_describe(const lks_reduce_plan *plan, lks_buf *out);
