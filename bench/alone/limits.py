"""What an operator meets besides speed: memory, a small cache and a long prompt."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import MODEL, WORKLOAD, Failed, Json, checkpoint

from . import host_memory
from .measure import TIMEOUT, Run

LONG_PROMPT, PROMPT_LOGPROBS = 131_000, 5
STREAMS, STREAM_PROMPT, STREAM_TOKENS = 4, 16, 256
CACHE_SHARE = 0.25
SAMPLE_SECONDS = 0.01
REQUEST = b'{"prompt": [1, 2, 3, 4, 5, 6, 7, 8], "max_tokens": 1, "temperature": 0}\n'


def worker_peak(command: list[str]) -> int:
    deadline, worker, peak = time.monotonic() + TIMEOUT, None, 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            if time.monotonic() > deadline:
                child.terminate()
            if worker := worker or host_memory.find_worker(child.pid):
                peak = max(peak, host_memory.held_bytes(host_memory.read(worker, "smaps")))
            time.sleep(SAMPLE_SECONDS)
    if child.returncode or not peak:
        raise Failed(f"lockstep generate ended with status {child.returncode}, or had no worker")
    return peak


def loading(run: Run) -> Json:
    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), (run.models / MODEL / "config.json").read_bytes()
        size = checkpoint.write(json.loads(config), folder)
        (folder / "request").write_bytes(REQUEST)
        command = [run.program("lockstep"), "generate", name, "--skip-tokenizer-init"]
        command += [f"--device={run.device}", f"--input={folder / 'request'}"]
        return {"checkpoint_bytes": size, "worker_bytes": worker_peak(command)}


def bench(run: Run, key: str, *flags: str) -> Json:
    figures: Json = run.bench(MODEL, *flags)[key]
    return figures


def memory(run: Run) -> Json:
    return bench(run, "memory", "--rows=prefill:16")


def pressure(run: Run) -> Json:
    """What the workload needs is the most pages that it holds at once in the default cache."""
    workload = f"--workload={WORKLOAD}"
    full = bench(run, "workload", workload)
    if full["preemptions"]:
        raise Failed("the default cache is too small to show what the workload needs")
    pages = int(CACHE_SHARE * full["peak_pages"])
    small = bench(run, "workload", workload, f"--num-gpu-blocks-override={pages}")
    return {"pages": pages, "full": full, "small": small}


def long_prompt(run: Run) -> Json:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(f"{STREAM_PROMPT}\t{STREAM_TOKENS}\n" * STREAMS)
        file.write(f"{LONG_PROMPT}\t1\t{PROMPT_LOGPROBS}\n")
        file.flush()
        figures = bench(run, "workload", f"--workload={file.name}")
    if figures["longest_wait_steps"] > STREAM_TOKENS:
        raise Failed("the streams ended before the prompt did, so their gaps prove nothing")
    return figures | {"prompt": LONG_PROMPT, "streams": STREAMS}


def coordinator(run: Run) -> Json:
    text = subprocess.check_output([run.program("bench_coordinator")], timeout=TIMEOUT)
    lines = map(json.loads, text.splitlines())
    return {f"{line['work']}:{line['queued']}": line["seconds"] for line in lines}


MEASURES: dict[str, Callable[[Run], Json]] = {
    "loading": loading,
    "memory": memory,
    "pressure": pressure,
    "long-prompt": long_prompt,
    "coordinator": coordinator,
}
