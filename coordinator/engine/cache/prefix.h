/* Prefix hits: how much of a prompt the cache has, in every group. */
#pragma once

#include "coordinator/engine/cache/groups.h"
#include "coordinator/engine/cache/pool.h"

/* A path in the prefix tree, from a sequence's start. */
typedef struct {
    lks_footprint pages;         /* all cached; those behind a window may be gone */
    const lks_prefix_node *last; /* of entry pages.length - 1 */
    int32_t known;               /* entries that the tree has, though they may give no hit */
} lks_prefix;

/* The longest path, over at most max_length pages of `tokens`, at whose end each group has the
 * pages that a run from there reads, and any recurrent state is saved. */
lks_prefix lks_prefix_find(const lks_pool *pool, const lks_engine_config *config,
                           const int32_t *tokens, int32_t max_length, lks_salt salt);

/* Where a prompt's recurrent state is saved (saves.h): a little before its end, since a chat
 * template may write the start of the answer otherwise in the next turn. */
int32_t lks_prompt_save_position(const lks_engine_config *config, int32_t prompt_length);

/* Where a prompt leaves the path of an earlier one, if a state saved there would have paid; or 0.
 */
int32_t lks_shared_save_position(const lks_engine_config *config, const lks_prefix *prefix,
                                 int32_t prompt_length);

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
