#include "comm/endpoint.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>

#include "base/buf.h"
#include "base/clock.h"
#include "base/mem.h"
#include "comm/channel.h"

enum {
    LINGER_MS = 1000,
    HANDSHAKE_MS = 10000,
    RECONNECT_MS = 200,
    MAX_BYTES = LKS_MAX_MESSAGE_BYTES + sizeof(lks_header),
    TCP_FRAME_BYTES = 64 << 10,
    CURVE_BYTES = 64, /* more than encryption adds to a frame */
};

lks_status lks_zmq_failure(lks_error *err, const char *action)
{
    return lks_fail(err, LKS_EIO, "the step channel cannot %s: %s", action, zmq_strerror(errno));
}

static bool set_int(void *socket, int option, int value)
{
    return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

static bool set_key(void *socket, int option, const char *key)
{
    return zmq_setsockopt(socket, option, key, LKS_Z85_KEY_BYTES) == 0;
}

static bool set_keys(void *socket, int type, const lks_keys *keys)
{
    static const char domain[] = "lockstep"; /* Without one, ZeroMQ may admit any client. */

    if (type == ZMQ_ROUTER)
        return set_int(socket, ZMQ_CURVE_SERVER, 1) &&
               set_key(socket, ZMQ_CURVE_SECRETKEY, keys->coordinator.secret) &&
               zmq_setsockopt(socket, ZMQ_ZAP_DOMAIN, domain, strlen(domain)) == 0;
    return set_key(socket, ZMQ_CURVE_SERVERKEY, keys->coordinator.public) &&
           set_key(socket, ZMQ_CURVE_PUBLICKEY, keys->worker.public) &&
           set_key(socket, ZMQ_CURVE_SECRETKEY, keys->worker.secret);
}

/* ZeroMQ's own thread sends and answers the heartbeats, however busy the others are. A heartbeat
 * cannot pass data that waits to be sent, so TCP gets the same timeout. */
static bool set_timeouts(void *socket, int seconds)
{
    const int ms = 1000 * seconds, interval = LKS_MIN(ms / 4, 1000);

    return set_int(socket, ZMQ_HEARTBEAT_IVL, interval) &&
           set_int(socket, ZMQ_HEARTBEAT_TIMEOUT, ms - interval) &&
           set_int(socket, ZMQ_TCP_MAXRT, ms) && set_int(socket, ZMQ_CONNECT_TIMEOUT, ms) &&
           set_int(socket, ZMQ_HANDSHAKE_IVL, HANDSHAKE_MS) &&
           set_int(socket, ZMQ_RECONNECT_IVL, RECONNECT_MS);
}

static bool open_monitor(lks_endpoint *end)
{
    static const char address[] = "inproc://monitor";

    /* A full queue of events would stop ZeroMQ's thread. */
    end->monitor = zmq_socket(end->context, ZMQ_PAIR);
    return end->monitor && set_int(end->monitor, ZMQ_RCVHWM, 0) &&
           zmq_socket_monitor(end->socket, address, ZMQ_EVENT_ALL) == 0 &&
           zmq_connect(end->monitor, address) == 0;
}

lks_status lks_endpoint_open(lks_endpoint *end, int type, const lks_tcp *tcp, lks_error *err)
{
    const int64_t largest = tcp ? TCP_FRAME_BYTES + CURVE_BYTES : MAX_BYTES;

    *end =
        (lks_endpoint){.context = zmq_ctx_new(), .frame_bytes = tcp ? TCP_FRAME_BYTES : MAX_BYTES};
    end->socket = end->context ? zmq_socket(end->context, type) : NULL;
    /* No high-water marks: they would drop or block, and the steps in flight bound the queues. */
    if (!end->socket || !set_int(end->socket, ZMQ_SNDHWM, 0) ||
        !set_int(end->socket, ZMQ_RCVHWM, 0) ||
        !set_int(end->socket, ZMQ_LINGER, type == ZMQ_ROUTER ? 0 : LINGER_MS) ||
        (type == ZMQ_ROUTER && !set_int(end->socket, ZMQ_ROUTER_MANDATORY, 1)) ||
        zmq_setsockopt(end->socket, ZMQ_MAXMSGSIZE, &largest, sizeof largest) != 0)
        return lks_zmq_failure(err, "open a socket");
    if (tcp &&
        !(set_keys(end->socket, type, &tcp->keys) && set_timeouts(end->socket, tcp->timeout) &&
          set_int(end->socket, ZMQ_IPV6, tcp->address.host[0] == '[') && open_monitor(end)))
        return lks_zmq_failure(err, "prepare for TCP");
    return LKS_OK;
}

void lks_endpoint_close(lks_endpoint *end)
{
    if (end->monitor) {
        zmq_socket_monitor(end->socket, NULL, 0); /* An event would wait for ever for a reader. */
        zmq_close(end->monitor);
    }
    if (end->socket)
        zmq_close(end->socket);
    while (end->context && zmq_ctx_term(end->context) != 0 && errno == EINTR)
        continue;
}

int lks_endpoint_port(const lks_endpoint *end)
{
    char address[128] = ":";
    size_t size = sizeof address;

    zmq_getsockopt(end->socket, ZMQ_LAST_ENDPOINT, address, &size);
    return (int)strtol(strrchr(address, ':') + 1, NULL, 10);
}

/* Even a call that does not wait can be interrupted, as ZeroMQ polls its own threads first. */
bool lks_frame_send(void *socket, const void *data, size_t size, int flags)
{
    while (zmq_send(socket, data, size, flags | ZMQ_DONTWAIT) < 0) {
        if (errno != EINTR)
            return false;
    }
    return true;
}

bool lks_frame_receive(void *socket, zmq_msg_t *frame)
{
    while (zmq_msg_recv(frame, socket, ZMQ_DONTWAIT) < 0) {
        if (errno != EINTR)
            return false;
    }
    return true;
}

/* Copies of a frame share its bytes. */
static bool send_whole(void *socket, zmq_msg_t *message)
{
    zmq_msg_t copy;
    int sent;

    zmq_msg_init(&copy);
    zmq_msg_copy(&copy, message);
    while ((sent = zmq_msg_send(&copy, socket, ZMQ_DONTWAIT)) < 0 && errno == EINTR)
        continue;
    zmq_msg_close(&copy);
    return sent >= 0;
}

bool lks_endpoint_send(const lks_endpoint *end, zmq_msg_t *message)
{
    const char *data = zmq_msg_data(message);
    size_t left = zmq_msg_size(message);

    if (left <= end->frame_bytes)
        return send_whole(end->socket, message);
    for (; left > end->frame_bytes; left -= end->frame_bytes, data += end->frame_bytes) {
        if (!lks_frame_send(end->socket, data, end->frame_bytes, ZMQ_SNDMORE))
            return false;
    }
    return lks_frame_send(end->socket, data, left, 0);
}

static void free_bytes(void *data, void *hint)
{
    (void)hint;
    free(data);
}

/* The frames of a message arrive together. */
bool lks_endpoint_receive(const lks_endpoint *end, zmq_msg_t *message)
{
    lks_buf whole = {0};

    while (lks_frame_receive(end->socket, message)) {
        if (!whole.data && !zmq_msg_more(message))
            return true;
        if (whole.size + zmq_msg_size(message) > MAX_BYTES) {
            errno = EMSGSIZE;
            break;
        }
        lks_buf_add(&whole, zmq_msg_data(message), zmq_msg_size(message));
        if (!zmq_msg_more(message)) {
            zmq_msg_close(message);
            return zmq_msg_init_data(message, whole.data, whole.size, free_bytes, NULL) == 0;
        }
    }
    lks_buf_free(&whole);
    return false;
}

int lks_endpoint_event(const lks_endpoint *end, int *value)
{
    uint16_t event = 0;
    zmq_msg_t frame;

    *value = 0;
    zmq_msg_init(&frame);
    if (lks_frame_receive(end->monitor, &frame)) {
        memcpy(&event, zmq_msg_data(&frame), sizeof event);
        memcpy(value, (char *)zmq_msg_data(&frame) + sizeof event, sizeof *value);
        lks_frame_receive(end->monitor, &frame); /* our own address */
    }
    zmq_msg_close(&frame);
    return event;
}

double lks_deadline_after(int timeout_ms)
{
    return timeout_ms < 0 ? -1 : lks_now() + 1e-3 * timeout_ms;
}

bool lks_await_input(void *socket, int fd, int wake_fd, double deadline)
{
    zmq_pollitem_t items[] = {{.socket = socket, .events = ZMQ_POLLIN},
                              {.fd = fd, .events = ZMQ_POLLIN},
                              {.fd = wake_fd, .events = ZMQ_POLLIN}};
    const double left = deadline - lks_now();

    if (deadline >= 0 && left <= 0)
        return false;
    if (zmq_poll(items, LKS_COUNT(items), deadline < 0 ? -1 : (long)(left * 1e3) + 1) <= 0)
        return false;
    return items[0].revents || !items[2].revents;
}

static lks_status begin_message(lks_header head, size_t size, zmq_msg_t *message, lks_error *err)
{
    head = (lks_header){htole64(head.number), htole64(head.rank)};
    if (size > LKS_MAX_MESSAGE_BYTES)
        return lks_fail(err, LKS_EFULL, "a message of %zu bytes passes the step channel's %d MiB",
                        size, LKS_MAX_MESSAGE_BYTES >> 20);
    if (zmq_msg_init_size(message, sizeof head + size) != 0)
        return lks_zmq_failure(err, "make a message");
    memcpy(zmq_msg_data(message), &head, sizeof head);
    return LKS_OK;
}

static uint8_t *body_of(zmq_msg_t *message)
{
    return (uint8_t *)zmq_msg_data(message) + sizeof(lks_header);
}

lks_status lks_message_pack(lks_header head, const ProtobufCMessage *body, zmq_msg_t *message,
                            lks_error *err)
{
    LKS_TRY(begin_message(head, protobuf_c_message_get_packed_size(body), message, err));
    protobuf_c_message_pack(body, body_of(message));
    return LKS_OK;
}

lks_status lks_message_greet(int rank, const void *body, size_t size, zmq_msg_t *message,
                             lks_error *err)
{
    LKS_TRY(begin_message((lks_header){.rank = (uint64_t)rank}, size, message, err));
    memcpy(body_of(message), body, size);
    return LKS_OK;
}

lks_status lks_message_header(zmq_msg_t *message, lks_header *head, lks_error *err)
{
    if (zmq_msg_size(message) < sizeof *head)
        return lks_fail(err, LKS_EFORMAT, "the step channel got a message that is not Lockstep's");
    memcpy(head, zmq_msg_data(message), sizeof *head);
    *head = (lks_header){le64toh(head->number), le64toh(head->rank)};
    return LKS_OK;
}

lks_status lks_message_unpack(zmq_msg_t *message, const ProtobufCMessageDescriptor *type,
                              ProtobufCMessage **out, lks_error *err)
{
    *out = protobuf_c_message_unpack(type, NULL, zmq_msg_size(message) - sizeof(lks_header),
                                     body_of(message));
    return *out ? LKS_OK : lks_fail(err, LKS_EFORMAT, "a damaged %s arrived", type->short_name);
}

bool lks_message_greeting(zmq_msg_t *message, void *body, size_t size)
{
    if (zmq_msg_size(message) != sizeof(lks_header) + size)
        return false;
    memcpy(body, body_of(message), size);
    return true;
}

lks_status lks_advance(uint64_t *last, uint64_t number, const char *what, lks_error *err)
{
    if (number != *last + 1)
        return lks_fail(err, LKS_EFORMAT, "%s %" PRIu64 " arrived where %" PRIu64 " was due", what,
                        number, *last + 1);
    *last = number;
    return LKS_OK;
}
