/* Memory that many holders share under one limit. One thread only. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { LKS_SMALL_HOLDING = 64 << 10 };

typedef struct {
    size_t limit, used;
} lks_budget;

/* Sets a holder's count, *held, which starts at 0 and must end there. */
static inline void lks_budget_hold(lks_budget *budget, size_t *held, size_t bytes)
{
    budget->used += bytes - *held;
    *held = bytes;
}

/* Whether this holder must give way. A small one never does, so that large ones cannot shut it out;
 * nor does a lone one, which could otherwise never pass. */
static inline bool lks_budget_is_over(const lks_budget *budget, size_t held)
{
    return held > LKS_SMALL_HOLDING && budget->used > budget->limit && budget->used > held;
}
