/* The parts of speculate.h's kernels that both back ends share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "kernels/noise.h"
#include "kernels/speculate.h"

LKS_ANY_DEVICE void lks_propose_row(const lks_propose_args *a, int64_t r)
{
    const lks_logit_row row = a->logit_rows[r];
    int32_t token = a->sampled[r].token < 0 ? 0 : a->sampled[r].token;

    if (row.seq >= 0) {
        if (a->spoil && row.position % a->spoil == 0)
            token = (token + 1) % a->vocab;
        a->state.tokens[(int64_t)row.seq * a->state.max_len + row.position] = token;
    }
    a->drafts[r * a->stride] = token;
}

/* Row i of a round, in all that has k + 1 rows for each. */
LKS_ANY_DEVICE int64_t lks_rejection_row(const lks_rejection_args *a, int64_t round, int i)
{
    return round * (a->k + 1) + i;
}

LKS_ANY_DEVICE bool lks_rejection_dropped(const lks_rejection_args *a, int64_t round)
{
    return !a->uniforms && a->logit_rows[lks_rejection_row(a, round, 0)].seq < 0;
}

LKS_ANY_DEVICE lks_bits lks_rejection_noise(const lks_rejection_args *a, int64_t round, int i,
                                            uint32_t purpose)
{
    const lks_logit_row row = a->logit_rows[lks_rejection_row(a, round, i)];
    const lks_seq *seq = &a->seqs[row.seq];

    return lks_noise(seq->seed_low, seq->seed_high, seq->choice, (uint32_t)row.position, 0,
                     purpose);
}

LKS_ANY_DEVICE bool lks_rejection_passes(const lks_rejection_args *a, int64_t round, int i)
{
    const int64_t row = lks_rejection_row(a, round, i), draft = round * a->k + i;
    const int32_t x = a->drafts[draft];
    const float u = a->uniforms
                        ? a->uniforms[row]
                        : lks_uniform(lks_rejection_noise(a, round, i, LKS_NOISE_ACCEPT).word[0]);

    if (x < 0 || x >= a->vocab)
        return false;
    return u * (a->draft_probs ? a->draft_probs[draft * a->vocab + x] : 1.0f) <
           a->target_probs[row * a->vocab + x];
}

/* What a round's last token is drawn from: p less d. Without d, p less 1 at the token `draft`. */
typedef struct {
    const float *p, *d;
    int32_t draft; /* or -1 */
} lks_residual;

/* P[n], or with `less_draft` what is left of it after `n` drafts were accepted. */
LKS_ANY_DEVICE lks_residual lks_rejection_residual(const lks_rejection_args *a, int64_t round,
                                                   int n, bool less_draft)
{
    const int64_t draft = round * a->k + n;
    lks_residual w = {a->target_probs + lks_rejection_row(a, round, n) * a->vocab, NULL, -1};

    if (less_draft && n < a->k && a->draft_probs)
        w.d = a->draft_probs + draft * a->vocab;
    else if (less_draft && n < a->k)
        w.draft = a->drafts[draft];
    return w;
}

/* `p` and `d` are the token's entries; `d` is 0 if there is no such row. */
LKS_ANY_DEVICE uint64_t lks_residual_mass(const lks_residual *w, int token, float p, float d)
{
    const float left = p - (token == w->draft ? 1.0f : d);

#ifdef __CUDA_ARCH__
    return __float2ull_rz(__saturatef(left) * 0x1p40f);
#else
    return left > 0 ? (uint64_t)(int64_t)((left < 1 ? left : 1) * 0x1p40f) : 0;
#endif
}

/* Below `total`, which is not 0, whatever the uniform. `n` drafts were accepted. */
LKS_ANY_DEVICE uint64_t lks_rejection_threshold(const lks_rejection_args *a, int64_t round, int n,
                                                uint64_t total)
{
    const double u = a->uniforms
                         ? (double)a->uniforms[lks_rejection_row(a, round, a->k)]
                         : lks_fine_uniform(lks_rejection_noise(a, round, n, LKS_NOISE_RECOVER));
    const uint64_t threshold = (uint64_t)(fmin(fmax(u, 0.0), 1.0) * (double)total);

    return threshold < total ? threshold : total - 1;
}
