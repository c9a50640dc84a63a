#include "model/arch.h"

#include "model/settings.h"

enum {
    LLAMA = LKS_GATED_FFN | LKS_ROTARY,
    QWEN = LLAMA | LKS_WINDOW_BY_LAYER | LKS_WINDOW_SWITCH,
    GEMMA = LLAMA | LKS_GELU_MUL_FFN | LKS_QK_NORM | LKS_BRANCH_NORMS | LKS_WINDOW_BY_LAYER |
            LKS_TIED_HEAD,
    QWEN_HYBRID =
        LLAMA | LKS_QK_NORM | LKS_NORM_PLUS_ONE | LKS_PARTIAL_ROTARY | LKS_GATED_ATTENTION,
    BIASES = LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS | LKS_FFN_BIAS,
};

#define LLAMA_SIZE_KEYS                                                                            \
    [LKS_KEY_LAYERS] = {"num_hidden_layers"}, [LKS_KEY_HIDDEN] = {"hidden_size"},                  \
    [LKS_KEY_HEADS] = {"num_attention_heads"}, [LKS_KEY_KV_HEADS] = {"num_key_value_heads"},       \
    [LKS_KEY_HEAD_DIM] = {"head_dim"}, [LKS_KEY_FFN] = {"intermediate_size"},                      \
    [LKS_KEY_POSITIONS] = {"max_position_embeddings"}, [LKS_KEY_NORM_EPS] = {"rms_norm_eps"},      \
    [LKS_KEY_ROPE_THETA] = {"rope_theta"}

#define LLAMA_KEYS LLAMA_SIZE_KEYS, [LKS_KEY_ACTIVATION] = {"hidden_act"}

#define GEMMA_KEYS                                                                                 \
    LLAMA_SIZE_KEYS, [LKS_KEY_ACTIVATION] = {"hidden_activation"},                                 \
                     [LKS_KEY_WINDOW] = {"sliding_window"}

#define LLAMA_PREFIXES                                                                             \
    .prefix = "model.", .layer_prefix = "layers.", .ignored = {"self_attn.rotary_emb."}

static const lks_key_names llama_keys[LKS_KEYS] = {LLAMA_KEYS};
static const lks_key_names windowed_keys[LKS_KEYS] = {
    LLAMA_KEYS, [LKS_KEY_WINDOW] = {"sliding_window"}};

static const lks_key_names qwen_moe_keys[LKS_KEYS] = {
    LLAMA_KEYS,
    [LKS_KEY_WINDOW] = {"sliding_window"},
    [LKS_KEY_EXPERTS] = {"num_local_experts", "num_experts"},
    [LKS_KEY_TOP_K] = {"num_experts_per_tok"},
    [LKS_KEY_EXPERT_FFN] = {"moe_intermediate_size"},
    [LKS_KEY_SHARED_FFN] = {"shared_expert_intermediate_size"},
    [LKS_KEY_NORMALISE] = {"norm_topk_prob"},
    [LKS_KEY_DENSE_LAYERS] = {"mlp_only_layers"},
    [LKS_KEY_EXPERT_STEP] = {"decoder_sparse_step"},
};

static const lks_key_names mixtral_keys[LKS_KEYS] = {
    LLAMA_KEYS,
    [LKS_KEY_WINDOW] = {"sliding_window"},
    [LKS_KEY_EXPERTS] = {"num_local_experts", "num_experts"},
    [LKS_KEY_TOP_K] = {"num_experts_per_tok"},
    [LKS_KEY_EXPERT_FFN] = {"intermediate_size"},
};

