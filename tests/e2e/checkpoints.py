"""Small seeded checkpoints in the Hugging Face format, written with NumPy alone.

    python tests/e2e/checkpoints.py llama /tmp/llama

The weights are scaled so that attention and logits are far from uniform, and no gain or bias is
trivial: a wrong head, position or bias shows in the log-probabilities.
"""

import argparse
import itertools
import json
import string
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import delta_checkpoints
import expert_checkpoints
import numpy as np
from delta_checkpoints import DeltaNet
from expert_checkpoints import Experts, Spec
from gemma_checkpoints import GLOBAL, LOCAL
from gemma_checkpoints import layer as gemma_layer
from numpy.typing import NDArray

Array = NDArray[Any]
Json = dict[str, Any]

# NumPy lacks bfloat16 and E4M3, so other types of their sizes carry their bits.
STORED_TYPES = {"float32": "F32", "float16": "F16", "uint16": "BF16", "void8": "F8_E4M3"}
STORED_TYPES |= {"int8": "I8", "uint8": "U8", "int32": "I32", "int64": "I64"}


@dataclass(frozen=True)
class Variant:
    family: str = "llama"
    layers: int = 2
    hidden: int = 128
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 64
    ffn: int = 600  # not whole tiles
    vocab: int = 4500  # three blocks, the last one partly filled
    positions: int = 2048
    dtype: str = "float32"
    biases: bool = False
    tied: bool = False
    files: int = 1
    prefix: str = "model."
    experts: Experts | None = None
    delta: DeltaNet | None = None
    config: Json = field(default_factory=dict)  # merged into config.json, or its text_config
    wrapper: str = ""  # one of WRAPPERS

    # For the accuracy tests. The longest prompt crosses pages, attention spans and a prefill chunk.
    prompt_lengths: tuple[int, ...] = (1, 37, 700)
    max_model_len: int | None = None


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GPT2: Json = {"family": "gpt2", "hidden": 192, "heads": 3, "kv_heads": 3, "positions": 1024}


def longrope(pairs: int, **settings: Any) -> Json:
    """The tables change over at 256 tokens."""
    return settings | {
        "original_max_position_embeddings": 256,
        "short_factor": [1 + i / 32 for i in range(pairs)],
        "long_factor": [1 + i / 4 for i in range(pairs)],
    }


def changed(v: Variant, **settings: Any) -> Variant:
    return replace(v, config=v.config | settings)


def with_windowed_layers(v: Variant, window: int) -> Variant:
    """A full layer and then two windowed ones, which make three cache groups."""
    v = replace(v, family="qwen2", layers=3)
    return changed(v, use_sliding_window=True, sliding_window=window, max_window_layers=1)


# transformers picks longrope's table by the sequence's length, and Lockstep by --max-model-len.
BELOW: Json = {"prompt_lengths": (1, 37, 244), "max_model_len": 256}
ABOVE: Json = {"prompt_lengths": (257, 700), "max_model_len": 1024}

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
YARN_OPTIONS = {"beta_fast": 8, "beta_slow": 2, "mscale": 2.0, "mscale_all_dim": 0.5}
QWEN2 = Variant("qwen2", heads=7, kv_heads=1, tied=True, config={"rope_theta": 1e6})
QWEN3 = Variant("qwen3", heads=4, head_dim=128, config={"rope_theta": 1e6})
PHI3 = Variant(
    "phi3", hidden=288, heads=3, kv_heads=3, head_dim=96, ffn=300, config={"pad_token_id": 0}
)
PHI4_MINI = changed(
    replace(PHI3, hidden=384, kv_heads=1, head_dim=128, tied=True),
    partial_rotary_factor=0.75,
    original_max_position_embeddings=256,
    rope_scaling=longrope(48, type="longrope"),
    sliding_window=262144,
)
BLOOM = Variant("bloom", hidden=240, heads=3, kv_heads=3, head_dim=80, ffn=960, tied=True)
PHI3_SMALL = changed(
    Variant("phi3small", layers=3, hidden=384, heads=6, ffn=200, tied=True),
    blocksparse_block_size=48,
    blocksparse_num_local_blocks=2,
    blocksparse_vert_stride=5,
    blocksparse_homo_head_pattern=False,
    dense_attention_every_n_layers=2,
    gegelu_limit=1.5,
    mup_use_scaling=True,
    mup_attn_multiplier=6.0,
    mup_embedding_multiplier=10.0,
    mup_width_multiplier=1.5,
    rope_embedding_base=1000000,
    rope_position_scale=1.0,
    dummy_token_indices=list(range(1005, 4400, 10)),
)
PHI3_SMALL_128K = changed(
    replace(PHI3_SMALL, layers=2, hidden=256, heads=2, kv_heads=1, head_dim=128),
    blocksparse_block_size=64,
    blocksparse_vert_stride=4,
    mup_width_multiplier=2.0,
    rope_scaling=longrope(64, type="su", short_mscale=1.05, long_mscale=1.2),
)
WINDOWED = {"use_sliding_window": True, "sliding_window": 48}
# Its leaves have one or two experts, which are not whole tiles wide.
QWEN3_MOE = Variant("qwen3_moe", 3, heads=4, ffn=200, experts=Experts(12, 3, 40, dense_layers=(1,)))
# As in the published models, down_proj is square. The limit is low enough to matter.
GPT_OSS = changed(
    Variant("gpt_oss", biases=True, experts=Experts(16, 4, 128, "transposed")),
    sliding_window=48,
    swiglu_limit=1.5,
    rope_theta=150000,
    rope_scaling=YARN | {"factor": 8.0, "truncate": False},
)

