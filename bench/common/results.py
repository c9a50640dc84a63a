"""A folder of results from one card, which several runs may add to."""

import argparse
import json
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from . import BUILD, ROOT, Failed, Json, write_whole
from .card import Card, first_card

FILE = "results.json"


@dataclass
class Results:
    folder: Path
    program: str  # that wrote them
    card: Card
    figures: dict[str, Json] = field(default_factory=dict)

    def save(self) -> None:
        saved = {"program": self.program, "card": self.card, "figures": self.figures}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / FILE, json.dumps(saved, indent=1) + "\n")


def today() -> str:
    return datetime.now(timezone.utc).date().isoformat()


def add_options(parser: argparse.ArgumentParser, folder: str) -> None:
    add = parser.add_argument
    add(
        "--build",
        type=Path,
        default=BUILD,
        metavar="FOLDER",
        help="has bin/lockstep (default: LOCKSTEP_BUILD, or build/)",
    )
    add(
        "--output",
        type=Path,
        default=ROOT / "build" / folder,
        metavar="FOLDER",
        help=f"for the results, which are added to those in it (default: build/{folder}/)",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--overwrite", action="store_true", help="keep no earlier figures")
    mode("--report", action="store_true", help="time nothing, and only write the tables again")


def load(folder: Path, program: str) -> Results:
    path = folder / FILE
    try:
        results = Results(folder, **json.loads(path.read_bytes()))
        results.card = Card(name=results.card["name"], uuid=results.card["uuid"])
    except (ValueError, TypeError, KeyError) as error:
        raise Failed(f"{path} was not written by {program}: {error}") from error
    if results.program != program:
        raise Failed(f"{path} was not written by {program}, but by {results.program}")
    return results


def resume(folder: Path, program: str, overwrite: bool) -> Results:
    """Cards of one model differ by several percent, so their figures are never mixed."""
    card = first_card()
    if overwrite or not (folder / FILE).exists():
        return Results(folder, program, card)
    results = load(folder, program)
    if results.card != card:
        raise Failed(
            f"{folder} holds figures from another card ({results.card['name']}, "
            f"{results.card['uuid']}); choose another --output, or pass --overwrite"
        )
    return results
