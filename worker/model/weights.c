#include "worker/model/weights.h"

#include <pthread.h>

#include "base/mem.h"
#include "kernels/fp8_input.h"
#include "model/quant/kv_cache.h"
#include "worker/model/weight_loader.h"

enum { PER_LAYER = LKS_WEIGHT_KINDS - LKS_FIRST_LAYER_WEIGHT };

static int index_of(lks_weight_kind kind, int layer)
{
    return (int)kind + (kind < LKS_FIRST_LAYER_WEIGHT ? 0 : layer * PER_LAYER);
}

/* Drafts past the context's end are never kept, but they look up a position, and find zeros. */
static size_t spare_position_bytes(const lks_setup *setup, const lks_device_weight *positions)
{
    return positions->bytes ? setup->max_drafts * (positions->bytes / positions->source.rows) : 0;
}

static lks_matrix matrix_of(const lks_weight *w, lks_dtype dtype)
{
    static const lks_matrix_format formats[] = {
        [LKS_CODE_UINT4] = LKS_MATRIX_UINT4,
        [LKS_CODE_UINT8] = LKS_MATRIX_UINT8,
        [LKS_CODE_E2M1] = LKS_MATRIX_E2M1,
        [LKS_CODE_E4M3] = LKS_MATRIX_E4M3,
    };

    if (!w->code)
        return lks_dense_matrix(dtype, w->stack * w->rows, w->columns, NULL);
    return (lks_matrix){.format = w->code == LKS_CODE_E2M1 && w->e8m0_scales ? LKS_MATRIX_MXFP4
                                                                             : formats[w->code],
                        .n = w->stack * w->rows,
                        .k = w->columns,
                        .group = w->group == LKS_WHOLE_AXIS ? LKS_WHOLE_ROW : w->group,
                        .phase = w->phase};
}

static bool has_fp8_input(const lks_setup *setup, const lks_device_weight *w)
{
    return lks_setup_rounds_inputs(setup) && lks_takes_fp8_input(&w->matrix) &&
           (setup->inputs == LKS_INPUTS_FP8 || w->source.calls_for_fp8_input);
}

static lks_device_weight plan_weight(const lks_setup *setup, lks_weight source, size_t offset)
{
    /* Float32 arithmetic widens weights as it reads them, so dense ones stay as stored. */
    const bool as_stored = source.fp32 || (setup->dtype == LKS_F32 && !source.code);
    const lks_dtype dtype = as_stored ? source.dtype : setup->dtype;
    lks_matrix matrix = matrix_of(&source, dtype);

    matrix.experts = source.per_expert ? source.stack : 0;
    return (lks_device_weight){source, dtype, offset, lks_matrix_bytes(&matrix), matrix};
}

void lks_weights_plan(const lks_setup *setup, const lks_checkpoint *checkpoint, lks_weights *out)
{
    *out = (lks_weights){.count = index_of(LKS_FIRST_LAYER_WEIGHT, setup->config.layers)};
    out->items = lks_alloc(out->count, sizeof *out->items);
    for (int layer = 0; layer < setup->config.layers; layer++) {
        for (int kind = layer ? LKS_FIRST_LAYER_WEIGHT : 0; kind < LKS_WEIGHT_KINDS; kind++) {
            lks_device_weight *w = &out->items[index_of(kind, layer)];

            *w = plan_weight(
                setup, lks_shard_weight(&setup->config, checkpoint, &setup->shard, kind, layer),
                out->bytes);
            /* The head's logits stay as exact as its weights allow. */
            w->matrix.fp8_input = kind >= LKS_FIRST_LAYER_WEIGHT && has_fp8_input(setup, w);
            out->bytes += LKS_ROUND_UP(
                w->bytes + (kind == LKS_W_POSITIONS ? spare_position_bytes(setup, w) : 0),
                LKS_ALIGNMENT);
        }
    }
    out->tables_offset = out->bytes;
    out->bytes += lks_tables_layout(setup, NULL).bytes;
}

uint64_t lks_weights_shard_bytes(const lks_setup *setup, const lks_checkpoint *checkpoint)
{
    lks_weights plan;

    lks_weights_plan(setup, checkpoint, &plan);
    free(plan.items);
    return plan.tables_offset;
}

static void fill_dummy(const lks_weights *weights, lks_device *dev, const lks_device_weight *w,
                       int index)
{
    const lks_weight source = lks_weight_in_stack(&w->source, index);
    const size_t row_bytes = lks_dtype_size(w->dtype) * source.columns;
    char *first_row = weights->memory + w->offset + row_bytes * source.rows * index;

    for (int i = 0; i < source.n_pieces; i++) {
        const lks_piece *piece = &source.pieces[i];

        dev->k->fill(dev, &(lks_fill_args){
                              .dtype = w->dtype,
                              .tensor = piece->tensor,
                              .first_row = piece->first_row,
                              .first_column = piece->first_column,
                              .rows = piece->rows,
                              .columns = piece->columns,
                              .scale = piece->scale * source.factor,
                              .out = first_row + piece->to_row * row_bytes,
                              .stride = source.columns,
                              .run = piece->run,
                          });
    }
}

