/* What channel.c and link.c share: a ZeroMQ socket, and the form of the messages on it.
 *
 * A message is a header and then a packed protobuf. Each sender numbers its messages from 1. A link
 * starts with a greeting, numbered 0, whose header tells the coordinator its rank. Over TCP the
 * greeting also has lks_credentials, and gets an lks_verdict, numbered 0 too.
 *
 * ZeroMQ has one limit on a frame's size, for strangers and friends alike. So over TCP that limit
 * is small, and a long message travels as several frames, which only a friend gets to send. */
#pragma once

#include <stdbool.h>
#include <zmq.h>

#include "comm/tcp.h"
#include "proto/step.pb-c.h"

/* Numbers travel in little-endian order. */
typedef struct {
    uint64_t number;
    uint64_t rank; /* of the sending link; 0 from the coordinator */
} lks_header;

typedef struct {
    uint32_t ticket, ranks;
    char build[64];
} lks_credentials;

typedef struct {
    uint32_t ticket; /* 0 for a refusal */
    char reason[252];
} lks_verdict;

/* The last numbers seen from one sender. */
typedef struct {
    uint64_t message, step;
} lks_position;

typedef struct {
    void *context, *socket;
    void *monitor; /* over TCP: tells what becomes of the socket's connections */
    size_t frame_bytes;
} lks_endpoint;

/* Describes errno. */
lks_status lks_zmq_failure(lks_error *err, const char *action);

/* `type` is ZMQ_ROUTER or ZMQ_DEALER, and `tcp` may be NULL. Close *end also after a failure. */
lks_status lks_endpoint_open(lks_endpoint *end, int type, const lks_tcp *tcp, lks_error *err);
void lks_endpoint_close(lks_endpoint *end);

/* The TCP port at which it listens. */
int lks_endpoint_port(const lks_endpoint *end);

/* Neither waits. They leave the cause of a failure in errno. */
bool lks_frame_send(void *socket, const void *data, size_t size, int flags);
bool lks_frame_receive(void *socket, zmq_msg_t *frame);

/* As those, for a message of any number of frames. Sending leaves `message` as it is. */
bool lks_endpoint_send(const lks_endpoint *end, zmq_msg_t *message);
bool lks_endpoint_receive(const lks_endpoint *end, zmq_msg_t *message);

/* Takes the monitor's next event, a ZMQ_EVENT_*, or returns 0. */
int lks_endpoint_event(const lks_endpoint *end, int *value);

/* For the clock of lks_now. Negative, for a negative timeout, means never. */
double lks_deadline_after(int timeout_ms);

/* Sleeps until `socket` has input or `fd` is readable, and returns true. Returns false for
 * `wake_fd`, a signal or the deadline. Either descriptor may be -1. */
bool lks_await_input(void *socket, int fd, int wake_fd, double deadline);

/* Initialise *message on success only. */
lks_status lks_message_pack(lks_header head, const ProtobufCMessage *body, zmq_msg_t *message,
                            lks_error *err);
lks_status lks_message_greet(int rank, const void *body, size_t size, zmq_msg_t *message,
                             lks_error *err);

lks_status lks_message_header(zmq_msg_t *message, lks_header *head, lks_error *err);
lks_status lks_message_unpack(zmq_msg_t *message, const ProtobufCMessageDescriptor *type,
                              ProtobufCMessage **out, lks_error *err);

/* Copies out a greeting's body, if it has just this size. */
bool lks_message_greeting(zmq_msg_t *message, void *body, size_t size);

/* Fails unless `number` follows *last, which it then becomes. */
lks_status lks_advance(uint64_t *last, uint64_t number, const char *what, lks_error *err);
