#include "coordinator/engine/saves.h"

#include "coordinator/engine/recurrent.h"

/* Favoured states are worth more than a new one. */
static bool has_room(const lks_engine *engine)
{
    const lks_pool_counts pages = lks_pool_count(engine->pool);

    return pages.available - pages.favoured >= engine->config.state_pages;
}

static void replace(lks_saved_state **reference, lks_saved_state *state)
{
    lks_saved_retain(state);
    lks_saved_release(*reference);
    *reference = state;
}

static bool is_at(const lks_saved_state *state, int32_t position)
{
    return lks_saved_exists(state) && state->position == position;
}

void lks_saves_for_waiting_forks(lks_engine *engine, const lks_plan *plan)
{
    const lks_engine_config *config = &engine->config;
    int32_t copies = 0;

    for (size_t i = 0; i < plan->n_forks; i++) {
        lks_sequence *seq = lks_engine_find(engine, plan->forks[i].id);
        lks_sequence_state *parent = &seq->state.parent->state;

        if (seq->state.pages || !seq->state.copies_parent || seq->computed == 0)
            continue;
        if (!is_at(parent->fork_point, seq->computed)) {
            if (engine->spare_pages < config->state_pages || copies++ == config->max_seqs)
                continue;

            lks_saved_state *copy = lks_pool_take_state(engine->pool, seq->computed);

            engine->spare_pages -= config->state_pages;
            lks_message_copy_state(&engine->message, config, parent->pages, copy->pages);
            replace(&parent->fork_point, copy);
            LKS_PUSH(&engine->pinned, copy);
        }
        replace(&seq->state.fork_point, parent->fork_point);
    }
}

/* A round may start later and end earlier than this allows for, so its save may come to nothing. */
static bool may_pass(const lks_flight_run *run, int32_t position)
{
    return position > run->start && position <= run->seq->computed + run->seq->drafts &&
           position < run->seq->max_length;
}

static int32_t shared_position(const lks_flight_run *run, lks_save_hint hint)
{
    const lks_sequence *seq = run->seq;
    const int32_t hinted =
        LKS_MIN(hint.shared_prefix, lks_prompt_save_position(seq->config, seq->prompt_length));

    if (!may_pass(run, hinted))
        return seq->state.shared_prefix;
    return may_pass(run, seq->state.shared_prefix) ? LKS_MIN(seq->state.shared_prefix, hinted)
                                                   : hinted;
}

static int32_t latest_position(const lks_flight_run *run)
{
    const lks_sequence *seq = run->seq;
    const int32_t spacing = seq->config->state_spacing;
    const int32_t position = (seq->computed + seq->drafts) / spacing * spacing;
    const bool ends_prompt =
        seq->computed >= lks_prompt_save_position(seq->config, seq->prompt_length);

    return ends_prompt && position <= seq->prompt_length ? 0 : position;
}

/* Where a run should save a state of this kind, or 0. */
static int32_t choose_position(const lks_flight_run *run, lks_save_kind kind, lks_save_hint hint)
{
    const lks_sequence *seq = run->seq;
    const lks_engine_config *config = seq->config;

    if (kind == LKS_SAVE_FORK)
        return (hint.forks || config->reserves_states) && seq->max_length > seq->prompt_length
                   ? seq->prompt_length - 1
                   : 0;
    if (!config->prefix_caching || seq->uncacheable)
        return 0;
    if (kind == LKS_SAVE_SHARED)
        return shared_position(run, hint);

    const int32_t position = kind == LKS_SAVE_PROMPT
                                 ? lks_prompt_save_position(config, seq->prompt_length)
                                 : latest_position(run);

    return position - seq->state.saved_to >= config->state_spacing ? position : 0;
}

static void order(lks_engine *engine, lks_flight_run *run, lks_save_kind kind, lks_save_hint hint)
{
    const int32_t position = choose_position(run, kind, hint);
    lks_sequence_state *state = &run->seq->state;
    int32_t n_saves = 0;

    for (int other = 0; other < LKS_SAVE_KINDS; other++)
        n_saves += run->saves[other] != NULL;
    if (!may_pass(run, position) || n_saves == LKS_MAX_STATE_SAVES || !has_room(engine))
        return;
    run->saves[kind] = lks_pool_take_state(engine->pool, position);
    LKS_PUSH(&engine->pinned, lks_saved_retain(run->saves[kind]));
    if (kind == LKS_SAVE_SHARED)
        lks_saved_count_hits(run->saves[kind], LKS_SHARED_HITS);
    if (kind == LKS_SAVE_FORK)
        replace(&state->fork_point, run->saves[kind]);
    else if (kind != LKS_SAVE_LATEST)
        state->saved_to = position;
}

