/* A step that could make a kernel reach outside its arrays is refused, with the cause. */
#include <string.h>

#include "tests/unit.h"
#include "worker/step/validator.h"

enum { POOL = 10 };

static const lks_setup setup = {.config = {.vocab = 100, .n_types = 1},
                                .max_seqs = 2,
                                .max_len = 12,
                                .max_rows = 8,
                                .max_pages = 3,
                                .page_size = 4,
                                .page_tables = 1};

/* Admits 6 tokens to slot 1, of which 2 are cached, and samples after the rest. */
typedef struct {
    Lks__Wire__Step step;
    Lks__Wire__Admit admit, *admits[2];
    int32_t tokens[12], bias_token, stop_id;
    float bias_value;
    lks_sampler_params params;
    uint32_t page_slot, page_group, page_first, page_count, pages[4], copy_from, copy_to;
    uint32_t run_slots[2], run_tokens[2], run_logits[2];
    uint32_t draft_lag, draft_tokens;
    uint32_t state_pages[2], state_from[9], state_to[9];
    uint32_t save_runs[4], save_positions[4], save_pages[8];
} example;

static void make_example(example *e)
{
    *e = (example){
        .step = {.n_admits = 1,
                 .admits = e->admits,
                 .n_page_slots = 1,
                 .page_slots = &e->page_slot,
                 .n_page_groups = 1,
                 .page_groups = &e->page_group,
                 .n_page_firsts = 1,
                 .page_firsts = &e->page_first,
                 .n_page_counts = 1,
                 .page_counts = &e->page_count,
                 .n_pages = 2,
                 .pages = e->pages,
                 .n_copy_from = 1,
                 .copy_from = &e->copy_from,
                 .n_copy_to = 1,
                 .copy_to = &e->copy_to,
                 .n_run_slots = 1,
                 .run_slots = e->run_slots,
                 .n_run_tokens = 1,
                 .run_tokens = e->run_tokens,
                 .n_run_logits = 1,
                 .run_logits = e->run_logits},
        .admit = {.slot = 1,
                  .n_tokens = 6,
                  .tokens = e->tokens,
                  .computed = 2,
                  .prompt_length = 6,
                  .max_length = 8,
                  .params = {sizeof e->params, (uint8_t *)&e->params},
                  .n_bias_tokens = 1,
                  .bias_tokens = &e->bias_token,
                  .n_bias_values = 1,
                  .bias_values = &e->bias_value,
                  .n_stop_ids = 1,
                  .stop_ids = &e->stop_id},
        .admits = {&e->admit, &e->admit},
        .params = LKS_SAMPLER_DEFAULTS,
        .page_slot = 1,
        .page_count = 2,
        .run_slots = {1, 1},
        .run_tokens = {4, 1},
        .run_logits = {1, 1},
    };
}

typedef struct {
    size_t offset, size;
    uint64_t value;
} change;

#define SET(field, value)                                                                          \
    {                                                                                              \
        offsetof(example, field), sizeof(((example *)0)->field), value                             \
    }

typedef struct {
    const char *name, *cause; /* no cause: the step is fine */
    change changes[6];
} step_case;

static void try_case(const lks_setup *s, example *e, const step_case *row)
{
    lks_validator *validator = lks_validator_create(s, POOL);
    lks_attention_work attention;
    lks_error err = {0};
    lks_shape shape;

    for (const change *c = row->changes; c->size; c++)
        memcpy((char *)e + c->offset, &c->value, c->size);

    const lks_status rc = lks_validator_enter(validator, &e->step, &shape, &attention, &err);
    lks_validator_destroy(validator);
    if (row->cause ? rc != LKS_EFORMAT || !strstr(err.message, row->cause) : rc != LKS_OK)
        fail_msg("%s: got \"%s\"", row->name, err.message);
}

