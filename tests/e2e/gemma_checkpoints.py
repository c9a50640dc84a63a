"""The layers of checkpoints.py's Gemma models."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import expert_checkpoints
from expert_checkpoints import Spec

if TYPE_CHECKING:
    from variants import Variant

LOCAL, GLOBAL = "sliding_attention", "full_attention"


def _heads(v: "Variant", index: int) -> tuple[int, int, bool]:
    """The KV heads, their size, and whether V has a projection."""
    kinds = v.config.get("layer_types") or [LOCAL] * (v.layers - 1) + [GLOBAL]
    if v.family == "gemma3_text" or kinds[index] == LOCAL:
        return v.kv_heads, v.head_dim, True
    own = v.config.get("per_layer_config", {}).get(str(index), {})
    return (
        own.get("num_key_value_heads", v.config["num_global_key_value_heads"]),
        own.get("head_dim", v.config["global_head_dim"]),
        not v.config["attention_k_eq_v"],
    )


def _attention(v: "Variant", at: str, index: int) -> Iterator[Spec]:
    kv_heads, size, has_v = _heads(v, index)
    q, kv = v.heads * size, kv_heads * size
    shapes = {"q": (q, v.hidden), "k": (kv, v.hidden), "o": (v.hidden, q)}
    for name, shape in (shapes | ({"v": shapes["k"]} if has_v else {})).items():
        yield f"{at}{name}_proj.weight", shape, 0, shape[1] ** -0.5
        if v.biases:
            yield f"{at}{name}_proj.bias", shape[:1], 0, 0.3
    # Gemma 3's norms add 1, and Gemma 4 does not scale its scores.
    gain = 0.3 if v.family == "gemma3_text" else 1.5 / size**0.25
    yield at + "q_norm.weight", (size,), gain, gain / 4
    yield at + "k_norm.weight", (size,), gain, gain / 4


def layer(v: "Variant", at: str) -> Iterator[Spec]:
    third = v.family == "gemma3_text"
    for name in "input", "post_attention", "pre_feedforward", "post_feedforward":
        yield f"{at}{name}_layernorm.weight", (v.hidden,), 0 if third else 1, 0.2
    yield from _attention(v, at + "self_attn.", int(at.split(".")[-2]))
    yield from expert_checkpoints.ffn(at + "mlp.", "gate_proj up_proj down_proj", v.ffn, v.hidden)
    if not third:
        yield at + "layer_scalar", (1,), 0.6, 0.1
    if not v.experts:
        return
    for side, branch in ("post", 1), ("pre", 2), ("post", 2):
        yield f"{at}{side}_feedforward_layernorm_{branch}.weight", (v.hidden,), 1, 0.2
    yield at + "router.scale", (v.hidden,), v.hidden**0.5, 3
    yield at + "router.proj.weight", (v.experts.count, v.hidden), 0, 1.5 * v.hidden**-0.5
    yield at + "router.per_expert_scale", (v.experts.count,), 1, 0.3
    yield from expert_checkpoints.stacks(at + "experts.", v.experts, v.hidden, biases=False)
