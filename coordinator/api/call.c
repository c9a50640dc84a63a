#include "coordinator/api/call.h"

#include <ctype.h>
#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/request/json_text.h"

enum { MAX_NOTE = 200 /* bytes */ };

typedef struct {
    lks_call *call;
    lks_ticket *ticket; /* NULL once it has ended */
    size_t length;
} prompt_state;

typedef struct {
    double first, latest; /* when its tokens came */
    int32_t n_tokens;
    bool started;
} choice_state;

struct lks_call {
    lks_server *server;
    const char *what;
    char *id;
    size_t prefix_length;
    lks_buf notes; /* for the log */
    double opened, submitted, first_token;

    lks_delta_handler *handler;
    void *context;
    prompt_state *prompts; /* NULL until they are submitted */
    choice_state *choices;
    size_t n_prompts, open_choices;
    int32_t n;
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

static void count_tokens(lks_call *call, choice_state *choice, int32_t count, double now)
{
    lks_metrics *metrics = &call->server->metrics;

    if (choice->n_tokens == 0) {
        choice->first = now;
        lks_histogram_add(&metrics->first_token, now - call->opened);
    } else {
        lks_histogram_add(&metrics->between_tokens, now - choice->latest);
    }
    if (call->output_tokens == 0)
        call->first_token = now;
    choice->latest = now;
    choice->n_tokens += count;
    call->output_tokens += (uint64_t)count;
    metrics->output_tokens += (uint64_t)count;
}

static void measure(const prompt_state *prompt, choice_state *choice, const lks_delta *delta)
{
    lks_call *call = prompt->call;
    lks_metrics *metrics = &call->server->metrics;
    const double now = lks_now();

    if (!choice->started && delta->index == 0) {
        lks_histogram_add(&metrics->queue, delta->started - call->submitted);
        metrics->prompt_tokens += prompt->length;
        call->cached_tokens += (uint64_t)delta->cached_tokens;
    }
    choice->started = true;
    lks_acceptance_add(&metrics->acceptance, delta->n_drafts, delta->n_accepted, delta->n_tokens);
    if (delta->n_tokens > 0)
        count_tokens(call, choice, delta->n_tokens, now);
    if (delta->finish == LKS_REASON_NONE)
        return;
    metrics->finished[lks_finish_error(delta->finish) ? LKS_REASON_NONFINITE : delta->finish]++;
    lks_histogram_add(&metrics->whole, now - call->opened);
    if (choice->n_tokens > 1)
        lks_histogram_add(&metrics->per_token, (now - choice->first) / (choice->n_tokens - 1));
}

static void on_delta(void *context, const lks_delta *delta)
{
    prompt_state *prompt = context;
    lks_call *call = prompt->call;
    lks_delta whole = *delta;

    whole.index += (int32_t)(prompt - call->prompts) * call->n;
    whole.last = delta->finish != LKS_REASON_NONE && --call->open_choices == 0;
    if (delta->last)
        prompt->ticket = NULL;
    measure(prompt, &call->choices[whole.index], delta);
    call->handler(call->context, &whole);
}

void lks_call_cancel(lks_call *call)
{
    lks_server *server = call->server;

    if (call->open_choices == 0)
        return;
    for (size_t i = 0; i < call->n_prompts; i++)
        if (call->prompts[i].ticket)
            lks_service_cancel(server->service, call->prompts[i].ticket);
    server->metrics.finished[LKS_REASON_NONE] += call->open_choices;
    call->open_choices = 0;
    lks_server_wake(server);
}

static lks_status check_room(lks_server *server, int32_t api_key, size_t choices, lks_error *err)
{
    LKS_TRY(lks_server_check_ready(server, err));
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
    const size_t n = (size_t)requests[0].n;

    LKS_TRY(check_room(server, requests[0].api_key, count * n, err));
    server->n_submitted++;
    call->handler = handler;
    call->context = context;
    call->n = requests[0].n;
    call->submitted = lks_now();
    call->prompts = lks_alloc(count, sizeof *call->prompts);
    call->choices = lks_alloc(count * n, sizeof *call->choices);
    for (; call->n_prompts < count; call->n_prompts++) {
        lks_request request = requests[call->n_prompts];
        prompt_state *prompt = &call->prompts[call->n_prompts];

        *prompt = (prompt_state){.call = call, .length = request.prompt.count};
        if (call->n_prompts > 0)
            request.sampling.family = lks_ticket_first_id(call->prompts[0].ticket);
        if (lks_service_submit(server->service, &request, on_delta, prompt, &prompt->ticket, err) !=
            LKS_OK) {
            lks_call_cancel(call);
            return err->status;
        }
        call->open_choices += n;
        call->prompt_tokens += prompt->length;
    }
    lks_server_wake(server);
    return LKS_OK;
}

static void log_call(const lks_call *call, const char *outcome)
{
    lks_buf line = {0};

    lks_buf_printf(&line, "%s %s id=%s%s", call->what, outcome, call->id,
                   call->notes.data ? call->notes.data : "");
    if (call->n_prompts > 0)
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
    call->server->n_submitted -= call->prompts != NULL;
    lks_buf_free(&call->notes);
    free(call->prompts);
    free(call->choices);
    free(call->id);
    free(call);
}