static const lks_weight_rule llama_rules[LKS_ROLES] = {
    [LKS_ROLE_EMBEDDING] = {.name = "embed_tokens.weight"},
    [LKS_ROLE_FINAL_NORM] = {.name = "norm.weight"},
    [LKS_ROLE_HEAD] = {.name = "lm_head.weight"},
    [LKS_ROLE_ATTN_NORM] = {.name = "input_layernorm.weight"},
    [LKS_ROLE_ATTN_NORM_BIAS] = {.name = "input_layernorm.bias"},
    [LKS_ROLE_Q] = {.name = "self_attn.q_proj.weight"},
    [LKS_ROLE_K] = {.name = "self_attn.k_proj.weight"},
    [LKS_ROLE_V] = {.name = "self_attn.v_proj.weight"},
    [LKS_ROLE_Q_BIAS] = {.name = "self_attn.q_proj.bias"},
    [LKS_ROLE_K_BIAS] = {.name = "self_attn.k_proj.bias"},
    [LKS_ROLE_V_BIAS] = {.name = "self_attn.v_proj.bias"},
    [LKS_ROLE_Q_NORM] = {.name = "self_attn.q_norm.weight"},
    [LKS_ROLE_K_NORM] = {.name = "self_attn.k_norm.weight"},
    [LKS_ROLE_OUT] = {.name = "self_attn.o_proj.weight"},
    [LKS_ROLE_OUT_BIAS] = {.name = "self_attn.o_proj.bias"},
    [LKS_ROLE_FFN_NORM] = {.name = "post_attention_layernorm.weight"},
    [LKS_ROLE_FFN_NORM_BIAS] = {.name = "post_attention_layernorm.bias"},
    [LKS_ROLE_GATE] = {.name = "mlp.gate_proj.weight"},
    [LKS_ROLE_UP] = {.name = "mlp.up_proj.weight"},
    [LKS_ROLE_GATE_BIAS] = {.name = "mlp.gate_proj.bias"},
    [LKS_ROLE_UP_BIAS] = {.name = "mlp.up_proj.bias"},
    [LKS_ROLE_DOWN] = {.name = "mlp.down_proj.weight"},
    [LKS_ROLE_DOWN_BIAS] = {.name = "mlp.down_proj.bias"},
    [LKS_ROLE_SINKS] = {.name = "self_attn.sinks"},
    [LKS_ROLE_ROUTER] = {.name = "mlp.gate.weight"},
    [LKS_ROLE_ROUTER_BIAS] = {.name = "mlp.gate.bias"},
    [LKS_ROLE_SHARED_WEIGHT] = {.name = "mlp.shared_expert_gate.weight"},
    [LKS_ROLE_SHARED_GATE] = {.name = "mlp.shared_expert.gate_proj.weight"},
    [LKS_ROLE_SHARED_UP] = {.name = "mlp.shared_expert.up_proj.weight"},
    [LKS_ROLE_SHARED_DOWN] = {.name = "mlp.shared_expert.down_proj.weight"},
    [LKS_ROLE_EXPERT_GATE] = {.name = "mlp.experts.gate_proj.weight"},
    [LKS_ROLE_EXPERT_UP] = {.name = "mlp.experts.up_proj.weight"},
    [LKS_ROLE_EXPERT_GATE_BIAS] = {.name = "mlp.experts.gate_proj.bias"},
    [LKS_ROLE_EXPERT_UP_BIAS] = {.name = "mlp.experts.up_proj.bias"},
    [LKS_ROLE_EXPERT_DOWN] = {.name = "mlp.experts.down_proj.weight"},
    [LKS_ROLE_EXPERT_DOWN_BIAS] = {.name = "mlp.experts.down_proj.bias"},
    [LKS_ROLE_ATTN_GATE] = {"self_attn.q_proj.weight", LKS_BY_QUERY_HEAD},
    [LKS_ROLE_DELTA_Q] = {.name = "linear_attn.in_proj_qkv.weight"},
    [LKS_ROLE_DELTA_K] = {.name = "linear_attn.in_proj_qkv.weight"},
    [LKS_ROLE_DELTA_V] = {.name = "linear_attn.in_proj_qkv.weight"},
    [LKS_ROLE_DELTA_Z] = {.name = "linear_attn.in_proj_z.weight"},
    [LKS_ROLE_DELTA_B] = {.name = "linear_attn.in_proj_b.weight"},
    [LKS_ROLE_DELTA_A] = {.name = "linear_attn.in_proj_a.weight"},
    [LKS_ROLE_DELTA_Q_TAPS] = {.name = "linear_attn.conv1d.weight"},
    [LKS_ROLE_DELTA_K_TAPS] = {.name = "linear_attn.conv1d.weight"},
    [LKS_ROLE_DELTA_V_TAPS] = {.name = "linear_attn.conv1d.weight"},
    [LKS_ROLE_DELTA_A_LOG] = {.name = "linear_attn.A_log"},
    [LKS_ROLE_DELTA_DT_BIAS] = {.name = "linear_attn.dt_bias"},
    [LKS_ROLE_DELTA_NORM] = {.name = "linear_attn.norm.weight"},
    [LKS_ROLE_DELTA_OUT] = {.name = "linear_attn.out_proj.weight"},
};

