/* A model, layer by layer. Plain values without padding, so they may be compared and hashed.
 *
 * Most models have one type of layer, and none has more than a few. So a layer names its type, and
 * whatever follows from a type (a rank's share of it, attention's plan) is worked out once. */
#pragma once

#include <stdint.h>

enum { LKS_MAX_LAYERS = 1024, LKS_MAX_LAYER_TYPES = 4, LKS_NO_ROPE = -1 };

/* A block-sparse mask, as in lks_mask of kernels/attention.h. All zeros for a dense one. */
typedef struct {
    int block, local_blocks, stride;
    int heads_per_offset, offset_step;
} lks_sparsity;

/* A gated delta net: see kernels/recurrent.h. Each key head serves an equal share of the value
 * heads. */
typedef struct {
    int key_heads, value_heads;
    int sigmoid_gate; /* 1 if the output's gate is a sigmoid, and 0 if it is SiLU */
} lks_delta_net;

typedef enum { LKS_ATTENTION, LKS_DELTA_NET } lks_mixer_kind;

/* What mixes a sequence's tokens. The fields of the kind that it is not are zero. */
typedef struct {
    lks_mixer_kind kind;
    lks_delta_net delta;

    /* Causal attention. */
    int heads, kv_heads, head_dim;
    float scale; /* of the scores */
    int window;  /* position p sees only the keys j > p - window; 0 for all */
    lks_sparsity sparsity;
    int rope;   /* which of the config's tables, or LKS_NO_ROPE */
    int v_norm; /* 1 if each head of V has an RMS norm, with no weight */
    int v_is_k; /* 1 if there is no projection for V, which starts as K does */
} lks_mixer;

typedef enum {
    LKS_GELU, /* its tanh form, and no gate */
    LKS_SWIGLU,
    LKS_GEGELU,
    LKS_GELU_MUL, /* tanh GELU of the gate, times up */
} lks_activation;

/* A router gives each token its `top_k` best experts, which are gated FFNs. All zeros for none. */
typedef struct {
    int count, top_k, width;
    int normalise; /* 1 if the softmax is over the chosen experts, and 0 if it is over all */
} lks_experts;

typedef struct {
    int width; /* before padding, of the dense FFN or the shared expert; 0 if there is neither */
    lks_activation activation;
    float limit; /* of LKS_GEGELU; may be infinite */
    lks_experts experts;
} lks_ffn;

/* The kind of norm is a feature of the whole model. */
typedef struct {
    lks_mixer mixer;
    lks_ffn ffn;
    float norm_eps;
} lks_layer_type;

/* What a layer keeps for each token. Layers can share a page table only if these are equal. */
typedef struct {
    int kv_heads, head_dim;
    int window; /* pages that lie wholly behind it are freed; 0 for none */
    int fp8;    /* 1 if it is codes and scales, as kernels/kv_cache.h has them */
} lks_cache_spec;

/* What a model's recurrent layers keep for each sequence, in place of keys and values. They are all
 * of one shape, and in no cache group. */
typedef struct {
    int layers; /* 0 if the model has none */
    lks_delta_net delta;
} lks_state_spec;

typedef struct {
    uint8_t type, cache_group;
    uint16_t cache_layer; /* its place in each page of its group, or among a state's layers */
    uint16_t cache_part;  /* Layers with few keys and values share a place, side by side. */
} lks_layer;

/* What one layer's attention must do, leaving out what its mask hides. Under a block-sparse mask
 * these are averages over the positions in a block. */
typedef struct {
    double keys;  /* that one KV head reads */
    double pairs; /* of a query and a key, for one query head */
} lks_attention_work;

/* For the queries at the positions [first, end) of one sequence. */
lks_attention_work lks_count_attention(const lks_mixer *mixer, int64_t first, int64_t end);

/* The share of a layer's experts that so many tokens choose, if their routes are spread evenly. */
double lks_touched_share(const lks_experts *experts, int tokens);

/* `head` counts over all ranks. */
float lks_alibi_slope(int head, int heads);
