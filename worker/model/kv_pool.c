#include "worker/model/kv_pool.h"

#include <inttypes.h>

static size_t element_bytes(const lks_setup *setup)
{
    return setup->config.cache_groups[0].fp8 ? 1 : lks_dtype_size(setup->dtype);
}

uint64_t lks_kv_pool_page_bytes(const lks_setup *setup)
{
    return setup->config.page_layers *
           LKS_MAX(lks_setup_layer_page_bytes(setup), lks_setup_state_block(setup));
}

lks_status lks_kv_pool_create(lks_device *dev, const lks_setup *setup, uint32_t pages,
                              lks_kv_pool *out, lks_error *err)
{
    const uint64_t page_bytes = lks_kv_pool_page_bytes(setup);
    size_t free_bytes, total_bytes;

    *out = (lks_kv_pool){0};
    if (pages < 1 || pages > (uint32_t)lks_kv_pool_most_pages(setup))
        return lks_fail(err, LKS_EINVAL, "the KV cache can have 1 to %d pages, not %" PRIu32,
                        lks_kv_pool_most_pages(setup), pages);
    *out = (lks_kv_pool){
        .pages = (int)pages,
        .layers = setup->config.page_layers,
        .bytes = pages * page_bytes,
        .layer_page_bytes = page_bytes / setup->config.page_layers,
        .key_bytes = element_bytes(setup) * setup->page_size *
                     lks_shard_place_width(&setup->config, &setup->shard),
    };

    /* The host would grant more than it has, and kill the process once the pages fill. */
    dev->k->memory(dev, &free_bytes, &total_bytes);
    if (out->bytes <= free_bytes)
        out->memory = dev->k->alloc(dev, out->bytes);
    if (!out->memory)
        return lks_fail(err, LKS_EFULL,
                        "a KV cache of %" PRIu32 " pages takes %.2f GiB, and %.2f GiB are free; "
                        "lower --num-gpu-blocks-override or --gpu-memory-utilization",
                        pages, lks_gib(out->bytes), lks_gib(free_bytes));
    return LKS_OK;
}

void lks_kv_pool_free(lks_device *dev, lks_kv_pool *pool)
{
    dev->k->free(dev, pool->memory);
    *pool = (lks_kv_pool){0};
}

static char *page_of(const lks_kv_pool *pool, int layer, uint32_t page)
{
    return pool->memory + ((size_t)layer * pool->pages + page) * pool->layer_page_bytes;
}

lks_kv_cache lks_kv_pool_layer(const lks_kv_pool *pool, const lks_setup *setup, int layer)
{
    const lks_layer *at = &setup->config.layer[layer];
    const lks_cache_spec *spec = &setup->config.cache_groups[at->cache_group];
    const size_t scale_bytes = lks_dtype_size(setup->dtype);
    const size_t heads_before =
        (size_t)at->cache_part * setup->shard.types[at->type].kv_heads * setup->page_size;
    char *page = page_of(pool, at->cache_layer, 0);
    char *k = page + heads_before * spec->head_dim * element_bytes(setup);

    return (lks_kv_cache){
        .k = k,
        .v = k + pool->key_bytes,
        .page_stride = (int64_t)(pool->layer_page_bytes / element_bytes(setup)),
        .scales = spec->fp8 ? page + 2 * (pool->key_bytes + heads_before * scale_bytes) : NULL,
        .scale_stride = (int64_t)(pool->layer_page_bytes / scale_bytes)};
}

void lks_kv_pool_copy(lks_device *dev, const lks_kv_pool *pool, uint32_t from, uint32_t to)
{
    for (int layer = 0; layer < pool->layers; layer++)
        dev->k->copy(dev, page_of(pool, layer, to), page_of(pool, layer, from),
                     pool->layer_page_bytes);
}
