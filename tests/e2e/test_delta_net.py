"""What models with gated delta nets need besides accuracy, which test_accuracy.py checks."""

import json
import re
from dataclasses import replace
from pathlib import Path

import checkpoints
import numpy as np
import pytest
from delta_checkpoints import DeltaNet

BENCH_MODELS = Path(__file__).resolve().parents[2] / "bench" / "models"
SMALL = replace(checkpoints.QWEN3_5, layers=2, heads=1, kv_heads=1, vocab=300)
SMALL = replace(SMALL, delta=DeltaNet(2, 4, 2))
NET = "model.layers.0.linear_attn."
DUMMY = "--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", 64
REQUEST = {"prompt": [5, 9, 200, 7] * 4, "max_tokens": 3, "seed": 1, "ignore_eos": True}


def write_config(folder, model):
    checkpoints.write_json(folder / "config.json", checkpoints.make_config(model))
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"linear_key_head_dim": 64}, "linear_key_head_dim is 64, but only 128 is supported"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim is 3, but only 4"),
        ({"linear_num_value_heads": 3}, r"value_heads \(3\) is not a multiple of linear_num_key"),
        ({"linear_num_key_heads": 0}, "linear_num_key_heads is 0, but must be from 1 to 1024"),
        ({"output_gate_type": "relu"}, 'output_gate_type "relu" is not supported'),
        ({"attn_output_gate": False}, "attn_output_gate = false is not supported"),
        ({"attention_bias": True}, "attention_bias = true is not supported"),
        ({"layer_types": ["full_attention"]}, "layer_types must list each of the 2 layers"),
        ({"layer_types": ["mamba", "full_attention"]}, r"layer_types\[0\] is neither"),
        ({"full_attention_interval": 3}, "at least one layer must have full_attention"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(lockstep, tmp_path, settings, message):
    write_config(tmp_path, checkpoints.changed(SMALL, **settings))
    assert re.search(message, lockstep.run("generate", tmp_path, "Hi", status=1).stderr)


def test_a_convolution_of_another_form_is_refused_by_name(lockstep, tmp_path):
    checkpoints.write(SMALL, tmp_path)
    tensors, taps = checkpoints.make_tensors(SMALL), NET + "conv1d.weight"
    for change, message in [
        ({taps: tensors[taps][:, 0]}, "[1024, 4], but config.json calls for [1024, 1, 4]"),
        ({NET + "conv1d.bias": np.ones(1024, np.float32)}, "conv1d.bias has no place"),
    ]:
        checkpoints.write_weights(tmp_path, tensors | change)
        assert message in lockstep.run("generate", tmp_path, "Hi", status=1).stderr


def test_the_output_gate_follows_the_config(lockstep, tmp_path):
    """transformers ignores the setting. With z at zero, SiLU closes the gate as a zero weight in
    the norm does, and a sigmoid leaves it half open."""
    tensors = checkpoints.make_tensors(SMALL)
    tensors[NET + "in_proj_z.weight"][:] = 0

    def logprobs(gate, gain):
        checkpoints.write(checkpoints.changed(SMALL, output_gate_type=gate), tmp_path)
        norm = {NET + "norm.weight": gain * tensors[NET + "norm.weight"]}
        checkpoints.write_weights(tmp_path, tensors | norm)
        return lockstep.generate(tmp_path, [REQUEST], "--max-model-len", 64)[0]["logprobs"]

    assert logprobs("swish", 1) == logprobs("sigmoid", 0) != logprobs("sigmoid", 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-27b", "qwen3.5-35b-a3b-fp8"])
def test_the_benchmarks_models_run_once_shrunk_on_any_number_of_ranks(lockstep, tmp_path, name):
    config = json.loads((BENCH_MODELS / name / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 4, "hidden_size": 128, "vocab_size": 300}
    config["text_config"] |= {"intermediate_size": 128, "num_experts": 16}
    checkpoints.write_json(tmp_path / "config.json", config)
    flags = *DUMMY, "--max-num-seqs", 1, "--max-num-batched-tokens", 64
    alone, split = (lockstep.generate(tmp_path, [REQUEST], *flags, "--tp", n) for n in (1, 3))
    assert alone == split
    assert len(set(alone[0]["logprobs"])) == 3


@pytest.mark.slow
def test_bench_counts_each_state_once(lockstep, tmp_path):
    flags = ["--rows", "decode:1x40,decode:2x20", "--output", "-", "--dtype", "bfloat16", *DUMMY]
    report = lockstep.run("bench", write_config(tmp_path, SMALL), *flags).stdout
    one, two = json.loads(report)["rows"]
    assert two["bytes"] - one["bytes"] == pytest.approx(4 * 128 * 128 * 4, rel=0.05)
