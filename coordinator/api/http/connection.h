/* HTTP connections on the event loop: one request at a time each, within the limits of size and
 * time. The loop's thread only.
 *
 * libevent's evhttp is not used because it answers its own refusals in HTML, buffers a body before
 * the API key can be checked, and has no deadline for a request as a whole.
 *
 * For each request the handler gets `open`, then up to one each of `head`, `body` and `refuse`, and
 * last `close`. It may answer from `head` on, and must after `body` or `refuse`; once it has, only
 * `close` follows. No function below calls the handler, or writes to the socket: that happens on a
 * later turn of the loop, so the workers have their next step first. */
#pragma once

#include <sys/queue.h>

#include "coordinator/api/http/message.h"
#include "coordinator/api/server.h"

typedef struct lks_http_connection lks_http_connection;

typedef struct {
    /* Returns the `exchange` of the calls below. `message` is valid until `close`, and its fields
     * may all be unset if `refuse` follows. */
    void *(*open)(void *context, lks_http_connection *connection, const lks_http_message *message);
    void (*head)(void *context, void *exchange);
    void (*body)(void *exchange, lks_buf body); /* which it now owns */
    void (*refuse)(void *exchange, int status, const char *message);
    /* `trouble` is NULL if the whole reply was written, and otherwise one word for why not. */
    void (*close)(void *exchange, const char *trouble);
} lks_http_handler;

/* The owner sets the first three, and zeroes the rest. */
typedef struct {
    lks_server *server;
    const lks_http_handler *handler;
    void *context;

    LIST_HEAD(, lks_http_connection) all;
    size_t count;
} lks_connections;

/* A lks_accept_handler whose context is a lks_connections. */
void lks_connections_accept(void *connections, int fd);

/* Unlike the functions below, this calls `close` for each open request. */
void lks_connections_close(lks_connections *connections);

/* Whether it came past --max-connections. It then closes after one reply, which should be short. */
bool lks_connection_is_surplus(const lks_http_connection *connection);

/* Sends a whole reply, and takes over *body. `headers` are whole lines. */
void lks_connection_reply(lks_http_connection *connection, int status, const char *headers,
                          lks_buf *body);

/* Sends a reply of status 200 piece by piece. A piece is left empty. */
void lks_connection_start(lks_http_connection *connection, const char *headers);
void lks_connection_send(lks_http_connection *connection, lks_buf *piece);
void lks_connection_end(lks_http_connection *connection);
