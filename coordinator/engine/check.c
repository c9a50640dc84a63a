/* Decides whether a plan can be applied. It adds the plan's new sequences as it goes, so that the
 * rest of the plan can name them, and takes them out again on a refusal. */
#include <inttypes.h>

#include "coordinator/engine/recurrent.h"

#define SEQUENCE "sequence %" PRIu64

/* Something that a plan uses up. */
typedef struct {
    const char *what;
    lks_status status;
    int64_t have, need;
    uint64_t first_short; /* the sequence at which need passed have */
} budget;

typedef struct {
    lks_engine *engine;
    const lks_plan *plan;
    size_t n_admitted, n_forked;
    budget tokens, slots, sent, pages, live, live_tokens;
} checker;

static void spend(budget *b, const lks_sequence *seq, int64_t amount)
{
    if (b->need <= b->have)
        b->first_short = seq->id;
    b->need += amount;
}

static lks_status check_budget(const budget *b, lks_error *err)
{
    if (b->need <= b->have)
        return LKS_OK;
    return lks_fail(err, b->status,
                    SEQUENCE " does not fit: the step needs %" PRId64 " %s and may have %" PRId64
                             ", which is %" PRId64 " short",
                    b->first_short, b->need, b->what, b->have, b->need - b->have);
}

/* Finds a sequence that the plan releases, preempts or runs. */
static lks_status claim(checker *c, const char *verb, uint64_t id, lks_sequence **out,
                        lks_error *err)
{
    lks_sequence *seq = *out = lks_engine_find(c->engine, id);

    if (!seq)
        return lks_fail(err, LKS_ENOTFOUND, "cannot %s " SEQUENCE ": it is unknown", verb, id);
    if (seq->plan == c->engine->plans)
        return lks_fail(err, LKS_EINVAL,
                        "cannot %s " SEQUENCE ": the step already releases, preempts or runs it",
                        verb, id);
    seq->plan = c->engine->plans;
    return LKS_OK;
}

static lks_status check_vacated(checker *c, const char *verb, const uint64_t *ids, size_t n,
                                lks_error *err)
{
    for (size_t i = 0; i < n; i++) {
        lks_sequence *seq;

        LKS_TRY(claim(c, verb, ids[i], &seq, err));
        c->slots.have += seq->slot != LKS_NO_SLOT;
        c->pages.have += seq->slot != LKS_NO_SLOT ? lks_charged_state_pages(seq->config) : 0;
        for (int32_t g = 0; g < seq->config->n_groups; g++)
            for (int32_t j = seq->held.behind[g]; j < seq->held.length; j++)
                c->pages.have += lks_pool_try(c->engine->pool, seq->tables[g][j], -1);
    }
    return LKS_OK;
}

static lks_status check_unused(const checker *c, uint64_t id, lks_error *err)
{
    if (lks_engine_find(c->engine, id))
        return lks_fail(
            err, LKS_EEXIST,
            SEQUENCE " exists already; use another id, or release it in an earlier step", id);
    return LKS_OK;
}

static void credit_releases(checker *c)
{
    c->live.have += (int64_t)c->plan->n_releases;
    for (size_t i = 0; i < c->plan->n_releases; i++)
        c->live_tokens.have += lks_engine_find(c->engine, c->plan->releases[i])->max_length;
}

/* Makes a new sequence known, or destroys it. The bounds on host memory are checked at once: by
 * the end of the check, a plan's sequences would have taken that memory. */
static lks_status add_sequence(checker *c, lks_sequence *seq, lks_error *err)
{
    spend(&c->live, seq, 1);
    spend(&c->live_tokens, seq, seq->max_length);
    if (c->plan->bounded &&
        (check_budget(&c->live, err) != LKS_OK || check_budget(&c->live_tokens, err) != LKS_OK)) {
        lks_sequence_destroy(seq);
        return LKS_EFULL;
    }
    seq->poisoned = lks_of_poison_request(c->engine, seq);
    lks_id_map_add(&c->engine->sequences, seq->id, seq);
    c->engine->live_tokens += seq->max_length;
    return LKS_OK;
}

static lks_status add_admit(checker *c, const lks_plan_admit *admit, lks_error *err)
{
    const lks_engine_config *config = &c->engine->config;
    const int32_t length = (int32_t)admit->n_prompt;

    LKS_TRY(check_unused(c, admit->id, err));
    if (lks_sampling_check(admit->sampling, admit->prompt, admit->n_prompt, config, err) != LKS_OK)
        return lks_error_wrap(err, SEQUENCE, admit->id);
    return add_sequence(
        c, lks_sequence_create(config, admit->id, admit->prompt, length, length, admit->sampling),
        err);
}

