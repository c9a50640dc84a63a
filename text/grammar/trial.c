#include "text/grammar/trial.h"

#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "text/grammar/grammar.h"

enum { WALL_SECONDS = 30 }; /* for a copy that is stuck, and so uses no CPU time */

typedef struct {
    void (*work)(void *);
    void *context;
    size_t *kept; /* shared with the copy */
    size_t address_space;
    int status, error;
} trial;

static size_t heap_in_use(void)
{
    const struct mallinfo2 heap = mallinfo2();

    return heap.uordblks + heap.hblkhd;
}

static size_t address_space_in_use(void)
{
    FILE *file = fopen("/proc/self/statm", "re");
    char pages[32] = "";

    if (!file)
        return 0;
    if (!fgets(pages, sizeof pages, file))
        pages[0] = '\0';
    fclose(file);
    return strtoull(pages, NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
}

static void limit(int resource, rlim_t soft, rlim_t hard)
{
    setrlimit(resource, &(struct rlimit){soft, hard});
}

/* Has each limit end the copy with its own signal, and without a core dump. */
static void confine(const trial *t)
{
    static const int fatal[] = {SIGSEGV, SIGABRT, SIGXCPU, SIGALRM};
    sigset_t blocked;

    close_range(0, ~0U, 0); /* or clients would wait for it to close their sockets */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_DUMPABLE, 0);
    sigfillset(&blocked);
    for (size_t i = 0; i < LKS_COUNT(fatal); i++) {
        signal(fatal[i], SIG_DFL);
        sigdelset(&blocked, fatal[i]);
    }
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
    limit(RLIMIT_CPU, LKS_GRAMMAR_SECONDS, LKS_GRAMMAR_SECONDS + 1);
    if (t->address_space)
        limit(RLIMIT_AS, t->address_space + LKS_GRAMMAR_MEMORY,
              t->address_space + LKS_GRAMMAR_MEMORY);
    alarm(WALL_SECONDS);
}

/* The copy goes on in this thread alone, and so on its small stack. */
static void *fork_and_wait(void *argument)
{
    trial *t = argument;

    t->address_space = address_space_in_use();

    const pid_t pid = fork();

    if (pid == 0) {
        confine(t);

        const size_t before = heap_in_use();

        t->work(t->context);
        *t->kept = LKS_MAX(heap_in_use(), before) - before;
        _exit(0);
    }
    t->error = pid < 0 ? errno : 0;
    while (pid > 0 && waitpid(pid, &t->status, 0) < 0 && errno == EINTR)
        continue;
    return NULL;
}

static lks_status judge(const trial *t, lks_error *err)
{
    const int killer = WIFSIGNALED(t->status) ? WTERMSIG(t->status) : 0;

    if (t->error)
        return lks_fail(err, LKS_EFULL, "cannot start compiling: %s", strerror(t->error));
    if (killer == SIGSEGV)
        return lks_fail(err, LKS_EINVAL,
                        "compiling it overflows %d MiB of stack: it may be nested too deeply, "
                        "through $ref or rules",
                        LKS_GRAMMAR_STACK >> 20);
    if (killer == SIGXCPU || killer == SIGALRM)
        return lks_fail(err, LKS_EINVAL, "compiling it takes over %d s", LKS_GRAMMAR_SECONDS);
    if (t->status != 0)
        return lks_fail(err, LKS_EINVAL, "compiling it takes over %d MiB of memory",
                        LKS_GRAMMAR_MEMORY >> 20);
    if (*t->kept > LKS_MAX_COMPILED_BYTES)
        return lks_fail(err, LKS_EINVAL, "compiled, it takes %zu MiB, but the limit is %d",
                        *t->kept >> 20, LKS_MAX_COMPILED_BYTES >> 20);
    return LKS_OK;
}

/* On a stack of our own, since the C library may hand out a larger one than was asked for. */
static int run_on_small_stack(trial *t)
{
    enum { GUARD = 64 << 10 };
    char *stack = mmap(NULL, GUARD + LKS_GRAMMAR_STACK, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    pthread_attr_t attributes;
    pthread_t thread;

    if (stack == MAP_FAILED)
        return errno;
    mprotect(stack, GUARD, PROT_NONE);
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stack + GUARD, LKS_GRAMMAR_STACK);

    const int error = pthread_create(&thread, &attributes, fork_and_wait, t);

    if (!error)
        pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
    munmap(stack, GUARD + LKS_GRAMMAR_STACK);
    return error ? error : t->error;
}

lks_status lks_grammar_trial(void (*work)(void *), void *context, size_t *kept, lks_error *err)
{
    trial t = {.work = work,
               .context = context,
               .kept = mmap(NULL, sizeof *kept, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                            -1, 0)};

    if (t.kept == MAP_FAILED)
        return lks_fail(err, LKS_EFULL, "cannot start compiling: %s", strerror(errno));
    t.error = run_on_small_stack(&t);
    *kept = *t.kept;

    const lks_status rc = judge(&t, err);

    munmap(t.kept, sizeof *kept);
    return rc;
}
