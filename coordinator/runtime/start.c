#include "coordinator/runtime/start.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/version.h"
#include "coordinator/runtime/faults.h"
#include "coordinator/runtime/limits.h"
#include "coordinator/runtime/steps.h"
#include "coordinator/runtime/waiting.h"
#include "model/generation.h"

/* The caller frees config.data. */
static Lks__Wire__Model describe_model(char *dir, const lks_config *config,
                                       const lks_identity *identity)
{
    const lks_file_names files = lks_identity_files(identity);
    Lks__Wire__Model model = LKS__WIRE__MODEL__INIT;

    model.dir = dir;
    model.config.data = lks_config_pack(config, &model.config.len);
    model.weight_files = files.items;
    model.n_weight_files = files.count;
    return model;
}

static lks_inputs inputs_of(const char *activation_dtype)
{
    if (!activation_dtype || strcmp(activation_dtype, "auto") == 0)
        return LKS_INPUTS_AS_CALLED_FOR;
    return strcmp(activation_dtype, "fp8") == 0 ? LKS_INPUTS_FP8 : LKS_INPUTS_UNQUANTISED;
}

static void describe_source(const lks_weight_source *source, Lks__Wire__Setup *setup)
{
    setup->without_weights = source->gone;
    setup->updated = source->dir != NULL;
    if (!source->dir)
        return;
    setup->model->dir = source->dir;
    setup->model->weight_files = source->staged->order_done->weight_files;
    setup->model->n_weight_files = source->staged->order_done->n_weight_files;
}

lks_status lks_runtime_send_setup(lks_runtime *rt, lks_error *err)
{
    const lks_options *options = &rt->state->options;
    const lks_model_files *model = rt->model;
    Lks__Wire__Model target = describe_model(model->dir, &model->config, model->identity);
    Lks__Wire__Model draft = LKS__WIRE__MODEL__INIT;
    Lks__Wire__Setup setup = LKS__WIRE__SETUP__INIT;
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;

    setup.model = &target;
    setup.dummy_weights = options->dummy_weights;
    setup.cuda = rt->launcher->cuda;
    setup.dtype = rt->model->dtype;
    setup.inputs = inputs_of(options->activation_dtype);
    setup.threads = (uint32_t)options->threads;
    setup.share_gpu = options->share_gpu;
    setup.portable = options->portable_kernels;
    setup.enforce_eager = options->enforce_eager;
    setup.vocab = (uint32_t)rt->capacity.vocab;
    /* Processed log-probabilities never cover padding, and a prompt's must agree with them. */
    setup.ignore_padding = rt->model->processed_logprobs;
    setup.max_logprobs = (uint32_t)rt->capacity.max_logprobs;
    setup.max_model_len = (uint32_t)rt->capacity.max_model_len;
    setup.max_seqs = (uint32_t)rt->capacity.max_seqs;
    setup.max_step_tokens = (uint32_t)rt->capacity.max_step_tokens;
    setup.page_size = (uint32_t)rt->capacity.page_size;
    setup.gpu_memory_utilization = options->gpu_memory_utilization;
    setup.share_of_ranks = (uint32_t)options->share_of_ranks;
    setup.max_drafts = (uint32_t)rt->capacity.speculation.tokens;
    setup.rejection = rt->capacity.speculation.rejection;
    if (model->draft.dir) {
        draft = describe_model(model->draft.dir, &model->draft.config, model->draft.identity);
        setup.draft = &draft;
    }
    setup.earlier_budget_bytes = rt->state->first_budget;
    setup.may_lower_context =
        !options->max_model_len && !options->num_gpu_blocks_override && !rt->capacity.n_pages;
    setup.may_lower_seqs = !rt->capacity.n_pages;
    setup.disable_custom_all_reduce = options->disable_custom_all_reduce;
    setup.step_timeout = (uint32_t)lks_limits_timeouts(options, rt->launcher->cuda).step;
    setup.timed_width = (uint32_t)options->timed_width;
    setup.weight_updates = options->weight_updates;
    setup.remote_trainer = options->remote_trainer;
    setup.trainer_timeout = (uint32_t)options->trainer_timeout;
    describe_source(&rt->state->source, &setup);
    command.kind_case = LKS__WIRE__COMMAND__KIND_SETUP;
    command.setup = &setup;

    const lks_status rc = lks_runtime_command(rt, &command, err);

    free(target.config.data);
    free(draft.config.data);
    return rc;
}

