#include "cli/bench/client.h"

#include <curl/curl.h>
#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/progress.h"
#include "cli/bench/api_key.h"

enum {
    MODELS_TIMEOUT = 30,   /* seconds */
    STARTS_IN_A_TURN = 16, /* so that a burst of requests does not delay the clock of a reply */
    EVENTS_IN_A_TURN = 256,
    SPARE_FILES = 32,
};

struct lks_client {
    const lks_bench_options *options;
    char *models_url, *completions_url;
    struct curl_slist *headers;
    CURLM *multi;
    int epoll;
    double wake_at; /* when libcurl wants a call, or infinity */
};

typedef struct {
    CURL *curl; /* NULL unless it is open */
    lks_reply *reply;
} stream;

typedef struct {
    lks_client *client;
    const lks_dataset *dataset;
    stream *streams; /* one for each sample */
    size_t started, ended, most_open;
    double next_start;
} replay;

static int on_socket(CURL *curl, curl_socket_t fd, int what, void *context, void *own)
{
    const lks_client *c = context;
    struct epoll_event event = {.events = (what & CURL_POLL_IN ? EPOLLIN : 0) |
                                          (what & CURL_POLL_OUT ? EPOLLOUT : 0),
                                .data.fd = fd};

    (void)curl, (void)own;
    if (what == CURL_POLL_REMOVE) {
        epoll_ctl(c->epoll, EPOLL_CTL_DEL, fd, NULL);
        return 0;
    }
    if (epoll_ctl(c->epoll, EPOLL_CTL_MOD, fd, &event) == 0)
        return 0;
    return epoll_ctl(c->epoll, EPOLL_CTL_ADD, fd, &event);
}

static int on_timer(CURLM *multi, long ms, void *context)
{
    lks_client *c = context;

    (void)multi;
    c->wake_at = ms < 0 ? INFINITY : lks_now() + 1e-3 * (double)ms;
    return 0;
}

/* The length of the URL without a final slash, /v1 or /v1/completions. */
static int root_length(const char *url)
{
    static const char *const endings[] = {"/", "/completions", "/v1"};
    size_t length = strlen(url);

    for (size_t i = 0; i < LKS_COUNT(endings); i++) {
        const size_t n = strlen(endings[i]);

        if (length > n && memcmp(url + length - n, endings[i], n) == 0)
            length -= n;
    }
    return (int)length;
}

static struct curl_slist *make_headers(const char *key)
{
    /* Without the second, libcurl would spend a round trip before it sends a long prompt. */
    struct curl_slist *headers =
        curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");

    if (key && *key) {
        char *line = lks_format("Authorization: Bearer %s", key);

        headers = curl_slist_append(headers, line);
        free(line);
    }
    return headers;
}

lks_status lks_client_create(const lks_bench_options *bench, lks_client **out, lks_error *err)
{
    const char *url = bench->url, *key = bench->api_key;

    *out = NULL;
    if (!key && lks_may_have_openai_key(url))
        key = getenv("OPENAI_API_KEY");
    if (strncmp(url, "http://", 7) != 0 && strncmp(url, "https://", 8) != 0)
        return lks_fail(err, LKS_EINVAL, "--url must start with http:// or https://");
    if (key && strpbrk(key, "\r\n"))
        return lks_fail(err, LKS_EINVAL, "the API key has a line break in it");
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return lks_fail(err, LKS_EIO, "libcurl did not start");

    lks_client *c = lks_alloc(1, sizeof *c);

    *c = (lks_client){.options = bench,
                      .models_url = lks_format("%.*s/v1/models", root_length(url), url),
                      .completions_url = lks_format("%.*s/v1/completions", root_length(url), url),
                      .headers = make_headers(key),
                      .multi = curl_multi_init(),
                      .epoll = epoll_create1(EPOLL_CLOEXEC),
                      .wake_at = INFINITY};
    if (!c->multi || c->epoll < 0) {
        lks_client_destroy(c);
        return lks_fail(err, LKS_EIO, "libcurl did not start");
    }
    curl_multi_setopt(c->multi, CURLMOPT_SOCKETFUNCTION, on_socket);
    curl_multi_setopt(c->multi, CURLMOPT_SOCKETDATA, c);
    curl_multi_setopt(c->multi, CURLMOPT_TIMERFUNCTION, on_timer);
    curl_multi_setopt(c->multi, CURLMOPT_TIMERDATA, c);
    *out = c;
    return LKS_OK;
}

