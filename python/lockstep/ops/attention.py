"""RoPE, the paged cache and attention.

A cache is [pages, 2, kv_heads, page_size, head_dim]. An FP8 one has scales beside it,
[pages, kv_heads, page_size, 2].
"""

import ctypes
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.ops.define import FLOATS, BadArgument, check, operator, read, written
from lockstep.ops.library import Kernels, Struct, Tracer, call

SPARSE_FIELDS = (
    "sparse_block",
    "local_blocks",
    "vertical_stride",
    "heads_per_offset",
    "offset_step",
)


def rope_table(folder: str | os.PathLike[str], positions: int, layer: int = 0) -> Tensor:
    """The server's [positions, rotary_dim] table for the config.json in `folder`, on the CPU."""
    path, dim = ctypes.create_string_buffer(os.fsencode(folder)), ctypes.c_int64()
    args = {
        "folder": ctypes.addressof(path),
        "positions": positions,
        "table": None,
        "rotary_dim": ctypes.addressof(dim),
        "layer": layer,
    }
    call("rope_table", args)
    table = torch.empty(positions, dim.value, dtype=torch.float32, device="cpu")
    call("rope_table", {**args, "table": table})
    return table


def _check_cache(
    kv_cache: Tensor, kv_scales: Tensor | None, dtype: torch.dtype, head_dim: int
) -> None:
    if (kv_cache.dtype == torch.float8_e4m3fn) != (kv_scales is not None):
        raise BadArgument("a kv_cache of torch.float8_e4m3fn and kv_scales go together")
    element = dtype if kv_scales is None else kv_cache.dtype
    check("kv_cache", kv_cache, element, "pages", 2, "kv_heads", "page_size", head_dim)
    if kv_cache.shape[0] == 0 or not kv_cache[0, 0].is_contiguous():
        raise BadArgument("kv_cache must have pages, and their keys and values must be contiguous")
    if kv_scales is not None:
        written("kv_scales", kv_scales, dtype, kv_cache.shape[0], *kv_cache.shape[2:4], 2)


def _scales(kv_scales: Tensor | None) -> Struct:
    return {
        "kv_scales": kv_scales,
        "scale_stride": 0 if kv_scales is None else kv_scales[0].numel(),
    }


def _rope_append(
    kernels: Tracer,
    qkv: Tensor,
    positions: Tensor | None,
    table: Tensor | None,
    kv_cache: Tensor | None = None,
    slots: Tensor | None = None,
    bias: Tensor | None = None,
    gains: tuple[Tensor | None, Tensor | None] = (None, None),
    eps: float = 0.0,
    kv_scales: Tensor | None = None,
    fixed_scales: Tensor | None = None,
    proportional: bool = False,
    v_norm: bool = False,
    q_scales: Tensor | None = None,
) -> None:
    rows, heads, head_dim = qkv.shape
    if kv_cache is not None:
        _check_cache(kv_cache, kv_scales, qkv.dtype, head_dim)
    pages, _, kv_heads, page_size, _ = [0] * 5 if kv_cache is None else kv_cache.shape
    if heads < 2 * kv_heads:
        raise BadArgument(f"qkv has {heads} heads, too few for {kv_heads} of keys and of values")
    table = read("table", table, torch.float32, "positions", "rotary_dim")
    args = {
        "dtype": FLOATS[qkv.dtype],
        "rows": rows,
        "q_heads": heads - 2 * kv_heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "qkv": qkv,
        "bias": read("bias", bias, torch.float32, heads * head_dim),
        "q_gain": read("q_gain", gains[0], torch.float32, head_dim),
        "k_gain": read("k_gain", gains[1], torch.float32, head_dim),
        "eps": float(eps),
        "rotary_dim": 0 if table is None else table.shape[1],
        "table_rows": 0 if table is None else table.shape[0],
        "table": table,
        "positions": read("positions", positions, torch.int32, rows),
        "slots": read("slots", slots, torch.int32, rows),
        "k_cache": kv_cache,
        "v_cache": None if kv_cache is None else kv_cache[:, 1],
        "pages": pages,
        "page_size": page_size,
        "page_stride": 0 if kv_cache is None else kv_cache.stride(0),
        **_scales(kv_scales),
        "fixed_scales": read("fixed_scales", fixed_scales, torch.float32, kv_heads, 2),
        "proportional": proportional,
        "v_norm": v_norm,
        "q_scales": read(
            "q_scales", q_scales, torch.float32, 0 if table is None else table.shape[0]
        ),
    }
    kernels.run("rope_append", qkv.device, args)


@operator("qkv", "kv_cache", "kv_scales")
def rope_append(
    kernels: Tracer,
    qkv: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    positions: Tensor | None = None,
    table: Tensor | None = None,
    bias: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    eps: float = 1e-6,
    kv_scales: Tensor | None = None,
    fixed_scales: Tensor | None = None,
    proportional: bool = False,
    v_norm: bool = False,
    q_scales: Tensor | None = None,
) -> None:
    written("qkv", qkv, FLOATS, "rows", "q_heads + 2 * kv_heads", "head_dim")
    sources = qkv, positions, table, kv_cache, slots, bias, (q_gain, k_gain), eps
    _rope_append(kernels, *sources, kv_scales, fixed_scales, proportional, v_norm, q_scales)


