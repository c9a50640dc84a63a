/* The life of a request, from its opening to its last result. */
#include "coordinator/scheduler/scheduler.h"

#include <assert.h>

#include "base/log.h"
#include "coordinator/scheduler/policy.h"

struct lks_scheduler {
    lks_engine *engine;
    lks_policy policy;
    LIST_HEAD(, lks_open_request) requests;
    uint64_t last_id;
    LKS_VEC(uint64_t) releases; /* ended jobs that the engine still knows */
    const lks_result *results;  /* of the latest report */
    size_t n_results, n_polled;
};

lks_scheduler *lks_scheduler_create(lks_engine *engine)
{
    lks_scheduler *scheduler = lks_alloc(1, sizeof *scheduler);

    scheduler->engine = engine;
    lks_policy_init(&scheduler->policy, engine);
    return scheduler;
}

void lks_scheduler_destroy(lks_scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (lks_open_request *request = LIST_FIRST(&scheduler->requests), *next; request;
         request = next) {
        next = LIST_NEXT(request, all);
        lks_scheduler_close(scheduler, request);
    }
    lks_policy_free(&scheduler->policy);
    free(scheduler->releases.items);
    free(scheduler);
}

lks_open_request *lks_scheduler_open(lks_scheduler *scheduler, int32_t api_key, int64_t priority)
{
    lks_open_request *request = lks_alloc(1, sizeof *request);

    request->api_key = api_key;
    request->standing.priority = priority;
    request->idle_since = lks_engine_get_load(scheduler->engine).steps;
    LIST_INSERT_HEAD(&scheduler->requests, request, all);
    return request;
}

lks_status lks_scheduler_add(lks_scheduler *scheduler, lks_open_request *request,
                             const int32_t *tokens, size_t length, const lks_sampling *sampling,
                             int32_t n, lks_error *err)
{
    if (n < 1 || n > LKS_MAX_CHOICES)
        return lks_fail(err, LKS_EINVAL, "n must be from 1 to %d, not %d", LKS_MAX_CHOICES, n);
    assert(n == 1 || sampling->output_prefix == 0);
    LKS_TRY(lks_sampling_check(sampling, tokens, length, lks_engine_get_config(scheduler->engine),
                               err));

    lks_job_prompt *prompt = lks_alloc(1, sizeof *prompt + (size_t)n * sizeof(lks_job));

    if (request->prompts.count == 0)
        request->standing.arrival = scheduler->last_id + 1;
    prompt->index = (int32_t)request->prompts.count;
    prompt->tokens = lks_memdup(tokens, length * sizeof *tokens);
    prompt->length = (int32_t)length;
    prompt->sampling = lks_sampling_copy(sampling);
    prompt->sampling->request_id = request->standing.arrival;
    prompt->n = n;
    LKS_PUSH(&request->prompts, prompt);
    for (lks_job *job = prompt->jobs; job < prompt->jobs + n; job++) {
        *job = (lks_job){.id = ++scheduler->last_id, .prompt = prompt, .request = request};
        lks_id_map_add(&scheduler->policy.jobs, job->id, job);
        lks_queue_open(&scheduler->policy.queue, job);
    }
    return LKS_OK;
}

void lks_scheduler_close(lks_scheduler *scheduler, lks_open_request *request)
{
    for (size_t i = 0; i < request->prompts.count; i++) {
        lks_job_prompt *prompt = request->prompts.items[i];

        for (int32_t choice = 0; choice < prompt->n; choice++)
            lks_scheduler_cancel(scheduler, &prompt->jobs[choice]);
        free(prompt->tokens);
        lks_sampling_destroy(prompt->sampling);
        free(prompt);
    }
    LIST_REMOVE(request, all);
    free(request->prompts.items);
    free(request);
}

lks_open_request *lks_scheduler_any_open(const lks_scheduler *scheduler)
{
    return LIST_FIRST(&scheduler->requests);
}

