/* Random plans on a device that is lost again and again, also in the middle of a replay. Every
 * result must equal the plain loop's. */
#include "coordinator/engine/cache/groups.h"
#include "coordinator/engine/replay/replay.h"
#include "tests/coordinator/fake.h"
#include "tests/unit.h"

enum { N_IDS = 12, TURNS = 1200, SEEDS = 120 };

typedef struct {
    bool live, poisoned, ended;
    uint64_t id; /* never used twice */
    fake_answer answer;
} model_seq;

typedef struct {
    uint64_t random, last_id;
    lks_engine_config config;
    lks_engine *engine;
    model_seq seqs[N_IDS];
    uint64_t n_finished; /* of the engine's steps */

    fake_device *device; /* NULL from a fault until the replay starts */
    lks_replay *replay;
    bool isolate;
    uint64_t sent, reported;
    uint64_t replayed; /* tokens */
} world;

/* What the whole test saw, to show that it reached each case. */
static struct {
    int replays, cut_short, deferred, poisoned, suspects, full_pools, redone_scores;
    int preempted_in_flight, behind_windows, shared_pages, redone_rounds;
} seen;

/* The device. */

static void send(world *w, Lks__Wire__Step step)
{
    step.number = ++w->sent;
    fake_device_run(w->device, &step);
}

static void play_replay(world *w)
{
    const Lks__Wire__Step *step;

    while ((step = lks_replay_next(w->replay))) {
        uint64_t id;

        send(w, *step);
        for (size_t i = 0; i < step->n_run_tokens; i++)
            w->replayed += step->run_tokens[i];
        if (w->isolate && !lks_replay_finished(w->replay)) {
            assert_in_range(step->n_run_slots, 0, 1);
            assert_int_equal(lks_replay_suspect(w->replay, &id), step->n_run_slots);
            seen.suspects += (int)step->n_run_slots;
        }
    }
}

static bool replaying(const world *w)
{
    return w->replay && !lks_replay_finished(w->replay);
}

static void lose_device(world *w)
{
    seen.cut_short += replaying(w);
    lks_replay_destroy(w->replay);
    if (w->device)
        fake_device_destroy(w->device);
    w->replay = NULL;
    w->device = NULL;
    w->sent = w->reported = 0;
}

static void count_cases(const world *w)
{
    lks_sequence_info info;

    seen.replays++;
    seen.full_pools += lks_engine_get_load(w->engine).available_pages < w->config.n_groups;
    for (size_t cursor = 0; lks_engine_next_sequence(w->engine, &cursor, &info);) {
        seen.behind_windows += info.n_pages < info.held.length * w->config.n_groups;
        seen.shared_pages += lks_engine_own_pages(w->engine, info.id) < info.n_pages;
    }
}

static void start_device(world *w)
{
    const lks_engine_load before = lks_engine_get_load(w->engine);
    lks_engine_config config = w->config;

    config.n_pages += lks_replay_spare_pages(&config);
    count_cases(w);
    w->device = fake_device_create(&config);
    w->isolate = fake_one_in(&w->random, 4);
    w->replay = lks_replay_create(w->engine, w->isolate);

    const lks_engine_load after = lks_engine_get_load(w->engine);

    assert_int_equal(after.available_pages, before.available_pages);
    assert_int_equal(after.used_slots, before.used_slots);
    assert_int_equal(after.cached_pages + after.cached_states, 0);
    play_replay(w);
}

/* Results. */

static model_seq *find(world *w, uint64_t id)
{
    for (model_seq *s = w->seqs; s < w->seqs + N_IDS; s++)
        if (s->live && s->id == id)
            return s;
    return NULL;
}

