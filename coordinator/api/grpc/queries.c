/* The calls that only look: Info, Load, MatchPrefix and Sequences. */
#include "base/version.h"
#include "coordinator/api/grpc/api.h"
#include "text/utf8.h"

enum { API_VERSION = 5, SEQUENCES_BYTES = 2 << 20 };

static Lockstep__V1__Limits limits_of(const lks_server *server)
{
    const lks_engine_config *config = &server->runtime->capacity;
    Lockstep__V1__Limits limits = LOCKSTEP__V1__LIMITS__INIT;

    limits.max_model_len = (uint32_t)config->max_model_len;
    limits.max_num_seqs = (uint32_t)config->max_seqs;
    limits.max_num_batched_tokens = (uint32_t)config->max_step_tokens;
    limits.max_starting_tokens = (uint32_t)lks_max_sent_tokens(config);
    limits.max_live_sequences = LKS_MAX_LIVE_SEQUENCES;
    limits.max_live_tokens = LKS_MAX_LIVE_TOKENS;
    limits.max_steps_in_flight = LKS_MAX_IN_FLIGHT;
    limits.max_logprobs = (uint32_t)lks_max_logprobs(config);
    limits.max_message_bytes = (uint64_t)server->options->grpc_max_message_bytes;
    return limits;
}

void lks_grpc_info(void *context, lks_rpc_call *call, const void *request)
{
    const lks_grpc *grpc = context;
    const lks_server *server = grpc->server;
    const lks_runtime *runtime = server->runtime;
    const lks_engine_config *config = lks_engine_get_config(runtime->engine);
    Lockstep__V1__InfoResponse info = LOCKSTEP__V1__INFO_RESPONSE__INIT;
    Lockstep__V1__Limits limits = limits_of(server);
    uint32_t windows[LKS_MAX_CACHE_GROUPS];

    (void)request;
    info.api_version = API_VERSION;
    info.server_version = lks_rpc_string(lks_build_id);
    info.model = lks_rpc_string(server->model_name);
    /* A folder's name may be any bytes, and clients refuse a whole reply for one bad string. */
    info.model.len = lks_utf8_valid(server->model_name, info.model.len);
    info.fingerprint = lks_rpc_string(runtime->fingerprint);
    info.scheduler = grpc->driver ? LOCKSTEP__V1__SCHEDULER_MODE__SCHEDULER_MODE_EXTERNAL
                                  : LOCKSTEP__V1__SCHEDULER_MODE__SCHEDULER_MODE_BUILTIN;
    info.tensor_parallel_size = (uint32_t)runtime->n_ranks;
    info.device = lks_rpc_string(runtime->device);
    info.dtype = lks_rpc_string(lks_dtype_name(runtime->model->dtype));
    info.vocab_size = (uint32_t)config->vocab;
    info.n_eos_token_ids = (size_t)config->n_eos;
    info.eos_token_ids = (int32_t *)config->eos;
    info.has_tokenizer = runtime->model->tokenizer != NULL;
    info.page_size = (uint32_t)config->page_size;
    info.total_pages = (uint32_t)lks_total_pages(config);
    info.state_pages = (uint32_t)config->state_pages;
    info.prefix_caching = config->prefix_caching;
    info.lookahead_tokens = (uint32_t)config->speculation.tokens;
    for (int32_t g = 0; g < config->n_groups; g++) {
        windows[g] = (uint32_t)config->windows[g];
        info.sliding_window = LKS_MAX(info.sliding_window, windows[g]);
    }
    info.n_cache_group_windows = (size_t)config->n_groups;
    info.cache_group_windows = windows;
    info.limits = &limits;
    lks_rpc_call_reply(call, &info.base);
}

void lks_grpc_load(void *context, lks_rpc_call *call, const void *request)
{
    lks_grpc *grpc = context;
    const lks_service *service = grpc->server->service;
    const lks_metrics *metrics = &grpc->server->metrics;
    const lks_engine *engine = lks_grpc_engine(grpc);
    const lks_engine_load load = lks_engine_get_load(engine);
    const lks_page_counts pages = lks_engine_whole_pages(engine);
    Lockstep__V1__LoadResponse out = LOCKSTEP__V1__LOAD_RESPONSE__INIT;

    (void)request;
    out.total_pages = (uint32_t)pages.total;
    out.used_pages = (uint32_t)pages.used;
    out.available_pages = (uint32_t)pages.available;
    out.cached_pages = (uint32_t)pages.cached;
    out.total_slots = (uint32_t)lks_engine_get_config(engine)->max_seqs;
    out.running_sequences = (uint32_t)load.used_slots;
    out.waiting_sequences = service ? (uint32_t)lks_service_get_load(service).waiting
                                    : (uint32_t)(load.sequences - load.used_slots);
    out.backlog_tokens =
        (uint64_t)(service ? lks_service_backlog(service) : lks_engine_backlog(engine));
    out.steps_in_flight = (uint32_t)load.in_flight;
    out.computed_tokens_total = load.computed_tokens;
    /* Not the engine's count: it does not know what a stop string cut off. */
    out.output_tokens_total = metrics->output_tokens;
    out.preemptions_total = load.preemptions;
    out.acceptance_total = lks_grpc_write_acceptance(&grpc->arena, &metrics->acceptance);
    lks_rpc_call_reply(call, &out.base);
    lks_arena_reset(&grpc->arena);
}

