/* The built-in scheduler under random traffic, and what it does with pages, chunks and prefixes. */
#include "coordinator/scheduler/shares.h"
#include "tests/coordinator/scheduler_rig.h"
#include "tests/unit.h"

enum { MAX_N = 8 };

/* Now and then it is a call of several prompts. */
static void submit_any(rig *r, int32_t n_keys, int32_t priority)
{
    const int32_t n = fake_one_in(&r->random, 4) ? fake_between(&r->random, 2, MAX_N) : 1;
    const int32_t key = fake_between(&r->random, 0, n_keys - 1);

    if (fake_one_in(&r->random, 4))
        priority += fake_between(&r->random, -2, 2);

    lks_open_request *open = lks_scheduler_open(r->scheduler, key, priority);

    do {
        fake_request f;

        fake_request_random(&f, &r->random, &r->config);
        submit(r, open, f.prompt, (int32_t)f.n_prompt, &f.sampling, n);
    } while (fake_one_in(&r->random, 6));
}

/* Returns a number of keys to use. */
static int32_t start_any(rig *r, uint64_t random, fake_layout layout, bool speculates)
{
    const int32_t page_size = 1 << fake_between(&random, 0, 4);
    const int32_t n_pages = fake_between(&random, 16, layout == FAKE_FULL ? 400 : 120) / page_size;
    const int32_t max_seqs = fake_between(&random, 1, 16);
    lks_engine_config config = fake_config(page_size, n_pages, max_seqs, 1);

    config.max_step_tokens = fake_between(&random, 1, fake_one_in(&random, 4) ? 4 : 100);
    config.prefix_caching = !fake_one_in(&random, 5);
    fake_groups_random(&config, &random, layout, 60);
    config.n_pages = config.n_groups * n_pages + fake_between(&random, 0, config.n_groups - 1);
    if (layout == FAKE_RECURRENT) {
        config.state_pages = fake_between(&random, 1, 8);
        config.state_spacing = page_size * fake_between(&random, 1, 4);
        config.n_pages += config.state_pages * fake_between(&random, 1, 16);
    }
    if (speculates)
        config.speculation = fake_speculation(&random);
    start(r, config);
    r->random = random;
    return fake_one_in(&r->random, 2) ? 1 : fake_between(&r->random, 2, 5);
}

static lks_engine_load play(uint64_t seed, fake_layout layout, bool speculates)
{
    lks_engine_load load;
    rig r;
    const int32_t n_keys = start_any(&r, seed, layout, speculates);

    submit_any(&r, n_keys, 0);
    for (int turn = 0; turn < 1500; turn++) {
        if (fake_one_in(&r.random, r.n_open < 12 ? 5 : 100))
            submit_any(&r, n_keys, 0);
        if (fake_one_in(&r.random, 60))
            cancel_any(&r);
        if (fake_one_in(&r.random, 500))
            lks_engine_clear_cache(r.engine);
        if (r.in_flight > 0 && fake_one_in(&r.random, 2))
            report(&r);
        else
            plan(&r);
    }
    load = fake_one_in(&r.random, 10) ? lks_engine_get_load(r.engine) : drain(&r);
    abandon(&r);
    return load;
}

static void play_many(fake_layout layout, bool speculates)
{
    lks_engine_load sum = {0};

    for (uint64_t seed = 1; seed <= (layout == FAKE_RECURRENT ? 120 : 300); seed++) {
        const lks_engine_load load = play(seed, layout, speculates);

        sum.preemptions += load.preemptions;
        sum.forks += load.forks;
        sum.evictions += load.evictions;
        sum.hit_tokens += load.hit_tokens;
        sum.mixed_steps += load.mixed_steps;
        sum.chunked_prefills += load.chunked_prefills;
    }
    assert_true(sum.preemptions > 300 && sum.forks > 300 && sum.evictions > 300);
    assert_true(sum.hit_tokens > 300 && sum.mixed_steps > 300 && sum.chunked_prefills > 300);
}