static lks_status take_hello(lks_runtime *rt, uint32_t r, const Lks__Wire__Hello *hello,
                             lks_error *err)
{
    lks_rank_progress *rank = &rt->state->attempt.ranks[r];

    if (strcmp(hello->build, lks_build_id) != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "rank %u on %s is build %s, but the coordinator is %s: run one build", r,
                        hello->host, hello->build, lks_build_id);
    if (hello->ranks != (uint32_t)rt->n_ranks)
        return lks_fail(err, LKS_EUNSUPPORTED, "rank %u is one of %u, but %d were started%s", r,
                        hello->ranks, rt->n_ranks,
                        hello->ranks == 1 ? ": ranks find no others if their mpirun belongs to "
                                            "another MPI than the library that Lockstep loads"
                                          : "");
    rt->ranks[r].pid = hello->pid;
    snprintf(rank->host, sizeof rank->host, "%s", hello->host);
    return LKS_OK;
}

static lks_status take_reduce_plan(lks_runtime *rt, ProtobufCBinaryData plan, lks_error *err)
{
    if (plan.len != sizeof rt->reduce_plan)
        return lks_fail(err, LKS_EWORKER, "rank 0 sent a plan of %zu bytes", plan.len);
    memcpy(&rt->reduce_plan, plan.data, plan.len);
    if (rt->reduce_plan.peer_fault[0])
        lks_warn("using NCCL alone, which is slower, as peer memory does not work: %s",
                 rt->reduce_plan.peer_fault);
    return LKS_OK;
}

static bool has_target(const lks_runtime *rt, int rank, const Lks__Wire__Loaded *loaded)
{
    const Lks__Wire__Report *staged = rt->state->source.staged;
    const int ranks = LKS_MAX(rt->n_ranks, rt->state->options.share_of_ranks);
    const lks_shard shard = lks_shard_plan(&rt->model->config, rank, ranks);

    return loaded->digest == (staged ? staged->order_done->digests[rank]
                                     : lks_identity_digest(rt->model->identity, &shard));
}

/* A trainer may well have written over the folder, and can send the weights again. */
static void notice_lost_weights(lks_runtime *rt, int rank, const Lks__Wire__Loaded *loaded)
{
    lks_weight_source *source = &rt->state->source;

    if (!rt->engine || !rt->state->options.weight_updates || source->gone ||
        has_target(rt, rank, loaded))
        return;
    lks_warn("%s no longer has the weights that were being served",
             source->dir ? source->dir : rt->model->dir);
    rt->lacks_weights = source->gone = true;
}

/* The folder of the model or the draft of which a rank loaded other bytes, or NULL. */
static const char *find_other_weights(const lks_runtime *rt, int rank,
                                      const Lks__Wire__Loaded *loaded)
{
    const lks_model_files *model = rt->model;

    if (!rt->lacks_weights && !has_target(rt, rank, loaded))
        return model->dir;
    if (!model->draft.dir)
        return NULL;

    const lks_shard shard = lks_shard_plan(&model->draft.config, 0, 1);

    return loaded->draft_digest == lks_identity_digest(model->draft.identity, &shard)
               ? NULL
               : model->draft.dir;
}

/* With the build, these make the fingerprint, which thus holds for every rank of every group. */
static lks_status check_identity(lks_runtime *rt, uint32_t r, const Lks__Wire__Loaded *loaded,
                                 lks_error *err)
{
    const char *host = rt->state->attempt.ranks[r].host;

    if (!rt->device[0])
        snprintf(rt->device, sizeof rt->device, "%s", loaded->device);
    if (strncmp(rt->device, loaded->device, sizeof rt->device - 1) != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "the ranks are on different devices (%s, and %s for rank %u on %s), whose "
                        "bits may differ: choose GPUs of one model with CUDA_VISIBLE_DEVICES",
                        rt->device, loaded->device, r, host);

    const char *changed = find_other_weights(rt, (int)r, loaded);

    if (changed)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "rank %u on %s read other weights than the coordinator did in %s: give "
                        "every host the same files, and do not change them",
                        r, host, changed);
    return LKS_OK;
}

static void take_loaded(lks_rank_info *rank, const Lks__Wire__Loaded *loaded)
{
    rank->threads = (int)loaded->threads;
    rank->portable = loaded->portable;
    rank->fp8_products = (int)loaded->fp8_products;
    rank->draft_fp8_products = (int)loaded->draft_fp8_products;
    rank->max_pages = loaded->max_pages;
    rank->max_model_len = (int32_t)loaded->max_model_len;
    rank->max_seqs = (int32_t)loaded->max_seqs;
    rank->state_pages = (int32_t)loaded->state_pages;
    rank->budget_bytes = loaded->budget_bytes;
    rank->page_bytes = loaded->page_bytes;
    rank->weight_bytes = loaded->weight_bytes;
    rank->step_weight_bytes = loaded->step_weight_bytes;
    rank->expert_bytes = loaded->expert_bytes;
}