void lks_grpc_match_prefix(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__MatchPrefixRequest *request = message;
    const lks_engine *engine = lks_grpc_engine(grpc);
    const lks_salt salt = {(const char *)request->cache_salt.data, request->cache_salt.len,
                           lks_rpc_call_key(call)};
    Lockstep__V1__MatchPrefixResponse out = LOCKSTEP__V1__MATCH_PREFIX_RESPONSE__INIT;
    lks_match match;
    lks_error err;

    if (lks_grpc_check_text("cache_salt", request->cache_salt, LKS_MAX_CACHE_SALT, &err) ||
        lks_check_token_ids("token_ids", request->token_ids, request->n_token_ids,
                            lks_engine_get_config(engine)->vocab, &err)) {
        lks_grpc_fail(call, &err);
        return;
    }
    match = lks_engine_match_prefix(engine, request->token_ids, request->n_token_ids, salt);
    out.cached_tokens = (uint32_t)match.tokens;
    out.evictable_pages =
        (uint32_t)lks_whole_pages_up(lks_engine_get_config(engine), match.idle_pages);
    lks_rpc_call_reply(call, &out.base);
}

static Lockstep__V1__Sequence *write_sequence(lks_arena *arena, const lks_engine_config *config,
                                              const lks_sequence_info *info, bool with_tokens)
{
    Lockstep__V1__Sequence *out;

    LKS_GRPC_NEW(arena, out, SEQUENCE);
    out->sequence_id = info->id;
    out->sampling = lks_grpc_write_sampling(arena, info->sampling);
    out->choice_index = info->sampling->choice;
    out->output_prefix_length = (uint32_t)info->sampling->output_prefix;
    if (with_tokens) {
        out->prompt_token_ids = (int32_t *)info->tokens;
        out->n_prompt_token_ids = (size_t)info->prompt_length;
        out->token_ids = (int32_t *)info->tokens + info->prompt_length;
        out->n_token_ids = (size_t)(info->length - info->prompt_length);
    }
    out->prompt_length = (uint32_t)info->prompt_length;
    out->length = (uint32_t)info->length;
    out->computed_tokens = (uint32_t)info->computed;
    out->remaining_tokens = (uint32_t)info->left;
    out->pages = (uint32_t)lks_whole_pages(config, info->n_pages);
    out->has_slot = info->has_slot;
    out->finish_reason = lks_grpc_write_finish(info->finish);
    return out;
}

static int compare_ids(const void *a, const void *b)
{
    const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

    return (x > y) - (x < y);
}

/* The ids of the live sequences from `first` on, in order. */
static uint64_t *list_ids(lks_arena *arena, const lks_engine *engine, uint64_t first, size_t *n)
{
    uint64_t *ids =
        lks_arena_alloc(arena, (size_t)lks_engine_get_load(engine).sequences, sizeof *ids);
    lks_sequence_info info;

    *n = 0;
    for (size_t cursor = 0; lks_engine_next_sequence(engine, &cursor, &info);)
        if (info.id >= first)
            ids[(*n)++] = info.id;
    qsort(ids, *n, sizeof *ids, compare_ids);
    return ids;
}

void lks_grpc_sequences(void *context, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__SequencesRequest *request = message;
    lks_grpc *grpc = context;
    const lks_engine *engine = lks_grpc_engine(grpc);
    Lockstep__V1__SequencesResponse out = LOCKSTEP__V1__SEQUENCES_RESPONSE__INIT;
    size_t n, bytes = 0;
    const uint64_t *ids = list_ids(&grpc->arena, engine, request->first_id, &n);

    out.next_step = lks_driver_next_step(grpc->driver);
    out.sequences = lks_arena_alloc(&grpc->arena, n, sizeof(void *));
    for (; out.n_sequences < n; out.n_sequences++) {
        const size_t i = out.n_sequences;
        lks_sequence_info info;

        lks_engine_sequence(engine, ids[i], &info);
        out.sequences[i] = write_sequence(&grpc->arena, lks_engine_get_config(engine), &info,
                                          !request->omit_token_ids);
        bytes += lockstep__v1__sequence__get_packed_size(out.sequences[i]);
        if (i > 0 && bytes > SEQUENCES_BYTES) {
            out.next_id = ids[i];
            break;
        }
    }
    lks_rpc_call_reply(call, &out.base);
    lks_arena_reset(&grpc->arena);
}
