#include "coordinator/generate/batch.h"

#include <inttypes.h>
#include <string.h>
#include <sys/queue.h>

#include "coordinator/fingerprint.h"
#include "coordinator/generate/conversation.h"
#include "coordinator/generate/repeats.h"
#include "coordinator/generate/result.h"

enum {
    DEFAULT_MAX_TOKENS = 256,
    /* Reading pauses at each of these, so a slow request or reader cannot fill the memory. */
    MIN_OPEN_CHOICES = 256, /* or twice the sequences of a step */
    MAX_HELD_REQUESTS = 1 << 16,
    MAX_HELD_BYTES = 256 << 20,
};

static const char *const own_fields[] = {"id", "prompt", "messages", NULL};

typedef struct entry {
    STAILQ_ENTRY(entry) link;
    lks_batch *batch;
    uint64_t line; /* 0 for the command line's prompt */
    char *id;      /* as JSON; NULL if the line could not be read */
    char *error;   /* or NULL */
    lks_request request;
    lks_answer answer;
    bool drawn_seed;
    lks_kept kept;      /* its lines in the resumed file */
    bool settled;       /* those stand, so it neither runs nor is written */
    size_t bytes;       /* roughly what it holds */
    int32_t next_index; /* the choice to write next */
    size_t shown;       /* of that choice's text, in plain mode */
} entry;

struct lks_batch {
    lks_service *service;
    const lks_runtime *runtime;
    const lks_generate_options *options;
    json_t *defaults;
    bool plain;
    lks_resume *resume;
    STAILQ_HEAD(, entry) entries;
    size_t held_bytes;
    lks_repeats repeats;
    lks_batch_totals totals;
};

lks_batch *lks_batch_create(lks_service *service, const lks_runtime *runtime,
                            const lks_generate_options *options, json_t *defaults, bool plain,
                            lks_resume *resume)
{
    lks_batch *batch = lks_alloc(1, sizeof *batch);

    *batch = (lks_batch){.service = service,
                         .runtime = runtime,
                         .options = options,
                         .defaults = defaults,
                         .plain = plain,
                         .resume = resume};
    STAILQ_INIT(&batch->entries);
    return batch;
}

static void remove_first(lks_batch *batch)
{
    entry *e = STAILQ_FIRST(&batch->entries);

    STAILQ_REMOVE_HEAD(&batch->entries, link);
    batch->held_bytes -= e->bytes;
    batch->totals.taken++;
    lks_request_free(&e->request);
    lks_answer_free(&e->answer);
    free(e->id);
    free(e->error);
    free(e);
}

void lks_batch_destroy(lks_batch *batch)
{
    if (!batch)
        return;
    while (!STAILQ_EMPTY(&batch->entries))
        remove_first(batch);
    lks_repeats_free(&batch->repeats);
    free(batch);
}

lks_status lks_batch_read_flags(const lks_generate_options *options, json_t *defaults,
                                lks_error *err)
{
    for (size_t i = 0; i < options->n_fields; i++)
        LKS_TRY(
            lks_request_add_flag(defaults, options->fields[i].name, options->fields[i].text, err));
    return LKS_OK;
}

lks_status lks_batch_check_defaults(json_t *defaults, const lks_assets *assets, lks_error *err)
{
    const lks_engine_config roomy = {
        .vocab = assets->vocab, .max_model_len = INT32_MAX, .n_pages = INT32_MAX, .page_size = 1};
    lks_request request;

    lks_request_init(&request, assets);
    LKS_PUSH(&request.prompt, 0);

    lks_status rc = lks_request_read(&request, defaults, own_fields, err);

    if (rc == LKS_OK)
        rc = lks_request_complete(&request, &roomy, DEFAULT_MAX_TOKENS, err);
    lks_request_free(&request);
    return rc;
}

bool lks_batch_has_room(const lks_batch *batch)
{
    const lks_scheduler_load load = lks_service_get_load(batch->service);
    const size_t most = LKS_MAX(2 * (size_t)batch->runtime->capacity.max_seqs, MIN_OPEN_CHOICES);

    return load.running + load.waiting < most && batch->held_bytes < MAX_HELD_BYTES &&
           batch->totals.added - batch->totals.taken < MAX_HELD_REQUESTS;
}

static void hold(entry *e, size_t bytes)
{
    e->bytes += bytes;
    e->batch->held_bytes += bytes;
}

static size_t scores_bytes(int32_t count, int32_t alternatives)
{
    return (size_t)count *
           (sizeof(lks_score) + (size_t)LKS_MAX(alternatives, 0) * sizeof(lks_alternative));
}

static void set_error(entry *e, const char *cause)
{
    if (e->error)
        return;
    e->error = e->line ? lks_format("line %" PRIu64 ": %s", e->line, cause) : lks_strdup(cause);
}

