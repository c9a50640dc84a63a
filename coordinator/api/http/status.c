/* The routes that describe the server. */
#include <event2/http.h>
#include <libgen.h>
#include <unistd.h>

#include "base/version.h"
#include "coordinator/api/http/routes.h"
#include "coordinator/request/json_text.h"

static void put_model(lks_buf *out, const lks_server *server, const char *name)
{
    lks_buf_puts(out, "{\"id\":");
    lks_json_string(out, name, strlen(name));
    lks_buf_printf(out,
                   ",\"object\":\"model\",\"created\":%lld,\"owned_by\":\"lockstep\",\"root\":",
                   (long long)server->started);
    lks_json_string(out, server->model, strlen(server->model));
    lks_buf_printf(out, ",\"parent\":null,\"max_model_len\":%d,",
                   server->runtime->capacity.max_model_len);
    /* OpenAI has dropped this, and clients of vLLM still expect it. */
    lks_buf_printf(out,
                   "\"permission\":[{\"id\":\"modelperm-%s\",\"object\":\"model_permission\","
                   "\"created\":%lld,\"allow_create_engine\":false,\"allow_sampling\":true,"
                   "\"allow_logprobs\":true,\"allow_search_indices\":false,\"allow_view\":true,"
                   "\"allow_fine_tuning\":false,\"organization\":\"*\",\"group\":null,"
                   "\"is_blocking\":false}]}",
                   server->runtime->fingerprint, (long long)server->started);
}

void lks_route_models(lks_exchange *x)
{
    const lks_names *names = &x->server->options->served_model_names;

    lks_buf_puts(&x->text, "{\"object\":\"list\",\"data\":[");
    put_model(&x->text, x->server, x->server->model_name);
    for (int i = 1; i < names->count; i++) {
        lks_buf_putc(&x->text, ',');
        put_model(&x->text, x->server, names->items[i]);
    }
    lks_buf_puts(&x->text, "]}");
    lks_exchange_reply_json(x);
}

void lks_route_model(lks_exchange *x)
{
    size_t size;
    char *name = evhttp_uridecode(x->message->path + strlen("/v1/models/"), false, &size);

    if (lks_server_has_model(x->server, name, size)) {
        put_model(&x->text, x->server, name);
        lks_exchange_reply_json(x);
    } else {
        lks_exchange_fail(x, 404, "model_not_found", "the model '%.200s' does not exist", name);
    }
    free(name);
}

void lks_route_version(lks_exchange *x)
{
    lks_buf_printf(&x->text, "{\"version\":\"%s\",\"build\":\"%s\",\"system_fingerprint\":\"%s\"}",
                   lks_version, lks_build_id, x->server->runtime->fingerprint);
    lks_exchange_reply_json(x);
}

void lks_route_ready(lks_exchange *x)
{
    lks_error err;

    if (lks_server_check_workers(x->server, &err) == LKS_OK)
        lks_exchange_reply(x, "text/plain");
    else
        lks_exchange_fail(x, 503, NULL, "%s", err.message);
}

/* It fails while the model loads, because scripts written for vLLM wait for it and then send. */
void lks_route_health(lks_exchange *x)
{
    if (x->server->runtime && !x->server->failed)
        lks_exchange_reply(x, "text/plain");
    else
        lks_route_ready(x);
}

void lks_route_load(lks_exchange *x)
{
    lks_buf_printf(&x->text, "{\"server_load\":%zu}", x->server->n_submitted);
    lks_exchange_reply_json(x);
}

/* A folder goes by its last part, and a name such as the hub's ORG/NAME stays whole. */
static char *name_without_path(const char *name)
{
    char *copy = lks_format("%s", name);
    const bool is_path = name[0] == '/' || access(name, F_OK) == 0;
    char *shown = lks_format("%s", is_path ? basename(copy) : name);

    free(copy);
    return shown;
}

void lks_route_metrics(lks_exchange *x)
{
    const lks_server *server = x->server;

    char *name = name_without_path(server->model_name);

    lks_metrics_print(&x->text, &server->metrics, name, server->runtime, server->service);
    free(name);
    lks_exchange_reply(x, "text/plain; version=0.0.4; charset=utf-8");
}
