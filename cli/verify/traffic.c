#include "cli/verify/traffic.h"

#include <inttypes.h>
#include <string.h>

#include "cli/synthetic.h"

enum { LARGE_BATCH = 256, CROWD_TEXTS = 1000, SHORT_PROMPT = 32, LARGE_CHUNK = 157 };

static lks_engine_config uncached(const lks_trial *t)
{
    lks_engine_config config = t->runtime->capacity;

    config.prefix_caching = false;
    config.speculation = t->speculation;
    if (config.state_pages) /* The probes are short, and should use saved states all the same. */
        config.state_spacing = config.page_size;
    /* A GPU's graphs then have the draft model in every step, even with no drafts. */
    if (config.state_pages && t->runtime->launcher->cuda && !t->speculation.tokens)
        config.speculation.model = t->runtime->capacity.speculation.model;
    return config;
}

static lks_status begin(lks_trial *t, lks_engine_config config, lks_error *err)
{
    lks_service_destroy(t->service);
    t->service = NULL;
    LKS_TRY(lks_runtime_reset(t->runtime, &config, err));
    t->service = lks_service_create(t->runtime);
    return LKS_OK;
}

static void add_delta(void *context, const lks_delta *delta)
{
    lks_probe_tally *first = context, *tally = first + delta->prompt;
    lks_delta compared = *delta;

    compared.choice = 0;
    if (delta->choice != tally->choice)
        compared.n_tokens = 0;
    lks_answer_add(first->answer, &compared);
    tally->guesses.right += (uint64_t)delta->n_accepted;
    tally->guesses.wrong += delta->n_accepted < LKS_MIN(delta->n_drafts, delta->n_tokens);
}

/* Submits requests[count] together, as the probes from `first` on. */
static lks_status submit_together(lks_trial *t, int first, const lks_request *requests, int count,
                                  lks_error *err)
{
    lks_request *cut = lks_memdup(requests, (size_t)count * sizeof *requests);

    for (int i = first; i < first + count; i++) {
        if (t->answers.max_tokens)
            cut[i - first].sampling.max_tokens = t->answers.max_tokens;
        lks_answer_free(&t->answers.of[i]);
        lks_answer_init(&t->answers.of[i], 1);
        t->tallies[i].answer = &t->answers.of[i];
    }

    const lks_status rc = lks_service_submit(t->service, cut, (size_t)count, add_delta,
                                             &t->tallies[first], NULL, err);

    free(cut);
    return rc;
}

static lks_status submit(lks_trial *t, int i, const lks_request *request, lks_error *err)
{
    return submit_together(t, i, request, 1, err);
}

static bool leaves_out(lks_trial *t, int i)
{
    const bool too_long =
        t->longest_prompt && t->probes->requests[i].prompt.count > t->longest_prompt;

    t->answers.left_out |= (unsigned)too_long << i;
    return t->answers.left_out >> i & 1;
}

static int count_probes(const lks_trial *t)
{
    return t->probes->count - __builtin_popcount(t->answers.left_out);
}

static lks_status submit_all(lks_trial *t, lks_error *err)
{
    for (int i = 0; i < t->probes->count; i++)
        if (!leaves_out(t, i))
            LKS_TRY(submit(t, i, &t->probes->requests[i], err));
    return LKS_OK;
}

static lks_status run_all(lks_trial *t, lks_engine_config config, lks_error *err)
{
    LKS_TRY(begin(t, config, err));
    LKS_TRY(submit_all(t, err));
    return lks_service_drain(t->service, err);
}

static lks_engine_load load_of(const lks_trial *t)
{
    return lks_engine_get_load(t->runtime->engine);
}

lks_status lks_traffic_alone(lks_trial *t, lks_error *err)
{
    LKS_TRY(begin(t, uncached(t), err));
    for (int i = 0; i < t->probes->count; i++) {
        if (leaves_out(t, i))
            continue;
        LKS_TRY(submit(t, i, &t->probes->requests[i], err));
        LKS_TRY(lks_service_drain(t->service, err));
        if (t->answers.of[i].choices->finish != LKS_REASON_LENGTH)
            return lks_fail(err, LKS_EDEVICE, "request '%s': the logits held a NaN or an infinity",
                            t->probes->names[i]);
    }
    t->occurred = t->runtime->totals.most_runs == 1;
    lks_buf_printf(&t->evidence, "%d requests one by one", count_probes(t));
    if (!t->answers.left_out)
        lks_buf_printf(&t->evidence, ", of up to %d tokens", t->probes->context);
    return LKS_OK;
}

