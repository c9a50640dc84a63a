"""The values of a made-up checkpoint: bfloat16, gpt-oss's MXFP4, and compressed-tensors' FP8 by
rows and 4-bit groups. Each tensor repeats one block of random bytes."""

import functools
import math
import random
import struct
from collections.abc import Iterator
from typing import NamedTuple

from . import Json

BLOCK_BYTES = 2 * 1_000_003  # twice a prime, so that rows differ
ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "I32": 4, "I64": 8}

# Upper bytes of bfloat16. Sizes of 2^-9 to 2^-5, and 0.5 to 2 in a norm, keep activations near 1.
WEIGHT_BYTES, NORM_BYTES = b"\x3b\x3c\xbb\xbc", b"\x3f"
# Random layers make a sequence's tokens ever more alike, and so their routes. An embedding of 8 to
# 32 keeps them apart.
LOUD_BYTES = b"\x41\xc1"

# Codes, and the scales that take them to about those sizes.
ANY_BYTES, MXFP4_SCALES = bytes(range(256)), bytes([127 - 8, 127 - 7])
E4M3_CODES, E4M3_SCALES = bytes(range(0x58, 0x78)) + bytes(range(0xD8, 0xF8)), b"\x38"
INT4_NIBBLES, INT4_SCALES = (3, 4, 5, 6, 6, 7, 7, 7, 9, 9, 9, 10, 10, 11, 12, 13), b"\x3b"
INT4_CODES = bytes(16 * high + low for high in INT4_NIBBLES for low in INT4_NIBBLES)


@functools.cache
def random_block(dtype: str, choices: bytes) -> memoryview:
    """Twice over, so that a whole block can be read from any of its values."""
    block = bytearray(random.Random(0).randbytes(BLOCK_BYTES))
    chosen = slice(1, None, 2) if dtype == "BF16" else slice(None)
    block[chosen] = block[chosen].translate(choices * (256 // len(choices)))
    return memoryview(2 * block)


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    values: bytes  # to choose from: upper bytes for BF16. For I64 they are the whole content.

    def count_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def content(self, seed: str) -> Iterator[bytes | memoryview]:
        if self.dtype == "I64":
            yield self.values
            return
        start = 2 * random.Random(seed).randrange(BLOCK_BYTES // 2)
        block = random_block(self.dtype, self.values)[start:]
        for left in range(self.count_bytes(), 0, -BLOCK_BYTES):
            yield block[: min(left, BLOCK_BYTES)]


def group_size(config: Json) -> int | None:
    """Of compressed-tensors' 4-bit weights, or 0 for its FP8. None for any other format."""
    match config.get("quantization_config"):
        case {
            "quant_method": "compressed-tensors",
            "ignore": ["lm_head"],
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}, **others},
        } if not others:
            match weights:
                case {"type": "float", "num_bits": 8, "strategy": "channel"}:
                    return 0
                case {"type": "int", "num_bits": 4, "symmetric": True, "group_size": int(size)}:
                    return size if size > 0 else None
    return None


def can_store(config: Json) -> bool:
    match config:
        case {"model_type": "gpt_oss", "quantization_config": quantization}:
            return isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    return group_size(config) is not None


def quantised(name: str, rows: int, columns: int, group: int) -> dict[str, Tensor]:
    if not group:
        return {
            name: Tensor("F8_E4M3", (rows, columns), E4M3_CODES),
            f"{name}_scale": Tensor("BF16", (rows, 1), E4M3_SCALES),
        }
    return {
        f"{name}_packed": Tensor("I32", (rows, columns // 8), INT4_CODES),
        f"{name}_scale": Tensor("BF16", (rows, math.ceil(columns / group)), INT4_SCALES),
        f"{name}_shape": Tensor("I64", (2,), struct.pack("<2q", rows, columns)),
    }


def store(config: Json, shapes: dict[str, tuple[int, ...]], loud: bool) -> dict[str, Tensor]:
    """With `loud`, the embedding is large."""
    group = group_size(config)
    endings = {
        "norm.weight": ("BF16", NORM_BYTES),
        "embed_tokens.weight": ("BF16", LOUD_BYTES if loud else WEIGHT_BYTES),
        "_blocks": ("U8", ANY_BYTES),
        "_scales": ("U8", MXFP4_SCALES),
        "": ("BF16", WEIGHT_BYTES),
    }
    tensors: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        if group is not None and name.endswith("_proj.weight"):
            tensors |= quantised(name, shape[0], shape[1], group)
        else:
            dtype, values = next(kind for end, kind in endings.items() if name.endswith(end))
            tensors[name] = Tensor(dtype, shape, values)
    return tensors
