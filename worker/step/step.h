/* All of a step's work on the device, once its runs are in the inbox.
 *
 *     with a draft model:   draft pass 0 | draft pass 1 | ... | draft pass k-1 | target's pass
 *     with n-grams:         ngram | target's pass
 *
 * Draft pass 0 computes what the draft model lacks of every run, and draws each round's first
 * draft. Each later one computes a draft and draws the next. Every rank drafts for itself, to the
 * same bits, so drafting needs no collective.
 *
 * A recurrent state cannot go back, so beside one the draft model follows the target:
 *
 *     draft pass 0 | ... | draft pass k-1 | following pass | target's pass | replay of both states
 *
 * Draft pass j then computes each round from its start, with j drafts, and stores no state. The
 * following pass computes what the target's does, without logits. */
#pragma once

#include "worker/model/forward.h"

/* Queues it. `pass` is the target's, but for `model` and `runs`. What is queued depends on `pass`
 * alone, so a graph can record it. A masked pass stops short of the target's sampling. */
void lks_step_run(const lks_model *target, const lks_model *draft, lks_pass pass);

/* Queues the rest of a masked pass. */
void lks_step_sample(const lks_model *target, const lks_model *draft, lks_pass pass);
