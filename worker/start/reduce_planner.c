#include "worker/start/reduce_planner.h"

#include <stdio.h>

#include "base/clock.h"
#include "worker/start/reduce_probe.h"

enum {
    MOST_ROWS = 1 << (LKS_REDUCE_SIZES - 1),
    UNTIMED_ONE_SHOT_ROWS = 4,
    TEST_PATIENCE = 5,  /* seconds */
    TIMING_SECONDS = 1, /* after which no further size is begun */
};

static const unsigned peer_paths = 1U << LKS_REDUCE_ONE_SHOT | 1U << LKS_REDUCE_TWO_SHOT;

static bool fits(const lks_reduce_probe *probe, unsigned paths, lks_reduce_path path, int rows)
{
    return paths >> path & 1 &&
           lks_reduce_fits(probe->setup, &probe->context->peer_memory.peers, path, rows);
}

static lks_status test_paths(const lks_reduce_probe *probe, unsigned paths, lks_error *fault,
                             lks_error *err)
{
    for (lks_reduce_path path = 0; path < LKS_REDUCE_PATHS && fault->status == LKS_OK; path++) {
        if (paths >> path & 1)
            LKS_TRY(lks_reduce_probe_test(probe, path, fault, err));
    }
    return LKS_OK;
}

static lks_status add_collective_paths(lks_device_context *context, const lks_reduce_probe *probe,
                                       lks_error *err)
{
    lks_reduce_plan *plan = &context->reduce_plan;
    lks_error fault = {0};

    plan->paths |= 1U << lks_bulk_path(plan->ranks) | (plan->ranks > 2) << LKS_REDUCE_ALL_GATHER;
    LKS_TRY(test_paths(probe, plan->paths, &fault, err));
    if (fault.status != LKS_OK)
        return lks_fail(err, LKS_EDEVICE,
                        "%s; unset any NCCL_ variables, and check the links with lockstep doctor",
                        fault.message);
    return LKS_OK;
}

/* A rank can stand in for the others only if all have as many subtrees as it has. */
static bool wants_peer_memory(const lks_device_context *context, const Lks__Wire__Setup *wire)
{
    return context->dev->k->ipc_open && context->one_host && !wire->disable_custom_all_reduce &&
           (context->group || LKS_LEAVES % context->reduce_plan.ranks == 0);
}

static lks_status add_peer_paths(lks_device_context *context, const lks_reduce_probe *probe,
                                 const Lks__Wire__Setup *wire, lks_error *err)
{
    lks_peer_memory *memory = &context->peer_memory;
    lks_reduce_plan *plan = &context->reduce_plan;
    lks_error fault = {0};

    lks_peer_memory_open(context->dev, context->host, probe->setup, memory, &fault);
    memory->peers.patience = TEST_PATIENCE;
    if (context->group && test_paths(probe, peer_paths, &fault, err) != LKS_OK)
        return lks_error_wrap(err,
                              "testing peer memory (--disable-custom-all-reduce does without)");
    memory->peers.patience = (float)wire->step_timeout;
    if (fault.status == LKS_OK) {
        plan->paths |= peer_paths;
    } else {
        snprintf(plan->peer_fault, sizeof plan->peer_fault, "%.*s",
                 (int)sizeof plan->peer_fault - 1, fault.message);
        lks_peer_memory_close(memory);
    }
    return LKS_OK;
}

/* For the CPU, and for ranks that take turns on one GPU, where times would say nothing. */
static void plan_untimed(lks_reduce_plan *plan)
{
    if (plan->paths & peer_paths) {
        plan->sizes[plan->n_sizes++] =
            (lks_reduce_size){.rows = UNTIMED_ONE_SHOT_ROWS, .path = LKS_REDUCE_ONE_SHOT};
        plan->sizes[plan->n_sizes++] =
            (lks_reduce_size){.rows = LKS_GATHER_ROWS, .path = LKS_REDUCE_TWO_SHOT};
    } else if (plan->paths >> LKS_REDUCE_ALL_GATHER & 1) {
        plan->sizes[plan->n_sizes++] =
            (lks_reduce_size){.rows = LKS_GATHER_ROWS, .path = LKS_REDUCE_ALL_GATHER};
    }
}