static void on_delta(void *context, const lks_delta *delta)
{
    entry *e = context;
    lks_batch_totals *totals = &e->batch->totals;

    lks_answer_add(&e->answer, delta);
    hold(e, delta->text_size + scores_bytes(delta->n_tokens, e->request.sampling.logprobs) +
                scores_bytes(delta->n_scores, e->request.sampling.prompt_logprobs));
    totals->output_tokens += (uint64_t)delta->n_tokens;
    lks_acceptance_add(&totals->acceptance, delta->n_drafts, delta->n_accepted, delta->n_tokens);
    if (lks_finish_error(delta->finish))
        set_error(e, lks_finish_error(delta->finish));
    if (delta->last) {
        totals->finished++;
        totals->cached_tokens += (uint64_t)e->answer.cached_tokens;
    }
}

static entry *add_entry(lks_batch *batch, uint64_t line)
{
    entry *e = lks_alloc(1, sizeof *e);

    e->batch = batch;
    e->line = line;
    lks_request_init(&e->request, batch->runtime->assets);
    STAILQ_INSERT_TAIL(&batch->entries, e, link);
    batch->totals.added++;
    return e;
}

static void set_id(entry *e, const json_t *fields)
{
    const json_t *id = json_object_get(fields, "id");

    e->id = id && !json_is_null(id) ? json_dumps(id, JSON_ENCODE_ANY)
                                    : lks_format("%" PRIu64, LKS_MAX(e->line, 1));
}

/* Under --chat. Token ids and a line's own messages stay as they are. */
static void turn_prompt_into_messages(const lks_batch *batch, json_t *fields)
{
    const json_t *prompt = json_object_get(fields, "prompt");

    if (!json_is_string(prompt) || lks_is_given(json_object_get(fields, "messages")))
        return;

    json_t *messages = lks_conversation_start(batch->options->system_prompt);

    lks_conversation_add(messages, "user", json_string_value(prompt), json_string_length(prompt));
    json_object_set_new(fields, "messages", messages);
    json_object_del(fields, "prompt");
}

static lks_status read_request(entry *e, json_t *fields, lks_error *err)
{
    lks_batch *batch = e->batch;
    lks_request *request = &e->request;

    set_id(e, fields);
    LKS_TRY(lks_request_read(request, batch->defaults, own_fields, err));
    LKS_TRY(lks_request_read(request, fields, own_fields, err));
    if (batch->options->chat)
        turn_prompt_into_messages(batch, fields);
    LKS_TRY(lks_request_set_input(request, batch->runtime->assets, fields, err));
    e->drawn_seed = !request->has_seed;
    request->priority = 0; /* Whatever passed an earlier line would only wait for it in memory. */
    return lks_request_complete(request, &batch->runtime->capacity, DEFAULT_MAX_TOKENS, err);
}

static lks_status submit(entry *e, lks_error *err)
{
    lks_batch *batch = e->batch;
    const lks_request *request = &e->request;

    lks_answer_init(&e->answer, request->n);
    for (int32_t i = 0; i < request->n && request->echoed.size > 0; i++) {
        lks_buf_add(&e->answer.choices[i].text, request->echoed.data, request->echoed.size);
        hold(e, request->echoed.size);
    }
    LKS_TRY(lks_service_submit(batch->service, request, on_delta, e, NULL, err));
    hold(e, request->prompt.count * sizeof(int32_t));
    batch->totals.prompt_tokens += request->prompt.count;
    batch->totals.seed = request->sampling.seed;
    return LKS_OK;
}

lks_status lks_batch_add_prompt(lks_batch *batch, const char *prompt, lks_error *err)
{
    json_t *fields = json_pack("{ss}", "prompt", prompt);

    if (!fields)
        return lks_fail(err, LKS_EINVAL, "the prompt is not valid UTF-8");

    entry *e = add_entry(batch, 0);
    const lks_status rc = read_request(e, fields, err);

    json_decref(fields);
    return rc == LKS_OK ? submit(e, err) : rc;
}

static lks_status refuse_json(entry *e, const lks_line *line, const json_error_t *cause,
                              lks_error *err)
{
    /* A line that broke only our stricter rules still has an id to answer to. */
    json_t *lenient = json_loadb(line->text, line->size, JSON_DECODE_INT_AS_REAL, NULL);
    const char *advice = "";

    if (json_is_string(json_object_get(lenient, "id")))
        set_id(e, lenient);
    json_decref(lenient);
    if (json_error_code(cause) == json_error_numeric_overflow)
        advice = "; integers must fit in 64 bits with a sign";
    else if (json_error_code(cause) == json_error_invalid_utf8)
        advice = "; save the file as UTF-8";
    else if (json_error_code(cause) == json_error_premature_end_of_input)
        advice = "; each request must be whole and on one line";
    return lks_fail(err, LKS_EINVAL, "invalid JSON at column %d: %s%s", cause->column, cause->text,
                    advice);
}

