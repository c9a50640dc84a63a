#include "coordinator/api/call.h"

#include <ctype.h>
#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/request/json_text.h"

enum { MAX_NOTE = 200 /* bytes */ };

struct lks_call {
    lks_server *server;
    const char *what;
    char *id;
    size_t prefix_length;
    lks_buf notes; /* for the log */
    double opened, submitted, first_token;

    lks_open_request *request;  /* from its submission until it finishes or is cancelled */
    LIST_ENTRY(lks_call) link;  /* in a list for as long */
    lks_delta_handler *handler; /* NULL unless it was submitted */
    void *context;
    uint64_t prompt_tokens, cached_tokens, output_tokens;
};

static bool is_usable_id(const char *id)
{
    size_t length = 0;

    while (id && isgraph((unsigned char)id[length]))
        length++;
    return length > 0 && length <= LKS_MAX_CALL_ID && !id[length];
}

lks_call *lks_call_open(lks_server *server, const char *what, const char *prefix, const char *id)
{
    lks_call *call = lks_alloc(1, sizeof *call);
    uint64_t random[2];

    *call = (lks_call){
        .server = server, .what = what, .prefix_length = strlen(prefix), .opened = lks_now()};
    if (is_usable_id(id)) {
        call->id = lks_format("%s%s", prefix, id);
    } else {
        evutil_secure_rng_get_bytes(random, sizeof random);
        call->id = lks_format("%s%016" PRIx64 "%016" PRIx64, prefix, random[0], random[1]);
    }
    return call;
}

void lks_call_rename(lks_call *call, const char *prefix, const char *id)
{
    char *renamed = lks_format("%s%s", prefix, is_usable_id(id) ? id : lks_call_bare_id(call));

    free(call->id);
    call->id = renamed;
    call->prefix_length = strlen(prefix);
}

const char *lks_call_id(const lks_call *call)
{
    return call->id;
}

const char *lks_call_bare_id(const lks_call *call)
{
    return call->id + call->prefix_length;
}

void lks_call_note(lks_call *call, const char *name, const char *text)
{
    lks_buf_printf(&call->notes, " %s=", name);
    lks_json_string(&call->notes, text, strnlen(text, MAX_NOTE));
}

static void forget_request(lks_call *call)
{
    call->request = NULL;
    call->server->n_unfinished--;
    LIST_REMOVE(call, link);
}

static void count_tokens(lks_call *call, const lks_delta *delta)
{
    lks_metrics *metrics = &call->server->metrics;

    if (delta->before.n_tokens == 0)
        lks_histogram_add(&metrics->first_token, delta->now - call->opened);
    else
        lks_histogram_add(&metrics->between_tokens, delta->now - delta->before.latest_token);
    if (call->output_tokens == 0)
        call->first_token = delta->now;
    call->output_tokens += (uint64_t)delta->n_tokens;
    metrics->output_tokens += (uint64_t)delta->n_tokens;
}

static void count_finish(const lks_call *call, const lks_delta *delta)
{
    lks_metrics *metrics = &call->server->metrics;
    const int32_t n_tokens = delta->before.n_tokens + delta->n_tokens;
    const double first = delta->before.n_tokens > 0 ? delta->before.first_token : delta->now;

    if (delta->finish == LKS_REASON_ABORT) {
        metrics->finished[LKS_REASON_NONE]++;
        return;
    }
    metrics->finished[lks_finish_error(delta->finish) ? LKS_REASON_NONFINITE : delta->finish]++;
    lks_histogram_add(&metrics->whole, delta->now - call->opened);
    if (n_tokens > 1)
        lks_histogram_add(&metrics->per_token, (delta->now - first) / (n_tokens - 1));
}

static void on_delta(void *context, const lks_delta *delta)
{
    lks_call *call = context;
    lks_metrics *metrics = &call->server->metrics;

    if (delta->before.n_deltas == 0 && delta->choice == 0 && delta->finish != LKS_REASON_ABORT) {
        lks_histogram_add(&metrics->queue, delta->started - call->submitted);
        metrics->prompt_tokens += (uint64_t)delta->prompt_tokens;
        call->cached_tokens += (uint64_t)delta->cached_tokens;
    }
    lks_acceptance_add(&metrics->acceptance, delta->n_drafts, delta->n_accepted, delta->n_tokens);
    if (delta->n_tokens > 0)
        count_tokens(call, delta);
    if (delta->finish != LKS_REASON_NONE)
        count_finish(call, delta);
    if (delta->last)
        forget_request(call);
    call->handler(call->context, delta);
}

