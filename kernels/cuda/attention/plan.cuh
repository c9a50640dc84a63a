/* What the kernels that plan attention share. A plan decides who computes a span, never how. */
#pragma once

#include "kernels/cuda/attention/attention.cuh"

namespace lks
{

struct PlanArgs {
    lks_attention_batch batch;
    Attention a;

    /* Empty if it is skipped. */
    __device__ Sequence sequence(int b) const
    {
        if (b >= batch.n_seqs || batch.kv_len[b] == 0)
            return {};
        return {batch.q_start[b], batch.q_start[b + 1] - batch.q_start[b], batch.kv_len[b],
                batch.page_start[b]};
    }
};

/* Whether the batch is large enough to be worth a prefix pass in every layer. */
bool may_share_prefixes(const Device &d, const lks_attention_batch &batch);

/* In this order. */
void plan_shared_prefixes(Device &d, const PlanArgs &args);
void plan_tiles(Device &d, const PlanArgs &args);

} // namespace lks
