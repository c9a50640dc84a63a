/* Where recurrent states are saved, and what that spares: the built-in scheduler on the fake
 * device, with the sizes of a real model. */
#include "tests/coordinator/scheduler_rig.h"
#include "tests/unit.h"

enum { PAGE = 16, STATE_PAGES = 150, SPACING = 128, CONTEXT = 8192 };

static lks_engine_config real_sizes(int32_t n_pages)
{
    lks_engine_config config = fake_config(PAGE, n_pages, 64, 2048);

    config.max_model_len = CONTEXT;
    config.state_pages = STATE_PAGES;
    config.state_spacing = SPACING;
    return config;
}

typedef struct {
    int32_t tokens[CONTEXT];
    int32_t length;
    uint64_t random;
} chat;

static void say(chat *c, int32_t n_tokens)
{
    for (int32_t i = 0; i < n_tokens; i++)
        c->tokens[c->length++] = fake_between(&c->random, 0, 40);
}

static const choice *answer(rig *r, const chat *c, int32_t n_tokens)
{
    lks_sampling sampling = lks_sampling_defaults();

    sampling.max_tokens = n_tokens;
    sampling.ignore_eos = true;

    const request *q =
        submit(r, lks_scheduler_open(r->scheduler, 0, 0), c->tokens, c->length, &sampling, 1);

    drain(r);
    return q->choices;
}

/* A template that rewrites an answer drops its reasoning, and the prompt's last tokens, which
 * opened that. The cache has room for few states, so old turns' must make way. */
static void play_chat(lks_speculation speculation, int32_t rewritten)
{
    static chat c;
    lks_engine_config config = real_sizes(CONTEXT / PAGE + 4 * STATE_PAGES);
    int32_t last_answer = 0;
    rig r;

    config.speculation = speculation;
    c = (chat){.random = 1};
    start(&r, config);
    for (int turn = 0; turn < 10; turn++) {
        const int32_t question = fake_between(&c.random, 5, turn % 3 ? 60 : 400);
        const int32_t n_answer = fake_between(&c.random, 10, turn % 2 ? 50 : 600);

        say(&c, question);

        const choice *got = answer(&r, &c, n_answer);
        const int32_t again = c.length - got->prefix_hit - question;

        assert_in_range(again, 0, (rewritten ? last_answer : 0) + 2 * SPACING);
        if (rewritten) {
            c.length -= LKS_MIN(rewritten, question);
            say(&c, last_answer = n_answer / 2);
        } else {
            memcpy(c.tokens, got->answer.tokens, (size_t)got->answer.length * sizeof *c.tokens);
            c.length = got->answer.length;
        }
    }
    abandon(&r);
}

static void each_turn_of_a_chat_computes_little_again(void **state)
{
    (void)state;
    for (int32_t drafts = 0; drafts <= 8; drafts += 4) {
        play_chat((lks_speculation){.tokens = drafts, .fixed = true}, 0);
        play_chat((lks_speculation){.tokens = drafts, .fixed = true}, 20);
    }
}

/* While a turn reasons, other requests save twice as many states as the cache holds. The second
 * turn adds too little for a state of its own, so the third needs the first one's too. */
static void a_long_answer_keeps_the_state_at_its_prompts_end(void **state)
{
    rig r;

    (void)state;
    start(&r, real_sizes(200 + 8 * STATE_PAGES));
    for (int32_t turn = 0; turn < 3; turn++) {
        const int32_t length = 1000 + 50 * turn;
        const request *q = add(&r, (shape){length, 1600, .stem = 1, .common = length - 4});

        for (int i = 0; i < 16; i++) {
            run(&r, 100);
            add(&r, (shape){200, 1, .n = 1});
        }
        drain(&r);
        assert_int_equal(q->choices->prefix_hit, turn ? 960 : 0);
    }
    abandon(&r);
}

static request *ask(rig *r, int32_t max_tokens)
{
    return add(r, (shape){4300, max_tokens, .stem = 1, .common = 4000});
}

static void a_shared_prefix_is_cached_from_the_third_request(void **state)
{
    rig r;

    (void)state;
    start(&r, real_sizes(300 + 3 * STATE_PAGES));
    for (int i = 0; i < 8; i++) {
        const request *q = ask(&r, 200);

        drain(&r);
        assert_int_equal(q->choices->prefix_hit, i < 2 ? 0 : 4000);
    }
    abandon(&r);
}

/* The pool is full throughout, and the states of questions and answers compete for what is left. */
static void a_shared_prefix_stays_cached_under_load(void **state)
{
    rig r;

    (void)state;
    start(&r, real_sizes(250 + 12 * STATE_PAGES));
    for (int i = 0; i < 40; i++)
        ask(&r, 100 + 7 * i);
    drain(&r);
    for (size_t i = 1; i < r.requests.count; i++)
        assert_int_equal(r.requests.items[i]->choices->prefix_hit, 4000);
    abandon(&r);
}

static void choices_copy_the_state_at_the_prompts_end(void **state)
{
    (void)state;
    for (int caching = 0; caching <= 1; caching++) {
        lks_engine_config config = real_sizes(100 + 8 * STATE_PAGES);
        rig r;

        config.prefix_caching = caching;
        start(&r, config);
        add(&r, (shape){300, 10, .n = 8});
        /* The prompt once, its last token for each other choice, and 9 tokens for all. */
        assert_int_equal(drain(&r).computed_tokens, 300 + 7 + 8 * 9);
        abandon(&r);
    }
}

static void as_many_run_as_have_states(void **state)
{
    rig r;

    (void)state;
    start(&r, real_sizes(5 * STATE_PAGES + 100));
    for (int i = 0; i < 12; i++)
        add(&r, (shape){20, 30, .n = 1});
    run(&r, 3);
    assert_int_equal(lks_scheduler_get_load(r.scheduler).running, 5);
    assert_int_equal(drain(&r).preemptions, 0);
    abandon(&r);
}

static void a_preempted_sequence_resumes_from_its_latest_state(void **state)
{
    lks_engine_config config = real_sizes(100 + 4 * STATE_PAGES);
    lks_engine_load load;
    rig r;

    (void)state;
    config.max_seqs = 1;
    start(&r, config);
    add(&r, (shape){300, 600, .priority = 1});
    run(&r, 500);
    add(&r, (shape){10, 2, .n = 1});
    load = drain(&r);
    assert_int_equal(load.preemptions, 1);
    assert_in_range(load.computed_tokens - (300 + 599) - (10 + 1), 1, SPACING);
    abandon(&r);
}

static void clearing_the_cache_drops_the_saved_states(void **state)
{
    rig r;

    (void)state;
    start(&r, real_sizes(2000));
    ask(&r, 300);
    run(&r, 200);
    assert_int_equal(lks_engine_get_load(r.engine).cached_states, 2);
    lks_engine_clear_cache(r.engine);
    assert_int_equal(drain(&r).cached_states, 0);
    abandon(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_turn_of_a_chat_computes_little_again),
        cmocka_unit_test(a_long_answer_keeps_the_state_at_its_prompts_end),
        cmocka_unit_test(a_shared_prefix_is_cached_from_the_third_request),
        cmocka_unit_test(a_shared_prefix_stays_cached_under_load),
        cmocka_unit_test(choices_copy_the_state_at_the_prompts_end),
        cmocka_unit_test(as_many_run_as_have_states),
        cmocka_unit_test(a_preempted_sequence_resumes_from_its_latest_state),
        cmocka_unit_test(clearing_the_cache_drops_the_saved_states),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
