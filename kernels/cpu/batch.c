/* The kernels of kernels/batch.h. They move a few words for each token, so one thread does. */
#include <assert.h>

#include "kernels/cpu/cpu.h"

void lks_cpu_scatter(lks_device *dev, const lks_scatter_args *a)
{
    (void)dev;
    for (int i = 0; i < a->n_segments; i++) {
        const lks_segment s = a->segments[i];

        for (int j = 0; j < s.count; j++)
            a->table[s.row * a->stride + s.column + j] = a->ragged[s.start + j];
    }
}

static void prepare_dropped(const lks_prepare_args *a, int b)
{
    a->kv_len[b] = 0;
    a->page_start[b + 1] = a->page_start[b];
    for (int t = a->q_start[b]; t < a->q_start[b + 1]; t++) {
        a->tokens[t] = a->positions[t] = 0;
        for (int group = 0; group < a->state.n_groups; group++)
            a->kv_slots[group][t] = -1;
    }
    for (int i = a->logit_start[b]; i < a->logit_start[b + 1]; i++)
        a->logit_rows[i] = (lks_logit_row){.seq = -1};
}

static void prepare_pages(const lks_prepare_args *a, int b, int group)
{
    const int32_t *table = lks_page_table(&a->state, a->runs[b].seq, group);
    const int page_size = a->state.page_size;

    for (int i = a->page_start[b]; i < a->page_start[b + 1]; i++)
        a->pages[group][i] = table[i - a->page_start[b]];
    for (int t = a->q_start[b]; t < a->q_start[b + 1]; t++)
        a->kv_slots[group][t] =
            table[a->positions[t] / page_size] * page_size + a->positions[t] % page_size;
}

static void prepare_running(const lks_prepare_args *a, int b)
{
    const lks_run run = a->runs[b];
    const lks_seq *seq = &a->state.seqs[run.seq];
    const int32_t *tokens = a->state.tokens + (int64_t)run.seq * a->state.max_len;
    const int page_size = a->state.page_size, start = seq->computed + run.skip;
    const int kv_len = start + run.n_tokens, n_pages = LKS_CEIL_DIV(kv_len, page_size);

    assert(start >= 0 && kv_len <= seq->length + LKS_MAX_DRAFTS);
    assert(kv_len <= a->state.max_len && n_pages <= a->state.max_pages);
    a->kv_len[b] = kv_len;
    a->page_start[b + 1] = a->page_start[b] + n_pages;
    for (int t = a->q_start[b], position = start; position < kv_len; t++, position++) {
        a->tokens[t] = tokens[position];
        a->positions[t] = position;
    }
    for (int group = 0; group < a->state.n_groups; group++)
        prepare_pages(a, b, group);
    for (int i = a->logit_start[b]; i < a->logit_start[b + 1]; i++)
        a->logit_rows[i] = (lks_logit_row){run.seq, a->positions[a->gather[i]] + 1};
}

void lks_cpu_prepare(lks_device *dev, const lks_prepare_args *a)
{
    (void)dev;
    a->q_start[0] = a->logit_start[0] = a->page_start[0] = 0;
    for (int b = 0; b < a->n_runs; b++) {
        const lks_run run = a->runs[b];

        a->q_start[b + 1] = a->q_start[b] + run.n_tokens;
        a->logit_start[b + 1] = a->logit_start[b] + run.n_logits;
        for (int i = 0; i < run.n_logits; i++)
            a->gather[a->logit_start[b] + i] = a->q_start[b + 1] - run.n_logits + i;
        if (run.seq < 0 || a->state.seqs[run.seq].finish != LKS_RUNNING)
            prepare_dropped(a, b);
        else
            prepare_running(a, b);
    }
}

static lks_finish finish_after(const lks_seq *seq, int32_t token)
{
    for (int i = 0; i < seq->n_stop; i++) {
        if (seq->stop_ids[i] == token)
            return LKS_FINISH_STOP;
    }
    return seq->length >= seq->max_length ? LKS_FINISH_LENGTH : LKS_RUNNING;
}

static void commit_run(const lks_commit_args *a, int b)
{
    const lks_run run = a->runs[b];
    lks_seq *seq = &a->state.seqs[run.seq];
    int32_t *tokens = a->state.tokens + (int64_t)run.seq * a->state.max_len;
    const int length = seq->length, kv_len = a->kv_len[b];
    bool counts = true;

    seq->computed = kv_len;
    for (int i = 0; i < run.n_logits; i++) {
        lks_sampled_token *result = &a->sampled[a->logit_start[b] + i];
        const int position = kv_len - run.n_logits + i + 1;

        if (position >= length && !counts) {
            result->token = -1;
            result->finish = LKS_RUNNING;
        } else if (result->finish == LKS_FINISH_NONFINITE) {
            seq->finish = LKS_FINISH_NONFINITE;
            counts = false;
        } else if (position >= length) {
            assert(position == seq->length && position < a->state.max_len);
            result->accepted = position < kv_len && result->token == tokens[position];
            tokens[position] = result->token;
            seq->computed = seq->length++;
            seq->finish = result->finish = finish_after(seq, result->token);
            counts = result->accepted && seq->finish == LKS_RUNNING;
        }
    }
}

void lks_cpu_commit(lks_device *dev, const lks_commit_args *a)
{
    (void)dev;
    for (int b = 0; b < a->n_runs; b++) {
        if (a->kv_len[b] > 0)
            commit_run(a, b);
    }
}
