"""The servers that are compared: their settings, and how one is started and stopped."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from common import Failed, say

from .client import SERVED_NAME, Client, Unavailable

HOST = "127.0.0.1"
STOP_SECONDS, POLL_SECONDS = 10, 0.02
LOG_LINES = 25  # shown of a server that did not start

# Neither engine decodes text or logs requests. README.md has the reasons for vLLM's others.
ENGINE_FLAGS = {
    "lockstep": ("--no-enable-log-requests",),
    "vllm": (
        "--api-server-count=4",
        "--max-num-seqs=1024",
        "--max-num-batched-tokens=16384",
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
        "--enable-prompt-tokens-details",
    ),
}
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONSAFEPATH": "1",  # or our folders, such as kernels/, could be imported as packages
}


@dataclass(frozen=True)
class Server:
    label: str
    engine: str
    rows: str = ""  # the kinds of row that it runs by default, if not all
    flags: Sequence[str] = ()
    environment: dict[str, str] = field(default_factory=dict)


SERVERS = {
    "lockstep": Server("Lockstep", "lockstep"),
    "portable": Server("Portable kernels", "lockstep", "decode chat", ["--portable-kernels"]),
    "vllm": Server("vLLM", "vllm"),
    "invariant": Server(
        "vLLM, batch-invariant",
        "vllm",
        "decode prefill chat crowd",
        ["--attention-backend=FLASH_ATTN"],
        {"VLLM_BATCH_INVARIANT": "1"},
    ),
    # Only vLLM's older model runner has cascade attention, which reads a shared prefix once.
    "cascade": Server(
        "vLLM, cascade attention",
        "vllm",
        "shared",
        ["--no-disable-cascade-attn"],
        {"VLLM_USE_V2_MODEL_RUNNER": "0"},
    ),
}


@dataclass(frozen=True)
class Setup:
    """What the servers of one run have in common."""

    programs: dict[str, Sequence[str]]  # by engine
    extra_flags: dict[str, Sequence[str]]  # by engine
    model: Path
    context: int
    compile_cache: Path
    start_timeout: float
    row_timeout: float

    def command(self, server: Server, port: int) -> list[str]:
        return [
            *(*self.programs[server.engine], "serve", str(self.model)),
            *(f"--host={HOST}", f"--port={port}", f"--served-model-name={SERVED_NAME}"),
            *(f"--max-model-len={self.context}", "--skip-tokenizer-init"),
            *(*ENGINE_FLAGS[server.engine], *server.flags, *self.extra_flags[server.engine]),
        ]

    def environment(self, server: Server) -> dict[str, str]:
        if server.engine != "vllm":
            return server.environment
        return VLLM_ENVIRONMENT | {"VLLM_CACHE_ROOT": str(self.compile_cache)} | server.environment


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def living(session: int) -> Iterator[int]:
    """Its processes, but for zombies, which hold nothing and may never be reaped."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, member_of, *_ = path.read_bytes().rpartition(b")")[2].split()
            if int(member_of) == session and state != b"Z":
                yield int(path.parent.name)


def stop(process: subprocess.Popen[bytes]) -> None:
    """The next server needs the GPU's memory, so this ends the processes that it started too."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    deadline = time.monotonic() + STOP_SECONDS
    while (left := list(living(process.pid))) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_SECONDS)
    process.poll()


def await_first_token(process: subprocess.Popen[bytes], client: Client, deadline: float) -> None:
    while True:
        try:
            client.complete({"prompt": [1, 2, 3], "max_tokens": 1}, deadline - time.monotonic())
            return
        except Unavailable as error:
            if process.poll() is not None:
                raise Failed(f"it ended with status {process.returncode}") from error
            time.sleep(POLL_SECONDS)
            if time.monotonic() >= deadline:
                raise Failed(f"it gave no token within --start-timeout: {error}") from error


@contextlib.contextmanager
def running(setup: Setup, server: Server, log: Path) -> Iterator[tuple[Client, float]]:
    """A client of the new server, and the seconds from its command to its first token."""
    port, environment = free_port(), setup.environment(server)
    command = setup.command(server, port)
    client = Client(setup.programs["lockstep"], setup.model, HOST, port, setup.row_timeout)
    words = [f"{name}={value}" for name, value in environment.items()] + command
    with log.open("ab") as file:
        file.write(os.fsencode(f"$ {shlex.join(words)}\n"))
        file.flush()
        start = time.monotonic()
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        try:
            await_first_token(process, client, start + setup.start_timeout)
        except Failed:
            lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
            say("\n    ".join([f"the end of {log}:", *lines[-LOG_LINES:]]))
            raise
        yield client, time.monotonic() - start
    finally:
        stop(process)
