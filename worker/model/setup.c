#include "worker/model/setup.h"

#include <inttypes.h>
#include <string.h>

#include "kernels/delta_state.h"

static lks_status check_ranges(const Lks__Wire__Setup *wire, const lks_config *config, int ranks,
                               lks_error *err)
{
    const bool learned = config->features & LKS_LEARNED_POSITIONS;
    const struct {
        const char *name;
        uint32_t value, low, high;
    } ranges[] = {
        {"the dtype's number", wire->dtype, LKS_F32, LKS_F16},
        {"the vocabulary's size", wire->vocab, 1, config->vocab},
        {"--max-model-len", wire->max_model_len, 1,
         learned ? config->max_positions : LKS_MAX_CONTEXT},
        {"--max-num-seqs", wire->max_seqs, 1, LKS_MAX_SEQUENCES},
        {"--max-num-batched-tokens", wire->max_step_tokens, 1, LKS_MAX_STEP_TOKENS},
        {"--max-logprobs", wire->max_logprobs, 0, LKS_MAX_TOP_LOGPROBS},
        {"--block-size", wire->page_size, 1, LKS_MAX_PAGE_SIZE},
        {"--num-speculative-tokens", wire->max_drafts, wire->rejection || wire->draft,
         LKS_MAX_DRAFTS},
        {"the number of ranks that one stands for", wire->share_of_ranks, 0,
         ranks == 1 ? LKS_MAX_RANKS : 0},
    };

    for (size_t i = 0; i < LKS_COUNT(ranges); i++) {
        if (ranges[i].value < ranges[i].low || ranges[i].value > ranges[i].high)
            return lks_fail(err, LKS_EINVAL,
                            "%s is %" PRIu32 ", and must be from %" PRIu32 " to %" PRIu32,
                            ranges[i].name, ranges[i].value, ranges[i].low, ranges[i].high);
    }
    return LKS_OK;
}

static lks_status check_combinations(const Lks__Wire__Setup *wire, int page_tables, lks_error *err)
{
    const double share = wire->gpu_memory_utilization;

    if (wire->page_size & (wire->page_size - 1))
        return lks_fail(err, LKS_EINVAL, "--block-size is %" PRIu32 ", and must be a power of two",
                        wire->page_size);
    if ((uint64_t)page_tables * wire->max_seqs *
            LKS_CEIL_DIV((uint64_t)wire->max_model_len + wire->max_drafts, wire->page_size) >
        INT32_MAX)
        return lks_fail(err, LKS_EINVAL,
                        "the page tables would have over 2^31 entries; lower --max-num-seqs or "
                        "--max-model-len, or raise --block-size");
    if (wire->cuda && wire->dtype == LKS_F32)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "float32 runs on the CPU only; pass --dtype bfloat16 or float16");
    if (wire->cuda && !(share > 0 && share <= 1))
        return lks_fail(err, LKS_EINVAL,
                        "--gpu-memory-utilization is %g, and must be above 0 and at most 1", share);
    return LKS_OK;
}

/* The layers of a type have one plan, so they must have one page table too: the first. */
static bool can_share_prefixes(const lks_config *config, int type)
{
    const lks_mixer *mixer = &config->types[type].mixer;

    for (int layer = 0; layer < config->layers; layer++) {
        if (config->layer[layer].type == type && config->layer[layer].cache_group != 0)
            return false;
    }
    return !mixer->window && !mixer->sparsity.block && !(config->features & LKS_ALIBI);
}

void lks_setup_set_context(lks_setup *setup, int context)
{
    setup->max_len = context + setup->max_drafts;
    setup->max_pages = LKS_CEIL_DIV(setup->max_len, setup->page_size);
}

void lks_setup_set_seqs(lks_setup *setup, int max_seqs)
{
    const int step_tokens = lks_max_step_tokens(setup);

    setup->max_seqs = max_seqs;
    setup->max_rounds = setup->max_drafts ? LKS_MIN(max_seqs, step_tokens) : 0;
    setup->max_rows = step_tokens + setup->max_rounds * setup->max_drafts;
}

