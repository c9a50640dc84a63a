/* Between the messages of lockstep.v1 and the coordinator's own types. What is written borrows from
 * its source and from the arena. In C, every string of the API is bytes, and not known to be UTF-8.
 */
#pragma once

#include "coordinator/api/grpc/rpc/rpc.h"
#include "coordinator/engine/engine.h"
#include "coordinator/request/acceptance.h"
#include "coordinator/request/request.h"
#include "proto/lockstep/v1/lockstep.pb-c.h"

enum { LKS_GRPC_MAX_TOKENS = 256 }; /* the default of SamplingParams.max_tokens */

/* Counts are unsigned on the wire, and what is clamped here is past every limit. */
static inline int32_t lks_grpc_count(uint32_t count)
{
    return (int32_t)LKS_MIN(count, INT32_MAX);
}

lks_rpc_code lks_grpc_code(lks_status status);

/* Finishes the call with the error's code and message. */
void lks_grpc_fail(lks_rpc_call *call, const lks_error *err);

/* LKS_EINVAL if a later version of the API has put something in the message. */
lks_status lks_grpc_check_known(const ProtobufCMessage *message, lks_error *err);

lks_status lks_grpc_check_text(const char *field, ProtobufCBinaryData text, size_t limit,
                               lks_error *err);

/* Fills in an initialised request. `params` may be NULL. */
lks_status lks_grpc_read_request(lks_request *request, const Lockstep__V1__SamplingParams *params,
                                 const int32_t *prompt, size_t n_prompt, lks_error *err);

Lockstep__V1__SamplingParams *lks_grpc_write_sampling(lks_arena *arena,
                                                      const lks_sampling *sampling);

Lockstep__V1__FinishReason lks_grpc_write_finish(lks_finish_reason finish);

/* NULL if there was no round. It points into `counts`. */
Lockstep__V1__Acceptance *lks_grpc_write_acceptance(lks_arena *arena, const lks_acceptance *counts);

/* Scored tokens, as the lists that replies have them in. */
typedef struct {
    int32_t *token_ids;
    float *logprobs;
    Lockstep__V1__TopLogprobs **tops;
    size_t n, n_tops;
} lks_grpc_tokens;

lks_grpc_tokens lks_grpc_write_tokens(lks_arena *arena, const lks_scored_token *tokens, int32_t n);

/* Puts them into a RunResult or a GenerateResponse. */
#define LKS_GRPC_SET_OUTPUT(message, lists)                                                        \
    ((message)->token_ids = (lists).token_ids, (message)->n_token_ids = (lists).n,                 \
     (message)->logprobs = (lists).logprobs, (message)->n_logprobs = (lists).n,                    \
     (message)->top_logprobs = (lists).tops, (message)->n_top_logprobs = (lists).n_tops)

/* NULL if there are none. */
Lockstep__V1__PromptLogprobs *lks_grpc_write_scores(lks_arena *arena,
                                                    const lks_scored_token *scores, int32_t n,
                                                    int32_t first_position);

/* An empty message of the type that `pointer` is for. */
#define LKS_GRPC_NEW(arena, pointer, TYPE)                                                         \
    ((pointer) = lks_arena_alloc(arena, 1, sizeof *(pointer)),                                     \
     *(pointer) = (__typeof__(*(pointer)))LOCKSTEP__V1__##TYPE##__INIT)

/* Takes allowed_token_ids. Any other constraints are slow to read, so it sets *fields to them, for
 * lks_request_read off the loop. */
lks_status lks_grpc_read_constraint(lks_request *request,
                                    const Lockstep__V1__GenerateRequest *message, json_t **fields,
                                    lks_error *err);

/* NULL if n is 0. It borrows the routes. */
Lockstep__V1__RoutedExperts *lks_grpc_write_routes(lks_arena *arena, const uint16_t *routes,
                                                   int32_t n, int32_t first_position,
                                                   const lks_engine_config *config);
