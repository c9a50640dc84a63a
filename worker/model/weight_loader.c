/* The block is filled a window at a time. Threads cut a window's rows out of the files into one
 * pinned buffer while the device copies the window before from the other. */
#include "worker/model/weight_loader.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/mem.h"

enum {
    WINDOW_BYTES = 64 << 20,
    SLICE_BYTES = 1 << 20,
    MAX_THREADS = 16,
    WINDOWS_MAPPED = 4, /* the files' pages count as this process's memory until they are dropped */
};

/* Whole rows of one weight. */
typedef struct {
    const lks_device_weight *weight;
    int first_row, rows;
    size_t offset, end; /* in the block */
} slice;

typedef LKS_VEC(slice) slice_list;

typedef struct {
    const lks_checkpoint *checkpoint;
    const slice *slices;
    size_t count;
    char *out; /* where the first slice goes */
    atomic_size_t next;
    _Atomic uint64_t digest;
} window;

typedef struct {
    char *memory;
    lks_event *copied;
} staging;

static slice_list cut(const lks_weights *weights)
{
    slice_list list = {0};

    for (const lks_device_weight *w = weights->items; w < weights->items + weights->count; w++) {
        if (!w->bytes)
            continue;

        const size_t row_bytes = w->bytes / w->source.rows;
        const int most = (int)LKS_CEIL_DIV(SLICE_BYTES, row_bytes);
        for (int row = 0; row < w->source.rows; row += most) {
            const int rows = LKS_MIN(most, w->source.rows - row);
            const size_t offset = w->offset + row * row_bytes;

            LKS_PUSH(&list, (slice){w, row, rows, offset, offset + rows * row_bytes});
        }
    }
    return list;
}

static void *read_slices(void *argument)
{
    window *w = argument;

    for (size_t i; (i = atomic_fetch_add(&w->next, 1)) < w->count;) {
        const slice *s = &w->slices[i];

        w->digest += lks_weight_read(w->checkpoint, &s->weight->source, s->first_row, s->rows,
                                     s->weight->dtype, w->out + (s->offset - w->slices[0].offset));
    }
    return NULL;
}

static void read_window(window *w, int threads)
{
    pthread_t helpers[MAX_THREADS];
    int started = 0;

    while (started + 1 < LKS_MIN(threads, MAX_THREADS) &&
           pthread_create(&helpers[started], NULL, read_slices, w) == 0)
        started++;
    read_slices(w);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}

/* Without buffers, the rows go straight to their place. */
static lks_status read_windows(lks_weights *weights, lks_device *dev,
                               const lks_checkpoint *checkpoint, int threads,
                               const slice_list *list, const staging buffers[2], lks_error *err)
{
    for (size_t first = 0, turn = 0; first < list->count; turn++) {
        const staging *buffer = &buffers[turn % 2];
        const slice *slices = list->items + first;
        char *destination = weights->memory + slices->offset;
        window w = {checkpoint, slices, 1, buffer->memory ? buffer->memory : destination, 0, 0};

        while (first + w.count < list->count &&
               slices[w.count].end - slices->offset <= WINDOW_BYTES)
            w.count++;
        if (buffer->memory && turn >= 2)
            LKS_TRY(dev->k->event_wait(dev, buffer->copied, err));
        read_window(&w, threads);
        weights->digest += w.digest;
        if (buffer->memory) {
            dev->k->copy(dev, destination, buffer->memory,
                         slices[w.count - 1].end - slices->offset);
            dev->k->event_record(dev, buffer->copied);
        }
        if ((turn + 1) % WINDOWS_MAPPED == 0)
            lks_checkpoint_drop_pages(checkpoint);
        first += w.count;
    }
    return dev->k->sync(dev, err);
}

lks_status lks_read_weights(lks_weights *weights, lks_device *dev, const lks_checkpoint *checkpoint,
                            int threads, lks_error *err)
{
    const int n_buffers = dev->k->host_memory ? 0 : 2;
    slice_list list = cut(weights);
    staging buffers[2] = {0};
    lks_status rc = LKS_OK;

    for (int i = 0; i < n_buffers; i++) {
        buffers[i].memory = dev->k->alloc_host(dev, LKS_MIN(WINDOW_BYTES, weights->bytes));
        buffers[i].copied = dev->k->event_create(dev);
        if (!buffers[i].memory)
            rc = lks_fail(err, LKS_EFULL, "cannot pin host memory to load the weights through");
    }
    if (rc == LKS_OK)
        rc = read_windows(weights, dev, checkpoint, threads, &list, buffers, err);
    for (int i = 0; i < n_buffers; i++) {
        dev->k->event_destroy(dev, buffers[i].copied);
        dev->k->free_host(dev, buffers[i].memory);
    }
    free(list.items);
    return rc;
}