static void inconsistent_steps_are_refused(void **state)
{
    static const step_case cases[] = {
        {"the example", NULL, {{0}}},
        {"no runs",
         NULL,
         {SET(step.n_run_slots, 0), SET(step.n_run_tokens, 0), SET(step.n_run_logits, 0)}},
        {"uneven lists", "differ in length", {SET(step.n_run_logits, 0)}},
        {"a group that the model lacks", "cache group 1 of 1", {SET(page_group, 1)}},
        {"slot past the end", "slot 2 of 2", {SET(admit.slot, 2)}},
        {"admitted twice", "admissions name slot 1 twice", {SET(step.n_admits, 2)}},
        {"no tokens", "no tokens", {SET(admit.n_tokens, 0)}},
        {"longer than the context", "past its limit", {SET(admit.max_length, 13)}},
        {"computed past the end", "more computed", {SET(admit.computed, 7)}},
        {"token past the vocabulary", "outside the vocabulary", {SET(tokens[5], 100)}},
        {"negative token", "outside the vocabulary", {SET(tokens[0], UINT32_MAX)}},
        {"bias past the vocabulary", "outside the vocabulary", {SET(bias_token, 100)}},
        {"stop past the vocabulary", "outside the vocabulary", {SET(stop_id, 100)}},
        {"bias without a value", "logit bias", {SET(admit.n_bias_values, 0)}},
        {"more stops than ids", "stop tokens", {SET(admit.n_stop, 2)}},
        {"21 alternatives", "alternatives", {SET(admit.n_top, 21)}},
        {"top_p is NaN", "sampling parameter", {SET(params.top_p, 0x7fc00000)}},
        {"parameters cut short", "sampling parameter", {SET(admit.params.len, 4)}},
        {"pages for an empty slot", "slot 0, which is empty", {SET(page_slot, 0)}},
        {"gap in the table", "gap or overflow", {SET(page_first, 1)}},
        {"table overflows", "gap or overflow", {SET(page_count, 4), SET(step.n_pages, 4)}},
        {"fewer pages than counted", "do not add up", {SET(step.n_pages, 1)}},
        {"page past the pool", "outside the pool", {SET(pages[1], POOL)}},
        {"copy from past the pool", "outside the pool", {SET(copy_from, POOL)}},
        {"copy to past the pool", "outside the pool", {SET(copy_to, POOL)}},
        {"run of an empty slot", "slot 0, which is empty", {SET(run_slots[0], 0)}},
        {"run twice",
         "runs name slot 1 twice",
         {SET(step.n_run_slots, 2), SET(step.n_run_tokens, 2), SET(step.n_run_logits, 2)}},
        {"empty run", "0 tokens", {SET(run_tokens[0], 0)}},
        {"more logits than tokens", "5 rows of logits", {SET(run_logits[0], 5)}},
        {"too many tokens", "more than 8 tokens", {SET(run_tokens[0], UINT32_MAX)}},
        {"run past the end", "7 tokens of 6", {SET(run_tokens[0], 5)}},
        {"too few pages", "1 pages cannot hold 6", {SET(page_count, 1), SET(step.n_pages, 1)}},
        {"sampling in a full context",
         "no room",
         {SET(admit.n_tokens, 12), SET(admit.max_length, 12), SET(admit.computed, 8),
          SET(page_count, 3), SET(step.n_pages, 3)}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        example e;

        make_example(&e);
        try_case(&setup, &e, &cases[i]);
    }
}

static void inconsistent_rounds_are_refused(void **state)
{
    static const step_case cases[] = {
        {"a round of 2 drafts", NULL, {{0}}},
        {"n-grams", NULL, {SET(step.n_draft_lags, 0), SET(step.n_draft_tokens, 0)}},
        {"uneven lists", "differ in length", {SET(step.n_draft_lags, 0)}},
        {"more rounds than runs", "out of range", {SET(step.rounds, 2)}},
        {"too many drafts", "out of range", {SET(step.drafts, 4)}},
        {"rounds without drafts", "out of range", {SET(step.drafts, 0)}},
        {"rejection", "not set up", {SET(step.rejection, 1)}},
        {"drafts past the pages", "cannot hold 9 tokens", {SET(step.drafts, 3)}},
        {"a round that scores", "must sample", {SET(run_logits[0], 2)}},
        {"short of the end", "must sample", {SET(run_tokens[0], 3), SET(draft_tokens, 4)}},
        {"the draft model stops short", "wrong place", {SET(draft_tokens, 4)}},
        {"the draft model runs on", "wrong place", {SET(draft_tokens, 6)}},
        {"before position 0", "start before", {SET(draft_lag, 3), SET(draft_tokens, 7)}},
        {"a long catch-up", "too many tokens", {SET(draft_lag, 7), SET(draft_tokens, 11)}},
    };
    lks_setup drafting = setup;

    (void)state;
    drafting.max_drafts = 3;
    drafting.max_rounds = 2;
    drafting.max_rows += 6;
    drafting.has_draft_model = true;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        example e;

        make_example(&e);
        e.step.rounds = e.step.n_draft_lags = e.step.n_draft_tokens = e.draft_lag = 1;
        e.step.drafts = 2;
        e.step.draft_lags = &e.draft_lag;
        e.step.draft_tokens = &e.draft_tokens;
        e.draft_tokens = 5;
        try_case(&drafting, &e, &cases[i]);
    }
}

