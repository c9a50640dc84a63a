#include "tests/worker/simulated_gpu.h"

#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/mem.h"

enum { ARGUMENT_BYTES = 512, GUARD_BYTES = 4096 };

typedef struct {
    void (*run)(const void *args);
    _Alignas(8) char args[ARGUMENT_BYTES];
} call;

typedef LKS_VEC(call) call_list;

struct lks_graph {
    call_list calls;
};

struct lks_event {
    size_t after; /* this many calls of the stream */
    double time;
};

typedef struct {
    char *start;
    size_t bytes;
    bool unmapped;
} block;

/* What an lks_ipc_handle holds. */
typedef struct {
    int pid, fd;
    size_t bytes;
} shared_block;

typedef struct {
    void *to;
    const void *from;
    size_t size;
    lks_dtype dtype;
} transfer;

simulated_card simulated_gpu_card = {.total_bytes = 1UL << 30};
simulated_counts simulated_gpu_counts;

static struct {
    lks_device device, *cpu;
    lks_collective *host;
    call_list stream;
    size_t queued, done; /* the stream holds the calls from `done` on */
    lks_graph *recording;
    LKS_VEC(block) blocks, mappings;
    size_t used;
} gpu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void enqueue(void (*run)(const void *), const void *args, size_t size)
{
    call c = {.run = run};

    assert(size <= sizeof c.args);
    memcpy(c.args, args, size);
    pthread_mutex_lock(&lock);
    LKS_PUSH(gpu.recording ? &gpu.recording->calls : &gpu.stream, c);
    gpu.queued += !gpu.recording;
    pthread_mutex_unlock(&lock);
}

static void protect(int access)
{
    for (size_t i = 0; i < gpu.blocks.count; i++)
        if (!gpu.blocks.items[i].unmapped)
            mprotect(gpu.blocks.items[i].start, gpu.blocks.items[i].bytes, access);
}

static void run_until(size_t end)
{
    pthread_mutex_lock(&lock);
    if (end > gpu.done) {
        const size_t count = end - gpu.done;

        protect(PROT_READ | PROT_WRITE);
        for (size_t i = 0; i < count && !simulated_gpu_card.idle; i++)
            gpu.stream.items[i].run(gpu.stream.items[i].args);
        protect(PROT_NONE);
        gpu.stream.count -= count;
        memmove(gpu.stream.items, gpu.stream.items + count, gpu.stream.count * sizeof(call));
        gpu.done = end;
    }
    pthread_mutex_unlock(&lock);
}

#define LKS_KERNEL(name, arguments)                                                                \
    static void run_##name(const void *args)                                                       \
    {                                                                                              \
        gpu.cpu->k->name(gpu.cpu, args);                                                           \
    }                                                                                              \
    static void name(lks_device *dev, const arguments *args)                                       \
    {                                                                                              \
        (void)dev;                                                                                 \
        enqueue(run_##name, args, sizeof *args);                                                   \
    }
#include "kernels/kernels.def"

static void counted_scatter(lks_device *dev, const lks_scatter_args *args)
{
    simulated_gpu_counts.scatters++;
    scatter(dev, args);
}

static void run_joined_leaves(const void *args)
{
    gpu.cpu->k->row_parallel_gemm(gpu.cpu, args);
}

/* The CPU's kernel joins all that it can. So each leaf is run as leaf 2, beside an empty leaf 3,
 * with the columns before and after it as leaves 1 and 4. */
static void run_single_leaves(const void *args)
{
    const lks_row_parallel_gemm_args *a = args;
    const size_t plane = lks_dtype_size(a->dtype) * a->rows * a->w.n;
    char *planes = aligned_alloc(16, 4 * plane);

    for (int i = 0; i < a->n_leaves; i++) {
        const int bounds[] = {0, a->bounds[i], a->bounds[i + 1], a->bounds[i + 1],
                              a->bounds[a->n_leaves]};
        lks_row_parallel_gemm_args one = *a;

        one.first_leaf = 1;
        one.n_leaves = 4;
        one.out = planes;
        memcpy(one.bounds, bounds, sizeof bounds);
        gpu.cpu->k->row_parallel_gemm(gpu.cpu, &one);
        memcpy((char *)a->out + i * plane, planes + plane, plane);
    }
    free(planes);
}

static unsigned row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *args)
{
    const bool joined = args->rows % 3 == 0;

    (void)dev;
    enqueue(joined ? run_joined_leaves : run_single_leaves, args, sizeof *args);
    return lks_subtree_mask(args->first_leaf, args->first_leaf + args->n_leaves,
                            joined ? LKS_LEAVES : 1);
}

