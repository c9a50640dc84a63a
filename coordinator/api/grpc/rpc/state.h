/* The server's insides. rpc.c accepts connections, connection.c moves their bytes through nghttp2,
 * and call.c turns one stream into a call. Each calls only those after it.
 *
 * nghttp2's callbacks only buffer, and mark a call as ready. A connection's turn then reads the
 * socket, advances its ready calls, and writes. Only that turn frees a call or the connection. */
#pragma once

#include <event2/buffer.h>
#include <nghttp2/nghttp2.h>
#include <sys/queue.h>

#include "coordinator/api/grpc/rpc/rpc.h"

typedef struct lks_rpc_connection lks_rpc_connection;

struct lks_rpc_call {
    lks_rpc_connection *connection;
    int32_t stream;
    LIST_ENTRY(lks_rpc_call) link;
    TAILQ_ENTRY(lks_rpc_call) ready_link;
    bool ready;

    /* From the headers. */
    const lks_rpc_service *service;
    const lks_rpc_method *method;
    char path[96]; /* cut short, for a message */
    size_t metadata_size;
    int key; /* -1 if it is not authorized */
    bool is_post, is_grpc, has_timeout, bad_timeout;
    double timeout;
    struct event *deadline;

    struct evbuffer *input; /* not yet framed; the stream's window bounds it */
    lks_framer framer;
    bool started;     /* its headers were judged */
    bool input_ended; /* by the client */
    bool delivered;   /* the handler has had all that there is */
    bool paused;
    void *state;
    void (*cleanup)(void *state);

    struct evbuffer *output;
    bool responded;  /* its headers were submitted */
    bool overflowed; /* a reply was dropped for the connection's limit, so the call must fail */
    bool finished;
    lks_rpc_code code;
    lks_buf status_message; /* encoded */
};

struct lks_rpc_connection {
    lks_rpc *rpc;
    LIST_ENTRY(lks_rpc_connection) link;
    int fd;
    nghttp2_session *session;
    struct event *readable, *writable, *wake, *watchdog;
    lks_buf unwritten; /* while there are any, nothing is read */
    bool blocked;
    bool greeted;     /* the client's settings have come */
    int quiet_rounds; /* of the watchdog, since bytes last moved */
    LIST_HEAD(, lks_rpc_call) calls;
    TAILQ_HEAD(, lks_rpc_call) ready;
    size_t received; /* bytes in its calls' input and framer */
    size_t unsent;   /* and in their output */
};

struct lks_rpc {
    lks_rpc_options options;
    LKS_VEC(lks_rpc_service) services;
    LIST_HEAD(, lks_rpc_connection) connections;
    size_t n_connections, n_calls;
    bool turning_away;
    lks_arena arena; /* for the request being handled */
    lks_buf packed;
};

/* Takes the socket. */
void lks_connection_open(lks_rpc *rpc, int fd);

/* Asks for a turn. */
static inline void lks_connection_wake(lks_rpc_connection *connection)
{
    event_active(connection->wake, 0, 0);
}

/* With `why`, first tells the client that its calls and the connection end. */
void lks_connection_close(lks_rpc_connection *connection, const char *why);

lks_rpc_call *lks_rpc_call_create(lks_rpc_connection *connection, int32_t stream);
void lks_rpc_call_take_header(lks_rpc_call *call, nghttp2_vec name, nghttp2_vec value);
void lks_rpc_call_take_data(lks_rpc_call *call, const uint8_t *data, size_t size);
void lks_rpc_call_mark_ready(lks_rpc_call *call);

/* Judges the headers, and hands the requests that have come to the handler. */
void lks_rpc_call_advance(lks_rpc_call *call);
void lks_rpc_call_destroy(lks_rpc_call *call);
