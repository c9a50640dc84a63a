/* The gRPC server at one end of a socket pair, with health, reflection, and a service that echoes
 * the requests of lockstep.v1. Parts: a selector, and then
 *
 *     r   HTTP/2 frames, byte for byte
 *     c   one call: its path, more headers as lines of "name value", and its body
 *     m   the same, where the body is one message, which is framed here */
#include <sys/socket.h>
#include <unistd.h>

#include "coordinator/api/grpc/messages.h"
#include "coordinator/api/grpc/rpc/health.h"
#include "coordinator/api/grpc/rpc/reflection.h"
#include "coordinator/api/grpc/rpc/state.h"
#include "tests/fuzz/fuzz.h"

extern const unsigned char lks_descriptors[];
extern const size_t lks_descriptors_size;

enum { MAX_MESSAGE = 1024, FRAME_HEADER = 9, MAX_FRAME = 16384, MAX_SHORT_STRING = 126 };

static struct event_base *base;
static lks_rpc *rpc;
static lks_health *health;
static lks_reflection *reflection;

static void read_sampling(const Lockstep__V1__GenerateRequest *message)
{
    static const lks_model_files model = {.config.sampling.params = LKS_SAMPLER_DEFAULTS};
    static const lks_engine_config config = {
        .vocab = 100, .max_model_len = 512, .page_size = 16, .n_pages = 32, .n_groups = 1};
    lks_request request;
    lks_error err = {0};

    lks_request_init(&request, &model);
    if (fuzz_ok(lks_grpc_check_known(&message->base, &err), &err) &&
        fuzz_ok(lks_grpc_read_request(&request, message->sampling, (int32_t[]){1}, 1, &err), &err))
        fuzz_ok(lks_request_complete(&request, &config, LKS_GRPC_MAX_TOKENS, &err), &err);
    lks_request_free(&request);
}

static void echo(void *context, lks_rpc_call *call, const void *request)
{
    const ProtobufCMessage *message = request;

    (void)context;
    if (message && message->descriptor == &lockstep__v1__generate_request__descriptor)
        read_sampling(request);
    if (message)
        lks_rpc_call_send(call, message);
    if (!message || !call->method->stream)
        lks_rpc_call_finish(call, LKS_RPC_OK, NULL);
}

static int authorize(void *context, const char *value, size_t size)
{
    (void)context;
    return !value || lks_text_is((lks_text){value, size}, "key") ? 0 : -1;
}

static void start_server(void)
{
    static lks_budget budget = {.limit = 1 << 20};
    const ProtobufCServiceDescriptor *api = &lockstep__v1__lockstep__descriptor;
    lks_rpc_method *methods = lks_alloc(api->n_methods, sizeof *methods);

    for (size_t i = 0; i < api->n_methods; i++)
        methods[i] = (lks_rpc_method){api->methods[i].name, api->methods[i].input, echo,
                                      .stream = strcmp(api->methods[i].name, "Steps") == 0};
    base = event_base_new();
    rpc = lks_rpc_create(
        &(lks_rpc_options){base, MAX_MESSAGE, &budget, &budget, .authorize = authorize});
    lks_rpc_add(rpc, &(lks_rpc_service){"echo", methods, .n_methods = api->n_methods});
    health = lks_health_create(rpc);
    reflection = lks_reflection_create(rpc, lks_descriptors, lks_descriptors_size);
}

/* Lets the server run until it has no more to say. */
static void take_turns(int fd, lks_buf *heard)
{
    char block[MAX_FRAME];
    size_t before;

    do {
        before = heard->size;
        event_base_loop(base, EVLOOP_NONBLOCK);
        for (ssize_t got; (got = read(fd, block, sizeof block)) > 0;)
            lks_buf_add(heard, block, (size_t)got);
    } while (heard->size > before);
}

/* Sends the bytes on a new connection, `piece` at a time. Closing it must leave nothing behind. */
static lks_buf converse(lks_text bytes, size_t piece)
{
    static const char greeting[] = NGHTTP2_CLIENT_MAGIC "\0\0\0\4\0\0\0\0\0"; /* no settings */
    lks_buf heard = {0};
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) != 0)
        abort();
    lks_rpc_accept(rpc, ends[1]);
    send(ends[0], greeting, sizeof greeting - 1, MSG_NOSIGNAL);
    for (size_t at = 0; at < bytes.size; at += piece) {
        send(ends[0], bytes.data + at, LKS_MIN(piece, bytes.size - at), MSG_NOSIGNAL);
        take_turns(ends[0], &heard);
    }
    for (const lks_rpc_connection *c = LIST_FIRST(&rpc->connections); c; c = LIST_NEXT(c, link))
        assert(!LIST_EMPTY(&c->calls) || c->received + c->unsent == 0);
    close(ends[0]);
    event_base_loop(base, EVLOOP_NONBLOCK);
    assert(rpc->n_connections == 0 && rpc->n_calls == 0);
    return heard;
}

