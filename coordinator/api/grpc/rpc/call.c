/* One HTTP/2 stream as a gRPC call: headers, framed messages each way, and a status in trailers. */
#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/log.h"
#include "coordinator/api/grpc/rpc/state.h"

#define CONTENT_TYPE "application/grpc"

enum { HEADER_OVERHEAD = 32 }; /* what HTTP/2 counts for each header, beside its text */

static const char overflow[] =
    "this connection has too many bytes of requests and replies waiting, or all together have "
    "(--max-total-body-bytes, --max-total-unsent-bytes): send less at once, and read the replies";

static bool is_over_limit(const lks_rpc_connection *connection)
{
    const lks_rpc_options *options = &connection->rpc->options;

    return connection->received + connection->unsent >
           lks_rpc_connection_limit(options->max_message);
}

static void set_received(lks_rpc_connection *connection, size_t bytes)
{
    lks_budget_hold(connection->rpc->options.requests, &connection->received, bytes);
}

static void set_unsent(lks_rpc_connection *connection, size_t bytes)
{
    lks_budget_hold(connection->rpc->options.replies, &connection->unsent, bytes);
}

/* Counts a reply, unless there is no room for it. */
static bool take_room(lks_rpc_connection *connection, size_t bytes)
{
    if (is_over_limit(connection))
        return false;
    set_unsent(connection, connection->unsent + bytes);
    if (!lks_budget_is_over(connection->rpc->options.replies, connection->unsent))
        return true;
    set_unsent(connection, connection->unsent - bytes);
    return false;
}

static bool has_received_too_much(const lks_rpc_connection *connection)
{
    return is_over_limit(connection) ||
           lks_budget_is_over(connection->rpc->options.requests, connection->received);
}

void *lks_rpc_need(void *object)
{
    if (!object) {
        lks_log(LKS_LOG_ERROR, "out of memory in the gRPC server");
        abort();
    }
    return object;
}

const lks_rpc_service *lks_rpc_service_at(const lks_rpc *rpc, size_t index)
{
    return index < rpc->services.count ? &rpc->services.items[index] : NULL;
}

lks_rpc_call *lks_rpc_call_create(lks_rpc_connection *connection, int32_t stream)
{
    const lks_rpc_options *options = &connection->rpc->options;
    lks_rpc_call *call = lks_alloc(1, sizeof *call);

    call->connection = connection;
    call->stream = stream;
    call->key = options->authorize(options->context, NULL, 0);
    call->input = lks_rpc_need(evbuffer_new());
    call->output = lks_rpc_need(evbuffer_new());
    LIST_INSERT_HEAD(&connection->calls, call, link);
    connection->rpc->n_calls++;
    return call;
}

static void drop_request(lks_rpc_call *call)
{
    set_received(call->connection, call->connection->received - call->framer.message.size);
    lks_framer_next(&call->framer);
}

static void drain(lks_rpc_call *call, struct evbuffer *buffer, size_t size)
{
    if (buffer == call->output)
        set_unsent(call->connection, call->connection->unsent - size);
    else
        set_received(call->connection, call->connection->received - size);
    evbuffer_drain(buffer, size);
}

/* The handler hears no more of the call. */
static void end_handling(lks_rpc_call *call)
{
    call->finished = true;
    drop_request(call);
    drain(call, call->input, evbuffer_get_length(call->input));
    if (call->cleanup)
        call->cleanup(call->state);
    call->cleanup = NULL;
}

void lks_rpc_call_destroy(lks_rpc_call *call)
{
    end_handling(call);
    drain(call, call->output, evbuffer_get_length(call->output));
    if (call->ready)
        TAILQ_REMOVE(&call->connection->ready, call, ready_link);
    LIST_REMOVE(call, link);
    call->connection->rpc->n_calls--;
    if (call->deadline)
        event_free(call->deadline);
    evbuffer_free(call->input);
    evbuffer_free(call->output);
    lks_buf_free(&call->status_message);
    free(call);
}

void lks_rpc_call_mark_ready(lks_rpc_call *call)
{
    if (call->ready || call->finished)
        return;
    call->ready = true;
    TAILQ_INSERT_TAIL(&call->connection->ready, call, ready_link);
    lks_connection_wake(call->connection);
}

/* Replies. */

static nghttp2_nv header(const char *name, const char *value)
{
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), 0};
}

