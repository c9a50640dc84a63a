#include "coordinator/runtime/recover.h"

#include <inttypes.h>
#include <poll.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/runtime/faults.h"
#include "coordinator/runtime/start.h"
#include "coordinator/runtime/steps.h"
#include "coordinator/runtime/waiting.h"

enum {
    RESTART_WINDOW = 600, /* seconds for which a restart counts against --max-restarts */
    /* Workers on which every request fails are broken, and must not be restarted for ever. */
    RETRY_BUDGET = 4,
    LONGEST_BACKOFF = 16, /* seconds */
    UNTIL_WOKEN = 1 << 30,
};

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

/* Leaves the failed workers alone for a while. */
static void back_off(lks_runtime *rt, int seconds)
{
    struct lks_runtime_state *s = rt->state;

    /* A failed group's descriptor stays readable. */
    lks_runtime_ignore_group(rt);
    lks_runtime_forget_workers(rt);
    s->attempt.backing_off = true;
    s->attempt.deadline = lks_now() + seconds;
}

lks_status lks_runtime_go_on_backing_off(lks_runtime *rt, int wake_fd, int timeout_ms,
                                         lks_error *err)
{
    struct lks_runtime_state *s = rt->state;
    struct pollfd wake = {wake_fd, POLLIN, 0};
    const bool signalled = poll(&wake, 1, lks_runtime_cut_to_deadline(&s->attempt, timeout_ms)) < 0;

    /* A signal ends the back-off, so that the launcher can say whether to stop. */
    if (!signalled && lks_now() < s->attempt.deadline)
        return LKS_OK;
    lks_runtime_watch_group(rt);
    return lks_runtime_restart(rt, err);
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
        lks_runtime_say_when(rt, err);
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
        if (rt->asleep) { /* See lks_runtime_is_dormant. */
            rt->asleep = LKS_ALL_MEMORY;
            back_off(rt, UNTIL_WOKEN);
            break;
        }
        if (rt->engine && rt->state->attempt.stage != LKS_STAGE_READY &&
            err->status != LKS_EWORKER) {
            /* A host is down, or memory not yet free. Tries in quick succession would all fail. */
            h->backoff = h->backoff ? LKS_MIN(2 * h->backoff, LONGEST_BACKOFF) : 1;
            back_off(rt, h->backoff);
            break;
        }
    } while (lks_runtime_restart(rt, err) != LKS_OK);
    return LKS_OK;
}
