/* Each operation is a list of phases. A phase is tried after every pump, until it lets the next
 * one begin. */
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/api/call.h"
#include "coordinator/api/control/state.h"

typedef enum {
    STAY,
    NEXT,
    END,  /* with the outcome as it is */
    LOST, /* the workers have failed, and with them all that they had done for it */
} progress;

typedef progress phase(lks_control *c, lks_operation *op);

#define REFUSE(op, status, ...) (lks_error_set(&(op)->outcome.error, status, __VA_ARGS__), END)

/* Waiting. */

static progress await_quiet(lks_control *c, lks_operation *op)
{
    (void)op;
    return lks_runtime_is_quiet(c->runtime) ? NEXT : STAY;
}

static progress await_workers(lks_control *c, lks_operation *op)
{
    if (lks_runtime_is_dormant(c->runtime))
        return REFUSE(op, LKS_ESTATE, "the workers failed in their sleep: POST /wake_up first");
    return lks_runtime_takes_orders(c->runtime) ? NEXT : STAY;
}

static progress await_order(lks_control *c, lks_operation *op)
{
    static const progress by_state[] = {[LKS_ORDER_LOST] = LOST,
                                        [LKS_ORDER_PENDING] = STAY,
                                        [LKS_ORDER_DONE] = NEXT,
                                        [LKS_ORDER_REFUSED] = END};

    return by_state[lks_runtime_order_state(c->runtime, &op->outcome.error)];
}

/* Lets the steps in flight end, and no other begin. */
static progress hold(lks_control *c, lks_operation *op)
{
    if (!op->holds && !c->updating)
        c->held_since = lks_now();
    op->holds = c->runtime->held = true;
    return lks_runtime_is_quiet(c->runtime) ? await_workers(c, op) : STAY;
}

/* Pausing and sleeping. */

static size_t count_open(const lks_control *c)
{
    if (c->server->service)
        return c->server->n_unfinished;
    return (size_t)lks_engine_get_load(c->runtime->engine).sequences;
}

static progress begin_pause(lks_control *c, lks_operation *op)
{
    const lks_pause_mode mode = op->request.mode;
    const bool can_run = !c->runtime->asleep && !c->runtime->lacks_weights;

    if (count_open(c) > 0 && mode != LKS_KEEP && !c->server->service)
        return REFUSE(op, LKS_ESTATE,
                      "the external scheduler has %zu live sequences: have it release them, or "
                      "use the mode keep",
                      count_open(c));
    if (count_open(c) > 0 && mode == LKS_WAIT && !can_run)
        return REFUSE(op, LKS_ESTATE, "the open requests cannot finish, as %s",
                      c->server->not_ready);
    c->paused = true;
    c->mode = mode;
    c->draining = mode == LKS_WAIT;
    if (mode == LKS_ABORT)
        lks_calls_abort(c->server, NULL, 0);
    return NEXT;
}

static progress await_drain(lks_control *c, lks_operation *op)
{
    (void)op;
    if (c->draining && count_open(c) > 0)
        return STAY;
    c->draining = false;
    c->runtime->held = true;
    return NEXT;
}

static progress clear_cache(lks_control *c, lks_operation *op)
{
    if (op->request.clear_cache || op->request.level > 0)
        lks_engine_clear_cache(c->runtime->engine);
    return NEXT;
}

static progress resume(lks_control *c, lks_operation *op)
{
    if (c->runtime->asleep)
        return REFUSE(op, LKS_ESTATE, "the server is asleep: POST /wake_up, which also resumes");
    c->paused = false;
    return NEXT;
}

static progress check_no_update(lks_control *c, lks_operation *op)
{
    if (c->updating && op->request.level > 0)
        return REFUSE(op, LKS_ESTATE, "a weight update is open: POST /finish_weight_update first");
    return NEXT;
}

static progress order_sleep(lks_control *c, lks_operation *op)
{
    const bool dormant = lks_runtime_is_dormant(c->runtime);

    if (op->request.level == 0)
        return END;
    if (!dormant && !lks_runtime_takes_orders(c->runtime))
        return STAY;
    lks_runtime_sleep(c->runtime, op->request.level == 1);
    return dormant ? END : NEXT;
}

