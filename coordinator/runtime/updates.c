#include "coordinator/runtime/updates.h"

#include <stdio.h>

#include "base/clock.h"
#include "coordinator/engine/replay/replay.h"
#include "coordinator/runtime/faults.h"
#include "coordinator/runtime/limits.h"
#include "coordinator/runtime/orders.h"
#include "coordinator/runtime/start.h"
#include "coordinator/runtime/steps.h"

static lks_order *order_of(const lks_runtime *rt)
{
    return &rt->state->attempt.order;
}

lks_order_state lks_runtime_order_state(const lks_runtime *rt, lks_error *refusal)
{
    const lks_order *order = order_of(rt);

    if (order->kind == LKS__WIRE__ORDER__KIND__NOT_SET)
        return LKS_ORDER_LOST;
    if (order->awaited)
        return LKS_ORDER_PENDING;
    *refusal = order->refusal;
    return refusal->status == LKS_OK ? LKS_ORDER_DONE : LKS_ORDER_REFUSED;
}

bool lks_runtime_takes_orders(const lks_runtime *rt)
{
    return rt->state->attempt.stage == LKS_STAGE_READY;
}

bool lks_runtime_is_quiet(const lks_runtime *rt)
{
    const lks_attempt *a = &rt->state->attempt;

    return !a->replaying && a->confirmed == a->sent;
}

bool lks_runtime_is_dormant(const lks_runtime *rt)
{
    return rt->asleep && rt->state->attempt.backing_off;
}

bool lks_runtime_has_trainer(const lks_runtime *rt)
{
    return rt->state->attempt.has_trainer;
}

/* Giving orders. */

static void send_command(lks_runtime *rt, const Lks__Wire__Command *command)
{
    lks_error *unsent = &rt->state->attempt.unsent;

    if (unsent->status == LKS_OK)
        unsent->status = lks_runtime_command(rt, command, unsent);
}

static bool waits_for_trainer(Lks__Wire__Order__KindCase kind)
{
    return kind == LKS__WIRE__ORDER__KIND_JOIN || kind == LKS__WIRE__ORDER__KIND_RECEIVE;
}

static void give(lks_runtime *rt, Lks__Wire__Order *wire)
{
    const lks_options *options = &rt->state->options;
    /* A late trainer is no fault of the workers, so they must be the first to give up. */
    const double limit = (double)lks_limits_timeouts(options, rt->launcher->cuda).load +
                         (waits_for_trainer(wire->kind_case) ? options->trainer_timeout : 0);
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;
    lks_order *order = order_of(rt);

    lks_drop_report(&order->first);
    *order = (lks_order){
        .kind = wire->kind_case, .awaited = (1U << rt->n_ranks) - 1, .deadline = lks_now() + limit};
    command.kind_case = LKS__WIRE__COMMAND__KIND_ORDER;
    command.order = wire;
    send_command(rt, &command);
}

