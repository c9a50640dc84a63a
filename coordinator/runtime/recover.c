/* Describes faults, and decides what to do about each. */
#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "base/host.h"
#include "base/log.h"
#include "coordinator/runtime/state.h"

enum {
    RESTART_WINDOW = 600, /* seconds for which a restart counts against --max-restarts */
    /* Workers on which every request fails are broken, and must not be restarted for ever. */
    RETRY_BUDGET = 4,
    LONGEST_BACKOFF = 16, /* seconds */
};

static const char *const activities[] = {
    [LKS_STAGE_JOINING] = "starting",
    [LKS_STAGE_CONNECTING] = "connecting the ranks",
    [LKS_STAGE_LOADING] = "loading the model",
    [LKS_STAGE_ALLOCATING] = "making the KV cache",
};

static void name_rank(const lks_runtime *rt, int rank, lks_buf *list)
{
    lks_buf_printf(list, "%s" LKS_RANK_NAME, list->size ? ", " : "", rank, (int)rt->ranks[rank].pid,
                   rt->state->attempt.ranks[rank].host);
}

lks_status lks_runtime_check_deadline(const lks_runtime *rt, lks_error *err)
{
    const lks_attempt *a = &rt->state->attempt;
    const char *flag = a->stage == LKS_STAGE_READY ? "--step-timeout" : "--startup-timeout";
    lks_buf late = {0};

    if (a->deadline == 0 || lks_now() < a->deadline)
        return LKS_OK;
    if (!rt->launcher->find_frozen(rt->state->group, err)) {
        for (int r = 0; r < rt->n_ranks; r++)
            if (a->ranks[r].stage == a->stage && a->ranks[r].steps == a->confirmed)
                name_rank(rt, r, &late);
        lks_error_set(err, LKS_EWORKER, "%s did not report", late.data);
        lks_buf_free(&late);
    }
    err->status = LKS_EWORKER;
    return lks_error_wrap(err, "no progress in %d s (%s)", lks_runtime_time_limit(rt), flag);
}

/* How many ranks, itself among them, share this one's checksum. */
static int count_votes(const lks_runtime *rt, int rank, uint64_t step)
{
    const lks_rank_progress *ranks = rt->state->attempt.ranks;
    const size_t at = step % LKS_MAX_IN_FLIGHT;
    int votes = 0;

    for (int r = 0; r < rt->n_ranks; r++)
        votes += ranks[r].checksums[at] == ranks[rank].checksums[at];
    return votes;
}

lks_status lks_runtime_check_agreement(const lks_runtime *rt, uint64_t step, lks_error *err)
{
    lks_buf outvoted = {0};

    if (count_votes(rt, 0, step) == rt->n_ranks)
        return LKS_OK;
    for (int r = 0; r < rt->n_ranks; r++)
        if (2 * count_votes(rt, r, step) <= rt->n_ranks)
            name_rank(rt, r, &outvoted);
    lks_error_set(err, LKS_EWORKER, "the ranks' checksums differ: %s diverged", outvoted.data);
    lks_buf_free(&outvoted);
    return LKS_EWORKER;
}

static void say_when(const lks_runtime *rt, lks_error *err)
{
    const struct lks_runtime_state *s = rt->state;
    const lks_error cause = *err;
    char *when;

    if (s->attempt.stage != LKS_STAGE_READY)
        when = lks_format("while %s", activities[s->attempt.stage]);
    else if (s->attempt.replaying)
        when = lks_format("in the replay up to step %" PRIu64, s->n_made);
    else if (s->n_given < s->n_made)
        when = lks_format("in step %" PRIu64, s->n_given + 1);
    else
        when = lks_format("after step %" PRIu64, s->n_given);
    lks_error_set(err, cause.status, "%s (%s)", cause.message, when);
    free(when);
}

/* Whether new workers could do better. A first start also fails for what the user must put right.
 */
