/* Gives the writing of the log to a thread, so that a standard error which nobody reads holds up
 * nothing else. Lines wait in a queue of LKS_LOG_QUEUE_BYTES, and are dropped while it is full. */
#pragma once

#include <stdint.h>

enum { LKS_LOG_QUEUE_BYTES = 2 << 20 };

/* Call once, before other threads start and after any fork. From then on only an error's line and
 * exit() wait for the queue to empty, and for a second at most. */
void lks_log_queue_start(void);

/* The lines that found the queue full, or could not be written. Any thread. */
uint64_t lks_log_dropped(void);
