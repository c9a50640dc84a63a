#include "coordinator/engine/message.h"

#include <math.h>

static const float max_bias = 100;

static void push(lks_u32_list *list, int32_t value)
{
    if (list->count == list->capacity)
        LKS_RESERVE(list, list->count + 1);
    list->items[list->count++] = (uint32_t)value;
}

static void push_state(lks_u32_list *list, const lks_engine_config *config, const int32_t *pages)
{
    for (int32_t i = 0; i < config->state_pages; i++)
        push(list, pages[i]);
}

void lks_message_start(lks_message *m, const lks_engine_config *config)
{
    lks__wire__step__init(&m->step);
    m->step.draft_follows = config->speculation.model && config->state_pages > 0;
    m->admits.count = m->admit_list.count = 0;
    m->stop_ids.count = m->bias_tokens.count = m->bias_values.count = 0;
    m->page_slots.count = m->page_groups.count = 0;
    m->page_firsts.count = m->page_counts.count = m->pages.count = 0;
    m->copy_from.count = m->copy_to.count = m->state_from.count = m->state_to.count = 0;
    m->state_pages.count = m->save_runs.count = m->save_positions.count = m->save_pages.count = 0;
    m->run_slots.count = m->run_tokens.count = m->run_logits.count = m->run_masks.count = 0;
    m->draft_lags.count = m->draft_tokens.count = 0;
    m->routed_runs.count = 0;
    m->rows = m->route_rows = 0;
}

void lks_message_admit(lks_message *m, const lks_sequence *seq)
{
    const lks_engine_config *config = seq->config;
    const lks_sampling *s = seq->sampling;
    Lks__Wire__Admit admit = LKS__WIRE__ADMIT__INIT;
    int n_stop;

    admit.slot = (uint32_t)seq->slot;
    admit.tokens = seq->tokens;
    admit.n_tokens = (size_t)seq->length;
    admit.computed = (uint32_t)seq->computed;
    admit.prompt_length = (uint32_t)lks_sequence_output_start(seq);
    admit.min_length = admit.prompt_length + (uint32_t)(s->constraint ? 0 : s->min_tokens);
    admit.max_length = (uint32_t)seq->max_length;
    admit.seed = s->seed;
    admit.choice = s->choice;
    admit.params = (ProtobufCBinaryData){sizeof s->params, (uint8_t *)&s->params};
    admit.listed_tops = (int32_t *)s->logprob_token_ids;
    admit.n_listed_tops = s->n_logprob_token_ids;
    admit.n_top =
        admit.n_listed_tops ? (int32_t)admit.n_listed_tops : LKS_MIN(s->logprobs, config->vocab);
    admit.n_prompt_top = LKS_MIN(s->prompt_logprobs, config->vocab);
    admit.processed = s->processed_logprobs;

    admit.n_bias_tokens = admit.n_bias_values = s->n_logit_bias;
    for (size_t i = 0; i < s->n_logit_bias; i++) {
        LKS_PUSH(&m->bias_tokens, s->logit_bias[i].token);
        LKS_PUSH(&m->bias_values, fmaxf(-max_bias, fminf(s->logit_bias[i].bias, max_bias)));
    }
    LKS_RESERVE(&m->stop_ids, m->stop_ids.count + LKS_MAX_STOP_IDS);
    admit.n_stop_ids =
        (size_t)lks_sampling_stop_ids(s, config, m->stop_ids.items + m->stop_ids.count, &n_stop);
    admit.n_stop = (uint32_t)n_stop;
    m->stop_ids.count += admit.n_stop_ids;
    admit.n_state_pages = (size_t)config->state_pages;
    push_state(&m->state_pages, config, seq->state.pages);
    LKS_PUSH(&m->admits, admit);
}

void lks_message_pages(lks_message *m, const lks_sequence *seq)
{
    if (seq->synced == seq->held.length)
        return;
    for (int32_t g = 0; g < seq->config->n_groups; g++) {
        push(&m->page_slots, seq->slot);
        push(&m->page_groups, g);
        push(&m->page_firsts, seq->synced);
        push(&m->page_counts, seq->held.length - seq->synced);
        for (int32_t i = seq->synced; i < seq->held.length; i++)
            push(&m->pages, i < seq->held.behind[g] ? 0 : seq->tables[g][i]);
    }
}

void lks_message_copy(lks_message *m, int32_t from, int32_t to)
{
    push(&m->copy_from, from);
    push(&m->copy_to, to);
}

