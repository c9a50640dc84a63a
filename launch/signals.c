#include "launch/signals.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/macros.h"

enum { SAME_SIGNAL_SECONDS = 1 };

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};
static atomic_int caught;
static _Atomic double caught_at; /* 0 before */
static int bell = -1, interrupts = -1;

static void set_handlers(void (*handler)(int))
{
    for (size_t i = 0; i < LKS_COUNT(stop_signals); i++) {
        struct sigaction action;

        if (sigaction(stop_signals[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaction(stop_signals[i], &(struct sigaction){.sa_handler = handler}, NULL);
    }
}

static void die_of(int number)
{
    signal(number, SIG_DFL);
    raise(number);
}

static void on_signal(int number)
{
    const int saved_errno = errno;
    const double now = lks_now();
    double never = 0;

    if (atomic_compare_exchange_strong(&caught_at, &never, now)) {
        caught = number;
        set_handlers(on_signal); /* which takes back a diverted SIGINT */
        eventfd_write(bell, 1);
    } else if (now - caught_at >= SAME_SIGNAL_SECONDS) {
        die_of(number);
    }
    errno = saved_errno;
}

void lks_signals_catch(void)
{
    if (bell < 0)
        bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bell >= 0 && !caught)
        set_handlers(on_signal);
}

int lks_signals_fd(void)
{
    return bell;
}

void lks_signals_release(void)
{
    if (!caught) /* Its repeat may be yet to come. */
        set_handlers(SIG_DFL);
}

static void on_interrupt(int number)
{
    const int saved_errno = errno;

    (void)number;
    eventfd_write(interrupts, 1);
    errno = saved_errno;
}

int lks_signals_divert_interrupts(void)
{
    if (interrupts < 0)
        interrupts = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (interrupts >= 0)
        sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
                  NULL);
    return interrupts;
}

int lks_signal_caught(void)
{
    return caught;
}

lks_status lks_signals_check(lks_error *err)
{
    if (!caught)
        return LKS_OK;
    return lks_fail(err, LKS_ECANCELLED, "stopped by SIG%s", sigabbrev_np(caught));
}

void lks_signals_reraise(void)
{
    if (caught)
        die_of(caught);
}
