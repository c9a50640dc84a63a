/* One HTTP request and its reply, as a route sees them. The loop's thread only, except in `work`.
 *
 * An exchange lives until its reply is written or its client has gone, and its work is done. */
#pragma once

#include <stdatomic.h>

#include "coordinator/api/call.h"
#include "coordinator/api/http/connection.h"
#include "coordinator/api/http/error.h"

typedef struct lks_exchange lks_exchange;
typedef struct lks_dialect lks_dialect;
typedef void lks_exchange_step(lks_exchange *exchange);

typedef struct {
    const char *name;      /* the method and the path; a final * takes any rest */
    const char *id_prefix; /* NULL for a probe, which needs no key and is not logged */

    /* Runs off the loop with the body, a JSON object. A route that reads none has no `read`. */
    lks_status (*read)(lks_exchange *exchange, json_t *body, lks_error *err);

    /* Then this runs on the loop. NULL sends `text` as JSON. */
    lks_exchange_step *answer;

    /* Or else this, if a client that may call the route has its body refused. May be NULL. */
    lks_exchange_step *body_refused;

    const lks_dialect *dialect; /* NULL for that of completions */
    bool body_is_optional;      /* none is read as {} */
} lks_route;

struct lks_exchange {
    LIST_ENTRY(lks_exchange) link;
    lks_server *server;
    const lks_route *route;     /* NULL if there is none */
    const lks_dialect *dialect; /* of its path */
    int api_key;                /* see lks_server_find_key */

    /* The loop's alone. All are NULL once the client has gone. */
    lks_http_connection *connection;
    const lks_http_message *message;
    lks_call *call;

    /* For the route. */
    lks_buf headers; /* of the reply, as whole lines */
    lks_buf text;    /* the reply, or the piece of it being made */
    lks_api_error error;
    void *state;
    void (*free_state)(void *state);

    /* Private. */
    lks_buf body;
    size_t reserved;                /* see lks_exchange_reserve */
    lks_exchange_step *work, *done; /* NULL unless a task has it */
    atomic_bool claimed; /* by the task as it starts, or before that by lks_exchange_close */
    bool admitted;       /* its head has passed every check */
    bool abandoned, streaming, has_sent, answered;
    int status;
};

/* Runs work(exchange) off the loop, and then done(exchange) on it, unless the exchange was answered
 * or its client has gone meanwhile. Until then the loop leaves `text`, `error` and `state` to the
 * work. `bytes` is the size of its input. */
void lks_exchange_work(lks_exchange *exchange, size_t bytes, lks_exchange_step *work,
                       lks_exchange_step *done);

/* Counts `bytes`, in place of what it counted before, against the limit on all replies together,
 * until the next thing is sent. Past that limit it refuses the exchange, and returns false;
 * but a stream that has sent anything goes on. */
bool lks_exchange_reserve(lks_exchange *exchange, size_t bytes);

/* Sends `text` as the whole reply. */
void lks_exchange_reply(lks_exchange *exchange, const char *content_type);
void lks_exchange_reply_json(lks_exchange *exchange);

/* A stream of server-sent events. The last two send `text`, and empty it. */
void lks_exchange_start(lks_exchange *exchange);
void lks_exchange_send(lks_exchange *exchange);
void lks_exchange_end(lks_exchange *exchange);

/* Cancels the call, and answers with an error; in a stream, that ends it. Does nothing
 * if the exchange was answered. `code` may be NULL. */
void lks_exchange_refuse(lks_exchange *exchange, const lks_api_error *error);
void lks_exchange_fail(lks_exchange *exchange, int status, const char *code, const char *format,
                       ...) LKS_PRINTF(4, 5);

/* For the connection's handler: the connection is done with it. See lks_http_handler.close. */
void lks_exchange_close(lks_exchange *exchange, const char *trouble);