static void note_batch(lks_trial *t, size_t least)
{
    const lks_step_totals *totals = &t->runtime->totals;
    const lks_engine_config *capacity = &t->runtime->capacity;

    if (capacity->state_pages && least > (size_t)t->probes->count) /* States may not all fit. */
        least = LKS_MIN(least, (size_t)capacity->max_seqs * 3 / 4);
    t->occurred = totals->most_runs >= least;
    lks_buf_printf(&t->evidence, "up to %zu sequences and %zu tokens in a step", totals->most_runs,
                   totals->most_tokens);
}

lks_status lks_traffic_batched(lks_trial *t, lks_error *err)
{
    LKS_TRY(run_all(t, uncached(t), err));
    note_batch(t, (size_t)count_probes(t));
    return LKS_OK;
}

static void ignore_delta(void *context, const lks_delta *delta)
{
    (void)context;
    (void)delta;
}

static lks_request other_request(const lks_trial *t, int i, int32_t length, int32_t max_tokens)
{
    lks_request request = lks_synthetic_request(t->runtime->capacity.vocab,
                                                CROWD_TEXTS + (uint64_t)i, length, max_tokens);

    request.sampling.params.temperature = (float)(i % 2);
    return request;
}

/* Submits a request whose answer is not compared, and frees it. */
static lks_status submit_other(lks_trial *t, lks_request request, lks_error *err)
{
    const lks_status rc =
        lks_service_submit(t->service, &request, 1, ignore_delta, NULL, NULL, err);

    lks_request_free(&request);
    return rc;
}

/* Waits for one step's report, unless all have ended. */
static lks_status await_step(lks_trial *t, lks_error *err)
{
    const lks_scheduler_load load = lks_service_get_load(t->service);

    for (bool stepped = load.running + load.waiting == 0; !stepped;)
        LKS_TRY(lks_service_pump(t->service, LKS_WAIT_FOREVER, &stepped, err));
    return LKS_OK;
}

/* The crowd thins out step by step, so that the probes decode in batches of many sizes. */
static lks_status submit_bystander(lks_trial *t, int i, lks_error *err)
{
    int32_t max_tokens = 2;

    for (int left = LKS_CROWD / 2; left > i % (LKS_CROWD / 2) * 2; left = left * 2 / 3)
        max_tokens++;
    max_tokens = LKS_MIN(max_tokens, t->probes->max_tokens);
    return submit_other(t, other_request(t, i, 1 + i % LKS_CROWD_PROMPT, max_tokens), err);
}

lks_status lks_traffic_in_crowd(lks_trial *t, lks_error *err)
{
    LKS_TRY(begin(t, uncached(t), err));
    for (int i = 0; i < LKS_CROWD; i++) {
        if (i == LKS_CROWD / 2)
            LKS_TRY(submit_all(t, err));
        LKS_TRY(submit_bystander(t, i, err));
    }
    LKS_TRY(lks_service_drain(t->service, err));
    note_batch(t, LARGE_BATCH + 1);
    return LKS_OK;
}

static lks_status in_reverse(lks_trial *t, lks_error *err)
{
    LKS_TRY(begin(t, uncached(t), err));
    for (int i = t->probes->count - 1; i >= 0; i--) {
        LKS_TRY(submit(t, i, &t->probes->requests[i], err));
        LKS_TRY(await_step(t, err));
    }
    LKS_TRY(lks_service_drain(t->service, err));
    t->occurred = load_of(t).mixed_steps > 0;
    lks_buf_printf(&t->evidence,
                   "last first, one a step: %" PRIu64 " steps mixed prefill and decode",
                   load_of(t).mixed_steps);
    return LKS_OK;
}

static lks_status in_chunks(lks_trial *t, int32_t tokens, lks_error *err)
{
    lks_engine_config config = uncached(t);

    config.max_step_tokens = LKS_MIN(tokens, t->probes->context / 2);
    LKS_TRY(run_all(t, config, err));
    t->occurred = load_of(t).chunked_prefills > 0;
    lks_buf_printf(&t->evidence, "%zu tokens a step: prompts cut %" PRIu64 " times",
                   t->runtime->totals.most_tokens, load_of(t).chunked_prefills);
    return LKS_OK;
}

