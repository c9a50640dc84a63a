"""Workers on other hosts. Two network namespaces, joined by a veth pair, stand in for the hosts."""

import contextlib
import json
import os
import re
import shutil
import socket
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from openai_api.api_server import serve
from test_processes import LIMIT, PATIENCE, wait_for

HEARTBEAT = 2
ADDRESSES = {"near": "192.0.2.1", "far": "192.0.2.2"}
COORDINATOR = f"{ADDRESSES['near']}:29500"
REQUESTS = [
    {"id": "greedy", "prompt": "one two three", "max_tokens": 8, "temperature": 0, "seed": 1},
    {"id": "seeded", "prompt": list(range(5, 300)), "max_tokens": 8, "seed": 7, "logprobs": 3},
]
# What ssh does: `enter HOST COMMAND...` runs a fresh shell there, if the link is up.
ENTER = """#!/bin/sh
case $1 in {near}) name=near ;; {far}) name=far ;; *) exit 255 ;; esac
shift
grep -q 1 /sys/class/net/wire/carrier || exit 255
exec ip netns exec {prefix}-$name unshare --uts env -i PATH="$PATH" HOME="$HOME" \\
    ASAN_OPTIONS="$ASAN_OPTIONS" UBSAN_OPTIONS="$UBSAN_OPTIONS" LSAN_OPTIONS="$LSAN_OPTIONS" \\
    TMPDIR={folder}/$name sh -c "hostname $name; $*"
"""


def ip(*args):
    subprocess.run(["ip", *args], check=True, capture_output=True)


class Run:
    """A process with its output in files."""

    def __init__(self, command, folder):
        self.out, self.err = (Path(tempfile.mkstemp(dir=folder)[1]) for _ in range(2))
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=out, stderr=err, text=True
            )

    def log(self):
        return self.err.read_text()

    def await_text(self, path, pattern):
        def search():
            ended = self.process.poll() is not None
            match = re.search(pattern, path.read_text())
            assert match or not ended, self.log()
            return match

        return wait_for(pattern, search)

    def await_log(self, pattern):
        return self.await_text(self.err, pattern)

    def send(self, request):
        self.process.stdin.write(json.dumps(request) + "\n")
        self.process.stdin.flush()

    def answer(self, request):
        self.send(request)
        self.await_text(self.out, rf'"{request["id"]}".*\n')

    def end(self, status=0):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == status, self.log()

    def results(self):
        self.end()
        return [json.loads(line) for line in self.out.read_text().splitlines()]


