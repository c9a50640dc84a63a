/* The calls of --enable-weight-updates. */
#include "coordinator/api/control/control.h"
#include "coordinator/api/grpc/api.h"

typedef struct {
    lks_server *server;
    lks_rpc_call *call;
    lks_operation *operation; /* until it has ended */
} pending_call;

static Lockstep__V1__ControlState state_of(const lks_server *server)
{
    const lks_runtime *runtime = server->runtime;
    Lockstep__V1__ControlState state = LOCKSTEP__V1__CONTROL_STATE__INIT;

    state.paused = lks_control_is_paused(server->control);
    state.weights_asleep = (runtime->asleep & LKS_WEIGHT_MEMORY) != 0;
    state.kv_cache_asleep = (runtime->asleep & LKS_CACHE_MEMORY) != 0;
    state.needs_weights = runtime->lacks_weights;
    state.fingerprint = lks_rpc_string(runtime->fingerprint);
    state.weight_version = lks_rpc_string(runtime->weight_version);
    return state;
}

static void refuse(lks_rpc_call *call, const lks_error *err)
{
    const lks_rpc_code code = err->status == LKS_ESTATE    ? LKS_RPC_FAILED_PRECONDITION
                              : err->status == LKS_EFORMAT ? LKS_RPC_INVALID_ARGUMENT
                                                           : lks_grpc_code(err->status);

    lks_rpc_call_finish(call, code, err->message);
}

static void on_outcome(void *context, const lks_outcome *outcome)
{
    pending_call *p = context;
    Lockstep__V1__ControlState state = state_of(p->server);

    p->operation = NULL;
    state.paused_seconds = outcome->paused_seconds;
    if (outcome->error.status == LKS_OK)
        lks_rpc_call_reply(p->call, &state.base);
    else
        refuse(p->call, &outcome->error);
}

static void forget_call(void *state)
{
    pending_call *p = state;

    if (p->operation)
        lks_control_abandon(p->server->control, p->operation);
    free(p);
}

/* `rc` and *err are from reading `message` into `request`. */
static void submit(lks_grpc *grpc, lks_rpc_call *call, const ProtobufCMessage *message,
                   lks_control_request *request, lks_status rc, lks_error *err)
{
    pending_call *p = lks_alloc(1, sizeof *p);

    *p = (pending_call){.server = grpc->server, .call = call};
    lks_rpc_call_keep(call, p, forget_call);
    if (rc != LKS_OK || lks_grpc_check_known(message, err) != LKS_OK ||
        lks_control_submit(p->server->control, request, on_outcome, p, &p->operation, err) !=
            LKS_OK)
        refuse(call, err);
    lks_control_request_free(request);
}

static lks_status read_mode(Lockstep__V1__PauseMode given, lks_pause_mode *mode, lks_error *err)
{
    static const lks_pause_mode modes[] = {LKS_ABORT, LKS_ABORT, LKS_WAIT, LKS_KEEP};

    if ((unsigned)given >= LKS_COUNT(modes))
        return lks_fail(err, LKS_EINVAL, "there is no pause mode %d", (int)given);
    *mode = modes[given];
    return LKS_OK;
}

void lks_grpc_pause(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__PauseRequest *m = message;
    lks_control_request request = {.kind = LKS_PAUSE, .clear_cache = !m->keep_cache};
    lks_error err;

    submit(grpc, call, message, &request, read_mode(m->mode, &request.mode, &err), &err);
}

void lks_grpc_resume(void *grpc, lks_rpc_call *call, const void *message)
{
    submit(grpc, call, message, &(lks_control_request){.kind = LKS_RESUME}, LKS_OK,
           &(lks_error){0});
}

void lks_grpc_sleep(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__SleepRequest *m = message;
    lks_control_request request = {.kind = LKS_SLEEP, .level = m->drop_weights ? 2 : 1};
    lks_error err;

    submit(grpc, call, message, &request, read_mode(m->mode, &request.mode, &err), &err);
}

void lks_grpc_wake_up(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__WakeUpRequest *m = message;
    lks_control_request request = {.kind = LKS_WAKE,
                                   .memory = m->only_weights ? LKS_WEIGHT_MEMORY : LKS_ALL_MEMORY};

    submit(grpc, call, message, &request, LKS_OK, &(lks_error){0});
}

void lks_grpc_update_weights(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__UpdateWeightsFromDiskRequest *m = message;
    const ProtobufCBinaryData dir = m->model_path, version = m->weight_version;
    lks_control_request request = {.kind = LKS_UPDATE_FROM_DISK};
    lks_error err;
    lks_status rc = lks_control_set_dir(&request, (char *)dir.data, dir.len, &err);

    if (rc == LKS_OK && version.len > 0)
        rc = lks_control_set_version(&request, (char *)version.data, version.len, &err);
    submit(grpc, call, message, &request, rc, &err);
}

void lks_grpc_abort_requests(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__AbortRequestsRequest *m = message;
    Lockstep__V1__AbortRequestsResponse out = LOCKSTEP__V1__ABORT_REQUESTS_RESPONSE__INIT;
    lks_text *ids = lks_alloc(m->n_request_ids, sizeof *ids);
    size_t aborted;
    lks_error err;

    for (size_t i = 0; i < m->n_request_ids; i++)
        ids[i] = (lks_text){m->request_ids[i].len ? (char *)m->request_ids[i].data : "",
                            m->request_ids[i].len};
    if (lks_grpc_check_known(message, &err) == LKS_OK &&
        lks_control_abort(((lks_grpc *)grpc)->server->control, ids, m->n_request_ids, &aborted,
                          &err) == LKS_OK) {
        out.aborted = (uint32_t)aborted;
        lks_rpc_call_reply(call, &out.base);
    } else {
        refuse(call, &err);
    }
    free(ids);
}

void lks_grpc_control_state(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__ControlState state = state_of(((lks_grpc *)grpc)->server);

    (void)message;
    lks_rpc_call_reply(call, &state.base);
}
