/* What the kernel library needs and the server does not: TGI's metadata operations, and the steps
 * between plain arrays and the arguments of attention and the sampler.
 *
 * The work on one item is defined here, for both back ends. No value in an array can make it read
 * or write outside the arrays. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "kernels/batch.h"
#include "kernels/noise.h"

typedef struct {
    void *data;
    int64_t count;
    bool wide; /* int64_t; else int32_t */
} lks_ints;

/* With t = starts[b] + j, for each request b and 0 <= j < starts[b + 1] - starts[b]: */
typedef enum {
    LKS_TO_PADDED, /* to[b][j] = from[t] */
    LKS_TO_RAGGED, /* to[t] = from[b][j], where `starts` is the prefix sums of cached + input */
    LKS_COPY_NEXT, /* to[b][p] = from[t] if p = cached[b] + input[b] + j is >= prompt[b] */
    LKS_POSITION_SLOTS, /* to[t] = cached[b] + j, and to_slots[t] = base[b] + cached[b] + j */
    LKS_FILTER_SLOTS,   /* to[t] = from[base[b] + j] */
} lks_metadata_op;

/* Arrays that the operation does not name are empty. An element whose source or destination is
 * outside its array, or its row, is skipped. */
typedef struct {
    lks_metadata_op op;
    int requests;
    int64_t width; /* of the array that has rows */
    lks_ints starts, cached, input, prompt, base;
    lks_ints from, to, to_slots;
} lks_metadata_args;

/* kv_len[b] from FlashInfer's description of sequence b. It is 0, so that attention skips the
 * sequence, if it has no pages or its numbers contradict each other or the bounds. */
typedef struct {
    int n_seqs, rows, max_q_len, n_pages, page_size;
    const int32_t *q_start, *page_start; /* [n_seqs + 1] */
    const int32_t *last_page_len;        /* [n_seqs] */
    int32_t *kv_len;                     /* [n_seqs] */
} lks_kv_lengths_args;

/* Makes each row a sequence of its own for the sampler. `scored` is the state's token table, one
 * wide; or, if the rows are processed and so need their history, lks_sample_args.given. A row with
 * a value out of range is dropped. Each array is [rows], and may be NULL unless it is written. */
typedef struct {
    int rows, n_top;
    bool processed;
    int history; /* the width of the state's token table, which a row needs for penalties */
    const int32_t *scored, *positions, *prompt_lengths, *choices;
    const int64_t *seeds;
#define LKS_COLUMN(type, name, ...) const type *name;
    LKS_SAMPLER_FIELDS(LKS_COLUMN)
#undef LKS_COLUMN
    lks_seq *seqs;
    lks_logit_row *logit_rows;
} lks_pack_rows_args;

/* Spreads sampled tokens over arrays. Where there is no token, it is -1 and its log-probability a
 * NaN. */
typedef struct {
    int rows, n_top;
    const lks_sampled_token *sampled;
    const lks_top_token *tops; /* [rows][n_top] */
    int32_t *tokens;           /* [rows], or NULL */
    float *logprobs;           /* [rows] */
    int32_t *top_tokens;       /* [rows][n_top] */
    float *top_logprobs;
} lks_unpack_sampled_args;

LKS_ANY_DEVICE bool lks_ints_has(lks_ints ints, int64_t i)
{
    return i >= 0 && i < ints.count;
}

LKS_ANY_DEVICE int64_t lks_ints_get(lks_ints ints, int64_t i)
{
    return ints.wide ? ((const int64_t *)ints.data)[i] : ((const int32_t *)ints.data)[i];
}

LKS_ANY_DEVICE void lks_ints_set(lks_ints ints, int64_t i, int64_t value)
{
    if (lks_ints_has(ints, i) && ints.wide)
        ((int64_t *)ints.data)[i] = value;
    else if (lks_ints_has(ints, i))
        ((int32_t *)ints.data)[i] = (int32_t)value;
}

/* A length or an offset, 0 if the array is empty, and small enough that sums cannot overflow. */
LKS_ANY_DEVICE int64_t lks_ints_offset(lks_ints ints, int b)
{
    const int64_t most = (int64_t)1 << 40, value = ints.count ? lks_ints_get(ints, b) : 0;

    return value < -most ? -most : value > most ? most : value;
}

/* What request b adds to the prefix sums of LKS_TO_RAGGED. */
LKS_ANY_DEVICE int64_t lks_metadata_length(const lks_metadata_args *a, int b)
{
    return lks_ints_offset(a->cached, b) + lks_ints_offset(a->input, b);
}

/* Does every `step`th element of request b from j on. `before` is the sum of the lengths of the
 * requests before it. */
