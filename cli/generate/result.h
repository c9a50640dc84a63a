/* The lines of a results file. docs/requests.md describes them. `id` is JSON text. */
#pragma once

#include "coordinator/request/answer.h"

/* Appends the line of one choice of a complete answer. */
void lks_result_line(lks_buf *out, const char *id, const lks_request *request,
                     const lks_answer *answer, int32_t index, const lks_runtime *runtime);

void lks_error_line(lks_buf *out, const char *id, const char *message);
