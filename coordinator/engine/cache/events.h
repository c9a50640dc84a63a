/* What the prefix cache tells a router.
 *
 * A cached page is named by a 64-bit hash of its tokens and all that comes before them:
 *
 *     start = XXH3_64(cache_salt, seed 0), or 0 without a salt
 *     hash  = XXH3_64(the page's tokens as little-endian int32, seed = the hash before, or start)
 *
 * Each API key has pages and events of its own. No two of its pages in one cache group have the
 * same hash. In group 0, a page is stored after its parent. It is evicted before, unless the
 * group has a sliding window. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    LKS_CACHE_STORED,
    LKS_CACHE_EVICTED,
    LKS_CACHE_CLEARED,
    /* Of the recurrent state at a page's end. It is stored after the page, and evicted before. */
    LKS_CACHE_STATE_STORED,
    LKS_CACHE_STATE_EVICTED,
} lks_cache_event_kind;

typedef struct {
    int32_t api_key;
    uint64_t number; /* the key's, from 1, without gaps; in a snapshot, that of its latest event */
    lks_cache_event_kind kind;
    uint64_t hash;
    int32_t group;

    /* For LKS_CACHE_STORED alone. */
    bool first;            /* the page starts a sequence */
    uint64_t parent_hash;  /* the seed of `hash` */
    const int32_t *tokens; /* [page_size], borrowed for the call */
} lks_cache_event;

/* Must not call the engine. */
typedef void lks_cache_listener(void *context, const lks_cache_event *event);
