/* Fair shares of the slots, the pages, a step's tokens and the queue. Time is counted in steps. */
#include <unistd.h>

#include <stdio.h>

#include "coordinator/scheduler/shares.h"
#include "tests/coordinator/scheduler_rig.h"
#include "tests/unit.h"

/* The CPU's default limits. */
static void start_machine(rig *r, int32_t n_pages)
{
    lks_engine_config config = fake_config(16, n_pages, 64, 512);

    config.max_model_len = 32768;
    start(r, config);
}

/* Sends a request for one token. The two steps in flight count among those that it waits for. */
static int steps_for_one_token(rig *r, shape s)
{
    const int sent = r->reports;
    const choice *c;

    s.length = 8;
    s.max_tokens = 1;
    for (c = add(r, s)->choices; c->open;)
        run(r, 1);
    return c->first_token - sent;
}

/* How many choices of these requests had a token in the latest step. */
static int decoding(const rig *r, size_t first, size_t count)
{
    int found = 0;

    for (size_t i = first; i < first + count; i++)
        for (int32_t j = 0; j < r->requests.items[i]->n; j++)
            found += r->requests.items[i]->choices[j].last_token == r->reports;
    return found;
}

static uint64_t preemptions(const rig *r)
{
    return lks_engine_get_load(r->engine).preemptions;
}

/* As one call, or as a call each. */
static void add_many(rig *r, int count, shape s, bool one_call)
{
    for (int i = 0; i < count; i++) {
        const request *q = add(r, s);

        if (one_call && i == 0)
            s.joins = q->jobs->request;
    }
}

