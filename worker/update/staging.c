#include "worker/update/staging.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "base/thread.h"
#include "model/identity.h"
#include "model/successor.h"

struct lks_staging {
    lks_rank *rank;
    lks_host_copy *copy;
    pthread_t thread;
    bool running;
    atomic_bool finished;

    /* The thread's, while it runs. */
    Lks__Wire__Stage *order;
    char *received;
    uint64_t room;
    lks_device *host;
    lks_weights
        weights; /* in `copy` if they are laid out as the old, or else in a block of host's */
    lks_identity *identity; /* on rank 0 */
    uint64_t digests[LKS_MAX_RANKS];
    lks_error refusal;
};

lks_staging *lks_staging_create(lks_rank *rank, lks_host_copy *copy)
{
    lks_staging *s = lks_alloc(1, sizeof *s);

    s->rank = rank;
    s->copy = copy;
    return s;
}

static void discard(lks_staging *s)
{
    if (s->weights.memory != s->copy->memory)
        lks_cpu_kernels()->free(s->host, s->weights.memory);
    lks_weights_free(&s->weights);
    lks_identity_destroy(s->identity);
    s->identity = NULL;
    if (s->order)
        lks__wire__stage__free_unpacked(s->order, NULL);
    s->order = NULL;
    free(s->received);
    s->received = NULL;
}

void lks_staging_destroy(lks_staging *s)
{
    if (s->running)
        pthread_join(s->thread, NULL);
    discard(s);
    if (s->host)
        s->host->k->close(s->host);
    free(s);
}

/* Staging. */

/* `as_loaded` also compares what only loading finds out, which a graph has among its arguments. */
static bool have_one_layout(const lks_weights *a, const lks_weights *b, bool as_loaded)
{
    bool same = a->count == b->count && a->bytes == b->bytes;

    for (int i = 0; same && i < a->count; i++) {
        const lks_matrix *x = &a->items[i].matrix, *y = &b->items[i].matrix;

        same = a->items[i].offset == b->items[i].offset && a->items[i].bytes == b->items[i].bytes &&
               x->format == y->format && x->group == y->group && x->phase == y->phase &&
               x->fp8_input == y->fp8_input && (!as_loaded || x->scale_class == y->scale_class);
    }
    return same;
}

static lks_status open_checkpoint(const lks_staging *s, lks_checkpoint **out, lks_error *err)
{
    const lks_config *config = &s->rank->target.setup.config;
    const Lks__Wire__Stage *order = s->order;

    if (!order->dir[0])
        return lks_successor_open_received(s->received, order->header, config, out, err);
    if (order->refuse_adapter)
        LKS_TRY(lks_refuse_adapter(order->dir, err));
    LKS_TRY(lks_successor_check_config(order->dir,
                                       order->hf_overrides[0] ? order->hf_overrides : NULL,
                                       order->config_identity, err));
    return lks_successor_open(order->dir, config, out, err);
}

static lks_status load_shard(lks_staging *s, const lks_checkpoint *checkpoint, lks_error *err)
{
    const lks_model *model = &s->rank->target;
    lks_weights *weights = &s->weights;

    lks_weights_plan(&model->setup, checkpoint, weights);
    if (weights->tables_offset > s->room)
        return lks_fail(
            err, LKS_EINVAL,
            "the new weights do not fit: they are quantised otherwise than the old, and "
            "take %.1f MB of the GPU in place of %.1f MB, where there is room for %.1f "
            "MB; restart the server on them",
            1e-6 * (double)weights->tables_offset, 1e-6 * (double)model->weights.tables_offset,
            1e-6 * (double)s->room);
    /* Loading leaves the gaps between weights alone, and there the copy has zeros. */
    if (s->copy->memory && have_one_layout(weights, &model->weights, false)) {
        weights->memory = s->copy->memory;
    } else {
        LKS_TRY(lks_check_host_memory(weights->bytes, "loading the new weights", err));
        weights->memory = s->host->k->alloc(s->host, weights->bytes);
        if (!weights->memory)
            return lks_fail(err, LKS_EFULL, "there is no host memory for the new weights");
    }
    return lks_weights_load(weights, s->host, &model->setup, checkpoint, s->rank->context->threads,
                            err);
}

static lks_status stage(lks_staging *s, lks_error *err)
{
    const lks_setup *setup = &s->rank->target.setup;
    lks_checkpoint *checkpoint;

    LKS_TRY(open_checkpoint(s, &checkpoint, err));
    if (setup->shard.rank == 0)
        s->identity = lks_identity_start(&setup->config, checkpoint);

    const lks_status rc = load_shard(s, checkpoint, err);

    if (!s->identity)
        lks_checkpoint_close(checkpoint);
    for (int r = 0; s->identity && rc == LKS_OK && r < setup->shard.ranks; r++) {
        const lks_shard shard = lks_shard_plan(&setup->config, r, setup->shard.ranks);

        s->digests[r] = lks_identity_digest(s->identity, &shard);
    }
    return rc;
}

