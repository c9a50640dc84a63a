"""bench/node, around a stand-in for lockstep that echoes its arguments."""

import os
import subprocess

import pytest
from common import ROOT

FAKE = '#!/bin/sh\necho "ran $*"\n[ "$1" != "$FAILS" ]\n'


def node(build, *args, fails=""):
    (build / "bin").mkdir()
    (build / "bin/lockstep").write_text(FAKE)
    (build / "bin/lockstep").chmod(0o755)
    # `true` stands for the Python of bench/run.
    env = {**os.environ, "LOCKSTEP_BUILD": str(build), "FAILS": fails, "PYTHON": "true"}
    return subprocess.run([ROOT / "bench/node", *args], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("fails", "commands", "last_line"),
    [
        ("", ["doctor", "verify", "bench", "bench"], "Everything passed."),
        ("verify", ["doctor", "verify", "bench", "bench"], "FAILED: The same bits"),
        ("doctor", ["doctor"], "FAILED: The host and its paths"),
    ],
)
def test_the_report_has_each_part_and_its_outcome(tmp_path, fails, commands, last_line):
    assert node(tmp_path, "4", fails=fails).returncode == bool(fails)
    report = (tmp_path / "node/report.md").read_text()
    ran = [line for line in report.splitlines() if line.startswith("ran ")]
    assert [line.split()[1] for line in ran] == commands
    assert all("--tp 4" in line for line in ran)
    assert all("--load-format dummy" in line for line in ran[1:])
    assert ("--tensor-parallel-size 4" in report) == (fails != "doctor")
    assert report.splitlines()[-1] == last_line


@pytest.mark.parametrize(("args", "message"), [(["9"], "usage"), (["2", "lama"], "lama is no")])
def test_bad_arguments_are_refused(tmp_path, args, message):
    done = node(tmp_path, *args)
    assert done.returncode == 2 and message in done.stderr
