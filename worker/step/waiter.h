/* Turns a device's events into a descriptor, so that one thread can sleep on the step channel and
 * on the device at once. A thread of its own waits for each event in turn. */
#pragma once

#include "kernels/kernels.h"

typedef struct lks_waiter lks_waiter;

/* The caller owns *out, which is NULL on failure. */
lks_status lks_waiter_create(lks_device *dev, lks_waiter **out, lks_error *err);

/* Waits for the events that were added. Accepts NULL. */
void lks_waiter_destroy(lks_waiter *waiter);

/* `event` has been recorded. At most LKS_MAX_IN_FLIGHT may be added and not yet taken. */
void lks_waiter_add(lks_waiter *waiter, lks_event *event);

/* Readable while lks_waiter_take would return true at once. Never read it. */
int lks_waiter_fd(const lks_waiter *waiter);

/* Takes the oldest event if it is done or has failed, and sleeps up to `timeout_ms` for that. */
bool lks_waiter_take(lks_waiter *waiter, int timeout_ms);
