/* The engine's refusals and their messages, and cases too rare to leave to a random test. */
#include "tests/coordinator/fake.h"
#include "tests/unit.h"

static const int32_t prompt[40] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, other[40] = {7};
static const lks_sampling sampling = {.max_tokens = 2,
                                      .params = {.top_p = 1, .repetition_penalty = 1},
                                      .logprobs = 1,
                                      .prompt_logprobs = -1,
                                      .ignore_eos = true};

#define LIST(field, type, ...)                                                                     \
    .field = (const type[]){__VA_ARGS__}, .n_##field = LKS_COUNT(((const type[]){__VA_ARGS__}))
#define RELEASES(...) LIST(releases, uint64_t, __VA_ARGS__)
#define PREEMPTS(...) LIST(preempts, uint64_t, __VA_ARGS__)
#define ADMITS(...) LIST(admits, lks_plan_admit, __VA_ARGS__)
#define FORKS(...) LIST(forks, lks_plan_fork, __VA_ARGS__)
#define RUNS(...) LIST(runs, lks_plan_run, __VA_ARGS__)

typedef struct {
    lks_engine *engine;
    fake_device *device;
} rig;

static void step(rig *r, lks_plan plan)
{
    Lks__Wire__Step *message;
    lks_error err;

    if (lks_engine_step(r->engine, &plan, &message, &err) != LKS_OK)
        fail_msg("%s", err.message);
    if (message)
        fake_device_run(r->device, message);
}

static const lks_result *finish(rig *r)
{
    const lks_result *results;
    lks_error err;
    size_t n;

    if (lks_engine_finish(r->engine, fake_device_report(r->device), &results, &n, &err) != LKS_OK)
        fail_msg("%s", err.message);
    return results;
}

/* 8 pages of 4 tokens, 2 slots and 32 tokens a step. Sequence 1 has a prompt of 10 tokens in 3
 * pages, and the first of its 2 output tokens. Sequence 2 has 30 tokens, and has not run. */
static rig start(void)
{
    const lks_engine_config config = fake_config(4, 8, 2, 32);
    rig r = {fake_engine(&config), fake_device_create(&config)};

    step(&r,
         (lks_plan){ADMITS({1, prompt, 10, &sampling}, {2, other, 30, &sampling}), RUNS({1, 10})});
    finish(&r);
    return r;
}

static void stop(rig *r)
{
    fake_device_destroy(r->device);
    lks_engine_destroy(r->engine);
}

