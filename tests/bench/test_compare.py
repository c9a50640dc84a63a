"""bench/run on the CPU, with the work shrunk and Lockstep standing in for vLLM."""

import json
import os
import shlex
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import psutil
import pytest
from common import BUILD, MODELS, ROOT, Failed, results
from compare import __main__ as command
from compare import report, rows, servers

pytestmark = pytest.mark.slow

# Notes how it was started, leaves a process behind, and keeps the flags that Lockstep has too.
STAND_IN = """
import json, os, subprocess, sys
lockstep, notes, *words = sys.argv[1:]
child = subprocess.Popen(["sleep", "600"])
with open(notes, "a") as file:
    print(json.dumps({"words": words, "env": dict(os.environ), "child": child.pid}), file=file)
own = ("--api", "--attention", "--disable", "--enable", "--no-disable", "--quantization")
os.execv(lockstep, [lockstep, *(word for word in words if not word.startswith(own))])
"""
TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}
TINY |= {"num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 64}
TINY |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 256}
SHRUNK = {"LONG_PROMPT": 40, "SHORT_PROMPT": 20, "OUTPUT": 4, "SHARED_PREFIX": 64}
SHRUNK |= {"ROLLOUT_TOKENS": 4, "PROBE_TOKENS": 2, "CROWD_PROMPTS": range(20, 40)}
SHRUNK |= {"REST_SECONDS": 0, "WARM_UP": [(8192, 2), (16, 2)]}
SHRUNK |= {"DEFAULT": "start,decode:1,decode:3,prefill:48,chat,rate:90,shared:3,rollouts:2,crowd:3"}
CARD = {"name": "<A & B>", "uuid": "a"}


@pytest.fixture
def bench(monkeypatch, tmp_path):
    config = json.loads((MODELS / "qwen2.5-7b/config.json").read_text()) | TINY
    (tmp_path / "tiny.json").write_text(json.dumps(config))
    (tmp_path / "chat.tsv").write_text("prompt_tokens\toutput_tokens\n20\t5\n37\t9\n")
    for name, value in (SHRUNK | {"WORKLOAD": tmp_path / "chat.tsv"}).items():
        monkeypatch.setattr(rows, name, value)
    monkeypatch.chdir(tmp_path)
    vllm = [sys.executable, "-c", STAND_IN, str(BUILD / "bin/lockstep"), "starts"]
    flags = ["tiny.json", "--output=out", "--scratch=scratch", f"--vllm={shlex.join(vllm)}"]
    flags += ["--flags=--device=cpu --threads=1 --max-num-seqs=16 --max-num-batched-tokens=128"]
    return lambda *args: command.main([*flags, *args])


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def saved(tmp_path):
    return results.load(tmp_path / "out", command.PROGRAM).figures["tiny"]


