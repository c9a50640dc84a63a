#include "worker/model/workspace.h"

#include "kernels/fp8_input.h"
#include "worker/model/reduce.h"

enum { CHANGE_WORDS = 1 << 19 }; /* of the inbox, beside the runs */

size_t lks_upload_words(const lks_setup *setup)
{
    const size_t lists = 1 + (setup->has_draft_model ? setup->max_drafts : 0);

    return lists * setup->max_seqs * (sizeof(lks_run) / sizeof(int32_t)) + CHANGE_WORDS;
}

static int64_t mask_stride(const lks_setup *setup)
{
    return LKS_ROUND_UP(setup->scored_vocab, LKS_VOCAB_BLOCK) / 32;
}

size_t lks_masks_words(const lks_setup *setup)
{
    return (size_t)setup->max_seqs + lks_most_masks(setup) * (size_t)mask_stride(setup);
}

lks_token_masks lks_workspace_masks(const lks_setup *setup, const lks_workspace *space)
{
    return (lks_token_masks){.of_seq = space->masks,
                             .sets = (const uint32_t *)space->masks + setup->max_seqs,
                             .stride = mask_stride(setup)};
}

static void *carve(lks_workspace *w, size_t count, size_t size)
{
    void *start = w->memory ? w->memory + w->bytes : NULL;

    w->bytes += LKS_ROUND_UP(count * size, LKS_ALIGNMENT);
    return start;
}

static void carve_state_tables(lks_workspace *w, const lks_setup *s)
{
    const size_t seqs = s->max_seqs, word = sizeof(int32_t);

    w->state_tables = carve(w, seqs * LKS_STATE_TABLES_PER_SEQ * s->state_pages, word);
    w->state_saves = carve(w, seqs * LKS_MAX_STATE_SAVES, word);
    w->state_from = carve(w, lks_most_copied_pages(s), word);
    w->state_to = carve(w, lks_most_copied_pages(s), word);
}

/* What a draft model uses too. */
static void carve_common(lks_workspace *w, const lks_setup *s)
{
    lks_batch_state *state = &w->step.state;
    const size_t seqs = s->max_seqs;

    state->max_seqs = s->max_seqs;
    state->max_len = s->max_len;
    state->max_pages = s->max_pages;
    state->page_size = s->page_size;
    state->n_groups = s->page_tables;
    state->seqs = carve(w, seqs, sizeof(lks_seq));
    state->tokens = carve(w, seqs * s->max_len, sizeof(int32_t));
    state->page_tables = carve(w, seqs * s->page_tables * s->max_pages, sizeof(int32_t));
    state->logit_bias = carve(w, seqs * LKS_MAX_LOGIT_BIAS, sizeof(lks_logit_bias));
    if (s->state_pages)
        carve_state_tables(w, s);
    w->listed_tops = carve(w, seqs * s->max_top, sizeof(int32_t));
    w->inbox = carve(w, lks_upload_words(s), sizeof(int32_t));
    w->masks = carve(w, lks_masks_words(s), sizeof(int32_t));

    const size_t drafts = (size_t)s->max_rounds * s->max_drafts;

    w->drafts = carve(w, drafts, sizeof(int32_t));
    if (s->rejection && s->has_draft_model)
        w->draft_probs = carve(w, drafts * s->vocab, sizeof(float));
}

void lks_workspace_share(lks_workspace *draft, const lks_workspace *target)
{
    draft->step.state = target->step.state;
    draft->inbox = target->inbox;
    draft->state_tables = target->state_tables;
    draft->state_saves = target->state_saves;
    draft->state_from = target->state_from;
    draft->state_to = target->state_to;
    draft->drafts = target->drafts;
    draft->draft_probs = target->draft_probs;
}

static void carve_step(lks_workspace *w, const lks_setup *s)
{
    lks_prepare_args *step = &w->step;
    const size_t seqs = s->max_seqs, rows = s->max_rows, word = sizeof(int32_t);

    step->q_start = carve(w, seqs + 1, word);
    step->logit_start = carve(w, seqs + 1, word);
    step->kv_len = carve(w, seqs, word);
    step->page_start = carve(w, seqs + 1, word);
    step->tokens = carve(w, rows, word);
    step->positions = carve(w, rows, word);
    for (int group = 0; group < s->page_tables; group++) {
        step->pages[group] = carve(w, seqs * s->max_pages, word);
        step->kv_slots[group] = carve(w, rows, word);
    }
    if (s->config.state.layers)
        w->state_runs = carve(w, seqs, sizeof(lks_state_run));
    step->gather = carve(w, rows, word);
    step->logit_rows = carve(w, rows, sizeof(lks_logit_row));
    w->sampled =
        carve(w, rows + (size_t)LKS_MAX_RANKS * (1 + s->max_drafts), sizeof(lks_sampled_token));
    w->tops = carve(w, rows * s->max_top, sizeof(lks_top_token));
}

/* The columns of each buffer, in the type of layer that needs most. */
typedef struct {
    size_t qkv, attended, activated, scratch, kept;
    int key_heads;
} widths;

