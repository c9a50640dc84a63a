#include "coordinator/runtime/limits.h"

#include "base/log.h"
#include "coordinator/engine/engine.h"

enum {
    /* Bounds the engine's own tables, which a tiny model on a large GPU would make huge. */
    DEFAULT_MAX_CACHE_TOKENS = 1 << 24,
    MAX_CACHE_TOKENS = 1 << 30,
    /* Rejection sampling keeps a draft model's whole distribution for each draft of each. */
    DEFAULT_MAX_REJECTING_SEQS = 256,
    /* In tokens. A hit may end about this far before what is cached. */
    STATE_SPACING = 128,
    MAX_STEP_ALTERNATIVES = 1 << 25, /* so that a step's report fits in a message */
};

static int given_or(int given, int otherwise)
{
    return given ? given : otherwise;
}

lks_timeouts lks_limits_timeouts(const lks_options *o, bool cuda)
{
    return (lks_timeouts){
        .connect = given_or(o->startup_timeout, LKS_CONNECT_TIMEOUT),
        .load = given_or(o->startup_timeout, LKS_LOAD_TIMEOUT),
        .step = given_or(o->step_timeout, cuda ? LKS_CUDA_STEP_TIMEOUT : LKS_CPU_STEP_TIMEOUT),
    };
}

lks_status lks_limits_check(const lks_options *o, lks_error *err)
{
    if (o->block_size & (o->block_size - 1))
        return lks_fail(err, LKS_EINVAL, "--block-size must be a power of two, not %d",
                        o->block_size);
    if (o->num_gpu_blocks_override > MAX_CACHE_TOKENS / o->block_size)
        return lks_fail(err, LKS_EINVAL, "--num-gpu-blocks-override must be from 1 to %d, not %d",
                        MAX_CACHE_TOKENS / o->block_size, o->num_gpu_blocks_override);
    if (o->share_of_ranks && o->tensor_parallel_size > 1)
        return lks_fail(err, LKS_EINVAL, "--share-of-ranks runs one worker: leave out --tp");
    return LKS_OK;
}

static int default_max_seqs(const lks_speculation *speculation, bool cuda)
{
    const int most = cuda ? LKS_CUDA_SEQS : LKS_CPU_SEQS;

    return speculation->model && speculation->rejection ? LKS_MIN(most, DEFAULT_MAX_REJECTING_SEQS)
                                                        : most;
}

static lks_status fit_draft(const lks_options *options, const lks_draft *draft,
                            lks_engine_config *config, lks_error *err)
{
    const int32_t most = lks_draft_context(draft);

    if (config->max_model_len <= most)
        return LKS_OK;
    if (options->max_model_len)
        return lks_fail(err, LKS_EINVAL,
                        "--max-model-len is %d, but the draft model has only %d positions: lower "
                        "it, or use another draft",
                        config->max_model_len, most);
    lks_warn(
        "the context is lowered from %d to %d tokens, as the draft model has no more positions",
        config->max_model_len, most);
    config->max_model_len = most;
    return LKS_OK;
}

static lks_status check_alternatives(const lks_engine_config *config, lks_error *err)
{
    const int rows = config->max_step_tokens + config->max_seqs * config->speculation.tokens;

    if (lks_max_logprobs(config) <= MAX_STEP_ALTERNATIVES / rows)
        return LKS_OK;
    return lks_fail(err, LKS_EINVAL,
                    "--max-logprobs can be at most %d in steps of %d tokens: lower it, or "
                    "--max-num-batched-tokens",
                    MAX_STEP_ALTERNATIVES / rows, rows);
}

