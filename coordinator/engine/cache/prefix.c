#include "coordinator/engine/cache/prefix.h"

enum { MOST_REWRITTEN = 32 }; /* tokens at a prompt's end */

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
        if ((!config->state_pages || node->state) &&
            lks_can_run_from(config, &cached, cached.length * config->page_size)) {
            hit = cached.length * config->page_size;
            last = node;
        }
    }
    return (lks_prefix){lks_footprint_at(config, hit), last, cached.length};
}

int32_t lks_prompt_save_position(const lks_engine_config *config, int32_t prompt_length)
{
    const int32_t margin = LKS_MAX(LKS_MIN(config->state_spacing / 4, MOST_REWRITTEN), 1);

    return LKS_MAX(prompt_length - margin, 0) / config->page_size * config->page_size;
}

int32_t lks_shared_save_position(const lks_engine_config *config, const lks_prefix *prefix,
                                 int32_t prompt_length)
{
    const int32_t hit = prefix->pages.length * config->page_size;
    const int32_t position =
        LKS_MIN(prefix->known * config->page_size, lks_prompt_save_position(config, prompt_length));

    return config->state_pages && position - hit >= config->state_spacing ? position : 0;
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
