/* Moves steps out, and their reports back. */
#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "coordinator/runtime/state.h"

/* Waiting. */

static bool add_to_epoll(int epoll, int fd)
{
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

lks_status lks_runtime_open_events(lks_runtime *rt, lks_error *err)
{
    struct lks_runtime_state *s = rt->state;

    s->events = epoll_create1(EPOLL_CLOEXEC);
    s->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (!add_to_epoll(s->events, rt->launcher->fd(s->group)) || !add_to_epoll(s->events, s->timer))
        return lks_fail(err, LKS_EIO, "cannot watch the workers: %s", strerror(errno));
    return LKS_OK;
}

int lks_runtime_fd(const lks_runtime *rt)
{
    return rt->state->events;
}

void lks_runtime_reset_deadline(lks_runtime *rt)
{
    lks_attempt *a = &rt->state->attempt;
    const bool idle = a->stage == LKS_STAGE_READY && a->confirmed == a->sent;
    const int limit = idle ? 0 : lks_runtime_time_limit(rt);

    a->deadline = limit ? lks_now() + limit : 0;
}

/* The timer may go off early, which spares a system call for each step. */
static void arm_timer(struct lks_runtime_state *s)
{
    const time_t due = s->attempt.deadline > 0 ? (time_t)s->attempt.deadline + 1 : 0;
    const bool spent = s->armed > 0 && (double)s->armed <= lks_now();
    const bool too_late = due > 0 && (s->armed == 0 || s->armed > due);

    if (!spent && !too_late)
        return;
    timerfd_settime(s->timer, TFD_TIMER_ABSTIME, &(struct itimerspec){.it_value.tv_sec = due},
                    NULL);
    s->armed = due;
}

static int cut_to_deadline(const lks_attempt *a, int timeout_ms)
{
    if (a->deadline == 0 || timeout_ms == 0)
        return timeout_ms;

    const double left = LKS_MAX(1e3 * (a->deadline - lks_now()) + 1, 0);

    return (int)LKS_MIN(left, timeout_ms < 0 ? INT32_MAX : timeout_ms);
}

void lks_runtime_back_off(lks_runtime *rt, int seconds)
{
    struct lks_runtime_state *s = rt->state;

    /* A failed group's descriptor stays readable. */
    epoll_ctl(s->events, EPOLL_CTL_DEL, rt->launcher->fd(s->group), NULL);
    lks_runtime_forget_workers(rt);
    s->attempt.backing_off = true;
    s->attempt.deadline = lks_now() + seconds;
}

static lks_status go_on_resting(lks_runtime *rt, int wake_fd, int timeout_ms, lks_error *err)
{
    struct lks_runtime_state *s = rt->state;
    struct pollfd wake = {wake_fd, POLLIN, 0};
    const bool signalled = poll(&wake, 1, cut_to_deadline(&s->attempt, timeout_ms)) < 0;

    /* A signal ends the back-off, so that the launcher can say whether to stop. */
    if (!signalled && lks_now() < s->attempt.deadline)
        return LKS_OK;
    add_to_epoll(s->events, rt->launcher->fd(s->group));
    return lks_runtime_restart(rt, err);
}

/* Sending. */

static lks_status send_step(lks_runtime *rt, Lks__Wire__Step step, lks_error *err)
{
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;
    lks_attempt *a = &rt->state->attempt;

    /* Each engine counts from 1, and so does each group. */
    step.number = ++a->sent;
    if (a->deadline == 0)
        lks_runtime_reset_deadline(rt);
    command.kind_case = LKS__WIRE__COMMAND__KIND_STEP;
    command.step = &step;
    return lks_runtime_command(rt, &command, err);
}

lks_status lks_runtime_replay(lks_runtime *rt, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;
    const Lks__Wire__Step *step;

    while ((step = lks_replay_next(a->replay)))
        LKS_TRY(send_step(rt, *step, err));
    if (lks_replay_finished(a->replay)) {
        a->replaying = false;
        lks_runtime_end_recovery(rt);
    }
    return LKS_OK;
}

lks_status lks_runtime_send(lks_runtime *rt, const Lks__Wire__Step *step, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;
    Lks__Wire__Step copy = *step;
    size_t tokens = 0;

    rt->state->n_made++;
    copy.profile = step->profile || rt->profile;
    for (size_t i = 0; i < step->n_run_tokens; i++)
        tokens += step->run_tokens[i];
    rt->totals.most_runs = LKS_MAX(rt->totals.most_runs, step->n_run_slots);
    rt->totals.most_tokens = LKS_MAX(rt->totals.most_tokens, tokens);

    /* Until the workers are ready it goes nowhere: their replay will find it in the engine. */
    if (a->replaying)
        lks_replay_defer(a->replay, &copy);
    else if (a->stage == LKS_STAGE_READY && send_step(rt, copy, err) != LKS_OK)
        return lks_runtime_recover(rt, err);
    return LKS_OK;
}

/* Receiving. */

static void drop_report(Lks__Wire__Report **report)
{
    if (*report)
        lks__wire__report__free_unpacked(*report, NULL);
    *report = NULL;
}

static bool all_have_reported(const lks_runtime *rt, uint64_t step)
{
    for (int r = 0; r < rt->n_ranks; r++)
        if (rt->state->attempt.ranks[r].steps < step)
            return false;
    return true;
}

/* A step counts once every rank has reported it, and all agree. */
static lks_status confirm_step(lks_runtime *rt, Lks__Wire__StepDone **done, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;

    LKS_TRY(lks_runtime_check_agreement(rt, a->confirmed + 1, err));

    Lks__Wire__StepDone *step = a->reports[++a->confirmed % LKS_MAX_IN_FLIGHT]->step_done;

    lks_runtime_reset_deadline(rt);
    if (step->n_tokens > 0)
        rt->state->history.failed_without_progress = 0;
    if (a->replaying) {
        LKS_TRY(lks_replay_take(a->replay, step, &step, err));
        LKS_TRY(lks_runtime_replay(rt, err));
    }
    *done = step;
    return LKS_OK;
}

/* May keep *report, and then leaves it NULL. */
static lks_status take_report(lks_runtime *rt, Lks__Wire__Report **report,
                              Lks__Wire__StepDone **done, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;
    const uint32_t r = (*report)->rank;

    if (a->stage != LKS_STAGE_READY)
        return lks_runtime_take_start_report(rt, *report, err);
    if ((*report)->kind_case != LKS__WIRE__REPORT__KIND_STEP_DONE || a->ranks[r].steps == a->sent)
        return lks_runtime_refuse_report(*report, err);

    const size_t at = ++a->ranks[r].steps % LKS_MAX_IN_FLIGHT;

    rt->ranks[r].steps++;
    a->ranks[r].checksums[at] = (*report)->step_done->checksum;
    if (r == 0) {
        drop_report(&a->reports[at]);
        a->reports[at] = *report;
        *report = NULL;
    }
    return all_have_reported(rt, a->confirmed + 1) ? confirm_step(rt, done, err) : LKS_OK;
}

/* Takes reports until one completes a step of the engine's or makes the workers ready, or none
 * comes.
 */
static lks_status take_reports(lks_runtime *rt, int wake_fd, int timeout_ms,
                               Lks__Wire__StepDone **done, lks_error *err)
{
    struct lks_runtime_state *s = rt->state;
    const bool was_ready = lks_runtime_is_ready(rt);

    if (s->attempt.backing_off)
        LKS_TRY(go_on_resting(rt, wake_fd, timeout_ms, err));
    while (!*done && !s->attempt.backing_off) {
        Lks__Wire__Report *report;

        if (!was_ready && lks_runtime_is_ready(rt))
            timeout_ms = 0;
        LKS_TRY(rt->launcher->receive(s->group, wake_fd, cut_to_deadline(&s->attempt, timeout_ms),
                                      &report, err));
        if (!report)
            return lks_runtime_check_deadline(rt, err);

        const lks_status rc = take_report(rt, &report, done, err);

        drop_report(&report);
        LKS_TRY(rc);
    }
    return LKS_OK;
}

lks_status lks_runtime_receive(lks_runtime *rt, int wake_fd, int timeout_ms,
                               const Lks__Wire__StepDone **done, lks_error *err)
{
    Lks__Wire__StepDone *step = NULL;

    *done = NULL;
    while (take_reports(rt, wake_fd, timeout_ms, &step, err) != LKS_OK)
        LKS_TRY(lks_runtime_recover(rt, err));
    arm_timer(rt->state);
    if (!step)
        return LKS_OK;
    step->number = ++rt->state->n_given;
    rt->totals.steps++;
    rt->totals.graph_steps += step->graph != 0;
    rt->totals.device_seconds += step->device_seconds;
    if (rt->observer)
        rt->observer(rt->observer_context, step);
    *done = step;
    return LKS_OK;
}

int lks_runtime_take_signals(lks_runtime *rt)
{
    return rt->launcher->take_signals(rt->state->group);
}

/* Between runs. */

lks_status lks_runtime_settle(lks_runtime *rt, lks_error *err)
{
    const lks_step_totals totals = rt->totals;
    lks_step_observer *observer = rt->observer;
    const Lks__Wire__StepDone *lost;
    lks_status rc = LKS_OK;

    assert(rt->state->options.max_restarts == 0);
    rt->observer = NULL;
    while (rc == LKS_OK && (rt->state->n_given < rt->state->n_made || !lks_runtime_is_ready(rt)))
        rc = lks_runtime_receive(rt, -1, LKS_WAIT_FOREVER, &lost, err);
    rt->observer = observer;
    rt->totals = totals;
    return rc;
}

lks_status lks_runtime_reset(lks_runtime *rt, const lks_engine_config *config, lks_error *err)
{
    const lks_engine_config *most = &rt->capacity;

    assert(config->page_size == most->page_size && config->n_pages <= most->n_pages);
    assert(config->max_seqs <= most->max_seqs && config->max_step_tokens <= most->max_step_tokens);
    assert(config->max_model_len <= most->max_model_len);
    LKS_TRY(lks_runtime_settle(rt, err));
    lks_engine_destroy(rt->engine);
    rt->state->n_made = rt->state->n_given = 0;
    rt->totals = (lks_step_totals){0};
    return lks_engine_create(config, &rt->engine, err);
}

lks_status lks_runtime_measure(lks_runtime *rt, double *bytes_per_second, lks_error *err)
{
    Lks__Wire__Measure measure = LKS__WIRE__MEASURE__INIT;
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;
    lks_status rc = LKS_OK;

    *bytes_per_second = 0;
    command.kind_case = LKS__WIRE__COMMAND__KIND_MEASURE;
    command.measure = &measure;
    LKS_TRY(lks_runtime_settle(rt, err));
    LKS_TRY(lks_runtime_command(rt, &command, err));
    for (int measured = 0; rc == LKS_OK && measured < rt->n_ranks;) {
        Lks__Wire__Report *report;

        LKS_TRY(rt->launcher->receive(rt->state->group, -1, LKS_WAIT_FOREVER, &report, err));
        if (!report)
            continue;
        if (report->kind_case == LKS__WIRE__REPORT__KIND_MEASURED)
            *bytes_per_second += report->measured->bytes_per_second;
        else
            rc = lks_runtime_refuse_report(report, err);
        drop_report(&report);
        measured++;
    }
    return rc;
}

/* Ending. */

void lks_runtime_forget_workers(lks_runtime *rt)
{
    lks_attempt *a = &rt->state->attempt;

    for (size_t i = 0; i < LKS_COUNT(a->reports); i++)
        drop_report(&a->reports[i]);
    lks_replay_destroy(a->replay);
    *a = (lks_attempt){0};
}

void lks_runtime_stop(lks_runtime *rt)
{
    if (!rt)
        return;
    rt->launcher->stop(rt->state->group);
    lks_runtime_forget_workers(rt);
    lks_engine_destroy(rt->engine);
    if (rt->state->events >= 0)
        close(rt->state->events);
    if (rt->state->timer >= 0)
        close(rt->state->timer);
    free(rt->state->history.counted.items);
    free(rt->state);
    free(rt);
}
