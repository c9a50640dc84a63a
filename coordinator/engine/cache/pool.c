#include "coordinator/engine/cache/pool.h"

#include <assert.h>

#include <xxhash.h>

#include "base/mem.h"
#include "coordinator/engine/cache/pool_private.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tokens are hashed as they lie");

static void empty_idle_ring(lks_pool *pool)
{
    lks_page_info *head = &pool->pages[pool->n_pages];

    head->older = head->newer = pool->n_pages;
    pool->n_idle = 0;
}

lks_pool *lks_pool_create(int32_t n_pages, int32_t page_size, int32_t state_pages)
{
    lks_pool *pool = lks_alloc(1, sizeof *pool);

    pool->n_pages = n_pages;
    pool->page_size = page_size;
    pool->state_pages = state_pages;
    for (size_t status = 0; status < LKS_COUNT(pool->saved); status++)
        TAILQ_INIT(&pool->saved[status]);
    pool->pages = lks_alloc((size_t)n_pages + 1, sizeof *pool->pages);
    pool->free = lks_alloc((size_t)n_pages, sizeof *pool->free);
    for (int32_t page = n_pages - 1; page >= 0; page--)
        pool->free[pool->n_free++] = page;
    empty_idle_ring(pool);
    return pool;
}

static void free_nodes(lks_pool *pool)
{
    lks_prefix_node *node;

    for (int32_t api_key = 0; api_key < LKS_MAX_API_KEYS; api_key++) {
        for (size_t cursor = 0; (node = lks_id_map_next(&pool->by_hash[api_key], &cursor));)
            free(node);
        lks_id_map_free(&pool->by_hash[api_key]);
    }
    pool->n_bare = pool->n_cached = 0;
}

void lks_pool_destroy(lks_pool *pool)
{
    if (!pool)
        return;
    lks_saved_free_all(pool);
    free_nodes(pool);
    free(pool->pages);
    free(pool->free);
    free(pool);
}

lks_pool_counts lks_pool_count(const lks_pool *pool)
{
    const int32_t idle = pool->n_idle + pool->n_saved[LKS_SAVED_IDLE] * pool->state_pages;
    const int32_t favoured = pool->n_saved[LKS_SAVED_FAVOURED] * pool->state_pages;

    return (lks_pool_counts){.available = pool->n_free + idle + favoured,
                             .favoured = favoured,
                             .cached = pool->n_cached,
                             .cached_states = pool->n_cached_states,
                             .evictions = pool->evictions};
}

/* Where a hash goes in by_hash. Anyone can compute hashes, but not the pool's address, so prompts
 * cannot be chosen to crowd one part of the table. */
static uint64_t map_id(const lks_pool *pool, uint64_t hash)
{
    return hash * ((uintptr_t)pool | 1);
}

static void join_idle(lks_pool *pool, int32_t page)
{
    lks_page_info *head = &pool->pages[pool->n_pages], *info = &pool->pages[page];

    info->idle_since = ++pool->clock;
    info->older = head->older;
    info->newer = pool->n_pages;
    pool->pages[head->older].newer = page;
    head->older = page;
    pool->n_idle++;
}

static void leave_idle(lks_pool *pool, int32_t page)
{
    const lks_page_info *info = &pool->pages[page];

    pool->pages[info->older].newer = info->newer;
    pool->pages[info->newer].older = info->older;
    pool->n_idle--;
}

/* Removes the nodes, from this one up, that lead to no page. */
static void prune(lks_pool *pool, lks_prefix_node *node)
{
    while (node && node->n_pages == 0 && node->children == 0) {
        lks_prefix_node *parent = node->parent;

        if (parent)
            parent->children--;
        lks_id_map_remove(&pool->by_hash[node->api_key], map_id(pool, node->hash));
        pool->n_bare--;
        free(node);
        node = parent;
    }
}

/* Frees the page longest idle. */
static void evict_page(lks_pool *pool)
{
    const int32_t page = pool->pages[pool->n_pages].newer;
    lks_prefix_node *node = pool->pages[page].node;
    const lks_cache_event event = {.api_key = node->api_key,
                                   .kind = LKS_CACHE_EVICTED,
                                   .hash = node->hash,
                                   .group = pool->pages[page].group};

    lks_saved_leave_node(node);
    leave_idle(pool, page);
    pool->pages[page].node = NULL;
    pool->free[pool->n_free++] = page;
    node->pages[event.group] = LKS_NO_PAGE;
    pool->n_bare += --node->n_pages == 0;
    prune(pool, node);
    pool->n_cached--;
    pool->evictions++;
    lks_pool_announce(pool, event);
}

