#include "coordinator/runtime/thread_pool.h"

#include <stdbool.h>

#include "base/mem.h"
#include "base/thread.h"

struct lks_thread_pool {
    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t work, done;
    lks_loop_body *body;
    void *context;
    size_t count, taken, finished;
    bool stopping;
    int n_threads;
    pthread_t threads[];
};

/* The lock is held on entry and on return. */
static void take_turns(lks_thread_pool *pool)
{
    while (pool->taken < pool->count) {
        const size_t index = pool->taken++;

        if (pool->taken < pool->count) /* One wakes the next, so a short loop wakes few. */
            pthread_cond_signal(&pool->work);
        pthread_mutex_unlock(&pool->lock);
        pool->body(pool->context, index);
        pthread_mutex_lock(&pool->lock);
        if (++pool->finished == pool->count)
            pthread_cond_signal(&pool->done);
    }
}

static void *run_thread(void *argument)
{
    lks_thread_pool *pool = argument;

    pthread_mutex_lock(&pool->lock);
    for (take_turns(pool); !pool->stopping; take_turns(pool))
        pthread_cond_wait(&pool->work, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

lks_thread_pool *lks_thread_pool_create(int threads)
{
    lks_thread_pool *pool = lks_alloc(1, sizeof *pool + (size_t)threads * sizeof(pthread_t));
    lks_error ignored;

    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->work, NULL);
    pthread_cond_init(&pool->done, NULL);
    while (pool->n_threads + 1 < threads &&
           lks_start_thread(&pool->threads[pool->n_threads], run_thread, pool, &ignored) == LKS_OK)
        pool->n_threads++;
    return pool;
}

void lks_thread_pool_destroy(lks_thread_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->work);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->n_threads; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->work);
    pthread_cond_destroy(&pool->done);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void lks_thread_pool_run(lks_thread_pool *pool, size_t count, lks_loop_body *body, void *context)
{
    pthread_mutex_lock(&pool->lock);
    pool->body = body;
    pool->context = context;
    pool->count = count;
    pool->taken = pool->finished = 0;
    take_turns(pool);
    while (pool->finished < count)
        pthread_cond_wait(&pool->done, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}