static const lks_weight_rule half_renamed_mixtral_rules[LKS_ROLES] = {
    [LKS_ROLE_ROUTER] = {.name = "block_sparse_moe.gate.weight"},
    [LKS_ROLE_EXPERT_GATE] = {.name = "block_sparse_moe.experts.gate_proj.weight"},
    [LKS_ROLE_EXPERT_UP] = {.name = "block_sparse_moe.experts.up_proj.weight"},
    [LKS_ROLE_EXPERT_DOWN] = {.name = "block_sparse_moe.experts.down_proj.weight"},
};

#define QWEN_HYBRID_FIELDS                                                                         \
    .switches = qwen_hybrid_switches, .read_layers = lks_delta_nets_read, .norm_eps = 1e-6,        \
    .partial_rotary = 0.25, .head_dim = 256, LLAMA_PREFIXES

static const lks_switch qwen_hybrid_switches[] = {
    {"attention_bias", false, 0}, {"attn_output_gate", true, 0}, {0}};

static const lks_weight_rule qwen3_5_rules[LKS_ROLES] = {
    [LKS_ROLE_Q] = {"self_attn.q_proj.weight", LKS_BY_QUERY_HEAD},
};

static const lks_weight_rule gemma_rules[LKS_ROLES] = {
    [LKS_ROLE_ATTN_POST_NORM] = {.name = "post_attention_layernorm.weight"},
    [LKS_ROLE_FFN_NORM] = {.name = "pre_feedforward_layernorm.weight"},
    [LKS_ROLE_FFN_POST_NORM] = {.name = "post_feedforward_layernorm.weight"},
    [LKS_ROLE_LAYER_SCALAR] = {.name = ".layer_scalar"},
    [LKS_ROLE_DENSE_POST_NORM] = {.name = "post_feedforward_layernorm_1.weight"},
    [LKS_ROLE_EXPERTS_NORM] = {.name = "pre_feedforward_layernorm_2.weight"},
    [LKS_ROLE_EXPERTS_POST_NORM] = {.name = "post_feedforward_layernorm_2.weight"},
    [LKS_ROLE_ROUTER_NORM] = {.name = "router.scale"},
    [LKS_ROLE_ROUTER] = {.name = "router.proj.weight"},
    [LKS_ROLE_EXPERT_SCALES] = {.name = "router.per_expert_scale"},
    [LKS_ROLE_EXPERT_GATE] = {.name = "experts.gate_proj.weight"},
    [LKS_ROLE_EXPERT_UP] = {.name = "experts.up_proj.weight"},
    [LKS_ROLE_EXPERT_DOWN] = {.name = "experts.down_proj.weight"},
};

/* Google's configs leave out whatever has transformers' default. */
#define GEMMA_DEFAULTS                                                                             \
    "\"hidden_size\": 2304, \"intermediate_size\": 9216, \"num_attention_heads\": 8, "

#define GEMMA_FIELDS                                                                               \
    .norm_eps = 1e-6, .kv_heads = 4, .head_dim = 256, LLAMA_PREFIXES, .rules = gemma_rules

#define GEMMA4_DEFAULTS                                                                            \
    GEMMA_DEFAULTS                                                                                 \
    "\"num_hidden_layers\": 30, \"vocab_size\": 262144, \"rope_parameters\": {"                    \
    "\"sliding_attention\": {\"rope_theta\": 1e4}, \"full_attention\": {\"rope_theta\": 1e6, "     \
    "\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25}}, "

