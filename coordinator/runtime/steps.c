#include "coordinator/runtime/steps.h"

#include <assert.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/engine/replay/script.h"
#include "coordinator/runtime/faults.h"
#include "coordinator/runtime/waiting.h"

lks_status lks_runtime_send_masks(lks_runtime *rt, lks_error *err)
{
    struct lks_runtime_state *s = rt->state;
    const uint64_t due = s->attempt.masks_due;
    Lks__Wire__Masks none = LKS__WIRE__MASKS__INIT;
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;

    if (due == 0 || due > s->n_given + 1)
        return LKS_OK;
    if (!s->masker)
        s->masker = lks_masker_create(rt->engine);
    s->attempt.masks_due = 0;
    command.kind_case = LKS__WIRE__COMMAND__KIND_MASKS;
    /* The engine stays behind only while the runtime settles, and then no result counts. */
    command.masks = due == lks_engine_oldest_step(rt->engine) ? lks_masker_make(s->masker) : &none;
    return lks_runtime_command(rt, &command, err);
}

lks_status lks_runtime_send_step(lks_runtime *rt, Lks__Wire__Step step, lks_error *err)
{
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;
    lks_attempt *a = &rt->state->attempt;

    LKS_TRY(lks_runtime_send_masks(rt, err));
    assert(a->masks_due == 0);
    a->masks_due = step.n_run_masks > 0 ? step.number : 0;
    /* Each engine counts from 1, and so does each group. */
    step.number = ++a->sent;
    if (a->deadline == 0)
        lks_runtime_reset_deadline(rt);
    command.kind_case = LKS__WIRE__COMMAND__KIND_STEP;
    command.step = &step;
    LKS_TRY(lks_runtime_command(rt, &command, err));
    return lks_runtime_send_masks(rt, err);
}

static void end_pause(lks_runtime *rt)
{
    lks_history *h = &rt->state->history;

    if (rt->engine && h->paused_at > 0) {
        const double seconds = lks_now() - h->paused_at;

        rt->paused_seconds += seconds;
        lks_info("the new workers have caught up, after a pause of %.2f s", seconds);
    }
    *h =
        (lks_history){.counted = h->counted, .failed_without_progress = h->failed_without_progress};
}

/* Sends the steps that the replay has ready. */
static lks_status continue_replay(lks_runtime *rt, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;
    const Lks__Wire__Step *step;

    while ((step = lks_replay_next(a->replay)))
        LKS_TRY(lks_runtime_send_step(rt, *step, err));
    if (lks_replay_finished(a->replay)) {
        a->replaying = false;
        end_pause(rt);
    }
    return LKS_OK;
}

void lks_runtime_withhold(lks_runtime *rt, const Lks__Wire__Step *step)
{
    lks_attempt *a = &rt->state->attempt;

    assert(a->n_withheld < LKS_MAX_IN_FLIGHT);
    lks_script_pack(step, &a->withheld[a->n_withheld++]);
}

static void drop_withheld(lks_attempt *a)
{
    while (a->n_withheld > 0)
        lks_buf_free(&a->withheld[--a->n_withheld]);
}

static lks_status send_withheld(lks_runtime *rt, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;
    lks_status rc = LKS_OK;

    for (int i = 0; i < a->n_withheld && rc == LKS_OK; i++) {
        Lks__Wire__Step *step =
            lks__wire__step__unpack(NULL, a->withheld[i].size, (uint8_t *)a->withheld[i].data);

        rc = lks_runtime_send_step(rt, *step, err);
        lks__wire__step__free_unpacked(step, NULL);
    }
    drop_withheld(a);
    return rc;
}

lks_status lks_runtime_go_on(lks_runtime *rt, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;

    if (lks_runtime_is_held(rt))
        return LKS_OK;
    if (!a->stale)
        return send_withheld(rt, err);
    drop_withheld(a); /* The replay finds them in the engine. */
    lks_replay_destroy(a->replay);
    a->replay = lks_replay_create(rt->engine, rt->state->history.isolate);
    a->replaying = true;
    a->stale = false;
    return continue_replay(rt, err);
}

lks_status lks_runtime_catch_up(lks_runtime *rt, lks_error *err)
{
    if (!rt->engine) {
        end_pause(rt);
        return LKS_OK;
    }
    rt->state->attempt.stale = true;
    return lks_runtime_go_on(rt, err);
}

void lks_drop_report(Lks__Wire__Report **report)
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
        LKS_TRY(continue_replay(rt, err));
    }
    *done = step;
    return LKS_OK;
}

lks_status lks_runtime_take_step_report(lks_runtime *rt, Lks__Wire__Report **report,
                                        Lks__Wire__StepDone **done, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;
    const uint32_t r = (*report)->rank;

    if ((*report)->kind_case != LKS__WIRE__REPORT__KIND_STEP_DONE || a->ranks[r].steps == a->sent)
        return lks_runtime_refuse_report(*report, err);

    const size_t at = ++a->ranks[r].steps % LKS_MAX_IN_FLIGHT;

    rt->ranks[r].steps++;
    a->ranks[r].checksums[at] = (*report)->step_done->checksum;
    if (r == 0) {
        lks_drop_report(&a->reports[at]);
        a->reports[at] = *report;
        *report = NULL;
    }
    return all_have_reported(rt, a->confirmed + 1) ? confirm_step(rt, done, err) : LKS_OK;
}

void lks_runtime_forget_workers(lks_runtime *rt)
{
    lks_attempt *a = &rt->state->attempt;

    for (size_t i = 0; i < LKS_COUNT(a->reports); i++)
        lks_drop_report(&a->reports[i]);
    lks_drop_report(&a->order.first);
    drop_withheld(a);
    lks_replay_destroy(a->replay);
    *a = (lks_attempt){0};
    rt->lacks_weights = rt->state->source.gone;
}

void lks_runtime_forget_source(lks_runtime *rt)
{
    lks_drop_report(&rt->state->source.staged);
    free(rt->state->source.dir);
    rt->state->source = (lks_weight_source){0};
}
