#include "coordinator/engine/cache/prefix.h"

lks_prefix lks_prefix_find(const lks_pool *pool, const lks_engine_config *config,
                           const int32_t *tokens, int32_t max_length, lks_salt salt)
{
    lks_footprint cached = {0}; /* in each group, the pages since the last that is missing */
    lks_prefix_node *node = NULL;
    const lks_prefix_node *last = NULL;
    int32_t hit = 0;

    for (; cached.length < max_length; tokens += config->page_size) {
        node = lks_pool_find(pool, (lks_page_key){node, salt, tokens});
        if (!node)
            break;
        cached.length++;
        for (int32_t g = 0; g < config->n_groups; g++)
            if (node->pages[g] == LKS_NO_PAGE)
                cached.behind[g] = cached.length;
        if (lks_can_run_from(config, &cached, cached.length * config->page_size)) {
            hit = cached.length * config->page_size;
            last = node;
        }
    }
    return (lks_prefix){lks_footprint_at(config, hit), last};
}

lks_prefix_cursor lks_prefix_pages(const lks_engine_config *config, const lks_prefix *prefix)
{
    return (lks_prefix_cursor){.entry = prefix->pages.length - 1,
                               .group = -1,
                               .prefix = prefix,
                               .node = prefix->last,
                               .n_groups = config->n_groups};
}

bool lks_prefix_next(lks_prefix_cursor *c)
{
    const int32_t *behind = c->prefix->pages.behind;

    /* No group reaches further back than group 0. */
    for (; c->entry >= behind[0]; c->entry--, c->group = -1, c->node = c->node->parent) {
        while (++c->group < c->n_groups) {
            c->page = c->node->pages[c->group];
            if (c->entry >= behind[c->group])
                return true;
        }
    }
    return false;
}