static lks_status check_parent(const checker *c, const lks_plan_fork *fork,
                               const lks_sequence *parent, lks_error *err)
{
    int32_t most = parent->length - parent->prompt_length;

    if (parent->plan == c->engine->plans)
        return lks_fail(err, LKS_EINVAL,
                        "cannot fork " SEQUENCE ": the step releases or preempts it", parent->id);
    if (parent->fork == c->engine->plans)
        return lks_fail(err, LKS_EINVAL, "cannot fork " SEQUENCE " in the step that forks it",
                        parent->id);
    if (most > 0 && (parent->finish == LKS_REASON_STOP || parent->finish == LKS_REASON_LENGTH))
        most--; /* Nothing can follow the token that ended it. */
    if (fork->n_output < 0 || fork->n_output > most)
        return lks_fail(err, LKS_EINVAL,
                        "cannot fork " SEQUENCE " after %d output tokens: it has %d to go on from",
                        parent->id, fork->n_output, most);
    return LKS_OK;
}

static lks_status add_fork(checker *c, const lks_plan_fork *fork, lks_error *err)
{
    const lks_engine_config *config = &c->engine->config;
    lks_sequence *parent = lks_engine_find(c->engine, fork->parent);
    lks_sampling sampling;
    lks_sequence *seq;

    LKS_TRY(check_unused(c, fork->id, err));
    if (!parent)
        return lks_fail(err, LKS_ENOTFOUND, "cannot fork " SEQUENCE ": it is unknown",
                        fork->parent);
    LKS_TRY(check_parent(c, fork, parent, err));

    sampling = *parent->sampling;
    if (!fork->keep_seed)
        sampling.seed = fork->seed;
    sampling.choice = fork->choice;
    sampling.prompt_logprobs = -1;
    sampling.routes_start =
        LKS_MAX(sampling.routes_start, parent->prompt_length + fork->n_output - 1);
    seq = lks_sequence_create(config, fork->id, parent->tokens,
                              parent->prompt_length + fork->n_output, parent->prompt_length,
                              &sampling);
    seq->fork = c->engine->plans;
    seq->next_score = seq->prompt_length;
    seq->computed = LKS_MIN(parent->computed, seq->length - 1);
    if (!lks_can_run_from(config, &parent->held, seq->computed))
        seq->computed = 0;
    seq->state.parent = parent;
    seq->state.copies_parent = lks_recurrent_is_at(parent, seq->computed);
    /* It shares the full pages, and needs its own copy of a partial one. */
    spend(&c->pages, seq,
          lks_pages_needed(config, seq->computed / config->page_size, seq->computed));
    return add_sequence(c, seq, err);
}

/* Chooses the rows that need logits: those that score a position for the first time, and the one
 * that samples. */
static void choose_logits(lks_flight_run *run)
{
    const lks_sequence *seq = run->seq;
    const int32_t end = run->start + run->n_tokens;

    run->samples = seq->max_length > seq->prompt_length && end == lks_sequence_goal(seq);
    if (seq->next_score < seq->prompt_length)
        run->n_logits = LKS_MAX(end - (seq->next_score - 1), 0);
    else
        run->n_logits = run->samples;
}

/* Whether a mask would change what the run samples or scores. */
static bool heeds_masks(const lks_flight_run *run)
{
    return run->samples || (run->n_logits > 0 && run->seq->sampling->processed_logprobs &&
                            run->start + run->n_tokens >= lks_sequence_output_start(run->seq));
}

static lks_status check_run(checker *c, const lks_plan_run *asked, lks_flight_run *run,
                            lks_error *err)
{
    lks_sequence *seq;

    LKS_TRY(claim(c, "run", asked->id, &seq, err));
    if (asked->n_tokens < 1 || asked->n_tokens > seq->length + seq->pending)
        return lks_fail(err, LKS_EINVAL, "cannot run %d tokens of " SEQUENCE ": it has %d in all",
                        asked->n_tokens, seq->id, seq->length + seq->pending);
    spend(&c->tokens, seq, asked->n_tokens);

    *run = (lks_flight_run){.seq = seq, .start = seq->computed};
    if (lks_sequence_left(seq) == 0 || seq->poisoned)
        return LKS_OK;
    if (lks_sequence_is_empty(seq)) {
        run->prefix = lks_sequence_find_prefix(seq, c->engine->pool);
        run->start = run->prefix.pages.length * seq->config->page_size;
    }
    if (seq->config->state_pages && seq->slot == LKS_NO_SLOT)
        lks_recurrent_find_source(c->engine, run);
    run->n_tokens = LKS_MIN(asked->n_tokens, lks_sequence_run_end(seq) - run->start);
    choose_logits(run);
    run->masked = heeds_masks(run) && (seq->sampling->constraint ||
                                       lks_plan_mask(c->plan, (size_t)(asked - c->plan->runs)));

    if (seq->slot == LKS_NO_SLOT) {
        spend(&c->slots, seq, 1);
        spend(&c->sent, seq, seq->length);
        spend(&c->pages, seq, lks_charged_state_pages(seq->config));
    }
    return LKS_OK;
}

