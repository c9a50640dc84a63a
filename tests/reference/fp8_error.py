"""The error of Lockstep's FP8 modes, beside that of plain PyTorch models of the same schemes.

    python tests/reference/fp8_error.py MODEL_FOLDER --text TEXT_FILE [FLAGS OF lockstep generate]

The model has Llama's modules. The reference is transformers in float32 with no FP8 but the
weights', and the peer is transformers in bfloat16 with the roundings below. Our RMS error of
log-probabilities must be at most MOST_RATIO times the peer's, both in the first quarter of the
sequences and in the rest. Without --text the prompts are random.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from bfloat16_error import NEW_TOKENS, Error, Json, Lockstep, load, score_with
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MOST_RATIO = 1.1
E4M3_MAX, LEAVES, FFN_TILE = 448, 8, 64


@dataclass(frozen=True)
class Mode:
    cache: bool = False
    activations: bool = False  # and so the weights too
    # A checkpoint's scales: [layer][k, v][KV head]. Without them, each token and head has its own.
    kv_scales: Tensor | None = None

    def flags(self) -> list[str]:
        flags = ["--kv-cache-dtype", "fp8"] * self.cache
        return flags + ["--quantization", "fp8", "--activation-dtype", "fp8"] * self.activations


MODES = {
    "cache": Mode(cache=True),
    "activations": Mode(activations=True),
    "both": Mode(cache=True, activations=True),
}


def own_scale(x: Tensor) -> Tensor:
    return x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / E4M3_MAX


def rounded(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * scale


def attend(mode: Mode, module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **kw: Any) -> Any:
    cached = []
    for i, x in enumerate((k, v)):
        stored = None if mode.kv_scales is None else mode.kv_scales[module.layer_idx, i]
        scale = own_scale(x) if stored is None else stored.to(x.device)[:, None, None]
        cached.append(rounded(x, scale).to(x.dtype))
    return sdpa_attention_forward(module, q, cached[0], cached[1], *rest, **kw)


def leaf_widths(name: str, columns: int, head_dim: int) -> list[int]:
    """The runs of a product's input that share a scale."""
    unit = {"o_proj": head_dim, "down_proj": FFN_TILE}.get(name.split(".")[-1], columns)
    bounds = [
        min(leaf * -(-columns // unit) // LEAVES * unit, columns) for leaf in range(LEAVES + 1)
    ]
    return [end - start for start, end in zip(bounds, bounds[1:], strict=False) if end > start]


def fp8_product(weight: Tensor, bias: Tensor | None, widths: list[int], x: Tensor) -> Tensor:
    if widths:
        inputs = torch.cat([rounded(run, own_scale(run)) for run in x.split(widths, -1)], -1)
    else:
        inputs = x
    return (inputs @ weight.T + (0 if bias is None else bias)).to(x.dtype)


def quantise_products(model: Any, widths_of: Callable[[str, int, int], list[int]]) -> None:
    """As --quantization fp8 has the weights. With no widths, the inputs stay as they are."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in name:
            weight = rounded(module.weight, own_scale(module.weight).bfloat16().float())
            widths = widths_of(name, module.in_features, model.config.head_dim)
            module.forward = partial(fp8_product, weight, module.bias, widths)


@torch.no_grad()
def reference(folder: Path, device: str, mode: Mode) -> Any:
    model = load(folder, torch.float32).to(device)
    if mode.activations:
        quantise_products(model, lambda *_: [])
    return model


@torch.no_grad()
def peer(folder: Path, device: str, mode: Mode) -> Any:
    model = load(folder, torch.bfloat16).to(device)
    if mode.activations:
        quantise_products(model, leaf_widths)
    if mode.cache:
        transformers.AttentionInterface.register("fp8_cache", partial(attend, mode))
        model.set_attn_implementation("fp8_cache")
    return model


def measure(folder: Path, device: str, mode: Mode, results: list[Json]) -> list[Error]:
    """Sequences have one length, and transformers finds a dense model in `folder`."""
    ours = torch.tensor([r["prompt_logprobs"][1:] + r["logprobs"] for r in results])
    exact, theirs = (
        score_with(build(folder, device, mode), device, results).view_as(ours)
        for build in (reference, peer)
    )
    length = ours.shape[1] + 1
    errors = []
    for start, end in ((0, length // 4), (length // 4, length)):
        rms = [(x - exact)[:, start:end].square().mean().sqrt().item() for x in (ours, theirs)]
        part = exact[:, start:end]
        errors.append(
            Error(f"to {end}", part.numel(), part.mean().item(), rms[0], rms[1], MOST_RATIO)
        )
    return errors


def run(lockstep: Lockstep, folder: Path, mode: Mode, prompts: Sequence[list[int]]) -> list[Json]:
    context = str(len(prompts[0]) + NEW_TOKENS)
    return lockstep.run(folder, list(prompts), "--max-model-len", context, *mode.flags())


def make_prompts(folder: Path, text: Path | None, count: int, length: int) -> list[list[int]]:
    if text is None:
        vocab = json.loads((folder / "config.json").read_text())["vocab_size"]
        ids = random.Random(0).choices(range(vocab), k=count * length)
    else:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        ids = tokenizer.encode(text.read_text(encoding="utf-8")).ids
    if len(ids) < count * length:
        sys.exit(f"{text} has {len(ids)} tokens, and {count * length} are needed")
    return [ids[i * length : (i + 1) * length] for i in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--sequences", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=2048, help="in each, with the sampled ones")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--lockstep", default=Path(__file__).parents[2] / "build/bin/lockstep")
    args, flags = parser.parse_known_args()
    transformers.logging.disable_progress_bar()
    torch.set_float32_matmul_precision("highest")

    lockstep = Lockstep(args.lockstep, args.device, flags)
    prompts = make_prompts(args.model, args.text, args.sequences, args.tokens - NEW_TOKENS)
    passed = True
    for name in args.modes:
        results = run(lockstep, args.model, MODES[name], prompts)
        for error in measure(args.model, args.device, MODES[name], results):
            print(f"{name:14}{error}", flush=True)
            passed &= error.acceptable
    sys.exit(not passed)


if __name__ == "__main__":
    main()
