"""Starting, watching and ending the processes, with `--tp N` and with `mpirun -np N`."""

import contextlib
import ctypes
import errno
import json
import os
import re
import shutil
import signal
import stat
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

LIMIT = 10  # seconds from one process's death to the last one's
PATIENCE = 120  # for what has no limit of its own, on a busy machine
FORMS = ["tp", "mpirun"]
REQUESTS = [
    {"id": "greedy", "prompt": "one two three", "max_tokens": 6, "temperature": 0, "seed": 1},
    {"id": "seeded", "prompt": [5, 6, 7], "max_tokens": 6, "seed": 7},
]


def mpirun(ranks, *options):
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *options, "-np", ranks]


def wait_for(what, condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"no sign of {what} in {seconds} s"
        time.sleep(0.005)
    return value


class Job:
    """A running `lockstep generate` on two ranks, whose processes are known by their TMPDIR."""

    def __init__(self, lockstep, form, scratch, *args, **options):
        self.form, self.scratch, self.output = form, scratch, scratch / "output"
        # Open MPI's own files, when the user runs it, are not ours to clean up.
        outer = mpirun(2, "--mca", "orte_tmpdir_base", scratch / "mpi")
        outer += ["--mca", "btl_vader_backing_directory", scratch / "mpi"]
        (scratch / "mpi").mkdir(exist_ok=True)
        with self.output.open("w") as output:
            self.process = lockstep.start(
                "generate",
                *args,
                *["--max-restarts", 0],
                *(["--tp", 2] if form == "tp" else []),
                # The tests may run under nohup, or in the background.
                prefix=outer if form == "mpirun" else ["env", "--default-signal"],
                env={"TMPDIR": scratch},
                start_new_session=True,
                **{"stdout": output, **options},
            )

    def processes(self):
        """Each live process, with its environment. Orphans count; zombies have no environment."""
        return [
            (process, env)
            for process in psutil.process_iter(["environ"])
            if (env := process.info["environ"])
            and any(env.get(name, "").startswith(str(self.scratch)) for name in ("TMPDIR", "A"))
        ]

    def look_for(self, role):
        if role == ("coordinator" if self.form == "tp" else "mpirun"):
            return psutil.Process(self.process.pid)
        for process, env in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "A" in env:
                    found = "janitor"
                elif process.name() != "lockstep":
                    found = "mpirun"
                elif "OMPI_COMM_WORLD_RANK" in env and process.parent().name() != "lockstep":
                    found = f"rank {env['OMPI_COMM_WORLD_RANK']}"
                else:
                    found = "coordinator"
                if found == role:
                    return process
        return None

    def find(self, role):
        def look():
            assert self.process.poll() is None, self.process.stderr.read()
            return self.look_for(role)

        return wait_for(role, look)

    def await_output(self):
        def look():
            assert self.process.poll() is None, self.process.stderr.read()
            return self.output.stat().st_size

        wait_for("output", look)

    def folders(self):
        env = self.find("janitor").environ()
        return [Path(env["A"]), Path(env["B"])]

    def await_end(self, folders):
        """Returns standard error, once no process or file is left."""
        wait_for("the last process ending", lambda: not self.processes(), LIMIT)
        assert [folder for folder in folders if folder.exists()] == []
        left = {path.name for path in self.scratch.iterdir()} - {"mpi", "output"}
        assert not left or (self.form == "mpirun" and all("ompi" in name for name in left))
        return self.process.communicate(timeout=LIMIT)[1]


@pytest.fixture
def scratch():
    folder = tempfile.mkdtemp(prefix="lks-", dir="/tmp")  # short enough for a socket
    yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def start(lockstep, scratch):
    jobs = []

    def start_job(form, *args, **options):
        jobs.append(Job(lockstep, form, scratch, *args, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        for process, env in job.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "A" not in env:
                    process.kill()
        wait_for("the janitor ending", lambda job=job: not job.processes())
        with job.process:
            pass


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="module")
def long_run(model, tmp_path_factory):
    """Arguments for a run that gives results at once, and would go on for minutes."""
    batch = tmp_path_factory.mktemp("batch") / "requests.jsonl"
    lengths = [2] * 200 + [2000] * 200
    batch.write_text("".join(json.dumps({"prompt": "a", "max_tokens": n}) + "\n" for n in lengths))
    return [model, "--input", batch, "--ignore-eos", "--max-num-seqs", 8, "--enforce-eager"]


@pytest.fixture(scope="module")
def long_load(model, tmp_path_factory):
    """Arguments for a run that spends a while making up a gigabyte of weights."""
    folder = tmp_path_factory.mktemp("large")
    config = json.loads((model / "config.json").read_text())
    config.update(hidden_size=2048, intermediate_size=8192, num_hidden_layers=8)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(model / "tokenizer.json", folder)
    return [folder, "a", "--load-format", "dummy", "--max-tokens", 2000, "--ignore-eos"]


def has_opened_the_step_channel(process):
    names = (task / "comm" for task in Path(f"/proc/{process.pid}/task").iterdir())
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return any(name.read_text().startswith("ZMQ") for name in names)


@pytest.mark.parametrize("victim", ["rank 0", "rank 1", "mpirun", "coordinator"])
@pytest.mark.parametrize("phase", ["loading", "collective"])
@pytest.mark.parametrize("form", FORMS)
def test_a_death_ends_everything_and_is_named(start, long_load, long_run, form, phase, victim):
    job = start(form, *(long_load if phase == "loading" else long_run))
    if phase == "loading":
        for rank in (job.find("rank 0"), job.find("rank 1")):
            wait_for("loading", lambda rank=rank: has_opened_the_step_channel(rank))
    else:
        job.await_output()
    folders, target = job.folders(), job.find(victim)
    job.find("rank 1").suspend()  # It gets no further, and rank 0 waits for it.
    time.sleep(0.1)

    target.kill()
    stderr = job.await_end(folders)

    assert ("KV cache" in stderr) == (phase != "loading"), "it came at the wrong moment"
    if (form, victim) != ("mpirun", "mpirun"):  # All output went through that mpirun.
        errors = re.findall(r"^lockstep.*error: .*", stderr, re.MULTILINE)
        assert len(errors) == 1 and f"{victim} (pid {target.pid})" in errors[0], stderr
    if form == "tp" and victim != "coordinator":
        assert "signal 9" in stderr and "-----" not in stderr
        assert job.process.returncode == 1
    assert job.process.returncode != 0


@pytest.mark.parametrize("victim", ["rank 1", "mpirun", "coordinator"])
def test_a_death_at_the_very_start_ends_everything(start, long_run, victim):
    job = start("tp", *long_run)
    folders = job.folders()
    job.find("mpirun")
    job.find(victim).kill()
    stderr = job.await_end(folders)
    assert victim == "coordinator" or re.search(r"error: .*(rank 1|mpirun)", stderr), stderr


def test_killing_every_lockstep_process_leaves_nothing_and_a_restart_works(
    lockstep, start, model, long_run
):
    job = start("tp", *long_run)
    job.await_output()
    folders = job.folders()
    for process in [job.find(role) for role in ("coordinator", "mpirun", "rank 0", "rank 1")]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert len(lockstep.generate(model, REQUESTS, "--tp", 2)) == len(REQUESTS)
    job.await_end(folders)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank 1", "mpirun"])
def test_a_process_that_stays_frozen_is_named_and_ended(start, long_run, victim):
    job = start("tp", *long_run, "--heartbeat-timeout", 1)
    job.await_output()
    folders, target = job.folders(), job.find(victim)
    target.suspend()
    cause = f"error: {victim} (pid {target.pid}) on {os.uname().nodename} is frozen"
    assert cause in job.await_end(folders)


def test_a_stopped_mpirun_is_named(start, long_run):
    job = start("tp", *long_run)
    job.await_output()
    folders, target = job.folders(), job.find("mpirun")
    target.terminate()
    assert f"error: mpirun (pid {target.pid})" in job.await_end(folders)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=repr)
def test_a_signal_stops_cleanly(start, long_run, number):
    job = start("tp", *long_run, "--shutdown-timeout", 1)
    job.await_output()
    folders = job.folders()
    job.find("janitor").kill()  # The coordinator must manage without it.

    os.killpg(job.process.pid, number)  # as a terminal does
    assert job.process.wait(LIMIT) == -number
    assert not job.processes(), "the coordinator should be the last to go"
    assert "error" not in job.await_end(folders)
    assert all(json.loads(line)["token_ids"] for line in job.output.read_text().splitlines())


def test_a_coordinator_that_is_stuck_still_ends(start, model, tmp_path):
    os.mkfifo(tmp_path / "input")  # Opening it waits for a writer.
    job = start("mpirun", model, "--input", tmp_path / "input")
    folders = job.folders()
    job.find("coordinator")
    job.find("mpirun").kill()
    job.await_end(folders)


def test_a_reader_that_leaves_ends_the_run(start, long_run):
    job = start("tp", *long_run, stdout=subprocess.PIPE)
    folders = job.folders()
    job.process.stdout.readline()
    job.process.stdout.close()
    job.process.stdout = None
    assert job.process.wait(PATIENCE) != 0
    job.await_end(folders)


def cpu_seconds(processes, seconds):
    def total():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = total()
    time.sleep(seconds)
    return total() - before


@pytest.mark.parametrize("form", FORMS)
def test_idle_processes_sleep_behind_a_private_socket(start, model, form):
    job = start(form, model, "--input", "-", "--enforce-eager")
    job.process.stdin.write(json.dumps(REQUESTS[0]) + "\n")
    job.process.stdin.flush()
    job.await_output()
    folders = job.folders()
    processes = [process for process, _ in job.processes()]

    assert cpu_seconds(processes, 1) < 0.05
    for folder in folders:
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.getuid())
    coordinator = job.find("coordinator")
    sockets = {connection.laddr for connection in coordinator.net_connections("unix")} - {""}
    assert sockets and all(Path(name).parent == folders[0] for name in sockets)
    assert coordinator.net_connections("inet") == []
    for role in ("coordinator", "rank 0", "rank 1"):
        assert job.find(role).cpu_affinity() == psutil.Process().cpu_affinity(), f"{role} is pinned"
    assert "GOMP_SPINCOUNT" in job.find("rank 1").environ()

    job.process.stdin.close()
    job.process.stdin = None
    assert job.process.wait(PATIENCE) == 0
    assert "warning" not in job.await_end(folders)