static void random_traffic_matches_the_plain_loop(void **state)
{
    (void)state;
    play_many(FAKE_FULL, false);
    play_many(FAKE_WINDOWED, false);
    play_many(FAKE_MIXED, false);
}

static void random_traffic_matches_the_plain_loop_with_speculation(void **state)
{
    (void)state;
    play_many(FAKE_FULL, true);
    assert_true(fake_drafts.rounds > 1000 && fake_drafts.catch_ups > 1000);
    play_many(FAKE_WINDOWED, true);
    play_many(FAKE_MIXED, true);
}

static void random_traffic_matches_the_plain_loop_with_recurrent_state(void **state)
{
    (void)state;
    play_many(FAKE_RECURRENT, false);
    play_many(FAKE_RECURRENT, true);
}

static bool any_open(const rig *r, size_t n_requests)
{
    for (size_t i = 0; i < n_requests; i++)
        for (int32_t j = 0; j < r->requests.items[i]->n; j++)
            if (r->requests.items[i]->choices[j].open)
                return true;
    return false;
}

/* A few requests must end, though the queue never empties and each newcomer has a better priority
 * than the last. They may take the patience, and four times the steps of one token in each. */
static void nothing_starves_in_random_traffic(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 100; seed++) {
        rig r;
        const int32_t n_keys = start_any(&r, seed, (fake_layout)(seed % 4), seed % 5 == 0);
        int most_steps = LKS_PATIENCE;

        for (int i = 0; i < 5; i++)
            submit_any(&r, n_keys, 0);

        const size_t watched = r.requests.count;

        for (size_t i = 0; i < watched; i++)
            for (int32_t j = 0; j < r.requests.items[i]->n; j++)
                most_steps += 4 * r.requests.items[i]->choices[j].answer.final_length;
        while (any_open(&r, watched)) {
            if (r.reports > most_steps)
                fail_msg("seed %d: still waiting after %d steps", (int)seed, r.reports);
            while (lks_scheduler_get_load(r.scheduler).waiting < 60 && r.n_open < 200 &&
                   !fake_one_in(&r.random, 3))
                submit_any(&r, n_keys, -r.reports);
            run(&r, 1);
        }
        abandon(&r);
    }
}

static void a_window_runs_more_tokens_than_the_cache_holds(void **state)
{
    static const struct {
        const char *name;
        int32_t n_groups, windows[3];
        int32_t n_pages, most_used, most_steps;
    } cases[] = {
        {"the least cache", 1, {20}, 7, 7, 150},
        {"room for both steps in flight", 1, {20}, 12, 11, 50 + 200 / 10},
        {"ample", 1, {20}, 100, 11, 50 + 200 / 10},
        {"mixed, the least cache", 3, {0, 20, 20}, 63 + 2 * 7, 63 + 2 * 7, 100},
        {"mixed, ample", 3, {0, 20, 20}, 300, 63 + 2 * 7, 50 + 200 / 10},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_engine_config config = fake_config(4, cases[i].n_pages, 4, 10);
        const choice *next_turn;
        lks_engine_load load;
        rig r;

        config.n_groups = cases[i].n_groups;
        memcpy(config.windows, cases[i].windows, sizeof cases[i].windows);
        start(&r, config);
        add(&r, (shape){200, 50, .common = NEVER, .score = true});
        load = drain(&r);
        if (r.peak_pages > cases[i].most_used || load.steps > (uint64_t)cases[i].most_steps)
            fail_msg("%s: %d pages and %d steps", cases[i].name, r.peak_pages, (int)load.steps);
        assert_int_equal(load.computed_tokens, 249);

        lks_sampling sampling = lks_sampling_defaults();
        sampling.max_tokens = 3;
        next_turn = submit(&r, lks_scheduler_open(r.scheduler, 0, 0),
                           r.requests.items[0]->choices->answer.tokens, 250, &sampling, 1)
                        ->choices;
        drain(&r);
        assert_int_equal(next_turn->prefix_hit, 248);
        abandon(&r);
    }
}

