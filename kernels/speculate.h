/* The kernels of speculative decoding.
 *
 * A round of k drafts starts from a sequence of L tokens. A proposer writes its guesses at
 * positions L to L + k - 1 of the sequence's row of `tokens`, and leaves `length` as it is. The
 * target then computes k more tokens than it would have, with k + 1 rows of logits, and commit
 * (batch.h) keeps the sampled tokens up to the first that differs from its draft.
 *
 * The caller sees to it that L + k <= max_len, and that the sequence has pages for as many. */
#pragma once

#include "kernels/batch.h"

enum {
    LKS_LONGEST_NGRAM = 8,
    LKS_MAX_REJECTION_DRAFTS = 256, /* the library allows more than LKS_MAX_DRAFTS */
};

/* Makes drafts of a draft model's sampled tokens. Row r's token goes to its position in its
 * sequence, and to drafts[r * stride]. A row without a token proposes token 0; a dropped one only
 * fills `drafts`. */
typedef struct {
    lks_batch_state state;
    int rows, vocab;
    const lks_logit_row *logit_rows;
    const lks_sampled_token *sampled;
    int spoil; /* if not 0, a position that it divides gets (token + 1) % vocab: a wrong draft */
    int32_t *drafts;
    int stride;
} lks_propose_args;

/* Drafts by looking back. Of the earlier ends e, 0 < e < L, it takes the one where the most tokens
 * before e equal the sequence's last, counting up to LKS_LONGEST_NGRAM; ties go to the latest, so
 * that with no match e = L - 1 (0 if L is 1). Draft j is tokens[e + j], which may itself be a
 * draft.
 *
 * Run b's drafts also go to drafts[b * k + j]. Those of a dropped run are 0, and go only there. */
typedef struct {
    lks_batch_state state;
    int n_runs, k;
    const lks_run *runs;
    int32_t *drafts;
} lks_ngram_args;

/* Chain rejection sampling (Leviathan, Kalman and Matias, 2023; Chen and others, 2023). For each
 * round, with drafts x, their distributions D and the target's P:
 *
 *     n        = the first i < k where u[i] * D[i][x[i]] < P[i][x[i]] fails, or k
 *     w        = max(P[n] - D[n], 0) if n < k and that has any mass, else P[n]
 *     out[i]   = x[i] for i < n, and -1 for i > n
 *     out[n]   = the smallest v where w[0] + ... + w[v] > u[k] * sum(w)
 *
 * A token's mass is the integer floor(min(w, 1) * 2^40), or 0 for a NaN, so sums have no order. The
 * threshold is the integer floor(u[k] * sum(w)), worked out in double and kept from 0 to below the
 * sum. If even P[n] has no mass, out[n] is 0. A draft outside the vocabulary fails.
 *
 * Without `uniforms`, they come from lks_noise(seed, choice, position, 0, purpose): u[i] is
 * lks_uniform of word 0, for LKS_NOISE_ACCEPT at row i's position, and u[k] is lks_fine_uniform,
 * for LKS_NOISE_RECOVER at row n's. A dropped round then gets -1 throughout, and 0 accepted. */
typedef struct {
    int rounds, k, vocab;
    const int32_t *drafts;     /* [rounds][k] */
    const float *draft_probs;  /* [rounds][k][vocab], or NULL: each draft has probability 1 */
    const float *target_probs; /* [rounds][k + 1][vocab] */
    const float *uniforms;     /* [rounds][k + 1], in [0, 1); or NULL, with these two: */
    const lks_seq *seqs;
    const lks_logit_row *logit_rows; /* [rounds][k + 1] */
    int32_t *out;                    /* [rounds][k + 1] */
    int32_t *accepted;               /* n, [rounds]; or NULL */
} lks_rejection_args;
