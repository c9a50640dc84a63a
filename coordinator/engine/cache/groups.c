#include "coordinator/engine/cache/groups.h"

/* The tokens before a position that a run from there reads. This is at least a page, since a
 * sequence finds its place in the prefix cache through its last full page. A draft model may start
 * one token earlier than the run. */
static int64_t lookback(const lks_engine_config *config, int32_t group)
{
    if (config->windows[group] == 0)
        return INT32_MAX;
    return LKS_MAX(config->windows[group] - 1, config->page_size) + lks_has_draft_model(config);
}

static int64_t full_pages(const lks_engine_config *config, int64_t tokens)
{
    return tokens >> __builtin_ctz((unsigned)config->page_size);
}

int32_t lks_pages_behind(const lks_engine_config *config, int32_t group, int32_t position)
{
    return (int32_t)full_pages(config, LKS_MAX(position - lookback(config, group), 0));
}

lks_footprint lks_footprint_at(const lks_engine_config *config, int32_t position)
{
    lks_footprint footprint = {.length = (int32_t)full_pages(config, position)};

    for (int32_t g = 0; g < config->n_groups; g++)
        footprint.behind[g] = lks_pages_behind(config, g, position);
    return footprint;
}

bool lks_can_run_from(const lks_engine_config *config, const lks_footprint *held, int32_t position)
{
    for (int32_t g = 0; g < config->n_groups; g++)
        if (held->behind[g] > lks_pages_behind(config, g, position))
            return false;
    return true;
}

/* The most pages that a group holds while `unconfirmed` tokens are in flight. It keeps the window
 * of the last confirmed token, so that a fork can compute that token again, and that window may
 * start inside a page. For full attention, more than any table has. */
static int64_t most_held(const lks_engine_config *config, int32_t group, int64_t unconfirmed)
{
    return full_pages(config, unconfirmed + lookback(config, group) + config->page_size) + 1;
}

static int64_t most_in_flight(const lks_engine_config *config)
{
    return LKS_MAX_IN_FLIGHT * ((int64_t)config->max_step_tokens + config->speculation.tokens);
}

/* The most that the page tables of one sequence can hold. */
static int64_t table_pages(const lks_engine_config *config)
{
    return config->n_pages - lks_reserved_pages(config, config->max_seqs) -
           lks_charged_state_pages(config);
}

int64_t lks_write_limit(const lks_engine_config *config, const lks_footprint *held)
{
    const int64_t room = table_pages(config) - lks_pages_held(config, held);
    int64_t length = held->length + room / config->n_groups;

    for (int32_t g = 0; g < config->n_groups; g++)
        length = LKS_MIN(length, held->behind[g] + most_held(config, g, most_in_flight(config)));
    return length * config->page_size;
}

int32_t lks_pages_to_reach(const lks_engine_config *config, const lks_footprint *held, int32_t end)
{
    int64_t pages = lks_pages_needed(config, held->length, end);

    if (pages == 0)
        return 0;
    /* Less those that the windows free on the way. */
    for (int32_t g = 0; g < config->n_groups; g++) {
        const int64_t unfreed = lks_table_length(config, end) - held->behind[g];

        pages -= LKS_MAX(unfreed - most_held(config, g, most_in_flight(config)), 0);
    }
    return (int32_t)LKS_MIN(pages, table_pages(config) - lks_pages_held(config, held));
}

/* Whether tables of this length fit the pool, for a sequence that computes a token at a time. */
static bool fits_alone(const lks_engine_config *config, int64_t length)
{
    int64_t pages = 0;

    for (int32_t g = 0; g < config->n_groups; g++)
        pages += LKS_MIN(length, most_held(config, g, 1 + config->speculation.tokens));
    return pages <= table_pages(config);
}

int32_t lks_cache_room(const lks_engine_config *config)
{
    int64_t fits = 0, too_long = (int64_t)config->n_pages + 1;

    if (fits_alone(config, too_long))
        return INT32_MAX;
    while (too_long - fits > 1) {
        const int64_t length = (fits + too_long) / 2;

        if (fits_alone(config, length))
            fits = length;
        else
            too_long = length;
    }
    return (int32_t)LKS_MAX(fits * config->page_size - config->speculation.tokens, 0);
}
