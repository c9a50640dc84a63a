#include "model/layer.h"

#include <math.h>

#include "base/macros.h"

static double triangle(int64_t n)
{
    return n > 0 ? (double)n * (double)(n + 1) / 2 : 0;
}

/* Of the keys behind the window or the local blocks, the part that `heads` query heads see. */
static double far_share(const lks_sparsity *s, int heads)
{
    if (!s->block)
        return 0;

    const int offsets = s->offset_step ? LKS_CEIL_DIV(heads, s->heads_per_offset) : 1;
    return fmin(1, (double)offsets / s->stride);
}

lks_attention_work lks_count_attention(const lks_mixer *mixer, int64_t first, int64_t end)
{
    if (mixer->kind != LKS_ATTENTION)
        return (lks_attention_work){0};

    const lks_sparsity *s = &mixer->sparsity;
    /* A query is halfway through its own block, on average. */
    const int near = s->block ? s->local_blocks * s->block - s->block / 2 : mixer->window;
    lks_attention_work work = {(double)end, triangle(end) - triangle(first)};

    if (near) {
        const double far_keys = (double)LKS_MAX(0, first + 1 - near);
        const double far_pairs = triangle(end - near) - triangle(first - near);

        work.keys -= far_keys * (1 - far_share(s, mixer->heads / mixer->kv_heads));
        work.pairs -= far_pairs * (1 - far_share(s, 1));
    }
    return work;
}

double lks_touched_share(const lks_experts *experts, int tokens)
{
    return 1 - pow(1 - (double)experts->top_k / experts->count, tokens);
}

/* With n the largest power of two up to `heads`, the first n slopes fall from 2^(-8/n) to 2^-8, and
 * the others lie halfway between them. */
float lks_alibi_slope(int head, int heads)
{
    int n = 1;

    while (2 * n <= heads)
        n *= 2;
    return (float)exp2(-8 * (head < n ? head + 1.0 : head - n + 0.5) / n);
}