static void a_refusal_names_the_sequence_and_the_shortfall(void **state)
{
    const struct {
        const char *name;
        lks_plan plan;
        lks_status status;
        const char *message;
    } cases[] = {
        {"unknown run", {RUNS({1, 1}, {9, 1})}, LKS_ENOTFOUND, "run sequence 9: it is unknown"},
        {"unknown release", {RELEASES(1, 9)}, LKS_ENOTFOUND, "release sequence 9"},
        {"unknown parent", {FORKS({.id = 3, .parent = 9})}, LKS_ENOTFOUND, "fork sequence 9"},
        {"run twice", {RUNS({1, 1}, {1, 1})}, LKS_EINVAL, "run sequence 1: the step already"},
        {"released twice", {RELEASES(1, 1)}, LKS_EINVAL, "release sequence 1: the step already"},
        {"preempted and run", {PREEMPTS(1), RUNS({1, 1})}, LKS_EINVAL, "run sequence 1"},
        {"id in use", {ADMITS({2, prompt, 1, &sampling})}, LKS_EEXIST, "sequence 2 exists"},
        {"new id twice",
         {ADMITS({3, prompt, 1, &sampling}), FORKS({.id = 3, .parent = 1})},
         LKS_EEXIST,
         "sequence 3 exists"},
        {"bad request",
         {ADMITS({3, prompt, 0, &sampling})},
         LKS_EINVAL,
         "sequence 3: prompt is empty"},
        {"parent released",
         {RELEASES(1), FORKS({.id = 3, .parent = 1})},
         LKS_EINVAL,
         "fork sequence 1: the step releases"},
        {"fork of a fork",
         {FORKS({.id = 3, .parent = 1}, {.id = 4, .parent = 3})},
         LKS_EINVAL,
         "fork sequence 3 in the step"},
        {"fork past the output",
         {FORKS({.id = 3, .parent = 1, .n_output = 2})},
         LKS_EINVAL,
         "after 2 output tokens: it has 1"},
        {"no tokens", {RUNS({1, 0})}, LKS_EINVAL, "run 0 tokens of sequence 1"},
        {"more than it has", {RUNS({2, 31})}, LKS_EINVAL, "31 tokens of sequence 2: it has 30"},
        {"over the token budget",
         {RUNS({1, 5}, {2, 30})},
         LKS_EINVAL,
         "sequence 2 does not fit: the step needs 35 tokens and may have 32, which is 3 short"},
        {"too few slots",
         {ADMITS({3, prompt, 1, &sampling}), RUNS({2, 1}, {3, 1})},
         LKS_EFULL,
         "sequence 3 does not fit: the step needs 2 slots and may have 1, which is 1 short"},
        {"too few pages",
         {RUNS({2, 25}, {1, 1})},
         LKS_EFULL,
         "sequence 2 does not fit: the step needs 7 pages and may have 5, which is 2 short"},
        {"no page for a fork's copy",
         {FORKS({.id = 3, .parent = 1}), RUNS({2, 20})},
         LKS_EFULL,
         "needs 6 pages and may have 5"},
        {"a hit uses up the pages that a release frees",
         {RELEASES(1), ADMITS({3, prompt, 9, &sampling}), RUNS({2, 21}, {3, 1})},
         LKS_EFULL,
         "sequence 3 does not fit: the step needs 9 pages and may have 8"},
    };
    rig r = start();

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        Lks__Wire__Step *message;
        lks_error err = {0};
        const lks_status rc = lks_engine_step(r.engine, &cases[i].plan, &message, &err);
        const lks_engine_load load = lks_engine_get_load(r.engine);

        if (rc != cases[i].status || !strstr(err.message, cases[i].message))
            fail_msg("%s: got %d, '%s'", cases[i].name, rc, err.message);
        if (message || load.sequences != 2 || load.used_pages != 3 || load.steps != 1)
            fail_msg("%s: the engine changed", cases[i].name);
    }
    step(&r, (lks_plan){PREEMPTS(1), RUNS({2, 30})}); /* This takes every page. */
    assert_int_equal(finish(&r)->n_tokens, 1);
    stop(&r);
}

static void a_step_sends_a_bounded_number_of_tokens(void **state)
{
    enum { LONG = 600000 };
    static const int32_t zeros[LONG];
    const lks_plan plan = {ADMITS({1, zeros, LONG, &sampling}, {2, zeros, LONG, &sampling}),
                           RUNS({1, 1}, {2, 1})};
    lks_engine_config config = fake_config(256, 4096, 2, 32);
    Lks__Wire__Step *message;
    lks_engine *engine;
    lks_error err;

    (void)state;
    config.max_model_len = LONG + 2;
    engine = fake_engine(&config);
    assert_int_equal(lks_engine_step(engine, &plan, &message, &err), LKS_EFULL);
    assert_non_null(strstr(err.message, "sequence 2 does not fit: the step needs 1200000 tokens"));
    lks_engine_destroy(engine);
}

static void a_finished_sequence_stays_known_and_running_it_is_a_no_op(void **state)
{
    const lks_plan fork_at_end = {FORKS({.id = 3, .parent = 1, .n_output = 2})};
    Lks__Wire__Step *message;
    const lks_result *result;
    lks_sequence_info info;
    lks_error err;
    rig r = start();

    (void)state;
    step(&r, (lks_plan){RUNS({1, 1})});
    step(&r, (lks_plan){RUNS({1, 1})});
    assert_int_equal(finish(&r)->finish, LKS_REASON_LENGTH);
    step(&r, (lks_plan){RUNS({1, 1})});
    for (int i = 0; i < 2; i++) {
        result = finish(&r);
        assert_true(result->skipped && result->finish == LKS_REASON_LENGTH && result->length == 12);
    }
    assert_int_equal(lks_engine_get_load(r.engine).computed_tokens, 11);
    assert_int_equal(lks_engine_step(r.engine, &fork_at_end, &message, &err), LKS_EINVAL);
    assert_true(lks_engine_sequence(r.engine, 1, &info) && info.left == 0);
    step(&r, (lks_plan){RELEASES(1)});
    assert_false(lks_engine_sequence(r.engine, 1, &info));
    stop(&r);
}

static int32_t matched(const rig *r, const int32_t *tokens, size_t n, const char *salt)
{
    return lks_engine_match_prefix(r->engine, tokens, n, (lks_salt){salt, strlen(salt), 0}).tokens;
}

