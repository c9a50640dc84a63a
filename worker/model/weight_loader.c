/* The block is filled a window at a time. Threads cut a window's rows out of the files into one
 * pinned buffer while the device copies the window before from the other. */
#include "worker/model/weight_loader.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/mem.h"

enum {
    WINDOW_BYTES = 64 << 20,
    SLICE_BYTES = 1 << 20,
    SLICE_STRIPS = 4, /* at least, as AWQ and GPTQ keep a column's rows together */
    MAX_THREADS = 16,
    WINDOWS_MAPPED = 4, /* the files' pages count as this process's memory until they are dropped */
};

enum { DATA, SCALES, EXTENTS };

/* Whole rows of one matrix of a weight's stack. */
typedef struct {
    lks_device_weight *weight;
    int index, first_row, rows;
    size_t offsets[EXTENTS], bytes[EXTENTS]; /* in the block */
    char *out[EXTENTS];                      /* where the threads write them */
    lks_scale_class scale_class;
} slice;

typedef LKS_VEC(slice) slice_list;

typedef struct {
    const lks_checkpoint *checkpoint;
    slice *slices;
    size_t count;
    atomic_size_t next;
    _Atomic uint64_t digest;
    atomic_bool failed;
    lks_error *err; /* for the thread that sets `failed` */
} window;

typedef struct {
    char *memory;
    lks_event *copied;
} staging;

/* A unit is a row, or a strip if the weight is quantised. */
static void cut_matrix(lks_device_weight *w, int index, slice_list *list)
{
    const bool coded = w->source.code;
    const int unit_rows = coded ? LKS_STRIP_ROWS : 1,
              units = LKS_CEIL_DIV(w->source.rows, unit_rows);
    const size_t data =
        coded ? lks_strip_code_bytes(&w->matrix) : w->matrix.k * lks_dtype_size(w->dtype);
    const size_t scales = coded ? lks_strip_scale_bytes(&w->matrix) : 0;

    if (data == 0) /* The rank has none of its columns. */
        return;

    const int most = LKS_ROUND_UP((int)LKS_CEIL_DIV(SLICE_BYTES, data), coded ? SLICE_STRIPS : 1);

    for (int unit = 0; unit < units; unit += most) {
        const int n = LKS_MIN(most, units - unit);
        const size_t before = (size_t)index * units + unit;

        LKS_PUSH(list, (slice){
                           .weight = w,
                           .index = index,
                           .first_row = unit * unit_rows,
                           .rows = n * unit_rows,
                           .offsets = {w->offset + before * data,
                                       coded ? lks_scales_offset(w) + before * scales : 0},
                           .bytes = {n * data, n * scales},
                       });
    }
}

static lks_status read_strips(const lks_checkpoint *checkpoint, const lks_weight *source, slice *s,
                              uint64_t *digest, lks_error *err)
{
    const lks_matrix *m = &s->weight->matrix;
    const int groups = lks_matrix_groups(m);
    const lks_codes rows = lks_codes_alloc(s->rows, m->k, groups);
    const lks_status rc =
        lks_weight_read_codes(checkpoint, source, s->first_row, s->rows, rows, digest, err);

    s->scale_class = LKS_SCALES_SYMMETRIC;
    for (size_t strip = 0, row = 0; rc == LKS_OK && row < (size_t)s->rows;
         strip++, row += LKS_STRIP_ROWS) {
        const lks_strip plain = {rows.codes + row * m->k, rows.scales + row * groups,
                                 rows.zeros + row * groups};
        const lks_scale_class found = lks_matrix_classify_strip(m, plain, s->weight->dtype);

        s->scale_class = LKS_MIN(s->scale_class, found);
        lks_matrix_pack_strip(m, plain, s->out[DATA] + strip * lks_strip_code_bytes(m),
                              s->out[SCALES] + strip * lks_strip_scale_bytes(m));
    }
    lks_codes_free(rows);
    return rc;
}