static lks_status in_large_chunks(lks_trial *t, lks_error *err)
{
    return in_chunks(t, LARGE_CHUNK, err);
}

static lks_status in_small_chunks(lks_trial *t, lks_error *err)
{
    return in_chunks(t, 23, err);
}

static lks_status submit_scoring(lks_trial *t, int i, lks_error *err)
{
    const lks_request *probe = &t->probes->requests[i];
    const lks_score_list *output = &t->baseline->of[i].choices->output;
    lks_request request = lks_synthetic_request(1, 0, 0, 0);

    for (size_t at = 0; at < probe->prompt.count; at++)
        LKS_PUSH(&request.prompt, probe->prompt.items[at]);
    for (size_t at = 0; at < output->scores.count; at++)
        LKS_PUSH(&request.prompt, output->scores.items[at].token);
    request.sampling.prompt_logprobs = LKS_MAX(probe->sampling.logprobs, 0);

    const lks_status rc = submit(t, i, &request, err);

    lks_request_free(&request);
    return rc;
}

static lks_status prefilled(lks_trial *t, lks_error *err)
{
    LKS_TRY(begin(t, uncached(t), err));
    t->answers.scored = true;
    for (int i = 0; i < t->probes->count; i++)
        LKS_TRY(submit_scoring(t, i, err));
    LKS_TRY(lks_service_drain(t->service, err));
    t->occurred = load_of(t).sampled_tokens == 0;
    lks_buf_printf(&t->evidence, "%d output tokens scored as prompts, %" PRIu64 " sampled",
                   t->probes->count * t->probes->max_tokens, load_of(t).sampled_tokens);
    return LKS_OK;
}

/* Odd probes are given all of the baseline's output as a prefix, and the others half. */
lks_status lks_traffic_rescored(lks_trial *t, lks_error *err)
{
    uint64_t given = 0;

    LKS_TRY(begin(t, uncached(t), err));
    for (int i = 0; i < t->probes->count; i++) {
        const lks_score_list *output = &t->baseline->of[i].choices->output;
        lks_request request = t->probes->requests[i];

        for (size_t at = 0; at < output->scores.count / (2 - i % 2); at++, given++)
            LKS_PUSH(&request.output_prefix, output->scores.items[at].token);

        const lks_status rc = submit(t, i, &request, err);

        free(request.output_prefix.items);
        LKS_TRY(rc);
    }
    LKS_TRY(lks_service_drain(t->service, err));
    t->occurred = given > 0 && given + load_of(t).sampled_tokens ==
                                   (uint64_t)t->probes->count * (uint64_t)t->probes->max_tokens;
    lks_buf_printf(&t->evidence,
                   "%" PRIu64 " output tokens given and scored, %" PRIu64 " sampled after them",
                   given, load_of(t).sampled_tokens);
    return LKS_OK;
}

static lks_status with_hits(lks_trial *t, int rounds, lks_error *err)
{
    lks_engine_config config = uncached(t);
    uint64_t before = 0;

    config.prefix_caching = true;
    LKS_TRY(begin(t, config, err));
    for (int round = 0; round < rounds; round++) {
        before = load_of(t).hit_tokens;
        LKS_TRY(submit_all(t, err));
        LKS_TRY(lks_service_drain(t->service, err));
    }
    t->occurred = load_of(t).hit_tokens > before;
    lks_buf_printf(&t->evidence, "%" PRIu64 " prompt tokens came from the cache",
                   load_of(t).hit_tokens - before);
    return LKS_OK;
}

/* A crowd decodes on from the pages of the longest probe, which a GPU then reads once for all. */
static lks_status among_rollouts(lks_trial *t, lks_error *err)
{
    const lks_token_list *longest = &t->probes->requests[0].prompt;
    lks_engine_config config = uncached(t);

    for (int i = 1; i < t->probes->count; i++) {
        if (t->probes->requests[i].prompt.count > longest->count)
            longest = &t->probes->requests[i].prompt;
    }

    const int32_t shared =
        ((int32_t)longest->count - LKS_CROWD_PROMPT) / config.page_size * config.page_size;
    config.prefix_caching = true;
    LKS_TRY(begin(t, config, err));
    LKS_TRY(submit_all(t, err));
    for (int i = 0; i < LKS_CROWD; i++) {
        lks_request rollout = other_request(t, i, shared + LKS_CROWD_PROMPT, t->probes->max_tokens);

        memcpy(rollout.prompt.items, longest->items, shared * sizeof *longest->items);
        LKS_TRY(submit_other(t, rollout, err));
    }
    LKS_TRY(lks_service_drain(t->service, err));
    note_batch(t, LKS_CROWD / 2);
    lks_buf_printf(&t->evidence, ", sharing %d", shared);
    return LKS_OK;
}