static widths widest(const lks_setup *s)
{
    widths most = {0};

    for (int type = 0; type < s->config.n_types; type++) {
        const lks_layer_shard *shard = &s->shard.types[type];
        const size_t head = s->config.types[type].mixer.head_dim, ffn = shard->ffn;
        const int gates = s->config.features & LKS_GATED_ATTENTION ? shard->q_heads : 0;
        const lks_delta_row delta = lks_delta_row_of(&s->config.types[type].mixer.delta, shard);

        most.qkv = LKS_MAX(most.qkv, head * (shard->q_heads + 2 * shard->kv_heads + gates));
        most.qkv = LKS_MAX(most.qkv, (size_t)delta.width);
        most.attended = LKS_MAX(most.attended, head * shard->q_heads);
        most.attended = LKS_MAX(most.attended, (size_t)shard->value_heads * LKS_DELTA_DIM);
        most.kept = LKS_MAX(most.kept, (size_t)(delta.width - delta.q));
        most.key_heads = LKS_MAX(most.key_heads, shard->key_heads);
        most.activated = LKS_MAX(most.activated, ffn);
        most.scratch = LKS_MAX(most.scratch, s->config.features & LKS_GATED_FFN ? 2 * ffn : ffn);
    }
    return most;
}

static size_t expert_bytes(const lks_setup *s, lks_device *dev)
{
    size_t most = 0;

    for (int type = 0; type < s->config.n_types; type++) {
        const lks_experts_args shapes = lks_setup_experts(s, type);
        const size_t bytes = shapes.n_experts ? dev->k->experts_workspace(dev, &shapes) : 0;

        most = LKS_MAX(most, bytes);
    }
    return most;
}

static void carve_activations(lks_workspace *w, const lks_setup *s, lks_device *dev,
                              size_t logit_bytes)
{
    const widths columns = widest(s);
    const size_t rows = s->max_rows, column = rows * lks_dtype_size(s->dtype);
    const size_t embedded = s->config.features & LKS_EMBEDDING_NORM ? s->config.hidden : 0;
    const size_t partials = lks_reduce_partial_bytes(s);
    const size_t scratch = LKS_MAX(column * columns.scratch,
                                   lks_delta_workspace_bytes(s->max_rows, columns.key_heads));
    const size_t routes = lks_route_stride(s, s->max_rows), experts = expert_bytes(s, dev);

    w->residual = carve(w, rows * s->config.hidden, sizeof(float));
    w->gathered_residual = carve(w, (size_t)s->max_seqs * s->config.hidden, sizeof(float));
    w->expert_input = w->router_input = w->normed = carve(w, column, s->config.hidden);
    if (s->config.features & LKS_PARALLEL_EXPERTS) {
        w->expert_input = carve(w, column, s->config.hidden);
        w->router_input = carve(w, column, s->config.hidden);
        w->dense_output = carve(w, column, s->config.hidden);
    }
    if (lks_setup_rounds_inputs(s)) {
        const int k = LKS_MAX(s->config.hidden, (int)LKS_MAX(columns.attended, columns.activated));

        w->fp8_input = carve(w, lks_fp8_input_bytes(s->max_rows, k), 1);
    }
    w->kept_inputs = carve(w, (size_t)s->config.state.layers * s->max_rounds * (1 + s->max_drafts),
                           columns.kept * lks_dtype_size(s->dtype));
    w->routes = carve(w, s->config.layers * routes, sizeof(int32_t));
    w->route_weights = carve(w, routes, sizeof(float));

    const size_t inner = w->bytes;
    const size_t others = LKS_MAX(column * LKS_MAX(columns.activated, embedded), experts);
    w->embedded = w->experts = w->activated = w->qkv = carve(w, column, columns.qkv);
    w->attended = carve(w, column, columns.attended);
    w->bytes = LKS_MAX(w->bytes, inner + LKS_ROUND_UP(others, LKS_ALIGNMENT));

    w->partials = w->scratch = w->logits =
        carve(w, LKS_MAX(LKS_MAX(partials, scratch), logit_bytes), 1);
}

static void carve_attention_plans(lks_workspace *w, const lks_setup *s, lks_device *dev)
{
    for (int type = 0; type < s->config.n_types; type++) {
        const lks_attention_limits limits = lks_setup_attention_limits(s, type);

        if (limits.heads.q_heads)
            w->attention_plans[type] = carve(w, dev->k->attention_workspace(dev, &limits), 1);
    }
}

lks_workspace lks_workspace_layout(lks_device *dev, const lks_setup *setup, void *memory)
{
    const int ranks = setup->shard.ranks, block = LKS_MIN(LKS_HEAD_ROWS, setup->max_rows);
    const bool rejects = setup->rejection && !setup->is_draft_model;
    const int share = LKS_CEIL_DIV(block, ranks) + (rejects ? setup->max_drafts : 0);
    const size_t logit_row = sizeof(float) * setup->shard.shard_tokens;
    lks_workspace w = {
        .memory = memory,
    };

    if (!setup->is_draft_model)
        carve_common(&w, setup);
    carve_step(&w, setup);
    carve_activations(&w, setup, dev, block * logit_row);
    carve_attention_plans(&w, setup, dev);
    w.sampler = carve(&w, dev->k->sample_workspace(dev, share, setup->scored_vocab), 1);
    if (rejects) {
        w.target_probs = carve(&w, (size_t)share * setup->vocab, sizeof(float));
        w.chosen = carve(&w, share, sizeof(int32_t));
    }
    if (ranks > 1) {
        w.received_partials = carve(&w, lks_reduce_received_bytes(setup), 1);
        w.received_logits = carve(&w, (size_t)ranks * share, logit_row);
    }
    return w;
}
