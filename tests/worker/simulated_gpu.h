/* The CPU's kernels behind a GPU's manners, so that the worker's CUDA paths run anywhere.
 *
 *   - Work is queued, and runs only when something waits for it. A copy reads its source then.
 *   - The host cannot touch device memory: it is mapped without access except while work runs.
 *     An unmapped block stays so even then.
 *   - A graph replays the calls that it recorded, with the arguments that they had.
 *   - `leaves` joins subtrees only for some numbers of rows.
 *   - Processes can map each other's blocks, and so reduce over peer memory.
 *   - Breaking a rule of graphs, or freeing memory that queued work may use, aborts.
 *
 * A process has one such GPU. */
#pragma once

#include "comm/collective.h"
#include "kernels/kernels.h"

typedef struct {
    size_t total_bytes;
    size_t foreign_bytes; /* in use before the device is opened, the context included */
    size_t library_bytes; /* taken by the first tuning */
    bool idle;            /* skip the kernels, so that a model of any size costs nothing */
    int crowded_looks;    /* for this many looks at its memory, a dying process holds nine tenths */
} simulated_card;

typedef struct {
    int allocations, syncs, copies, scatters, tunings;
} simulated_counts;

/* Set it before opening the device. */
extern simulated_card simulated_gpu_card;
extern simulated_counts simulated_gpu_counts;

const lks_kernels *simulated_gpu(void);

/* Queues the collectives of `host` on the GPU. */
lks_collective *simulated_gpu_group(lks_collective *host);
