/* The pool of KV pages: [cache layer][page][k, v][part][kv head][token][head_dim].
 * In FP8, a page's values are followed by its scales: [part][kv head][token][k, v].
 *
 * A page belongs to one cache group at a time, and has a place for each of that group's layers. So
 * layers of different groups share a cache layer, through different pages. A cache layer's pages
 * lie together, so that one attention call needs few TLB entries.
 *
 * A page may instead hold part of a recurrent state (kernels/state.h). On a rank with too few keys
 * and values for that, the pages are padded.
 *
 * Narrow layers share a place as its parts. Keys and values keep to their halves whatever the
 * layer, so that what one group leaves in a page is harmless to the next. */
#pragma once

#include "worker/model/setup.h"

typedef struct {
    char *memory;
    int pages, layers;
    size_t bytes;
    size_t layer_page_bytes; /* one page of one layer */
    size_t key_bytes;        /* in that, of all its parts */
} lks_kv_pool;

/* One page, over all of its layers. */
uint64_t lks_kv_pool_page_bytes(const lks_setup *setup);

/* A token's KV slot is a 32-bit number. */
static inline int lks_kv_pool_most_pages(const lks_setup *setup)
{
    return INT32_MAX / setup->page_size;
}

/* Free *out whether or not this succeeds. */
lks_status lks_kv_pool_create(lks_device *dev, const lks_setup *setup, uint32_t pages,
                              lks_kv_pool *out, lks_error *err);

/* The device must be done with it. Accepts the zero value. */
void lks_kv_pool_free(lks_device *dev, lks_kv_pool *pool);

lks_kv_cache lks_kv_pool_layer(const lks_kv_pool *pool, const lks_setup *setup, int layer);

/* Queues the copy of a whole page. */
void lks_kv_pool_copy(lks_device *dev, const lks_kv_pool *pool, uint32_t from, uint32_t to);
