#include "model/shard.h"

#include <math.h>

#include "model/arch.h"
#include "model/stored.h"

/* The roles that make up each weight, of which a model may lack some. Their rows follow one
 * another, or with `alternate` take turns in runs of LKS_GATE_RUN. */
static const struct {
    int n_roles;
    lks_role roles[6];
    bool alternate;
} recipes[LKS_WEIGHT_KINDS] = {
    [LKS_W_EMBEDDING] = {1, {LKS_ROLE_EMBEDDING}, false},
    [LKS_W_POSITIONS] = {1, {LKS_ROLE_POSITIONS}, false},
    [LKS_W_EMBEDDING_NORM] = {1, {LKS_ROLE_EMBEDDING_NORM}, false},
    [LKS_W_EMBEDDING_NORM_BIAS] = {1, {LKS_ROLE_EMBEDDING_NORM_BIAS}, false},
    [LKS_W_FINAL_NORM] = {1, {LKS_ROLE_FINAL_NORM}, false},
    [LKS_W_FINAL_NORM_BIAS] = {1, {LKS_ROLE_FINAL_NORM_BIAS}, false},
    [LKS_W_HEAD] = {1, {LKS_ROLE_HEAD}, false},
    [LKS_W_ATTN_NORM] = {1, {LKS_ROLE_ATTN_NORM}, false},
    [LKS_W_ATTN_NORM_BIAS] = {1, {LKS_ROLE_ATTN_NORM_BIAS}, false},
    [LKS_W_QKV] = {4, {LKS_ROLE_Q, LKS_ROLE_K, LKS_ROLE_V, LKS_ROLE_ATTN_GATE}, false},
    [LKS_W_QKV_BIAS] = {3, {LKS_ROLE_Q_BIAS, LKS_ROLE_K_BIAS, LKS_ROLE_V_BIAS}, false},
    [LKS_W_Q_NORM] = {1, {LKS_ROLE_Q_NORM}, false},
    [LKS_W_K_NORM] = {1, {LKS_ROLE_K_NORM}, false},
    [LKS_W_ATTN_OUT] = {1, {LKS_ROLE_OUT}, false},
    [LKS_W_ATTN_OUT_BIAS] = {1, {LKS_ROLE_OUT_BIAS}, false},
    [LKS_W_FFN_NORM] = {1, {LKS_ROLE_FFN_NORM}, false},
    [LKS_W_FFN_NORM_BIAS] = {1, {LKS_ROLE_FFN_NORM_BIAS}, false},
    [LKS_W_UP] = {4, {LKS_ROLE_GATE, LKS_ROLE_UP, LKS_ROLE_SHARED_GATE, LKS_ROLE_SHARED_UP}, true},
    [LKS_W_UP_BIAS] = {2, {LKS_ROLE_GATE_BIAS, LKS_ROLE_UP_BIAS}, true},
    [LKS_W_DOWN] = {2, {LKS_ROLE_DOWN, LKS_ROLE_SHARED_DOWN}, false},
    [LKS_W_DOWN_BIAS] = {1, {LKS_ROLE_DOWN_BIAS}, false},
    [LKS_W_SINKS] = {1, {LKS_ROLE_SINKS}, false},
    [LKS_W_ROUTER] = {1, {LKS_ROLE_ROUTER}, false},
    [LKS_W_ROUTER_BIAS] = {1, {LKS_ROLE_ROUTER_BIAS}, false},
    [LKS_W_SHARED_WEIGHT] = {1, {LKS_ROLE_SHARED_WEIGHT}, false},
    [LKS_W_EXPERT_UP] = {2, {LKS_ROLE_EXPERT_GATE, LKS_ROLE_EXPERT_UP}, true},
    [LKS_W_EXPERT_UP_BIAS] = {2, {LKS_ROLE_EXPERT_GATE_BIAS, LKS_ROLE_EXPERT_UP_BIAS}, true},
    [LKS_W_EXPERT_DOWN] = {1, {LKS_ROLE_EXPERT_DOWN}, false},
    [LKS_W_EXPERT_DOWN_BIAS] = {1, {LKS_ROLE_EXPERT_DOWN_BIAS}, false},
    [LKS_W_ATTN_POST_NORM] = {1, {LKS_ROLE_ATTN_POST_NORM}, false},
    [LKS_W_FFN_POST_NORM] = {1, {LKS_ROLE_FFN_POST_NORM}, false},
    [LKS_W_LAYER_SCALAR] = {1, {LKS_ROLE_LAYER_SCALAR}, false},
    [LKS_W_DENSE_POST_NORM] = {1, {LKS_ROLE_DENSE_POST_NORM}, false},
    [LKS_W_EXPERTS_NORM] = {1, {LKS_ROLE_EXPERTS_NORM}, false},
    [LKS_W_EXPERTS_POST_NORM] = {1, {LKS_ROLE_EXPERTS_POST_NORM}, false},
    [LKS_W_ROUTER_NORM] = {1, {LKS_ROLE_ROUTER_NORM}, false},
    [LKS_W_EXPERT_SCALES] = {1, {LKS_ROLE_EXPERT_SCALES}, false},
    [LKS_W_DELTA_IN] = {6,
                        {LKS_ROLE_DELTA_Z, LKS_ROLE_DELTA_Q, LKS_ROLE_DELTA_K, LKS_ROLE_DELTA_V,
                         LKS_ROLE_DELTA_B, LKS_ROLE_DELTA_A},
                        false},
    [LKS_W_DELTA_GATES] = {2, {LKS_ROLE_DELTA_B, LKS_ROLE_DELTA_A}, false},
    [LKS_W_DELTA_TAPS] = {3,
                          {LKS_ROLE_DELTA_Q_TAPS, LKS_ROLE_DELTA_K_TAPS, LKS_ROLE_DELTA_V_TAPS},
                          false},
    [LKS_W_DELTA_A_LOG] = {1, {LKS_ROLE_DELTA_A_LOG}, false},
    [LKS_W_DELTA_DT_BIAS] = {1, {LKS_ROLE_DELTA_DT_BIAS}, false},
    [LKS_W_DELTA_NORM] = {1, {LKS_ROLE_DELTA_NORM}, false},
    [LKS_W_DELTA_OUT] = {1, {LKS_ROLE_DELTA_OUT}, false},
};

