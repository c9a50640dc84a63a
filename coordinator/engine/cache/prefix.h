/* Prefix hits: how much of a prompt the cache has, in every group. */
#pragma once

#include "coordinator/engine/cache/groups.h"
#include "coordinator/engine/cache/pool.h"

/* A path in the prefix tree, from a sequence's start. */
typedef struct {
    lks_footprint pages;         /* all cached; those behind a window may be gone */
    const lks_prefix_node *last; /* of entry pages.length - 1 */
} lks_prefix;

/* The longest path, over at most max_length pages of `tokens`, at whose end each group has the
 * pages that a run from there reads. */
lks_prefix lks_prefix_find(const lks_pool *pool, const lks_engine_config *config,
                           const int32_t *tokens, int32_t max_length, lks_salt salt);

/* Lists the pages of a prefix, last first. */
typedef struct {
    int32_t entry, group, page;

    const lks_prefix *prefix;
    const lks_prefix_node *node; /* of `entry` */
    int32_t n_groups;
} lks_prefix_cursor;

/* It stands before the first page, and borrows `prefix`. */
lks_prefix_cursor lks_prefix_pages(const lks_engine_config *config, const lks_prefix *prefix);

/* False ends the list. */
bool lks_prefix_next(lks_prefix_cursor *cursor);
