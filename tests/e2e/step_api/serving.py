"""Starts `lockstep serve` for the tests of the gRPC API, and builds its messages tersely."""

import contextlib
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import checkpoints
import grpc
import psutil
import pytest

from lockstep import Client, pb

KEY = "open-sesame"
TIMEOUT = 60
Code = grpc.StatusCode

# Small enough for thousands of steps, with a share of every layer for each of 4 ranks.
TINY = checkpoints.Variant(hidden=64, heads=4, ffn=256, vocab=2100, positions=4096)

# A cache of 128 tokens, so that every limit is near.
PAGE, PAGES, SLOTS, STEP_TOKENS, CONTEXT = 8, 16, 4, 64, 96
SMALL = [
    *("--block-size", PAGE, "--num-gpu-blocks-override", PAGES, "--max-num-seqs", SLOTS),
    *("--max-num-batched-tokens", STEP_TOKENS, "--max-model-len", CONTEXT),
]
EXTERNAL = ["--scheduler", "external"]


def wait_for(condition):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    address: str = ""

    def logged(self, pattern):
        def search():
            alive = self.process.poll() is None
            match = re.search(pattern, self.log.read_text(errors="replace"), re.MULTILINE)
            assert match or alive, self.log.read_text(errors="replace")
            return match

        return wait_for(search)

    def client(self, api_key=KEY, timeout=TIMEOUT, options=()):
        # grpcio would otherwise put all channels to one address on one connection.
        own = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        return Client(grpc.insecure_channel(self.address, [*own, *options]), api_key, timeout)

    def workers(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if child.cmdline()[1:2] == ["worker"]]

    @contextlib.contextmanager
    def frozen(self):
        """No step ends meanwhile."""
        workers = wait_for(self.workers)
        for worker in workers:
            worker.suspend()
        try:
            wait_for(lambda: all(w.status() == psutil.STATUS_STOPPED for w in workers))
            yield
        finally:
            for worker in workers:
                worker.resume()


@contextlib.contextmanager
def serve(program, model, folder, *flags, transport="unix", ready=True, status=0):
    """A Server, which must end with `status` when it is asked to stop."""
    address = f"unix:{folder}/s" if transport == "unix" else "0"
    device = ["--device", program.device, *["--share-gpu"] * (program.device == "cuda")]
    own = ["--port", 0, "--grpc", address, "--api-key", KEY, "--threads", 1, *device]
    with open(folder / "log", "w") as log:
        process = program.start("serve", model, *own, *flags, stdout=log, stderr=log)
    with process:
        server = Server(process, folder / "log")
        try:
            server.address = server.logged(r"gRPC on (\S+)")[1]
            if ready:
                server.logged(r"\bready\b")
            yield server
            process.send_signal(signal.SIGTERM)
            assert process.wait(TIMEOUT) == status, server.log.read_text(errors="replace")
        finally:
            process.kill()


@contextlib.contextmanager
def refused(code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()


def prompt(length, start=1):
    return list(range(start, start + length))


def admit(sequence_id, tokens, **sampling):
    params = pb.SamplingParams(**{"max_tokens": 8, "seed": 7, "ignore_eos": True, **sampling})
    return pb.Admit(sequence_id=sequence_id, prompt_token_ids=tokens, sampling=params)


def step(run=(), **fields):
    """`run` holds pairs of a sequence and its tokens."""
    return pb.StepRequest(run=[pb.Run(sequence_id=i, tokens=n) for i, n in run], **fields)


def tops(top_logprobs):
    return [list(zip(top.token_ids, top.logprobs, strict=True)) for top in top_logprobs]


def json_tops(top_logprobs):
    return [[(best["token_id"], best["logprob"]) for best in top] for top in top_logprobs]
