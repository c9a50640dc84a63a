#include "worker/rank.h"

#include "base/clock.h"
#include "base/log.h"
#include "worker/model/reduce.h"
#include "worker/start/budget.h"
#include "worker/step/upload.h"

enum {
    /* An allowance, since the driver does not say what a graph will take. */
    GRAPH_LAYER_BYTES = 128 << 10,
    MEASURE_PASSES = 5,
};

/* Far more than any cache holds. */
static const size_t measured_gpu_bytes = 2UL << 30, measured_cpu_bytes = 1UL << 30;

lks_status lks_rank_check(const lks_rank *rank, lks_error *err)
{
    const lks_device_context *context = rank->context;

    if (context->group)
        LKS_TRY(context->group->check(context->group, err));
    LKS_TRY(lks_peer_memory_check(&context->peer_memory, err));
    return context->dev->k->check(context->dev, err);
}

lks_pass lks_rank_pass(const lks_rank *rank)
{
    const lks_device_context *context = rank->context;

    return (lks_pass){.model = &rank->target,
                      .group = context->group,
                      .reduce_plan = &context->reduce_plan,
                      .peers = &context->peer_memory.peers};
}

static uint64_t graph_bytes(const lks_rank *rank)
{
    const int draft_layers = rank->draft.setup.config.layers;
    uint64_t layers = 0;

    for (int k = 0; k <= LKS_MAX_DRAFTS; k++)
        layers += (uint64_t)lks_graphs_count(&rank->graphs, k) *
                  (rank->target.setup.config.layers + 1 +
                   (k + rank->graphs.draft_follows) * (draft_layers + 1));
    return layers * GRAPH_LAYER_BYTES;
}

static uint64_t allocated_bytes(const lks_model *model)
{
    return model->weights.bytes + model->space.bytes;
}

/* A CPU gains nothing from FP8 activations, so it rounds them only when told to. */
static lks_status choose_inputs(const lks_device *dev, uint32_t asked, lks_inputs *out,
                                lks_error *err)
{
    if (asked > LKS_INPUTS_FP8)
        return lks_fail(err, LKS_EINVAL, "the coordinator named an unknown type of activations");
    if (asked == LKS_INPUTS_FP8 && !dev->fp8_inputs)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "--activation-dtype fp8 needs a Hopper GPU, without --portable-kernels");
    *out = asked == LKS_INPUTS_FP8 || (dev->fp8_inputs && !dev->k->host_memory)
               ? asked
               : LKS_INPUTS_UNQUANTISED;
    return LKS_OK;
}

static bool has_fp8_products(const lks_rank *rank)
{
    return lks_weights_fp8_products(&rank->target.weights) ||
           lks_weights_fp8_products(&rank->draft.weights);
}

/* A trainer may have removed the folder since the last workers read it. The coordinator can tell by
 * the digest. */
static lks_status plan_target(lks_rank *rank, const Lks__Wire__Setup *wire, lks_error *err)
{
    const bool stored = !wire->without_weights && (wire->updated || !wire->dummy_weights);
    lks_device *dev = rank->context->dev;
    const lks_status rc = lks_model_plan(&rank->target, dev, stored ? wire->model : NULL, err);

    if (rc == LKS_OK || !wire->weight_updates)
        return rc;
    lks_warn("%s", err->message);
    return lks_model_plan(&rank->target, dev, NULL, err);
}

static lks_status plan_models(lks_rank *rank, const Lks__Wire__Setup *wire, lks_error *err)
{
    const lks_device_context *context = rank->context;
    lks_setup *setup = &rank->target.setup;

    LKS_TRY(lks_setup_read(wire, context->host->rank, context->host->ranks, setup, err));
    LKS_TRY(choose_inputs(context->dev, wire->inputs, &setup->inputs, err));
    if (setup->has_draft_model &&
        (lks_setup_read_draft(wire, setup, &rank->draft.setup, err) != LKS_OK ||
         lks_model_plan(&rank->draft, context->dev, wire->dummy_weights ? NULL : wire->draft,
                        err) != LKS_OK))
        return lks_error_wrap(err, "the draft model");
    LKS_TRY(plan_target(rank, wire, err));
    if (setup->inputs == LKS_INPUTS_FP8 && !has_fp8_products(rank))
        return lks_fail(
            err, LKS_EUNSUPPORTED,
            "--activation-dtype fp8 needs FP8 weights, with scales for whole rows or for blocks of "
            "128 columns; --quantization fp8 makes them from a dense model");
    return LKS_OK;
}

