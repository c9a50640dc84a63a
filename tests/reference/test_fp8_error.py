"""The FP8 modes on the CPU, against PyTorch models of them. fp8_error.py has the method."""

import dataclasses

import pytest

pytest.importorskip("transformers", reason="needs tests/requirements-torch.txt")

import fp8_error  # noqa: E402
import torch  # noqa: E402
from bfloat16_error import Lockstep, checkpoints  # noqa: E402
from test_bfloat16 import BUILD, one_thread  # noqa: E402, F401

import quantised  # noqa: E402  # isort: skip

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

MODEL = dataclasses.replace(quantised.MODEL, heads=4, kv_heads=2, ffn=256, vocab=304)
# Each differs, and two are so small that they clamp, which a scale from elsewhere would not.
KV_SCALES = torch.tensor([[[0.03, 0.002], [0.02, 0.05]], [[0.04, 0.06], [0.001, 0.07]]])
MODES = fp8_error.MODES | {"stored scales": fp8_error.Mode(cache=True, kv_scales=KV_SCALES)}


def with_scales(folder):
    config = checkpoints.make_config(MODEL)
    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head"}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "kv_cache_scheme": scheme,
    }
    tensors = checkpoints.make_tensors(MODEL)
    for layer, both in enumerate(KV_SCALES):
        for name, scales in zip("kv", both, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{name}_scale"] = scales.view(-1, 1, 1).numpy()
    return quantised.write_folder(folder, MODEL, config, tensors)


@pytest.mark.parametrize("name", ["both", "stored scales"])
def test_the_error_is_that_of_the_scheme(name, tmp_path):
    mode, dense = MODES[name], checkpoints.write(MODEL, tmp_path / "dense")
    served = dense if mode.kv_scales is None else with_scales(tmp_path / "scaled")
    lockstep = Lockstep(BUILD / "bin" / "lockstep", "cpu", ["--threads", "1"])
    results = fp8_error.run(lockstep, served, mode, fp8_error.make_prompts(dense, None, 8, 192))
    errors = fp8_error.measure(dense, "cpu", mode, results)
    print(*errors, sep="\n")
    # An error far below the scheme's would mean that the mode was not in force.
    assert all(error.acceptable and error.ours > 0.8 * error.theirs for error in errors)
