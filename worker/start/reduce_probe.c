#include "worker/start/reduce_probe.h"

#include <math.h>

#include "base/mem.h"
#include "kernels/noise.h"

enum {
    TEST_ROWS = 13, /* fit every path at any width, and make uneven shares */
    PERIOD = 1021,  /* of the test's values; a prime, so that a misplaced share shows */
    CALLS = 8,      /* in one timing */
    TIMINGS = 3,
};

static size_t elements(const lks_reduce_probe *p, int rows)
{
    return (size_t)rows * p->setup->config.hidden;
}

/* The residual and the norm's output. */
static size_t result_bytes(const lks_reduce_probe *p, int rows)
{
    return elements(p, rows) * (sizeof(float) + lks_dtype_size(p->setup->dtype));
}

static void upload(const lks_reduce_probe *p, void *to, lks_dtype dtype, const float *values,
                   size_t period, size_t count)
{
    const size_t size = lks_dtype_size(dtype);
    lks_device *dev = p->context->dev;
    lks_error kept; /* by the device, for the next wait */

    for (size_t at = 0; at < count; at += period)
        lks_convert(p->pinned + at * size, dtype, values, LKS_F32, LKS_MIN(period, count - at));
    dev->k->copy(dev, to, p->pinned, count * size);
    dev->k->sync(dev, &kept);
}

lks_status lks_reduce_probe_open(const lks_device_context *context, const lks_setup *setup,
                                 lks_reduce_probe *out, lks_error *err)
{
    lks_device *dev = context->dev;

    *out = (lks_reduce_probe){.context = context, .setup = setup};

    const size_t partials = LKS_ROUND_UP(lks_reduce_partial_bytes(setup), LKS_ALIGNMENT);
    const size_t received = LKS_ROUND_UP(lks_reduce_received_bytes(setup), LKS_ALIGNMENT);
    const size_t weight = elements(out, 1) * sizeof(float);

    out->memory =
        dev->k->alloc(dev, partials + received + weight + result_bytes(out, setup->max_rows));
    out->pinned = dev->k->alloc_host(dev, result_bytes(out, TEST_ROWS));
    if (!out->memory || !out->pinned)
        return lks_fail(err, LKS_EFULL, "no memory is free to test the reductions in");
    out->partials = out->memory;
    out->received = out->partials + partials;
    out->norm_weight = (float *)(out->received + received);
    out->residual = out->norm_weight + elements(out, 1);
    upload(out, out->norm_weight, LKS_F32, &(float){1}, 1, elements(out, 1));
    return LKS_OK;
}

void lks_reduce_probe_close(lks_reduce_probe *probe)
{
    lks_device *dev = probe->context->dev;

    dev->k->free(dev, probe->memory);
    dev->k->free_host(dev, probe->pinned);
    *probe = (lks_reduce_probe){0};
}

static lks_add_norm_args norm_args(const lks_reduce_probe *p, int rows, lks_partials parts)
{
    return (lks_add_norm_args){.dtype = p->setup->dtype,
                               .rows = rows,
                               .hidden = p->setup->config.hidden,
                               .eps = 1e-5f,
                               .parts = parts,
                               .norm_weight = p->norm_weight,
                               .residual = p->residual,
                               .out = p->residual + elements(p, rows)};
}

/* The largest aligned subtrees of one rank. */
static unsigned subtrees_of(int rank, int ranks)
{
    return lks_subtree_mask(lks_rank_leaf(rank, ranks), lks_rank_leaf(rank + 1, ranks), LKS_LEAVES);
}

static void queue_reduction(const lks_reduce_probe *p, lks_reduce_path path, int rows)
{
    const lks_reduce_args args = {
        .dev = p->context->dev,
        .group = p->context->group,
        .setup = p->setup,
        .rows = rows,
        .mask = subtrees_of(p->setup->shard.rank, p->setup->shard.ranks),
        .partials = p->partials,
        .received = p->received,
        .path = path,
        .peers = &p->context->peer_memory.peers,
    };
    uint64_t sent = 0;
    const lks_add_norm_args norm = norm_args(p, rows, lks_reduce(&args, &sent));

    lks_reduce_add_norm(&args, &norm);
}