static lks_status sharing_prefixes(lks_trial *t, lks_error *err)
{
    return with_hits(t, 1, err);
}

static lks_status repeated(lks_trial *t, lks_error *err)
{
    return with_hits(t, 2, err);
}

/* Each probe is the second of two choices, which is forked from the first at the prompt's end. */
static lks_status forked(lks_trial *t, lks_error *err)
{
    LKS_TRY(begin(t, uncached(t), err));
    for (int i = 0; i < t->probes->count; i++) {
        lks_request request = t->probes->requests[i];

        request.n = 2;
        request.sampling.choice--;
        t->tallies[i].choice = 1;
        LKS_TRY(submit(t, i, &request, err));
    }
    LKS_TRY(lks_service_drain(t->service, err));
    t->occurred = load_of(t).forks > 0 && load_of(t).state_copies == load_of(t).forks;
    lks_buf_printf(&t->evidence, "%" PRIu64 " choices copied another's recurrent state",
                   load_of(t).state_copies);
    return LKS_OK;
}

lks_status lks_traffic_chunks_and_hits(lks_trial *t, lks_error *err)
{
    lks_engine_config config = uncached(t);

    config.prefix_caching = true;
    config.max_step_tokens = LKS_MIN(LARGE_CHUNK, t->probes->context / 2);
    LKS_TRY(run_all(t, config, err));

    const lks_engine_load load = load_of(t);

    t->occurred = load.chunked_prefills > 0 && load.hit_tokens > 0 && load.mixed_steps > 0;
    lks_buf_printf(&t->evidence, "prompts cut %" PRIu64 " times, %" PRIu64 " tokens from the cache",
                   load.chunked_prefills, load.hit_tokens);
    return LKS_OK;
}

/* A rival's prompt fills one page, and its second step needs another. Rivals come first, so they
 * are served first, and there is one more of them than the prompts leave pages free. The second
 * step is planned before any report can end a probe or move a window, so a probe must give way. */
static lks_status run_with_rivals(lks_trial *t, lks_engine_config *config, lks_error *err)
{
    const int32_t page = config->page_size;
    const int32_t rivals = lks_whole_pages(config, config->n_pages) -
                           count_probes(t) * config->state_pages -
                           lks_probes_pages(t->probes, t->longest_prompt, 0, page) + 1;

    config->n_pages += rivals * (config->n_groups + config->state_pages);
    LKS_TRY(begin(t, *config, err));
    for (int32_t i = 0; i < rivals; i++)
        LKS_TRY(submit_other(t, other_request(t, i, page, 2), err));
    LKS_TRY(submit_all(t, err));
    return lks_service_drain(t->service, err);
}

/* 0 if every cache group has full attention. */
static int32_t narrowest_window(const lks_engine_config *config)
{
    int32_t narrowest = 0;

    for (int32_t g = 0; g < config->n_groups; g++)
        if (config->windows[g] && (!narrowest || config->windows[g] < narrowest))
            narrowest = config->windows[g];
    return narrowest;
}

/* With room for half of each output, all start and not all can finish. A probe that outgrows a
 * sliding window would make room for the others, so it is left out. */
lks_status lks_traffic_preempted(lks_trial *t, lks_error *err)
{
    const int32_t window = narrowest_window(&t->runtime->capacity),
                  max_tokens = t->probes->max_tokens;
    const size_t within = (size_t)LKS_MAX(window - max_tokens, SHORT_PROMPT);
    const bool limited = window && (!t->longest_prompt || within < t->longest_prompt);
    lks_engine_config config = uncached(t);

    if (limited)
        t->longest_prompt = within;
    config.n_pages = config.n_groups * lks_probes_pages(t->probes, t->longest_prompt,
                                                        (max_tokens - 1) / 2, config.page_size);
    for (int i = 0; i < t->probes->count; i++)
        config.n_pages += leaves_out(t, i) ? 0 : config.state_pages;
    config.max_model_len = LKS_MIN(config.max_model_len, lks_cache_room(&config));
    LKS_TRY(run_all(t, config, err));
    /* Large pages, a short window or lucky drafts can let them all finish. */
    if (load_of(t).preemptions == 0)
        LKS_TRY(run_with_rivals(t, &config, err));
    t->occurred = load_of(t).preemptions > 0;
    lks_buf_printf(&t->evidence, "a cache of %d pages: %" PRIu64 " preempted and recomputed",
                   lks_whole_pages(&config, config.n_pages), load_of(t).preemptions);
    if (limited && t->answers.left_out)
        lks_buf_puts(&t->evidence, ", within the window");
    return LKS_OK;
}

