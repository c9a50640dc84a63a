#include "tests/coordinator/router.h"

#include <xxhash.h>

#include "tests/unit.h"

int router_hits_past_gaps;

int32_t pages_behind(const lks_engine_config *config, int32_t group, int32_t position)
{
    const int32_t window = config->windows[group], page_size = config->page_size;
    int32_t n = 0;

    position -= lks_has_draft_model(config);
    while (window && (n + 1) * page_size - 1 <= position - window &&
           (n + 2) * page_size <= position)
        n++;
    return n;
}

static int32_t router_find(const router *r, uint64_t hash)
{
    for (int32_t i = 0; i < r->count; i++)
        if (r->hashes[i] == hash)
            return i;
    return -1;
}

static uint64_t page_hash(const router *r, const int32_t *tokens, uint64_t before)
{
    return XXH3_64bits_withSeed(tokens, (size_t)r->config->page_size * sizeof *tokens, before);
}

static void router_apply(void *context, const lks_cache_event *event)
{
    router *r = context;
    const uint64_t name = event->hash + (uint64_t)event->group;
    const int32_t at = router_find(r, name);
    const bool keeps_parent = event->group == 0 && r->config->windows[0] == 0;

    if (event->kind == LKS_CACHE_CLEARED) {
        r->count = r->n_states = 0;
    } else if (event->kind == LKS_CACHE_STATE_STORED || event->kind == LKS_CACHE_STATE_EVICTED) {
        assert_true(at >= 0 && r->has_state[at] == (event->kind == LKS_CACHE_STATE_EVICTED));
        r->has_state[at] = !r->has_state[at];
        r->n_states += r->has_state[at] ? 1 : -1;
    } else if (event->kind == LKS_CACHE_STORED) {
        assert_int_equal(at, -1);
        assert_int_equal(event->hash, page_hash(r, event->tokens, event->parent_hash));
        assert_true(event->first || !keeps_parent || router_find(r, event->parent_hash) >= 0);
        r->hashes[r->count] = name;
        r->has_state[r->count] = false;
        r->parents[r->count++] = event->parent_hash + (uint64_t)event->group;
    } else {
        assert_true(at >= 0 && !r->has_state[at]);
        for (int32_t i = 0; i < r->count && keeps_parent; i++)
            assert_int_not_equal(r->parents[i], event->hash);
        r->hashes[at] = r->hashes[--r->count];
        r->parents[at] = r->parents[r->count];
        r->has_state[at] = r->has_state[r->count];
    }
}

void router_listen(void *context, const lks_cache_event *event)
{
    assert_int_equal(event->number, ++((router *)context)->number);
    router_apply(context, event);
}

int32_t router_match(const router *r, const fake_answer *a, int32_t most)
{
    const lks_salt salt = a->sampling->cache_salt;
    uint64_t hash = salt.size > 0 ? XXH3_64bits(salt.data, salt.size) : 0;
    const int32_t page_size = r->config->page_size;
    int32_t hit = 0, missing[LKS_MAX_CACHE_GROUPS] = {0}; /* the last such page, from 1 */

    for (int32_t n = 1; n * page_size <= most; n++) {
        bool complete = true, gap = false;

        hash = page_hash(r, a->tokens + (size_t)(n - 1) * (size_t)page_size, hash);
        for (int32_t g = 0; g < r->config->n_groups; g++) {
            if (router_find(r, hash + (uint64_t)g) < 0)
                missing[g] = n;
            complete &= missing[g] <= pages_behind(r->config, g, n * page_size);
            gap |= missing[g] > 0;
        }
        if (complete && (!r->config->state_pages || r->has_state[router_find(r, hash)])) {
            hit = n * page_size;
            router_hits_past_gaps += gap;
        }
    }
    return hit;
}

void router_check_snapshot(const router *r, const lks_engine *engine)
{
    router fresh = {.config = r->config};

    assert_int_equal(lks_engine_snapshot(engine, 0, router_apply, &fresh), r->number);
    assert_true(fresh.count == r->count && fresh.n_states == r->n_states);
    for (int32_t i = 0; i < fresh.count; i++) {
        const int32_t at = router_find(r, fresh.hashes[i]);

        assert_true(at >= 0 && r->has_state[at] == fresh.has_state[i]);
    }
}
