#include "worker/step/validator.h"

#include <string.h>

#include "base/mem.h"
#include "base/reduce_plan.h"
#include "worker/model/workspace.h"

/* Where a step may name a slot, once each. Every cache group has its own list of page changes. */
enum { ADMITS, RUNS, PAGE_CHANGES, LISTS = PAGE_CHANGES + LKS_MAX_CACHE_GROUPS };

typedef struct {
    uint32_t length; /* 0 until a sequence is admitted */
    uint32_t computed, max_length;
    uint32_t pages[LKS_MAX_CACHE_GROUPS]; /* entries of each table that are set */
    uint32_t prefix_page; /* the first group's, for the last token of the shortest prefix */
    bool finished;        /* it has certainly reached max_length */
    bool wants_tops;
    uint64_t last_step[LISTS]; /* in which each list named it */
} slot;

struct lks_validator {
    const lks_setup *setup;
    uint32_t pages;
    uint64_t step;
    uint64_t *prefix_steps; /* for each page, the last step in which it was a run's prefix_page */
    int sharers;            /* runs of this step whose prefix_page an earlier run has too */
    bool has_tops;
    slot slots[];
};

lks_validator *lks_validator_create(const lks_setup *setup, int pages)
{
    lks_validator *validator = lks_alloc(1, sizeof *validator + setup->max_seqs * sizeof(slot));

    validator->setup = setup;
    validator->pages = (uint32_t)pages;
    validator->prefix_steps = lks_alloc(pages, sizeof *validator->prefix_steps);
    return validator;
}

void lks_validator_destroy(lks_validator *validator)
{
    if (validator)
        free(validator->prefix_steps);
    free(validator);
}

static lks_status claim(lks_validator *validator, uint32_t in, uint32_t index, slot **out,
                        lks_error *err)
{
    static const char *const names[] = {"admissions", "runs", "page changes"};
    const char *list = names[LKS_MIN(in, PAGE_CHANGES)];

    if (index >= (uint32_t)validator->setup->max_seqs)
        return lks_fail(err, LKS_EFORMAT, "the %s name slot %u of %d", list, index,
                        validator->setup->max_seqs);
    *out = &validator->slots[index];
    if ((*out)->last_step[in] == validator->step)
        return lks_fail(err, LKS_EFORMAT, "the %s name slot %u twice", list, index);
    if (in != ADMITS && !(*out)->length)
        return lks_fail(err, LKS_EFORMAT, "the %s name slot %u, which is empty", list, index);
    (*out)->last_step[in] = validator->step;
    return LKS_OK;
}

/* Also takes signed numbers, of which the negative ones are too large. */
static bool all_below(const void *numbers, size_t count, uint32_t limit)
{
    for (size_t i = 0; i < count; i++) {
        if (((const uint32_t *)numbers)[i] >= limit)
            return false;
    }
    return true;
}

static uint32_t context_of(const lks_setup *setup)
{
    return (uint32_t)(setup->max_len - setup->max_drafts);
}

static bool are_valid_params(ProtobufCBinaryData bytes)
{
    lks_sampler_params params;
    lks_error ignored;

    if (bytes.len != sizeof params)
        return false;
    memcpy(&params, bytes.data, sizeof params);
    return lks_sampler_check(&params, &ignored) == LKS_OK;
}

/* What is wrong with an admission, or NULL. */
static const char *fault_of(const lks_setup *setup, const Lks__Wire__Admit *a)
{
    const uint32_t vocab = (uint32_t)setup->config.vocab;

    if (!a->n_tokens || a->n_tokens > a->max_length || a->max_length > context_of(setup))
        return "no tokens, or a length past its limit";
    if (a->computed > a->n_tokens || a->prompt_length > a->n_tokens)
        return "more computed or prompt tokens than tokens";
    if (LKS_MIN(a->n_top, a->n_prompt_top) < -1 ||
        LKS_MAX(a->n_top, a->n_prompt_top) > setup->max_top ||
        (a->n_listed_tops && (int64_t)a->n_listed_tops != a->n_top))
        return "a number of alternatives out of range";
    if (a->n_bias_tokens != a->n_bias_values || a->n_bias_tokens > LKS_MAX_LOGIT_BIAS)
        return "a logit bias that is uneven or too long";
    if (a->n_stop > a->n_stop_ids || a->n_stop_ids > LKS_MAX_STOP_IDS)
        return "too many stop tokens";
    if (!all_below(a->tokens, a->n_tokens, vocab) ||
        !all_below(a->bias_tokens, a->n_bias_tokens, vocab) ||
        !all_below(a->listed_tops, a->n_listed_tops, vocab) ||
        !all_below(a->stop_ids, a->n_stop_ids, vocab))
        return "a token outside the vocabulary";
    if (a->n_state_pages != (size_t)setup->state_pages)
        return "the wrong number of pages for a recurrent state";
    if (!are_valid_params(a->params))
        return "a sampling parameter missing or out of range";
    return NULL;
}

