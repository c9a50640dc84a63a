#include "coordinator/api/http/server.h"

#include "base/log.h"
#include "coordinator/api/http/body.h"
#include "coordinator/api/http/control.h"
#include "coordinator/api/http/dialect.h"
#include "coordinator/api/http/origin.h"
#include "coordinator/api/http/routes.h"
#include "coordinator/api/listener.h"

struct lks_http {
    lks_listener *listener;
    bool on_loopback;
    lks_connections connections;
    LIST_HEAD(, lks_exchange) exchanges;
};

static const lks_route routes[] = {
    {"POST /v1/completions", "cmpl-", lks_route_read_completion, .answer = lks_route_generate},
    {"POST /v1/chat/completions", "chatcmpl-", lks_route_read_chat, .answer = lks_route_generate},
    {"POST /v1/responses", "resp_", lks_route_read_responses, lks_route_generate,
     .dialect = &lks_responses_dialect},
    {"POST /v1/responses/input_tokens", "req-", .read = lks_route_count_responses},
    {"POST /v1/messages", "msg_", lks_route_read_anthropic, lks_route_generate,
     .dialect = &lks_anthropic_dialect},
    {"POST /v1/messages/count_tokens", "req-", lks_route_count_anthropic,
     .dialect = &lks_anthropic_dialect},
    {"POST /invocations", "req-", lks_route_read_either, .answer = lks_route_generate},
    {"POST /tokenize", "req-", .read = lks_route_tokenize},
    {"POST /detokenize", "req-", .read = lks_route_detokenize},
    {"GET /tokenizer_info", "req-", .answer = lks_route_tokenizer_info},
    {"GET /v1/models", "req-", .answer = lks_route_models},
    {"GET /v1/models/*", "req-", .answer = lks_route_model},
    {"GET /version", "req-", .answer = lks_route_version},
    {"GET /health", .answer = lks_route_health},
    {"GET /ping", .answer = lks_route_health},
    {"GET /ready", .answer = lks_route_ready},
    {"GET /load", .answer = lks_route_load},
    {"GET /metrics", .answer = lks_route_metrics},
    {0},
};

static const lks_route *find_in(const lks_route *table, const char *path)
{
    for (const lks_route *route = table; route->name && path; route++) {
        const char *own = strchr(route->name, '/');
        const size_t length = strcspn(own, "*");

        if (strncmp(path, own, length) == 0 &&
            (own[length] || !path[length] || strcmp(path + length, "/") == 0))
            return route;
    }
    return NULL;
}

static const lks_route *find_route(const lks_server *server, const char *path)
{
    const lks_route *route = find_in(routes, path);

    return route || !server->weight_updates ? route : find_in(lks_control_routes, path);
}

static bool is_post(const lks_route *route)
{
    return strncmp(route->name, "POST ", 5) == 0;
}

static bool takes_method(const lks_route *route, const char *method)
{
    return is_post(route) ? strcmp(method, "POST") == 0
                          : strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
}

static void *on_open(void *context, lks_http_connection *connection,
                     const lks_http_message *message)
{
    lks_http *http = context;
    lks_exchange *x = lks_alloc(1, sizeof *x);
    const lks_route *route = find_route(http->connections.server, message->path);

    x->server = http->connections.server;
    x->connection = connection;
    x->message = message;
    x->route = route && takes_method(route, message->method) ? route : NULL;
    x->dialect = route && route->dialect ? route->dialect : &lks_completions_dialect;

    const char *prefix = x->route && route->id_prefix ? route->id_prefix : "req-";

    x->call =
        lks_call_open(x->server, x->route ? route->name : "HTTP", prefix, message->request_id);
    if (!x->route && message->method)
        lks_call_note(x->call, "method", message->method);
    if (!x->route && message->path)
        lks_call_note(x->call, "path", message->path);
    if (lks_origin_is_listed(x->server->options, message->origin))
        lks_buf_printf(&x->headers,
                       "Access-Control-Allow-Origin: %s\r\nVary: Origin\r\n"
                       "Access-Control-Expose-Headers: X-Request-Id, Retry-After\r\n",
                       message->origin);
    LIST_INSERT_HEAD(&http->exchanges, x, link);
    return x;
}

