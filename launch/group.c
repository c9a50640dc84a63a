#include "launch/group.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/mem.h"
#include "launch/process.h"
#include "launch/signals.h"
#include "launch/worker_set.h"

/* Seconds for killed ranks to go. Giving back a GPU's memory can take a while, and new ranks need
 * it. */
enum { STOP_TIMEOUT = 2, RESTART_TIMEOUT = 30 };

struct lks_group {
    const lks_launch_options *options;
    int ranks;
    lks_worker_set *workers; /* NULL after a restart has failed */
    int events;              /* an epoll of the worker set's channel and watch */
    int waking; /* an epoll of the watch and, during a receive, the caller's descriptor */
    bool signals_taken;
    bool begun; /* an adopted group has had its one start */

    bool retiring;     /* there is a thread to join */
    pthread_t retirer; /* the latest */
};

/* The work of a thread that ends a worker set. */
typedef struct {
    lks_worker_set *workers;
    lks_watch *next; /* of the worker set that waits to take over, or NULL */
    bool follows;    /* another such thread, which it joins first */
    pthread_t earlier;
} retirement;

static bool add_to_epoll(int epoll, int fd)
{
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

static void remove_from_epoll(int epoll, int fd)
{
    epoll_ctl(epoll, EPOLL_CTL_DEL, fd, NULL);
}

static lks_group *create(const lks_launch_options *options, int ranks)
{
    lks_group *group = lks_alloc(1, sizeof *group);

    *group = (lks_group){.options = options,
                         .ranks = ranks,
                         .events = epoll_create1(EPOLL_CLOEXEC),
                         .waking = epoll_create1(EPOLL_CLOEXEC)};
    lks_signals_catch();
    return group;
}

static void destroy(lks_group *group)
{
    if (!group)
        return;
    if (group->workers)
        lks_watch_stop(group->workers->watch);
    if (group->retiring)
        pthread_join(group->retirer, NULL);
    lks_worker_set_end(group->workers, STOP_TIMEOUT);
    lks_close(&group->events);
    lks_close(&group->waking);
    lks_signals_release();
    free(group);
}

static lks_status attach_workers(lks_group *group, lks_error *err)
{
    lks_worker_set *workers = group->workers;

    if (add_to_epoll(group->events, lks_channel_fd(workers->channel)) &&
        add_to_epoll(group->events, lks_watch_fd(workers->watch)) &&
        add_to_epoll(group->waking, lks_watch_fd(workers->watch)))
        return LKS_OK;
    workers->over = true;
    return lks_fail(err, LKS_EIO, "cannot watch the step channel: %s", strerror(errno));
}

static void detach_workers(lks_group *group)
{
    lks_worker_set *workers = group->workers;

    remove_from_epoll(group->events, lks_channel_fd(workers->channel));
    remove_from_epoll(group->events, lks_watch_fd(workers->watch));
    remove_from_epoll(group->waking, lks_watch_fd(workers->watch));
    lks_worker_set_hang_up(workers);
    group->workers = NULL;
}

static lks_status check_workers(const lks_group *group, lks_error *err)
{
    return group->workers ? LKS_OK : lks_fail(err, LKS_EWORKER, "no workers are running");
}

static lks_status group_send(lks_group *group, const Lks__Wire__Command *command, lks_error *err)
{
    LKS_TRY(check_workers(group, err));
    return lks_worker_set_send(group->workers, command, err);
}

static lks_status group_receive(lks_group *group, int wake_fd, int timeout_ms,
                                Lks__Wire__Report **out, lks_error *err)
{
    lks_worker_set *workers = group->workers;

    *out = NULL;
    LKS_TRY(check_workers(group, err));
    if (wake_fd < 0 || timeout_ms == 0)
        return lks_worker_set_receive(workers, lks_watch_fd(workers->watch), timeout_ms, out, err);
    /* epoll refuses a regular file, which is always readable. */
    if (!add_to_epoll(group->waking, wake_fd))
        return lks_worker_set_receive(workers, wake_fd, timeout_ms, out, err);

    const lks_status rc = lks_worker_set_receive(workers, group->waking, timeout_ms, out, err);
    remove_from_epoll(group->waking, wake_fd);
    return rc;
}

static int group_fd(const lks_group *group)
{
    return group->events;
}

static int group_take_signals(lks_group *group)
{
    group->signals_taken = true;
    if (group->workers)
        lks_watch_ignore_signals(group->workers->watch);
    return lks_signals_fd();
}

static bool group_find_frozen(lks_group *group, lks_error *err)
{
    return group->workers && lks_watch_find_frozen(group->workers->watch, err);
}

static void *run_retirement(void *argument)
{
    retirement *work = argument;

    if (work->workers)
        lks_watch_stop(work->workers->watch);
    if (work->follows)
        pthread_join(work->earlier, NULL);
    lks_worker_set_end(work->workers, RESTART_TIMEOUT);
    if (work->next)
        lks_watch_release(work->next);
    free(work);
    return NULL;
}

/* Ends `old`, which may be NULL, and then lets the group's worker set begin. */
static void retire(lks_group *group, lks_worker_set *old)
{
    const retirement plan = {old, group->workers ? group->workers->watch : NULL, group->retiring,
                             group->retirer};
    retirement *work = lks_memdup(&plan, sizeof plan);
    lks_error ignored;

    group->retiring = lks_start_thread(&group->retirer, run_retirement, work, &ignored) == LKS_OK;
    if (!group->retiring)
        run_retirement(work);
}

static lks_status group_restart(lks_group *group, lks_error *err)
{
    lks_worker_set *old = group->workers;

    if (!group->signals_taken) /* Without a worker set there is no watch to notice one. */
        LKS_TRY(lks_signals_check(err));
    if (old)
        detach_workers(group);

    const lks_status rc = lks_worker_set_start(group->options, group->ranks, group->signals_taken,
                                               &group->workers, err);
    retire(group, old);
    return rc == LKS_OK ? attach_workers(group, err) : rc;
}

static lks_status start_spawned(void *context, int ranks, lks_group **out, lks_error *err)
{
    lks_group *group = create(context, ranks);
    lks_status rc = lks_worker_set_start(group->options, ranks, false, &group->workers, err);

    if (rc == LKS_OK)
        rc = attach_workers(group, err);
    *out = rc == LKS_OK ? group : NULL;
    if (rc == LKS_OK)
        lks_watch_release(group->workers->watch);
    else
        destroy(group);
    return rc;
}

static lks_status start_adopted(void *context, int ranks, lks_group **out, lks_error *err)
{
    lks_group *group = context;

    *out = NULL;
    if (group->begun || ranks != group->ranks)
        return lks_fail(err, LKS_ESTATE,
                        "this needs a new group of %d workers, but mpirun has started the only "
                        "one, of %d; run lockstep without mpirun",
                        ranks, group->ranks);
    LKS_TRY(attach_workers(group, err));
    group->begun = true;
    lks_watch_release(group->workers->watch);
    *out = group;
    return LKS_OK;
}

/* The lifelines stay open until lks_launcher_abandon. */
static void stop_adopted(lks_group *group)
{
    if (group)
        lks_worker_set_dismiss(group->workers);
}

void lks_launcher_spawning(lks_launcher *launcher, const lks_launch_options *options)
{
    *launcher = (lks_launcher){.context = (void *)options,
                               .start = start_spawned,
                               .send = group_send,
                               .receive = group_receive,
                               .fd = group_fd,
                               .take_signals = group_take_signals,
                               .restart = group_restart,
                               .find_frozen = group_find_frozen,
                               .stop = destroy};
}

lks_status lks_launcher_adopting(lks_launcher *launcher, const lks_launch_options *options,
                                 const lks_rendezvous *place, int ranks, lks_error *err)
{
    lks_group *group = create(options, ranks);

    lks_launcher_spawning(launcher, options);
    launcher->start = start_adopted;
    launcher->restart = NULL;
    launcher->stop = stop_adopted;
    launcher->only_group = true;
    launcher->context = group;
    return lks_worker_set_adopt(options, place, ranks, &group->workers, err);
}

void lks_launcher_abandon(lks_launcher *launcher)
{
    lks_group *group = launcher->context;

    if (group->workers)
        group->workers->over |= !group->begun;
    destroy(group);
    launcher->context = NULL;
}
