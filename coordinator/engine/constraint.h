/* What limits the tokens that a sequence may sample, as the engine sees it: a function from the
 * output so far to a mask. Token v is allowed if bit v % 32 of word v / 32 is set.
 *
 * A constraint is immutable and counted, and any thread may hold one. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/macros.h"

typedef struct lks_constraint lks_constraint;

struct lks_constraint {
    atomic_int holders;

    /* Clears the tokens of `mask` that may not follow output[n]; all of them if it fails. *state is
     * one sequence's, and NULL at first. From one call to the next, its output only grows. */
    void (*narrow)(const lks_constraint *self, void **state, const int32_t *output, int32_t n,
                   uint32_t *mask);
    void (*free_state)(void *state); /* not for NULL */
    void (*destroy)(lks_constraint *self);
};

static inline size_t lks_mask_words(int32_t vocab)
{
    return LKS_CEIL_DIV((size_t)vocab, 32);
}

static inline bool lks_mask_is_empty(const uint32_t *mask, size_t words)
{
    while (words > 0 && mask[words - 1] == 0)
        words--;
    return words == 0;
}

/* Both accept NULL. */
static inline void lks_constraint_hold(lks_constraint *constraint)
{
    if (constraint)
        constraint->holders++;
}

static inline void lks_constraint_release(lks_constraint *constraint)
{
    if (constraint && --constraint->holders == 0)
        constraint->destroy(constraint);
}