static void run_copy(const void *args)
{
    const transfer *t = args;

    gpu.cpu->k->copy(gpu.cpu, t->to, t->from, t->size);
}

static void run_zero(const void *args)
{
    const transfer *t = args;

    gpu.cpu->k->zero(gpu.cpu, t->to, t->size);
}

static void run_read(const void *args)
{
    const transfer *t = args;

    gpu.cpu->k->read(gpu.cpu, t->from, t->size);
}

static void enqueue_transfer(void (*run)(const void *), transfer t)
{
    enqueue(run, &t, sizeof t);
}

static void copy(lks_device *dev, void *to, const void *from, size_t bytes)
{
    (void)dev;
    simulated_gpu_counts.copies++;
    enqueue_transfer(run_copy, (transfer){.to = to, .from = from, .size = bytes});
}

static void zero(lks_device *dev, void *to, size_t bytes)
{
    (void)dev;
    enqueue_transfer(run_zero, (transfer){.to = to, .size = bytes});
}

static void read_memory(lks_device *dev, const void *memory, size_t bytes)
{
    (void)dev;
    enqueue_transfer(run_read, (transfer){.from = memory, .size = bytes});
}

static void memory(lks_device *dev, size_t *free_bytes, size_t *total_bytes)
{
    simulated_card *card = &simulated_gpu_card;

    (void)dev;
    *total_bytes = card->total_bytes;
    *free_bytes = card->total_bytes - card->foreign_bytes - gpu.used -
                  (simulated_gpu_counts.tunings ? card->library_bytes : 0);
    if (card->crowded_looks > 0) {
        card->crowded_looks--;
        *free_bytes /= 10;
    }
}

