"""The part of checkpoints.py's models that is particular to mixtures of experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# name, shape, mean, standard deviation
Spec = tuple[str, tuple[int, ...], float, float]


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    layout: str = "separate"  # or stacked, transposed or mixtral
    shared: int = 0  # the shared expert's width
    dense_layers: tuple[int, ...] = ()


def settings(family: str, e: Experts) -> dict[str, Any]:
    """Published Qwen configs say num_experts, where transformers writes num_local_experts."""
    if family == "gemma4_text":
        sizes = {"num_experts": e.count, "top_k_experts": e.top_k, "moe_intermediate_size": e.width}
        return sizes | {"enable_moe_block": True}
    published = family.startswith("qwen") and e.layout == "separate"
    out: dict[str, Any] = {"num_experts" if published else "num_local_experts": e.count}
    out["num_experts_per_tok"] = e.top_k
    if not family.startswith("qwen"):
        return out | {"intermediate_size": e.width}
    out |= {"moe_intermediate_size": e.width, "mlp_only_layers": list(e.dense_layers)}
    return out | ({"shared_expert_intermediate_size": e.shared} if e.shared else {})


def ffn(at: str, names: str, width: int, hidden: int) -> Iterator[Spec]:
    gate, up, down = names.split()
    yield f"{at}{gate}.weight", (width, hidden), 0, hidden**-0.5
    yield f"{at}{up}.weight", (width, hidden), 0, hidden**-0.5
    yield f"{at}{down}.weight", (hidden, width), 0, 2 * width**-0.5


def stacks(at: str, e: Experts, hidden: int, biases: bool) -> Iterator[Spec]:
    for name, n_out, n_in in ("gate_up_proj", 2 * e.width, hidden), ("down_proj", hidden, e.width):
        shape = (n_in, n_out) if e.layout == "transposed" else (n_out, n_in)
        yield at + name, (e.count, *shape), 0, 1.2 * n_in**-0.5
        if biases:
            yield f"{at}{name}_bias", (e.count, n_out), 0, 0.3


def specs(family: str, e: Experts, at: str, hidden: int) -> Iterator[Spec]:
    """Of the FFN in the layer whose names start with `at`."""
    usual, mixtral = "gate_proj up_proj down_proj", e.layout == "mixtral"
    at += "block_sparse_moe." if mixtral else "mlp."
    router = at + ("router" if family == "gpt_oss" else "gate")
    yield f"{router}.weight", (e.count, hidden), 0, 1.5 * hidden**-0.5
    if family == "gpt_oss":
        yield f"{router}.bias", (e.count,), 0, 0.5
    if e.layout in ("stacked", "transposed"):
        yield from stacks(at + "experts.", e, hidden, biases=family == "gpt_oss")
    else:
        for i in range(e.count):
            yield from ffn(f"{at}experts.{i}.", "w1 w3 w2" if mixtral else usual, e.width, hidden)
    if e.shared:
        yield from ffn(at + "shared_expert.", usual, e.shared, hidden)
        yield at + "shared_expert_gate.weight", (1, hidden), 0, 1.5 * hidden**-0.5
