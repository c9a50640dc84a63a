/* The state of an exchange that generates. */
#pragma once

#include "coordinator/api/http/completion.h"
#include "coordinator/api/http/exchange.h"

/* Owns all that it points to. */
typedef struct {
    lks_completion *completion;
    lks_error refusal; /* of its constraints, if they do not compile */

    /* For a translated request: from a place in the chat, such as "tools[2]", to the place in the
     * client's body that it came from. */
    json_t *origins;

    /* For a reply in blocks (blocks.h): how far its stream has got. */
    size_t n_opened, n_closed; /* blocks */
    size_t sent;               /* bytes of the open block */
    size_t n_events;

    /* For /v1/responses. */
    lks_buf settings;   /* the members of the reply that repeat the request's */
    json_t *tools;      /* by the name that the model sees: each tool's type, name and namespace */
    uint64_t item_hash; /* of the seed and the prompt, for the items' ids */
} lks_generation;

/* Gives the exchange a zeroed one, which it owns. */
lks_generation *lks_generation_attach(lks_exchange *exchange);

static inline lks_completion *lks_exchange_completion(const lks_exchange *exchange)
{
    return ((const lks_generation *)exchange->state)->completion;
}
