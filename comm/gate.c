#include "comm/gate.h"

#include <fcntl.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/mem.h"
#include "comm/channel.h"

enum { KEY_BYTES = 32, WARNING_SECONDS = 5 };

struct lks_gate {
    const lks_endpoint *end;
    void *requests; /* ZAP's */
    int epoll;
    int spare; /* a descriptor's number, kept for when none is free */
    uint8_t worker_key[KEY_BYTES];
    uint64_t time;
    LKS_VEC(uint64_t) closed_at;      /* for each descriptor, the last time */
    int strangers[LKS_MAX_STRANGERS]; /* their descriptors, oldest first */
    size_t n_strangers;
    double quiet_until; /* so that a stranger cannot fill the log */
};

static bool add_to_epoll(int epoll, void *socket)
{
    int fd;
    size_t size = sizeof fd;

    return zmq_getsockopt(socket, ZMQ_FD, &fd, &size) == 0 &&
           epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

lks_status lks_gate_open(const lks_endpoint *end, const lks_keys *keys, lks_gate **out,
                         lks_error *err)
{
    lks_gate *gate = lks_alloc(1, sizeof *gate);

    *out = gate;
    gate->end = end;
    gate->epoll = epoll_create1(EPOLL_CLOEXEC);
    gate->spare = fcntl(gate->epoll, F_DUPFD_CLOEXEC, 0);
    gate->requests = zmq_socket(end->context, ZMQ_REP);
    zmq_z85_decode(gate->worker_key, keys->worker.public);
    if (gate->spare < 0 || !gate->requests ||
        zmq_bind(gate->requests, "inproc://zeromq.zap.01") != 0 ||
        !add_to_epoll(gate->epoll, gate->requests) || !add_to_epoll(gate->epoll, end->monitor) ||
        !add_to_epoll(gate->epoll, end->socket))
        return lks_zmq_failure(err, "check keys");
    return LKS_OK;
}

int lks_gate_fd(const lks_gate *gate)
{
    return gate->epoll;
}

static void warn_of_wrong_key(lks_gate *gate)
{
    if (lks_now() < gate->quiet_until)
        return;
    gate->quiet_until = lks_now() + WARNING_SECONDS;
    lks_warn("refused a worker whose key is not the one in --worker-key-file");
}

static void forget_stranger(lks_gate *gate, int fd)
{
    size_t kept = 0;

    for (size_t i = 0; i < gate->n_strangers; i++) {
        if (gate->strangers[i] != fd)
            gate->strangers[kept++] = gate->strangers[i];
    }
    gate->n_strangers = kept;
}

/* ZeroMQ accepts every connection, and has no call to end one. It may close this one at any moment,
 * and the number pass to a client of an API, so a copy is checked and shut down. */
static void cut_off(const lks_gate *gate, int fd)
{
    struct sockaddr_in6 own = {0}; /* IPv4 has its port at the same place. */
    socklen_t size = sizeof own;

    if (dup3(fd, gate->spare, O_CLOEXEC) < 0)
        return;
    if (getsockname(gate->spare, (struct sockaddr *)&own, &size) == 0 &&
        own.sin6_family != AF_UNIX && ntohs(own.sin6_port) == lks_endpoint_port(gate->end))
        shutdown(gate->spare, SHUT_RDWR);
    dup3(gate->epoll, gate->spare, O_CLOEXEC);
}

/* The oldest makes room, so that idle clients cannot keep a worker out. */
static void add_stranger(lks_gate *gate, int fd)
{
    if (gate->n_strangers == LKS_MAX_STRANGERS) {
        cut_off(gate, gate->strangers[0]);
        forget_stranger(gate, gate->strangers[0]);
    }
    gate->strangers[gate->n_strangers++] = fd;
}

static void read_events(lks_gate *gate)
{
    for (int event, value; (event = lks_endpoint_event(gate->end, &value));) {
        /* Who lacks the secret lacks our public key too, and so never gets as far as ZAP. */
        if (event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH ||
            (event == ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL &&
             value == ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC))
            warn_of_wrong_key(gate);
        if (event == ZMQ_EVENT_ACCEPTED)
            add_stranger(gate, value);
        if (event == ZMQ_EVENT_DISCONNECTED && value >= 0) {
            forget_stranger(gate, value);
            while (gate->closed_at.count <= (size_t)value)
                LKS_PUSH(&gate->closed_at, 0);
            gate->closed_at.items[value] = ++gate->time;
        }
    }
}

/* The frames are those of ZeroMQ's RFC 27. The reply's user id comes with the client's messages. */
static void reply(const lks_gate *gate, zmq_msg_t *id, bool admitted)
{
    char time[24];

    snprintf(time, sizeof time, "%" PRIu64, gate->time);
    lks_frame_send(gate->requests, "1.0", 3, ZMQ_SNDMORE);
    lks_frame_send(gate->requests, zmq_msg_data(id), zmq_msg_size(id), ZMQ_SNDMORE);
    lks_frame_send(gate->requests, admitted ? "200" : "400", 3, ZMQ_SNDMORE);
    lks_frame_send(gate->requests, "", 0, ZMQ_SNDMORE);
    lks_frame_send(gate->requests, time, strlen(time), ZMQ_SNDMORE);
    lks_frame_send(gate->requests, "", 0, 0);
}

/* Returns whether there was one. */
static bool answer_request(lks_gate *gate)
{
    enum { VERSION, ID, DOMAIN, ADDRESS, ROUTE, MECHANISM, KEY, FRAMES };
    zmq_msg_t frames[FRAMES];
    int count = 0;

    for (int i = 0; i < FRAMES; i++)
        zmq_msg_init(&frames[i]);
    while (count < FRAMES && lks_frame_receive(gate->requests, &frames[count]))
        count++;
    /* Now, so that the time has passed the end of whatever had this client's descriptor before. */
    read_events(gate);
    if (count > 0)
        reply(gate, &frames[ID],
              zmq_msg_size(&frames[KEY]) == KEY_BYTES &&
                  memcmp(zmq_msg_data(&frames[KEY]), gate->worker_key, KEY_BYTES) == 0);
    for (int i = 0; i < FRAMES; i++)
        zmq_msg_close(&frames[i]);
    return count > 0;
}

void lks_gate_serve(lks_gate *gate)
{
    while (answer_request(gate))
        continue;
}

lks_gate_connection lks_gate_admit(lks_gate *gate, const zmq_msg_t *message)
{
    const char *time = zmq_msg_gets(message, "User-Id");
    const int fd = zmq_msg_get(message, ZMQ_SRCFD);

    forget_stranger(gate, fd);
    return (lks_gate_connection){(size_t)fd, time ? strtoull(time, NULL, 10) : 0};
}

uint64_t lks_gate_closed_at(const lks_gate *gate, lks_gate_connection connection)
{
    const uint64_t time =
        connection.fd < gate->closed_at.count ? gate->closed_at.items[connection.fd] : 0;

    return time > connection.time ? time : 0;
}

void lks_gate_close(lks_gate *gate)
{
    if (!gate)
        return;
    if (gate->requests)
        zmq_close(gate->requests);
    if (gate->epoll >= 0)
        close(gate->epoll);
    if (gate->spare >= 0)
        close(gate->spare);
    free(gate->closed_at.items);
    free(gate);
}
