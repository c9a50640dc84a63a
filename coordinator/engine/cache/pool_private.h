/* What the two halves of the pool share: pool.c has the pages, and calls saved.c for the saved
 * states. */
#pragma once

#include "coordinator/engine/cache/saved.h"
#include "coordinator/engine/id_map.h"

typedef struct {
    int32_t holders;      /* a saved state is the one holder of its pages */
    int32_t older, newer; /* neighbours in the idle ring */
    int32_t trial_holders;
    uint64_t trial; /* the one that trial_holders belongs to */
    uint64_t idle_since;
    lks_prefix_node *node; /* NULL unless it is cached */
    int32_t group;         /* in which it is cached */
    bool drafted;
} lks_page_info;

struct lks_pool {
    int32_t n_pages, page_size, state_pages;
    lks_page_info *pages; /* and one more, the head of the idle ring: its `newer` is the oldest */
    int32_t *free;        /* a stack */
    int32_t n_free, n_idle, n_cached;
    /* These own the nodes. In one table, a key could probe another's with colliding hashes. */
    lks_id_map by_hash[LKS_MAX_API_KEYS];
    int64_t n_bare; /* nodes with no page */
    uint64_t trial, evictions, n_events[LKS_MAX_API_KEYS];
    uint64_t clock; /* orders idle pages and idle states together */
    lks_cache_listener *listener;
    void *context;

    /* By status, the oldest first. */
    TAILQ_HEAD(, lks_saved_state) saved[LKS_SAVED_LOST + 1];
    int32_t n_saved[LKS_SAVED_LOST + 1];
    int32_t n_cached_states;
};

/* Numbers the event, and tells the listener. */
static inline void lks_pool_announce(lks_pool *pool, lks_cache_event event)
{
    event.number = ++pool->n_events[event.api_key];
    if (pool->listener)
        pool->listener(pool->context, &event);
}

/* A pinned state with one reference, whose pages are yet to be set. */
lks_saved_state *lks_saved_add(lks_pool *pool, int32_t position);

/* The LKS_CACHE_STATE_STORED of a state in the prefix cache. */
lks_cache_event lks_saved_event(const lks_saved_state *state);

/* The node's page has become held, or is about to become idle. */
void lks_saved_follow_page(const lks_prefix_node *node);

/* The node's page is about to be evicted, without which its state gives no hit. */
void lks_saved_leave_node(const lks_prefix_node *node);

/* Makes every state lost. */
void lks_saved_clear(lks_pool *pool);

void lks_saved_free_all(lks_pool *pool);