static void nobody_shuts_out_a_small_request(void **state)
{
    static const struct {
        const char *name;
        int32_t n_pages;
        int count;
        shape hog;
        bool one_call;
        shape small;
    } cases[] = {
        {"choices in every slot", 4096, 1, .hog = {20, 2000, .n = 128}},
        {"the same, with a better priority", 4096, 1, .hog = {20, 2000, .n = 128, .priority = -1}},
        {"seven such requests", 4096, 7, .hog = {20, 2000, .n = 128}},
        {"prompts in every slot", 4096, 200, {20, 2000, .n = 1}, .one_call = true},
        {"prompts in every page", 128, 200, {100, 1000, .n = 1}, .one_call = true},
        {"a long prefill", 4096, 1, .hog = {20000, 1, .n = 1}},
        {"seven long prefills", 16384, 7, .hog = {20000, 1, .n = 1}},
        {"choices that wait for a long prefill", 4096, 1, .hog = {20000, 9, .n = 128}},
        {"a call of long prompts", 4096, 50, {3000, 1, .n = 1}, .one_call = true},
        {"another key's slots", 4096, 200, {20, 2000, .priority = -1}, .small = {.key = 1}},
        {"another key's pages", 128, 200, {100, 1000, .priority = -1}, .small = {.key = 1}},
        {"another key's prefills", 8192, 30, {3000, 1, .priority = -1}, .small = {.key = 1}},
        {"a worse priority's slots", 4096, 200, {20, 2000, .n = 1}, .small = {.priority = -1}},
        {"a worse priority's pages", 128, 200, {100, 1000, .n = 1}, .small = {.priority = -1}},
        {"a worse priority's prefills", 8192, 30, {3000, 1, .n = 1}, .small = {.priority = -1}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        rig r;

        start_machine(&r, cases[i].n_pages);
        add_many(&r, cases[i].count, cases[i].hog, cases[i].one_call);
        run(&r, 8);
        for (int again = 0; again < 5; again++) {
            const int steps = steps_for_one_token(&r, cases[i].small);

            if (steps > 4 || r.n_open == 0)
                fail_msg("%s: %d steps, with %d open", cases[i].name, steps, r.n_open);
            run(&r, again);
        }
        abandon(&r);
    }
}

static void a_lone_request_gets_the_whole_machine(void **state)
{
    const choice *c;
    rig r;

    (void)state;
    start_machine(&r, 4096);
    c = add(&r, (shape){20000, 1, .n = 1})->choices;
    drain(&r);
    assert_int_equal(c->first_token, LKS_CEIL_DIV(20000, 512));

    add(&r, (shape){20, 100, .n = 128});
    run(&r, 5);
    assert_int_equal(decoding(&r, 1, 1), 64);
    steps_for_one_token(&r, (shape){0});
    run(&r, 3);
    assert_int_equal(decoding(&r, 1, 1), 64);
    assert_int_equal(drain(&r).preemptions, 1);
    abandon(&r);
}

static void large_requests_split_the_slots_and_then_keep_them(void **state)
{
    rig r;

    (void)state;
    start_machine(&r, 4096);
    for (int i = 0; i < 2; i++) {
        add(&r, (shape){20, 200, .n = 128});
        run(&r, 50);
    }
    assert_true(decoding(&r, 0, 1) == 32 && decoding(&r, 1, 1) == 32);
    assert_int_equal(preemptions(&r), 32);
    assert_int_equal(drain(&r).preemptions, 32);
    abandon(&r);
}

static void keys_split_the_slots_whatever_their_priorities(void **state)
{
    rig r;

    (void)state;
    start_machine(&r, 4096);
    for (int32_t key = 0; key < 4; key++) {
        add_many(&r, 100, (shape){20, 200, .priority = key % 2 ? -key : key, .key = key}, false);
        run(&r, 20);
    }
    for (size_t key = 0; key < 4; key++)
        assert_int_equal(decoding(&r, 100 * key, 100), 16);
    assert_int_equal(preemptions(&r), 32 + 21 + 16);

    /* A better priority takes the place of its own key's worst. */
    add_many(&r, 30, (shape){20, 200, .priority = -9, .key = 2}, false);
    run(&r, 20);
    assert_true(decoding(&r, 400, 30) == 16 && decoding(&r, 200, 100) == 0);
    drain(&r);
    abandon(&r);
}

static void keys_split_the_prefill_tokens(void **state)
{
    const choice *c;
    rig r;

    (void)state;
    start_machine(&r, 8192);
    add_many(&r, 20, (shape){5000, 1, .priority = -1}, false);
    c = add(&r, (shape){5000, 1, .key = 1})->choices;
    run(&r, 25);
    assert_in_range(c->first_token, 5000 / 256, 5000 / 256 + 2);
    abandon(&r);
}

/* With a GPU's step, of 8,192 tokens. */
static void prompts_are_spread_only_beside_streams_and_with_no_backlog(void **state)
{
    static const struct {
        int streams, prompts, length;
        int32_t parts[5]; /* the prompts' tokens in each step */
    } cases[] = {
        {2, 1, 512, {512}},
        {2, 1, 513, {257, 256}},
        {2, 1, 1100, {367, 367, 366}},
        {2, 1, 2048, {512, 512, 512, 512}},
        {2, 2, 400, {400, 400}},
        {2, 1, 2049, {2049}},
        {0, 1, 2048, {2048}},
        {3, 2, 1000, {1000, 500, 500}}, /* at first one waits for a slot */
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_engine_config config = fake_config(16, 512, 4, 8192);
        rig r;

        config.max_model_len = 4096;
        start(&r, config);
        add_many(&r, cases[i].streams, (shape){8, 20, .n = 1}, false);
        if (plan(&r))
            report(&r);
        add_many(&r, cases[i].prompts, (shape){cases[i].length, 1, .n = 1}, false);
        for (const int32_t *part = cases[i].parts; *part; part++) {
            const int64_t before = lks_scheduler_backlog(r.scheduler);

            plan(&r);
            report(&r);
            assert_int_equal(before - lks_scheduler_backlog(r.scheduler), *part);
        }
        drain(&r);
        abandon(&r);
    }
}

static void ordinary_requests_keep_their_order(void **state)
{
    uint64_t random = 3;
    rig r;

    (void)state;
    start_machine(&r, 4096);
    for (int i = 0; i < 400; i++) {
        add(&r, (shape){fake_between(&random, 1, 16), fake_between(&random, 1, 60),
                        .n = fake_between(&random, 1, 4)});
        run(&r, i % 4 == 0);
    }
    assert_int_equal(drain(&r).preemptions, 0);
    for (size_t i = 1; i < r.requests.count; i++) {
        const request *before = r.requests.items[i - 1];

        assert_true(before->choices[before->n - 1].first_token <=
                    r.requests.items[i]->choices->first_token);
    }
    abandon(&r);
}

/* With no prefix cache, a preempted choice computes all of its tokens again. */
static void a_trickle_of_small_requests_wastes_little(void **state)
{
    lks_engine_config config = fake_config(16, 8192, 64, 512);
    uint64_t before;
    rig r;

    (void)state;
    config.max_model_len = 4096;
    config.prefix_caching = false;
    start(&r, config);
    add(&r, (shape){1000, 1000, .n = 64});
    run(&r, 10);
    before = lks_engine_get_load(r.engine).computed_tokens;
    while (r.reports < 510) {
        assert_in_range(steps_for_one_token(&r, (shape){0}), 1, 4);
        run(&r, 2);
    }
    assert_in_range(lks_engine_get_load(r.engine).computed_tokens - before, 500 * 63, 500 * 90);
    abandon(&r);
}

static void the_worst_priority_runs_in_the_end(void **state)
{
    const choice *c;
    rig r;

    (void)state;
    start(&r, fake_config(4, 64, 2, 64));
    c = add(&r, (shape){8, 5, .priority = 1})->choices;
    while (c->open && r.reports < 2 * LKS_PATIENCE) {
        while (r.n_open < 6)
            add(&r, (shape){8, 5, .n = 1});
        run(&r, 1);
    }
    assert_in_range(c->first_token, LKS_PATIENCE, LKS_PATIENCE + 4);
    assert_int_equal(c->longest_gap, 1);
    abandon(&r);
}

/* With a GPU's default limits. `plain_steps` is what serving them purely by arrival takes. */
static void shares_cost_the_chat_workload_under_two_percent(void **state)
{
    static const struct {
        int32_t n_pages, plain_steps;
    } cases[] = {{28000, 1050}, {3623, 2045}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_engine_config config = fake_config(16, cases[i].n_pages, 1024, 8192);
        FILE *table = fopen(CHAT_WORKLOAD, "r");
        char line[64], *rest;
        rig r;

        config.max_model_len = 4096;
        start(&r, config);
        assert_true(table && fgets(line, sizeof line, table)); /* the heading */
        while (fgets(line, sizeof line, table)) {
            const int32_t length = (int32_t)strtol(line, &rest, 10);

            add(&r, (shape){length, (int32_t)strtol(rest, NULL, 10), .n = 1});
        }
        fclose(table);
        assert_int_equal(r.n_open, 1000);
        assert_in_range(drain(&r).steps, 1, cases[i].plain_steps * 102 / 100 - 1);
        abandon(&r);
    }
}

/* Adds calls of n choices until the queue refuses one. */
static int fill_queue(rig *r, int32_t key, int32_t n)
{
    int calls = 0;

    for (; lks_scheduler_has_room(r->scheduler, key, (size_t)n); calls++)
        add(r, (shape){4, 1, .n = n, .key = key});
    return calls;
}

static void the_queue_is_shared(void **state)
{
    rig r;

    (void)state;
    start_machine(&r, 4096);
    lks_scheduler_limit_queue(r.scheduler, 80);
    assert_int_equal(fill_queue(&r, 0, 1000), 1);
    assert_int_equal(fill_queue(&r, 0, 1), 70); /* The large one counts for an eighth. */
    assert_int_equal(fill_queue(&r, 1, 1), 40);
    assert_int_equal(fill_queue(&r, 2, 2), 13);
    assert_int_equal(fill_queue(&r, 3, 1000), 1);
    drain(&r);
    assert_int_equal(fill_queue(&r, 1, 1), 80);
    abandon(&r);
}

static void narrow_slowly(const lks_constraint *self, void **state, const int32_t *output,
                          int32_t n, uint32_t *mask)
{
    (void)self, (void)state, (void)output, (void)n, (void)mask;
    usleep(9000);
}

/* A sleep is never shorter than asked, so a loaded machine only makes for more turns. */
static void slow_masks_take_turns_and_hold_up_nobody_else(void **state)
{
    enum { SLOW = 16, TOKENS = 8 };
    lks_constraint slow = {.holders = 1, .narrow = narrow_slowly};
    lks_sampling sampling = lks_sampling_defaults();
    size_t masks = 0, fewest = SLOW;
    uint32_t mask[2];
    rig r;

    (void)state;
    start_machine(&r, 4096);
    sampling.max_tokens = TOKENS;
    sampling.ignore_eos = true;
    sampling.constraint = &slow;
    for (int32_t i = 0; i < SLOW; i++)
        submit(&r, lks_scheduler_open(r.scheduler, 0, 0), &i, 1, &sampling, 1);

    const request *plain = add(&r, (shape){1, TOKENS, .n = 1});

    for (run(&r, 0); r.in_flight > 0; run(&r, 1)) {
        const size_t count = lks_engine_count_masks(r.engine);

        for (size_t i = 0; i < count; i++)
            lks_engine_fill_mask(r.engine, i, mask);
        masks += count;
        fewest = plain->choices->open ? LKS_MIN(fewest, count) : fewest;
    }
    assert_int_equal(masks, SLOW * TOKENS);
    assert_in_range(fewest, 1, SLOW / 2 + 1);
    assert_int_equal(plain->choices->longest_gap, 1);
    abandon(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nobody_shuts_out_a_small_request),
        cmocka_unit_test(a_lone_request_gets_the_whole_machine),
        cmocka_unit_test(large_requests_split_the_slots_and_then_keep_them),
        cmocka_unit_test(keys_split_the_slots_whatever_their_priorities),
        cmocka_unit_test(keys_split_the_prefill_tokens),
        cmocka_unit_test(prompts_are_spread_only_beside_streams_and_with_no_backlog),
        cmocka_unit_test(ordinary_requests_keep_their_order),
        cmocka_unit_test(a_trickle_of_small_requests_wastes_little),
        cmocka_unit_test(the_worst_priority_runs_in_the_end),
        cmocka_unit_test(shares_cost_the_chat_workload_under_two_percent),
        cmocka_unit_test(the_queue_is_shared),
        cmocka_unit_test(slow_masks_take_turns_and_hold_up_nobody_else),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
