/* What one rank is asked to run, checked against every limit. A plain value, fixed at start-up. */
#pragma once

#include "kernels/kernels.h"
#include "model/shard.h"
#include "proto/step.pb-c.h"

enum {
    LKS_HEAD_ROWS = 256,     /* logits are made and sampled in blocks of this many rows */
    LKS_FEWEST_SHARERS = 16, /* fewer runs gain nothing from reading a prefix once */
    LKS_ALIGNMENT = 256,     /* of every array on the device */
};

typedef struct {
    lks_config config;
    lks_shard shard;
    lks_dtype dtype;
    lks_inputs inputs;
    int vocab;        /* tokens that can be sampled */
    int scored_vocab; /* those, and the padding after them, which raw scores cover too */
    int max_top;      /* alternatives in one row; none for a draft model */
    int max_seqs;
    int max_len;   /* the context, and a round's drafts past it */
    int max_rows;  /* tokens in a step, drafts included */
    int max_pages; /* in one page table */
    int page_size;
    int page_tables; /* of one sequence: the target's cache groups */
    int state_pages; /* that a recurrent state takes, in both models and on all ranks; or 0 */
    bool shares_prefixes[LKS_MAX_LAYER_TYPES]; /* see lks_attention_limits */

    int max_drafts; /* in a round */
    int max_rounds; /* in a step */
    bool rejection; /* steps may ask for it */
    bool has_draft_model;
    bool is_draft_model;
} lks_setup;

/* Of the target, without drafts. */
static inline int lks_max_step_tokens(const lks_setup *setup)
{
    return setup->max_rows - setup->max_rounds * setup->max_drafts;
}

/* Takes the model's config and plans the shard of `rank`. */
lks_status lks_setup_read(const Lks__Wire__Setup *wire, int rank, int ranks, lks_setup *out,
                          lks_error *err);

/* The same for the draft model, which every rank holds whole. It may raise target->state_pages. */
lks_status lks_setup_read_draft(const Lks__Wire__Setup *wire, lks_setup *target, lks_setup *out,
                                lks_error *err);

/* Sets what follows from the context, which is in tokens and leaves out a round's drafts. */
void lks_setup_set_context(lks_setup *setup, int context);

/* Sets what follows from the number of sequence slots. */
void lks_setup_set_seqs(lks_setup *setup, int max_seqs);

/* Makes it the setup of another rank, with the same model and limits. */
void lks_setup_set_rank(lks_setup *setup, int rank, int ranks);

static inline const lks_layer_shard *lks_setup_layer_shard(const lks_setup *setup, int layer)
{
    return &setup->shard.types[setup->config.layer[layer].type];
}

/* Whether some product may have an FP8 input. */
static inline bool lks_setup_rounds_inputs(const lks_setup *setup)
{
    return setup->inputs && lks_has_fp8_weights(&setup->config.quantization);
}

/* The keys and values of one page in one cache layer. */
uint64_t lks_setup_layer_page_bytes(const lks_setup *setup);

/* One recurrent layer's part of a state on this rank: whole LKS_STATE_TILEs. */
uint64_t lks_setup_layer_state_bytes(const lks_setup *setup);

/* The bytes of a state that a page has in each cache layer (kernels/state.h), or 0 without one. */
uint64_t lks_setup_state_block(const lks_setup *setup);

/* For the layers of one type. */
lks_attention_limits lks_setup_attention_limits(const lks_setup *setup, int type);

/* The shapes of their experts, for the most rows. Its matrices are dense, and have no data. */
lks_experts_args lks_setup_experts(const lks_setup *setup, int type);

/* The size of a step. The host needs no more than this to queue the forward pass. */
typedef struct {
    int runs, rows, logit_rows;
    int longest_run;
} lks_shape;

/* A step's speculation: see Step in proto/step.proto. Zero is none. */
typedef struct {
    int rounds, drafts;
    bool rejection;
    int spoil;
    lks_shape first_pass; /* of the draft model; no runs if it does not run */
    bool follows;         /* see Step.draft_follows; the first pass then has the rounds alone */
} lks_drafting;

/* Of a first pass after a round: that round's last draft, and the next token. */
enum { LKS_STEADY_DRAFT_TOKENS = 2 };

static inline int lks_draft_passes(const lks_drafting *drafting)
{
    return drafting->first_pass.runs ? LKS_MAX(drafting->drafts, 1) : 0;
}

/* The cache group of a step's i-th change to a page table. */
static inline uint32_t lks_page_group(const Lks__Wire__Step *step, size_t i)
{
    return step->n_page_groups ? step->page_groups[i] : 0;
}

/* Of a step that has been checked. */
lks_drafting lks_drafting_of(const Lks__Wire__Step *step);

static inline double lks_gib(uint64_t bytes)
{
    return (double)bytes / (1 << 30);
}