/* Some of Anthropic's clients send both headers, with the key in either. */
static int find_key(const lks_exchange *x)
{
    const char *bearer = x->message->authorization, *bare = x->message->x_api_key;
    const int key = lks_server_find_key(x->server, bearer, bearer ? strlen(bearer) : 0);

    if (key >= 0 || !bare || !x->dialect->takes_x_api_key)
        return key;
    return lks_server_find_bare_key(x->server, bare, strlen(bare));
}

static void refuse_key(lks_exchange *x)
{
    const bool bare = x->dialect->takes_x_api_key;

    lks_buf_puts(&x->headers, "WWW-Authenticate: Bearer\r\n");
    lks_exchange_fail(
        x, 401, "invalid_api_key", "the API key is %s: send the header %sAuthorization: Bearer KEY",
        x->message->authorization || (bare && x->message->x_api_key) ? "wrong" : "missing",
        bare ? "X-Api-Key: KEY or " : "");
}

static void refuse_route(lks_exchange *x)
{
    const lks_http_message *message = x->message;
    const lks_route *route = find_route(x->server, message->path);

    if (!route && x->api_key < 0) {
        refuse_key(x);
    } else if (!route && find_in(lks_control_routes, message->path)) {
        lks_exchange_fail(x, 404, "unknown_url", "the route %.200s needs --enable-weight-updates",
                          message->path);
    } else if (!route) {
        lks_exchange_fail(x, 404, "unknown_url",
                          "there is no route %.200s; the APIs are under /v1, with completions, "
                          "chat/completions, responses, messages and models",
                          message->path);
    } else if (strcmp(message->method, "OPTIONS") == 0 &&
               lks_origin_is_listed(x->server->options, message->origin)) {
        lks_buf_printf(&x->headers,
                       "Access-Control-Allow-Methods: GET, POST\r\n"
                       "Access-Control-Allow-Headers: %s\r\nAccess-Control-Max-Age: 600\r\n",
                       message->requested_headers ? message->requested_headers : "");
        lks_exchange_reply(x, "text/plain");
    } else {
        lks_buf_printf(&x->headers, "Allow: %s\r\n", is_post(route) ? "POST" : "GET, HEAD");
        lks_exchange_fail(x, 405, NULL, "the route is %s, not %.20s", route->name, message->method);
    }
}

/* A page can make a browser send a request anywhere, but not with a key. Returns whether it refused
 * the exchange. */
static bool refuse_web_page(const lks_http *http, lks_exchange *x)
{
    const lks_serve_options *options = x->server->options;
    const lks_http_message *message = x->message;
    const bool keyless = options->api_keys.count == 0 || (x->route && !x->route->id_prefix);
    const bool reads = x->route && !is_post(x->route) && x->route->answer != lks_route_health &&
                       x->route->answer != lks_route_ready;

    if (options->api_keys.count == 0 && message->origin &&
        !lks_origin_is_listed(options, message->origin))
        lks_exchange_fail(x, 403, "origin_not_allowed",
                          "pages from %.200s may not use this server: list that origin with "
                          "--cors-origin, or set --api-key",
                          message->origin);
    else if (keyless && reads && http->on_loopback && lks_origin_may_be_rebound(options, message))
        lks_exchange_fail(x, 403, "origin_not_allowed",
                          "a browser may not read this server as %.200s: use localhost, or list "
                          "that origin with --cors-origin",
                          message->host);
    return x->answered;
}

