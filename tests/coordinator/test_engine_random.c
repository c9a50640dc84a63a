/* A random scheduler, valid and not, against a naive model of the engine.
 *
 * Every result must equal the plain loop's. A twin engine gets only the plans that were accepted,
 * and must write the same messages: so a refusal leaves no trace, even in the order of eviction.
 * A router follows the cache's events, and must predict every hit. */
#include <xxhash.h>

#include "tests/coordinator/fake.h"
#include "tests/unit.h"

enum { N_IDS = 12, UNKNOWN_ID = 99 };

typedef struct {
    bool live, has_slot, has_run;
    uint64_t life; /* tells apart the sequences that have had this id */
    int32_t computed, pending, next_score, prefix_hit;
    int32_t slid_to; /* it holds no page that lies behind the windows of this position */
    fake_answer answer;
} model_seq;

typedef struct {
    uint64_t id, life;
    int32_t n_tokens, end;
    bool samples;
} model_run;

typedef struct {
    model_run runs[N_IDS];
    size_t n_runs;
} model_flight;

typedef struct {
    const lks_engine_config *config;
    /* A page is named by its hash plus its group. */
    uint64_t hashes[FAKE_MAX_PAGES], parents[FAKE_MAX_PAGES], number;
    int32_t count;
} router;

typedef struct {
    lks_plan plan;
    uint64_t releases[N_IDS + 1], preempts[N_IDS + 1];
    lks_plan_admit admits[N_IDS + 1];
    lks_plan_fork forks[N_IDS + 1];
    lks_plan_run runs[N_IDS + 2];
    fake_request requests[N_IDS + 1];
} draft;

typedef struct {
    uint64_t random, lives;
    lks_engine_config config;
    lks_engine *engine, *twin;
    fake_device *device;
    router router;
    model_seq seqs[N_IDS];
    model_flight flights[LKS_MAX_IN_FLIGHT];
    int32_t in_flight;
} world;

/* What the whole test saw, to show that it reached each case. */
static struct {
    int hits, copies, dropped, nonfinite, resumed_scoring, short_of_pages, rewrites, faults;
    int hits_past_gaps, late_forks, longer_than_cache, gained;
} seen;

/* A group's leading pages that have none of the window of `position`, nor of the page's worth
 * before it. A draft model may start a token before a run. */
static int32_t pages_behind(const lks_engine_config *config, int32_t group, int32_t position)
{
    const int32_t window = config->windows[group], page_size = config->page_size;
    int32_t n = 0;

    position -= lks_has_draft_model(config);
    while (window && (n + 1) * page_size - 1 <= position - window &&
           (n + 2) * page_size <= position)
        n++;
    return n;
}

/* The router. */

static int32_t router_find(const router *r, uint64_t hash)
{
    for (int32_t i = 0; i < r->count; i++)
        if (r->hashes[i] == hash)
            return i;
    return -1;
}

static uint64_t page_hash(const router *r, const int32_t *tokens, uint64_t before)
{
    return XXH3_64bits_withSeed(tokens, (size_t)r->config->page_size * sizeof *tokens, before);
}

static void router_apply(void *context, const lks_cache_event *event)
{
    router *r = context;
    const uint64_t name = event->hash + (uint64_t)event->group;
    const int32_t at = router_find(r, name);
    const bool keeps_parent = event->group == 0 && r->config->windows[0] == 0;

    if (event->kind == LKS_CACHE_CLEARED) {
        r->count = 0;
    } else if (event->kind == LKS_CACHE_STORED) {
        assert_int_equal(at, -1);
        assert_int_equal(event->hash, page_hash(r, event->tokens, event->parent_hash));
        assert_true(event->first || !keeps_parent || router_find(r, event->parent_hash) >= 0);
        r->hashes[r->count] = name;
        r->parents[r->count++] = event->parent_hash + (uint64_t)event->group;
    } else {
        assert_true(at >= 0);
        for (int32_t i = 0; i < r->count && keeps_parent; i++)
            assert_int_not_equal(r->parents[i], event->hash);
        r->hashes[at] = r->hashes[--r->count];
        r->parents[at] = r->parents[r->count];
    }
}

