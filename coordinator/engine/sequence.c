#include "coordinator/engine/sequence.h"

#include <assert.h>

#include "base/mem.h"

lks_sequence *lks_sequence_create(const lks_engine_config *config, uint64_t id,
                                  const int32_t *tokens, int32_t length, int32_t prompt_length,
                                  const lks_sampling *sampling)
{
    const int32_t max_length = prompt_length + sampling->max_tokens;
    const size_t entries = (size_t)lks_table_length(config, max_length + LKS_MAX_DRAFTS);
    lks_sequence *seq = lks_alloc(1, sizeof *seq);

    *seq =
        (lks_sequence){.config = config,
                       .id = id,
                       .slot = LKS_NO_SLOT,
                       .prompt_length = prompt_length,
                       .length = length,
                       .max_length = max_length,
                       .next_score = lks_first_scored(sampling, prompt_length),
                       .next_route = sampling->routed_experts ? sampling->routes_start : INT32_MAX,
                       .sampling = lks_sampling_copy(sampling)};
    /* Left unzeroed, so that room for a long output costs nothing until it is used. */
    seq->tokens = lks_realloc(NULL, (size_t)max_length, sizeof *seq->tokens);
    for (int32_t g = 0; g < config->n_groups; g++)
        seq->tables[g] = lks_realloc(NULL, entries, sizeof *seq->tables[g]);
    memcpy(seq->tokens, tokens, (size_t)length * sizeof *tokens);
    return seq;
}

void lks_sequence_destroy(lks_sequence *seq)
{
    for (int32_t g = 0; g < seq->config->n_groups; g++)
        free(seq->tables[g]);
    free(seq->state.pages);
    free(seq->tokens);
    if (seq->constraint_state)
        seq->sampling->constraint->free_state(seq->constraint_state);
    lks_sampling_destroy(seq->sampling);
    free(seq);
}

int32_t lks_sequence_goal(const lks_sequence *seq)
{
    /* Only a run's last rows can have logits, and those of the prompt's last token would be
     * sampled. So a sequence that only scores stops before that token. */
    if (seq->max_length == seq->prompt_length && !seq->fork &&
        (seq->sampling->prompt_logprobs >= 0 || seq->sampling->output_prefix > 0))
        return LKS_MAX(seq->prompt_length - 1, 1);
    return seq->length + seq->pending;
}

int32_t lks_sequence_run_end(const lks_sequence *seq)
{
    const int32_t next = LKS_MAX(seq->next_score, lks_sequence_output_start(seq));

    if (next < seq->prompt_length && seq->sampling->constraint && seq->sampling->processed_logprobs)
        return next;
    return lks_sequence_goal(seq);
}

int32_t lks_sequence_left(const lks_sequence *seq)
{
    const bool last_in_flight = seq->pending > 0 && seq->length + seq->pending == seq->max_length;

    if (seq->finish != LKS_REASON_NONE || last_in_flight)
        return 0;
    return lks_sequence_run_end(seq) - seq->computed;
}

lks_prefix lks_sequence_find_prefix(const lks_sequence *seq, const lks_pool *pool)
{
    /* The first position to predict. The token before it has to be computed. */
    const int32_t next = seq->next_score < seq->prompt_length
                             ? seq->next_score
                             : LKS_MIN(seq->length, lks_sequence_goal(seq));

    return lks_prefix_find(pool, seq->config, seq->tokens,
                           LKS_MIN(next - 1, seq->next_route) / seq->config->page_size,
                           seq->sampling->cache_salt);
}

void lks_sequence_take_prefix(lks_sequence *seq, lks_pool *pool, const lks_prefix *prefix)
{
    const int32_t page_size = seq->config->page_size;

    seq->held = prefix->pages;
    seq->marked = seq->published = seq->held.length;
    for (lks_prefix_cursor c = lks_prefix_pages(seq->config, prefix); lks_prefix_next(&c);) {
        lks_pool_hold(pool, c.page);
        seq->tables[c.group][c.entry] = c.page;
        if (c.group == 0 && !lks_pool_drafted(pool, c.page))
            seq->marked = c.entry;
    }
    seq->computed = seq->held.length * page_size;
    seq->draft_lag = seq->computed - seq->marked * page_size;
}

void lks_sequence_share(lks_sequence *seq, lks_pool *pool, const lks_sequence *parent)
{
    seq->held = lks_footprint_at(seq->config, seq->computed);
    for (int32_t g = 0; g < seq->config->n_groups; g++) {
        for (int32_t i = seq->held.behind[g]; i < seq->held.length; i++) {
            seq->tables[g][i] = parent->tables[g][i];
            lks_pool_hold(pool, seq->tables[g][i]);
        }
    }
    seq->published = LKS_MIN(parent->published, seq->held.length);
    seq->uncacheable = parent->uncacheable && seq->computed > 0;
    seq->draft_lag = LKS_MAX(seq->computed - (parent->computed - parent->draft_lag), 0);
}

void lks_sequence_grow(lks_sequence *seq, lks_pool *pool, int32_t n)
{
    for (; seq->held.length < lks_table_length(seq->config, n); seq->held.length++)
        for (int32_t g = 0; g < seq->config->n_groups; g++)
            seq->tables[g][seq->held.length] = lks_pool_take(pool);
}

/* Makes the draft model compute again from this entry on. False if a round is in flight: the lag
 * counts back from `computed`, which is not known until the round is reported. */
