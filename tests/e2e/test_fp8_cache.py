"""--kv-cache-dtype fp8. tests/reference/test_fp8_error.py checks its values."""

import dataclasses
import re

import checkpoints
import numpy as np
import pytest
import quantised
from test_quantised import answer

MODEL = dataclasses.replace(quantised.MODEL, heads=6, kv_heads=3, hidden=128, ffn=128, vocab=304)
FP8 = "--dtype", "bfloat16", "--kv-cache-dtype", "fp8"
FLOAT_8 = {
    "quant_method": "compressed-tensors",
    "kv_cache_scheme": {"type": "float", "num_bits": 8},
}
MODELOPT = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}


def write(folder, scales, settings=FLOAT_8):
    """Dense weights, and the same scales under each layer's attention."""
    config = checkpoints.make_config(MODEL) | {"quantization_config": settings}
    tensors = checkpoints.make_tensors(MODEL)
    for layer in range(MODEL.layers):
        for name, value in scales.items():
            tensors[f"model.layers.{layer}.self_attn.{name}"] = np.asarray(value, np.float32)
    return quantised.write_folder(folder, MODEL, config, tensors)


@pytest.fixture(scope="module")
def by_head(tmp_path_factory):
    scales = {"k_scale": [[[0.02]], [[0.3]], [[0.001]]], "v_scale": 0.05}
    return write(tmp_path_factory.mktemp("by-head"), scales)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return write(tmp_path_factory.mktemp("bare"), {})


def test_each_choice_has_its_own_bits_and_fingerprint(lockstep, by_head, bare, tmp_path):
    other = write(tmp_path, {"k_scale": [0.02, 0.3, 0.002], "v_scale": 0.05})
    answers = [answer(lockstep, folder, *FP8) for folder in (by_head, other, bare)]
    answers.append(answer(lockstep, by_head, "--dtype", "bfloat16"))
    assert len({fingerprint for fingerprint, _ in answers}) == len(answers)
    assert len({str(results) for _, results in answers}) == len(answers)
    small_pages = "--block-size", 2, "--num-gpu-blocks-override", 256
    assert answer(lockstep, by_head, *FP8, "--tp", 4, *small_pages) == answers[0]
    assert answer(lockstep, by_head, *FP8, "--kv-cache-dtype", "fp8_per_token_head") == answers[2]
    assert answer(lockstep, bare, *FP8, "--kv-cache-dtype", "bfloat16") == answers[3]


def test_scales_are_found_under_each_name(lockstep, tmp_path):
    spellings = [
        (FLOAT_8, {"k_scale": 0.03, "v_scale": [0.03] * 3}),
        (MODELOPT, {"k_proj.k_scale": 0.03, "v_proj.v_scale": 0.03}),
        (FLOAT_8, {"kv_scale": 0.03}),
    ]
    folders = [write(tmp_path / str(i), scales, s) for i, (s, scales) in enumerate(spellings)]
    first, *others = (answer(lockstep, folder, *FP8) for folder in folders)
    assert all(other == first for other in others)


def test_scales_for_another_format_are_not_taken(lockstep, bare, tmp_path):
    scales = {"k_scale": 0.001, "k_global_scale": 9, "v_global_scale": 9}
    folder = write(tmp_path, scales, MODELOPT | {"kv_cache_quant_algo": "NVFP4"})
    assert answer(lockstep, folder, *FP8) == answer(lockstep, bare, *FP8)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (0, "has the scale 0, which must be finite and above 0"),
        ([1, np.nan, 1], "has the scale nan"),
        ([1, 1], "must hold one floating-point scale, or one for each of 3 KV heads"),
    ],
)
def test_a_bad_scale_is_refused_by_name(lockstep, tmp_path, value, message):
    done = lockstep.run("generate", write(tmp_path, {"v_scale": value}), "Hi", *FP8, status=None)
    assert done.returncode != 0 and f"layers.0.self_attn.v_scale {message}" in done.stderr


def test_a_plain_cache_has_the_type_of_the_activations(lockstep, bare):
    done = lockstep.run("generate", bare, "Hi", *FP8, "--kv-cache-dtype", "float16", status=None)
    assert done.returncode != 0 and "is float16, but the model runs in bfloat16" in done.stderr


@pytest.mark.cpu
def test_it_holds_nearly_twice_the_tokens_and_says_whose_scales(lockstep, by_head, bare):
    flags = "--draft-model", bare, "--max-tokens", 1, "--max-num-seqs", 512
    plain, fp8 = (
        lockstep.run("generate", by_head, "Hi", *flags, *f).stderr for f in (FP8[:2], FP8)
    )
    tokens = [int(re.search(r"KV cache 1.07 GB \((\d+) tokens", log)[1]) for log in (plain, fp8)]
    assert tokens[1] >= 1.9 * tokens[0]
    assert "it is not quantised without --kv-cache-dtype fp8" in plain
    assert "the model's KV cache is FP8, with the checkpoint's scales\n" in fp8
    assert "the draft model's KV cache is FP8, with a scale for each token and head" in fp8


@pytest.mark.slow
def test_verify_passes_with_a_draft_model(lockstep, by_head, bare):
    lockstep.run("verify", by_head, "--quick", "--tp", "1,3", "--draft-model", bare, *FP8)
