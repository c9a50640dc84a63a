#include "coordinator/engine/replay/script.h"

#include "coordinator/engine/routes.h"

#include <assert.h>

void lks_script_pack(const Lks__Wire__Step *step, lks_buf *out)
{
    out->size = out->capacity = lks__wire__step__get_packed_size(step);
    out->data = lks_alloc(out->size + 1, 1);
    lks__wire__step__pack(step, (uint8_t *)out->data);
}

lks_script_writer lks_script_writer_open(const lks_engine_config *config, int32_t device_pages,
                                         bool isolate, lks_script *script)
{
    lks_script_writer w = {.config = config,
                           .script = script,
                           .isolate = isolate,
                           .used = lks_alloc((size_t)device_pages, sizeof(size_t)),
                           .written = lks_alloc((size_t)device_pages, sizeof(size_t))};

    lks_message_start(&w.message, config);
    return w;
}

void lks_script_writer_close(lks_script_writer *w)
{
    lks_script_writer_flush(w);
    lks_message_free(&w->message);
    free(w->used);
    free(w->written);
}

void lks_script_writer_end(lks_script_writer *w)
{
    lks_script_pack(lks_message_end(&w->message, w->redone, false), &w->step.packed);
    LKS_PUSH(w->script, w->step);
    lks_message_start(&w->message, w->config);
    w->step = (lks_script_step){0};
    w->tokens = w->sent = 0;
}

void lks_script_writer_flush(lks_script_writer *w)
{
    if (w->step.n_runs > 0 || w->sent > 0)
        lks_script_writer_end(w);
}

static bool can_admit(const lks_script_writer *w, const lks_sequence *seq)
{
    return seq->length <= lks_max_sent_tokens(w->config) - w->sent;
}

void lks_script_writer_admit(lks_script_writer *w, const lks_sequence *seq)
{
    lks_sequence unsynced = *seq;

    if (!can_admit(w, seq))
        lks_script_writer_end(w);
    unsynced.synced = 0;
    lks_message_admit(&w->message, seq);
    lks_message_pages(&w->message, &unsynced);
    w->sent += seq->length;
}

static void count_run(lks_script_writer *w, uint64_t id, int32_t n_tokens)
{
    w->step.n_runs++;
    w->step.last_id = id;
    w->tokens += n_tokens;
}

/* The runs of a step are concurrent, so a page that one writes can be no other's. */
static bool pages_clash(const lks_script_writer *w, const lks_sequence *seq, int32_t end)
{
    const size_t now = w->script->count + 1;
    const lks_footprint read = lks_footprint_at(w->config, seq->computed);

    for (int32_t g = 0; g < w->config->n_groups; g++)
        for (int32_t i = read.behind[g]; i < lks_table_length(w->config, end); i++)
            if ((i < read.length ? w->written : w->used)[seq->tables[g][i]] == now)
                return true;
    return false;
}

static void use_pages(lks_script_writer *w, const lks_sequence *seq, int32_t end)
{
    const size_t now = w->script->count + 1;
    const lks_footprint read = lks_footprint_at(w->config, seq->computed);

    for (int32_t g = 0; g < w->config->n_groups; g++) {
        for (int32_t i = read.behind[g]; i < lks_table_length(w->config, end); i++) {
            w->used[seq->tables[g][i]] = now;
            if (i >= read.length)
                w->written[seq->tables[g][i]] = now;
        }
    }
}

/* How far the open step can take the sequence, before it would write over one of its windows. */
static int32_t chunk_end(const lks_script_writer *w, const lks_sequence *seq, int32_t end,
                         const int32_t *periods)
{
    int64_t stop = LKS_MIN(end, (int64_t)seq->computed + w->config->max_step_tokens - w->tokens);

    for (int32_t g = 0; g < w->config->n_groups; g++) {
        const int64_t length = (int64_t)lks_pages_behind(w->config, g, seq->computed) + periods[g];

        stop = LKS_MIN(stop, length * w->config->page_size);
    }
    return (int32_t)stop;
}

static bool can_join(const lks_script_writer *w, const lks_sequence *seq, int32_t end,
                     const int32_t *periods)
{
    return !w->isolate && w->message.admits.count + 1 < (size_t)w->config->max_seqs &&
           w->tokens < w->config->max_step_tokens && can_admit(w, seq) &&
           !pages_clash(w, seq, chunk_end(w, seq, end, periods));
}

void lks_script_writer_compute(lks_script_writer *w, lks_sequence *seq, int32_t end,
                               const int32_t *periods)
{
    if (!can_join(w, seq, end, periods))
        lks_script_writer_flush(w);
    /* Slots go round, so that no two runs of one step have the same. */
    seq->slot = w->next_slot;
    w->next_slot = (w->next_slot + 1) % w->config->max_seqs;
    lks_script_writer_admit(w, seq);
    while (seq->computed < end) {
        const int32_t stop = chunk_end(w, seq, end, periods);

        assert(stop > seq->computed);
        use_pages(w, seq, stop);
        lks_message_run(&w->message, seq->slot, stop - seq->computed, 0);
        if (lks_draft_may_lag(w->config))
            lks_message_draft(&w->message, 0, stop - seq->computed);
        count_run(w, seq->id, stop - seq->computed);
        seq->computed = stop;
        if (stop < end)
            lks_script_writer_end(w);
    }
}

/* A draft model that was catching up may have started in pages that the window has left since. */
static void redo_draft(lks_script_writer *w, const lks_flight_run *run)
{
    const int32_t held = run->start - run->seq->held.behind[0] * w->config->page_size;
    const int32_t lost = LKS_MAX(run->draft_lag - LKS_MAX(held, 1), 0);

    lks_message_draft(&w->message, run->draft_lag - lost, LKS_MAX(run->draft_tokens - lost, 0));
}

void lks_script_writer_redo(lks_script_writer *w, const lks_flight_run *run, int32_t slot)
{
    const size_t row_bytes = lks_route_bytes(w->config);

    if (w->isolate)
        lks_script_writer_flush(w);
    lks_message_run(&w->message, slot, run->n_tokens, run->n_logits);
    lks_message_mask(&w->message, run->mask_number);
    if (run->routed)
        lks_message_routes(&w->message, lks_routes_rows(run));
    if (run->n_drafts > 0)
        lks_message_round(&w->message, run->n_drafts, &w->config->speculation);
    if (run->draft_tokens > 0)
        redo_draft(w, run);
    count_run(w, run->seq->id, run->n_tokens);
    LKS_PUSH(&w->step.results,
             (lks_script_result){.first_row = (size_t)run->first_row,
                                 .n_rows = (size_t)run->n_logits + (size_t)run->n_drafts,
                                 .is_round = run->n_drafts > 0,
                                 .index = (size_t)run->index,
                                 .first_route_byte = run->first_route_row * row_bytes,
                                 .route_bytes = lks_routes_rows(run) * row_bytes});
}
