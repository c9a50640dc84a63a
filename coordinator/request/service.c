#include "coordinator/request/service.h"

#include <assert.h>

#include "base/clock.h"
#include "coordinator/request/sequence.h"

struct lks_service {
    lks_runtime *runtime;
    lks_scheduler *scheduler;  /* the `user` of each of its jobs is a lks_output */
    lks_delta_storage storage; /* of the delta being handled */
    lks_weights_name weights;  /* likewise */
    uint64_t n_sent, n_done;
    double sent_at[LKS_MAX_IN_FLIGHT]; /* a ring, for the steps in flight */
};

const char *lks_finish_error(lks_finish_reason reason)
{
    if (reason == LKS_REASON_NONFINITE)
        return LKS_NONFINITE_MESSAGE;
    if (reason == LKS_REASON_NO_TOKEN)
        return "no token could be sampled: the constraints on the output exclude each other, or "
               "its grammar has grown too complex to follow";
    if (reason == LKS_REASON_FAULT)
        return LKS_FAULT_MESSAGE;
    return NULL;
}

lks_service *lks_service_create(lks_runtime *runtime)
{
    lks_service *service = lks_alloc(1, sizeof *service);

    service->runtime = runtime;
    service->scheduler = lks_scheduler_create(runtime->engine);
    return service;
}

void lks_service_destroy(lks_service *service)
{
    if (!service)
        return;
    for (lks_open_request *request; (request = lks_scheduler_any_open(service->scheduler));)
        lks_service_cancel(service, request);
    lks_scheduler_destroy(service->scheduler);
    lks_buf_free(&service->storage.text);
    lks_parts_clear(&service->storage.parts);
    free(service);
}

static lks_status add_prompt(lks_service *service, lks_open_request *open,
                             const lks_request *request, lks_delta_handler *handler, void *context,
                             lks_error *err)
{
    const lks_model_files *model = service->runtime->model;

    assert(request->sampling.constraint || !lks_constraint_is_asked(&request->constraint));
    if (request->stops.count > 0 && !model->tokenizer)
        return lks_fail_field(
            err, "stop", LKS_EINVAL,
            "stop needs the tokenizer: use stop_token_ids under --skip-tokenizer-init");

    const lks_request_sequence seq =
        lks_request_to_sequence(request, lks_engine_get_config(service->runtime->engine));
    const lks_status rc = lks_scheduler_add(service->scheduler, open, seq.tokens, seq.length,
                                            &seq.sampling, request->n, err);

    free(seq.tokens);
    LKS_TRY(rc);

    lks_job_prompt *prompt = open->prompts.items[open->prompts.count - 1];

    for (int32_t choice = 0; choice < prompt->n; choice++) {
        lks_output *output = lks_output_create(model, request, choice, handler, context);

        output->prefix_stops = seq.stops;
        prompt->jobs[choice].user = output;
    }
    return LKS_OK;
}

lks_status lks_service_submit(lks_service *service, const lks_request *requests, size_t count,
                              lks_delta_handler *handler, void *context, lks_open_request **out,
                              lks_error *err)
{
    assert(count > 0);

    lks_open_request *open =
        lks_scheduler_open(service->scheduler, requests[0].api_key, requests[0].priority);

    for (size_t i = 0; i < count; i++) {
        if (add_prompt(service, open, &requests[i], handler, context, err) != LKS_OK) {
            lks_service_cancel(service, open);
            return err->status;
        }
    }
    if (out)
        *out = open;
    return LKS_OK;
}

void lks_service_limit_queue(lks_service *service, size_t choices)
{
    lks_scheduler_limit_queue(service->scheduler, choices);
}

bool lks_service_has_room(const lks_service *service, int32_t api_key, size_t choices)
{
    return lks_scheduler_has_room(service->scheduler, api_key, choices);
}

