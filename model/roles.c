#include "model/roles.h"

const lks_role_shape lks_roles[LKS_ROLES] = {
    [LKS_ROLE_EMBEDDING] = {.rows = LKS_AXIS_VOCAB, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_POSITIONS] = {LKS_AXIS_POSITIONS, LKS_AXIS_HIDDEN, .needs = LKS_LEARNED_POSITIONS},
    [LKS_ROLE_EMBEDDING_NORM] = {.rows = LKS_AXIS_HIDDEN, .needs = LKS_EMBEDDING_NORM},
    [LKS_ROLE_EMBEDDING_NORM_BIAS] = {.rows = LKS_AXIS_HIDDEN,
                                      .needs = LKS_EMBEDDING_NORM | LKS_LAYER_NORM},
    [LKS_ROLE_FINAL_NORM] = {.rows = LKS_AXIS_HIDDEN, .is_norm = true},
    [LKS_ROLE_FINAL_NORM_BIAS] = {.rows = LKS_AXIS_HIDDEN, .needs = LKS_LAYER_NORM},
    [LKS_ROLE_HEAD] = {.rows = LKS_AXIS_VOCAB, .columns = LKS_AXIS_HIDDEN, .unless = LKS_TIED_HEAD},
    [LKS_ROLE_ATTN_NORM] = {.rows = LKS_AXIS_HIDDEN, .is_norm = true},
    [LKS_ROLE_ATTN_NORM_BIAS] = {.rows = LKS_AXIS_HIDDEN, .needs = LKS_LAYER_NORM},
    [LKS_ROLE_Q] = {.rows = LKS_AXIS_QUERY, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_K] = {.rows = LKS_AXIS_KV, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_V] = {.rows = LKS_AXIS_KV, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_Q_BIAS] = {.rows = LKS_AXIS_QUERY, .needs = LKS_QKV_BIAS},
    [LKS_ROLE_K_BIAS] = {.rows = LKS_AXIS_KV, .needs = LKS_QKV_BIAS},
    [LKS_ROLE_V_BIAS] = {.rows = LKS_AXIS_KV, .needs = LKS_QKV_BIAS},
    [LKS_ROLE_Q_NORM] = {.rows = LKS_AXIS_HEAD, .needs = LKS_QK_NORM, .is_norm = true},
    [LKS_ROLE_K_NORM] = {.rows = LKS_AXIS_HEAD, .needs = LKS_QK_NORM, .is_norm = true},
    [LKS_ROLE_OUT] = {.rows = LKS_AXIS_HIDDEN, .columns = LKS_AXIS_QUERY},
    [LKS_ROLE_OUT_BIAS] = {.rows = LKS_AXIS_HIDDEN, .needs = LKS_ATTN_OUT_BIAS},
    [LKS_ROLE_FFN_NORM] = {.rows = LKS_AXIS_HIDDEN, .is_norm = true},
    [LKS_ROLE_FFN_NORM_BIAS] = {.rows = LKS_AXIS_HIDDEN, .needs = LKS_LAYER_NORM},
    [LKS_ROLE_GATE] = {LKS_AXIS_FFN, LKS_AXIS_HIDDEN, .needs = LKS_GATED_FFN,
                       .unless = LKS_SHARED_EXPERT},
    [LKS_ROLE_UP] = {LKS_AXIS_FFN, LKS_AXIS_HIDDEN, .unless = LKS_SHARED_EXPERT},
    [LKS_ROLE_GATE_BIAS] = {.rows = LKS_AXIS_FFN, .needs = LKS_GATED_FFN | LKS_FFN_BIAS},
    [LKS_ROLE_UP_BIAS] = {.rows = LKS_AXIS_FFN, .needs = LKS_FFN_BIAS},
    [LKS_ROLE_DOWN] = {LKS_AXIS_HIDDEN, LKS_AXIS_FFN, .unless = LKS_SHARED_EXPERT},
    [LKS_ROLE_DOWN_BIAS] = {.rows = LKS_AXIS_HIDDEN, .needs = LKS_FFN_BIAS},
    [LKS_ROLE_SINKS] = {.rows = LKS_AXIS_HEADS, .needs = LKS_SINKS},
    [LKS_ROLE_ROUTER] = {.rows = LKS_AXIS_EXPERTS, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_ROUTER_BIAS] = {.rows = LKS_AXIS_EXPERTS, .needs = LKS_EXPERT_BIAS},
    [LKS_ROLE_SHARED_WEIGHT] = {LKS_AXIS_NONE, LKS_AXIS_HIDDEN, .needs = LKS_SHARED_EXPERT},
    [LKS_ROLE_SHARED_GATE] = {LKS_AXIS_FFN, LKS_AXIS_HIDDEN, .needs = LKS_SHARED_EXPERT},
    [LKS_ROLE_SHARED_UP] = {LKS_AXIS_FFN, LKS_AXIS_HIDDEN, .needs = LKS_SHARED_EXPERT},
    [LKS_ROLE_SHARED_DOWN] = {LKS_AXIS_HIDDEN, LKS_AXIS_FFN, .needs = LKS_SHARED_EXPERT},
    [LKS_ROLE_EXPERT_GATE] = {LKS_AXIS_EXPERT_FFN, LKS_AXIS_HIDDEN, .per_expert = true},
    [LKS_ROLE_EXPERT_UP] = {LKS_AXIS_EXPERT_FFN, LKS_AXIS_HIDDEN, .per_expert = true},
    [LKS_ROLE_EXPERT_GATE_BIAS] = {LKS_AXIS_EXPERT_FFN, .needs = LKS_EXPERT_BIAS,
                                   .per_expert = true},
    [LKS_ROLE_EXPERT_UP_BIAS] = {LKS_AXIS_EXPERT_FFN, .needs = LKS_EXPERT_BIAS, .per_expert = true},
    [LKS_ROLE_EXPERT_DOWN] = {LKS_AXIS_HIDDEN, LKS_AXIS_EXPERT_FFN, .per_expert = true},
    [LKS_ROLE_EXPERT_DOWN_BIAS] = {LKS_AXIS_HIDDEN, .needs = LKS_EXPERT_BIAS, .per_expert = true},
    [LKS_ROLE_ATTN_POST_NORM] = {LKS_AXIS_HIDDEN, .needs = LKS_BRANCH_NORMS, .is_norm = true},
    [LKS_ROLE_FFN_POST_NORM] = {LKS_AXIS_HIDDEN, .needs = LKS_BRANCH_NORMS, .is_norm = true},
    [LKS_ROLE_LAYER_SCALAR] = {LKS_AXIS_NONE, .needs = LKS_LAYER_SCALAR},
    [LKS_ROLE_DENSE_POST_NORM] = {LKS_AXIS_HIDDEN, .needs = LKS_PARALLEL_EXPERTS, .is_norm = true},
    [LKS_ROLE_EXPERTS_NORM] = {LKS_AXIS_HIDDEN, .needs = LKS_PARALLEL_EXPERTS, .is_norm = true},
    [LKS_ROLE_EXPERTS_POST_NORM] = {LKS_AXIS_HIDDEN, .needs = LKS_PARALLEL_EXPERTS,
                                    .is_norm = true},
    [LKS_ROLE_ROUTER_NORM] = {LKS_AXIS_HIDDEN, .needs = LKS_PARALLEL_EXPERTS},
    [LKS_ROLE_EXPERT_SCALES] = {LKS_AXIS_EXPERTS, .needs = LKS_PARALLEL_EXPERTS},
    [LKS_ROLE_ATTN_GATE] = {LKS_AXIS_QUERY, LKS_AXIS_HIDDEN, .needs = LKS_GATED_ATTENTION},
    [LKS_ROLE_DELTA_Q] = {.rows = LKS_AXIS_DELTA_KEYS, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_DELTA_K] = {.rows = LKS_AXIS_DELTA_KEYS, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_DELTA_V] = {.rows = LKS_AXIS_DELTA_VALUES, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_DELTA_Z] = {.rows = LKS_AXIS_DELTA_VALUES, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_DELTA_B] = {.rows = LKS_AXIS_DELTA_VALUE_HEADS, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_DELTA_A] = {.rows = LKS_AXIS_DELTA_VALUE_HEADS, .columns = LKS_AXIS_HIDDEN},
    [LKS_ROLE_DELTA_Q_TAPS] = {.rows = LKS_AXIS_DELTA_KEYS, .columns = LKS_AXIS_TAPS},
    [LKS_ROLE_DELTA_K_TAPS] = {.rows = LKS_AXIS_DELTA_KEYS, .columns = LKS_AXIS_TAPS},
    [LKS_ROLE_DELTA_V_TAPS] = {.rows = LKS_AXIS_DELTA_VALUES, .columns = LKS_AXIS_TAPS},
    [LKS_ROLE_DELTA_A_LOG] = {.rows = LKS_AXIS_DELTA_VALUE_HEADS},
    [LKS_ROLE_DELTA_DT_BIAS] = {.rows = LKS_AXIS_DELTA_VALUE_HEADS},
    [LKS_ROLE_DELTA_NORM] = {.rows = LKS_AXIS_DELTA_HEAD},
    [LKS_ROLE_DELTA_OUT] = {.rows = LKS_AXIS_HIDDEN, .columns = LKS_AXIS_DELTA_VALUES},
};

