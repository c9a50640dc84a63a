#include "worker/step/waiter.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/mem.h"

enum { RING = LKS_MAX_IN_FLIGHT + 1 }; /* with room for the NULL that ends the thread */

struct lks_waiter {
    lks_device *dev;
    lks_event *events[RING];
    size_t added;
    sem_t pending;
    int done; /* counts the events that are done and not taken */
    bool threaded;
    pthread_t thread;
};

static void *wait_for_events(void *argument)
{
    lks_waiter *w = argument;
    lks_error ignored; /* The device keeps a failure for whoever takes the event. */

    for (size_t next = 0;; next++) {
        while (sem_wait(&w->pending) != 0)
            continue;
        if (!w->events[next % RING])
            return NULL;
        w->dev->k->event_wait(w->dev, w->events[next % RING], &ignored);
        eventfd_write(w->done, 1);
    }
}

lks_status lks_waiter_create(lks_device *dev, lks_waiter **out, lks_error *err)
{
    lks_waiter *w = lks_alloc(1, sizeof *w);

    w->dev = dev;
    sem_init(&w->pending, 0, 0);
    w->done = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE);

    int error = w->done < 0 ? errno : 0;
    if (!error && dev->stream) { /* Without a stream, work is done when it has been queued. */
        error = pthread_create(&w->thread, NULL, wait_for_events, w);
        w->threaded = !error;
    }
    *out = error ? NULL : w;
    if (!error)
        return LKS_OK;
    lks_waiter_destroy(w);
    return lks_fail(err, LKS_EIO, "cannot start waiting for the device: %s", strerror(error));
}

void lks_waiter_destroy(lks_waiter *waiter)
{
    if (!waiter)
        return;
    if (waiter->threaded) {
        lks_waiter_add(waiter, NULL);
        pthread_join(waiter->thread, NULL);
    }
    if (waiter->done >= 0)
        close(waiter->done);
    sem_destroy(&waiter->pending);
    free(waiter);
}

void lks_waiter_add(lks_waiter *waiter, lks_event *event)
{
    if (waiter->threaded) {
        waiter->events[waiter->added++ % RING] = event;
        sem_post(&waiter->pending);
    } else {
        eventfd_write(waiter->done, 1);
    }
}

int lks_waiter_fd(const lks_waiter *waiter)
{
    return waiter->done;
}

bool lks_waiter_take(lks_waiter *waiter, int timeout_ms)
{
    eventfd_t one;

    if (timeout_ms)
        poll(&(struct pollfd){.fd = waiter->done, .events = POLLIN}, 1, timeout_ms);
    return eventfd_read(waiter->done, &one) == 0;
}