static lks_status enter_admit(lks_validator *validator, const Lks__Wire__Admit *admit,
                              lks_error *err)
{
    const char *fault = fault_of(validator->setup, admit);
    slot *s;

    LKS_TRY(claim(validator, ADMITS, admit->slot, &s, err));
    if (fault)
        return lks_fail(err, LKS_EFORMAT, "the sequence for slot %u has %s", admit->slot, fault);
    if (!all_below(admit->state_pages, admit->n_state_pages, validator->pages))
        return lks_fail(err, LKS_EFORMAT, "slot %u's recurrent state is outside the pool of %u",
                        admit->slot, validator->pages);
    s->length = (uint32_t)admit->n_tokens;
    s->computed = admit->computed;
    s->max_length = admit->max_length;
    memset(s->pages, 0, sizeof s->pages);
    s->finished = false;
    s->wants_tops = admit->n_top > 0 || admit->n_prompt_top > 0;
    return LKS_OK;
}

static lks_status enter_pages(lks_validator *validator, const Lks__Wire__Step *step, lks_error *err)
{
    const uint32_t prefix = (LKS_SHORTEST_PREFIX - 1) / validator->setup->page_size;
    uint64_t total = 0;

    for (size_t i = 0; i < step->n_page_slots; i++) {
        const uint64_t end = (uint64_t)step->page_firsts[i] + step->page_counts[i];
        const uint32_t group = lks_page_group(step, i);
        slot *s;

        if (group >= (uint32_t)validator->setup->page_tables)
            return lks_fail(err, LKS_EFORMAT, "a page change names cache group %u of %d", group,
                            validator->setup->page_tables);
        LKS_TRY(claim(validator, PAGE_CHANGES + group, step->page_slots[i], &s, err));
        if (step->page_firsts[i] > s->pages[group] || end > (uint64_t)validator->setup->max_pages)
            return lks_fail(err, LKS_EFORMAT, "slot %u's page table would have a gap or overflow",
                            step->page_slots[i]);
        s->pages[group] = LKS_MAX(s->pages[group], (uint32_t)end);
        if (group == 0 && step->page_firsts[i] <= prefix && prefix < end &&
            total + step->page_counts[i] <= step->n_pages)
            s->prefix_page = step->pages[total + prefix - step->page_firsts[i]];
        total += step->page_counts[i];
    }
    if (total != step->n_pages)
        return lks_fail(err, LKS_EFORMAT, "the page counts do not add up to the pages");
    if (!all_below(step->pages, step->n_pages, validator->pages) ||
        !all_below(step->copy_from, step->n_copy_from, validator->pages) ||
        !all_below(step->copy_to, step->n_copy_to, validator->pages))
        return lks_fail(err, LKS_EFORMAT, "a page is outside the pool of %u", validator->pages);
    return LKS_OK;
}

static void count_attention(const lks_config *config, int64_t first, int64_t end,
                            lks_attention_work *attention)
{
    for (int type = 0; type < config->n_types; type++) {
        const lks_attention_work work = lks_count_attention(&config->types[type].mixer, first, end);

        attention[type].keys += work.keys;
        attention[type].pairs += work.pairs;
    }
}

