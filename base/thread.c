#include "base/thread.h"

#include <signal.h>
#include <string.h>

lks_status lks_start_thread(pthread_t *thread, void *(*run)(void *), void *arg, lks_error *err)
{
    pthread_attr_t attributes;
    sigset_t all, old;

    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    const int error = pthread_create(thread, &attributes, run, arg);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    pthread_attr_destroy(&attributes);
    return error ? lks_fail(err, LKS_EFULL, "cannot start a thread: %s", strerror(error)) : LKS_OK;
}