static bool rewind_draft_model(lks_sequence *seq, int32_t entry)
{
    if (seq->drafts > 0 && seq->finish == LKS_REASON_NONE)
        return false;
    seq->draft_lag = LKS_MAX(seq->draft_lag, seq->computed - entry * seq->config->page_size);
    seq->marked = LKS_MIN(seq->marked, entry);
    return true;
}

/* Whether the cache has another page than the sequence's for the same tokens and group. */
static bool is_duplicate(const lks_sequence *seq, const lks_prefix_node *node, int32_t group,
                         int32_t entry)
{
    return entry >= seq->held.behind[group] && node->pages[group] != LKS_NO_PAGE &&
           node->pages[group] != seq->tables[group][entry];
}

/* Equal tokens give equal bits, so a cached page can replace the sequence's duplicate. One that a
 * fork shares is left until a later step, since replacing it would free nothing and would break the
 * invariant on sharing. A saved state cannot wait for its page, so there the forks change too. */
static bool prepare_to_replace(lks_sequence *seq, const lks_pool *pool, const lks_prefix_node *node,
                               int32_t entry)
{
    for (int32_t g = 0; g < seq->config->n_groups && !seq->config->state_pages; g++)
        if (is_duplicate(seq, node, g, entry) && lks_pool_holders(pool, seq->tables[g][entry]) > 1)
            return false;
    return !is_duplicate(seq, node, 0, entry) || lks_pool_drafted(pool, node->pages[0]) ||
           rewind_draft_model(seq, entry);
}

static void replace_page(lks_sequence *seq, lks_pool *pool, int32_t group, int32_t entry,
                         int32_t cached)
{
    lks_pool_hold(pool, cached);
    lks_pool_drop(pool, seq->tables[group][entry]);
    seq->tables[group][entry] = cached;
    seq->synced = LKS_MIN(seq->synced, entry);
}

static void replace_duplicate(lks_sequence *seq, lks_pool *pool, const lks_id_map *all,
                              int32_t group, int32_t entry, int32_t cached)
{
    const int32_t duplicate = seq->tables[group][entry];

    for (size_t cursor = 0; lks_pool_holders(pool, duplicate) > 1;) {
        lks_sequence *other = lks_id_map_next(all, &cursor);

        assert(other); /* Only sequences hold a page that is not in the cache. */
        if (other != seq && entry < other->held.length && other->tables[group][entry] == duplicate)
            replace_page(other, pool, group, entry, cached);
    }
    replace_page(seq, pool, group, entry, cached);
}

/* Publishes one entry in all groups that hold it, or in none. */
static bool publish_entry(lks_sequence *seq, lks_pool *pool, const lks_id_map *all, int32_t entry)
{
    const lks_page_key key = {entry > 0 ? lks_pool_node(pool, seq->tables[0][entry - 1]) : NULL,
                              seq->sampling->cache_salt,
                              seq->tokens + (size_t)entry * (size_t)seq->config->page_size};
    lks_prefix_node *node = lks_pool_insert(pool, key);

    if (!node || !prepare_to_replace(seq, pool, node, entry))
        return false;
    for (int32_t g = 0; g < seq->config->n_groups; g++) {
        if (is_duplicate(seq, node, g, entry))
            replace_duplicate(seq, pool, all, g, entry, node->pages[g]);
        else if (entry >= seq->held.behind[g] && node->pages[g] == LKS_NO_PAGE)
            lks_pool_store(pool, node, g, seq->tables[g][entry]);
    }
    return true;
}

void lks_sequence_publish(lks_sequence *seq, lks_pool *pool, const lks_id_map *all,
                          int32_t confirmed)
{
    const int32_t behind = seq->held.behind[0];

    /* The next page's parent in the prefix tree is found through the last published page of group
     * 0. If the window has passed that page, the sequence can publish no more. */
    if (seq->uncacheable || (behind > 0 && seq->published <= behind))
        return;
    while ((seq->published + 1) * seq->config->page_size <= confirmed &&
           publish_entry(seq, pool, all, seq->published))
        seq->published++;
}

void lks_sequence_mark(lks_sequence *seq, lks_pool *pool, int32_t drafted)
{
    const int32_t end = drafted / seq->config->page_size;

    for (seq->marked = LKS_MAX(seq->marked, seq->held.behind[0]); seq->marked < end; seq->marked++)
        lks_pool_mark_drafted(pool, seq->tables[0][seq->marked]);
}

void lks_sequence_slide(lks_sequence *seq, lks_pool *pool, int32_t position)
{
    for (int32_t g = 0; g < seq->config->n_groups; g++) {
        const int32_t behind = lks_pages_behind(seq->config, g, position);

        while (seq->held.behind[g] < behind)
            lks_pool_drop(pool, seq->tables[g][seq->held.behind[g]++]);
    }
}

void lks_sequence_drop_pages(lks_sequence *seq, lks_pool *pool)
{
    /* The last entry first, across the groups, so that a prefix is evicted after what follows it.
     */
    for (int32_t i = seq->held.length - 1; i >= seq->held.behind[0]; i--)
        for (int32_t g = seq->config->n_groups - 1; g >= 0; g--)
            if (i >= seq->held.behind[g])
                lks_pool_drop(pool, seq->tables[g][i]);
    seq->held = (lks_footprint){0};
    seq->computed = seq->published = seq->synced = seq->draft_lag = seq->marked = 0;
    seq->uncacheable = false;
}
