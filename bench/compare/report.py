"""The tables and the plot. A ratio is vLLM's time over Lockstep's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from common import Json, write_whole
from common.markdown import NONE, duration, table
from common.results import Results
from common.svg import BLUE, FAINT, INK, ORANGE, WIDTH, document, text, upright

from .rows import KINDS, ROLLOUT_SAMPLES, SHARED_PREFIX, Row, parse_row
from .servers import SERVERS

# What a row shows: a label, which takes its size, and the way to a time in its figures.
GAP, FIRST_TOKEN = ("time_between_chunks", "median"), ("time_to_first_token", "median")
SHOWN: dict[str, dict[str, tuple[str, ...]]] = {
    "start": {"From the command to the first token": ("seconds",)},
    "decode": {"Decode, batch of {:,}": GAP},
    "prefill": {"Prefill, {:,} tokens": FIRST_TOKEN},
    "chat": {"The chat workload": ("seconds",)},
    "rate": {
        "{} requests a second: first token": FIRST_TOKEN,
        "{} requests a second: time a token": ("time_per_output_token", "median"),
        "{} requests a second: 99th percentile gap": ("time_between_chunks", "p99"),
    },
    "shared": {f"Decode, {{:,}} that share {SHARED_PREFIX:,} tokens": GAP},
    "rollouts": {f"Rollouts, {ROLLOUT_SAMPLES} for each of {{:,}} prompts": ("seconds",)},
}
PEERS = ("vllm", "cascade")  # vLLM's time is the better of these
LEAST_CHUNKS, BUSY_CLIENT = 0.9, 0.8  # for each token; of a core
LEFT, RIGHT, TOP, BAR = 310, 684, 92, 24
TICKS = (1, 2, 3, 5, 10, 0.5, 0.25, 0.8, 0.9, 1.1, 1.2, 1.3, 1.5)  # the first that fit are drawn


class Line(NamedTuple):
    kind: str
    label: str
    seconds: dict[str, float]  # by server

    def peer(self) -> float | None:
        return min((self.seconds[name] for name in PEERS if name in self.seconds), default=None)


def measured(model: Json) -> dict[Row, dict[str, Json]]:
    """The figures of each row, by server, in the order of the tables."""
    rows: dict[Row, dict[str, Json]] = {}
    for server in SERVERS:
        for name, figure in model.get(server, {}).items():
            if "error" not in figure:
                rows.setdefault(parse_row(name), {})[server] = figure
    return dict(sorted(rows.items(), key=lambda item: (KINDS.index(item[0].kind), item[0].size)))


def lines(model: Json) -> Iterator[Line]:
    for row, figures in measured(model).items():
        for label, (first, *rest) in SHOWN.get(row.kind, {}).items():
            seconds = {
                server: figure[first][rest[0]] if rest else figure[first]
                for server, figure in figures.items()
            }
            yield Line(row.kind, label.format(row.size), seconds)


def cell(seconds: float | None) -> str:
    return NONE if seconds is None else duration(seconds)


def ratio(theirs: float | None, ours: float | None) -> str:
    return f"**{theirs / ours:.2f}**" if theirs and ours else NONE


def time_tables(model: Json) -> list[str]:
    main, invariant, portable = [], [], []
    for line in lines(model):
        ours, peer = line.seconds.get("lockstep"), line.peer()
        if ours or peer:
            main.append([line.label, cell(ours), cell(peer), ratio(peer, ours)])
        if seconds := line.seconds.get("invariant"):
            invariant.append([line.label, cell(seconds), ratio(seconds, ours)])
        if seconds := line.seconds.get("portable"):
            portable.append([line.label, cell(seconds), ratio(peer, seconds)])
    return [
        table(("Work", "Lockstep", "vLLM", "Ratio"), main),
        table(("Work", "vLLM, batch-invariant", "Ratio to Lockstep"), invariant),
        table(("Work", "Lockstep, `--portable-kernels`", "Ratio of vLLM to it"), portable),
    ]


def crowd_tables(model: Json) -> list[str]:
    def counts(figure: Json) -> list[str]:
        return [f"{count} of {figure['answers']}" for count in figure["changed"].values()]

    return [
        table(
            (f"Greedy answers that change among {row.size:,} requests", "Tokens", "Scores"),
            ([SERVERS[server].label, *counts(figure)] for server, figure in figures.items()),
        )
        for row, figures in measured(model).items()
        if row.kind == "crowd"
    ]


def doubts(row: Row, figure: Json) -> Iterator[str]:
    # A server that falls behind joins tokens into one chunk, so its gaps overstate its steps.
    share = figure.get("chunks", 1) / figure.get("output_tokens", 1)
    if row.kind in ("decode", "rate", "shared") and share < LEAST_CHUNKS:
        yield f"it sent only {share:.2f} chunks a token, so its gaps are longer than its steps"
    if figure.get("client_cpu_share", 0) > BUSY_CLIENT and figure["seconds"] > 1:
        yield "the client was so busy that it may have been the limit"


def notes(model: Json, card: str) -> Iterator[str]:
    """Whatever a reader needs to trust the tables, or to doubt them."""
    kept = [(name, f) for row in measured(model).values() for name, f in row.items()]
    if kept:
        yield f"{card}, {', '.join(sorted({f['date'] for _, f in kept}))}."
    yield from dict.fromkeys(
        f"{SERVERS[SERVERS[name].engine].label} {f['version']}"
        + (f", with `{f['flags']}`." if f["flags"] else ".")
        for name, f in kept
    )
    if cache := model.get("vllm", {}).get("start", {}).get("compile_cache"):
        yield f"vLLM started with its compile cache {cache}."
    for line in lines(model):
        if "cascade" in line.seconds:
            plain, cascade = (cell(line.seconds.get(name)) for name in PEERS)
            yield f"{line.label}: vLLM took {plain} by default, {cascade} with cascade attention."
    for row, figures in measured(model).items():
        for server, figure in figures.items():
            yield from (f"**{SERVERS[server].label}, {row}: {d}.**" for d in doubts(row, figure))
    for server, figures in model.items():
        if failed := [name for name, figure in figures.items() if "error" in figure]:
            yield f"**{SERVERS[server].label} failed in {', '.join(failed)}.**"


def tables(results: Results) -> str:
    parts = []
    for name, model in results.figures.items():
        remarks = "".join(f"{note}\n" for note in notes(model, results.card["name"]))
        parts += [f"### {name}\n", *time_tables(model), *crowd_tables(model), remarks]
    return "\n".join(part for part in parts if part)


def panel(title: str, bars: dict[str, float], axis: tuple[float, float], top: int) -> list[str]:
    """Bars that start at 1, on a logarithmic axis."""
    (low, high), bottom = axis, top + BAR * len(bars)

    def x(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(value / low) / math.log(high / low)

    shapes = [text(16, top - 8, title, 'font-weight="bold"')]
    shown: list[float] = []
    for tick in TICKS:
        if low <= tick <= high and all(abs(x(tick) - x(other)) > 40 for other in shown):
            shown.append(tick)
            shapes.append(upright(x(tick), top, bottom, INK if tick == 1 else FAINT))
            shapes.append(text(x(tick), bottom + 16, f"{tick:g}×", 'text-anchor="middle"'))
    for i, (label, value) in enumerate(bars.items()):
        y = top + BAR * i
        start, end = sorted((x(1), x(value)))
        shapes += [
            text(16, y + 16, label),
            f'<rect x="{start:.1f}" y="{y + 5}" width="{end - start:.1f}" height="14" '
            f'fill="{BLUE if value >= 1 else ORANGE}"/>',
            text(WIDTH - 16, y + 16, f"{value:.2f}×", 'text-anchor="end" font-weight="bold"'),
        ]
    return shapes


def plot(results: Results) -> str | None:
    """None if no row has both times. Start-up is left out, as it would dwarf the other bars."""
    panels: dict[str, dict[str, float]] = {}
    for name, model in results.figures.items():
        for line in lines(model):
            ours, peer = line.seconds.get("lockstep"), line.peer()
            if ours and peer and line.kind != "start":
                panels.setdefault(name, {})[line.label] = peer / ours
    if not panels:
        return None
    values = [1, *(value for bars in panels.values() for value in bars.values())]
    shapes, top = [], TOP
    for name, bars in panels.items():
        shapes += panel(name, bars, (min(values) / 1.03, max(values) * 1.03), top)
        top += BAR * len(bars) + 56
    note = f"vLLM's time over Lockstep's, through HTTP. {results.card['name']}."
    return document("How many times as fast as vLLM", note, shapes, top - 24)


def write(results: Results) -> None:
    write_whole(results.folder / "tables.md", tables(results))
    if picture := plot(results):
        write_whole(results.folder / "performance.svg", picture)
    else:
        (results.folder / "performance.svg").unlink(missing_ok=True)
