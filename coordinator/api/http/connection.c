#include "coordinator/api/http/connection.h"

#include <errno.h>
#include <event2/buffer.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_BYTES = 64 << 10,
    HANGUP_SECONDS = 1,     /* between two looks at a client that is not being read */
    SPARE_CONNECTIONS = 64, /* past --max-connections; any more are closed unread */
};

typedef enum {
    IDLE,
    READING,
    WORKING, /* the handler has the whole request, or has begun to answer */
    SENDING, /* the whole reply is in `output` */
    /* Our side is shut, and the client's bytes are thrown away. To close while it still sends would
     * reset the connection, and lose the reply. */
    LINGERING,
} connection_state;

struct lks_http_connection {
    LIST_ENTRY(lks_http_connection) link;
    lks_connections *owner;
    const lks_serve_options *options;
    int fd;
    connection_state state;
    struct event *readable, *writable, *deadline;
    struct evbuffer *output;
    size_t taken_bytes; /* of its large pieces, each of which is freed once all of it is written */
    size_t unsent;      /* its share of the server's budget for replies */
    lks_buf ahead;      /* the next requests, as far as they came early */

    lks_http_message message;
    void *exchange; /* or NULL */
    size_t body_bytes;
    bool closing;  /* after this reply */
    bool flushing; /* `writable` is active or pending */
    bool paused;   /* `ahead` is full, and the rest waits in the socket */
    bool overflowed, surplus;
};

static void enter(lks_http_connection *c, connection_state state)
{
    const int seconds = state == IDLE ? c->options->idle_timeout : c->options->read_timeout;

    c->state = state;
    if (state != WORKING && state != SENDING)
        evtimer_add(c->deadline, &(struct timeval){.tv_sec = seconds});
    else if (c->paused)
        evtimer_add(c->deadline, &(struct timeval){.tv_sec = HANGUP_SECONDS});
    else
        evtimer_del(c->deadline);
}

static void open_exchange(lks_http_connection *c)
{
    if (c->exchange)
        return;
    c->exchange = c->owner->handler->open(c->owner->context, c, &c->message);
}

static void close_exchange(lks_http_connection *c, const char *trouble)
{
    if (c->exchange) {
        c->owner->handler->close(c->exchange, trouble);
    }
    lks_budget_hold(&c->owner->server->bodies, &c->body_bytes, 0);
    c->exchange = NULL;
    lks_http_message_free(&c->message);
}

static void destroy(lks_http_connection *c, const char *trouble)
{
    close_exchange(c, trouble);
    LIST_REMOVE(c, link);
    c->owner->count--;
    event_free(c->readable);
    event_free(c->writable);
    event_free(c->deadline);
    evbuffer_free(c->output);
    lks_budget_hold(&c->owner->server->replies, &c->unsent, 0);
    lks_buf_free(&c->ahead);
    close(c->fd);
    free(c);
}

/* Writing. */

static void count_unsent(lks_http_connection *c)
{
    lks_budget_hold(&c->owner->server->replies, &c->unsent,
                    LKS_MAX(evbuffer_get_length(c->output), c->taken_bytes));
}

static void flush_soon(lks_http_connection *c)
{
    if (!c->flushing)
        event_active(c->writable, EV_WRITE, 0);
    c->flushing = true;
}

static const char *reason(int status)
{
    static const struct {
        int status;
        const char *text;
    } reasons[] = {
        {200, "OK"},
        {400, "Bad Request"},
        {401, "Unauthorized"},
        {403, "Forbidden"},
        {404, "Not Found"},
        {405, "Method Not Allowed"},
        {408, "Request Timeout"},
        {413, "Content Too Large"},
        {415, "Unsupported Media Type"},
        {429, "Too Many Requests"},
        {431, "Request Header Fields Too Large"},
        {503, "Service Unavailable"},
        {505, "HTTP Version Not Supported"},
    };

    for (size_t i = 0; i < LKS_COUNT(reasons); i++)
        if (reasons[i].status == status)
            return reasons[i].text;
    return "Internal Server Error";
}

static void put_head(lks_http_connection *c, int status, const char *headers)
{
    char date[40];

    c->closing |= !c->message.keep_alive || lks_http_has_more(&c->message) ||
                  c->owner->server->phase == LKS_STOPPING;
    evutil_date_rfc1123(date, sizeof date, NULL);
    evbuffer_add_printf(c->output, "HTTP/1.1 %d %s\r\nDate: %s\r\n%s%s", status, reason(status),
                        date, c->closing ? "Connection: close\r\n" : "", headers);
    flush_soon(c);
}

