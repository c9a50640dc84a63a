#include "launch/watch.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host.h"
#include "base/log.h"
#include "base/mem.h"
#include "base/tree.h"
#include "launch/lifeline.h"
#include "launch/process.h"
#include "launch/signals.h"

/* In seconds. Those after a death add up to less than 10. */
enum {
    VERDICT_TIMEOUT = 2, /* for mpirun to tell how a rank ended */
    GRACE = 3,           /* for the coordinator to stop by itself */
    KILL_TIMEOUT = 2,    /* for killed ranks to go */
};

typedef struct {
    int fd;      /* -1 once it has closed */
    int process; /* see lks_process_fd */
    atomic_bool greeted;
    bool released;
    lks_greeting who; /* fixed once it has greeted */
} lifeline;

/* The thread owns all but the atomics until it is joined. `failure` is fixed once `failed` is set.
 */
struct lks_watch {
    lks_watch_options options;
    int connected;
    atomic_int greeted;
    lifeline lines[LKS_MAX_RANKS]; /* in order of connection */
    char host[LKS_HOST_NAME_BYTES];

    /* Seconds are counted, so that a job that is suspended as a whole loses just one. */
    double next_second;
    int age, frozen_for;

    pthread_t thread;
    int nudge, alarm; /* eventfds: to the thread, and from it */
    atomic_bool released, stopping, failed, ignores_signals;
    lks_error failure;
};

static lks_status blame_mpirun(const lks_watch *watch, lks_error *err)
{
    const lks_mpirun *run = watch->options.mpirun;
    const bool killed = WIFSIGNALED(run->status);
    /* It would only refuse again. */
    const bool refused = !killed && !lks_mpirun_rank_signal(run) && watch->greeted == 0;
    char *how = lks_describe_exit(run->status);

    if (!killed)
        lks_mpirun_quote(run);
    lks_error_set(err, refused ? LKS_EINVAL : LKS_EWORKER, "mpirun (pid %d) %s", run->pid, how);
    free(how);
    return err->status;
}

static lks_status blame_rank(const lks_watch *watch, const lks_greeting *who, const char *what,
                             lks_error *err)
{
    return lks_fail(err, LKS_EWORKER, LKS_RANK_NAME " %s", who->rank, who->pid, watch->host, what);
}

/* A rank has gone. So do they all when mpirun dies, and its status must tell which was
 * first: it passes on the first failed rank's, with 128 added for a signal. */
static lks_status explain_death(const lks_watch *watch, const lks_greeting *who, lks_error *err)
{
    lks_mpirun *run = watch->options.mpirun;

    if (!run || !lks_mpirun_wait(run, VERDICT_TIMEOUT))
        return blame_rank(watch, who, "died", err);
    if (WIFSIGNALED(run->status))
        return blame_mpirun(watch, err);

    const int code = WEXITSTATUS(run->status), number = lks_mpirun_rank_signal(run);
    if (!number && run->words.size == 0) /* Open MPI 5 can be silent in both cases. */
        return lks_fail(
            err, LKS_EWORKER,
            "mpirun (pid %d) exited with status %d: it was told to stop, or " LKS_RANK_NAME
            " failed",
            run->pid, code, who->rank, who->pid, watch->host);
    if (!number)
        lks_mpirun_quote(run);

    char *how = lks_describe_exit(number ? W_EXITCODE(0, number) : run->status);
    /* mpirun kills the others, and the first to die may not have had a line yet. */
    const int first = lks_mpirun_killed_rank(run);

    for (int i = 0; i < watch->connected; i++) {
        if (watch->lines[i].greeted && watch->lines[i].who.rank == first)
            who = &watch->lines[i].who;
    }
    if (first >= 0 && first != who->rank)
        lks_error_set(err, LKS_EWORKER, "rank %d on %s %s", first, watch->host, how);
    else
        blame_rank(watch, who, how, err);
    free(how);
    return LKS_EWORKER;
}

bool lks_watch_find_frozen(const lks_watch *watch, lks_error *err)
{
    static const char what[] = "is frozen by a signal such as SIGSTOP";
    const lks_mpirun *run = watch->options.mpirun;

    for (int i = 0; i < watch->options.ranks; i++) {
        const lifeline *line = &watch->lines[i];

        if (line->greeted && lks_is_stopped(line->who.pid)) {
            blame_rank(watch, &line->who, what, err);
            return true;
        }
    }

    const pid_t pid = run ? lks_find_stopped(run->pid) : 0;
    if (pid)
        lks_error_set(err, LKS_EWORKER, "%s (pid %d) on %s %s",
                      pid == run->pid ? "mpirun" : "a child of mpirun", pid, watch->host, what);
    return pid != 0;
}

