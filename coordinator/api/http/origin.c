#include "coordinator/api/http/origin.h"

#include <arpa/inet.h>
#include <strings.h>

#include "base/mem.h"

bool lks_origin_is_listed(const lks_serve_options *options, const char *origin)
{
    const lks_names *listed = &options->allowed_origins;

    for (int i = 0; i < listed->count && origin; i++)
        if (strcmp(listed->items[i], "*") == 0 || strcmp(listed->items[i], origin) == 0)
            return true;
    return false;
}

/* Whether a Host header holds an address or localhost, for which a browser asks no DNS server. */
static bool needs_no_dns(const char *host)
{
    char *name = lks_format("%.*s", (int)strcspn(host, ":"), host);
    const char *dot = strrchr(name, '.');
    struct in_addr address;
    const bool fixed = name[0] == '[' || inet_pton(AF_INET, name, &address) == 1 ||
                       strcasecmp(dot ? dot + 1 : name, "localhost") == 0;

    free(name);
    return fixed;
}

static bool is_listed_host(const lks_serve_options *options, const char *host)
{
    char *plain = lks_format("http://%s", host), *secure = lks_format("https://%s", host);
    const bool listed =
        lks_origin_is_listed(options, plain) || lks_origin_is_listed(options, secure);

    free(plain);
    free(secure);
    return listed;
}

/* Other clients pass with any name, because a proxy on the same host hands theirs on. */
bool lks_origin_may_be_rebound(const lks_serve_options *options, const lks_http_message *message)
{
    const bool browser = message->user_agent && strncmp(message->user_agent, "Mozilla/", 8) == 0;

    return browser && message->host && !needs_no_dns(message->host) &&
           !is_listed_host(options, message->host);
}