static void free_piece(const void *data, size_t size, void *connection)
{
    ((lks_http_connection *)connection)->taken_bytes -= size;
    free((void *)data);
}

/* Not evbuffer_add, which after a large piece would allocate as much again. */
static void put_copy(lks_http_connection *c, lks_text text)
{
    struct evbuffer_iovec room;

    if (evbuffer_reserve_space(c->output, (ev_ssize_t)text.size, &room, 1) != 1)
        abort();
    memcpy(room.iov_base, text.data, text.size);
    room.iov_len = text.size;
    evbuffer_commit_space(c->output, &room, 1);
}

/* Queues the piece, and leaves it empty. A large one is taken over, which saves a copy. */
static void put_piece(lks_http_connection *c, lks_buf *piece)
{
    if (piece->size <= LKS_SMALL_HOLDING) {
        put_copy(c, lks_buf_text(piece));
        lks_buf_truncate(piece, 0);
    } else {
        c->taken_bytes += piece->size;
        evbuffer_add_reference(c->output, lks_realloc(piece->data, piece->size, 1), piece->size,
                               free_piece, c);
        *piece = (lks_buf){0};
    }
    count_unsent(c);
}

void lks_connection_reply(lks_http_connection *c, int status, const char *headers, lks_buf *body)
{
    put_head(c, status, headers);
    evbuffer_add_printf(c->output, "Content-Length: %zu\r\n\r\n", body->size);
    if (!c->message.method || strcmp(c->message.method, "HEAD") != 0)
        put_piece(c, body);
    lks_buf_free(body);
    enter(c, SENDING);
}

/* HTTP/1.0 has no chunks, and marks the end by closing. */
void lks_connection_start(lks_http_connection *c, const char *headers)
{
    put_head(c, 200, headers);
    evbuffer_add_printf(c->output, "%s\r\n",
                        c->message.old_version ? "" : "Transfer-Encoding: chunked\r\n");
}

void lks_connection_send(lks_http_connection *c, lks_buf *piece)
{
    const size_t unread = evbuffer_get_length(c->output);

    if (piece->size == 0)
        return;
    c->overflowed |= unread > (size_t)c->options->max_unsent_bytes ||
                     lks_budget_is_over(&c->owner->server->replies, c->unsent);
    if (c->overflowed) {
        lks_buf_truncate(piece, 0);
        event_active(c->writable, EV_WRITE, 0);
        return;
    }
    if (!c->message.old_version)
        evbuffer_add_printf(c->output, "%zx\r\n", piece->size);
    put_piece(c, piece);
    if (!c->message.old_version)
        put_copy(c, lks_text_of("\r\n"));
    flush_soon(c);
}

void lks_connection_end(lks_http_connection *c)
{
    if (!c->message.old_version)
        evbuffer_add_printf(c->output, "0\r\n\r\n");
    flush_soon(c);
    enter(c, SENDING);
}

/* Reading. */

static void refuse(lks_http_connection *c, int status, const char *message)
{
    c->closing = true;
    open_exchange(c);
    c->owner->handler->refuse(c->exchange, status, message);
}

static void refuse_past(lks_http_connection *c, int status, const char *what, int limit,
                        const char *unit_and_flag)
{
    char *message = lks_format("%s the limit of %d %s", what, limit, unit_and_flag);

    refuse(c, status, message);
    free(message);
}

static bool check_body(lks_http_connection *c)
{
    const lks_serve_options *limits = c->options;
    const size_t size = c->message.body.size;

    lks_budget_hold(&c->owner->server->bodies, &c->body_bytes, size);
    if (size + c->message.left > (size_t)limits->max_body_bytes)
        refuse_past(c, 413, "the body is larger than", limits->max_body_bytes,
                    "bytes (--max-body-bytes)");
    else if (lks_budget_is_over(&c->owner->server->bodies, size))
        refuse_past(c, 429, "try again soon: the open requests together are larger than",
                    limits->max_total_body_bytes, "bytes (--max-total-body-bytes)");
    return c->state == READING;
}

static void take_head(lks_http_connection *c)
{
    open_exchange(c);
    c->owner->handler->head(c->owner->context, c->exchange);
    if (c->state == READING && check_body(c) && c->message.expects_continue) {
        evbuffer_add_printf(c->output, "HTTP/1.1 100 Continue\r\n\r\n");
        flush_soon(c);
    }
}

static void take_body(lks_http_connection *c)
{
    const lks_buf body = c->message.body;

    c->message.body = (lks_buf){0};
    enter(c, WORKING);
    c->owner->handler->body(c->exchange, body);
}