size_t lks_service_cancel(lks_service *service, lks_open_request *request)
{
    const size_t unfinished = request->n_open;

    for (size_t i = 0; i < request->prompts.count; i++) {
        const lks_job_prompt *prompt = request->prompts.items[i];

        for (int32_t choice = 0; choice < prompt->n; choice++)
            lks_output_destroy(prompt->jobs[choice].user);
    }
    lks_scheduler_close(service->scheduler, request);
    return unfinished;
}

static void deliver(lks_service *service, lks_job *job, const lks_result *result, double now)
{
    const double sent = service->sent_at[service->n_done % LKS_MAX_IN_FLIGHT];
    lks_output *output = job->user;
    lks_delta_handler *handler = output->handler;
    void *context = output->context;
    lks_delta delta;

    if (!lks_output_advance(output, result, sent, now, &service->storage, &delta))
        return;
    if (delta.finish != LKS_REASON_NONE)
        lks_scheduler_cancel(service->scheduler, job);
    delta.prompt = job->prompt->index;
    delta.choice = lks_job_choice(job);
    delta.weights = &service->weights;
    delta.route_bytes = lks_route_bytes(lks_engine_get_config(service->runtime->engine));
    delta.last = job->request->n_open == 0;
    if (delta.last)
        lks_service_cancel(service, job->request);
    handler(context, &delta);
}

static lks_job *find_open_job(const lks_open_request *request)
{
    lks_job *job = TAILQ_FIRST(&request->waiting);

    for (size_t i = 0; !job; i++) {
        lks_job_prompt *prompt = request->prompts.items[i];

        for (int32_t choice = 0; choice < prompt->n && !job; choice++)
            if (prompt->jobs[choice].state != LKS_JOB_ENDED)
                job = &prompt->jobs[choice];
    }
    return job;
}

void lks_service_abort_choice(lks_service *service, lks_open_request *request)
{
    lks_job *job = find_open_job(request);
    const lks_result result = {.finish = LKS_REASON_ABORT,
                               .prefix_hit = ((const lks_output *)job->user)->cached_tokens};

    service->weights = lks_name_weights(service->runtime);
    deliver(service, job, &result, lks_now());
}

static lks_status send_steps(lks_service *service, lks_error *err)
{
    const Lks__Wire__Step *step;

    while (!lks_runtime_is_held(service->runtime) &&
           (step = lks_scheduler_next(service->scheduler))) {
        LKS_TRY(lks_runtime_send(service->runtime, step, err));
        service->sent_at[service->n_sent++ % LKS_MAX_IN_FLIGHT] = lks_now();
    }
    return LKS_OK;
}

lks_status lks_service_pump(lks_service *service, int timeout_ms, bool *busy, lks_error *err)
{
    const Lks__Wire__StepDone *done;
    const lks_result *result;

    *busy = false;
    LKS_TRY(send_steps(service, err));
    LKS_TRY(lks_runtime_receive(service->runtime, -1, timeout_ms, &done, err));
    if (!done)
        return LKS_OK;
    *busy = true;
    LKS_TRY(lks_scheduler_finish(service->scheduler, done, err));

    const double now = lks_now();

    service->weights = lks_name_weights(service->runtime);
    for (lks_job *job; (job = lks_scheduler_poll(service->scheduler, &result));)
        deliver(service, job, result, now);
    service->n_done++;
    return send_steps(service, err);
}

lks_status lks_service_drain(lks_service *service, lks_error *err)
{
    bool busy;

    while (lks_scheduler_any_open(service->scheduler) ||
           lks_engine_get_load(service->runtime->engine).in_flight > 0) {
        if (service->runtime->lacks_weights) /* No step would ever run. */
            return lks_fail(err, LKS_ESTATE, "the workers no longer have the model's weights");
        LKS_TRY(lks_service_pump(service, LKS_WAIT_FOREVER, &busy, err));
    }
    return LKS_OK;
}

lks_scheduler_load lks_service_get_load(const lks_service *service)
{
    return lks_scheduler_get_load(service->scheduler);
}

int64_t lks_service_backlog(const lks_service *service)
{
    return lks_scheduler_backlog(service->scheduler);
}