/* Submits the response's headers, its trailers, or both at once for a call with no reply. */
static void submit_headers(lks_rpc_call *call, const nghttp2_data_provider *body, bool trailers)
{
    nghttp2_session *session = call->connection->session;
    nghttp2_nv fields[5];
    size_t n = 0;
    char code[8];

    if (!call->responded) {
        /* What is not a gRPC client must not take a refusal for a success. */
        fields[n++] = header(":status", !call->is_post ? "405" : !call->is_grpc ? "415" : "200");
        fields[n++] = header("content-type", CONTENT_TYPE);
        fields[n++] = header("grpc-accept-encoding", "identity");
    }
    if (trailers) {
        snprintf(code, sizeof code, "%d", call->code);
        fields[n++] = header("grpc-status", code);
        if (call->status_message.size > 0)
            fields[n++] = header("grpc-message", call->status_message.data);
    }
    if (call->responded)
        nghttp2_submit_trailer(session, call->stream, fields, n);
    else
        nghttp2_submit_response(session, call->stream, fields, n, body);
    call->responded = true;
}

static ssize_t read_output(nghttp2_session *session, int32_t stream, uint8_t *to, size_t room,
                           uint32_t *flags, nghttp2_data_source *source, void *connection)
{
    lks_rpc_call *call = source->ptr;
    const bool was_behind = lks_rpc_call_is_behind(call, 0);
    const size_t backlog = lks_rpc_call_backlog(call), size = LKS_MIN(room, backlog);

    (void)session;
    (void)stream;
    (void)connection;
    if (backlog == 0 && !call->finished)
        return NGHTTP2_ERR_DEFERRED;
    evbuffer_copyout(call->output, to, size);
    drain(call, call->output, size);
    if (size == backlog && call->finished) {
        *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
        submit_headers(call, NULL, true);
    }
    if (was_behind)
        lks_rpc_call_mark_ready(call);
    return (ssize_t)size;
}

void lks_rpc_call_send_packed(lks_rpc_call *call, const lks_buf *message)
{
    uint8_t prefix[LKS_FRAME_HEADER];

    assert(!call->finished);
    if (call->overflowed || !take_room(call->connection, sizeof prefix + message->size)) {
        call->overflowed = true;
        lks_rpc_call_mark_ready(call);
        return;
    }
    lks_frame_header(prefix, message->size);
    if (evbuffer_expand(call->output, sizeof prefix + message->size) != 0)
        abort();
    evbuffer_add(call->output, prefix, sizeof prefix);
    if (message->size > 0)
        evbuffer_add(call->output, message->data, message->size);
    if (call->responded)
        nghttp2_session_resume_data(call->connection->session, call->stream);
    else
        submit_headers(call, &(nghttp2_data_provider){{.ptr = call}, read_output}, false);
    lks_connection_wake(call->connection);
}

void lks_rpc_call_send(lks_rpc_call *call, const ProtobufCMessage *message)
{
    lks_buf *packed = &call->connection->rpc->packed;

    lks_buf_truncate(packed, 0);
    lks_rpc_pack(packed, message);
    lks_rpc_call_send_packed(call, packed);
    if (packed->size > LKS_RPC_MAX_BACKLOG)
        lks_buf_free(packed);
}

size_t lks_rpc_call_backlog(const lks_rpc_call *call)
{
    return evbuffer_get_length(call->output);
}

bool lks_rpc_call_is_behind(const lks_rpc_call *call, size_t allowance)
{
    return lks_rpc_call_backlog(call) > LKS_RPC_MAX_BACKLOG + allowance;
}

void lks_rpc_call_finish(lks_rpc_call *call, lks_rpc_code code, const char *message)
{
    assert(!call->finished);
    call->code = call->overflowed ? LKS_RPC_RESOURCE_EXHAUSTED : code;
    if (call->overflowed || message)
        lks_rpc_encode_status(&call->status_message, call->overflowed ? overflow : message);
    end_handling(call);
    if (call->responded)
        nghttp2_session_resume_data(call->connection->session, call->stream);
    else
        submit_headers(call, NULL, true);
    lks_connection_wake(call->connection);
}

void lks_rpc_call_fail(lks_rpc_call *call, lks_rpc_code code, const char *format, ...)
{
    char message[1024];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    lks_rpc_call_finish(call, code, message);
}

void lks_rpc_call_reply(lks_rpc_call *call, const ProtobufCMessage *message)
{
    lks_rpc_call_send(call, message);
    lks_rpc_call_finish(call, LKS_RPC_OK, NULL);
}

void lks_rpc_call_keep(lks_rpc_call *call, void *state, void (*cleanup)(void *state))
{
    call->state = state;
    call->cleanup = cleanup;
}

int lks_rpc_call_key(const lks_rpc_call *call)
{
    return call->key;
}

void *lks_rpc_call_state(const lks_rpc_call *call)
{
    return call->state;
}

