#include "coordinator/engine/cache/saved.h"

#include <assert.h>

#include "base/mem.h"
#include "coordinator/engine/cache/pool_private.h"

static void enlist(lks_saved_state *state, int status)
{
    lks_pool *pool = state->pool;

    state->status = status;
    state->idle_since = ++pool->clock;
    TAILQ_INSERT_TAIL(&pool->saved[status], state, link);
    pool->n_saved[status]++;
}

static void delist(lks_saved_state *state)
{
    TAILQ_REMOVE(&state->pool->saved[state->status], state, link);
    state->pool->n_saved[state->status]--;
}

static void move(lks_saved_state *state, int status)
{
    delist(state);
    enlist(state, status);
}

lks_saved_state *lks_saved_add(lks_pool *pool, int32_t position)
{
    lks_saved_state *state =
        lks_alloc(1, sizeof *state + (size_t)pool->state_pages * sizeof *state->pages);

    *state = (lks_saved_state){.position = position, .references = 1, .pool = pool};
    enlist(state, LKS_SAVED_PINNED);
    return state;
}

static void unstore(lks_saved_state *state)
{
    lks_prefix_node *node = state->node;

    if (!node)
        return;
    node->state = NULL;
    state->node = NULL;
    state->pool->n_cached_states--;
    lks_pool_announce(state->pool, (lks_cache_event){.api_key = node->api_key,
                                                     .kind = LKS_CACHE_STATE_EVICTED,
                                                     .hash = node->hash});
}

void lks_saved_take_over(lks_saved_state *state)
{
    assert(lks_saved_exists(state));
    unstore(state);
    move(state, LKS_SAVED_LOST);
    if (state->references > 0)
        return;
    delist(state);
    free(state);
}

void lks_saved_evict(lks_saved_state *state)
{
    lks_pool *pool = state->pool;

    for (int32_t i = pool->state_pages - 1; i >= 0; i--) {
        pool->pages[state->pages[i]].holders = 0;
        pool->free[pool->n_free++] = state->pages[i];
    }
    lks_saved_take_over(state);
}

lks_saved_state *lks_saved_retain(lks_saved_state *state)
{
    if (state)
        state->references++;
    return state;
}

void lks_saved_release(lks_saved_state *state)
{
    if (!state || --state->references > 0 || state->node)
        return;
    if (lks_saved_exists(state)) {
        lks_saved_evict(state);
        return;
    }
    delist(state);
    free(state);
}

void lks_saved_touch(lks_saved_state *state)
{
    if (!lks_saved_exists(state))
        return;

    const bool favoured = state->hits == LKS_SHARED_HITS &&
                          (!state->node || state->pool->pages[state->node->pages[0]].holders > 0);

    move(state, favoured ? LKS_SAVED_FAVOURED : LKS_SAVED_IDLE);
}

void lks_saved_pin(lks_saved_state *state)
{
    move(state, LKS_SAVED_PINNED);
}

void lks_saved_count_hits(lks_saved_state *state, int32_t hits)
{
    state->hits = LKS_MIN(state->hits + hits, LKS_SHARED_HITS);
}

void lks_saved_store(lks_saved_state *state, lks_prefix_node *node)
{
    assert(lks_saved_exists(state) && !state->node && !node->state);
    state->node = node;
    node->state = state;
    state->pool->n_cached_states++;
    lks_saved_touch(state);
    lks_pool_announce(state->pool, lks_saved_event(state));
}

lks_cache_event lks_saved_event(const lks_saved_state *state)
{
    return (lks_cache_event){.api_key = state->node->api_key,
                             .number = state->pool->n_events[state->node->api_key],
                             .kind = LKS_CACHE_STATE_STORED,
                             .hash = state->node->hash};
}

void lks_saved_follow_page(const lks_prefix_node *node)
{
    lks_saved_state *state = node->state;

    if (state && state->hits == LKS_SHARED_HITS && state->status != LKS_SAVED_PINNED)
        lks_saved_touch(state);
}

void lks_saved_leave_node(const lks_prefix_node *node)
{
    lks_saved_state *state = node->state;

    if (state && state->status == LKS_SAVED_PINNED)
        unstore(state);
    else if (state)
        lks_saved_evict(state);
}

void lks_saved_clear(lks_pool *pool)
{
    for (int status = LKS_SAVED_IDLE; status <= LKS_SAVED_FAVOURED; status++) {
        for (lks_saved_state *state = TAILQ_FIRST(&pool->saved[status]), *next; state;
             state = next) {
            next = TAILQ_NEXT(state, link);
            state->node = NULL; /* One event tells of the whole cache. */
            lks_saved_evict(state);
        }
    }
    pool->n_cached_states = 0;
}

void lks_saved_free_all(lks_pool *pool)
{
    for (size_t status = 0; status < LKS_COUNT(pool->saved); status++) {
        for (lks_saved_state *state = TAILQ_FIRST(&pool->saved[status]), *next; state;
             state = next) {
            next = TAILQ_NEXT(state, link);
            free(state);
        }
    }
}
