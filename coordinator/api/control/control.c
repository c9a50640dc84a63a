#include <limits.h>

#include "base/log.h"
#include "coordinator/api/call.h"
#include "coordinator/api/control/state.h"

#define NEEDS_WEIGHTS "the server needs weights: POST /update_weights_from_disk, or broadcast them"

/* Requests. */

void lks_control_request_free(lks_control_request *request)
{
    free(request->dir);
    free(request->version);
    free(request->host);
    lks_buf_free(&request->id);
    lks_tensor_list_free(&request->tensors);
    *request = (lks_control_request){0};
}

static lks_status copy_text(const char *name, lks_text text, size_t most, char **out,
                            lks_error *err)
{
    if (text.size == 0 || text.size > most)
        return lks_fail_field(err, name, LKS_EINVAL, "%s must have from 1 to %zu bytes, not %zu",
                              name, most, text.size);
    if (memchr(text.data, '\0', text.size) || lks_utf8_valid(text.data, text.size) < text.size)
        return lks_fail_field(err, name, LKS_EINVAL, "%s must be UTF-8 without a NUL", name);
    *out = lks_format("%.*s", (int)text.size, text.data);
    return LKS_OK;
}

lks_status lks_control_set_dir(lks_control_request *request, const char *text, size_t size,
                               lks_error *err)
{
    LKS_TRY(copy_text("model_path", (lks_text){text, size}, PATH_MAX - 1, &request->dir, err));

    /* A link such as `latest` may have moved on by the time that new workers need the folder. */
    char *real = realpath(request->dir, NULL);

    if (real) {
        free(request->dir);
        request->dir = real;
    }
    return LKS_OK;
}

lks_status lks_control_set_version(lks_control_request *request, const char *text, size_t size,
                                   lks_error *err)
{
    return copy_text("weight_version", (lks_text){text, size}, LKS_MAX_WEIGHT_VERSION,
                     &request->version, err);
}

/* What the rest of the server sees. */

static const char *why_not_ready(const lks_control *c)
{
    if (c->updating)
        return "a weight update has been started and not finished";
    if (c->runtime->lacks_weights)
        return NEEDS_WEIGHTS;
    if (c->runtime->asleep)
        return "the server is asleep: POST /wake_up";
    return c->paused ? "the server is paused: POST /resume" : NULL;
}

/* Whether the open requests would otherwise wait for weights that nobody has promised. */
static bool is_stranded(const lks_control *c)
{
    return c->runtime->lacks_weights && !c->updating && (!c->paused || c->draining);
}

static void publish(lks_control *c)
{
    const lks_operation *running = TAILQ_FIRST(&c->operations);
    const bool held = (c->paused && !c->draining) || (running && running->holds);
    const char *not_ready = why_not_ready(c);
    lks_server *server = c->server;

    if (held != c->runtime->held)
        lks_server_wake(server);
    if (is_stranded(c) && server->refusal != not_ready)
        lks_warn(NEEDS_WEIGHTS);
    c->runtime->held = held;
    server->not_ready = not_ready;
    server->refusal = is_stranded(c) || (c->paused && c->mode != LKS_KEEP) ? not_ready : NULL;
    if (is_stranded(c))
        lks_calls_abort(server, NULL, 0);
}

bool lks_control_is_paused(const lks_control *c)
{
    return c->paused;
}

lks_status lks_control_abort(lks_control *c, const lks_text *ids, size_t n_ids, size_t *aborted,
                             lks_error *err)
{
    if (!c->server->service)
        return lks_fail(err, LKS_ESTATE,
                        "under --scheduler external the sequences are the scheduler's, and only "
                        "its steps release them");
    *aborted = lks_calls_abort(c->server, ids, n_ids);
    return LKS_OK;
}

/* The queue. */

static void break_off(lks_control *c, const char *why)
{
    lks_warn("the weight update broke off: %s", why);
    lks_control_close_update(c);
}