int lks_axis_size(const lks_config *config, int layer, lks_axis axis)
{
    const lks_layer_type *type = lks_type_of(config, layer);
    const int sizes[] = {
        [LKS_AXIS_NONE] = 1,
        [LKS_AXIS_HIDDEN] = config->hidden,
        [LKS_AXIS_POSITIONS] = config->max_positions,
        [LKS_AXIS_HEAD] = type->mixer.head_dim,
        [LKS_AXIS_HEADS] = type->mixer.heads,
        [LKS_AXIS_EXPERTS] = type->ffn.experts.count,
        [LKS_AXIS_EXPERT_FFN] = type->ffn.experts.width,
        [LKS_AXIS_DELTA_HEAD] = lks_is_recurrent(config, layer) ? LKS_DELTA_DIM : 0,
        [LKS_AXIS_DELTA_VALUE_HEADS] = type->mixer.delta.value_heads,
        [LKS_AXIS_TAPS] = LKS_CONV_TAPS,
        [LKS_AXIS_VOCAB] = config->vocab,
        [LKS_AXIS_QUERY] = type->mixer.heads * type->mixer.head_dim,
        [LKS_AXIS_KV] = type->mixer.kv_heads * type->mixer.head_dim,
        [LKS_AXIS_FFN] = type->ffn.width,
        [LKS_AXIS_DELTA_KEYS] = type->mixer.delta.key_heads * LKS_DELTA_DIM,
        [LKS_AXIS_DELTA_VALUES] = type->mixer.delta.value_heads * LKS_DELTA_DIM,
    };

    return sizes[axis];
}

bool lks_has_role(const lks_config *config, lks_role role, int layer)
{
    const lks_role_shape *shape = &lks_roles[role];
    const bool routes = lks_type_of(config, layer)->ffn.experts.count > 0;
    const unsigned features =
        config->features & ~(routes ? 0 : LKS_EXPERT_BIAS | LKS_SHARED_EXPERT);

    if ((role == LKS_ROLE_V || role == LKS_ROLE_V_BIAS) && lks_type_of(config, layer)->mixer.v_is_k)
        return false;
    return (features & (shape->needs | shape->unless)) == shape->needs &&
           lks_axis_size(config, layer, shape->rows) > 0 &&
           lks_axis_size(config, layer, shape->columns) > 0;
}

int lks_count_tensors(const lks_config *config, lks_role role, int layer)
{
    if (!lks_has_role(config, role, layer) || (layer && role < LKS_FIRST_LAYER_ROLE))
        return 0;
    return lks_roles[role].per_expert ? lks_type_of(config, layer)->ffn.experts.count : 1;
}
