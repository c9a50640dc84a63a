/* The built-in scheduler: continuous batching over the engine. It does no I/O. One thread only.
 *
 *     after a submit, a cancel or a report:
 *         while ((step = lks_scheduler_next(s)))  send it to the workers
 *     on rank 0's report:
 *         lks_scheduler_finish(s, done, err)
 *         while (lks_scheduler_poll(s, &update))  hand it to its request
 *
 * docs/architecture.md describes the policy. */
#pragma once

#include "coordinator/engine/engine.h"

enum { LKS_MAX_CHOICES = 1024 /* a request's n */ };

typedef struct lks_scheduler lks_scheduler;

/* The engine is borrowed, has no sequences, and takes no other scheduler's steps meanwhile. */
lks_scheduler *lks_scheduler_create(lks_engine *engine);

/* Accepts NULL. Requests still open are dropped, and the engine is then fit only to destroy. */
void lks_scheduler_destroy(lks_scheduler *scheduler);

typedef struct {
    const int32_t *prompt;
    size_t n_prompt;
    const lks_sampling *sampling; /* choice i samples with sampling->choice + i */
    int32_t n;                    /* choices, from 1; only choice 0 scores the prompt */
    int64_t priority;             /* within a key, lower runs first, and equals as they came */
    void *user;                   /* comes back in each update */
    int32_t api_key;              /* keys share the machine equally */
} lks_submission;

/* Checks the request (lks_sampling_check), copies it and queues it. Choice i gets the id
 * *first_id + i. Ids start at 1 and are never used again. A family of 0 becomes *first_id.
 * Submissions of one family are one call: they have one share, and the first's key and priority. */
lks_status lks_scheduler_submit(lks_scheduler *scheduler, const lks_submission *submission,
                                uint64_t *first_id, lks_error *err);

/* Sets the limit for lks_scheduler_has_room, before the first submission. */
void lks_scheduler_limit_queue(lks_scheduler *scheduler, size_t choices);

/* Whether a call of so many choices fits in the queue, or in its key's equal part of it. A call
 * that is waiting counts for no more than its share. A key with none waiting always has room. */
bool lks_scheduler_has_room(const lks_scheduler *scheduler, int32_t api_key, size_t choices);

/* Ends one choice, at any time: no update follows, not even from the report being polled. Its
 * pages are released by the next lks_scheduler_next. Does nothing if the choice has ended. */
void lks_scheduler_cancel(lks_scheduler *scheduler, uint64_t id);

/* Plans a step and applies it to the engine. The message is valid until the next call. NULL if
 * LKS_MAX_IN_FLIGHT steps are in flight, or nothing can run until a report or a request comes. */
Lks__Wire__Step *lks_scheduler_next(lks_scheduler *scheduler);

/* Takes rank 0's report of the oldest step in flight; see lks_engine_finish. Poll until false
 * before freeing `done` or planning again. */
lks_status lks_scheduler_finish(lks_scheduler *scheduler, const Lks__Wire__StepDone *done,
                                lks_error *err);

typedef struct {
    void *user;
    int32_t index;            /* of the choice, from 0 */
    const lks_result *result; /* never skipped; one with a finish reason is the choice's last */
} lks_update;

/* The next update from the latest report. A prefill chunk's may hold no token and no score. */
bool lks_scheduler_poll(lks_scheduler *scheduler, lks_update *update);

/* Counts of choices. lks_engine_get_load has the pages, hits, steps and preemptions. */
typedef struct {
    size_t running, waiting;
} lks_scheduler_load;

lks_scheduler_load lks_scheduler_get_load(const lks_scheduler *scheduler);

/* lks_engine_backlog, and the uncached prompts of the requests that have not started. */
int64_t lks_scheduler_backlog(const lks_scheduler *scheduler);