void lks_message_copy_state(lks_message *m, const lks_engine_config *config, const int32_t *from,
                            const int32_t *to)
{
    push_state(&m->state_from, config, from);
    push_state(&m->state_to, config, to);
}

void lks_message_save_state(lks_message *m, const lks_engine_config *config, int32_t run,
                            const lks_saved_state *state)
{
    push(&m->save_runs, run);
    push(&m->save_positions, state->position);
    push_state(&m->save_pages, config, state->pages);
}

void lks_message_run(lks_message *m, int32_t slot, int32_t n_tokens, int32_t n_logits)
{
    push(&m->run_slots, slot);
    push(&m->run_tokens, n_tokens);
    push(&m->run_logits, n_logits);
    m->rows += n_logits;
}

static void pad_masks(lks_message *m)
{
    while (m->run_masks.count < m->run_slots.count)
        push(&m->run_masks, 0);
}

void lks_message_mask(lks_message *m, int32_t number)
{
    if (number == 0)
        return;
    pad_masks(m);
    m->run_masks.items[m->run_masks.count - 1] = (uint32_t)number;
}

void lks_message_routes(lks_message *m, int32_t rows)
{
    push(&m->routed_runs, (int32_t)m->run_slots.count - 1);
    m->route_rows += rows;
}

void lks_message_round(lks_message *m, int32_t n_drafts, const lks_speculation *speculation)
{
    m->step.rounds++;
    m->step.drafts = (uint32_t)n_drafts;
    m->step.rejection = speculation->rejection;
    m->step.spoil = (uint32_t)speculation->spoil;
    m->rows += n_drafts;
}

void lks_message_draft(lks_message *m, int32_t lag, int32_t n_tokens)
{
    push(&m->draft_lags, lag);
    push(&m->draft_tokens, n_tokens);
}

/* The vectors move while they grow, so pointers into them are taken last. */
static void link_admits(lks_message *m)
{
    size_t stops = 0, biases = 0;

    for (size_t i = 0; i < m->admits.count; i++) {
        Lks__Wire__Admit *admit = &m->admits.items[i];

        admit->stop_ids = m->stop_ids.items + stops;
        stops += admit->n_stop_ids;
        if (admit->n_state_pages > 0)
            admit->state_pages = m->state_pages.items + i * admit->n_state_pages;
        if (admit->n_bias_tokens > 0) {
            admit->bias_tokens = m->bias_tokens.items + biases;
            admit->bias_values = m->bias_values.items + biases;
            biases += admit->n_bias_tokens;
        }
        LKS_PUSH(&m->admit_list, admit);
    }
    m->step.admits = m->admit_list.items;
    m->step.n_admits = m->admit_list.count;
}

#define LINK(m, field) ((m)->step.field = (m)->field.items, (m)->step.n_##field = (m)->field.count)

Lks__Wire__Step *lks_message_end(lks_message *m, uint64_t number, bool profile)
{
    m->step.number = number;
    m->step.profile = profile;
    link_admits(m);
    if (m->run_masks.count > 0)
        pad_masks(m);
    LINK(m, page_slots);
    LINK(m, page_groups);
    LINK(m, page_firsts);
    LINK(m, page_counts);
    LINK(m, pages);
    LINK(m, copy_from);
    LINK(m, copy_to);
    LINK(m, state_from);
    LINK(m, state_to);
    LINK(m, save_runs);
    LINK(m, save_positions);
    LINK(m, save_pages);
    LINK(m, run_slots);
    LINK(m, run_tokens);
    LINK(m, run_logits);
    LINK(m, run_masks);
    LINK(m, routed_runs);
    LINK(m, draft_lags);
    LINK(m, draft_tokens);
    return &m->step;
}

void lks_message_free(lks_message *m)
{
    void *buffers[] = {
        m->admits.items,       m->admit_list.items, m->stop_ids.items,    m->bias_tokens.items,
        m->bias_values.items,  m->page_slots.items, m->page_groups.items, m->page_firsts.items,
        m->page_counts.items,  m->pages.items,      m->copy_from.items,   m->copy_to.items,
        m->run_slots.items,    m->run_tokens.items, m->run_logits.items,  m->draft_lags.items,
        m->draft_tokens.items, m->run_masks.items,  m->routed_runs.items, m->state_pages.items,
        m->state_from.items,   m->state_to.items,   m->save_runs.items,   m->save_positions.items,
        m->save_pages.items};

    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        free(buffers[i]);
}
