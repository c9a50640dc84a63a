/* The page rule over several cache groups. The expected values are worked out by hand, for pages of
 * 4 tokens: a window of 9 reaches 2 pages back, and one of 17 reaches 4. */
#include "tests/coordinator/fake.h"
#include "tests/unit.h"

typedef struct {
    int32_t count, windows[3];
} groups;

/* A step has 8 tokens, so with two in flight those windows hold at most 8 and 10 pages. */
static lks_engine_config config_of(groups g, int32_t n_pages)
{
    lks_engine_config config = fake_config(4, n_pages, 2, 8);

    config.n_groups = g.count;
    memcpy(config.windows, g.windows, sizeof g.windows);
    return config;
}

/* A token at a time, they hold at most 4 and 6. */
static void the_room_is_what_the_windows_leave(void **state)
{
    static const struct {
        const char *name;
        groups groups;
        int32_t n_pages, room;
    } cases[] = {
        {"full", {1, {0}}, 20, 80},
        {"two full", {2, {0, 0}}, 21, 40},
        {"a window that fits", {1, {9}}, 4, INT32_MAX},
        {"a window that does not", {1, {9}}, 3, 12},
        {"full and windowed", {2, {0, 9}}, 20, 64},
        {"full and two windowed", {3, {0, 9, 9}}, 20, 48},
        {"less than the window", {2, {0, 9}}, 7, 12},
        {"two windows that fit", {2, {17, 9}}, 10, INT32_MAX},
        {"only the narrower fits", {2, {17, 9}}, 9, 20},
        {"not a page for each", {3, {0, 9, 9}}, 2, 0},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_engine_config config = config_of(cases[i].groups, cases[i].n_pages);

        if (lks_cache_room(&config) != cases[i].room)
            fail_msg("%s: got %d, want %d", cases[i].name, lks_cache_room(&config), cases[i].room);
    }
}

static void a_prefill_claims_its_length_or_its_window(void **state)
{
    static const struct {
        const char *name;
        groups groups;
        int32_t n_pages, from, to;
        int32_t pages, write_limit;
    } cases[] = {
        {"full", {1, {0}}, 100, 0, 200, 50, 400},
        {"windowed", {1, {9}}, 100, 0, 200, 8, 32},
        {"mixed", {3, {0, 17, 9}}, 100, 0, 200, 50 + 10 + 8, 32},
        {"within the windows", {3, {0, 17, 9}}, 100, 0, 10, 3 * 3, 32},
        {"after a hit", {2, {0, 9}}, 100, 100, 200, 25 + (8 - 2), 124},
        {"the pool ends first", {2, {0, 9}}, 32, 100, 112, 32 - 25 - 2, 108},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_engine_config config = config_of(cases[i].groups, cases[i].n_pages);
        const lks_footprint held = lks_footprint_at(&config, cases[i].from);
        const int32_t pages = lks_pages_to_reach(&config, &held, cases[i].to);
        const int64_t limit = lks_write_limit(&config, &held);

        if (pages != cases[i].pages || limit != cases[i].write_limit)
            fail_msg("%s: got %d pages, up to %d", cases[i].name, pages, (int)limit);
    }
}

static void group_0_must_see_the_most(void **state)
{
    static const groups cases[] = {
        {0, {0}}, {LKS_MAX_CACHE_GROUPS + 1, {0}}, {2, {9, 0}}, {2, {9, 17}}, {2, {0, -1}}};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_engine_config config = config_of(cases[i], 20);
        lks_engine *engine;
        lks_error err;

        assert_int_equal(lks_engine_create(&config, &engine, &err), LKS_EINVAL);
        assert_non_null(strstr(err.message, "cache group"));
    }
}

/* Computes a prompt a page at a time, and releases it. Returns the pages that it held at its end.
 */
static int32_t compute(lks_engine *engine, fake_device *device, const int32_t *prompt,
                       size_t length)
{
    lks_sampling sampling = lks_sampling_defaults();
    const lks_plan_admit admit = {1, prompt, length, &sampling};
    lks_plan plan = {.admits = &admit, .n_admits = 1, .runs = &(lks_plan_run){1, 4}, .n_runs = 1};
    lks_sequence_info info = {0};
    const lks_result *results;
    Lks__Wire__Step *step;
    lks_error err;
    size_t n;

    sampling.max_tokens = 1;
    for (; info.finish == LKS_REASON_NONE; plan.n_admits = 0) {
        assert_int_equal(lks_engine_step(engine, &plan, &step, &err), LKS_OK);
        fake_device_run(device, step);
        assert_int_equal(lks_engine_finish(engine, fake_device_report(device), &results, &n, &err),
                         LKS_OK);
        assert_true(lks_engine_sequence(engine, 1, &info));
    }
    plan = (lks_plan){.releases = &admit.id, .n_releases = 1};
    assert_int_equal(lks_engine_step(engine, &plan, &step, &err), LKS_OK);
    return info.n_pages;
}

static void a_hit_needs_the_pages_of_every_group(void **state)
{
    static const int32_t prompt[41] = {1}, other[9] = {2};
    const lks_engine_config config = config_of((groups){2, {0, 9}}, 22);
    lks_engine *engine = fake_engine(&config);
    fake_device *device = fake_device_create(&config);
    lks_match match;

    (void)state;
    assert_int_equal(compute(engine, device, prompt, 41), 11 + 3);
    assert_int_equal(lks_engine_get_load(engine).cached_pages, 10 + 10);
    assert_int_equal(lks_engine_match_prefix(engine, prompt, 21, (lks_salt){0}).tokens, 20);

    /* This takes the 2 free pages, and the 4 that the window left first. */
    compute(engine, device, other, 9);
    assert_int_equal(lks_engine_match_prefix(engine, prompt, 21, (lks_salt){0}).tokens, 0);
    assert_int_equal(lks_engine_match_prefix(engine, prompt, 25, (lks_salt){0}).tokens, 24);
    match = lks_engine_match_prefix(engine, prompt, 41, (lks_salt){0});
    assert_int_equal(match.tokens, 40);
    assert_int_equal(match.idle_pages, 10 + 2);
    fake_device_destroy(device);
    lks_engine_destroy(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_room_is_what_the_windows_leave),
        cmocka_unit_test(a_prefill_claims_its_length_or_its_window),
        cmocka_unit_test(group_0_must_see_the_most),
        cmocka_unit_test(a_hit_needs_the_pages_of_every_group),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
