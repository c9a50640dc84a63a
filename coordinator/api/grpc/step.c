#include "coordinator/api/grpc/step.h"

#include <inttypes.h>
#include <xxhash.h>

#include "coordinator/request/service.h"

static uint64_t mix(uint64_t digest, uint64_t a, uint64_t b)
{
    const uint64_t words[] = {a, b};

    return XXH3_64bits_withSeed(words, sizeof words, digest);
}

/* Clients encode a map in any order, so the biases are summed. */
static uint64_t mix_sampling(uint64_t digest, const Lockstep__V1__SamplingParams *params)
{
    Lockstep__V1__SamplingParams rest = LOCKSTEP__V1__SAMPLING_PARAMS__INIT;
    lks_buf packed = {0};
    uint64_t biases = 0;

    if (params)
        rest = *params;
    for (size_t i = 0; i < rest.n_logit_bias; i++)
        biases += XXH3_64bits_withSeed(&rest.logit_bias[i]->value, sizeof(float),
                                       (uint64_t)rest.logit_bias[i]->key);
    rest.n_logit_bias = 0;
    lks_rpc_pack(&packed, &rest.base);
    digest = mix(digest, biases, XXH3_64bits(packed.data, packed.size));
    lks_buf_free(&packed);
    return digest;
}

uint64_t lks_grpc_step_digest(const Lockstep__V1__StepRequest *r)
{
    uint64_t digest = mix(mix(0, r->n_release, r->n_preempt), r->n_admit, r->n_fork);

    digest = XXH3_64bits_withSeed(r->release, r->n_release * sizeof(uint64_t), digest);
    digest = XXH3_64bits_withSeed(r->preempt, r->n_preempt * sizeof(uint64_t), digest);
    for (size_t i = 0; i < r->n_admit; i++) {
        const Lockstep__V1__Admit *admit = r->admit[i];

        digest = XXH3_64bits_withSeed(admit->prompt_token_ids,
                                      admit->n_prompt_token_ids * sizeof(int32_t),
                                      mix(digest, admit->sequence_id, admit->choice_index));
        digest = mix_sampling(mix(digest, admit->output_prefix_length, 0), admit->sampling);
    }
    for (size_t i = 0; i < r->n_fork; i++) {
        digest = mix(digest, r->fork[i]->sequence_id, r->fork[i]->parent_id);
        digest = mix(digest, r->fork[i]->choice_index, r->fork[i]->output_tokens);
        digest = mix(digest, r->fork[i]->optional_seed_case, (uint64_t)r->fork[i]->seed);
    }
    for (size_t i = 0; i < r->n_run; i++) {
        digest = mix(digest, r->run[i]->sequence_id, r->run[i]->tokens);
        if (r->run[i]->token_mask.len > 0)
            digest =
                XXH3_64bits_withSeed(r->run[i]->token_mask.data, r->run[i]->token_mask.len, digest);
    }
    return digest;
}

/* An admitted sequence gets the defaults and the checks of any other request. */
static lks_status read_admit(const lks_runtime *runtime, const Lockstep__V1__Admit *admit,
                             lks_request *request, lks_error *err)
{
    lks_request_init(request, runtime->model);
    request->sampling.choice = admit->choice_index;
    request->sampling.output_prefix = lks_grpc_count(admit->output_prefix_length);
    LKS_TRY(lks_grpc_check_known(&admit->base, err));
    LKS_TRY(lks_grpc_read_request(request, admit->sampling, admit->prompt_token_ids,
                                  admit->n_prompt_token_ids, err));
    return lks_request_complete(request, &runtime->capacity, LKS_GRPC_MAX_TOKENS, err);
}

/* Fills requests[n_admit], which start zeroed, and which the caller frees even on failure. */
static lks_status read_admits(const lks_runtime *runtime, const Lockstep__V1__StepRequest *r,
                              lks_request *requests, lks_arena *arena, lks_plan *plan,
                              lks_error *err)
{
    lks_plan_admit *admits = lks_arena_alloc(arena, r->n_admit, sizeof *admits);

    for (size_t i = 0; i < r->n_admit; i++) {
        const uint64_t id = r->admit[i]->sequence_id;
        lks_request *request = &requests[i];

        if (read_admit(runtime, r->admit[i], request, err) != LKS_OK)
            return lks_error_wrap(err, "sequence %" PRIu64, id);
        admits[i] =
            (lks_plan_admit){id, request->prompt.items, request->prompt.count, &request->sampling};
    }
    plan->admits = admits;
    plan->n_admits = r->n_admit;
    return LKS_OK;
}

