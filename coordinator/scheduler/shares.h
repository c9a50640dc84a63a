/* Fair shares: who goes first, who gives way, and who gets a step's prefill tokens.
 *
 * The machine is dealt out like cards. The key that holds least is served next. Within a key, each
 * request gets up to one share in a round, by priority and then by arrival. A job may take the
 * place of one that it would have been dealt ahead of, unless only by arrival.
 *
 * A job's weight is its part of the slots or of the pages, whichever is greater. */
#pragma once

#include "coordinator/scheduler/queue.h"

/* The steps that a key's oldest request goes without running before it gets the best priority. */
enum { LKS_PATIENCE = 1024 };

typedef struct {
    int32_t slots, pages, step_tokens; /* of the machine */

    /* In the step being planned. */
    lks_jobs ranked;   /* those that were running and still are, best first */
    lks_jobs prefills; /* running or starting, with more than one token to compute */
} lks_shares;

/* Begins the plan of a step: weighs and ranks the running jobs. */
void lks_shares_rank(lks_shares *shares, lks_queue *queue, const lks_jobs *running, uint64_t step);

/* A job's weight with its `pages`. With a sibling, which holds the prompt, only its output's count.
 */
int64_t lks_shares_weigh(const lks_shares *shares, const lks_job *job, bool has_sibling);

/* A waiting job takes a place, and a job that has one leaves it. */
void lks_shares_seat(const lks_shares *shares, lks_job *job, int64_t weight);
void lks_shares_unseat(const lks_shares *shares, lks_job *job);

/* The running job that must give way first to a waiting one of this weight, or NULL. */
lks_job *lks_shares_victim(const lks_shares *shares, const lks_job *job, int64_t weight);

/* Takes a running job out of the step. */
void lks_shares_drop(lks_shares *shares, lks_job *job);

/* Gives a job the one token that each has in a step, and notes that it wants the rest of `left`. */
void lks_shares_ask(lks_shares *shares, lks_job *job);

typedef enum {
    LKS_TOKENS_LEFT,
    LKS_REQUEST_SPENT, /* it has its share already, and the key's other requests may go first */
    LKS_KEY_SPENT,
} lks_token_outlook;

/* Whether any of the step's spare tokens would reach one more prefill of this request. */
lks_token_outlook lks_shares_outlook(const lks_shares *shares, const lks_open_request *request,
                                     int32_t spare);

/* Adds the step's spare tokens to the prefills' `tokens`, or fewer to keep its streams smooth. */
void lks_shares_deal(lks_shares *shares, const lks_queue *queue, int32_t spare);
