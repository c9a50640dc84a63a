/* The built-in scheduler: continuous batching over the engine. It does no I/O. One thread only.
 *
 *     after a submit, a cancel or a report:
 *         while ((step = lks_scheduler_next(s)))  send it to the workers
 *     on rank 0's report:
 *         lks_scheduler_finish(s, done, err)
 *         while ((job = lks_scheduler_poll(s, &result)))  hand it to job->user
 *
 * docs/internals/scheduler.md describes the policy. */
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/scheduler/queue.h"

enum { LKS_MAX_CHOICES = 1024 /* a request's n */ };

typedef struct lks_scheduler lks_scheduler;

/* The engine is borrowed, has no sequences, and takes no other scheduler's steps meanwhile. */
lks_scheduler *lks_scheduler_create(lks_engine *engine);

/* Accepts NULL. Requests still open are dropped, and the engine is then fit only to destroy. */
void lks_scheduler_destroy(lks_scheduler *scheduler);

/* Opens a request, which has one share of the machine for all of its prompts. Keys share the
 * machine equally. Within a key, a lower priority runs first, and equals as they came. */
lks_open_request *lks_scheduler_open(lks_scheduler *scheduler, int32_t api_key, int64_t priority);

/* Checks a prompt (lks_sampling_check), copies it to the end of request->prompts, and queues its n
 * choices. Choice i samples with sampling->choice + i, and only choice 0 scores the prompt. With
 * an output prefix, n is 1. Jobs'
 * ids start at 1 and are never used again. A request's id is that of its first job. */
lks_status lks_scheduler_add(lks_scheduler *scheduler, lks_open_request *request,
                             const int32_t *tokens, size_t length, const lks_sampling *sampling,
                             int32_t n, lks_error *err);

/* Cancels what is left of a request, and frees it with its jobs. Every request needs this. */
void lks_scheduler_close(lks_scheduler *scheduler, lks_open_request *request);

/* A request that has not been closed, or NULL. */
lks_open_request *lks_scheduler_any_open(const lks_scheduler *scheduler);

/* Sets the limit for lks_scheduler_has_room, before the first request. */
void lks_scheduler_limit_queue(lks_scheduler *scheduler, size_t choices);

/* Whether a request of so many choices fits in the queue, or in its key's equal part of it. One
 * that is waiting counts for no more than its share. A key with none waiting always has room. */
bool lks_scheduler_has_room(const lks_scheduler *scheduler, int32_t api_key, size_t choices);

/* Ends one choice, at any time: no result follows, not even from the report being polled. Its
 * pages are released by the next lks_scheduler_next. Does nothing if the choice has ended. */
void lks_scheduler_cancel(lks_scheduler *scheduler, lks_job *job);

/* Plans a step and applies it to the engine. The message is valid until the next call. NULL if
 * LKS_MAX_IN_FLIGHT steps are in flight, or nothing can run until a report or a request comes. */
Lks__Wire__Step *lks_scheduler_next(lks_scheduler *scheduler);

/* Takes rank 0's report of the oldest step in flight; see lks_engine_finish. Poll until false
 * before freeing `done` or planning again. */
lks_status lks_scheduler_finish(lks_scheduler *scheduler, const Lks__Wire__StepDone *done,
                                lks_error *err);

/* The next result of the latest report, and whose it is; or NULL. It is never a skipped one. One
 * with a finish reason has ended its job. A prefill chunk's may hold no token and no score. */
lks_job *lks_scheduler_poll(lks_scheduler *scheduler, const lks_result **result);

/* Counts of choices. lks_engine_get_load has the pages, hits, steps and preemptions. */
typedef struct {
    size_t running, waiting;
} lks_scheduler_load;

lks_scheduler_load lks_scheduler_get_load(const lks_scheduler *scheduler);

/* lks_engine_backlog, and the uncached prompts of the requests that have not started. */
int64_t lks_scheduler_backlog(const lks_scheduler *scheduler);
