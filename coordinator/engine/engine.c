/* The engine's life, and what can be asked of it between steps. */
#include "coordinator/engine/state.h"

static lks_status check_windows(const lks_engine_config *config, lks_error *err)
{
    const int32_t widest = config->windows[0];

    for (int32_t g = 0; g < config->n_groups; g++) {
        const int32_t window = config->windows[g];

        if (window < 0 || (widest > 0 && (window == 0 || window > widest)))
            return lks_fail(
                err, LKS_EINVAL,
                "cache group %d has a window of %d, which is negative or sees more than "
                "group 0",
                g, window);
    }
    return LKS_OK;
}

static lks_status check_states(const lks_engine_config *config, lks_error *err)
{
    const int64_t slots = config->reserves_states ? config->max_seqs : 1;

    if (!config->state_pages)
        return LKS_OK;
    if (config->n_groups > 1 || config->windows[0])
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "a model cannot have both recurrent layers and a sliding window");
    if (config->state_pages < 0 || slots * config->state_pages >= config->n_pages)
        return lks_fail(err, LKS_EINVAL, "the cache's %d pages cannot hold its recurrent states",
                        config->n_pages);
    if (config->state_spacing < 1 || config->state_spacing % config->page_size)
        return lks_fail(err, LKS_EINVAL, "saved states must be whole pages apart, not %d tokens",
                        config->state_spacing);
    return LKS_OK;
}

static lks_status check_config(const lks_engine_config *config, lks_error *err)
{
    const struct {
        const char *name;
        int32_t value, low, high;
    } fields[] = {
        {"the vocabulary's size", config->vocab, 1, LKS_MAX_VOCAB},
        {"--max-model-len", config->max_model_len, 1, 1 << 30},
        {"--max-num-seqs", config->max_seqs, 1, LKS_MAX_SEQUENCES},
        {"--max-num-batched-tokens", config->max_step_tokens, 1, INT32_MAX},
        {"--block-size", config->page_size, 1, LKS_MAX_PAGE_SIZE},
        /* The device numbers the cache's tokens in 32 bits. */
        {"the number of KV pages", config->n_pages, 1, INT32_MAX / LKS_MAX(config->page_size, 2)},
        {"the number of cache groups", config->n_groups, 1, LKS_MAX_CACHE_GROUPS},
        {"--num-speculative-tokens", config->speculation.tokens, 0, LKS_MAX_DRAFTS},
        {"the number of EOS tokens", config->n_eos, 0, LKS_MAX_STOP_IDS},
    };

    for (size_t i = 0; i < LKS_COUNT(fields); i++)
        if (fields[i].value < fields[i].low || fields[i].value > fields[i].high)
            return lks_fail(err, LKS_EINVAL, "%s must be from %d to %d, not %d", fields[i].name,
                            fields[i].low, fields[i].high, fields[i].value);
    if (config->page_size & (config->page_size - 1))
        return lks_fail(err, LKS_EINVAL, "--block-size must be a power of two, not %d",
                        config->page_size);
    LKS_TRY(check_states(config, err));
    return check_windows(config, err);
}

lks_status lks_engine_create(const lks_engine_config *config, lks_engine **out, lks_error *err)
{
    lks_engine *engine;

    *out = NULL;
    LKS_TRY(check_config(config, err));
    engine = *out = lks_alloc(1, sizeof *engine);
    engine->config = *config;
    /* Some checkpoints name an EOS token that they do not have. */
    engine->config.n_eos = 0;
    for (int32_t i = 0; i < config->n_eos; i++)
        if (config->eos[i] >= 0 && config->eos[i] < config->vocab)
            engine->config.eos[engine->config.n_eos++] = config->eos[i];
    lks_draft_length_init(&engine->draft_length, config->speculation.tokens);
    engine->pool = lks_pool_create(config->n_pages, config->page_size, config->state_pages);
    engine->free_slots = lks_alloc((size_t)config->max_seqs, sizeof *engine->free_slots);
    for (int32_t slot = config->max_seqs - 1; slot >= 0; slot--)
        engine->free_slots[engine->n_free_slots++] = slot;
    return LKS_OK;
}

void lks_engine_destroy(lks_engine *engine)
{
    lks_sequence *seq;

    if (!engine)
        return;
    for (size_t i = 0; i < LKS_MAX_IN_FLIGHT; i++) {
        for (size_t j = 0; j < engine->flights[i].count; j++)
            lks_flight_run_end(&engine->flights[i].items[j]);
        free(engine->flights[i].items);
        free(engine->masked[i].items);
    }
    for (size_t cursor = 0; (seq = lks_id_map_next(&engine->sequences, &cursor));)
        lks_sequence_destroy(seq);
    lks_id_map_free(&engine->sequences);
    lks_message_free(&engine->message);
    lks_pool_destroy(engine->pool);
    free(engine->free_slots);
    free(engine->pinned.items);
    free(engine->save_orders.items);
    free(engine->results.items);
    free(engine->rows.items);
    free(engine);
}

const lks_engine_config *lks_engine_get_config(const lks_engine *engine)
{
    return &engine->config;
}

