#include "coordinator/runtime/waiting.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/clock.h"
#include "coordinator/runtime/limits.h"

static bool add_to_epoll(int epoll, int fd)
{
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

bool lks_runtime_watch_group(lks_runtime *rt)
{
    return add_to_epoll(rt->state->events, rt->launcher->fd(rt->state->group));
}

void lks_runtime_ignore_group(lks_runtime *rt)
{
    epoll_ctl(rt->state->events, EPOLL_CTL_DEL, rt->launcher->fd(rt->state->group), NULL);
}

lks_status lks_runtime_open_events(lks_runtime *rt, lks_error *err)
{
    struct lks_runtime_state *s = rt->state;

    s->events = epoll_create1(EPOLL_CLOEXEC);
    s->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (!lks_runtime_watch_group(rt) || !add_to_epoll(s->events, s->timer))
        return lks_fail(err, LKS_EIO, "cannot watch the workers: %s", strerror(errno));
    return LKS_OK;
}

int lks_runtime_time_limit(const lks_runtime *rt)
{
    const lks_timeouts timeouts = lks_limits_timeouts(&rt->state->options, rt->launcher->cuda);

    switch (rt->state->attempt.stage) {
    case LKS_STAGE_JOINING:
        return 0; /* The launcher knows how long to wait for its processes. */
    case LKS_STAGE_CONNECTING:
        return timeouts.connect;
    case LKS_STAGE_READY:
        return timeouts.step;
    default:
        return timeouts.load;
    }
}

void lks_runtime_reset_deadline(lks_runtime *rt)
{
    lks_attempt *a = &rt->state->attempt;
    const bool idle = a->stage == LKS_STAGE_READY && a->confirmed == a->sent;
    const int limit = idle ? 0 : lks_runtime_time_limit(rt);

    a->deadline = limit ? lks_now() + limit : 0;
}

/* Of a stage, a step or an order, whichever is first; 0 if there is none. */
static double next_deadline(const lks_attempt *a)
{
    const double order = a->order.awaited ? a->order.deadline : 0;

    return order > 0 && a->deadline > 0 ? LKS_MIN(order, a->deadline) : order + a->deadline;
}

/* The timer may go off early, which spares a system call for each step. */
void lks_runtime_arm_timer(struct lks_runtime_state *s)
{
    const double deadline = next_deadline(&s->attempt);
    const time_t due = deadline > 0 ? (time_t)deadline + 1 : 0;
    const bool spent = s->armed > 0 && (double)s->armed <= lks_now();
    const bool too_late = due > 0 && (s->armed == 0 || s->armed > due);

    if (!spent && !too_late)
        return;
    timerfd_settime(s->timer, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value.tv_sec = due},
                    NULL);
    s->armed = due;
}

int lks_runtime_cut_to_deadline(const lks_attempt *a, int timeout_ms)
{
    if (a->deadline == 0 || timeout_ms == 0)
        return timeout_ms;

    const double left = LKS_MAX(1e3 * (a->deadline - lks_now()) + 1, 0);

    return (int)LKS_MIN(left, timeout_ms < 0 ? INT32_MAX : timeout_ms);
}