void lks_client_destroy(lks_client *client)
{
    if (!client)
        return;
    curl_multi_cleanup(client->multi);
    curl_slist_free_all(client->headers);
    curl_global_cleanup();
    if (client->epoll >= 0)
        close(client->epoll);
    free(client->models_url);
    free(client->completions_url);
    free(client);
}

static lks_status new_transfer(const lks_client *c, const char *url, long seconds,
                               curl_write_callback write, void *context, CURL **out, lks_error *err)
{
    CURL *curl = curl_easy_init();

    *out = curl;
    if (!curl)
        return lks_fail(err, LKS_EFULL, "libcurl is out of memory");
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep");
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, c->headers);
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, seconds);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, write);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, context);
    curl_easy_setopt(curl, CURLOPT_PRIVATE, context);
    if (getenv("SSL_CERT_FILE"))
        curl_easy_setopt(curl, CURLOPT_CAINFO, getenv("SSL_CERT_FILE"));
    return LKS_OK;
}

static long status_of(CURL *curl)
{
    long status = 0;

    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t on_list_data(char *data, size_t one, size_t size, void *context)
{
    lks_buf *body = context;

    lks_buf_add(body, data, one * size);
    return body->size <= LKS_MAX_REPLY_LINE ? size : 0;
}

static lks_status name_from(const lks_client *c, long status, const lks_buf *body, char **name,
                            lks_error *err)
{
    const bool denied = status == 401 || status == 403;
    json_t *list = json_loads(body->size ? body->data : "", 0, NULL);
    const json_t *first = json_array_get(json_object_get(list, "data"), 0);
    const char *found = c->options->served_model_name
                            ? c->options->served_model_name
                            : json_string_value(json_object_get(first, "id"));
    char *answer = lks_describe_http_error(status, body);
    lks_status rc = LKS_OK;

    if (denied)
        rc = lks_fail(err, LKS_EDENIED, "%s needs a valid --api-key (%s)", c->models_url, answer);
    else if (!found)
        rc = lks_fail(err, LKS_ENOTFOUND,
                      "%s lists no model (%s); check --url, or pass --served-model-name",
                      c->models_url, answer);
    else
        *name = lks_strdup(found);
    json_decref(list);
    free(answer);
    return rc;
}

lks_status lks_client_find_model(lks_client *client, char **name, lks_error *err)
{
    lks_buf body = {0};
    CURL *curl;

    *name = NULL;
    LKS_TRY(
        new_transfer(client, client->models_url, MODELS_TIMEOUT, on_list_data, &body, &curl, err));

    const CURLcode code = curl_easy_perform(curl);
    const lks_status rc = code == CURLE_OK ? name_from(client, status_of(curl), &body, name, err)
                                           : lks_fail(err, LKS_EIO, "no answer from %s: %s",
                                                      client->models_url, curl_easy_strerror(code));

    curl_easy_cleanup(curl);
    lks_buf_free(&body);
    return rc;
}

static size_t on_stream_data(char *data, size_t one, size_t size, void *context)
{
    const stream *s = context;

    return lks_reply_add(s->reply, status_of(s->curl), data, one * size, lks_now()) ? size : 0;
}

static lks_status check(CURLMcode code, lks_error *err)
{
    return code == CURLM_OK ? LKS_OK
                            : lks_fail(err, LKS_EIO, "libcurl: %s", curl_multi_strerror(code));
}

static lks_status act(const lks_client *c, curl_socket_t fd, int events, lks_error *err)
{
    int running;

    return check(curl_multi_socket_action(c->multi, fd, events, &running), err);
}

/* Poisson arrivals: the gaps are exponential. */
static double gap_after(const lks_bench_options *options, uint64_t index)
{
    const uint64_t bits = XXH3_64bits_withSeed(&index, sizeof index, (uint64_t)options->seed);

    return -log((double)((bits >> 11) + 1) * 0x1p-53) / options->request_rate;
}

static lks_status start_next(replay *r, lks_error *err)
{
    lks_client *c = r->client;
    const lks_buf *body = &r->dataset->items[r->started].body;
    stream *s = &r->streams[r->started];

    r->next_start += gap_after(c->options, r->started++);
    LKS_TRY(new_transfer(c, c->completions_url, c->options->request_timeout, on_stream_data, s,
                         &s->curl, err));
    curl_easy_setopt(s->curl, CURLOPT_POSTFIELDS, body->data);
    curl_easy_setopt(s->curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body->size);
    s->reply->sent = lks_now();
    LKS_TRY(check(curl_multi_add_handle(c->multi, s->curl), err));
    return act(c, CURL_SOCKET_TIMEOUT, 0, err); /* It connects now, and so in order. */
}

/* When the next request is due, or infinity if none can be sent. */
static double next_due(const replay *r)
{
    const bool room = r->started < r->dataset->count && r->started - r->ended < r->most_open;

    return room ? r->next_start : INFINITY;
}

static void close_stream(const replay *r, stream *s)
{
    if (!s->curl)
        return;
    curl_multi_remove_handle(r->client->multi, s->curl);
    curl_easy_cleanup(s->curl);
    s->curl = NULL;
}

static void collect_ended(replay *r)
{
    const CURLMsg *message;
    int left;

    while ((message = curl_multi_info_read(r->client->multi, &left)) != NULL) {
        const CURLcode code = message->data.result;
        char *context = NULL;

        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &context);

        stream *s = (stream *)context;

        lks_reply_end(s->reply, status_of(s->curl),
                      code == CURLE_OK ? NULL : curl_easy_strerror(code));
        close_stream(r, s);
        r->ended++;
    }
}

