#include "coordinator/engine/pool.h"

#include <assert.h>

#include <xxhash.h>

#include "base/mem.h"
#include "coordinator/engine/id_map.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tokens are hashed as they lie");

typedef struct {
    int32_t holders;
    int32_t older, newer; /* neighbours in the idle ring */
    int32_t trial_holders;
    uint64_t trial; /* the one that trial_holders belongs to */
    lks_link *link; /* NULL unless it is cached */
    bool drafted;
} page_info;

struct lks_pool {
    int32_t n_pages, page_size;
    page_info *pages; /* and one more, the head of the idle ring: its `newer` is the oldest */
    int32_t *free;    /* a stack */
    int32_t n_free, n_idle, n_cached;
    /* These own the links. In one table, a key could probe another's with colliding hashes. */
    lks_id_map by_hash[LKS_MAX_API_KEYS];
    int64_t n_links;
    uint64_t trial, evictions, n_events[LKS_MAX_API_KEYS];
    lks_cache_listener *listener;
    void *context;
};

static void empty_idle_ring(lks_pool *pool)
{
    page_info *head = &pool->pages[pool->n_pages];

    head->older = head->newer = pool->n_pages;
    pool->n_idle = 0;
}

lks_pool *lks_pool_create(int32_t n_pages, int32_t page_size)
{
    lks_pool *pool = lks_alloc(1, sizeof *pool);

    pool->n_pages = n_pages;
    pool->page_size = page_size;
    pool->pages = lks_alloc((size_t)n_pages + 1, sizeof *pool->pages);
    pool->free = lks_alloc((size_t)n_pages, sizeof *pool->free);
    for (int32_t page = n_pages - 1; page >= 0; page--)
        pool->free[pool->n_free++] = page;
    empty_idle_ring(pool);
    return pool;
}

static void free_links(lks_pool *pool)
{
    lks_link *link;

    for (int32_t api_key = 0; api_key < LKS_MAX_API_KEYS; api_key++) {
        for (size_t cursor = 0; (link = lks_id_map_next(&pool->by_hash[api_key], &cursor));)
            free(link);
        lks_id_map_free(&pool->by_hash[api_key]);
    }
    pool->n_links = pool->n_cached = 0;
}

void lks_pool_destroy(lks_pool *pool)
{
    if (!pool)
        return;
    free_links(pool);
    free(pool->pages);
    free(pool->free);
    free(pool);
}

lks_pool_counts lks_pool_count(const lks_pool *pool)
{
    return (lks_pool_counts){.available = pool->n_free + pool->n_idle,
                             .cached = pool->n_cached,
                             .evictions = pool->evictions};
}

/* Where a hash goes in by_hash. Anyone can compute hashes, but not the pool's address, so prompts
 * cannot be chosen to crowd one part of the table. */
static uint64_t map_id(const lks_pool *pool, uint64_t hash)
{
    return hash * ((uintptr_t)pool | 1);
}

static void announce(lks_pool *pool, lks_cache_event event)
{
    event.number = ++pool->n_events[event.api_key];
    if (pool->listener)
        pool->listener(pool->context, &event);
}

static void join_idle(lks_pool *pool, int32_t page)
{
    page_info *head = &pool->pages[pool->n_pages], *info = &pool->pages[page];

    info->older = head->older;
    info->newer = pool->n_pages;
    pool->pages[head->older].newer = page;
    head->older = page;
    pool->n_idle++;
}

static void leave_idle(lks_pool *pool, int32_t page)
{
    const page_info *info = &pool->pages[page];

    pool->pages[info->older].newer = info->newer;
    pool->pages[info->newer].older = info->older;
    pool->n_idle--;
}

/* Removes the links, from this one up, that lead to no page. */
static void prune(lks_pool *pool, lks_link *link)
{
    while (link && link->page == LKS_NO_PAGE && link->children == 0) {
        lks_link *parent = link->parent;

        if (parent)
            parent->children--;
        lks_id_map_remove(&pool->by_hash[link->api_key], map_id(pool, link->hash));
        pool->n_links--;
        free(link);
        link = parent;
    }
}

/* Frees the page longest idle. */
static void evict(lks_pool *pool)
{
    assert(pool->n_idle > 0);

    const int32_t page = pool->pages[pool->n_pages].newer;
    lks_link *link = pool->pages[page].link;
    const lks_cache_event event = {
        .api_key = link->api_key, .kind = LKS_CACHE_EVICTED, .hash = link->hash};

    leave_idle(pool, page);
    pool->pages[page].link = NULL;
    pool->free[pool->n_free++] = page;
    link->page = LKS_NO_PAGE;
    prune(pool, link);
    pool->n_cached--;
    pool->evictions++;
    announce(pool, event);
}

static bool has_too_many_links(const lks_pool *pool)
{
    return pool->n_links - pool->n_cached > lks_max_bare_links(pool->n_pages);
}

int32_t lks_pool_take(lks_pool *pool)
{
    while (pool->n_free == 0 || (pool->n_idle > 0 && has_too_many_links(pool)))
        evict(pool);

    const int32_t page = pool->free[--pool->n_free];

    pool->pages[page].holders = 1;
    pool->pages[page].drafted = false;
    return page;
}

void lks_pool_hold(lks_pool *pool, int32_t page)
{
    page_info *info = &pool->pages[page];

    assert(info->holders > 0 || info->link);
    if (info->holders++ == 0)
        leave_idle(pool, page);
}

