"""An installation, and what `--help` says the command line is."""

import re
import subprocess

import pytest


@pytest.fixture(scope="session")
def prefix(lockstep, tmp_path_factory):
    """An installation that was then moved."""
    folder = tmp_path_factory.mktemp("installed")
    command = ["cmake", "--install", lockstep.build, "--prefix", folder / "first"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=120)
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="session")
def flags(lockstep):
    """Each command's flags, in each spelling."""
    found = {}
    for command in re.findall(r"^  ([a-z]+) ", lockstep.run("--help").stdout, re.MULTILINE):
        text = lockstep.run(command, "--help").stdout
        lines = re.findall(r"^  (--[a-z-]+)(?:, (-[\w-]+))?", text, re.MULTILINE)
        found[command] = {name for line in lines for name in line if name}
    assert {"--tp", "--port", "-h"} < found["serve"]
    return found
