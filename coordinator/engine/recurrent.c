#include "coordinator/engine/recurrent.h"

bool lks_recurrent_is_at(const lks_sequence *seq, int32_t position)
{
    /* After logits that were not finite, the device's count of tokens is not the engine's. */
    const bool sound = seq->finish <= LKS_REASON_LENGTH && !seq->poisoned;

    return seq->state.pages && sound && seq->computed == position;
}

static lks_saved_state *state_of(const lks_prefix *prefix)
{
    return prefix->last ? prefix->last->state : NULL;
}

/* A later one would be of tokens that the fork does not have. */
static lks_saved_state *fork_point_for(const lks_sequence *fork, const lks_sequence *keeper)
{
    lks_saved_state *point = keeper->state.fork_point;

    return lks_saved_exists(point) && point->position <= fork->computed ? point : NULL;
}

/* The latest saved state within the tokens that a fork has keys and values for, or NULL. */
static lks_saved_state *find_for_fork(const lks_engine *engine, const lks_sequence *seq)
{
    const bool is_new = seq->fork == engine->plans;
    lks_saved_state *point = fork_point_for(seq, is_new ? seq->state.parent : seq);
    const lks_prefix prefix =
        lks_prefix_find(engine->pool, seq->config, seq->tokens,
                        seq->computed / seq->config->page_size, seq->sampling->cache_salt);
    lks_saved_state *cached = state_of(&prefix);

    return !point || (cached && cached->position > point->position) ? cached : point;
}

void lks_recurrent_find_source(const lks_engine *engine, lks_flight_run *run)
{
    const lks_sequence *seq = run->seq;

    if (seq->computed > 0 && seq->fork == engine->plans && seq->state.copies_parent)
        return;
    run->source = seq->computed > 0 ? find_for_fork(engine, seq) : state_of(&run->prefix);
    run->start = run->source ? run->source->position : 0;
}

static void take_pages(lks_sequence *seq, lks_pool *pool, const lks_saved_state *taken_over)
{
    seq->state.pages = lks_alloc((size_t)seq->config->state_pages, sizeof *seq->state.pages);
    for (int32_t i = 0; i < seq->config->state_pages; i++)
        seq->state.pages[i] = taken_over ? taken_over->pages[i] : lks_pool_take(pool);
}

void lks_recurrent_pin_sources(lks_engine *engine, const lks_plan *plan, lks_flight *flight)
{
    for (size_t i = 0; i < plan->n_forks; i++) {
        lks_sequence *seq = lks_engine_find(engine, plan->forks[i].id);

        seq->state.fork_point = lks_saved_retain(fork_point_for(seq, seq->state.parent));
    }
    for (lks_flight_run *run = flight->items; run < flight->items + flight->count; run++) {
        lks_saved_state *source = lks_saved_retain(run->source);

        if (!lks_saved_exists(source))
            continue; /* It has none, or an earlier run has taken it over. */
        lks_saved_count_hits(source, !run->seq->has_run && !run->seq->fork);
        if (source->status == LKS_SAVED_PINNED)
            continue;
        if (engine->spare_pages >= engine->config.state_pages) {
            engine->spare_pages -= engine->config.state_pages;
            lks_saved_pin(source);
        } else {
            lks_saved_take_over(source);
            take_pages(run->seq, engine->pool, source);
        }
    }
}

static void load(lks_engine *engine, const lks_flight_run *run)
{
    lks_sequence *seq = run->seq;

    seq->computed = seq->state.saved_to = run->start;
    if (!seq->has_run)
        seq->state.shared_prefix =
            lks_shared_save_position(seq->config, &run->prefix, seq->prompt_length);
    engine->load.state_copies += run->start > 0;
    if (seq->state.pages)
        return; /* They are its source's. */
    take_pages(seq, engine->pool, NULL);
    if (run->start > 0)
        lks_message_copy_state(&engine->message, seq->config,
                               run->source ? run->source->pages : seq->state.parent->state.pages,
                               seq->state.pages);
}

void lks_recurrent_load(lks_engine *engine, lks_flight *flight)
{
    for (size_t i = 0; i < flight->count; i++)
        if (flight->items[i].n_tokens > 0 && flight->items[i].seq->slot == LKS_NO_SLOT)
            load(engine, &flight->items[i]);
}

void lks_recurrent_unpin_sources(lks_flight *flight)
{
    for (lks_flight_run *run = flight->items; run < flight->items + flight->count; run++) {
        lks_saved_touch(run->source);
        lks_saved_release(run->source);
        run->source = NULL;
    }
}

void lks_recurrent_touch_prompt_end(lks_engine *engine, const lks_sequence *seq)
{
    const lks_engine_config *config = &engine->config;
    const int32_t end = lks_prompt_save_position(config, seq->prompt_length) / config->page_size;
    const int32_t first = LKS_MAX(end - config->state_spacing / config->page_size, 0);

    for (int32_t entry = LKS_MIN(end, seq->published) - 1; entry >= first; entry--) {
        lks_saved_state *state = lks_pool_node(engine->pool, seq->tables[0][entry])->state;

        if (state) {
            lks_saved_touch(state);
            return;
        }
    }
}

void lks_recurrent_drop(lks_engine *engine, lks_sequence *seq)
{
    lks_sequence_state *state = &seq->state;

    for (int32_t i = engine->config.state_pages - 1; state->pages && i >= 0; i--)
        lks_pool_drop(engine->pool, state->pages[i]);
    free(state->pages);
    lks_saved_touch(state->latest);
    lks_recurrent_touch_prompt_end(engine, seq);
    lks_saved_release(state->latest);
    lks_saved_release(state->fork_point);
    *state = (lks_sequence_state){0};
}
