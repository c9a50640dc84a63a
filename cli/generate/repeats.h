/* Finds requests that were meant as further samples, but can only repeat an earlier answer: the
 * same prompt, settings and seed. Its memory is fixed, so it forgets some of a very long batch. */
#pragma once

#include "coordinator/request/request.h"

/* Zero is the empty set. */
typedef struct {
    struct lks_seen_request *seen;
} lks_repeats;

/* For a completed request. Returns the line of an equal one, or 0. Greedy ones are never equal. */
uint64_t lks_repeats_add(lks_repeats *repeats, const lks_request *request, uint64_t line);

void lks_repeats_free(lks_repeats *repeats);
