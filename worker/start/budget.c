#include "worker/start/budget.h"

#include <stdio.h>
#include <unistd.h>

#include "worker/model/kv_pool.h"
#include "worker/model/weights.h"
#include "worker/model/workspace.h"

enum {
    /* CUDA does not say who holds memory. Up to this much of what is in use before NCCL is
     * taken for this rank's context, and the rest for other programs'. */
    CONTEXT_BYTES = 1 << 30,
    GPU_MARGIN = 128 << 20, /* left free even by a fraction of 1, for kernels that load late */
    CPU_CACHE_BYTES = 1 << 30,
    CPU_STATES = 4,       /* recurrent ones, beside those bytes */
    USEFUL_TOKENS = 2048, /* the context that a suggested number of ranks must hold */
    POLLS = 600,          /* for 30 s in all, while earlier ranks give back their memory */
    POLL_MICROSECONDS = 50000,
};

/* What goes while NCCL connects is taken for NCCL's, up to this much. On eight GPUs it holds about
 * half of that. */
static const uint64_t most_nccl_bytes = 8UL << 30;

static uint64_t less(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

static lks_memory_budget measure(const lks_device_context *context, double gpu_fraction)
{
    const uint64_t sharers = lks_device_context_sharers(context);
    size_t free_bytes, total_bytes;

    context->dev->k->memory(context->dev, &free_bytes, &total_bytes);

    lks_memory_budget budget = {
        .context = context, .bytes = free_bytes / sharers, .first_free = free_bytes};
    if (!context->dev->k->host_memory) {
        const uint64_t asked = (uint64_t)(gpu_fraction * (double)total_bytes) / sharers;

        const uint64_t group =
            LKS_MIN(less(context->free_before_group, free_bytes) / sharers, most_nccl_bytes);

        budget.overhead =
            group + LKS_MIN((total_bytes - free_bytes) / sharers - group, CONTEXT_BYTES);
        budget.bytes = LKS_MIN(asked, less(budget.bytes + budget.overhead, GPU_MARGIN));
    }
    return budget;
}

lks_memory_budget lks_memory_budget_open(const lks_device_context *context,
                                         const Lks__Wire__Setup *wire)
{
    const uint64_t awaited =
        context->dev->k->host_memory ? 0 : less(wire->earlier_budget_bytes, GPU_MARGIN);

    /* Measure after every rank has its context, and before any allocates. */
    lks_device_context_sum(context, 0);

    lks_memory_budget budget = measure(context, wire->gpu_memory_utilization);
    for (int i = 0; i < POLLS && budget.bytes < awaited; i++) {
        usleep(POLL_MICROSECONDS);
        budget = measure(context, wire->gpu_memory_utilization);
    }
    lks_device_context_sum(context, 0);
    return budget;
}

static uint64_t state_bytes(const lks_setup *setup)
{
    return setup->state_pages * lks_kv_pool_page_bytes(setup);
}

/* The most that one of `ranks` needs for its weights, its workspace and a useful cache. */
static uint64_t largest_share(lks_device *dev, lks_setup setup, const lks_checkpoint *checkpoint,
                              int ranks)
{
    const uint64_t tokens = LKS_MIN(setup.max_len, USEFUL_TOKENS);
    uint64_t most = 0;

    for (int rank = 0; rank < ranks; rank++) {
        lks_setup_set_rank(&setup, rank, ranks);

        const uint64_t bytes = lks_weights_shard_bytes(&setup, checkpoint) +
                               lks_workspace_layout(dev, &setup, NULL).bytes + state_bytes(&setup) +
                               tokens * setup.page_tables *
                                   lks_shard_token_bytes(&setup.config, &setup.shard, setup.dtype);
        most = LKS_MAX(most, bytes);
    }
    return most;
}

static void suggest(const lks_memory_budget *budget, const lks_setup *setup,
                    const lks_checkpoint *checkpoint, uint64_t other_bytes, char *remedy,
                    size_t size)
{
    lks_device *dev = budget->context->dev;
    /* Of the other bytes, only the workspace changes with the number of ranks. */
    const uint64_t room =
        less(budget->bytes, other_bytes - lks_workspace_layout(dev, setup, NULL).bytes);
    int ranks = setup->shard.ranks + 1;

    while (ranks <= LKS_MAX_RANKS && largest_share(dev, *setup, checkpoint, ranks) > room)
        ranks++;
    if (dev->k->host_memory)
        snprintf(remedy, size, "free some memory, or use a smaller model");
    else if (lks_device_context_sharers(budget->context) > 1)
        snprintf(remedy, size, "--share-gpu divides one GPU's memory among the ranks");
    else if (ranks <= LKS_MAX_RANKS)
        snprintf(remedy, size, "it fits with --tp %d", ranks);
    else
        snprintf(remedy, size,
                 "no --tp up to %d is enough: raise --gpu-memory-utilization, or free the GPU",
                 LKS_MAX_RANKS);
}

uint64_t lks_memory_budget_weights(const lks_memory_budget *budget, const lks_setup *setup,
                                   uint64_t other_bytes)
{
    return less(budget->bytes, budget->overhead + other_bytes + state_bytes(setup) +
                                   setup->page_tables * lks_kv_pool_page_bytes(setup));
}

lks_status lks_memory_budget_check(const lks_memory_budget *budget, const lks_setup *setup,
                                   const lks_checkpoint *checkpoint, uint64_t weight_bytes,
                                   uint64_t other_bytes, lks_error *err)
{
    const uint64_t others = other_bytes + budget->overhead;
    char remedy[128];

    if (weight_bytes <= lks_memory_budget_weights(budget, setup, other_bytes))
        return LKS_OK;
    suggest(budget, setup, checkpoint, others, remedy, sizeof remedy);
    return lks_fail(err, LKS_EFULL,
                    "the model does not fit: at --tp %d a rank needs %.2f GiB for weights and %.2f "
                    "GiB to work in (which --max-num-batched-tokens, --max-num-seqs and "
                    "--max-model-len set), and may use %.2f GiB; %s",
                    setup->shard.ranks, lks_gib(weight_bytes), lks_gib(others),
                    lks_gib(budget->bytes), remedy);
}

/* The tables that grow with the context, and the pages of one sequence that fills it. */
static uint64_t context_bytes(lks_device *dev, lks_setup setup, int context)
{
    int full_groups = 0;

    lks_setup_set_context(&setup, context);
    for (int g = 0; g < setup.config.n_cache_groups; g++)
        full_groups += !setup.config.cache_groups[g].window;
    return lks_tables_layout(&setup, NULL).bytes + lks_workspace_layout(dev, &setup, NULL).bytes +
           full_groups * lks_kv_pool_page_bytes(&setup) * (context / setup.page_size) +
           state_bytes(&setup);
}

static int least_of_ranks(const lks_memory_budget *budget, int own)
{
    lks_collective *host = budget->context->host;
    int all[LKS_MAX_RANKS];

    host->all_gather(host, &own, all, sizeof own);
    for (int r = 0; r < host->ranks; r++)
        own = LKS_MIN(own, all[r]);
    return own;
}

int lks_memory_budget_seqs(const lks_memory_budget *budget, const lks_setup *target,
                           const lks_setup *draft, uint64_t fixed_bytes)
{
    if (!target->state_pages)
        return target->max_seqs;

    const uint64_t each = state_bytes(target) + (draft ? state_bytes(draft) : 0);
    const uint64_t fit = less(budget->bytes, budget->overhead + fixed_bytes) / each;

    return least_of_ranks(budget, (int)LKS_MIN(LKS_MAX(fit, 1), (uint64_t)target->max_seqs));
}

/* In pages; `most` if all of those fit, or none. */
static int longest_context(const lks_memory_budget *budget, const lks_setup *target,
                           const lks_setup *draft, uint64_t fixed_bytes, int most)
{
    lks_device *dev = budget->context->dev;
    int fits = 0, too_long = most + 1;

    for (int pages = most; fits + 1 < too_long; pages = (fits + too_long) / 2) {
        const int context = pages * target->page_size;
        const uint64_t bytes = budget->overhead + fixed_bytes +
                               context_bytes(dev, *target, context) +
                               (draft ? context_bytes(dev, *draft, context) : 0);

        *(bytes <= budget->bytes ? &fits : &too_long) = pages;
    }
    return fits ? fits : most;
}

int lks_memory_budget_context(const lks_memory_budget *budget, const lks_setup *target,
                              const lks_setup *draft, uint64_t fixed_bytes)
{
    const int context = target->max_len - target->max_drafts;

    /* Untouched tables cost a CPU nothing, and windows alone need few pages for any length. */
    if (budget->context->dev->k->host_memory || target->config.cache_groups[0].window)
        return context;

    const int pages = longest_context(budget, target, draft, fixed_bytes,
                                      LKS_CEIL_DIV(context, target->page_size));

    return LKS_MIN(context, least_of_ranks(budget, pages) * target->page_size);
}

uint64_t lks_memory_budget_pages(const lks_memory_budget *budget, const lks_setup *setup,
                                 uint64_t page_bytes, uint64_t allocated, uint64_t reserved)
{
    lks_device *dev = budget->context->dev;
    const uint64_t all_allocated = lks_device_context_sum(budget->context, allocated);
    uint64_t room = less(budget->bytes, budget->overhead + allocated + reserved);
    uint64_t most = lks_kv_pool_most_pages(setup);

    if (dev->k->host_memory) {
        const uint64_t per_seq = (uint64_t)setup->page_tables * setup->max_pages +
                                 (uint64_t)LKS_STATE_TABLES_PER_SEQ * setup->state_pages;

        room = LKS_MIN(room, CPU_CACHE_BYTES + CPU_STATES * page_bytes * setup->state_pages);
        most = LKS_MIN(most, setup->max_seqs * per_seq);
    } else {
        size_t free_bytes, total_bytes;

        dev->k->memory(dev, &free_bytes, &total_bytes);
        room = less(room, less(budget->first_free, free_bytes + all_allocated) /
                              lks_device_context_sharers(budget->context));
    }
    return page_bytes ? LKS_MIN(most, room / page_bytes) : most;
}

uint64_t lks_free_gpu_memory(const lks_device_context *context)
{
    size_t free_bytes, total_bytes;

    context->dev->k->memory(context->dev, &free_bytes, &total_bytes);
    return less(free_bytes, GPU_MARGIN) / lks_device_context_sharers(context);
}
