/* A random scheduler, valid and not, against a naive model of the engine.
 *
 * Every result must equal the plain loop's. A twin engine gets only the plans that were accepted,
 * and must write the same messages: so a refusal leaves no trace, even in the order of eviction.
 * A router follows the cache's events, and must predict every hit. */
#include "tests/coordinator/engine_model.h"
#include "tests/unit.h"

enum { UNKNOWN_ID = 99 };

typedef struct {
    lks_plan plan;
    uint64_t releases[N_IDS + 1], preempts[N_IDS + 1];
    lks_plan_admit admits[N_IDS + 1];
    lks_plan_fork forks[N_IDS + 1];
    lks_plan_run runs[N_IDS + 2];
    fake_request requests[N_IDS + 1];
} draft;

typedef struct {
    int32_t tokens, slots, pages; /* still to spend; whole pages, by the documented worst case */
} allowance;

static void maybe_run(world *w, draft *d, allowance *a, uint64_t id, int32_t length,
                      const model_seq *s)
{
    const bool no_op = s->live && left(s) == 0;
    const int32_t most = LKS_MIN(length, a->tokens);
    int32_t n;

    if (most == 0 || fake_one_in(&w->random, 4) || (!s->has_slot && !no_op && a->slots <= 0))
        return;
    n = s->live && left(s) == 1 && !fake_one_in(&w->random, 8) ? 1
                                                               : fake_between(&w->random, 1, most);
    d->runs[d->plan.n_runs++] = (lks_plan_run){id, n};
    a->tokens -= n;
    if (no_op)
        return;
    a->slots -= !s->has_slot;
    a->pages -= s->has_slot ? 0 : lks_charged_state_pages(&w->config);

    const int32_t lookahead = (1 + s->pending) * w->config.speculation.tokens;

    a->pages -= s->computed == 0 ? pages(w, length + lookahead)
                                 : pages(w, s->computed + n + lookahead) - pages(w, s->computed);
}

static void draft_new(world *w, draft *d, allowance *a, uint64_t id, const bool *vacated)
{
    const uint64_t parent_id = (uint64_t)fake_between(&w->random, 0, N_IDS - 1);
    const model_seq *parent = &w->seqs[parent_id];
    model_seq seq = {0};
    int32_t length;

    if (parent->live && !vacated[parent_id] && fake_one_in(&w->random, 2)) {
        const fake_answer *p = &parent->answer;
        const int32_t most = LKS_MAX(p->length - p->prompt_length - (p->reason != 0), 0);
        const int32_t n_output = fake_between(&w->random, 0, most);

        d->forks[d->plan.n_forks++] =
            (lks_plan_fork){id, parent_id, p->sampling->seed,
                            (uint32_t)fake_between(&w->random, 0, 2), .n_output = n_output};
        length = p->prompt_length + n_output;
        seq.computed = inherited(w, parent, length);
        a->pages--;
    } else {
        fake_request *r = &d->requests[d->plan.n_admits];

        fake_request_random(r, &w->random, &w->config);
        length = r->n_prompt;
        d->admits[d->plan.n_admits++] = (lks_plan_admit){id, r->prompt, length, &r->sampling};
    }
    maybe_run(w, d, a, id, length, &seq);
}

/* Drafts a plan that is valid, except that it may want too many pages. Returns whether the
 * documented rule says that it does not. */
static bool draft_plan(world *w, draft *d)
{
    const lks_engine_load load = lks_engine_get_load(w->engine);
    allowance a = {w->config.max_step_tokens, w->config.max_seqs - load.used_slots,
                   lks_engine_whole_pages(w->engine).available};
    const bool is_full = a.pages < 3;
    const int32_t first = fake_between(&w->random, 0, N_IDS - 1);
    bool vacated[N_IDS] = {false};

    d->plan = (lks_plan){d->releases, d->preempts, d->admits, d->forks, d->runs, .profile = false};
    for (uint64_t id = 0; id < N_IDS; id++) {
        const model_seq *s = &w->seqs[id];

        if (!s->live)
            continue;
        if (fake_one_in(&w->random, s->answer.reason != LKS_REASON_NONE ? 3 : 60))
            d->releases[d->plan.n_releases++] = id;
        else if (fake_one_in(&w->random, is_full ? 5 : 25))
            d->preempts[d->plan.n_preempts++] = id;
        else
            continue;
        vacated[id] = true;
        a.slots += s->has_slot;
        a.pages += lks_engine_own_pages(w->engine, id) / w->config.n_groups;
    }
    for (int32_t i = 0; i < N_IDS; i++) {
        const uint64_t id = (uint64_t)(first + i) % N_IDS;
        const model_seq *s = &w->seqs[id];

        if (s->live && !vacated[id] && (a.pages > 0 || fake_one_in(&w->random, 2)))
            maybe_run(w, d, &a, id, s->answer.length + s->pending, s);
        else if (!s->live && fake_one_in(&w->random, 4))
            draft_new(w, d, &a, id, vacated);
    }
    return a.pages >= 0;
}

