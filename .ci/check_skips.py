"""Fails if JUnit reports of pytest or ctest hold a skipped test that ALLOWED does not list.

python3 .ci/check_skips.py [--lacks gpu] [--lacks nvcc] build/reports/*.xml
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree


class Allowed(NamedTuple):
    report: str  # a pattern for the report's whole name, as tests/run gives it
    skip: str  # a pattern for the whole of "test: reason"
    lacking: str | None = None  # only on a machine without this


ALLOWED = [
    # Nothing can run these without a GPU, or without the toolkit.
    Allowed("unit", "kernels-cuda(-portable)?: .*", lacking="gpu"),
    Allowed("e2e", ".*: this build has no CUDA back end", lacking="nvcc"),
    # Gated models, and others that a mirror of the hub may refuse. An outage has another reason.
    Allowed("e2e", "test_published_template.*: the hub withholds (?!HuggingFaceTB/).*"),
    # These are for the other device, which has a stage of its own.
    Allowed("e2e(-sanitized)?", r".*: needs a GPU \(--device cuda\)"),
    Allowed("e2e-gpu", r".*: tests the CPU back end \(--device cpu\)"),
    Allowed("e2e-gpu", ".*: a server that stays would keep the GPU from other tests"),
    # The release build has run these.
    Allowed("unit-sanitized", "kernels-cuda(-portable)?: .*"),
    Allowed("e2e-sanitized", ".*: this build has no CUDA back end"),
    Allowed("e2e-sanitized", ".*: the sanitizer keeps freed memory for a while"),
]


def skips(case: ElementTree.Element) -> Iterator[str]:
    """Each as "test: reason". pytest reports an expected failure as a skip too."""
    name, output = case.get("name"), case.findtext("system-out", "")
    if (skipped := case.find("skipped")) is not None:
        reason = skipped.get("message", "")
        if reason == "collection skipped":  # a whole file, whose reason is in the text
            reason = skipped.text or reason
        yield f"{name}: {reason}"
    elif case.get("status") == "disabled":
        yield f"{name}: disabled in ctest"
    for skipped_case in sorted(set(re.findall(r"^\[  SKIPPED \] (\D.*)", output, re.MULTILINE))):
        yield f"{name}: cmocka skipped {skipped_case}"


def faults(report: Path, lacks: list[str]) -> list[str]:
    cases = list(ElementTree.parse(report).iter("testcase"))
    if all(case.find("skipped") is not None for case in cases):
        return ["no test ran"]
    allowed = [
        row.skip
        for row in ALLOWED
        if re.fullmatch(row.report, report.stem) and row.lacking in (None, *lacks)
    ]
    return [
        f"skipped {skip}"
        for case in cases
        for skip in skips(case)
        if not any(re.fullmatch(pattern, skip) for pattern in allowed)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fails on a skipped test that is not listed.")
    parser.add_argument("--lacks", action="append", choices=["gpu", "nvcc"], default=[])
    parser.add_argument("reports", nargs="+", type=Path)
    args = parser.parse_args()
    try:
        found = [f"{path}: {fault}" for path in args.reports for fault in faults(path, args.lacks)]
    except (OSError, ElementTree.ParseError) as error:
        sys.exit(f"cannot read the tests' reports: {error}")
    if found:
        sys.exit("\n".join([*found, f"CI allows only the skips that {sys.argv[0]} lists"]))
    print("every skipped test is on the list")


if __name__ == "__main__":
    main()