/* Frees the page or the saved state longest idle, or failing those a favoured state. */
static void evict(lks_pool *pool)
{
    const lks_page_info *page = &pool->pages[pool->pages[pool->n_pages].newer];
    lks_saved_state *state = TAILQ_FIRST(&pool->saved[LKS_SAVED_IDLE]);

    if (pool->n_idle > 0 && (!state || page->idle_since < state->idle_since)) {
        evict_page(pool);
        return;
    }
    if (!state)
        state = TAILQ_FIRST(&pool->saved[LKS_SAVED_FAVOURED]);
    assert(state);
    lks_saved_evict(state);
}

static bool has_too_many_nodes(const lks_pool *pool)
{
    return pool->n_bare > lks_max_bare_nodes(pool->n_pages);
}

int32_t lks_pool_take(lks_pool *pool)
{
    while (pool->n_free == 0 || (pool->n_idle > 0 && has_too_many_nodes(pool)))
        evict(pool);

    const int32_t page = pool->free[--pool->n_free];

    pool->pages[page].holders = 1;
    pool->pages[page].drafted = false;
    return page;
}

lks_saved_state *lks_pool_take_state(lks_pool *pool, int32_t position)
{
    lks_saved_state *state = lks_saved_add(pool, position);

    for (int32_t i = 0; i < pool->state_pages; i++)
        state->pages[i] = lks_pool_take(pool);
    return state;
}

void lks_pool_hold(lks_pool *pool, int32_t page)
{
    lks_page_info *info = &pool->pages[page];

    assert(info->holders > 0 || info->node);
    if (info->holders++ > 0)
        return;
    leave_idle(pool, page);
    lks_saved_follow_page(info->node);
}

void lks_pool_drop(lks_pool *pool, int32_t page)
{
    lks_page_info *info = &pool->pages[page];

    assert(info->holders > 0);
    if (--info->holders > 0)
        return;
    if (!info->node) {
        pool->free[pool->n_free++] = page;
        return;
    }
    lks_saved_follow_page(info->node);
    join_idle(pool, page);
}

void lks_pool_mark_drafted(lks_pool *pool, int32_t page)
{
    pool->pages[page].drafted = true;
}

bool lks_pool_drafted(const lks_pool *pool, int32_t page)
{
    return pool->pages[page].drafted;
}

int32_t lks_pool_holders(const lks_pool *pool, int32_t page)
{
    return pool->pages[page].holders;
}

void lks_pool_start_trial(lks_pool *pool)
{
    pool->trial++;
}

int32_t lks_pool_try(lks_pool *pool, int32_t page, int32_t holders)
{
    lks_page_info *info = &pool->pages[page];
    const int32_t before = info->trial == pool->trial ? info->trial_holders : info->holders;

    info->trial = pool->trial;
    info->trial_holders = before + holders;
    return (info->trial_holders == 0) - (before == 0);
}

static size_t page_bytes(const lks_pool *pool)
{
    return (size_t)pool->page_size * sizeof(int32_t);
}

static lks_page_key key_of(const lks_pool *pool, const lks_prefix_node *node)
{
    const lks_salt salt = {(const char *)(node->tokens + pool->page_size), node->salt_size,
                           node->api_key};

    return (lks_page_key){node->parent, salt, node->tokens};
}

static int32_t api_key_of(lks_page_key key)
{
    return key.parent ? key.parent->api_key : key.salt.api_key;
}

static uint64_t hash_before(lks_page_key key)
{
    if (key.parent)
        return key.parent->hash;
    return key.salt.size > 0 ? XXH3_64bits(key.salt.data, key.salt.size) : 0;
}

static uint64_t hash_of(const lks_pool *pool, lks_page_key key)
{
    return XXH3_64bits_withSeed(key.tokens, page_bytes(pool), hash_before(key));
}

/* `node` has the hash of `key`, but XXH3 is not cryptographic, so their contents may still differ.
 */
static bool has_key(const lks_pool *pool, const lks_prefix_node *node, lks_page_key key)
{
    const lks_page_key have = key_of(pool, node);

    return have.parent == key.parent && (key.parent || lks_salt_equal(have.salt, key.salt)) &&
           memcmp(have.tokens, key.tokens, page_bytes(pool)) == 0;
}

lks_prefix_node *lks_pool_find(const lks_pool *pool, lks_page_key key)
{
    lks_prefix_node *node =
        lks_id_map_get(&pool->by_hash[api_key_of(key)], map_id(pool, hash_of(pool, key)));

    return node && has_key(pool, node, key) ? node : NULL;
}