static lks_status finish_work(const lks_reduce_probe *p, lks_error *err)
{
    lks_collective *group = p->context->group;

    if (group) /* A collective that failed to start would never end. */
        LKS_TRY(group->check(group, err));
    LKS_TRY(p->context->dev->k->sync(p->context->dev, err));
    return group ? group->check(group, err) : LKS_OK;
}

/* Testing. */

static float rounded(float x, lks_dtype dtype)
{
    char narrow[sizeof x];

    lks_convert(narrow, dtype, &x, LKS_F32, 1);
    lks_convert(&x, LKS_F32, narrow, dtype, 1);
    return x;
}

/* Element i of the subtree that starts at `leaf`. Each sum of a test has its own `salt`. */
static float hard_value(lks_dtype dtype, int salt, int leaf, int i)
{
    static const struct {
        float epsilon, least;
    } types[] = {[LKS_F32] = {0x1p-23f, 0x1p-149f},
                 [LKS_BF16] = {0x1p-7f, 0x1p-133f},
                 [LKS_F16] = {0x1p-10f, 0x1p-24f}};
    const float noise = lks_dummy_weight(salt, leaf, i), whole = roundf(8 * noise);

    switch (i % 5) {
    case 0:
        return -0.0f;
    case 1:
        return whole * types[dtype].least;
    case 2: /* Every other sum of these is a tie. */
        return 1.5f + whole * types[dtype].epsilon;
    case 3: /* These cancel, or swallow the rest, according to the order. */
        return whole * 256;
    default:
        return rounded(noise * (float)(1 + leaf), dtype);
    }
}

static float hard_root(const lks_setup *setup, int salt, int i)
{
    float node[LKS_LEAVES];
    unsigned there = 0;

    for (int rank = 0; rank < setup->shard.ranks; rank++)
        there |= subtrees_of(rank, setup->shard.ranks);
    for (int leaf = 0; leaf < LKS_LEAVES; leaf++)
        node[leaf] = hard_value(setup->dtype, salt, leaf, i);
    for (int gap = 1; gap < LKS_LEAVES; gap *= 2) {
        for (int leaf = 0; leaf < LKS_LEAVES; leaf += 2 * gap) {
            if (there >> (leaf + gap) & 1)
                node[leaf] = rounded(node[leaf] + node[leaf + gap], setup->dtype);
        }
    }
    return node[0];
}

/* Any root survives being added to -0. */
static void reset_residual(const lks_reduce_probe *p, int rows)
{
    upload(p, p->residual, LKS_F32, &(float){-0.0f}, 1, elements(p, rows));
}

static lks_status fetch_result(const lks_reduce_probe *p, int rows, lks_error *err)
{
    p->context->dev->k->copy(p->context->dev, p->pinned, p->residual, result_bytes(p, rows));
    return finish_work(p, err);
}

static lks_status norm_hosts_root(const lks_reduce_probe *p, int salt, int rows, lks_error *err)
{
    const lks_add_norm_args norm = norm_args(p, rows, (lks_partials){{p->partials}});
    float values[PERIOD];

    for (int i = 0; i < PERIOD; i++)
        values[i] = hard_root(p->setup, salt, i);
    upload(p, p->partials, p->setup->dtype, values, PERIOD, elements(p, rows));
    reset_residual(p, rows);
    p->context->dev->k->add_norm(p->context->dev, &norm);
    return fetch_result(p, rows, err);
}