static void a_repeated_prompt_recomputes_its_last_page(void **state)
{
    static const struct {
        const char *name;
        int32_t length, hit;
        bool score;
    } cases[] = {
        {"one token", 1, 0, false},        {"less than a page", 3, 0, false},
        {"exactly a page", 4, 0, false},   {"a page and a token", 5, 4, false},
        {"exactly 3 pages", 12, 8, false}, {"3 pages and a token", 13, 12, false},
        {"with its scores", 13, 0, true},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const shape s = {cases[i].length, 1, .common = NEVER, .score = cases[i].score};
        const choice *again;
        rig r;

        start(&r, fake_config(4, 16, 4, 64));
        add(&r, s);
        drain(&r);
        again = add(&r, s)->choices;
        assert_int_equal(drain(&r).cached_pages, cases[i].length / 4);
        if (again->prefix_hit != cases[i].hit)
            fail_msg("%s: hit %d, want %d", cases[i].name, again->prefix_hit, cases[i].hit);
        abandon(&r);
    }
}

static void requests_that_fill_the_cache_run_in_turn(void **state)
{
    static const shape shapes[] = {
        {255, 1, .n = 1},   {1, 255, .n = 1},        {256, 0, .score = true},
        {128, 128, .n = 3}, {256, 0, .common = 256}, {240, 16, .common = 256},
    };
    rig r;

    (void)state;
    start(&r, fake_config(16, 16, 8, 100));
    for (size_t i = 0; i < LKS_COUNT(shapes); i++)
        add(&r, shapes[i]);
    drain(&r);
    abandon(&r);
}

static void a_refused_request_leaves_the_queue_alone(void **state)
{
    static const struct {
        const char *name;
        int32_t length, max_tokens, n;
        lks_status status;
        const char *message;
    } cases[] = {
        {"empty prompt", 0, 1, 1, LKS_EINVAL, "prompt is empty"},
        {"prompt over the cache", 33, 1, 1, LKS_ECONTEXT, "KV cache holds 32 tokens"},
        {"grows over the cache", 30, 4, 1, LKS_ECONTEXT, "KV cache holds 32 tokens"},
        {"no choices", 1, 1, 0, LKS_EINVAL, "n must be from 1 to 1024"},
        {"too many choices", 1, 1, LKS_MAX_CHOICES + 1, LKS_EINVAL, "n must be from 1 to 1024"},
    };
    static const int32_t prompt[64];
    rig r;

    (void)state;
    start(&r, fake_config(4, 8, 4, 64));
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_sampling sampling = lks_sampling_defaults();
        lks_open_request *open = lks_scheduler_open(r.scheduler, 0, 0);
        lks_error err = {0};

        sampling.max_tokens = cases[i].max_tokens;
        if (lks_scheduler_add(r.scheduler, open, prompt, (size_t)cases[i].length, &sampling,
                              cases[i].n, &err) != cases[i].status ||
            !strstr(err.message, cases[i].message))
            fail_msg("%s: got '%s'", cases[i].name, err.message);
        lks_scheduler_close(r.scheduler, open);
        add(&r, (shape){30, 3, .n = 1});
        drain(&r);
    }
    abandon(&r);
}

static void nothing_is_computed_past_max_tokens(void **state)
{
    lks_engine_load load;
    rig r;

    (void)state;
    start(&r, fake_config(4, 64, 4, 64));
    add(&r, (shape){10, 5, .n = 1});
    run(&r, 0);
    assert_int_equal(r.in_flight, 2);
    load = drain(&r);
    assert_int_equal(load.steps, 5);
    assert_int_equal(load.computed_tokens, 14);
    abandon(&r);
}

