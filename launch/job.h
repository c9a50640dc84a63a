/* The command line and the environment of `mpirun -np N lockstep worker`. Neither holds a secret:
 * mpirun repeats parts of both on the command lines of its daemons. */
#pragma once

#include "launch/options.h"
#include "launch/rendezvous.h"
#include "launch/words.h"

/* OpenMP's idle threads would spin for milliseconds after each job, on cores that other ranks need.
 * Its runtime reads these as a program loads. */
#define LKS_SPIN_VARIABLES "GOMP_SPINCOUNT=2000", "KMP_BLOCKTIME=1"

/* Names the folder for the ranks' shared memory. */
#define LKS_MEMORY_VARIABLE "OMPI_MCA_btl_vader_backing_directory"

typedef struct {
    const lks_launch_options *options;
    int ranks;
    const lks_rendezvous *place;
    const lks_tcp *tcp; /* as the workers need it; NULL on one host */
} lks_job_plan;

/* Each list ends with a NULL. Free *argv also after a failure. The command refers to files that
 * it puts into the place's folder. */
lks_status lks_job_command(const lks_job_plan *plan, lks_words *argv, lks_error *err);
lks_words lks_job_environment(const lks_job_plan *plan);