static lks_status read_forks(const Lockstep__V1__StepRequest *r, lks_arena *arena, lks_plan *plan,
                             lks_error *err)
{
    lks_plan_fork *forks = lks_arena_alloc(arena, r->n_fork, sizeof *forks);

    for (size_t i = 0; i < r->n_fork; i++) {
        const Lockstep__V1__Fork *fork = r->fork[i];

        LKS_TRY(lks_grpc_check_known(&fork->base, err));
        forks[i] = (lks_plan_fork){.id = fork->sequence_id,
                                   .parent = fork->parent_id,
                                   .seed = (uint64_t)fork->seed,
                                   .keep_seed = !fork->optional_seed_case,
                                   .choice = fork->choice_index,
                                   .n_output = lks_grpc_count(fork->output_tokens)};
    }
    plan->forks = forks;
    plan->n_forks = r->n_fork;
    return LKS_OK;
}

static lks_status read_runs(const Lockstep__V1__StepRequest *r, lks_arena *arena, lks_plan *plan,
                            lks_error *err)
{
    lks_plan_run *runs = lks_arena_alloc(arena, r->n_run, sizeof *runs);

    for (size_t i = 0; i < r->n_run; i++) {
        LKS_TRY(lks_grpc_check_known(&r->run[i]->base, err));
        runs[i] = (lks_plan_run){r->run[i]->sequence_id, lks_grpc_count(r->run[i]->tokens)};
    }
    plan->runs = runs;
    plan->n_runs = r->n_run;
    return LKS_OK;
}

static lks_status read_masks(const Lockstep__V1__StepRequest *r, int32_t vocab, lks_arena *arena,
                             lks_plan *plan, lks_error *err)
{
    const size_t words = lks_mask_words(vocab);
    const uint32_t **masks = lks_arena_alloc(arena, r->n_run, sizeof *masks);

    for (size_t i = 0; i < r->n_run; i++) {
        const ProtobufCBinaryData given = r->run[i]->token_mask;

        if (given.len != 0 && given.len != words * sizeof(uint32_t))
            return lks_fail(err, LKS_EINVAL,
                            "sequence %" PRIu64 ": token_mask must have %zu bytes, not %zu",
                            r->run[i]->sequence_id, words * sizeof(uint32_t), given.len);
        masks[i] = given.len ? memcpy(lks_arena_alloc(arena, words, sizeof(uint32_t)), given.data,
                                      given.len)
                             : NULL;
    }
    plan->masks = masks;
    return LKS_OK;
}

static void pack_acceptance(lks_buf *reply, lks_arena *arena, uint64_t number, const lks_plan *plan,
                            const lks_engine *engine)
{
    const lks_engine_load load = lks_engine_get_load(engine);
    Lockstep__V1__StepResponse part = LOCKSTEP__V1__STEP_RESPONSE__INIT;

    part.number = number;
    part.n_seeds = plan->n_admits;
    part.seeds = lks_arena_alloc(arena, part.n_seeds, sizeof *part.seeds);
    for (size_t i = 0; i < part.n_seeds; i++)
        part.seeds[i] = (int64_t)plan->admits[i].sampling->seed;
    part.available_pages = (uint32_t)lks_engine_whole_pages(engine).available;
    part.available_slots = (uint32_t)(lks_engine_get_config(engine)->max_seqs - load.used_slots);
    lks_rpc_pack(reply, &part.base);
}

static lks_status apply(const lks_runtime *runtime, const Lockstep__V1__StepRequest *r,
                        lks_request *requests, lks_arena *arena, lks_buf *reply,
                        Lks__Wire__Step **step, lks_error *err)
{
    lks_plan plan = {.releases = r->release,
                     .n_releases = r->n_release,
                     .preempts = r->preempt,
                     .n_preempts = r->n_preempt,
                     .bounded = true};

    LKS_TRY(lks_grpc_check_known(&r->base, err));
    LKS_TRY(read_admits(runtime, r, requests, arena, &plan, err));
    LKS_TRY(read_forks(r, arena, &plan, err));
    LKS_TRY(read_runs(r, arena, &plan, err));
    LKS_TRY(read_masks(r, runtime->capacity.vocab, arena, &plan, err));
    LKS_TRY(lks_engine_step(runtime->engine, &plan, step, err));
    pack_acceptance(reply, arena, r->number, &plan, runtime->engine);
    return LKS_OK;
}