static lks_status choose_pages(lks_runtime *rt, lks_error *err)
{
    const bool cuda = rt->launcher->cuda;
    uint64_t max_pages = UINT64_MAX;

    rt->state->first_budget = UINT64_MAX;
    for (int r = 0; r < rt->n_ranks; r++) {
        rt->state->first_budget = LKS_MIN(rt->state->first_budget, rt->ranks[r].budget_bytes);
        if (rt->ranks[r].page_bytes > 0)
            max_pages = LKS_MIN(max_pages, rt->ranks[r].max_pages);
    }
    if (cuda) /* A CPU's budget is a choice, not all that there is. */
        max_pages -= LKS_MIN(max_pages, (uint64_t)lks_replay_spare_pages(&rt->capacity));

    const lks_rank_info *any = &rt->ranks[0];
    const lks_room room = {max_pages, any->max_model_len, any->max_seqs, any->state_pages};

    return lks_limits_fit(&rt->state->options, cuda, room, &rt->capacity, err);
}

/* The first group to load sets the number of pages. A later one has them all, or fails. */
static lks_status send_allocate(lks_runtime *rt, lks_error *err)
{
    Lks__Wire__Allocate allocate = LKS__WIRE__ALLOCATE__INIT;
    Lks__Wire__Command command = LKS__WIRE__COMMAND__INIT;

    if (rt->capacity.n_pages == 0)
        LKS_TRY(choose_pages(rt, err));
    allocate.pages = (uint32_t)(rt->capacity.n_pages + lks_replay_spare_pages(&rt->capacity));
    command.kind_case = LKS__WIRE__COMMAND__KIND_ALLOCATE;
    command.allocate = &allocate;
    return lks_runtime_command(rt, &command, err);
}

static lks_status enter_stage(lks_runtime *rt, lks_stage stage, lks_error *err)
{
    rt->state->attempt.stage = stage;
    lks_runtime_reset_deadline(rt);
    if (stage == LKS_STAGE_ALLOCATING)
        return send_allocate(rt, err);
    return stage == LKS_STAGE_READY ? lks_runtime_catch_up(rt, err) : LKS_OK;
}

lks_status lks_runtime_take_start_report(lks_runtime *rt, const Lks__Wire__Report *report,
                                         lks_error *err)
{
    static const Lks__Wire__Report__KindCase due[LKS_STAGE_READY + 1] = {
        [LKS_STAGE_JOINING] = LKS__WIRE__REPORT__KIND_HELLO,
        [LKS_STAGE_CONNECTING] = LKS__WIRE__REPORT__KIND_CONNECTED,
        [LKS_STAGE_LOADING] = LKS__WIRE__REPORT__KIND_LOADED,
        [LKS_STAGE_ALLOCATING] = LKS__WIRE__REPORT__KIND_READY,
    };
    lks_attempt *a = &rt->state->attempt;
    lks_rank_progress *rank = &a->ranks[report->rank];
    lks_stage slowest = LKS_STAGE_READY;

    if (rank->stage == LKS_STAGE_READY || report->kind_case != due[rank->stage])
        return lks_runtime_refuse_report(report, err);
    if (rank->stage == LKS_STAGE_JOINING)
        LKS_TRY(take_hello(rt, report->rank, report->hello, err));
    if (rank->stage == LKS_STAGE_CONNECTING && report->rank == 0)
        LKS_TRY(take_reduce_plan(rt, report->connected->reduce_plan, err));
    if (rank->stage == LKS_STAGE_LOADING) {
        notice_lost_weights(rt, (int)report->rank, report->loaded);
        LKS_TRY(check_identity(rt, report->rank, report->loaded, err));
        take_loaded(&rt->ranks[report->rank], report->loaded);
    }
    rank->stage++;
    for (int r = 0; r < rt->n_ranks; r++)
        slowest = LKS_MIN(slowest, a->ranks[r].stage);
    return slowest == a->stage ? LKS_OK : enter_stage(rt, slowest, err);
}

