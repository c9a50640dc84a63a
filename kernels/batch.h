/* The batch's state, which lives on the device, and the kernels that keep it.
 *
 *     seqs         [max_seqs]                       lengths and sampling parameters
 *     tokens       [max_seqs][max_len]              prompt, then output
 *     page_tables  [max_seqs][n_groups][max_pages]  one for each cache group
 *     logit_bias   [max_seqs][LKS_MAX_LOGIT_BIAS]
 *
 * A step is: scatter (the changes), prepare, the forward pass, sample, commit. The host never
 * needs a length or a token from one step to queue the next. */
#pragma once

#include <stdint.h>

#include "base/bounds.h"
#include "base/macros.h"
#include "base/sampler_params.h"

typedef enum {
    LKS_RUNNING = 0,
    LKS_FINISH_STOP,      /* sampled one of its stop tokens */
    LKS_FINISH_LENGTH,    /* reached max_length */
    LKS_FINISH_NONFINITE, /* its logits held a NaN or +inf, or nothing could be sampled */
} lks_finish;

/* All fields are 32 bits wide, so that scatter can write it as a row of words. */
typedef struct {
    int32_t length;   /* tokens known */
    int32_t computed; /* of those, the ones in the KV cache */
    int32_t finish;   /* lks_finish */
    int32_t prompt_length;
    int32_t min_length; /* below this, the first n_masked of stop_ids cannot be sampled */
    int32_t max_length; /* at most max_len */
    uint32_t seed_low, seed_high, choice;
    lks_sampler_params params;
    int32_t n_top;        /* alternatives to report for an output token; -1: no rank either */
    int32_t n_prompt_top; /* the same for a token of the prompt */
    int32_t listed;       /* 1: the output's alternatives are the tokens that it lists */
    int32_t processed;    /* 1: the output's log-probabilities are processed ones; see sample.h */
    int32_t n_bias;       /* entries in its row of logit_bias, with distinct tokens */
    int32_t n_stop;       /* the first n_stop of stop_ids end the sequence */
    int32_t n_masked;     /* at least n_stop: ignored EOS tokens come after the others */
    int32_t stop_ids[LKS_MAX_STOP_IDS];
} lks_seq;

typedef struct {
    int32_t token;
    float bias;
} lks_logit_bias;

typedef struct {
    int max_seqs, max_len, max_pages, page_size, n_groups;
    lks_seq *seqs;
    int32_t *tokens;
    int32_t *page_tables;
    lks_logit_bias *logit_bias;
} lks_batch_state;

LKS_ANY_DEVICE int32_t *lks_page_table(const lks_batch_state *state, int seq, int group)
{
    return state->page_tables + ((int64_t)seq * state->n_groups + group) * state->max_pages;
}

typedef struct {
    int32_t row, column, start, count;
} lks_segment;

/* Ragged to padded: table[row][column + j] = ragged[start + j] for j < count. Segments do not
 * overlap. */
typedef struct {
    int n_segments;
    const lks_segment *segments;
    const int32_t *ragged;
    int32_t *table;
    int64_t stride;
} lks_scatter_args;

/* One sequence's part in a step. A sequence runs at most once in a step. */
typedef struct {
    int32_t seq;      /* its index in the state, or -1 for padding */
    int32_t n_tokens; /* at least 1; past the sequence's length they are drafts (speculate.h) */
    int32_t n_logits; /* how many of the last of them need logits */
    int32_t skip;     /* it starts at computed + skip; 0 but for a draft model */
} lks_run;

/* A row of logits, which predicts the token at `position`. If the sequence already has that token
 * it is scored, and otherwise one is sampled. */
typedef struct {
    int32_t seq; /* -1 if its run was dropped */
    int32_t position;
} lks_logit_row;

/* Derives a step's inputs from the state, which it leaves unchanged. Runs of finished sequences
 * and padding are dropped: they keep their rows, with token 0, position 0 and KV slot -1, and have
 * kv_len 0 and no pages. */
typedef struct {
    lks_batch_state state;
    int n_runs;
    const lks_run *runs;

    int32_t *q_start;     /* [n_runs + 1]: prefix sums of n_tokens */
    int32_t *logit_start; /* [n_runs + 1]: prefix sums of n_logits */
    int32_t *kv_len;      /* [n_runs]: computed + skip + n_tokens */
    int32_t *page_start;  /* [n_runs + 1]: prefix sums of the pages that hold kv_len tokens */
    int32_t *tokens, *positions; /* one for each token */

    /* For each cache group. */
    int32_t *pages[LKS_MAX_CACHE_GROUPS];    /* its tables, ragged; up to max_seqs * max_pages */
    int32_t *kv_slots[LKS_MAX_CACHE_GROUPS]; /* one for each token */

    int32_t *gather; /* for each row of logits, its token's row */
    lks_logit_row *logit_rows;
} lks_prepare_args;

typedef struct {
    int32_t token;    /* -1 for a dropped row, and for LKS_FINISH_NONFINITE */
    float logprob;    /* raw or processed, as sample.h defines them */
    int32_t finish;   /* lks_finish: sample sets LKS_FINISH_NONFINITE, and commit the others */
    int32_t rank;     /* 1 + the tokens with a larger logit; 0 if not asked for */
    int32_t accepted; /* 1 if commit kept the token and it is the draft; sample sets 0 */
    int32_t n_top;    /* its entries in lks_sample_args.tops */
} lks_sampled_token;

typedef struct {
    int32_t token;
    float logprob;
} lks_top_token;

/* For each run that was not dropped, goes through its sampled tokens in order. One that is
 * non-finite finishes the sequence so. A sampled token is appended, and the sequence and the
 * sampled token are marked if it is a stop token or, failing that, reaches max_length. The next
 * sampled row counts only if the sequence goes on and the token was the draft at its position.
 * Sampled rows that do not count get token -1 and LKS_RUNNING. A run's first sampled row is at its
 * sequence's length.
 *
 * computed becomes kv_len, or length - 1 if a token was appended, which rolls the other drafts
 * back: their keys and values are stale bytes. */
typedef struct {
    lks_batch_state state;
    int n_runs;
    const lks_run *runs;
    const int32_t *kv_len, *logit_start;
    lks_sampled_token *sampled;
} lks_commit_args;
