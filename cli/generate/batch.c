#include "cli/generate/batch.h"

#include <inttypes.h>
#include <string.h>
#include <sys/queue.h>

#include "cli/generate/repeats.h"
#include "cli/generate/transcript.h"
#include "coordinator/request/fingerprint.h"

enum {
    /* Reading pauses at each of these, so a slow request or reader cannot fill the memory. */
    MIN_OPEN_CHOICES = 256, /* or twice the sequences of a step */
    MAX_HELD_REQUESTS = 1 << 16,
    MAX_HELD_BYTES = 256 << 20,
};

typedef struct entry entry;

struct entry {
    STAILQ_ENTRY(entry) link;
    lks_batch *batch;
    const lks_batch_format *format;
    lks_batch_item item;
    bool running;
    lks_kept kept;      /* its lines in the resumed file */
    bool settled;       /* those stand, so it neither runs nor is written */
    size_t bytes;       /* roughly what it holds */
    int32_t next_index; /* the result to write next */
    size_t shown;       /* of that choice's text, in plain mode */
    lks_transcript transcript;
};

struct lks_batch {
    lks_service *service;
    lks_batch_setup setup;
    bool plain;
    lks_resume *resume;
    const lks_batch_format *format; /* of the latest line; NULL before the first */
    STAILQ_HEAD(, entry) entries;
    size_t held_bytes;
    lks_repeats repeats;
    lks_batch_totals totals;
};

lks_batch *lks_batch_create(lks_service *service, const lks_batch_setup *setup, bool plain,
                            lks_resume *resume)
{
    lks_batch *batch = lks_alloc(1, sizeof *batch);

    *batch = (lks_batch){.service = service, .setup = *setup, .plain = plain, .resume = resume};
    STAILQ_INIT(&batch->entries);
    return batch;
}