void lks_rpc_call_pause(lks_rpc_call *call, bool paused)
{
    if (call->paused && !paused)
        lks_rpc_call_mark_ready(call);
    call->paused = paused;
}

/* Headers. */

static void on_deadline(evutil_socket_t fd, short what, void *context)
{
    lks_rpc_call *call = context;

    (void)fd;
    (void)what;
    if (!call->finished)
        lks_rpc_call_finish(call, LKS_RPC_DEADLINE_EXCEEDED, "the call's deadline has passed");
    /* The status would wait behind replies that are of no use now. */
    if (lks_rpc_call_backlog(call) > 0) {
        nghttp2_submit_rst_stream(call->connection->session, NGHTTP2_FLAG_NONE, call->stream,
                                  NGHTTP2_CANCEL);
        lks_connection_wake(call->connection);
    }
}

static void start_deadline(lks_rpc_call *call)
{
    const struct timeval wait = {(time_t)call->timeout,
                                 (suseconds_t)(1e6 * fmod(call->timeout, 1))};

    call->deadline =
        lks_rpc_need(evtimer_new(call->connection->rpc->options.base, on_deadline, call));
    evtimer_add(call->deadline, &wait);
}

/* Moves `text` past `start`, if it begins with that. */
static bool skip(nghttp2_vec *text, const char *start)
{
    const size_t size = strlen(start);

    if (text->len < size || memcmp(text->base, start, size) != 0)
        return false;
    text->base += size;
    text->len -= size;
    return true;
}

static bool is(nghttp2_vec text, const char *word)
{
    return skip(&text, word) && text.len == 0;
}

static void find_method(lks_rpc_call *call, nghttp2_vec path)
{
    const lks_rpc_service *service;

    snprintf(call->path, sizeof call->path, "%.*s", (int)path.len, (const char *)path.base);
    for (size_t i = 0; (service = lks_rpc_service_at(call->connection->rpc, i)); i++) {
        nghttp2_vec rest = path;

        if (!skip(&rest, "/") || !skip(&rest, service->name) || !skip(&rest, "/"))
            continue;
        call->service = service;
        for (size_t j = 0; j < service->n_methods; j++)
            if (is(rest, service->methods[j].name))
                call->method = &service->methods[j];
    }
}

static bool names_grpc(nghttp2_vec type)
{
    if (!skip(&type, CONTENT_TYPE))
        return false;
    skip(&type, "+proto");
    return type.len == 0 || skip(&type, ";");
}

void lks_rpc_call_take_header(lks_rpc_call *call, nghttp2_vec name, nghttp2_vec value)
{
    const lks_rpc_options *options = &call->connection->rpc->options;
    const char *text = (const char *)value.base;

    call->metadata_size += name.len + value.len + HEADER_OVERHEAD;
    if (is(name, ":path")) {
        find_method(call, value);
    } else if (is(name, ":method")) {
        call->is_post = is(value, "POST");
    } else if (is(name, "content-type")) {
        call->is_grpc = names_grpc(value);
    } else if (is(name, "authorization") && call->metadata_size <= LKS_RPC_MAX_METADATA) {
        call->key = options->authorize(options->context, text, value.len);
    } else if (is(name, "grpc-timeout")) {
        call->has_timeout = true;
        call->bad_timeout = !lks_rpc_parse_timeout(text, value.len, &call->timeout);
    }
}

static void start(lks_rpc_call *call)
{
    const lks_rpc_service *service = call->service;

    call->started = true;
    if (!call->is_post || !call->is_grpc)
        lks_rpc_call_finish(call, LKS_RPC_INTERNAL, "this port speaks gRPC: POST " CONTENT_TYPE);
    else if (call->metadata_size > LKS_RPC_MAX_METADATA)
        lks_rpc_call_fail(call, LKS_RPC_RESOURCE_EXHAUSTED,
                          "the metadata has %zu bytes, but the limit is %d", call->metadata_size,
                          LKS_RPC_MAX_METADATA);
    else if (call->key < 0 && !(service && service->open))
        lks_rpc_call_finish(call, LKS_RPC_UNAUTHENTICATED,
                            "the API key is missing or wrong: send 'authorization: Bearer KEY'");
    else if (!service || !call->method)
        lks_rpc_call_fail(call, LKS_RPC_UNIMPLEMENTED, "there is no method %s", call->path);
    else if (call->connection->rpc->n_calls > LKS_RPC_MAX_ALL_CALLS)
        lks_rpc_call_fail(call, LKS_RPC_RESOURCE_EXHAUSTED, "the server has %d open calls",
                          LKS_RPC_MAX_ALL_CALLS);
    else if (call->bad_timeout)
        lks_rpc_call_finish(call, LKS_RPC_INTERNAL, "grpc-timeout is not a number and a unit");
    else if (call->has_timeout && call->timeout == 0)
        on_deadline(-1, 0, call);
    else if (service->admit)
        service->admit(service->context, call, call->method->tag);
    if (call->finished || !service)
        return;
    call->framer.limit =
        service->max_message ? service->max_message : call->connection->rpc->options.max_message;
    if (call->has_timeout)
        start_deadline(call);
}