GEMMA3 = changed(
    Variant("gemma3_text", layers=3, heads=4, ffn=200, tied=True),
    sliding_window=48,
    query_pre_attn_scalar=40,
)
GEMMA4 = changed(
    Variant("gemma4_text", layers=3, heads=4, ffn=200, tied=True),
    sliding_window=48,
    layer_types=[LOCAL, LOCAL, GLOBAL],
    final_logit_softcapping=6.0,
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    global_head_dim=128,
    num_global_key_value_heads=1,
    rope_parameters={
        LOCAL: {"rope_type": "default", "rope_theta": 1e3},
        GLOBAL: {"rope_type": "proportional", "rope_theta": 1e5, "partial_rotary_factor": 0.25},
    },
)
INSIDE: Json = {"prefix": "model.language_model."}
OUTSIDE: Json = {"prefix": "language_model.model."}
# Five of its leaves have no key head.
QWEN3_5 = Variant("qwen3_5_text", 3, ffn=200, delta=DeltaNet(3, 6, 3))
# The smallest state there is, for tests of the cache.
TINY_RECURRENT = replace(
    QWEN3_5,
    hidden=32,
    heads=2,
    kv_heads=1,
    ffn=64,
    vocab=2100,
    positions=8192,
    delta=DeltaNet(1, 1, 3),
)
QWEN3_5_WRAPPED = replace(QWEN3_5, layers=2, wrapper="qwen3_5", prompt_lengths=(2, 37), **INSIDE)
QWEN3_5_MOE = Variant(
    "qwen3_5_moe_text", heads=4, delta=DeltaNet(2, 2, 2), experts=Experts(10, 3, 64, shared=64)
)

