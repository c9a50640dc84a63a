#include "worker/step/pipeline.h"

#include <assert.h>
#include <inttypes.h>

#include "worker/model/stand_in.h"
#include "worker/model/states.h"
#include "worker/step/masks.h"
#include "worker/step/results.h"
#include "worker/step/routes.h"
#include "worker/step/upload.h"
#include "worker/step/validator.h"

typedef struct {
    int32_t *staging; /* pinned, as are the next four */
    int32_t *masks;
    lks_sampled_token *sampled;
    lks_top_token *tops;
    int32_t *inputs; /* the step's tokens and each group's KV slots, for the checksum */
    uint32_t *round_slots;
    lks_event *start, *end;
    lks_profile profile;
    lks_routes routes;
    uint64_t number;
    lks_shape shape;
    int rounds, drafts;
    bool graph, has_tops;
    lks_reduce_path reduce_path;
} flight;

struct lks_pipeline {
    const lks_rank *rank;
    lks_device *dev;
    lks_validator *validator;
    lks_waiter *waiter;
    flight flights[LKS_MAX_IN_FLIGHT];
    uint64_t submitted, collected;
    Lks__Wire__StepDone done;
    lks_stand_in stand_in;

    /* The step after the submitted ones, if held.masked: its sampling waits for Masks. */
    lks_pass held;
    lks_masked_slots held_slots;
};

static size_t count_inputs(const lks_setup *setup, int rows)
{
    return (size_t)(1 + setup->page_tables) * rows;
}

lks_status lks_pipeline_create(const lks_rank *rank, lks_pipeline **out, lks_error *err)
{
    const lks_setup *setup = &rank->target.setup;
    lks_pipeline *p = lks_alloc(1, sizeof *p);
    lks_device *dev = rank->context->dev;

    p->rank = rank;
    p->dev = dev;
    p->validator = lks_validator_create(setup, rank->target.kv_pool.pages);
    lks_results_create(&p->done, setup->max_rows, setup->max_top);

    lks_status rc = lks_waiter_create(dev, &p->waiter, err);
    for (flight *f = p->flights; f < p->flights + LKS_MAX_IN_FLIGHT; f++) {
        f->staging = dev->k->alloc_host(dev, lks_upload_words(setup) * sizeof *f->staging);
        f->masks = dev->k->alloc_host(dev, lks_masks_words(setup) * sizeof *f->masks);
        f->sampled = dev->k->alloc_host(dev, setup->max_rows * sizeof *f->sampled);
        f->tops =
            dev->k->alloc_host(dev, (size_t)setup->max_rows * setup->max_top * sizeof *f->tops);
        f->inputs =
            dev->k->alloc_host(dev, count_inputs(setup, setup->max_rows) * sizeof *f->inputs);
        f->round_slots = lks_alloc(setup->max_rounds + 1, sizeof *f->round_slots);
        f->start = dev->k->event_create(dev);
        f->end = dev->k->event_create(dev);
        if (!f->staging || !f->masks || !f->sampled || !f->tops || !f->inputs)
            rc = lks_fail(err, LKS_EFULL, "cannot pin host memory for the steps");
        if (rc == LKS_OK && rank->context->host->rank == 0)
            rc = lks_routes_create(&rank->target, &f->routes, err);
    }
    if (rc == LKS_OK)
        rc = dev->k->check(dev, err);
    *out = rc == LKS_OK ? p : NULL;
    if (rc != LKS_OK)
        lks_pipeline_destroy(p);
    return rc;
}

void lks_pipeline_destroy(lks_pipeline *pipeline)
{
    if (!pipeline)
        return;

    lks_device *dev = pipeline->dev;
    lks_waiter_destroy(pipeline->waiter);
    for (flight *f = pipeline->flights; f < pipeline->flights + LKS_MAX_IN_FLIGHT; f++) {
        lks_profile_free(&f->profile, dev);
        lks_routes_free(&f->routes, dev);
        dev->k->event_destroy(dev, f->start);
        dev->k->event_destroy(dev, f->end);
        dev->k->free_host(dev, f->staging);
        dev->k->free_host(dev, f->masks);
        dev->k->free_host(dev, f->sampled);
        dev->k->free_host(dev, f->tops);
        dev->k->free_host(dev, f->inputs);
        free(f->round_slots);
    }
    free(pipeline->held_slots.items);
    lks_results_free(&pipeline->done);
    lks_validator_destroy(pipeline->validator);
    free(pipeline);
}

int lks_pipeline_in_flight(const lks_pipeline *pipeline)
{
    return (int)(pipeline->submitted - pipeline->collected);
}