uint64_t lks_setup_layer_page_bytes(const lks_setup *setup)
{
    const uint64_t token_bytes = lks_shard_token_bytes(&setup->config, &setup->shard, setup->dtype);

    /* An FP8 cache's scales could leave the next page out of line. */
    return LKS_ROUND_UP(setup->page_size * token_bytes / setup->config.page_layers, 32);
}

uint64_t lks_setup_layer_state_bytes(const lks_setup *setup)
{
    int value_heads = 0;

    for (int type = 0; type < setup->config.n_types; type++)
        value_heads = LKS_MAX(value_heads, setup->shard.types[type].value_heads);
    return (uint64_t)lks_delta_state_bytes(value_heads);
}

static int count_state_pages(const lks_setup *setup, uint64_t block)
{
    return (int)LKS_CEIL_DIV(setup->config.state.layers * lks_setup_layer_state_bytes(setup),
                             setup->config.page_layers * block);
}

/* The largest block that lies within the keys and values of a page, but at least a tile. */
static uint64_t natural_block(const lks_setup *setup)
{
    uint64_t block = LKS_STATE_TILE;

    while (2 * block <= lks_setup_layer_page_bytes(setup))
        block *= 2;
    return block;
}

uint64_t lks_setup_state_block(const lks_setup *setup)
{
    uint64_t block = natural_block(setup);

    if (!setup->config.state.layers)
        return 0;
    while (count_state_pages(setup, block) > setup->state_pages)
        block *= 2;
    return block;
}

/* As many as the rank needs that has most state for its keys and values. One with no attention
 * heads makes its pages as large as that takes. */
static int choose_state_pages(lks_setup setup)
{
    const int ranks = setup.shard.ranks;
    int most = 0;

    for (int rank = 0; rank < ranks; rank++) {
        setup.shard = lks_shard_plan(&setup.config, rank, ranks);
        if (lks_setup_layer_page_bytes(&setup))
            most = LKS_MAX(most, count_state_pages(&setup, natural_block(&setup)));
    }
    return LKS_MAX(most, setup.config.state.layers > 0);
}

void lks_setup_set_rank(lks_setup *setup, int rank, int ranks)
{
    setup->shard = lks_shard_plan(&setup->config, rank, ranks);
    setup->state_pages = choose_state_pages(*setup);
    for (int type = 0; type < setup->config.n_types; type++)
        setup->shares_prefixes[type] = can_share_prefixes(&setup->config, type);
}

lks_attention_limits lks_setup_attention_limits(const lks_setup *setup, int type)
{
    const lks_layer_shard *shard = &setup->shard.types[type];
    const lks_heads heads = {
        .q_heads = shard->q_heads,
        .kv_heads = shard->kv_heads,
        .group = shard->group,
        .phase = shard->phase,
        .head_dim = setup->config.types[type].mixer.head_dim,
        .page_size = setup->page_size,
    };

    return (lks_attention_limits){.heads = heads,
                                  .max_seqs = setup->max_seqs,
                                  .max_rows = setup->max_rows,
                                  .max_kv_len = setup->max_len,
                                  .shared_prefixes = setup->shares_prefixes[type],
                                  .fp8_cache = setup->config.cache_groups[0].fp8};
}

static lks_status take_config(const Lks__Wire__Model *model, lks_config *out, lks_error *err)
{
    if (!model)
        return lks_fail(err, LKS_EINVAL, "the coordinator named no model");
    return lks_config_unpack(model->config.data, model->config.len, out, err);
}