class Hosts:
    """The coordinator, mpirun and rank 0 run on `near`, and rank 1 on `far`."""

    def __init__(self, lockstep, folder):
        self.lockstep, self.folder, self.prefix, self.runs = lockstep, folder, folder.name, []
        self.key, self.hostfile, self.enter = folder / "key", folder / "hosts", folder / "enter"
        self.enter.write_text(ENTER.format(prefix=self.prefix, folder=folder, **ADDRESSES))
        self.enter.chmod(0o755)
        self.hostfile.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES.values()))
        self.agent = ["--mca", "plm_rsh_agent", str(self.enter)]
        lockstep.run("keygen", self.key)

    def connect(self):
        near, far = (f"{self.prefix}-{name}" for name in ADDRESSES)
        for namespace in near, far:
            ip("netns", "add", namespace)
        ip("-n", near, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", far)
        for namespace, (name, address) in zip((near, far), ADDRESSES.items(), strict=True):
            (self.folder / name).mkdir()
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", namespace, "link", "set", "lo", "up")
            ip("-n", namespace, "link", "set", "wire", "up")

    def set_link(self, state):
        ip("-n", f"{self.prefix}-far", "link", "set", "wire", state)

    def start(self, command):
        shell = ["unshare", "--uts", "sh", "-c", 'hostname near; exec "$@"', "sh"]
        enter = ["ip", "netns", "exec", f"{self.prefix}-near", *shell]
        self.runs.append(Run([*enter, "env", f"TMPDIR={self.folder}/near", *command], self.folder))
        return self.runs[-1]

    def coordinator(self, model, form, *more):
        flags = ["--tp", 2, "--threads", 1, "--coordinator", COORDINATOR, *more]
        flags += ["--worker-key-file", self.key, "--heartbeat-timeout", HEARTBEAT]
        if form == "hostfile":
            flags += ["--hostfile", self.hostfile, "--mpirun-args", " ".join(self.agent)]
        else:
            flags += ["--workers", "external"]
        return self.start(self.lockstep.command("generate", model, "--input", "-", *flags))

    def workers(self, *flags, key=None, far_key=None):
        """One mpirun, as an operator starts it."""
        worker = self.lockstep.command("worker", "--coordinator", COORDINATOR, *flags)
        worker += ["--heartbeat-timeout", HEARTBEAT, "--worker-key-file"]
        mpirun = ["mpirun", "--allow-run-as-root", "--hostfile", self.hostfile, *self.agent]
        mpirun += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
        mpirun += ["--mca", "odls_base_sigkill_timeout", 0]
        keys = key or self.key, far_key or key or self.key
        return self.start([*mpirun, "-np", 1, *worker, keys[0], ":", "-np", 1, *worker, keys[1]])

    def processes(self):
        """Orphans count; zombies have no environment."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (env := process.info["environ"])
            and any(env.get(name, "").startswith(f"{self.folder}/") for name in ("TMPDIR", "A"))
        ]

    def ranks(self):
        return {
            int(process.info["environ"]["OMPI_COMM_WORLD_RANK"]): process
            for process in self.processes()
            if process.info["cmdline"][1:2] == ["worker"]
        }

    def await_quiet(self):
        wait_for("the last process ending", lambda: not self.processes(), LIMIT)

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "A" not in process.info["environ"]:  # The janitor ends by itself.
                    process.kill()
        for run in self.runs:
            with run.process:
                run.process.kill()
        for name in ADDRESSES:
            with contextlib.suppress(subprocess.CalledProcessError):
                ip("netns", "delete", f"{self.prefix}-{name}")
        self.await_quiet()


@pytest.fixture
def hosts(lockstep):
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces takes root, and ip from iproute2")
    with (
        tempfile.TemporaryDirectory(prefix="lks-", dir="/tmp") as folder,
        contextlib.closing(Hosts(lockstep, Path(folder))) as pair,
    ):
        try:
            pair.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode()}")
        yield pair


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="module")
def expected(lockstep, model):
    return lockstep.generate(model, REQUESTS)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["hostfile", "external"])
def test_two_hosts_equal_one_rank_also_across_a_cut_link(hosts, model, expected, form):
    run = hosts.coordinator(model, form)
    job = hosts.workers() if form == "external" else None
    run.answer(REQUESTS[0])
    far = hosts.ranks()[1]
    secret = hosts.key.read_text().strip()
    for process in hosts.processes():
        assert secret not in str(process.info)

    hosts.set_link("down")
    cut = time.monotonic()
    run.send(REQUESTS[1])
    run.await_log(rf"rank 1 \(pid {far.pid}\) on far is lost")
    wait_for("the far rank ending", lambda: not far.is_running() or far.status() == "zombie")
    assert time.monotonic() - cut < HEARTBEAT + 3  # The rest is for a busy machine.

    if job:
        job.await_log("rank 0: error: the coordinator at .* is lost")
        job.process.kill()  # It may still be waiting for the far host.

    hosts.set_link("up")
    job = job and hosts.workers()
    assert run.results() == expected
    if job:
        job.end()
    hosts.await_quiet()
    assert list(hosts.folder.glob("near/lockstep-*")) + list(hosts.folder.glob("far/*")) == []


@pytest.mark.slow
def test_a_frozen_rank_on_another_host_is_named_and_ended(hosts, model, expected):
    run = hosts.coordinator(model, "hostfile")
    run.answer(REQUESTS[0])
    far = hosts.ranks()[1]
    far.suspend()
    run.send(REQUESTS[1])
    assert run.results() == expected
    assert f"rank 1 (pid {far.pid}) on far is lost" in run.log()
    hosts.await_quiet()


@pytest.mark.slow
def test_workers_with_the_wrong_key_are_refused_and_harm_nothing(
    lockstep, hosts, model, expected, tmp_path
):
    wrong = hosts.folder / "wrong"
    lockstep.run("keygen", wrong)
    own_copy = shutil.copytree(model, tmp_path / "coordinator")
    run = hosts.coordinator(own_copy, "external")
    run.await_log("waiting at")

    job = hosts.workers(far_key=wrong)
    job.end(status=1)
    assert re.search(r"rank 1: error: .*the key in --worker-key-file is not", job.log())
    run.await_log("refused a worker whose key is not")
    run.await_log("left when 1 of 2 had joined")

    shutil.rmtree(own_copy)  # as if the workers' hosts had nothing at that path
    job = hosts.workers("--model", model)
    run.answer(REQUESTS[0])
    hosts.workers(key=wrong).end(status=1)
    run.answer(REQUESTS[1])
    assert run.results() == expected
    assert "lost" not in run.log()
    job.end()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["coordinator", "mpirun"])
def test_a_rank_in_a_collective_on_another_host_does_not_outlive(hosts, model, victim):
    run = hosts.coordinator(
        model, "external" if victim == "mpirun" else "hostfile", "--max-restarts", 0
    )
    target = hosts.workers() if victim == "mpirun" else run
    run.answer(REQUESTS[0])
    hosts.ranks()[0].suspend()  # Rank 1 waits for it.
    run.send(REQUESTS[1])
    time.sleep(0.1)
    target.process.kill()
    wait_for("the ranks ending", lambda: not hosts.ranks(), LIMIT)
    run.process.terminate()
    hosts.await_quiet()


@pytest.mark.slow
def test_a_job_that_never_becomes_whole_ends(hosts, model):
    run = hosts.coordinator(model, "external")
    run.await_log("waiting at")
    coordinator = psutil.Process(run.process.pid)
    coordinator.suspend()
    job = hosts.workers("--worker-start-timeout", 3)
    far = wait_for("rank 1 starting", lambda: hosts.ranks().get(1))
    job.await_log("joining the coordinator")
    far.suspend()  # To rank 0, as if a firewall stood between them.
    coordinator.resume()
    job.end(status=1)
    assert "rank 0: error: the other ranks did not join within" in job.log()


def test_keygen_makes_a_private_file_and_replaces_none(lockstep, tmp_path):
    keys = [tmp_path / "a", tmp_path / "b"]
    for key in keys:
        lockstep.run("keygen", key, umask=0)
        assert stat.S_IMODE(key.stat().st_mode) == 0o600
    first, second = (key.read_text() for key in keys)
    assert re.fullmatch(r"[0-9a-f]{64}\n", first) and first != second
    assert "File exists" in lockstep.run("keygen", keys[0], status=1).stderr
    assert keys[0].read_text() == first


def test_mpirun_args_reach_mpirun_and_no_shell(lockstep, model, tmp_path):
    (tmp_path / "mpirun").write_text('#!/bin/sh\nprintf "<%s>" "$@"; exit 7\n')
    (tmp_path / "mpirun").chmod(0o755)
    args = r"""-x 'A=b c' "$HOME;`id`" *  a\ b '' --bind-to core"""
    done = lockstep.run(
        "generate", model, "a", "--mpirun-args", args, env={"PATH": tmp_path}, status=1
    )
    assert "<-x><A=b c><$HOME;`id`><*><a b><><--bind-to><core>" in done.stderr
    assert done.stderr.count("--bind-to") == 1


HOSTS = "# our hosts, \u00e9\nlocalhost slots=2\n"
HOSTFILES = {
    # bytes, and the refusal if any
    "CRLF and a byte-order mark": (HOSTS.replace("\n", "\r\n").encode("utf-8-sig"), None),
    "CR, and none at the end": (HOSTS.replace("\n", "\r").strip().encode(), None),
    "UTF-16": (HOSTS.encode("utf-16"), "save it as UTF-8"),
    "no-break space": (HOSTS.replace(" s", "\u00a0s").encode(), "line 2 has a character"),
    "only a comment": (b"# localhost\n", "it names no host"),
    "too large": (b"localhost\n" * 110_000, "the limit of 1024 KiB"),
}


def on_this_host(lockstep, folder, hosts):
    """The flags that start workers from a hostfile on this host."""
    (folder / "hosts").write_bytes(hosts)
    lockstep.run("keygen", folder / "key")
    files = ["--hostfile", folder / "hosts", "--worker-key-file", folder / "key"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        return [*files, "--coordinator", f"127.0.0.1:{free.getsockname()[1]}"]


@pytest.mark.parametrize("case", HOSTFILES)
def test_a_hostfile_as_people_save_it(lockstep, model, tmp_path, case):
    hosts, refusal = HOSTFILES[case]
    flags = ["--tp", 2, "--max-tokens", 1, *on_this_host(lockstep, tmp_path, hosts)]
    done = lockstep.run("generate", model, "a", *flags, status=1 if refusal else 0)
    assert (refusal or "2 ranks") in done.stderr


def test_a_restart_needs_no_hostfile(lockstep, model, tmp_path):
    with serve(
        lockstep, model, tmp_path, *on_this_host(lockstep, tmp_path, b"localhost")
    ) as server:
        (tmp_path / "hosts").unlink()
        server.workers()[0].kill()
        server.await_log("caught up")


KEY = "--worker-key-file KEY"
MISTAKES = {
    # flags, status, message
    "no key": ("--hostfile hosts", 2, "--hostfile needs --worker-key-file FILE; make one"),
    "no address": (f"--workers external {KEY}", 2, "needs --coordinator HOST:PORT"),
    "no port": (f"--coordinator localhost {KEY}", 2, "'localhost' is not HOST:PORT"),
    "both ways": ("--workers external --hostfile hosts", 2, "do not go with --workers external"),
    "open quote": ("--mpirun-args 'a", 2, "--mpirun-args: a ' is not closed"),
    "ranks twice": ("--mpirun-args=-np", 1, "cannot set the number of ranks; use --tp"),
    "hosts without a key": ("--mpirun-args=--host", 1, "only with --worker-key-file"),
    "missing key": ("--worker-key-file /no/key", 1, "cannot open the key file /no/key"),
    "device left to chance": (f"--device auto {KEY}", 1, "pass --device cuda or --device cpu"),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_mistakes(lockstep, model, tmp_path, case):
    flags, status, message = MISTAKES[case]
    lockstep.run("keygen", tmp_path / "key")
    words = [tmp_path / "key" if word == "KEY" else word for word in flags.split()]
    env = {"CUDA_VISIBLE_DEVICES": ""} if "auto" in words else {}
    assert message in lockstep.run("generate", model, "a", *words, env=env, status=status).stderr
