#include "worker/update/updater.h"

#include "base/mem.h"
#include "worker/update/receiver.h"
#include "worker/update/sleep.h"
#include "worker/update/staging.h"

struct lks_updater {
    lks_rank *rank;
    lks_host_copy copy; /* of the target's weights: the next ones, or those that sleep */
    lks_staging *staging;
    lks_sleeper sleeper;
    lks_receiver receiver;

    bool busy;
    lks_error refusal; /* LKS_OK if the order was carried out */
    Lks__Wire__OrderDone done;
};

lks_status lks_updater_create(lks_rank *rank, const Lks__Wire__Setup *setup, lks_patience listen,
                              lks_updater **out, lks_error *err)
{
    lks_updater *u = lks_alloc(1, sizeof *u);

    u->rank = rank;
    u->sleeper = (lks_sleeper){.rank = rank, .target_copy = &u->copy};
    lks_receiver_init(&u->receiver, rank->context, setup, listen);
    u->staging = lks_staging_create(rank, &u->copy);

    const lks_status rc = lks_host_copy_fit(&u->copy, &rank->target, err);

    *out = rc == LKS_OK ? u : NULL;
    if (rc != LKS_OK)
        lks_updater_destroy(u);
    return rc;
}

void lks_updater_destroy(lks_updater *u)
{
    if (!u)
        return;
    lks_staging_destroy(u->staging);
    lks_receiver_leave(&u->receiver);
    lks_sleeper_free(&u->sleeper);
    lks_host_copy_free(&u->copy, u->rank->context->dev);
    free(u);
}

static lks_status carry_out(lks_updater *u, const Lks__Wire__Order *order, lks_error *err)
{
    switch (order->kind_case) {
    case LKS__WIRE__ORDER__KIND_STAGE:
        return lks_staging_start(u->staging, order->stage, u->receiver.path,
                                 lks_rank_shard_room(u->rank, lks_sleeper_cache_bytes(&u->sleeper)),
                                 err);
    case LKS__WIRE__ORDER__KIND_SLEEP:
        return lks_sleeper_sleep(&u->sleeper, order->sleep->keep_weights, err);
    case LKS__WIRE__ORDER__KIND_WAKE:
        return lks_sleeper_wake(&u->sleeper, order->wake, err);
    case LKS__WIRE__ORDER__KIND_JOIN:
        return lks_receiver_join(&u->receiver, order->join, err);
    case LKS__WIRE__ORDER__KIND_RECEIVE:
        return lks_receiver_receive(&u->receiver, order->receive, err);
    default:
        return lks_fail(err, LKS_ESTATE, "there is no order of kind %d", (int)order->kind_case);
    }
}

lks_status lks_updater_obey(lks_updater *u, const Lks__Wire__Order *order, lks_error *err)
{
    if (u->busy)
        return lks_fail(err, LKS_ESTATE, "the coordinator sent a second order out of turn");
    u->busy = true;
    u->refusal.status = LKS_OK;
    lks__wire__order_done__init(&u->done);
    if (order->kind_case == LKS__WIRE__ORDER__KIND_COMMIT) {
        lks_receiver_forget(&u->receiver);
        LKS_TRY(lks_staging_commit(u->staging, err));
    } else {
        u->refusal.status = carry_out(u, order, &u->refusal);
    }
    return lks_rank_check(u->rank, err);
}

bool lks_updater_is_busy(const lks_updater *u)
{
    return u->busy;
}

Lks__Wire__OrderDone *lks_updater_collect(lks_updater *u)
{
    if (!u->busy || !lks_staging_collect(u->staging, &u->done, &u->refusal))
        return NULL;
    u->busy = false;
    u->done.status = u->refusal.status;
    if (u->refusal.status != LKS_OK)
        u->done.message = u->refusal.message;
    return &u->done;
}

void lks_updater_leave(lks_updater *u)
{
    lks_receiver_leave(&u->receiver);
}