static void pages_are_cached_once_confirmed_and_not_after_a_clear(void **state)
{
    rig r = start();

    (void)state;
    assert_int_equal(matched(&r, prompt, 10, ""), 8);
    assert_int_equal(matched(&r, prompt, 8, ""), 4);
    assert_int_equal(matched(&r, prompt, 0, ""), 0);
    assert_int_equal(matched(&r, prompt, 10, "salt"), 0);
    step(&r, (lks_plan){RUNS({2, 9})});
    step(&r, (lks_plan){RUNS({2, 4})});
    assert_int_equal(matched(&r, other, 30, ""), 0);
    finish(&r);
    assert_int_equal(matched(&r, other, 30, ""), 8);

    lks_engine_clear_cache(r.engine);
    finish(&r);
    step(&r, (lks_plan){RELEASES(1), FORKS({.id = 3, .parent = 2}), RUNS({3, 4})});
    finish(&r);
    assert_int_equal(lks_engine_get_load(r.engine).cached_pages, 0);
    stop(&r);
}

static void equal_pages_computed_side_by_side_become_one(void **state)
{
    const lks_result *results;
    rig r = start();

    (void)state;
    step(&r,
         (lks_plan){RELEASES(1, 2), ADMITS({3, other, 13, &sampling}, {4, other, 13, &sampling}),
                    RUNS({3, 13}, {4, 13})});
    assert_int_equal(lks_engine_get_load(r.engine).used_pages, 8);
    finish(&r);
    assert_int_equal(lks_engine_get_load(r.engine).used_pages, 5);
    step(&r, (lks_plan){RUNS({3, 1}, {4, 1})});
    results = finish(&r);
    assert_true(results[0].tokens->logprob == results[1].tokens->logprob);
    stop(&r);
}

/* Sequence 1 stops at its first token, with a page just filled and a round already sent. If a hit
 * on that page left the draft model behind, small steps would then go without their drafts. */
static void under_rejection_a_hit_never_costs_a_round(void **state)
{
    static const int32_t stop_ids[] = {5};
    lks_engine_config config = fake_config(16, 8, 1, 1);
    lks_sampling longer = sampling, stopping = sampling;
    fake_answer answer;

    (void)state;
    config.speculation = (lks_speculation){.tokens = 2, .model = true, .rejection = true};
    stopping.stop_token_ids = stop_ids;
    stopping.n_stop_token_ids = 1;
    for (bool stops = false; !stops; stopping.seed += !stops) {
        fake_answer_init(&answer, &config, prompt, 16, 16, &stopping);
        stops = answer.final_length == 17 && answer.final_reason == LKS_REASON_STOP;
        fake_answer_free(&answer);
    }

    rig r = {fake_engine(&config), fake_device_create(&config)};

    step(&r, (lks_plan){ADMITS({1, prompt, 16, &stopping}), RUNS({1, 1})});
    for (int i = 0; i < 16; i++) {
        step(&r, (lks_plan){RUNS({1, 1})});
        finish(&r);
    }
    assert_true(finish(&r)->skipped);

    longer.max_tokens = 9;
    step(&r, (lks_plan){RELEASES(1), ADMITS({2, prompt, 17, &longer}), RUNS({2, 1})});
    while (finish(&r)->n_tokens == 0)
        step(&r, (lks_plan){RUNS({2, 1})});
    step(&r, (lks_plan){RUNS({2, 1})});
    assert_int_equal(finish(&r)->n_drafts, 2);
    stop(&r);
}

/* Sequence 1 ends on a page whose last token is a draft, which the draft model never ran on.
 * Sequence 2 trades its own page for that one, and stops before its run that would catch up. */
