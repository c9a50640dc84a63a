#include "coordinator/api/grpc/messages.h"

#include <assert.h>
#include <string.h>

#include "text/utf8.h"

#define GIVEN(FIELD) LOCKSTEP__V1__SAMPLING_PARAMS__OPTIONAL_##FIELD##_##FIELD

lks_rpc_code lks_grpc_code(lks_status status)
{
    switch (status) {
    case LKS_EINVAL:
    case LKS_ECONTEXT:
    case LKS_EUNSUPPORTED:
        return LKS_RPC_INVALID_ARGUMENT;
    case LKS_ENOTFOUND:
        return LKS_RPC_NOT_FOUND;
    case LKS_EEXIST:
        return LKS_RPC_ALREADY_EXISTS;
    case LKS_EFULL:
        return LKS_RPC_RESOURCE_EXHAUSTED;
    case LKS_ESTATE:
    case LKS_EWORKER:
        return LKS_RPC_UNAVAILABLE;
    default:
        return LKS_RPC_INTERNAL;
    }
}

void lks_grpc_fail(lks_rpc_call *call, const lks_error *err)
{
    lks_rpc_call_finish(call, lks_grpc_code(err->status), err->message);
}

lks_status lks_grpc_check_known(const ProtobufCMessage *message, lks_error *err)
{
    if (message->n_unknown_fields > 0)
        return lks_fail(err, LKS_EINVAL, "this server does not know field %u of %s: leave it out",
                        message->unknown_fields[0].tag, message->descriptor->short_name);
    return LKS_OK;
}

lks_status lks_grpc_check_text(const char *field, ProtobufCBinaryData text, size_t limit,
                               lks_error *err)
{
    if (text.len > limit)
        return lks_fail(err, LKS_EINVAL, "%s has %zu bytes, but the limit is %zu", field, text.len,
                        limit);
    if (text.len > 0 && lks_utf8_valid((const char *)text.data, text.len) < text.len)
        return lks_fail(err, LKS_EINVAL, "%s is not valid UTF-8", field);
    return LKS_OK;
}

/* Each of the sampler's fields has a namesake of its type in the message, in a oneof of its own. */
static const ProtobufCFieldDescriptor *namesake(const lks_sampler_field *field)
{
    const ProtobufCFieldDescriptor *found = protobuf_c_message_descriptor_get_field_by_name(
        &lockstep__v1__sampling_params__descriptor, field->name);

    assert(found && (found->flags & PROTOBUF_C_FIELD_FLAG_ONEOF));
    assert(found->type == (field->is_integer ? PROTOBUF_C_TYPE_INT32 : PROTOBUF_C_TYPE_FLOAT));
    return found;
}

static void read_params(lks_sampler_params *params, const Lockstep__V1__SamplingParams *message)
{
    const char *from = (const char *)message;

    LKS_EACH_SAMPLER_FIELD (field) {
        const ProtobufCFieldDescriptor *there = namesake(field);
        uint32_t given;

        memcpy(&given, from + there->quantifier_offset, sizeof given);
        if (given)
            memcpy((char *)params + field->offset, from + there->offset, sizeof(int32_t));
    }
}

static void write_params(Lockstep__V1__SamplingParams *message, const lks_sampler_params *params)
{
    char *to = (char *)message;

    LKS_EACH_SAMPLER_FIELD (field) {
        const ProtobufCFieldDescriptor *there = namesake(field);

        memcpy(to + there->quantifier_offset, &there->id, sizeof there->id);
        memcpy(to + there->offset, (const char *)params + field->offset, sizeof(int32_t));
    }
}

static void read_numbers(lks_sampling *s, const Lockstep__V1__SamplingParams *params)
{
    if (params->optional_max_tokens_case)
        s->max_tokens = lks_grpc_count(params->max_tokens);
    read_params(&s->params, params);
    if (params->optional_logprobs_case)
        s->logprobs = lks_grpc_count(params->logprobs);
    if (params->optional_prompt_logprobs_case)
        s->prompt_logprobs = lks_grpc_count(params->prompt_logprobs);
    if (params->min_tokens)
        s->min_tokens = lks_grpc_count(params->min_tokens);
    s->seed = (uint64_t)params->seed;
    s->ignore_eos = params->ignore_eos;
    s->routed_experts = params->return_routed_experts;
    s->routes_start = lks_grpc_count(params->routed_experts_prompt_start);
}