static int by_run_and_position(const void *left, const void *right)
{
    const lks_save_order *a = left, *b = right;

    if (a->run != b->run)
        return a->run - b->run;
    return a->state->position - b->state->position;
}

static void write_orders(lks_engine *engine, const lks_flight *flight)
{
    engine->save_orders.count = 0;
    for (const lks_flight_run *run = flight->items; run < flight->items + flight->count; run++)
        for (int kind = 0; kind < LKS_SAVE_KINDS; kind++)
            if (run->saves[kind])
                LKS_PUSH(&engine->save_orders, (lks_save_order){run->index, run->saves[kind]});
    if (engine->save_orders.count > 1)
        qsort(engine->save_orders.items, engine->save_orders.count, sizeof(lks_save_order),
              by_run_and_position);
    for (size_t i = 0; i < engine->save_orders.count; i++)
        lks_message_save_state(&engine->message, &engine->config, engine->save_orders.items[i].run,
                               engine->save_orders.items[i].state);
}

/* A run saves nothing at its own start, so there its source has to serve. */
static void keep_source_for_forks(const lks_flight_run *run, lks_save_hint hint)
{
    if (is_at(run->source, choose_position(run, LKS_SAVE_FORK, hint)))
        replace(&run->seq->state.fork_point, run->source);
}

static lks_save_hint hint_of(const lks_plan *plan, size_t run)
{
    return plan->hints ? plan->hints[run] : (lks_save_hint){0};
}

void lks_saves_order(lks_engine *engine, const lks_plan *plan, lks_flight *flight)
{
    for (size_t i = 0; i < flight->count; i++)
        keep_source_for_forks(&flight->items[i], hint_of(plan, i));
    lks_recurrent_unpin_sources(flight);
    for (int kind = 0; kind < LKS_SAVE_KINDS; kind++)
        for (size_t i = 0; i < flight->count; i++)
            if (flight->items[i].n_tokens > 0)
                order(engine, &flight->items[i], (lks_save_kind)kind, hint_of(plan, i));
    write_orders(engine, flight);
    for (size_t i = 0; i < engine->pinned.count; i++) {
        lks_saved_touch(engine->pinned.items[i]);
        lks_saved_release(engine->pinned.items[i]);
    }
    engine->pinned.count = 0;
}

/* A sequence keeps one state of its progress. One that others have started from is theirs too. */
static void supersede_latest(lks_sequence_state *state)
{
    if (lks_saved_exists(state->latest) && state->latest->hits == 0)
        lks_saved_evict(state->latest);
    replace(&state->latest, NULL);
}

static void publish(lks_engine *engine, lks_sequence *seq, lks_save_kind kind,
                    lks_saved_state *saved)
{
    const int32_t entry = saved->position / engine->config.page_size - 1;

    if (entry >= seq->published)
        return;

    lks_prefix_node *node = lks_pool_node(engine->pool, seq->tables[0][entry]);

    if (node->state) { /* Another sequence has come the same way, so theirs is shared. */
        lks_saved_count_hits(node->state, 1);
        return;
    }
    supersede_latest(&seq->state);
    lks_saved_store(saved, node);
    if (kind != LKS_SAVE_LATEST)
        return;
    replace(&seq->state.latest, saved);
    lks_recurrent_touch_prompt_end(engine, seq); /* or a long answer would outlast it */
}

void lks_saves_publish(lks_engine *engine, const lks_flight_run *run, int32_t start, int32_t end)
{
    for (int kind = 0; kind < LKS_SAVE_KINDS; kind++) {
        lks_saved_state *saved = run->saves[kind];

        if (kind != LKS_SAVE_FORK && lks_saved_exists(saved) && start < saved->position &&
            saved->position <= end)
            publish(engine, run->seq, (lks_save_kind)kind, saved);
    }
}