/* States of two pages: one is copied, and the run saves two. */
static void add_states(example *e)
{
    e->admit.n_state_pages = e->step.n_state_from = e->step.n_state_to = 2;
    e->admit.state_pages = e->state_pages;
    e->step.state_from = e->state_from;
    e->step.state_to = e->state_to;
    e->step.n_save_runs = e->step.n_save_positions = 2;
    e->step.n_save_pages = 4;
    e->step.save_runs = e->save_runs;
    e->step.save_positions = e->save_positions;
    e->step.save_pages = e->save_pages;
    for (uint32_t i = 0; i < LKS_COUNT(e->save_positions); i++)
        e->save_positions[i] = 3 + i;
}

static void inconsistent_states_are_refused(void **state)
{
    static const step_case cases[] = {
        {"the example", NULL, {{0}}},
        {"a state too short", "wrong number of pages", {SET(admit.n_state_pages, 1)}},
        {"a state past the pool", "outside the pool", {SET(state_pages[1], POOL)}},
        {"uneven copies", "uneven", {SET(step.n_state_to, 1)}},
        {"too many copies", "too many", {SET(step.n_state_from, 9), SET(step.n_state_to, 9)}},
        {"a copy from past the pool", "outside the pool", {SET(state_from[1], POOL)}},
        {"a copy to past the pool", "outside the pool", {SET(state_to[0], POOL)}},
        {"a save without a position", "wrong number", {SET(step.n_save_positions, 1)}},
        {"a save without pages", "wrong number", {SET(step.n_save_pages, 2)}},
        {"a save past the pool", "outside the pool", {SET(save_pages[3], POOL)}},
        {"a save by no run", "out of range", {SET(save_runs[1], 1)}},
        {"a save past the context", "out of range", {SET(save_positions[1], 13)}},
        {"saves in the wrong order", "out of order", {SET(save_positions[0], 5)}},
        {"four saves by one run",
         "too many",
         {SET(step.n_save_runs, 4), SET(step.n_save_positions, 4), SET(step.n_save_pages, 8)}},
        {"a draft model that is not there", "not set up", {SET(step.draft_follows, 1)}},
    };
    lks_setup recurrent = setup;

    (void)state;
    recurrent.state_pages = 2;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        example e;

        make_example(&e);
        add_states(&e);
        try_case(&recurrent, &e, &cases[i]);
    }
}

static void a_run_needs_pages_in_every_group(void **state)
{
    static const step_case cases[] = {
        {"pages in the first alone", "6 tokens in cache group 1", {{0}}},
        {"in the second alone", "6 tokens in cache group 0", {SET(page_group, 1)}},
    };
    lks_setup grouped = setup;

    (void)state;
    grouped.page_tables = 2;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        example e;

        make_example(&e);
        try_case(&grouped, &e, &cases[i]);
    }
}