static progress order_wake(lks_control *c, lks_operation *op)
{
    op->wakes_all |= !(c->runtime->asleep & ~op->request.memory);
    if (op->request.memory & c->runtime->asleep)
        lks_runtime_wake(c->runtime, op->request.memory);
    return NEXT;
}

/* New workers start awake, and are given no order. */
static progress await_waking(lks_control *c, lks_operation *op)
{
    if (op->request.memory & c->runtime->asleep)
        return await_order(c, op);
    if (!c->runtime->asleep && !lks_runtime_takes_orders(c->runtime))
        return STAY;
    return op->wakes_all ? NEXT : END;
}

/* New weights. */

static progress check_awake(lks_control *c, lks_operation *op)
{
    if (c->runtime->asleep & LKS_WEIGHT_MEMORY)
        return REFUSE(op, LKS_ESTATE, "the weights are asleep: POST /wake_up?tags=weights first");
    return NEXT;
}

static progress stage_folder(lks_control *c, lks_operation *op)
{
    lks_runtime_stage_folder(c->runtime, op->request.dir);
    return NEXT;
}

static progress commit(lks_control *c, lks_operation *op)
{
    if (await_order(c, op) == LOST)
        return LOST;
    if (op->request.abort_all)
        lks_calls_abort(c->server, NULL, 0);
    lks_control_close_update(c);
    lks_runtime_commit(c->runtime, op->request.version);
    return NEXT;
}

/* After a fault, new workers read the new folder by themselves. */
static progress await_commit(lks_control *c, lks_operation *op)
{
    const lks_runtime *rt = c->runtime;

    if (rt->lacks_weights)
        return REFUSE(op, LKS_EWORKER,
                      "the workers failed, and the new weights were lost with them");
    if (await_order(c, op) == STAY || !(lks_runtime_takes_orders(rt) || lks_runtime_is_dormant(rt)))
        return STAY;
    op->outcome.paused_seconds = lks_now() - c->held_since;
    lks_info("new weights with fingerprint %s, after a pause of %.2f s", rt->fingerprint,
             op->outcome.paused_seconds);
    return NEXT;
}

static progress set_version(lks_control *c, lks_operation *op)
{
    snprintf(c->runtime->weight_version, sizeof c->runtime->weight_version, "%s",
             op->request.version);
    return NEXT;
}

/* A trainer's broadcasts. */

void lks_control_close_update(lks_control *c)
{
    c->updating = false;
    lks_manifest_free(&c->manifest);
}

static progress join(lks_control *c, lks_operation *op)
{
    const lks_control_request *r = &op->request;
    Lks__Wire__Join order = LKS__WIRE__JOIN__INIT;

    if (!op->handler) /* The trainer has gone meanwhile. */
        return END;
    lks_control_close_update(c);
    lks_tensor_list_free(&c->last_tensors);
    c->first_rank = r->first_rank;
    c->packing = r->packing;
    order.host = r->host ? r->host : order.host;
    order.port = (uint32_t)r->port;
    order.id = (ProtobufCBinaryData){r->id.size, (uint8_t *)r->id.data};
    order.first_rank = (uint32_t)r->first_rank;
    order.ranks = (uint32_t)r->ranks;
    lks_runtime_join(c->runtime, order);
    return NEXT;
}

static progress leave(lks_control *c, lks_operation *op)
{
    (void)op;
    lks_runtime_leave(c->runtime);
    return NEXT;
}

static progress check_trainer(lks_control *c, lks_operation *op)
{
    if (!lks_runtime_has_trainer(c->runtime))
        return REFUSE(op, LKS_ESTATE,
                      "the server is in no trainer's group, or has lost it to a fault: POST "
                      "/init_weight_transfer_engine");
    return NEXT;
}

/* A trainer hears of this now. Once it broadcasts, it may not look at a reply. */
static progress check_packing(lks_control *c, lks_operation *op)
{
    uint64_t bytes = 0;

    for (int r = 0; r < c->runtime->n_ranks; r++)
        bytes += c->runtime->ranks[r].weight_bytes;
    if (c->packing.kind == LKS_PACKED_EITHER && bytes > c->packing.buffer_bytes)
        return REFUSE(op, LKS_ESTATE, LKS_PACKING_MESSAGE);
    return NEXT;
}