static void router_listen(void *context, const lks_cache_event *event)
{
    assert_int_equal(event->number, ++((router *)context)->number);
    router_apply(context, event);
}

static int32_t router_match(const router *r, const fake_answer *a, int32_t most)
{
    const lks_salt salt = a->sampling->cache_salt;
    uint64_t hash = salt.size > 0 ? XXH3_64bits(salt.data, salt.size) : 0;
    const int32_t page_size = r->config->page_size;
    int32_t hit = 0, missing[LKS_MAX_CACHE_GROUPS] = {0}; /* the last such page, from 1 */

    for (int32_t n = 1; n * page_size <= most; n++) {
        bool complete = true, gap = false;

        hash = page_hash(r, a->tokens + (size_t)(n - 1) * (size_t)page_size, hash);
        for (int32_t g = 0; g < r->config->n_groups; g++) {
            if (router_find(r, hash + (uint64_t)g) < 0)
                missing[g] = n;
            complete &= missing[g] <= pages_behind(r->config, g, n * page_size);
            gap |= missing[g] > 0;
        }
        if (complete) {
            hit = n * page_size;
            seen.hits_past_gaps += gap;
        }
    }
    return hit;
}

static void check_snapshot(const world *w)
{
    router fresh = {.config = &w->config};

    assert_int_equal(lks_engine_snapshot(w->engine, 0, router_apply, &fresh), w->router.number);
    assert_int_equal(fresh.count, w->router.count);
    for (int32_t i = 0; i < fresh.count; i++)
        assert_true(router_find(&w->router, fresh.hashes[i]) >= 0);
}

/* The model. */

static int32_t pages(const world *w, int32_t tokens)
{
    return LKS_CEIL_DIV(tokens, w->config.page_size);
}

static int32_t goal(const model_seq *s)
{
    const fake_answer *a = &s->answer;

    if (a->sampling->max_tokens == 0 && a->sampling->prompt_logprobs >= 0 && a->length > 1)
        return a->length - 1;
    return a->length + s->pending;
}

static int32_t left(const model_seq *s)
{
    const fake_answer *a = &s->answer;
    const int32_t output = a->length + s->pending - a->prompt_length;

    if (a->reason != LKS_REASON_NONE || (output > 0 && output == a->sampling->max_tokens))
        return 0;
    return goal(s) - s->computed;
}

static int32_t cached(const router *r, const model_seq *s)
{
    const bool scoring = s->next_score < s->answer.prompt_length;
    const int32_t next = scoring ? s->next_score : goal(s) - s->pending;

    return router_match(r, &s->answer, LKS_MIN(next - 1, s->answer.next_route));
}

static void model_add(world *w, uint64_t id, const int32_t *tokens, int32_t length,
                      int32_t prompt_length, const lks_sampling *sampling)
{
    model_seq *s = &w->seqs[id];

    *s = (model_seq){.live = true, .life = ++w->lives};
    s->next_score = sampling->prompt_logprobs >= 0 ? 1 : prompt_length;
    fake_answer_init(&s->answer, &w->config, tokens, length, prompt_length, sampling);
}

/* What a fork of `length` tokens starts with. */
static int32_t inherited(const world *w, const model_seq *parent, int32_t length)
{
    const int32_t computed = LKS_MIN(parent->computed, length - 1);

    for (int32_t g = 0; g < w->config.n_groups; g++)
        if (pages_behind(&w->config, g, computed) < pages_behind(&w->config, g, parent->slid_to))
            return 0;
    return computed;
}

static void model_fork(world *w, const lks_plan_fork *fork)
{
    const model_seq *parent = &w->seqs[fork->parent];
    const int32_t length = parent->answer.prompt_length + fork->n_output;
    lks_sampling sampling = *parent->answer.sampling;

    sampling.seed = fork->seed;
    sampling.choice = fork->choice;
    sampling.prompt_logprobs = -1;
    sampling.routes_start = LKS_MAX(sampling.routes_start, length - 1);
    model_add(w, fork->id, parent->answer.tokens, length, parent->answer.prompt_length, &sampling);
    w->seqs[fork->id].computed = w->seqs[fork->id].slid_to = inherited(w, parent, length);
    seen.late_forks += w->seqs[fork->id].computed < LKS_MIN(parent->computed, length - 1);
}

