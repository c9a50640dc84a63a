#include "cli/doctor/isolate.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/mem.h"
#include "launch/process.h"

enum { STOP_TIMEOUT = 10, KILL_TIMEOUT = 2 }; /* seconds */

typedef struct {
    bool returned;
    lks_status status;
    lks_error error;
    max_align_t state[];
} shared_page;

/* SIGTERM lets it stop its workers. One that is stuck in the kernel is left behind. */
static void end_child(pid_t child, int ended)
{
    kill(child, SIGTERM);
    if (!lks_readable_by(ended, lks_now() + STOP_TIMEOUT))
        kill(child, SIGKILL);
    if (lks_readable_by(ended, lks_now() + KILL_TIMEOUT))
        lks_reap(child);
}

static lks_status await_child(pid_t child, int ended, int seconds, const shared_page *shared,
                              lks_error *err)
{
    if (!lks_readable_by(ended, lks_now() + seconds)) {
        end_child(child, ended);
        return lks_fail(err, LKS_EWORKER, "no answer in %d s (--timeout)", seconds);
    }

    char *how = lks_describe_exit(lks_reap(child));

    if (shared->returned)
        *err = shared->error;
    else
        lks_error_set(err, LKS_EWORKER, "the check %s", how);
    free(how);
    return shared->returned ? shared->status : LKS_EWORKER;
}

lks_status lks_isolate(lks_isolated *check, void *state, size_t size, int seconds, lks_error *err)
{
    const size_t bytes = sizeof(shared_page) + size;
    shared_page *shared =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int ends[2] = {-1, -1}; /* The child holds one until it ends. */

    if (shared == MAP_FAILED)
        return lks_fail(err, LKS_EFULL, "cannot start the check: %s", strerror(errno));
    memcpy(shared->state, state, size);

    const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    const int cause = errno;

    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        shared->status = check(shared->state, &shared->error);
        shared->returned = true;
        _exit(0);
    }
    lks_close(&ends[1]);

    const lks_status rc =
        child > 0 ? await_child(child, ends[0], seconds, shared, err)
                  : lks_fail(err, LKS_EFULL, "cannot start the check: %s", strerror(cause));

    lks_close(&ends[0]);
    memcpy(state, shared->state, size);
    munmap(shared, bytes);
    return rc;
}
