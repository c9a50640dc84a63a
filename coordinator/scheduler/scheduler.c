/* The life of a request, from submission to its last update. */
#include "coordinator/scheduler/scheduler.h"

#include <assert.h>

#include "base/log.h"
#include "coordinator/scheduler/policy.h"

struct lks_scheduler {
    lks_engine *engine;
    lks_policy policy;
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

static void close_job(lks_job *job)
{
    lks_job_request *request = job->request;

    job->state = LKS_JOB_ENDED;
    if (--request->n_open > 0)
        return;
    free(request->prompt);
    free(request->sampling);
    free(request);
}

void lks_scheduler_destroy(lks_scheduler *scheduler)
{
    lks_job *job;

    if (!scheduler)
        return;
    for (size_t cursor = 0; (job = lks_id_map_next(&scheduler->policy.jobs, &cursor));)
        close_job(job);
    lks_policy_free(&scheduler->policy);
    free(scheduler->releases.items);
    free(scheduler);
}

lks_status lks_scheduler_submit(lks_scheduler *scheduler, const lks_submission *submission,
                                uint64_t *first_id, lks_error *err)
{
    const int32_t n = submission->n;
    lks_job_request *request;

    if (n < 1 || n > LKS_MAX_CHOICES)
        return lks_fail(err, LKS_EINVAL, "n must be from 1 to %d, not %d", LKS_MAX_CHOICES, n);
    LKS_TRY(lks_sampling_check(submission->sampling, submission->prompt, submission->n_prompt,
                               lks_engine_get_config(scheduler->engine), err));

    request = lks_alloc(1, sizeof *request + (size_t)n * sizeof(lks_job));
    request->user = submission->user;
    request->prompt = lks_memdup(submission->prompt, submission->n_prompt * sizeof(int32_t));
    request->prompt_length = (int32_t)submission->n_prompt;
    request->sampling = lks_sampling_copy(submission->sampling);
    request->n_open = n;
    *first_id = scheduler->last_id + 1;
    if (request->sampling->family == 0)
        request->sampling->family = *first_id;

    lks_job_call *call =
        lks_queue_call(&scheduler->policy.queue, submission->api_key, request->sampling->family,
                       submission->priority, lks_engine_get_load(scheduler->engine).steps);

    for (lks_job *job = request->jobs; job < request->jobs + n; job++) {
        *job = (lks_job){.id = ++scheduler->last_id, .request = request, .call = call};
        lks_id_map_add(&scheduler->policy.jobs, job->id, job);
        lks_queue_open(&scheduler->policy.queue, job);
    }
    return LKS_OK;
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

static void end_job(lks_scheduler *scheduler, lks_job *job)
{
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
    close_job(job);
}

void lks_scheduler_cancel(lks_scheduler *scheduler, uint64_t id)
{
    lks_job *job = lks_id_map_get(&scheduler->policy.jobs, id);

    if (job)
        end_job(scheduler, job);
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

bool lks_scheduler_poll(lks_scheduler *scheduler, lks_update *update)
{
    while (scheduler->n_polled < scheduler->n_results) {
        const lks_result *result = &scheduler->results[scheduler->n_polled++];
        lks_job *job = lks_id_map_get(&scheduler->policy.jobs, result->id);

        if (!job)
            continue;
        *update = (lks_update){.user = job->request->user,
                               .index = (int32_t)(job - job->request->jobs),
                               .result = result};
        job->confirmed = result->computed;
        if (result->finish != LKS_REASON_NONE)
            end_job(scheduler, job);
        return true;
    }
    return false;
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
        const lks_job_request *request = job->request;

        /* The other choices share the first one's prompt. */
        if (job->state != LKS_JOB_NEW || job != request->jobs)
            continue;
        tokens += request->prompt_length;
        if (request->sampling->prompt_logprobs < 0)
            tokens -= lks_engine_match_prefix(scheduler->engine, request->prompt,
                                              (size_t)request->prompt_length,
                                              request->sampling->cache_salt)
                          .tokens;
    }
    return tokens;
}
