/* A choice's routes as vLLM gives them to trainers: a NumPy file in base64, of the shape
 * (positions, layers, experts for each token). */
#pragma once

#include "coordinator/request/answer.h"

/* Appends the JSON string. It is null if the request did not ask, or was cut off before all of the
 * choice's routes came. */
void lks_json_routed_experts(lks_buf *out, const lks_request *request, const lks_answer *answer,
                             int32_t choice, const lks_engine_config *config);

/* What so many positions add to that string. */
size_t lks_routed_experts_bytes(size_t positions, const lks_engine_config *config);
