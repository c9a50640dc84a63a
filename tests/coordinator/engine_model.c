#include "tests/coordinator/engine_model.h"

#include "tests/unit.h"

model_cases seen;

static int32_t goal(const model_seq *s)
{
    const fake_answer *a = &s->answer;

    if (a->sampling->max_tokens == 0 && a->sampling->prompt_logprobs >= 0 && a->length > 1)
        return a->length - 1;
    return a->length + s->pending;
}

int32_t left(const model_seq *s)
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

int32_t inherited(const world *w, const model_seq *parent, int32_t length)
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
    w->seqs[fork->id].shared = w->seqs[fork->id].computed;
    w->seqs[fork->id].copies = parent->has_slot && parent->computed < length &&
                               parent->answer.reason != LKS_REASON_NONFINITE;
    seen.late_forks += w->seqs[fork->id].computed < LKS_MIN(parent->computed, length - 1);
}

/* Only the engine knows which states it has saved for forks, so its message says where one starts.
 * That is never before what the prefix cache has. */
static int32_t fork_start(const world *w, const router *before, const Lks__Wire__Step *step,
                          uint64_t id)
{
    const model_seq *s = &w->seqs[id];
    lks_sequence_info info;
    size_t i = 0;

    assert_true(lks_engine_sequence(w->engine, id, &info));
    while (step->admits[i]->tokens != info.tokens)
        assert_true(++i < step->n_admits);

    const int32_t start = (int32_t)step->admits[i]->computed;

    assert_in_range(start, s->copies ? s->computed : router_match(before, &s->answer, s->computed),
                    s->computed);
    seen.forks_from_parents += s->copies;
    seen.forks_from_saved += !s->copies && start == s->computed;
    seen.forks_set_back += start < s->computed;
    return start;
}

static model_run model_start(world *w, const router *before, const Lks__Wire__Step *step,
                             const lks_plan_run *asked)
{
    model_seq *s = &w->seqs[asked->id];
    model_run run = {.id = asked->id, .life = s->life};

    if (left(s) == 0)
        return run;
    if (s->computed == 0) {
        s->computed = s->slid_to = cached(before, s);
        seen.hits += s->computed > 0;
        seen.resumed_scoring += s->next_score > 1 && s->next_score < s->answer.prompt_length;
    } else if (w->config.state_pages && !s->has_slot) {
        s->computed = fork_start(w, before, step, asked->id);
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

void model_apply(world *w, const router *before, const lks_plan *plan, const Lks__Wire__Step *step)
{
    for (size_t i = 0; i < plan->n_releases; i++) {
        fake_answer_free(&w->seqs[plan->releases[i]].answer);
        w->seqs[plan->releases[i]] = (model_seq){0};
    }
    for (size_t i = 0; i < plan->n_preempts; i++) {
        w->seqs[plan->preempts[i]].computed = w->seqs[plan->preempts[i]].slid_to = 0;
        w->seqs[plan->preempts[i]].shared = 0;
        w->seqs[plan->preempts[i]].has_slot = false;
    }
    for (const lks_plan_admit *a = plan->admits; a < plan->admits + plan->n_admits; a++)
        model_add(w, a->id, a->prompt, (int32_t)a->n_prompt, (int32_t)a->n_prompt, a->sampling);
    for (size_t i = 0; i < plan->n_forks; i++)
        model_fork(w, &plan->forks[i]);
    if (step) {
        model_flight *flight = &w->flights[w->in_flight++];

        for (flight->n_runs = 0; flight->n_runs < plan->n_runs; flight->n_runs++)
            flight->runs[flight->n_runs] =
                model_start(w, before, step, &plan->runs[flight->n_runs]);
    }
    for (size_t i = 0; i < plan->n_forks; i++)
        w->seqs[plan->forks[i].id].copies = false;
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

void model_finish(world *w, model_run *run, const lks_result *result)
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
    const int32_t n_groups = w->config.n_groups, end = LKS_MAX(s->computed, s->shared);

    for (int32_t g = 0; g < n_groups; g++)
        held += pages_behind(&w->config, g, s->slid_to);
    assert_in_range(held, n_groups * pages(w, end),
                    n_groups * pages(w, end + 2 * w->config.speculation.tokens));
}

void model_check(const world *w)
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
    assert_in_range(load.used_pages - lks_reserved_pages(&w->config, slots), own,
                    held + slots * lks_charged_state_pages(&w->config));
    assert_int_equal(load.cached_states, w->router.n_states);
    assert_int_equal(load.cached_pages, w->router.count);
    assert_int_equal(lks_engine_backlog(w->engine), backlog);
    assert_true(load.available_pages == twin.available_pages && load.steps == twin.steps &&
                load.hit_tokens == twin.hit_tokens && load.preemptions == twin.preemptions);
}