lks_status lks_limits_choose(const lks_options *options, const lks_model_files *model, bool cuda,
                             lks_engine_config *out, lks_error *err)
{
    const int positions = model->config.max_positions;
    const lks_experts experts = lks_experts_of(&model->config);
    const lks_speculation speculation = lks_speculation_choose(options);
    const int step_tokens =
        given_or(options->max_num_batched_tokens,
                 LKS_MAX(cuda ? LKS_CUDA_STEP_TOKENS : LKS_CPU_STEP_TOKENS, options->max_num_seqs));

    *out = (lks_engine_config){
        .max_model_len = given_or(options->max_model_len,
                                  LKS_MIN(lks_model_files_context(model), LKS_MAX_CONTEXT)),
        .max_seqs = given_or(options->max_num_seqs,
                             LKS_MIN(default_max_seqs(&speculation, cuda), step_tokens)),
        .max_step_tokens = step_tokens,
        .page_size = options->block_size,
        .prefix_caching = !options->no_prefix_caching,
        .max_logprobs = options->max_logprobs,
        .n_groups = model->config.n_cache_groups,
        .route_layers = experts.count ? model->config.layers : 0,
        .route_top_k = experts.top_k,
        .n_experts = experts.count,
        .speculation = speculation,
    };
    for (int32_t g = 0; g < out->n_groups; g++)
        out->windows[g] = model->config.cache_groups[g].window;
    if (options->num_gpu_blocks_override > MAX_CACHE_TOKENS / out->page_size / out->n_groups)
        return lks_fail(err, LKS_EINVAL,
                        "--num-gpu-blocks-override must be from 1 to %d for this model, not %d",
                        MAX_CACHE_TOKENS / out->page_size / out->n_groups,
                        options->num_gpu_blocks_override);
    if (positions && options->max_model_len > positions)
        return lks_fail(err, LKS_EINVAL,
                        "--max-model-len is %d, but the model's config allows at most %d",
                        options->max_model_len, positions);
    LKS_TRY(check_alternatives(out, err));
    return fit_draft(options, &model->draft, out, err);
}

static const char *remedy(const lks_options *options, bool cuda)
{
    if (options->num_gpu_blocks_override || !cuda)
        return "raise --num-gpu-blocks-override";
    return "raise --gpu-memory-utilization or --tp";
}

static const char *context_remedy(const lks_options *options, bool cuda,
                                  const lks_engine_config *config)
{
    if (config->reserves_states && config->max_seqs > 1)
        return "set fewer recurrent states aside with --max-num-seqs";
    return remedy(options, cuda);
}

/* A sequence needs its state and a page. States that are set aside are lost to the pages even while
 * their slots are free, so by default they take at most half of the cache. */
static lks_status fit_states(const lks_options *options, bool cuda, lks_room workers,
                             lks_engine_config *config, lks_error *err)
{
    const int64_t spare = ((int64_t)workers.max_pages - config->n_pages) / workers.state_pages;

    config->n_pages += workers.state_pages * (int32_t)LKS_MAX(LKS_MIN(spare, options->most_states),
                                                              options->least_states);

    int32_t fit = LKS_MIN(config->n_pages / (workers.state_pages + 1), workers.max_seqs);

    if (fit == 0)
        return lks_fail(err, LKS_EFULL,
                        "a sequence's recurrent state takes %d pages and its tokens at least one, "
                        "but the cache has %d: %s",
                        workers.state_pages, config->n_pages, remedy(options, cuda));
    config->state_pages = workers.state_pages;
    config->state_spacing = LKS_ROUND_UP(STATE_SPACING, config->page_size);
    config->reserves_states = options->external_scheduler;
    if (config->reserves_states && !options->max_num_seqs)
        fit = LKS_MIN(fit, LKS_MAX(config->n_pages / 2 / config->state_pages, 1));
    if (fit < options->max_num_seqs && !options->most_states)
        lks_warn("--max-num-seqs is lowered from %d to %d, as the cache holds no more recurrent "
                 "states; for more, %s",
                 options->max_num_seqs, fit, remedy(options, cuda));
    config->max_seqs = fit;
    return LKS_OK;
}

lks_status lks_limits_fit(const lks_options *options, bool cuda, lks_room workers,
                          lks_engine_config *config, lks_error *err)
{
    const uint64_t most = (uint64_t)(DEFAULT_MAX_CACHE_TOKENS / config->page_size);
    const int32_t by_memory = lks_whole_pages(config, (int32_t)LKS_MIN(workers.max_pages, most));

    config->n_pages = config->n_groups * given_or(options->num_gpu_blocks_override, by_memory);
    if (workers.state_pages)
        LKS_TRY(fit_states(options, cuda, workers, config, err));

    const int32_t room = LKS_MIN(lks_cache_room(config), workers.max_len);

    if (room >= config->max_model_len)
        return LKS_OK;
    if (room <= 0)
        return lks_fail(err, LKS_EFULL, "the model leaves no memory for the KV cache: %s",
                        remedy(options, cuda));
    if (options->max_model_len)
        return lks_fail(err, LKS_EFULL,
                        "--max-model-len is %d, but the KV cache holds only %d tokens: lower it, "
                        "or %s",
                        config->max_model_len, room, context_remedy(options, cuda, config));
    lks_warn("the context is lowered from %d to %d tokens, which is all that the KV cache holds; "
             "for more, %s",
             config->max_model_len, room, context_remedy(options, cuda, config));
    config->max_model_len = room;
    return LKS_OK;
}
