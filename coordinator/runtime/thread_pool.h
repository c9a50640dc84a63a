/* Threads that share a loop with its caller, and sleep otherwise. One calling thread only. */
#pragma once

#include <stddef.h>

typedef struct lks_thread_pool lks_thread_pool;
typedef void lks_loop_body(void *context, size_t index);

/* `threads` counts the caller. It makes do with those that can be started. */
lks_thread_pool *lks_thread_pool_create(int threads);

/* Accepts NULL. */
void lks_thread_pool_destroy(lks_thread_pool *pool);

/* Returns once body(context, i) has run for every i below `count`, in any order. */
void lks_thread_pool_run(lks_thread_pool *pool, size_t count, lks_loop_body *body, void *context);
