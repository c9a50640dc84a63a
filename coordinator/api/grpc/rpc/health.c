#include "coordinator/api/grpc/rpc/health.h"

#include <sys/queue.h>

#include "proto/grpc/health/v1/health.pb-c.h"

#define STATUS(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

typedef Grpc__Health__V1__HealthCheckResponse__ServingStatus serving_status;

typedef struct watcher {
    LIST_ENTRY(watcher) link;
    lks_rpc_call *call;
} watcher;

struct lks_health {
    const lks_rpc *rpc;
    serving_status status;
    LIST_HEAD(, watcher) watchers;
};

static bool is_known(const lks_health *health, const Grpc__Health__V1__HealthCheckRequest *request)
{
    const lks_rpc_service *service;

    for (size_t i = 0; (service = lks_rpc_service_at(health->rpc, i)); i++)
        if (lks_rpc_bytes_equal(request->service, lks_rpc_string(service->name)))
            return true;
    return request->service.len == 0;
}

static void send_status(lks_rpc_call *call, serving_status status)
{
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;

    response.status = status;
    lks_rpc_call_send(call, &response.base);
}

static void check(void *context, lks_rpc_call *call, const void *request)
{
    const lks_health *health = context;

    if (!is_known(health, request)) {
        lks_rpc_call_finish(call, LKS_RPC_NOT_FOUND, "there is no such service");
        return;
    }
    send_status(call, health->status);
    lks_rpc_call_finish(call, LKS_RPC_OK, NULL);
}

static void forget(void *state)
{
    LIST_REMOVE((watcher *)state, link);
    free(state);
}

static void watch(void *context, lks_rpc_call *call, const void *request)
{
    lks_health *health = context;
    watcher *w;

    if (!is_known(health, request)) {
        send_status(call, STATUS(SERVICE_UNKNOWN));
        return;
    }
    w = lks_alloc(1, sizeof *w);
    w->call = call;
    LIST_INSERT_HEAD(&health->watchers, w, link);
    lks_rpc_call_keep(call, w, forget);
    send_status(call, health->status);
}

lks_health *lks_health_create(lks_rpc *rpc)
{
    static const lks_rpc_method methods[] = {
        {"Check", &grpc__health__v1__health_check_request__descriptor, .handle = check},
        {"Watch", &grpc__health__v1__health_check_request__descriptor, .handle = watch},
    };
    lks_health *health = lks_alloc(1, sizeof *health);

    health->rpc = rpc;
    health->status = STATUS(NOT_SERVING);
    LIST_INIT(&health->watchers);
    lks_rpc_add(rpc, &(lks_rpc_service){.name = "grpc.health.v1.Health",
                                        .methods = methods,
                                        .n_methods = LKS_COUNT(methods),
                                        .context = health,
                                        .open = true,
                                        .max_message = LKS_RPC_SMALL_MESSAGE});
    return health;
}

void lks_health_destroy(lks_health *health)
{
    free(health);
}

void lks_health_set(lks_health *health, bool serving)
{
    const serving_status status = serving ? STATUS(SERVING) : STATUS(NOT_SERVING);

    if (status == health->status)
        return;
    health->status = status;
    for (watcher *w = LIST_FIRST(&health->watchers); w; w = LIST_NEXT(w, link))
        send_status(w->call, status);
}