static void take_result(world *w, const lks_result *result, bool redone)
{
    model_seq *s = find(w, result->id);
    lks_sequence_info info;

    if (!s || s->ended) {
        assert_true(result->skipped);
        return;
    }
    s->ended = result->finish != LKS_REASON_NONE;
    if (s->poisoned) {
        assert_true(!result->skipped && result->finish == LKS_REASON_FAULT);
        assert_int_equal(result->n_tokens + result->n_scores, 0);
        seen.poisoned++;
    } else if (!result->skipped) {
        fake_answer_take(&s->answer, result);
        assert_in_range(result->n_accepted, LKS_MAX(result->n_tokens - 1, 0), result->n_tokens);
        assert_true(lks_engine_sequence(w->engine, s->id, &info));
        seen.preempted_in_flight += redone && !info.has_slot;
        seen.redone_scores += redone && result->n_scores > 0;
        seen.redone_rounds += redone && result->n_accepted > 0;
    }
}

static void take_a_report(world *w)
{
    Lks__Wire__StepDone *done = fake_device_report(w->device);
    const bool redone = replaying(w);
    const lks_result *results;
    lks_error err;
    size_t n;

    w->reported++;
    if (redone)
        assert_int_equal(lks_replay_take(w->replay, done, &done, &err), LKS_OK);
    if (done) {
        done->number = ++w->n_finished;
        if (lks_engine_finish(w->engine, done, &results, &n, &err) != LKS_OK)
            fail_msg("%s", err.message);
        for (size_t i = 0; i < n; i++)
            take_result(w, &results[i], redone);
    }
    if (redone)
        play_replay(w);
}

/* Plans. Each changes a few sequences at random, and the engine refuses what cannot be. */

typedef struct {
    lks_plan plan;
    uint64_t releases[N_IDS], preempts[N_IDS];
    lks_plan_run runs[N_IDS];
    lks_plan_admit admit;
    lks_plan_fork fork;
    fake_request request;
    model_seq *newcomer;
} draft;

static void draft_newcomer(world *w, draft *d, model_seq *s)
{
    const model_seq *parent = &w->seqs[fake_between(&w->random, 0, N_IDS - 1)];
    const fake_answer *p = &parent->answer;

    d->newcomer = s;
    s->id = ++w->last_id;
    if (parent->live && fake_one_in(&w->random, 2)) {
        const int32_t n_output = fake_between(&w->random, 0, p->length - p->prompt_length);

        d->fork = (lks_plan_fork){s->id, parent->id, 7, 1, .n_output = n_output};
        d->plan.n_forks = 1;
    } else {
        fake_request *r = &d->request;

        fake_request_random(r, &w->random, &w->config);
        d->admit = (lks_plan_admit){s->id, r->prompt, (size_t)r->n_prompt, &r->sampling};
        d->plan.n_admits = 1;
    }
}

static void draft_plan(world *w, draft *d)
{
    const lks_engine_load load = lks_engine_get_load(w->engine);
    int32_t tokens = w->config.max_step_tokens, slots = w->config.max_seqs - load.used_slots;
    const int32_t reluctance = fake_between(&w->random, 1, 4);

    d->plan = (lks_plan){d->releases, d->preempts, &d->admit, &d->fork, d->runs, .profile = false};
    d->newcomer = NULL;
    for (model_seq *s = w->seqs; s < w->seqs + N_IDS; s++) {
        lks_sequence_info info = {.length = 1};

        if (!s->live && (d->newcomer || !fake_one_in(&w->random, 6)))
            continue;
        if (s->live)
            lks_engine_sequence(w->engine, s->id, &info);
        else
            draft_newcomer(w, d, s);

        if (s->live && fake_one_in(&w->random, s->ended ? 4 : 80)) {
            d->releases[d->plan.n_releases++] = s->id;
        } else if (s->live &&
                   fake_one_in(&w->random,
                               load.available_pages < 3 * w->config.n_groups ? 12 : 40)) {
            d->preempts[d->plan.n_preempts++] = s->id;
        } else if (tokens > 0 && (info.has_slot || slots > 0) &&
                   fake_one_in(&w->random, reluctance)) {
            const int32_t n = fake_between(&w->random, 1, LKS_MIN(LKS_MAX(info.left, 1), tokens));

            d->runs[d->plan.n_runs++] = (lks_plan_run){s->id, n};
            tokens -= n;
            slots -= !info.has_slot;
        }
    }
}

