"""The part of checkpoints.py's models that is particular to gated delta nets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from expert_checkpoints import Spec

DIM = 128


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    interval: int  # the last of every so many layers has attention instead

    def is_in(self, layer: int) -> bool:
        return (layer + 1) % self.interval != 0


def settings(net: DeltaNet) -> dict[str, Any]:
    return {
        "linear_num_key_heads": net.key_heads,
        "linear_num_value_heads": net.value_heads,
        "full_attention_interval": net.interval,
    }


def specs(family: str, net: DeltaNet, at: str, hidden: int) -> Iterator[Spec]:
    """Of the layer whose names start with `at`.

    Decays range from a few tokens to ten thousand. Later tokens also overwrite the state, at the
    rate beta, so b is made negative: its weights have a mean, as has the embedding.
    """
    at += "linear_attn."
    values = net.value_heads * DIM
    channels = 2 * net.key_heads * DIM + values
    usual, low = (0, hidden**-0.5), (-5 / hidden, hidden**-0.5)
    if family == "qwen3_next":
        yield at + "in_proj_qkvz.weight", (channels + values, hidden), *usual
        yield at + "in_proj_ba.weight", (2 * net.value_heads, hidden), *low
    else:
        yield at + "in_proj_qkv.weight", (channels, hidden), *usual
        yield at + "in_proj_z.weight", (values, hidden), *usual
        yield at + "in_proj_b.weight", (net.value_heads, hidden), *low
        yield at + "in_proj_a.weight", (net.value_heads, hidden), *usual
    yield at + "conv1d.weight", (channels, 1, 4), 0, 0.6
    yield at + "A_log", (net.value_heads,), 0, 0.5
    yield at + "dt_bias", (net.value_heads,), -5.5, 2.5
    yield at + "norm.weight", (DIM,), 1, 0.2
    yield at + "out_proj.weight", (hidden, values), 0, values**-0.5
