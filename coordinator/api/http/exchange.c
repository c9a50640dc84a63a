#include "coordinator/api/http/exchange.h"

#include <stdarg.h>
#include <stdio.h>

#include "coordinator/api/http/dialect.h"

static void reserve(lks_exchange *x, size_t bytes)
{
    lks_budget_hold(&x->server->replies, &x->reserved, bytes);
}

static void free_contents(lks_exchange *x)
{
    reserve(x, 0);
    if (x->state)
        x->free_state(x->state);
    x->state = NULL;
    lks_buf_free(&x->headers);
    lks_buf_free(&x->text);
    lks_buf_free(&x->body);
}

static void free_exchange(lks_exchange *x)
{
    free_contents(x);
    free(x);
}

static void run_work(void *argument)
{
    lks_exchange *x = argument;

    if (!atomic_exchange(&x->claimed, true))
        x->work(x);
}

static void finish_work(void *argument)
{
    lks_exchange *x = argument;
    lks_exchange_step *done = x->done;

    x->work = x->done = NULL;
    if (x->abandoned)
        free_exchange(x);
    else if (!x->answered)
        done(x);
}

void lks_exchange_work(lks_exchange *x, size_t bytes, lks_exchange_step *work,
                       lks_exchange_step *done)
{
    x->work = work;
    x->done = done;
    x->claimed = false;
    lks_tasks_run(x->server->tasks, bytes, run_work, finish_work, x);
}

bool lks_exchange_reserve(lks_exchange *x, size_t bytes)
{
    const bool grows = bytes > x->reserved;

    reserve(x, bytes);
    if (!grows || x->has_sent || !lks_budget_is_over(&x->server->replies, bytes))
        return true;
    lks_exchange_fail(x, 429, NULL,
                      "try again soon: the open replies together are larger than the limit of %zu "
                      "bytes (--max-total-unsent-bytes)",
                      x->server->replies.limit);
    return false;
}

/* A client finds its own id again, without the prefix. */
static void finish_headers(lks_exchange *x, const char *content_type)
{
    const char *id = lks_call_bare_id(x->call);

    lks_buf_printf(&x->headers, "X-Request-Id: %s\r\nContent-Type: %s\r\n", id, content_type);
    if (x->dialect->id_header)
        lks_buf_printf(&x->headers, "%s: %s\r\n", x->dialect->id_header, id);
}

static void send_whole(lks_exchange *x, int status, const char *content_type, lks_buf *body)
{
    reserve(x, 0);
    finish_headers(x, content_type);
    lks_connection_reply(x->connection, status, x->headers.data, body);
    x->status = status;
    x->answered = true;
}

void lks_exchange_reply(lks_exchange *x, const char *content_type)
{
    send_whole(x, 200, content_type, &x->text);
}

void lks_exchange_reply_json(lks_exchange *x)
{
    lks_exchange_reply(x, "application/json");
}

void lks_exchange_start(lks_exchange *x)
{
    /* The last of these keeps nginx from holding events back. */
    lks_buf_puts(&x->headers, "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n");
    finish_headers(x, "text/event-stream; charset=utf-8");
    lks_connection_start(x->connection, x->headers.data);
    x->status = 200;
    x->streaming = true;
}

void lks_exchange_send(lks_exchange *x)
{
    reserve(x, 0);
    lks_connection_send(x->connection, &x->text);
    x->has_sent = true;
}

static void end_stream(lks_exchange *x, lks_buf *last)
{
    reserve(x, 0);
    lks_connection_send(x->connection, last);
    lks_connection_end(x->connection);
    lks_buf_free(last);
    x->answered = true;
}

void lks_exchange_end(lks_exchange *x)
{
    end_stream(x, &x->text);
}

static void note_error(lks_call *call, const lks_api_error *error)
{
    if (!error->quotes_request) {
        lks_call_note(call, "reason", error->cause.message);
        return;
    }
    lks_call_note(call, "field", error->cause.field[0] ? error->cause.field : "the body");
    if (error->code)
        lks_call_note(call, "code", error->code);
}

void lks_exchange_refuse(lks_exchange *x, const lks_api_error *error)
{
    lks_buf text = {0}; /* A task may be writing to x->text. */

    if (x->answered)
        return;
    lks_call_cancel(x->call);
    note_error(x->call, error);
    if (x->streaming) {
        x->dialect->write_failure(x, error, &text);
        end_stream(x, &text);
        x->status = error->status;
        return;
    }
    if (error->status == 429 || error->status == 503)
        lks_buf_puts(&x->headers, "Retry-After: 1\r\n");
    x->dialect->write_error(x, error, &text);
    send_whole(x, error->status, "application/json", &text);
}

void lks_exchange_fail(lks_exchange *x, int status, const char *code, const char *format, ...)
{
    lks_api_error error = {.status = status, .code = code};
    va_list args;

    va_start(args, format);
    vsnprintf(error.cause.message, sizeof error.cause.message, format, args);
    va_end(args);
    lks_exchange_refuse(x, &error);
}

void lks_exchange_close(lks_exchange *x, const char *trouble)
{
    const bool probe = x->route && !x->route->id_prefix;
    char status[16];

    snprintf(status, sizeof status, "%d", x->status);
    lks_call_close(x->call, probe ? NULL : trouble && x->status < 400 ? trouble : status);
    LIST_REMOVE(x, link);
    x->call = NULL;
    x->connection = NULL;
    x->message = NULL;
    x->abandoned = true;
    if (!x->work)
        free_exchange(x);
    else if (!atomic_exchange(&x->claimed, true))
        free_contents(x); /* No limit counts them now, and the task may wait long for its turn. */
}
