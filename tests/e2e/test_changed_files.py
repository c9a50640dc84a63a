"""A model's files change under a run. It keeps its answers, or ends and says why."""

import contextlib
import dataclasses
import math
import os
import re
import socket
import subprocess
from pathlib import Path

import checkpoints
import pytest
import quantised
from openai_api.api_server import COMPLETIONS, TIMEOUT, serve, wait_until

MODEL = checkpoints.Variant(heads=2, ffn=128, vocab=300, files=2)
REQUEST = {"prompt": [5, 6, 7], "max_tokens": 4, "seed": 0, "logprobs": 1}


@contextlib.contextmanager
def ended(process):
    with process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def external(lockstep, tmp_path):
    """The flags that join a coordinator and workers that it does not start."""
    lockstep.run("keygen", tmp_path / "key")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return "--coordinator", address, "--worker-key-file", tmp_path / "key"


@pytest.mark.cpu
@pytest.mark.parametrize("flag", ["--model", "--draft-model"])
def test_every_rank_must_load_the_bytes_that_were_hashed(lockstep, external, tmp_path, flag):
    """A folder of its own gives the second rank what a copy during its load would."""
    folder, other = (checkpoints.write(MODEL, tmp_path / name) for name in ("model", "other"))
    tensors = checkpoints.make_tensors(MODEL)
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    checkpoints.write_weights(other, tensors, MODEL.files)
    expect_other_weights(lockstep, external, folder, flag, other)


@pytest.mark.cpu
@pytest.mark.parametrize("part", ["qweight", "scales", "qzeros"])
def test_that_holds_for_every_part_of_a_quantised_matrix(lockstep, external, tmp_path, part):
    awq = quantised.awq(32, dataclasses.replace(MODEL, files=1))
    folder, other = (quantised.write(awq, tmp_path / name) for name in ("model", "other"))
    tensors, _ = quantised.make_tensors(awq)
    tensors[f"model.layers.1.mlp.down_proj.{part}"][-1, -1] += 1
    checkpoints.write_weights(other, tensors)
    expect_other_weights(lockstep, external, folder, "--model", other)


def expect_other_weights(lockstep, external, folder, flag, other):
    worker = lockstep.command("worker", *external)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    mpirun += ["-np", "1", *worker, ":", "-np", "1", *worker, flag, str(other)]
    flags = "--tp", 2, "--draft-model", folder, "--workers", "external", *external
    with ended(subprocess.Popen(mpirun, stdin=subprocess.DEVNULL)):
        done = lockstep.run("generate", folder, "Hi", "--max-tokens", 2, *flags, status=1)
    assert done.stdout == ""
    assert re.search(r"error: rank 1 on \S+ read other weights", done.stderr)


def test_new_workers_need_nothing_but_the_weights(lockstep, tmp_path):
    folder = checkpoints.write(MODEL, tmp_path / "model")
    with serve(lockstep, folder, tmp_path, "--draft-model", folder) as server:
        before = server.post(COMPLETIONS, REQUEST).json()
        for path in folder.glob("*.json"):
            path.unlink()
        checkpoints.write_json(folder / "config.json", {"model_type": "another"})
        server.workers()[0].kill()
        server.await_log("caught up")
        after = server.post(COMPLETIONS, REQUEST).json()
    assert after["choices"] == before["choices"]
    assert after["system_fingerprint"] == before["system_fingerprint"]


def test_a_file_that_shrinks_while_it_is_hashed_is_named_as_the_cause(lockstep, external, tmp_path):
    """The file is 128 GiB of holes, so the hash is far from done when it is cut."""
    huge = dataclasses.replace(MODEL, heads=256, vocab=2**20)
    checkpoints.write_json(tmp_path / "config.json", checkpoints.make_config(huge))
    header, end = {}, 0
    for name, shape, *_ in checkpoints.tensor_specs(huge):
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    weights = tmp_path / "model.safetensors"
    size = weights.write_bytes(checkpoints.pack(header, b""))
    os.truncate(weights, size + end)
    flags = "--input", "-", "--skip-tokenizer-init", "--workers", "external", *external
    with ended(lockstep.start("generate", tmp_path, *flags)) as process:
        process.stdin.write('{"prompt": [1]}\n')
        process.stdin.flush()
        maps = Path(f"/proc/{process.pid}/maps")
        wait_until(lambda: str(weights) in maps.read_text(), "the weights are mapped")
        os.truncate(weights, size)
        assert process.wait(TIMEOUT) == 1
        assert "shrank while it was being read" in process.stderr.read()
