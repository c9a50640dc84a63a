/* Turns rows of logits into tokens and log-probabilities.
 *
 * With z the raw logits of the tokens below `vocab`, a sampled row goes through these in order:
 *   1. the suppressed tokens and those outside its sequence's mask become -inf, and below
 *      min_length so do the masked stop tokens
 *   2. z += logit_bias
 *   3. for a token in the prompt or output: z = z > 0 ? z / repetition : z * repetition
 *   4. with c its count in the output, if c > 0: z -= frequency * c, then z -= presence
 *   5. greedy: the largest z wins, and ties go to the lowest id. Otherwise y = z / temperature
 *   6. min_p drops the tokens with y - max(y) < log(min_p)
 *   7. top_k drops those below the k-th largest y; ties stay
 *   8. top_p keeps a token if the mass of the tokens before it, in order of falling y and then
 *      rising id, is below top_p of the mass that step 7 left. The first always stays.
 *      A token's mass is the integer floor(exp(y - max(y)) * 2^40), so sums have no order
 *   9. of the tokens left, the largest y + lks_gumbel(its bits) wins; ties go to the lowest id
 *
 * Token v's bits are word v % 4 of lks_noise(seed, choice, position, v / 4, purpose).
 * Steps 1, 3 and 4 go by the tokens before the row's position, drafts included.
 *
 * A raw log-probability is (z - max(z)) - log(sum), before step 1. The exponentials are summed by
 * fixed groups of tokens, whose size is the back end's and divides LKS_VOCAB_BLOCK.
 *
 * With lks_seq.processed, a row of the output reports the distribution that it draws from instead:
 * (y - max(y)) - log(2^-40 * the mass of the tokens left) for those tokens, and -inf for the
 * others. A greedy row has y = z after step 4, and drops nothing. The rank and the best tokens go
 * by y as it was before step 6. That holds for a scored row too, which so gets the bits that
 * sampling its token gave. A row of the prompt is raw. So is one that no step changes, since the
 * two formulas round differently.
 *
 * A row is LKS_FINISH_NONFINITE, scored or sampled, if its raw logits hold a NaN or +inf or nothing
 * but -inf. So is a sampled or processed row whose max(y) is not finite.
 *
 * The result never depends on the other rows, or on how the row is cut into shards. */
#pragma once

#include <stddef.h>

#include "kernels/batch.h"

/* For each sequence, the set of tokens that it may sample, or none. Zero is no masks at all. */
typedef struct {
    const int32_t *of_seq; /* [max_seqs]: the index of its set, or -1 */
    const uint32_t *sets;  /* like those of lks_sample_args, `stride` words apart */
    int64_t stride;
} lks_token_masks;

LKS_ANY_DEVICE const uint32_t *lks_mask_of(const lks_token_masks *masks, int seq)
{
    const int32_t index = masks->of_seq ? masks->of_seq[seq] : -1;

    return index >= 0 ? masks->sets + index * masks->stride : NULL;
}

/* Token v of row r is at logits[v / shard_tokens * shard_stride + r * shard_tokens
 *                               + v % shard_tokens].
 * Entries at and past `vocab` may hold anything. */
typedef struct {
    lks_batch_state state;
    int rows, vocab;
    int shard_tokens; /* a multiple of LKS_VOCAB_BLOCK */
    int64_t shard_stride;
    const float *logits;
    const lks_logit_row *logit_rows; /* [rows] */
    void *workspace;
    lks_sampled_token *sampled; /* [rows] */

    /* A row's alternatives: the best tokens, with ties by rising id, or those that it lists. */
    int max_top;           /* more are left out; up to LKS_MAX_TOP_LOGPROBS */
    const int32_t *listed; /* [max_seqs][max_top] */
    lks_top_token *tops;   /* [rows][max_top] */

    /* Sets of tokens, or NULL. Token v is bit v % 32 of word v / 32, and a set covers whole blocks
     * of LKS_VOCAB_BLOCK tokens. */
    const uint32_t *unused;           /* their raw logits are taken as -inf */
    const uint32_t *suppressed;       /* never sampled, though they have raw log-probabilities */
    const uint32_t *suppressed_first; /* the same, but only as the first token after the prompt */
    lks_token_masks masks;

    /* For rejection sampling; all may be zero. */
    uint32_t purpose; /* of the noise */
    /* Row r's distribution after step 8 goes to probs[r * probs_stride + v]: a token's mass over
     * that of all that are left. A greedy row has 1 at step 5's winner. A row that is dropped,
     * scored or non-finite has 1 at token 0. */
    float *probs;
    int64_t probs_stride;
    /* A sampled row r < n_given with given[r] >= 0 reports that token in place of the winner. */
    const int32_t *given;
    int n_given;
} lks_sample_args;

LKS_ANY_DEVICE bool lks_is_greedy(const lks_seq *seq)
{
    return seq->params.temperature < 1e-5f;
}

LKS_ANY_DEVICE bool lks_uses_top_k(const lks_seq *seq, int vocab)
{
    return seq->params.top_k > 0 && seq->params.top_k < vocab;
}

/* Whether steps 6 to 8 apply. */
LKS_ANY_DEVICE bool lks_truncates(const lks_seq *seq, int vocab)
{
    return !lks_is_greedy(seq) &&
           (lks_uses_top_k(seq, vocab) || seq->params.top_p < 1 || seq->params.min_p > 0);
}

/* Whether the sequence's stop tokens, bias or penalties act on a row. */
LKS_ANY_DEVICE bool lks_adjusts(const lks_seq *seq, int position)
{
    return lks_sampler_penalises(&seq->params) || seq->n_bias > 0 || position < seq->min_length;
}

LKS_ANY_DEVICE bool lks_is_in_prompt(const lks_seq *seq, int position)
{
    return position < seq->prompt_length && position < seq->length;
}

/* These three are for a row that is not dropped. */

LKS_ANY_DEVICE bool lks_is_processed(const lks_sample_args *a, lks_logit_row row)
{
    const lks_seq *seq = &a->state.seqs[row.seq];

    return seq->processed && !lks_is_in_prompt(seq, row.position) &&
           (a->suppressed || (a->suppressed_first && row.position == seq->prompt_length) ||
            lks_mask_of(&a->masks, row.seq) || lks_adjusts(seq, row.position) ||
            lks_truncates(seq, a->vocab) || !(lks_is_greedy(seq) || seq->params.temperature == 1));
}

/* How many alternatives it reports, or -1 if not even a rank. */
LKS_ANY_DEVICE int lks_tops_wanted(const lks_sample_args *a, lks_logit_row row)
{
    const lks_seq *seq = &a->state.seqs[row.seq];
    const int wanted = lks_is_in_prompt(seq, row.position) ? seq->n_prompt_top : seq->n_top;

    return LKS_MIN(wanted, LKS_MIN(a->max_top, a->vocab));
}

/* Those alternatives, or NULL for the best tokens. */
LKS_ANY_DEVICE const int32_t *lks_listed_tops(const lks_sample_args *a, lks_logit_row row)
{
    const lks_seq *seq = &a->state.seqs[row.seq];

    return a->listed && seq->listed && !lks_is_in_prompt(seq, row.position)
               ? a->listed + (int64_t)row.seq * a->max_top
               : NULL;
}
