/* The one request path of every front end: requests in, tokens and text out, through the built-in
 * scheduler. One thread only. Nothing blocks unless lks_service_pump is given a timeout.
 *
 * In an event loop, pump with a timeout of 0 when lks_runtime_fd is readable, after a submit or a
 * cancel, and again soon for as long as it sets *busy. Without a loop, use lks_service_drain. */
#pragma once

#include "coordinator/request/request.h"
#include "coordinator/runtime/runtime.h"
#include "coordinator/scheduler/scheduler.h"

#define LKS_NONFINITE_MESSAGE                                                                      \
    "no token could be sampled: the logits held a NaN or an infinity (with float16, try "          \
    "--dtype bfloat16)"
#define LKS_FAULT_MESSAGE                                                                          \
    "the workers failed each time that they ran this request, so it was given up"

/* What to tell the user of a choice that ended so; NULL unless that is an error. */
const char *lks_finish_error(lks_finish_reason reason);

typedef struct lks_service lks_service;

/* An open request. It is gone after its last delta, or once cancelled. */
typedef struct lks_ticket lks_ticket;

/* What one step added to one choice. All is borrowed for the call. */
typedef struct {
    int32_t index; /* of the choice */
    const lks_scored_token *tokens;
    int32_t n_tokens;
    int32_t n_drafts, n_accepted; /* as in lks_result, and cut with the tokens */
    const char *text;             /* valid UTF-8 and final; it may lag behind the tokens */
    size_t text_size;
    const lks_scored_token *scores; /* of the prompt, in order from position 1; choice 0 only */
    int32_t n_scores;
    int32_t cached_tokens; /* of the prompt */
    double started;        /* when the request's first step was sent, by lks_now */

    lks_finish_reason finish;
    int stop_string;    /* which of the request's ended it, or LKS_NO_STOP */
    int32_t stop_token; /* which of its stop_token_ids ended it, or -1 */
    bool last;          /* every choice has finished */
} lks_delta;

/* Called from lks_service_pump. May submit and cancel, but not pump or destroy. */
typedef void lks_delta_handler(void *context, const lks_delta *delta);

/* The runtime must outlive the service, and its engine be left to it. */
lks_service *lks_service_create(lks_runtime *runtime);

/* Accepts NULL. Open requests get no more deltas, and the runtime must then be reset or stopped. */
void lks_service_destroy(lks_service *service);

/* Queues a completed request, which is borrowed for the call. A refusal harms nothing else.
 * `ticket` may be NULL. */
lks_status lks_service_submit(lks_service *service, const lks_request *request,
                              lks_delta_handler *handler, void *context, lks_ticket **ticket,
                              lks_error *err);

/* See lks_scheduler_limit_queue and lks_scheduler_has_room. A submission does not ask. */
void lks_service_limit_queue(lks_service *service, size_t choices);
bool lks_service_has_room(const lks_service *service, int32_t api_key, size_t choices);

/* See lks_scheduler_submit. */
uint64_t lks_ticket_first_id(const lks_ticket *ticket);

/* No delta follows. */
void lks_service_cancel(lks_service *service, lks_ticket *ticket);

/* Keeps two steps in flight, and hands out the deltas of at most one step, for which it waits as
 * lks_channel_receive does. *busy: there was one, so there may be another. A failure is the
 * runtime's, and ends the service. */
lks_status lks_service_pump(lks_service *service, int timeout_ms, bool *busy, lks_error *err);

/* Pumps until no request is open and no step in flight, which leaves the engine empty. */
lks_status lks_service_drain(lks_service *service, lks_error *err);

/* Counts the choices that are running and waiting. */
lks_scheduler_load lks_service_get_load(const lks_service *service);

/* See lks_scheduler_backlog. */
int64_t lks_service_backlog(const lks_service *service);