static lks_status take_turn(replay *r, lks_error *err)
{
    lks_client *c = r->client;
    const double wait = fmin(fmin(next_due(r), c->wake_at) - lks_now(), 1);
    struct epoll_event events[EVENTS_IN_A_TURN];
    const int n = epoll_wait(c->epoll, events, EVENTS_IN_A_TURN, (int)ceil(1e3 * fmax(wait, 0)));

    for (int i = 0; i < n; i++) {
        const uint32_t ready = events[i].events;

        LKS_TRY(act(c, events[i].data.fd,
                    (ready & (EPOLLIN | EPOLLHUP | EPOLLERR) ? CURL_CSELECT_IN : 0) |
                        (ready & EPOLLOUT ? CURL_CSELECT_OUT : 0),
                    err));
    }
    if (lks_now() >= c->wake_at) {
        c->wake_at = INFINITY;
        LKS_TRY(act(c, CURL_SOCKET_TIMEOUT, 0, err));
    }
    for (int i = 0; i < STARTS_IN_A_TURN && lks_now() >= next_due(r); i++)
        LKS_TRY(start_next(r, err));
    collect_ended(r);
    return LKS_OK;
}

static lks_status allow_connections(size_t count, lks_error *err)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) != 0)
        return lks_fail(err, LKS_EIO, "cannot read the limit on open files: %s", strerror(errno));
    files.rlim_cur = files.rlim_max;
    if (files.rlim_max < count + SPARE_FILES || setrlimit(RLIMIT_NOFILE, &files) != 0)
        return lks_fail(err, LKS_EFULL,
                        "%zu streams may be open at once, but only %ju files: raise ulimit -Hn, or "
                        "pass --max-concurrency",
                        count, (uintmax_t)files.rlim_max);
    return LKS_OK;
}

lks_status lks_client_replay(lks_client *client, const lks_dataset *dataset, lks_reply *replies,
                             lks_error *err)
{
    const size_t limit = (size_t)client->options->max_concurrency;
    replay r = {.client = client,
                .dataset = dataset,
                .streams = lks_alloc(dataset->count, sizeof *r.streams),
                .most_open = limit ? LKS_MIN(limit, dataset->count) : dataset->count,
                .next_start = lks_now()};
    lks_status rc = allow_connections(r.most_open, err);
    lks_progress progress;

    for (size_t i = 0; i < dataset->count; i++)
        r.streams[i].reply = &replies[i];
    lks_progress_start(&progress, "benchmark", "requests", 0, dataset->count);
    while (rc == LKS_OK && r.ended < dataset->count) {
        rc = take_turn(&r, err);
        lks_progress_update(&progress, r.ended);
    }
    lks_progress_clear(&progress);
    for (size_t i = 0; i < r.started; i++)
        close_stream(&r, &r.streams[i]);
    free(r.streams);
    return rc;
}