/* A workspace and graphs for more sequences than can have a recurrent state would waste gigabytes.
 */
static void fit_seqs(lks_rank *rank, const lks_memory_budget *budget)
{
    lks_model *target = &rank->target, *draft = &rank->draft;
    const int seqs = lks_memory_budget_seqs(
        budget, &target->setup, target->setup.has_draft_model ? &draft->setup : NULL,
        target->weights.tables_offset + draft->weights.tables_offset);

    if (seqs == target->setup.max_seqs)
        return;
    lks_model_lower_seqs(target, seqs);
    if (target->setup.has_draft_model)
        lks_model_lower_seqs(draft, seqs);
}

static void fit_context(lks_rank *rank, const lks_memory_budget *budget)
{
    lks_model *target = &rank->target, *draft = &rank->draft;
    const int context = lks_memory_budget_context(
        budget, &target->setup, target->setup.has_draft_model ? &draft->setup : NULL,
        target->weights.tables_offset + draft->weights.tables_offset + graph_bytes(rank));

    if (context + target->setup.max_drafts == target->setup.max_len)
        return;
    lks_model_lower_context(target, context);
    if (target->setup.has_draft_model)
        lks_model_lower_context(draft, context);
}

static lks_status load_models(lks_rank *rank, const lks_memory_budget *budget, lks_error *err)
{
    const lks_device_context *context = rank->context;
    lks_model *target = &rank->target;
    const size_t shard_bytes = target->weights.tables_offset;
    const uint64_t other_bytes =
        allocated_bytes(target) - shard_bytes + allocated_bytes(&rank->draft) + graph_bytes(rank);

    LKS_TRY(lks_memory_budget_check(budget, &target->setup, target->checkpoint, shard_bytes,
                                    other_bytes, err));
    rank->most_shard_bytes = lks_memory_budget_weights(budget, &target->setup, other_bytes);
    LKS_TRY(lks_model_load(target, NULL, context->threads, err));
    lks_forward_tune(target);
    if (target->setup.has_draft_model) {
        LKS_TRY(lks_model_load(&rank->draft, target, context->threads, err));
        lks_forward_tune(&rank->draft);
    }
    return LKS_OK;
}

/* One of each collective that the steps will use, on the workspace's scratch. */
static void warm_collectives(lks_collective *group, const lks_rank *rank)
{
    const lks_workspace *space = &rank->target.space;
    lks_all_to_all e = {.send = space->logits, .receive = space->received_logits};

    for (size_t r = 0; r < (size_t)group->ranks; r++)
        e.to[r] = e.from[r] = (lks_extent){r * LKS_ALIGNMENT, LKS_ALIGNMENT};
    group->all_to_all(group, &e);
    group->all_gather(group, space->logits, space->received_logits, LKS_ALIGNMENT);
    if (group->ranks == 2)
        group->all_reduce(group, space->partials, rank->target.setup.config.hidden,
                          rank->target.setup.dtype);
}

/* A step of padding alone, without its collectives. */
static lks_status warm_kernels(const lks_model *model, lks_run *pinned, int rows, lks_error *err)
{
    lks_device *dev = model->dev;
    const int logits = LKS_MIN(rows, LKS_HEAD_ROWS);

    *pinned = (lks_run){.seq = -1, .n_tokens = rows, .n_logits = logits};
    dev->k->copy(dev, model->space.inbox, pinned, sizeof *pinned);
    const lks_pass pass = {.model = model,
                           .runs = lks_inbox_runs(&model->space, 0, 1),
                           .shape = {1, rows, logits, rows}};
    lks_forward(&pass);
    lks_sample(&pass);
    return dev->k->sync(dev, err);
}

static lks_status warm_model(lks_model *model, lks_error *err)
{
    lks_device *dev = model->dev;
    const int rows[] = {1, LKS_MIN(model->setup.max_rows, LKS_GATHER_ROWS), model->setup.max_rows};
    lks_run *pinned = dev->k->alloc_host(dev, sizeof *pinned);
    lks_status rc = pinned ? lks_kv_pool_create(dev, &model->setup, 1, &model->kv_pool, err)
                           : lks_fail(err, LKS_EFULL, "cannot pin host memory");

    for (size_t i = 0; i < LKS_COUNT(rows) && rc == LKS_OK; i++)
        rc = warm_kernels(model, pinned, rows[i], err);
    lks_kv_pool_free(dev, &model->kv_pool);
    dev->k->free_host(dev, pinned);
    return rc;
}

