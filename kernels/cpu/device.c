/* The CPU's table of kernels. Every call is done when it returns, and none can fail. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "base/clock.h"
#include "base/mem.h"
#include "kernels/cpu/simd/simd.h"

enum { MAX_THREADS = 1024 };

struct lks_event {
    double time;
};

static const lks_simd *choose_simd(bool portable)
{
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;

    if (!portable && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C)
        return &lks_avx2_table;
#else
    (void)portable;
#endif
    return &lks_portable_table;
}

/* The instruction set changes no bit, but the C library's logarithms and exponentials may. */
static void describe(char *name, size_t size)
{
    char libc[64] = "unknown C library";

#ifdef _CS_GNU_LIBC_VERSION
    confstr(_CS_GNU_LIBC_VERSION, libc, sizeof libc);
#endif
    snprintf(name, size, "CPU (%s)", libc);
}

static lks_status count(int *devices, lks_error *err)
{
    (void)err;
    *devices = 1;
    return LKS_OK;
}

static lks_status open_device(const lks_device_options *options, lks_device **out, lks_error *err)
{
    *out = NULL;
    if (options->threads < 1 || options->threads > MAX_THREADS)
        return lks_fail(err, LKS_EINVAL, "cannot run on %d threads; choose from 1 to %d",
                        options->threads, MAX_THREADS);

    lks_cpu *cpu = lks_alloc(1, sizeof *cpu);
    cpu->device.k = lks_cpu_kernels();
    cpu->device.fp8_inputs = true;
    describe(cpu->device.name, sizeof cpu->device.name);
    cpu->simd = choose_simd(options->portable);
    cpu->threads = options->threads;
    *out = &cpu->device;
    return LKS_OK;
}

static void close_device(lks_device *dev)
{
    lks_cpu *cpu = lks_cpu_of(dev);

    if (!cpu)
        return;
    free(cpu->activations.data);
    free(cpu->per_thread.data);
    free(cpu);
}

static void copy(lks_device *dev, void *to, const void *from, size_t bytes)
{
    (void)dev;
    if (bytes)
        memmove(to, from, bytes);
}

static void zero(lks_device *dev, void *to, size_t bytes)
{
    (void)dev;
    if (bytes)
        memset(to, 0, bytes);
}

static lks_status nothing_failed(lks_device *dev, lks_error *err)
{
    (void)dev, (void)err;
    return LKS_OK;
}

static lks_event *event_create(lks_device *dev)
{
    (void)dev;
    return lks_alloc(1, sizeof(lks_event));
}

static void event_destroy(lks_device *dev, lks_event *event)
{
    (void)dev;
    free(event);
}

static void event_record(lks_device *dev, lks_event *event)
{
    (void)dev;
    event->time = lks_now();
}

static lks_status event_wait(lks_device *dev, lks_event *event, lks_error *err)
{
    (void)event;
    return nothing_failed(dev, err);
}

static double event_seconds(lks_device *dev, lks_event *from, lks_event *to)
{
    (void)dev;
    return to->time - from->time;
}

static void range_push(lks_device *dev, const char *name)
{
    (void)dev, (void)name;
}

static void range_pop(lks_device *dev)
{
    (void)dev;
}

static bool tune_gemm(lks_device *dev, const lks_gemm_args *args)
{
    (void)dev, (void)args;
    return true;
}

static bool tune_row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args)
{
    (void)dev, (void)args;
    return true;
}

/* The sampler works in its threads' own scratch. */
static size_t sample_workspace(lks_device *dev, int max_rows, int vocab)
{
    (void)dev, (void)max_rows, (void)vocab;
    return 0;
}

static void read_memory(lks_device *dev, const void *memory, size_t bytes)
{
    lks_cpu_of(dev)->simd->read(lks_cpu_of(dev), memory, bytes);
}

static unsigned row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args)
{
    return lks_cpu_of(dev)->simd->row_parallel_gemm(lks_cpu_of(dev), args);
}

/* Each of these runs the build for the device's instruction set. */
#define LKS_KERNEL(name, arguments)
#define LKS_SIMD_KERNEL(name, arguments)                                                           \
    static void lks_cpu_##name(lks_device *dev, const arguments *args)                             \
    {                                                                                              \
        lks_cpu_of(dev)->simd->name(lks_cpu_of(dev), args);                                        \
    }
#include "kernels/kernels.def"

const lks_kernels *lks_cpu_kernels(void)
{
    static const lks_kernels table = {
        .name = "cpu",
        .host_memory = true,
        .count = count,
        .open = open_device,
        .close = close_device,
        .memory = lks_cpu_memory,
        .alloc = lks_cpu_alloc,
        .free = lks_cpu_free,
        .alloc_host = lks_cpu_alloc,
        .free_host = lks_cpu_free,
        .copy = copy,
        .zero = zero,
        .unmap = lks_cpu_unmap,
        .remap = lks_cpu_remap,
        .check = nothing_failed,
        .sync = nothing_failed,
        .event_create = event_create,
        .event_destroy = event_destroy,
        .event_record = event_record,
        .event_wait = event_wait,
        .event_seconds = event_seconds,
        .range_push = range_push,
        .range_pop = range_pop,
        .read = read_memory,
        .tune_gemm = tune_gemm,
        .tune_row_parallel_gemm = tune_row_parallel_gemm,
        .attention_workspace = lks_cpu_attention_workspace,
        .experts_workspace = lks_cpu_experts_workspace,
        .sample_workspace = sample_workspace,
        .row_parallel_gemm = row_parallel_gemm,
#define LKS_KERNEL(name, arguments) .name = lks_cpu_##name,
#include "kernels/kernels.def"
    };

    return &table;
}
