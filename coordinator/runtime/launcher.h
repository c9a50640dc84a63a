/* How the coordinator reaches its workers. launch/ implements this; the coordinator knows nothing
 * of mpirun or of processes. One thread only, and one group at a time. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "proto/step.pb-c.h"

typedef struct lks_group lks_group;

typedef struct {
    void *context;
    bool cuda;       /* where the workers run */
    int max_ranks;   /* the GPUs, or LKS_MAX_RANKS on the CPU and under --share-gpu */
    bool only_group; /* the coordinator is part of their job: `start` works once, `restart` is NULL
                      */

    /* Starts `ranks` workers and does not wait for them. Commands may be sent at once.
     * *out is NULL on failure. */
    lks_status (*start)(void *context, int ranks, lks_group **out, lks_error *err);

    /* Queues a command for every worker. Never blocks. */
    lks_status (*send)(lks_group *group, const Lks__Wire__Command *command, lks_error *err);

    /* As lks_channel_receive, Hello included, but never yields a Failure. It fails instead, with
     *
     *     the Failure's status and message, after the rank
     *     LKS_EWORKER, naming the process, if one has died or stays frozen
     *     LKS_EINVAL if mpirun gave up before any rank had started
     *     LKS_ENOTFOUND if the ranks have not all started in time
     *     LKS_ECANCELLED once the user has asked the program to stop (SIGINT, SIGTERM)
     *
     * and the group is then only good for restarting or stopping. */
    lks_status (*receive)(lks_group *group, int wake_fd, int timeout_ms, Lks__Wire__Report **out,
                          lks_error *err);

    /* For an event loop; never read it. When it is readable, and after each send, receive with a
     * timeout of 0 until there is no report. */
    int (*fd)(const lks_group *group);

    /* From now on a signal to stop does not cancel the group. Returns a descriptor that becomes
     * readable instead, and stays so. A second signal still ends the process. */
    int (*take_signals)(lks_group *group);

    /* Ends the workers by force, whatever their state, and starts as many new ones, as `start`
     * does. It waits for neither: the new ones begin once the old are gone. No report of the old
     * ones arrives after it, and the descriptors above stay valid. If it fails, restart again or
     * stop. */
    lks_status (*restart)(lks_group *group, lks_error *err);

    /* When one rank is frozen, all look stalled. If the launcher knows of a process that is frozen
     * at this moment, it names it in *err and returns true. */
    bool (*find_frozen)(lks_group *group, lks_error *err);

    /* Sends Shutdown, or uses force after a failure, and returns once the workers are gone and the
     * group is freed. Steps may be in flight. Accepts NULL. */
    void (*stop)(lks_group *group);
} lks_launcher;