/* CUDA and NCCL load code and take memory on first use. That must happen before the free memory is
 * measured, and should not fall to the first request. */
static lks_status warm_up(lks_rank *rank, lks_error *err)
{
    lks_device *dev = rank->context->dev;

    LKS_TRY(warm_model(&rank->target, err));
    if (rank->target.setup.has_draft_model)
        LKS_TRY(warm_model(&rank->draft, err));
    if (rank->context->group) {
        lks_device_context_sum(rank->context,
                               0); /* Sleep here for slower ranks, rather than spin there. */
        warm_collectives(rank->context->group, rank);
    }
    LKS_TRY(lks_rank_check(rank, err));
    return dev->k->sync(dev, err);
}

lks_status lks_rank_load(lks_rank *rank, const lks_device_context *context,
                         const Lks__Wire__Setup *wire, Lks__Wire__Loaded *loaded, lks_error *err)
{
    const double start = lks_now();
    const lks_model *target = &rank->target, *draft = &rank->draft;
    lks_device *dev = context->dev;

    *rank = (lks_rank){.context = context};
    if (wire->weight_updates && dev->k->use_virtual_memory)
        dev->k->use_virtual_memory(dev);
    LKS_TRY(plan_models(rank, wire, err));

    const lks_memory_budget budget = lks_memory_budget_open(context, wire);

    if (wire->may_lower_seqs)
        fit_seqs(rank, &budget);
    if (dev->k->graph_begin && !wire->enforce_eager)
        rank->graphs = lks_graphs_plan(&target->setup);
    if (wire->may_lower_context)
        fit_context(rank, &budget);
    LKS_TRY(load_models(rank, &budget, err));

    const double tuned = lks_now();

    if (dev->stream)
        LKS_TRY(warm_up(rank, err));
    lks_debug("loaded and tuned %.2f GiB of weights in %.2f s, and warmed up in %.2f s; the "
              "workspace takes %.2f GiB of a budget of %.2f GiB",
              lks_gib(target->weights.bytes + draft->weights.bytes), tuned - start,
              lks_now() - tuned, lks_gib(target->space.bytes + draft->space.bytes),
              lks_gib(budget.bytes));

    loaded->device = dev->name;
    loaded->digest = target->weights.digest;
    loaded->draft_digest = draft->weights.digest;
    loaded->threads = (uint32_t)context->threads;
    loaded->fp8_products = (uint32_t)lks_weights_fp8_products(&target->weights);
    loaded->draft_fp8_products = (uint32_t)lks_weights_fp8_products(&draft->weights);
    loaded->portable = wire->portable;
    loaded->page_bytes = lks_kv_pool_page_bytes(&target->setup);
    if (target->setup.has_draft_model)
        loaded->page_bytes += lks_kv_pool_page_bytes(&draft->setup);
    loaded->max_pages = lks_memory_budget_pages(&budget, &target->setup, loaded->page_bytes,
                                                allocated_bytes(target) + allocated_bytes(draft),
                                                graph_bytes(rank));
    loaded->weight_bytes = target->weights.tables_offset + draft->weights.tables_offset;
    loaded->max_model_len = (uint32_t)(target->setup.max_len - target->setup.max_drafts);
    loaded->max_seqs = (uint32_t)target->setup.max_seqs;
    loaded->state_pages = (uint32_t)target->setup.state_pages;
    loaded->budget_bytes = budget.bytes;
    loaded->step_weight_bytes = lks_weights_step_bytes(&target->weights);
    loaded->expert_bytes = lks_weights_expert_bytes(&target->weights);
    return lks_rank_check(rank, err);
}

lks_status lks_rank_allocate(lks_rank *rank, uint32_t pages, Lks__Wire__Ready *ready,
                             lks_error *err)
{
    const double start = lks_now();
    lks_model *target = &rank->target, *draft = &rank->draft;
    lks_device *dev = rank->context->dev;

    LKS_TRY(lks_kv_pool_create(dev, &target->setup, pages, &target->kv_pool, err));
    if (target->setup.has_draft_model)
        LKS_TRY(lks_kv_pool_create(dev, &draft->setup, pages, &draft->kv_pool, err));
    LKS_TRY(lks_graphs_record(&rank->graphs, draft, lks_rank_pass(rank), err));
    LKS_TRY(dev->k->sync(dev, err));
    ready->graphs = 0;
    for (int k = 0; k <= LKS_MAX_DRAFTS; k++)
        ready->graphs += (uint32_t)lks_graphs_count(&rank->graphs, k);
    lks_debug("made %.2f GiB of pages and %u graphs in %.2f s",
              lks_gib(target->kv_pool.bytes + draft->kv_pool.bytes), ready->graphs,
              lks_now() - start);
    return LKS_OK;
}