lks_status lks_setup_read(const Lks__Wire__Setup *wire, int rank, int ranks, lks_setup *out,
                          lks_error *err)
{
    LKS_TRY(take_config(wire->model, &out->config, err));
    LKS_TRY(check_ranges(wire, &out->config, ranks, err));
    LKS_TRY(check_combinations(wire, out->config.n_cache_groups, err));

    out->dtype = (lks_dtype)wire->dtype;
    out->vocab = (int)wire->vocab;
    out->scored_vocab = wire->ignore_padding ? out->vocab : out->config.vocab;
    out->max_top = LKS_MAX((int)wire->max_logprobs, LKS_DEFAULT_TOP_LOGPROBS);
    out->max_seqs = (int)wire->max_seqs;
    out->max_drafts = (int)wire->max_drafts;
    out->max_rounds = wire->max_drafts ? (int)LKS_MIN(wire->max_seqs, wire->max_step_tokens) : 0;
    out->rejection = wire->rejection;
    out->has_draft_model = wire->draft != NULL;
    out->max_rows = (int)wire->max_step_tokens + out->max_rounds * out->max_drafts;
    out->page_size = (int)wire->page_size;
    out->page_tables = out->config.n_cache_groups;
    lks_setup_set_context(out, (int)wire->max_model_len);
    lks_setup_set_rank(out, rank, LKS_MAX(ranks, (int)wire->share_of_ranks));
    if ((int64_t)out->state_pages * out->max_seqs * LKS_STATE_TABLES_PER_SEQ > INT32_MAX / 2)
        return lks_fail(err, LKS_EINVAL,
                        "the tables of recurrent states would have over 2^30 entries; lower "
                        "--max-num-seqs, or raise --block-size");
    return LKS_OK;
}

lks_status lks_setup_read_draft(const Lks__Wire__Setup *wire, lks_setup *target, lks_setup *out,
                                lks_error *err)
{
    lks_config *config = &out->config;

    *out = *target;
    LKS_TRY(take_config(wire->draft, config, err));
    LKS_TRY(check_ranges(wire, config, 1, err));
    LKS_TRY(lks_config_fit_draft(config, &target->config, err));

    out->scored_vocab = out->vocab;
    out->max_top = 0;
    out->is_draft_model = true;
    if (!target->state_pages) /* Otherwise it follows, and computes the target's rows. */
        out->max_rows = (int)wire->max_step_tokens + out->max_rounds;
    lks_setup_set_rank(out, 0, 1);
    out->state_pages = target->state_pages = LKS_MAX(out->state_pages, target->state_pages);
    return LKS_OK;
}

lks_experts_args lks_setup_experts(const lks_setup *setup, int type)
{
    const lks_experts *experts = &setup->config.types[type].ffn.experts;
    const lks_layer_shard *own = &setup->shard.types[type];
    const lks_dtype dtype = setup->dtype;
    const int hidden = setup->config.hidden;
    lks_experts_args args = {
        .dtype = dtype,
        .rows = setup->max_rows,
        .hidden = hidden,
        .n_experts = experts->count,
        .top_k = experts->top_k,
        .first_leaf = setup->shard.first_leaf,
        .n_leaves = setup->shard.n_leaves,
        .router.w = lks_dense_matrix(dtype, experts->count, hidden, NULL),
        .up = lks_dense_matrix(dtype, own->experts * 2 * own->expert_ffn, hidden, NULL),
        .down = lks_dense_matrix(dtype, own->experts * hidden, own->expert_ffn, NULL),
    };

    args.up.experts = args.down.experts = own->experts;
    if (setup->config.features & LKS_SHARED_EXPERT) {
        args.shared.up = lks_dense_matrix(dtype, 2 * own->ffn, hidden, NULL);
        args.shared.down = lks_dense_matrix(dtype, hidden, own->ffn, NULL);
        memcpy(args.shared.bounds, own->ffn_bounds, sizeof args.shared.bounds);
    }
    return args;
}

lks_drafting lks_drafting_of(const Lks__Wire__Step *step)
{
    lks_drafting d = {.rounds = (int)step->rounds,
                      .drafts = (int)step->drafts,
                      .rejection = step->rejection,
                      .spoil = (int)step->spoil,
                      .follows = step->draft_follows};
    const uint32_t *tokens = d.follows ? step->run_tokens : step->draft_tokens;
    lks_shape *shape = &d.first_pass;

    for (size_t i = 0; i < (d.follows ? step->rounds : step->n_draft_tokens); i++) {
        shape->runs++;
        shape->rows += (int)tokens[i];
        shape->logit_rows += i < step->rounds;
        shape->longest_run = LKS_MAX(shape->longest_run, (int)tokens[i]);
    }
    return d;
}
