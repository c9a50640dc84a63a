#include "worker/start/device_context.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/log.h"
#include "worker/start/cores.h"

typedef struct {
    char host[LKS_HOST_NAME_BYTES];
    cpu_set_t cores;
} address;

typedef struct {
    unsigned mask;   /* the ranks on this host */
    int rank, ranks; /* among those */
    int threads;
} neighbours;

/* A container may see every core and yet be given the time of a few. */
static int core_quota(void)
{
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    char line[64], *end;
    long cores = CPU_SETSIZE;

    if (file && fgets(line, sizeof line, file)) {
        const long quota = strtol(line, &end, 10), period = strtol(end, NULL, 10);

        if (quota > 0 && period > 0)
            cores = LKS_MIN(cores, LKS_CEIL_DIV(quota, period));
    }
    if (file)
        fclose(file);
    return (int)cores;
}

static neighbours find_neighbours(lks_collective *host)
{
    address all[LKS_MAX_RANKS] = {0}, *own = &all[host->rank];
    neighbours n = {.mask = 1U << host->rank, .ranks = 1};
    int rivals = 1; /* ranks that may run on one of this rank's cores */

    lks_host_name(own->host);
    sched_getaffinity(0, sizeof own->cores, &own->cores);
    host->all_gather(host, own, all, sizeof *own);
    for (int r = 0; r < host->ranks; r++) {
        cpu_set_t common;

        if (r == host->rank || strcmp(all[r].host, own->host) != 0)
            continue;
        n.mask |= 1U << r;
        n.rank += r < host->rank;
        n.ranks++;
        CPU_AND(&common, &own->cores, &all[r].cores);
        rivals += CPU_COUNT(&common) > 0;
    }

    const int by_mask = CPU_COUNT(&own->cores) / rivals, by_quota = core_quota() / n.ranks;
    n.threads = LKS_MAX(1, LKS_MIN(by_mask, by_quota));
    return n;
}

/* Before any memory is pinned, so that it lies near the GPU too. Only a rank that is free to run on
 * far cores moves, so a narrower binding by the user stays. */
static void move_near_gpu(lks_device_context *context, const Lks__Wire__Setup *wire,
                          const neighbours *near)
{
    cpu_set_t cores;

    if (sched_getaffinity(0, sizeof cores, &cores) != 0 ||
        !lks_cores_near("", context->dev->bus_id, near->ranks, &cores))
        return;
    lks_cores_bind(&cores);
    if (!wire->threads)
        context->threads = LKS_MIN(context->threads, CPU_COUNT(&cores));
    lks_debug("running on the %d cores nearest GPU %s", CPU_COUNT(&cores), context->dev->bus_id);
}

static lks_status open_gpu(lks_device_context *context, const Lks__Wire__Setup *wire,
                           const neighbours *near, lks_error *err)
{
    const lks_device_options device = {.ordinal = wire->share_gpu ? 0 : near->rank,
                                       .portable = wire->portable};
    const lks_kernels *k;
    int gpus;

    if (lks_cuda_kernels(&k, err) != LKS_OK || k->count(&gpus, err) != LKS_OK) {
        const lks_error cause = *err;

        lks_error_set(err, cause.status, "%s, or pass --device cpu", cause.message);
        return cause.status;
    }
    if (!wire->share_gpu && near->ranks > gpus)
        return lks_fail(err, LKS_EINVAL,
                        "%d ranks need a GPU each, and this host shows %d; lower --tp, check "
                        "CUDA_VISIBLE_DEVICES, or pass --share-gpu to test on one GPU",
                        near->ranks, gpus);
    LKS_TRY(k->open(&device, &context->dev, err));
    if (!wire->share_gpu) {
        context->sharers = 1U << context->host->rank;
        move_near_gpu(context, wire, near);
    }
    if (context->host->ranks == 1)
        return LKS_OK;

    size_t total_bytes;

    lks_device_context_sum(context, 0); /* Ranks that share the GPU have all opened it. */
    k->memory(context->dev, &context->free_before_group, &total_bytes);

    const lks_nccl_options nccl = {.stream = context->dev->stream,
                                   .one_host = context->one_host && !wire->remote_trainer,
                                   .share_gpu = wire->share_gpu,
                                   .with_trainer = wire->weight_updates};
    return lks_collective_open_nccl(context->host, &nccl, &context->group, err);
}

lks_status lks_device_context_open(lks_collective *host, const Lks__Wire__Setup *wire,
                                   lks_device_context *out, lks_error *err)
{
    const neighbours near = find_neighbours(host);

    *out = (lks_device_context){
        .host = host,
        .neighbours = near.mask,
        .sharers = near.mask,
        .threads = wire->threads ? (int)LKS_MIN(wire->threads, INT32_MAX) : near.threads,
        .one_host = near.ranks == host->ranks,
    };
    if (wire->cuda)
        return open_gpu(out, wire, &near, err);

    const lks_device_options device = {.threads = out->threads, .portable = wire->portable};
    out->group = host->ranks > 1 ? host : NULL;
    return lks_cpu_kernels()->open(&device, &out->dev, err);
}

void lks_device_context_close(lks_device_context *context)
{
    lks_peer_memory_close(&context->peer_memory);
    if (context->group && context->group != context->host)
        context->group->close(context->group);
    if (context->dev)
        context->dev->k->close(context->dev);
    *context = (lks_device_context){0};
}

uint64_t lks_device_context_sum(const lks_device_context *context, uint64_t value)
{
    uint64_t all[LKS_MAX_RANKS], sum = 0;

    context->host->all_gather(context->host, &value, all, sizeof value);
    for (int r = 0; r < context->host->ranks; r++)
        sum += context->sharers >> r & 1 ? all[r] : 0;
    return sum;
}
