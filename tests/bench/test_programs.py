"""The benchmarks in C, as far as they can run without a GPU."""

import json
import subprocess

import pytest
from common import BUILD, MODEL
from compare import rows


@pytest.mark.slow
def test_steps_on_a_gpu_start_from_rest(cpu_run):
    command = [BUILD / "testbin/lockstep-simulated-gpu", "bench", cpu_run.models / MODEL]
    command += ["--device=cuda", "--load-format=dummy", "--skip-tokenizer-init", "--output=-"]
    command += ["--max-num-seqs=2", "--max-num-batched-tokens=64", "--num-gpu-blocks-override=64"]
    report = json.loads(subprocess.check_output([*command, "--rows=decode:1x64"], timeout=120))
    assert report["rest_seconds"] == rows.REST_SECONDS
    assert [(row["warm_up"], row["samples"]) for row in report["rows"]] == [(16, 31)]


@pytest.mark.slow
def test_bench_kernels_times_each_case():
    cases = ["attention:2x17", "prefill-attention:3", "top-k-top-p:1"]
    lines = subprocess.check_output([BUILD / "bin/bench_kernels", "cpu", *cases]).splitlines()
    assert [(f["name"], f["seconds"] > 0) for f in map(json.loads, lines)] == [
        (case, True) for case in cases
    ]


@pytest.mark.parametrize("name", ["attention:2", "attention:0x4", "top-p:257", "top-p:1x", "x"])
def test_bench_kernels_refuses_what_is_not_a_case(name):
    run = subprocess.run([BUILD / "bin/bench_kernels", "cpu", name], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    assert f"'{name}' is not a case" in run.stderr