int lks_pipeline_fd(const lks_pipeline *pipeline)
{
    return lks_waiter_fd(pipeline->waiter);
}

static void queue_results(const lks_rank *rank, const flight *f)
{
    const lks_workspace *space = &rank->target.space;
    const size_t bytes = f->shape.rows * sizeof *f->inputs;
    lks_device *dev = rank->context->dev;

    dev->k->copy(dev, f->sampled, space->sampled, f->shape.logit_rows * sizeof *f->sampled);
    if (rank->context->group) {
        dev->k->copy(dev, f->inputs, space->step.tokens, bytes);
        for (int group = 0; group < space->step.state.n_groups; group++)
            dev->k->copy(dev, f->inputs + (size_t)(1 + group) * f->shape.rows,
                         space->step.kv_slots[group], bytes);
    }
}

/* Few steps have alternatives, and they may be many, so this is no part of a graph. */
static void queue_tops(const lks_pass *pass, const flight *f)
{
    const lks_model *model = pass->model;

    lks_gather_tops(pass);
    if (model->setup.shard.rank == 0)
        model->dev->k->copy(model->dev, f->tops, model->space.tops,
                            (size_t)f->shape.logit_rows * model->setup.max_top * sizeof *f->tops);
}

/* Leaves *pass with the shape that is computed. */
static lks_status queue(const lks_rank *rank, flight *f, const Lks__Wire__Step *step,
                        lks_pass *pass, lks_error *err)
{
    const int graph = step->profile || step->reduce_path ? 0 : lks_graphs_find(&rank->graphs, pass);
    const lks_model *target = &rank->target;
    lks_device *dev = rank->context->dev;

    f->number = step->number;
    f->graph = graph > 0;
    f->shape = pass->shape;
    f->rounds = pass->drafting.rounds;
    f->drafts = pass->drafting.drafts;
    for (int i = 0; i < f->rounds; i++)
        f->round_slots[i] = step->run_slots[i];

    dev->k->event_record(dev, f->start);
    lks_peer_memory_begin_step(&rank->context->peer_memory, pass->group, step->number);
    LKS_TRY(lks_upload(dev, &target->setup, &target->space, step, graph ? graph : pass->shape.runs,
                       f->staging, err));
    for (size_t i = 0; i < step->n_copy_from; i++) {
        lks_kv_pool_copy(dev, &target->kv_pool, step->copy_from[i], step->copy_to[i]);
        lks_kv_pool_copy(dev, &rank->draft.kv_pool, step->copy_from[i], step->copy_to[i]);
    }
    lks_copy_states(target, (int)step->n_state_from);
    lks_copy_states(&rank->draft, (int)step->n_state_from);
    if (pass->profile)
        lks_profile_mark(pass->profile, dev, "upload", (lks_cost){0});

    if (graph) {
        dev->k->graph_launch(dev, lks_graphs_get(&rank->graphs, pass, graph));
        pass->shape = lks_graphs_shape(&rank->graphs, pass, graph);
    } else if (pass->shape.runs) {
        lks_step_run(target, &rank->draft, *pass);
    }
    lks_routes_queue(&f->routes, target, step, pass->shape.rows);
    f->reduce_path =
        pass->shape.runs && pass->group ? lks_pass_reduce_path(pass) : LKS_REDUCE_PLANNED;
    return LKS_OK;
}

/* Ends a step whose sampling is queued. */
static lks_status send_off(lks_pipeline *pipeline, const lks_pass *pass, const flight *f,
                           lks_error *err)
{
    if (f->has_tops)
        queue_tops(pass, f);
    queue_results(pipeline->rank, f);
    pipeline->dev->k->event_record(pipeline->dev, f->end);
    if (lks_rank_check(pipeline->rank, err) != LKS_OK)
        return lks_error_wrap(err, "step %" PRIu64, f->number);
    lks_waiter_add(pipeline->waiter, f->end);
    pipeline->submitted++;
    return LKS_OK;
}