/* Requests. */

void lks_rpc_call_take_data(lks_rpc_call *call, const uint8_t *data, size_t size)
{
    if (call->finished)
        return;
    if (evbuffer_add(call->input, data, size) != 0)
        abort();
    set_received(call->connection, call->connection->received + size);
    lks_rpc_call_mark_ready(call);
}

/* Moves input into the framer, up to the end of a frame, and reopens the stream's window by that.
 */
static void fill_frame(lks_rpc_call *call)
{
    struct evbuffer_iovec piece;

    while (lks_framer_state(&call->framer) == LKS_FRAME_PARTIAL &&
           evbuffer_get_length(call->input) > 0) {
        const size_t before = call->framer.message.size;
        size_t used;

        evbuffer_peek(call->input, -1, NULL, &piece, 1);
        used = lks_framer_feed(&call->framer, piece.iov_base, piece.iov_len);
        set_received(call->connection,
                     call->connection->received + call->framer.message.size - before);
        drain(call, call->input, used);
        nghttp2_session_consume_stream(call->connection->session, call->stream, used);
    }
}

static void deliver(lks_rpc_call *call)
{
    const ProtobufCMessageDescriptor *type = call->method->request_type;
    lks_arena *arena = &call->connection->rpc->arena;
    const size_t size = call->framer.size;
    ProtobufCMessage *request;
    const lks_rpc_code code =
        lks_rpc_unpack(type, call->framer.message.data, size, arena, &request);

    drop_request(call);
    call->delivered = !call->method->stream;
    if (code == LKS_RPC_OK)
        call->method->handle(call->service->context, call, request);
    else if (code == LKS_RPC_INTERNAL)
        lks_rpc_call_fail(call, code, "the request is not a valid %s", type->name);
    else
        lks_rpc_call_fail(call, code,
                          "the request has too many parts: it unpacks to over %zu bytes",
                          lks_rpc_unpack_limit(size));
    lks_arena_reset(arena);
}

static void take_end(lks_rpc_call *call)
{
    call->delivered = true;
    if (call->framer.n_header > 0)
        lks_rpc_call_finish(call, LKS_RPC_INTERNAL, "the call ends in the middle of a request");
    else if (!call->method->stream)
        lks_rpc_call_finish(call, LKS_RPC_UNIMPLEMENTED,
                            "the method takes one request, and got none");
    else
        call->method->handle(call->service->context, call, NULL);
}

/* Returns whether there may be more to do at once. */
static bool take_frame(lks_rpc_call *call)
{
    const lks_framer *framer = &call->framer;

    fill_frame(call);
    switch (lks_framer_state(framer)) {
    case LKS_FRAME_COMPRESSED:
        lks_rpc_call_finish(call, LKS_RPC_UNIMPLEMENTED, "requests must not be compressed");
        break;
    case LKS_FRAME_TOO_LARGE:
        lks_rpc_call_fail(call, LKS_RPC_RESOURCE_EXHAUSTED,
                          "the request has %zu bytes, but the limit is %zu", framer->size,
                          framer->limit);
        break;
    case LKS_FRAME_PARTIAL:
        if (call->input_ended)
            take_end(call);
        break;
    case LKS_FRAME_WHOLE:
        if (!call->method->stream && evbuffer_get_length(call->input) > 0)
            lks_rpc_call_finish(call, LKS_RPC_UNIMPLEMENTED,
                                "the method takes one request, not more");
        else if (call->method->stream || call->input_ended)
            deliver(call);
        return call->method->stream;
    }
    return false;
}

static bool can_take(const lks_rpc_call *call)
{
    return !call->finished && !call->delivered && !call->overflowed && !call->paused &&
           !lks_rpc_call_is_behind(call, 0);
}

void lks_rpc_call_advance(lks_rpc_call *call)
{
    if (!call->started && !call->finished)
        start(call);
    if (!call->finished &&
        (call->overflowed || (!call->delivered && has_received_too_much(call->connection))))
        lks_rpc_call_finish(call, LKS_RPC_RESOURCE_EXHAUSTED, overflow);
    while (can_take(call) && take_frame(call))
        continue;
}