static void spend_pages(checker *c, const lks_flight_run *run)
{
    const lks_sequence *seq = run->seq;
    const int32_t reach = lks_sequence_reach(seq, run->start + run->n_tokens, run->n_drafts);
    /* A fork or a prefix hit of this plan does not hold its pages yet. */
    const int32_t length = LKS_MAX(
        seq->held.length, lks_table_length(seq->config, LKS_MAX(run->start, seq->computed)));

    for (lks_prefix_cursor hit = lks_prefix_pages(seq->config, &run->prefix);
         lks_prefix_next(&hit);)
        spend(&c->pages, seq, -lks_pool_try(c->engine->pool, hit.page, 1));
    spend(&c->pages, seq, lks_pages_needed(seq->config, length, reach));
}

static lks_status check_runs(checker *c, lks_flight *flight, lks_error *err)
{
    lks_engine *engine = c->engine;
    const size_t n = c->plan->n_runs;

    LKS_RESERVE(flight, n + 1);
    for (size_t i = 0; i < n; i++)
        LKS_TRY(check_run(c, &c->plan->runs[i], &flight->items[i], err));
    *lks_engine_draft_stats(engine, engine->load.steps + 1) =
        lks_rounds_choose(engine, flight->items, n);
    for (size_t i = 0; i < n; i++)
        if (flight->items[i].n_tokens > 0)
            spend_pages(c, &flight->items[i]);
    return LKS_OK;
}

/* In the whole pages that the scheduler counts, rounded so that a shortfall stays one. */
static lks_status check_pages(const checker *c, lks_error *err)
{
    const int32_t n_groups = c->engine->config.n_groups;
    budget whole = c->pages;

    if (whole.need <= whole.have)
        return LKS_OK;
    whole.need = LKS_CEIL_DIV(whole.need, n_groups);
    whole.have /= n_groups;
    return check_budget(&whole, err);
}

static lks_status check_plan(checker *c, lks_flight *flight, lks_error *err)
{
    const lks_plan *plan = c->plan;

    LKS_TRY(check_vacated(c, "release", plan->releases, plan->n_releases, err));
    LKS_TRY(check_vacated(c, "preempt", plan->preempts, plan->n_preempts, err));
    credit_releases(c);
    for (; c->n_admitted < plan->n_admits; c->n_admitted++)
        LKS_TRY(add_admit(c, &plan->admits[c->n_admitted], err));
    for (; c->n_forked < plan->n_forks; c->n_forked++)
        LKS_TRY(add_fork(c, &plan->forks[c->n_forked], err));
    if (flight)
        LKS_TRY(check_runs(c, flight, err));
    LKS_TRY(check_budget(&c->tokens, err));
    LKS_TRY(check_budget(&c->slots, err));
    LKS_TRY(check_budget(&c->sent, err));
    return check_pages(c, err);
}

static void take_back(lks_engine *engine, uint64_t id)
{
    lks_sequence *seq = lks_engine_find(engine, id);

    lks_engine_forget(engine, seq);
    lks_sequence_destroy(seq);
}

lks_status lks_engine_check(lks_engine *engine, const lks_plan *plan, lks_flight *flight,
                            lks_error *err)
{
    checker c = {
        .engine = engine,
        .plan = plan,
        .tokens = {.what = "tokens", .status = LKS_EINVAL, .have = engine->config.max_step_tokens},
        .slots = {.what = "slots", .status = LKS_EFULL, .have = engine->n_free_slots},
        .sent = {.what = "tokens in sequences that take a slot",
                 .status = LKS_EFULL,
                 .have = lks_max_sent_tokens(&engine->config)},
        .pages = {.what = "pages", .status = LKS_EFULL, .have = lks_engine_available_pages(engine)},
        .live = {.what = "more live sequences",
                 .status = LKS_EFULL,
                 .have = LKS_MAX_LIVE_SEQUENCES - (int64_t)engine->sequences.count},
        .live_tokens = {.what = "more tokens of prompts and max_tokens",
                        .status = LKS_EFULL,
                        .have = LKS_MAX_LIVE_TOKENS - engine->live_tokens},
    };
    lks_status rc;

    engine->plans++;
    lks_pool_start_trial(engine->pool);
    rc = check_plan(&c, flight, err);
    if (rc != LKS_OK) {
        for (size_t i = 0; i < c.n_admitted; i++)
            take_back(engine, plan->admits[i].id);
        for (size_t i = 0; i < c.n_forked; i++)
            take_back(engine, plan->forks[i].id);
    } else if (flight) {
        flight->count = plan->n_runs;
        engine->spare_pages =
            c.pages.have - c.pages.need +
            lks_reserved_pages(&engine->config, (int32_t)(c.slots.have - c.slots.need));
    }
    return rc;
}
