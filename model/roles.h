/* The terms in which every family is described: a list of roles, each a matrix [out][in] whose
 * shape the config fixes. Internal to model/. */
#pragma once

#include "model/config.h"

typedef enum {
    LKS_ROLE_EMBEDDING,
    LKS_ROLE_POSITIONS,
    LKS_ROLE_EMBEDDING_NORM,
    LKS_ROLE_EMBEDDING_NORM_BIAS,
    LKS_ROLE_FINAL_NORM,
    LKS_ROLE_FINAL_NORM_BIAS,
    LKS_ROLE_HEAD,

    LKS_ROLE_ATTN_NORM, /* From here on, one for each layer. */
    LKS_ROLE_ATTN_NORM_BIAS,
    LKS_ROLE_Q,
    LKS_ROLE_K,
    LKS_ROLE_V,
    LKS_ROLE_Q_BIAS,
    LKS_ROLE_K_BIAS,
    LKS_ROLE_V_BIAS,
    LKS_ROLE_Q_NORM,
    LKS_ROLE_K_NORM,
    LKS_ROLE_OUT,
    LKS_ROLE_OUT_BIAS,
    LKS_ROLE_FFN_NORM,
    LKS_ROLE_FFN_NORM_BIAS,
    LKS_ROLE_GATE,
    LKS_ROLE_UP,
    LKS_ROLE_GATE_BIAS,
    LKS_ROLE_UP_BIAS,
    LKS_ROLE_DOWN,
    LKS_ROLE_DOWN_BIAS,
    LKS_ROLE_SINKS,
    LKS_ROLE_ROUTER,
    LKS_ROLE_ROUTER_BIAS,
    LKS_ROLE_SHARED_WEIGHT, /* the logit of the shared expert's weight */
    LKS_ROLE_SHARED_GATE,
    LKS_ROLE_SHARED_UP,
    LKS_ROLE_SHARED_DOWN,
    LKS_ROLE_EXPERT_GATE,
    LKS_ROLE_EXPERT_UP,
    LKS_ROLE_EXPERT_GATE_BIAS,
    LKS_ROLE_EXPERT_UP_BIAS,
    LKS_ROLE_EXPERT_DOWN,
    LKS_ROLE_EXPERT_DOWN_BIAS,
    LKS_ROLE_ATTN_POST_NORM,
    LKS_ROLE_FFN_POST_NORM,
    LKS_ROLE_LAYER_SCALAR,
    LKS_ROLE_DENSE_POST_NORM,
    LKS_ROLE_EXPERTS_NORM,
    LKS_ROLE_EXPERTS_POST_NORM,
    LKS_ROLE_ROUTER_NORM,
    LKS_ROLE_EXPERT_SCALES,
    LKS_ROLE_ATTN_GATE,
    LKS_ROLE_DELTA_Q,
    LKS_ROLE_DELTA_K,
    LKS_ROLE_DELTA_V,
    LKS_ROLE_DELTA_Z,
    LKS_ROLE_DELTA_B,
    LKS_ROLE_DELTA_A,
    LKS_ROLE_DELTA_Q_TAPS,
    LKS_ROLE_DELTA_K_TAPS,
    LKS_ROLE_DELTA_V_TAPS,
    LKS_ROLE_DELTA_A_LOG,
    LKS_ROLE_DELTA_DT_BIAS,
    LKS_ROLE_DELTA_NORM,
    LKS_ROLE_DELTA_OUT,

    LKS_ROLES,
    LKS_FIRST_LAYER_ROLE = LKS_ROLE_ATTN_NORM,
} lks_role;

typedef enum {
    LKS_AXIS_NONE, /* the one column of a vector */
    LKS_AXIS_HIDDEN,
    LKS_AXIS_POSITIONS,
    LKS_AXIS_HEAD,
    LKS_AXIS_HEADS,
    LKS_AXIS_EXPERTS,
    LKS_AXIS_EXPERT_FFN,
    LKS_AXIS_DELTA_HEAD,
    LKS_AXIS_DELTA_VALUE_HEADS,
    LKS_AXIS_TAPS,
    LKS_AXIS_VOCAB, /* This one and those below are split among the ranks. */
    LKS_AXIS_QUERY,
    LKS_AXIS_KV,
    LKS_AXIS_FFN,
    LKS_AXIS_DELTA_KEYS,
    LKS_AXIS_DELTA_VALUES,
} lks_axis;

typedef struct {
    lks_axis rows, columns;
    unsigned needs, unless; /* features */
    bool is_norm;           /* LKS_NORM_PLUS_ONE applies to it */
    bool per_expert;        /* each expert has one, and the ranks split the experts */
} lks_role_shape;

extern const lks_role_shape lks_roles[LKS_ROLES];

int lks_axis_size(const lks_config *config, int layer, lks_axis axis);

/* A checkpoint may quantise these, but they are decoded as they load: the embedding's rows are
 * looked up, and the others are small. */
static inline bool lks_is_decoded(lks_role role)
{
    return role == LKS_ROLE_EMBEDDING || role == LKS_ROLE_ROUTER || role == LKS_ROLE_SHARED_WEIGHT;
}

/* A layer lacks the roles that have an axis of size 0 in it. */
bool lks_has_role(const lks_config *config, lks_role role, int layer);

/* Numbers a model's tensors from 0, below lks_tensor_number(0, config->layers). */
static inline uint32_t lks_tensor_number(lks_role role, int layer)
{
    return (uint32_t)layer * LKS_ROLES + role;
}

enum { LKS_EXPERT_SHIFT = 20 };

/* Those numbers stand for a layer's first expert. These go to another's and back. */
static inline uint32_t lks_expert_tensor(uint32_t tensor, int expert)
{
    return tensor + ((uint32_t)expert << LKS_EXPERT_SHIFT);
}

static inline uint32_t lks_first_expert_tensor(uint32_t tensor)
{
    return tensor & ((1U << LKS_EXPERT_SHIFT) - 1);
}

/* How many tensors of this role a layer has: none, one, or one for each expert. */
int lks_count_tensors(const lks_config *config, lks_role role, int layer);