const lks_arch lks_archs[] = {
    {
        .name = "LlamaForCausalLM",
        .model_type = "llama",
        .features = LLAMA,
        .keys = llama_keys,
        .switches =
            (const lks_switch[]){
                {"attention_bias", false, LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS},
                {"mlp_bias", false, LKS_FFN_BIAS},
                {0},
            },
        .norm_eps = 1e-6,
        LLAMA_PREFIXES,
    },
    {
        .name = "MistralForCausalLM",
        .model_type = "mistral",
        .wrapper = "mistral3",
        .features = LLAMA | LKS_WINDOW_BY_LAYER,
        .keys = windowed_keys,
        .norm_eps = 1e-6,
        .kv_heads = 8,
        .window = 4096,
        LLAMA_PREFIXES,
    },
    {
        .name = "Qwen2ForCausalLM",
        .model_type = "qwen2",
        .features = QWEN | LKS_QKV_BIAS,
        .keys = windowed_keys,
        .window = 4096,
        .norm_eps = 1e-6,
        LLAMA_PREFIXES,
    },
    {
        .name = "Qwen3ForCausalLM",
        .model_type = "qwen3",
        .features = QWEN | LKS_QK_NORM,
        .head_dim = 128,
        .keys = windowed_keys,
        .window = 4096,
        .switches =
            (const lks_switch[]){
                {"attention_bias", false, LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS},
                {0},
            },
        .norm_eps = 1e-6,
        LLAMA_PREFIXES,
    },
    {
        .name = "Qwen3MoeForCausalLM",
        .model_type = "qwen3_moe",
        .features = LLAMA | LKS_WINDOW_SWITCH | LKS_QK_NORM,
        .keys = qwen_moe_keys,
        .switches =
            (const lks_switch[]){
                {"attention_bias", false, LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS},
                {0},
            },
        .norm_eps = 1e-6,
        .kv_heads = 4,
        .window = 4096,
        LLAMA_PREFIXES,
    },
    {
        .name = "Qwen2MoeForCausalLM",
        .model_type = "qwen2_moe",
        .features = QWEN | LKS_SHARED_EXPERT,
        .keys = qwen_moe_keys,
        .switches =
            (const lks_switch[]){
                {"qkv_bias", true, LKS_QKV_BIAS},
                {"use_sliding_window", false, 0},
                {0},
            },
        .norm_eps = 1e-6,
        .kv_heads = 16,
        LLAMA_PREFIXES,
    },
    {
        .name = "MixtralForCausalLM",
        .model_type = "mixtral",
        .features = LLAMA,
        .keys = mixtral_keys,
        .norm_eps = 1e-5,
        .rope_theta = 1e6,
        .kv_heads = 8,
        LLAMA_PREFIXES,
        .rules =
            (const lks_weight_rule[LKS_ROLES]){
                [LKS_ROLE_ROUTER] = {.name = "block_sparse_moe.gate.weight"},
                [LKS_ROLE_EXPERT_GATE] = {.name = "block_sparse_moe.experts.w1.weight"},
                [LKS_ROLE_EXPERT_UP] = {.name = "block_sparse_moe.experts.w3.weight"},
                [LKS_ROLE_EXPERT_DOWN] = {.name = "block_sparse_moe.experts.w2.weight"},
            },
        /* transformers 5 has Llama's names in memory, and a save may restore none or a part. */
        .other_rules =
            (const lks_weight_rule *const[]){llama_rules, half_renamed_mixtral_rules, NULL},
    },
    {
        .name = "Ministral3ForCausalLM",
        .model_type = "ministral3",
        .wrapper = "mistral3",
        .features = LLAMA,
        .keys = windowed_keys,
        .read_layers = lks_ministral3_read,
        .norm_eps = 1e-5,
        .kv_heads = 8,
        .head_dim = 128,
        LLAMA_PREFIXES,
    },
    {
        .name = "Gemma3ForCausalLM",
        .model_type = "gemma3_text",
        .wrapper = "gemma3",
        .features = GEMMA | LKS_NORM_PLUS_ONE,
        .keys = (const lks_key_names[LKS_KEYS]){GEMMA_KEYS},
        .switches =
            (const lks_switch[]){
                {"attention_bias", false, LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS},
                {"use_bidirectional_attention", false, 0},
                {0},
            },
        .read_layers = lks_gemma3_read,
        .defaults = "{" GEMMA_DEFAULTS "\"num_hidden_layers\": 26, \"vocab_size\": 262208, "
                    "\"max_position_embeddings\": 131072}",
        .window = 4096,
        .overflows_float16 = true,
        GEMMA_FIELDS,
    },
    {
        .name = "Gemma4ForCausalLM",
        .model_type = "gemma4_text",
        .wrapper = "gemma4",
        .features = GEMMA | LKS_LAYER_SCALAR,
        .keys =
            (const lks_key_names[LKS_KEYS]){
                GEMMA_KEYS,
                [LKS_KEY_BY_LAYER] = {"per_layer_config"},
                [LKS_KEY_HAS_EXPERTS] = {"enable_moe_block"},
                [LKS_KEY_EXPERTS] = {"num_experts"},
                [LKS_KEY_TOP_K] = {"top_k_experts"},
                [LKS_KEY_EXPERT_FFN] = {"expert_intermediate_size", "moe_intermediate_size"},
            },
        .switches =
            (const lks_switch[]){
                {"attention_bias", false, LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS},
                {"enable_moe_block", false, LKS_PARALLEL_EXPERTS},
                {0},
            },
        .read_layers = lks_gemma4_read,
        .defaults = "{" GEMMA4_DEFAULTS "\"max_position_embeddings\": 131072, "
                    "\"hidden_size_per_layer_input\": 256}",
        .window = 512,
        GEMMA_FIELDS,
    },
    {
        .name = "Gemma4UnifiedForCausalLM",
        .model_type = "gemma4_unified_text",
        .wrapper = "gemma4_unified",
        .features = GEMMA | LKS_LAYER_SCALAR,
        .keys =
            (const lks_key_names[LKS_KEYS]){GEMMA_KEYS, [LKS_KEY_BY_LAYER] = {"per_layer_config"}},
        .switches =
            (const lks_switch[]){{"attention_bias", false, LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS}, {0}},
        .read_layers = lks_gemma4_read,
        .defaults = "{" GEMMA4_DEFAULTS "\"max_position_embeddings\": 262144}",
        .window = 1024,
        GEMMA_FIELDS,
    },
    {
        /* Its activation is always the same, whatever hidden_act says. */
        .name = "GptOssForCausalLM",
        .model_type = "gpt_oss",
        .features = LLAMA | LKS_WINDOW_BY_LAYER | LKS_GATED_GELU | LKS_SINKS | LKS_EXPERT_BIAS,
        .keys =
            (const lks_key_names[LKS_KEYS]){
                [LKS_KEY_LAYERS] = {"num_hidden_layers"},
                [LKS_KEY_HIDDEN] = {"hidden_size"},
                [LKS_KEY_HEADS] = {"num_attention_heads"},
                [LKS_KEY_KV_HEADS] = {"num_key_value_heads"},
                [LKS_KEY_HEAD_DIM] = {"head_dim"},
                [LKS_KEY_POSITIONS] = {"max_position_embeddings"},
                [LKS_KEY_NORM_EPS] = {"rms_norm_eps"},
                [LKS_KEY_ROPE_THETA] = {"rope_theta"},
                [LKS_KEY_WINDOW] = {"sliding_window"},
                [LKS_KEY_LIMIT] = {"swiglu_limit"},
                [LKS_KEY_EXPERTS] = {"num_local_experts", "num_experts"},
                [LKS_KEY_TOP_K] = {"num_experts_per_tok"},
                [LKS_KEY_EXPERT_FFN] = {"intermediate_size"},
            },
        .switches =
            (const lks_switch[]){
                {"attention_bias", true, LKS_QKV_BIAS | LKS_ATTN_OUT_BIAS},
                {0},
            },
        .read_layers = lks_gpt_oss_read,
        .defaults = "{\"swiglu_limit\": 7}",
        .norm_eps = 1e-5,
        .rope_theta = 150000,
        .kv_heads = 8,
        .head_dim = 64,
        .window = 128,
        LLAMA_PREFIXES,
        .rules =
            (const lks_weight_rule[LKS_ROLES]){
                [LKS_ROLE_ROUTER] = {.name = "mlp.router.weight"},
                [LKS_ROLE_ROUTER_BIAS] = {.name = "mlp.router.bias"},
                [LKS_ROLE_EXPERT_GATE] = {"mlp.experts.gate_proj.weight", LKS_BY_ROW},
                [LKS_ROLE_EXPERT_UP] = {"mlp.experts.up_proj.weight", LKS_BY_ROW},
                [LKS_ROLE_EXPERT_GATE_BIAS] = {"mlp.experts.gate_proj.bias", LKS_BY_ROW},
                [LKS_ROLE_EXPERT_UP_BIAS] = {"mlp.experts.up_proj.bias", LKS_BY_ROW},
            },
    },
    {
        .name = "Qwen3_5ForCausalLM",
        .model_type = "qwen3_5_text",
        .wrapper = "qwen3_5",
        .features = QWEN_HYBRID,
        .keys = llama_keys,
        .kv_heads = 4,
        QWEN_HYBRID_FIELDS,
        .rules = qwen3_5_rules,
    },
    {
        .name = "Qwen3_5MoeForCausalLM",
        .model_type = "qwen3_5_moe_text",
        .wrapper = "qwen3_5_moe",
        .features = QWEN_HYBRID | LKS_SHARED_EXPERT,
        .keys =
            (const lks_key_names[LKS_KEYS]){
                [LKS_KEY_LAYERS] = {"num_hidden_layers"},
                [LKS_KEY_HIDDEN] = {"hidden_size"},
                [LKS_KEY_HEADS] = {"num_attention_heads"},
                [LKS_KEY_KV_HEADS] = {"num_key_value_heads"},
                [LKS_KEY_HEAD_DIM] = {"head_dim"},
                [LKS_KEY_POSITIONS] = {"max_position_embeddings"},
                [LKS_KEY_NORM_EPS] = {"rms_norm_eps"},
                [LKS_KEY_ACTIVATION] = {"hidden_act"},
                [LKS_KEY_ROPE_THETA] = {"rope_theta"},
                [LKS_KEY_EXPERTS] = {"num_experts"},
                [LKS_KEY_TOP_K] = {"num_experts_per_tok"},
                [LKS_KEY_EXPERT_FFN] = {"moe_intermediate_size"},
                [LKS_KEY_SHARED_FFN] = {"shared_expert_intermediate_size"},
            },
        .kv_heads = 2,
        QWEN_HYBRID_FIELDS,
        .rules = qwen3_5_rules,
    },
    {
        .name = "Qwen3NextForCausalLM",
        .model_type = "qwen3_next",
        .features = QWEN_HYBRID | LKS_SHARED_EXPERT,
        .keys = qwen_moe_keys,
        .kv_heads = 2,
        .normalise = true,
        QWEN_HYBRID_FIELDS,
        .rules =
            (const lks_weight_rule[LKS_ROLES]){
                [LKS_ROLE_Q] = {"self_attn.q_proj.weight", LKS_BY_QUERY_HEAD},
                [LKS_ROLE_DELTA_Q] = {"linear_attn.in_proj_qkvz.weight", LKS_BY_KEY_HEAD},
                [LKS_ROLE_DELTA_K] = {"linear_attn.in_proj_qkvz.weight", LKS_BY_KEY_HEAD},
                [LKS_ROLE_DELTA_V] = {"linear_attn.in_proj_qkvz.weight", LKS_BY_KEY_HEAD},
                [LKS_ROLE_DELTA_Z] = {"linear_attn.in_proj_qkvz.weight", LKS_BY_KEY_HEAD},
                [LKS_ROLE_DELTA_B] = {"linear_attn.in_proj_ba.weight", LKS_BY_KEY_HEAD},
                [LKS_ROLE_DELTA_A] = {"linear_attn.in_proj_ba.weight", LKS_BY_KEY_HEAD},
            },
    },
    {
        .name = "Phi3ForCausalLM",
        .model_type = "phi3",
        .features = LLAMA | LKS_PARTIAL_ROTARY,
        .keys = windowed_keys,
        .norm_eps = 1e-5,
        LLAMA_PREFIXES,
        .rules =
            (const lks_weight_rule[LKS_ROLES]){
                [LKS_ROLE_Q] = {.name = "self_attn.qkv_proj.weight"},
                [LKS_ROLE_K] = {.name = "self_attn.qkv_proj.weight"},
                [LKS_ROLE_V] = {.name = "self_attn.qkv_proj.weight"},
                [LKS_ROLE_GATE] = {.name = "mlp.gate_up_proj.weight"},
                [LKS_ROLE_UP] = {.name = "mlp.gate_up_proj.weight"},
            },
    },
    {
        /* Its published configs say attention_bias = false, yet every projection has a bias. */
        .name = "Phi3SmallForCausalLM",
        .model_type = "phi3small",
        .features = LLAMA | BIASES | LKS_LAYER_NORM | LKS_TIED_HEAD | LKS_GATED_GELU |
                    LKS_BLOCK_SPARSE | LKS_MUP,
        .keys =
            (const lks_key_names[LKS_KEYS]){
                [LKS_KEY_LAYERS] = {"num_hidden_layers"},
                [LKS_KEY_HIDDEN] = {"hidden_size"},
                [LKS_KEY_HEADS] = {"num_attention_heads"},
                [LKS_KEY_KV_HEADS] = {"num_key_value_heads"},
                [LKS_KEY_FFN] = {"ff_intermediate_size"},
                [LKS_KEY_POSITIONS] = {"max_position_embeddings"},
                [LKS_KEY_NORM_EPS] = {"layer_norm_epsilon"},
                [LKS_KEY_ACTIVATION] = {"hidden_act"},
                [LKS_KEY_ROPE_THETA] = {"rope_embedding_base"},
                [LKS_KEY_ROPE_FACTOR] = {"rope_position_scale"},
                [LKS_KEY_LIMIT] = {"gegelu_limit"},
            },
        .norm_eps = 1e-5,
        .rope_theta = 1e6,
        .unused_ids =
            (const int[][2]){
                {100256, 100256}, {100258, 100260}, {100264, 100265}, {100267, 100351}, {0}},
        LLAMA_PREFIXES,
        .rules =
            (const lks_weight_rule[LKS_ROLES]){
                [LKS_ROLE_FINAL_NORM] = {.name = "final_layernorm.weight"},
                [LKS_ROLE_FINAL_NORM_BIAS] = {.name = "final_layernorm.bias"},
                [LKS_ROLE_Q] = {"self_attn.query_key_value.weight", LKS_BY_KV_HEAD},
                [LKS_ROLE_K] = {"self_attn.query_key_value.weight", LKS_BY_KV_HEAD},
                [LKS_ROLE_V] = {"self_attn.query_key_value.weight", LKS_BY_KV_HEAD},
                [LKS_ROLE_Q_BIAS] = {"self_attn.query_key_value.bias", LKS_BY_KV_HEAD},
                [LKS_ROLE_K_BIAS] = {"self_attn.query_key_value.bias", LKS_BY_KV_HEAD},
                [LKS_ROLE_V_BIAS] = {"self_attn.query_key_value.bias", LKS_BY_KV_HEAD},
                [LKS_ROLE_OUT] = {.name = "self_attn.dense.weight"},
                [LKS_ROLE_OUT_BIAS] = {.name = "self_attn.dense.bias"},
                [LKS_ROLE_GATE] = {"mlp.up_proj.weight", LKS_BY_ROW},
                [LKS_ROLE_UP] = {"mlp.up_proj.weight", LKS_BY_ROW},
                [LKS_ROLE_GATE_BIAS] = {"mlp.up_proj.bias", LKS_BY_ROW},
                [LKS_ROLE_UP_BIAS] = {"mlp.up_proj.bias", LKS_BY_ROW},
            },
    },
    {
        .name = "BloomForCausalLM",
        .model_type = "bloom",
        .features = BIASES | LKS_LAYER_NORM | LKS_TIED_HEAD | LKS_ALIBI | LKS_EMBEDDING_NORM,
        .keys =
            (const lks_key_names[LKS_KEYS]){
                [LKS_KEY_LAYERS] = {"n_layer", "num_hidden_layers"},
                [LKS_KEY_HIDDEN] = {"hidden_size", "n_embed"},
                [LKS_KEY_HEADS] = {"n_head", "num_attention_heads"},
                [LKS_KEY_NORM_EPS] = {"layer_norm_epsilon"},
            },
        .switches =
            (const lks_switch[]){{"apply_residual_connection_post_layernorm", false, 0}, {0}},
        .norm_eps = 1e-5,
        .ffn_ratio = 4,
        .prefix = "transformer.",
        .layer_prefix = "h.",
        .rules =
            (const lks_weight_rule[LKS_ROLES]){
                [LKS_ROLE_EMBEDDING] = {.name = "word_embeddings.weight"},
                [LKS_ROLE_EMBEDDING_NORM] = {.name = "word_embeddings_layernorm.weight"},
                [LKS_ROLE_EMBEDDING_NORM_BIAS] = {.name = "word_embeddings_layernorm.bias"},
                [LKS_ROLE_FINAL_NORM] = {.name = "ln_f.weight"},
                [LKS_ROLE_FINAL_NORM_BIAS] = {.name = "ln_f.bias"},
                [LKS_ROLE_Q] = {"self_attention.query_key_value.weight", LKS_BY_KV_HEAD},
                [LKS_ROLE_K] = {"self_attention.query_key_value.weight", LKS_BY_KV_HEAD},
                [LKS_ROLE_V] = {"self_attention.query_key_value.weight", LKS_BY_KV_HEAD},
                [LKS_ROLE_Q_BIAS] = {"self_attention.query_key_value.bias", LKS_BY_KV_HEAD},
                [LKS_ROLE_K_BIAS] = {"self_attention.query_key_value.bias", LKS_BY_KV_HEAD},
                [LKS_ROLE_V_BIAS] = {"self_attention.query_key_value.bias", LKS_BY_KV_HEAD},
                [LKS_ROLE_OUT] = {.name = "self_attention.dense.weight"},
                [LKS_ROLE_OUT_BIAS] = {.name = "self_attention.dense.bias"},
                [LKS_ROLE_UP] = {.name = "mlp.dense_h_to_4h.weight"},
                [LKS_ROLE_UP_BIAS] = {.name = "mlp.dense_h_to_4h.bias"},
                [LKS_ROLE_DOWN] = {.name = "mlp.dense_4h_to_h.weight"},
                [LKS_ROLE_DOWN_BIAS] = {.name = "mlp.dense_4h_to_h.bias"},
            },
    },
    {
        .name = "GPT2LMHeadModel",
        .model_type = "gpt2",
        .features = BIASES | LKS_LAYER_NORM | LKS_TIED_HEAD | LKS_LEARNED_POSITIONS,
        .keys =
            (const lks_key_names[LKS_KEYS]){
                [LKS_KEY_LAYERS] = {"n_layer", "num_hidden_layers"},
                [LKS_KEY_HIDDEN] = {"n_embd", "hidden_size"},
                [LKS_KEY_HEADS] = {"n_head", "num_attention_heads"},
                [LKS_KEY_FFN] = {"n_inner"},
                [LKS_KEY_POSITIONS] = {"n_positions", "max_position_embeddings"},
                [LKS_KEY_NORM_EPS] = {"layer_norm_epsilon"},
                [LKS_KEY_ACTIVATION] = {"activation_function"},
            },
        .switches =
            (const lks_switch[]){
                {"scale_attn_weights", true, 0},
                {"scale_attn_by_inverse_layer_idx", false, 0},
                {"add_cross_attention", false, 0},
                {0},
            },
        .norm_eps = 1e-5,
        .ffn_ratio = 4,
        .prefix = "transformer.",
        .layer_prefix = "h.",
        .rules =
            (const lks_weight_rule[LKS_ROLES]){
                [LKS_ROLE_EMBEDDING] = {.name = "wte.weight"},
                [LKS_ROLE_POSITIONS] = {.name = "wpe.weight"},
                [LKS_ROLE_FINAL_NORM] = {.name = "ln_f.weight"},
                [LKS_ROLE_FINAL_NORM_BIAS] = {.name = "ln_f.bias"},
                [LKS_ROLE_ATTN_NORM] = {.name = "ln_1.weight"},
                [LKS_ROLE_ATTN_NORM_BIAS] = {.name = "ln_1.bias"},
                [LKS_ROLE_Q] = {"attn.c_attn.weight", LKS_TRANSPOSED},
                [LKS_ROLE_K] = {"attn.c_attn.weight", LKS_TRANSPOSED},
                [LKS_ROLE_V] = {"attn.c_attn.weight", LKS_TRANSPOSED},
                [LKS_ROLE_Q_BIAS] = {.name = "attn.c_attn.bias"},
                [LKS_ROLE_K_BIAS] = {.name = "attn.c_attn.bias"},
                [LKS_ROLE_V_BIAS] = {.name = "attn.c_attn.bias"},
                [LKS_ROLE_OUT] = {"attn.c_proj.weight", LKS_TRANSPOSED},
                [LKS_ROLE_OUT_BIAS] = {.name = "attn.c_proj.bias"},
                [LKS_ROLE_FFN_NORM] = {.name = "ln_2.weight"},
                [LKS_ROLE_FFN_NORM_BIAS] = {.name = "ln_2.bias"},
                [LKS_ROLE_UP] = {"mlp.c_fc.weight", LKS_TRANSPOSED},
                [LKS_ROLE_UP_BIAS] = {.name = "mlp.c_fc.bias"},
                [LKS_ROLE_DOWN] = {"mlp.c_proj.weight", LKS_TRANSPOSED},
                [LKS_ROLE_DOWN_BIAS] = {.name = "mlp.c_proj.bias"},
            },
        .ignored = {"attn.bias", "attn.masked_bias"},
    },
    {0},
};

const lks_weight_rule *lks_arch_rule(const lks_arch *arch, lks_role role)
{
    return arch->rules && arch->rules[role].name ? &arch->rules[role] : &llama_rules[role];
}