static void a_dropped_run_marks_no_page_as_drafted(void **state)
{
    lks_engine_config config = fake_config(4, 8, 1, 8);
    lks_sampling longer = sampling, stopping = sampling;
    fake_answer first, second;

    (void)state;
    config.speculation = (lks_speculation){.tokens = 1, .model = true, .fixed = true};
    longer.max_tokens = 3;
    stopping.prompt_logprobs = 0; /* so that it takes no hit */
    fake_answer_init(&first, &config, other, 2, 2, &longer);
    fake_answer_init(&second, &config, first.tokens, 5, 5, &stopping);
    stopping.stop_token_ids = second.tokens + 5;
    stopping.n_stop_token_ids = 1;

    rig r = {fake_engine(&config), fake_device_create(&config)};

    step(&r, (lks_plan){ADMITS({1, other, 2, &longer}), RUNS({1, 2})});
    finish(&r);
    step(&r, (lks_plan){RUNS({1, 1})});
    assert_int_equal(finish(&r)->n_accepted, 1);

    step(&r, (lks_plan){RELEASES(1), ADMITS({2, first.tokens, 5, &stopping}), RUNS({2, 4})});
    step(&r, (lks_plan){RUNS({2, 1})});
    finish(&r);
    step(&r, (lks_plan){RUNS({2, 1})});
    assert_int_equal(finish(&r)->finish, LKS_REASON_STOP);
    assert_true(finish(&r)->skipped);

    fake_drafts = (fake_draft_counts){0};
    step(&r, (lks_plan){RELEASES(2), ADMITS({3, first.tokens, 5, &longer}), RUNS({3, 1})});
    assert_int_equal(finish(&r)->prefix_hit, 4);
    step(&r, (lks_plan){RUNS({3, 1})});
    assert_int_equal(fake_drafts.rounds, 1); /* The device fails one with a stale draft cache. */
    fake_answer_free(&first);
    fake_answer_free(&second);
    stop(&r);
}

static void a_report_that_does_not_fit_is_refused(void **state)
{
    enum { NUMBER, PICKS, TOPS, LOW_TOKEN, HIGH_TOKEN, UNFINISHED, UNKNOWN_FINISH, N_FAULTS };
    const lks_result *results;
    Lks__Wire__StepDone *done;
    lks_error err;
    size_t n;
    rig r = start();

    (void)state;
    step(&r, (lks_plan){RUNS({1, 1})});
    done = fake_device_report(r.device);
    for (int fault = 0; fault < N_FAULTS; fault++) {
        Lks__Wire__StepDone bad = *done;
        int32_t token = fault == LOW_TOKEN ? -1 : fault == HIGH_TOKEN ? 50 : done->tokens[0];
        uint32_t code = fault == UNFINISHED ? 0 : fault == UNKNOWN_FINISH ? 4 : done->finishes[0];

        bad.number += fault == NUMBER;
        bad.n_logprobs -= fault == PICKS;
        bad.n_top_tokens -= fault == TOPS;
        bad.tokens = &token;
        bad.finishes = &code;
        if (lks_engine_finish(r.engine, &bad, &results, &n, &err) != LKS_EWORKER)
            fail_msg("fault %d passed", fault);
    }
    assert_int_equal(lks_engine_finish(r.engine, done, &results, &n, &err), LKS_OK);
    assert_true(n == 1 && results->length == 12);
    done->number++; /* with no step in flight */
    assert_int_equal(lks_engine_finish(r.engine, done, &results, &n, &err), LKS_EWORKER);
    stop(&r);
}

static void a_configuration_that_cannot_work_is_refused(void **state)
{
    static const struct {
        const char *message;
        int32_t page_size, n_pages, max_seqs, max_step_tokens;
    } cases[] = {
        {"--block-size must be a power of two", 12, 1, 1, 1},
        {"--block-size must be from 1 to 256", 0, 1, 1, 1},
        {"--block-size must be from 1 to 256", 512, 1, 1, 1},
        {"number of KV pages", 16, 0, 1, 1},
        {"number of KV pages", 16, 1 << 27, 1, 1},
        {"--max-num-seqs", 16, 1, 0, 1},
        {"--max-num-batched-tokens", 16, 1, 1, 0},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_engine_config config = fake_config(cases[i].page_size, cases[i].n_pages,
                                                     cases[i].max_seqs, cases[i].max_step_tokens);
        lks_error err = {0};
        lks_engine *engine;

        if (lks_engine_create(&config, &engine, &err) != LKS_EINVAL || engine ||
            !strstr(err.message, cases[i].message))
            fail_msg("%s: got '%s'", cases[i].message, err.message);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refusal_names_the_sequence_and_the_shortfall),
        cmocka_unit_test(a_step_sends_a_bounded_number_of_tokens),
        cmocka_unit_test(a_finished_sequence_stays_known_and_running_it_is_a_no_op),
        cmocka_unit_test(pages_are_cached_once_confirmed_and_not_after_a_clear),
        cmocka_unit_test(equal_pages_computed_side_by_side_become_one),
        cmocka_unit_test(under_rejection_a_hit_never_costs_a_round),
        cmocka_unit_test(a_dropped_run_marks_no_page_as_drafted),
        cmocka_unit_test(a_report_that_does_not_fit_is_refused),
        cmocka_unit_test(a_configuration_that_cannot_work_is_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