def test_every_server_runs_its_rows(bench, tmp_path, capsys):
    assert bench("--vllm-flags=--quantization=fp8") == 0
    figures = saved(tmp_path)
    assert list(figures["lockstep"]) == list(figures["vllm"]) == SHRUNK["DEFAULT"].split(",")
    assert list(figures["portable"]) == ["decode:1", "decode:3", "chat"]
    counts = {
        row: [figure[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")]
        for row, figure in figures["vllm"].items()
        if row not in ("start", "crowd:3")
    }
    assert counts == {
        "decode:1": [20, 0, 4],
        "decode:3": [120, 0, 12],
        "prefill:48": [336, 0, 7],
        "chat": [57, 0, 14],
        "rate:90": [57, 0, 14],
        "shared:3": [252, 192, 12],
        "rollouts:2": [8, 0, 64],
    }

    text = (tmp_path / "out/tables.md").read_text(encoding="utf-8")
    assert text == capsys.readouterr().out
    assert "| vLLM, batch-invariant | 0 of 8 | 0 of 8 |" in text and "--quantization=fp8`" in text
    assert len(ElementTree.parse(tmp_path / "out/performance.svg").findall("{*}rect")) == 1 + 9

    plain, invariant, cascade = map(json.loads, (tmp_path / "starts").read_text().splitlines())
    assert plain["words"][-1] == "--quantization=fp8" and "VLLM_BATCH_INVARIANT" not in plain["env"]
    assert invariant["env"]["VLLM_BATCH_INVARIANT"] == "1"
    assert "--no-disable-cascade-attn" in cascade["words"]
    assert "--portable-kernels" in (tmp_path / "out/tiny-portable.log").read_text()
    assert has_ended(plain["child"])


def test_runs_are_merged_and_a_failure_loses_only_its_own_figure(bench, tmp_path, capsys):
    assert bench("--servers=vllm", "--rows=decode:1,chat") == 0
    failing = ["--vllm=sh -c 'echo no GPU; exit 3'", "--rows=prefill:999,decode:1"]
    assert bench("--servers=vllm,lockstep", *failing) == 1
    figures, printed = saved(tmp_path), capsys.readouterr()
    assert figures["vllm"]["decode:1"] == {"error": "it ended with status 3"}
    assert figures["vllm"]["chat"]["output_tokens"] == 14
    assert "HTTP 400" in figures["lockstep"]["prefill:999"]["error"]
    assert figures["lockstep"]["decode:1"]["output_tokens"] == 4
    assert "no GPU" in printed.err and "**Lockstep failed in prefill:999.**" in printed.out
    assert len(list((tmp_path / "scratch").iterdir())) == 1


def test_a_server_that_hangs_is_ended(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "STOP_SECONDS", 0.1)
    others = set(psutil.Process().children())  # the servers of other tests
    hangs = "--vllm=sh -c 'trap \"\" TERM; sleep 600'"
    assert bench("--servers=vllm", "--rows=chat", "--start-timeout=0.2", hangs, "--dummy") == 1
    assert "--start-timeout" in saved(tmp_path)["vllm"]["chat"]["error"]
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize(
    ("row", "cached", "output", "message"),
    [
        ("decode:1", 16, 128, "cache supplied 16 tokens, not 0"),
        ("shared:2", 0, 256, "cache supplied 0 tokens, not 8192"),
        ("decode:2", 0, 255, "made 255 tokens, not 256"),
    ],
)
def test_a_row_fails_unless_its_work_was_done(row, cached, output, message):
    client = SimpleNamespace(load=lambda *_: {"cached_tokens": cached, "output_tokens": output})
    row = rows.parse_row(row)
    with pytest.raises(Failed, match=message):
        rows.MEASURES[row.kind](client, row)


def test_a_crowd_counts_tokens_and_scores_apart():
    def complete(fields):
        count, score = fields["max_tokens"], -1.0 - 1e-7 * ("together" in fields["cache_salt"])
        return {"logprobs": {"tokens": ["a"] * count, "token_logprobs": [score] * count}}

    figure = rows.crowd(SimpleNamespace(complete=complete), rows.Row("crowd", 5))
    assert figure["changed"] == {"tokens": 0, "token_logprobs": 8}


def gaps(folder, chunks=10, **milliseconds):
    origin = {"version": "1", "flags": "", "date": "2026-01-01"}
    origin |= {"chunks": chunks, "output_tokens": 10}
    model = {
        server: {"shared:2": origin | {"time_between_chunks": {"median": ms / 1000}}}
        for server, ms in milliseconds.items()
    }
    return results.Results(folder, command.PROGRAM, CARD, {"m": model})


CELLS = {
    "ahead": ({"lockstep": 5, "vllm": 6}, "| 5.00 ms | 6.00 ms | **1.20** |"),
    "one side": ({"lockstep": 5}, "| 5.00 ms | – | – |"),
    "cascade wins": ({"lockstep": 5, "vllm": 6, "cascade": 4}, "| 4.00 ms | **0.80** |"),
    "cascade loses": ({"lockstep": 5, "vllm": 6, "cascade": 7}, "| 6.00 ms | **1.20** |"),
    "portable": ({"lockstep": 5, "vllm": 6, "portable": 8}, "| 8.00 ms | **0.75** |"),
    "invariant": ({"lockstep": 5, "vllm": 6, "invariant": 9}, "| 9.00 ms | **1.80** |"),
    "joined tokens": ({"vllm": 6, "chunks": 5}, "**vLLM, shared:2: it sent only 0.50 chunks"),
}


@pytest.mark.parametrize(("times", "expected"), CELLS.values(), ids=CELLS)
def test_a_ratio_is_vllms_best_time_over_ours(tmp_path, times, expected):
    assert expected in report.tables(gaps(tmp_path, **times))


def test_bars_go_right_for_faster_and_left_for_slower(tmp_path):
    def bar(ratio):
        svg = ElementTree.fromstring(report.plot(gaps(tmp_path, lockstep=1, vllm=ratio)))
        one = next(float(e.get("x")) for e in svg if e.text == "1×")
        left, width = (float(svg.findall("{*}rect")[1].get(key)) for key in ("x", "width"))
        return round(left - one), round(left + width - one)

    assert bar(1.5)[0] == 0 < bar(1.5)[1]
    assert bar(0.7)[0] < 0 == bar(0.7)[1]


def test_the_script_reports_figures_from_any_card(tmp_path):
    gaps(tmp_path, lockstep=5, vllm=6).save()
    run, env = [ROOT / "bench/run", "--report", "--output=."], {"PYTHON": sys.executable}
    assert b"**1.20**" in subprocess.check_output(run, cwd=tmp_path, env=os.environ | env)


def test_repeated_signals_leave_no_server(tmp_path):
    # It signals the script when it starts, and again when it is told to stop.
    server = "sleep 600 & echo $! >pid; trap 'kill $PPID; exit' TERM; kill $PPID; wait"
    run = [ROOT / "bench/run", "--dummy", "--servers=vllm", "--output=.", "--scratch=."]
    run += [f"--vllm=sh -c {shlex.quote(f'sleep 0.5; {server}')}", f"--build={BUILD}"]
    env = os.environ | {"PYTHON": sys.executable}
    assert subprocess.call(run, cwd=tmp_path, env=env, timeout=60) == 130
    assert has_ended(int((tmp_path / "pid").read_text()))


FOREIGN = {
    "another card": (json.dumps({"program": "bench/run", "card": CARD}), "another card"),
    "another program": (json.dumps({"program": "x", "card": CARD}), "but by x"),
    "not JSON": ("notes", "not written by bench/run"),
    "other JSON": ('{"rows": []}', "not written by bench/run"),
}


@pytest.mark.parametrize(("text", "message"), FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_file_is_kept_unless_overwritten(bench, tmp_path, capsys, text, message):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text(text)
    assert bench() == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "out/results.json").read_text() == text
    bench("--overwrite", "--servers=vllm", "--vllm=false")
    assert list(saved(tmp_path)) == ["vllm"]


@pytest.mark.parametrize("text", ["decod", "decode:0", "decode:x", "chat:2", "", "rate:1.5"])
def test_what_is_no_row_is_refused(text):
    with pytest.raises(Failed):
        rows.parse(text)


def test_a_kind_stands_for_its_sizes_and_no_row_runs_twice():
    names = ["prefill:2048", "prefill:512", "prefill:8192", "chat"]
    assert list(map(str, rows.parse("prefill:2048, prefill,chat"))) == names


@pytest.mark.parametrize(("flags", "count"), [([], 0), (["--servers=portable"], 1)])
def test_a_server_runs_another_kind_of_row_only_if_it_is_named(flags, count):
    assert len(command.rows_of("portable", command.parse(["--rows=prefill:9", *flags]))) == count
