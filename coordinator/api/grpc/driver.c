/* Lets one external scheduler drive the engine: its session, the numbering of its steps, and who
 * waits for which reply.
 *
 * A step belongs to the driver, and not to the call that brought it: it runs on if that call ends,
 * and any call may wait for its reply by sending it again. Only accepted steps take a number, so
 * the step behind a refused one is refused for its number, with no race. If the refused step has a
 * used number, one behind it may be in turn, so such a refusal ends its stream. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/api/grpc/api.h"
#include "coordinator/api/grpc/step.h"

enum { MAX_NAME = 128, KEPT = LKS_MAX_IN_FLIGHT };

/* A scheduler that sends nothing for this long does not hold up a shutdown. */
#define QUIET_SECONDS 2.0

/* One of the last steps that were accepted. */
typedef struct {
    uint64_t number, digest;
    bool running; /* on the workers; its reply lacks the second part */
    lks_buf reply;
    double accepted, host_seconds;
} record;

/* A reply that a call is owed. */
typedef struct {
    uint64_t step; /* to wait for, or 0 if the reply is here */
    lks_buf reply;
} pending_reply;

/* A call of Step or Steps. */
typedef struct caller {
    LIST_ENTRY(caller) link;
    lks_rpc_call *call;
    bool ended;        /* no more of its steps are taken */
    lks_rpc_code code; /* to end with, and the message if that is not OK */
    char *why;
    pending_reply owed[KEPT];
    int n_owed;
} caller;

struct lks_driver {
    lks_server *server;
    uint64_t session; /* 0 before the first Attach */
    char name[MAX_NAME + 1];
    lks_rpc_call *attaching; /* waits for the steps in flight */
    LIST_HEAD(, caller) callers;

    uint64_t last;        /* the latest step that was accepted */
    bool next_refused;    /* since then, the one after it was refused */
    record records[KEPT]; /* by number, in a ring */
    lks_arena arena;
    lks_error failure; /* of the runtime, kept for the pump to report */
};

static const char taken_over[] =
    "the session has ended: another scheduler has taken over, or the server has restarted";

lks_driver *lks_driver_create(lks_server *server)
{
    lks_driver *d = lks_alloc(1, sizeof *d);

    d->server = server;
    LIST_INIT(&d->callers);
    return d;
}

void lks_driver_destroy(lks_driver *d)
{
    if (!d)
        return;
    for (int i = 0; i < KEPT; i++)
        lks_buf_free(&d->records[i].reply);
    lks_arena_free(&d->arena);
    free(d);
}

uint64_t lks_driver_next_step(const lks_driver *d)
{
    return d->last + 1;
}

static lks_engine_load load_of(const lks_driver *d)
{
    return lks_engine_get_load(d->server->runtime->engine);
}

bool lks_driver_idle(const lks_driver *d)
{
    const lks_engine_load load = load_of(d);

    return load.in_flight == 0 &&
           (load.sequences == 0 || lks_now() - d->records[d->last % KEPT].accepted > QUIET_SECONDS);
}

/* Replies. */

static void forget_caller(void *state)
{
    caller *c = state;

    LIST_REMOVE(c, link);
    for (int i = 0; i < KEPT; i++)
        lks_buf_free(&c->owed[i].reply);
    free(c->why);
    free(c);
}

static caller *add_caller(lks_driver *d, lks_rpc_call *call, bool streams)
{
    caller *c = lks_alloc(1, sizeof *c);

    c->call = call;
    c->ended = !streams;
    LIST_INSERT_HEAD(&d->callers, c, link);
    lks_rpc_call_keep(call, c, forget_caller);
    return c;
}

/* Sends the replies that are due, in order. May end the call, and free `c`. */
static void send_reply(const lks_driver *d, caller *c)
{
    for (int i = 0; i < c->n_owed; i++) {
        pending_reply *owed = &c->owed[i];
        const record *r = &d->records[owed->step % KEPT];

        /* A copy, as the record may be gone before the replies ahead of it are due. */
        if (owed->step != 0 && !r->running) {
            lks_buf_add(&owed->reply, r->reply.data, r->reply.size);
            owed->step = 0;
        }
    }
    while (c->n_owed > 0 && c->owed[0].step == 0) {
        lks_rpc_call_send_packed(c->call, &c->owed[0].reply);
        lks_buf_free(&c->owed[0].reply);
        memmove(c->owed, c->owed + 1, (KEPT - 1) * sizeof(pending_reply));
        c->owed[KEPT - 1] = (pending_reply){0};
        c->n_owed--;
    }
    if (c->ended && c->n_owed == 0)
        lks_rpc_call_finish(c->call, c->code, c->why);
    else
        lks_rpc_call_pause(c->call, c->ended || c->n_owed == KEPT);
}

/* Sessions. */

static void forget_attaching(void *driver)
{
    ((lks_driver *)driver)->attaching = NULL;
}