/* Reading goes on during a request, so that a disconnect shows at once. It pauses only for a client
 * that has pipelined far ahead. */
static void pace_reading(lks_http_connection *c)
{
    const bool full = c->ahead.size > LKS_MAX_HEAD_BYTES;

    if (full == c->paused)
        return;
    c->paused = full;
    if (full)
        event_del(c->readable);
    else
        event_add(c->readable, NULL);
    enter(c, c->state);
}

static void take_input(lks_http_connection *c, lks_text input)
{
    if (c->state == IDLE && input.size > 0)
        enter(c, READING);
    while (c->state == READING) {
        lks_http_fault fault;
        const lks_http_progress progress = lks_http_read(&c->message, &input, &fault);

        if (progress == LKS_HTTP_FAULT)
            refuse(c, fault.status, fault.message);
        else if (progress == LKS_HTTP_HEAD)
            take_head(c);
        else if (!c->exchange || !check_body(c) || progress == LKS_HTTP_MORE)
            break;
        else
            take_body(c);
    }
    if (!c->closing && input.size > 0)
        lks_buf_add(&c->ahead, input.data, input.size);
    pace_reading(c);
}

static void on_readable(evutil_socket_t fd, short what, void *argument)
{
    char bytes[READ_BYTES];
    const ssize_t size = read(fd, bytes, sizeof bytes);

    (void)what;
    if (size > 0)
        take_input(argument, (lks_text){bytes, (size_t)size});
    else if (size == 0 || (errno != EAGAIN && errno != EINTR))
        destroy(argument, "disconnected");
}

static void finish_request(lks_http_connection *c)
{
    lks_buf ahead = c->ahead;

    c->ahead = (lks_buf){0};
    close_exchange(c, NULL);
    enter(c, c->closing ? LINGERING : IDLE);
    if (c->closing)
        shutdown(c->fd, SHUT_WR);
    take_input(c, lks_buf_text(&ahead));
    lks_buf_free(&ahead);
}

static void on_writable(evutil_socket_t fd, short what, void *argument)
{
    lks_http_connection *c = argument;

    if (c->overflowed || !(what & EV_WRITE)) {
        destroy(c, "unread");
    } else if (evbuffer_get_length(c->output) > 0 && evbuffer_write(c->output, fd) < 0 &&
               errno != EAGAIN && errno != EINTR) {
        destroy(c, "disconnected");
    } else if (evbuffer_get_length(c->output) > 0) {
        count_unsent(c);
        event_add(c->writable, &(struct timeval){.tv_sec = c->options->write_timeout});
    } else {
        count_unsent(c);
        c->flushing = false;
        if (c->state == SENDING)
            finish_request(c);
    }
}

static bool has_hung_up(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLRDHUP}, 1, 0) > 0;
}

static void on_deadline(evutil_socket_t fd, short what, void *argument)
{
    lks_http_connection *c = argument;

    (void)fd, (void)what;
    if (c->state == READING)
        refuse_past(c, 408, "the request took longer to arrive than", c->options->read_timeout,
                    "s (--read-timeout)");
    else if (!c->paused)
        destroy(c, NULL);
    else if (has_hung_up(c->fd))
        destroy(c, "disconnected");
    else
        enter(c, c->state);
}

void lks_connections_accept(void *connections, int fd)
{
    lks_connections *owner = connections;
    struct event_base *base = owner->server->base;
    const int most = owner->server->options->max_connections;

    if (owner->count >= (size_t)most + SPARE_CONNECTIONS) {
        close(fd);
        return;
    }

    lks_http_connection *c = lks_alloc(1, sizeof *c);

    *c = (lks_http_connection){.owner = owner, .options = owner->server->options, .fd = fd};
    c->readable = event_new(base, fd, EV_READ | EV_PERSIST, on_readable, c);
    c->writable = event_new(base, fd, EV_WRITE, on_writable, c);
    c->deadline = evtimer_new(base, on_deadline, c);
    c->output = evbuffer_new();
    LIST_INSERT_HEAD(&owner->all, c, link);
    event_add(c->readable, NULL);
    enter(c, IDLE);
    c->surplus = c->closing = ++owner->count > (size_t)most;
}

bool lks_connection_is_surplus(const lks_http_connection *c)
{
    return c->surplus;
}

void lks_connections_close(lks_connections *connections)
{
    for (lks_http_connection *c = LIST_FIRST(&connections->all), *next; c; c = next) {
        next = LIST_NEXT(c, link);
        destroy(c, "stopped");
    }
}