static void lower_priority_values_go_first_and_then_arrival(void **state)
{
    static const int32_t priorities[] = {0, 5, -1, 0, 5, -7}, order[] = {5, 2, 0, 3, 1, 4};
    rig r;

    (void)state;
    start(&r, fake_config(4, 64, 1, 64));
    for (size_t i = 0; i < LKS_COUNT(priorities); i++)
        add(&r, (shape){6, 3, .priority = priorities[i]});
    drain(&r);
    for (size_t i = 1; i < LKS_COUNT(order); i++)
        assert_true(r.requests.items[order[i - 1]]->choices->last_token <
                    r.requests.items[order[i]]->choices->first_token);
    abandon(&r);
}

static void an_urgent_request_passes_a_long_prefill(void **state)
{
    const choice *slow, *urgent;
    rig r;

    (void)state;
    start(&r, fake_config(4, 100, 4, 10));
    slow = add(&r, (shape){200, 2, .n = 1})->choices;
    run(&r, 3);
    urgent = add(&r, (shape){7, 2, .priority = -1})->choices; /* all but the other's share */
    drain(&r);
    assert_int_equal(urgent->first_token, 6); /* behind the two steps in flight */
    assert_true(slow->first_token > 20);
    abandon(&r);
}

static void small_requests_do_not_starve_a_large_one(void **state)
{
    const choice *large = NULL;
    rig r;

    (void)state;
    start(&r, fake_config(4, 32, 8, 64));
    for (int i = 0; i < 100; i++) {
        add(&r, (shape){8, 6, .n = 1});
        if (i == 10)
            large = add(&r, (shape){120, 8, .n = 1})->choices;
        run(&r, 1);
    }
    assert_true(large && large->first_token < 25 && large->longest_gap == 1);
    drain(&r);
    abandon(&r);
}

static void a_cancel_frees_the_pages_at_once(void **state)
{
    static const struct {
        const char *name;
        int reports;
    } cases[] = {{"queued", -1}, {"prefilling", 1}, {"decoding", 12}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        request *gone;
        rig r;

        start(&r, fake_config(4, 64, 4, 10));
        gone = add(&r, (shape){60, 100, .n = 1});
        if (cases[i].reports >= 0)
            run(&r, cases[i].reports);
        cancel(&r, gone, 0);
        cancel(&r, gone, 0);
        if (plan(&r) || lks_engine_get_load(r.engine).used_pages != 0)
            fail_msg("%s: it still runs or holds pages", cases[i].name);
        add(&r, (shape){200, 50, .n = 1});
        drain(&r);
        abandon(&r);
    }
}

static void choices_share_the_prompt(void **state)
{
    (void)state;
    for (int caching = 0; caching <= 1; caching++) {
        lks_engine_config config = fake_config(16, 64, 8, 40);
        rig r;

        config.prefix_caching = caching;
        start(&r, config);
        add(&r, (shape){100, 10, .n = 8, .score = true});
        /* The prompt once, its last token for each other choice, and 9 tokens for all. */
        assert_int_equal(drain(&r).computed_tokens, 100 + 7 + 8 * 9);
        assert_int_equal(r.peak_pages, 6 + 8);
        abandon(&r);
    }
}

static void prompts_that_arrive_together_compute_their_prefix_once(void **state)
{
    rig r;

    (void)state;
    start(&r, fake_config(16, 400, 32, 2000));
    for (int32_t i = 0; i < 32; i++)
        add(&r, (shape){80, 4, .stem = i / 4, .common = 70});
    assert_int_equal(drain(&r).hit_tokens, 24 * 64);
    for (size_t i = 0; i < 32; i++) /* Those that wait hold up nobody behind them. */
        assert_int_equal(r.requests.items[i]->choices->first_token, i % 4 == 0 ? 1 : 3);
    abandon(&r);
}

