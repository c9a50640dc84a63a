/* Which heads, FFN tiles, experts and tokens a rank holds. */
#include <assert.h>

#include "model/shard.h"

/* Sets the rank's leaf bounds for `units` of `width` columns, and returns its first unit. */
static int split_units(const lks_shard *shard, int units, int width, int *bounds)
{
    const int first = lks_leaf_start(shard->first_leaf, units);

    for (int i = 0; i <= shard->n_leaves; i++)
        bounds[i] = (lks_leaf_start(shard->first_leaf + i, units) - first) * width;
    return first;
}

static void split_attention(const lks_shard *shard, const lks_mixer *mixer, lks_layer_shard *s)
{
    s->group = mixer->heads / mixer->kv_heads;
    s->first_q_head = split_units(shard, mixer->heads, mixer->head_dim, s->attention_bounds);
    s->q_heads = s->attention_bounds[shard->n_leaves] / mixer->head_dim;
    s->phase = s->first_q_head % s->group;
    s->first_kv_head = s->first_q_head / s->group;
    s->kv_heads = s->q_heads ? LKS_CEIL_DIV(s->phase + s->q_heads, s->group) : 0;
}

static void split_delta_net(const lks_shard *shard, const lks_delta_net *net, lks_layer_shard *s)
{
    const int width = net->value_heads / net->key_heads * LKS_DELTA_DIM;

    s->first_key_head = split_units(shard, net->key_heads, width, s->delta_bounds);
    s->key_heads = s->delta_bounds[shard->n_leaves] / width;
    s->first_value_head = s->first_key_head * (width / LKS_DELTA_DIM);
    s->value_heads = s->delta_bounds[shard->n_leaves] / LKS_DELTA_DIM;
}

static lks_layer_shard split_layer(const lks_shard *shard, const lks_layer_type *type)
{
    const int tiles = LKS_CEIL_DIV(type->ffn.width, LKS_FFN_TILE);
    lks_layer_shard s = {0};

    if (type->mixer.kind == LKS_DELTA_NET)
        split_delta_net(shard, &type->mixer.delta, &s);
    else
        split_attention(shard, &type->mixer, &s);
    s.first_ffn = split_units(shard, tiles, LKS_FFN_TILE, s.ffn_bounds) * LKS_FFN_TILE;
    s.ffn = s.ffn_bounds[shard->n_leaves];
    s.first_expert = lks_leaf_start(shard->first_leaf, type->ffn.experts.count);
    s.experts = lks_leaf_start(shard->first_leaf + shard->n_leaves, type->ffn.experts.count) -
                s.first_expert;
    s.expert_ffn = LKS_ROUND_UP(type->ffn.experts.width, LKS_FFN_TILE);
    return s;
}

lks_shard lks_shard_plan(const lks_config *config, int rank, int ranks)
{
    assert(0 <= rank && rank < ranks && ranks <= LKS_MAX_RANKS);
    lks_shard s = {.rank = rank, .ranks = ranks, .first_leaf = lks_rank_leaf(rank, ranks)};

    s.n_leaves = lks_rank_leaf(rank + 1, ranks) - s.first_leaf;
    for (int type = 0; type < config->n_types; type++)
        s.types[type] = split_layer(&s, &config->types[type]);

    s.shard_tokens = LKS_ROUND_UP(LKS_CEIL_DIV(config->vocab, ranks), LKS_VOCAB_BLOCK);
    s.first_token = rank * s.shard_tokens;
    s.n_tokens = LKS_MAX(0, LKS_MIN(s.shard_tokens, config->vocab - s.first_token));
    return s;
}
