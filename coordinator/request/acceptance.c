#include "coordinator/request/acceptance.h"

#include <inttypes.h>

void lks_acceptance_add(lks_acceptance *counts, int32_t n_drafts, int32_t n_accepted,
                        int32_t n_tokens)
{
    if (n_drafts == 0)
        return;
    counts->rounds++;
    counts->drafted += (uint64_t)n_drafts;
    counts->accepted += (uint64_t)n_accepted;
    counts->emitted += (uint64_t)n_tokens;
    for (int32_t i = 0; i < n_drafts; i++) {
        counts->drafted_at[i]++;
        counts->accepted_at[i] += i < n_accepted;
    }
}

static double ratio(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}

double lks_acceptance_rate(const lks_acceptance *counts)
{
    return ratio(counts->accepted, counts->drafted);
}

double lks_acceptance_length(const lks_acceptance *counts)
{
    return ratio(counts->emitted, counts->rounds);
}

int lks_acceptance_positions(const lks_acceptance *counts)
{
    int n = 0;

    while (n < LKS_MAX_DRAFTS && counts->drafted_at[n] > 0)
        n++;
    return n;
}

void lks_acceptance_describe(const lks_acceptance *c, lks_buf *out)
{
    lks_buf_printf(out,
                   "%" PRIu64 " rounds: %" PRIu64 " tokens drafted, %" PRIu64 " accepted (%.0f%%), "
                   "%" PRIu64 " emitted (%.2f a round)",
                   c->rounds, c->drafted, c->accepted, 100 * lks_acceptance_rate(c), c->emitted,
                   lks_acceptance_length(c));
    for (int i = 0; i < lks_acceptance_positions(c); i++)
        lks_buf_printf(out, "%s %.0f%%", i ? "" : "; accepted by position:",
                       100 * ratio(c->accepted_at[i], c->drafted_at[i]));
}