/* Gives an order whose one field is `field`, which protobuf-c calls KIND. */
#define GIVE(rt, KIND, field, message)                                                             \
    give(rt, &(Lks__Wire__Order){PROTOBUF_C_MESSAGE_INIT(&lks__wire__order__descriptor),           \
                                 .kind_case = LKS__WIRE__ORDER__KIND_##KIND, .field = (message)})

static void stage(lks_runtime *rt, const char *dir, const char *header)
{
    struct lks_runtime_state *s = rt->state;
    Lks__Wire__Stage stage = LKS__WIRE__STAGE__INIT;

    free(s->staged_dir);
    s->staged_dir = *dir ? lks_strdup(dir) : NULL;
    stage.dir = (char *)dir;
    stage.header = (char *)header;
    stage.hf_overrides = (char *)(s->options.hf_overrides ? s->options.hf_overrides : "");
    stage.config_identity = s->config_identity;
    stage.refuse_adapter = !s->options.ignore_adapter;
    GIVE(rt, STAGE, stage, &stage);
}

void lks_runtime_stage_folder(lks_runtime *rt, const char *dir)
{
    stage(rt, dir, "");
}

void lks_runtime_stage_received(lks_runtime *rt, const char *header)
{
    stage(rt, "", header);
}

void lks_runtime_commit(lks_runtime *rt, const char *version)
{
    struct lks_runtime_state *s = rt->state;
    Lks__Wire__Commit commit = LKS__WIRE__COMMIT__INIT;

    lks_runtime_forget_source(rt);
    s->source = (lks_weight_source){
        .staged = order_of(rt)->first, .dir = s->staged_dir, .gone = !s->staged_dir};
    order_of(rt)->first = NULL;
    s->staged_dir = NULL;
    s->attempt.stale = true;
    lks_replay_forget_cache(rt->engine); /* The replay may begin only after the caller's reply. */
    rt->lacks_weights = false;
    rt->updates++;
    lks_runtime_set_fingerprint(rt);
    snprintf(rt->weight_version, sizeof rt->weight_version, "%s",
             version ? version : rt->fingerprint);
    GIVE(rt, COMMIT, commit, &commit);
}

void lks_runtime_drop_weights(lks_runtime *rt)
{
    rt->lacks_weights = rt->state->source.gone = true;
}

void lks_runtime_sleep(lks_runtime *rt, bool keep_weights)
{
    Lks__Wire__Sleep sleep = LKS__WIRE__SLEEP__INIT;

    if (!keep_weights)
        lks_runtime_drop_weights(rt);
    if (lks_runtime_is_dormant(rt))
        return;
    rt->asleep = LKS_ALL_MEMORY;
    rt->state->attempt.stale = true;
    sleep.keep_weights = !rt->lacks_weights;
    GIVE(rt, SLEEP, sleep, &sleep);
}

void lks_runtime_wake(lks_runtime *rt, unsigned memory)
{
    Lks__Wire__Wake wake = LKS__WIRE__WAKE__INIT;

    if (lks_runtime_is_dormant(rt)) {
        rt->asleep = 0;
        rt->state->attempt.deadline = lks_now(); /* which ends the back-off */
        return;
    }
    wake.weights = (memory & LKS_WEIGHT_MEMORY) != 0;
    wake.cache = (memory & LKS_CACHE_MEMORY) != 0;
    GIVE(rt, WAKE, wake, &wake);
    order_of(rt)->wakes = memory;
}

void lks_runtime_join(lks_runtime *rt, Lks__Wire__Join join)
{
    rt->state->attempt.has_trainer = true;
    GIVE(rt, JOIN, join, &join);
}

void lks_runtime_receive_weights(lks_runtime *rt, Lks__Wire__Receive receive)
{
    GIVE(rt, RECEIVE, receive, &receive);
}

void lks_runtime_leave(lks_runtime *rt)
{
    Lks__Wire__Leave leave = LKS__WIRE__LEAVE__INIT;
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;
    lks_order *order = order_of(rt);

    if (!lks_runtime_has_trainer(rt))
        return;
    rt->state->attempt.has_trainer = false;
    /* NCCL itself may hang as it gives up, and then only new workers help. */
    order->deadline = LKS_MIN(order->deadline, lks_now() + rt->state->options.trainer_timeout);
    command.kind_case = LKS__WIRE__COMMAND__KIND_LEAVE;
    command.leave = &leave;
    send_command(rt, &command);
}

/* Taking their reports. */

/* Rank 0 has hashed every tensor, and so knows what each rank should have read. */
static lks_status check_digests(const lks_runtime *rt, lks_error *err)
{
    const lks_order *order = order_of(rt);
    const Lks__Wire__OrderDone *first = order->first->order_done;

    for (int r = 0; r < rt->n_ranks; r++)
        if (first->n_digests != (size_t)rt->n_ranks || order->digests[r] != first->digests[r])
            return lks_fail(err, LKS_EFORMAT,
                            "rank %d on %s read other weights than rank 0 hashed: give every host "
                            "the same files, and do not change them during an update",
                            r, rt->state->attempt.ranks[r].host);
    return LKS_OK;
}

static void take_refusal(lks_runtime *rt, const Lks__Wire__Report *report)
{
    lks_order *order = order_of(rt);

    lks_error_set(&order->refusal, (lks_status)report->order_done->status, "%s",
                  report->order_done->message);
    if (report->rank > 0)
        lks_error_wrap(&order->refusal, "rank %u", report->rank);
    if (waits_for_trainer(order->kind))
        lks_runtime_leave(rt);
}

lks_status lks_runtime_take_order_report(lks_runtime *rt, Lks__Wire__Report **report,
                                         lks_error *err)
{
    lks_order *order = order_of(rt);
    const uint32_t r = (*report)->rank;

    if (!(order->awaited & 1U << r))
        return lks_runtime_refuse_report(*report, err);
    order->awaited &= ~(1U << r);
    order->digests[r] = (*report)->order_done->digest;
    if ((*report)->order_done->status != LKS_OK && order->refusal.status == LKS_OK)
        take_refusal(rt, *report);
    if (r == 0) {
        order->first = *report;
        *report = NULL;
    }
    if (order->awaited || order->refusal.status != LKS_OK)
        return LKS_OK;
    if (order->kind == LKS__WIRE__ORDER__KIND_STAGE)
        order->refusal.status = check_digests(rt, &order->refusal);
    rt->asleep &= ~order->wakes;
    return LKS_OK;
}

lks_status lks_runtime_check_order(const lks_runtime *rt, lks_error *err)
{
    const lks_order *order = order_of(rt);

    if (rt->state->attempt.unsent.status != LKS_OK) {
        *err = rt->state->attempt.unsent;
        return err->status;
    }
    if (order->awaited && lks_now() >= order->deadline)
        return lks_fail(err, LKS_EWORKER, "rank %d took too long over an update, a sleep or waking",
                        __builtin_ctz(order->awaited));
    return LKS_OK;
}
