#include "worker/update/sleep.h"

enum { MAX_BLOCKS = 4 };

/* Those that sleep and wake together. */
typedef struct {
    struct {
        void *memory;
        size_t bytes;
    } items[MAX_BLOCKS];
    int count;
    size_t bytes;
} blocks;

static void add(blocks *list, void *memory, size_t bytes)
{
    if (!memory)
        return;
    list->items[list->count].memory = memory;
    list->items[list->count++].bytes = bytes;
    list->bytes += bytes;
}

/* The workspaces go with the weights, as new weights may be tuned in them. A CPU's weights are on
 * the host already. */
static blocks weight_blocks(const lks_sleeper *s)
{
    const lks_model *target = &s->rank->target, *draft = &s->rank->draft;
    const bool on_host = target->dev->k->host_memory;
    blocks list = {0};

    add(&list, on_host && s->kept ? NULL : target->weights.memory, target->weights.bytes);
    add(&list, on_host ? NULL : draft->weights.memory, draft->weights.bytes);
    add(&list, target->space.memory, target->space.bytes);
    add(&list, draft->space.memory, draft->space.bytes);
    return list;
}

static blocks cache_blocks(const lks_sleeper *s)
{
    const lks_model *target = &s->rank->target, *draft = &s->rank->draft;
    blocks list = {0};

    add(&list, target->kv_pool.memory, target->kv_pool.bytes);
    add(&list, draft->kv_pool.memory, draft->kv_pool.bytes);
    return list;
}

static void unmap(lks_device *dev, blocks list)
{
    for (int i = 0; i < list.count; i++)
        dev->k->unmap(dev, list.items[i].memory, list.items[i].bytes);
}

/* All or nothing. */
static lks_status remap(lks_device *dev, blocks list, const char *name, lks_error *err)
{
    size_t free_bytes, total_bytes;
    int mapped = 0;

    while (mapped < list.count &&
           dev->k->remap(dev, list.items[mapped].memory, list.items[mapped].bytes))
        mapped++;
    if (mapped == list.count)
        return LKS_OK;
    list.count = mapped;
    unmap(dev, list);
    dev->k->memory(dev, &free_bytes, &total_bytes);
    return lks_fail(err, LKS_EFULL,
                    "waking %s takes %.2f GiB of the GPU's memory, and %.2f GiB are free; free the "
                    "rest, and try again",
                    name, lks_gib(list.bytes), lks_gib(free_bytes));
}

static void copy_weights(const lks_model *model, const lks_host_copy *copy, bool to_host)
{
    char *host = copy->memory, *device = model->weights.memory;

    if (model->dev && host)
        model->dev->k->copy(model->dev, to_host ? host : device, to_host ? device : host,
                            copy->bytes);
}

static void copy_all_weights(const lks_sleeper *s, bool to_host)
{
    if (s->kept)
        copy_weights(&s->rank->target, s->target_copy, to_host);
    copy_weights(&s->rank->draft, &s->draft_copy, to_host);
}

lks_status lks_sleeper_sleep(lks_sleeper *s, bool keep_weights, lks_error *err)
{
    lks_device *dev = s->rank->context->dev;

    if (s->rank->draft.dev && !s->draft_copy.memory)
        LKS_TRY(lks_host_copy_fit(&s->draft_copy, &s->rank->draft, err));
    if (!s->weights_asleep) {
        s->kept = keep_weights;
        copy_all_weights(s, true);
        LKS_TRY(dev->k->sync(dev, err));
        unmap(dev, weight_blocks(s));
    }
    if (!s->cache_asleep)
        unmap(dev, cache_blocks(s));
    s->weights_asleep = s->cache_asleep = true;
    return LKS_OK;
}

lks_status lks_sleeper_wake(lks_sleeper *s, const Lks__Wire__Wake *wake, lks_error *err)
{
    lks_device *dev = s->rank->context->dev;

    if (wake->weights && s->weights_asleep) {
        LKS_TRY(remap(dev, weight_blocks(s), "the weights", err));
        copy_all_weights(s, false);
        s->weights_asleep = false;
    }
    if (wake->cache && s->cache_asleep) {
        LKS_TRY(remap(dev, cache_blocks(s), "the KV cache", err));
        s->cache_asleep = false;
    }
    return dev->k->sync(dev, err);
}

size_t lks_sleeper_cache_bytes(const lks_sleeper *s)
{
    return s->cache_asleep ? cache_blocks(s).bytes : 0;
}

void lks_sleeper_free(lks_sleeper *s)
{
    lks_host_copy_free(&s->draft_copy, s->rank->context->dev);
}