/* A rank's part of an axis: `size` entries from `first`, of which those past `real` are padding. */
typedef struct {
    int first, size, real;
} slice;

static slice heads_of(int first, int heads, int size)
{
    return (slice){first * size, heads * size, heads * size};
}

static slice slice_of(const lks_config *config, const lks_shard *shard, int layer, lks_axis axis)
{
    const lks_layer_shard *s = &shard->types[config->layer[layer].type];
    const int whole = lks_axis_size(config, layer, axis);
    const int d = lks_type_of(config, layer)->mixer.head_dim;

    switch (axis) {
    case LKS_AXIS_VOCAB:
        return (slice){shard->first_token, shard->n_tokens, shard->n_tokens};
    case LKS_AXIS_QUERY:
        return heads_of(s->first_q_head, s->q_heads, d);
    case LKS_AXIS_KV:
        return heads_of(s->first_kv_head, s->kv_heads, d);
    case LKS_AXIS_FFN:
        return (slice){s->first_ffn, s->ffn, LKS_MIN(s->ffn, whole - s->first_ffn)};
    case LKS_AXIS_EXPERT_FFN:
        return (slice){0, s->expert_ffn, whole};
    case LKS_AXIS_DELTA_KEYS:
        return heads_of(s->first_key_head, s->key_heads, LKS_DELTA_DIM);
    case LKS_AXIS_DELTA_VALUES:
        return heads_of(s->first_value_head, s->value_heads, LKS_DELTA_DIM);
    case LKS_AXIS_DELTA_VALUE_HEADS:
        return (slice){0, LKS_ROUND_UP(whole, LKS_GATE_PADDING), whole};
    case LKS_AXIS_DELTA_HEAD:
    case LKS_AXIS_TAPS:
    case LKS_AXIS_NONE:
    case LKS_AXIS_HIDDEN:
    case LKS_AXIS_POSITIONS:
    case LKS_AXIS_HEAD:
    case LKS_AXIS_HEADS:
    case LKS_AXIS_EXPERTS:
        break;
    }
    return (slice){0, whole, whole};
}

