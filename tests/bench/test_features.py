"""The parts for single features, on the CPU with the work shrunk, and what they report."""

import xml.etree.ElementTree as ET

import pytest
from alone import __main__ as command
from alone import prefix, sparse, speculation
from common import MODEL, results


@pytest.mark.slow
def test_prefix_times_each_hit_rate_through_a_server(measured, monkeypatch):
    monkeypatch.setattr(prefix, "PROMPT", 160)
    monkeypatch.setattr(prefix, "SAMPLES", 1)
    saved = measured("prefix", prefix.measure)
    hits = [row["cached_tokens"] for row in saved.figures["prefix"]["rows"]]
    assert hits == [0, 32, 80, 112, 144, 144]
    assert len(ET.fromstring(prefix.plot(saved)).findall("{*}circle")) == len(hits)


@pytest.mark.slow
def test_sparse_times_both_kinds_of_layer(measured, monkeypatch):
    monkeypatch.setattr(sparse, "TOKENS", 8)
    rows = measured("sparse", sparse.measure).figures["sparse"]["rows"]
    assert [min(row.values()) > 0 for row in rows.values()] == [True] * 3


@pytest.mark.slow
def test_a_round_breaks_even_where_it_yields_its_cost(cpu_run, monkeypatch):
    shrunk = {"MODEL": MODEL, "PROMPT": 20, "OUTPUT": 8, "BATCHES": (2,)}
    for name, value in shrunk.items():
        monkeypatch.setattr(speculation, name, value)
    (row,) = speculation.costs(cpu_run, f"--draft-model={cpu_run.models / MODEL}")
    assert row["cost"] == pytest.approx(row["seconds"] / row["plain_seconds"], rel=1e-4)  # 6 digits
    tokens = sum(row.get("break_even", 1) ** i for i in range(5))
    assert tokens == pytest.approx(min(max(row["cost"], 1), 5), abs=1e-4)

    loss = speculation.loss(cpu_run, 2, "--ngram", "--fixed-speculation")
    assert (loss["emitted"], loss["drafted"]) == (2 * 7, 4 * loss["rounds"])


def test_saved_figures_reach_their_tables(tmp_path):
    step = {"batch": 1, "plain_seconds": 1, "seconds": 1.25, "cost": 1.25, "break_even": 0.3}
    hits = [{"percent": p, "cached_tokens": p, "seconds": s} for p, s in ((0, 4), (90, 1))]
    parts = {
        "sparse": {"tokens": 9, "rows": {"Prefill": {"dense": 2, "sparse": 1}}},
        "prefix": {"prompt": 100, "rows": hits},
        "speculation": {"costs": {"A": [step]}, "losses": [step | {"accepted": 0, "drafted": 4}]},
    }
    figures = {name: part | {"date": "2026-01-01"} for name, part in parts.items()}
    results.Results(tmp_path, command.PROGRAM, {"name": "GPU", "uuid": "a"}, figures).save()
    assert command.main(["--report", f"--output={tmp_path}"]) == 0
    for cells in "| 2.00× |", "| 4.00× |", "| 1.25 | 30% |", "| 0 of 4 | 20.0% |":
        assert cells in (tmp_path / "tables.md").read_text(encoding="utf-8")
