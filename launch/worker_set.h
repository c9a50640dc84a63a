/* One set of workers, from its start to its end: the step channel to it, the watch over it, and
 * mpirun and its files. A group replaces its worker set when it restarts. One thread at a time. */
#pragma once

#include "comm/channel.h"
#include "launch/options.h"
#include "launch/watch.h"

typedef struct {
    int ranks, loaded;
    bool over; /* it has failed or been stopped */
    bool tcp;
    lks_rendezvous place; /* these two unless the user runs mpirun */
    lks_mpirun mpirun;
    lks_watch *watch;
    lks_channel *channel;
} lks_worker_set;

/* Starts mpirun, unless the workers are external. Ranks with lifelines wait for lks_watch_release.
 * *out is NULL on failure. */
lks_status lks_worker_set_start(const lks_launch_options *options, int ranks, bool ignore_signals,
                                lks_worker_set **out, lks_error *err);

/* Watches the ranks that the user's mpirun started, which will come to `place`. Ownership as above,
 * and the place stays its opener's. */
lks_status lks_worker_set_adopt(const lks_launch_options *options, const lks_rendezvous *place,
                                int ranks, lks_worker_set **out, lks_error *err);

/* As lks_launcher's, but `wake_fd` must also be readable whenever lks_watch_fd is. */
lks_status lks_worker_set_send(lks_worker_set *workers, const Lks__Wire__Command *command,
                               lks_error *err);
lks_status lks_worker_set_receive(lks_worker_set *workers, int wake_fd, int timeout_ms,
                                  Lks__Wire__Report **out, lks_error *err);

/* Closes the channel at once, with whatever is in it. */
void lks_worker_set_hang_up(lks_worker_set *workers);

/* Stops watching, and sends Shutdown if all is well. Returns whether the ranks have then left. */
bool lks_worker_set_dismiss(lks_worker_set *workers);

/* Dismisses the ranks or else kills them, gives them `seconds` to go, and frees all. Adopted ranks
 * are not ours to kill: they go as their lifelines close. Accepts NULL. */
void lks_worker_set_end(lks_worker_set *workers, double seconds);
