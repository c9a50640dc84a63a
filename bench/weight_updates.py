"""Times new weights from a folder in the page cache, and sleep and waking, on one GPU that nothing
else uses. It prints a table. See bench/README.md."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import IO

from common import BUILD, MODEL, MODELS, Failed, Json, checkpoint, say

STREAMS, PROMPT_TOKENS = 16, 512
TIMEOUT = 600


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("folder", type=Path, help="a checkpoint; if missing, one is written there")
    parser.add_argument("--model", default=MODEL, help="whose shapes that has, from bench/models")
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the checkpoint")
    parser.add_argument("--build", type=Path, default=BUILD)
    return parser.parse_known_args(argv)


def used_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0])


def post(url: str, body: Json | None = None) -> IO[bytes]:
    response: IO[bytes] = urllib.request.urlopen(url, json.dumps(body or {}).encode(), TIMEOUT)
    return response


def time_call(url: str, body: Json | None = None) -> tuple[float, Json]:
    start = time.monotonic()
    with post(url, body) as response:
        reply = json.load(response)
    return time.monotonic() - start, reply


@contextlib.contextmanager
def serve(build: Path, folder: Path, flags: list[str]) -> Iterator[str]:
    command = [str(build / "bin" / "lockstep"), "serve", str(folder), "--port=0", *flags]
    command += ["--enable-weight-updates", "--skip-tokenizer-init", "--no-enable-log-requests"]
    with tempfile.NamedTemporaryFile("r") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while "ready to serve" not in (text := Path(log.name).read_text()):
                if server.poll() is not None:
                    raise Failed(f"the server did not start:\n{text}")
                time.sleep(0.05)
            yield re.findall(r"HTTP on (\S+)", text)[0]
        finally:
            server.terminate()
            print(Path(log.name).read_text(), file=sys.stderr)


def read_stream(url: str, seed: int, times: list[float]) -> None:
    prompt = [1 + (seed + 7 * i) % 250 for i in range(PROMPT_TOKENS)]
    body = {"prompt": prompt, "max_tokens": 4096, "ignore_eos": True, "stream": True, "seed": seed}
    with post(f"{url}/v1/completions", body) as response:
        times.extend(time.monotonic() for line in response if line.startswith(b"data: {"))


def await_tokens(streams: list[list[float]]) -> None:
    """Until each has had some more."""
    counts, deadline = [len(times) for times in streams], time.monotonic() + TIMEOUT
    while any(len(times) < count + 4 for times, count in zip(streams, counts, strict=True)):
        if time.monotonic() > deadline:
            raise Failed("a stream has stopped")
        time.sleep(0.01)


def time_update(url: str, folder: Path) -> dict[str, float]:
    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    readers = [threading.Thread(target=read_stream, args=(url, *s)) for s in enumerate(streams)]
    for reader in readers:
        reader.start()
    await_tokens(streams)
    start = time.monotonic()
    seconds, reply = time_call(f"{url}/update_weights_from_disk", {"model_path": str(folder)})
    await_tokens(streams)
    time_call(f"{url}/abort_requests")
    for reader in readers:
        reader.join()
    gaps = [b - a for times in streams for a, b in zip(times, times[1:], strict=False) if b > start]
    return {
        "Update: the whole call, s": seconds,
        "Update: steps held back, s": reply["paused_seconds"],
        "Update: a stream's longest wait for a token, s": max(gaps),
    }


def time_sleep(url: str, idle_mib: int) -> dict[str, float]:
    held = used_mib() - idle_mib
    sleeping, _ = time_call(f"{url}/sleep?level=1")
    left = used_mib() - idle_mib
    waking, _ = time_call(f"{url}/wake_up")
    first, _ = time_call(f"{url}/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 1})
    return {
        "GPU memory awake, GiB": held / 1024,
        "GPU memory asleep, GiB": left / 1024,
        "Freed, %": 100 * (1 - left / held),
        "Sleep, s": sleeping,
        "Waking, s": waking,
        "Waking and a first token, s": waking + first,
    }


def measure(options: argparse.Namespace, flags: list[str]) -> None:
    folder, idle_mib = options.folder.absolute(), used_mib()
    with serve(options.build, folder, flags) as url:
        rounds = [
            time_update(url, folder) | time_sleep(url, idle_mib) for _ in range(options.rounds)
        ]
    print("| | Median | Least | Most |\n|---|--:|--:|--:|")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"| {name} | {median(values):.2f} | {min(values):.2f} | {max(values):.2f} |")


def main(argv: list[str]) -> int:
    options, flags = parse(argv)
    try:
        if not options.folder.exists():
            config = json.loads((MODELS / options.model / "config.json").read_text())
            options.folder.mkdir(parents=True)
            checkpoint.write(config, options.folder)
        if options.rounds > 0:
            measure(options, flags)
    except (Failed, OSError) as error:
        say(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