static lks_status read_line(entry *e, const lks_line *line, lks_error *err)
{
    json_error_t cause;

    if (line->kind == LKS_LINE_TOO_LONG)
        return lks_fail(err, LKS_EFULL, "the line is longer than the limit of %d MiB",
                        LKS_MAX_LINE_BYTES >> 20);

    json_t *fields =
        json_loadb(line->text, line->size, LKS_REQUEST_JSON_FLAGS | JSON_DECODE_ANY, &cause);

    if (!fields)
        return refuse_json(e, line, &cause, err);

    const lks_status rc = read_request(e, fields, err);

    json_decref(fields);
    return rc;
}

static const char *id_of(const entry *e)
{
    return e->id ? e->id : "null";
}

static lks_status claim_results(entry *e, lks_error *err)
{
    const lks_fingerprint fingerprint =
        lks_reply_fingerprint(e->batch->runtime, e->request.chat_date);
    const lks_claim claim = {.line = e->line,
                             .id = id_of(e),
                             .refusal = e->error,
                             .request = &e->request,
                             .drawn_seed = e->drawn_seed,
                             .fingerprint = fingerprint.text};
    const lks_kept *kept = &e->kept;

    LKS_TRY(lks_resume_claim(e->batch->resume, &claim, &e->kept, err));

    /* An error stands only while its request is refused. One that struck as it ran may not recur.
     */
    const bool whole = e->error ? kept->count > 0 : !kept->error && kept->count == e->request.n;

    e->settled = whole && !kept->recompute;
    e->batch->totals.kept += whole;
    if (whole && !kept->error) {
        free(e->error);
        e->error = NULL;
    }
    return LKS_OK;
}

static void note_repeat(const entry *e)
{
    lks_batch_totals *totals = &e->batch->totals;

    if (e->drawn_seed || totals->repeated_line)
        return;
    totals->repeated_from = lks_repeats_add(&e->batch->repeats, &e->request, e->line);
    totals->repeated_line = totals->repeated_from ? e->line : 0;
}

lks_status lks_batch_add_line(lks_batch *batch, const lks_line *line, lks_error *err)
{
    entry *e = add_entry(batch, line->number);
    lks_error refusal;

    hold(e, line->size);
    if (read_line(e, line, &refusal) == LKS_OK)
        note_repeat(e);
    else
        set_error(e, refusal.message);
    if (batch->resume)
        LKS_TRY(claim_results(e, err));
    if (!e->error && !e->settled) {
        if (submit(e, &refusal) == LKS_OK)
            return LKS_OK;
        set_error(e, refusal.message);
    }
    lks_request_free(&e->request);
    e->answer.complete = true;
    batch->totals.finished++;
    return LKS_OK;
}

/* Choices come one after another, with a blank line between them. */
static bool take_text(entry *e, lks_buf *out)
{
    const lks_choice *choice = &e->answer.choices[e->next_index];
    const size_t fresh = choice->text.size - e->shown;

    if (fresh > 0)
        lks_buf_add(out, choice->text.data + e->shown, fresh);
    e->shown = choice->text.size;
    if (choice->finish == LKS_REASON_NONE)
        return fresh > 0;
    e->shown = 0;
    lks_buf_puts(out, ++e->next_index < e->answer.n ? "\n\n" : "\n");
    return true;
}

static bool take_line(entry *e, lks_buf *out)
{
    if (!e->answer.complete)
        return false;
    if (e->settled) {
        e->next_index = e->answer.n;
    } else if (e->error) {
        lks_error_line(out, id_of(e), e->error);
        e->next_index = e->answer.n;
    } else {
        lks_result_line(out, e->id, &e->request, &e->answer, e->next_index++, e->batch->runtime);
    }
    return true;
}

lks_status lks_batch_take(lks_batch *batch, lks_buf *out, bool *taken, lks_error *failure,
                          lks_error *err)
{
    entry *e = STAILQ_FIRST(&batch->entries);

    failure->status = LKS_OK;
    *taken = e && (batch->plain ? take_text(e, out) : take_line(e, out));
    if (!*taken)
        return LKS_OK;
    if (!e->settled && e->kept.count > 0) {
        if (e->kept.error)
            lks_resume_amend(batch->resume, &e->kept, out);
        else
            LKS_TRY(
                lks_resume_skip(batch->resume, &e->kept, out, e->kept.recompute || e->error, err));
        lks_buf_truncate(out, 0);
    }
    if (e->next_index < e->answer.n)
        return LKS_OK;
    if (e->error)
        lks_error_set(failure, LKS_EINVAL, "%s", e->error);
    batch->totals.failed += e->error != NULL;
    remove_first(batch);
    return LKS_OK;
}

lks_batch_totals lks_batch_get_totals(const lks_batch *batch)
{
    return batch->totals;
}
