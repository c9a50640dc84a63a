"""A model's perplexity on a text, in bfloat16 and in each quantised mode, as a Markdown table.

    python tests/reference/perplexity.py MODEL_FOLDER TEXT_FILE [FLAGS OF lockstep generate]

For the other formats, compressed-tensors quantises the model, with no calibration.
"""

import argparse
import json
import math
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import compress
import tokenizers

ROOT = Path(__file__).resolve().parents[2]

WEIGHTS = "--quantization", "fp8", "--activation-dtype"
CACHE = "--kv-cache-dtype", "fp8"
MODES = {
    "`--quantization fp8`": (*WEIGHTS, "model"),
    "The same with `--activation-dtype fp8`": (*WEIGHTS, "fp8"),
    "`--kv-cache-dtype fp8`": CACHE,
    "All three": (*WEIGHTS, "fp8", *CACHE),
}

# name: (a preset of compressed-tensors, changes to it)
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "FP8, a scale for each tensor": ("FP8", {}),
    "FP8 in blocks of 128 x 128": ("FP8_BLOCK", {}),
    "8-bit integers, groups of 64": ("W8A16", {"group_size": 64}),
    "4-bit integers, groups of 64": ("W4A16", {"group_size": 64}),
    "4-bit integers, groups of 64, asymmetric": ("W4A16_ASYM", {"group_size": 64}),
    "NVFP4": ("NVFP4A16", {}),
    "MXFP4": ("MXFP4A16", {}),
}


def perplexity(lockstep: Path, folder: Path, tokens: list[int], *flags: str) -> float:
    request = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    command = [str(lockstep), "generate", str(folder), "--input", "-", "--dtype", "bfloat16"]
    command += ["--max-model-len", str(len(tokens) + 1), "--max-num-seqs", "1", *flags]
    output = subprocess.check_output(command, input=json.dumps(request), text=True)
    return math.exp(-statistics.fmean(json.loads(output)["prompt_logprobs"][1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Perplexity under each quantised format.")
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048, help="from the start of the text")
    parser.add_argument("--lockstep", type=Path, default=ROOT / "build" / "bin" / "lockstep")
    parser.add_argument("--modes-only", action="store_true", help="leave the other formats out")
    args, own_flags = parser.parse_known_args()
    tokenizer = tokenizers.Tokenizer.from_file(str(args.model / "tokenizer.json"))
    tokens = tokenizer.encode(args.text.read_text(encoding="utf-8")).ids[: args.tokens]

    def report(name: str, folder: Path, *flags: str) -> None:
        plain = "--activation-dtype", "model"
        value = perplexity(args.lockstep, folder, tokens, *plain, *flags, *own_flags)
        print(f"| {name} | {value:.2f} |", flush=True)

    print("| Mode, or the weights' format | Perplexity |\n|---|--:|")
    report("bfloat16", args.model)
    for name, flags in MODES.items():
        report(name, args.model, *flags)
    for name, (preset, changes) in () if args.modes_only else FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            report(name, compress.write(args.model, preset, Path(folder), None, **changes))


if __name__ == "__main__":
    main()
