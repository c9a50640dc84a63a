#include "launch/worker_set.h"

#include <errno.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "launch/process.h"

enum { SHUTDOWN_TIMEOUT = 5, MPIRUN_TIMEOUT = 2 }; /* seconds */

static lks_worker_set *create(int ranks)
{
    lks_worker_set *workers = lks_alloc(1, sizeof *workers);

    *workers = (lks_worker_set){.ranks = ranks, .mpirun.output = -1};
    return workers;
}

static lks_status deliver(lks_worker_set *workers, lks_status rc, lks_worker_set **out)
{
    *out = rc == LKS_OK ? workers : NULL;
    if (rc != LKS_OK)
        lks_worker_set_end(workers, 0);
    return rc;
}

static lks_watch_options watch_options(const lks_launch_options *options, int ranks)
{
    return (lks_watch_options){.ranks = ranks,
                               .listener = -1,
                               .start_timeout = lks_start_timeout(options),
                               .frozen_timeout = options->heartbeat_timeout};
}

static uint32_t new_ticket(void)
{
    uint32_t ticket = 0;

    while (getrandom(&ticket, sizeof ticket, 0) < 0 && errno == EINTR)
        continue;
    return ticket % INT32_MAX + 1;
}

/* Leaves in *tcp what a worker needs in order to join. */
static lks_status listen_on_tcp(lks_worker_set *workers, const lks_launch_options *options,
                                lks_tcp *tcp, lks_error *err)
{
    LKS_TRY(lks_launch_tcp(options, tcp, err));
    tcp->ticket = new_ticket();

    lks_tcp own = *tcp;
    LKS_TRY(lks_address_resolve(&own.address, err));
    LKS_TRY(lks_channel_open_tcp(&own, workers->ranks, options->external, &workers->channel, err));
    tcp->address.port = lks_channel_port(workers->channel);
    if (options->external)
        lks_info("waiting at %s for 'mpirun -np %d lockstep worker'", options->coordinator,
                 workers->ranks);
    if (lks_address_is_wildcard(&tcp->address))
        lks_host_name(tcp->address.host);
    return LKS_OK;
}

static lks_status start(lks_worker_set *workers, const lks_launch_options *options,
                        bool ignore_signals, lks_error *err)
{
    lks_watch_options watch = watch_options(options, workers->ranks);
    lks_job_plan plan = {.options = options, .ranks = workers->ranks, .place = &workers->place};
    lks_tcp tcp;

    LKS_TRY(lks_check_descriptors(err));
    workers->tcp = options->key_file != NULL;
    if (!options->external)
        LKS_TRY(lks_rendezvous_open(&workers->place, err));
    if (workers->tcp) {
        LKS_TRY(listen_on_tcp(workers, options, &tcp, err));
        plan.tcp = &tcp;
    } else {
        LKS_TRY(lks_channel_open(workers->place.address, workers->ranks, &workers->channel, err));
        watch.listener = workers->place.listener;
    }
    if (!options->external) {
        LKS_TRY(lks_mpirun_start(&workers->mpirun, &plan, err));
        watch.mpirun = &workers->mpirun;
    }
    watch.ignore_signals = ignore_signals;
    return lks_watch_start(&watch, &workers->watch, err);
}

lks_status lks_worker_set_start(const lks_launch_options *options, int ranks, bool ignore_signals,
                                lks_worker_set **out, lks_error *err)
{
    lks_worker_set *workers = create(ranks);

    return deliver(workers, start(workers, options, ignore_signals, err), out);
}

lks_status lks_worker_set_adopt(const lks_launch_options *options, const lks_rendezvous *place,
                                int ranks, lks_worker_set **out, lks_error *err)
{
    lks_worker_set *workers = create(ranks);
    lks_watch_options watch = watch_options(options, ranks);
    lks_status rc = lks_channel_open(place->address, ranks, &workers->channel, err);

    watch.listener = place->listener;
    watch.fatal = true;
    if (rc == LKS_OK)
        rc = lks_watch_start(&watch, &workers->watch, err);
    return deliver(workers, rc, out);
}

lks_status lks_worker_set_send(lks_worker_set *workers, const Lks__Wire__Command *command,
                               lks_error *err)
{
    const lks_status rc = lks_channel_broadcast(workers->channel, command, err);

    /* A rank that has left has failed or died, and the next receive will say how. */
    if (rc == LKS_OK || rc == LKS_EWORKER)
        return LKS_OK;
    workers->over = true;
    return rc;
}