static lks_status advance(const lks_setup *setup, slot *s, uint32_t tokens, uint32_t logits,
                          uint32_t drafts, lks_attention_work *attention, lks_error *err)
{
    const uint32_t end = s->computed + tokens;

    if (end > s->length)
        return lks_fail(err, LKS_EFORMAT, "it would compute %u tokens of %u", end, s->length);
    if (drafts && (end < s->length || logits != 1))
        return lks_fail(err, LKS_EFORMAT, "it is a round, and must sample and not score");
    for (int group = 0; group < setup->page_tables; group++) {
        if (end + drafts > (uint64_t)s->pages[group] * setup->page_size)
            return lks_fail(err, LKS_EFORMAT,
                            "its %u pages cannot hold %u tokens in cache group %d", s->pages[group],
                            end + drafts, group);
    }
    if (logits && end == s->length) {
        if (s->length == context_of(setup))
            return lks_fail(err, LKS_EFORMAT, "it has no room for a sampled token");
        s->finished = ++s->length >= s->max_length;
    }
    count_attention(&setup->config, s->computed, end + drafts, attention);
    s->computed = end;
    return LKS_OK;
}

/* What is wrong with a step's speculation, or NULL. */
static const char *drafting_fault(const lks_validator *validator, const Lks__Wire__Step *step)
{
    const lks_setup *setup = validator->setup;
    uint64_t tokens = 0;

    if (step->rounds > step->n_run_slots || step->drafts > (uint32_t)setup->max_drafts ||
        !step->rounds != !step->drafts || step->spoil > INT32_MAX)
        return "rounds or drafts out of range";
    if ((step->rejection && (!setup->rejection || !step->rounds)) ||
        (step->n_draft_tokens && (!setup->has_draft_model || setup->state_pages)) ||
        (step->draft_follows && (!setup->has_draft_model || !setup->state_pages)))
        return "a kind of speculation that was not set up";
    for (size_t i = 0; i < step->n_draft_tokens; i++) {
        const uint64_t most = (uint64_t)step->draft_lags[i] + step->run_tokens[i];

        if (step->draft_tokens[i] < (i < step->rounds ? most : 1) || step->draft_tokens[i] > most)
            return "a run of the draft model that ends in the wrong place";
        tokens += step->draft_tokens[i];
    }
    if (tokens > (uint64_t)lks_max_step_tokens(setup) + setup->max_rounds)
        return "too many tokens for the draft model";
    return NULL;
}

static bool are_saves_in_order(const Lks__Wire__Step *step)
{
    const uint32_t *runs = step->save_runs, *positions = step->save_positions;

    for (size_t i = 1; i < step->n_save_runs; i++) {
        if (runs[i] < runs[i - 1] || (runs[i] == runs[i - 1] && positions[i] < positions[i - 1]) ||
            (i >= LKS_MAX_STATE_SAVES && runs[i] == runs[i - LKS_MAX_STATE_SAVES]))
            return false;
    }
    return true;
}

/* What is wrong with a step's copies and saves of recurrent states, or NULL. */
static const char *state_fault(const lks_validator *validator, const Lks__Wire__Step *step)
{
    const lks_setup *setup = validator->setup;

    if (step->n_state_from != step->n_state_to || step->n_state_to > lks_most_copied_pages(setup))
        return "copies of recurrent states that are uneven or too many";
    if (step->n_save_positions != step->n_save_runs || (step->n_save_runs && !setup->state_pages) ||
        step->n_save_pages != step->n_save_runs * setup->state_pages)
        return "the wrong number of positions or pages for the states that it saves";
    if (!all_below(step->save_runs, step->n_save_runs, (uint32_t)step->n_run_slots) ||
        !all_below(step->save_positions, step->n_save_runs, (uint32_t)setup->max_len + 1) ||
        !are_saves_in_order(step))
        return "saves of recurrent states that are out of range, out of order or too many";
    if (!all_below(step->state_from, step->n_state_from, validator->pages) ||
        !all_below(step->state_to, step->n_state_to, validator->pages) ||
        !all_below(step->save_pages, step->n_save_pages, validator->pages))
        return "a recurrent state outside the pool";
    return NULL;
}

