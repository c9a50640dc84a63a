"""What the benchmarks share. They need only Python's standard library."""

import os
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")).absolute()
MODELS = ROOT / "bench" / "models"
MODEL = "llama-3.1-8b"
WORKLOAD = ROOT / "bench" / "workloads" / "chat-1000.tsv"

Json = dict[str, Any]


class Failed(Exception):
    """The message is for the user."""


def say(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


def write_whole(path: Path, text: str) -> None:
    """A run that is stopped leaves the old file or the new one."""
    draft = path.with_name(path.name + ".new")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
