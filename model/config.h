/* What a checkpoint's config.json and generation_config.json say, in one form for every
 * architecture. A plain value: it owns nothing and may be copied, even to another process, so it
 * must gain no pointers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/bounds.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/sampler_params.h"
#include "model/layer.h"
#include "model/quant/scheme.h"

enum {
    LKS_MAX_EOS_IDS = LKS_MAX_STOP_IDS / 2,
    LKS_MAX_UNUSED_IDS = 512,
    LKS_MAX_SUPPRESSED_IDS = 4096,
    LKS_MAX_ROPES = 2,
    LKS_MAX_ROPE_PAIRS = 256,
};

/* Code branches on these, never on an architecture's name. */
typedef enum {
    LKS_LAYER_NORM = 1 << 0,        /* norms subtract the mean and add a bias; else RMS */
    LKS_GATED_FFN = 1 << 1,         /* SwiGLU; else GELU in its tanh form */
    LKS_ROTARY = 1 << 2,            /* see lks_rope */
    LKS_LEARNED_POSITIONS = 1 << 3, /* no sequence can be longer than max_positions */
    LKS_QKV_BIAS = 1 << 4,
    LKS_ATTN_OUT_BIAS = 1 << 5,
    LKS_FFN_BIAS = 1 << 6,
    LKS_TIED_HEAD = 1 << 7,      /* the embedding is also the head */
    LKS_QK_NORM = 1 << 8,        /* an RMS norm of each head of q and k, before RoPE */
    LKS_PARTIAL_ROTARY = 1 << 9, /* partial_rotary_factor may be below 1 */
    LKS_ALIBI = 1 << 10,
    LKS_EMBEDDING_NORM = 1 << 11, /* a norm between the embedding and the first layer */
    LKS_GATED_GELU = 1 << 12,     /* the gated FFN's activation, in place of SwiGLU */
    LKS_BLOCK_SPARSE = 1 << 13,   /* see lks_sparsity */
    LKS_MUP = 1 << 14, /* the config has multipliers of the embedding, scores and logits */
    LKS_WINDOW_BY_LAYER = 1 << 15, /* layer_types may give the window to only some layers */
    LKS_WINDOW_SWITCH = 1 << 16,   /* use_sliding_window turns it on, from max_window_layers on */
    LKS_SINKS = 1 << 17,         /* a logit for each head, which joins the softmax's denominator */
    LKS_EXPERT_BIAS = 1 << 18,   /* the router and the experts' matrices have biases */
    LKS_SHARED_EXPERT = 1 << 19, /* beside the routed ones, and weighted by a sigmoid gate */
    LKS_NORM_PLUS_ONE = 1 << 20, /* a norm multiplies by 1 + its stored weight */
    LKS_GELU_MUL_FFN = 1 << 21,  /* the gated FFN's activation is LKS_GELU_MUL */
    LKS_BRANCH_NORMS = 1 << 22,  /* each branch is normed again before it joins the residual */
    LKS_LAYER_SCALAR = 1 << 23,  /* each layer ends by scaling the whole residual */
    LKS_PARALLEL_EXPERTS = 1 << 24, /* beside the dense FFN; each has its own norms */
    LKS_GATED_ATTENTION = 1 << 25,  /* a sigmoid gate on each value of attention's result */
} lks_feature;

typedef enum {
    LKS_ROPE_DEFAULT,
    LKS_ROPE_LINEAR,
    LKS_ROPE_LLAMA3,
    LKS_ROPE_YARN,
    LKS_ROPE_LONGROPE,
    LKS_ROPE_PROPORTIONAL, /* the whole head's pairs and frequencies, but only the first turn */
} lks_rope_type;

typedef struct {
    int dim; /* the rotated part of a head */
    int head_dim;
    lks_rope_type type;
    double theta, factor, original_positions;
    double low_freq_factor, high_freq_factor; /* llama3 */
    double ramp_start, ramp_end;              /* yarn: the pairs over which `factor` sets in */

    double query_beta; /* see lks_query_scale; 0 for none */

    /* Longrope has a short and a long table. The other types have only the first. */
    bool is_long;
    double amplitudes[2];
    float pair_factors[2][LKS_MAX_ROPE_PAIRS];
} lks_rope;

enum { LKS_MAX_DEFAULT_STOPS = 64, LKS_DEFAULT_STOP_BYTES = 4096 };

/* From generation_config.json. What it omits has the value that changes nothing. */
typedef struct {
    lks_sampler_params params;
    int max_tokens;           /* 0 for none; it lowers a request's default */
    bool max_tokens_is_limit; /* it lowers what a request asks for, too */
    bool keep_special_tokens;
    int min_tokens;
    int n_biases;
    int32_t biased_ids[LKS_MAX_LOGIT_BIAS]; /* distinct, and below vocab */
    float biases[LKS_MAX_LOGIT_BIAS];
    int n_stops;
    char stops[LKS_DEFAULT_STOP_BYTES]; /* one after another, each with its NUL */
} lks_generation_config;