static bool may_pass(const lks_runtime *rt, lks_status status)
{
    if (rt->engine)
        return status != LKS_ECANCELLED && status != LKS_EUNSUPPORTED;
    return status == LKS_EWORKER || (status == LKS_EDEVICE && rt->restarts == 0);
}

/* A fault that recurs in the replay may be one sequence's doing, so later replays run each alone.
 * It takes two faults in a row with the same one to blame it, as the first may be chance. */
static void look_for_culprit(lks_runtime *rt)
{
    lks_history *h = &rt->state->history;
    uint64_t id = 0;
    const bool found = lks_replay_suspect(rt->state->attempt.replay, &id);
    const bool again = found && h->has_suspect && h->suspect == id;

    h->isolate = true;
    h->has_suspect = found && !again;
    h->suspect = id;
    if (!again)
        return;
    lks_warn("failing sequence %" PRIu64 ": the workers failed twice with it alone", id);
    lks_engine_poison(rt->engine, id);
    if (h->failed_without_progress++ < RETRY_BUDGET)
        h->counted.count -= (size_t)h->unexplained;
    h->unexplained = 0;
}

lks_status lks_runtime_restart(lks_runtime *rt, lks_error *err)
{
    lks_history *h = &rt->state->history;

    if (h->paused_at == 0)
        h->paused_at = lks_now();
    rt->restarts++;
    lks_runtime_forget_workers(rt);
    LKS_TRY(rt->launcher->restart(rt->state->group, err));
    return lks_runtime_send_setup(rt, err);
}

/* Those of the present pause stay however old they are, or tries that each fail slowly would go on
 * for ever. */
static void forget_old_restarts(lks_history *h)
{
    const size_t earlier = h->counted.count - (size_t)h->unexplained;
    size_t old = 0;

    while (old < earlier && lks_now() - h->counted.items[old] > RESTART_WINDOW)
        old++;
    if (old == 0)
        return;
    h->counted.count -= old;
    memmove(h->counted.items, h->counted.items + old, h->counted.count * sizeof(double));
}

lks_status lks_runtime_recover(lks_runtime *rt, lks_error *err)
{
    const int most = rt->launcher->only_group ? 0 : rt->state->options.max_restarts;
    lks_history *h = &rt->state->history;

    do {
        if (!may_pass(rt, err->status))
            return err->status;
        say_when(rt, err);
        forget_old_restarts(h);
        if (most == 0)
            return err->status;
        if (h->counted.count == (size_t)most)
            return lks_error_wrap(err, "giving up after %d restart%s (--max-restarts)", most,
                                  most == 1 ? "" : "s");
        LKS_PUSH(&h->counted, lks_now());
        h->unexplained++;
        lks_warn("%s; restarting the workers (%zu of %d)", err->message, h->counted.count, most);
        if (rt->state->attempt.replaying)
            look_for_culprit(rt);
        if (rt->engine && rt->state->attempt.stage != LKS_STAGE_READY &&
            err->status != LKS_EWORKER) {
            /* A host is down, or memory not yet free. Tries in quick succession would all fail. */
            h->backoff = h->backoff ? LKS_MIN(2 * h->backoff, LONGEST_BACKOFF) : 1;
            lks_runtime_back_off(rt, h->backoff);
            break;
        }
    } while (lks_runtime_restart(rt, err) != LKS_OK);
    return LKS_OK;
}

void lks_runtime_end_recovery(lks_runtime *rt)
{
    lks_history *h = &rt->state->history;

    if (rt->state->attempt.replay) {
        const double seconds = lks_now() - h->paused_at;

        rt->paused_seconds += seconds;
        lks_info("the new workers have caught up, after a pause of %.2f s", seconds);
    }
    *h =
        (lks_history){.counted = h->counted, .failed_without_progress = h->failed_without_progress};
}

bool lks_runtime_is_ready(const lks_runtime *rt)
{
    return rt->state->attempt.stage == LKS_STAGE_READY && !rt->state->attempt.replaying;
}