FAMILIES = {
    "mistral": Variant("mistral", heads=4, config={"sliding_window": 200}),
    "mistral-no-window": Variant("mistral", heads=4, config={"sliding_window": None}),
    "qwen2": QWEN2,
    "qwen2-yarn": replace(changed(QWEN2, rope_scaling=YARN), positions=256),
    "qwen3": QWEN3,
    "qwen3-yarn-biases": changed(
        replace(QWEN3, biases=True), rope_scaling=YARN | YARN_OPTIONS | {"truncate": False}
    ),
    "qwen3-alternating": changed(
        replace(QWEN3, layers=4),
        **WINDOWED,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    # Four cache groups, of one layer each.
    "qwen2-late-windows": changed(replace(QWEN2, layers=4), **WINDOWED, max_window_layers=1),
    "phi3": changed(PHI3, sliding_window=255),
    "phi4-mini-short": replace(PHI4_MINI, **BELOW),
    "phi4-mini-long": replace(PHI4_MINI, **ABOVE),
    "bloom": replace(BLOOM, prefix="transformer."),
    "bloom-7-heads": replace(
        BLOOM, layers=1, hidden=448, heads=7, kv_heads=7, head_dim=64, ffn=1792, prefix=""
    ),
    "phi3small": PHI3_SMALL,
    "phi3small-grouped": changed(
        PHI3_SMALL, blocksparse_homo_head_group=True, rope_position_scale=2.0, gegelu_limit=None
    ),
    "phi3small-homogeneous": changed(
        PHI3_SMALL,
        blocksparse_homo_head_pattern=True,
        dense_attention_every_n_layers=None,
        mup_use_scaling=False,
        mup_embedding_multiplier=None,
    ),
    "phi3small-short": replace(PHI3_SMALL_128K, **BELOW),
    "phi3small-long": replace(PHI3_SMALL_128K, **ABOVE),
    "mistral3": Variant(
        "mistral", heads=4, wrapper="mistral3", config={"sliding_window": None}, **OUTSIDE
    ),
    "ministral3-wrapped": changed(
        Variant("ministral3", heads=4, positions=1024, tied=True, wrapper="mistral3", **OUTSIDE),
        rope_parameters=YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.5},
    ),
    # As Google's configs are, and as transformers 5 saves them.
    "gemma3": changed(
        replace(GEMMA3, wrapper="gemma3", **OUTSIDE),
        sliding_window_pattern=2,
        rope_local_base_freq=1e3,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma3-saved": changed(
        replace(GEMMA3, layers=2, heads=2, kv_heads=1, head_dim=256),
        layer_types=[GLOBAL, LOCAL],
        final_logit_softcapping=6.0,
        rope_parameters={
            LOCAL: {"rope_type": "default", "rope_theta": 1e3},
            GLOBAL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5},
        },
    ),
    # The published heads. Two global layers take the room of one local layer in a page.
    "gemma4": changed(
        replace(GEMMA4, layers=4, kv_heads=4, head_dim=256, wrapper="gemma4", **INSIDE),
        layer_types=[LOCAL, GLOBAL] * 2,
        global_head_dim=512,
    ),
    "gemma4-saved": changed(
        replace(GEMMA4, biases=True),
        attention_k_eq_v=False,
        per_layer_config={"2": {"head_dim": 256, "num_key_value_heads": 4}},
    ),
    "gemma4-unified": changed(
        replace(GEMMA4, family="gemma4_unified_text", wrapper="gemma4_unified", **INSIDE),
        layer_types=None,
    ),
    "gemma4-moe": replace(
        GEMMA4, wrapper="gemma4", experts=Experts(10, 3, 48, "stacked"), **INSIDE
    ),
    "qwen3_moe": changed(QWEN3_MOE, norm_topk_prob=True),
    # Some leaves have no expert, and gate_up_proj is square.
    "qwen3_moe-stacked": changed(
        replace(QWEN3_MOE, layers=2, experts=Experts(5, 2, 64, "stacked")), **WINDOWED
    ),
    "qwen2_moe-shared": Variant(
        "qwen2_moe", heads=2, ffn=100, experts=Experts(10, 4, 32, shared=200, dense_layers=(0,))
    ),
    "mixtral-1-layer": Variant("mixtral", 1, heads=2, experts=Experts(8, 2, 96, "mixtral")),
    "gpt_oss": GPT_OSS,
    "qwen3_5_text": replace(QWEN3_5, prompt_lengths=(1, 37, 2000)),
    # The delta net of Qwen3.5-27B, and its attention's heads.
    "qwen3_5-published-heads": changed(
        replace(QWEN3_5_WRAPPED, heads=6, kv_heads=1, head_dim=256, delta=DeltaNet(16, 48, 2)),
        layer_types=["linear_attention", "full_attention"],
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    ),
    "qwen3_5_moe-separate": replace(QWEN3_5_MOE, tied=True),
    "qwen3_5_moe-stacked": changed(
        replace(
            QWEN3_5_MOE, experts=Experts(10, 3, 64, "stacked", 64), wrapper="qwen3_5_moe", **INSIDE
        ),
        num_experts=10,
    ),
    "qwen3_next": replace(
        QWEN3_5_MOE,
        family="qwen3_next",
        ffn=100,
        delta=DeltaNet(2, 4, 2),
        experts=Experts(10, 4, 32, shared=64, dense_layers=(1,)),
    ),
}

# The first variant of each family but Llama and GPT-2.
ONE_OF_EACH = [name for name, v in FAMILIES.items() if name == v.family]