static lks_status read_slice(const lks_checkpoint *checkpoint, slice *s, uint64_t *digest,
                             lks_error *err)
{
    const lks_device_weight *w = s->weight;
    const lks_weight source = lks_weight_in_stack(&w->source, s->index);

    return source.code ? read_strips(checkpoint, &source, s, digest, err)
                       : lks_weight_read(checkpoint, &source, s->first_row, s->rows, w->dtype,
                                         s->out[DATA], digest, err);
}

static void *read_slices(void *argument)
{
    window *w = argument;
    uint64_t digest = 0;
    lks_error err;

    for (size_t i; !w->failed && (i = atomic_fetch_add(&w->next, 1)) < w->count;) {
        if (read_slice(w->checkpoint, &w->slices[i], &digest, &err) != LKS_OK &&
            !atomic_exchange(&w->failed, true))
            *w->err = err;
    }
    w->digest += digest;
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

/* Takes as many slices as a window holds, and gives them their places in `buffer`. Without one, the
 * rows go straight to the block. */
static size_t place_slices(slice *slices, size_t most, char *block, char *buffer)
{
    size_t count = 0, used = 0;

    for (slice *s = slices; count < most; count++, s++) {
        if (count > 0 && used + s->bytes[DATA] + s->bytes[SCALES] > WINDOW_BYTES)
            break;
        for (int i = 0; i < EXTENTS; i++) {
            s->out[i] = buffer ? buffer + used : block + s->offsets[i];
            used += s->bytes[i];
        }
    }
    return count;
}

static void copy_window(const window *w, lks_device *dev, char *block)
{
    for (const slice *s = w->slices; s < w->slices + w->count; s++) {
        for (int i = 0; i < EXTENTS && s->bytes[i]; i++)
            dev->k->copy(dev, block + s->offsets[i], s->out[i], s->bytes[i]);
    }
}

static lks_status read_windows(lks_weights *weights, lks_device *dev,
                               const lks_checkpoint *checkpoint, int threads,
                               const slice_list *list, const staging buffers[2], lks_error *err)
{
    for (size_t first = 0, turn = 0; first < list->count; turn++) {
        const staging *buffer = &buffers[turn % 2];
        window w = {.checkpoint = checkpoint, .slices = list->items + first, .err = err};

        w.count = place_slices(w.slices, list->count - first, weights->memory, buffer->memory);
        if (buffer->memory && turn >= 2)
            LKS_TRY(dev->k->event_wait(dev, buffer->copied, err));
        read_window(&w, threads);
        if (w.failed) {
            dev->k->sync(dev, &(lks_error){0}); /* The other buffer may still be in use. */
            return err->status;
        }
        weights->digest += w.digest;
        if (buffer->memory) {
            copy_window(&w, dev, weights->memory);
            dev->k->event_record(dev, buffer->copied);
        }
        if (checkpoint && (turn + 1) % WINDOWS_MAPPED == 0)
            lks_checkpoint_drop_pages(checkpoint);
        first += w.count;
    }
    return dev->k->sync(dev, err);
}

static slice_list cut(lks_weights *weights, bool dummy)
{
    slice_list list = {0};

    for (lks_device_weight *w = weights->items; w < weights->items + weights->count; w++) {
        for (int index = 0; (w->source.code || !dummy) && index < w->source.stack; index++)
            cut_matrix(w, index, &list);
    }
    return list;
}

/* A matrix takes the least class of its slices. */
static void classify_scales(const slice_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        const slice *s = &list->items[i];
        lks_matrix *m = &s->weight->matrix;

        if (s->offsets[DATA] == s->weight->offset || s->scale_class < m->scale_class)
            m->scale_class = s->scale_class;
    }
}

lks_status lks_read_weights(lks_weights *weights, lks_device *dev, const lks_checkpoint *checkpoint,
                            int threads, lks_error *err)
{
    const slice_list list = cut(weights, !checkpoint);
    const int n_buffers = dev->k->host_memory || list.count == 0 ? 0 : 2;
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
    classify_scales(&list);
    free(list.items);
    return rc;
}
