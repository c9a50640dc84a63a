"""What speculation costs. Random weights say nothing of acceptance, so it reports the rate at
which a step would pay, and the loss with a draft that is never right."""

import tempfile
from pathlib import Path

from common import Json
from common.markdown import NONE, duration, table
from common.results import Results

from .measure import Run

MODEL, DRAFT = "vicuna-7b", "llama-160m"
DRAFTS, PROMPT, OUTPUT, BATCHES = 4, 256, 512, (1, 8)


def bench(run: Run, *flags: str) -> Json:
    return run.bench(MODEL, "--max-model-len=1024", f"--max-num-seqs={max(BATCHES)}", *flags)


def costs(run: Run, *flags: str) -> list[Json]:
    """A step's time is linear in its context, so the mean context stands for the whole answer."""
    rows = ",".join(f"decode:{batch}x{PROMPT + OUTPUT // 2}" for batch in BATCHES)
    report = bench(run, f"--rows={rows}", *flags)
    return [
        {"batch": row["sequences"], "plain_seconds": row["seconds"]} | row["speculation"]
        for row in report["rows"]
    ]


def loss(run: Run, batch: int, *flags: str) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "workload.tsv"
        path.write_text(f"{PROMPT}\t{OUTPUT}\n" * batch, encoding="utf-8")
        plain = bench(run, f"--workload={path}")["workload"]
        drafted = bench(run, f"--workload={path}", *flags)["workload"]
    times = {"plain_seconds": plain["seconds"], "seconds": drafted["seconds"]}
    figures: Json = {"batch": batch} | times | drafted["speculation"]
    return figures


def measure(run: Run) -> Json:
    drafts = f"--num-speculative-tokens={DRAFTS}"
    draft = (f"--draft-model={run.models / DRAFT}", drafts)
    ways = {
        "Draft model, match": draft,
        "Draft model, rejection": (*draft, "--accept=rejection"),
        "N-grams": ("--ngram", drafts),
    }
    return {
        "costs": {name: costs(run, *flags) for name, flags in ways.items()},
        "losses": [loss(run, batch, *draft) for batch in BATCHES],
    }


def cost_table(figures: Json) -> str:
    cells = [
        [
            name,
            str(row["batch"]),
            duration(row["plain_seconds"]),
            duration(row["seconds"]),
            f"{row['cost']:.2f}",
            f"{row['break_even']:.0%}" if "break_even" in row else NONE,
        ]
        for name, rows in figures["costs"].items()
        for row in rows
    ]
    heads = ("Drafts", "Batch", "Plain step", "With drafts", "Cost", "Break-even")
    return table(heads, cells)


def loss_table(figures: Json) -> str:
    cells = []
    for row in figures["losses"]:
        lost = 1 - row["plain_seconds"] / row["seconds"]
        cells.append(
            [
                f"Batch of {row['batch']}",
                duration(row["plain_seconds"]),
                duration(row["seconds"]),
                f"{row['accepted']:,} of {row['drafted']:,}",
                f"{lost:.1%}",
            ]
        )
    return table(("A useless draft", "Plain", "Match", "Accepted", "Loss"), cells)


def report(results: Results) -> str:
    if "speculation" not in results.figures:
        return ""
    figures = results.figures["speculation"]
    note = (
        f"Vicuna-7B's and Llama-160M's shapes, {DRAFTS} drafts, {PROMPT} tokens in and {OUTPUT} "
        f"out, one {results.card['name']}, {figures['date']}.\n"
    )
    return "\n".join([cost_table(figures), loss_table(figures), note])
