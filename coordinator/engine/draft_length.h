/* Adaptive draft length: chooses how many tokens to draft under --accept match, where that cannot
 * change the output.
 *
 * If a draft is right with probability a, a round of k emits 1 + a + ... + a^k tokens. The choice
 * is the k with the most tokens for its measured time at this batch size, which may be 0. Plain
 * steps, with k = 0, say nothing about a. So drafting is tried again after a pause, which is long
 * enough that failed tries cost about 1% of the time. */
#pragma once

#include <stdbool.h>

#include "base/bounds.h"

/* One step, as it turned out. */
typedef struct {
    int decodes;     /* runs that could be rounds */
    int drafts;      /* the k that was chosen */
    bool prefills;   /* it has a prefill too, so its time says little about k */
    bool catches_up; /* the draft model did more than a round's work */
    int accepted, rejected, emitted;
    double seconds;
} lks_draft_stats;

enum { LKS_BATCH_SIZE_CLASSES = 60 }; /* four for each power of two, up to LKS_MAX_SEQUENCES */

typedef struct {
    double seconds[LKS_MAX_DRAFTS + 1]; /* of a step, by its drafts; 0 if not known */
    int steps;
} lks_draft_times;

typedef struct {
    int most, last;         /* the largest k allowed, and the latest one */
    double accepted, tried; /* decaying counts of drafts, up to the first wrong one of a round */
    double time_lost;       /* by drafting, in plain steps, and not yet made up by a pause */
    int plain_steps;        /* in a row */
    lks_draft_times times[LKS_BATCH_SIZE_CLASSES];
} lks_draft_length;

void lks_draft_length_init(lks_draft_length *tuner, int most_drafts);

/* Needs only `decodes` and `prefills`. */
int lks_draft_length_choose(const lks_draft_length *tuner, const lks_draft_stats *step);

void lks_draft_length_learn(lks_draft_length *tuner, const lks_draft_stats *step);
