#include "worker/model/tables.h"

#include <string.h>

#include "model/quant/kv_cache.h"

static void *carve(lks_tables *t, size_t bytes)
{
    void *start = t->memory && bytes ? t->memory + t->bytes : NULL;

    t->bytes += LKS_ROUND_UP(bytes, LKS_ALIGNMENT);
    return start;
}

static size_t kv_scales_in_layer(const lks_setup *setup)
{
    int heads = 0;

    for (int type = 0; type < setup->config.n_types; type++)
        heads = LKS_MAX(heads, setup->shard.types[type].kv_heads);
    return lks_takes_kv_scales(&setup->config) ? 2 * (size_t)heads : 0;
}

lks_tables lks_tables_layout(const lks_setup *setup, void *memory)
{
    const lks_config *c = &setup->config;
    const size_t token_set = LKS_ROUND_UP(c->vocab, LKS_VOCAB_BLOCK) / 8;
    const bool suppresses = c->n_suppressed || setup->vocab < setup->scored_vocab;
    lks_tables t = {.memory = memory};

    for (int i = 0; i < c->n_ropes; i++) {
        t.ropes[i] = carve(&t, sizeof(float) * setup->max_len * c->ropes[i].dim);
        if (c->ropes[i].query_beta > 0)
            t.query_scales[i] = carve(&t, sizeof(float) * setup->max_len);
    }
    for (int type = 0; (c->features & LKS_ALIBI) && type < c->n_types; type++)
        t.slopes[type] = carve(&t, sizeof(float) * setup->shard.types[type].q_heads);
    t.kv_scales = carve(&t, sizeof(float) * c->layers * kv_scales_in_layer(setup));
    t.unused = carve(&t, c->n_unused ? token_set : 0);
    t.suppressed = carve(&t, suppresses ? token_set : 0);
    t.suppressed_first = carve(&t, c->n_first_suppressed ? token_set : 0);
    return t;
}

static void add_token(uint32_t *set, int32_t token)
{
    set[token / 32] |= 1U << token % 32;
}

/* A draft model has the target's lists, and may have fewer tokens. */
static void add_tokens(uint32_t *set, const int32_t *ids, int count, int vocab)
{
    for (int i = 0; i < count; i++) {
        if (ids[i] < vocab)
            add_token(set, ids[i]);
    }
}

void lks_tables_fill(const lks_setup *setup, const lks_tables *t)
{
    const lks_config *c = &setup->config;

    memset(t->memory, 0, t->bytes);
    for (int i = 0; i < c->n_ropes; i++) {
        lks_rope_table(&c->ropes[i], setup->max_len, t->ropes[i]);
        for (int position = 0; t->query_scales[i] && position < setup->max_len; position++)
            t->query_scales[i][position] = lks_query_scale(&c->ropes[i], position);
    }
    for (int type = 0; type < c->n_types; type++) {
        const lks_layer_shard *shard = &setup->shard.types[type];

        for (int h = 0; t->slopes[type] && h < shard->q_heads; h++)
            t->slopes[type][h] =
                lks_alibi_slope(shard->first_q_head + h, c->types[type].mixer.heads);
    }
    add_tokens(t->unused, c->unused_ids, c->n_unused, c->vocab);
    add_tokens(t->suppressed, c->suppressed_ids, c->n_suppressed, c->vocab);
    add_tokens(t->suppressed_first, c->first_suppressed_ids, c->n_first_suppressed, c->vocab);
    for (int32_t padding = setup->vocab; padding < setup->scored_vocab; padding++)
        add_token(t->suppressed, padding);
}

void lks_tables_fill_kv_scales(const lks_setup *setup, const lks_checkpoint *checkpoint,
                               const lks_tables *t)
{
    for (int layer = 0; t->kv_scales && layer < setup->config.layers; layer++) {
        const lks_layer_shard *shard = lks_setup_layer_shard(setup, layer);
        float *scales = lks_tables_kv_scales(setup, t, layer);

        for (int i = 0; i < 2 * shard->kv_heads; i++)
            scales[i] = lks_kv_scale_of(checkpoint, layer, shard->first_kv_head + i / 2, i % 2);
    }
}

float *lks_tables_kv_scales(const lks_setup *setup, const lks_tables *t, int layer)
{
    return t->kv_scales ? t->kv_scales + layer * kv_scales_in_layer(setup) : NULL;
}
