"""The figures of limits.py, as a table."""

from common import Json
from common.markdown import duration, table
from common.results import Results

Rows = list[tuple[str, str]]


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def loading(f: Json) -> Rows:
    what = f"The worker's peak host memory while it loads {gigabytes(f['checkpoint_bytes'])}"
    return [(f"{what}, mapped files aside", gigabytes(f["worker_bytes"]))]


def memory(f: Json) -> Rows:
    share = (f["weight_bytes"] + f["cache_bytes"]) / f["budget_bytes"]
    measured = f"{share:.1%} of {gigabytes(f['budget_bytes'])}"
    return [("Weights and KV pages in the memory budget", measured)]


def pressure(f: Json) -> Rows:
    full, small = f["full"], f["small"]
    share = small["output_tokens_per_second"] / full["output_tokens_per_second"]
    what = f"Chat throughput with {f['pages']:,} of the {full['peak_pages']:,} pages that it needs"

    def both(key: str) -> str:
        return f"{duration(small[key])} (full cache: {duration(full[key])})"

    return [
        (what, f"{share:.1%}"),
        (f"… preemptions, among {small['requests']:,} requests", f"{small['preemptions']:,}"),
        ("… the longest wait for a first token", both("longest_wait_seconds")),
        ("… the longest wait for a next token", both("longest_gap_seconds")),
    ]


def long_prompt(f: Json) -> Rows:
    steps, gap = f["longest_wait_steps"], f["longest_gap_steps"]
    scored = f"{f['scored_tokens']:,} scores in {duration(f['longest_wait_seconds'])}"
    waited = f"{gap} step{'s' * (gap != 1)}, {duration(f['longest_gap_seconds'])}"
    return [
        (f"A prompt of {f['prompt']:,} tokens, with log-probabilities", scored),
        (f"… the longest gap in {f['streams']} streams, over its {steps} steps", waited),
    ]


def coordinator(f: Json) -> Rows:
    step = duration(max(f["step:0"], f["step:10000"]))
    requests = f"{duration(f['request:1000'])} and {duration(f['request:10000'])}"
    return [
        ("Scheduler and engine, for a step of 256 sequences", step),
        ("… for a request, with 1,000 and 10,000 queued", requests),
    ]


ROWS = {
    "loading": loading,
    "memory": memory,
    "pressure": pressure,
    "long-prompt": long_prompt,
    "coordinator": coordinator,
}


def limits_table(results: Results) -> str:
    figures = {name: results.figures[name] for name in ROWS if name in results.figures}
    text = table(("Limit", "Measured"), (row for n, f in figures.items() for row in ROWS[n](f)))
    dates = ", ".join(sorted({figure["date"] for figure in figures.values()}))
    return text and f"{text}\nLlama-3.1-8B's shapes on one {results.card['name']}, {dates}.\n"
