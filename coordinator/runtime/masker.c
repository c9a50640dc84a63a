#include "coordinator/runtime/masker.h"

#include <sched.h>
#include <string.h>
#include <xxhash.h>

#include "base/mem.h"
#include "coordinator/engine/id_map.h"
#include "coordinator/runtime/thread_pool.h"

enum { MOST_THREADS = 12 };

struct lks_masker {
    lks_engine *engine;
    lks_thread_pool *pool;
    size_t words;  /* of one mask */
    uint64_t step; /* of the message; a replay may ask for it many times */
    LKS_VEC(uint32_t) masks, choices;
    LKS_VEC(uint64_t) hashes;
    Lks__Wire__Masks message;
};

static int count_threads(void)
{
    cpu_set_t cores;

    if (sched_getaffinity(0, sizeof cores, &cores) != 0)
        return MOST_THREADS;
    return LKS_MIN(CPU_COUNT(&cores), MOST_THREADS);
}

lks_masker *lks_masker_create(lks_engine *engine)
{
    lks_masker *masker = lks_alloc(1, sizeof *masker);

    masker->engine = engine;
    masker->pool = lks_thread_pool_create(count_threads());
    masker->words = lks_mask_words(lks_engine_get_config(engine)->vocab);
    lks__wire__masks__init(&masker->message);
    return masker;
}

void lks_masker_destroy(lks_masker *masker)
{
    if (!masker)
        return;
    lks_thread_pool_destroy(masker->pool);
    free(masker->masks.items);
    free(masker->choices.items);
    free(masker->hashes.items);
    free(masker);
}

static uint32_t *mask_at(const lks_masker *masker, size_t index)
{
    return masker->masks.items + index * masker->words;
}

static void fill(void *context, size_t index)
{
    lks_masker *masker = context;
    uint32_t *mask = mask_at(masker, index);

    lks_engine_fill_mask(masker->engine, index, mask);
    masker->hashes.items[index] = XXH3_64bits(mask, masker->words * sizeof *mask);
}

/* Moves the distinct masks to the front, and returns their number. */
static size_t merge_equals(lks_masker *masker, size_t count)
{
    const size_t bytes = masker->words * sizeof(uint32_t);
    lks_id_map firsts = {0}; /* from a hash to the choice of the first mask that has it */
    size_t distinct = 0;

    for (size_t i = 0; i < count; i++) {
        uint32_t *choice = &masker->choices.items[i];
        const uint32_t *earlier = lks_id_map_get(&firsts, masker->hashes.items[i]);

        if (earlier && memcmp(mask_at(masker, *earlier), mask_at(masker, i), bytes) == 0) {
            *choice = *earlier;
            continue;
        }
        memmove(mask_at(masker, distinct), mask_at(masker, i), bytes);
        *choice = (uint32_t)distinct++;
        if (!earlier)
            lks_id_map_add(&firsts, masker->hashes.items[i], choice);
    }
    lks_id_map_free(&firsts);
    return distinct;
}

Lks__Wire__Masks *lks_masker_make(lks_masker *masker)
{
    const size_t count = lks_engine_count_masks(masker->engine);
    Lks__Wire__Masks *message = &masker->message;

    if (masker->step == lks_engine_oldest_step(masker->engine))
        return message;
    masker->step = lks_engine_oldest_step(masker->engine);
    LKS_RESERVE(&masker->masks, count * masker->words);
    LKS_RESERVE(&masker->choices, count);
    LKS_RESERVE(&masker->hashes, count);
    lks_thread_pool_run(masker->pool, count, fill, masker);
    message->words.len = merge_equals(masker, count) * masker->words * sizeof(uint32_t);
    message->words.data = (uint8_t *)masker->masks.items;
    message->choices = masker->choices.items;
    message->n_choices = count;
    return message;
}