static lks_status enter_run(lks_validator *validator, const Lks__Wire__Step *step, size_t i,
                            lks_shape *shape, lks_attention_work *attention, lks_error *err)
{
    const uint32_t tokens = step->run_tokens[i], logits = step->run_logits[i];
    const uint32_t drafts = i < step->rounds ? step->drafts : 0;
    const int max_tokens = lks_max_step_tokens(validator->setup);
    const int drafts_so_far = (int)(LKS_MIN(i, step->rounds) * step->drafts);
    slot *s;

    LKS_TRY(claim(validator, RUNS, step->run_slots[i], &s, err));
    if (!tokens || logits > tokens)
        return lks_fail(err, LKS_EFORMAT, "a run has %u tokens and %u rows of logits", tokens,
                        logits);
    if (tokens > (uint32_t)(max_tokens + drafts_so_far - shape->rows))
        return lks_fail(err, LKS_EFORMAT, "the runs have more than %d tokens", max_tokens);
    if (!s->finished && step->n_draft_lags && step->draft_lags[i] > s->computed)
        return lks_fail(err, LKS_EFORMAT, "the draft model would start before slot %u does",
                        step->run_slots[i]);
    if (!s->finished &&
        advance(validator->setup, s, tokens, logits, drafts, attention, err) != LKS_OK)
        return lks_error_wrap(err, "the run of slot %u", step->run_slots[i]);
    if (s->computed > LKS_SHORTEST_PREFIX) {
        validator->sharers += validator->prefix_steps[s->prefix_page] == validator->step;
        validator->prefix_steps[s->prefix_page] = validator->step;
    }
    validator->has_tops |= logits && s->wants_tops;
    shape->runs++;
    shape->rows += (int)(tokens + drafts);
    shape->logit_rows += (int)(logits + drafts);
    shape->longest_run = LKS_MAX(shape->longest_run, (int)(tokens + drafts));
    return LKS_OK;
}

lks_status lks_validator_enter(lks_validator *validator, const Lks__Wire__Step *step,
                               lks_shape *shape, lks_attention_work *attention, lks_error *err)
{
    *shape = (lks_shape){0};
    memset(attention, 0, validator->setup->config.n_types * sizeof *attention);
    validator->step++;
    validator->sharers = 0;
    validator->has_tops = false;
    if (step->reduce_path >= LKS_REDUCE_PATHS)
        return lks_fail(err, LKS_EFORMAT, "there is no path %u between ranks", step->reduce_path);
    if (step->n_page_firsts != step->n_page_slots || step->n_page_counts != step->n_page_slots ||
        step->n_copy_to != step->n_copy_from || step->n_run_tokens != step->n_run_slots ||
        step->n_run_logits != step->n_run_slots || step->n_draft_lags != step->n_draft_tokens ||
        (step->n_run_masks && step->n_run_masks != step->n_run_slots) ||
        (step->n_page_groups && step->n_page_groups != step->n_page_slots) ||
        (step->n_draft_lags && step->n_draft_lags != step->n_run_slots))
        return lks_fail(err, LKS_EFORMAT, "lists that belong together differ in length");
    for (size_t i = 0; i < step->n_routed_runs; i++) {
        if (step->routed_runs[i] >= step->n_run_slots ||
            (i > 0 && step->routed_runs[i] <= step->routed_runs[i - 1]))
            return lks_fail(err, LKS_EFORMAT, "its routed runs are out of range or of order");
    }

    const char *fault = drafting_fault(validator, step);

    if (!fault)
        fault = state_fault(validator, step);
    if (fault)
        return lks_fail(err, LKS_EFORMAT, "it has %s", fault);
    for (size_t i = 0; i < step->n_admits; i++)
        LKS_TRY(enter_admit(validator, step->admits[i], err));
    LKS_TRY(enter_pages(validator, step, err));
    for (size_t i = 0; i < step->n_run_slots; i++)
        LKS_TRY(enter_run(validator, step, i, shape, attention, err));
    return LKS_OK;
}

bool lks_validator_shares_prefixes(const lks_validator *validator)
{
    return validator->sharers + 1 >= LKS_FEWEST_SHARERS;
}

bool lks_validator_has_tops(const lks_validator *validator)
{
    return validator->has_tops;
}

void lks_validator_accept_drafts(lks_validator *validator, uint64_t step, uint32_t index,
                                 uint32_t accepted)
{
    slot *s = &validator->slots[index];

    if (s->last_step[ADMITS] > step)
        return;
    s->length += accepted;
    s->computed += accepted;
    s->finished = s->length >= s->max_length;
}
