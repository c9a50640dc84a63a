#include "model/hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/buf.h"
#include "base/log.h"
#include "base/mem.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_TRIES = 5,
    FIRST_PAUSE_MS = 250,
    MAX_PAUSE_SECONDS = 600, /* The hub counts requests in windows of five minutes. */
};

struct lks_hub_client {
    const lks_hub_environment *env;
    CURL *curl;
    struct curl_slist *anonymous, *authorized;
    char *site;
    char why[CURL_ERROR_SIZE];
};

/* One try, over all its redirects. */
typedef struct {
    lks_hub_client *http;
    lks_http_sink *sink; /* NULL for HEAD */
    lks_http_reply reply;
    bool linked_etag, linked_size; /* The hub's own figures outrank those of its storage. */
    bool receiving, too_long, may_pass;
    int write_errno;
    int64_t quota_seconds; /* until a quota that is used up is renewed; 0 if none is */
} exchange;

static long status_of(const lks_hub_client *http)
{
    long status = 0;

    curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* If the line is the header `name`, copies its value without quotes or a weak tag's W/. */
static bool take_header(const char *line, const char *name, char *value, size_t size)
{
    const size_t length = strlen(name);

    if (strncasecmp(line, name, length) != 0 || line[length] != ':')
        return false;
    line += length + 1;
    line += strspn(line, " \t");
    line += strncmp(line, "W/", 2) == 0 ? 2 : 0;
    line += *line == '"';
    snprintf(value, size, "%.*s", (int)strcspn(line, "\" \t\r\n"), line);
    return true;
}

/* A parameter of one item of a list, such as t in "api";r=0;t=30. -1 if it is absent. */
static int64_t parameter_of(const char *item, char name)
{
    for (const char *at = item; (at = strchr(at, ';'));) {
        at += 1 + strspn(at + 1, " \t");
        if (at[0] == name && at[1] == '=')
            return strtoll(at + 2, NULL, 10);
    }
    return -1;
}

/* RateLimit lists quotas, each with the requests that remain (r) and the seconds until it is
 * renewed (t). Those are rounded, so the wait is a second longer. */
static void take_rate_limit(exchange *x, char *line)
{
    static const char name[] = "RateLimit:";

    if (strncasecmp(line, name, strlen(name)) != 0)
        return;
    for (const char *item; (item = strsep(&line, ","));) {
        const int64_t seconds = LKS_MIN(parameter_of(item, 't'), INT32_MAX);

        if (parameter_of(item, 'r') == 0)
            x->quota_seconds = LKS_MAX(x->quota_seconds, seconds + 1);
    }
}

static size_t on_header(char *data, size_t one, size_t size, void *context)
{
    exchange *x = context;
    lks_http_reply *r = &x->reply;
    char line[256], number[32];

    snprintf(line, sizeof line, "%.*s", (int)size, data);
    take_header(line, "X-Repo-Commit", r->commit, sizeof r->commit);
    take_header(line, "X-Error-Code", r->error_code, sizeof r->error_code);
    x->linked_etag |= take_header(line, "X-Linked-Etag", r->etag, sizeof r->etag);
    if (!x->linked_etag)
        take_header(line, "ETag", r->etag, sizeof r->etag);
    if (take_header(line, "X-Linked-Size", number, sizeof number)) {
        r->size = strtoll(number, NULL, 10);
        x->linked_size = true;
    }
    take_rate_limit(x, line);
    return one * size;
}

static size_t on_body(char *data, size_t one, size_t size, void *context)
{
    exchange *x = context;
    lks_http_sink *sink = x->sink;
    const long status = status_of(x->http);

    if (status != 200 && status != 206)
        return one * size; /* A redirect's or an error's page is not the file. */
    if (!x->receiving && status == 200)
        sink->done = 0; /* The server ignored the range. */
    x->receiving = true;
    x->too_long = (int64_t)size > sink->size - sink->done;
    for (size_t at = 0; at < size && !x->too_long;) {
        const ssize_t n = pwrite(sink->fd, data + at, size - at, sink->done);

        if (n < 0) {
            x->write_errno = errno;
            return 0;
        }
        at += (size_t)n;
        sink->done += n;
    }
    lks_progress_update(&sink->progress, (uint64_t)sink->done);
    return x->too_long ? 0 : size;
}

/* The length of "scheme://authority". */
static size_t origin_length(const char *url)
{
    const char *authority = strstr(url, "://") + 3;

    return (size_t)(authority - url) + strcspn(authority, "/");
}

static lks_status transfer_failed(exchange *x, CURLcode code, lks_error *err)
{
    const char *why = x->http->why[0] ? x->http->why : curl_easy_strerror(code);

    if (x->write_errno)
        return lks_fail(err, LKS_EIO, "cannot write to the cache: %s", strerror(x->write_errno));
    if (x->too_long)
        return lks_fail(err, LKS_EFORMAT, "%s sent more bytes than it announced", x->http->site);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return lks_fail(err, LKS_EIO, "cannot trust %s: %s; SSL_CERT_FILE names the CA bundle",
                        x->http->site, why);
    x->may_pass = code != CURLE_URL_MALFORMAT;
    return lks_fail(err, LKS_EIO, "no answer from %s: %s", x->http->site, why);
}

/* Sends one request. *next is where it redirects, for the caller to free, or NULL. */
static lks_status send_request(exchange *x, const char *url, char **next, lks_error *err)
{
    lks_hub_client *http = x->http;
    const size_t origin = origin_length(http->env->endpoint);
    const bool home = strncmp(url, http->env->endpoint, origin) == 0 && url[origin] == '/';
    const int64_t from = x->sink ? x->sink->done : 0;
    const char *location = NULL;
    char range[32];

    snprintf(range, sizeof range, "%" PRId64 "-", from);
    curl_easy_setopt(http->curl, CURLOPT_URL, url);
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER, home ? http->authorized : http->anonymous);
    curl_easy_setopt(http->curl, CURLOPT_RANGE, from ? range : NULL);
    curl_easy_setopt(http->curl, CURLOPT_NOBODY, x->sink ? 0L : 1L);
    curl_easy_setopt(http->curl, CURLOPT_TIMEOUT, x->sink ? 0L : http->env->metadata_seconds);
    curl_easy_setopt(http->curl, CURLOPT_HEADERDATA, x);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, x);
    http->why[0] = '\0';

    const CURLcode code = curl_easy_perform(http->curl);
    if (code != CURLE_OK)
        return transfer_failed(x, code, err);
    x->reply.status = status_of(http);
    curl_easy_getinfo(http->curl, CURLINFO_REDIRECT_URL, &location);
    if (!location)
        return LKS_OK;
    if (!x->sink && x->linked_etag && x->linked_size) {
        x->reply.status = 200;
        return LKS_OK;
    }
    if (strncmp(location, "https://", 8) != 0 &&
        (strncmp(location, "http://", 7) != 0 || strncmp(url, "http://", 7) != 0))
        return lks_fail(err, LKS_EDENIED, "%s redirects to an address that is not https",
                        http->site);
    *next = lks_strdup(location);
    return LKS_OK;
}

