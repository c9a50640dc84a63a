#include <unistd.h>

#include "base/log.h"
#include "coordinator/api/grpc/rpc/state.h"

lks_rpc *lks_rpc_create(const lks_rpc_options *options)
{
    lks_rpc *rpc = lks_alloc(1, sizeof *rpc);

    rpc->options = *options;
    LIST_INIT(&rpc->connections);
    return rpc;
}

void lks_rpc_add(lks_rpc *rpc, const lks_rpc_service *service)
{
    LKS_PUSH(&rpc->services, *service);
}

void lks_rpc_accept(lks_rpc *rpc, int fd)
{
    if (rpc->n_connections < LKS_RPC_MAX_CONNECTIONS) {
        rpc->turning_away = false;
        lks_connection_open(rpc, fd);
        return;
    }
    if (!rpc->turning_away)
        lks_warn("gRPC has %d connections, and turns more away", LKS_RPC_MAX_CONNECTIONS);
    rpc->turning_away = true;
    close(fd);
}

bool lks_rpc_has_output(const lks_rpc *rpc)
{
    for (const lks_rpc_connection *c = LIST_FIRST(&rpc->connections); c; c = LIST_NEXT(c, link)) {
        if (c->blocked)
            return true;
        for (const lks_rpc_call *call = LIST_FIRST(&c->calls); call; call = LIST_NEXT(call, link))
            if (call->finished)
                return true;
    }
    return false;
}

void lks_rpc_destroy(lks_rpc *rpc, const char *why)
{
    for (lks_rpc_connection *c = LIST_FIRST(&rpc->connections), *next; c; c = next) {
        next = LIST_NEXT(c, link);
        lks_connection_close(c, why);
    }
    free(rpc->services.items);
    lks_arena_free(&rpc->arena);
    lks_buf_free(&rpc->packed);
    free(rpc);
}
