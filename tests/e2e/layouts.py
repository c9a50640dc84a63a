"""What each family's checkpoint holds: its config, and its tensors' names and shapes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import delta_checkpoints
import expert_checkpoints
from expert_checkpoints import Spec
from gemma_checkpoints import layer as gemma_layer
from variants import OUTSIDE, Json, Variant


def _linear(
    v: Variant, name: str, n_out: int, n_in: int, gain: float = 1, *, bias: bool = False
) -> Iterator[Spec]:
    shape = (n_in, n_out) if v.family == "gpt2" else (n_out, n_in)
    yield f"{name}.weight", shape, 0, gain / n_in**0.5
    if bias or LAYOUTS[v.family].all_biases:
        yield f"{name}.bias", (n_out,), 0, 0.3


def _norm(v: Variant, name: str, mean: float = 1, deviation: float = 0.2) -> Iterator[Spec]:
    yield f"{name}.weight", (v.hidden,), mean - bool(v.delta), deviation  # Qwen3.5 adds 1.
    if LAYOUTS[v.family].all_biases:
        yield f"{name}.bias", (v.hidden,), 0, 0.2


def _table(v: Variant, name: str, rows: int) -> Spec:
    deviation = 2.5 / v.hidden**0.5
    return f"{name}.weight", (rows, v.hidden), deviation / 2 if v.delta else 0, deviation


def _attention(v: Variant, at: str) -> Iterator[Spec]:
    q, kv = v.heads * v.head_dim, v.kv_heads * v.head_dim
    qkv_bias = v.biases or v.family.startswith("qwen2")
    gate = q if v.delta else 0
    yield from _linear(v, at + "self_attn.q_proj", q + gate, v.hidden, 1.5, bias=qkv_bias)
    yield from _linear(v, at + "self_attn.k_proj", kv, v.hidden, 1.5, bias=qkv_bias)
    yield from _linear(v, at + "self_attn.v_proj", kv, v.hidden, bias=qkv_bias)
    if v.family == "gpt_oss":
        yield at + "self_attn.sinks", (v.heads,), 3, 2
    if v.family.startswith("qwen3"):
        yield at + "self_attn.q_norm.weight", (v.head_dim,), 1.5 - bool(v.delta), 0.3
        yield at + "self_attn.k_norm.weight", (v.head_dim,), 1.5 - bool(v.delta), 0.3
    yield from _linear(v, at + "self_attn.o_proj", v.hidden, q, bias=v.biases)


def _llama_layer(v: Variant, at: str) -> Iterator[Spec]:
    layer, ffn_bias = int(at.split(".")[-2]), v.biases and v.family == "llama"
    yield from _norm(v, at + "input_layernorm")
    if v.delta and v.delta.is_in(layer):
        yield from delta_checkpoints.specs(v.family, v.delta, at, v.hidden)
    else:
        yield from _attention(v, at)
    yield from _norm(v, at + "post_attention_layernorm")
    if v.experts and layer not in v.experts.dense_layers:
        yield from expert_checkpoints.specs(v.family, v.experts, at, v.hidden)
        return
    yield from _linear(v, at + "mlp.gate_proj", v.ffn, v.hidden, bias=ffn_bias)
    yield from _linear(v, at + "mlp.up_proj", v.ffn, v.hidden, bias=ffn_bias)
    yield from _linear(v, at + "mlp.down_proj", v.hidden, v.ffn, bias=ffn_bias)


def _fused_layer(v: Variant, at: str) -> Iterator[Spec]:
    layout = LAYOUTS[v.family]
    norm_1, qkv, out, norm_2, up, down = (at + name for name in layout.fused.split())
    yield from _norm(v, norm_1)
    yield from _linear(v, qkv, (v.heads + 2 * v.kv_heads) * v.head_dim, v.hidden, 1.5)
    yield from _linear(v, out, v.hidden, v.hidden)
    yield from _norm(v, norm_2)
    yield from _linear(v, up, v.ffn * (2 if layout.gated else 1), v.hidden)
    yield from _linear(v, down, v.hidden, v.ffn)


def _llama_settings(v: Variant) -> Json:
    return {
        "num_hidden_layers": v.layers,
        "hidden_size": v.hidden,
        "num_attention_heads": v.heads,
        "num_key_value_heads": v.kv_heads,
        "head_dim": v.head_dim,
        "intermediate_size": v.ffn,
        "max_position_embeddings": v.positions,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "attention_bias": v.biases,
        "mlp_bias": v.biases,
    }


def _phi3_small_settings(v: Variant) -> Json:
    absent = {"head_dim", "intermediate_size", "rms_norm_eps", "mlp_bias"}
    settings = {key: value for key, value in _llama_settings(v).items() if key not in absent}
    own = {"ff_intermediate_size": v.ffn, "hidden_act": "gegelu", "layer_norm_epsilon": 1e-5}
    return settings | own


def _gemma_settings(v: Variant) -> Json:
    absent = {"hidden_act", "mlp_bias"}
    settings = {key: value for key, value in _llama_settings(v).items() if key not in absent}
    return settings | {"hidden_activation": "gelu_pytorch_tanh"}


def _bloom_settings(v: Variant) -> Json:
    return {"n_layer": v.layers, "n_embed": v.hidden, "n_head": v.heads, "layer_norm_epsilon": 1e-5}


def _gpt2_settings(v: Variant) -> Json:
    return {
        "n_layer": v.layers,
        "n_embd": v.hidden,
        "n_head": v.heads,
        "n_inner": None if v.ffn == 4 * v.hidden else v.ffn,
        "n_positions": v.positions,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
    }


@dataclass(frozen=True)
class Layout:
    architecture: str
    settings: Callable[[Variant], Json] = _llama_settings
    outer: str = "embed_tokens layers norm"  # the embedding, the layers and the final norm
    fused: str = ""  # a layer's norm, QKV, output, norm, up and down; empty for Llama's layer
    gated: bool = True
    all_biases: bool = False  # norms too
    layer: Callable[[Variant, str], Iterator[Spec]] = _llama_layer  # unless it is fused


LAYOUTS = {
    "llama": Layout("LlamaForCausalLM"),
    "mistral": Layout("MistralForCausalLM"),
    "ministral3": Layout("Ministral3ForCausalLM"),
    "gemma3_text": Layout("Gemma3ForCausalLM", _gemma_settings, layer=gemma_layer),
    "gemma4_text": Layout("Gemma4ForCausalLM", _gemma_settings, layer=gemma_layer),
    "gemma4_unified_text": Layout("Gemma4UnifiedForCausalLM", _gemma_settings, layer=gemma_layer),
    "qwen2": Layout("Qwen2ForCausalLM"),
    "qwen3": Layout("Qwen3ForCausalLM"),
    "qwen2_moe": Layout("Qwen2MoeForCausalLM"),
    "qwen3_moe": Layout("Qwen3MoeForCausalLM"),
    "qwen3_5_text": Layout("Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": Layout("Qwen3_5MoeForCausalLM"),
    "qwen3_next": Layout("Qwen3NextForCausalLM"),
    "mixtral": Layout("MixtralForCausalLM"),
    "gpt_oss": Layout("GptOssForCausalLM"),
    "phi3": Layout(
        "Phi3ForCausalLM",
        fused="input_layernorm self_attn.qkv_proj self_attn.o_proj "
        "post_attention_layernorm mlp.gate_up_proj mlp.down_proj",
    ),
    "phi3small": Layout(
        "Phi3SmallForCausalLM",
        _phi3_small_settings,
        "embed_tokens layers final_layernorm",
        "input_layernorm self_attn.query_key_value self_attn.dense "
        "post_attention_layernorm mlp.up_proj mlp.down_proj",
        all_biases=True,
    ),
    "bloom": Layout(
        "BloomForCausalLM",
        _bloom_settings,
        "word_embeddings h ln_f",
        "input_layernorm self_attention.query_key_value self_attention.dense "
        "post_attention_layernorm mlp.dense_h_to_4h mlp.dense_4h_to_h",
        gated=False,
        all_biases=True,
    ),
    "gpt2": Layout(
        "GPT2LMHeadModel",
        _gpt2_settings,
        "wte h ln_f",
        "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj",
        gated=False,
        all_biases=True,
    ),
}


# transformers builds these encoders, and makes up their weights.
ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 2}
QWEN_ENCODER: Json = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
QWEN_ENCODER |= {"out_hidden_size": 128, "num_position_embeddings": 4, "patch_size": 2}
WRAPPERS: dict[str, tuple[str, Json | None]] = {
    "mistral3": ("Mistral3ForConditionalGeneration", ENCODER),
    "gemma3": ("Gemma3ForConditionalGeneration", ENCODER),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", QWEN_ENCODER),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", QWEN_ENCODER),
    "gemma4": ("Gemma4ForConditionalGeneration", None),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", None),
}


def _wrap(v: Variant, text: Json) -> Json:
    architecture, encoder = WRAPPERS[v.wrapper]
    del text["architectures"]
    outer = {key: text.pop(key) for key in ("eos_token_id", "torch_dtype")}
    outer |= {"model_type": v.wrapper, "architectures": [architecture]}
    return outer | {"tie_word_embeddings": v.tied, "text_config": text, "vision_config": encoder}


def make_config(v: Variant) -> Json:
    layout = LAYOUTS[v.family]
    names = {"model_type": v.family, "architectures": [layout.architecture]}
    common = {
        "vocab_size": v.vocab,
        "bos_token_id": v.vocab - 2,
        "eos_token_id": v.vocab - 1,
        "tie_word_embeddings": v.tied,
        "torch_dtype": v.dtype,
    }
    experts = expert_checkpoints.settings(v.family, v.experts) if v.experts else {}
    delta = delta_checkpoints.settings(v.delta) if v.delta else {}
    config = names | layout.settings(v) | experts | delta | common | v.config
    return _wrap(v, config) if v.wrapper else config


def tensor_specs(v: Variant) -> Iterator[Spec]:
    layout = LAYOUTS[v.family]
    embedding, layers, final_norm = (v.prefix + name for name in layout.outer.split())
    yield _table(v, embedding, v.vocab)
    if v.family == "gpt2":
        yield _table(v, v.prefix + "wpe", v.positions)
    if v.family == "bloom":
        yield from _norm(v, embedding + "_layernorm")
    for layer in range(v.layers):
        yield from (_fused_layer if layout.fused else layout.layer)(v, f"{layers}.{layer}.")
    if v.family in ("bloom", "phi3small"):
        # Their embeddings are so loud that with positive gains a token would only predict itself.
        yield from _norm(v, final_norm, 0, 1)
    elif layout.layer is gemma_layer:
        yield from _norm(v, final_norm, -1 if v.family == "gemma3_text" else 0, 1)
    else:
        yield from _norm(v, final_norm)
    if not v.tied:
        yield _table(
            v, "language_model.lm_head" if v.prefix == OUTSIDE["prefix"] else "lm_head", v.vocab
        )
