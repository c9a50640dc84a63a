/* Runs a check in a child process, as a broken driver or network hangs or crashes whatever calls
 * it. The caller must have one thread. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* `state` is plain data that goes both ways. Pointers in it are good only on the way in. */
typedef lks_status lks_isolated(void *state, lks_error *err);

/* Returns the check's own status, or LKS_EWORKER if it crashed or outlasted `seconds`. */
lks_status lks_isolate(lks_isolated *check, void *state, size_t size, int seconds, lks_error *err);
