"""Whole models in bfloat16 on the CPU, against transformers. gpu_accuracy.py does so for a GPU."""

import os
from pathlib import Path

import pytest

pytest.importorskip("transformers", reason="needs tests/requirements-torch.txt")

import torch  # noqa: E402
from bfloat16_error import Lockstep, checkpoints, measure  # noqa: E402

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parents[2] / "build"))
PROMPTS = 6


@pytest.fixture(autouse=True)
def one_thread():
    """On matrices this small, and beside other tests, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["llama", "gpt2", *checkpoints.ONE_OF_EACH, "qwen3-alternating"])
def test_the_error_is_within_that_of_transformers(name, tmp_path):
    lockstep = Lockstep(BUILD / "bin" / "lockstep", "cpu", ["--threads", "1"])
    errors = measure(tmp_path, "cpu", lockstep.run_variant(name, tmp_path, PROMPTS))
    print(*errors, sep="\n")
    assert all(error.acceptable for error in errors)