static bool describe(const lks_engine *engine, const lks_sequence *seq, lks_sequence_info *info)
{
    if (!seq)
        return false;

    const lks_engine_config *config = &engine->config;
    const int32_t left = lks_sequence_left(seq), end = seq->computed + left;
    const int32_t drafts = left > 0 && end > seq->prompt_length ? config->speculation.tokens : 0;

    *info = (lks_sequence_info){.id = seq->id,
                                .finish = seq->finish,
                                .has_slot = seq->slot != LKS_NO_SLOT,
                                .sampling = seq->sampling,
                                .tokens = seq->tokens,
                                .prompt_length = seq->prompt_length,
                                .length = seq->length,
                                .mask_seconds = seq->mask_seconds,
                                .computed = seq->computed,
                                .left = left,
                                .lookahead = lks_sequence_reach(seq, end, drafts) - end,
                                .n_pages = (int32_t)lks_pages_held(config, &seq->held),
                                .held = seq->held};
    return true;
}

bool lks_engine_sequence(const lks_engine *engine, uint64_t id, lks_sequence_info *info)
{
    return describe(engine, lks_engine_find(engine, id), info);
}

bool lks_engine_next_sequence(const lks_engine *engine, size_t *cursor, lks_sequence_info *info)
{
    return describe(engine, lks_id_map_next(&engine->sequences, cursor), info);
}

static lks_match describe_prefix(const lks_engine *engine, lks_prefix prefix)
{
    lks_match match = {.tokens = prefix.pages.length * engine->config.page_size};

    for (lks_prefix_cursor c = lks_prefix_pages(&engine->config, &prefix); lks_prefix_next(&c);)
        match.idle_pages += lks_pool_holders(engine->pool, c.page) == 0;
    return match;
}

lks_match lks_engine_match_prefix(const lks_engine *engine, const int32_t *tokens, size_t n_tokens,
                                  lks_salt salt)
{
    const int32_t page_size = engine->config.page_size;
    const int32_t length = (int32_t)LKS_MIN(n_tokens, (size_t)engine->config.max_model_len);
    const int32_t max_pages = LKS_MAX(length - 1, 0) / page_size;
    const lks_prefix prefix =
        lks_prefix_find(engine->pool, &engine->config, tokens, max_pages, salt);
    lks_match match = describe_prefix(engine, prefix);

    match.saves_shared = lks_shared_save_position(&engine->config, &prefix, length) > 0;
    return match;
}

lks_match lks_engine_match_sequence(const lks_engine *engine, uint64_t id)
{
    return describe_prefix(engine,
                           lks_sequence_find_prefix(lks_engine_find(engine, id), engine->pool));
}

bool lks_engine_keeps_prompt(const lks_engine *engine, uint64_t id)
{
    const lks_sequence *seq = lks_engine_find(engine, id);
    const lks_saved_state *point = seq->state.fork_point;
    const int32_t position = seq->prompt_length - 1;

    if (!engine->config.state_pages)
        return lks_can_run_from(&engine->config, &seq->held, position);
    return seq->computed <= position || (lks_saved_exists(point) && point->position == position);
}

int32_t lks_engine_own_pages(const lks_engine *engine, uint64_t id)
{
    const lks_sequence *seq = lks_engine_find(engine, id);
    int32_t own = seq->state.pages ? lks_charged_state_pages(&engine->config) : 0;

    for (int32_t g = 0; g < engine->config.n_groups; g++)
        for (int32_t i = seq->held.behind[g]; i < seq->held.length; i++)
            own += lks_pool_holders(engine->pool, seq->tables[g][i]) == 1;
    return own;
}

lks_engine_load lks_engine_get_load(const lks_engine *engine)
{
    const lks_pool_counts pages = lks_pool_count(engine->pool);
    lks_engine_load load = engine->load;

    load.sequences = (int32_t)engine->sequences.count;
    load.used_slots = engine->config.max_seqs - engine->n_free_slots;
    load.used_pages = engine->config.n_pages - pages.available;
    load.available_pages = pages.available;
    load.cached_pages = pages.cached;
    load.favoured_pages = pages.favoured;
    load.cached_states = pages.cached_states;
    load.evictions = pages.evictions;
    return load;
}

lks_page_counts lks_engine_whole_pages(const lks_engine *engine)
{
    const lks_engine_config *config = &engine->config;
    const lks_pool_counts pool = lks_pool_count(engine->pool);
    const int32_t total = lks_total_pages(config);
    const int32_t available = lks_whole_pages(config, lks_engine_available_pages(engine));

    return (lks_page_counts){.total = total,
                             .used = total - available,
                             .available = available,
                             .cached = lks_whole_pages_up(config, pool.cached)};
}

int64_t lks_engine_backlog(const lks_engine *engine)
{
    const lks_sequence *seq;
    int64_t tokens = 0;

    for (size_t cursor = 0; (seq = lks_id_map_next(&engine->sequences, &cursor));) {
        const int32_t left = lks_sequence_left(seq);

        tokens += left;
        if (left > 0 && lks_sequence_is_empty(seq))
            tokens -= (int64_t)lks_sequence_find_prefix(seq, engine->pool).pages.length *
                      engine->config.page_size;
    }
    return tokens;
}

void lks_engine_listen(lks_engine *engine, lks_cache_listener *listener, void *context)
{
    lks_pool_listen(engine->pool, listener, context);
}

uint64_t lks_engine_snapshot(const lks_engine *engine, int32_t api_key,
                             lks_cache_listener *listener, void *context)
{
    return lks_pool_snapshot(engine->pool, api_key, listener, context);
}

void lks_engine_clear_cache(lks_engine *engine)
{
    lks_sequence *seq;

    for (size_t cursor = 0; (seq = lks_id_map_next(&engine->sequences, &cursor));) {
        seq->uncacheable = seq->held.length > 0;
        seq->published = 0;
    }
    lks_pool_clear(engine->pool);
}
