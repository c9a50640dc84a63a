"""Status 0 means that the results are in the file, whatever other programs do during a batch."""

import contextlib
import json
import re
import shutil
import signal
import subprocess

import checkpoints
import pytest
from test_processes import wait_for
from test_resume import FLAGS, TINY, as_lines

REQUESTS = [{"id": i, "prompt": [i], "seed": i} for i in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(TINY, tmp_path_factory.mktemp("model"))


def ids(path):
    with open(path) as file:
        return [json.loads(line)["id"] for line in file]


@contextlib.contextmanager
def started(lockstep, model, *flags, **options):
    with lockstep.start("generate", model, *FLAGS, *flags, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def disturbed(lockstep, model, out, command, *, redirected=False):
    """Runs a shell command on the output after the third result, and returns the log."""
    flags = ["--input", "-", "--output", "-" if redirected else out]
    with out.open("w") as file, started(lockstep, model, *flags, stdout=file) as process:
        print(as_lines(REQUESTS[:3]), end="", file=process.stdin, flush=True)
        wait_for("three results", lambda: out.read_text().count("\n") == 3)
        subprocess.run(["sh", "-c", command, out], check=True)
        stderr = process.communicate(as_lines(REQUESTS[3:]), 300)[1]
    assert process.returncode == 1, stderr
    return stderr


@pytest.mark.parametrize(
    ("command", "redirected"),
    [
        ('sed -i s/a/a/ "$0"', False),
        ('sed -i s/a/a/ "$0"', True),
        ('mv "$0" "$0.old"', False),
        ('rm -r "${0%/*}"', False),
    ],
)
def test_the_results_outlive_their_file(lockstep, model, tmp_path, command, redirected):
    out = tmp_path / "folder" / "out.jsonl"
    out.parent.mkdir()
    stderr = disturbed(lockstep, model, out, command, redirected=redirected)
    rescued = shutil.move(re.search(r"the results are in (.*)", stderr)[1], tmp_path / "rescued")
    assert ids(rescued) == list(range(6))


@pytest.mark.parametrize(
    ("command", "cause", "left"),
    [(': > "$0"', "cut", []), ("""echo '{"id": 9}' >> "$0" """, "wrote to", [0, 1, 2, 9])],
)
def test_a_file_that_is_edited_in_place_ends_the_run(
    lockstep, model, tmp_path, command, cause, left
):
    out = tmp_path / "out.jsonl"
    assert f"another program {cause} {out}" in disturbed(lockstep, model, out, command)
    assert ids(out) == left


def padded(prefix, count=1200):
    """Lines whose results soon fill a pipe, so that the run cannot end until they are read."""
    return as_lines(
        {"id": [f"{prefix}{i}", "x" * 4000], "prompt": [1], "max_tokens": 1} for i in range(count)
    )


def while_reading(lockstep, model, path, text, change):
    """Calls `change` while the first results wait for their reader."""
    path.write_text(text)
    with started(lockstep, model, "--input", path) as process:
        lines = [process.stdout.readline()]
        process.send_signal(signal.SIGSTOP)
        change()
        process.send_signal(signal.SIGCONT)
        lines += process.stdout
        return [json.loads(line)["id"][0] for line in lines], process.wait(), process.stderr.read()


@pytest.mark.parametrize("count", [1200, 50], ids=["half read", "all read"])
def test_an_input_that_is_rewritten_fails_the_run(lockstep, model, tmp_path, count):
    path = tmp_path / "in.jsonl"
    found, status, stderr = while_reading(
        lockstep, model, path, padded("old", count), lambda: path.write_text(padded("new", count))
    )
    assert status == 1 and f"rewrote {path}" in stderr
    assert found == [f"old{i}" for i in range(len(found))]


def test_an_input_may_be_touched(lockstep, model, tmp_path):
    path = tmp_path / "in.jsonl"
    found, status, _ = while_reading(lockstep, model, path, padded("old"), path.touch)
    assert (status, len(found)) == (0, 1200)


def test_a_line_that_is_added_too_late_fails_the_run(lockstep, model, tmp_path):
    path = tmp_path / "in.jsonl"

    def append():
        with path.open("a") as file:
            file.write(padded("added", 1))

    found, status, stderr = while_reading(lockstep, model, path, padded("old", 50), append)
    assert (status, len(found)) == (1, 50) and "has grown" in stderr


@pytest.mark.parametrize(
    ("text", "cause"), [("\n", "holds no requests"), ("id,prompt\n1,a\n", "every request failed")]
)
def test_overwrite_needs_a_result_to_write(lockstep, model, tmp_path, text, cause):
    out = tmp_path / "out.jsonl"
    out.write_text("earlier\n")
    command = ["generate", model, *FLAGS, "--input", "-", "--output", out, "--overwrite"]
    assert cause in lockstep.run(*command, input=text, status=1).stderr
    assert out.read_text() == "earlier\n"


def test_overwrite_writes_the_errors_before_its_first_result(lockstep, model, tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_text("earlier\n")
    requests = [{"id": "bad"}, REQUESTS[0], {"id": "worse"}]
    lockstep.generate(model, requests, *FLAGS, "--output", out, "--overwrite", status=1)
    assert ids(out) == ["bad", 0, "worse"]


def test_the_line_that_holds_up_the_output_runs_first(lockstep, model, tmp_path):
    """If the endless lines passed it, it would wait for hours."""
    endless = {"prompt": [2], "max_tokens": 60000}
    path = tmp_path / "in.jsonl"
    path.write_text(as_lines([REQUESTS[0] | {"priority": 1}, *[endless] * 200]))
    out = tmp_path / "out.jsonl"
    with started(lockstep, model, "--input", path, "--output", out, "--max-num-seqs", 1):
        wait_for("the first result", lambda: out.exists() and out.read_text().endswith("\n"))
    assert ids(out)[0] == 0


@pytest.mark.parametrize(
    ("fields", "warns"),
    [({}, True), ({"temperature": 0}, False), ({"seed": -1}, False)],
    ids=["sampled", "greedy", "drawn seeds"],
)
def test_a_repeated_sample_gets_a_warning(lockstep, model, fields, warns):
    requests = [{"prompt": prompt} | fields for prompt in "abaa"]
    flags = [*FLAGS, "--input", "-", "--seed", 0]
    stderr = lockstep.run("generate", model, *flags, input=as_lines(requests)).stderr
    assert stderr.count("get the same answer") == warns
    assert not warns or ("lines 1 and 3" in stderr and "set n" in stderr)