/* `newcomer` is the model of the sequence that the plan admits or forks, if any. */
static bool apply(world *w, const lks_plan *plan, model_seq *newcomer)
{
    Lks__Wire__Step *step;
    lks_sequence_info info;
    lks_error err;

    if (lks_engine_step(w->engine, plan, &step, &err) != LKS_OK)
        return false;
    for (size_t i = 0; i < plan->n_releases; i++) {
        model_seq *s = find(w, plan->releases[i]);

        fake_answer_free(&s->answer);
        *s = (model_seq){0};
    }
    if (newcomer) {
        newcomer->live = lks_engine_sequence(w->engine, newcomer->id, &info);
        fake_answer_init(&newcomer->answer, &w->config, info.tokens, info.length,
                         info.prompt_length, info.sampling);
    }
    if (step && replaying(w)) {
        lks_replay_defer(w->replay, step);
        seen.deferred++;
    } else if (step && w->device) {
        send(w, *step);
    }
    return true;
}

static void try_a_plan(world *w)
{
    static draft d;

    draft_plan(w, &d);
    apply(w, &d.plan, d.newcomer);
}

static void fault(world *w)
{
    model_seq *s = &w->seqs[fake_between(&w->random, 0, N_IDS - 1)];

    lose_device(w);
    if (s->live && fake_one_in(&w->random, 4)) {
        lks_engine_poison(w->engine, s->id);
        s->poisoned = true;
    }
}

static void end_world(world *w)
{
    lose_device(w);
    for (model_seq *s = w->seqs; s < w->seqs + N_IDS; s++)
        fake_answer_free(&s->answer);
    lks_engine_destroy(w->engine);
}

static void play(uint64_t seed, fake_layout layout, lks_speculation speculation)
{
    world w = {.random = seed};

    w.config = fake_config_random(&w.random, N_IDS, layout, speculation);
    w.engine = fake_engine(&w.config);
    for (int turn = 0; turn < TURNS; turn++) {
        if (fake_one_in(&w.random, replaying(&w) ? 100 : 25))
            fault(&w);
        else if (!w.device && fake_one_in(&w.random, 2))
            start_device(&w);
        else if (w.reported < w.sent && fake_one_in(&w.random, 2))
            do
                take_a_report(&w);
            while (replaying(&w) && !fake_one_in(&w.random, 8));
        else
            try_a_plan(&w);
    }
    end_world(&w);
}

static void expect_common_cases(void)
{
    assert_true(seen.replays > 1000 && seen.cut_short > 100 && seen.deferred > 100);
    assert_true(seen.poisoned > 100 && seen.suspects > 100 && seen.full_pools > 100);
    assert_true(seen.redone_scores > 100 && seen.preempted_in_flight > 30);
    assert_true(seen.shared_pages > 100);
}

static void play_many(fake_layout layout)
{
    memset(&seen, 0, sizeof seen);
    for (uint64_t seed = 1; seed <= SEEDS; seed++)
        play(seed, layout, (lks_speculation){0});
    expect_common_cases();
    assert_true(layout == FAKE_FULL || seen.behind_windows > 1000);
}

static void results_survive_faults(void **state)
{
    (void)state;
    play_many(FAKE_FULL);
}

static void results_survive_faults_with_a_window(void **state)
{
    (void)state;
    play_many(FAKE_WINDOWED);
}

static void results_survive_faults_with_cache_groups(void **state)
{
    (void)state;
    play_many(FAKE_MIXED);
}

static void rounds_survive_faults(void **state)
{
    (void)state;
    memset(&seen, 0, sizeof seen);
    fake_play_with_speculation(play, SEEDS);
    expect_common_cases();
    assert_true(seen.redone_rounds > 100);
}

static void recurrent_states_survive_faults(void **state)
{
    (void)state;
    memset(&seen, 0, sizeof seen);
    fake_play_with_state(play, SEEDS);
    expect_common_cases();
    assert_true(seen.redone_rounds > 100);
}

