/* The life of a process that mpirun started. It dies with mpirun and with its coordinator. */
#pragma once

#include <stdbool.h>

#include "coordinator/runtime/launcher.h"
#include "launch/options.h"

typedef struct {
    int rank, ranks;
    int local_ranks; /* on this host */
} lks_mpi_job;

/* Whether Open MPI started this process, and as which rank. Does not initialise MPI. */
bool lks_job_find(lks_mpi_job *job);

/* Fails if another launcher, such as MPICH's or srun, has started several copies of this process.
 * Each would do the whole work alone. */
lks_status lks_job_refuse_copies(lks_error *err);

/* Undoes what in mpirun's way of starting a rank would slow it down. It may run the program afresh
 * with `argv`. Call this and each of the next two before any thread is started. */
void lks_rank_prepare(char **argv);

/* `lockstep worker`: prepares if need be, and works for the coordinator that `options` name.
 * Returns the exit status. */
int lks_rank_work(const lks_mpi_job *job, const lks_launch_options *options, char **argv);

/* `mpirun lockstep generate`, once prepared: every rank is a worker, and rank 0 forks a
 * coordinator, which calls `coordinate`. Returns the exit status: the coordinator's on rank 0 and
 * in the coordinator itself, and 0 on the other ranks. */
int lks_rank_host(const lks_mpi_job *job, const lks_launch_options *options,
                  int (*coordinate)(lks_launcher *launcher, void *context), void *context);