void lks_pool_drop(lks_pool *pool, int32_t page)
{
    page_info *info = &pool->pages[page];

    assert(info->holders > 0);
    if (--info->holders > 0)
        return;
    if (info->link)
        join_idle(pool, page);
    else
        pool->free[pool->n_free++] = page;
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
    page_info *info = &pool->pages[page];
    const int32_t before = info->trial == pool->trial ? info->trial_holders : info->holders;

    info->trial = pool->trial;
    info->trial_holders = before + holders;
    return (info->trial_holders == 0) - (before == 0);
}

static size_t page_bytes(const lks_pool *pool)
{
    return (size_t)pool->page_size * sizeof(int32_t);
}

static lks_page_key key_of(const lks_pool *pool, const lks_link *link)
{
    const lks_salt salt = {(const char *)(link->tokens + pool->page_size), link->salt_size,
                           link->api_key};

    return (lks_page_key){link->parent, salt, link->tokens};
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

/* `link` is what a hash led to. XXH3 is not cryptographic, so that proves nothing. */
static bool has_key(const lks_pool *pool, const lks_link *link, lks_page_key key)
{
    const lks_page_key have = key_of(pool, link);

    return have.parent == key.parent && (key.parent || lks_salt_equal(have.salt, key.salt)) &&
           memcmp(have.tokens, key.tokens, page_bytes(pool)) == 0;
}

lks_link *lks_pool_find(const lks_pool *pool, lks_page_key key)
{
    lks_link *link =
        lks_id_map_get(&pool->by_hash[api_key_of(key)], map_id(pool, hash_of(pool, key)));

    return link && has_key(pool, link, key) ? link : NULL;
}

static lks_cache_event stored_event(const lks_pool *pool, const lks_link *link)
{
    return (lks_cache_event){.api_key = link->api_key,
                             .number = pool->n_events[link->api_key],
                             .kind = LKS_CACHE_STORED,
                             .hash = link->hash,
                             .first = !link->parent,
                             .parent_hash = hash_before(key_of(pool, link)),
                             .tokens = link->tokens};
}

static lks_link *add_link(lks_pool *pool, lks_page_key key, uint64_t hash)
{
    const size_t salt_size = key.parent ? 0 : key.salt.size;
    lks_link *link = lks_alloc(1, sizeof *link + page_bytes(pool) + salt_size);

    *link = (lks_link){key.parent, LKS_NO_PAGE, .hash = hash, .api_key = api_key_of(key),
                       .salt_size = salt_size};
    memcpy(link->tokens, key.tokens, page_bytes(pool));
    if (salt_size > 0)
        memcpy(link->tokens + pool->page_size, key.salt.data, salt_size);
    if (key.parent)
        key.parent->children++;
    lks_id_map_add(&pool->by_hash[link->api_key], map_id(pool, hash), link);
    pool->n_links++;
    return link;
}

int32_t lks_pool_publish(lks_pool *pool, int32_t page, lks_page_key key)
{
    const uint64_t hash = hash_of(pool, key);
    lks_link *link = lks_id_map_get(&pool->by_hash[api_key_of(key)], map_id(pool, hash));
    page_info *info = &pool->pages[page];

    if (!link)
        link = add_link(pool, key, hash);
    else if (!has_key(pool, link, key))
        return LKS_NO_PAGE;
    if (link->page != LKS_NO_PAGE)
        return link->page;
    assert(info->holders > 0 && !info->link);
    info->link = link;
    link->page = page;
    pool->n_cached++;
    announce(pool, stored_event(pool, link));
    return page;
}

lks_link *lks_pool_link(const lks_pool *pool, int32_t page)
{
    return pool->pages[page].link;
}

void lks_pool_clear(lks_pool *pool)
{
    for (int32_t page = 0; page < pool->n_pages; page++) {
        page_info *info = &pool->pages[page];

        if (info->link && info->holders == 0)
            pool->free[pool->n_free++] = page;
        info->link = NULL;
    }
    empty_idle_ring(pool);
    free_links(pool);
    /* Past the first, a key with no events has never had a page, and may not exist. */
    for (int32_t api_key = 0; api_key < LKS_MAX_API_KEYS; api_key++)
        if (api_key == 0 || pool->n_events[api_key] > 0)
            announce(pool, (lks_cache_event){.api_key = api_key, .kind = LKS_CACHE_CLEARED});
}

void lks_pool_listen(lks_pool *pool, lks_cache_listener *listener, void *context)
{
    pool->listener = listener;
    pool->context = context;
}

static int32_t page_before(const lks_pool *pool, int32_t page)
{
    const lks_link *parent = pool->pages[page].link->parent;

    return parent ? parent->page : LKS_NO_PAGE;
}

uint64_t lks_pool_snapshot(const lks_pool *pool, int32_t api_key, lks_cache_listener *listener,
                           void *context)
{
    bool *told = lks_alloc((size_t)pool->n_pages, sizeof *told);
    int32_t *path = lks_alloc((size_t)pool->n_pages, sizeof *path);

    for (int32_t page = 0; listener && page < pool->n_pages; page++) {
        int32_t depth = 0;

        if (!pool->pages[page].link || pool->pages[page].link->api_key != api_key)
            continue;
        for (int32_t up = page; up != LKS_NO_PAGE && !told[up]; up = page_before(pool, up)) {
            told[up] = true;
            path[depth++] = up;
        }
        while (depth > 0) {
            const lks_cache_event event = stored_event(pool, pool->pages[path[--depth]].link);

            listener(context, &event);
        }
    }
    free(told);
    free(path);
    return pool->n_events[api_key];
}
