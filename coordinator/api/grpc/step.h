/* One StepRequest as a plan for the engine, and its StepResponse. A reply is packed in two parts,
 * which protobuf merges: what is known when the step is accepted, and what it came to. */
#pragma once

#include "coordinator/api/grpc/messages.h"
#include "coordinator/runtime/runtime.h"

/* Equal for a step and its repeat, however their fields were encoded. */
uint64_t lks_grpc_step_digest(const Lockstep__V1__StepRequest *request);

/* As lks_engine_step. On success it also appends the reply's first part. */
lks_status lks_grpc_apply_step(const lks_runtime *runtime, const Lockstep__V1__StepRequest *request,
                               lks_arena *arena, lks_buf *reply, Lks__Wire__Step **step,
                               lks_error *err);

void lks_grpc_pack_results(lks_buf *reply, lks_arena *arena, const lks_result *results, size_t n,
                           const lks_engine_config *config);
void lks_grpc_pack_weights(lks_buf *reply, const lks_runtime *runtime);
void lks_grpc_pack_timings(lks_buf *reply, double total, double device, double host);

/* A whole reply. */
void lks_grpc_pack_refusal(lks_buf *reply, uint64_t number, lks_rpc_code code, const char *message,
                           uint64_t next_step);
