/* The coordinator's end of the step channel. */
#include "comm/channel.h"

#include <assert.h>
#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/log.h"
#include "base/mem.h"
#include "base/tree.h"
#include "comm/gate.h"

enum { MAX_ROUTE = 255 };

typedef struct {
    uint8_t route[MAX_ROUTE];       /* ZeroMQ's name for the connection */
    size_t route_size;              /* 0 until the rank joins */
    lks_gate_connection connection; /* over TCP */
    lks_position seen;
    char name[LKS_HOST_NAME_BYTES + 64];
} peer;

struct lks_channel {
    lks_endpoint end;
    int ranks, joined;
    uint64_t sent;
    peer peers[LKS_MAX_RANKS];
    LKS_VEC(zmq_msg_t *) backlog; /* every command so far, until all ranks have joined */

    /* Over TCP. */
    lks_gate *gate;
    lks_tcp tcp;
    bool gives_ticket;
};

static lks_channel *create(int ranks)
{
    lks_channel *channel = lks_alloc(1, sizeof *channel);

    assert(ranks >= 1 && ranks <= LKS_MAX_RANKS);
    channel->ranks = ranks;
    for (int rank = 0; rank < ranks; rank++)
        snprintf(channel->peers[rank].name, sizeof channel->peers[rank].name, "rank %d", rank);
    return channel;
}

static lks_status listen_or_close(lks_channel *channel, lks_status rc, const char *address,
                                  lks_channel **out, lks_error *err)
{
    if (rc == LKS_OK && zmq_bind(channel->end.socket, address) != 0)
        rc = lks_fail(err, LKS_EIO, "cannot listen for workers at %s: %s", address,
                      zmq_strerror(errno));
    *out = rc == LKS_OK ? channel : NULL;
    if (rc != LKS_OK)
        lks_channel_close(channel);
    return rc;
}

lks_status lks_channel_open(const char *address, int ranks, lks_channel **out, lks_error *err)
{
    lks_channel *channel = create(ranks);
    const lks_status rc = lks_endpoint_open(&channel->end, ZMQ_ROUTER, NULL, err);

    return listen_or_close(channel, rc, address, out, err);
}

lks_status lks_channel_open_tcp(const lks_tcp *tcp, int ranks, bool gives_ticket, lks_channel **out,
                                lks_error *err)
{
    lks_channel *channel = create(ranks);
    lks_status rc = lks_endpoint_open(&channel->end, ZMQ_ROUTER, tcp, err);
    char *address = lks_format("tcp://%s:%d", tcp->address.host, tcp->address.port);

    channel->tcp = *tcp;
    channel->gives_ticket = gives_ticket;
    if (rc == LKS_OK)
        rc = lks_gate_open(&channel->end, &tcp->keys, &channel->gate, err);
    rc = listen_or_close(channel, rc, address, out, err);
    free(address);
    return rc;
}

int lks_channel_port(const lks_channel *channel)
{
    return lks_endpoint_port(&channel->end);
}

static bool send_by(const lks_channel *channel, const void *route, size_t size, zmq_msg_t *message)
{
    return lks_frame_send(channel->end.socket, route, size, ZMQ_SNDMORE) &&
           lks_endpoint_send(&channel->end, message);
}

static lks_status send_to(lks_channel *channel, int rank, zmq_msg_t *message, lks_error *err)
{
    const peer *to = &channel->peers[rank];

    if (send_by(channel, to->route, to->route_size, message))
        return LKS_OK;
    return errno == EHOSTUNREACH || errno == EAGAIN
               ? lks_fail(err, LKS_EWORKER, "%s has left the step channel", to->name)
               : lks_zmq_failure(err, "send");
}

static void drop_backlog(lks_channel *channel)
{
    for (size_t i = 0; i < channel->backlog.count; i++) {
        zmq_msg_close(channel->backlog.items[i]);
        free(channel->backlog.items[i]);
    }
    channel->backlog.count = 0;
}

lks_status lks_channel_broadcast(lks_channel *channel, const Lks__Wire__Command *command,
                                 lks_error *err)
{
    lks_status rc = LKS_OK;
    zmq_msg_t message;

    LKS_TRY(
        lks_message_pack((lks_header){.number = channel->sent + 1}, &command->base, &message, err));
    channel->sent++;
    for (int rank = 0; rank < channel->ranks; rank++) {
        /* The others still get it, as it may be the order to shut down. */
        if (channel->peers[rank].route_size > 0 && send_to(channel, rank, &message, err) != LKS_OK)
            rc = err->status;
    }
    if (channel->joined < channel->ranks) {
        zmq_msg_t *kept = lks_alloc(1, sizeof *kept);

        zmq_msg_init(kept);
        zmq_msg_move(kept, &message);
        LKS_PUSH(&channel->backlog, kept);
    }
    zmq_msg_close(&message);
    return rc;
}

