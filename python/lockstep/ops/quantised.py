"""Quantised weights, for the GEMMs."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.ops import library
from lockstep.ops.define import FLOATS, BadArgument, read

FORMATS = {"uint4": 1, "uint8": 2, "e2m1": 3, "e4m3": 4}


class Layout(NamedTuple):
    """What a GEMM must know of a packed weight. It takes this as a list of integers."""

    n: int
    k: int
    format: int = 0  # dense
    group: int = 0
    phase: int = 0
    scale_dtype: int = 0
    fp8_input: int = 0

    @classmethod
    def of(cls, numbers: Sequence[int]) -> "Layout":
        if len(numbers) != len(cls._fields) or not numbers[2]:
            raise BadArgument(f"layout must be what pack_weight returned, not {list(numbers)}")
        return cls(*numbers)

    def fields(self, weight: Tensor) -> tuple[int, ...]:
        """As lockstep_weight_layout has them."""
        return self.format, self.group, self.phase, self.scale_dtype, weight.numel(), self.fp8_input

    def fp8_workspace(self, x: Tensor) -> Tensor | None:
        size = (x.shape[0] + 7) * (self.k + 1184)  # LOCKSTEP_FP8_WORKSPACE_BYTES
        return x.new_empty(size, dtype=torch.uint8) if self.fp8_input else None


def pack_weight(
    format: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    group: int = 0,
    phase: int = 0,
    fp8_input: bool = False,
) -> tuple[Tensor, list[int]]:
    """The `weight` and `layout` of a GEMM, on the device of `codes`. The CPU does the work."""
    if format not in FORMATS:
        raise BadArgument(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    if format == "e4m3" and codes.dtype == torch.float8_e4m3fn:
        codes = codes.view(torch.uint8)
    on_host = read("codes", codes, torch.uint8, "n", "k").cpu()
    n, k = codes.shape
    size = ctypes.c_int64()
    shape = {"format": FORMATS[format], "n": n, "k": k, "group": group, "phase": phase}
    arrays = dict.fromkeys(["codes", "scales", "zeros", "packed"])
    last = {"bytes": ctypes.addressof(size)}
    library.call("pack_weight", shape | arrays | last)

    groups = 0 if k == 0 else (phase + k - 1) // group + 1 if group else 1
    packed = torch.empty(size.value, dtype=torch.uint8, device="cpu")
    arrays = {
        "codes": on_host,
        "scales": read("scales", scales, FLOATS, n, groups).float().cpu(),
        "zeros": None if zeros is None else read("zeros", zeros, torch.uint8, n, groups).cpu(),
        "packed": packed,
    }
    library.call("pack_weight", shape | arrays | last)
    layout = Layout(n, k, FORMATS[format], group, phase, FLOATS[scales.dtype], int(fp8_input))
    return packed.to(codes.device), list(layout)
