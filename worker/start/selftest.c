#include "worker/start/selftest.h"

enum { COUNT = 1 << 12, BYTES = COUNT * sizeof(float) }; /* from one rank to another */

typedef struct {
    lks_device *dev;
    lks_collective *group;
    float *host, *send, *receive; /* each [ranks][COUNT]; the first is pinned */
    size_t bytes;
} test;

/* No two parts have a value in common. */
static float value(int from, int to, int i)
{
    return (float)(1 + (from * LKS_MAX_RANKS + to) * COUNT + i);
}

static lks_status fetch(const test *t, const float *from, lks_error *err)
{
    t->dev->k->copy(t->dev, t->host, from, t->bytes);
    LKS_TRY(t->group->check(t->group, err));
    LKS_TRY(t->dev->k->sync(t->dev, err));
    return t->group->check(t->group, err);
}

static lks_status wrong(const char *collective, int from, lks_error *err)
{
    return lks_fail(err, LKS_EDEVICE,
                    "a test of the %s got wrong values from rank %d; check the links between the "
                    "devices with lockstep doctor",
                    collective, from);
}

/* Whether each rank's part for `to` has arrived. */
static lks_status expect_parts(const test *t, const char *collective, int to, lks_error *err)
{
    LKS_TRY(fetch(t, t->receive, err));
    for (int i = 0; i < t->group->ranks * COUNT; i++)
        if (t->host[i] != value(i / COUNT, to, i % COUNT))
            return wrong(collective, i / COUNT, err);
    return LKS_OK;
}

static lks_status run(const test *t, lks_error *err)
{
    lks_collective *group = t->group;
    lks_all_to_all e = {.send = t->send, .receive = t->receive};

    for (int i = 0; i < group->ranks * COUNT; i++)
        t->host[i] = value(group->rank, i / COUNT, i % COUNT);
    t->dev->k->copy(t->dev, t->send, t->host, t->bytes);

    group->all_gather(group, t->send, t->receive, BYTES);
    LKS_TRY(expect_parts(t, "all-gather", 0, err));

    for (size_t r = 0; r < (size_t)group->ranks; r++)
        e.to[r] = e.from[r] = (lks_extent){r * BYTES, BYTES};
    t->dev->k->zero(t->dev, t->receive, t->bytes);
    group->all_to_all(group, &e);
    return expect_parts(t, "all-to-all", group->rank, err);
}

lks_status lks_selftest(const lks_device_context *context, lks_error *err)
{
    lks_device *dev = context->dev;

    if (!context->group)
        return LKS_OK;

    const size_t bytes = (size_t)context->group->ranks * BYTES;
    const test t = {.dev = dev,
                    .group = context->group,
                    .host = dev->k->alloc_host(dev, bytes),
                    .send = dev->k->alloc(dev, bytes),
                    .receive = dev->k->alloc(dev, bytes),
                    .bytes = bytes};

    if (!t.host || !t.send || !t.receive)
        return lks_fail(err, LKS_EFULL, "no memory is free to test the collectives in");
    /* After a failure nothing is freed: that could wait for a collective that never ends. */
    LKS_TRY(run(&t, err));
    dev->k->free(dev, t.send);
    dev->k->free(dev, t.receive);
    dev->k->free_host(dev, t.host);
    return LKS_OK;
}
