/* The page pool against a naive model: a list of cached prefixes, each with its time of last use.
 */
#include <xxhash.h>

#include "coordinator/engine/cache/pool.h"
#include "tests/coordinator/fake.h"
#include "tests/unit.h"

enum { N_PAGES = 24, N_USERS = 4, DEPTH = 6 };

/* With one token to a page, a prefix is a number: its salt and then its tokens, in base 4. */
typedef struct {
    int holders;
    uint32_t prefix; /* 0: not cached */
    int dropped_at;
} model_page;

typedef struct {
    int32_t pages[DEPTH];
    int n_pages;
} user;

typedef struct {
    lks_pool *pool;
    model_page pages[N_PAGES];
    user users[N_USERS];
    uint64_t random, evictions;
    int clock, hits;
} world;

static int32_t model_find(const world *w, uint32_t prefix)
{
    for (int32_t page = 0; page < N_PAGES; page++)
        if (w->pages[page].prefix == prefix)
            return page;
    return LKS_NO_PAGE;
}

static int32_t take(world *w)
{
    const int32_t page = lks_pool_take(w->pool);
    const model_page taken = w->pages[page];

    assert_int_equal(taken.holders, 0);
    if (taken.prefix) {
        w->evictions++;
        for (const model_page *other = w->pages; other < w->pages + N_PAGES; other++) {
            assert_int_not_equal(other->prefix / 4, taken.prefix); /* a leaf */
            if (other->holders == 0) /* the least recently used, and only if none is free */
                assert_true(other->prefix && other->dropped_at >= taken.dropped_at);
        }
    }
    w->pages[page] = (model_page){.holders = 1};
    return page;
}

static lks_prefix_node *node_of(const lks_pool *pool, int32_t page)
{
    return page == LKS_NO_PAGE ? NULL : lks_pool_node(pool, page);
}

/* Caches a page in group 0 and returns it, or LKS_NO_PAGE if the pool refuses its key. */
static int32_t publish(lks_pool *pool, int32_t page, lks_page_key key)
{
    lks_prefix_node *node = lks_pool_insert(pool, key);

    if (!node)
        return LKS_NO_PAGE;
    if (node->pages[0] == LKS_NO_PAGE)
        lks_pool_store(pool, node, 0, page);
    return node->pages[0];
}

static void hold_a_path(world *w, user *u)
{
    static const lks_salt salts[] = {{0}, {"x", 1, 0}, {"y", 1, 0}};
    const int32_t salt = fake_between(&w->random, 0, 2), depth = fake_between(&w->random, 1, DEPTH);
    uint32_t prefix = (uint32_t)salt + 1;

    for (int32_t page = LKS_NO_PAGE; u->n_pages < depth; u->pages[u->n_pages++] = page) {
        const int32_t token = fake_one_in(&w->random, 4);
        const lks_page_key key = {node_of(w->pool, page), salts[salt], &token};
        const lks_prefix_node *node = lks_pool_find(w->pool, key);

        prefix = 4 * prefix + (uint32_t)token;
        page = node ? node->pages[0] : LKS_NO_PAGE;
        assert_int_equal(page, model_find(w, prefix));
        if (page != LKS_NO_PAGE) {
            lks_pool_hold(w->pool, page);
            w->pages[page].holders++;
            w->hits++;
            continue;
        }
        page = take(w);
        if (u->n_pages == depth - 1 && fake_one_in(&w->random, 2))
            continue; /* a partial page */
        assert_int_equal(publish(w->pool, page, key), page);
        w->pages[page].prefix = prefix;
    }
}

static void drop_a_path(world *w, user *u)
{
    int32_t predicted = lks_pool_count(w->pool).available;

    lks_pool_start_trial(w->pool);
    for (int i = 0; i < u->n_pages; i++)
        predicted += lks_pool_try(w->pool, u->pages[i], -1);
    while (u->n_pages > 0) {
        const int32_t page = u->pages[--u->n_pages];

        lks_pool_drop(w->pool, page);
        w->pages[page].holders--;
        w->pages[page].dropped_at = ++w->clock;
    }
    assert_int_equal(lks_pool_count(w->pool).available, predicted);
}

static void check_counts(const world *w)
{
    const lks_pool_counts counts = lks_pool_count(w->pool);
    int32_t available = 0, cached = 0;

    for (int32_t page = 0; page < N_PAGES; page++) {
        assert_int_equal(lks_pool_holders(w->pool, page), w->pages[page].holders);
        available += w->pages[page].holders == 0;
        cached += w->pages[page].prefix != 0;
    }
    assert_int_equal(counts.available, available);
    assert_int_equal(counts.cached, cached);
    assert_int_equal(counts.evictions, w->evictions);
}