typedef struct {
    lks_reduce_size size;
    bool out_of_time;
} verdict;

/* Every rank times the paths, and rank 0's verdict counts. */
static lks_status time_size(const lks_reduce_probe *probe, unsigned paths, int rows, bool in_graph,
                            double deadline, verdict *out, lks_error *err)
{
    lks_collective *host = probe->context->host;
    verdict all[LKS_MAX_RANKS] = {0}, *own = &all[host->rank];
    lks_reduce_size *size = &own->size;

    size->rows = rows;
    for (lks_reduce_path path = 0; path < LKS_REDUCE_PATHS; path++) {
        if (!(paths >> path & 1))
            continue;
        LKS_TRY(lks_reduce_probe_time(probe, path, rows, in_graph, &size->seconds[path], err));
        if (!size->path || size->seconds[path] < size->seconds[size->path])
            size->path = path;
    }
    own->out_of_time = lks_now() > deadline;
    host->all_gather(host, own, all, sizeof *own);
    *out = all[0];
    return LKS_OK;
}

/* Those of `paths` that fit `rows` and were not hopeless at the size before. Over PCIe, the paths
 * that send whole rows to everyone soon take milliseconds. */
static unsigned contenders(const lks_reduce_probe *probe, unsigned paths, int rows,
                           const lks_reduce_size *before)
{
    const float hopeless = LKS_MAX(4 * before->seconds[before->path], 500e-6f);
    unsigned kept = paths & 1U << lks_bulk_path(probe->setup->shard.ranks);

    for (lks_reduce_path path = 0; path < LKS_REDUCE_PATHS; path++) {
        if (fits(probe, paths, path, rows) && before->seconds[path] <= hopeless)
            kept |= 1U << path;
    }
    return kept;
}

static lks_status plan_by_timing(lks_reduce_plan *plan, const lks_reduce_probe *probe,
                                 bool in_graph, lks_error *err)
{
    const double deadline = lks_now() + TIMING_SECONDS;
    const int most = probe->setup->max_rows;
    unsigned paths = plan->paths;
    verdict last = {0};

    while (last.size.rows < most && !last.out_of_time) {
        const int rows = LKS_MIN(1 << plan->n_sizes, most);

        paths = contenders(probe, paths, rows, &last.size);
        if (!paths)
            break;
        LKS_TRY(time_size(probe, paths, rows, in_graph, deadline, &last, err));
        plan->sizes[plan->n_sizes++] = last.size;
    }
    return LKS_OK;
}

lks_status lks_plan_reductions(lks_device_context *context, const Lks__Wire__Setup *wire,
                               lks_error *err)
{
    lks_reduce_plan *plan = &context->reduce_plan;
    lks_reduce_probe probe;
    lks_setup setup = {0};

    LKS_TRY(lks_setup_read(wire, context->host->rank, context->host->ranks, &setup, err));
    if (setup.shard.ranks == 1)
        return LKS_OK;
    plan->ranks = setup.shard.ranks;
    setup.max_rows = wire->timed_width ? MOST_ROWS : LKS_MIN(setup.max_rows, MOST_ROWS);
    if (wire->timed_width)
        setup.config.hidden = (int)wire->timed_width;

    LKS_TRY(lks_reduce_probe_open(context, &setup, &probe, err));
    if (context->group)
        LKS_TRY(add_collective_paths(context, &probe, err));
    if (wants_peer_memory(context, wire))
        LKS_TRY(add_peer_paths(context, &probe, wire, err));
    if (wire->cuda && (!wire->share_gpu || wire->timed_width))
        LKS_TRY(plan_by_timing(plan, &probe, !wire->enforce_eager, err));
    else
        plan_untimed(plan);
    lks_reduce_probe_close(&probe);
    return LKS_OK;
}