def test_mpirun_np_4_equals_tp_4(lockstep, model):
    expected = lockstep.generate(model, REQUESTS, "--tp", 4)
    assert [result["id"] for result in expected] == ["greedy", "seeded"]
    assert lockstep.generate(model, REQUESTS, prefix=mpirun(4)) == expected


UNDER_MPIRUN = {
    # ranks, arguments after MODEL, status, what is said exactly once
    "one rank": (1, ["a", "--max-tokens", 1, "--output", "-"], 0, '"finish_reason"'),
    "the same --tp": (2, ["a", "--max-tokens", 1, "--output", "-", "--tp", 2], 0, '"token_ids"'),
    "another --tp": (2, ["a", "--tp", 4], 2, "--tp is 4, but mpirun started 2 ranks"),
    "too many ranks": (9, ["a"], 2, "mpirun started 9 ranks"),
    "unknown flag": (2, ["a", "--nonsense"], 2, "unknown option --nonsense"),
    "help": (2, ["--help"], 0, "Usage:"),
    "failure before the workers start": (2, ["--input", "/no/such/file"], 1, "/no/such/file"),
    "failure while they run": (2, [""], 1, "lockstep: error:"),
    "nothing to do": (2, ["--input", "/dev/null"], 0, None),
}


@pytest.mark.parametrize("case", UNDER_MPIRUN)
def test_mpirun_returns_the_coordinators_status(lockstep, model, case):
    ranks, args, status, text = UNDER_MPIRUN[case]
    done = lockstep.run("generate", model, *args, prefix=mpirun(ranks), status=status)
    assert text is None or (done.stdout + done.stderr).count(text) == 1, done.stderr


