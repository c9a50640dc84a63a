#include "coordinator/http/completion.h"

#include "coordinator/http/routes.h"

enum { TOKEN_BYTES = 64, WRITTEN_ON_LOOP = 16 << 10 }; /* rough sizes of a reply */

static void free_completion(void *state)
{
    lks_completion *c = state;

    for (size_t i = 0; c->cursors && i < lks_completion_choices(c); i++)
        lks_stream_destroy(c->cursors[i].decoder);
    for (size_t i = 0; i < c->requests.count; i++) {
        lks_request_free(&c->requests.items[i]);
        if (c->answers)
            lks_answer_free(&c->answers[i]);
    }
    lks_buf_free(&c->envelope);
    free(c->requests.items);
    free(c->answers);
    free(c->cursors);
    free(c);
}

static lks_status read_body(lks_exchange *x, bool chat, json_t *body, lks_error *err)
{
    lks_completion *c = lks_alloc(1, sizeof *c);

    x->state = c;
    x->free_state = free_completion;
    c->chat = chat;
    c->api_key = x->api_key;
    LKS_TRY(lks_completion_read(c, x->server, body, err));
    c->cursors = lks_alloc(lks_completion_choices(c), sizeof *c->cursors);
    c->answers = lks_alloc(c->requests.count, sizeof *c->answers);
    for (size_t i = 0; i < c->requests.count; i++)
        lks_answer_init(&c->answers[i], c->n);
    return LKS_OK;
}

lks_status lks_route_read_completion(lks_exchange *x, json_t *body, lks_error *err)
{
    return read_body(x, false, body, err);
}

lks_status lks_route_read_chat(lks_exchange *x, json_t *body, lks_error *err)
{
    return read_body(x, true, body, err);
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

static void write_whole(lks_exchange *x)
{
    lks_completion_write_whole(x->state, &x->text);
}

static void write_opening(lks_exchange *x)
{
    lks_completion_write_opening(x->state, &x->text);
}

/* Sends what is new of the choices from `first` up to `end`. */
static void send_news(lks_exchange *x, size_t first, size_t end)
{
    lks_completion *c = x->state;

    for (size_t i = first; i < end; i++)
        lks_completion_write_news(c, i, &x->text);
    if (c->complete && c->include_usage)
        lks_completion_write_usage_event(c, &x->text);
    if (c->complete)
        lks_exchange_end(x);
    else
        lks_exchange_send(x);
}

static void send_opening(lks_exchange *x)
{
    lks_completion *c = x->state;

    c->opening = LKS_OPENED;
    send_news(x, 0, lks_completion_choices(c));
}

/* A stream opens with its first token, from which benchmarks time it, and once the prompts that it
 * shows are scored. Until then the answers gather. */
static bool can_open(const lks_completion *c, const lks_delta *delta)
{
    const bool scored = c->requests.items[0].sampling.prompt_logprobs < 0 ||
                        c->n_scores == c->prompt_tokens - c->requests.count;

    return scored && (c->output_tokens > 0 || delta->finish != LKS_REASON_NONE);
}

static void gather(lks_completion *c, const lks_delta *delta)
{
    lks_delta own = *delta;

    own.index %= c->n;
    lks_answer_add(&c->answers[delta->index / c->n], &own);
    c->n_scores += (size_t)delta->n_scores;
    c->output_tokens += (size_t)delta->n_tokens;
    c->output_bytes += delta->text_size + (size_t)delta->n_tokens * (c->logprobs + 1) * TOKEN_BYTES;
    c->complete = delta->last;
}

static void on_delta(void *exchange, const lks_delta *delta)
{
    lks_exchange *x = exchange;
    lks_completion *c = x->state;
    const size_t most = (size_t)x->server->options->max_unsent_bytes;

    gather(c, delta);

    const size_t prompt_bytes = c->prompt_bytes + lks_completion_choices(c) * TOKEN_BYTES;

    if (lks_finish_error(delta->finish))
        lks_exchange_fail(x, 500, NULL, "%s", lks_finish_error(delta->finish));
    else if (!c->stream && c->output_bytes > most)
        lks_exchange_fail(x, 400, NULL,
                          "the reply has outgrown the limit of %zu bytes (--max-unsent-bytes): "
                          "stream it, or ask for less",
                          most);
    else if (!c->stream && c->complete)
        write_then(x, prompt_bytes + c->output_bytes, write_whole, lks_exchange_reply_json);
    else if (c->stream && c->opening == LKS_OPENED)
        send_news(x, (size_t)delta->index, (size_t)delta->index + 1);
    else if (c->stream && c->opening == LKS_UNOPENED && can_open(c, delta)) {
        c->opening = LKS_OPENING;
        write_then(x, prompt_bytes, write_opening, send_opening);
    }
}

void lks_route_generate(lks_exchange *x)
{
    lks_completion *c = x->state;
    lks_error err;
    const lks_status rc =
        lks_call_submit(x->call, c->requests.items, c->requests.count, on_delta, x, &err);

    if (rc == LKS_EFULL) {
        lks_exchange_fail(x, 429, "queue_full", "%s", err.message);
    } else if (rc != LKS_OK) {
        lks_exchange_fail(x, rc == LKS_ESTATE ? 503 : 400, NULL, "%s", err.message);
    } else {
        lks_completion_write_envelope(c, x->server, lks_call_id(x->call));
        if (c->stream)
            lks_exchange_start(x);
    }
}