@operator()
def rope(kernels: Tracer, x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    check("x", x, FLOATS, "rows", "heads", "head_dim")
    out = x.clone(memory_format=torch.contiguous_format)
    _rope_append(kernels, out, positions, table)
    return out


@operator("kv_cache", "kv_scales")
def cache_append(
    kernels: Tracer,
    k: Tensor,
    v: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    kv_scales: Tensor | None = None,
    fixed_scales: Tensor | None = None,
) -> None:
    check(
        "kv_cache",
        kv_cache,
        [*FLOATS, torch.float8_e4m3fn],
        "pages",
        2,
        "kv_heads",
        "page_size",
        "head_dim",
    )
    check(
        "k",
        k,
        kv_cache.dtype if kv_cache.dtype in FLOATS else FLOATS,
        "rows",
        kv_cache.shape[2],
        kv_cache.shape[4],
    )
    check("v", v, k.dtype, *k.shape)
    both = torch.cat([k, v], 1).contiguous()
    _rope_append(
        kernels, both, None, None, kv_cache, slots, kv_scales=kv_scales, fixed_scales=fixed_scales
    )


def attention_workspace(
    max_sequences: int,
    max_rows: int,
    max_indices: int,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    page_size: int,
    device: torch.device | str,
    first_head: int = 0,
    group: int = 0,
) -> Tensor:
    """Room for the plan of any batch with at most so many sequences, rows and kv_indices."""
    sizes = {"sequences": max_sequences, "rows": max_rows, "max_q_len": 0, "n_indices": max_indices}
    arrays = dict.fromkeys(["qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len"])
    heads = _heads(q_heads, kv_heads, head_dim, page_size, first_head, group)
    size = Kernels().workspace_bytes("attention", torch.device(device), sizes | arrays | heads)
    return torch.zeros(size, dtype=torch.uint8, device=device)


def _heads(*values: int) -> Struct:
    names = ["q_heads", "kv_heads", "head_dim", "page_size", "first_head", "group"]
    return dict(zip(names, values, strict=True))


def _batch(
    workspace: Tensor,
    arrays: tuple[Tensor, Tensor, Tensor, Tensor],
    rows: int,
    max_q_len: int,
    heads: Struct,
    window: int,
    block_sparse: Sequence[int] | None,
    fp8_cache: bool,
) -> Struct:
    qo_indptr, kv_indptr, kv_indices, kv_last_page_len = arrays
    kv_indices = read("kv_indices", kv_indices, torch.int32, "indices")
    kv_last_page_len = read("kv_last_page_len", kv_last_page_len, torch.int32, "sequences")
    sequences = kv_last_page_len.shape[0]
    if block_sparse is not None and len(block_sparse) != len(SPARSE_FIELDS):
        raise BadArgument(f"block_sparse must be [{', '.join(SPARSE_FIELDS)}]")
    return {
        "sequences": sequences,
        "rows": rows,
        "max_q_len": max_q_len,
        "n_indices": kv_indices.shape[0],
        "qo_indptr": read("qo_indptr", qo_indptr, torch.int32, sequences + 1),
        "kv_indptr": read("kv_indptr", kv_indptr, torch.int32, sequences + 1),
        "kv_indices": kv_indices,
        "kv_last_page_len": kv_last_page_len,
        **heads,
        "window": window,
        **dict(zip(SPARSE_FIELDS, block_sparse or [0] * len(SPARSE_FIELDS), strict=True)),
        "workspace": written("workspace", workspace, torch.uint8, "bytes"),
        "workspace_bytes": workspace.shape[0],
        "fp8_cache": fp8_cache,
    }


@operator("workspace")
def attention_plan(
    kernels: Tracer,
    workspace: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    rows: int,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    page_size: int,
    max_q_len: int = 0,
    window: int = 0,
    block_sparse: Sequence[int] | None = None,
    first_head: int = 0,
    group: int = 0,
    fp8_cache: bool = False,
) -> None:
    arrays = (qo_indptr, kv_indptr, kv_indices, kv_last_page_len)
    heads = _heads(q_heads, kv_heads, head_dim, page_size, first_head, group)
    batch = _batch(workspace, arrays, rows, max_q_len, heads, window, block_sparse, fp8_cache)
    kernels.run("attention_plan", workspace.device, batch)


@operator("workspace")
def attention_run(
    kernels: Tracer,
    workspace: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    q: Tensor,
    kv_cache: Tensor,
    scale: float = 0.0,
    alibi_slopes: Tensor | None = None,
    max_q_len: int = 0,
    window: int = 0,
    block_sparse: Sequence[int] | None = None,
    first_head: int = 0,
    group: int = 0,
    fp8_cache: bool = False,
    sinks: Tensor | None = None,
    kv_scales: Tensor | None = None,
) -> Tensor:
    check("q", q, FLOATS, "rows", "q_heads", "head_dim")
    rows, q_heads, head_dim = q.shape
    _check_cache(kv_cache, kv_scales, q.dtype, head_dim)
    pages, _, kv_heads, page_size, _ = kv_cache.shape
    # The queries of a fused qkv are read where they are.
    if q.stride(0) < q_heads * head_dim or q.stride(0) % 8 or q.stride()[1:] != (head_dim, 1):
        q = q.clone(memory_format=torch.contiguous_format)
    arrays = (qo_indptr, kv_indptr, kv_indices, kv_last_page_len)
    heads = _heads(q_heads, kv_heads, head_dim, page_size, first_head, group)
    batch = _batch(workspace, arrays, rows, max_q_len, heads, window, block_sparse, fp8_cache)
    out = q.new_zeros(rows, q_heads, head_dim)
    args = {
        "dtype": FLOATS[q.dtype],
        "q": q,
        "q_stride": q.stride(0),
        "k_cache": kv_cache,
        "v_cache": kv_cache[:, 1],
        "pages": pages,
        "page_stride": kv_cache.stride(0),
        "scale": float(scale),
        "alibi_slopes": read("alibi_slopes", alibi_slopes, torch.float32, q_heads),
        "out": out,
        "sinks": read("sinks", sinks, torch.float32, q_heads),
        **_scales(kv_scales),
    }
    kernels.run("attention_run", q.device, batch, args)
    return out