static lks_status count_second(lks_watch *watch, lks_error *err)
{
    const lks_watch_options *options = &watch->options;

    watch->next_second = lks_now() + 1;
    watch->frozen_for = lks_watch_find_frozen(watch, err) ? watch->frozen_for + 1 : 0;
    if (watch->frozen_for > options->frozen_timeout)
        return LKS_EWORKER;
    if (watch->greeted >= options->ranks || ++watch->age != options->start_timeout)
        return LKS_OK;
    if (options->mpirun)
        lks_mpirun_quote(options->mpirun);
    return lks_fail(err, LKS_ENOTFOUND,
                    "only %d of %d workers started within --worker-start-timeout, %d s",
                    watch->greeted, options->ranks, options->start_timeout);
}

static lks_status accept_line(lks_watch *watch, lks_error *err)
{
    const int fd = accept4(watch->options.listener, NULL, NULL, SOCK_CLOEXEC);

    if (fd >= 0)
        watch->lines[watch->connected++].fd = fd;
    else if (errno != EAGAIN && errno != ECONNABORTED)
        return lks_fail(err, LKS_EIO, "cannot accept a worker's connection: %s", strerror(errno));
    return LKS_OK;
}

/* A line is readable twice: for the greeting, and at its end. */
static lks_status read_line(lks_watch *watch, lifeline *line, lks_error *err)
{
    if (!line->greeted && lks_lifeline_read_greeting(line->fd, &line->who)) {
        line->process = lks_process_fd(line->who.pid);
        line->greeted = true;
        watch->greeted++;
        return LKS_OK;
    }
    lks_close(&line->fd);
    if (line->greeted)
        return explain_death(watch, &line->who, err);
    /* Our own mpirun is about to say which it was. */
    return watch->options.mpirun ? LKS_OK
                                 : lks_fail(err, LKS_EWORKER, "a worker died as it started");
}

static void release_lines(lks_watch *watch)
{
    for (int i = 0; i < watch->connected && watch->released; i++) {
        lifeline *line = &watch->lines[i];

        if (line->greeted && !line->released) {
            lks_lifeline_go(line->fd, watch->options.mpirun ? STDERR_FILENO : -1);
            line->released = true;
        }
    }
}

static bool is_cancelled(const lks_watch *watch)
{
    return !watch->ignores_signals && lks_signal_caught();
}

/* After a failure, only the nudge and the signals are of interest. */
static lks_status handle_next_event(lks_watch *watch, lks_error *err)
{
    enum { NUDGE, SIGNAL, LISTENER, MPIRUN, LINES };
    const lks_watch_options *options = &watch->options;
    struct pollfd fds[LINES + LKS_MAX_RANKS] = {
        [NUDGE] = {watch->nudge, POLLIN, 0},
        [SIGNAL] = {watch->ignores_signals ? -1 : lks_signals_fd(), POLLIN, 0},
        [LISTENER] = {watch->connected < options->ranks ? options->listener : -1, POLLIN, 0},
        [MPIRUN] = {options->mpirun ? options->mpirun->output : -1, POLLIN, 0},
    };
    const int lines = watch->connected;
    const double left = LKS_MAX(watch->next_second - lks_now(), 0);
    eventfd_t count;

    for (int i = 0; i < lines; i++)
        fds[LINES + i] = (struct pollfd){watch->lines[i].fd, POLLIN, 0};
    if (watch->failed)
        poll(fds, LISTENER, -1);
    else
        poll(fds, LINES + lines, (int)(left * 1e3) + 1);
    if (fds[NUDGE].revents)
        eventfd_read(watch->nudge, &count);
    if (watch->stopping || watch->failed || is_cancelled(watch))
        return LKS_OK;
    for (int i = 0; i < lines; i++) {
        if (fds[LINES + i].revents)
            LKS_TRY(read_line(watch, &watch->lines[i], err));
    }
    if (options->mpirun && fds[MPIRUN].revents && lks_mpirun_wait(options->mpirun, 0))
        return blame_mpirun(watch, err);
    if (fds[LISTENER].revents)
        LKS_TRY(accept_line(watch, err));
    release_lines(watch);
    return lks_now() < watch->next_second ? LKS_OK : count_second(watch, err);
}

