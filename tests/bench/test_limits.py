"""The part `limits` on the CPU with the model shrunk, its table, and the projection."""

import json
import mmap
import os
import re

import pytest
from compare import cases, checkpoint, collectives, host_memory, limits, measure, results
from compare.limits_table import limits_table
from compare.projection import projection
from safetensors import deserialize


def measured(run, name):
    limits.measure(run, name)
    assert not run.failures
    saved = results.load(run.output)
    assert limits_table(saved)
    return saved.limits[name]


def test_the_checkpoint_has_as_many_parameters_as_llama_3_1_8b():
    config = json.loads((cases.MODELS / cases.MODEL / "config.json").read_text())
    sizes = [s[0] * (s[1] if len(s) > 1 else 1) for s in checkpoint.shapes(config).values()]
    assert sum(sizes) == 8_030_261_248


def test_the_checkpoint_is_safetensors(cpu_run, tmp_path):
    size = checkpoint.write(measure.MODELS / cases.MODEL, tmp_path)
    files = tmp_path.glob("*.safetensors")
    assert size == sum(len(t["data"]) for file in files for _, t in deserialize(file.read_bytes()))


@pytest.mark.parametrize("kind", ["anonymous", "shared and untouched", "a file"])
def test_host_memory_counts_all_but_mapped_files(tmp_path, kind):
    def held():
        return host_memory.held_bytes(host_memory.read(os.getpid(), "smaps"))

    size = 32 << 20
    (tmp_path / "f").write_bytes(bytes(size))
    before = held()
    with (tmp_path / "f").open("rb") as file:
        if kind == "a file":
            memory = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
            assert memory.find(b"x") < 0
        elif kind == "anonymous":
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            memory[::4096] = bytes(size // 4096)
        else:
            memory = mmap.mmap(-1, size, mmap.MAP_SHARED)
        assert round((held() - before) / size) == (kind != "a file")


@pytest.mark.slow
def test_start_gives_a_time_and_a_peak(cpu_run):
    figures = measured(cpu_run, "start")
    assert figures["seconds"] > 0
    assert figures["worker_bytes"] > figures["checkpoint_bytes"]  # the CPU holds the weights


@pytest.mark.slow
def test_memory_counts_weights_and_pages(cpu_run):
    figures = measured(cpu_run, "memory")
    page = 2 * 2 * 8 * 64 * 16 * 4  # layers, keys and values, heads, head size, tokens, float32
    assert figures["cache_bytes"] == figures["pages"] * page
    assert 0 < figures["weight_bytes"] < figures["budget_bytes"] - figures["cache_bytes"]


@pytest.mark.slow
def test_pressure_takes_a_quarter_of_the_peak(cpu_run):
    measure.WORKLOAD.write_text("16\t110\n" * 8)
    figures = measured(cpu_run, "pressure")
    full, small = figures["full"], figures["small"]
    assert (full["peak_pages"], figures["pages"]) == (64, 16)
    assert (full["longest_wait_steps"], full["longest_gap_steps"]) == (1, 1)
    assert small["output_tokens"] == 880 and small["preemptions"] > 0
    assert small["longest_wait_steps"] > 1 and small["longest_gap_steps"] > 1


@pytest.mark.slow
@pytest.mark.parametrize(("stream_tokens", "missed"), [(32, False), (2, True)])
def test_streams_must_outlast_the_long_prompt(cpu_run, monkeypatch, stream_tokens, missed):
    monkeypatch.setattr(limits, "LONG_PROMPT", 1000)
    monkeypatch.setattr(limits, "STREAM_TOKENS", stream_tokens)
    figures = measured(cpu_run, "long-prompt")
    assert (figures["scored_tokens"], figures["longest_gap_steps"]) == (999, 1)
    assert ("missed" in limits_table(cpu_run.results)) == missed


@pytest.mark.slow
def test_the_coordinator_is_timed(cpu_run):
    assert measured(cpu_run, "coordinator")["request:10000"] > 0


@pytest.mark.parametrize("name", ["start", "memory", "pressure", "long-prompt"])
def test_a_failure_is_noted_and_drops_the_old_figure(cpu_run, name):
    cpu_run.results.limits[name] = {}
    cpu_run.device = "none"
    limits.measure(cpu_run, name)
    assert (cpu_run.failures, cpu_run.results.limits) == ([f"limits:{name}"], {})


TIMES = {"step:0": 1e-4, "step:10000": 1e-4, "request:1000": 5e-5, "request:10000": 5e-5}
START = {"checkpoint_bytes": 16e9, "seconds": 9, "worker_bytes": 1e9}
TARGETS = {
    "start": ("start", START, {"seconds": 10}),
    "host memory": ("start", START, {"worker_bytes": 2e9}),
    "no worker found": ("start", START, {"worker_bytes": None}),
    "budget": (
        "memory",
        {"weight_bytes": 5, "cache_bytes": 90, "budget_bytes": 100},
        {"cache_bytes": 89},
    ),
    "step": ("coordinator", TIMES, {"step:10000": 3e-4}),
    "growth": ("coordinator", TIMES, {"request:10000": 6e-5}),
}


@pytest.mark.parametrize(("name", "good", "change"), TARGETS.values(), ids=TARGETS)
def test_a_missed_target_is_marked(name, good, change):
    for figures, missed in (good, 0), (good | change, 1):
        saved = results.Results({"name": "GPU"}, limits={name: figures | {"date": ""}})
        assert limits_table(saved).count("missed") == missed


# By hand, for 100 reductions: 6.6 + 2 * 0.6 + 1; 6.6 + 7 * 0.6 + 1; 2 * (8.4 + 3 * 3.4 + 50) µs.
PROJECTED = {
    "all-reduce": (2, "decode", 1, 141e3, "880.0 µs | 10.88 ms | 92 |"),
    "all-gather": (8, "decode", 64, 141e3, "1,180.0 µs | 11.18 ms | 5,725 |"),
    "two collectives": (4, "prefill", 512, 37e6, "13.72 ms | 23.72 ms | 21,585 |"),
}


@pytest.mark.parametrize(
    ("ranks", "kind", "rows", "sent", "text"), PROJECTED.values(), ids=PROJECTED
)
def test_the_projection_adds_the_collectives(ranks, kind, rows, sent, text):
    ops = [{"name": name, "calls": 100, "bytes": 100 * sent} for name in ("reduce", "qkv")]
    row = {"kind": kind, "sequences": rows, "tokens": rows, "operations": ops}
    row |= {"seconds": 0.01, "tokens_per_second": 100 * rows}
    saved = results.Results({"name": "GPU"}, reports={f"shares/m/{ranks}": {"rows": [row]}})
    assert f"| 10.00 ms | {text}" in projection(saved)


def test_the_projection_changes_collectives_where_the_worker_does():
    header = (cases.ROOT / "worker/model/reduce.h").read_text()
    assert int(re.search(r"LKS_GATHER_ROWS = (\d+)", header)[1]) == collectives.GATHER_ROWS