static progress open_update(lks_control *c, lks_operation *op)
{
    (void)op;
    lks_control_close_update(c);
    lks_runtime_drop_weights(c->runtime);
    c->updating = true;
    return NEXT;
}

static progress check_update(lks_control *c, lks_operation *op)
{
    if (!c->updating)
        return REFUSE(op, LKS_ESTATE, "no weight update is open: POST /start_weight_update");
    return NEXT;
}

static progress receive(lks_control *c, lks_operation *op)
{
    lks_control_request *r = &op->request;
    Lks__Wire__Receive order = LKS__WIRE__RECEIVE__INIT;
    lks_sizes sizes = {0};

    if (r->root >= c->first_rank)
        return REFUSE(op, LKS_EINVAL, "src is %d, but the trainer has ranks 0 to %d", r->root,
                      c->first_rank - 1);
    if (r->tensors.count > 0) {
        lks_tensor_list_free(&c->last_tensors);
        c->last_tensors = r->tensors;
        r->tensors = (lks_tensor_list){0};
    }
    order.offset = c->manifest.bytes;

    const lks_status rc =
        lks_manifest_add(&c->manifest, &c->last_tensors, r->packing.kind ? r->packing : c->packing,
                         &sizes, &op->outcome.error);

    order.sizes = sizes.items;
    order.n_sizes = sizes.count;
    order.root = (uint32_t)r->root;
    if (rc == LKS_OK)
        lks_runtime_receive_weights(c->runtime, order);
    free(sizes.items);
    return rc == LKS_OK ? NEXT : END;
}

static progress stage_received(lks_control *c, lks_operation *op)
{
    if (c->manifest.bytes == 0)
        return REFUSE(op, LKS_EINVAL, "no weights have been sent: POST /update_weights first");

    char *header = lks_manifest_header(&c->manifest);

    lks_runtime_stage_received(c->runtime, header);
    free(header);
    return NEXT;
}

static const struct {
    phase *phases[8];
    bool retries; /* once, with new workers */
} operations[] = {
    [LKS_PAUSE] = {{begin_pause, await_drain, await_quiet, clear_cache}, false},
    [LKS_RESUME] = {{resume}, false},
    [LKS_SLEEP] = {{check_no_update, begin_pause, await_drain, await_quiet, clear_cache,
                    order_sleep, await_order},
                   true},
    [LKS_WAKE] = {{order_wake, await_waking, resume}, true},
    [LKS_UPDATE_FROM_DISK] = {{check_awake, await_workers, stage_folder, await_order, hold, commit,
                               await_commit},
                              true},
    [LKS_SET_VERSION] = {{set_version}, false},
    [LKS_JOIN_TRAINER] = {{hold, join, await_order}, false},
    [LKS_LEAVE_TRAINER] = {{leave}, false},
    [LKS_START_UPDATE] = {{check_awake, check_trainer, check_packing, hold, check_trainer,
                           open_update},
                          false},
    [LKS_RECEIVE_WEIGHTS] = {{check_trainer, check_update, receive, await_order}, false},
    [LKS_FINISH_UPDATE] = {{check_trainer, check_update, hold, stage_received, await_order, commit,
                            await_commit},
                           false},
};

bool lks_operation_advance(lks_control *c, lks_operation *op)
{
    for (phase *next; (next = operations[op->request.kind].phases[op->phase]);) {
        const progress made = next(c, op);

        if (made == STAY || made == END)
            return made == END;
        lks_server_wake(c->server); /* A command that was sent may have swallowed an event. */
        if (made == NEXT) {
            op->phase++;
        } else if (operations[op->request.kind].retries && !op->retried) {
            op->retried = true;
            op->holds = false;
            op->phase = 0;
        } else {
            lks_error_set(&op->outcome.error, LKS_EWORKER,
                          "the workers failed meanwhile; the server's log has the cause");
            break;
        }
    }
    return true;
}
