"""Small seeded checkpoints in the Hugging Face format, written with NumPy alone.

    python tests/e2e/checkpoints.py llama /tmp/llama

The weights are scaled so that attention and logits are far from uniform, and no gain or bias is
trivial: a wrong head, position or bias shows in the log-probabilities. variants.py lists the
models, and layouts.py says what their checkpoints hold.
"""

import argparse
import itertools
import json
import string
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from layouts import make_config, tensor_specs
from numpy.typing import NDArray
from variants import (  # noqa: F401 (tests reach them through this module)
    FAMILIES,
    GEMMA4,
    INSIDE,
    ONE_OF_EACH,
    PHI3_SMALL,
    QWEN3_5,
    TINY_RECURRENT,
    VARIANTS,
    Json,
    Variant,
    changed,
    with_windowed_layers,
)

Array = NDArray[Any]

# NumPy lacks bfloat16 and E4M3, so other types of their sizes carry their bits.
STORED_TYPES = {"float32": "F32", "float16": "F16", "uint16": "BF16", "void8": "F8_E4M3"}
STORED_TYPES |= {"int8": "I8", "uint8": "U8", "int32": "I32", "int64": "I64"}


def _narrow(values: Array, dtype: str) -> Array:
    """NumPy has no bfloat16, so its bits are kept as uint16."""
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


def make_tensors(v: Variant, seed: int = 0) -> dict[str, Array]:
    tensors = {}
    for name, shape, mean, deviation in tensor_specs(v):
        # RandomState's stream is frozen, and the committed expected values depend on it.
        random = np.random.RandomState([seed, zlib.crc32(name.encode())])
        tensors[name] = _narrow(mean + deviation * 3**0.5 * random.uniform(-1, 1, shape), v.dtype)
    return tensors


def pack(header: Json, data: bytes) -> bytes:
    """A safetensors file. Its data starts at an odd offset, which a reader must cope with."""
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    return struct.pack("<Q", len(text)) + text + data


def write_safetensors(path: Path, tensors: dict[str, Array]) -> None:
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, values in tensors.items():
        header[name] = {
            "dtype": STORED_TYPES[values.dtype.name],
            "shape": values.shape,
            "data_offsets": [end, end + values.nbytes],
        }
        end += values.nbytes
    path.write_bytes(pack(header, b"".join(values.tobytes() for values in tensors.values())))


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_weights(folder: Path, tensors: dict[str, Array], files: int = 1) -> None:
    if files == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    weight_map = {}
    for i in range(files):
        file = f"model-{i + 1:05}-of-{files:05}.safetensors"
        names = list(tensors)[i::files]
        write_safetensors(folder / file, {name: tensors[name] for name in names})
        weight_map |= dict.fromkeys(names, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _byte_characters() -> list[str]:
    """The characters that byte-level vocabularies use for the bytes 0 to 255."""
    stand_ins = itertools.count(256)
    return [
        chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(stand_ins)) for b in range(256)
    ]


def write_tokenizer(folder: Path, vocab: int) -> None:
    """Token b is byte b; then come runs of letters; the last two tokens are BOS and EOS."""
    tokens = _byte_characters()
    stems = [tokens[ord(" ")], *string.ascii_lowercase]
    merges = []
    for stem in stems:  # It grows as the loop runs.
        for letter in string.ascii_lowercase[: vocab - 2 - len(tokens)]:
            merges.append([stem, letter])
            tokens.append(stem + letter)
            stems.append(stem + letter)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    specials = [
        {"id": len(tokens) + i, "content": content, "special": True} | flags
        for i, content in enumerate(["<s>", "</s>"])
    ]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    model = {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges}
    write_json(
        folder / "tokenizer.json",
        {
            "version": "1.0",
            "added_tokens": specials,
            "normalizer": None,
            "pre_tokenizer": level,
            "post_processor": None,
            "decoder": level,
            "model": model,
        },
    )
    template = (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    write_json(
        folder / "tokenizer_config.json",
        {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template},
    )


def write(variant: str | Variant, folder: Path, *, tokenizer: bool = True, seed: int = 0) -> Path:
    """Writes one of VARIANTS, or any other Variant, and returns the folder."""
    v = VARIANTS[variant] if isinstance(variant, str) else variant
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", make_config(v))
    write_weights(folder, make_tensors(v, seed), v.files)
    if tokenizer:
        write_tokenizer(folder, v.vocab)
    return folder


def context_flags(v: Variant) -> list[str]:
    return ["--max-model-len", str(v.max_model_len)] if v.max_model_len else []


def prompt_ids(vocab: int, length: int) -> list[int]:
    """A fixed prompt, drawn from the whole vocabulary."""
    return [int(token) for token in np.random.RandomState(length).randint(vocab, size=length)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a small seeded checkpoint.")
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-tokenizer", action="store_true")
    args = parser.parse_args()
    write(args.variant, args.folder, tokenizer=not args.no_tokenizer, seed=args.seed)


if __name__ == "__main__":
    main()
