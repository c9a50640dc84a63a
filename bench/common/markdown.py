"""Tables in Markdown."""

from collections.abc import Iterable, Sequence

NONE = "–"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The columns after the first `labels` hold numbers. Empty without rows."""
    rule = ["---"] * labels + ["--:"] * (len(heads) - labels)
    lines = [f"| {' | '.join(cells)} |\n" for cells in (heads, rule, *rows)]
    return "".join(lines) if len(lines) > 2 else ""


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{1e3 * seconds:.2f} ms" if seconds >= 1e-3 else f"{1e6 * seconds:.1f} µs"
