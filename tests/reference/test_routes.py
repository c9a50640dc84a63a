"""The routes that a request gets are those that transformers takes in float32."""

import os
from pathlib import Path

import pytest

pytest.importorskip("transformers", reason="needs tests/requirements-torch.txt")

import routes  # noqa: E402
import torch  # noqa: E402
from bfloat16_error import Lockstep, checkpoints, score  # noqa: E402

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parents[2] / "build"))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_every_position_has_its_experts_in_order(name, tmp_path):
    flags = ["--dtype", "float32", "--num-gpu-blocks-override", "64", "--threads", "1"]
    lockstep = Lockstep(BUILD / "bin" / "lockstep", "cpu", flags)
    folder = checkpoints.write(name, tmp_path, tokenizer=False)
    (result,) = lockstep.run(folder, [checkpoints.prompt_ids(300, 20)], with_routes=True)
    choices = []
    score(folder, torch.float32, "cpu", [result], choices)
    assert torch.equal(routes.of_result(result), *choices)
