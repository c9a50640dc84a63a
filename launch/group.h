/* The two ways for a coordinator to get workers. Each fills in the functions and the context of a
 * launcher, and leaves the choice of device to the caller. `options` must outlive the launcher. */
#pragma once

#include "coordinator/runtime/launcher.h"
#include "launch/options.h"
#include "launch/rendezvous.h"

/* Each start or restart is a new run of mpirun. */
void lks_launcher_spawning(lks_launcher *launcher, const lks_launch_options *options);

/* The one group is the `ranks` ranks that the user's mpirun started, which will come to `place`.
 * They are watched from now on. Call lks_launcher_abandon even if this fails. */
lks_status lks_launcher_adopting(lks_launcher *launcher, const lks_launch_options *options,
                                 const lks_rendezvous *place, int ranks, lks_error *err);

/* Tells the ranks that the coordinator is done. Report any error first: mpirun may now end the job.
 */
void lks_launcher_abandon(lks_launcher *launcher);
