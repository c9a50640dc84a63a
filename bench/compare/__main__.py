"""Times Lockstep and vLLM in turn, on one checkpoint and with one client. It writes results.json,
tables.md, performance.svg and each server's log. See bench/README.md."""

import argparse
import math
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from common import MODEL, ROOT, Failed, results, say

from . import model, report, rows
from .run import Run
from .servers import SERVERS, Setup

PROGRAM = "bench/run"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def server_list(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in SERVERS]:
        raise argparse.ArgumentTypeError(f"'{unknown[0]}' is none of {', '.join(SERVERS)}")
    return list(dict.fromkeys(names))


def row_list(text: str) -> list[rows.Row]:
    try:
        return rows.parse(text)
    except Failed as error:
        raise argparse.ArgumentTypeError(error) from error


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL, help="a folder, a config, or a name in bench/models/")
    add("--name", help="the model's name in the results (default: its folder's)")
    add("--servers", type=server_list, help=f"of {','.join(SERVERS)}")
    add("--rows", type=row_list, help=f"of the kinds in the default: {rows.DEFAULT}")
    for flag, whom in ("flags", "both"), ("lockstep-flags", "Lockstep"), ("vllm-flags", "vLLM"):
        add(f"--{flag}", type=shlex.split, default=[], help=f"for {whom}: --{flag}='--a --b'")
    add("--dummy", action="store_true", help="write no weights: each engine makes up its own")
    add(
        "--vllm",
        type=shlex.split,
        default=[sys.executable, "-m", "vllm.entrypoints.cli.main"],
        metavar="COMMAND",
        help="such as venv/bin/vllm (default: the vLLM of this Python)",
    )
    add(
        "--scratch",
        type=Path,
        default=ROOT / "build" / "scratch",
        metavar="FOLDER",
        help="keeps made-up checkpoints and vLLM's compile cache (default: build/scratch/)",
    )
    add("--start-timeout", type=seconds, default=900, metavar="SECONDS", help="default: 900")
    add("--row-timeout", type=seconds, default=300, metavar="SECONDS", help="default: 300")
    results.add_options(parser, "compare")
    return parser.parse_args(argv)


def rows_of(server: str, options: argparse.Namespace) -> list[rows.Row]:
    """A server keeps to its own kinds of row, unless both it and the rows were named."""
    kinds = SERVERS[server].rows.split()
    if not kinds or (options.servers and options.rows):
        kinds = list(rows.KINDS)
    return [row for row in options.rows or rows.parse(rows.DEFAULT) if row.kind in kinds]


def set_up(options: argparse.Namespace, chosen: model.Model) -> Setup:
    lockstep = options.build.absolute() / "bin" / "lockstep"
    if not lockstep.exists():
        raise Failed(f"{lockstep} is missing; build it, or pass --build")
    both = ["--load-format=dummy"] * options.dummy + options.flags
    scratch = options.scratch.absolute()
    return Setup(
        programs={"lockstep": [str(lockstep)], "vllm": options.vllm},
        extra_flags={"lockstep": both + options.lockstep_flags, "vllm": both + options.vllm_flags},
        model=model.prepare(chosen, scratch, options.dummy),
        context=chosen.context(),
        compile_cache=scratch / "vllm",
        start_timeout=options.start_timeout,
        row_timeout=options.row_timeout,
    )


def measure(options: argparse.Namespace) -> Run:
    chosen = model.find(options.model)
    figures = results.resume(options.output, PROGRAM, options.overwrite)
    run = Run(set_up(options, chosen), figures, options.name or chosen.name)
    figures.save()
    for server in options.servers or SERVERS:
        if wanted := rows_of(server, options):
            run.serve(server, wanted)
    return run


def main(argv: list[str]) -> int:
    options = parse(argv)
    try:
        failures = [] if options.report else measure(options).failures
        figures = results.load(options.output, PROGRAM)
        report.write(figures)
    except (Failed, OSError, subprocess.TimeoutExpired) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        say(f"stopped; what was measured is in {options.output}")
        return 130
    print(report.tables(figures), end="")
    if failures:
        say(f"these failed: {'; '.join(failures)}")
    return 1 if failures else 0


def interrupt(*_: object) -> None:
    """A server gets no signal that is meant for us, so ending it must not be cut short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    sys.exit(main(sys.argv[1:]))