static model_run model_start(world *w, const router *before, const lks_plan_run *asked)
{
    model_seq *s = &w->seqs[asked->id];
    model_run run = {.id = asked->id, .life = s->life};

    if (left(s) == 0)
        return run;
    if (s->computed == 0) {
        s->computed = s->slid_to = cached(before, s);
        seen.hits += s->computed > 0;
        seen.resumed_scoring += s->next_score > 1 && s->next_score < s->answer.prompt_length;
    }
    if (!s->has_run)
        s->prefix_hit = s->computed;
    run.n_tokens = LKS_MIN(asked->n_tokens, left(s));
    run.end = s->computed += run.n_tokens;
    run.samples = s->answer.sampling->max_tokens > 0 && run.end == goal(s);
    s->pending += run.samples;
    s->next_score = LKS_MAX(s->next_score, LKS_MIN(run.end + 1, s->answer.prompt_length));
    s->has_slot = s->has_run = true;
    return run;
}

static void model_apply(world *w, const router *before, const lks_plan *plan, bool flies)
{
    for (size_t i = 0; i < plan->n_releases; i++) {
        fake_answer_free(&w->seqs[plan->releases[i]].answer);
        w->seqs[plan->releases[i]] = (model_seq){0};
    }
    for (size_t i = 0; i < plan->n_preempts; i++) {
        w->seqs[plan->preempts[i]].computed = w->seqs[plan->preempts[i]].slid_to = 0;
        w->seqs[plan->preempts[i]].has_slot = false;
    }
    for (const lks_plan_admit *a = plan->admits; a < plan->admits + plan->n_admits; a++)
        model_add(w, a->id, a->prompt, (int32_t)a->n_prompt, (int32_t)a->n_prompt, a->sampling);
    for (size_t i = 0; i < plan->n_forks; i++)
        model_fork(w, &plan->forks[i]);
    if (flies) {
        model_flight *flight = &w->flights[w->in_flight++];

        for (flight->n_runs = 0; flight->n_runs < plan->n_runs; flight->n_runs++)
            flight->runs[flight->n_runs] = model_start(w, before, &plan->runs[flight->n_runs]);
    }
}

/* The drafts that a round kept move the sequence on, and its run in the step behind. */
static void model_gain(world *w, model_run *run, int32_t gained)
{
    model_flight *behind = &w->flights[1];

    run->n_tokens += gained;
    run->end += gained;
    w->seqs[run->id].computed += w->seqs[run->id].has_slot ? gained : 0;
    for (size_t i = 0; w->in_flight > 1 && i < behind->n_runs; i++)
        behind->runs[i].end += behind->runs[i].life == run->life ? gained : 0;
    seen.gained += gained;
}

static void model_finish(world *w, model_run *run, const lks_result *result)
{
    model_seq *s = &w->seqs[run->id];

    assert_int_equal(result->id, run->id);
    if (s->life != run->life || s->answer.reason != LKS_REASON_NONE || run->n_tokens == 0) {
        assert_true(result->skipped && result->n_tokens == 0 && result->n_scores == 0);
        seen.dropped += s->life == run->life && run->n_tokens > 0;
    } else {
        fake_answer_take(&s->answer, result);
        assert_in_range(result->n_accepted, LKS_MAX(result->n_tokens - 1, 0),
                        LKS_MIN(result->n_tokens, result->n_drafts));
        model_gain(w, run, LKS_MAX(result->n_tokens - 1, 0));
        assert_int_equal(result->n_computed, run->n_tokens);
        assert_int_equal(result->computed, run->end);
        assert_int_equal(result->prefix_hit, s->prefix_hit);
        if (result->finish != LKS_REASON_NONE && s->has_slot)
            s->computed = run->end;
        if (s->has_slot)
            s->slid_to = LKS_MAX(s->slid_to, run->end - 1);
        seen.longer_than_cache += pages(w, run->end) * w->config.n_groups > w->config.n_pages;
        seen.nonfinite += result->finish == LKS_REASON_NONFINITE;
    }
    if (s->life == run->life)
        s->pending -= run->samples;
}