/* The probes are one request, which holds every slot. Short requests take slots from it by their
 * own share, by their key's and by their priority, and the probes go on from the prefix cache. */
lks_status lks_traffic_displaced(lks_trial *t, lks_error *err)
{
    lks_engine_config config = uncached(t);

    config.prefix_caching = true;
    config.max_seqs = t->probes->count / 2;
    LKS_TRY(begin(t, config, err));
    LKS_TRY(submit_together(t, 0, t->probes->requests, t->probes->count, err));
    for (int i = 0; i < t->probes->max_tokens / 2; i++) {
        lks_request other = other_request(t, i, 2, 1);

        other.api_key = i % 3 == 1;
        other.priority = -(i % 3 == 2);
        LKS_TRY(submit_other(t, other, err));
        for (int steps = 0; steps < 3; steps++)
            LKS_TRY(await_step(t, err));
    }
    LKS_TRY(lks_service_drain(t->service, err));
    t->occurred = load_of(t).preemptions > 0;
    lks_buf_printf(&t->evidence, "%d slots: %" PRIu64 " taken back for other requests",
                   config.max_seqs, load_of(t).preemptions);
    return LKS_OK;
}

lks_status lks_traffic_start(lks_trial *t, lks_error *err)
{
    lks_engine_config config = t->runtime->capacity;
    bool stepped;

    config.speculation = t->speculation;
    config.max_step_tokens = LKS_MIN(config.max_step_tokens, t->probes->context / 2);
    LKS_TRY(begin(t, config, err));
    LKS_TRY(submit_all(t, err));
    while (load_of(t).sampled_tokens < (uint64_t)t->probes->count)
        LKS_TRY(lks_service_pump(t->service, LKS_WAIT_FOREVER, &stepped, err));
    return LKS_OK;
}

lks_status lks_traffic_recovered(lks_trial *t, lks_error *err)
{
    LKS_TRY(lks_traffic_start(t, err));

    const lks_engine_load lost = load_of(t);
    const uint32_t pid = t->runtime->ranks[0].pid;

    LKS_TRY(lks_runtime_restart(t->runtime, err));
    LKS_TRY(lks_service_drain(t->service, err));
    t->occurred = lost.in_flight > 0 && t->runtime->ranks[0].pid != pid;
    lks_buf_printf(&t->evidence, "workers killed with %d steps in flight and %d pages held",
                   lost.in_flight, lks_whole_pages_up(&t->runtime->capacity, lost.used_pages));
    return LKS_OK;
}

const lks_traffic lks_traffics[] = {
    {"batched", lks_traffic_batched, false},
    {"in a crowd", lks_traffic_in_crowd, false},
    {"arrival order", in_reverse, false},
    {"chunked prefill", in_large_chunks, false},
    {"small chunks", in_small_chunks, true},
    {"prefill for decode", prefilled, false},
    {"rescored", lks_traffic_rescored, false}, /* and resumed */
    {"shared prefixes", sharing_prefixes, false},
    {"repeated prompts", repeated, true},
    {"among rollouts", among_rollouts, true},
    {"preemption", lks_traffic_preempted, false},
    {"fair shares", lks_traffic_displaced, true},
    {"recovery", lks_traffic_recovered, true},
    {NULL, NULL, false},
};

const lks_traffic lks_state_traffics[] = {
    {"forks", forked, false},
    {NULL, NULL, false},
};

const lks_traffic lks_state_traffics_on_ranks[] = {
    {"hits", lks_traffic_chunks_and_hits, false},
    {"forks", forked, false},
    {"preemption", lks_traffic_preempted, false},
    {NULL, NULL, false},
};

void lks_trial_free(lks_trial *t)
{
    lks_service_destroy(t->service);
    lks_answers_free(&t->answers);
    lks_buf_free(&t->evidence);
}
