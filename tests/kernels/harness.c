#include "tests/kernels/harness.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/mem.h"

enum { GUARD = 1024, GUARD_BYTE = 0xff, MAX_REPORTS = 5, CASE_SECONDS = 120 };

/* How many cases an earlier process got through. */
#define RESUME_VARIABLE "LKS_TEST_RESUME"

typedef struct {
    lks_device *dev; /* NULL for the host */
    char *memory;
    size_t guard, bytes;
} block;

test_rig rig;

static struct {
    char name[256];
    int matches, index, reports, failed;
    uint64_t random;
    LKS_VEC(block) blocks;
} current;

void report(const char *format, ...)
{
    va_list args;

    if (current.reports++ == 0) {
        printf("FAILED %s\n", current.name);
        current.failed++;
    }
    if (current.reports <= MAX_REPORTS) {
        va_start(args, format);
        printf("    ");
        vprintf(format, args);
        printf("\n");
        va_end(args);
    }
    fflush(stdout);
}

/* A fault ruins a GPU's context for good, so the remaining cases need a new process. */
static _Noreturn void restart(const char *why)
{
    current.reports = LKS_MIN(current.reports, MAX_REPORTS - 1);
    report("%s; restarting after this case", why);
    alarm(0);
    setenv(RESUME_VARIABLE, label("%d", current.index), 1);
    execv("/proc/self/exe", rig.argv);
    exit(EXIT_FAILURE);
}

static void on_alarm(int signal_number)
{
    static const char text[] = " did not finish\n";

    (void)signal_number;
    if (write(STDOUT_FILENO, current.name, strlen(current.name)) >= 0)
        (void)!write(STDOUT_FILENO, text, sizeof text - 1);
    _exit(EXIT_FAILURE);
}

static void settle(lks_device *dev)
{
    lks_error err;

    if (dev->k->sync(dev, &err) != LKS_OK)
        restart(err.message);
}

static void check_guards(const block *b)
{
    unsigned char guards[2][GUARD];

    download_bytes(b->dev, guards[0], b->memory, GUARD);
    download_bytes(b->dev, guards[1], b->memory + GUARD + b->bytes, GUARD);
    for (int i = 0; i < 2 * GUARD; i++) {
        if (guards[i / GUARD][i % GUARD] != GUARD_BYTE) {
            report("a write at byte %lld of an array of %zu bytes",
                   i - GUARD + (i < GUARD ? 0 : (long long)b->bytes), b->bytes);
            return;
        }
    }
}

size_t memory_mark(void)
{
    return current.blocks.count;
}

void release_since(size_t mark)
{
    while (current.blocks.count > mark) {
        const block b = current.blocks.items[--current.blocks.count];

        if (!b.dev) {
            free(b.memory);
            continue;
        }
        if (b.guard)
            check_guards(&b);
        b.dev->k->free(b.dev, b.memory);
    }
}

static void end_case(void)
{
    release_since(0);
    if (current.reports > MAX_REPORTS)
        printf("    and %d more\n", current.reports - MAX_REPORTS);
    current.reports = 0;
    alarm(0);
}

bool begin_case(case_size size, const char *format, ...)
{
    const char *resume = getenv(RESUME_VARIABLE);
    const long done = resume ? strtol(resume, NULL, 10) : 0; /* The last of those failed. */
    va_list args;

    end_case();
    va_start(args, format);
    vsnprintf(current.name, sizeof current.name, format, args);
    va_end(args);
    if (size > rig.size || !strstr(current.name, rig.filter))
        return false;
    if (current.matches++ % rig.parts != rig.part)
        return false;
    if (++current.index <= done) {
        current.failed += current.index == done;
        return false;
    }
    current.random = 0;
    for (const char *c = current.name; *c; c++)
        current.random = current.random * 131 + (unsigned char)*c;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
    alarm(CASE_SECONDS);
    return true;
}

void end_cases(void)
{
    end_case();

    const int failed = current.failed;
    current.failed = 0;
    fflush(stdout);
    if (failed)
        fail_msg("%d cases failed", failed);
}

int cases_run(void)
{
    return current.index;
}

bool supported(lks_dtype dtype)
{
    return dtype != LKS_F32 || !rig.cpu;
}

void *host_alloc(size_t count, size_t size)
{
    char *memory = lks_alloc(count, size);

    LKS_PUSH(&current.blocks, (block){.memory = memory});
    return memory;
}

const char *label(const char *format, ...)
{
    char *text = host_alloc(sizeof current.name, 1);
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof current.name, format, args);
    va_end(args);
    return text;
}

void *device_alloc(lks_device *dev, size_t bytes)
{
    char *memory = dev->k->alloc(dev, bytes);

    LKS_PUSH(&current.blocks, (block){dev, memory, 0, bytes});
    return memory;
}

void *upload_bytes(lks_device *dev, const void *host, size_t bytes)
{
    const size_t guard = rig.size == SMALL ? 0 : GUARD;
    unsigned char pattern[GUARD];

    if (!host)
        return NULL;

    char *memory = dev->k->alloc(dev, bytes + 2 * guard);
    if (!memory)
        restart("out of device memory");
    LKS_PUSH(&current.blocks, (block){dev, memory, guard, bytes});
    memset(pattern, GUARD_BYTE, sizeof pattern);
    dev->k->copy(dev, memory, pattern, guard);
    dev->k->copy(dev, memory + guard, host, bytes);
    dev->k->copy(dev, memory + guard + bytes, pattern, guard);
    settle(dev);
    return memory + guard;
}

void download_bytes(lks_device *dev, void *host, const void *memory, size_t bytes)
{
    dev->k->copy(dev, host, memory, bytes);
    settle(dev);
}

/* The high half of a linear congruential generator. */
uint32_t random_bits(void)
{
    current.random = current.random * 6364136223846793005ULL + 1442695040888963407ULL;
    return (uint32_t)(current.random >> 32);
}

int random_below(int n)
{
    return (int)((uint64_t)random_bits() * (uint64_t)n >> 32);
}

float random_float(void)
{
    return ((float)(random_bits() >> 9) + 0.5f) * 0x1p-22f - 1;
}

int32_t *random_order(int n)
{
    int32_t *order = host_alloc((size_t)n, sizeof *order);

    for (int i = 0; i < n; i++) {
        const int j = random_below(i + 1);

        order[i] = order[j];
        order[j] = i;
    }
    return order;
}
