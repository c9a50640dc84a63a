"""The models that checkpoints.py can write: their shapes and settings."""

from dataclasses import dataclass, field, replace
from typing import Any

from delta_checkpoints import DeltaNet
from expert_checkpoints import Experts
from gemma_checkpoints import GLOBAL, LOCAL

Json = dict[str, Any]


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