static void check_pages(const world *w, const model_seq *s, int32_t held)
{
    const int32_t n_groups = w->config.n_groups;

    for (int32_t g = 0; g < n_groups; g++)
        held += pages_behind(&w->config, g, s->slid_to);
    assert_in_range(held, n_groups * pages(w, s->computed),
                    n_groups * pages(w, s->computed + 2 * w->config.speculation.tokens));
}

static void check_state(const world *w)
{
    const lks_engine_load load = lks_engine_get_load(w->engine);
    const lks_engine_load twin = lks_engine_get_load(w->twin);
    int32_t live = 0, listed = 0, slots = 0, held = 0, own = 0;
    int64_t backlog = 0;
    lks_sequence_info info;

    for (const model_seq *s = w->seqs; s < w->seqs + N_IDS; s++)
        live += s->live;
    for (size_t cursor = 0; lks_engine_next_sequence(w->engine, &cursor, &info); listed++) {
        const model_seq *s = &w->seqs[info.id];

        assert_true(info.id < N_IDS && s->live);
        assert_int_equal(info.length, s->answer.length);
        assert_memory_equal(info.tokens, s->answer.tokens, (size_t)info.length * sizeof(int32_t));
        assert_int_equal(info.finish, s->answer.reason);
        assert_int_equal(info.has_slot, s->has_slot);
        assert_int_equal(info.computed, s->computed);
        assert_int_equal(info.left, left(s));
        if (info.finish == LKS_REASON_NONE)
            check_pages(w, s, info.n_pages);
        slots += s->has_slot;
        held += info.n_pages;
        own += lks_engine_own_pages(w->engine, info.id);
        backlog += left(s) - (left(s) > 0 && s->computed == 0 ? cached(&w->router, s) : 0);
    }
    assert_true(listed == live && load.sequences == live && load.used_slots == slots);
    assert_in_range(load.used_pages, own, held);
    assert_int_equal(load.cached_pages, w->router.count);
    assert_int_equal(lks_engine_backlog(w->engine), backlog);
    assert_true(load.available_pages == twin.available_pages && load.steps == twin.steps &&
                load.hit_tokens == twin.hit_tokens && load.preemptions == twin.preemptions);
}

/* The random scheduler. */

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
                   load.available_pages / w->config.n_groups};
    const int32_t first = fake_between(&w->random, 0, N_IDS - 1);
    bool vacated[N_IDS] = {false};

    d->plan = (lks_plan){d->releases, d->preempts, d->admits, d->forks, d->runs, .profile = false};
    for (uint64_t id = 0; id < N_IDS; id++) {
        const model_seq *s = &w->seqs[id];

        if (!s->live)
            continue;
        if (fake_one_in(&w->random, s->answer.reason != LKS_REASON_NONE ? 3 : 60))
            d->releases[d->plan.n_releases++] = id;
        else if (fake_one_in(&w->random, load.available_pages < 3 * w->config.n_groups ? 5 : 25))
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
    model_apply(w, &before, &d.plan, flies);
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
        model_apply(w, &w->router, &plan, false);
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
            check_snapshot(&w);
        check_state(&w);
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
    memset(&seen, 0, sizeof seen);
    for (uint64_t seed = 1; seed <= 100; seed++)
        play(seed, layout, (lks_speculation){0});
    assert_true(seen.hits > 100 && seen.copies > 100 && seen.resumed_scoring > 100);
    assert_true(seen.hits_past_gaps > 100 && seen.late_forks > 100 && seen.longer_than_cache > 100);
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_plans_match_the_model),
        cmocka_unit_test(random_plans_match_the_model_with_a_window),
        cmocka_unit_test(random_plans_match_the_model_with_cache_groups),
        cmocka_unit_test(random_plans_match_the_model_with_speculation),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
