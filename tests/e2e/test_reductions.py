"""The paths between GPUs, on simulated ones: choosing them, giving them up, and their faults."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest

pytestmark = pytest.mark.cpu
RECOVERY = Path(__file__).resolve().parents[1] / "gpu" / "recovery.py"
PEER_PATHS = ["one-shot", "two-shot"]
FLAGS = ["--dtype", "bfloat16", "--max-num-seqs", 8, "--max-num-batched-tokens", 32]
# The long prompt has steps with no logits, and the short one gets its logits among them.
REQUESTS = [
    {"prompt": list(range(5, 8)), "max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": True},
    {"prompt": list(range(100)), "max_tokens": 8, "seed": 2, "logprobs": 1, "ignore_eos": True},
]


@pytest.fixture(scope="module")
def gpus(lockstep):
    program = copy.copy(lockstep)
    program.path = lockstep.build / "testbin" / "lockstep-simulated-gpu"
    return program


@pytest.fixture(scope="module")
def expected(lockstep, checkpoint):
    return lockstep.generate(checkpoint("llama-biases"), REQUESTS, *FLAGS)


@pytest.fixture
def generate(gpus, checkpoint):
    """Returns the results and the log, of ranks that have a GPU each."""

    def run(*flags, status=0, **env):
        lines = "".join(json.dumps(request) + "\n" for request in REQUESTS)
        command = ["generate", checkpoint("llama-biases"), "--input", "-", "--device", "cuda"]
        command += ["--num-gpu-blocks-override", 64, "--max-model-len", 128, *FLAGS, *flags]
        done = gpus.run(*command, input=lines, status=status, env={"SIMULATED_GPUS": 8, **env})
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    return run


def bits(results):
    return [(result["token_ids"], result["logprobs"]) for result in results]


def plan(log):
    return re.search("the ranks' sums go by (.*)", log)[1]


@pytest.mark.parametrize(
    ("name", "sizes", "flags"),
    [
        pytest.param("llama-9-heads", [2, 3], ["--share-gpu"], id="untimed"),
        pytest.param("bloom", [4], [], id="a norm of the embedding", marks=pytest.mark.slow),
    ],
)
def test_verify_runs_each_path_and_says_so(gpus, checkpoint, name, sizes, flags):
    flags = [*flags, "--device", "cuda", "--quick", "--tp", ",".join(map(str, sizes))]
    report = gpus.run("verify", checkpoint(name), *flags, env={"SIMULATED_GPUS": 8}).stdout
    for size in sizes:
        assert re.search(rf"^{size} ranks +same .* \d by [a-z-]+$", report, re.MULTILINE)
        for path in PEER_PATHS + (["all-reduce"] if size == 2 else ["all-gather", "all-to-all"]):
            row = rf"^{path}, {size} ranks +same +[1-9]\d* of \d+ steps took this path$"
            assert re.search(row, report, re.MULTILINE)


def test_timed_ranks_agree_on_a_plan(generate, expected):
    results, log = generate("--tp", 3)
    assert bits(results) == bits(expected)
    assert re.fullmatch(r"(([a-z-]+ up to \d+ rows?, )+then )?all-to-all", plan(log))
    assert "peer memory" not in log


def test_peer_memory_can_be_turned_off(generate, expected):
    results, log = generate("--tp", 2, "--disable-custom-all-reduce", SIMULATED_PEERS="garbles")
    assert bits(results) == bits(expected)
    assert plan(log) == "all-reduce" and "peer memory" not in log


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("unmapped", "rank 0: cannot map the memory of rank 1: peer access is not supported"),
        ("garbles", "rank 1: a test of the two-shot path gave wrong bits"),
        pytest.param("loses", "rank 0: .* did not come within 5 s", marks=pytest.mark.slow),
    ],
)
def test_peer_memory_that_does_not_work_is_given_up(generate, expected, fault, cause):
    results, log = generate("--tp", 2, "--share-gpu", SIMULATED_PEERS=fault)
    assert bits(results) == bits(expected)
    assert re.search(f"using NCCL alone.*{cause}", log) and plan(log) == "all-reduce"


def test_an_all_reduce_that_adds_otherwise_is_refused(generate):
    _, log = generate("--tp", 2, "--max-restarts", 0, status=1, SIMULATED_NCCL="misadds")
    assert "a test of the all-reduce path gave wrong bits" in log


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"SIMULATED_NCCL": "breaks"}, "the simulated network went down"),
        ({"SIMULATED_PEERS": "stalls"}, "part of a sum did not come within"),
    ],
    ids=["NCCL", "peer memory"],
)
def test_a_step_that_cannot_end_reports_its_cause(generate, env, cause):
    results, log = generate("--tp", 2, "--share-gpu", "--max-restarts", 0, status=1, **env)
    assert cause in log and "no progress" not in log
    assert not any("token_ids" in result for result in results)


@pytest.mark.slow
def test_a_rank_that_is_killed_while_others_wait_is_recovered_from(gpus, checkpoint):
    command = [sys.executable, RECOVERY, gpus.path, checkpoint("llama"), "--kills=2", "--tp=3"]
    command += ["--device=cuda", "--share-gpu", "--num-gpu-blocks-override=256"]
    command += ["--max-num-seqs=60", "--max-num-batched-tokens=64", "--max-model-len=64"]
    report = subprocess.check_output(command, text=True, timeout=300)
    assert "one-shot" in plan(report) and "results are the same after 2 kills" in report


@pytest.mark.slow
def test_one_rank_stands_for_eight_by_exchanging_with_itself(gpus, checkpoint):
    flags = ["--device", "cuda", "--share-of-ranks", 8, "--rows", "decode:1x40", "--breakdown"]
    flags += ["--num-gpu-blocks-override", 64, *FLAGS]
    command = ["bench", checkpoint("llama"), *flags]
    assert "reduce_add_norm" in gpus.run(*command).stdout
    assert "reduce_add_norm" not in gpus.run(*command, "--disable-custom-all-reduce").stdout


@pytest.mark.parametrize("ranks", [1, 2])
def test_tables_are_sized_for_the_context_that_fits(gpus, tmp_path, ranks):
    """For the model's own context they would take more than the whole budget."""
    long = checkpoints.changed(checkpoints.Variant(), max_position_embeddings=1 << 20)
    checkpoints.write_json(tmp_path / "config.json", checkpoints.make_config(long))
    flags = ["--device", "cuda", "--load-format", "dummy", "--skip-tokenizer-init", "--tp", ranks]
    flags += ["--max-num-seqs", 32, "--max-num-batched-tokens", 32, "--enforce-eager"]
    flags += ["--gpu-memory-utilization", 0.06]
    command = ["generate", tmp_path, "--input", "-", *flags]
    options = {"input": json.dumps(REQUESTS[0]), "env": {"SIMULATED_GPUS": 2}}
    done = gpus.run(*command, **options)
    assert len(json.loads(done.stdout)["token_ids"]) == 8
    context = int(re.search(r"context is lowered from 1048576 to (\d+)", done.stderr)[1])
    assert int(re.search(r"\((\d+) tokens\)", done.stderr)[1]) < 1.01 * context
    refusal = gpus.run(*command, "--max-model-len", 1 << 20, status=1, **options).stderr
    assert "does not fit" in refusal