static lks_status check_rank(const lks_channel *channel, uint64_t rank, lks_error *err)
{
    if (rank >= (uint64_t)channel->ranks)
        return lks_fail(err, LKS_EINVAL, "a worker claims rank %" PRIu64 " in a group of %d", rank,
                        channel->ranks);
    if (channel->peers[rank].route_size > 0)
        return lks_fail(err, LKS_EEXIST, "two workers claim rank %" PRIu64, rank);
    return LKS_OK;
}

static lks_status check_credentials(const lks_channel *channel, uint64_t rank, zmq_msg_t *greeting,
                                    lks_error *err)
{
    lks_credentials shown = {0};

    lks_message_greeting(greeting, &shown, sizeof shown);

    const uint32_t ticket = le32toh(shown.ticket), ranks = le32toh(shown.ranks);
    const bool asks = ticket == 0 && rank == 0 && channel->gives_ticket;

    if (strncmp(shown.build, channel->tcp.build, sizeof shown.build) != 0)
        return lks_fail(err, LKS_EINVAL, "it is build %.*s, and the coordinator is %s",
                        (int)sizeof shown.build, shown.build, channel->tcp.build);
    if (ranks != (uint32_t)channel->ranks)
        return lks_fail(err, LKS_EINVAL, "it is one of %u ranks, and the coordinator's --tp is %d",
                        ranks, channel->ranks);
    if (asks && channel->joined > 0)
        return lks_fail(err, LKS_EEXIST, "the coordinator has its workers already");
    if (!asks && ticket != channel->tcp.ticket)
        return lks_fail(err, LKS_ESTATE,
                        "it belongs to another group of workers, or an earlier one");
    return check_rank(channel, rank, err);
}

/* Sends the verdict. A worker that is refused does no harm to the others. */
static bool admit(lks_channel *channel, uint64_t rank, zmq_msg_t *route, zmq_msg_t *greeting)
{
    const char *from = zmq_msg_gets(greeting, "Peer-Address");
    lks_verdict verdict = {0};
    zmq_msg_t message;
    lks_error err;
    const bool admitted = check_credentials(channel, rank, greeting, &err) == LKS_OK;

    if (admitted) {
        verdict.ticket = htole32(channel->tcp.ticket);
        channel->peers[rank].connection = lks_gate_admit(channel->gate, greeting);
    } else {
        snprintf(verdict.reason, sizeof verdict.reason, "%.*s", (int)sizeof verdict.reason - 1,
                 err.message);
        lks_warn("refused a worker at %s: %s", from ? from : "an unknown address", err.message);
    }
    if (lks_message_greet(0, &verdict, sizeof verdict, &message, &err) == LKS_OK) {
        send_by(channel, zmq_msg_data(route), zmq_msg_size(route), &message);
        zmq_msg_close(&message);
    }
    return admitted;
}

static lks_status join(lks_channel *channel, uint64_t rank, zmq_msg_t *route, zmq_msg_t *greeting,
                       lks_error *err)
{
    if (channel->gate && !admit(channel, rank, route, greeting))
        return LKS_OK;
    LKS_TRY(check_rank(channel, rank, err));

    peer *from = &channel->peers[rank];
    from->route_size = LKS_MIN(zmq_msg_size(route), sizeof from->route);
    memcpy(from->route, zmq_msg_data(route), from->route_size);
    for (size_t i = 0; i < channel->backlog.count; i++) {
        const lks_status rc = send_to(channel, (int)rank, channel->backlog.items[i], err);

        if (rc != LKS_OK && rc != LKS_EWORKER) /* A rank that has left is noticed elsewhere. */
            return rc;
    }
    if (++channel->joined == channel->ranks)
        drop_backlog(channel);
    return LKS_OK;
}

static lks_status read_report(peer *from, lks_header head, zmq_msg_t *message,
                              Lks__Wire__Report **out, lks_error *err)
{
    ProtobufCMessage *body;

    LKS_TRY(lks_advance(&from->seen.message, head.number, "report", err));
    LKS_TRY(lks_message_unpack(message, &lks__wire__report__descriptor, &body, err));

    Lks__Wire__Report *report = (Lks__Wire__Report *)body;
    if (report->kind_case == LKS__WIRE__REPORT__KIND_STEP_DONE &&
        lks_advance(&from->seen.step, report->step_done->number, "step", err) != LKS_OK) {
        protobuf_c_message_free_unpacked(body, NULL);
        return err->status;
    }
    if (report->kind_case == LKS__WIRE__REPORT__KIND_HELLO)
        snprintf(from->name, sizeof from->name, LKS_RANK_NAME, (int)head.rank,
                 (int)report->hello->pid, report->hello->host);
    report->rank = (uint32_t)head.rank;
    *out = report;
    return LKS_OK;
}

static bool has_joined(const lks_channel *channel, uint64_t rank, zmq_msg_t *route)
{
    return rank < (uint64_t)channel->ranks &&
           zmq_msg_size(route) == channel->peers[rank].route_size &&
           memcmp(zmq_msg_data(route), channel->peers[rank].route, zmq_msg_size(route)) == 0;
}

