/* "Did you mean": finds the name that was meant, and offers none rather than an unrelated one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The best so far. Start with zeros. */
typedef struct {
    const char *name; /* NULL while none is close, or two are equally so */
    size_t closeness;
} lks_suggestion;

/* Considers `name` if `typed` is a slip of the keyboard for it, or with `by_part` if `typed` is its
 * first or last words. Underscores count as hyphens. */
void lks_suggest(lks_suggestion *best, const char *typed, const char *name, bool by_part);