LKS_ANY_DEVICE void lks_metadata_request(const lks_metadata_args *a, int b, int64_t before,
                                         int64_t j, int step)
{
    const lks_metadata_op op = a->op;
    const bool to_rows = op == LKS_TO_PADDED || op == LKS_COPY_NEXT;
    const int64_t length = lks_metadata_length(a, b), row = b * a->width;
    const int64_t base = lks_ints_offset(a->base, b), prompt = lks_ints_offset(a->prompt, b);
    const int64_t start = op == LKS_TO_RAGGED ? before : lks_ints_offset(a->starts, b);
    const int64_t count = op == LKS_TO_RAGGED ? length : lks_ints_offset(a->starts, b + 1) - start;
    const lks_ints ragged = to_rows ? a->from : a->to;

    for (; j < count && lks_ints_has(ragged, start + j); j += step) {
        const int64_t t = start + j, p = length + j;

        if (to_rows && p >= 0 && p >= prompt && p < a->width) {
            lks_ints_set(a->to, row + p, lks_ints_get(a->from, t));
        } else if (op == LKS_TO_RAGGED && j < a->width) {
            lks_ints_set(a->to, t, lks_ints_get(a->from, row + j));
        } else if (op == LKS_FILTER_SLOTS && lks_ints_has(a->from, base + j)) {
            lks_ints_set(a->to, t, lks_ints_get(a->from, base + j));
        } else if (op == LKS_POSITION_SLOTS) {
            lks_ints_set(a->to, t, p);
            lks_ints_set(a->to_slots, t, base + p);
        }
    }
}

LKS_ANY_DEVICE int32_t lks_kv_length(const lks_kv_lengths_args *a, int b)
{
    const int64_t row = a->q_start[b], q_len = a->q_start[b + 1] - row;
    const int64_t page = a->page_start[b], pages = a->page_start[b + 1] - page;
    const int64_t last = a->last_page_len[b], kv_len = (pages - 1) * a->page_size + last;
    const bool has_rows = row >= 0 && q_len >= 0 && q_len <= a->max_q_len && row + q_len <= a->rows;
    const bool has_pages = page >= 0 && pages > 0 && page + pages <= a->n_pages;
    const bool fits = last > 0 && last <= a->page_size && q_len <= kv_len;

    return has_rows && has_pages && fits && kv_len <= LKS_MAX_CONTEXT ? (int32_t)kv_len : 0;
}

LKS_ANY_DEVICE bool lks_can_sample(const lks_seq *seq, int history)
{
    /* If this overflowed, a logit of -inf less its penalty could be NaN. */
    const float most_penalty = seq->params.frequency_penalty * (float)seq->length;

    return seq->length >= 0 && seq->prompt_length >= 0 && lks_sampler_can_run(&seq->params) &&
           lks_is_within(most_penalty, -FLT_MAX, FLT_MAX) &&
           (!lks_sampler_penalises(&seq->params) || seq->length <= history);
}

/* Sets the fields that the sampler reads. */
LKS_ANY_DEVICE void lks_pack_row(const lks_pack_rows_args *a, int r)
{
    const uint64_t seed = a->seeds ? (uint64_t)a->seeds[r] : 0;
    const int32_t position = a->positions ? a->positions[r] : 0;
    const bool samples = !a->scored || a->processed;
    lks_seq *seq = &a->seqs[r];

    seq->length = samples ? position : 1;
    seq->prompt_length = a->prompt_lengths ? a->prompt_lengths[r] : 0;
    seq->min_length = seq->listed = seq->n_bias = seq->n_stop = seq->n_masked = 0;
    seq->seed_low = (uint32_t)seed;
    seq->seed_high = (uint32_t)(seed >> 32);
    seq->choice = a->choices ? (uint32_t)a->choices[r] : 0;
#define LKS_PACK(type, name, neutral, ...) seq->params.name = a->name ? a->name[r] : (neutral);
    LKS_SAMPLER_FIELDS(LKS_PACK)
#undef LKS_PACK
    seq->n_top = seq->n_prompt_top = a->n_top > 0 ? a->n_top : -1;
    seq->processed = a->processed;

    const bool valid =
        (!a->scored || a->scored[r] >= 0) && (!samples || lks_can_sample(seq, a->history));
    a->logit_rows[r].seq = valid ? r : -1;
    a->logit_rows[r].position = position;
}

LKS_ANY_DEVICE void lks_unpack_sampled_token(const lks_unpack_sampled_args *a, int r)
{
    const lks_sampled_token *result = &a->sampled[r];
    const bool picked = result->token >= 0;

    if (a->tokens)
        a->tokens[r] = result->token;
    a->logprobs[r] = picked ? result->logprob : NAN;
    for (int i = 0; i < a->n_top; i++) {
        const bool there = picked && i < result->n_top;
        const int at = r * a->n_top + i;

        a->top_tokens[at] = there ? a->tops[at].token : -1;
        a->top_logprobs[at] = there ? a->tops[at].logprob : NAN;
    }
}