/* Uniform(-1, 1) has variance 1/3. A GEMM then keeps its input's variance, as does a norm weight.
 */
static float dummy_scale(const lks_config *config, lks_role role, int layer)
{
    const lks_role_shape *shape = &lks_roles[role];
    const unsigned added =
        LKS_LAYER_NORM | LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS | LKS_FFN_BIAS | LKS_EXPERT_BIAS;
    const bool is_bias = shape->needs & added;

    /* Random layers make a sequence's tokens ever more alike, and so their routes. A large
     * embedding keeps them apart. */
    if (role == LKS_ROLE_EMBEDDING && lks_experts_of(config).count)
        return 32 / config->embedding_scale;
    /* As in trained models, some heads forget at once and some after thousands of tokens. */
    if (role == LKS_ROLE_DELTA_A_LOG || role == LKS_ROLE_DELTA_DT_BIAS)
        return role == LKS_ROLE_DELTA_A_LOG ? 3 : 7;
    return is_bias ? 0.1f : sqrtf(3.0f / (float)lks_axis_size(config, layer, shape->columns));
}

static lks_dtype exact_dtype(const lks_checkpoint *checkpoint, const lks_weight *w, lks_dtype usual)
{
    for (int i = 0; checkpoint && i < w->n_pieces; i++) {
        const lks_stored *m = lks_checkpoint_stored(checkpoint, w->pieces[i].tensor);
        const lks_dtype dtype = m->packed.codes ? LKS_F32 : m->dtype;

        usual = i == 0 || dtype == usual ? dtype : LKS_F32;
    }
    return usual;
}

/* Fits the weight's code and group to one more role, whether or not this rank has a part of it. */
static void join_scheme(lks_weight *w, const lks_scheme *scheme, int first_column)
{
    w->code = w->present ? lks_common_code(w->code, scheme->code) : scheme->code;
    w->group = w->present ? LKS_MIN(w->group, scheme->group) : scheme->group;
    w->phase = w->code ? first_column & (w->group - 1) : 0;
    w->e8m0_scales = scheme->e8m0_scales && (!w->present || w->e8m0_scales);
    w->calls_for_fp8_input = scheme->input_bits == 8 && (!w->present || w->calls_for_fp8_input);
}

static float factor_of(const lks_config *config, lks_weight_kind kind)
{
    if (kind == LKS_W_FINAL_NORM || kind == LKS_W_FINAL_NORM_BIAS)
        return config->logit_scale;
    return kind == LKS_W_ROUTER_NORM ? (float)(1 / sqrt(config->hidden)) : 1;
}

/* A delta net's b and a are often left dense. In one weight with the rest, they would have all of
 * it decoded. */
static bool is_in_weight(const lks_config *config, const lks_checkpoint *checkpoint, lks_role role,
                         int layer, lks_weight_kind kind)
{
    if (!lks_has_role(config, role, layer))
        return false;
    if (role != LKS_ROLE_DELTA_B && role != LKS_ROLE_DELTA_A)
        return true;

    const lks_code rest = lks_scheme_of(config, checkpoint, LKS_ROLE_DELTA_Q, layer).code;
    const bool apart = lks_scheme_of(config, checkpoint, LKS_ROLE_DELTA_B, layer).code != rest ||
                       lks_scheme_of(config, checkpoint, LKS_ROLE_DELTA_A, layer).code != rest;
    return apart == (kind == LKS_W_DELTA_GATES);
}