static void on_silence(evutil_socket_t fd, short what, void *control)
{
    lks_control *c = control;

    (void)fd, (void)what;
    break_off(c, "the trainer made no call within --weight-update-timeout");
    lks_runtime_leave(c->runtime);
    lks_server_wake(c->server);
}

lks_control *lks_control_create(lks_server *server)
{
    lks_control *c = lks_alloc(1, sizeof *c);

    c->server = server;
    c->runtime = server->runtime;
    c->silence = evtimer_new(server->base, on_silence, c);
    TAILQ_INIT(&c->operations);
    return c;
}

static void forget(lks_control *c, lks_operation *operation)
{
    TAILQ_REMOVE(&c->operations, operation, link);
    c->n_operations--;
    lks_control_request_free(&operation->request);
    free(operation);
}

void lks_control_destroy(lks_control *c)
{
    if (!c)
        return;
    for (lks_operation *o = TAILQ_FIRST(&c->operations), *next; o; o = next) {
        next = TAILQ_NEXT(o, link);
        forget(c, o);
    }
    lks_control_close_update(c);
    lks_tensor_list_free(&c->last_tensors);
    event_free(c->silence);
    free(c);
}

lks_status lks_control_submit(lks_control *c, lks_control_request *request,
                              lks_outcome_handler *handler, void *context, lks_operation **out,
                              lks_error *err)
{
    if (c->n_operations == LKS_MAX_OPERATIONS)
        return lks_fail(err, LKS_EFULL, "%d such calls are waiting already; try again soon",
                        LKS_MAX_OPERATIONS);

    lks_operation *operation = *out = lks_alloc(1, sizeof *operation);

    *operation = (lks_operation){.request = *request, .handler = handler, .context = context};
    *request = (lks_control_request){0};
    TAILQ_INSERT_TAIL(&c->operations, operation, link);
    c->n_operations++;
    lks_server_wake(c->server);
    return LKS_OK;
}

void lks_control_abandon(lks_control *c, lks_operation *operation)
{
    const lks_operation_kind kind = operation->request.kind;

    operation->handler = NULL;
    /* Without these broadcasts, the group would be out of step. */
    if (operation->started && (kind == LKS_JOIN_TRAINER || kind == LKS_RECEIVE_WEIGHTS))
        lks_runtime_leave(c->runtime);
    if (!operation->started)
        forget(c, operation);
    lks_server_wake(c->server);
}

void lks_control_refuse_transfer(lks_control *c)
{
    lks_operation *leave;

    /* If the queue is full, on_silence does it later. */
    lks_control_submit(c, &(lks_control_request){.kind = LKS_LEAVE_TRAINER}, NULL, NULL, &leave,
                       &(lks_error){0});
}

/* Returns whether the first operation has ended. */
static bool run_first(lks_control *c)
{
    lks_operation *operation = TAILQ_FIRST(&c->operations);

    operation->started = true;
    if (!lks_operation_advance(c, operation))
        return false;

    const lks_operation ended = *operation;

    if (ended.request.kind == LKS_RECEIVE_WEIGHTS && ended.outcome.error.status != LKS_OK)
        lks_runtime_leave(c->runtime); /* The trainer has begun to send. */
    forget(c, operation);
    publish(c);
    if (ended.handler)
        ended.handler(ended.context, &ended.outcome);
    return true;
}

void lks_control_advance(lks_control *c)
{
    if (c->updating && !lks_runtime_has_trainer(c->runtime))
        break_off(c, "the trainer's group is gone");
    publish(c);
    while (!TAILQ_EMPTY(&c->operations) && run_first(c))
        lks_server_wake(c->server);
    publish(c);
    if (!c->updating || !TAILQ_EMPTY(&c->operations))
        evtimer_del(c->silence);
    else if (!evtimer_pending(c->silence, NULL))
        evtimer_add(c->silence, &(struct timeval){.tv_sec = c->server->trainer_timeout});
}
