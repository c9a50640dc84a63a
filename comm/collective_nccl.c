#include "comm/collective_nccl.h"

#include <assert.h>
#include <nccl.h>
#include <stdio.h>

#include "base/mem.h"

typedef struct {
    lks_collective base;
    ncclComm_t comm;
    cudaStream_t stream;
    lks_error failure;
} group;

static bool ok(group *g, ncclResult_t result, const char *what)
{
    if (result != ncclSuccess && g->failure.status == LKS_OK)
        lks_error_set(&g->failure, LKS_EDEVICE,
                      "NCCL failed in %s: %s (%s); NCCL_DEBUG=INFO shows more", what,
                      ncclGetErrorString(result), ncclGetLastError(NULL));
    return result == ncclSuccess;
}

static void all_gather(lks_collective *self, const void *send, void *receive, size_t bytes)
{
    group *g = (group *)self;

    ok(g, ncclAllGather(send, receive, bytes, ncclUint8, g->comm, g->stream), "an all-gather");
}

static void all_to_all(lks_collective *self, const lks_all_to_all *e)
{
    group *g = (group *)self;

    ok(g, ncclGroupStart(), "an all-to-all");
    for (int r = 0; r < self->ranks; r++) {
        const char *send = (const char *)e->send + e->to[r].offset;
        char *receive = (char *)e->receive + e->from[r].offset;

        if (e->to[r].bytes)
            ok(g, ncclSend(send, e->to[r].bytes, ncclUint8, r, g->comm, g->stream), "a send");
        if (e->from[r].bytes)
            ok(g, ncclRecv(receive, e->from[r].bytes, ncclUint8, r, g->comm, g->stream),
               "a receive");
    }
    ok(g, ncclGroupEnd(), "an all-to-all");
}

static void all_reduce(lks_collective *self, void *data, size_t count, lks_dtype dtype)
{
    static const ncclDataType_t types[] = {
        [LKS_F32] = ncclFloat32, [LKS_BF16] = ncclBfloat16, [LKS_F16] = ncclFloat16};
    group *g = (group *)self;

    assert(self->ranks == 2);
    ok(g, ncclAllReduce(data, data, count, types[dtype], ncclSum, g->comm, g->stream),
       "an all-reduce");
}

static lks_status check(lks_collective *self, lks_error *err)
{
    group *g = (group *)self;
    ncclResult_t background = ncclSuccess;

    if (g->comm && ok(g, ncclCommGetAsyncError(g->comm, &background), "a check"))
        ok(g, background, "the background");
    if (g->failure.status != LKS_OK)
        *err = g->failure;
    return g->failure.status;
}

static void close_group(lks_collective *self)
{
    ncclCommDestroy(((group *)self)->comm);
    free(self);
}

static void set_environment(int rank, const lks_nccl_options *options)
{
    /* Connect everything now: later, it would take memory that the KV cache was promised, and in
     * the middle of a capture. But NCCL has one such setting for a process, and a trainer's group
     * hangs unless both ends agree on it. */
    if (!options->with_trainer)
        setenv("NCCL_RUNTIME_CONNECT", "0", 0);
    /* Registering buffers for each graph would slow the start. */
    setenv("NCCL_GRAPH_REGISTER", "0", 0);
    /* Whatever the site says: a switch adds in its own way, which could change the bits, and
     * setting it up hangs where the Fabric Manager is faulty. Steps with and without graphs queue
     * together. */
    setenv("NCCL_NVLS_ENABLE", "0", 1);
    setenv("NCCL_COLLNET_ENABLE", "0", 1);
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "1", 1);
    if (options->one_host)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (options->share_gpu) {
        char host[32];

        /* NCCL refuses two ranks on one GPU unless it takes them for different hosts. */
        snprintf(host, sizeof host, "lockstep-rank-%d", rank);
        setenv("NCCL_HOSTID", host, 1);
        setenv("NCCL_IB_DISABLE", "1", 0);
    }
}

static lks_status open_group(lks_collective *host, const lks_nccl_options *options,
                             lks_collective **out, lks_error *err)
{
    group *g = lks_alloc(1, sizeof *g);
    ncclUniqueId ids[LKS_MAX_RANKS] = {0};
    ncclComm_t comm;

    g->base = (lks_collective){host->rank, host->ranks, all_gather, all_to_all,
                               all_reduce, check,       close_group};
    g->stream = options->stream;
    set_environment(host->rank, options);
    if (host->rank != 0 || ok(g, ncclGetUniqueId(&ids[0]), "making an id")) {
        host->all_gather(host, &ids[host->rank], ids, sizeof ids[0]);
        if (ok(g, ncclCommInitRank(&comm, host->ranks, ids[0], host->rank), "joining the group"))
            g->comm = comm;
    }

    const lks_status rc = check(&g->base, err);
    if (rc == LKS_OK)
        *out = &g->base;
    else
        free(g);
    return rc;
}

const lks_nccl_module lks_nccl = {open_group, lks_nccl_open_trainer};
