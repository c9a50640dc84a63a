/* The communicator does not block: only such a one can be aborted while it is being formed. */
#include <assert.h>
#include <nccl.h>
#include <string.h>

#include "base/mem.h"
#include "comm/collective_nccl.h"

typedef struct {
    lks_trainer base;
    ncclComm_t comm;
    cudaStream_t stream;
    lks_patience patience;
} group;

static lks_status check(ncclResult_t result, lks_error *err)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return LKS_OK;
    return lks_fail(err, LKS_EWORKER, "NCCL failed: %s (%s); NCCL_DEBUG=INFO shows more",
                    ncclGetErrorString(result), ncclGetLastError(NULL));
}

/* Waits for the call that returned `result`, and for the kernel that it queues. */
static lks_status await(const group *g, ncclResult_t result, lks_error *err)
{
    LKS_TRY(check(result, err));
    for (;;) {
        LKS_TRY(check(ncclCommGetAsyncError(g->comm, &result), err));
        LKS_TRY(check(result, err));
        if (result == ncclSuccess && cudaStreamQuery(g->stream) != cudaErrorNotReady)
            return LKS_OK;
        LKS_TRY(g->patience.wait(g->patience.context, err));
    }
}

static lks_status receive(lks_trainer *self, void *buffer, size_t bytes, int root, lks_error *err)
{
    const group *g = (group *)self;

    return await(g, ncclBroadcast(buffer, buffer, bytes, ncclUint8, root, g->comm, g->stream), err);
}

static void close_group(lks_trainer *self)
{
    const group *g = (group *)self;

    if (g->comm)
        ncclCommAbort(g->comm);
    free(self);
}

static lks_status join(group *g, const lks_trainer_options *options, lks_error *err)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    float *zero = options->zero;
    ncclUniqueId id;

    static_assert(sizeof id == sizeof options->id, "the id has another size in this NCCL");
    memcpy(&id, options->id, sizeof id);
    config.blocking = 0;
    LKS_TRY(await(g, ncclCommInitRankConfig(&g->comm, options->ranks, id, options->rank, &config),
                  err));
    return await(g, ncclAllReduce(zero, zero, 1, ncclFloat32, ncclSum, g->comm, g->stream), err);
}

lks_status lks_nccl_open_trainer(const lks_trainer_options *options, lks_trainer **out,
                                 lks_error *err)
{
    group *g = lks_alloc(1, sizeof *g);

    *g = (group){{receive, close_group}, .stream = options->stream, .patience = options->patience};
    if (!options->remote)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (join(g, options, err) != LKS_OK) {
        close_group(&g->base);
        return err->status;
    }
    *out = &g->base;
    return LKS_OK;
}