static void *run(void *staging)
{
    lks_staging *s = staging;
    const double start = lks_now();

    s->refusal.status = stage(s, &s->refusal);
    if (s->refusal.status == LKS_OK)
        lks_debug("staged %.2f GiB of weights in %.2f s", lks_gib(s->weights.bytes),
                  lks_now() - start);
    else
        discard(s);
    s->finished = true;
    return NULL;
}

static Lks__Wire__Stage *copy_order(const Lks__Wire__Stage *stage)
{
    uint8_t *packed = lks_alloc(lks__wire__stage__get_packed_size(stage), 1);
    Lks__Wire__Stage *copy =
        lks__wire__stage__unpack(NULL, lks__wire__stage__pack(stage, packed), packed);

    free(packed);
    return copy;
}

lks_status lks_staging_start(lks_staging *s, const Lks__Wire__Stage *stage, const char *received,
                             uint64_t room, lks_error *err)
{
    discard(s);
    if (!s->host)
        LKS_TRY(lks_cpu_kernels()->open(&(lks_device_options){.threads = 1}, &s->host, err));
    s->order = copy_order(stage);
    s->received = lks_strdup(received);
    s->room = room;
    s->finished = false;
    LKS_TRY(lks_start_thread(&s->thread, run, s, err));
    s->running = true;
    return LKS_OK;
}

bool lks_staging_collect(lks_staging *s, Lks__Wire__OrderDone *done, lks_error *refusal)
{
    if (!s->running)
        return true;
    if (!s->finished)
        return false;
    pthread_join(s->thread, NULL);
    s->running = false;
    *refusal = s->refusal;
    done->digest = s->weights.digest;
    if (s->identity) {
        const lks_file_names files = lks_identity_files(s->identity);

        done->identity = lks_identity_get(s->identity);
        done->fp8_products = (uint32_t)lks_weights_fp8_products(&s->weights);
        done->digests = s->digests;
        done->n_digests = (size_t)s->rank->target.setup.shard.ranks;
        done->weight_files = files.items;
        done->n_weight_files = files.count;
    }
    return true;
}

/* Committing. */

/* The ranks' graphs have collectives in them, so all record theirs again if one does. */
static bool keeps_layout_everywhere(const lks_staging *s)
{
    lks_collective *host = s->rank->context->host;
    bool all[LKS_MAX_RANKS], same = have_one_layout(&s->weights, &s->rank->target.weights, true);

    host->all_gather(host, &same, all, sizeof same);
    for (int r = 0; r < host->ranks; r++)
        same &= all[r];
    return same;
}

/* Gives the model the staged weights, at `memory`. Their host memory stays the staging's. */
static void hand_over(lks_staging *s, char *memory)
{
    lks_model *model = &s->rank->target;

    lks_weights_free(&model->weights);
    model->weights = s->weights;
    model->weights.memory = memory;
    lks_weights_place(&model->weights, &model->setup);
    s->weights = (lks_weights){.memory = s->weights.memory};
}

static lks_status upload(lks_staging *s, char *memory, lks_error *err)
{
    lks_device *dev = s->rank->context->dev;

    dev->k->copy(dev, memory, s->weights.memory, s->weights.bytes);
    hand_over(s, memory);
    return dev->k->sync(dev, err);
}

/* For weights that are quantised otherwise than the old, or than the stand-ins for missing ones. */
static lks_status upload_anew(lks_staging *s, lks_error *err)
{
    lks_model *model = &s->rank->target;
    lks_device *dev = model->dev;

    dev->k->free(dev, model->weights.memory);
    model->weights.memory = dev->k->alloc(dev, s->weights.bytes);
    if (!model->weights.memory)
        return lks_fail(err, LKS_EFULL, "cannot allocate %.2f GiB for the new weights",
                        lks_gib(s->weights.bytes));
    LKS_TRY(upload(s, model->weights.memory, err));
    if (s->weights.memory != s->copy->memory) {
        discard(s);
        LKS_TRY(lks_host_copy_fit(s->copy, model, err));
    }
    return lks_rank_record_again(s->rank, err);
}

/* On the CPU, the staged block itself takes the old one's place. */
static void swap_blocks(lks_staging *s)
{
    lks_model *model = &s->rank->target;
    char *old = model->weights.memory;

    hand_over(s, s->weights.memory);
    s->weights.memory = old;
}

lks_status lks_staging_commit(lks_staging *s, lks_error *err)
{
    lks_model *model = &s->rank->target;

    if (!s->weights.items)
        return lks_fail(err, LKS_ESTATE, "no weights have been staged");
    if (model->dev->k->host_memory)
        swap_blocks(s);
    else if (keeps_layout_everywhere(s))
        LKS_TRY(upload(s, model->weights.memory, err));
    else
        LKS_TRY(upload_anew(s, err));
    discard(s);
    return LKS_OK;
}
