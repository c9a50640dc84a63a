/* One HTTP/2 connection. nghttp2 answers pings and settings, and keeps the windows. */
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/log.h"
#include "coordinator/api/grpc/rpc/state.h"

enum {
    STREAM_WINDOW = 1 << 20,
    CONNECTION_WINDOW = 16 << 20,
    CHUNK = 64 << 10,           /* read or written at once */
    WRITES_IN_TURN = 16,        /* and then the rest of the loop runs */
    WATCHDOG_SECONDS = 10,      /* a new client has this long to send its settings */
    QUIET_ROUNDS_TO_PING = 6,   /* a minute */
    QUIET_ROUNDS_TO_CLOSE = 30, /* a scheduler may be stopped in a debugger for a while */
};

static lks_rpc_call *call_of(nghttp2_session *session, int32_t stream)
{
    return nghttp2_session_get_stream_user_data(session, stream);
}

static bool opens_call(const nghttp2_frame *frame)
{
    return frame->hd.type == NGHTTP2_HEADERS && frame->headers.cat == NGHTTP2_HCAT_REQUEST;
}

static bool ends_stream(const nghttp2_frame *frame)
{
    return (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) &&
           (frame->hd.flags & NGHTTP2_FLAG_END_STREAM);
}

static int on_begin_headers(nghttp2_session *session, const nghttp2_frame *frame, void *connection)
{
    if (opens_call(frame))
        nghttp2_session_set_stream_user_data(session, frame->hd.stream_id,
                                             lks_rpc_call_create(connection, frame->hd.stream_id));
    return 0;
}

static int on_header(nghttp2_session *session, const nghttp2_frame *frame, nghttp2_rcbuf *name,
                     nghttp2_rcbuf *value, uint8_t flags, void *connection)
{
    lks_rpc_call *call = call_of(session, frame->hd.stream_id);

    (void)flags;
    (void)connection;
    if (call && opens_call(frame))
        lks_rpc_call_take_header(call, nghttp2_rcbuf_get_buf(name), nghttp2_rcbuf_get_buf(value));
    return 0;
}

/* Only a stream's window holds a client back, so that one paused call cannot stall the others. */
static int on_data(nghttp2_session *session, uint8_t flags, int32_t stream, const uint8_t *data,
                   size_t size, void *connection)
{
    lks_rpc_call *call = call_of(session, stream);

    (void)flags;
    (void)connection;
    if (call)
        lks_rpc_call_take_data(call, data, size);
    return nghttp2_session_consume_connection(session, size) ? NGHTTP2_ERR_CALLBACK_FAILURE : 0;
}

static int on_frame_received(nghttp2_session *session, const nghttp2_frame *frame, void *context)
{
    lks_rpc_connection *connection = context;
    lks_rpc_call *call = call_of(session, frame->hd.stream_id);

    connection->greeted = true;
    if (call && (opens_call(frame) || ends_stream(frame))) {
        call->input_ended = ends_stream(frame);
        lks_rpc_call_mark_ready(call);
    }
    return 0;
}

/* A call that has ended tells a client that is still sending to stop. */
static int on_frame_sent(nghttp2_session *session, const nghttp2_frame *frame, void *connection)
{
    const int32_t stream = frame->hd.stream_id;

    (void)connection;
    if (ends_stream(frame) && nghttp2_session_get_stream_remote_close(session, stream) == 0)
        nghttp2_submit_rst_stream(session, NGHTTP2_FLAG_NONE, stream, NGHTTP2_NO_ERROR);
    return 0;
}

static int on_stream_close(nghttp2_session *session, int32_t stream, uint32_t error,
                           void *connection)
{
    lks_rpc_call *call = call_of(session, stream);

    (void)error;
    (void)connection;
    if (call)
        lks_rpc_call_destroy(call);
    return 0;
}

static nghttp2_session *start_session(lks_rpc_connection *connection)
{
    static const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, LKS_RPC_MAX_CALLS},
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, STREAM_WINDOW},
        {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, LKS_RPC_MAX_METADATA},
    };
    nghttp2_session_callbacks *callbacks = NULL;
    nghttp2_option *option = NULL;
    nghttp2_session *session = NULL;

    nghttp2_session_callbacks_new(&callbacks);
    nghttp2_session_callbacks_set_on_begin_headers_callback(lks_rpc_need(callbacks),
                                                            on_begin_headers);
    nghttp2_session_callbacks_set_on_header_callback2(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame_received);
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    nghttp2_option_new(&option);
    nghttp2_option_set_no_auto_window_update(lks_rpc_need(option), 1);
    nghttp2_option_set_no_closed_streams(option, 1);
#ifdef LKS_HAVE_RESET_LIMIT
    /* By default a thousand cancellations end the connection, and a router may well have more. */
    nghttp2_option_set_stream_reset_rate_limit(option, LKS_RPC_MAX_ALL_CALLS, LKS_RPC_MAX_CALLS);
#endif
    nghttp2_session_server_new2(&session, callbacks, connection, option);
    nghttp2_option_del(option);
    nghttp2_session_callbacks_del(callbacks);

    nghttp2_submit_settings(lks_rpc_need(session), NGHTTP2_FLAG_NONE, settings,
                            LKS_COUNT(settings));
    nghttp2_session_set_local_window_size(session, NGHTTP2_FLAG_NONE, 0, CONNECTION_WINDOW);
    return session;
}

/* These return false if the connection is lost. */