VARIANTS = {
    "llama": Variant(),
    "llama-bf16": Variant(dtype="bfloat16"),
    "llama-fp16": Variant(dtype="float16"),
    "llama-sharded": Variant(files=3),
    "llama-biases": Variant(biases=True),
    "llama-tied": Variant(tied=True, vocab=16500),  # some of the vocabulary on most of 8 ranks
    "llama-9-heads": Variant(heads=9, kv_heads=3, hidden=144, biases=True),
    "llama-52-heads": Variant(heads=52, kv_heads=4, hidden=208),
    "llama-1-head": Variant(heads=1, kv_heads=1, ffn=100, vocab=300),  # most ranks hold nothing
    "llama-head-80": Variant(heads=4, kv_heads=4, head_dim=80),
    "llama-head-96": Variant(heads=4, kv_heads=1, head_dim=96),
    "llama-head-128": Variant(heads=4, head_dim=128),
    "llama-head-256": Variant(heads=2, kv_heads=1, head_dim=256),
    "llama-rope-llama3": Variant(config={"rope_theta": 5e5, "rope_scaling": LLAMA3_SCALING}),
    "llama-rope-linear": Variant(
        config={"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5}}
    ),
    "gpt2": Variant(**GPT2, ffn=768, tied=True, prefix="transformer."),
    "gpt2-bare": Variant(**GPT2, ffn=200, tied=True, prefix="", dtype="float16"),
    "gpt2-untied": Variant(**GPT2, ffn=768, prefix="transformer.", dtype="bfloat16"),
} | FAMILIES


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


def _narrow(values: Array, dtype: str) -> Array:
    """NumPy has no bfloat16, so its bits are kept as uint16."""
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


def make_tensors(v: Variant, seed: int = 0) -> dict[str, Array]:
    tensors = {}
    for name, shape, mean, deviation in tensor_specs(v):
        # RandomState's stream is frozen, and the committed expected values depend on it.
        random = np.random.RandomState([seed, zlib.crc32(name.encode())])
        tensors[name] = _narrow(mean + deviation * 3**0.5 * random.uniform(-1, 1, shape), v.dtype)
    return tensors


def pack(header: Json, data: bytes) -> bytes:
    """A safetensors file. Its data starts at an odd offset, which a reader must cope with."""
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    return struct.pack("<Q", len(text)) + text + data


def write_safetensors(path: Path, tensors: dict[str, Array]) -> None:
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, values in tensors.items():
        header[name] = {
            "dtype": STORED_TYPES[values.dtype.name],
            "shape": values.shape,
            "data_offsets": [end, end + values.nbytes],
        }
        end += values.nbytes
    path.write_bytes(pack(header, b"".join(values.tobytes() for values in tensors.values())))


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_weights(folder: Path, tensors: dict[str, Array], files: int = 1) -> None:
    if files == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    weight_map = {}
    for i in range(files):
        file = f"model-{i + 1:05}-of-{files:05}.safetensors"
        names = list(tensors)[i::files]
        write_safetensors(folder / file, {name: tensors[name] for name in names})
        weight_map |= dict.fromkeys(names, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _byte_characters() -> list[str]:
    """The characters that byte-level vocabularies use for the bytes 0 to 255."""
    stand_ins = itertools.count(256)
    return [
        chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(stand_ins)) for b in range(256)
    ]


def write_tokenizer(folder: Path, vocab: int) -> None:
    """Token b is byte b; then come runs of letters; the last two tokens are BOS and EOS."""
    tokens = _byte_characters()
    stems = [tokens[ord(" ")], *string.ascii_lowercase]
    merges = []
    for stem in stems:  # It grows as the loop runs.
        for letter in string.ascii_lowercase[: vocab - 2 - len(tokens)]:
            merges.append([stem, letter])
            tokens.append(stem + letter)
            stems.append(stem + letter)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    specials = [
        {"id": len(tokens) + i, "content": content, "special": True} | flags
        for i, content in enumerate(["<s>", "</s>"])
    ]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    model = {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges}
    write_json(
        folder / "tokenizer.json",
        {
            "version": "1.0",
            "added_tokens": specials,
            "normalizer": None,
            "pre_tokenizer": level,
            "post_processor": None,
            "decoder": level,
            "model": model,
        },
    )
    template = (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    write_json(
        folder / "tokenizer_config.json",
        {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template},
    )


def write(variant: str | Variant, folder: Path, *, tokenizer: bool = True, seed: int = 0) -> Path:
    """Writes one of VARIANTS, or any other Variant, and returns the folder."""
    v = VARIANTS[variant] if isinstance(variant, str) else variant
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", make_config(v))
    write_weights(folder, make_tensors(v, seed), v.files)
    if tokenizer:
        write_tokenizer(folder, v.vocab)
    return folder


def context_flags(v: Variant) -> list[str]:
    return ["--max-model-len", str(v.max_model_len)] if v.max_model_len else []


def prompt_ids(vocab: int, length: int) -> list[int]:
    """A fixed prompt, drawn from the whole vocabulary."""
    return [int(token) for token in np.random.RandomState(length).randint(vocab, size=length)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a small seeded checkpoint.")
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-tokenizer", action="store_true")
    args = parser.parse_args()
    write(args.variant, args.folder, tokenizer=not args.no_tokenizer, seed=args.seed)


if __name__ == "__main__":
    main()
