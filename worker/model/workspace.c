#include "worker/model/workspace.h"

#include "worker/model/reduce.h"
#include "worker/step/upload.h"

static void *carve(lks_workspace *w, size_t count, size_t size)
{
    void *start = w->memory ? w->memory + w->bytes : NULL;

    w->bytes += LKS_ROUND_UP(count * size, LKS_ALIGNMENT);
    return start;
}

/* What a draft model uses too. */
static void carve_common(lks_workspace *w, const lks_setup *s)
{
    lks_batch_state *state = &w->step.state;
    const size_t seqs = s->max_seqs;

    state->max_seqs = s->max_seqs;
    state->max_len = s->max_len;
    state->max_pages = s->max_pages;
    state->page_size = s->heads.page_size;
    state->seqs = carve(w, seqs, sizeof(lks_seq));
    state->tokens = carve(w, seqs * s->max_len, sizeof(int32_t));
    state->page_table = carve(w, seqs * s->max_pages, sizeof(int32_t));
    state->logit_bias = carve(w, seqs * LKS_MAX_LOGIT_BIAS, sizeof(lks_logit_bias));
    w->inbox = carve(w, lks_upload_words(s), sizeof(int32_t));

    const size_t drafts = (size_t)s->max_rounds * s->max_drafts;

    w->drafts = carve(w, drafts, sizeof(int32_t));
    if (s->rejection && s->has_draft_model)
        w->draft_probs = carve(w, drafts * s->vocab, sizeof(float));
}

void lks_workspace_share(lks_workspace *draft, const lks_workspace *target)
{
    draft->step.state = target->step.state;
    draft->inbox = target->inbox;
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
    step->pages = carve(w, seqs * s->max_pages, word);
    step->tokens = carve(w, rows, word);
    step->positions = carve(w, rows, word);
    step->kv_slots = carve(w, rows, word);
    step->gather = carve(w, rows, word);
    step->logit_rows = carve(w, rows, sizeof(lks_logit_row));
    w->sampled =
        carve(w, rows + (size_t)LKS_MAX_RANKS * (1 + s->max_drafts), sizeof(lks_sampled_token));
}

static void carve_activations(lks_workspace *w, const lks_setup *s, size_t logit_bytes)
{
    const size_t rows = s->max_rows, column = rows * lks_dtype_size(s->dtype);
    const size_t head = column * s->heads.head_dim, activated = column * s->shard.ffn;
    const size_t scratch = activated * (s->config.features & LKS_GATED_FFN ? 2 : 1);
    const size_t embedded = s->config.features & LKS_EMBEDDING_NORM ? column * s->config.hidden : 0;
    const size_t partials = lks_reduce_partial_bytes(s);

    w->residual = carve(w, rows * s->config.hidden, sizeof(float));
    w->normed = carve(w, column, s->config.hidden);

    const size_t inner = w->bytes;
    w->embedded = w->activated = w->qkv = carve(w, head, s->heads.q_heads + 2 * s->heads.kv_heads);
    w->attended = carve(w, head, s->heads.q_heads);
    w->bytes = LKS_MAX(w->bytes, inner + LKS_ROUND_UP(LKS_MAX(activated, embedded), LKS_ALIGNMENT));

    w->partials = w->scratch = w->logits =
        carve(w, LKS_MAX(LKS_MAX(partials, scratch), logit_bytes), 1);
}

static void carve_attention(lks_workspace *w, const lks_config *config, size_t bytes)
{
    for (int sparse = 0; sparse < 2; sparse++) {
        if (lks_has_layers(config, sparse))
            w->attention[sparse] = carve(w, bytes, 1);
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
        .limits = {setup->heads, setup->max_seqs, setup->max_rows, setup->max_len},
    };

    if (!setup->is_draft_model)
        carve_common(&w, setup);
    carve_step(&w, setup);
    carve_activations(&w, setup, block * logit_row);
    if (setup->heads.q_heads)
        carve_attention(&w, &setup->config, dev->k->attention_workspace(dev, &w.limits));
    w.sampler = carve(&w, dev->k->sample_workspace(dev, share, setup->vocab), 1);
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
