"""bench/run without a GPU: its reports, its files, and the programs that it starts."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from compare import __main__ as command
from compare import card, cases, measure, results, tables
from compare.plot import plot

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", cases.ROOT / "build")).resolve()
H100 = {"name": "NVIDIA H100 80GB HBM3", "uuid": "a"}
PAGE = "before\n<!-- bench: comparison -->\nold\n<!-- /bench -->\nafter\n"
# Takes 12 ms for anything, but fails on one case.
PEER = """
import json, sys
print("compiling")
for name in sys.argv[1:]:
    if name != "top-p:64":
        print(json.dumps({"name": name, "seconds": 0.012}))
"""


def one_case(ours, peer, gpu=H100, name="decode:1x256"):
    sides = ({name: {"seconds": seconds}} if seconds else {} for seconds in (ours, peer))
    return results.Results(gpu, *sides)


ROWS = {
    "met": (5e-3, 6e-3, H100, "5.00 ms | 6.00 ms | **1.200** | 1.12 | 6.01 ms (-0%) |"),
    "missed": (6e-3, 6e-3, H100, "**1.000** | 1.12, missed |"),
    "a weak peer": (5e-3, 6.4e-3, H100, "| 6.01 ms (+6%), too slow |"),
    "a peer within 5%": (5e-3, 6.3e-3, H100, "| 6.01 ms (+5%) |"),
    "an H200": (4e-3, 4.92e-3, {"name": "NVIDIA H200"}, "| 4.92 ms (+0%) |"),
    "no reference": (5e-3, 9e-3, {"name": "NVIDIA H100 PCIe"}, "**1.800** | 1.12 | – |"),
    "one side": (5e-3, None, H100, "| 5.00 ms | – | – | 1.12 | 6.01 ms |"),
}


@pytest.mark.parametrize(("ours", "peer", "gpu", "expected"), ROWS.values(), ids=ROWS)
def test_a_row_shows_its_target_and_reference(ours, peer, gpu, expected):
    assert expected in tables.comparison(one_case(ours, peer, gpu))


def test_bars_go_right_for_faster_and_left_for_slower():
    def bar(ratio):
        svg = ElementTree.fromstring(plot(one_case(1, ratio, {"name": "<A & B>"})))
        one = next(float(e.get("x")) for e in svg if e.text == "1×")
        left, width = (float(svg.findall("{*}rect")[1].get(key)) for key in ("x", "width"))
        return round(left - one), round(left + width - one)

    assert bar(1.5)[0] == 0 < bar(1.5)[1]
    assert bar(0.7)[0] < 0 == bar(0.7)[1]


def test_report_fills_its_blocks_and_leaves_the_rest(tmp_path):
    other = "<!-- bench: shares -->\nkept\n<!-- /bench -->\n"
    page = tmp_path / "performance.md"
    page.write_text(PAGE + other)
    one_case(5e-3, 6e-3).save(tmp_path / "r.json")
    run = [cases.ROOT / "bench/run", "--report=r.json", "--docs=."]
    env = os.environ | {"PYTHON": sys.executable}
    printed = subprocess.check_output(run, cwd=tmp_path, env=env, encoding="utf-8")
    assert "**1.200**" in printed
    assert page.read_text(encoding="utf-8") == PAGE.replace("old", f"\n{printed}") + other
    assert "1.20×" in (tmp_path / "performance.svg").read_text(encoding="utf-8")


@pytest.fixture
def peer_only(monkeypatch, tmp_path):
    """Runs the command on a made-up card and peer, and returns its status."""
    monkeypatch.setattr(card, "visible_cards", lambda: [H100])
    monkeypatch.setattr(measure, "PEER", (sys.executable, "-c", PEER))
    flags = ["--only=peer", f"--output={tmp_path}/r.json", f"--docs={tmp_path}"]
    return lambda *args: command.main([*flags, *args])


def test_figures_from_the_same_card_are_merged(peer_only, tmp_path):
    one_case(0.01, 0.5).save(tmp_path / "r.json")
    assert peer_only("steps") == 0
    assert results.load(tmp_path / "r.json").ratio("decode:1x256") == pytest.approx(1.2)


def test_a_failed_case_loses_its_old_figure_and_stops_no_other(peer_only, tmp_path, capsys):
    one_case(1, 1, name="top-p:64").save(tmp_path / "r.json")
    assert peer_only("kernels") == 1
    assert "these failed: peer top-p:64\n" in capsys.readouterr().err
    figures = results.load(tmp_path / "r.json").peer
    assert "top-p:64" not in figures and "top-p:256" in figures


FOREIGN = {
    "another card": (json.dumps({"card": H100 | {"uuid": "b"}}), "another card"),
    "not JSON": ("notes", "not written by bench/run"),
    "other JSON": ('{"rows": []}', "not written by bench/run"),
}


@pytest.mark.parametrize(("text", "message"), FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_file_is_kept_unless_overwritten(peer_only, tmp_path, capsys, text, message):
    (tmp_path / "r.json").write_text(text)
    assert peer_only("steps") == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "r.json").read_text() == text
    assert peer_only("steps", "--overwrite") == 0
    assert results.load(tmp_path / "r.json").card == H100


@pytest.mark.slow
def test_the_engine_gives_steps_and_the_workload(cpu_run):
    names = ["decode:2x32", "prefill:16", "chat"]
    cpu_run.engine([cases.Case(name) for name in names])
    saved = results.load(cpu_run.output)
    assert list(saved.lockstep) == names
    assert saved.lockstep["chat"]["output_tokens"] == 14
    assert "the GPU is idle for" in tables.comparison(saved)


@pytest.mark.slow
def test_steps_rest_and_repeat_as_the_peers_do(cpu_run):
    chosen = [cases.Case(name) for name in ("decode:1x64", "decode:1x41", "prefill:16")]
    command = [BUILD / "testbin/lockstep-simulated-gpu", "bench", measure.MODELS / cases.MODEL]
    command += ["--device=cuda", "--load-format=dummy", "--skip-tokenizer-init", "--output=-"]
    command += ["--max-num-seqs=2", "--max-num-batched-tokens=64", "--num-gpu-blocks-override=64"]
    command += [f"--rows={','.join(case.name for case in chosen)}"]
    report = json.loads(subprocess.check_output(command, timeout=120))
    assert report["rest_seconds"] == cases.REST_SECONDS
    for case, row in zip(chosen, report["rows"], strict=True):
        assert cases.Repeats(row["warm_up"], row["samples"]) == cases.repeats(case)


@pytest.mark.slow
def test_parts_without_a_peer_reach_their_tables(cpu_run):
    cpu_run.alone("parallel", gpus=1)
    assert not cpu_run.results.reports
    for part in "breakdown", "shares", "parallel":
        cpu_run.alone(part, gpus=2)
    texts = tables.blocks(results.load(cpu_run.output))
    assert "| `attention` | 2 |" in texts["breakdown"]
    assert "| llama-3.1-8b | 2 | Decode, 1 at 32 tokens |" in texts["parallel"]
    collectives, sent = texts["shares"].strip(" |\n").split(" | ")[-2:]
    assert int(collectives) >= 4 and sent != "0 kB"  # two reductions in each layer


@pytest.mark.slow
def test_kernels_are_repeated_as_often_as_the_peers(cpu_run):
    chosen = [cases.Case(n) for n in ("attention:2x17", "prefill-attention:3", "top-k-top-p:1")]
    cpu_run.kernels(chosen)
    for case in chosen:
        figure = cpu_run.results.lockstep[case.name]
        assert figure["seconds"] > 0
        assert figure["calls"] == cases.kernel_calls(case)
        assert figure["samples"] == cases.repeats(case).samples


@pytest.mark.parametrize("name", ["attention:2", "attention:0x4", "top-p:257", "top-p:1x", "x"])
def test_bench_kernels_refuses_what_is_not_a_case(name):
    run = subprocess.run([BUILD / "bin/bench_kernels", "cpu", name], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    assert f"'{name}' is not a case" in run.stderr