/* Redirects are followed here, since old versions of libcurl pass the token to other ports. */
static lks_status follow(exchange *x, const char *first_url, lks_error *err)
{
    char *url = lks_strdup(first_url);
    lks_status rc = LKS_OK;

    for (int hops = 0; url; hops++) {
        char *next = NULL;

        rc = hops <= MAX_REDIRECTS
                 ? send_request(x, url, &next, err)
                 : lks_fail(err, LKS_EIO, "%s redirects too many times", x->http->site);
        free(url);
        url = next;
    }
    return rc;
}

static lks_status try_once(exchange *x, const char *url, lks_error *err)
{
    LKS_TRY(follow(x, url, err));

    const long status = x->reply.status;
    x->may_pass = status == 408 || status == 429 || status >= 500;
    if (status == 429)
        return lks_fail(err, LKS_EIO, "%s is limiting requests (HTTP status 429)%s", x->http->site,
                        x->http->env->token ? "" : ", and allows more with HF_TOKEN");
    if (x->may_pass || (x->sink && status != 200 && status != 206))
        return lks_fail(err, LKS_EIO, "%s answered with HTTP status %ld", x->http->site, status);
    if (x->sink && x->sink->done < x->sink->size) {
        x->may_pass = true;
        return lks_fail(err, LKS_EIO, "%s sent only part of the file", x->http->site);
    }
    if (!x->linked_size) {
        curl_off_t length = -1;

        curl_easy_getinfo(x->http->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
        x->reply.size = length;
    }
    return LKS_OK;
}

/* Waits for at least as long as the server asked. If that is too long, *cause says so instead. */
static lks_status pause_after(const exchange *x, int failures, lks_error *cause)
{
    curl_off_t retry_after = 0;

    curl_easy_getinfo(x->http->curl, CURLINFO_RETRY_AFTER, &retry_after);

    const int64_t asked = LKS_MAX(retry_after, x->reply.status == 429 ? x->quota_seconds : 0);
    if (asked > MAX_PAUSE_SECONDS)
        return lks_error_wrap(cause, "try again in %" PRId64 " s", asked);

    const int64_t ms = LKS_MAX(FIRST_PAUSE_MS << (failures - 1), 1000 * asked);
    lks_warn("%s; %s %g s", cause->message,
             asked > 0 ? "waiting, as it asks, for" : "trying again in", (double)ms / 1000);
    nanosleep(&(struct timespec){.tv_sec = ms / 1000, .tv_nsec = ms % 1000 * 1000000}, NULL);
    return LKS_OK;
}

static lks_status persist(lks_hub_client *http, const char *url, lks_http_sink *sink, int tries,
                          lks_http_reply *reply, lks_error *err)
{
    int64_t furthest = sink ? sink->done : 0;

    for (int failures = 1;; failures++) {
        exchange x = {.http = http, .sink = sink, .reply.size = -1};
        const lks_status rc = try_once(&x, url, err);

        *reply = x.reply;
        if (sink)
            lks_progress_clear(&sink->progress);
        if (sink && sink->done > furthest) { /* A poor link may take as many tries as it needs. */
            furthest = sink->done;
            failures = 1;
        }
        if (rc == LKS_OK || !x.may_pass || failures == tries)
            return rc;
        LKS_TRY(pause_after(&x, failures, err));
        if (sink && sink->done == sink->size)
            return LKS_OK; /* It broke after the last byte. */
    }
}

lks_status lks_http_head(lks_hub_client *http, const char *url, bool patient, lks_http_reply *reply,
                         lks_error *err)
{
    return persist(http, url, NULL, patient ? MAX_TRIES : 1, reply, err);
}

lks_status lks_http_get(lks_hub_client *http, const char *url, lks_http_sink *sink, lks_error *err)
{
    lks_http_reply reply;

    return persist(http, url, sink, MAX_TRIES, &reply, err);
}

static void add_escaped(lks_buf *url, const char *text, const char *kept)
{
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < 0x80 && (isalnum(*c) || strchr(kept, *c)))
            lks_buf_putc(url, (char)*c);
        else
            lks_buf_printf(url, "%%%02X", *c);
    }
}

