/* The batch's state and every buffer of a step, at fixed addresses in one block of device memory.
 *
 * Two regions serve several buffers in turn, since those are never live together:
 *
 *                 embedding    attention        FFN                       head
 *     inner       embedded     qkv, attended    activated, or experts
 *     wide        partials     partials         scratch, then partials    logits
 *
 * A delta net uses them as attention does, and its kernel has `scratch` before the partials. */
#pragma once

#include "worker/model/setup.h"

typedef struct {
    char *memory;
    size_t bytes;

    /* The state starts the block, so that one scatter over `memory` reaches all of it. */
    lks_prepare_args step;      /* but for n_runs and runs */
    int32_t *inbox;             /* lks_upload_words */
    int32_t *masks;             /* lks_masks_words; the target's only */
    lks_sampled_token *sampled; /* with room for a last block that is padded to whole shares */
    int32_t *listed_tops;       /* these two are the target's only: see lks_sample_args */
    lks_top_token *tops;

    void *attention_plans[LKS_MAX_LAYER_TYPES];
    void *sampler;

    float *residual;
    float *gathered_residual; /* [max_seqs][hidden]: its rows that need logits, in the last layer */
    void *normed;
    void *fp8_input;                   /* of one product at a time */
    void *expert_input, *router_input; /* `normed`, unless they have norms of their own */
    void *dense_output; /* the normed result of a dense FFN that runs beside experts */
    void *embedded;     /* the output of LKS_EMBEDDING_NORM */
    void *qkv, *attended, *activated; /* the first two serve a delta net too */
    void *kept_inputs; /* [recurrent layer][round][1 + drafts], of a delta net's rows from q on */
    void *experts;     /* their kernel's workspace */
    void *partials, *scratch;
    float *logits; /* [LKS_HEAD_ROWS][shard_tokens] */

    int32_t *routes;      /* [layers][rows][top_k], with lks_route_stride between the layers */
    float *route_weights; /* [rows][top_k], of one layer */

    /* Only other ranks write these two. */
    void *received_partials;
    float *received_logits; /* [ranks][this rank's share of a block's rows][shard_tokens] */

    int32_t *drafts; /* [rounds][drafts] */

    /* With recurrent layers: see kernels/state.h. A draft model shares all but the last. */
    int32_t *state_tables;          /* [max_seqs][LKS_STATE_TABLES_PER_SEQ][state_pages] */
    int32_t *state_saves;           /* [max_seqs][LKS_MAX_STATE_SAVES] */
    int32_t *state_from, *state_to; /* [lks_most_copied_pages] */
    lks_state_run *state_runs;      /* [max_seqs] */

    /* For rejection sampling. The last two are for this rank's share of a block's rows. */
    float *draft_probs; /* [rounds][drafts][vocab]; NULL without a draft model */
    float *target_probs;
    int32_t *chosen;
} lks_workspace;

/* Lays the buffers out in `memory`, which stays the caller's. With NULL, it only finds the size. */
lks_workspace lks_workspace_layout(lks_device *dev, const lks_setup *setup, void *memory);

/* A draft model's layout leaves out what it has in common with the target. This fills that in. */
void lks_workspace_share(lks_workspace *draft, const lks_workspace *target);

/* In a pass of so many rows. Each layer's routes start at a multiple of 16 bytes. */
static inline size_t lks_route_stride(const lks_setup *setup, int rows)
{
    return LKS_ROUND_UP((size_t)rows * lks_experts_of(&setup->config).top_k, 4);
}

/* The size of the inbox, and of a staging buffer for it. */
size_t lks_upload_words(const lks_setup *setup);

/* Of recurrent states, in one step. */
static inline size_t lks_most_copied_pages(const lks_setup *setup)
{
    return 2 * (size_t)setup->max_seqs * setup->state_pages;
}

/* In one step. */
static inline size_t lks_most_masks(const lks_setup *setup)
{
    return (size_t)LKS_MIN(setup->max_seqs, lks_max_step_tokens(setup));
}

/* The size of `masks`, and of a staging buffer for them. */
size_t lks_masks_words(const lks_setup *setup);

/* Those, as the sampler takes them. */
lks_token_masks lks_workspace_masks(const lks_setup *setup, const lks_workspace *space);