uint64_t lks_rank_shard_room(const lks_rank *rank, uint64_t unmapped)
{
    if (rank->context->dev->k->host_memory) /* Staging asks the host for all of it. */
        return UINT64_MAX;

    const uint64_t free_bytes = lks_free_gpu_memory(rank->context);
    const uint64_t growth = free_bytes - LKS_MIN(unmapped, free_bytes);

    return LKS_MIN(rank->target.weights.tables_offset + growth, rank->most_shard_bytes);
}

lks_status lks_rank_record_again(lks_rank *rank, lks_error *err)
{
    lks_device *dev = rank->context->dev;
    const bool eager = rank->graphs.largest[0] == 0;

    lks_graphs_free(&rank->graphs, dev);
    if (!eager)
        rank->graphs = lks_graphs_plan(&rank->target.setup);
    lks_forward_tune(&rank->target);
    LKS_TRY(lks_graphs_record(&rank->graphs, &rank->draft, lks_rank_pass(rank), err));
    lks_debug("recorded the graphs again, for weights that are laid out otherwise");
    return dev->k->sync(dev, err);
}

static lks_status time_reads(const lks_device_context *context, const void *memory, size_t bytes,
                             double *bytes_per_second, lks_error *err)
{
    lks_device *dev = context->dev;
    lks_event *start = dev->k->event_create(dev), *end = dev->k->event_create(dev);
    lks_status rc = LKS_OK;

    *bytes_per_second = 0;
    for (int pass = 0; pass < MEASURE_PASSES && rc == LKS_OK; pass++) {
        lks_device_context_sum(context, 0);
        if (dev->stream) /* The timed read is then queued before the device gets to it. */
            dev->k->read(dev, memory, bytes);
        dev->k->event_record(dev, start);
        dev->k->read(dev, memory, bytes);
        dev->k->event_record(dev, end);
        rc = dev->k->event_wait(dev, end, err);
        if (rc == LKS_OK) {
            const double rate = (double)bytes / dev->k->event_seconds(dev, start, end);

            *bytes_per_second = LKS_MAX(*bytes_per_second, rate);
        }
    }
    dev->k->event_destroy(dev, start);
    dev->k->event_destroy(dev, end);
    return rc;
}

lks_status lks_rank_measure(const lks_rank *rank, double *bytes_per_second, lks_error *err)
{
    const lks_device_context *context = rank->context;
    const lks_kernels *k = context->dev->k;
    const lks_model *model = &rank->target;
    const size_t share = measured_cpu_bytes / lks_device_context_sharers(context);
    size_t free_bytes, total_bytes;

    k->memory(context->dev, &free_bytes, &total_bytes);

    const size_t wanted = k->host_memory ? share : LKS_MIN(measured_gpu_bytes, total_bytes / 4);
    const size_t enough = LKS_ROUND_UP(wanted, LKS_ALIGNMENT);

    if (model->weights.bytes >= enough)
        return time_reads(context, model->weights.memory, LKS_MIN(model->weights.bytes, 4 * enough),
                          bytes_per_second, err);
    if (!k->host_memory && model->kv_pool.bytes >= enough)
        return time_reads(context, model->kv_pool.memory, enough, bytes_per_second, err);

    void *memory = k->alloc(context->dev, enough);
    if (!memory)
        return lks_fail(err, LKS_EFULL, "no room for %.2f GiB to measure the bandwidth on",
                        lks_gib(enough));
    k->zero(context->dev, memory,
            enough); /* Host pages that were never written are all one page. */

    const lks_status rc = time_reads(context, memory, enough, bytes_per_second, err);
    k->free(context->dev, memory);
    return rc;
}

void lks_rank_free(lks_rank *rank)
{
    if (!rank->context)
        return;

    lks_device *dev = rank->context->dev;
    lks_graphs_free(&rank->graphs, dev);
    lks_model_free(&rank->draft);
    lks_model_free(&rank->target);
    *rank = (lks_rank){0};
}