static void lengths_are_followed_from_step_to_step(void **state)
{
    static const struct {
        const char *name;
        double keys, pairs;
    } steps[] = {
        {"the prompt's last 4 tokens", 6, 3 + 4 + 5 + 6},
        {"the decode that reaches max_length", 7, 7},
        {"a run after that, which the device drops", 0, 0},
        {"another, past the pages", 0, 0},
    };
    lks_validator *validator = lks_validator_create(&setup, POOL);
    example e;

    (void)state;
    make_example(&e);
    for (size_t i = 0; i < LKS_COUNT(steps); i++) {
        lks_attention_work attention;
        lks_error err = {0};
        lks_shape shape;

        if (lks_validator_enter(validator, &e.step, &shape, &attention, &err) != LKS_OK ||
            attention.keys != steps[i].keys || attention.pairs != steps[i].pairs ||
            shape.rows != (int)e.run_tokens[0] || shape.logit_rows != 1)
            fail_msg("%s: wrong counts, or \"%s\"", steps[i].name, err.message);
        e.step.n_admits = 0;
        e.run_tokens[0] = 1;
    }
    lks_validator_destroy(validator);
}

/* Decodes of LENGTH tokens in pages of 128, of which the first `sharers` start with page 0. */
static bool finds_sharing(int sharers)
{
    enum { RUNS = 20, LENGTH = 140 };
    static int32_t tokens[LENGTH];
    static const lks_setup wide = {.config = {.vocab = 1, .n_types = 1},
                                   .max_seqs = RUNS,
                                   .max_len = 256,
                                   .max_rows = RUNS,
                                   .max_pages = 2,
                                   .page_size = 128,
                                   .page_tables = 1};
    uint32_t slots[RUNS], zeros[RUNS] = {0}, ones[RUNS], twos[RUNS], pages[RUNS][2];
    Lks__Wire__Admit admits[RUNS], *pointers[RUNS];
    Lks__Wire__Step step = {.admits = pointers,
                            .page_slots = slots,
                            .page_firsts = zeros,
                            .page_counts = twos,
                            .pages = pages[0],
                            .n_pages = LKS_COUNT(pages) * 2,
                            .run_slots = slots,
                            .run_tokens = ones,
                            .run_logits = ones};
    lks_sampler_params params = LKS_SAMPLER_DEFAULTS;
    lks_validator *validator = lks_validator_create(&wide, 2 * RUNS);
    lks_attention_work attention;
    lks_shape shape;
    lks_error err;

    step.n_admits = step.n_page_slots = step.n_page_firsts = step.n_page_counts = RUNS;
    step.n_run_slots = step.n_run_tokens = step.n_run_logits = RUNS;
    for (int i = 0; i < RUNS; i++) {
        admits[i] = (Lks__Wire__Admit){.slot = i,
                                       .n_tokens = LENGTH,
                                       .tokens = tokens,
                                       .computed = LENGTH - 1,
                                       .max_length = 256,
                                       .params = {sizeof params, (uint8_t *)&params}};
        pointers[i] = &admits[i];
        slots[i] = i;
        ones[i] = 1;
        twos[i] = 2;
        pages[i][0] = i < sharers ? 0 : i;
        pages[i][1] = RUNS + i;
    }
    if (lks_validator_enter(validator, &step, &shape, &attention, &err) != LKS_OK)
        fail_msg("%s", err.message);

    const bool found = lks_validator_shares_prefixes(validator);
    lks_validator_destroy(validator);
    return found;
}

static void runs_that_share_their_first_pages_are_noticed(void **state)
{
    (void)state;
    assert_false(finds_sharing(LKS_FEWEST_SHARERS - 1));
    assert_true(finds_sharing(LKS_FEWEST_SHARERS));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(inconsistent_steps_are_refused),
        cmocka_unit_test(inconsistent_rounds_are_refused),
        cmocka_unit_test(inconsistent_states_are_refused),
        cmocka_unit_test(a_run_needs_pages_in_every_group),
        cmocka_unit_test(runs_that_share_their_first_pages_are_noticed),
        cmocka_unit_test(lengths_are_followed_from_step_to_step),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
