#include "worker/model/weights.h"

#include <pthread.h>
#include <string.h>

#include "base/mem.h"
#include "worker/model/weight_loader.h"

enum { PER_LAYER = LKS_WEIGHT_KINDS - LKS_FIRST_LAYER_WEIGHT };

static int index_of(lks_weight_kind kind, int layer)
{
    return (int)kind + (kind < LKS_FIRST_LAYER_WEIGHT ? 0 : layer * PER_LAYER);
}

/* The tables follow the weights, in this order. */
typedef struct {
    size_t rope, slopes, unused, all;
} table_bytes;

static table_bytes measure_tables(const lks_setup *setup)
{
    const lks_config *c = &setup->config;
    const size_t slopes = c->features & LKS_ALIBI ? setup->shard.q_heads : 0;
    table_bytes bytes = {
        .rope = LKS_ROUND_UP(sizeof(float) * setup->max_len * c->rope.dim, LKS_ALIGNMENT),
        .slopes = LKS_ROUND_UP(sizeof(float) * slopes, LKS_ALIGNMENT),
        .unused = c->n_unused ? LKS_ROUND_UP(c->vocab, LKS_VOCAB_BLOCK) / 8 : 0,
    };

    bytes.all = bytes.rope + bytes.slopes + bytes.unused;
    return bytes;
}

/* Drafts past the context's end are never kept, but they look up a position, and find zeros. */
static size_t spare_position_bytes(const lks_setup *setup, const lks_device_weight *positions)
{
    return positions->bytes ? setup->max_drafts * (positions->bytes / positions->source.rows) : 0;
}

void lks_weights_plan(const lks_setup *setup, const lks_checkpoint *checkpoint, lks_weights *out)
{
    *out = (lks_weights){.count = index_of(LKS_FIRST_LAYER_WEIGHT, setup->config.layers)};
    out->items = lks_alloc(out->count, sizeof *out->items);
    for (int layer = 0; layer < setup->config.layers; layer++) {
        for (int kind = layer ? LKS_FIRST_LAYER_WEIGHT : 0; kind < LKS_WEIGHT_KINDS; kind++) {
            lks_device_weight *w = &out->items[index_of(kind, layer)];

            w->source = lks_shard_weight(&setup->config, checkpoint, &setup->shard, kind, layer);
            /* Float32 arithmetic widens weights as it reads them, so they stay as stored. */
            w->dtype = w->source.fp32 || setup->dtype == LKS_F32 ? w->source.dtype : setup->dtype;
            w->offset = out->bytes;
            w->bytes = lks_dtype_size(w->dtype) * w->source.rows * w->source.columns;
            out->bytes += LKS_ROUND_UP(
                w->bytes + (kind == LKS_W_POSITIONS ? spare_position_bytes(setup, w) : 0),
                LKS_ALIGNMENT);
        }
    }
    out->tables_offset = out->bytes;
    out->bytes += measure_tables(setup).all;
}

static void fill_dummy(const lks_weights *weights, lks_device *dev, const lks_device_weight *w)
{
    const size_t row_bytes = lks_dtype_size(w->dtype) * w->source.columns;

    for (int i = 0; i < w->source.n_pieces; i++) {
        const lks_piece *piece = &w->source.pieces[i];

        dev->k->fill(dev, &(lks_fill_args){
                              .dtype = w->dtype,
                              .tensor = piece->tensor,
                              .first_row = piece->first_row,
                              .first_column = piece->first_column,
                              .rows = piece->rows,
                              .columns = piece->columns,
                              .scale = piece->scale * w->source.factor,
                              .out = weights->memory + w->offset + piece->to_row * row_bytes,
                              .stride = w->source.columns,
                              .run = piece->run,
                          });
    }
}

typedef struct {
    const lks_setup *setup;
    table_bytes bytes;
    char *memory;
} table_job;

static void *make_tables(void *argument)
{
    const table_job *job = argument;
    const lks_config *c = &job->setup->config;
    const lks_shard *shard = &job->setup->shard;
    float *slopes = (float *)(job->memory + job->bytes.rope);
    uint32_t *unused = (uint32_t *)(job->memory + job->bytes.rope + job->bytes.slopes);

    if (job->bytes.rope)
        lks_rope_table(&c->rope, job->setup->max_len, (float *)job->memory);
    for (int h = 0; job->bytes.slopes && h < shard->q_heads; h++)
        slopes[h] = lks_alibi_slope(shard->first_q_head + h, c->heads);
    memset(unused, 0, job->bytes.unused);
    for (int i = 0; i < c->n_unused; i++)
        unused[c->unused_ids[i] / 32] |= 1U << c->unused_ids[i] % 32;
    return NULL;
}

lks_status lks_weights_load(lks_weights *weights, lks_device *dev, const lks_setup *setup,
                            const lks_checkpoint *checkpoint, int threads, lks_error *err)
{
    const table_bytes bytes = measure_tables(setup);
    table_job job = {setup, bytes, dev->k->alloc_host(dev, bytes.all)};
    char *tables = weights->memory + weights->tables_offset;
    lks_status rc = LKS_OK;
    pthread_t thread;

    if (!job.memory)
        return lks_fail(err, LKS_EFULL, "no host memory for a RoPE table of %zu bytes", bytes.rope);
    weights->rope = bytes.rope ? (float *)tables : NULL;
    weights->slopes = bytes.slopes ? (float *)(tables + bytes.rope) : NULL;
    weights->unused = bytes.unused ? (uint32_t *)(tables + bytes.rope + bytes.slopes) : NULL;
    for (int i = 0; i < weights->count; i++) {
        lks_device_weight *w = &weights->items[i];

        w->data = w->source.present ? weights->memory + w->offset : NULL;
        if (!checkpoint)
            fill_dummy(weights, dev, w);
    }

    /* A long context has millions of sines, which can be worked out while the files are read. */
    const bool beside = pthread_create(&thread, NULL, make_tables, &job) == 0;
    if (checkpoint)
        rc = lks_read_weights(weights, dev, checkpoint, threads, err);
    if (beside)
        pthread_join(thread, NULL);
    else
        make_tables(&job);
    if (rc == LKS_OK) {
        const lks_device_weight *positions = &weights->items[LKS_W_POSITIONS];
        const size_t spare = spare_position_bytes(setup, positions);

        if (spare)
            dev->k->zero(dev, weights->memory + positions->offset + positions->bytes, spare);
        dev->k->copy(dev, tables, job.memory, bytes.all);
        rc = dev->k->sync(dev, err);
    }
    dev->k->free_host(dev, job.memory);
    return rc;
}

const lks_device_weight *lks_weights_get(const lks_weights *weights, lks_weight_kind kind,
                                         int layer)
{
    const bool tied = kind == LKS_W_HEAD && !weights->items[LKS_W_HEAD].source.present;

    return &weights->items[index_of(tied ? LKS_W_EMBEDDING : kind, layer)];
}

uint64_t lks_weights_step_bytes(const lks_weights *weights)
{
    uint64_t bytes = lks_weights_get(weights, LKS_W_HEAD, 0)->bytes;

    for (int i = 0; i < weights->count; i++) {
        if (i != LKS_W_EMBEDDING && i != LKS_W_POSITIONS && i != LKS_W_HEAD)
            bytes += weights->items[i].bytes;
    }
    return bytes;
}

void lks_weights_free(lks_weights *weights)
{
    free(weights->items);
    *weights = (lks_weights){0};
}