lks_status lks_grpc_apply_step(const lks_runtime *runtime, const Lockstep__V1__StepRequest *request,
                               lks_arena *arena, lks_buf *reply, Lks__Wire__Step **step,
                               lks_error *err)
{
    if (request->n_admit > LKS_MAX_LIVE_SEQUENCES)
        return lks_fail(err, LKS_EFULL, "the step admits %zu sequences, but at most %d may be live",
                        request->n_admit, LKS_MAX_LIVE_SEQUENCES);

    lks_request *requests = lks_alloc(request->n_admit, sizeof *requests);
    const lks_status rc = apply(runtime, request, requests, arena, reply, step, err);

    for (size_t i = 0; i < request->n_admit; i++)
        lks_request_free(&requests[i]);
    free(requests);
    return rc;
}

void lks_grpc_pack_results(lks_buf *reply, lks_arena *arena, const lks_result *results, size_t n,
                           const lks_engine_config *config)
{
    Lockstep__V1__StepResponse part = LOCKSTEP__V1__STEP_RESPONSE__INIT;
    lks_acceptance counts = {0};

    part.n_results = n;
    part.results = lks_arena_alloc(arena, n, sizeof(void *));
    for (size_t i = 0; i < n; i++) {
        const lks_result *result = &results[i];
        const lks_grpc_tokens output =
            lks_grpc_write_tokens(arena, result->tokens, result->n_tokens);
        Lockstep__V1__RunResult *out;

        LKS_GRPC_NEW(arena, out, RUN_RESULT);
        out->sequence_id = result->id;
        LKS_GRPC_SET_OUTPUT(out, output);
        out->prompt_logprobs =
            lks_grpc_write_scores(arena, result->scores, result->n_scores, result->first_score);
        out->routed_experts = lks_grpc_write_routes(arena, result->routes, result->n_routes,
                                                    result->first_route, config);
        out->finish_reason = lks_grpc_write_finish(result->finish);
        if (lks_finish_error(result->finish))
            out->error = lks_rpc_string(lks_finish_error(result->finish));
        out->skipped = result->skipped;
        out->run_tokens = (uint32_t)result->n_computed;
        out->computed_tokens = (uint32_t)result->computed;
        out->length = (uint32_t)result->length;
        out->cached_tokens = (uint32_t)result->prefix_hit;
        out->draft_tokens = (uint32_t)result->n_drafts;
        out->accepted_tokens = (uint32_t)result->n_accepted;
        part.results[i] = out;
        lks_acceptance_add(&counts, result->n_drafts, result->n_accepted, result->n_tokens);
    }
    part.acceptance = lks_grpc_write_acceptance(arena, &counts);
    lks_rpc_pack(reply, &part.base);
}

void lks_grpc_pack_weights(lks_buf *reply, const lks_runtime *runtime)
{
    Lockstep__V1__StepResponse part = LOCKSTEP__V1__STEP_RESPONSE__INIT;

    part.fingerprint = lks_rpc_string(runtime->fingerprint);
    part.weight_version = lks_rpc_string(runtime->weight_version);
    lks_rpc_pack(reply, &part.base);
}

void lks_grpc_pack_timings(lks_buf *reply, double total, double device, double host)
{
    Lockstep__V1__StepResponse part = LOCKSTEP__V1__STEP_RESPONSE__INIT;
    Lockstep__V1__StepTimings timings = LOCKSTEP__V1__STEP_TIMINGS__INIT;

    timings.total_seconds = total;
    timings.device_seconds = device;
    timings.host_seconds = host;
    part.timings = &timings;
    lks_rpc_pack(reply, &part.base);
}

void lks_grpc_pack_refusal(lks_buf *reply, uint64_t number, lks_rpc_code code, const char *message,
                           uint64_t next_step)
{
    Lockstep__V1__StepResponse response = LOCKSTEP__V1__STEP_RESPONSE__INIT;
    Lockstep__V1__Refusal refusal = LOCKSTEP__V1__REFUSAL__INIT;

    refusal.code = (int32_t)code;
    refusal.message = lks_rpc_string(message);
    refusal.next_step = next_step;
    response.number = number;
    response.refusal = &refusal;
    lks_rpc_pack(reply, &response.base);
}
