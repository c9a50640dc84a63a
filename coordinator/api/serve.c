/* `lockstep serve`: one event loop over the clients, the workers and the signal to stop. */
#include <malloc.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/api/control/control.h"
#include "coordinator/api/grpc/server.h"
#include "coordinator/api/http/server.h"

enum {
    SPARE_FILES = 2048, /* beside the HTTP connections: for gRPC, the workers and the libraries */
    FAREWELL = 1,       /* seconds for the last errors to be written */
    CALLBACKS_PER_POLL = 256,
    KEPT_BYTES = 2 << 20,
};

typedef struct {
    lks_server server;
    lks_options options;
    const lks_launcher *launcher;
    lks_http *http;
    lks_grpc *grpc; /* or NULL */
    struct event *reports, *signal, *tick;

    /* The task that loads the model has these until it is done. */
    lks_model_files model;
    lks_runtime *runtime;
    lks_error failure; /* LKS_OK until something has failed */

    double deadline; /* of the drain, and then of the farewell */
    bool aborted;
} serving;

/* Stopping. */

static void stop_within(serving *s, int seconds)
{
    s->server.phase = LKS_STOPPING;
    s->deadline = lks_now() + seconds;
    event_add(s->tick, &(struct timeval){.tv_usec = 10000});
}

static void abort_calls(serving *s, const char *why)
{
    s->aborted = true;
    stop_within(s, FAREWELL);
    lks_http_abort(s->http, why);
    lks_grpc_destroy(s->grpc, why);
    s->grpc = NULL;
    if (s->reports)
        event_del(s->reports);
}

static void fail(serving *s)
{
    s->server.failed = s->failure.status != LKS_ECANCELLED;
    abort_calls(s, s->failure.message);
}

static void on_tick(evutil_socket_t fd, short what, void *argument)
{
    serving *s = argument;
    const bool late = lks_now() > s->deadline;

    (void)fd, (void)what;
    if ((lks_http_idle(s->http) && (!s->grpc || lks_grpc_idle(s->grpc))) || (late && s->aborted)) {
        event_base_loopbreak(s->server.base);
    } else if (late) {
        lks_warn("ending the requests that --shutdown-timeout did not let finish");
        abort_calls(s, "the server stopped before the request had finished");
    }
}

static void on_signal(evutil_socket_t fd, short what, void *argument)
{
    serving *s = argument;
    const int seconds = s->server.options->shutdown_timeout;

    (void)fd, (void)what;
    if (s->aborted)
        return;
    lks_info("stopping: open requests have %d s to finish, and a second signal stops at once",
             seconds);
    stop_within(s, seconds);
    if (s->grpc)
        lks_grpc_drain(s->grpc);
}

/* Serving. */

/* One step a turn, so that clients are served between the steps of a small, fast model. */
static void on_pump(evutil_socket_t fd, short what, void *argument)
{
    serving *s = argument;
    bool busy = false;

    (void)fd, (void)what;
    if (!s->server.runtime || s->aborted)
        return;
    if ((s->server.service ? lks_service_pump(s->server.service, 0, &busy, &s->failure)
                           : lks_grpc_pump(s->grpc, &busy, &s->failure)) != LKS_OK) {
        fail(s);
        return;
    }
    if (s->server.control)
        lks_control_advance(s->server.control);
    if (s->grpc && s->server.phase == LKS_READY)
        lks_grpc_set_health(s->grpc, lks_runtime_is_ready(s->runtime) && !s->server.not_ready);
    if (busy)
        lks_server_wake(&s->server);
}

/* Gives back the memory of a burst, which the allocator would keep. */
static void on_rest(evutil_socket_t fd, short what, void *argument)
{
    const lks_runtime *runtime = ((serving *)argument)->server.runtime;

    (void)fd, (void)what;
    if (runtime && lks_engine_get_load(runtime->engine).in_flight == 0)
        malloc_trim(0);
}

/* Starting. */

static void raise_file_limit(int connections)
{
    const rlim_t wanted = (rlim_t)connections + SPARE_FILES;
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted)
        return;
    limit.rlim_cur = LKS_MIN(wanted, limit.rlim_max);
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur <= (rlim_t)connections)
        lks_warn("only %ju files may be open (ulimit -n), too few for --max-connections %d; "
                 "further clients will wait",
                 (uintmax_t)limit.rlim_cur, connections);
}

static void load(void *argument)
{
    serving *s = argument;
    lks_error err;

    if (lks_model_files_open(&s->options, s->launcher, &s->model, &err) != LKS_OK ||
        lks_runtime_start(&s->options, &s->model, s->launcher, &s->runtime, &err) != LKS_OK)
        s->failure = err;
}

