/* Turns rank 0's report into confirmed tokens, cached pages and results. */
#include <inttypes.h>

#include "coordinator/engine/routes.h"
#include "coordinator/engine/saves.h"

bool lks_report_has_shape(const Lks__Wire__StepDone *done, size_t rows)
{
    size_t tops = 0;

    for (size_t i = 0; i < done->n_top_counts; i++) {
        if (done->top_counts[i] > LKS_MAX_TOP_LOGPROBS)
            return false;
        tops += done->top_counts[i];
    }
    return done->n_tokens == rows && done->n_logprobs == rows && done->n_finishes == rows &&
           (done->n_ranks == 0 || done->n_ranks == rows) && done->n_top_counts == done->n_ranks &&
           done->n_top_tokens == tops && done->n_top_logprobs == tops;
}

/* What a run's rows of logits came to. */
typedef struct {
    int32_t scores, tokens;
    bool nonfinite; /* the logits of the row after those were not finite */
} outcome;

static outcome read_rows(const lks_flight_run *run, const Lks__Wire__StepDone *done)
{
    const int32_t to_score = run->n_logits - run->samples;
    outcome o = {0};

    for (int32_t i = 0; i < run->n_logits + run->n_drafts; i++) {
        o.nonfinite = done->finishes[run->first_row + i] == LKS_REASON_NONFINITE;
        if (o.nonfinite || (i > to_score && done->tokens[run->first_row + i] < 0))
            break;
        o.scores += i < to_score;
        o.tokens += i >= to_score;
    }
    return o;
}

/* Whether the sequence can take the run's tokens, of which only the last may end it. */
static lks_status check_tokens(const lks_engine *engine, const lks_flight_run *run,
                               const Lks__Wire__StepDone *done, lks_error *err)
{
    const lks_sequence *seq = run->seq;
    const outcome o = read_rows(run, done);

    for (int32_t i = 0; i < o.tokens; i++) {
        const int32_t token = done->tokens[run->first_row + o.scores + i];
        const uint32_t finish = done->finishes[run->first_row + o.scores + i];
        const uint32_t otherwise =
            seq->length + i + 1 == seq->max_length ? LKS_REASON_LENGTH : LKS_REASON_NONE;

        if (token < 0 || token >= engine->config.vocab ||
            (finish != LKS_REASON_STOP && finish != otherwise) ||
            (finish != LKS_REASON_NONE && i + 1 < o.tokens))
            return lks_fail(err, LKS_EWORKER,
                            "step %" PRIu64 " gave sequence %" PRIu64
                            " token %d with finish code %u, which cannot be",
                            done->number, seq->id, token, finish);
    }
    return LKS_OK;
}

static lks_status check_report(const lks_engine *engine, const lks_flight *flight,
                               const Lks__Wire__StepDone *done, lks_error *err)
{
    size_t rows = 0, rounds = 0;

    for (size_t i = 0; i < flight->count; i++) {
        rows += (size_t)flight->items[i].n_logits + (size_t)flight->items[i].n_drafts;
        rounds += flight->items[i].n_drafts > 0;
    }
    if (!lks_report_has_shape(done, rows) || done->n_accepted != rounds ||
        done->routes.len != lks_routes_bytes(&engine->config, flight))
        return lks_fail(err, LKS_EWORKER,
                        "the report of step %" PRIu64 " does not hold its %zu rows", done->number,
                        rows);
    for (size_t i = 0; i < flight->count; i++)
        if (!lks_flight_run_skipped(&flight->items[i]))
            LKS_TRY(check_tokens(engine, &flight->items[i], done, err));
    return LKS_OK;
}

static void unpack_rows(lks_engine *engine, const Lks__Wire__StepDone *done)
{
    size_t tops = 0;

    LKS_RESERVE(&engine->rows, done->n_tokens + 1);
    for (size_t row = 0; row < done->n_tokens; row++) {
        lks_scored_token *scored = &engine->rows.items[row];

        *scored = (lks_scored_token){.token = done->tokens[row], .logprob = done->logprobs[row]};
        if (done->n_ranks == 0)
            continue;
        scored->rank = (int32_t)done->ranks[row];
        scored->n_top = (int32_t)done->top_counts[row];
        if (scored->n_top > 0) {
            scored->top_tokens = done->top_tokens + tops;
            scored->top_logprobs = done->top_logprobs + tops;
            tops += done->top_counts[row];
        }
    }
}

_Static_assert(LKS_MAX_IN_FLIGHT == 2, "a sequence keeps its draft lag for one run back");

/* Caches the full pages of a sequence whose first `end` tokens are now confirmed, and frees those
 * behind its windows. It must still have its slot. */