static void *alloc(lks_device *dev, size_t bytes)
{
    size_t free_bytes, total_bytes;

    assert(!gpu.recording);
    memory(dev, &free_bytes, &total_bytes);
    if (bytes > free_bytes)
        return NULL;

    const block b = {mmap(NULL, bytes + GUARD_BYTES, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                     bytes, false};
    assert(b.start != MAP_FAILED);
    LKS_PUSH(&gpu.blocks, b);
    gpu.used += bytes;
    simulated_gpu_counts.allocations++;
    return b.start;
}

static void release(lks_device *dev, void *memory)
{
    (void)dev;
    for (size_t i = 0; i < gpu.blocks.count; i++) {
        block *b = &gpu.blocks.items[i];

        if (b->start == memory) {
            assert(gpu.done == gpu.queued);
            munmap(b->start, b->bytes + GUARD_BYTES);
            gpu.used -= b->unmapped ? 0 : b->bytes;
            *b = gpu.blocks.items[--gpu.blocks.count];
        }
    }
}

static block *find_block(const void *memory, size_t bytes)
{
    block *b = gpu.blocks.items;

    while (b->start != memory)
        b++;
    assert(b < gpu.blocks.items + gpu.blocks.count && b->bytes == bytes);
    return b;
}

static void unmap(lks_device *dev, void *start, size_t bytes)
{
    block *b = find_block(start, bytes);

    (void)dev;
    assert(gpu.done == gpu.queued && !b->unmapped);
    madvise(start, bytes, MADV_DONTNEED);
    b->unmapped = true;
    gpu.used -= bytes;
}

static bool remap(lks_device *dev, void *start, size_t bytes)
{
    block *b = find_block(start, bytes);

    (void)dev;
    assert(b->unmapped);
    b->unmapped = false;
    gpu.used += bytes;
    return true;
}

/* Only a block that is still all zeros can be exported. Its file stays open until the end. */
static lks_status ipc_export(lks_device *dev, void *memory, lks_ipc_handle *out, lks_error *err)
{
    shared_block shared = {.pid = getpid(), .fd = memfd_create("simulated GPU", MFD_CLOEXEC)};

    (void)dev;
    for (size_t i = 0; i < gpu.blocks.count; i++)
        shared.bytes += gpu.blocks.items[i].start == memory ? gpu.blocks.items[i].bytes : 0;
    if (ftruncate(shared.fd, (off_t)shared.bytes) != 0 ||
        mmap(memory, shared.bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, shared.fd, 0) == MAP_FAILED)
        return lks_fail(err, LKS_EUNSUPPORTED, "cannot share a simulated block");
    memcpy(out, &shared, sizeof shared);
    return LKS_OK;
}

static lks_status ipc_open(lks_device *dev, const lks_ipc_handle *handle, void **out,
                           lks_error *err)
{
    shared_block shared;
    char path[64];

    (void)dev;
    memcpy(&shared, handle, sizeof shared);
    assert(shared.pid != getpid());
    snprintf(path, sizeof path, "/proc/%d/fd/%d", shared.pid, shared.fd);

    const int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return lks_fail(err, LKS_EUNSUPPORTED, "cannot open %s", path);
    *out = mmap(NULL, shared.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert(*out != MAP_FAILED);
    close(fd);
    LKS_PUSH(&gpu.mappings, ((block){*out, shared.bytes, false}));
    return LKS_OK;
}

static void ipc_close(lks_device *dev, void *mapping)
{
    (void)dev;
    assert(gpu.done == gpu.queued);
    for (size_t i = 0; i < gpu.mappings.count; i++) {
        block *b = &gpu.mappings.items[i];

        if (b->start == mapping) {
            munmap(b->start, b->bytes);
            *b = gpu.mappings.items[--gpu.mappings.count];
        }
    }
}

static void *alloc_host(lks_device *dev, size_t bytes)
{
    (void)dev;
    simulated_gpu_counts.allocations++;
    return malloc(bytes + 1);
}

static void release_host(lks_device *dev, void *memory)
{
    (void)dev;
    assert(gpu.done == gpu.queued);
    free(memory);
}

static lks_status check(lks_device *dev, lks_error *err)
{
    (void)dev, (void)err;
    return LKS_OK;
}

static lks_status sync_stream(lks_device *dev, lks_error *err)
{
    assert(!gpu.recording);
    simulated_gpu_counts.syncs++;
    run_until(gpu.queued);
    return check(dev, err);
}

static lks_event *event_create(lks_device *dev)
{
    (void)dev;
    simulated_gpu_counts.allocations++;
    return lks_alloc(1, sizeof(lks_event));
}

static void event_destroy(lks_device *dev, lks_event *event)
{
    (void)dev;
    free(event);
}

static void run_event(const void *args)
{
    ((lks_event *)((const transfer *)args)->to)->time = lks_now();
}

static void event_record(lks_device *dev, lks_event *event)
{
    (void)dev;
    assert(!gpu.recording);
    enqueue_transfer(run_event, (transfer){.to = event});
    *event = (lks_event){.after = gpu.queued};
}

static lks_status event_wait(lks_device *dev, lks_event *event, lks_error *err)
{
    usleep(1000); /* Gives the host time to queue the next step over this one's buffers. */
    run_until(event->after);
    return check(dev, err);
}

static double event_seconds(lks_device *dev, lks_event *from, lks_event *to)
{
    (void)dev;
    assert(from->time > 0 && to->time > 0);
    return to->time - from->time;
}

static void graph_begin(lks_device *dev)
{
    (void)dev;
    assert(!gpu.recording);
    gpu.recording = lks_alloc(1, sizeof(lks_graph));
}

static lks_status graph_end(lks_device *dev, lks_graph **out, lks_error *err)
{
    *out = gpu.recording;
    gpu.recording = NULL;
    return check(dev, err);
}

static void graph_launch(lks_device *dev, lks_graph *graph)
{
    (void)dev;
    for (size_t i = 0; i < graph->calls.count; i++)
        enqueue(graph->calls.items[i].run, graph->calls.items[i].args, ARGUMENT_BYTES);
}

static void graph_destroy(lks_device *dev, lks_graph *graph)
{
    (void)dev;
    free(graph->calls.items);
    free(graph);
}

/* Tuning may overwrite its buffers, with NaNs for all that the worker knows. */
static void run_spoil(const void *args)
{
    memset(((const transfer *)args)->to, 0xff, ((const transfer *)args)->size);
}

static void spoil(const void *matrix, size_t rows, size_t columns, lks_dtype dtype)
{
    enqueue_transfer(run_spoil, (transfer){.to = (void *)matrix,
                                           .size = rows * columns * lks_dtype_size(dtype)});
}

static bool tune_gemm(lks_device *dev, const lks_gemm_args *a)
{
    (void)dev;
    simulated_gpu_counts.tunings++;
    spoil(a->x, a->rows, a->w.k, a->dtype);
    spoil(a->out, a->rows, a->out_stride, a->epilogue == LKS_EPILOGUE_F32 ? LKS_F32 : a->dtype);
    if (a->scratch)
        spoil(a->scratch, a->rows, a->w.n, a->dtype);
    return true;
}

static bool tune_row_parallel_gemm(lks_device *dev, const lks_row_parallel_gemm_args *a)
{
    (void)dev;
    simulated_gpu_counts.tunings++;
    spoil(a->x, a->rows, a->w.k, a->dtype);
    spoil(a->out, (size_t)a->n_leaves * a->rows, a->w.n, a->dtype);
    return true;
}

static lks_status open_device(const lks_device_options *options, lks_device **out, lks_error *err)
{
    simulated_gpu_counts = (simulated_counts){0};
    gpu.device = (lks_device){.k = simulated_gpu(), .name = "Simulated GPU", .stream = &gpu.stream};
    gpu.device.fp8_inputs = !options->portable; /* as on Hopper */
    *out = &gpu.device;
    return lks_cpu_kernels()->open(&(lks_device_options){.threads = 1}, &gpu.cpu, err);
}

static void close_device(lks_device *dev)
{
    (void)dev;
    assert(gpu.blocks.count == 0 && gpu.mappings.count == 0);
    gpu.cpu->k->close(gpu.cpu);
    free(gpu.stream.items);
    free(gpu.blocks.items);
    free(gpu.mappings.items);
    memset(&gpu, 0, sizeof gpu);
}

const lks_kernels *simulated_gpu(void)
{
    static lks_kernels table;
    const lks_kernels *cpu = lks_cpu_kernels();

    table = (lks_kernels){
        .name = "cuda",
        .count = cpu->count,
        .open = open_device,
        .close = close_device,
        .memory = memory,
        .alloc = alloc,
        .free = release,
        .alloc_host = alloc_host,
        .free_host = release_host,
        .copy = copy,
        .zero = zero,
        .unmap = unmap,
        .remap = remap,
        .ipc_export = ipc_export,
        .ipc_open = ipc_open,
        .ipc_close = ipc_close,
        .check = check,
        .sync = sync_stream,
        .event_create = event_create,
        .event_destroy = event_destroy,
        .event_record = event_record,
        .event_wait = event_wait,
        .event_seconds = event_seconds,
        .graph_begin = graph_begin,
        .graph_end = graph_end,
        .graph_launch = graph_launch,
        .graph_destroy = graph_destroy,
        .range_push = cpu->range_push,
        .range_pop = cpu->range_pop,
        .read = read_memory,
        .tune_gemm = tune_gemm,
        .tune_row_parallel_gemm = tune_row_parallel_gemm,
        .attention_workspace = cpu->attention_workspace,
        .experts_workspace = cpu->experts_workspace,
        .sample_workspace = cpu->sample_workspace,
        .row_parallel_gemm = row_parallel_gemm,
#define LKS_KERNEL(name, arguments) .name = (name),
#include "kernels/kernels.def"
    };
    table.scatter = counted_scatter;
    return &table;
}

static void run_all_gather(const void *args)
{
    const transfer *t = args;

    gpu.host->all_gather(gpu.host, t->from, t->to, t->size);
}

static void run_all_to_all(const void *args)
{
    gpu.host->all_to_all(gpu.host, args);
}

static void run_all_reduce(const void *args)
{
    const transfer *t = args;

    gpu.host->all_reduce(gpu.host, t->to, t->size, t->dtype);
}

static void all_gather(lks_collective *self, const void *send, void *receive, size_t bytes)
{
    (void)self;
    enqueue_transfer(run_all_gather, (transfer){.to = receive, .from = send, .size = bytes});
}

static void all_to_all(lks_collective *self, const lks_all_to_all *exchange)
{
    (void)self;
    enqueue(run_all_to_all, exchange, sizeof *exchange);
}

static void all_reduce(lks_collective *self, void *data, size_t count, lks_dtype dtype)
{
    (void)self;
    enqueue_transfer(run_all_reduce, (transfer){.to = data, .size = count, .dtype = dtype});
}

static lks_status check_group(lks_collective *self, lks_error *err)
{
    (void)self;
    return gpu.host->check(gpu.host, err);
}

static void close_group(lks_collective *self)
{
    free(self);
}

lks_collective *simulated_gpu_group(lks_collective *host)
{
    const lks_collective group = {host->rank, host->ranks, all_gather, all_to_all,
                                  all_reduce, check_group, close_group};

    gpu.host = host;
    return lks_memdup(&group, sizeof group);
}
