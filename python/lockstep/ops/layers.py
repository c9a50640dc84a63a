"""The GEMMs and the norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.ops.define import FLOATS, BadArgument, operator, read, round_up, written
from lockstep.ops.library import Tracer
from lockstep.ops.quantised import Layout
from lockstep.ops.sampling import VOCAB_BLOCK

LEAVES = 8
FFN_TILE = 64
GATE_RUN = 8
PLAIN, FLOAT32 = 0, 1
GATED = {"swiglu": 3, "gegelu": 4, "gelu_mul": 5}
ACTIVATIONS = {"gelu": 2, **GATED}


def leaf_bounds(units: int, width: int) -> list[int]:
    """The server's bounds for linear_tree, over `units` heads or FFN tiles of `width` columns."""
    return [leaf * units // LEAVES * width for leaf in range(LEAVES + 1)]


def interleave_gate(gate: Tensor, up: Tensor) -> Tensor:
    """The weight, or bias, of a gated GEMM, with zeros to fill its last FFN_TILE."""
    both = torch.stack([gate, up])
    padding = both.new_zeros(2, -len(gate) % FFN_TILE, *gate.shape[1:])
    runs = torch.cat([both, padding], 1).unflatten(1, (-1, GATE_RUN))
    return runs.transpose(0, 1).flatten(0, 2)


def _operands(
    x: Tensor, weight: Tensor, layout: Sequence[int] | None
) -> tuple[Tensor, Tensor, Layout]:
    if layout is None:
        x = read("x", x, FLOATS, "rows", "k")
        weight = read("weight", weight, x.dtype, "n", x.shape[1])
        return x, weight, Layout(*weight.shape)
    packed = Layout.of(layout)
    x = read("x", x, FLOATS, "rows", packed.k)
    return x, read("a packed weight", weight, torch.uint8, "bytes"), packed


def _product(
    kernels: Tracer,
    x: Tensor,
    weight: Tensor,
    layout: Layout,
    output: int,
    out: Tensor,
    bias: Tensor | None = None,
    limit: float = 0.0,
    cap: float = 0.0,
) -> Tensor:
    rows, n, k = x.shape[0], layout.n, layout.k
    args = {
        "dtype": FLOATS[x.dtype],
        "output": output,
        "rows": rows,
        "n": n,
        "k": k,
        "x": x,
        "weight": weight,
        "bias": read("bias", bias, torch.float32, n),
        "limit": float(limit),
        "out": out,
        "out_stride": out.shape[1],
        "workspace": x.new_empty(rows, n) if output > FLOAT32 else None,
        "layout": layout.fields(weight),
        "fp8_workspace": layout.fp8_workspace(x),
        "cap": float(cap),
    }
    kernels.run("linear", x.device, args)
    return out


@operator()
def linear(
    kernels: Tracer,
    x: Tensor,
    weight: Tensor,
    activation: str | None = None,
    bias: Tensor | None = None,
    limit: float = 0.0,
    layout: Sequence[int] | None = None,
) -> Tensor:
    x, weight, shape = _operands(x, weight, layout)
    if activation is not None and activation not in ACTIVATIONS:
        raise BadArgument(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    columns = shape.n // (2 if activation in GATED else 1)
    output = PLAIN if activation is None else ACTIVATIONS[activation]
    return _product(
        kernels, x, weight, shape, output, x.new_empty(x.shape[0], columns), bias, limit
    )


@operator()
def logits(
    kernels: Tracer,
    x: Tensor,
    weight: Tensor,
    layout: Sequence[int] | None = None,
    cap: float = 0.0,
) -> Tensor:
    """The rows are spaced as the sampler wants them."""
    x, weight, shape = _operands(x, weight, layout)
    vocab = shape.n
    out = x.new_empty(x.shape[0], round_up(vocab, VOCAB_BLOCK), dtype=torch.float32)
    return _product(kernels, x, weight, shape, FLOAT32, out, cap=cap)[:, :vocab]


@operator()
def linear_tree(
    kernels: Tracer,
    x: Tensor,
    weight: Tensor,
    bounds: Sequence[int],
    layout: Sequence[int] | None = None,
) -> Tensor:
    x, weight, shape = _operands(x, weight, layout)
    rows, n, k, leaves = x.shape[0], shape.n, shape.k, len(bounds) - 1
    if leaves not in (1, 2, 4, LEAVES) or bounds[-1] != k:
        raise BadArgument(f"bounds must be 2, 3, 5 or 9 columns from 0 to {k}, not {list(bounds)}")
    out = x.new_empty(rows, n)
    args = {
        "dtype": FLOATS[x.dtype],
        "rows": rows,
        "n": n,
        "leaves": leaves,
        "bounds": (*bounds, *[0] * (LEAVES - leaves)),
        "x": x,
        "weight": weight,
        "out": out,
        "workspace": x.new_empty(leaves, rows, n),
        "layout": shape.fields(weight),
        "fp8_workspace": shape.fp8_workspace(x),
    }
    kernels.run("linear_tree", x.device, args)
    return out


@operator("residual")
def add_norm(
    kernels: Tracer,
    x: Tensor,
    residual: Tensor,
    gain: Tensor,
    eps: float,
    bias: Tensor | None = None,
    shift: Tensor | None = None,
    layer_norm: bool = False,
    branch_gain: Tensor | None = None,
    layer_scalar: Tensor | None = None,
) -> Tensor:
    x = read("x", x, FLOATS, "rows", "hidden")
    rows, hidden = x.shape
    out = x.new_empty(rows, hidden)
    args = {
        "dtype": FLOATS[x.dtype],
        "norm": layer_norm,
        "rows": rows,
        "hidden": hidden,
        "eps": float(eps),
        "x": x,
        "residual": written("residual", residual, torch.float32, rows, hidden),
        "gain": read("gain", gain, torch.float32, hidden),
        "shift": read("shift", shift, torch.float32, hidden),
        "bias": read("bias", bias, torch.float32, hidden),
        "out": out,
        "branch_gain": read("branch_gain", branch_gain, torch.float32, hidden),
        "layer_scalar": read("layer_scalar", layer_scalar, torch.float32, 1),
    }
    kernels.run("add_norm", x.device, args)
    return out


@operator()
def norm(
    kernels: Tracer,
    x: Tensor,
    gain: Tensor,
    eps: float,
    shift: Tensor | None = None,
    layer_norm: bool = False,
) -> Tensor:
    residual = x.new_zeros(x.shape, dtype=torch.float32)
    return add_norm(kernels, x, residual, gain, eps, None, shift, layer_norm)
