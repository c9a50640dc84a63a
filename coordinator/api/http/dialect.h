/* What differs between the APIs that generate, once a request has been read: how each writes its
 * replies and errors. generate.c runs them all. Each function that has no `out` appends to the
 * exchange's text. */
#pragma once

#include "coordinator/api/http/exchange.h"

struct lks_dialect {
    bool takes_x_api_key;  /* as well as Authorization */
    const char *id_header; /* that repeats X-Request-Id, or NULL */
    bool keeps_output;     /* a stream holds all that it has sent, until it ends */

    /* The body of a refusal, and the last events of a stream that fails. On the loop. */
    void (*write_error)(const lks_exchange *exchange, const lks_api_error *error, lks_buf *out);
    void (*write_failure)(lks_exchange *exchange, const lks_api_error *error, lks_buf *out);

    /* On the loop, once the call is queued and has its id. */
    lks_exchange_step *begin;

    /* These two may run off the loop. The second may be NULL. */
    lks_exchange_step *write_whole, *write_opening;

    /* On the loop: the events for what is new of one choice, and those that end a stream. */
    void (*write_news)(lks_exchange *exchange, int32_t prompt, int32_t choice);
    lks_exchange_step *write_closing;
};

/* The first also answers for the routes that belong to no API. */
extern const lks_dialect lks_completions_dialect, lks_responses_dialect, lks_anthropic_dialect;

/* The write_error of both of OpenAI's. */
void lks_write_openai_error(const lks_exchange *exchange, const lks_api_error *error, lks_buf *out);