/* Leaves *out alone unless the message is a report. */
static lks_status accept_message(lks_channel *channel, zmq_msg_t *route, zmq_msg_t *message,
                                 Lks__Wire__Report **out, lks_error *err)
{
    lks_header head;

    if (!lks_endpoint_receive(&channel->end, message))
        return lks_zmq_failure(err, "receive");
    LKS_TRY(lks_message_header(message, &head, err));
    if (head.number == 0)
        return join(channel, head.rank, route, message, err);
    /* ZeroMQ connects anew by itself, so a dying rank's last report can reach its successors' port.
     */
    if (!has_joined(channel, head.rank, route))
        return channel->gate
                   ? LKS_OK
                   : lks_fail(err, LKS_EWORKER,
                              "rank %" PRIu64 "'s connection was broken, with what was in it",
                              head.rank);
    if (read_report(&channel->peers[head.rank], head, message, out, err) != LKS_OK)
        return lks_error_wrap(err, "from %s", channel->peers[head.rank].name);
    return LKS_OK;
}

static uint64_t closed_at(const lks_channel *channel, int rank)
{
    const peer *p = &channel->peers[rank];

    return p->route_size > 0 ? lks_gate_closed_at(channel->gate, p->connection) : 0;
}

/* A job that was never whole has reported nothing, and its successor can have the backlog. */
static void forget_job(lks_channel *channel)
{
    lks_warn("the workers left when %d of %d had joined; waiting for others", channel->joined,
             channel->ranks);
    for (int rank = 0; rank < channel->ranks; rank++)
        channel->peers[rank].route_size = 0;
    channel->joined = 0;
    channel->tcp.ticket = channel->tcp.ticket % UINT32_MAX + 1;
}

/* One rank's end brings on the others', so this names the first. */
static lks_status check_connections(lks_channel *channel, lks_error *err)
{
    uint64_t earliest = UINT64_MAX;
    const char *name = NULL;

    for (int rank = 0; rank < channel->ranks && channel->gate; rank++) {
        const uint64_t time = closed_at(channel, rank);

        if (time > 0 && time < earliest) {
            earliest = time;
            name = channel->peers[rank].name;
        }
    }
    if (!name)
        return LKS_OK;
    /* Then the cause is a rank that never came, and whoever started the job knows more of it. */
    if (channel->joined < channel->ranks) {
        if (channel->gives_ticket)
            forget_job(channel);
        return LKS_OK;
    }
    return lks_fail(err, LKS_EWORKER,
                    "%s is lost: it died, or was frozen or cut off for --heartbeat-timeout, %d s",
                    name, channel->tcp.timeout);
}

lks_status lks_channel_receive(lks_channel *channel, int wake_fd, int timeout_ms,
                               Lks__Wire__Report **out, lks_error *err)
{
    const double deadline = lks_deadline_after(timeout_ms);
    const int gate_fd = channel->gate ? lks_gate_fd(channel->gate) : -1;
    lks_status rc = LKS_OK;
    zmq_msg_t route, message;

    *out = NULL;
    zmq_msg_init(&route);
    zmq_msg_init(&message);
    while (rc == LKS_OK && !*out) {
        if (channel->gate)
            lks_gate_serve(channel->gate);
        if (lks_frame_receive(channel->end.socket, &route))
            rc = accept_message(channel, &route, &message, out, err);
        else if (errno != EAGAIN)
            rc = lks_zmq_failure(err, "receive");
        else if ((rc = check_connections(channel, err)) == LKS_OK &&
                 !lks_await_input(channel->end.socket, gate_fd, wake_fd, deadline))
            break;
    }
    zmq_msg_close(&route);
    zmq_msg_close(&message);
    return rc;
}

bool lks_channel_await_ranks(lks_channel *channel, int timeout_ms)
{
    const double deadline = lks_deadline_after(timeout_ms);
    zmq_msg_t frame;
    int left;

    zmq_msg_init(&frame);
    do {
        lks_gate_serve(channel->gate);
        while (lks_frame_receive(channel->end.socket, &frame))
            continue;
        left = 0;
        for (int rank = 0; rank < channel->ranks; rank++)
            left += closed_at(channel, rank) > 0;
    } while (left < channel->joined &&
             lks_await_input(channel->end.socket, lks_gate_fd(channel->gate), -1, deadline));
    zmq_msg_close(&frame);
    return left == channel->joined;
}

const char *lks_channel_name(const lks_channel *channel, int rank)
{
    return channel->peers[rank].name;
}

int lks_channel_fd(const lks_channel *channel)
{
    int fd = -1;
    size_t size = sizeof fd;

    if (channel->gate)
        return lks_gate_fd(channel->gate);
    zmq_getsockopt(channel->end.socket, ZMQ_FD, &fd, &size);
    return fd;
}

void lks_channel_close(lks_channel *channel)
{
    if (!channel)
        return;
    drop_backlog(channel);
    free(channel->backlog.items);
    lks_gate_close(channel->gate);
    lks_endpoint_close(&channel->end);
    free(channel);
}