void lks_call_cancel(lks_call *call)
{
    lks_server *server = call->server;

    if (!call->request)
        return;
    server->metrics.finished[LKS_REASON_NONE] += lks_service_cancel(server->service, call->request);
    forget_request(call);
    lks_server_wake(server);
}

static bool has_id(const lks_call *call, const lks_text *ids, size_t n_ids)
{
    for (size_t i = 0; i < n_ids; i++)
        if (lks_text_is(ids[i], call->id) || lks_text_is(ids[i], lks_call_bare_id(call)))
            return true;
    return n_ids == 0;
}

size_t lks_calls_abort(lks_server *server, const lks_text *ids, size_t n_ids)
{
    LIST_HEAD(, lks_call) chosen = LIST_HEAD_INITIALIZER(chosen);
    size_t count = 0;

    for (lks_call *call = LIST_FIRST(&server->unfinished), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        if (!has_id(call, ids, n_ids))
            continue;
        LIST_REMOVE(call, link);
        LIST_INSERT_HEAD(&chosen, call, link);
        count++;
    }
    /* A handler may close its call, which then leaves the list. */
    while (!LIST_EMPTY(&chosen))
        lks_service_abort_choice(server->service, LIST_FIRST(&chosen)->request);
    if (count > 0)
        lks_server_wake(server);
    return count;
}

static lks_status check_room(lks_server *server, int32_t api_key, size_t choices, lks_error *err)
{
    LKS_TRY(lks_server_check_open(server, err));
    if (!server->service)
        return lks_fail(err, LKS_ESTATE, LKS_EXTERNAL_MESSAGE);
    if (lks_service_has_room(server->service, api_key, choices))
        return LKS_OK;
    server->metrics.refused++;
    return lks_fail(err, LKS_EFULL,
                    "the queue is full: %zu sequences are waiting, and the limit is %d "
                    "(--max-waiting); try again soon",
                    lks_service_get_load(server->service).waiting, server->options->max_waiting);
}

lks_status lks_call_submit(lks_call *call, const lks_request *requests, size_t count,
                           lks_delta_handler *handler, void *context, lks_error *err)
{
    lks_server *server = call->server;

    LKS_TRY(check_room(server, requests[0].api_key, count * (size_t)requests[0].n, err));
    LKS_TRY(
        lks_service_submit(server->service, requests, count, on_delta, call, &call->request, err));
    server->n_submitted++;
    server->n_unfinished++;
    LIST_INSERT_HEAD(&server->unfinished, call, link);
    call->handler = handler;
    call->context = context;
    call->submitted = lks_now();
    for (size_t i = 0; i < count; i++)
        call->prompt_tokens += requests[i].prompt.count;
    lks_server_wake(server);
    return LKS_OK;
}

static void log_call(const lks_call *call, const char *outcome)
{
    lks_buf line = {0};

    lks_buf_printf(&line, "%s %s id=%s%s", call->what, outcome, call->id,
                   call->notes.data ? call->notes.data : "");
    if (call->handler)
        lks_buf_printf(&line,
                       " prompt_tokens=%" PRIu64 " cached_tokens=%" PRIu64
                       " completion_tokens=%" PRIu64,
                       call->prompt_tokens, call->cached_tokens, call->output_tokens);
    if (call->output_tokens > 0)
        lks_buf_printf(&line, " first_token=%.3fs", call->first_token - call->opened);
    lks_info("%s time=%.3fs", line.data, lks_now() - call->opened);
    lks_buf_free(&line);
}

void lks_call_close(lks_call *call, const char *outcome)
{
    if (!call)
        return;
    lks_call_cancel(call);
    if (outcome && !call->server->options->no_request_log)
        log_call(call, outcome);
    if (outcome)
        evtimer_add(call->server->rest, &(struct timeval){.tv_sec = 1});
    call->server->n_submitted -= call->handler != NULL;
    lks_buf_free(&call->notes);
    free(call->id);
    free(call);
}