lks_status lks_pipeline_submit(lks_pipeline *pipeline, const Lks__Wire__Step *step, lks_error *err)
{
    const lks_rank *rank = pipeline->rank;
    flight *f = &pipeline->flights[pipeline->submitted % LKS_MAX_IN_FLIGHT];
    lks_pass pass = lks_rank_pass(rank);

    assert(lks_pipeline_in_flight(pipeline) < LKS_MAX_IN_FLIGHT);
    if (pipeline->held.masked)
        return lks_fail(err, LKS_ESTATE, "step %" PRIu64 " came in place of masks", step->number);
    if (lks_validator_enter(pipeline->validator, step, &pass.shape, pass.attention, err) != LKS_OK)
        return lks_error_wrap(err, "step %" PRIu64 " is inconsistent", step->number);
    pass.profile = step->profile ? &f->profile : NULL;
    pass.reduce_path = (lks_reduce_path)step->reduce_path;
    pass.drafting = lks_drafting_of(step);
    pass.masked = step->n_run_masks > 0;
    pass.shared_prefixes = lks_validator_shares_prefixes(pipeline->validator);
    f->has_tops = lks_validator_has_tops(pipeline->validator);

    pipeline->dev->k->range_push(pipeline->dev, "step");
    const lks_status rc = queue(rank, f, step, &pass, err);
    pipeline->dev->k->range_pop(pipeline->dev);
    if (rc != LKS_OK)
        return lks_error_wrap(err, "step %" PRIu64, step->number);
    LKS_TRY(lks_stand_in_follow(&pipeline->stand_in, &pass, f->shape.rows, err));
    if (!pass.masked)
        return send_off(pipeline, &pass, f, err);
    pipeline->held = pass;
    lks_masks_list(step, &pipeline->held_slots);
    return LKS_OK;
}

lks_status lks_pipeline_give_masks(lks_pipeline *pipeline, const Lks__Wire__Masks *masks,
                                   lks_error *err)
{
    const lks_model *target = &pipeline->rank->target;
    const flight *f = &pipeline->flights[pipeline->submitted % LKS_MAX_IN_FLIGHT];

    if (!pipeline->held.masked)
        return lks_fail(err, LKS_ESTATE, "masks came, but no step waits for them");
    LKS_TRY(lks_masks_upload(pipeline->dev, &target->setup, &target->space, &pipeline->held_slots,
                             masks, f->masks, err));
    if (pipeline->held.profile)
        lks_profile_mark(pipeline->held.profile, pipeline->dev, "masks", (lks_cost){0});
    lks_step_sample(target, &pipeline->rank->draft, pipeline->held);
    pipeline->held.masked = false;
    return send_off(pipeline, &pipeline->held, f, err);
}

static void count_rounds(lks_pipeline *pipeline, const flight *f)
{
    Lks__Wire__StepDone *done = &pipeline->done;
    const lks_sampled_token *result = f->sampled;

    for (int i = 0; i < f->rounds; i++) {
        uint32_t tokens = 0;

        done->accepted[i] = 0;
        for (int j = 0; j <= f->drafts; j++, result++) {
            tokens += result->token >= 0;
            done->accepted[i] += result->token >= 0 && result->accepted;
        }
        if (tokens > 1)
            lks_validator_accept_drafts(pipeline->validator, pipeline->collected, f->round_slots[i],
                                        tokens - 1);
    }
    done->n_accepted = f->rounds;
}

lks_status lks_pipeline_collect(lks_pipeline *pipeline, bool wait, Lks__Wire__StepDone **out,
                                lks_error *err)
{
    flight *f = &pipeline->flights[pipeline->collected % LKS_MAX_IN_FLIGHT];
    Lks__Wire__StepDone *done = &pipeline->done;
    lks_device *dev = pipeline->dev;

    *out = NULL;
    if (!lks_pipeline_in_flight(pipeline))
        return LKS_OK;
    for (bool ended = false; !ended;) {
        ended = lks_waiter_take(pipeline->waiter, wait ? LKS_FAULT_POLL_MS : 0);
        if (lks_rank_check(pipeline->rank, err) != LKS_OK)
            return lks_error_wrap(err, "step %" PRIu64, f->number);
        if (!ended && !wait)
            return LKS_OK;
    }
    pipeline->collected++;

    const lks_device_context *context = pipeline->rank->context;
    const size_t n_sampled = f->shape.logit_rows;

    lks_results_set(done, f->sampled, f->tops, pipeline->rank->target.setup.max_top,
                    context->host->rank == 0 ? n_sampled : 0);
    count_rounds(pipeline, f);
    if (context->group)
        done->checksum = lks_results_checksum(
            f->inputs, count_inputs(&pipeline->rank->target.setup, f->shape.rows), f->sampled,
            n_sampled);
    lks_profile_report(&f->profile, dev, f->start, done);
    done->routes = lks_routes_pack(&f->routes, &pipeline->rank->target.setup.config);
    done->number = f->number;
    done->graph = f->graph;
    done->reduce_path = f->reduce_path;
    done->device_seconds = dev->k->event_seconds(dev, f->start, f->end);
    *out = done;
    return LKS_OK;
}