static lks_cache_event stored_event(const lks_pool *pool, int32_t page)
{
    const lks_prefix_node *node = pool->pages[page].node;

    return (lks_cache_event){.api_key = node->api_key,
                             .number = pool->n_events[node->api_key],
                             .kind = LKS_CACHE_STORED,
                             .hash = node->hash,
                             .group = pool->pages[page].group,
                             .first = !node->parent,
                             .parent_hash = hash_before(key_of(pool, node)),
                             .tokens = node->tokens};
}

static lks_prefix_node *add_node(lks_pool *pool, lks_page_key key, uint64_t hash)
{
    const size_t salt_size = key.parent ? 0 : key.salt.size;
    lks_prefix_node *node = lks_alloc(1, sizeof *node + page_bytes(pool) + salt_size);

    *node = (lks_prefix_node){key.parent, .hash = hash, .api_key = api_key_of(key),
                              .salt_size = salt_size};
    for (size_t g = 0; g < LKS_COUNT(node->pages); g++)
        node->pages[g] = LKS_NO_PAGE;
    memcpy(node->tokens, key.tokens, page_bytes(pool));
    if (salt_size > 0)
        memcpy(node->tokens + pool->page_size, key.salt.data, salt_size);
    if (key.parent)
        key.parent->children++;
    lks_id_map_add(&pool->by_hash[node->api_key], map_id(pool, hash), node);
    pool->n_bare++;
    return node;
}

lks_prefix_node *lks_pool_insert(lks_pool *pool, lks_page_key key)
{
    const uint64_t hash = hash_of(pool, key);
    lks_prefix_node *node = lks_id_map_get(&pool->by_hash[api_key_of(key)], map_id(pool, hash));

    if (!node)
        return add_node(pool, key, hash);
    return has_key(pool, node, key) ? node : NULL;
}

void lks_pool_store(lks_pool *pool, lks_prefix_node *node, int32_t group, int32_t page)
{
    lks_page_info *info = &pool->pages[page];

    assert(info->holders > 0 && !info->node && node->pages[group] == LKS_NO_PAGE);
    info->node = node;
    info->group = group;
    node->pages[group] = page;
    pool->n_bare -= node->n_pages++ == 0;
    pool->n_cached++;
    lks_pool_announce(pool, stored_event(pool, page));
}

lks_prefix_node *lks_pool_node(const lks_pool *pool, int32_t page)
{
    return pool->pages[page].node;
}

void lks_pool_clear(lks_pool *pool)
{
    lks_saved_clear(pool);
    for (int32_t page = 0; page < pool->n_pages; page++) {
        lks_page_info *info = &pool->pages[page];

        if (info->node && info->holders == 0)
            pool->free[pool->n_free++] = page;
        info->node = NULL;
    }
    empty_idle_ring(pool);
    free_nodes(pool);
    /* Past the first, a key with no events has never had a page, and may not exist. */
    for (int32_t api_key = 0; api_key < LKS_MAX_API_KEYS; api_key++)
        if (api_key == 0 || pool->n_events[api_key] > 0)
            lks_pool_announce(pool,
                              (lks_cache_event){.api_key = api_key, .kind = LKS_CACHE_CLEARED});
}

void lks_pool_listen(lks_pool *pool, lks_cache_listener *listener, void *context)
{
    pool->listener = listener;
    pool->context = context;
}

static int32_t page_before(const lks_pool *pool, int32_t page)
{
    const lks_prefix_node *parent = pool->pages[page].node->parent;

    return parent ? parent->pages[pool->pages[page].group] : LKS_NO_PAGE;
}

static void tell_of_page(const lks_pool *pool, int32_t page, lks_cache_listener *listener,
                         void *context)
{
    const lks_saved_state *state = pool->pages[page].node->state;
    lks_cache_event event = stored_event(pool, page);

    listener(context, &event);
    if (!state)
        return;
    event = lks_saved_event(state);
    listener(context, &event);
}

uint64_t lks_pool_snapshot(const lks_pool *pool, int32_t api_key, lks_cache_listener *listener,
                           void *context)
{
    bool *told = lks_alloc((size_t)pool->n_pages, sizeof *told);
    int32_t *path = lks_alloc((size_t)pool->n_pages, sizeof *path);

    for (int32_t page = 0; listener && page < pool->n_pages; page++) {
        int32_t depth = 0;

        if (!pool->pages[page].node || pool->pages[page].node->api_key != api_key)
            continue;
        for (int32_t up = page; up != LKS_NO_PAGE && !told[up]; up = page_before(pool, up)) {
            told[up] = true;
            path[depth++] = up;
        }
        while (depth > 0)
            tell_of_page(pool, path[--depth], listener, context);
    }
    free(told);
    free(path);
    return pool->n_events[api_key];
}