static lks_status reduce_hard_values(const lks_reduce_probe *p, lks_reduce_path path, int salt,
                                     int rows, lks_error *err)
{
    const lks_shard *shard = &p->setup->shard;
    const size_t plane = elements(p, rows) * lks_dtype_size(p->setup->dtype);
    float values[PERIOD];

    for (int j = 0; j < shard->n_leaves; j++) {
        for (int i = 0; i < PERIOD; i++)
            values[i] = hard_value(p->setup->dtype, salt, shard->first_leaf + j, i);
        upload(p, p->partials + j * plane, p->setup->dtype, values, PERIOD, elements(p, rows));
    }
    reset_residual(p, rows);
    lks_device_context_sum(p->context, 0); /* A late rank must not look like a broken link. */
    queue_reduction(p, path, rows);
    return fetch_result(p, rows, err);
}

static lks_status test_once(const lks_reduce_probe *p, lks_reduce_path path, int rows,
                            lks_error *fault, lks_error *err)
{
    const int salt = (int)path * (TEST_ROWS + 1) + rows;

    LKS_TRY(norm_hosts_root(p, salt, rows, err));

    char *wanted = lks_memdup(p->pinned, result_bytes(p, rows));
    const lks_status rc = reduce_hard_values(p, path, salt, rows, err);

    if (lks_peer_memory_check(&p->context->peer_memory, fault) == LKS_OK &&
        memcmp(p->pinned, wanted, result_bytes(p, rows)) != 0)
        lks_error_set(fault, LKS_EDEVICE, "a test of the %s path gave wrong bits",
                      lks_reduce_path_name(path));
    free(wanted);
    if (rc == LKS_OK)
        lks_collective_agree(p->context->host, fault->status, fault);
    return rc;
}

lks_status lks_reduce_probe_test(const lks_reduce_probe *probe, lks_reduce_path path,
                                 lks_error *fault, lks_error *err)
{
    fault->status = LKS_OK;
    LKS_TRY(test_once(probe, path, LKS_MIN(TEST_ROWS, probe->setup->max_rows), fault, err));
    if (fault->status != LKS_OK || !lks_over_peer_memory(path))
        return LKS_OK;
    return test_once(probe, path, 1, fault, err); /* An inbox has other planes for odd turns. */
}

/* Timing. */

/* The least of a few runs. The first also brings the ranks into step. */
static lks_status time_calls(const lks_reduce_probe *p, lks_reduce_path path, int rows,
                             lks_graph *graph, float *seconds, lks_error *err)
{
    lks_device *dev = p->context->dev;
    lks_event *marks[TIMINGS + 1];

    for (int run = 0; run <= TIMINGS; run++)
        marks[run] = dev->k->event_create(dev);
    dev->k->event_record(dev, marks[0]);
    for (int run = 1; run <= TIMINGS; run++) {
        if (graph)
            dev->k->graph_launch(dev, graph);
        for (int call = 0; !graph && call < CALLS; call++)
            queue_reduction(p, path, rows);
        dev->k->event_record(dev, marks[run]);
    }
    LKS_TRY(finish_work(p, err));
    *seconds = INFINITY;
    for (int run = 1; run <= TIMINGS; run++)
        *seconds =
            fminf(*seconds, (float)dev->k->event_seconds(dev, marks[run - 1], marks[run]) / CALLS);
    for (int run = 0; run <= TIMINGS; run++)
        dev->k->event_destroy(dev, marks[run]);
    return lks_peer_memory_check(&p->context->peer_memory, err);
}

lks_status lks_reduce_probe_time(const lks_reduce_probe *probe, lks_reduce_path path, int rows,
                                 bool in_graph, float *seconds, lks_error *err)
{
    lks_device *dev = probe->context->dev;
    lks_graph *graph = NULL;

    if (in_graph) {
        dev->k->graph_begin(dev);
        for (int call = 0; call < CALLS; call++)
            queue_reduction(probe, path, rows);
        LKS_TRY(dev->k->graph_end(dev, &graph, err));
    }
    LKS_TRY(time_calls(probe, path, rows, graph, seconds, err));
    if (graph)
        dev->k->graph_destroy(dev, graph);
    return LKS_OK;
}