static void random_use_matches_the_model(void **state)
{
    world w = {.pool = lks_pool_create(N_PAGES, 1, 0), .random = 1};

    (void)state;
    for (int turn = 0; turn < 100000; turn++) {
        user *u = &w.users[fake_between(&w.random, 0, N_USERS - 1)];

        if (u->n_pages > 0)
            drop_a_path(&w, u);
        else
            hold_a_path(&w, u);
        if (fake_one_in(&w.random, 500)) {
            lks_pool_clear(w.pool);
            for (int32_t page = 0; page < N_PAGES; page++)
                w.pages[page].prefix = 0;
        }
        check_counts(&w);
    }
    assert_true(w.hits > 1000 && w.evictions > 1000);
    lks_pool_destroy(w.pool);
}

static void record_hash(void *context, const lks_cache_event *event)
{
    *(uint64_t *)context = event->hash;
}

/* The expected values are from Python's xxhash package, as docs/step-api.md uses it. */
static void hashes_are_those_that_a_router_computes(void **state)
{
    static const struct {
        const char *name;
        lks_salt salt;
        uint64_t hashes[2];
    } cases[] = {
        {"no salt", {0}, {0x6fc1ebd4f4d6ea31, 0x96f7702355316ef2}},
        {"salted", {"tenant", 6, 0}, {0xde40d2bc4e2a6738, 0x69deff9e9d596f58}},
    };
    static const int32_t tokens[] = {1, 2, 3, 4, 5, 6, 7, 70000};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_pool *pool = lks_pool_create(2, 4, 0);
        int32_t page = LKS_NO_PAGE;
        uint64_t hash = 0;

        lks_pool_listen(pool, record_hash, &hash);
        for (size_t j = 0; j < 2; j++) {
            page = publish(pool, lks_pool_take(pool),
                           (lks_page_key){node_of(pool, page), cases[i].salt, tokens + 4 * j});
            if (hash != cases[i].hashes[j])
                fail_msg("%s: page %zu has the wrong hash", cases[i].name, j);
        }
        lks_pool_destroy(pool);
    }
}

/* A salt that spells a page's tokens has that page's hash, so what follows either one collides. */
static void equal_hashes_are_not_a_hit(void **state)
{
    static const int32_t first[] = {1, 2, 3, 4}, second[] = {5, 6, 7, 8};
    const lks_page_key twin = {NULL, {(const char *)first, sizeof first, 0}, second};
    lks_pool *pool = lks_pool_create(3, 4, 0);
    int32_t page = lks_pool_take(pool);
    uint64_t hash = 0;

    (void)state;
    lks_pool_listen(pool, record_hash, &hash);
    publish(pool, page, (lks_page_key){.tokens = first});
    publish(pool, lks_pool_take(pool),
            (lks_page_key){.parent = node_of(pool, page), .tokens = second});
    assert_int_equal(hash, XXH3_64bits_withSeed(second, sizeof second,
                                                XXH3_64bits(twin.salt.data, twin.salt.size)));

    assert_null(lks_pool_find(pool, twin));
    assert_int_equal(publish(pool, lks_pool_take(pool), twin), LKS_NO_PAGE);
    assert_int_equal(lks_pool_count(pool).cached, 2);
    lks_pool_destroy(pool);
}

/* Caches `length` pages of one token after each other, as a window of one page would. */
static void slide_over(lks_pool *pool, int32_t token, int64_t length)
{
    int32_t last = LKS_NO_PAGE;

    for (int64_t i = 0; i < length; i++) {
        const int32_t page = lks_pool_take(pool);

        publish(pool, page, (lks_page_key){node_of(pool, last), .tokens = &token});
        if (last != LKS_NO_PAGE)
            lks_pool_drop(pool, last);
        last = page;
    }
    lks_pool_drop(pool, last);
}

static void nodes_outlive_their_pages_within_a_bound(void **state)
{
    const int32_t token = 7;
    const lks_page_key start = {.tokens = &token};
    lks_pool *pool = lks_pool_create(8, 1, 0);

    (void)state;
    slide_over(pool, token, 100);
    slide_over(pool, token + 1, 7);
    assert_int_equal(lks_pool_find(pool, start)->pages[0], LKS_NO_PAGE);
    slide_over(pool, token + 2, 1); /* evicts the last page that it led to */
    assert_null(lks_pool_find(pool, start));

    slide_over(pool, token, lks_max_bare_nodes(8) + 20);
    slide_over(pool, token + 1, 1);
    assert_null(lks_pool_find(pool, start));
    lks_pool_destroy(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_use_matches_the_model),
        cmocka_unit_test(hashes_are_those_that_a_router_computes),
        cmocka_unit_test(equal_hashes_are_not_a_hit),
        cmocka_unit_test(nodes_outlive_their_pages_within_a_bound),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