static void watch_for_signals(serving *s)
{
    if (s->launcher->only_group) {
        lks_info("under mpirun the server lives and dies with the job: it cannot drain open "
                 "requests or restart the workers");
        return;
    }
    s->signal =
        event_new(s->server.base, lks_runtime_take_signals(s->runtime), EV_READ, on_signal, s);
    event_add(s->signal, NULL);
}

static void on_loaded(void *argument)
{
    serving *s = argument;
    lks_server *server = &s->server;

    if (s->aborted)
        return;
    if (!s->runtime) {
        fail(s);
        return;
    }
    if (server->options->routed_experts && !s->runtime->capacity.n_experts) {
        lks_error_set(&s->failure, LKS_EINVAL,
                      "--enable-return-routed-experts needs a model with experts");
        fail(s);
        return;
    }
    lks_runtime_log(s->runtime);
    if (s->model.tokenizer && !s->model.chat && s->model.chat_error.status != LKS_ENOTFOUND)
        lks_warn("chat requests will fail: %s", s->model.chat_error.message);
    raise_file_limit(server->options->max_connections); /* which the workers have not inherited */
    watch_for_signals(s);
    server->runtime = s->runtime;
    server->service = server->options->external_scheduler ? NULL : lks_service_create(s->runtime);
    if (server->service)
        lks_service_limit_queue(server->service, (size_t)server->options->max_waiting);
    if (server->weight_updates)
        server->control = lks_control_create(server);
    server->phase = LKS_READY;
    s->reports =
        event_new(server->base, lks_runtime_fd(s->runtime), EV_READ | EV_PERSIST, on_pump, s);
    event_add(s->reports, NULL);
    if (s->grpc)
        lks_grpc_start(s->grpc);
    lks_server_wake(server);
    lks_info("ready to serve %s", server->model_name);
}

/* The ports open first, so that one that is taken is found before a long load. */
static lks_status run(serving *s, lks_error *err)
{
    lks_server *server = &s->server;

    /* Left alone, these rise with the largest body, and each thread then keeps that much. */
    mallopt(M_MMAP_THRESHOLD, KEPT_BYTES);
    mallopt(M_TRIM_THRESHOLD, KEPT_BYTES);
    server->pump = evtimer_new(server->base, on_pump, s);
    server->rest = evtimer_new(server->base, on_rest, s);
    s->tick = event_new(server->base, -1, EV_PERSIST, on_tick, s);
    LKS_TRY(lks_tasks_create(server->base, &server->tasks, err));
    LKS_TRY(lks_http_create(server, &s->http, err));
    s->options.remote_trainer = server->weight_updates && !lks_http_is_local(s->http);
    if (server->options->grpc)
        LKS_TRY(lks_grpc_create(server, &s->grpc, err));
    lks_tasks_run(server->tasks, SIZE_MAX, load, on_loaded, s);
    if (event_base_dispatch(server->base) != 0)
        return lks_fail(err, LKS_EIO, "the event loop failed");
    *err = s->failure;
    return server->failed ? err->status : LKS_OK;
}

static void release(serving *s)
{
    lks_server *server = &s->server;

    s->aborted = true;
    lks_grpc_destroy(s->grpc, NULL);
    lks_http_destroy(s->http);
    lks_tasks_destroy(server->tasks);
    lks_control_destroy(server->control);

    struct event *const events[] = {s->reports, s->signal, s->tick, server->pump, server->rest};

    for (size_t i = 0; i < LKS_COUNT(events); i++)
        if (events[i])
            event_free(events[i]);
    event_base_free(server->base);
    lks_service_destroy(server->service);
    lks_runtime_stop(s->runtime);
    lks_model_files_close(&s->model);
}

/* It polls between long runs of callbacks, so that a client's pipelined requests cannot starve it.
 */
static struct event_base *new_loop(void)
{
    struct event_config *config = event_config_new();

    event_config_set_max_dispatch_interval(config, NULL, CALLBACKS_PER_POLL, 0);

    struct event_base *base = event_base_new_with_config(config);

    event_config_free(config);
    return base;
}

lks_status lks_serve(const lks_options *options, const lks_serve_options *serve,
                     const lks_launcher *launcher, lks_error *err)
{
    const lks_names *names = &serve->served_model_names;
    serving s = {.server = {.options = serve,
                            .model = options->model,
                            .model_name = names->count ? names->items[0] : options->model,
                            .started = time(NULL),
                            .bodies.limit = (size_t)serve->max_total_body_bytes,
                            .replies.limit = (size_t)serve->max_total_unsent_bytes,
                            .weight_updates = options->weight_updates,
                            .trainer_timeout = options->trainer_timeout,
                            .base = new_loop()},
                 .options = *options,
                 .launcher = launcher};

    if (!s.server.base)
        return lks_fail(err, LKS_EIO, "cannot make an event loop");

    const lks_status rc = run(&s, err);

    release(&s);
    if (rc == LKS_OK)
        lks_info("stopped");
    return rc;
}
