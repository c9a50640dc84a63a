/* Parts: config.json, generation_config.json. What loads must be fit to plan and to compute. */
#include <math.h>

#include "model/generation.h"
#include "model/shard.h"
#include "tests/fuzz/fuzz.h"

static void check_sizes(const lks_config *c)
{
    assert(c->layers > 0 && c->vocab > 0 && c->vocab <= LKS_MAX_VOCAB);
    assert(c->hidden > 0 && c->hidden <= LKS_MAX_HIDDEN && c->hidden % 16 == 0);
    assert(c->n_types <= LKS_MAX_LAYER_TYPES && c->n_cache_groups <= LKS_MAX_CACHE_GROUPS);
    assert(c->ropes[0].dim <= 2 * LKS_MAX_ROPE_PAIRS);
    assert(c->max_positions >= 0 && c->max_positions <= LKS_MAX_CONTEXT);
    assert(c->n_eos <= LKS_MAX_EOS_IDS && c->n_unused <= LKS_MAX_UNUSED_IDS);
    for (int i = 0; i < c->n_eos; i++)
        assert(c->eos_ids[i] >= 0 && c->eos_ids[i] < c->vocab);
    for (int i = 0; i < c->n_unused; i++)
        assert(c->unused_ids[i] >= 0 && c->unused_ids[i] < c->vocab);
    for (int i = 0; i < c->n_suppressed; i++)
        assert(c->suppressed_ids[i] >= 0 && c->suppressed_ids[i] < c->vocab);
}

static void check_layer(const lks_config *c, int layer)
{
    const lks_layer_type *type = lks_type_of(c, layer);
    const lks_mixer *m = &type->mixer;

    assert(c->layer[layer].type < c->n_types);
    assert((type->ffn.width > 0 || type->ffn.experts.count > 0) && type->norm_eps >= 0);
    if (m->kind == LKS_DELTA_NET) {
        assert(c->layer[layer].cache_layer < c->state.layers && c->page_layers > 0);
        assert(m->delta.key_heads > 0 && m->delta.value_heads % m->delta.key_heads == 0);
        return;
    }
    assert(c->layer[layer].cache_layer < c->page_layers);
    assert(m->window == c->cache_groups[c->layer[layer].cache_group].window && m->window >= 0);
    assert(m->kv_heads > 0 && m->heads % m->kv_heads == 0 && isfinite(m->scale));
    assert(m->rope == LKS_NO_ROPE || c->ropes[m->rope].dim <= m->head_dim);
    assert(lks_count_attention(m, 999, 1000).keys <= 1000);
}

static void check_numbers(lks_config *c)
{
    enum { POSITIONS = 2 };
    float table[POSITIONS * 2 * LKS_MAX_ROPE_PAIRS];

    assert(isfinite(c->embedding_scale) && isfinite(c->logit_scale));
    assert(c->sampling.params.temperature >= 0);
    lks_config_fit_rope(c, c->max_positions);
    for (const lks_rope *rope = c->ropes; rope < c->ropes + c->n_ropes; rope++) {
        lks_rope_table(rope, POSITIONS, table);
        for (int i = 0; i < POSITIONS * rope->dim; i++)
            assert(isfinite(table[i]));
    }
}

/* Between them, the ranks hold each head and each token once. */
static void check_shards(const lks_config *c, int ranks)
{
    int heads = 0, value_heads = 0, tokens = 0;

    for (int rank = 0; rank < ranks; rank++) {
        const lks_shard shard = lks_shard_plan(c, rank, ranks);
        const lks_layer_shard *part = &shard.types[0];

        assert(part->first_q_head == heads);
        assert(part->first_kv_head + part->kv_heads <= c->types[0].mixer.kv_heads);
        assert(lks_shard_weight(c, NULL, &shard, LKS_W_DOWN, 0).phase % LKS_MIN_GROUP == 0);
        heads += part->q_heads;
        value_heads += part->value_heads;
        tokens += shard.n_tokens;
    }
    assert(heads == c->types[0].mixer.heads && tokens == c->vocab);
    assert(value_heads == c->types[0].mixer.delta.value_heads);
}

void fuzz_one(lks_text input)
{
    const int ranks = 1 + (int)(input.size % LKS_MAX_RANKS);
    lks_config config;
    lks_error err = {0};

    fuzz_file("config.json", fuzz_part(&input));
    fuzz_file("generation_config.json", input);
    if (!fuzz_ok(lks_config_load(fuzz_folder(), &config, &err), &err) ||
        !fuzz_ok(lks_generation_load(fuzz_folder(), NULL, NULL, &config, &err), &err))
        return;
    check_sizes(&config);
    for (int layer = 0; layer < config.layers; layer++)
        check_layer(&config, layer);
    check_numbers(&config);
    check_shards(&config, ranks);
}