/* Cases that random plans seldom reach. Sequence i is seqs[i], and samples one token. */

static void open_world(world *w, int32_t n_pages, int32_t window)
{
    *w = (world){.config = fake_config(4, n_pages, 4, 64)};
    w->config.windows[0] = window;
    w->engine = fake_engine(&w->config);
    start_device(w);
}

static void admit(world *w, uint64_t id, size_t length)
{
    lks_sampling sampling = lks_sampling_defaults();
    int32_t prompt[64];

    sampling.max_tokens = 1;
    for (size_t i = 0; i < length; i++)
        prompt[i] = fake_between(&w->random, 0, 9);
    w->seqs[id].id = id;
    assert_true(apply(
        w, &(lks_plan){.admits = &(lks_plan_admit){id, prompt, length, &sampling}, .n_admits = 1},
        &w->seqs[id]));
}

static void fork_from(world *w, uint64_t id, uint64_t parent)
{
    const lks_plan_fork fork = {.id = id, .parent = parent};

    w->seqs[id].id = id;
    assert_true(apply(w, &(lks_plan){.forks = &fork, .n_forks = 1}, &w->seqs[id]));
}

static void run(world *w, uint64_t id, int32_t n_tokens)
{
    assert_true(apply(w, &(lks_plan){.runs = &(lks_plan_run){id, n_tokens}, .n_runs = 1}, NULL));
}

static void settle(world *w)
{
    while (w->reported < w->sent)
        take_a_report(w);
}

static void recover(world *w)
{
    lose_device(w);
    start_device(w);
    settle(w);
}

static void shared_pages_are_computed_once(void **state)
{
    world w;

    (void)state;
    open_world(&w, 32, 0);
    admit(&w, 1, 42);
    run(&w, 1, 42);
    fork_from(&w, 2, 1);
    settle(&w);
    recover(&w);
    assert_int_equal(w.replayed, 42 + 1); /* The fork has 41, of which 40 fill pages. */
    end_world(&w);
}

static void a_fork_shares_a_page_that_a_run_in_flight_fills(void **state)
{
    world w;

    (void)state;
    open_world(&w, 32, 0);
    admit(&w, 1, 11);
    run(&w, 1, 2);
    settle(&w);
    run(&w, 1, 9);
    fork_from(&w, 2, 1);
    recover(&w);
    run(&w, 2, 1);
    settle(&w);
    assert_true(w.seqs[1].ended && w.seqs[2].ended);
    end_world(&w);
}

/* A window of 7 spans three pages at times, and sequence 1 is left with two. */
static void windows_fill_the_whole_pool(void **state)
{
    const int32_t computed[] = {[1] = 12, [2] = 21};
    world w;

    (void)state;
    open_world(&w, 5, 7);
    for (uint64_t id = 1; id <= 2; id++) {
        admit(&w, id, (size_t)computed[id] + 1);
        for (int32_t i = 0; i < computed[id]; i++) {
            run(&w, id, 1);
            settle(&w);
        }
    }
    assert_int_equal(lks_engine_get_load(w.engine).available_pages, 0);
    recover(&w);
    run(&w, 2, 1);
    settle(&w);
    assert_true(apply(&w, &(lks_plan){.releases = &(uint64_t){2}, .n_releases = 1}, NULL));
    run(&w, 1, 1);
    settle(&w);
    assert_true(w.seqs[1].ended);
    end_world(&w);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_survive_faults),
        cmocka_unit_test(results_survive_faults_with_a_window),
        cmocka_unit_test(results_survive_faults_with_cache_groups),
        cmocka_unit_test(rounds_survive_faults),
        cmocka_unit_test(recurrent_states_survive_faults),
        cmocka_unit_test(shared_pages_are_computed_once),
        cmocka_unit_test(a_fork_shares_a_page_that_a_run_in_flight_fills),
        cmocka_unit_test(windows_fill_the_whole_pool),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