lks_status lks_worker_set_receive(lks_worker_set *workers, int wake_fd, int timeout_ms,
                                  Lks__Wire__Report **out, lks_error *err)
{
    lks_status rc = lks_channel_receive(workers->channel, wake_fd, timeout_ms, out, err);
    const Lks__Wire__Report *report = *out;

    if (report && report->kind_case == LKS__WIRE__REPORT__KIND_FAILURE)
        rc = lks_fail(err,
                      report->failure->status ? (lks_status)report->failure->status : LKS_EWORKER,
                      "%s: %s", lks_channel_name(workers->channel, (int)report->rank),
                      report->failure->message);
    else if (rc == LKS_OK || rc == LKS_EWORKER) /* The watch knows better why a rank has left. */
        rc = lks_watch_check(workers->watch, err) == LKS_OK ? rc : err->status;
    if (workers->tcp && report && report->kind_case == LKS__WIRE__REPORT__KIND_HELLO)
        lks_watch_count_rank(workers->watch);
    workers->loaded += report && report->kind_case == LKS__WIRE__REPORT__KIND_LOADED;
    if (rc != LKS_OK) {
        lks__wire__report__free_unpacked(*out, NULL);
        *out = NULL;
        workers->over = true;
    }
    return rc;
}

void lks_worker_set_hang_up(lks_worker_set *workers)
{
    lks_channel_close(workers->channel);
    workers->channel = NULL;
    workers->over = true;
}

static bool shut_down(lks_worker_set *workers)
{
    const double deadline = lks_now() + SHUTDOWN_TIMEOUT;
    Lks__Wire__Shutdown shutdown = LKS__WIRE__SHUTDOWN__INIT;
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;
    lks_error err;

    command.kind_case = LKS__WIRE__COMMAND__KIND_SHUTDOWN;
    command.shutdown = &shutdown;
    if (lks_channel_broadcast(workers->channel, &command, &err) != LKS_OK)
        return false;
    if (workers->tcp)
        return lks_channel_await_ranks(workers->channel, 1000 * SHUTDOWN_TIMEOUT);
    while (!lks_watch_await_ranks(workers->watch, 0.05)) {
        Lks__Wire__Report *report;

        /* A rank that is only now joining gets its commands during a receive. */
        if (lks_now() > deadline ||
            lks_channel_receive(workers->channel, -1, 0, &report, &err) != LKS_OK)
            return false;
        lks__wire__report__free_unpacked(report, NULL);
    }
    return true;
}

bool lks_worker_set_dismiss(lks_worker_set *workers)
{
    lks_error ignored;

    if (!workers->watch)
        return false;
    lks_watch_stop(workers->watch);

    const bool left =
        !workers->over && lks_watch_check(workers->watch, &ignored) == LKS_OK && shut_down(workers);
    lks_worker_set_hang_up(workers);
    return left;
}

static void end_mpirun(lks_worker_set *workers, bool orderly, double seconds)
{
    lks_mpirun *run = &workers->mpirun;

    if (orderly && lks_mpirun_wait(run, MPIRUN_TIMEOUT) && run->status != 0) {
        lks_warn("a worker failed as it shut down");
        lks_mpirun_quote(run);
    }
    /* A closed connection does not tell how its process ended. */
    if (!orderly && workers->tcp && lks_mpirun_wait(run, MPIRUN_TIMEOUT))
        lks_mpirun_tell_of_signal(run);
    if (workers->watch)
        lks_watch_kill(workers->watch, seconds);
    lks_close(&workers->place.listener); /* which turns away any rank that is still to come */
    lks_mpirun_end(run, workers->tcp ? 0 : MPIRUN_TIMEOUT);
}

void lks_worker_set_end(lks_worker_set *workers, double seconds)
{
    if (!workers)
        return;
    /* A rank that is loading would keep us waiting. */
    workers->over |= (workers->mpirun.pid || workers->tcp) && workers->loaded < workers->ranks;

    const bool orderly = lks_worker_set_dismiss(workers);

    if (workers->mpirun.pid)
        end_mpirun(workers, orderly, seconds);
    lks_worker_set_hang_up(workers);
    lks_watch_free(workers->watch);
    if (workers->place.janitor)
        lks_rendezvous_close(&workers->place);
    free(workers);
}
