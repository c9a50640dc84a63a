#include "coordinator/request/service.h"

#include <sys/queue.h>

#include "base/clock.h"

struct lks_ticket {
    LIST_ENTRY(lks_ticket) link;
    lks_delta_handler *handler;
    void *context;
    uint64_t first_id;
    int32_t n, n_open;
    bool show_stop;
    double started;             /* 0 until its first update */
    lks_detokenizer *streams[]; /* [n]; all NULL without a tokenizer */
};

struct lks_service {
    lks_runtime *runtime;
    lks_scheduler *scheduler;
    LIST_HEAD(, lks_ticket) tickets;
    lks_buf text;
    uint64_t n_sent, n_done;
    double sent_at[LKS_MAX_IN_FLIGHT]; /* a ring, for the steps in flight */
};

const char *lks_finish_error(lks_finish_reason reason)
{
    if (reason == LKS_REASON_NONFINITE)
        return LKS_NONFINITE_MESSAGE;
    if (reason == LKS_REASON_FAULT)
        return LKS_FAULT_MESSAGE;
    return NULL;
}

lks_service *lks_service_create(lks_runtime *runtime)
{
    lks_service *service = lks_alloc(1, sizeof *service);

    service->runtime = runtime;
    service->scheduler = lks_scheduler_create(runtime->engine);
    LIST_INIT(&service->tickets);
    return service;
}

static void close_ticket(lks_ticket *ticket)
{
    LIST_REMOVE(ticket, link);
    for (int32_t i = 0; i < ticket->n; i++)
        lks_detokenizer_destroy(ticket->streams[i]);
    free(ticket);
}

void lks_service_destroy(lks_service *service)
{
    if (!service)
        return;
    for (lks_ticket *ticket = LIST_FIRST(&service->tickets), *next; ticket; ticket = next) {
        next = LIST_NEXT(ticket, link);
        close_ticket(ticket);
    }
    lks_scheduler_destroy(service->scheduler);
    lks_buf_free(&service->text);
    free(service);
}

static void open_streams(lks_ticket *ticket, const lks_tokenizer *tokenizer,
                         const lks_request *request)
{
    const lks_detokenizer_options options = {
        .prompt = request->prompt.items,
        .prompt_count = request->prompt.count,
        .stops = request->stops.items,
        .stop_count = request->stops.count,
        .min_tokens = (uint32_t)request->sampling.min_tokens,
        .include_stop_str_in_output = request->include_stop_str_in_output,
        .skip_special_tokens = request->skip_special_tokens,
    };

    for (int32_t i = 0; i < ticket->n; i++)
        ticket->streams[i] = lks_detokenizer_create(tokenizer, &options);
}

