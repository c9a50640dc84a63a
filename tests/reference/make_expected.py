"""Writes tests/data/expected/, which test_accuracy.py holds Lockstep to.

    python tests/reference/make_expected.py [seeded] [families] [padded] [gpt2] [smollm2]

It needs tests/requirements-torch.txt, which tests/run installs in build/venv.
Every value comes from transformers 5, or for Phi-3-small from phi3_small.py, in float32 on the CPU.
EOS does not end a sequence.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import bfloat16_error
import tokenizers
import torch
from phi3_small import Phi3Small
from safetensors.torch import load_file

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS / "e2e"))

import checkpoints  # noqa: E402
import padded  # noqa: E402

PUBLISHED = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SEEDED = {
    "seeded": [name for name in checkpoints.VARIANTS if name not in checkpoints.FAMILIES],
    "families": list(checkpoints.FAMILIES),
}
SCORED_LENGTH = 37
LEAST_MARGIN = 2e-4  # Between closer tokens, the order of a sum could decide.
IMPOSSIBLE = -9999.0  # How results spell a log-probability of minus infinity.

Row = dict[str, Any]


def load(name: str | Path) -> Any:
    return bfloat16_error.load(name, torch.float32)


def greedy(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """All prompts at once, padded on the left. score() then checks each one alone."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts])
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    cache, picked = None, []
    for _ in range(count):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        out = model(
            ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            logits_to_keep=1,
        )
        cache, ids = out.past_key_values, out.logits.argmax(-1)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        picked.append(ids)
    tokens: list[list[int]] = torch.cat(picked, 1).tolist()
    return tokens


def score(model: Any, prompt: list[int], tokens: list[int]) -> list[float]:
    """The log-probability of every token but the first."""
    ids = torch.tensor(prompt + tokens)
    own = isinstance(model, Phi3Small)
    logits = model(ids[:-1]) if own else model(ids[None, :-1]).logits[0]
    logprobs = logits.double().log_softmax(-1)
    best = logprobs[-len(tokens) :].topk(2)
    margin = (best.values[:, 0] - best.values[:, 1]).min().item()
    if best.indices[:, 0].tolist() != tokens or margin < LEAST_MARGIN:
        raise SystemExit(
            f"two tokens are within {margin:.1e} after {prompt[:8]}: change the prompt"
        )
    return [round(max(x, IMPOSSIBLE), 5) for x in logprobs.gather(1, ids[1:, None])[:, 0].tolist()]


def published_rows(name: str) -> list[Row]:
    texts = json.loads((TESTS / "reference" / "prompts.json").read_text(encoding="utf-8"))
    # Not AutoTokenizer, which in transformers 5 drops SmolLM2's splitting of digits.
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(text).ids for text in texts]
    model = load(name)
    return [
        {
            "prompt": text,
            "prompt_token_ids": prompt,
            "token_ids": tokens,
            "logprobs": score(model, prompt, tokens)[-len(tokens) :],
        }
        for text, prompt, tokens in zip(texts, prompts, greedy(model, prompts, 64), strict=True)
    ]


def load_seeded(variant: checkpoints.Variant, folder: Path) -> Any:
    """transformers would make up a tensor that it missed, so it must save the ones it was given."""
    checkpoints.write(variant, folder, tokenizer=False)
    if variant.family == "phi3small":
        return Phi3Small(folder, torch.float32, "cpu")
    model = load(folder)
    stacked = variant.experts and variant.experts.layout == "stacked"
    model.save_pretrained(folder / "saved", save_original_format=not stacked)
    prefix = "" if variant.prefix else model.base_model_prefix + "."
    given = {prefix + name: shape for name, shape, *_ in checkpoints.tensor_specs(variant)}
    saved = load_file(folder / "saved" / "model.safetensors")
    saved = {
        name: t for name, t in saved.items() if not re.search("vision|visual|multi_modal", name)
    }
    if different := given.items() ^ {(name, tuple(t.shape)) for name, t in saved.items()}:
        raise SystemExit(f"transformers has another layout for {variant.family}: {different}")
    return model


def continuation(model: Any, prompt: list[int], count: int) -> list[int]:
    if not isinstance(model, Phi3Small):
        return greedy(model, [prompt], count)[0]
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor(ids))[-1].argmax()))
    return ids[len(prompt) :]


def seeded_rows(names: list[str]) -> list[Row]:
    rows = []
    for name in names:
        variant = checkpoints.VARIANTS[name]
        with tempfile.TemporaryDirectory() as folder:
            model = load_seeded(variant, Path(folder))
            for length in variant.prompt_lengths:
                prompt = checkpoints.prompt_ids(variant.vocab, length)
                tokens = continuation(model, prompt, 12)
                scores = score(model, prompt, tokens)
                row = {"variant": name, "prompt_length": length, "token_ids": tokens}
                row["logprobs"] = scores[length - 1 :]
                if length == SCORED_LENGTH:
                    row["prompt_logprobs"] = scores[: length - 1]
                rows.append(row)
    return rows


def padded_row(tokens: int, rows: int) -> Row:
    """Greedy decoding among the tokenizer's tokens, scored over all of the embedding's rows."""
    with tempfile.TemporaryDirectory() as folder:
        model = load(padded.write(Path(folder), tokens, rows))
        ids = list(padded.PROMPT)
        for _ in range(12):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1, :tokens].argmax()))
        logprobs = model(torch.tensor([ids[:-1]])).logits[0].double().log_softmax(-1)
    top, start = logprobs.topk(padded.TOP), len(padded.PROMPT)
    return {
        "rows": rows,
        "token_ids": ids[start:],
        "first_candidates": logprobs[start - 1, :tokens].topk(3).indices.tolist(),
        "logprobs": logprobs[range(len(logprobs)), ids[1:]].round(decimals=5).tolist(),
        "top_ids": top.indices.tolist(),
        "top_logprobs": top.values.round(decimals=5).tolist(),
    }


def rows_of(name: str) -> list[Row]:
    if name == "padded":
        return [padded_row(*size) for size in padded.SIZES]
    return seeded_rows(SEEDED[name]) if name in SEEDED else published_rows(PUBLISHED[name])


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the accuracy tests' expected values.")
    parser.add_argument("sets", nargs="*", default=[*SEEDED, "padded", *PUBLISHED])
    torch.set_grad_enabled(False)
    for name in parser.parse_args().sets:
        lines = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows_of(name))
        (TESTS / "data" / "expected" / f"{name}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
