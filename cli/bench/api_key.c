#include "cli/bench/api_key.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <stdlib.h>
#include <strings.h>

/* As libcurl will read the URL. NULL if there is none, or it is malformed. curl_free frees it. */
static char *part_of(const char *url, CURLUPart part)
{
    CURLU *parsed = curl_url();
    char *text = NULL;

    if (url && parsed && curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK)
        curl_url_get(parsed, part, &text, CURLU_DEFAULT_PORT);
    curl_url_cleanup(parsed);
    return text;
}

static bool has_same(const char *url, const char *other, CURLUPart part)
{
    char *a = part_of(url, part), *b = part_of(other, part);
    const bool same = a && b && strcasecmp(a, b) == 0;

    curl_free(a);
    curl_free(b);
    return same;
}

static bool is_same_origin(const char *url, const char *other)
{
    return has_same(url, other, CURLUPART_SCHEME) && has_same(url, other, CURLUPART_HOST) &&
           has_same(url, other, CURLUPART_PORT);
}

static bool is_loopback(const char *url)
{
    char *host = part_of(url, CURLUPART_HOST);
    struct in_addr address;
    const bool loopback =
        host && (strcasecmp(host, "localhost") == 0 || strcasecmp(host, "[::1]") == 0 ||
                 (inet_pton(AF_INET, host, &address) == 1 &&
                  ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET));

    curl_free(host);
    return loopback;
}

bool lks_may_have_openai_key(const char *url)
{
    return is_loopback(url) || is_same_origin(url, "https://api.openai.com") ||
           is_same_origin(url, getenv("OPENAI_BASE_URL"));
}
