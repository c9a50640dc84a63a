/* A request as the engine runs it. To the engine an output prefix is the end of the prompt, which
 * it scores; output.c turns those scores back into output. */
#pragma once

#include "coordinator/request/request.h"

typedef struct {
    int32_t *tokens; /* owned */
    size_t length;
    lks_sampling sampling; /* borrows the request's arrays */
    bool stops;            /* the output prefix ends with a stop token, so nothing is sampled */
} lks_request_sequence;

/* Of a request that is completed and compiled. An output prefix is cut after a stop token. */
lks_request_sequence lks_request_to_sequence(const lks_request *request,
                                             const lks_engine_config *config);