/* Adds a fault late in the plan, when its check has most to take back. Returns its status. */
static lks_status spoil(world *w, draft *d)
{
    lks_plan *plan = &d->plan;
    fake_request *r = &d->requests[plan->n_admits];

    fake_request_random(r, &w->random, &w->config);
    d->admits[plan->n_admits] = (lks_plan_admit){UNKNOWN_ID, r->prompt, r->n_prompt, &r->sampling};
    switch (fake_between(&w->random, plan->n_runs > 0 ? 0 : 3, 6)) {
    case 0:
        d->runs[plan->n_runs++] = d->runs[0];
        return LKS_EINVAL;
    case 1:
        d->runs[plan->n_runs - 1].n_tokens = fake_one_in(&w->random, 2) ? 0 : 1000;
        return LKS_EINVAL;
    case 2:
        d->admits[plan->n_admits++].id = d->runs[0].id;
        return LKS_EEXIST;
    case 3:
        d->runs[plan->n_runs++] = (lks_plan_run){UNKNOWN_ID, 1};
        return LKS_ENOTFOUND;
    case 4:
        d->preempts[plan->n_preempts++] = UNKNOWN_ID;
        return LKS_ENOTFOUND;
    case 5:
        d->forks[plan->n_forks++] = (lks_plan_fork){.id = UNKNOWN_ID, .parent = UNKNOWN_ID + 1};
        return LKS_ENOTFOUND;
    default:
        r->prompt[r->n_prompt - 1] = w->config.vocab;
        plan->n_admits++;
        return LKS_EINVAL;
    }
}

static void expect_same_message(const Lks__Wire__Step *a, const Lks__Wire__Step *b)
{
    static uint8_t bytes[2][1 << 16];
    const size_t size = lks__wire__step__pack(a, bytes[0]);

    assert_int_equal(lks__wire__step__pack(b, bytes[1]), size);
    assert_memory_equal(bytes[0], bytes[1], size);
    seen.copies += (int)a->n_copy_to;
    for (size_t i = 0; i < a->n_page_slots; i++)
        seen.rewrites += a->n_admits == 0 && a->page_counts[i] > 1 && a->n_run_slots == 1 &&
                         a->run_tokens[0] == 1;
}

static void try_a_plan(world *w)
{
    static draft d;
    const router before = w->router;
    const bool surely_fits = draft_plan(w, &d);
    lks_status want = fake_one_in(&w->random, 5) ? spoil(w, &d) : LKS_OK, got;
    const bool flies = d.plan.n_preempts + d.plan.n_forks + d.plan.n_runs > 0;
    Lks__Wire__Step *step, *twin_step;
    lks_error err = {0};

    if (flies && w->in_flight == LKS_MAX_IN_FLIGHT)
        want = LKS_ESTATE;
    got = lks_engine_step(w->engine, &d.plan, &step, &err);
    if (want == LKS_OK && got == LKS_EFULL && !surely_fits && strstr(err.message, "pages")) {
        seen.short_of_pages++;
        return;
    }
    if (got != want)
        fail_msg("got status %d, want %d: %s", got, want, err.message);
    if (got != LKS_OK) {
        seen.faults++;
        return;
    }
    assert_int_equal(lks_engine_step(w->twin, &d.plan, &twin_step, &err), LKS_OK);
    assert_int_equal(step != NULL, flies);
    if (step) {
        expect_same_message(step, twin_step);
        fake_device_run(w->device, step);
    }
    model_apply(w, &before, &d.plan, step);
}

static void take_a_report(world *w)
{
    const Lks__Wire__StepDone *done = fake_device_report(w->device);
    const int32_t available = lks_engine_get_load(w->engine).available_pages;
    const lks_result *results;
    lks_error err;
    size_t n;

    assert_int_equal(lks_engine_finish(w->twin, done, &results, &n, &err), LKS_OK);
    assert_int_equal(lks_engine_finish(w->engine, done, &results, &n, &err), LKS_OK);
    assert_int_equal(n, w->flights[0].n_runs);
    for (size_t i = 0; i < n; i++)
        model_finish(w, &w->flights[0].runs[i], &results[i]);
    w->flights[0] = w->flights[1];
    w->in_flight--;
    assert_true(lks_engine_get_load(w->engine).available_pages >= available);
}

