/* The kernels of kernels/speculate.h. One thread takes a sequence. */
#include <assert.h>

#include "kernels/cpu/cpu.h"
#include "kernels/speculate_rules.h"

void lks_cpu_propose(lks_device *dev, const lks_propose_args *a)
{
    (void)dev;
    for (int64_t r = 0; r < a->rows; r++) {
        assert(a->logit_rows[r].position < a->state.max_len);
        lks_propose_row(a, r);
    }
}

static int best_end(const int32_t *tokens, int length)
{
    int best = length - 1, longest = 0;

    for (int end = length - 1; end > longest && longest < LKS_LONGEST_NGRAM; end--) {
        const int most = LKS_MIN(end, LKS_LONGEST_NGRAM);
        int n = 0;

        while (n < most && tokens[end - 1 - n] == tokens[length - 1 - n])
            n++;
        if (n > longest) {
            longest = n;
            best = end;
        }
    }
    return best;
}

static void look_back(const lks_ngram_args *a, int64_t seq, int32_t *drafts)
{
    int32_t *tokens = a->state.tokens + seq * a->state.max_len;
    const int length = a->state.seqs[seq].length, end = best_end(tokens, length);

    assert(length + a->k <= a->state.max_len);
    for (int j = 0; j < a->k; j++)
        drafts[j] = tokens[length + j] = tokens[end + j];
}

void lks_cpu_ngram(lks_device *dev, const lks_ngram_args *a)
{
    (void)dev;
    for (int64_t b = 0; b < a->n_runs; b++) {
        const int seq = a->runs[b].seq;

        for (int j = 0; j < a->k; j++)
            a->drafts[b * a->k + j] = 0;
        if (seq >= 0 && a->state.seqs[seq].finish == LKS_RUNNING)
            look_back(a, seq, a->drafts + b * a->k);
    }
}

static uint64_t mass_at(const lks_residual *w, int v)
{
    return lks_residual_mass(w, v, w->p[v], w->d ? w->d[v] : 0);
}

static uint64_t total_mass(const lks_residual *w, int vocab)
{
    uint64_t total = 0;

    for (int v = 0; v < vocab; v++)
        total += mass_at(w, v);
    return total;
}

static int32_t draw_last(const lks_rejection_args *a, int64_t round, int n)
{
    lks_residual w = lks_rejection_residual(a, round, n, true);
    uint64_t total = total_mass(&w, a->vocab);

    if (total == 0) {
        w = lks_rejection_residual(a, round, n, false);
        total = total_mass(&w, a->vocab);
    }
    if (total == 0)
        return 0;

    const uint64_t threshold = lks_rejection_threshold(a, round, n, total);
    int32_t v = 0;
    for (uint64_t sum = mass_at(&w, 0); sum <= threshold;)
        sum += mass_at(&w, ++v);
    return v;
}

static void reject_drafts(const void *context, int64_t first, int64_t end, void *scratch)
{
    const lks_rejection_args *a = context;

    (void)scratch;
    for (int64_t round = first; round < end; round++) {
        int32_t *out = a->out + lks_rejection_row(a, round, 0);
        int n = 0;

        for (int i = 0; i <= a->k; i++)
            out[i] = -1;
        if (!lks_rejection_dropped(a, round)) {
            for (; n < a->k && lks_rejection_passes(a, round, n); n++)
                out[n] = a->drafts[round * a->k + n];
            out[n] = draw_last(a, round, n);
        }
        if (a->accepted)
            a->accepted[round] = n;
    }
}

void lks_cpu_rejection_sample(lks_device *dev, const lks_rejection_args *a)
{
    lks_cpu_run(lks_cpu_of(dev), &(lks_cpu_job){.run = reject_drafts,
                                                .context = a,
                                                .items = a->rounds,
                                                .work = (int64_t)a->rounds * a->vocab});
}
