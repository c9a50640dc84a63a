/* The forward pass, from the runs of a step to its committed tokens, as a list of operations.
 *
 *     prepare, an attention plan for each mask, embed, reduce, any add_norm of the embedding
 *     each layer:  add_norm, linear (QKV), rope_append, attention, leaves, reduce,
 *                  add_norm, linear (activated), leaves, reduce
 *     add_norm, of the rows that need logits
 *     each block of those rows:  linear (head), share logits, reject, sample, gather sampled tokens
 *     commit, or for a draft model, propose
 *
 * The list is built once, from the config's features. It leaves out what this rank has no part in.
 * An operation holds all of its kernel's arguments but those that follow from the step's shape. */
#pragma once

#include "base/mem.h"
#include "comm/collective.h"
#include "worker/model/kv_pool.h"
#include "worker/model/profile.h"
#include "worker/model/weights.h"
#include "worker/model/workspace.h"

typedef enum {
    LKS_OP_PREPARE,
    LKS_OP_ATTENTION_PLAN,
    LKS_OP_EMBED,
    LKS_OP_LINEAR,
    LKS_OP_ROPE,
    LKS_OP_ATTENTION,
    LKS_OP_LEAVES,
    LKS_OP_REDUCE, /* of what the embed or leaves before it left, for the add_norm after it */
    LKS_OP_ADD_NORM,
    LKS_OP_SHARE_LOGITS, /* gives each rank whole rows: its share of the block */
    LKS_OP_REJECT,       /* chooses the tokens of rounds under rejection, for sample to report */
    LKS_OP_SAMPLE,
    LKS_OP_GATHER_PICKS,
    LKS_OP_COMMIT,
    LKS_OP_PROPOSE,
} lks_op_kind;

/* The rows that an operation works on. It is skipped in a step that has none. */
typedef enum {
    LKS_TOKEN_ROWS,
    LKS_LOGIT_ROWS,
    LKS_BLOCK_ROWS, /* up to LKS_HEAD_ROWS of the rows of logits */
} lks_op_rows;

typedef struct {
    lks_op_kind kind;
    const char *name; /* static; profiles add up the operations of one name */
    lks_op_rows rows;
    int block; /* of LKS_BLOCK_ROWS */
    int layer; /* whose KV cache it uses */
    union {
        lks_embed_args embed;
        lks_gemm_args gemm;
        lks_rope_args rope;
        lks_attention_batch plan;
        lks_attention_args attention;
        lks_row_parallel_gemm_args leaves;
        lks_add_norm_args add_norm; /* without parts, it takes those of the last reduce */
        const uint32_t *unused;     /* of LKS_OP_REJECT and LKS_OP_SAMPLE */
    };
} lks_op;

/* Borrows the setup, the weights and the workspace. */
typedef struct {
    lks_device *dev;
    const lks_setup *setup;
    const lks_workspace *space;
    LKS_VEC(lks_op) ops;
} lks_forward;

void lks_forward_build(lks_device *dev, const lks_setup *setup, const lks_weights *weights,
                       const lks_workspace *space, lks_forward *out);

/* Accepts the zero value. */
void lks_forward_free(lks_forward *forward);

/* Tunes each distinct GEMM for the most rows that it will see. */
void lks_forward_tune(const lks_forward *forward);

typedef struct {
    const lks_run *runs; /* on the device */
    lks_shape shape;     /* of those; there is at least one */
    lks_drafting drafting;
    int draft; /* which of a round's drafts a draft model's pass draws */
    const lks_kv_pool *cache;
    lks_collective *group;      /* NULL skips the collectives, for one rank or for timing alone */
    lks_profile *profile;       /* or NULL */
    lks_attention_work context; /* for the profile */
} lks_pass;

/* Queues the pass. What it queues depends on `pass` alone, so a graph can record it. */
void lks_forward_run(const lks_forward *forward, const lks_pass *pass);