static void await_stop_or_exit(lks_watch *watch)
{
    const double deadline = lks_now() + GRACE;
    eventfd_t count;
    lks_error err;

    while (!watch->stopping && lks_readable_by(watch->nudge, deadline))
        eventfd_read(watch->nudge, &count);
    if (watch->stopping || lks_watch_check(watch, &err) == LKS_OK)
        return;
    if (watch->options.mpirun)
        lks_watch_kill(watch, KILL_TIMEOUT);
    if (err.status == LKS_ECANCELLED)
        kill(getpid(), lks_signal_caught());
    alarm(1); /* Standard error may be the full pipe. */
    lks_log(LKS_LOG_ERROR, "%s", err.message);
    _exit(1);
}

static void *run_watch(void *arg)
{
    lks_watch *watch = arg;

    while (!watch->stopping) {
        if (handle_next_event(watch, &watch->failure) != LKS_OK)
            watch->failed = true;

        const bool cancelled = is_cancelled(watch);
        if (watch->failed || cancelled)
            eventfd_write(watch->alarm, 1);
        if ((watch->failed && watch->options.fatal) || cancelled)
            await_stop_or_exit(watch);
    }
    return NULL;
}

lks_status lks_watch_start(const lks_watch_options *options, lks_watch **out, lks_error *err)
{
    lks_watch *watch = lks_alloc(1, sizeof *watch);
    lks_status rc;

    watch->options = *options;
    watch->ignores_signals = options->ignore_signals;
    watch->next_second = lks_now() + 1;
    lks_host_name(watch->host);
    watch->nudge = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    watch->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (watch->nudge < 0 || watch->alarm < 0)
        rc = lks_fail(err, LKS_EIO, "cannot make an eventfd: %s", strerror(errno));
    else
        rc = lks_start_thread(&watch->thread, run_watch, watch, err);
    *out = rc == LKS_OK ? watch : NULL;
    if (rc != LKS_OK)
        lks_watch_free(watch);
    return rc;
}

void lks_watch_release(lks_watch *watch)
{
    watch->released = true;
    eventfd_write(watch->nudge, 1);
}

void lks_watch_count_rank(lks_watch *watch)
{
    watch->greeted++;
}

void lks_watch_ignore_signals(lks_watch *watch)
{
    watch->ignores_signals = true;
}

int lks_watch_fd(const lks_watch *watch)
{
    return watch->alarm;
}

lks_status lks_watch_check(const lks_watch *watch, lks_error *err)
{
    if (!watch->ignores_signals)
        LKS_TRY(lks_signals_check(err));
    if (!watch->failed)
        return LKS_OK;
    *err = watch->failure;
    return err->status;
}

void lks_watch_stop(lks_watch *watch)
{
    if (atomic_exchange(&watch->stopping, true))
        return;
    eventfd_write(watch->nudge, 1);
    pthread_join(watch->thread, NULL);
}

bool lks_watch_await_ranks(const lks_watch *watch, double seconds)
{
    const double deadline = lks_now() + seconds;

    for (int i = 0; i < watch->connected; i++) {
        const lifeline *line = &watch->lines[i];

        if (line->released && line->fd >= 0 && !lks_readable_by(line->fd, deadline))
            return false;
    }
    return true;
}

void lks_watch_kill(lks_watch *watch, double seconds)
{
    const double deadline = lks_now() + seconds;

    /* While its line is open, a rank's pid has not passed to another process. */
    for (int i = 0; i < watch->connected; i++) {
        const lifeline *line = &watch->lines[i];

        if (line->greeted && line->fd >= 0 && line->who.pid > 0 && !lks_readable_by(line->fd, 0))
            kill(line->who.pid, SIGKILL);
    }
    /* A line may close before its process has given back a GPU. */
    for (int i = 0; i < watch->connected; i++) {
        const lifeline *line = &watch->lines[i];
        const int fd = line->greeted && line->process >= 0 ? line->process : line->fd;

        if (line->greeted && fd >= 0)
            lks_readable_by(fd, deadline);
    }
}

void lks_watch_free(lks_watch *watch)
{
    if (!watch)
        return;
    for (int i = 0; i < watch->connected; i++) {
        lks_close(&watch->lines[i].fd);
        if (watch->lines[i].greeted)
            lks_close(&watch->lines[i].process);
    }
    lks_close(&watch->nudge);
    lks_close(&watch->alarm);
    free(watch);
}