static void settle_pages(lks_engine *engine, lks_sequence *seq, int32_t end)
{
    const lks_engine_config *config = &engine->config;
    /* Under rejection sampling the output depends on the drafts, so a page is cached only once the
     * draft model has its KV too. */
    const bool needs_drafted = config->speculation.rejection && lks_draft_may_lag(config);
    const int32_t lag = seq->in_flight > 1 ? seq->lag_before : seq->draft_lag;

    if (seq->finish != LKS_REASON_NONE) { /* The device drops its run in the next step. */
        seq->computed = end;
        seq->draft_lag = lag;
    }
    lks_sequence_mark(seq, engine->pool, end - lag);
    if (config->prefix_caching && seq->finish != LKS_REASON_NONFINITE &&
        seq->finish != LKS_REASON_NO_TOKEN)
        lks_sequence_publish(seq, engine->pool, &engine->sequences,
                             needs_drafted ? seq->marked * config->page_size : end);
    lks_sequence_slide(seq, engine->pool, end - 1);
}

/* Takes in a run that the device carried out. */
static void confirm(lks_engine *engine, const lks_flight_run *run, const Lks__Wire__StepDone *done,
                    lks_result *result)
{
    lks_sequence *seq = run->seq;
    const outcome o = read_rows(run, done);
    const int32_t known = run->samples ? seq->length : run->start + run->n_tokens;
    const int32_t gained = LKS_MAX(o.tokens - 1, 0), end = known + gained;

    result->n_computed = run->n_tokens + gained;
    result->computed = end;
    result->scores = &engine->rows.items[run->first_row];
    result->n_scores = o.scores;
    result->first_score = known - run->n_logits + 1;
    result->tokens = result->scores + o.scores;
    result->n_tokens = o.tokens;
    result->n_drafts = run->n_drafts;
    if (run->n_drafts)
        result->n_accepted = (int32_t)LKS_MIN(done->accepted[run->index], (uint32_t)o.tokens);
    lks_routes_take(run, done, result);

    for (int32_t i = 0; i < o.tokens; i++)
        seq->tokens[seq->length++] = result->tokens[i].token;
    engine->load.sampled_tokens += (uint64_t)o.tokens;
    if (o.nonfinite)
        seq->finish = run->allows_nothing ? LKS_REASON_NO_TOKEN : LKS_REASON_NONFINITE;
    else if (o.tokens)
        seq->finish = (lks_finish_reason)done->finishes[run->first_row + o.scores + gained];
    else if (seq->max_length == seq->prompt_length && end == lks_sequence_goal(seq))
        seq->finish = LKS_REASON_LENGTH;

    if (seq->slot == LKS_NO_SLOT)
        return; /* It was preempted meanwhile. */
    seq->computed += gained;
    settle_pages(engine, seq, end);
    if (!o.nonfinite)
        lks_saves_publish(engine, run, end - result->n_computed, end);
}

static void count_round(lks_draft_stats *stats, const lks_result *result)
{
    stats->emitted += result->n_tokens;
    stats->accepted += result->n_accepted;
    stats->rejected += result->n_accepted < LKS_MIN(result->n_drafts, result->n_tokens);
}

void lks_flight_run_end(const lks_flight_run *run)
{
    lks_sequence *seq = run->seq;

    free(run->given_mask);
    for (int kind = 0; kind < LKS_SAVE_KINDS; kind++)
        lks_saved_release(run->saves[kind]);
    seq->pending -= run->samples;
    seq->drafts -= run->n_drafts;
    if (--seq->in_flight == 0 && seq->released)
        lks_sequence_destroy(seq);
}

lks_status lks_engine_finish(lks_engine *engine, const Lks__Wire__StepDone *done,
                             const lks_result **results, size_t *n_results, lks_error *err)
{
    const uint64_t oldest = lks_engine_oldest_step(engine);
    lks_flight *flight = lks_engine_flight(engine, oldest);
    lks_draft_stats *stats = lks_engine_draft_stats(engine, oldest);

    *results = NULL;
    *n_results = 0;
    if (engine->load.in_flight == 0 || done->number != oldest)
        return lks_fail(err, LKS_EWORKER, "step %" PRIu64 " was reported out of turn",
                        done->number);
    LKS_TRY(check_report(engine, flight, done, err));

    unpack_rows(engine, done);
    LKS_RESERVE(&engine->results, flight->count);
    for (size_t i = 0; i < flight->count; i++) {
        const lks_flight_run *run = &flight->items[i];
        lks_sequence *seq = run->seq;
        lks_result *result = &engine->results.items[i];

        *result = (lks_result){.id = seq->id,
                               .skipped = lks_flight_run_skipped(run),
                               .computed = seq->computed,
                               .prefix_hit = seq->prefix_hit};
        if (!result->skipped)
            confirm(engine, run, done, result);
        if (seq->poisoned && !seq->released && seq->finish == LKS_REASON_NONE) {
            seq->finish = LKS_REASON_FAULT;
            result->skipped = false;
        }
        result->finish = seq->finish;
        result->length = seq->length;
        count_round(stats, result);
        lks_flight_run_end(run);
    }
    stats->seconds = done->device_seconds;
    lks_draft_length_learn(&engine->draft_length, stats);
    *results = engine->results.items;
    *n_results = flight->count;
    flight->count = 0;
    engine->load.in_flight--;
    return LKS_OK;
}
