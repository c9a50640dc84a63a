"""Time to first token against the share of the prompt that is cached, as a client sees it."""

import contextlib
import http.client
import json
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator

from common import MODEL, Failed, Json, say
from common.markdown import duration, table
from common.results import Results
from common.svg import BLUE, FAINT, INK, document, text, upright

from .measure import TIMEOUT, Run

PROMPT, PAGE_SIZE = 8192, 16
PERCENTS = (0, 25, 50, 75, 90, 99)
WARM_UP, SAMPLES = 1, 5
TOKEN_IDS = range(10, 4000)


def ask(path: str, route: str, request: Json | None = None) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(TIMEOUT)
        connection.sock.connect(path)
        if request is None:
            connection.request("GET", route)
        else:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", route, json.dumps(request).encode(), headers)
        with connection.getresponse() as reply:
            return reply.status, reply.read()


def is_ready(path: str) -> bool:
    with contextlib.suppress(OSError):
        return ask(path, "/ready")[0] == http.client.OK
    return False


@contextlib.contextmanager
def serve(run: Run) -> Iterator[str]:
    """The socket of a new server."""
    with tempfile.TemporaryDirectory() as folder:
        path, deadline = f"{folder}/http", time.monotonic() + TIMEOUT
        command = run.engine("serve", MODEL)
        with subprocess.Popen([*command, f"--uds={path}", "--log-level=warning"]) as server:
            try:
                while not is_ready(path):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise Failed("the server did not start")
                    time.sleep(0.05)
                yield path
            finally:
                server.terminate()


def first_token(path: str, prompt: list[int], cached: int) -> float:
    request = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
    start = time.monotonic()
    status, body = ask(path, "/v1/completions", request)
    seconds = time.monotonic() - start
    if status != http.client.OK:
        raise Failed(f"the server answered {status}: {body.decode()}")
    if (hit := json.loads(body)["usage"]["prompt_tokens_details"]["cached_tokens"]) != cached:
        raise Failed(f"{hit} tokens were cached, not {cached}")
    return seconds


def measure(run: Run) -> Json:
    """The rates take turns, so that each meets the GPU at the same clock."""
    rng = random.Random(0)
    known = rng.choices(TOKEN_IDS, k=PROMPT)
    hits = [PROMPT * percent // 100 // PAGE_SIZE * PAGE_SIZE for percent in PERCENTS]
    with serve(run) as path:
        first_token(path, known, 0)
        rounds = [
            [first_token(path, known[:n] + rng.choices(TOKEN_IDS, k=PROMPT - n), n) for n in hits]
            for _ in range(WARM_UP + SAMPLES)
        ]
    rows = []
    for i, percent in enumerate(PERCENTS):
        seconds = statistics.median(times[i] for times in rounds[WARM_UP:])
        say(f"prefix: {percent}% cached: {duration(seconds)}")
        rows.append({"percent": percent, "cached_tokens": hits[i], "seconds": seconds})
    return {"prompt": PROMPT, "rows": rows}


def note(results: Results) -> str:
    f = results.figures["prefix"]
    return (
        f"A prompt of {f['prompt']:,} tokens, Llama-3.1-8B's shapes, "
        f"one {results.card['name']}, {f['date']}."
    )


def report(results: Results) -> str:
    if "prefix" not in results.figures:
        return ""
    rows, cells = results.figures["prefix"]["rows"], []
    for row in rows:
        gain = rows[0]["seconds"] / row["seconds"]
        hit = [f"{row['percent']}%", f"{row['cached_tokens']:,}"]
        cells.append([*hit, duration(row["seconds"]), f"{gain:.2f}×"])
    heads = ("Hit rate", "Cached tokens", "Time to first token", "Gain")
    return f"{table(heads, cells)}\n{note(results)}\n"


def plot(results: Results) -> str | None:
    if "prefix" not in results.figures:
        return None
    figures = results.figures["prefix"]
    left, right, top, bottom = 60, 690, 90, 330
    longest = max(row["seconds"] for row in figures["rows"])
    middle = 'text-anchor="middle"'
    shapes = [text((left + right) / 2, bottom + 42, "Share of the prompt that is cached", middle)]
    for percent in range(0, 101, 25):
        x = left + (right - left) * percent / 100
        shapes += [upright(x, top, bottom, FAINT), text(x, bottom + 18, f"{percent}%", middle)]
    points = []
    for row in figures["rows"]:
        x = left + (right - left) * row["cached_tokens"] / figures["prompt"]
        y = bottom - (bottom - top) * row["seconds"] / longest
        points.append(f"{x:.1f},{y:.1f}")
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{BLUE}"/>')
        shapes.append(text(x + 6, y - 8, f"{1e3 * row['seconds']:,.1f} ms"))
    shapes += [
        text(left - 8, bottom + 4, "0 ms", 'text-anchor="end"'),
        f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="{INK}"/>',
        f'<polyline points="{" ".join(points)}" fill="none" stroke="{BLUE}" stroke-width="2"/>',
    ]
    title = "Time to first token against prefix hit rate"
    return document(title, note(results), shapes, bottom + 60)
