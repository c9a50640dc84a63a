"""What the families need besides accuracy, which test_accuracy.py checks."""

import json
import re

import checkpoints
import numpy as np
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", checkpoints.ONE_OF_EACH)
def test_verify_passes_on_one_to_four_ranks(lockstep, checkpoint, name):
    done = lockstep.run("verify", checkpoint(name), "--quick", "--ngram", "--tp", "1,2,3,4")
    assert re.findall(r"^(\d) ranks +same", done.stdout, re.MULTILINE) == ["2", "3", "4"]


def test_longrope_follows_the_flag_and_never_the_memory(lockstep, checkpoint):
    def run(*flags):
        request = json.dumps({"prompt": "A short prompt", "max_tokens": 4, "temperature": 0})
        model = checkpoint("phi4-mini-long")
        done = lockstep.run("generate", model, "--input", "-", *flags, input=request)
        return json.loads(done.stdout)["logprobs"], re.search(r"fp_\w+", done.stderr)[0]

    short, long = run("--max-model-len", 256), run("--max-model-len", 257)
    assert run() == short  # the table that transformers uses for this prompt
    assert run("--max-model-len", "auto", "--num-gpu-blocks-override", 4) == short  # 64 tokens
    assert run("--max-model-len", "1K") == long
    assert short[0] != long[0]
    assert short[1] != long[1]


def test_an_unused_token_is_never_sampled(lockstep, checkpoint):
    unused = checkpoints.VARIANTS["phi3small"].config["dummy_token_indices"][-1]
    requests = [
        {"prompt": [1, 2], "max_tokens": 1, "temperature": 0, "logit_bias": {token: 100}}
        for token in (unused, unused + 1)
    ]
    barred, free = lockstep.generate(checkpoint("phi3small"), requests, "--tp", 3)
    assert barred["token_ids"] != [unused]
    assert free["token_ids"] == [unused + 1]


def pairs_in_window(length):
    return 2 * 4 * sum(min(p + 1, 200) for p in range(length))  # layers, heads, keys


def pairs_in_blocks(length):
    """Two sparse layers of six heads, whose offsets are their numbers."""
    offset, i, j = np.ogrid[:6, :length, :length]
    return 2 * ((j <= i) & ((i // 48 - j // 48 < 2) | ((j // 48 + offset + 1) % 5 == 0))).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "operation", "pairs", "growth", "tolerance"),
    [
        ("mistral", "attention", pairs_in_window, 0, 1e-4),
        # A KV head serves three offsets of five, in two layers; the third layer is dense.
        ("phi3small", "sparse_attention", pairs_in_blocks, 2 * 3 / 5 + 1, 0.05),
    ],
    ids=["window", "blocks"],
)
def test_bench_counts_no_hidden_keys(
    lockstep, checkpoint, name, operation, pairs, growth, tolerance
):
    flags = ["--rows", "prefill:500,decode:1x300,decode:1x400", "--breakdown", "--output", "-"]
    flags += ["--load-format", "dummy", "--dtype", "bfloat16"]
    prefill, near, far = json.loads(lockstep.run("bench", checkpoint(name), *flags).stdout)["rows"]
    v = checkpoints.VARIANTS[name]
    flops = next(op["flops"] for op in prefill["operations"] if op["name"] == operation)
    assert flops == pytest.approx(4 * v.head_dim * pairs(500), rel=tolerance)
    layer_bytes = 100 * 2 * v.kv_heads * v.head_dim * 2
    assert far["bytes"] - near["bytes"] == pytest.approx(growth * layer_bytes, abs=100)