static void answer_attach(lks_driver *d)
{
    Lockstep__V1__AttachResponse response = LOCKSTEP__V1__ATTACH_RESPONSE__INIT;
    Lockstep__V1__StepResponse *last[KEPT];

    response.session_id = d->session;
    response.next_step = d->last + 1;
    response.last_steps = last;
    for (uint64_t number = d->last - LKS_MIN(d->last, KEPT) + 1; number <= d->last; number++) {
        const lks_buf *reply = &d->records[number % KEPT].reply;

        last[response.n_last_steps] =
            lockstep__v1__step_response__unpack(NULL, reply->size, (uint8_t *)reply->data);
        response.n_last_steps += last[response.n_last_steps] != NULL;
    }
    lks_rpc_call_reply(d->attaching, &response.base);
    while (response.n_last_steps > 0)
        lockstep__v1__step_response__free_unpacked(last[--response.n_last_steps], NULL);
}

static bool is_at_work(const lks_driver *d)
{
    const lks_engine_load load = load_of(d);

    return load.sequences > 0 || load.in_flight > 0 || !LIST_EMPTY(&d->callers);
}

static void start_session(lks_driver *d, uint64_t session, ProtobufCBinaryData name)
{
    for (caller *c = LIST_FIRST(&d->callers), *next; c; c = next) {
        next = LIST_NEXT(c, link);
        lks_rpc_call_finish(c->call, LKS_RPC_ABORTED, taken_over);
    }
    if (d->attaching)
        lks_rpc_call_finish(d->attaching, LKS_RPC_ABORTED, taken_over);
    d->session = session;
    d->next_refused = false;
    snprintf(d->name, sizeof d->name, "%.*s", (int)name.len, name.len ? (char *)name.data : "");
    lks_info("scheduler '%s' drives from step %" PRIu64 ", with %d live sequences", d->name,
             d->last + 1, load_of(d).sequences);
}

static lks_status prepare_session(const lks_driver *d, ProtobufCBinaryData name, uint64_t *session,
                                  lks_error *err)
{
    LKS_TRY(lks_server_check_ready(d->server, err));
    LKS_TRY(lks_grpc_check_text("name", name, MAX_NAME, err));
    if (getentropy(session, sizeof *session) != 0)
        return lks_fail(err, LKS_EIO, "cannot draw a session id: %s", strerror(errno));
    *session = *session >> 11 | 1; /* Exact in a double, for clients that have nothing wider. */
    return LKS_OK;
}

void lks_grpc_attach(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__AttachRequest *request = message;
    lks_driver *d = ((lks_grpc *)grpc)->driver;
    uint64_t session;
    lks_error err;

    if (prepare_session(d, request->name, &session, &err) != LKS_OK) {
        lks_grpc_fail(call, &err);
    } else if (is_at_work(d) && !request->take_over) {
        lks_rpc_call_fail(call, LKS_RPC_FAILED_PRECONDITION,
                          "scheduler '%s' drives this server, with %d live sequences: set "
                          "take_over to shut it out",
                          d->name, load_of(d).sequences);
    } else {
        start_session(d, session, request->name);
        d->attaching = call;
        lks_rpc_call_keep(call, d, forget_attaching);
        if (load_of(d).in_flight == 0)
            answer_attach(d);
    }
}

/* Steps. These return the code of a refusal, whose message is in *err. */

#define REFUSE(err, code, ...) (lks_error_set(err, LKS_ESTATE, __VA_ARGS__), (code))

static lks_rpc_code check_repeat(const lks_driver *d, const Lockstep__V1__StepRequest *request,
                                 lks_error *err)
{
    if (lks_grpc_step_digest(request) != d->records[request->number % KEPT].digest)
        return REFUSE(err, LKS_RPC_ALREADY_EXISTS,
                      "a different step has run as step %" PRIu64 "; the next is %" PRIu64,
                      request->number, d->last + 1);
    return LKS_RPC_OK;
}

static lks_rpc_code refuse_number(const lks_driver *d, uint64_t number, lks_error *err)
{
    const uint64_t next = d->last + 1;

    if (number > next && d->next_refused)
        return REFUSE(err, LKS_RPC_OUT_OF_RANGE,
                      "step %" PRIu64 " is behind step %" PRIu64 ", which was refused", number,
                      next);
    return REFUSE(err, LKS_RPC_OUT_OF_RANGE,
                  "step %" PRIu64 " is out of turn: the next is %" PRIu64
                  ", and only the last %d can be sent again",
                  number, next, KEPT);
}

static void end_record(record *r, double device_seconds)
{
    r->running = false;
    lks_grpc_pack_timings(&r->reply, lks_now() - r->accepted, device_seconds, r->host_seconds);
}

