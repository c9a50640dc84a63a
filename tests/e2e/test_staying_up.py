"""What a server that runs for months meets: a log that nobody reads, upgrades, and rare faults."""

import copy
import fcntl
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest
from openai_api.api_server import COMPLETIONS, TIMEOUT, Reply, Server, encode, serve, wait_until

REQUEST = {"prompt": [1, 2, 3], "max_tokens": 8, "ignore_eos": True, "seed": 1}
KEY = "a-key-that-only-clients-know"


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama")


def kill_a_rank(server):
    """Returns once new workers have caught up."""
    before = server.log().count("caught up")
    server.workers()[0].kill()
    server.await_log(rf"(?s)(caught up.*){{{before + 1}}}")


def flood(server, count):
    """Sends requests that each get a long line of the log, a hundred at a time."""
    request = encode(COMPLETIONS, b"{", f"X-Request-Id: {'x' * 128}")
    with server.send(b"") as connection:
        for _ in range(count // 100):
            connection.sendall(request * 100)
            replies = b""
            while replies.count(b"}}") < 100:
                replies += (more := connection.recv(1 << 20))
                assert more, replies[-500:]


@pytest.mark.parametrize("read_at_last", [True, False], ids=["read at last", "never read"])
def test_a_log_that_nobody_reads_holds_up_nothing(lockstep, model, tmp_path, read_at_last):
    flags = ["--uds", tmp_path / "s", "--threads", 1, "--log-level", "debug"]
    with lockstep.start("serve", model, *flags) as process:
        try:
            assert any("ready to serve" in line for line in process.stderr)
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            server = Server(process, None)
            server.address = str(tmp_path / "s")
            sent = 0
            while not server.metrics().get("log_lines_dropped_total"):
                assert sent < 100_000
                flood(server, 4000)
                sent += 4000
            if read_at_last:
                dropped = server.metrics()["log_lines_dropped_total"]
                process.terminate()
                log = process.stderr.read()
                told = int(re.search(r"dropped (\d+) lines of the log", log)[1])
                assert told >= dropped == sent - log.count("POST /v1/completions 400")
            else:
                server.workers()[0].kill()  # The new one shares the full pipe.
                assert server.post(COMPLETIONS, REQUEST).status == 200
                assert server.get("/health").status == 200
                process.terminate()
            assert process.wait(TIMEOUT) == 0
        finally:
            process.kill()


def test_a_signal_that_is_sent_twice_at_once_still_drains(lockstep, model, tmp_path):
    def delivered():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return not int(re.search(r"ShdPnd:\s*(\w+)", status)[1], 16)

    with serve(lockstep, model, tmp_path) as server:
        with server.frozen():
            request = server.send(encode(COMPLETIONS, REQUEST))
            server.await_load(1)
            server.process.terminate()
            wait_until(delivered, "the first has arrived")  # or the kernel would merge the two
            server.process.terminate()
        with request:
            assert Reply(request).json()["usage"]["completion_tokens"] == 8
        server.process.wait(TIMEOUT)


def test_workers_restart_from_the_running_program_after_an_upgrade(lockstep, model, tmp_path):
    installed = copy.copy(lockstep)
    installed.path = tmp_path / "bin" / "lockstep"
    folder = tmp_path / "lib" / "lockstep"
    installed.path.parent.mkdir()
    folder.mkdir(parents=True)
    shutil.copy(lockstep.path, installed.path)
    modules = [folder / f"liblockstep_{name}.so" for name in ("cuda", "nccl")]
    for module in modules:
        built = lockstep.build / "lib" / module.name
        module.write_bytes(built.read_bytes() if built.exists() else module.name.encode())
    originals = [module.read_bytes() for module in modules]

    with serve(installed, model, tmp_path) as server:
        expected = server.post(COMPLETIONS, REQUEST).json()["choices"]
        for path in [installed.path, *modules]:
            os.replace(shutil.copy("/bin/false", tmp_path / "new"), path)
        kill_a_rank(server)
        assert server.post(COMPLETIONS, REQUEST).json()["choices"] == expected
        (worker,) = server.workers()
        assert worker.name() == "lockstep"
        held = Path(worker.environ()["LOCKSTEP_HELD_MODULES"])
        assert [(held / module.name).read_bytes() for module in modules] == originals


@pytest.mark.cpu
def test_restarts_are_counted_in_a_sliding_window(lockstep, model, tmp_path):
    clock = tmp_path / "clock"
    env = {
        "LD_PRELOAD": lockstep.build / "testbin" / "libfast_clock.so",
        "CLOCK_AHEAD": clock,
        "ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":verify_asan_link_order=0",
    }
    with serve(lockstep, model, tmp_path, "--max-restarts", 2, env=env, status=1) as server:
        for seconds in (0, 310, 620):
            clock.write_bytes(bytes(seconds))
            kill_a_rank(server)
        server.workers()[0].kill()  # the third since 310 s
        server.process.wait(TIMEOUT)
    assert re.findall(r"workers \((\d) of 2\)", server.log()) == ["1", "2", "2"]
    assert "giving up after 2 restarts" in server.log()


def exposed(process):
    """What `ps` can show of a process."""
    return b"".join(Path(f"/proc/{process.pid}/{n}").read_bytes() for n in ("cmdline", "environ"))


def test_no_process_shows_the_key(lockstep, model, tmp_path):
    env = dict.fromkeys(["LOCKSTEP_API_KEY", "VLLM_API_KEY"], KEY)
    env |= dict.fromkeys(["HF_TOKEN", "OPENAI_API_KEY"], "a-token")
    with serve(lockstep, model, tmp_path, "--api-key", KEY, env=env) as server:
        assert server.post(COMPLETIONS, REQUEST).status == 401
        assert server.post(COMPLETIONS, REQUEST, f"Authorization: Bearer {KEY}").status == 200
        coordinator = psutil.Process(server.process.pid)
        assert KEY.encode() not in exposed(coordinator) and server.workers()
        for child in coordinator.children(recursive=True):
            assert not re.search(f"{KEY}|a-token".encode(), exposed(child)), child


def test_no_rank_under_the_users_mpirun_shows_the_key(lockstep, model, tmp_path):
    options = {"prefix": ["mpirun", "--allow-run-as-root", "-np", 1], "status": None}
    options["env"] = {"LOCKSTEP_API_KEY": KEY}
    with serve(lockstep, model, tmp_path, "--api-key", KEY, **options) as server:
        assert server.post(COMPLETIONS, REQUEST, f"Authorization: Bearer {KEY}").status == 200
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(family) >= 2 and not any(KEY.encode() in exposed(child) for child in family)
