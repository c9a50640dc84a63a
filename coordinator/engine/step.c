/* Applies a checked plan, and writes the message that brings the device into line.
 *
 * A slot or page given up here may be handed out again at once, even though the step in flight
 * still uses it: the device runs steps in order. */
#include <assert.h>

#include "coordinator/engine/recurrent.h"
#include "coordinator/engine/routes.h"
#include "coordinator/engine/saves.h"

static void vacate(lks_engine *engine, lks_sequence *seq)
{
    lks_recurrent_drop(engine, seq);
    lks_sequence_drop_pages(seq, engine->pool);
    if (seq->slot != LKS_NO_SLOT)
        engine->free_slots[engine->n_free_slots++] = seq->slot;
    seq->slot = LKS_NO_SLOT;
}

static void release(lks_engine *engine, lks_sequence *seq)
{
    vacate(engine, seq);
    lks_engine_forget(engine, seq);
    seq->released = true;
    if (seq->in_flight == 0)
        lks_sequence_destroy(seq);
}

static void preempt(lks_engine *engine, lks_sequence *seq)
{
    engine->load.preemptions += seq->held.length > 0 && seq->finish == LKS_REASON_NONE;
    vacate(engine, seq);
}

/* Holds all that the plan shares. This comes before any page is taken, which could evict a hit. */
static void share_pages(lks_engine *engine, const lks_plan *plan, const lks_flight *flight)
{
    for (size_t i = 0; i < plan->n_forks; i++)
        lks_sequence_share(lks_engine_find(engine, plan->forks[i].id), engine->pool,
                           lks_engine_find(engine, plan->forks[i].parent));
    for (size_t i = 0; i < flight->count; i++)
        if (flight->items[i].prefix.pages.length > 0)
            lks_sequence_take_prefix(flight->items[i].seq, engine->pool, &flight->items[i].prefix);
}

static void copy_partial_pages(lks_engine *engine, const lks_plan_fork *fork)
{
    const lks_sequence *parent = lks_engine_find(engine, fork->parent);
    lks_sequence *seq = lks_engine_find(engine, fork->id);
    const int32_t partial = seq->held.length;

    lks_sequence_grow(seq, engine->pool, seq->computed);
    if (seq->held.length == partial)
        return;
    for (int32_t g = 0; g < engine->config.n_groups; g++)
        lks_message_copy(&engine->message, parent->tables[g][partial], seq->tables[g][partial]);
}

static void take_slot(lks_engine *engine, const lks_flight_run *run)
{
    lks_sequence *seq = run->seq;

    /* If it was preempted, that took a step of its own, so all its earlier runs are reported. */
    assert(seq->pending == 0);
    seq->slot = engine->free_slots[--engine->n_free_slots];
    lks_message_admit(&engine->message, seq);
    if (seq->has_run)
        return;
    seq->has_run = true;
    seq->prefix_hit = run->start;
    if (engine->config.prefix_caching && !seq->fork && seq->sampling->prompt_logprobs < 0) {
        engine->load.queried_tokens += (uint64_t)seq->length;
        engine->load.hit_tokens += (uint64_t)run->start;
    }
}

static void start_run(lks_engine *engine, lks_flight_run *run, bool draft_model)
{
    lks_sequence *seq = run->seq;

    if (seq->slot == LKS_NO_SLOT)
        take_slot(engine, run);
    seq->computed += run->n_tokens;
    engine->load.computed_tokens += (uint64_t)run->n_tokens;
    engine->load.chunked_prefills += seq->computed < lks_sequence_goal(seq);
    seq->next_score += run->n_logits - run->samples;
    seq->pending += run->samples;
    if (lks_draft_may_lag(&engine->config))
        seq->draft_lag += run->n_tokens - run->draft_tokens + (run->n_drafts > 0);

    lks_sequence_grow(seq, engine->pool, lks_sequence_reach(seq, seq->computed, run->n_drafts));
    seq->drafts += run->n_drafts;
    lks_message_pages(&engine->message, seq);
    seq->synced = seq->held.length;
    run->index = (int32_t)engine->message.run_slots.count;
    run->first_row = engine->message.rows;
    lks_message_run(&engine->message, seq->slot, run->n_tokens, run->n_logits);
    lks_message_mask(&engine->message, run->mask_number);
    lks_routes_ask(&engine->message, run);
    if (run->n_drafts)
        lks_message_round(&engine->message, run->n_drafts, &engine->config.speculation);
    if (draft_model)
        lks_message_draft(&engine->message, run->draft_lag, run->draft_tokens);
}

static void start_step(lks_engine *engine, const lks_plan *plan, lks_flight *flight)
{
    lks_draft_stats *stats = lks_engine_draft_stats(engine, engine->load.steps + 1);
    const bool draft_model = lks_draft_may_lag(&engine->config) && stats->drafts > 0;
    const bool recurrent = engine->config.state_pages > 0;
    bool decodes = false, prefills = false;

    lks_flight_list_masked(flight, plan, engine->config.vocab,
                           &engine->masked[(engine->load.steps + 1) % LKS_MAX_IN_FLIGHT]);
    share_pages(engine, plan, flight);
    if (recurrent)
        lks_recurrent_pin_sources(engine, plan, flight);
    for (size_t i = 0; i < plan->n_forks; i++)
        copy_partial_pages(engine, &plan->forks[i]);
    if (recurrent) {
        lks_recurrent_load(engine, flight);
        lks_saves_for_waiting_forks(engine, plan);
    }
    stats->catches_up = draft_model && lks_rounds_plan_model(engine, flight);
    for (size_t i = 0; i < flight->count; i++) {
        lks_flight_run *run = &flight->items[i];

        run->seq->in_flight++;
        run->seq->lag_before = run->seq->draft_lag;
        if (run->n_drafts > 0) /* A Step lists its rounds first. */
            start_run(engine, run, draft_model);
    }
    for (size_t i = 0; i < flight->count; i++) {
        lks_flight_run *run = &flight->items[i];

        if (run->n_tokens == 0)
            continue;
        if (run->n_drafts == 0)
            start_run(engine, run, draft_model);
        if (run->n_tokens == 1 && run->samples && run->start >= run->seq->prompt_length)
            decodes = true;
        else
            prefills = true;
    }
    if (recurrent)
        lks_saves_order(engine, plan, flight);
    engine->load.mixed_steps += decodes && prefills;
    engine->load.forks += plan->n_forks;
}

lks_status lks_engine_step(lks_engine *engine, const lks_plan *plan, Lks__Wire__Step **step,
                           lks_error *err)
{
    const bool is_step = plan->n_preempts > 0 || plan->n_forks > 0 || plan->n_runs > 0;
    lks_flight *flight = is_step ? lks_engine_flight(engine, engine->load.steps + 1) : NULL;

    *step = NULL;
    if (is_step && engine->load.in_flight == LKS_MAX_IN_FLIGHT)
        return lks_fail(err, LKS_ESTATE, "%d steps are in flight already; wait for one's results",
                        LKS_MAX_IN_FLIGHT);
    LKS_TRY(lks_engine_check(engine, plan, flight, err));

    for (size_t i = 0; i < plan->n_releases; i++)
        release(engine, lks_engine_find(engine, plan->releases[i]));
    for (size_t i = 0; i < plan->n_preempts; i++)
        preempt(engine, lks_engine_find(engine, plan->preempts[i]));
    if (!is_step)
        return LKS_OK;

    lks_message_start(&engine->message, &engine->config);
    start_step(engine, plan, flight);
    engine->load.in_flight++;
    *step = lks_message_end(&engine->message, ++engine->load.steps, plan->profile);
    return LKS_OK;
}