typedef struct {
    const struct lks_arch *arch; /* static; for model/ alone */
    const char *architecture;    /* static; for messages, such as "LlamaForCausalLM" */
    unsigned features;           /* of lks_feature */
    int layers, hidden;
    int vocab;                /* rows of the embedding; the tokenizer may have fewer tokens */
    int max_positions;        /* 0 if the config names none */
    int dual_chunk_positions; /* what it claims with dual chunk attention, if more; else 0 */
    float embedding_scale, logit_scale; /* 1 for none */
    float logit_cap;                    /* a logit l becomes cap * tanh(l / cap); 0 for none */
    lks_dtype dtype;                    /* as the config declares it, else float32 */

    lks_quantization quantization;

    lks_layer layer[LKS_MAX_LAYERS];
    int n_types, n_ropes;
    lks_layer_type types[LKS_MAX_LAYER_TYPES];
    lks_rope ropes[LKS_MAX_ROPES];

    /* Each group has its own page table, and all draw on one pool. The first has the widest window.
     */
    int n_cache_groups;
    lks_cache_spec cache_groups[LKS_MAX_CACHE_GROUPS];
    int page_layers; /* the places for layers that a page has */
    lks_state_spec state;

    lks_generation_config sampling;
    int n_eos;
    int32_t eos_ids[LKS_MAX_EOS_IDS]; /* of both files; distinct, and below vocab */
    int n_unused;
    int32_t unused_ids[LKS_MAX_UNUSED_IDS]; /* their logits are -inf; below vocab */

    /* Never sampled, or not as the output's first token; their raw scores stand. Below vocab. */
    int n_suppressed, n_first_suppressed;
    int32_t suppressed_ids[LKS_MAX_SUPPRESSED_IDS], first_suppressed_ids[LKS_MAX_SUPPRESSED_IDS];
} lks_config;

/* Reads the config.json in `dir`; lks_generation_load adds the other file. Refuses by name what
 * Lockstep cannot compute as transformers would. */
lks_status lks_config_load(const char *dir, lks_config *out, lks_error *err);

/* The same with --hf-overrides, which is a JSON object or NULL. */
lks_status lks_config_load_with(const char *dir, const char *overrides, lks_config *out,
                                lks_error *err);

/* Fails if `dir` holds a PEFT adapter, which transformers would apply, and Lockstep cannot. */
#define LKS_ADAPTER_FILE "adapter_config.json"
lks_status lks_refuse_adapter(const char *dir, lks_error *err);

/* Whether the family's published models have activations that are too large for float16. */
bool lks_config_overflows_float16(const lks_config *config);

/* Warns of what a user could take the loaded file to say, and it does not. */
void lks_config_warn(const char *dir, const lks_config *config);

/* For another process of the same build. The caller frees the bytes. */
void *lks_config_pack(const lks_config *config, size_t *size);
lks_status lks_config_unpack(const void *bytes, size_t size, lks_config *out, lks_error *err);

/* Layers count from 0. */
static inline const lks_layer_type *lks_type_of(const lks_config *config, int layer)
{
    return &config->types[config->layer[layer].type];
}

static inline bool lks_is_recurrent(const lks_config *config, int layer)
{
    return lks_type_of(config, layer)->mixer.kind == LKS_DELTA_NET;
}

/* All the layers that have experts have the same. Zeros if none has. */
static inline lks_experts lks_experts_of(const lks_config *config)
{
    for (int type = 0; type < config->n_types; type++) {
        if (config->types[type].ffn.experts.count)
            return config->types[type].ffn.experts;
    }
    return (lks_experts){0};
}

/* Sets the cache groups and the state's spec, from the layers' types. Loading does this for one
 * rank. The groups serve any number, but waste least memory on `ranks`. */
void lks_config_group_layers(lks_config *config, int ranks);

/* A draft model uses the page table of the target's first group, for all of its layers. So they
 * become one group, and see no further back than that group's window. It also suppresses what the
 * target does. */
lks_status lks_config_fit_draft(lks_config *draft, const lks_config *target, lks_error *err);

/* Chooses longrope's table for a server whose sequences have at most `context` tokens. */
void lks_config_fit_rope(lks_config *config, int context);

/* The radians by which a pair turns from one position to the next. */
float lks_rope_frequency(const lks_rope *rope, int pair);

/* What multiplies the query at this position. */
float lks_query_scale(const lks_rope *rope, int position);

/* Fills table[positions][rope->dim] with each position's cosines, then its sines. A row does not
 * depend on `positions`. */
void lks_rope_table(const lks_rope *rope, int positions, float *table);