void lks_runtime_set_fingerprint(lks_runtime *rt)
{
    const Lks__Wire__Report *staged = rt->state->source.staged;
    lks_buf facts = {0};

    lks_buf_printf(&facts, "%s\n%s\nweights %" PRIx64, lks_build_id, rt->device,
                   staged ? staged->order_done->identity : lks_identity_get(rt->model->identity));
    lks_buf_printf(&facts, "FP8 products %d, and %d in the draft\n",
                   staged ? (int)staged->order_done->fp8_products : rt->ranks[0].fp8_products,
                   rt->model->speculation.rejection ? rt->ranks[0].draft_fp8_products : 0);
    lks_model_files_describe(rt->model, &facts);
    snprintf(rt->fingerprint, sizeof rt->fingerprint, "fp_%016" PRIx64,
             (uint64_t)XXH3_64bits(facts.data, facts.size));
    lks_buf_free(&facts);
}

static void log_reduce_plan(const lks_reduce_plan *plan)
{
    lks_buf text = {0};

    lks_reduce_plan_describe(plan, &text);
    lks_info("the ranks' sums go by %s", text.data);
    lks_buf_free(&text);
}

static void log_states(const lks_engine_config *c, uint64_t page_bytes)
{
    lks_info("a sequence's recurrent state takes %.1f MB of the cache, as %d tokens do: up to %d "
             "%s at once%s",
             1e-6 * (double)page_bytes * c->state_pages, c->state_pages * c->page_size, c->max_seqs,
             c->max_seqs == 1 ? "sequence runs" : "sequences run",
             c->reserves_states ? ", and their states are set aside" : "");
}

static void log_activations(const char *whose, const lks_config *config, int fp8_products,
                            lks_dtype dtype)
{
    if (fp8_products)
        lks_info("the %s's activations are FP8 for %d matrices; --activation-dtype model keeps "
                 "them in %s",
                 whose, fp8_products, lks_dtype_name(dtype));
    else if (lks_has_fp8_weights(&config->quantization))
        lks_info("the %s's activations are not quantised", whose);
}

void lks_runtime_log(const lks_runtime *rt)
{
    const lks_engine_config *c = &rt->capacity;
    uint64_t weight_bytes = 0, page_bytes = 0;

    for (int r = 0; r < rt->n_ranks; r++) {
        weight_bytes += rt->ranks[r].weight_bytes;
        page_bytes += rt->ranks[r].page_bytes;
    }
    lks_info("%s in %s on %d rank%s (%s), fingerprint %s", rt->model->config.architecture,
             lks_dtype_name(rt->model->dtype), rt->n_ranks, rt->n_ranks == 1 ? "" : "s", rt->device,
             rt->fingerprint);
    lks_info("weights %.2f GB, KV cache %.2f GB (%d tokens), context %d",
             1e-9 * (double)weight_bytes, 1e-9 * (double)page_bytes * c->n_pages,
             lks_whole_pages(c, c->n_pages) * c->page_size, c->max_model_len);
    if (c->max_model_len > lks_whole_pages(c, c->n_pages) * c->page_size &&
        c->windows[c->n_groups - 1])
        lks_info(
            "longer sequences than the cache's tokens fit, as sliding windows free their pages");
    log_activations("model", &rt->model->config, rt->ranks[0].fp8_products, rt->model->dtype);
    if (rt->model->draft.dir)
        log_activations("draft model", &rt->model->draft.config, rt->ranks[0].draft_fp8_products,
                        rt->model->dtype);
    if (c->state_pages)
        log_states(c, page_bytes);
    if (rt->launcher->cuda && rt->n_ranks > 1)
        log_reduce_plan(&rt->reduce_plan);
    lks_generation_log(&rt->model->config);
    if (rt->model->reply_format.calls || rt->model->reply_format.reasoning)
        lks_info("tool call parser %s, reasoning parser %s", rt->model->reply_format.calls_name,
                 rt->model->reply_format.reasoning_name);
    if (c->speculation.tokens)
        lks_info("%s drafts %s%d token%s a round, accepted by %s",
                 c->speculation.model ? rt->model->draft.config.architecture : "n-gram lookup",
                 c->speculation.fixed || c->speculation.rejection ? "" : "up to ",
                 c->speculation.tokens, c->speculation.tokens == 1 ? "" : "s",
                 c->speculation.rejection ? "rejection" : "match");
    if (rt->n_ranks > LKS_LEAVES / 2 && rt->n_ranks < LKS_LEAVES)
        lks_warn("%d ranks run no faster than 4, as some hold a quarter of each layer; 8 would",
                 rt->n_ranks);
}