static void streams_keep_their_pace_during_a_huge_prefill(void **state)
{
    lks_engine_config config = fake_config(16, 8300, 8, 8192);
    const choice *huge;
    lks_engine_load load;
    rig r;

    (void)state;
    config.max_model_len = 131072;
    start(&r, config);
    for (int i = 0; i < 4; i++)
        add(&r, (shape){20, 40, .n = 1});
    run(&r, 3);
    huge = add(&r, (shape){131000, 2, .score = true})->choices;
    load = drain(&r);
    assert_int_equal(huge->first_token - huge->first_update + 1, 16);
    assert_true(load.mixed_steps == 16 && load.chunked_prefills == 15);
    for (size_t i = 0; i < 4; i++)
        assert_int_equal(r.requests.items[i]->choices->longest_gap, 1);
    abandon(&r);
}

static void long_forks_are_spread_over_steps(void **state)
{
    lks_engine_config config = fake_config(256, 800, MAX_N, 200000);
    const request *q;
    rig r;

    (void)state;
    config.max_model_len = 200000;
    start(&r, config);
    q = add(&r, (shape){190000, 3, .n = MAX_N});
    drain(&r);
    for (int32_t i = 0; i < MAX_N; i++) /* A step can send 5 of them. */
        assert_int_equal(q->choices[i].first_token, 1 + (i + 4) / 5);
    abandon(&r);
}

/* Returns the peak of pages used. */
static int32_t run_chat_load(int32_t n_pages, lks_engine_load *load)
{
    lks_engine_config config = fake_config(16, n_pages, 64, 512);
    uint64_t random = 7;
    int32_t peak;
    rig r;

    config.max_model_len = 1024;
    start(&r, config);
    for (int i = 0; i < 300; i++) {
        const int32_t length = fake_between(&random, 10, 400);

        add(&r, (shape){length, fake_between(&random, 10, 400), .n = 1});
    }
    *load = drain(&r);
    peak = r.peak_pages;
    assert_int_equal(r.requests.items[0]->choices->longest_gap, 1);
    for (size_t i = 1; i < r.requests.count; i++)
        assert_true(r.requests.items[i - 1]->choices->first_update <=
                    r.requests.items[i]->choices->first_update);
    abandon(&r);
    return peak;
}

static void a_quarter_of_the_cache_does_not_thrash(void **state)
{
    lks_engine_load ample, tight;
    const int32_t needed = run_chat_load(4096, &ample);

    (void)state;
    run_chat_load(needed / 4, &tight);
    assert_true(ample.preemptions == 0 && tight.preemptions > 0);
    assert_in_range(tight.computed_tokens, ample.computed_tokens, ample.computed_tokens * 21 / 20);
    assert_in_range(tight.steps, ample.steps, ample.steps * 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_traffic_matches_the_plain_loop),
        cmocka_unit_test(random_traffic_matches_the_plain_loop_with_speculation),
        cmocka_unit_test(random_traffic_matches_the_plain_loop_with_recurrent_state),
        cmocka_unit_test(nothing_starves_in_random_traffic),
        cmocka_unit_test(a_window_runs_more_tokens_than_the_cache_holds),
        cmocka_unit_test(a_repeated_prompt_recomputes_its_last_page),
        cmocka_unit_test(requests_that_fill_the_cache_run_in_turn),
        cmocka_unit_test(a_refused_request_leaves_the_queue_alone),
        cmocka_unit_test(nothing_is_computed_past_max_tokens),
        cmocka_unit_test(lower_priority_values_go_first_and_then_arrival),
        cmocka_unit_test(an_urgent_request_passes_a_long_prefill),
        cmocka_unit_test(small_requests_do_not_starve_a_large_one),
        cmocka_unit_test(a_cancel_frees_the_pages_at_once),
        cmocka_unit_test(choices_share_the_prompt),
        cmocka_unit_test(prompts_that_arrive_together_compute_their_prefix_once),
        cmocka_unit_test(streams_keep_their_pace_during_a_huge_prefill),
        cmocka_unit_test(long_forks_are_spread_over_steps),
        cmocka_unit_test(a_quarter_of_the_cache_does_not_thrash),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
