/* The gate of a step channel that listens over TCP. It lets in only clients with the workers' key,
 * as ZeroMQ's authentication handler (ZAP), bounds the clients that are not yet ranks, and knows
 * which connections have closed. It has no thread: a client waits until the channel's owner serves
 * the gate. */
#pragma once

#include "comm/endpoint.h"

typedef struct lks_gate lks_gate;

/* Descriptors are reused, so a connection is also known by the gate's time when it was let in. That
 * time counts the connections that have closed. */
typedef struct {
    size_t fd;
    uint64_t time;
} lks_gate_connection;

/* Call it before the socket listens. Borrows `end`. Close *out also after a failure. */
lks_status lks_gate_open(const lks_endpoint *end, const lks_keys *keys, lks_gate **out,
                         lks_error *err);

/* Readable when the gate needs serving, and whenever the socket's ZMQ_FD is. */
int lks_gate_fd(const lks_gate *gate);

/* Never blocks. */
void lks_gate_serve(lks_gate *gate);

/* Takes the connection that brought a message of one frame for a rank's, which is never cut off. */
lks_gate_connection lks_gate_admit(lks_gate *gate, const zmq_msg_t *message);

/* The time at which it closed, or 0. */
uint64_t lks_gate_closed_at(const lks_gate *gate, lks_gate_connection connection);

/* Accepts NULL. Before `end` is closed. */
void lks_gate_close(lks_gate *gate);