lks_status lks_service_submit(lks_service *service, const lks_request *request,
                              lks_delta_handler *handler, void *context, lks_ticket **out,
                              lks_error *err)
{
    const lks_tokenizer *tokenizer = service->runtime->model->tokenizer;

    if (request->stops.count > 0 && !tokenizer)
        return lks_fail_field(
            err, "stop", LKS_EINVAL,
            "stop needs the tokenizer: use stop_token_ids under --skip-tokenizer-init");

    lks_ticket *ticket = lks_alloc(1, sizeof *ticket + (size_t)request->n * sizeof(void *));
    const lks_submission submission = {.prompt = request->prompt.items,
                                       .n_prompt = request->prompt.count,
                                       .sampling = &request->sampling,
                                       .n = request->n,
                                       .priority = request->priority,
                                       .user = ticket,
                                       .api_key = request->api_key};
    const lks_status rc =
        lks_scheduler_submit(service->scheduler, &submission, &ticket->first_id, err);

    if (rc != LKS_OK) {
        free(ticket);
        return rc;
    }
    ticket->handler = handler;
    ticket->context = context;
    ticket->n = ticket->n_open = request->n;
    ticket->show_stop = request->include_stop_str_in_output;
    if (tokenizer)
        open_streams(ticket, tokenizer, request);
    LIST_INSERT_HEAD(&service->tickets, ticket, link);
    if (out)
        *out = ticket;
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

uint64_t lks_ticket_first_id(const lks_ticket *ticket)
{
    return ticket->first_id;
}

void lks_service_cancel(lks_service *service, lks_ticket *ticket)
{
    for (int32_t i = 0; i < ticket->n; i++)
        lks_scheduler_cancel(service->scheduler, ticket->first_id + (uint64_t)i);
    close_ticket(ticket);
}

/* Turns the delta's tokens into service->text, and cuts them at a stop string. */
static void decode(lks_service *service, const lks_ticket *ticket, lks_delta *delta)
{
    lks_detokenizer *stream = ticket->streams[delta->index];
    const bool hide_last = delta->finish == LKS_REASON_STOP && !ticket->show_stop;

    for (int32_t i = 0; i < delta->n_tokens - hide_last; i++) {
        delta->stop_string = lks_detokenizer_push(stream, delta->tokens[i].token, &service->text);
        if (delta->stop_string != LKS_NO_STOP) {
            delta->n_tokens = i + 1;
            delta->n_accepted = LKS_MIN(delta->n_accepted, delta->n_tokens);
            delta->finish = LKS_REASON_STOP;
            lks_scheduler_cancel(service->scheduler, ticket->first_id + (uint64_t)delta->index);
            break;
        }
    }
    if (delta->finish != LKS_REASON_NONE)
        lks_detokenizer_finish(stream, &service->text);
}

static void deliver(lks_service *service, const lks_update *update)
{
    const lks_result *result = update->result;
    lks_ticket *ticket = update->user;
    lks_delta_handler *handler = ticket->handler;
    void *context = ticket->context;
    lks_delta delta = {.index = update->index,
                       .tokens = result->tokens,
                       .n_tokens = result->n_tokens,
                       .n_drafts = result->n_drafts,
                       .n_accepted = result->n_accepted,
                       .scores = result->scores,
                       .n_scores = result->n_scores,
                       .cached_tokens = result->prefix_hit,
                       .finish = result->finish,
                       .stop_string = LKS_NO_STOP,
                       .stop_token = -1};

    if (ticket->started == 0)
        ticket->started = service->sent_at[service->n_done % LKS_MAX_IN_FLIGHT];
    delta.started = ticket->started;
    if (delta.n_tokens == 0 && delta.n_scores == 0 && delta.finish == LKS_REASON_NONE)
        return;
    lks_buf_truncate(&service->text, 0);
    if (ticket->streams[delta.index])
        decode(service, ticket, &delta);
    delta.text = service->text.data ? service->text.data : "";
    delta.text_size = service->text.size;
    if (delta.finish == LKS_REASON_STOP && delta.stop_string == LKS_NO_STOP &&
        !lks_model_files_is_eos(service->runtime->model, delta.tokens[delta.n_tokens - 1].token))
        delta.stop_token = delta.tokens[delta.n_tokens - 1].token;
    delta.last = delta.finish != LKS_REASON_NONE && --ticket->n_open == 0;
    if (delta.last)
        close_ticket(ticket);
    handler(context, &delta);
}

static lks_status send_steps(lks_service *service, lks_error *err)
{
    const Lks__Wire__Step *step;

    while ((step = lks_scheduler_next(service->scheduler))) {
        LKS_TRY(lks_runtime_send(service->runtime, step, err));
        service->sent_at[service->n_sent++ % LKS_MAX_IN_FLIGHT] = lks_now();
    }
    return LKS_OK;
}

lks_status lks_service_pump(lks_service *service, int timeout_ms, bool *busy, lks_error *err)
{
    const Lks__Wire__StepDone *done;
    lks_update update;

    *busy = false;
    LKS_TRY(send_steps(service, err));
    LKS_TRY(lks_runtime_receive(service->runtime, -1, timeout_ms, &done, err));
    if (!done)
        return LKS_OK;
    *busy = true;
    LKS_TRY(lks_scheduler_finish(service->scheduler, done, err));
    while (lks_scheduler_poll(service->scheduler, &update))
        deliver(service, &update);
    service->n_done++;
    return send_steps(service, err);
}

lks_status lks_service_drain(lks_service *service, lks_error *err)
{
    bool busy;

    while (!LIST_EMPTY(&service->tickets) ||
           lks_engine_get_load(service->runtime->engine).in_flight > 0)
        LKS_TRY(lks_service_pump(service, LKS_WAIT_FOREVER, &busy, err));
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
