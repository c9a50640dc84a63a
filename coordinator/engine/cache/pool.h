/* The pages of the KV cache, and the prefix cache over them. Holds no device memory.
 *
 *     free --take--> held ---store---> held and cached <--hold-- --drop--> idle
 *       ^-----drop-----'                                                    |
 *                    ^----------- take, when none is free: evicts ----------'
 *
 * The prefix cache is a tree with a node for each full page of tokens, whose parent has the tokens
 * just before. A node has at most one page for each cache group, and each is evicted by itself: the
 * one longest idle goes first. Under full attention, whoever holds a page holds its ancestors and
 * drops them after it, so leaves go first. With a sliding window, a node may lose all its pages. It
 * then stays for as long as it has children, since a hit compares every token from the start.
 *
 * Saved recurrent states (saved.h) take pages too, and a node may have one. */
#pragma once

#include "base/bounds.h"
#include "base/macros.h"
#include "coordinator/engine/cache/events.h"
#include "coordinator/engine/cache/salt.h"

enum { LKS_NO_PAGE = -1 };

/* Bounds the host memory of nodes without pages: past this many, idle pages are evicted early. */
static inline int64_t lks_max_bare_nodes(int32_t n_pages)
{
    return LKS_MAX(16 * (int64_t)n_pages, 1 << 16);
}

typedef struct lks_pool lks_pool;
typedef struct lks_saved_state lks_saved_state;

/* The pool owns it. One with no held page is valid until a page is next taken. */
typedef struct lks_prefix_node {
    struct lks_prefix_node *parent;      /* NULL at a sequence's start */
    int32_t pages[LKS_MAX_CACHE_GROUPS]; /* or LKS_NO_PAGE */
    lks_saved_state *state;              /* after its last token, or NULL */
    int32_t n_pages, children;
    uint64_t hash;
    int32_t api_key;
    size_t salt_size; /* 0 unless it starts a salted sequence */
    int32_t tokens[]; /* [page_size], and then the salt */
} lks_prefix_node;

lks_pool *lks_pool_create(int32_t n_pages, int32_t page_size, int32_t state_pages);

/* Accepts NULL. */
void lks_pool_destroy(lks_pool *pool);

typedef struct {
    int32_t available; /* free, idle, or of saved states that are not pinned */
    int32_t favoured;  /* of those, the ones of favoured states */
    int32_t cached;    /* with keys and values */
    int32_t cached_states;
    uint64_t evictions;
} lks_pool_counts;

lks_pool_counts lks_pool_count(const lks_pool *pool);

/* A page with one holder, to be written. One must be available. */
int32_t lks_pool_take(lks_pool *pool);

/* A pinned saved state with one reference, to be written. Its pages must be available. */
lks_saved_state *lks_pool_take_state(lks_pool *pool, int32_t position);

/* Adds a holder to a page that is held or cached. */
void lks_pool_hold(lks_pool *pool, int32_t page);
void lks_pool_drop(lks_pool *pool, int32_t page);
int32_t lks_pool_holders(const lks_pool *pool, int32_t page);

/* A draft model keeps its keys and values under the same page numbers. The mark says that it has
 * all of this page's, or that there is none, and lasts until the page is next taken. */
void lks_pool_mark_drafted(lks_pool *pool, int32_t page);
bool lks_pool_drafted(const lks_pool *pool, int32_t page);

/* A trial counts what holds and drops would do, and changes nothing. lks_pool_try adds `holders`,
 * 1 or -1, to a page in the latest trial, and returns the change in available pages. */
void lks_pool_start_trial(lks_pool *pool);
int32_t lks_pool_try(lks_pool *pool, int32_t page, int32_t holders);

/* What a full page holds. */
typedef struct {
    lks_prefix_node *parent; /* NULL at a sequence's start */
    lks_salt salt;           /* read only at the start */
    const int32_t *tokens;
} lks_page_key;

/* The node with this content, or NULL. Content is compared, not only hashed. */
lks_prefix_node *lks_pool_find(const lks_pool *pool, lks_page_key key);

/* Finds the node with this content, or adds it. NULL if other content has its hash. The caller must
 * store a page in a new one before it next takes a page. */
lks_prefix_node *lks_pool_insert(lks_pool *pool, lks_page_key key);

/* Caches a held page as the node's for this group, which has none. */
void lks_pool_store(lks_pool *pool, lks_prefix_node *node, int32_t group, int32_t page);

/* NULL if the page is not cached. */
lks_prefix_node *lks_pool_node(const lks_pool *pool, int32_t page);

/* Leaves no page cached, and no state saved. Idle pages become free. */
void lks_pool_clear(lks_pool *pool);

/* See lks_engine_listen and lks_engine_snapshot. */
void lks_pool_listen(lks_pool *pool, lks_cache_listener *listener, void *context);
uint64_t lks_pool_snapshot(const lks_pool *pool, int32_t api_key, lks_cache_listener *listener,
                           void *context);
