/* The worker's side of proto/step.proto. */
#include "worker/worker.h"

#include <unistd.h>

#include "base/host.h"
#include "base/version.h"
#include "worker/start/reduce_planner.h"
#include "worker/start/selftest.h"
#include "worker/step/pipeline.h"
#include "worker/update/updater.h"

/* How often it looks whether the trainer has sent anything, or an order is done. */
enum { TRAINER_POLL_MS = 1, ORDER_POLL_MS = 5 };

typedef struct {
    const lks_worker_options *options;
    lks_collective *host;
    lks_link *link;
    lks_device_context context;
    lks_rank rank;
    lks_pipeline *pipeline; /* from Allocate on */
    lks_updater *updater;   /* under --enable-weight-updates */
    bool stopped, must_leave;
} worker;

/* Sends a report whose one field is `field`, which protobuf-c calls KIND. */
#define SEND(w, KIND, field, message, err)                                                         \
    lks_link_send((w)->link,                                                                       \
                  &(Lks__Wire__Report){PROTOBUF_C_MESSAGE_INIT(&lks__wire__report__descriptor),    \
                                       .kind_case = LKS__WIRE__REPORT__KIND_##KIND,                \
                                       .field = (message)},                                        \
                  err)

static lks_status say_hello(worker *w, lks_error *err)
{
    Lks__Wire__Hello hello = LKS__WIRE__HELLO__INIT;
    char host[LKS_HOST_NAME_BYTES];

    lks_host_name(host);
    hello.ranks = (uint32_t)w->host->ranks;
    hello.pid = (uint32_t)getpid();
    hello.host = host;
    hello.build = (char *)lks_build_id;
    return SEND(w, HELLO, hello, &hello, err);
}

/* A host may keep a model in a folder of its own. */
static Lks__Wire__Model *relocate(const Lks__Wire__Model *sent, const char *dir,
                                  Lks__Wire__Model *copy)
{
    if (!sent)
        return NULL;
    *copy = *sent;
    copy->dir = dir ? (char *)dir : sent->dir;
    return copy;
}

/* While an order waits for the trainer, the coordinator sends nothing but to end the wait. */
static lks_status listen_for_end(void *context, lks_error *err)
{
    worker *w = context;
    Lks__Wire__Command *command;

    LKS_TRY(lks_link_receive(w->link, -1, TRAINER_POLL_MS, &command, err));
    if (!command)
        return LKS_OK;
    w->stopped = command->kind_case == LKS__WIRE__COMMAND__KIND_SHUTDOWN;
    w->must_leave = true;
    lks__wire__command__free_unpacked(command, NULL);
    return lks_fail(err, LKS_EWORKER, "the wait was called off");
}

static lks_status set_up(worker *w, const Lks__Wire__Setup *sent, lks_error *err)
{
    Lks__Wire__Connected connected = LKS__WIRE__CONNECTED__INIT;
    Lks__Wire__Setup setup = *sent;
    Lks__Wire__Loaded loaded = LKS__WIRE__LOADED__INIT;
    Lks__Wire__Model model, draft;

    setup.model = relocate(sent->model, sent->updated ? NULL : w->options->model_dir, &model);
    setup.draft = relocate(sent->draft, w->options->draft_dir, &draft);
    LKS_TRY(lks_device_context_open(w->host, &setup, &w->context, err));
    LKS_TRY(lks_selftest(&w->context, err));
    LKS_TRY(lks_plan_reductions(&w->context, &setup, err));
    connected.reduce_plan =
        (ProtobufCBinaryData){sizeof w->context.reduce_plan, (uint8_t *)&w->context.reduce_plan};
    LKS_TRY(SEND(w, CONNECTED, connected, &connected, err));
    LKS_TRY(lks_rank_load(&w->rank, &w->context, &setup, &loaded, err));
    if (setup.weight_updates)
        LKS_TRY(lks_updater_create(&w->rank, &setup, (lks_patience){listen_for_end, w}, &w->updater,
                                   err));
    return SEND(w, LOADED, loaded, &loaded, err);
}

static lks_status allocate(worker *w, uint32_t pages, lks_error *err)
{
    Lks__Wire__Ready ready = LKS__WIRE__READY__INIT;

    LKS_TRY(lks_rank_allocate(&w->rank, pages, &ready, err));
    LKS_TRY(lks_pipeline_create(&w->rank, &w->pipeline, err));
    return SEND(w, READY, ready, &ready, err);
}