static void read_biases(lks_sampling *s, const Lockstep__V1__SamplingParams *params)
{
    lks_token_bias *biases = lks_alloc(params->n_logit_bias, sizeof *biases);

    for (size_t i = 0; i < params->n_logit_bias; i++)
        biases[i] = (lks_token_bias){params->logit_bias[i]->key, params->logit_bias[i]->value};
    free((void *)s->logit_bias);
    s->logit_bias = biases;
    s->n_logit_bias = params->n_logit_bias;
}

static void read_lists(lks_sampling *s, const Lockstep__V1__SamplingParams *params)
{
    if (params->n_logit_bias > 0)
        read_biases(s, params);
    s->stop_token_ids =
        lks_memdup(params->stop_token_ids, params->n_stop_token_ids * sizeof(int32_t));
    s->n_stop_token_ids = params->n_stop_token_ids;
    s->logprob_token_ids =
        lks_memdup(params->logprob_token_ids, params->n_logprob_token_ids * sizeof(int32_t));
    s->n_logprob_token_ids = params->n_logprob_token_ids;
    s->cache_salt.data = lks_memdup(params->cache_salt.data, params->cache_salt.len);
    s->cache_salt.size = params->cache_salt.len;
}

lks_status lks_grpc_read_request(lks_request *request, const Lockstep__V1__SamplingParams *params,
                                 const int32_t *prompt, size_t n_prompt, lks_error *err)
{
    request->prompt =
        (lks_token_list){lks_memdup(prompt, n_prompt * sizeof *prompt), n_prompt, n_prompt};
    if (!params)
        return LKS_OK;
    LKS_TRY(lks_grpc_check_known(&params->base, err));
    LKS_TRY(lks_grpc_check_text("cache_salt", params->cache_salt, LKS_MAX_CACHE_SALT, err));
    read_numbers(&request->sampling, params);
    read_lists(&request->sampling, params);
    request->has_seed = params->optional_seed_case && params->seed != -1;
    return LKS_OK;
}

Lockstep__V1__SamplingParams *lks_grpc_write_sampling(lks_arena *arena, const lks_sampling *s)
{
    Lockstep__V1__SamplingParams *params = lks_arena_alloc(arena, 1, sizeof *params);

    *params = (Lockstep__V1__SamplingParams){
        .base = PROTOBUF_C_MESSAGE_INIT(&lockstep__v1__sampling_params__descriptor),
        .optional_max_tokens_case = GIVEN(MAX_TOKENS),
        .max_tokens = (uint32_t)s->max_tokens,
        .min_tokens = (uint32_t)s->min_tokens,
        .n_logit_bias = s->n_logit_bias,
        .logit_bias = lks_arena_alloc(arena, s->n_logit_bias, sizeof(void *)),
        .optional_seed_case = GIVEN(SEED),
        .seed = (int64_t)s->seed,
        .n_stop_token_ids = s->n_stop_token_ids,
        .stop_token_ids = (int32_t *)s->stop_token_ids,
        .n_logprob_token_ids = s->n_logprob_token_ids,
        .logprob_token_ids = (int32_t *)s->logprob_token_ids,
        .ignore_eos = s->ignore_eos,
        .return_routed_experts = s->routed_experts,
        .routed_experts_prompt_start = (uint32_t)s->routes_start,
        .optional_logprobs_case = s->logprobs >= 0 ? GIVEN(LOGPROBS) : 0,
        .logprobs = (uint32_t)s->logprobs,
        .optional_prompt_logprobs_case = s->prompt_logprobs >= 0 ? GIVEN(PROMPT_LOGPROBS) : 0,
        .prompt_logprobs = (uint32_t)s->prompt_logprobs,
        .cache_salt = {s->cache_salt.size, (uint8_t *)s->cache_salt.data},
    };
    write_params(params, &s->params);
    for (size_t i = 0; i < s->n_logit_bias; i++) {
        LKS_GRPC_NEW(arena, params->logit_bias[i], SAMPLING_PARAMS__LOGIT_BIAS_ENTRY);
        params->logit_bias[i]->key = s->logit_bias[i].token;
        params->logit_bias[i]->value = s->logit_bias[i].bias;
    }
    return params;
}