typedef struct {
    const lks_setup *setup;
    lks_tables on_host;
} table_job;

static void *make_tables(void *argument)
{
    const table_job *job = argument;

    lks_tables_fill(job->setup, &job->on_host);
    return NULL;
}

void lks_weights_place(lks_weights *weights, const lks_setup *setup)
{
    weights->tables = lks_tables_layout(setup, weights->memory + weights->tables_offset);
    for (int i = 0; i < weights->count; i++) {
        lks_device_weight *w = &weights->items[i];

        w->matrix.data = w->source.present ? weights->memory + w->offset : NULL;
        if (w->source.code)
            w->matrix.scales = weights->memory + lks_scales_offset(w);
    }
}

lks_status lks_weights_load(lks_weights *weights, lks_device *dev, const lks_setup *setup,
                            const lks_checkpoint *checkpoint, int threads, lks_error *err)
{
    const size_t table_bytes = weights->bytes - weights->tables_offset;
    char *staging = dev->k->alloc_host(dev, table_bytes);
    table_job job = {setup, lks_tables_layout(setup, staging)};
    pthread_t thread;

    if (!staging)
        return lks_fail(err, LKS_EFULL, "no host memory for RoPE tables of %zu bytes", table_bytes);
    lks_weights_place(weights, setup);
    for (int i = 0; i < weights->count; i++) {
        const lks_device_weight *w = &weights->items[i];

        for (int index = 0; !checkpoint && !w->source.code && index < w->source.stack; index++)
            fill_dummy(weights, dev, w, index);
    }

    /* A long context has millions of sines, which can be worked out while the files are read. */
    const bool beside = pthread_create(&thread, NULL, make_tables, &job) == 0;
    lks_status rc = lks_read_weights(weights, dev, checkpoint, threads, err);
    if (beside)
        pthread_join(thread, NULL);
    else
        make_tables(&job);
    if (rc == LKS_OK) {
        const lks_device_weight *positions = &weights->items[LKS_W_POSITIONS];
        const size_t spare = spare_position_bytes(setup, positions);

        if (spare)
            dev->k->zero(dev, weights->memory + positions->offset + positions->bytes, spare);
        lks_tables_fill_kv_scales(setup, checkpoint, &job.on_host);
        weights->digest += lks_kv_scales_hash(&setup->config, checkpoint);
        dev->k->copy(dev, weights->tables.memory, staging, table_bytes);
        rc = dev->k->sync(dev, err);
    }
    dev->k->free_host(dev, staging);
    return rc;
}

const lks_device_weight *lks_weights_get(const lks_weights *weights, lks_weight_kind kind,
                                         int layer)
{
    const bool tied = kind == LKS_W_HEAD && !weights->items[LKS_W_HEAD].source.present;

    return &weights->items[index_of(tied ? LKS_W_EMBEDDING : kind, layer)];
}

lks_matrix lks_weights_matrix(const lks_weights *weights, lks_weight_kind kind, int layer)
{
    return lks_weights_get(weights, kind, layer)->matrix;
}

bool lks_weights_alike(const lks_weights *weights, int layer, int other)
{
    for (int kind = LKS_FIRST_LAYER_WEIGHT; kind < LKS_WEIGHT_KINDS; kind++) {
        const lks_matrix a = lks_weights_matrix(weights, kind, layer);
        const lks_matrix b = lks_weights_matrix(weights, kind, other);

        if (a.format != b.format || a.n != b.n || a.k != b.k || a.group != b.group ||
            a.scale_class != b.scale_class || a.fp8_input != b.fp8_input)
            return false;
    }
    return true;
}

uint64_t lks_weights_step_bytes(const lks_weights *weights)
{
    uint64_t bytes = lks_weights_get(weights, LKS_W_HEAD, 0)->bytes;

    for (int i = 0; i < weights->count; i++) {
        if (i != LKS_W_EMBEDDING && i != LKS_W_POSITIONS && i != LKS_W_HEAD)
            bytes += weights->items[i].bytes;
    }
    return bytes - lks_weights_expert_bytes(weights);
}

uint64_t lks_weights_expert_bytes(const lks_weights *weights)
{
    uint64_t bytes = 0;

    for (int i = 0; i < weights->count; i++)
        bytes += weights->items[i].source.per_expert ? weights->items[i].bytes : 0;
    return bytes;
}

int lks_weights_fp8_products(const lks_weights *weights)
{
    int count = 0;

    for (int i = 0; i < weights->count; i++)
        count += weights->items[i].matrix.fp8_input;
    return count;
}

void lks_weights_free(lks_weights *weights)
{
    free(weights->items);
    *weights = (lks_weights){0};
}
