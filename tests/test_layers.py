"""Includes go down the list of folders, and no source files call each other in a circle."""

import graphlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")).resolve()

# A file may include its own folder and those after it.
FOLDERS = [
    "cli",
    "launch",
    "coordinator/api",
    "coordinator/request",
    "coordinator/scheduler",
    "coordinator/runtime",
    "coordinator/engine",
    "worker",
    "worker/start",
    "worker/model",
    "kernels",
    "model",
    "text",
    "comm",
    "proto",
    "base",
]
# An expression can call a macro, whose body is statements.
RECURSIVE = {("text/jinja/expressions.c", "text/jinja/statements.c")}


def level(name):
    return max(i for i, folder in enumerate(FOLDERS) if name.startswith(f"{folder}/"))


def find_circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.fixture(scope="module")
def includes():
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    return {
        str(path.relative_to(ROOT)): re.findall(r'#include "(\w+/.*?)"', path.read_text())
        for path in paths
        if path.suffix in (".c", ".h", ".cu", ".cuh")
    }


def test_includes_go_down_the_folders(includes):
    pairs = [(name, header) for name, headers in includes.items() for header in headers]
    assert pairs and [pair for pair in pairs if level(pair[1]) < level(pair[0])] == []


def test_no_headers_include_each_other(includes):
    assert find_circle(includes) is None


def read_symbols(names):
    """(source file, symbol, whether the file only uses it), from the objects that were built."""
    sources = {}
    for command in json.loads((BUILD / "compile_commands.json").read_text()):
        name = os.path.relpath(command["file"], ROOT)
        path = re.search(r" -o (\S+)", command["command"])[1]
        if name in names and name.endswith(".c") and (BUILD / path).exists():
            sources[path] = name
    listing = subprocess.check_output(["nm", "-APg", *sources], cwd=BUILD, text=True)
    rows = re.findall(r"^(.*): (\S+) (\w)", listing, re.MULTILINE)
    return [(sources[path], symbol, kind == "U") for path, symbol, kind in rows]


def test_no_files_call_each_other(includes):
    symbols = read_symbols(includes)
    home = {symbol: name for name, symbol, used in symbols if not used}
    calls = {}
    for name, symbol, used in symbols:
        if used and symbol in home and (name, home[symbol]) not in RECURSIVE:
            calls.setdefault(name, set()).add(home[symbol])
    assert "cli/arguments.c" in calls["cli/main.c"]
    assert find_circle(calls) is None
