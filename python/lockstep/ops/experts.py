"""A mixture-of-experts layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.ops.define import FLOATS, BadArgument, operator, read
from lockstep.ops.layers import FFN_TILE, GATED, LEAVES, leaf_bounds
from lockstep.ops.library import Struct, Tracer
from lockstep.ops.quantised import Layout


def _weight(
    name: str, x: Tensor, weight: Tensor | None, layout: Sequence[int] | None, *shape: int
) -> tuple[Tensor | None, tuple[int, ...]]:
    """The weight and its lockstep_weight_layout. A packed stack is one matrix of all its rows."""
    if weight is None or layout is None:
        return read(name, weight, x.dtype, *shape), Layout(0, 0).fields(x.new_empty(0))
    packed, n = Layout.of(layout), shape[0] * (shape[1] if len(shape) == 3 else 1)
    if (packed.n, packed.k) != (n, shape[-1]):
        raise BadArgument(f"{name} must be packed from [{n}, {shape[-1]}], not {list(layout[:2])}")
    weight = read(f"a packed {name}", weight, torch.uint8, "bytes")
    return weight, packed.fields(weight)


def _columns(weight: Tensor | None, layout: Sequence[int] | None) -> int:
    if weight is None or weight.dim() == 0:
        return 0
    return weight.shape[-1] if layout is None else Layout.of(layout).k


def _shared_bounds(width: int, leaves: int, bounds: Sequence[int] | None) -> tuple[int, ...]:
    if bounds is None and (leaves == LEAVES or width == 0):
        bounds = leaf_bounds(width // FFN_TILE, FFN_TILE)[: leaves + 1]
    if bounds is None or len(bounds) != leaves + 1 or bounds[-1] != width:
        raise BadArgument(f"shared_bounds must be {leaves + 1} columns from 0 to {width}")
    return (*bounds, *[0] * (LEAVES - leaves))


def _routes(x: Tensor, top_k: int, ids: Tensor | None, weights: Tensor | None) -> Struct:
    shape = x.shape[0], max(top_k, 0)
    if ids is None or weights is None:
        return {
            "ids": x.new_empty(shape, dtype=torch.int32),
            "weights": x.new_empty(shape, dtype=torch.float32),
        }
    return {
        "ids": read("ids", ids, torch.int32, *shape).clone(),
        "weights": read("weights", weights, torch.float32, *shape).clone(),
    }


@operator()
def experts(
    kernels: Tracer,
    x: Tensor,
    up: Tensor,
    down: Tensor,
    n_experts: int,
    top_k: int,
    router: Tensor | None = None,
    router_x: Tensor | None = None,
    router_bias: Tensor | None = None,
    expert_scale: Tensor | None = None,
    renormalise: bool = True,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    activation: str = "swiglu",
    limit: float = 0.0,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    shared_up: Tensor | None = None,
    shared_down: Tensor | None = None,
    shared_gate: Tensor | None = None,
    shared_bounds: Sequence[int] | None = None,
    first_leaf: int = 0,
    leaves: int = LEAVES,
    up_layout: Sequence[int] | None = None,
    down_layout: Sequence[int] | None = None,
    shared_up_layout: Sequence[int] | None = None,
    shared_down_layout: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    x = read("x", x, FLOATS, "rows", "hidden")
    rows, hidden = x.shape
    if activation not in GATED:
        raise BadArgument(f"activation must be one of {', '.join(GATED)}, not {activation!r}")
    if not (router is not None) == (ids is None) == (weights is None):
        raise BadArgument("pass either router, or both ids and weights")
    if leaves not in (1, 2, 4, LEAVES):
        raise BadArgument(f"there are {leaves} leaves, and must be 1, 2, 4 or 8")
    if router is not None and router_x is None:
        router_x = x

    own = (first_leaf + leaves) * n_experts // LEAVES - first_leaf * n_experts // LEAVES
    width, shared_width = _columns(down, down_layout), _columns(shared_down, shared_down_layout)
    matrices = {
        "up": _weight("up", x, up, up_layout, own, 2 * width, hidden),
        "down": _weight("down", x, down, down_layout, own, hidden, width),
        "shared_up": _weight("shared_up", x, shared_up, shared_up_layout, 2 * shared_width, hidden),
        "shared_down": _weight(
            "shared_down", x, shared_down, shared_down_layout, hidden, shared_width
        ),
    }
    args = {
        "dtype": FLOATS[x.dtype],
        "activation": GATED[activation],
        "limit": float(limit),
        "rows": rows,
        "hidden": hidden,
        "width": width,
        "experts": n_experts,
        "top_k": top_k,
        "first_leaf": first_leaf,
        "leaves": leaves,
        "x": x,
        "router_x": read("router_x", router_x, x.dtype, rows, hidden),
        "router": read("router", router, x.dtype, n_experts, hidden),
        "router_bias": read("router_bias", router_bias, torch.float32, n_experts),
        "expert_scale": read("expert_scale", expert_scale, torch.float32, n_experts),
        "renormalise": renormalise,
        **_routes(x, top_k, ids, weights),
        **{name: weight for name, (weight, _) in matrices.items()},
        **{f"{name}_layout": layout for name, (_, layout) in matrices.items()},
        "up_bias": read("up_bias", up_bias, torch.float32, own, 2 * width),
        "down_bias": read("down_bias", down_bias, torch.float32, own, hidden),
        "shared_gate": read("shared_gate", shared_gate, torch.float32, hidden),
        "shared_bounds": _shared_bounds(shared_width, leaves, shared_bounds),
        "out": x.new_empty(rows, hidden),
    }
    size = kernels.workspace_bytes("experts", x.device, args)
    args |= {"workspace": x.new_empty(size, dtype=torch.uint8), "workspace_bytes": size}
    kernels.run("experts", x.device, args)
    return args["out"], args["ids"], args["weights"]