lks_weight lks_shard_weight(const lks_config *config, const lks_checkpoint *checkpoint,
                            const lks_shard *shard, lks_weight_kind kind, int layer)
{
    const int run =
        recipes[kind].alternate && (config->features & LKS_GATED_FFN) ? LKS_GATE_RUN : 0;
    lks_weight w = {.factor = 1};

    if (kind < LKS_FIRST_LAYER_WEIGHT)
        layer = 0;

    const lks_layer_shard *part = &shard->types[config->layer[layer].type];
    for (int i = 0; i < recipes[kind].n_roles; i++) {
        const lks_role role = recipes[kind].roles[i];
        const lks_role_shape *shape = &lks_roles[role];

        if (!is_in_weight(config, checkpoint, role, layer, kind))
            continue;
        const slice rows = slice_of(config, shard, layer, shape->rows);
        const slice columns = slice_of(config, shard, layer, shape->columns);
        const lks_scheme scheme = lks_scheme_of(config, checkpoint, role, layer);

        if (rows.real > 0 && columns.real > 0)
            w.pieces[w.n_pieces++] = (lks_piece){
                .tensor = lks_expert_tensor(lks_tensor_number(role, layer),
                                            shape->per_expert ? part->first_expert : 0),
                .first_row = rows.first,
                .first_column = columns.first,
                .rows = rows.real,
                .columns = columns.real,
                .to_row = run ? i % 2 * run : w.rows,
                .run = run,
                .scale = dummy_scale(config, role, layer),
                .scheme = scheme,
            };
        if (!lks_is_decoded(role))
            join_scheme(&w, &scheme, columns.first);
        if (shape->is_norm && (config->features & LKS_NORM_PLUS_ONE))
            w.addend = 1;
        w.factor = factor_of(config, kind);
        w.present = true;
        w.fp32 = shape->columns == LKS_AXIS_NONE || shape->rows == LKS_AXIS_NONE ||
                 shape->rows == LKS_AXIS_POSITIONS || shape->columns == LKS_AXIS_TAPS;
        w.per_expert = shape->per_expert;
        w.stack = shape->per_expert ? part->experts : 1;
        w.rows += rows.size;
        w.columns = columns.size;
    }
    if (w.present && !w.fp32)
        w.dtype = exact_dtype(checkpoint, &w, lks_checkpoint_dtype(config, checkpoint));
    return w;
}

lks_weight lks_weight_in_stack(const lks_weight *weight, int index)
{
    lks_weight w = *weight;

    for (int i = 0; i < w.n_pieces; i++)
        w.pieces[i].tensor = lks_expert_tensor(w.pieces[i].tensor, index);
    return w;
}

int lks_shard_place_width(const lks_config *config, const lks_shard *shard)
{
    int widest = 0;

    for (const lks_layer *at = config->layer; at < config->layer + config->layers; at++)
        widest =
            LKS_MAX(widest, (at->cache_part + 1) * lks_shard_key_width(config, shard, at->type));
    return widest;
}

/* The most heads in one place of a page, each of which has two scales in an FP8 cache. */
static int place_heads(const lks_config *config, const lks_shard *shard)
{
    int most = 0;

    for (const lks_layer *at = config->layer; at < config->layer + config->layers; at++)
        most = LKS_MAX(most, (at->cache_part + 1) * shard->types[at->type].kv_heads);
    return most;
}

uint64_t lks_kv_head_bytes(const lks_config *config, int type, lks_dtype dtype)
{
    const uint64_t head_dim = config->types[type].mixer.head_dim, size = lks_dtype_size(dtype);

    return 2 * (config->cache_groups[0].fp8 ? head_dim + size : head_dim * size);
}

uint64_t lks_shard_token_bytes(const lks_config *config, const lks_shard *shard, lks_dtype dtype)
{
    const uint64_t size = lks_dtype_size(dtype), width = lks_shard_place_width(config, shard);
    const bool fp8 = config->cache_groups[0].fp8;

    return 2 * (fp8 ? width + place_heads(config, shard) * size : width * size) *
           config->page_layers;
}