static void remove_first(lks_batch *batch)
{
    entry *e = STAILQ_FIRST(&batch->entries);

    STAILQ_REMOVE_HEAD(&batch->entries, link);
    batch->held_bytes -= e->bytes;
    batch->totals.taken++;
    e->format->free(&e->item);
    free(e->item.id);
    free(e->item.error);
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

bool lks_batch_has_room(const lks_batch *batch)
{
    const lks_scheduler_load load = lks_service_get_load(batch->service);
    const size_t most =
        LKS_MAX(2 * (size_t)batch->setup.runtime->capacity.max_seqs, MIN_OPEN_CHOICES);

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

static void set_error(entry *e, const lks_error *cause)
{
    lks_batch_item *item = &e->item;

    if (item->error)
        return;
    item->error = lks_memdup(cause, sizeof *cause);
    hold(e, sizeof *cause);
    if (item->line)
        lks_error_wrap(item->error, "line %" PRIu64, item->line);
}

static void on_delta(void *context, const lks_delta *delta)
{
    entry *e = context;
    const lks_sampling *sampling = &e->item.requests[delta->prompt].sampling;
    lks_batch_totals *totals = &e->batch->totals;
    lks_error failure;

    e->format->gather(&e->item, delta);
    hold(e, delta->text_size + lks_parts_bytes(delta->parts) +
                (size_t)delta->n_routes * delta->route_bytes +
                scores_bytes(delta->n_tokens, sampling->logprobs) +
                scores_bytes(delta->n_scores, sampling->prompt_logprobs));
    totals->output_tokens += (uint64_t)delta->n_tokens;
    lks_acceptance_add(&totals->acceptance, delta->n_drafts, delta->n_accepted, delta->n_tokens);
    if (lks_finish_error(delta->finish)) {
        lks_error_set(&failure, LKS_EWORKER, "%s", lks_finish_error(delta->finish));
        set_error(e, &failure);
    }
    if (!delta->last)
        return;
    e->running = false;
    totals->finished++;
    for (size_t i = 0; i < e->item.n_requests; i++)
        totals->cached_tokens += (uint64_t)e->item.answers[i].cached_tokens;
}

static entry *add_entry(lks_batch *batch, uint64_t line)
{
    entry *e = lks_alloc(1, sizeof *e);

    e->batch = batch;
    e->format = batch->format ? batch->format : &lks_native_format;
    e->item = (lks_batch_item){.setup = &batch->setup, .line = line};
    STAILQ_INSERT_TAIL(&batch->entries, e, link);
    batch->totals.added++;
    return e;
}

static lks_status submit(entry *e, lks_error *err)
{
    lks_batch *batch = e->batch;

    /* Whatever passed an earlier line would only wait for it. */
    e->item.requests[0].priority = 0;
    LKS_TRY(lks_service_submit(batch->service, e->item.requests, e->item.n_requests, on_delta, e,
                               NULL, err));
    e->running = true;
    for (size_t i = 0; i < e->item.n_requests; i++) {
        const lks_request *request = &e->item.requests[i];

        hold(e,
             request->prompt.count * sizeof(int32_t) + (size_t)request->n * request->echoed.size);
        batch->totals.prompt_tokens += request->prompt.count;
        batch->totals.seed = request->sampling.seed;
    }
    return LKS_OK;
}

lks_status lks_batch_add_prompt(lks_batch *batch, const char *prompt, lks_error *err)
{
    json_t *fields = json_pack("{ss}", "prompt", prompt);

    if (!fields)
        return lks_fail(err, LKS_EINVAL, "the prompt is not valid UTF-8");

    entry *e = add_entry(batch, 0);
    const lks_status rc = e->format->read(&e->item, fields, err);

    json_decref(fields);
    return rc == LKS_OK ? submit(e, err) : rc;
}

/* A line that is no JSON object is answered in the format of the line before it. */
static void choose_format(entry *e, const lks_line *line, const json_t *fields)
{
    static const char mark[] = "\"custom_id\"";
    const bool own = json_object_get(fields, "prompt") || json_object_get(fields, "messages");
    const bool openai = json_object_get(fields, "body") || json_object_get(fields, "custom_id");

    if (json_is_object(fields))
        e->format = openai && !own ? &lks_openai_format : &lks_native_format;
    else if (!e->batch->format && memmem(line->text, line->size, mark, strlen(mark)))
        e->format = &lks_openai_format;
    e->batch->format = e->format;
}

static lks_status refuse_json(entry *e, const lks_line *line, const json_error_t *cause,
                              lks_error *err)
{
    /* A line that broke only our stricter rules still has an id to answer to. */
    json_t *lenient = json_loadb(line->text, line->size, JSON_DECODE_INT_AS_REAL, NULL);
    const char *advice = "";

    choose_format(e, line, lenient);

    const json_t *id = json_object_get(lenient, e->format->id_field);

    if (json_is_string(id))
        e->item.id = json_dumps(id, JSON_ENCODE_ANY);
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
    choose_format(e, line, fields);

    const json_t *id = json_object_get(fields, e->format->id_field);

    if (lks_is_given(id))
        e->item.id = json_dumps(id, JSON_ENCODE_ANY);

    const lks_status rc = e->format->read(&e->item, fields, err);

    json_decref(fields);
    return rc;
}

static lks_status claim_results(entry *e, lks_error *err)
{
    lks_batch_item *item = &e->item;
    const lks_fingerprint fingerprint =
        lks_reply_fingerprint(item->setup->runtime, item->error ? "" : item->requests->chat_date);
    const lks_kept *kept = &e->kept;

    LKS_TRY(lks_resume_claim(e->batch->resume, item, fingerprint.text, &e->kept, err));

    /* An error stands only while its request is refused: one from the workers may not recur. */
    const bool whole =
        item->error ? kept->count > 0 : !kept->error && kept->count == item->n_results;

    e->settled = whole && !kept->recompute;
    e->batch->totals.kept += whole;
    if (whole && !kept->error) {
        free(item->error);
        item->error = NULL;
    }
    return LKS_OK;
}

static void note_repeats(const entry *e)
{
    const lks_batch_item *item = &e->item;
    lks_batch_totals *totals = &e->batch->totals;

    for (size_t i = 0; i < item->n_requests && !item->drawn_seed && !totals->repeated_line; i++) {
        totals->repeated_from = lks_repeats_add(&e->batch->repeats, &item->requests[i], item->line);
        totals->repeated_line = totals->repeated_from ? item->line : 0;
    }
}

lks_status lks_batch_add_line(lks_batch *batch, const lks_line *line, lks_error *err)
{
    entry *e = add_entry(batch, line->number);
    lks_error refusal;

    hold(e, line->size);
    if (read_line(e, line, &refusal) == LKS_OK)
        note_repeats(e);
    else
        set_error(e, &refusal);
    if (batch->resume)
        LKS_TRY(claim_results(e, err));
    if (!e->item.error && !e->settled && submit(e, &refusal) != LKS_OK)
        set_error(e, &refusal);
    if (!e->running) {
        e->format->free(&e->item);
        batch->totals.finished++;
    }
    return LKS_OK;
}

/* Choices come one after another, with a blank line between them. */
static bool take_text(entry *e, lks_buf *out)
{
    const lks_request *request = e->item.requests;
    lks_choice *choice = &e->item.answers->choices[e->next_index];
    /* All of a chat but the echo is in its parts. */
    const size_t size = request->is_chat ? request->echoed.size : choice->text.size;

    lks_buf_add(out, lks_buf_text(&choice->text).data + e->shown, size - e->shown);
    e->shown = size;
    lks_transcript_add(&e->transcript, &choice->parts, choice->finish != LKS_REASON_NONE, out);
    lks_parts_clear(&choice->parts);
    if (choice->finish == LKS_REASON_NONE)
        return out->size > 0;
    e->shown = 0;
    lks_buf_puts(out, ++e->next_index < e->item.n_results ? "\n\n" : "\n");
    return true;
}

static bool take_line(entry *e, lks_buf *out)
{
    if (e->running)
        return false;
    if (!e->settled && !e->item.error) {
        e->format->write_result(&e->item, e->next_index++, out);
        return true;
    }
    if (!e->settled)
        e->format->write_error(&e->item, out);
    e->next_index = e->item.n_results;
    return true;
}

/* For a line that the resumed file has a place for. */
static lks_status leave_to_resume(entry *e, lks_buf *line, lks_error *err)
{
    lks_resume *resume = e->batch->resume;

    if (e->kept.error)
        lks_resume_amend(resume, &e->kept, line);
    else
        LKS_TRY(lks_resume_skip(resume, &e->kept, line, e->kept.recompute || e->item.error, err));
    lks_buf_truncate(line, 0);
    return LKS_OK;
}

lks_status lks_batch_take(lks_batch *batch, lks_buf *out, bool *taken, lks_error *failure,
                          lks_error *err)
{
    entry *e = STAILQ_FIRST(&batch->entries);

    failure->status = LKS_OK;
    *taken = e && (batch->plain ? take_text(e, out) : take_line(e, out));
    if (!*taken)
        return LKS_OK;
    if (!e->settled && e->kept.count > 0)
        LKS_TRY(leave_to_resume(e, out, err));
    if (e->next_index < e->item.n_results)
        return LKS_OK;
    if (e->item.error) {
        *failure = *e->item.error;
        batch->totals.failed++;
    }
    remove_first(batch);
    return LKS_OK;
}

lks_batch_totals lks_batch_get_totals(const lks_batch *batch)
{
    return batch->totals;
}