/* Refuses what it can before the body is read. */
static void on_head(void *context, void *exchange)
{
    lks_exchange *x = exchange;
    lks_error err;

    x->api_key = find_key(x);
    if (refuse_web_page(context, x))
        return;
    if (!x->route) {
        refuse_route(x);
    } else if (!x->route->id_prefix) {
        return;
    } else if (lks_connection_is_surplus(x->connection)) {
        lks_exchange_fail(
            x, 503, NULL,
            "try again soon: the server is at the limit of %d connections (--max-connections)",
            x->server->options->max_connections);
    } else if (x->api_key < 0) {
        refuse_key(x);
    } else if (x->api_key > 0 && find_in(lks_control_routes, x->message->path)) {
        lks_exchange_fail(x, 403, NULL,
                          "only the server's first API key may change what it serves");
    } else if (lks_server_check_ready(x->server, &err) != LKS_OK) {
        lks_exchange_fail(x, 503, NULL, "%s", err.message);
    } else if (x->route->answer == lks_route_generate && !x->server->service) {
        lks_exchange_fail(x, 400, "external_scheduler", LKS_EXTERNAL_MESSAGE);
    } else {
        x->admitted = true;
    }
}

static void refuse_body(lks_exchange *x, const lks_api_error *error)
{
    if (x->admitted && x->route->body_refused)
        x->route->body_refused(x);
    lks_exchange_refuse(x, error);
}

static void answer(lks_exchange *x)
{
    if (x->error.status)
        refuse_body(x, &x->error);
    else if (x->route->answer)
        x->route->answer(x);
    else if (lks_exchange_reserve(x, x->text.size))
        lks_exchange_reply_json(x);
}

static void on_body(void *exchange, lks_buf body)
{
    lks_exchange *x = exchange;

    x->body = body;
    if (x->route->body_is_optional && body.size == 0)
        lks_buf_puts(&x->body, "{}");
    if (x->route->read)
        lks_exchange_work(x, body.size, lks_body_read, answer);
    else
        answer(x);
}

static void on_refuse(void *exchange, int status, const char *message)
{
    lks_api_error error = {.status = status};

    lks_error_set(&error.cause, LKS_EINVAL, "%s", message);
    refuse_body(exchange, &error);
}

static void on_close(void *exchange, const char *trouble)
{
    lks_exchange_close(exchange, trouble);
}

static char *address_of(const lks_serve_options *options)
{
    if (options->uds)
        return lks_format("unix:%s", options->uds);
    return lks_format("%s:%d", options->host, options->port);
}

static void announce(lks_http *http, const lks_serve_options *options)
{
    const char *address = lks_listener_address(http->listener);

    http->on_loopback = !options->uds && lks_listener_is_local(http->listener);
    lks_info("HTTP on %s%s", options->uds ? "" : "http://", address);
    if (!options->uds && !http->on_loopback && options->api_keys.count == 0)
        lks_warn("anyone who can reach %s can use the model: consider --api-key", address);
}

lks_status lks_http_create(lks_server *server, lks_http **out, lks_error *err)
{
    static const lks_http_handler handler = {on_open, on_head, on_body, on_refuse, on_close};
    lks_http *http = lks_alloc(1, sizeof *http);
    char *address = address_of(server->options);

    http->connections = (lks_connections){.server = server, .handler = &handler, .context = http};

    lks_status rc = lks_listener_open(server->base, address, lks_connections_accept,
                                      &http->connections, &http->listener, err);

    free(address);
    if (rc == LKS_OK)
        rc = lks_server_check_exposure(server, http->listener, err);
    *out = rc == LKS_OK ? http : NULL;
    if (rc == LKS_OK)
        announce(http, server->options);
    else
        lks_http_destroy(http);
    return rc;
}

bool lks_http_is_local(const lks_http *http)
{
    return lks_listener_is_local(http->listener);
}

bool lks_http_idle(const lks_http *http)
{
    return LIST_EMPTY(&http->exchanges);
}

void lks_http_abort(lks_http *http, const char *why)
{
    /* The cause may name files, and a probe has no key. */
    for (lks_exchange *x = LIST_FIRST(&http->exchanges); x; x = LIST_NEXT(x, link))
        lks_exchange_fail(x, 503, NULL, "%s", x->api_key < 0 ? "the server has stopped" : why);
}

void lks_http_destroy(lks_http *http)
{
    if (!http)
        return;
    lks_listener_close(http->listener);
    lks_connections_close(&http->connections);
    free(http);
}