char *lks_http_file_url(const lks_hub_client *http, const char *repo, const char *revision,
                        const char *file)
{
    lks_buf url = {0};

    lks_buf_printf(&url, "%s/%s/resolve/", http->env->endpoint, repo);
    add_escaped(&url, revision, "-._");
    lks_buf_putc(&url, '/');
    add_escaped(&url, file, "-._/");
    return url.data;
}

const char *lks_http_site(const lks_hub_client *http)
{
    return http->site;
}

static char *without_credentials(const char *url)
{
    const char *at = memrchr(url, '@', origin_length(url));

    return at ? lks_format("%.*s://%s", (int)strcspn(url, ":"), url, at + 1) : lks_strdup(url);
}

static void configure(lks_hub_client *http)
{
    const lks_hub_environment *env = http->env;

    curl_easy_setopt(http->curl, CURLOPT_USERAGENT, "lockstep");
    curl_easy_setopt(http->curl, CURLOPT_ERRORBUFFER, http->why);
    curl_easy_setopt(http->curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(http->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(http->curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(http->curl, CURLOPT_BUFFERSIZE, (long)CURL_MAX_READ_SIZE);
    curl_easy_setopt(http->curl, CURLOPT_CONNECTTIMEOUT, env->stall_seconds);
    curl_easy_setopt(http->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(http->curl, CURLOPT_LOW_SPEED_TIME, env->stall_seconds);
    if (env->ca_file)
        curl_easy_setopt(http->curl, CURLOPT_CAINFO, env->ca_file);
    if (env->ca_folder)
        curl_easy_setopt(http->curl, CURLOPT_CAPATH, env->ca_folder);
}

lks_status lks_http_open(const lks_hub_environment *env, lks_hub_client **out, lks_error *err)
{
    static const char identity[] = "Accept-Encoding: identity"; /* for true sizes and tags */
    CURL *curl = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK ? curl_easy_init() : NULL;

    *out = NULL;
    if (!curl)
        return lks_fail(err, LKS_EIO, "libcurl did not start");

    lks_hub_client *http = lks_alloc(1, sizeof *http);
    *http = (lks_hub_client){.env = env,
                             .curl = curl,
                             .anonymous = curl_slist_append(NULL, identity),
                             .authorized = curl_slist_append(NULL, identity),
                             .site = without_credentials(env->endpoint)};
    if (env->token) {
        char *header = lks_format("Authorization: Bearer %s", env->token);

        http->authorized = curl_slist_append(http->authorized, header);
        free(header);
    }
    configure(http);
    *out = http;
    return LKS_OK;
}

void lks_http_close(lks_hub_client *http)
{
    if (!http)
        return;
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->anonymous);
    curl_slist_free_all(http->authorized);
    curl_global_cleanup();
    free(http->site);
    free(http);
}