/* Steps may still be in flight. */
static void release_all(world *w)
{
    for (uint64_t id = 0; id < N_IDS; id++) {
        const lks_plan plan = {.releases = &id, .n_releases = w->seqs[id].live};
        Lks__Wire__Step *step;
        lks_error err;

        assert_int_equal(lks_engine_step(w->engine, &plan, &step, &err), LKS_OK);
        model_apply(w, &w->router, &plan, NULL);
    }
    assert_int_equal(lks_engine_get_load(w->engine).available_pages, w->config.n_pages);
    assert_int_equal(lks_engine_get_load(w->engine).used_slots, 0);
}

static void play(uint64_t seed, fake_layout layout, lks_speculation speculation)
{
    world w = {.random = seed};

    w.config = fake_config_random(&w.random, N_IDS, layout, speculation);
    w.router.config = &w.config;
    w.engine = fake_engine(&w.config);
    w.twin = fake_engine(&w.config);
    w.device = fake_device_create(&w.config);
    lks_engine_listen(w.engine, router_listen, &w.router);

    for (int turn = 0; turn < 1500; turn++) {
        if (fake_between(&w.random, 0, 9) < (int[]){0, 3, 9}[w.in_flight])
            take_a_report(&w);
        else
            try_a_plan(&w);
        if (fake_one_in(&w.random, 400)) {
            lks_engine_clear_cache(w.engine);
            lks_engine_clear_cache(w.twin);
        }
        if (fake_one_in(&w.random, 50))
            router_check_snapshot(&w.router, w.engine);
        model_check(&w);
    }
    assert_true(w.config.prefix_caching || w.router.count == 0);
    release_all(&w);
    fake_device_destroy(w.device);
    lks_engine_destroy(w.engine);
    lks_engine_destroy(w.twin);
}

static void random_plans_match_the_model(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 200; seed++)
        play(seed, FAKE_FULL, (lks_speculation){0});
    assert_true(seen.hits > 100 && seen.copies > 100 && seen.dropped > 100);
    assert_true(seen.nonfinite > 100 && seen.resumed_scoring > 100 && seen.rewrites > 10);
    assert_true(seen.short_of_pages > 100 && seen.faults > 100);
}

static void play_with_windows(fake_layout layout)
{
    router_hits_past_gaps = 0;
    memset(&seen, 0, sizeof seen);
    for (uint64_t seed = 1; seed <= 100; seed++)
        play(seed, layout, (lks_speculation){0});
    assert_true(seen.hits > 100 && seen.copies > 100 && seen.resumed_scoring > 100);
    assert_true(router_hits_past_gaps > 100 && seen.late_forks > 100 &&
                seen.longer_than_cache > 100);
}

static void random_plans_match_the_model_with_a_window(void **state)
{
    (void)state;
    play_with_windows(FAKE_WINDOWED);
}

static void random_plans_match_the_model_with_cache_groups(void **state)
{
    (void)state;
    play_with_windows(FAKE_MIXED);
}

static void random_plans_match_the_model_with_speculation(void **state)
{
    (void)state;
    memset(&seen, 0, sizeof seen);
    fake_play_with_speculation(play, 150);
    assert_true(seen.gained > 1000 && seen.hits > 100 && seen.copies > 100 && seen.dropped > 100);
    assert_true(seen.nonfinite > 100 && seen.short_of_pages > 100 && fake_drafts.catch_ups > 100);
}

/* With states set aside, the page rule that surely fits is the one for a model without any. */
static void random_plans_match_the_model_with_recurrent_state(void **state)
{
    (void)state;
    memset(&seen, 0, sizeof seen);
    fake_play_with_state(play, 80);
    assert_true(seen.gained > 1000 && seen.hits > 1000 && seen.copies > 100 && seen.dropped > 100);
    assert_true(seen.forks_from_parents > 100 && seen.forks_from_saved > 100);
    assert_true(seen.forks_set_back > 100 && seen.nonfinite > 100 && seen.short_of_pages > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_plans_match_the_model),
        cmocka_unit_test(random_plans_match_the_model_with_a_window),
        cmocka_unit_test(random_plans_match_the_model_with_cache_groups),
        cmocka_unit_test(random_plans_match_the_model_with_speculation),
        cmocka_unit_test(random_plans_match_the_model_with_recurrent_state),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
