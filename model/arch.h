/* Architectures as data: where each family keeps its settings and tensors. Internal to model/.
 *
 * A rule says where a checkpoint stores a role, and shard.c says how roles make up a rank's
 * weights. Neither knows of the other. */
#pragma once

#include <jansson.h>

#include "model/roles.h"

/* Roles whose rules have the same name share that tensor along `out`, in role order. */
typedef enum {
    LKS_STACKED,    /* all rows of one role, then all of the next */
    LKS_TRANSPOSED, /* the same, but stored [in][out] */
    LKS_BY_KV_HEAD, /* for each KV head in turn, each role's rows for it */
    LKS_BY_ROW,     /* the roles take turns, a row each */
    LKS_BY_QUERY_HEAD,
    LKS_BY_KEY_HEAD, /* of a delta net */
} lks_layout;

typedef struct {
    const char *name; /* module.tensor; the module is empty if it is the layer itself */
    lks_layout layout;
} lks_weight_rule;

typedef enum {
    LKS_KEY_LAYERS,
    LKS_KEY_HIDDEN,
    LKS_KEY_HEADS,
    LKS_KEY_KV_HEADS,
    LKS_KEY_HEAD_DIM,
    LKS_KEY_FFN,
    LKS_KEY_POSITIONS,
    LKS_KEY_NORM_EPS,
    LKS_KEY_ACTIVATION,
    LKS_KEY_ROPE_THETA,
    LKS_KEY_ROPE_FACTOR, /* of linear scaling, where the config has no rope_scaling */
    LKS_KEY_WINDOW,
    LKS_KEY_LIMIT, /* of LKS_GEGELU */
    LKS_KEY_EXPERTS,
    LKS_KEY_TOP_K,
    LKS_KEY_EXPERT_FFN,
    LKS_KEY_SHARED_FFN,
    LKS_KEY_NORMALISE,    /* without it, a token's weights always add up to 1 */
    LKS_KEY_DENSE_LAYERS, /* a list of layers without experts */
    LKS_KEY_EXPERT_STEP,  /* only the last of every so many layers has experts */
    LKS_KEY_HAS_EXPERTS,  /* a switch, without which the other keys for experts are ignored */
    LKS_KEY_BY_LAYER,     /* settings of single layers, for read_layers */
    LKS_KEYS,
} lks_key;

/* A setting's names in config.json. The second is an alias, and wins as it does in transformers. */
typedef const char *lks_key_names[2];

/* A Boolean of config.json that turns features on. One that has none must keep its default. */
typedef struct {
    const char *key;
    bool by_default;
    unsigned features;
} lks_switch;

/* Lists end at an entry of zeros. */
typedef struct lks_arch {
    const char *name, *model_type; /* as config.json has them */
    const char *wrapper;           /* or NULL; the model_type that has this one as text_config */
    const lks_key_names *keys;     /* [LKS_KEYS]; the family lacks a setting that has no name */
    const lks_switch *switches;    /* or NULL */

    /* Or NULL. Gives the layers their RoPE and types, where they differ in more than masks. */
    lks_status (*read_layers)(const json_t *root, lks_config *config, lks_error *err);

    /* For a config that says nothing. */
    const char *defaults; /* or NULL; a JSON object of settings */
    double norm_eps;
    double rope_theta;          /* 0 for 10,000 */
    double partial_rotary;      /* 0 for 1 */
    const int (*unused_ids)[2]; /* or NULL; ranges [first, last] for dummy_token_indices */
    int kv_heads, head_dim;     /* 0 for as many as the heads, and their share of `hidden` */
    int ffn_ratio;              /* to `hidden`; 0 if the config must have a width */
    int window;                 /* but a null one is none */
    unsigned features;          /* tie_word_embeddings overrides LKS_TIED_HEAD */
    bool normalise;             /* see LKS_KEY_NORMALISE */

    bool overflows_float16; /* its trained activations are too large for that */

    /* A tensor's name is [prefix][layer_prefix N .]name. The head lacks the prefix, and
     * model/wrapper.h has others. */
    const char *prefix, *layer_prefix;
    const lks_weight_rule *rules; /* or NULL; [LKS_ROLES], where they differ from Llama's */
    const char *ignored[2];       /* buffers that some checkpoints keep in each layer */

    /* Or NULL; a list of tables that stand for `rules` where a writer has renamed the experts. */
    const lks_weight_rule *const *other_rules;
} lks_arch;

extern const lks_arch lks_archs[];

const lks_weight_rule *lks_arch_rule(const lks_arch *arch, lks_role role);