void lks_scheduler_limit_queue(lks_scheduler *scheduler, size_t choices)
{
    assert(scheduler->policy.queue.n_waiting == 0);
    scheduler->policy.queue.limit = choices;
}

bool lks_scheduler_has_room(const lks_scheduler *scheduler, int32_t api_key, size_t choices)
{
    return lks_queue_has_room(&scheduler->policy.queue, api_key, choices);
}

void lks_scheduler_cancel(lks_scheduler *scheduler, lks_job *job)
{
    if (job->state == LKS_JOB_ENDED)
        return;
    if (job->state == LKS_JOB_RUNNING) {
        lks_job_list_remove(&scheduler->policy.running, job);
        lks_shares_unseat(&scheduler->policy.shares, job);
    } else {
        lks_queue_take(&scheduler->policy.queue, job);
    }
    lks_queue_close(&scheduler->policy.queue, job);
    if (job->state != LKS_JOB_NEW)
        LKS_PUSH(&scheduler->releases, job->id);
    lks_id_map_remove(&scheduler->policy.jobs, job->id);
    job->state = LKS_JOB_ENDED;
}

static Lks__Wire__Step *apply(lks_scheduler *scheduler, const lks_plan *plan)
{
    Lks__Wire__Step *step;
    lks_error err;

    if (lks_engine_step(scheduler->engine, plan, &step, &err) != LKS_OK) {
        lks_log(LKS_LOG_ERROR, "bug: the engine refused the scheduler's plan: %s", err.message);
        abort();
    }
    return step;
}

Lks__Wire__Step *lks_scheduler_next(lks_scheduler *scheduler)
{
    lks_plan plan = {.releases = scheduler->releases.items,
                     .n_releases = scheduler->releases.count};

    assert(scheduler->n_polled == scheduler->n_results);
    /* Releases go first and alone, so that the policy sees exactly what they leave. */
    apply(scheduler, &plan);
    scheduler->releases.count = 0;
    if (lks_engine_get_load(scheduler->engine).in_flight == LKS_MAX_IN_FLIGHT)
        return NULL;
    plan = lks_policy_plan(&scheduler->policy);
    return apply(scheduler, &plan);
}

lks_status lks_scheduler_finish(lks_scheduler *scheduler, const Lks__Wire__StepDone *done,
                                lks_error *err)
{
    assert(scheduler->n_polled == scheduler->n_results);
    scheduler->n_polled = 0;
    return lks_engine_finish(scheduler->engine, done, &scheduler->results, &scheduler->n_results,
                             err);
}

lks_job *lks_scheduler_poll(lks_scheduler *scheduler, const lks_result **result)
{
    while (scheduler->n_polled < scheduler->n_results) {
        *result = &scheduler->results[scheduler->n_polled++];

        lks_job *job = lks_id_map_get(&scheduler->policy.jobs, (*result)->id);

        if (!job)
            continue;
        job->confirmed = (*result)->computed;
        if ((*result)->finish != LKS_REASON_NONE)
            lks_scheduler_cancel(scheduler, job);
        return job;
    }
    return NULL;
}

lks_scheduler_load lks_scheduler_get_load(const lks_scheduler *scheduler)
{
    return (lks_scheduler_load){scheduler->policy.running.count, scheduler->policy.queue.n_waiting};
}

int64_t lks_scheduler_backlog(const lks_scheduler *scheduler)
{
    int64_t tokens = lks_engine_backlog(scheduler->engine);
    const lks_job *job;

    for (size_t cursor = 0; (job = lks_id_map_next(&scheduler->policy.jobs, &cursor));) {
        const lks_job_prompt *prompt = job->prompt;

        /* The other choices share the first one's prompt. */
        if (job->state != LKS_JOB_NEW || job != prompt->jobs)
            continue;

        const size_t unscored = (size_t)lks_first_scored(prompt->sampling, prompt->length);

        tokens += prompt->length - lks_engine_match_prefix(scheduler->engine, prompt->tokens,
                                                           unscored, prompt->sampling->cache_salt)
                                       .tokens;
    }
    return tokens;
}
