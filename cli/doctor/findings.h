/* What `lockstep doctor` prints: a line for each finding, as it is made, and under any that is not
 * fine, what to do. */
#pragma once

#include <stdio.h>

#include "base/macros.h"

typedef struct {
    FILE *out;
    int failures, warnings;
} lks_findings;

typedef enum {
    LKS_GRADE_OK,
    LKS_GRADE_SKIPPED,
    LKS_GRADE_WARNING, /* Lockstep will run, but slower or with less room than it could */
    LKS_GRADE_FAILURE,
} lks_grade;

/* `remedy` may be NULL. */
void lks_found(lks_findings *f, lks_grade grade, const char *check, const char *remedy,
               const char *format, ...) LKS_PRINTF(5, 6);

#define lks_found_ok(f, check, ...) lks_found(f, LKS_GRADE_OK, check, NULL, __VA_ARGS__)
#define lks_found_skipped(f, check, why) lks_found(f, LKS_GRADE_SKIPPED, check, NULL, "%s", why)
#define lks_found_warning(f, check, remedy, ...)                                                   \
    lks_found(f, LKS_GRADE_WARNING, check, remedy, __VA_ARGS__)
#define lks_found_failure(f, check, remedy, ...)                                                   \
    lks_found(f, LKS_GRADE_FAILURE, check, remedy, __VA_ARGS__)