/* Reports the steps that are done, and waits for more until at most `may_remain` are in flight. */
static lks_status report_steps(worker *w, int may_remain, lks_error *err)
{
    while (w->pipeline) {
        const bool wait = lks_pipeline_in_flight(w->pipeline) > may_remain;
        Lks__Wire__StepDone *done;

        LKS_TRY(lks_pipeline_collect(w->pipeline, wait, &done, err));
        if (!done)
            break;
        LKS_TRY(SEND(w, STEP_DONE, step_done, done, err));
    }
    return LKS_OK;
}

static lks_status measure(worker *w, lks_error *err)
{
    Lks__Wire__Measured measured = LKS__WIRE__MEASURED__INIT;

    LKS_TRY(report_steps(w, 0, err));
    LKS_TRY(lks_rank_measure(&w->rank, &measured.bytes_per_second, err));
    return SEND(w, MEASURED, measured, &measured, err);
}

static lks_status report_order(worker *w, lks_error *err)
{
    Lks__Wire__OrderDone *done = w->updater ? lks_updater_collect(w->updater) : NULL;

    if (w->must_leave)
        lks_updater_leave(w->updater);
    w->must_leave = false;
    return done ? SEND(w, ORDER_DONE, order_done, done, err) : LKS_OK;
}

static lks_status obey(worker *w, const Lks__Wire__Command *command, lks_error *err)
{
    const Lks__Wire__Command__KindCase kind = command->kind_case;
    const bool loaded = w->rank.context != NULL;

    if (kind == LKS__WIRE__COMMAND__KIND_STEP && w->pipeline)
        return lks_pipeline_submit(w->pipeline, command->step, err);
    if (kind == LKS__WIRE__COMMAND__KIND_MASKS && w->pipeline)
        return lks_pipeline_give_masks(w->pipeline, command->masks, err);
    if (kind == LKS__WIRE__COMMAND__KIND_SETUP && !loaded)
        return set_up(w, command->setup, err);
    if (kind == LKS__WIRE__COMMAND__KIND_ALLOCATE && loaded && !w->pipeline)
        return allocate(w, command->allocate->pages, err);
    if (kind == LKS__WIRE__COMMAND__KIND_MEASURE && loaded)
        return measure(w, err);
    if (kind == LKS__WIRE__COMMAND__KIND_ORDER && w->pipeline && w->updater)
        return lks_updater_obey(w->updater, command->order, err);
    if (kind == LKS__WIRE__COMMAND__KIND_LEAVE && w->updater) {
        w->must_leave = true;
        return LKS_OK;
    }
    if (kind == LKS__WIRE__COMMAND__KIND_SHUTDOWN) {
        w->stopped = true;
        return report_steps(w, 0, err);
    }
    return lks_fail(err, LKS_ESTATE, "the coordinator sent command %d out of turn", (int)kind);
}

static int time_to_wait(const worker *w)
{
    if (w->updater && lks_updater_is_busy(w->updater))
        return ORDER_POLL_MS;
    return w->pipeline && lks_pipeline_in_flight(w->pipeline) ? LKS_FAULT_POLL_MS
                                                              : LKS_WAIT_FOREVER;
}

static lks_status serve(worker *w, lks_error *err)
{
    LKS_TRY(say_hello(w, err));
    while (!w->stopped) {
        const int wake_fd = w->pipeline ? lks_pipeline_fd(w->pipeline) : -1;
        Lks__Wire__Command *command;

        /* This rank may be behind the one that the coordinator last heard from. */
        LKS_TRY(report_steps(w, LKS_MAX_IN_FLIGHT - 1, err));
        LKS_TRY(report_order(w, err));
        LKS_TRY(lks_link_receive(w->link, wake_fd, time_to_wait(w), &command, err));
        if (command) {
            const lks_status rc = obey(w, command, err);

            lks__wire__command__free_unpacked(command, NULL);
            LKS_TRY(rc);
        }
    }
    return LKS_OK;
}

static void report_failure(worker *w, lks_error *cause)
{
    Lks__Wire__Failure failure = LKS__WIRE__FAILURE__INIT;
    lks_error ignored; /* The caller still has the cause. */

    failure.status = cause->status;
    failure.message = cause->message;
    SEND(w, FAILURE, failure, &failure, &ignored);
}

lks_status lks_worker_run(const lks_worker_options *options, lks_error *err)
{
    worker w = {.options = options, .host = options->host, .link = options->link};

    /* Releasing a GPU's memory waits for its work, which may be a collective that never ends. */
    if (serve(&w, err) != LKS_OK) {
        report_failure(&w, err);
        return err->status;
    }
    lks_pipeline_destroy(w.pipeline);
    lks_updater_destroy(w.updater);
    lks_rank_free(&w.rank);
    lks_device_context_close(&w.context);
    return LKS_OK;
}
