/* Finding the name that a slip of the keyboard was meant to be. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { LKS_MAX_SPELLING = 64 }; /* bytes of a name that are compared */

/* The fewest insertions, deletions, changes and swaps of neighbours that turn one name into the
 * other. */
size_t lks_edit_distance(const char *a, const char *b);

/* Whether `typed` is not `name`, but a slip away from it, or two if it is long. */
bool lks_is_near_miss(const char *typed, const char *name);
