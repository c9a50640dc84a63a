/* A gRPC server on nghttp2 and libevent, which knows nothing of Lockstep. The loop's thread only.
 *
 * Handlers are called from the loop, and never from inside a lks_rpc_call function. Memory is
 * bounded for each connection, by lks_rpc_connection_limit, and for all together by budgets: past
 * either, calls get RESOURCE_EXHAUSTED.
 */
#pragma once

#include <event2/event.h>

#include "base/budget.h"
#include "coordinator/api/grpc/rpc/wire.h"

enum {
    LKS_RPC_MAX_CONNECTIONS = 1024,
    LKS_RPC_MAX_CALLS = 4096, /* open on one connection */
    LKS_RPC_MAX_ALL_CALLS = 1 << 16,
    LKS_RPC_MAX_METADATA = 16 << 10, /* bytes of one call's headers */
    LKS_RPC_MAX_BACKLOG = 4 << 20,   /* see lks_rpc_call_is_behind */
    LKS_RPC_SMALL_MESSAGE = 4 << 10, /* for requests that hold a name and no more */
};

/* The bytes of requests and replies that one connection may have waiting. */
static inline size_t lks_rpc_connection_limit(size_t max_message)
{
    return max_message + (64 << 20);
}

typedef struct lks_rpc lks_rpc;

/* One call. A handler may keep it until it finishes it, or until its cleanup runs. */
typedef struct lks_rpc_call lks_rpc_call;

/* `request` is borrowed for the call. */
typedef void lks_rpc_handler(void *context, lks_rpc_call *call, const void *request);

typedef struct {
    const char *name;
    const ProtobufCMessageDescriptor *request_type;
    lks_rpc_handler *handle;
    /* The client sends any number of requests, and NULL is handled after the last. The next is read
     * only when the call is neither paused nor behind. */
    bool stream;
    int tag; /* for `admit` */
} lks_rpc_method;

typedef struct {
    const char *name; /* "package.Service" */
    const lks_rpc_method *methods;
    size_t n_methods;
    void *context;
    bool open;          /* needs no authorization */
    size_t max_message; /* 0: the server's */
    /* Optional. May finish a new call before any request is read. */
    void (*admit)(void *context, lks_rpc_call *call, int tag);
} lks_rpc_service;

typedef struct {
    struct event_base *base;
    size_t max_message;
    lks_budget *requests, *replies; /* for those that wait; each connection is a holder */
    /* Judges the value of a call's "authorization" header, which is NULL if it has none.
     * Returns the number of the caller's key, or -1 to refuse it. */
    int (*authorize)(void *context, const char *value, size_t size);
    void *context;
} lks_rpc_options;

lks_rpc *lks_rpc_create(const lks_rpc_options *options);

/* The service is copied, and what it points to must outlive the server. Before the loop runs. */
void lks_rpc_add(lks_rpc *rpc, const lks_rpc_service *service);

/* The index-th service, or NULL past the last. */
const lks_rpc_service *lks_rpc_service_at(const lks_rpc *rpc, size_t index);

/* Takes over a connected, non-blocking socket. */
void lks_rpc_accept(lks_rpc *rpc, int fd);

/* Whether a finished call's replies are still waiting to be written. */
bool lks_rpc_has_output(const lks_rpc *rpc);

/* Ends open calls with UNAVAILABLE, and writes what the sockets take without waiting. Only those
 * with a key are told `why`. */
void lks_rpc_destroy(lks_rpc *rpc, const char *why);

/* For objects of libevent and nghttp2, which fail only for want of memory. */
void *lks_rpc_need(void *object) LKS_NEVER_NULL;

/* Calls. */

/* cleanup(state) runs exactly once: inside lks_rpc_call_finish, or when the call is cancelled,
 * passes its deadline or loses its connection. It must not use the call. */
void lks_rpc_call_keep(lks_rpc_call *call, void *state, void (*cleanup)(void *state));

/* What `authorize` returned. */
int lks_rpc_call_key(const lks_rpc_call *call);

/* NULL before lks_rpc_call_keep. */
void *lks_rpc_call_state(const lks_rpc_call *call);

/* Queues a reply. It is written once the current callback of the loop has returned. If the
 * connection is past its limit or the budget, it is dropped instead, and the call ends with
 * RESOURCE_EXHAUSTED.
 */
void lks_rpc_call_send(lks_rpc_call *call, const ProtobufCMessage *message);
void lks_rpc_call_send_packed(lks_rpc_call *call, const lks_buf *message);

/* Bytes of replies that the client has not taken. */
size_t lks_rpc_call_backlog(const lks_rpc_call *call);

/* Whether those are more than LKS_RPC_MAX_BACKLOG + `allowance`. Whoever streams replies that are
 * not asked for one by one must then stop. */
bool lks_rpc_call_is_behind(const lks_rpc_call *call, size_t allowance);

/* Holds back a stream's next request, and by flow control the client. */
void lks_rpc_call_pause(lks_rpc_call *call, bool paused);

/* Ends the call after the replies that are queued. `message` may be NULL. */
void lks_rpc_call_finish(lks_rpc_call *call, lks_rpc_code code, const char *message);
void lks_rpc_call_fail(lks_rpc_call *call, lks_rpc_code code, const char *format, ...)
    LKS_PRINTF(3, 4);

/* Sends one reply, and finishes with OK. */
void lks_rpc_call_reply(lks_rpc_call *call, const ProtobufCMessage *message);
