/* Cache groups, and the page rule: how many pages a sequence holds and a run needs.
 *
 * A cache group is a set of layers with one attention window. A sequence has a page table for each
 * group. The tables are equally long, and all take their pages from one pool. A group with a
 * sliding window frees the pages that fall behind it.
 *
 *     entry                 0     1     2     3     4
 *     group 0, full       [ 7 ] [ 2 ] [ 9 ] [ 4 ] [ 8 ]     behind[0] = 0
 *     group 1, windowed     -     -     -   [ 5 ] [ 0 ]     behind[1] = 3, length = 5
 *
 * A draft model keeps its KV in a cache of its own, under the page numbers of group 0. */
#pragma once

#include "base/macros.h"
#include "coordinator/engine/config.h"

/* The entries of a sequence's page tables that have pages: in group g, from behind[g] to length. */
typedef struct {
    int32_t length;
    int32_t behind[LKS_MAX_CACHE_GROUPS];
} lks_footprint;

/* The entries of one page table that `tokens` fill, the last perhaps in part. */
static inline int32_t lks_table_length(const lks_engine_config *config, int32_t tokens)
{
    return (tokens + config->page_size - 1) >> __builtin_ctz((unsigned)config->page_size);
}

/* The page rule: the pages that a run takes from the pool, if it writes up to position `end` and
 * its tables have `length` entries so far. */
static inline int64_t lks_pages_needed(const lks_engine_config *config, int32_t length, int32_t end)
{
    return (int64_t)config->n_groups * LKS_MAX(lks_table_length(config, end) - length, 0);
}

/* Users count whole pages, which hold page_size tokens in every layer and so are one page of the
 * pool for each group. The page rule that they see is then the same for all models. Rounds down. */
static inline int32_t lks_whole_pages(const lks_engine_config *config, int32_t pages)
{
    return pages / config->n_groups;
}

static inline int32_t lks_whole_pages_up(const lks_engine_config *config, int32_t pages)
{
    return LKS_CEIL_DIV(pages, config->n_groups);
}

/* The pages that are set aside for the recurrent states of this many slots. Users never see them.
 */
static inline int32_t lks_reserved_pages(const lks_engine_config *config, int32_t slots)
{
    return config->reserves_states ? slots * config->state_pages : 0;
}

/* The pages that a sequence's recurrent state takes from those that a scheduler counts. */
static inline int32_t lks_charged_state_pages(const lks_engine_config *config)
{
    return config->reserves_states ? 0 : config->state_pages;
}

/* The whole pages that users are told of. */
static inline int32_t lks_total_pages(const lks_engine_config *config)
{
    return lks_whole_pages(config, config->n_pages - lks_reserved_pages(config, config->max_seqs));
}

/* The leading entries of a group's table that a run from `position` on does not read. */
int32_t lks_pages_behind(const lks_engine_config *config, int32_t group, int32_t position);

/* The full pages that a run from `position` reads: what a prefix hit or a fork shares. */
lks_footprint lks_footprint_at(const lks_engine_config *config, int32_t position);

/* False if some group has freed a page that a run from `position` would read. */
bool lks_can_run_from(const lks_engine_config *config, const lks_footprint *held, int32_t position);

static inline int64_t lks_pages_held(const lks_engine_config *config, const lks_footprint *held)
{
    int64_t pages = 0;

    for (int32_t g = 0; g < config->n_groups; g++)
        pages += held->length - held->behind[g];
    return pages;
}

/* For schedulers. A window moves only when a step is reported, so a group with one holds at most
 * that window and the tokens of the steps in flight. */

/* The position up to which a sequence may write before its next report. Beyond it, a group would
 * hold more than that, or the sequence more than the pool. */
int64_t lks_write_limit(const lks_engine_config *config, const lks_footprint *held);

/* The most pages that a sequence has to add to those it holds, to get to `end` in such steps. */
int32_t lks_pages_to_reach(const lks_engine_config *config, const lks_footprint *held, int32_t end);

/* The most tokens that one sequence can compute in this cache, besides a round's drafts.
 * INT32_MAX if every group has a window, and they all fit. */
int32_t lks_cache_room(const lks_engine_config *config);
