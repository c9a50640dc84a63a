"""Importing this registers Lockstep's kernels as `torch.ops.lockstep.*`; see docs/operators.md.

The functions here prepare the operators' arguments. They run once, outside any compiled graph.
"""

from lockstep.ops import experts, metadata, sampling  # noqa: F401
from lockstep.ops.attention import attention_workspace, rope_table
from lockstep.ops.layers import FFN_TILE, interleave_gate, leaf_bounds
from lockstep.ops.quantised import pack_weight

__all__ = [
    "FFN_TILE",
    "attention_workspace",
    "interleave_gate",
    "leaf_bounds",
    "pack_weight",
    "rope_table",
]
