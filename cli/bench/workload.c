#include "cli/bench/workload.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/progress.h"
#include "cli/bench/rest.h"
#include "cli/synthetic.h"
#include "coordinator/request/service.h"

typedef struct {
    lks_progress progress;
    const lks_runtime *runtime;
    lks_workload_timing *timing;
    uint64_t finished;
    bool failed;
} tally;

/* One request. */
typedef struct {
    tally *all;
    bool answered;
    double time; /* of its latest token, or of its submission */
    uint64_t step;
} stream;

static void note_token(stream *s)
{
    lks_workload_timing *timing = s->all->timing;
    lks_wait *longest = s->answered ? &timing->longest_gap : &timing->longest_wait;
    const uint64_t step = s->all->runtime->totals.steps;
    const double now = lks_now();

    longest->seconds = LKS_MAX(longest->seconds, now - s->time);
    longest->steps = LKS_MAX(longest->steps, step - s->step);
    *s = (stream){s->all, true, now, step};
}

static void note_pages(void *context, const Lks__Wire__StepDone *done)
{
    const tally *t = context;
    const int32_t used = lks_engine_get_load(t->runtime->engine).used_pages;

    (void)done;
    t->timing->peak_pages = LKS_MAX(t->timing->peak_pages, used);
}

static void count_delta(void *context, const lks_delta *delta)
{
    stream *s = context;
    tally *t = s->all;

    if (delta->n_tokens > 0)
        note_token(s);
    t->timing->output_tokens += (uint64_t)delta->n_tokens;
    t->timing->scored_tokens += (uint64_t)delta->n_scores;
    lks_acceptance_add(&t->timing->acceptance, delta->n_drafts, delta->n_accepted, delta->n_tokens);
    t->failed |= delta->finish == LKS_REASON_NONFINITE;
    if (delta->last)
        lks_progress_update(&t->progress, ++t->finished);
}

static lks_status submit_all(lks_service *service, int32_t vocab, const lks_workload *workload,
                             tally *t, stream *streams, lks_error *err)
{
    for (size_t i = 0; i < workload->count; i++) {
        const lks_lengths *lengths = &workload->items[i];
        lks_request request =
            lks_synthetic_request(vocab, i, lengths->prompt_tokens, lengths->output_tokens);

        request.sampling.prompt_logprobs = lengths->prompt_logprobs;
        streams[i] = (stream){.all = t, .time = lks_now()};
        t->timing->prompt_tokens += (uint64_t)lengths->prompt_tokens;

        const lks_status rc =
            lks_service_submit(service, &request, 1, count_delta, &streams[i], NULL, err);

        lks_request_free(&request);
        if (rc != LKS_OK)
            return lks_error_wrap(err, "line %" PRIu64 " of the workload", lengths->line);
    }
    return LKS_OK;
}

lks_status lks_workload_time(lks_runtime *rt, const lks_workload *workload,
                             lks_workload_timing *out, lks_error *err)
{
    LKS_TRY(lks_runtime_reset(rt, &rt->capacity, err));
    if (rt->launcher->cuda)
        lks_rest_gpu();

    const double start = lks_now(), cpu_start = lks_cpu_seconds();
    lks_service *service = lks_service_create(rt);
    stream *streams = lks_alloc(workload->count, sizeof *streams);
    tally t = {.runtime = rt, .timing = out};

    *out = (lks_workload_timing){0};
    rt->observer = note_pages;
    rt->observer_context = &t;

    lks_status rc = submit_all(service, rt->capacity.vocab, workload, &t, streams, err);

    lks_progress_start(&t.progress, "workload", "requests", 0, workload->count);
    if (rc == LKS_OK)
        rc = lks_service_drain(service, err);
    out->seconds = lks_now() - start;
    out->cpu_seconds = lks_cpu_seconds() - cpu_start;
    out->device_seconds = rt->totals.device_seconds;
    out->steps = rt->totals.steps;
    out->preemptions = lks_engine_get_load(rt->engine).preemptions;
    rt->observer = NULL;
    rt->observer_context = NULL;
    lks_progress_clear(&t.progress);
    lks_service_destroy(service);
    free(streams);
    if (rc == LKS_OK && t.failed)
        return lks_fail(err, LKS_EDEVICE, "the logits held a NaN or an infinity");
    return rc;
}
