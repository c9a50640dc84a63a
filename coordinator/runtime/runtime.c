/* The owner's calls. It hands each report to start.c or steps.c, and each fault to recover.c. */
#include <assert.h>
#include <string.h>
#include <unistd.h>

#include "coordinator/runtime/faults.h"
#include "coordinator/runtime/limits.h"
#include "coordinator/runtime/orders.h"
#include "coordinator/runtime/recover.h"
#include "coordinator/runtime/start.h"
#include "coordinator/runtime/steps.h"
#include "coordinator/runtime/waiting.h"
#include "model/successor.h"

/* Starting and stopping. */

static lks_status start(lks_runtime *rt, const lks_options *options, lks_model_files *model,
                        lks_error *err)
{
    const lks_launcher *launcher = rt->launcher;
    const Lks__Wire__StepDone *none;

    LKS_TRY(lks_limits_choose(options, model, launcher->cuda, &rt->capacity, err));
    if (options->weight_updates)
        LKS_TRY(lks_config_identity(model->dir, options->hf_overrides, &rt->state->config_identity,
                                    err));
    LKS_TRY(launcher->start(launcher->context, rt->n_ranks, &rt->state->group, err));
    LKS_TRY(lks_runtime_open_events(rt, err));
    LKS_TRY(lks_model_files_load_tokenizer(model, err));
    rt->capacity.vocab = model->vocab;
    rt->capacity.n_eos = model->n_eos;
    memcpy(rt->capacity.eos, model->eos, sizeof model->eos);
    LKS_TRY(lks_runtime_send_setup(rt, err));
    while (!lks_runtime_is_ready(rt))
        LKS_TRY(lks_runtime_receive(rt, -1, LKS_WAIT_FOREVER, &none, err));
    lks_runtime_set_fingerprint(rt);
    return lks_engine_create(&rt->capacity, &rt->engine, err);
}

lks_status lks_runtime_start(const lks_options *options, lks_model_files *model,
                             const lks_launcher *launcher, lks_runtime **out, lks_error *err)
{
    lks_runtime *rt = lks_alloc(1, sizeof *rt);

    rt->state = lks_alloc(1, sizeof *rt->state);
    rt->state->options = *options;
    rt->state->events = rt->state->timer = -1;
    rt->model = model;
    rt->launcher = launcher;
    strcpy(rt->weight_version, "default");
    rt->n_ranks = options->tensor_parallel_size;

    const lks_status rc = start(rt, options, model, err);

    *out = rc == LKS_OK ? rt : NULL;
    if (rc != LKS_OK)
        lks_runtime_stop(rt);
    return rc;
}

void lks_runtime_stop(lks_runtime *rt)
{
    if (!rt)
        return;
    rt->launcher->stop(rt->state->group);
    lks_runtime_forget_workers(rt);
    lks_runtime_forget_source(rt);
    free(rt->state->staged_dir);
    lks_masker_destroy(rt->state->masker);
    lks_engine_destroy(rt->engine);
    if (rt->state->events >= 0)
        close(rt->state->events);
    if (rt->state->timer >= 0)
        close(rt->state->timer);
    free(rt->state->history.counted.items);
    free(rt->state);
    free(rt);
}

/* Steps. */

bool lks_runtime_is_ready(const lks_runtime *rt)
{
    return rt->state->attempt.stage == LKS_STAGE_READY && !rt->state->attempt.replaying;
}

lks_status lks_runtime_send(lks_runtime *rt, const Lks__Wire__Step *step, lks_error *err)
{
    lks_attempt *a = &rt->state->attempt;
    Lks__Wire__Step copy = *step;
    size_t tokens = 0;

    rt->state->n_made++;
    copy.profile = step->profile || rt->profile;
    copy.reduce_path = rt->reduce_path;
    for (size_t i = 0; i < step->n_run_tokens; i++)
        tokens += step->run_tokens[i];
    rt->totals.most_runs = LKS_MAX(rt->totals.most_runs, step->n_run_slots);
    rt->totals.most_tokens = LKS_MAX(rt->totals.most_tokens, tokens);

    /* Until the workers are ready it goes nowhere: their replay will find it in the engine. */
    if (a->stage != LKS_STAGE_READY || a->stale)
        return LKS_OK;
    if (a->replaying)
        lks_replay_defer(a->replay, &copy);
    else if (lks_runtime_is_held(rt) || a->n_withheld > 0)
        lks_runtime_withhold(rt, &copy);
    else if (lks_runtime_send_step(rt, copy, err) != LKS_OK)
        return lks_runtime_recover(rt, err);
    return LKS_OK;
}

static lks_status take_report(lks_runtime *rt, Lks__Wire__Report **report,
                              Lks__Wire__StepDone **done, lks_error *err)
{
    if (rt->state->attempt.stage != LKS_STAGE_READY)
        return lks_runtime_take_start_report(rt, *report, err);
    if ((*report)->kind_case == LKS__WIRE__REPORT__KIND_ORDER_DONE)
        return lks_runtime_take_order_report(rt, report, err);
    return lks_runtime_take_step_report(rt, report, done, err);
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
        LKS_TRY(lks_runtime_go_on_backing_off(rt, wake_fd, timeout_ms, err));
    LKS_TRY(lks_runtime_go_on(rt, err));
    LKS_TRY(lks_runtime_send_masks(rt, err));
    while (!*done && !s->attempt.backing_off) {
        Lks__Wire__Report *report;

        if (!was_ready && lks_runtime_is_ready(rt))
            timeout_ms = 0;
        LKS_TRY(rt->launcher->receive(
            s->group, wake_fd, lks_runtime_cut_to_deadline(&s->attempt, timeout_ms), &report, err));
        if (!report) {
            LKS_TRY(lks_runtime_check_order(rt, err));
            return lks_runtime_check_deadline(rt, err);
        }

        const lks_status rc = take_report(rt, &report, done, err);

        lks_drop_report(&report);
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
    lks_runtime_arm_timer(rt->state);
    if (!step)
        return LKS_OK;
    step->number = ++rt->state->n_given;
    rt->totals.steps++;
    rt->totals.graph_steps += step->graph != 0;
    if (step->reduce_path < LKS_REDUCE_PATHS)
        rt->totals.path_steps[step->reduce_path]++;
    rt->totals.device_seconds += step->device_seconds;
    if (rt->observer)
        rt->observer(rt->observer_context, step);
    *done = step;
    return LKS_OK;
}

int lks_runtime_fd(const lks_runtime *rt)
{
    return rt->state->events;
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
    lks_masker_destroy(rt->state->masker);
    rt->state->masker = NULL;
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
        lks_drop_report(&report);
        measured++;
    }
    return rc;
}
