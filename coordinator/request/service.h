/* The one request path of every front end: requests in, tokens and text out, through the built-in
 * scheduler. One thread only. Nothing blocks unless lks_service_pump is given a timeout.
 *
 * In an event loop, pump with a timeout of 0 when lks_runtime_fd is readable, after a submit or a
 * cancel, and again soon for as long as it sets *busy. Without a loop, use lks_service_drain. */
#pragma once

#include "coordinator/request/output.h"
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

/* The runtime must outlive the service, and its engine be left to it. */
lks_service *lks_service_create(lks_runtime *runtime);

/* Accepts NULL. Open requests get no more deltas, and the runtime must then be reset or stopped. */
void lks_service_destroy(lks_service *service);

/* Queues what one client sent at once: completed requests, one for each prompt, which are borrowed
 * for the call. They run as one open request, under the first's key and priority. A refusal queues
 * none of them, and harms nothing else. *out is gone after the last delta, or once cancelled. `out`
 * may be NULL. */
lks_status lks_service_submit(lks_service *service, const lks_request *requests, size_t count,
                              lks_delta_handler *handler, void *context, lks_open_request **out,
                              lks_error *err);

/* See lks_scheduler_limit_queue and lks_scheduler_has_room. A submission does not ask. */
void lks_service_limit_queue(lks_service *service, size_t choices);
bool lks_service_has_room(const lks_service *service, int32_t api_key, size_t choices);

/* No delta follows. Returns how many choices had not finished. */
size_t lks_service_cancel(lks_service *service, lks_open_request *request);

/* Ends one more of a request's choices, with a last delta of LKS_REASON_ABORT. Not from a handler.
 */
void lks_service_abort_choice(lks_service *service, lks_open_request *request);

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
