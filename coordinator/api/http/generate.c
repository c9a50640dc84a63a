/* The routes that generate: they run a completion, and send its reply as it comes. */
#include "coordinator/api/http/dialect.h"
#include "coordinator/api/http/generation.h"
#include "coordinator/api/http/routes.h"
#include "coordinator/api/http/translation.h"

enum { WRITTEN_ON_LOOP = 16 << 10 /* bytes */ };

static void free_generation(void *generation)
{
    lks_generation *g = generation;

    lks_completion_free(g->completion);
    lks_buf_free(&g->settings);
    json_decref(g->origins);
    json_decref(g->tools);
    free(g);
}

lks_generation *lks_generation_attach(lks_exchange *x)
{
    x->state = lks_alloc(1, sizeof(lks_generation));
    x->free_state = free_generation;
    return x->state;
}

static lks_status read_body(lks_exchange *x, bool chat, json_t *body, lks_error *err)
{
    return lks_completion_create(x->server, chat, x->api_key, body,
                                 &lks_generation_attach(x)->completion, err);
}

lks_status lks_route_read_completion(lks_exchange *x, json_t *body, lks_error *err)
{
    return read_body(x, false, body, err);
}

lks_status lks_route_read_chat(lks_exchange *x, json_t *body, lks_error *err)
{
    return read_body(x, true, body, err);
}

lks_status lks_route_read_either(lks_exchange *x, json_t *body, lks_error *err)
{
    return read_body(x, lks_is_given(json_object_get(body, "messages")), body, err);
}

/* A long text is written off the loop. */
static void write_then(lks_exchange *x, size_t bytes, lks_exchange_step *write,
                       lks_exchange_step *then)
{
    if (bytes > WRITTEN_ON_LOOP) {
        lks_exchange_work(x, bytes, write, then);
    } else {
        write(x);
        then(x);
    }
}

/* Sends the events that have been written, and ends a stream that is complete. */
static void send_events(lks_exchange *x)
{
    const lks_completion *c = lks_exchange_completion(x);

    if (c->complete) {
        x->dialect->write_closing(x);
        lks_exchange_end(x);
        return;
    }
    lks_exchange_send(x);
    if (x->dialect->keeps_output)
        lks_exchange_reserve(x, lks_completion_bytes(c));
}

static void send_opening(lks_exchange *x)
{
    lks_completion *c = lks_exchange_completion(x);

    c->opening = LKS_OPENED;
    for (int32_t prompt = 0; prompt < (int32_t)c->requests.count; prompt++)
        for (int32_t choice = 0; choice < c->n; choice++)
            x->dialect->write_news(x, prompt, choice);
    send_events(x);
}

static void send_news(lks_exchange *x, const lks_delta *delta)
{
    x->dialect->write_news(x, delta->prompt, delta->choice);
    send_events(x);
}

static bool is_scored(const lks_completion *c)
{
    return c->requests.items[0].sampling.prompt_logprobs < 0 ||
           c->n_scores == c->prompt_tokens - c->requests.count;
}

/* A stream opens with its first token, from which benchmarks time it, and once the prompts that it
 * shows are scored. Until then the answers gather. */
static bool can_open(const lks_completion *c, const lks_delta *delta)
{
    return is_scored(c) && (c->output_tokens > 0 || delta->finish != LKS_REASON_NONE);
}

/* Sends what it can, now that a delta has come while all of the reply is still held. */
static void advance_held(lks_exchange *x, const lks_delta *delta)
{
    lks_completion *c = lks_exchange_completion(x);
    const size_t bytes = lks_completion_bytes(c);

    if (!lks_exchange_reserve(x, bytes))
        return;
    if (!c->stream && c->complete) {
        write_then(x, bytes, x->dialect->write_whole, lks_exchange_reply_json);
    } else if (c->stream && c->opening == LKS_UNOPENED && can_open(c, delta)) {
        c->opening = LKS_OPENING;
        if (x->dialect->write_opening)
            write_then(x, bytes, x->dialect->write_opening, send_opening);
        else
            send_opening(x);
    }
}

static void on_delta(void *exchange, const lks_delta *delta)
{
    lks_exchange *x = exchange;
    lks_completion *c = lks_exchange_completion(x);
    const size_t most = (size_t)x->server->options->max_unsent_bytes;

    lks_completion_gather(c, delta);
    if (lks_finish_error(delta->finish))
        lks_exchange_fail(x, 500, NULL, "%s", lks_finish_error(delta->finish));
    else if (delta->finish == LKS_REASON_ABORT && (x->route->dialect || !is_scored(c)))
        /* The reply could not say that it is cut short. */
        lks_exchange_fail(x, 503, "aborted", "the request was aborted; send it again");
    else if (!c->stream && c->output_bytes > most)
        lks_exchange_fail(x, 400, NULL,
                          "the reply has outgrown the limit of %zu bytes (--max-unsent-bytes): "
                          "stream it, or ask for less",
                          most);
    else if (c->opening == LKS_OPENED)
        send_news(x, delta);
    else
        advance_held(x, delta);
}

static void submit(lks_exchange *x)
{
    lks_completion *c = lks_exchange_completion(x);
    const char *prefix = x->route->dialect ? x->route->id_prefix : c->chat ? "chatcmpl-" : "cmpl-";
    lks_error err;

    /* As in vLLM, the header wins over the field. */
    lks_call_rename(x->call, prefix, x->message->request_id ? NULL : c->request_id);
    if (!lks_exchange_reserve(x, lks_completion_bytes(c)))
        return;

    const lks_status rc =
        lks_call_submit(x->call, c->requests.items, c->requests.count, on_delta, x, &err);

    if (rc == LKS_EFULL) {
        lks_exchange_fail(x, 429, "queue_full", "%s", err.message);
    } else if (rc != LKS_OK) {
        lks_exchange_refuse(x,
                            &(lks_api_error){.status = rc == LKS_ESTATE ? 503 : 400, .cause = err});
    } else {
        x->dialect->begin(x);
        if (c->stream)
            lks_exchange_start(x);
    }
}

static void compile(lks_exchange *x)
{
    const lks_runtime *runtime = x->server->runtime;
    lks_generation *g = x->state;

    g->refusal.status =
        lks_requests_compile(g->completion->requests.items, g->completion->requests.count,
                             runtime->model, &runtime->capacity, &g->refusal);
    if (g->refusal.status != LKS_OK)
        lks_reword_error(g->origins, &g->refusal);
}

static void submit_if_compiled(lks_exchange *x)
{
    const lks_error *refusal = &((lks_generation *)x->state)->refusal;

    if (refusal->status == LKS_OK)
        submit(x);
    else
        lks_exchange_refuse(x, &(lks_api_error){.status = refusal->status == LKS_EFULL ? 503 : 400,
                                                .cause = *refusal,
                                                .quotes_request = refusal->status != LKS_EFULL});
}

void lks_route_generate(lks_exchange *x)
{
    if (lks_constraint_is_asked(&lks_exchange_completion(x)->requests.items[0].constraint))
        lks_exchange_work(x, LKS_LARGE_TASK, compile, submit_if_compiled);
    else
        submit(x);
}
