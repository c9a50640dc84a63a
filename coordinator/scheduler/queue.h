/* The open requests, their jobs, and the order in which those wait.
 *
 *     key            an API key: a heap of its requests that have a job waiting
 *       request      what one client sent at once: a list of its waiting jobs
 *         prompt     one of the request's
 *           job      one choice for that prompt, and so one sequence
 *
 * A key lives until its last job has ended, and the rest until the request is closed. */
#pragma once

#include <sys/queue.h>

#include "base/mem.h"
#include "coordinator/engine/sampling.h"

/* A request's share of anything is one part in this many. */
enum { LKS_SHARES = 8 };

/* The order within a key, field by field, lowest first. */
typedef struct {
    int64_t round; /* the whole shares that the request holds besides */
    int64_t priority;
    uint64_t arrival;
} lks_standing;

/* Whether `a` goes first for a better reason than its arrival, and so may preempt `b`. */
static inline bool lks_outranks(lks_standing a, lks_standing b)
{
    return a.round != b.round ? a.round < b.round : a.priority < b.priority;
}

static inline bool lks_goes_before(lks_standing a, lks_standing b)
{
    return lks_outranks(a, b) || (!lks_outranks(b, a) && a.arrival < b.arrival);
}

typedef struct lks_job_key lks_job_key;
typedef struct lks_open_request lks_open_request;
typedef struct lks_job_prompt lks_job_prompt;

typedef struct lks_job {
    uint64_t id; /* counts arrivals */
    lks_job_prompt *prompt;
    lks_open_request *request;
    void *user; /* for whoever opened the request */
    enum { LKS_JOB_NEW, LKS_JOB_RUNNING, LKS_JOB_PREEMPTED, LKS_JOB_ENDED } state;
    TAILQ_ENTRY(lks_job) link; /* while new or preempted */
    uint64_t preempted_at;     /* the steps before the one that preempted it */

    /* While running. */
    int32_t confirmed;           /* tokens that are computed and reported */
    int32_t pages, output_pages; /* that it has claimed; of those, the ones past its prompt */

    /* Its place, which shares.c works out for each step. */
    int64_t weight; /* the part of the machine that it holds */
    int64_t level;  /* the weight of its key's jobs that rank before it */
    lks_standing standing;

    /* In the step being planned. */
    int32_t left, tokens;      /* that it may compute, and that it is given */
    int32_t in_share;          /* of the tokens that it wants, those within its request's share */
    int32_t claimed, headroom; /* pages that it takes, and that are kept for it to grow */
    bool forked;               /* it is a parent */
    int32_t awaited;           /* the shortest prefix of its that a job waits for, or 0 */

    /* A new job that waits for the job `leader` to confirm `shared` tokens, which both begin with.
     * It keeps `reserved` pages from later jobs meanwhile. */
    uint64_t leader;
    int32_t shared, reserved;
} lks_job;

struct lks_job_prompt {
    int32_t index; /* in its request */
    int32_t *tokens;
    int32_t length;
    lks_sampling *sampling;
    int32_t n;
    lks_job jobs[]; /* [n] */
};

static inline int32_t lks_job_choice(const lks_job *job)
{
    return (int32_t)(job - job->prompt->jobs);
}

struct lks_open_request {
    LIST_ENTRY(lks_open_request) all;
    LKS_VEC(lks_job_prompt *) prompts;
    int32_t api_key;

    /* While it has a job that has not ended. */
    lks_job_key *key;
    TAILQ_ENTRY(lks_open_request) link;
    TAILQ_HEAD(, lks_job) waiting;
    size_t n_open, n_waiting; /* jobs */
    lks_standing standing;    /* of its next job to start; `arrival` is the request's id */
    size_t heap_index;
    bool in_heap;

    int64_t weight;      /* of its running jobs */
    uint64_t idle_since; /* the step of its arrival, plus the steps in which it has run */

    /* In the step being planned. */
    bool passed_over; /* it is kept out of the heap */
    int64_t wanted;   /* prefill tokens */
};

struct lks_job_key {
    int32_t number;
    TAILQ_HEAD(, lks_open_request) requests; /* oldest first */
    LKS_VEC(lks_open_request *) heap;
    size_t counted; /* of its waiting jobs, those that count towards the queue's limit */

    /* In the step being planned. */
    int64_t weight; /* of its running jobs */
    int64_t wanted; /* prefill tokens */
    int32_t quota;  /* of those, the ones that it has yet to deal to its requests */
    bool closed;    /* it starts no more jobs */
};

/* Zero is the empty queue. */
typedef struct {
    LKS_VEC(lks_job_key *) keys;
    size_t n_waiting;
    size_t limit; /* see lks_scheduler_limit_queue */
} lks_queue;

/* A job joins its request, and waits behind its others. The first brings it into the queue. */
void lks_queue_open(lks_queue *queue, lks_job *job);

/* A job that is not waiting leaves its request. */
void lks_queue_close(lks_queue *queue, const lks_job *job);

/* A job stops waiting, or waits again, ahead of its request's others. */
void lks_queue_take(lks_queue *queue, lks_job *job);
void lks_queue_put_back(lks_queue *queue, lks_job *job);

/* Moves a request to its place in the heap, after its standing or `passed_over` has changed. */
void lks_queue_settle(lks_open_request *request);

/* The job to start next: the first of the key that holds least. NULL if none may start. */
lks_job *lks_queue_next(const lks_queue *queue);

/* See lks_scheduler_has_room. */
bool lks_queue_has_room(const lks_queue *queue, int32_t api_key, size_t choices);

/* Frees the keys, but not their requests. */
void lks_queue_free(lks_queue *queue);

typedef LKS_VEC(lks_job *) lks_jobs;

/* An array in order of arrival. */
void lks_job_list_add(lks_jobs *list, lks_job *job);
void lks_job_list_remove(lks_jobs *list, const lks_job *job);
