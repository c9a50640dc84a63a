#include "base/log_queue.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "base/thread.h"

enum { FLUSH_SECONDS = 1 };

/* Lines are added to one half while the other is written. Static, as a lack of memory is logged
 * too; a page costs nothing until it is used. */
static char halves[2][LKS_LOG_QUEUE_BYTES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_lines = PTHREAD_COND_INITIALIZER, is_idle = PTHREAD_COND_INITIALIZER;
static int filling;   /* which half */
static size_t queued; /* bytes in it */
static bool writing;
static uint64_t unreported; /* lines that found it full, of which the log has yet to tell */
static atomic_uint_fast64_t dropped;

static bool write_all(const char *bytes, size_t size)
{
    while (size > 0) {
        const ssize_t written = write(STDERR_FILENO, bytes, size);

        if (written > 0) {
            bytes += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) { /* The parent may have made it non-blocking. */
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

/* Whole lines at a time, and no more than a pipe keeps apart from the other ranks' lines. */
static void write_lines(const char *lines, size_t size)
{
    for (const char *const end = lines + size; lines < end;) {
        const size_t left = (size_t)(end - lines);
        const char *last = memrchr(lines, '\n', LKS_MIN(left, (size_t)PIPE_BUF));

        if (!last)
            last = memchr(lines, '\n', left);
        if (!write_all(lines, (size_t)(last + 1 - lines))) {
            for (const char *c = lines; c <= last; c++)
                dropped += *c == '\n';
        }
        lines = last + 1;
    }
}

static void *run_writer(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&lock);
        writing = false;
        while (queued == 0) {
            pthread_cond_broadcast(&is_idle);
            pthread_cond_wait(&has_lines, &lock);
        }

        const char *lines = halves[filling];
        const size_t size = queued;
        const uint64_t lost = unreported;

        filling = !filling;
        queued = unreported = 0;
        writing = true;
        pthread_mutex_unlock(&lock);
        if (lost)
            lks_warn("dropped %" PRIu64 " lines of the log, as standard error was not read", lost);
        write_lines(lines, size);
    }
    return unused;
}

static void flush(void)
{
    struct timespec deadline;

    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FLUSH_SECONDS;
    pthread_mutex_lock(&lock);
    while ((queued || writing) && pthread_cond_timedwait(&is_idle, &lock, &deadline) == 0)
        continue;
    pthread_mutex_unlock(&lock);
}

static void enqueue(lks_log_level level, const char *line, size_t size)
{
    pthread_mutex_lock(&lock);
    if (size <= LKS_LOG_QUEUE_BYTES - queued) {
        memcpy(halves[filling] + queued, line, size);
        queued += size;
        pthread_cond_signal(&has_lines);
    } else {
        unreported++;
        dropped++;
    }
    pthread_mutex_unlock(&lock);
    if (level == LKS_LOG_ERROR) /* It is often a process's last act, before abort() or _exit(). */
        flush();
}

void lks_log_queue_start(void)
{
    pthread_t thread;
    lks_error err;

    if (lks_start_thread(&thread, run_writer, NULL, &err) != LKS_OK) {
        lks_warn("the log will wait for its reader: %s", err.message);
        return;
    }
    pthread_detach(thread);
    lks_log_set_writer(enqueue);
    atexit(flush);
}

uint64_t lks_log_dropped(void)
{
    return dropped;
}
