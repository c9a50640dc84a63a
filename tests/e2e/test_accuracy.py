"""Greedy tokens and log-probabilities in float32, against transformers.

tests/reference/make_expected.py wrote the expected values. The GPU has no float32 mode, and
tests/reference/gpu_accuracy.py measures its error.
"""

import json
from pathlib import Path

import checkpoints
import pytest

EXPECTED = Path(__file__).resolve().parents[1] / "data" / "expected"
TOLERANCE = 1e-3

pytestmark = pytest.mark.cpu


def expected(name):
    return [json.loads(line) for line in (EXPECTED / f"{name}.jsonl").read_text().splitlines()]


def greedy(row, prompt):
    request = {"prompt": prompt, "max_tokens": len(row["token_ids"]), "temperature": 0}
    return request | {
        "ignore_eos": True,
        "prompt_logprobs": 0 if "prompt_logprobs" in row else None,
    }


def check(result, row):
    assert result["token_ids"] == row["token_ids"]
    assert result["logprobs"] == pytest.approx(row["logprobs"], abs=TOLERANCE)
    if "prompt_logprobs" in row:
        assert result["prompt_logprobs"][1:] == pytest.approx(row["prompt_logprobs"], abs=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "model"),
    [("gpt2", "openai-community/gpt2"), ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_published_models(lockstep, hub_model, name, model):
    rows = expected(name)
    requests = [greedy(row, row["prompt"]) for row in rows]
    results = lockstep.generate(hub_model(model), requests, "--dtype", "float32", "--tp", 2)
    assert len(results) == 20
    for result, row in zip(results, rows, strict=True):
        assert result["prompt_token_ids"] == row["prompt_token_ids"]
        check(result, row)


# Where the split is the point. The other variants run on one rank.
RANKS = {"llama-biases": 2, "llama-9-heads": 2, "llama-52-heads": 3, "llama-1-head": 3, "gpt2": 4}
RANKS |= {"bloom-7-heads": 3, "phi3small": 4, "phi3small-grouped": 3}
RANKS |= {"gemma4-saved": 2, "gemma4-moe": 3}
RANKS |= {"gpt_oss": 3, "qwen2_moe-shared": 3}


def marked(name):
    """The sanitizers, which leave slow tests out, get one variant of each family."""
    extra = name in checkpoints.FAMILIES and name not in checkpoints.ONE_OF_EACH
    return pytest.param(name, marks=[pytest.mark.slow] if extra else [])


@pytest.mark.parametrize("name", [marked(name) for name in checkpoints.VARIANTS])
def test_seeded_models(lockstep, checkpoint, name):
    group = "families" if name in checkpoints.FAMILIES else "seeded"
    rows = [row for row in expected(group) if row["variant"] == name]
    vocab = checkpoints.VARIANTS[name].vocab
    requests = [greedy(row, checkpoints.prompt_ids(vocab, row["prompt_length"])) for row in rows]
    assert requests, f"run tests/reference/make_expected.py {group}"
    flags = ["--dtype", "float32", "--tp", RANKS.get(name, 1)]
    flags += checkpoints.context_flags(checkpoints.VARIANTS[name])
    results = lockstep.generate(checkpoint(name), requests, *flags)
    for result, row in zip(results, rows, strict=True):
        check(result, row)
