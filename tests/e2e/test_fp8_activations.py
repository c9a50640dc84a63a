"""--activation-dtype. tests/kernels/quantised.c checks the arithmetic."""

import json

import numpy as np
import pytest
import quantised
from test_quantised import FEW_PAGES, answer, folders  # noqa: F401
from test_ranks import simulated_gpu  # noqa: F401

FP8 = "--activation-dtype", "fp8"
UNQUANTISED = "--activation-dtype", "model"


def scores(results):
    return np.array(results[1]["prompt_logprobs"][1:])


@pytest.mark.parametrize("name", ["fp8-block-ragged", "ct-fp8-channel", "ct-mixed"])
def test_the_mode_has_its_own_bits_on_any_number_of_ranks(lockstep, folders, name):  # noqa: F811
    flags = folders(name)[0], "--dtype", "bfloat16"
    alone, split = (answer(lockstep, *flags, *FP8, "--tp", n) for n in (1, 3))
    plain = answer(lockstep, *flags, *UNQUANTISED)
    assert alone == split
    assert alone[0] != plain[0]
    # These weights make attention sharp, and it magnifies E4M3's rounding.
    assert 0 < np.std(scores(alone[1]) - scores(plain[1])) < np.std(scores(plain[1])) / 2


def test_a_draft_counts_in_the_fingerprint_only_under_rejection(lockstep, folders):  # noqa: F811
    target, draft = folders("fp8-block")[0], folders("ct-fp8-channel")[0]
    drafting = answer(lockstep, target, *FP8, "--draft-model", draft)
    assert drafting[0] == answer(lockstep, target, *FP8)[0]
    flags = folders("fp8-block")[1], "--draft-model", draft, "--accept", "rejection"
    assert answer(lockstep, *flags, *FP8)[0] != answer(lockstep, *flags, *UNQUANTISED)[0]


@pytest.mark.slow
def test_verify_passes_with_leaves_that_cut_blocks(lockstep, folders):  # noqa: F811
    lockstep.run("verify", folders("fp8-block")[0], *FP8, "--quick", "--tp", "1,3,8")


def test_auto_follows_the_device_and_the_log_says_so(lockstep, folders):  # noqa: F811
    flags = folders("fp8-block")[0], "Hi", "--max-tokens", 1, *FEW_PAGES
    assert "activations are FP8 for 8 matrices" in lockstep.run("generate", *flags, *FP8).stderr
    log = lockstep.run("generate", *flags).stderr
    on_hopper = any(card in log for card in ("H100", "H200"))
    assert ("activations are FP8" if on_hopper else "activations are not quantised") in log


def with_fp8_inputs(name):
    config = quantised.FORMATS[name].config
    inputs = {"input_activations": {"type": "float", "num_bits": 8, "dynamic": True}}
    groups = {key: group | inputs for key, group in config["config_groups"].items()}
    return "--hf-overrides", json.dumps({"quantization_config": config | {"config_groups": groups}})


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "flags", "matrices"),
    [
        ("fp8-block", (), 8),
        ("fp8-block", UNQUANTISED, 0),
        ("fp8-block", ("--portable-kernels",), 0),
        ("ct-fp8-channel", (), 0),
        ("ct-fp8-channel", with_fp8_inputs("ct-fp8-channel"), 8),
        ("ct-mxfp8", with_fp8_inputs("ct-mxfp8"), 0),
        ("modelopt-fp8-rows", (), 8),
        ("modelopt-fp8-blocks", (), 0),
    ],
)
def test_auto_on_hopper_follows_the_config(simulated_gpu, folders, name, flags, matrices):  # noqa: F811
    brief = "--max-tokens", 1, "--max-num-batched-tokens", 16, "--enforce-eager", *FEW_PAGES
    log = simulated_gpu.run("generate", folders(name)[0], "Hi", *brief, *flags).stderr
    mode = f"FP8 for {matrices} matrices" if matrices else "not quantised"
    assert f"the model's activations are {mode}" in log


@pytest.mark.parametrize("name", ["awq", "ct-mxfp8"])
def test_it_is_refused_without_fitting_weights(lockstep, folders, name):  # noqa: F811
    result = lockstep.run("generate", folders(name)[0], "Hi", *FP8, *FEW_PAGES, status=None)
    assert result.returncode and "--activation-dtype fp8 needs FP8 weights" in result.stderr


@pytest.mark.gpu
def test_the_portable_kernels_refuse_it(lockstep, folders):  # noqa: F811
    flags = *FP8, "--portable-kernels", *FEW_PAGES
    result = lockstep.run("generate", folders("fp8-block")[0], "Hi", *flags, status=None)
    assert result.returncode and "needs a Hopper GPU" in result.stderr
