#include "base/log.h"
#include "coordinator/api/grpc/api.h"

/* Of the files in proto/, made by the build. */
extern const unsigned char lks_descriptors[];
extern const size_t lks_descriptors_size;

enum { NEEDS_EXTERNAL = 1, NEEDS_BUILTIN = 2, NEEDS_TOKENIZER = 4, NEEDS_CONTROL = 8 };

#define REQUEST(name) &lockstep__v1__##name##_request__descriptor

static const lks_rpc_method methods[] = {
    {"Info", REQUEST(info), .handle = lks_grpc_info},
    {"Attach", REQUEST(attach), lks_grpc_attach, .tag = NEEDS_EXTERNAL},
    {"Step", REQUEST(step), lks_grpc_step, .tag = NEEDS_EXTERNAL},
    {"Steps", REQUEST(step), lks_grpc_steps, .stream = true, .tag = NEEDS_EXTERNAL},
    {"Sequences", REQUEST(sequences), lks_grpc_sequences, .tag = NEEDS_EXTERNAL},
    {"Load", REQUEST(load), .handle = lks_grpc_load},
    {"MatchPrefix", REQUEST(match_prefix), .handle = lks_grpc_match_prefix},
    {"CacheEvents", REQUEST(cache_events), .handle = lks_grpc_cache_events},
    {"ClearCache", REQUEST(clear_cache), .handle = lks_grpc_clear_cache},
    {"Tokenize", REQUEST(tokenize), lks_grpc_tokenize, .tag = NEEDS_TOKENIZER},
    {"Detokenize", REQUEST(detokenize), lks_grpc_detokenize, .tag = NEEDS_TOKENIZER},
    {"Generate", REQUEST(generate), lks_grpc_generate, .tag = NEEDS_BUILTIN},
    {"Pause", REQUEST(pause), lks_grpc_pause, .tag = NEEDS_CONTROL},
    {"Resume", REQUEST(resume), lks_grpc_resume, .tag = NEEDS_CONTROL},
    {"Sleep", REQUEST(sleep), lks_grpc_sleep, .tag = NEEDS_CONTROL},
    {"WakeUp", REQUEST(wake_up), lks_grpc_wake_up, .tag = NEEDS_CONTROL},
    {"UpdateWeightsFromDisk", REQUEST(update_weights_from_disk), lks_grpc_update_weights,
     .tag = NEEDS_CONTROL},
    {"AbortRequests", REQUEST(abort_requests), lks_grpc_abort_requests, .tag = NEEDS_CONTROL},
    {"GetControlState", REQUEST(get_control_state), lks_grpc_control_state, .tag = NEEDS_CONTROL},
};

static void admit(void *context, lks_rpc_call *call, int needs)
{
    const lks_grpc *grpc = context;
    const bool external = grpc->server->options->external_scheduler;

    if ((needs & NEEDS_EXTERNAL) && !external)
        lks_rpc_call_finish(call, LKS_RPC_FAILED_PRECONDITION,
                            "the built-in scheduler drives this server: call Generate, or start "
                            "it with --scheduler external");
    else if ((needs & NEEDS_BUILTIN) && external)
        lks_rpc_call_finish(call, LKS_RPC_FAILED_PRECONDITION,
                            "an external scheduler drives this server: call Attach and Step, or "
                            "start it with --scheduler builtin");
    else if ((needs & NEEDS_EXTERNAL) && lks_rpc_call_key(call) != 0)
        lks_rpc_call_finish(call, LKS_RPC_PERMISSION_DENIED,
                            "a scheduler sees every prompt, so only the server's first API key may "
                            "be one");
    else if ((needs & NEEDS_CONTROL) && !grpc->server->weight_updates)
        lks_rpc_call_finish(call, LKS_RPC_FAILED_PRECONDITION,
                            "this call needs --enable-weight-updates");
    else if ((needs & NEEDS_CONTROL) && lks_rpc_call_key(call) != 0)
        lks_rpc_call_finish(call, LKS_RPC_PERMISSION_DENIED,
                            "only the server's first API key may change what it serves");
    else if (!grpc->started)
        lks_rpc_call_finish(call, LKS_RPC_UNAVAILABLE, "the model is still loading");
    else if ((needs & NEEDS_TOKENIZER) && !grpc->server->runtime->model->tokenizer)
        lks_rpc_call_finish(call, LKS_RPC_FAILED_PRECONDITION,
                            "there is no tokenizer under --skip-tokenizer-init");
}

static int authorize(void *server, const char *value, size_t size)
{
    return lks_server_find_key(server, value, size);
}

static void on_accept(void *rpc, int fd)
{
    lks_rpc_accept(rpc, fd);
}

lks_status lks_grpc_create(lks_server *server, lks_grpc **out, lks_error *err)
{
    const lks_serve_options *options = server->options;
    lks_grpc *grpc = lks_alloc(1, sizeof *grpc);

    *out = NULL;
    grpc->server = server;
    LIST_INIT(&grpc->subscribers);
    LIST_INIT(&grpc->errands);
    grpc->rpc =
        lks_rpc_create(&(lks_rpc_options){.base = server->base,
                                          .max_message = (size_t)options->grpc_max_message_bytes,
                                          .requests = &server->bodies,
                                          .replies = &server->replies,
                                          .authorize = authorize,
                                          .context = server});
    lks_rpc_add(grpc->rpc, &(lks_rpc_service){.name = "lockstep.v1.Lockstep",
                                              .methods = methods,
                                              .n_methods = LKS_COUNT(methods),
                                              .context = grpc,
                                              .admit = admit});
    grpc->health = lks_health_create(grpc->rpc);
    grpc->reflection = lks_reflection_create(grpc->rpc, lks_descriptors, lks_descriptors_size);
    if (options->external_scheduler)
        grpc->driver = lks_driver_create(server);
    if (lks_listener_open(server->base, options->grpc, on_accept, grpc->rpc, &grpc->listener,
                          err) != LKS_OK ||
        lks_server_check_exposure(server, grpc->listener, err) != LKS_OK) {
        lks_grpc_destroy(grpc, NULL);
        return lks_error_wrap(err, "--grpc");
    }
    lks_info("gRPC on %s", lks_listener_address(grpc->listener));
    *out = grpc;
    return LKS_OK;
}

void lks_grpc_start(lks_grpc *grpc)
{
    grpc->started = true;
    lks_health_set(grpc->health, true);
}

lks_status lks_grpc_pump(lks_grpc *grpc, bool *busy, lks_error *err)
{
    return lks_driver_pump(grpc->driver, busy, err);
}

void lks_grpc_set_health(lks_grpc *grpc, bool serving)
{
    lks_health_set(grpc->health, serving);
}

void lks_grpc_drain(lks_grpc *grpc)
{
    lks_health_set(grpc->health, false);
}

bool lks_grpc_idle(const lks_grpc *grpc)
{
    if (grpc->started && grpc->driver && !lks_driver_idle(grpc->driver))
        return false;
    return grpc->n_generating == 0 && LIST_EMPTY(&grpc->errands) && !lks_rpc_has_output(grpc->rpc);
}

void lks_grpc_destroy(lks_grpc *grpc, const char *why)
{
    if (!grpc)
        return;
    lks_listener_close(grpc->listener);
    lks_rpc_destroy(grpc->rpc, why ? why : "the server has stopped");
    lks_grpc_abandon_errands(grpc);
    lks_driver_destroy(grpc->driver);
    lks_reflection_destroy(grpc->reflection);
    lks_health_destroy(grpc->health);
    lks_arena_free(&grpc->arena);
    free(grpc);
}