static bool read_socket(lks_rpc_connection *connection)
{
    uint8_t data[CHUNK];
    const ssize_t size = recv(connection->fd, data, sizeof data, 0);

    if (size <= 0)
        return size < 0 && (errno == EAGAIN || errno == EINTR);
    connection->quiet_rounds = 0;

    const ssize_t result = nghttp2_session_mem_recv(connection->session, data, (size_t)size);

    if (result < 0)
        lks_debug("a gRPC connection is closed: %s", nghttp2_strerror((int)result));
    return result >= 0;
}

static bool gather_output(lks_rpc_connection *connection)
{
    while (connection->unwritten.size < CHUNK) {
        const uint8_t *data;
        const ssize_t size = nghttp2_session_mem_send(connection->session, &data);

        if (size <= 0)
            return size == 0;
        lks_buf_add(&connection->unwritten, data, (size_t)size);
    }
    return true;
}

/* A client that does not read is not read either, so it cannot make answers pile up. */
static void set_blocked(lks_rpc_connection *connection, bool blocked)
{
    if (connection->blocked == blocked)
        return;
    connection->blocked = blocked;
    event_del(blocked ? connection->readable : connection->writable);
    event_add(blocked ? connection->writable : connection->readable, NULL);
}

static bool write_socket(lks_rpc_connection *connection)
{
    lks_buf *out = &connection->unwritten;

    for (int i = 0; gather_output(connection); i++) {
        if (out->size == 0 || i == WRITES_IN_TURN) {
            set_blocked(connection, out->size > 0);
            return true;
        }

        const ssize_t size = send(connection->fd, out->data, out->size, MSG_NOSIGNAL);

        if (size < 0) {
            const bool full = errno == EAGAIN || errno == EINTR;

            set_blocked(connection, true);
            return full;
        }
        if (connection->blocked)
            connection->quiet_rounds = 0;
        lks_buf_drop(out, (size_t)size);
    }
    return false;
}

static void advance_calls(lks_rpc_connection *connection)
{
    lks_rpc_call *call;

    while ((call = TAILQ_FIRST(&connection->ready))) {
        TAILQ_REMOVE(&connection->ready, call, ready_link);
        call->ready = false;
        lks_rpc_call_advance(call);
    }
}

static bool is_over(const lks_rpc_connection *connection)
{
    return !connection->blocked && !nghttp2_session_want_read(connection->session) &&
           !nghttp2_session_want_write(connection->session);
}

static void take_turn(evutil_socket_t fd, short what, void *context)
{
    lks_rpc_connection *connection = context;
    bool alive = !(what & EV_READ) || read_socket(connection);

    (void)fd;
    if (alive) {
        advance_calls(connection);
        event_del(connection->wake); /* What the handlers have just asked for comes next. */
        alive = write_socket(connection);
    }
    if (!alive || is_over(connection))
        lks_connection_close(connection, NULL);
}

static void on_watchdog(evutil_socket_t fd, short what, void *context)
{
    lks_rpc_connection *connection = context;

    (void)fd;
    (void)what;
    if (!connection->greeted || ++connection->quiet_rounds == QUIET_ROUNDS_TO_CLOSE) {
        lks_connection_close(connection, NULL);
    } else if (connection->quiet_rounds == QUIET_ROUNDS_TO_PING) {
        nghttp2_submit_ping(connection->session, NGHTTP2_FLAG_NONE, NULL);
        lks_connection_wake(connection);
    }
}

void lks_connection_open(lks_rpc *rpc, int fd)
{
    struct event_base *base = rpc->options.base;
    lks_rpc_connection *c = lks_alloc(1, sizeof *c);

    c->rpc = rpc;
    c->fd = fd;
    LIST_INIT(&c->calls);
    TAILQ_INIT(&c->ready);
    c->session = start_session(c);
    c->readable = lks_rpc_need(event_new(base, fd, EV_READ | EV_PERSIST, take_turn, c));
    c->writable = lks_rpc_need(event_new(base, fd, EV_WRITE | EV_PERSIST, take_turn, c));
    c->wake = lks_rpc_need(event_new(base, -1, 0, take_turn, c));
    c->watchdog = lks_rpc_need(event_new(base, -1, EV_PERSIST, on_watchdog, c));
    event_add(c->readable, NULL);
    event_add(c->watchdog, &(struct timeval){.tv_sec = WATCHDOG_SECONDS});
    LIST_INSERT_HEAD(&rpc->connections, c, link);
    rpc->n_connections++;
    lks_connection_wake(c);
}

static void say_goodbye(lks_rpc_connection *connection, const char *why)
{
    nghttp2_session *session = connection->session;

    for (lks_rpc_call *call = LIST_FIRST(&connection->calls); call; call = LIST_NEXT(call, link))
        if (!call->finished)
            lks_rpc_call_finish(call, LKS_RPC_UNAVAILABLE,
                                call->key < 0 ? "the server has stopped" : why);
    if (write_socket(connection) && nghttp2_session_terminate_session(session, 0) == 0)
        write_socket(connection);
}

void lks_connection_close(lks_rpc_connection *connection, const char *why)
{
    if (why)
        say_goodbye(connection, why);
    for (lks_rpc_call *call = LIST_FIRST(&connection->calls), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        lks_rpc_call_destroy(call);
    }
    nghttp2_session_del(connection->session);
    event_free(connection->readable);
    event_free(connection->writable);
    event_free(connection->wake);
    event_free(connection->watchdog);
    close(connection->fd);
    lks_buf_free(&connection->unwritten);
    LIST_REMOVE(connection, link);
    connection->rpc->n_connections--;
    free(connection);
}