def forbid_pidfd_getfd():
    """Installs a seccomp filter that refuses this one call, as Docker's does."""
    load_number, jump_if_equal, give, pidfd_getfd = 0x20, 0x15, 0x06, 438
    refuse, allow = 0x50000 | errno.EPERM, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, pidfd_getfd)]
    steps += [(give, 0, 0, refuse), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, prctl = 38, 22, ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


REFUSED = "would pass through mpirun"
REDIRECTIONS = {
    # a script that runs mpirun as "$@", its status, and what it prints
    "full": ('"$@" >/dev/full', 1, "cannot write standard output: No space left"),
    "full behind a wrapper": ('"${@:1:5}" timeout 99 "${@:6}" >/dev/full', 1, "No space left"),
    "file": ('"$@" >out && cat out', 0, '{"id": "greedy"'),
    "shared file": ('{ "$@" && echo end; } >out && cat out', 2, REFUSED),
    "file with the log": ('"$@" >out 2>&1; grep -c "through mpirun" out', 0, "1"),
    "appended": ('{ "$@" && echo end; } >>out && cat out', 0, "}\nend\n"),
    "the rank's own pipe": (
        '"${@:1:5}" sh -c \'"$@" | cat >out\' sh "${@:6}" >/dev/full && cat out',
        0,
        '{"id": "greedy"',
    ),
    "tagged": ('"$1" --tag-output "${@:2}"', 2, REFUSED),
}


@pytest.mark.cpu
@pytest.mark.parametrize("case", REDIRECTIONS)
def test_mpirun_loses_no_result_unseen(lockstep, model, tmp_path, case):
    script, status, text = REDIRECTIONS[case]
    options = {"prefix": ["bash", "-c", script, "bash", *mpirun(1)], "cwd": tmp_path}
    options |= {"input": json.dumps(REQUESTS[0]), "preexec_fn": forbid_pidfd_getfd}
    done = lockstep.run("generate", model, "--input", "-", status=status, **options)
    assert text in done.stdout + done.stderr


@pytest.mark.cpu
def test_results_under_mpirun_keep_their_place_in_a_shared_file(lockstep, model, tmp_path):
    """Where the kernel does not let a rank share mpirun's descriptor, this is refused instead."""
    shell = ["bash", "-c", '{ echo start; "$@" && echo end; } >out', "bash", *mpirun(2)]
    options = {"prefix": shell, "cwd": tmp_path, "input": json.dumps(REQUESTS[0]), "status": None}
    done = lockstep.run("generate", model, "--input", "-", **options)
    expected = "start\n" if REFUSED in done.stderr else r'start\n\{"id": "greedy".*\}\nend\n'
    assert re.fullmatch(expected, (tmp_path / "out").read_text())


@pytest.mark.parametrize("variable", ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_another_launchers_copies_are_refused(lockstep, model, variable):
    done = lockstep.run("generate", model, "a", env={variable: 2}, status=2)
    assert "2 separate copies" in done.stderr and "--tp 2" in done.stderr


def test_the_mpirun_of_another_mpi_is_passed_over(lockstep, model, tmp_path):
    for name in ("mpirun", "mpiexec"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 255\n")
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = lockstep.run("generate", model, "a", "--max-tokens", 1, "--tp", 2, env=path)
    assert f"{tmp_path}/mpirun belongs to another MPI" in done.stderr


def test_a_prompt_run_leaves_standard_input_alone(lockstep, model):
    shell = ["bash", "-c", '"$@" >/dev/null && cat', "bash"]
    done = lockstep.run("generate", model, "a", "--max-tokens", 1, prefix=shell, input="next line")
    assert done.stdout == "next line"


ODD_SURROUNDINGS = {
    "TMPDIR too long for a socket": 'mkdir -p "$T/$(printf %0120d 0)"; export TMPDIR=$(echo $T/0*)',
    "TMPDIR with odd characters": 'export TMPDIR="$T/a b,c*"; mkdir "$TMPDIR"',
    "TMPDIR that does not exist": "export TMPDIR=$T/none",
    "relative TMPDIR": 'cd "$T"; export TMPDIR=.',
    "closed standard input and error": "exec <&- 2>&-",
    "SIGCHLD ignored": "trap '' CHLD",
    "few open files": "ulimit -Sn 24",
    "no ssh": 'ln -s "$(command -v mpirun)" "$T"; PATH=$T',
    "in the shell of srun --pty": "export SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1",
    "inside a Slurm allocation": "export SLURM_JOBID=1 SLURM_JOB_ID=1 SLURM_NODELIST=localhost",
}


@pytest.mark.parametrize("case", ODD_SURROUNDINGS)
def test_odd_surroundings(lockstep, model, scratch, case):
    shell = ["bash", "-c", ODD_SURROUNDINGS[case] + '; exec "$@"', "bash"]
    results = lockstep.run(
        "generate", model, "a", "--max-tokens", 1, "--output", "-", prefix=shell, env={"T": scratch}
    )
    assert len(json.loads(results.stdout)["token_ids"]) == 1
    assert list(scratch.rglob("lockstep-*")) == []


def test_a_missing_mpirun_gets_the_remedy(lockstep, model, scratch):
    done = lockstep.run("generate", model, "a", env={"PATH": scratch, "TMPDIR": scratch}, status=1)
    assert "mpirun is not on PATH" in done.stderr and "openmpi-bin" in done.stderr
    assert list(scratch.iterdir()) == []


def test_too_low_a_limit_on_files_gets_the_remedy(lockstep, model):
    done = lockstep.run("generate", model, "a", prefix=["prlimit", "--nofile=24"], status=1)
    assert "only 24 files may be open" in done.stderr and "ulimit -n" in done.stderr


def test_an_mpirun_that_starts_nothing_is_given_up_on(lockstep, model, tmp_path):
    (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho a hint; exec {shutil.which('sleep')} 99\n")
    (tmp_path / "mpirun").chmod(0o755)
    flags = ["--worker-start-timeout", 1]
    done = lockstep.run("generate", model, "a", *flags, env={"PATH": tmp_path}, status=1)
    assert "only 0 of 1 workers started" in done.stderr and "mpirun: a hint" in done.stderr
    assert "restarting" not in done.stderr


def test_mpirun_is_quoted_when_it_is_the_cause(lockstep, model, tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho -----; echo the cause >&2; exit 255\n")
    (tmp_path / "mpirun").chmod(0o755)
    done = lockstep.run("generate", model, "a", env={"PATH": tmp_path}, status=1)
    assert "mpirun: the cause" in done.stderr and "-----" not in done.stderr
    assert re.search(r"error: mpirun \(pid \d+\) exited with status 255", done.stderr)
    assert "restarting" not in done.stderr


def test_a_rank_that_dies_before_it_connects_is_the_one_named(lockstep, model, tmp_path):
    """Only rank 0 has a lifeline to break, when mpirun kills it in turn."""
    program = lockstep.path.resolve()
    scripts = {
        "mpirun": f'exec {shutil.which("mpirun")} "${{@/%*\\/lockstep/{tmp_path}/rank}}"',
        "rank": f'((OMPI_COMM_WORLD_RANK)) && sleep 1 && kill -9 $$; exec {program} "$@"',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = lockstep.run("generate", model, "a", "--tp", 2, "--max-restarts", 0, env=path, status=1)
    assert re.search(r"(error: |mpirun: .*)rank 1 .*signal 9", done.stderr), done.stderr
    assert "rank 0" not in done.stderr


@pytest.mark.cpu
@pytest.mark.parametrize("form", FORMS)
def test_a_workers_failure_is_reported_once(lockstep, model, form):
    ranks = {"prefix": mpirun(2)} if form == "mpirun" else {}
    too_large = ["--block-size", 256, "--num-gpu-blocks-override", 4_000_000]
    done = lockstep.run("generate", model, "a", "--tp", 2, *too_large, status=1, **ranks)
    assert done.stderr.count("error:") == 1 and re.search(r"error: .*rank \d", done.stderr)
