"""The parts for limits, on the CPU with the model shrunk."""

import mmap
import os

import pytest
from alone import host_memory, limits
from alone.limits_table import limits_table


@pytest.fixture
def limit(measured):
    def run(name):
        saved = measured(name, limits.MEASURES[name])
        assert limits_table(saved)
        return saved.figures[name]

    return run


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
def test_loading_gives_a_peak(limit):
    figures = limit("loading")
    assert figures["worker_bytes"] > figures["checkpoint_bytes"]  # the CPU holds the weights


@pytest.mark.slow
def test_memory_counts_weights_and_pages(limit):
    figures = limit("memory")
    page = 2 * 2 * 8 * 64 * 16 * 4  # layers, keys and values, heads, head size, tokens, float32
    assert figures["cache_bytes"] == figures["pages"] * page
    assert 0 < figures["weight_bytes"] < figures["budget_bytes"] - figures["cache_bytes"]


@pytest.mark.slow
def test_pressure_takes_a_quarter_of_the_peak(limit):
    limits.WORKLOAD.write_text("16\t110\n" * 8)
    figures = limit("pressure")
    full, small = figures["full"], figures["small"]
    assert (full["peak_pages"], figures["pages"]) == (64, 16)
    assert (full["longest_wait_steps"], full["longest_gap_steps"]) == (1, 1)
    assert small["output_tokens"] == 880 and small["preemptions"] > 0
    assert small["longest_wait_steps"] > 1 and small["longest_gap_steps"] > 1


@pytest.mark.slow
def test_streams_must_outlast_the_long_prompt(cpu_run, limit, monkeypatch):
    monkeypatch.setattr(limits, "LONG_PROMPT", 1000)
    monkeypatch.setattr(limits, "STREAM_TOKENS", 32)
    figures = limit("long-prompt")
    assert (figures["scored_tokens"], figures["longest_gap_steps"]) == (999, 1)
    monkeypatch.setattr(limits, "STREAM_TOKENS", 1)
    cpu_run.attempt("long-prompt", limits.long_prompt)
    assert cpu_run.failures == ["long-prompt"]


@pytest.mark.slow
def test_the_coordinator_is_timed(limit):
    assert limit("coordinator")["request:10000"] > 0


@pytest.mark.parametrize("name", ["loading", "memory", "pressure", "long-prompt"])
def test_a_failure_is_noted_and_drops_the_old_figure(cpu_run, name):
    cpu_run.results.figures[name] = {}
    cpu_run.device = "none"
    cpu_run.attempt(name, limits.MEASURES[name])
    assert (cpu_run.failures, cpu_run.results.figures) == ([name], {})
