/* The conditions of speculative decoding. They need workers that were set up for it. */
#pragma once

#include "cli/verify/traffic.h"

/* Under --accept match, against the plain baseline: each number of drafts, on the short probes. */
lks_trial_function lks_match_ngrams, lks_match_draft_model;

/* The same with one number of drafts, by the draft model if there is one. */
lks_trial_function lks_match_briefly, lks_match_in_chunks, lks_match_preempted, lks_match_displaced;

/* Under --accept rejection, whose output is not plain decoding's. The first is their baseline. */
lks_trial_function lks_rejection_baseline, lks_rejection_alone, lks_rejection_batched,
    lks_rejection_preempted;
