#include "cli/verify/updates.h"

#include <string.h>

#include "coordinator/runtime/updates.h"

/* A pump waits for a step's report, and none comes while steps are held. */
enum { POLL_MS = 2 };

static lks_status pump(lks_trial *t, lks_error *err)
{
    bool stepped;

    return lks_service_pump(t->service, POLL_MS, &stepped, err);
}

static lks_status await_order(lks_trial *t, lks_error *err)
{
    lks_order_state state;

    while ((state = lks_runtime_order_state(t->runtime, err)) == LKS_ORDER_PENDING)
        LKS_TRY(pump(t, err));
    if (state == LKS_ORDER_LOST)
        return lks_fail(err, LKS_EWORKER, "the workers failed");
    return state == LKS_ORDER_DONE ? LKS_OK : err->status;
}

/* Starts the probes, and puts the workers to sleep under them. */
static lks_status fall_asleep(lks_trial *t, bool keep_weights, lks_error *err)
{
    lks_runtime *rt = t->runtime;

    LKS_TRY(lks_traffic_start(t, err));
    rt->held = true;
    while (!lks_runtime_is_quiet(rt))
        LKS_TRY(pump(t, err));
    lks_engine_clear_cache(rt->engine);
    lks_runtime_sleep(rt, keep_weights);
    LKS_TRY(await_order(t, err));

    const int32_t sequences = lks_engine_get_load(rt->engine).sequences;

    t->occurred = sequences > 0 && rt->asleep == LKS_ALL_MEMORY;
    lks_buf_printf(&t->evidence, "%d sequences lost their cache", sequences);
    return LKS_OK;
}

static lks_status wake(lks_trial *t, unsigned memory, lks_error *err)
{
    lks_runtime_wake(t->runtime, memory);
    return await_order(t, err);
}

static lks_status finish(lks_trial *t, lks_error *err)
{
    t->runtime->held = false;
    return lks_service_drain(t->service, err);
}

lks_status lks_updates_slept(lks_trial *t, lks_error *err)
{
    LKS_TRY(fall_asleep(t, true, err));
    LKS_TRY(wake(t, LKS_ALL_MEMORY, err));
    return finish(t, err);
}

lks_status lks_updates_reloaded(lks_trial *t, lks_error *err)
{
    lks_runtime *rt = t->runtime;
    char before[sizeof rt->fingerprint];

    memcpy(before, rt->fingerprint, sizeof before);
    LKS_TRY(fall_asleep(t, false, err));
    LKS_TRY(wake(t, LKS_WEIGHT_MEMORY, err));
    lks_runtime_stage_folder(rt, rt->model->dir);
    LKS_TRY(await_order(t, err));
    lks_runtime_commit(rt, NULL);
    LKS_TRY(await_order(t, err));
    if (strcmp(rt->fingerprint, before) != 0)
        return lks_fail(err, LKS_ESTATE, "%s had the fingerprint %s, and has %s when read again",
                        rt->model->dir, before, rt->fingerprint);
    LKS_TRY(wake(t, LKS_CACHE_MEMORY, err));
    lks_buf_puts(&t->evidence, ", and the weights were dropped and read again");
    return finish(t, err);
}
