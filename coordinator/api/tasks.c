#include "coordinator/api/tasks.h"

#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/mem.h"
#include "base/thread.h"

enum { THREADS = 4, LARGE_THREADS = 2 };

typedef struct task {
    STAILQ_ENTRY(task) link;
    lks_task_function *work, *done;
    void *argument;
} task;

typedef STAILQ_HEAD(, task) task_queue;

struct lks_tasks {
    pthread_t threads[THREADS];
    int n_threads;
    int bell; /* an eventfd, rung for each finished task */
    struct event *on_bell;

    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t changed;
    task_queue small, large, finished;
    int large_running;
    bool stopping;
};

static task_queue *next_queue(lks_tasks *tasks)
{
    if (!STAILQ_EMPTY(&tasks->large) && tasks->large_running < LARGE_THREADS)
        return &tasks->large;
    return STAILQ_EMPTY(&tasks->small) ? NULL : &tasks->small;
}

static void *run_thread(void *argument)
{
    lks_tasks *tasks = argument;

    pthread_mutex_lock(&tasks->lock);
    while (!tasks->stopping) {
        task_queue *queue = next_queue(tasks);

        if (!queue) {
            pthread_cond_wait(&tasks->changed, &tasks->lock);
            continue;
        }

        task *t = STAILQ_FIRST(queue);

        STAILQ_REMOVE_HEAD(queue, link);
        tasks->large_running += queue == &tasks->large;
        pthread_mutex_unlock(&tasks->lock);
        t->work(t->argument);
        pthread_mutex_lock(&tasks->lock);
        tasks->large_running -= queue == &tasks->large;
        STAILQ_INSERT_TAIL(&tasks->finished, t, link);
        eventfd_write(tasks->bell, 1);
    }
    pthread_mutex_unlock(&tasks->lock);
    return NULL;
}

static void hand_back(lks_tasks *tasks)
{
    pthread_mutex_lock(&tasks->lock);
    task *first = STAILQ_FIRST(&tasks->finished);
    STAILQ_INIT(&tasks->finished);
    pthread_mutex_unlock(&tasks->lock);

    for (task *t = first, *next; t; t = next) {
        next = STAILQ_NEXT(t, link);
        t->done(t->argument);
        free(t);
    }
}

static void on_bell(evutil_socket_t bell, short what, void *tasks)
{
    eventfd_t count;

    (void)what;
    eventfd_read(bell, &count);
    hand_back(tasks);
}

lks_status lks_tasks_create(struct event_base *base, lks_tasks **out, lks_error *err)
{
    const int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    *out = NULL;
    if (bell < 0)
        return lks_fail(err, LKS_EIO, "cannot make an eventfd: %s", strerror(errno));

    lks_tasks *tasks = lks_alloc(1, sizeof *tasks);

    tasks->bell = bell;
    tasks->on_bell = event_new(base, bell, EV_READ | EV_PERSIST, on_bell, tasks);
    event_add(tasks->on_bell, NULL);
    pthread_mutex_init(&tasks->lock, NULL);
    pthread_cond_init(&tasks->changed, NULL);
    STAILQ_INIT(&tasks->small);
    STAILQ_INIT(&tasks->large);
    STAILQ_INIT(&tasks->finished);
    for (; tasks->n_threads < THREADS; tasks->n_threads++) {
        const lks_status rc =
            lks_start_thread(&tasks->threads[tasks->n_threads], run_thread, tasks, err);

        if (rc != LKS_OK) {
            lks_tasks_destroy(tasks);
            return rc;
        }
    }
    *out = tasks;
    return LKS_OK;
}

void lks_tasks_run(lks_tasks *tasks, size_t bytes, lks_task_function *work, lks_task_function *done,
                   void *argument)
{
    task *t = lks_memdup(&(task){.work = work, .done = done, .argument = argument}, sizeof *t);
    task_queue *queue = bytes < LKS_LARGE_TASK ? &tasks->small : &tasks->large;

    pthread_mutex_lock(&tasks->lock);
    STAILQ_INSERT_TAIL(queue, t, link);
    pthread_mutex_unlock(&tasks->lock);
    pthread_cond_signal(&tasks->changed);
}

void lks_tasks_destroy(lks_tasks *tasks)
{
    if (!tasks)
        return;
    pthread_mutex_lock(&tasks->lock);
    tasks->stopping = true;
    pthread_mutex_unlock(&tasks->lock);
    pthread_cond_broadcast(&tasks->changed);
    for (int i = 0; i < tasks->n_threads; i++)
        pthread_join(tasks->threads[i], NULL);
    STAILQ_CONCAT(&tasks->finished, &tasks->small);
    STAILQ_CONCAT(&tasks->finished, &tasks->large);
    hand_back(tasks);
    event_free(tasks->on_bell);
    close(tasks->bell);
    pthread_cond_destroy(&tasks->changed);
    pthread_mutex_destroy(&tasks->lock);
    free(tasks);
}
