#include "coordinator/api/server.h"

#include <assert.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

/* A timer, because an event that is activated again and again would keep the loop from polling. */
void lks_server_wake(lks_server *server)
{
    if (!evtimer_pending(server->pump, NULL))
        evtimer_add(server->pump, &(struct timeval){0});
}

static_assert((int)LKS_MAX_NAMES <= LKS_MAX_API_KEYS, "each key needs a prefix cache of its own");

int lks_server_find_bare_key(const lks_server *server, const char *key, size_t size)
{
    const lks_names *keys = &server->options->api_keys;
    unsigned char given[SHA256_DIGEST_LENGTH], wanted[SHA256_DIGEST_LENGTH];
    int found = -1;

    /* Digests have one length, so that the comparison does not give away a key's either. */
    SHA256((const unsigned char *)key, size, given);
    for (int i = keys->count - 1; i >= 0; i--) {
        SHA256((const unsigned char *)keys->items[i], strlen(keys->items[i]), wanted);
        found = CRYPTO_memcmp(given, wanted, sizeof given) == 0 ? i : found;
    }
    return found;
}

int lks_server_find_key(const lks_server *server, const char *value, size_t size)
{
    static const char scheme[] = "Bearer ";
    size_t at = sizeof scheme - 1;

    if (server->options->api_keys.count == 0)
        return 0;
    if (!value || size < at || strncasecmp(value, scheme, at) != 0)
        return -1;
    while (at < size && value[at] == ' ')
        at++;
    return lks_server_find_bare_key(server, value + at, size - at);
}

bool lks_server_has_model(const lks_server *server, const char *name, size_t size)
{
    const lks_names *names = &server->options->served_model_names;

    for (int i = 0; i < LKS_MAX(names->count, 1); i++) {
        const char *served = i ? names->items[i] : server->model_name;

        if (strlen(served) == size && memcmp(served, name, size) == 0)
            return true;
    }
    return false;
}

lks_status lks_server_check_ready(const lks_server *server, lks_error *err)
{
    if (server->phase == LKS_READY)
        return LKS_OK;
    return lks_fail(err, LKS_ESTATE, "%s",
                    server->phase == LKS_LOADING ? "the model is still loading"
                                                 : "the server is stopping");
}

lks_status lks_server_check_open(const lks_server *server, lks_error *err)
{
    LKS_TRY(lks_server_check_ready(server, err));
    return server->refusal ? lks_fail(err, LKS_ESTATE, "%s", server->refusal) : LKS_OK;
}

lks_status lks_server_check_exposure(const lks_server *server, const lks_listener *listener,
                                     lks_error *err)
{
    if (!server->weight_updates || server->options->api_keys.count > 0 ||
        lks_listener_is_local(listener))
        return LKS_OK;
    return lks_fail(err, LKS_EINVAL,
                    "under --enable-weight-updates, anyone who can reach %s could replace the "
                    "model: set --api-key, or listen on loopback",
                    lks_listener_address(listener));
}

lks_status lks_server_check_workers(const lks_server *server, lks_error *err)
{
    LKS_TRY(lks_server_check_ready(server, err));
    if (server->not_ready)
        return lks_fail(err, LKS_ESTATE, "%s", server->not_ready);
    if (!lks_runtime_is_ready(server->runtime))
        return lks_fail(err, LKS_ESTATE, "the workers are being restarted after a fault");
    return LKS_OK;
}
