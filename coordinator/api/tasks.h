/* Threads for the work that would stall the event loop: parsing, rendering and tokenizing. Large
 * tasks never hold all of them, so small ones do not queue behind large ones. The loop's thread
 * only. */
#pragma once

#include <event2/event.h>
#include <stddef.h>

#include "base/error.h"

/* In bytes of input. A grammar counts as this many, since a short one can be slow to compile. */
enum { LKS_LARGE_TASK = 64 << 10 };

typedef struct lks_tasks lks_tasks;
typedef void lks_task_function(void *argument);

/* The caller owns *out, which is NULL on failure. */
lks_status lks_tasks_create(struct event_base *base, lks_tasks **out, lks_error *err);

/* Runs work(argument) on one of the threads, and later done(argument) from the loop. `bytes` is
 * the size of the task's input. */
void lks_tasks_run(lks_tasks *tasks, size_t bytes, lks_task_function *work, lks_task_function *done,
                   void *argument);

/* Waits for the tasks that have started, drops the work of the others, and calls `done` for every
 * one. So a task's owner must have let go of it by now. Accepts NULL. */
void lks_tasks_destroy(lks_tasks *tasks);