static lks_rpc_code start_step(lks_driver *d, const Lockstep__V1__StepRequest *request,
                               lks_error *err)
{
    record *slot = &d->records[request->number % KEPT];
    record r = {.number = request->number, .running = true, .accepted = lks_now()};
    Lks__Wire__Step *step;

    if (slot->running)
        return REFUSE(err, LKS_RPC_FAILED_PRECONDITION,
                      "step %" PRIu64 " is still in flight: wait for its reply", slot->number);
    if (d->failure.status != LKS_OK)
        return REFUSE(err, LKS_RPC_UNAVAILABLE, "the workers have failed");
    if (request->n_admit > 0 && lks_server_check_open(d->server, err) != LKS_OK)
        return LKS_RPC_UNAVAILABLE;
    if (request->n_run > 0 && d->server->runtime->lacks_weights &&
        lks_server_check_open(d->server, err) != LKS_OK)
        return LKS_RPC_UNAVAILABLE;
    lks_arena_reset(&d->arena);
    if (lks_grpc_apply_step(d->server->runtime, request, &d->arena, &r.reply, &step, err) != LKS_OK)
        return lks_grpc_code(err->status);
    if (step) {
        d->failure.status = lks_runtime_send(d->server->runtime, step, &d->failure);
        lks_server_wake(d->server);
    }
    r.digest = lks_grpc_step_digest(request);
    r.host_seconds = lks_now() - r.accepted;
    if (!step)
        end_record(&r, 0);
    lks_buf_free(&slot->reply);
    *slot = r;
    d->last = r.number;
    return LKS_RPC_OK;
}

static lks_rpc_code take_step(lks_driver *d, const Lockstep__V1__StepRequest *request,
                              lks_error *err)
{
    const uint64_t number = request->number;
    lks_rpc_code code;

    if (request->session_id == 0)
        return REFUSE(err, LKS_RPC_FAILED_PRECONDITION, "the step has no session_id: call Attach");
    if (request->session_id != d->session)
        return REFUSE(err, LKS_RPC_ABORTED, "%s", taken_over);
    if (number != 0 && number == d->records[number % KEPT].number)
        return check_repeat(d, request, err);
    if (number != d->last + 1)
        return refuse_number(d, number, err);
    code = start_step(d, request, err);
    d->next_refused = code != LKS_RPC_OK;
    return code;
}

void lks_grpc_step(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__StepRequest *request = message;
    lks_driver *d = ((lks_grpc *)grpc)->driver;
    lks_error err;
    const lks_rpc_code code = take_step(d, request, &err);

    if (code != LKS_RPC_OK) {
        lks_rpc_call_finish(call, code, err.message);
        return;
    }

    caller *c = add_caller(d, call, false);

    c->owed[c->n_owed++].step = request->number;
    send_reply(d, c);
}

void lks_grpc_steps(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__StepRequest *request = message;
    lks_driver *d = ((lks_grpc *)grpc)->driver;
    caller *c = lks_rpc_call_state(call);
    lks_error err;
    const lks_rpc_code code = request ? take_step(d, request, &err) : LKS_RPC_OK;

    if (code == LKS_RPC_ABORTED) {
        lks_rpc_call_finish(call, code, err.message);
        return;
    }
    if (!c)
        c = add_caller(d, call, true);
    if (!request) {
        c->ended = true;
    } else if (code == LKS_RPC_OK) {
        c->owed[c->n_owed++].step = request->number;
    } else if (request->session_id != 0 && request->number <= d->last) {
        c->ended = true;
        c->code = code;
        c->why = lks_strdup(err.message);
    } else {
        lks_grpc_pack_refusal(&c->owed[c->n_owed++].reply, request->number, code, err.message,
                              d->last + 1);
    }
    send_reply(d, c);
}

static record *oldest_running(lks_driver *d)
{
    uint64_t number = d->last + 1;

    while (!d->records[number % KEPT].running)
        number++;
    return &d->records[number % KEPT];
}

static lks_status finish_step(lks_driver *d, const Lks__Wire__StepDone *done, lks_error *err)
{
    const double began = lks_now();
    const lks_result *results;
    size_t n_results;

    LKS_TRY(lks_engine_finish(d->server->runtime->engine, done, &results, &n_results, err));

    record *r = oldest_running(d);

    for (size_t i = 0; i < n_results; i++) {
        d->server->metrics.output_tokens += (uint64_t)results[i].n_tokens;
        lks_acceptance_add(&d->server->metrics.acceptance, results[i].n_drafts,
                           results[i].n_accepted, results[i].n_tokens);
    }
    lks_arena_reset(&d->arena);
    lks_grpc_pack_results(&r->reply, &d->arena, results, n_results, &d->server->runtime->capacity);
    if (d->server->weight_updates)
        lks_grpc_pack_weights(&r->reply, d->server->runtime);
    r->host_seconds += lks_now() - began;
    end_record(r, done->device_seconds);
    for (caller *c = LIST_FIRST(&d->callers), *next; c; c = next) {
        next = LIST_NEXT(c, link);
        send_reply(d, c);
    }
    if (d->attaching && load_of(d).in_flight == 0)
        answer_attach(d);
    return LKS_OK;
}

lks_status lks_driver_pump(lks_driver *d, bool *busy, lks_error *err)
{
    const Lks__Wire__StepDone *done;

    *busy = false;
    if (d->failure.status != LKS_OK) {
        *err = d->failure;
        return err->status;
    }
    LKS_TRY(lks_runtime_receive(d->server->runtime, -1, 0, &done, err));
    *busy = done != NULL;
    return done ? finish_step(d, done, err) : LKS_OK;
}
