/* Parts: config.json, generation_config.json. What loads must be fit to plan and to compute. */
#include <math.h>

#include "model/generation.h"
#include "model/shard.h"
#include "tests/fuzz/fuzz.h"

static void check_sizes(const lks_config *c)
{
    assert(c->layers > 0 && c->ffn > 0 && c->vocab > 0 && c->vocab <= LKS_MAX_VOCAB);
    assert(c->hidden > 0 && c->hidden <= LKS_MAX_HIDDEN && c->hidden % 16 == 0);
    assert(c->kv_heads > 0 && c->heads % c->kv_heads == 0);
    assert(c->rope.dim <= c->head_dim && c->rope.dim <= 2 * LKS_MAX_ROPE_PAIRS);
    assert(c->max_positions >= 0 && c->max_positions <= LKS_MAX_CONTEXT && c->window >= 0);
    assert(c->n_eos <= LKS_MAX_EOS_IDS && c->n_unused <= LKS_MAX_UNUSED_IDS);
    for (int i = 0; i < c->n_eos; i++)
        assert(c->eos_ids[i] >= 0 && c->eos_ids[i] < c->vocab);
    for (int i = 0; i < c->n_unused; i++)
        assert(c->unused_ids[i] >= 0 && c->unused_ids[i] < c->vocab);
    for (int i = 0; i < c->n_suppressed; i++)
        assert(c->suppressed_ids[i] >= 0 && c->suppressed_ids[i] < c->vocab);
}

static void check_numbers(const lks_config *c)
{
    enum { POSITIONS = 2 };
    float table[POSITIONS * 2 * LKS_MAX_ROPE_PAIRS];
    lks_rope rope = c->rope;

    assert(isfinite(c->attention_scale) && isfinite(c->embedding_scale));
    assert(isfinite(c->logit_scale) && c->norm_eps >= 0 && c->sampling.temperature >= 0);
    assert(lks_near_keys(c) >= 0 && lks_far_share(c, 0, 1) <= 1);
    lks_rope_fit(&rope, c->max_positions);
    lks_rope_table(&rope, POSITIONS, table);
    for (int i = 0; i < POSITIONS * rope.dim; i++)
        assert(isfinite(table[i]));
}

/* Between them, the ranks hold each head and each token once. */
static void check_shards(const lks_config *c, int ranks)
{
    int heads = 0, tokens = 0;

    for (int rank = 0; rank < ranks; rank++) {
        const lks_shard shard = lks_shard_plan(c, rank, ranks);

        assert(shard.first_q_head == heads && shard.first_kv_head + shard.kv_heads <= c->kv_heads);
        assert(lks_shard_weight_bytes(c, &shard, c->dtype) > 0);
        heads += shard.q_heads;
        tokens += shard.n_tokens;
    }
    assert(heads == c->heads && tokens == c->vocab);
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
    check_numbers(&config);
    check_shards(&config, ranks);
}
