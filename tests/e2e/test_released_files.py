"""What users stored with release 0.1.0 still opens. That release wrote tests/data/0.1.0."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import checkpoints
import pytest

DATA = Path(__file__).resolve().parents[1] / "data" / "0.1.0"
TINY = checkpoints.Variant(hidden=64, heads=2, ffn=128, vocab=2100)
# From `lockstep keygen`, for this test alone.
KEY = "e965acd241639cce797385f28e86a324e86f964662530bc649a33ff5dad040c5\n"
GREEDY = ["Hi", "--max-tokens", 4, "--temperature", 0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(TINY, tmp_path_factory.mktemp("model"))


def resume(lockstep, model, output, *flags):
    files = ["--input", DATA / "requests.jsonl", "--output", output]
    return lockstep.run("generate", model, *files, "--resume", *flags, status=1).stderr


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.cpu
def test_an_unfinished_batch_is_finished(lockstep, model, tmp_path):
    """It has an error, and ends in the second choice of a request whose seed was drawn."""
    output = shutil.copyfile(DATA / "unfinished.jsonl", tmp_path / "out.jsonl")
    kept = b"".join(output.read_bytes().splitlines(keepends=True)[:-1])
    for _ in range(2):  # The second finds results both with and without a fingerprint.
        assert "1 of 14 requests failed" in resume(lockstep, model, output)
        assert output.read_bytes().startswith(kept)
        results = read(output)
        assert [result["id"] for result in results] == [0, 1, 1, *range(2, 12), 11, 12, 13]
        assert results[12]["seed"] == results[13]["seed"]


def test_an_unfinished_batch_of_other_bits_needs_the_flag(lockstep, model, tmp_path):
    output = shutil.copyfile(DATA / "unfinished.jsonl", tmp_path / "out.jsonl")
    before = output.read_bytes()
    stderr = resume(lockstep, model, output, "--dtype", "bfloat16")
    assert "differs from what this run computes" in stderr and output.read_bytes() == before
    resume(lockstep, model, output, "--dtype", "bfloat16", "--allow-mixed-fingerprints")
    assert output.read_bytes().startswith(before[: before.rindex(b"\n")])
    assert len(read(output)) == 16


def test_the_download_cache_serves_without_a_network(lockstep, model, tmp_path):
    """cache.json lists a cache's files: links by their targets, and the others by their text. The
    blobs are the model's files."""
    for name, entry in json.loads((DATA / "cache.json").read_text()).items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if "link" in entry:
            path.symlink_to(entry["link"])
            path.resolve().parent.mkdir(exist_ok=True)
            shutil.copyfile(model / path.name, path.resolve())
        else:
            path.write_text(entry["text"])
    offline = {"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}
    cached = lockstep.run("generate", "acme/tiny", "--chat", *GREEDY, env=offline)
    assert cached.stdout == lockstep.run("generate", model, "--chat", *GREEDY).stdout


@pytest.mark.cpu
def test_a_worker_key_joins_a_worker_to_its_coordinator(lockstep, model, tmp_path):
    key = tmp_path / "key"
    key.touch(0o600)
    key.write_text(KEY)
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--worker-key-file", key]
    mpirun = ["mpirun", "--allow-run-as-root", "-np", 1]
    with lockstep.start("worker", *flags, prefix=mpirun, stdin=subprocess.DEVNULL) as worker:
        try:
            done = lockstep.run("generate", model, *GREEDY, "--workers", "external", *flags)
            assert worker.wait(60) == 0
        finally:
            worker.terminate()
    assert done.stdout == lockstep.run("generate", model, *GREEDY).stdout