/* On stream 1. */
static void put_frame(lks_buf *out, uint8_t type, uint8_t flags, lks_text payload)
{
    const size_t size = LKS_MIN(payload.size, MAX_FRAME);
    const uint8_t header[FRAME_HEADER] = {0, size >> 8, size & 255, type, flags, 0, 0, 0, 1};

    lks_buf_add(out, header, sizeof header);
    lks_buf_add(out, payload.data, size);
}

/* As HPACK's literal with no index. */
static void put_header(lks_buf *out, lks_text name, lks_text value)
{
    const lks_text strings[] = {name, value};

    lks_buf_putc(out, 0);
    for (size_t i = 0; i < LKS_COUNT(strings); i++) {
        const size_t size = LKS_MIN(strings[i].size, MAX_SHORT_STRING);

        lks_buf_putc(out, (char)size);
        lks_buf_add(out, strings[i].data, size);
    }
}

static void put_header_lines(lks_buf *out, lks_text lines)
{
    for (size_t at = 0, end; at < lines.size; at = end + 1) {
        end = lks_text_find(lines, at, lks_text_of("\n"));

        const size_t space = lks_text_find(lks_text_slice(lines, 0, end), at, lks_text_of(" "));

        put_header(out, lks_text_slice(lines, at, space),
                   lks_text_slice(lines, LKS_MIN(space + 1, end), end));
    }
}

/* Returns the payloads of the DATA frames, joined. The call must have been answered. */
static lks_buf read_replies(const lks_buf *heard)
{
    lks_buf replies = {0};
    bool answered = false;

    for (size_t at = 0, size; at < heard->size; at += FRAME_HEADER + size) {
        const uint8_t *frame = (const uint8_t *)heard->data + at, type = frame[3];

        size = (size_t)frame[1] << 8 | frame[2];
        assert(at + FRAME_HEADER + size <= heard->size);
        if (type == NGHTTP2_DATA)
            lks_buf_add(&replies, frame + FRAME_HEADER, size);
        answered |= type == NGHTTP2_HEADERS || type == NGHTTP2_RST_STREAM || type == NGHTTP2_GOAWAY;
    }
    assert(answered);
    return replies;
}

/* The replies do not depend on how the transport cuts the bytes. */
static void check_call(lks_text path, lks_text more_headers, lks_text body)
{
    lks_buf headers = {0}, frames = {0}, replies[2];

    put_header(&headers, lks_text_of(":path"), path);
    put_header_lines(&headers, lks_text_of(":method POST\n:scheme http\n:authority x\n"
                                           "content-type application/grpc"));
    put_header_lines(&headers, more_headers);
    put_frame(&frames, NGHTTP2_HEADERS, NGHTTP2_FLAG_END_HEADERS, lks_buf_text(&headers));
    put_frame(&frames, NGHTTP2_DATA, NGHTTP2_FLAG_END_STREAM, body);
    for (size_t i = 0; i < LKS_COUNT(replies); i++) {
        lks_buf heard = converse(lks_buf_text(&frames), i ? 3 + body.size / 8 : frames.size);

        replies[i] = read_replies(&heard);
        lks_buf_free(&heard);
    }
    if (more_headers.size == 0) /* A deadline may pass in one and not in the other. */
        assert(lks_text_equal(lks_buf_text(&replies[0]), lks_buf_text(&replies[1])));
    lks_buf_free(&replies[0]);
    lks_buf_free(&replies[1]);
    lks_buf_free(&headers);
    lks_buf_free(&frames);
}

void fuzz_one(lks_text input)
{
    const char selector = fuzz_selector(&input);

    if (!reflection)
        start_server();
    if (selector == 'r') {
        lks_buf heard = converse(input, 1 + input.size / 4);

        lks_buf_free(&heard);
        return;
    }

    const lks_text path = fuzz_part(&input);
    const lks_text headers = fuzz_part(&input);
    uint8_t prefix[LKS_FRAME_HEADER];
    lks_buf body = {0};

    lks_frame_header(prefix, input.size);
    lks_buf_add(&body, prefix, selector == 'm' ? sizeof prefix : 0);
    lks_buf_add(&body, input.data, input.size);
    check_call(path, headers, lks_buf_text(&body));
    lks_buf_free(&body);
}
