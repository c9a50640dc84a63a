"""Measures Lockstep's features and limits on one GPU. It writes results.json, tables.md and
prefix.svg. See bench/README.md."""

import argparse
import sys

from common import Failed, results, say, write_whole

from . import limits, prefix, sparse, speculation
from .limits_table import limits_table
from .measure import Run

PROGRAM = "bench/alone/run"
PARTS = limits.MEASURES | {
    "sparse": sparse.measure,
    "prefix": prefix.measure,
    "speculation": speculation.measure,
}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    results.add_options(parser, "alone")
    options = parser.parse_args(argv)
    for part in set(options.parts) - set(PARTS):
        parser.error(f"'{part}' is not a part; choose from {', '.join(PARTS)}")
    return options


def measure(options: argparse.Namespace) -> Run:
    run = Run(results.resume(options.output, PROGRAM, options.overwrite), options.build)
    if run.results.card["name"] == "CPU":
        raise Failed("no GPU was found; without one, only --report works")
    for part in options.parts or PARTS:
        run.attempt(part, PARTS[part])
    return run


def report(figures: results.Results) -> None:
    texts = [draw(figures) for draw in (limits_table, sparse.report, prefix.report)]
    text = "\n".join(filter(None, [*texts, speculation.report(figures)]))
    write_whole(figures.folder / "tables.md", text)
    if picture := prefix.plot(figures):
        write_whole(figures.folder / "prefix.svg", picture)
    print(text, end="")


def main(argv: list[str]) -> int:
    options = parse(argv)
    try:
        failures = [] if options.report else measure(options).failures
        report(results.load(options.output, PROGRAM))
    except (Failed, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    if failures:
        say(f"these failed: {', '.join(failures)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