Lockstep__V1__FinishReason lks_grpc_write_finish(lks_finish_reason finish)
{
    static const Lockstep__V1__FinishReason reasons[] = {
        [LKS_REASON_NONE] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_UNSPECIFIED,
        [LKS_REASON_STOP] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_STOP,
        [LKS_REASON_LENGTH] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_LENGTH,
        [LKS_REASON_NONFINITE] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_ERROR,
        [LKS_REASON_FAULT] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_ERROR,
        [LKS_REASON_NO_TOKEN] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_ERROR,
        [LKS_REASON_ABORT] = LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_ABORT,
    };

    return reasons[finish];
}

Lockstep__V1__Acceptance *lks_grpc_write_acceptance(lks_arena *arena, const lks_acceptance *counts)
{
    Lockstep__V1__Acceptance *out;

    if (counts->rounds == 0)
        return NULL;
    LKS_GRPC_NEW(arena, out, ACCEPTANCE);
    out->rounds = counts->rounds;
    out->draft_tokens = counts->drafted;
    out->accepted_tokens = counts->accepted;
    out->emitted_tokens = counts->emitted;
    out->draft_tokens_by_position = (uint64_t *)counts->drafted_at;
    out->accepted_tokens_by_position = (uint64_t *)counts->accepted_at;
    out->n_draft_tokens_by_position = out->n_accepted_tokens_by_position =
        (size_t)lks_acceptance_positions(counts);
    out->mean_acceptance_length = lks_acceptance_length(counts);
    return out;
}

static Lockstep__V1__TopLogprobs *write_top(lks_arena *arena, const lks_scored_token *token)
{
    Lockstep__V1__TopLogprobs *top;

    LKS_GRPC_NEW(arena, top, TOP_LOGPROBS);
    top->rank = (uint32_t)token->rank;
    top->n_token_ids = top->n_logprobs = (size_t)token->n_top;
    top->token_ids = (int32_t *)token->top_tokens;
    top->logprobs = (float *)token->top_logprobs;
    return top;
}

lks_grpc_tokens lks_grpc_write_tokens(lks_arena *arena, const lks_scored_token *tokens, int32_t n)
{
    lks_grpc_tokens lists = {.n = (size_t)n, .n_tops = n > 0 && tokens[0].rank > 0 ? (size_t)n : 0};

    lists.token_ids = lks_arena_alloc(arena, lists.n, sizeof(int32_t));
    lists.logprobs = lks_arena_alloc(arena, lists.n, sizeof(float));
    lists.tops = lks_arena_alloc(arena, lists.n_tops, sizeof(void *));
    for (size_t i = 0; i < lists.n; i++) {
        lists.token_ids[i] = tokens[i].token;
        lists.logprobs[i] = tokens[i].logprob;
    }
    for (size_t i = 0; i < lists.n_tops; i++)
        lists.tops[i] = write_top(arena, &tokens[i]);
    return lists;
}

Lockstep__V1__PromptLogprobs *lks_grpc_write_scores(lks_arena *arena,
                                                    const lks_scored_token *scores, int32_t n,
                                                    int32_t first_position)
{
    Lockstep__V1__PromptLogprobs *out;
    lks_grpc_tokens lists;

    if (n == 0)
        return NULL;
    lists = lks_grpc_write_tokens(arena, scores, n);
    LKS_GRPC_NEW(arena, out, PROMPT_LOGPROBS);
    out->first_position = (uint32_t)first_position;
    out->logprobs = lists.logprobs;
    out->n_logprobs = lists.n;
    out->top_logprobs = lists.tops;
    out->n_top_logprobs = lists.n_tops;
    return out;
}

Lockstep__V1__RoutedExperts *lks_grpc_write_routes(lks_arena *arena, const uint16_t *routes,
                                                   int32_t n, int32_t first_position,
                                                   const lks_engine_config *config)
{
    Lockstep__V1__RoutedExperts *out;

    if (n == 0)
        return NULL;
    LKS_GRPC_NEW(arena, out, ROUTED_EXPERTS);
    out->first_position = (uint32_t)first_position;
    out->layers = (uint32_t)config->route_layers;
    out->top_k = (uint32_t)config->route_top_k;
    out->expert_ids = (ProtobufCBinaryData){(size_t)n * lks_route_bytes(config), (uint8_t *)routes};
    return out;
}
