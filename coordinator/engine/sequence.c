#include "coordinator/engine/sequence.h"

#include "base/mem.h"

lks_sequence *lks_sequence_create(uint64_t id, const int32_t *tokens, int32_t length,
                                  int32_t prompt_length, const lks_sampling *sampling,
                                  int32_t page_size)
{
    lks_sequence *seq = lks_alloc(1, sizeof *seq);

    *seq = (lks_sequence){.id = id,
                          .slot = LKS_NO_SLOT,
                          .prompt_length = prompt_length,
                          .length = length,
                          .max_length = prompt_length + sampling->max_tokens,
                          .next_score = sampling->prompt_logprobs >= 0 ? 1 : prompt_length,
                          .page_size = page_size,
                          .sampling = lks_sampling_copy(sampling)};
    /* Left unzeroed, so that room for a long output costs nothing until it is used. */
    seq->tokens = lks_realloc(NULL, (size_t)seq->max_length, sizeof *seq->tokens);
    seq->pages =
        lks_realloc(NULL, (size_t)lks_sequence_pages(seq, seq->max_length + LKS_MAX_DRAFTS),
                    sizeof *seq->pages);
    memcpy(seq->tokens, tokens, (size_t)length * sizeof *tokens);
    return seq;
}

void lks_sequence_destroy(lks_sequence *seq)
{
    free(seq->tokens);
    free(seq->pages);
    free(seq->sampling);
    free(seq);
}

int32_t lks_sequence_goal(const lks_sequence *seq)
{
    /* Only a run's last rows can have logits, and those of the prompt's last token would be
     * sampled. So a sequence that only scores stops before that token. */
    if (seq->max_length == seq->prompt_length && seq->sampling->prompt_logprobs >= 0)
        return LKS_MAX(seq->prompt_length - 1, 1);
    return seq->length + seq->pending;
}

int32_t lks_sequence_left(const lks_sequence *seq)
{
    const bool last_in_flight = seq->pending > 0 && seq->length + seq->pending == seq->max_length;

    if (seq->finish != LKS_REASON_NONE || last_in_flight)
        return 0;
    return lks_sequence_goal(seq) - seq->computed;
}

lks_prefix lks_prefix_find(const lks_pool *pool, const int32_t *tokens, int32_t max_pages,
                           const lks_engine_config *config, lks_salt salt)
{
    lks_prefix prefix = {0};
    lks_link *link = NULL;
    int32_t last_gap = 0; /* the pages up to the last that is gone */

    for (int32_t n = 1; n <= max_pages; n++, tokens += config->page_size) {
        const int32_t behind = lks_pages_behind(config, n * config->page_size);

        link = lks_pool_find(pool, (lks_page_key){link, salt, tokens});
        if (!link)
            break;
        if (link->page == LKS_NO_PAGE)
            last_gap = n;
        if (last_gap <= behind)
            prefix = (lks_prefix){n, behind, link};
    }
    return prefix;
}

lks_prefix lks_sequence_find_prefix(const lks_sequence *seq, const lks_pool *pool,
                                    const lks_engine_config *config)
{
    /* The first position to predict. The token before it has to be computed. */
    const int32_t next = seq->next_score < seq->prompt_length
                             ? seq->next_score
                             : LKS_MIN(seq->length, lks_sequence_goal(seq));

    return lks_prefix_find(pool, seq->tokens, (next - 1) / seq->page_size, config,
                           seq->sampling->cache_salt);
}

void lks_sequence_take_prefix(lks_sequence *seq, lks_pool *pool, lks_prefix prefix)
{
    const lks_link *link = prefix.last;

    seq->marked = prefix.n_pages;
    for (int32_t i = prefix.n_pages - 1; i >= prefix.behind; i--, link = link->parent) {
        lks_pool_hold(pool, link->page);
        seq->pages[i] = link->page;
        if (!lks_pool_drafted(pool, link->page))
            seq->marked = i;
    }
    seq->behind = prefix.behind;
    seq->n_pages = seq->published = prefix.n_pages;
    seq->computed = prefix.n_pages * seq->page_size;
    seq->draft_lag = seq->computed - seq->marked * seq->page_size;
}

void lks_sequence_share(lks_sequence *seq, lks_pool *pool, const lks_sequence *parent)
{
    seq->n_pages = seq->computed / seq->page_size;
    for (int32_t i = seq->behind; i < seq->n_pages; i++) {
        lks_pool_hold(pool, parent->pages[i]);
        seq->pages[i] = parent->pages[i];
    }
    seq->published = LKS_MIN(parent->published, seq->n_pages);
    seq->sealed = parent->sealed && seq->computed > 0;
    seq->draft_lag = LKS_MAX(seq->computed - (parent->computed - parent->draft_lag), 0);
}

void lks_sequence_grow(lks_sequence *seq, lks_pool *pool, int32_t n)
{
    while (seq->n_pages < lks_sequence_pages(seq, n))
        seq->pages[seq->n_pages++] = lks_pool_take(pool);
}

/* Puts the draft model back to the start of a page, unless a round in flight leaves it open how far
 * back that is. */
static bool lose_drafted(lks_sequence *seq, int32_t page)
{
    if (seq->drafts > 0 && seq->finish == LKS_REASON_NONE)
        return false;
    seq->draft_lag = LKS_MAX(seq->draft_lag, seq->computed - page * seq->page_size);
    seq->marked = LKS_MIN(seq->marked, page);
    return true;
}

void lks_sequence_publish(lks_sequence *seq, lks_pool *pool, int32_t confirmed)
{
    /* If the window has passed its last cached page, it has nothing to link the next one to. */
    if (seq->behind > 0 && seq->published <= seq->behind)
        return;
    while (!seq->sealed && (seq->published + 1) * seq->page_size <= confirmed) {
        const int32_t i = seq->published, own = seq->pages[i];
        const lks_page_key key = {i > 0 ? lks_pool_link(pool, seq->pages[i - 1]) : NULL,
                                  seq->sampling->cache_salt,
                                  seq->tokens + (size_t)i * (size_t)seq->page_size};
        const int32_t cached = lks_pool_publish(pool, own, key);

        if (cached != own) {
            /* Equal tokens give equal bits, so the cached twin can stand in for ours. That would
             * part us from a fork that shares ours, so then we try again after a later step. */
            if (cached == LKS_NO_PAGE || lks_pool_holders(pool, own) > 1)
                return;
            if (!lks_pool_drafted(pool, cached) && !lose_drafted(seq, i))
                return;
            lks_pool_hold(pool, cached);
            lks_pool_drop(pool, own);
            seq->pages[i] = cached;
            seq->synced = LKS_MIN(seq->synced, i);
        }
        seq->published++;
    }
}

void lks_sequence_mark(lks_sequence *seq, lks_pool *pool, int32_t drafted)
{
    const int32_t pages = drafted / seq->page_size;

    for (seq->marked = LKS_MAX(seq->marked, seq->behind); seq->marked < pages; seq->marked++)
        lks_pool_mark_drafted(pool, seq->pages[seq->marked]);
}

void lks_sequence_slide(lks_sequence *seq, lks_pool *pool, int32_t behind)
{
    while (seq->behind < behind)
        lks_pool_drop(pool, seq->pages[seq->behind++]);
}

void lks_sequence_drop_pages(lks_sequence *seq, lks_pool *pool)
{
    while (seq->n_pages > seq->behind)
        lks_pool_drop(pool, seq->pages[--seq->n_pages]);
    seq->computed = seq->n_pages = seq->behind = seq->published = seq->synced = 0;
    seq->draft_lag = seq->marked = 0;
    seq->sealed = false;
}
