"""Attention in one of Phi-3-small's block-sparse layers, against one of its dense layers."""

import json
import subprocess

from common import Json
from common.markdown import duration, table
from common.results import Results

from .measure import TIMEOUT, Run

TOKENS = 32768
# The dense case, as bench_kernels spells it.
WORK = {
    "Prefill": "prefill-attention:{}",
    "Decode, 1 sequence": "attention:1x{}",
    "Decode, 8 sequences": "attention:8x{}",
}


def measure(run: Run) -> Json:
    program, rows = run.program("bench_kernels"), {}
    cases = [kind + case.format(TOKENS) for case in WORK.values() for kind in ("", "sparse-")]
    lines = subprocess.check_output([program, run.device, *cases], timeout=TIMEOUT).splitlines()
    seconds = [json.loads(line)["seconds"] for line in lines]
    for label, dense, sparse in zip(WORK, seconds[::2], seconds[1::2], strict=True):
        rows[label] = {"dense": dense, "sparse": sparse}
    return {"tokens": TOKENS, "rows": rows}


def report(results: Results) -> str:
    if "sparse" not in results.figures:
        return ""
    figures, cells = results.figures["sparse"], []
    for label, row in figures["rows"].items():
        gain = row["dense"] / row["sparse"]
        times = [duration(row["dense"]), duration(row["sparse"])]
        cells.append([label, *times, f"{gain:.2f}×"])
    return (
        f"{table(('Work', 'Dense', 'Sparse', 'Gain'), cells)}\n"
        f"One layer's attention at {figures['tokens']:,} tokens, Phi-3-small's shapes, "
        f"one {results.card['name']}, {figures['date']}.\n"
    )
