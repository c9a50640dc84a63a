"""The work that is timed. A row is a kind, and for some kinds a size, as in decode:64."""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from common import WORKLOAD, Failed, Json

from .client import Client, Lengths

DEFAULT = (
    "start,decode:1,decode:8,decode:32,decode:64,decode:256,prefill:512,prefill:2048,prefill:8192,"
    "chat,rate:30,shared:256,rollouts:64,crowd:100"
)
MAX_SIZE = 1 << 20

# While it is answered, a sequence has on average 1,024 tokens, or 256 if it is alone or follows the
# shared prefix.
LONG_PROMPT, SHORT_PROMPT, OUTPUT = 960, 192, 128
SHARED_PREFIX = 4096
PREFILL_REPEATS = 7
REST_SECONDS = 0.7  # see cli/bench/rest.h
RATE_REQUESTS = 400
ROLLOUT_TOKENS, ROLLOUT_SAMPLES = 256, 8
PROBES, PROBE_TOKENS, CROWD_PROMPTS = 8, 16, range(20, 400)
WARM_UP = [(8192, 2)] + [(16 + i % 17, 2 + i % 23) for i in range(300)]

LOGPROBS = {"logprobs": 0, "return_tokens_as_token_ids": True}
SAMPLED = "--extra-body=" + json.dumps(LOGPROBS | {"n": ROLLOUT_SAMPLES, "temperature": 1})
LEAST_PREFIX_HITS = 0.75  # a hit is whole pages, which may be large


class Row(NamedTuple):
    kind: str
    size: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.size}" if self.size else self.kind


def timed(client: Client, row: Row, lengths: Lengths, *flags: str, shared: int = 0) -> Json:
    """Fails unless the server did all of the work, and took only `shared` from its cache."""
    report = client.load(str(row), lengths, f"--random-prefix-len={shared}", *flags)
    samples = ROLLOUT_SAMPLES if SAMPLED in flags else 1
    asked, meant = samples * sum(output for _, output in lengths), shared * len(lengths)
    if report["output_tokens"] != asked:
        raise Failed(f"the server made {report['output_tokens']} tokens, not {asked}")
    # The samples of one prompt may find each other's pages.
    if samples == 1 and not LEAST_PREFIX_HITS * meant <= report["cached_tokens"] <= meant:
        raise Failed(f"the prefix cache supplied {report['cached_tokens']} tokens, not {meant}")
    return report


def chat_lengths() -> Lengths:
    _, *lines = (line.split() for line in WORKLOAD.read_text(encoding="utf-8").splitlines())
    return [(int(prompt), int(output)) for prompt, output in lines]


def decode(client: Client, row: Row) -> Json:
    prompt = SHORT_PROMPT if row.size == 1 else LONG_PROMPT
    return timed(client, row, [(prompt, OUTPUT)] * row.size)


def prefill(client: Client, row: Row) -> Json:
    time.sleep(REST_SECONDS)
    return timed(client, row, [(row.size, 1)] * PREFILL_REPEATS, "--max-concurrency=1")


def chat(client: Client, row: Row) -> Json:
    return timed(client, row, chat_lengths())


def rate(client: Client, row: Row) -> Json:
    lengths = chat_lengths()[:RATE_REQUESTS]
    return timed(client, row, lengths, f"--request-rate={row.size}")


def shared(client: Client, row: Row) -> Json:
    client.load(str(row), [(1, 1)], f"--random-prefix-len={SHARED_PREFIX}")  # caches the prefix
    lengths = [(SHORT_PROMPT, OUTPUT)] * row.size
    return timed(client, row, lengths, shared=SHARED_PREFIX)


def rollouts(client: Client, row: Row) -> Json:
    client.load(f"before {row}", [(16, 4)] * 8, SAMPLED)  # A sampler may compile on first use.
    return timed(client, row, [(ROLLOUT_TOKENS, ROLLOUT_TOKENS)] * row.size, SAMPLED)


def crowd(client: Client, row: Row) -> Json:
    """Counts the answers that differ, alone and among other requests. Nothing is timed."""

    def answer(prompt: list[int], tokens: int, salt: str) -> Json:
        fields = {"prompt": prompt, "max_tokens": tokens, "cache_salt": f"{row} {salt}"}
        scores: Json = client.complete(fields | LOGPROBS)["logprobs"]
        if len(scores["token_logprobs"]) != tokens:
            raise Failed(f"an answer of {tokens} tokens has {len(scores['token_logprobs'])} scores")
        return scores

    rng = random.Random(0)
    prompts = [
        rng.choices(range(256), k=rng.choice(CROWD_PROMPTS)) for _ in range(row.size + PROBES)
    ]
    places = rng.sample(range(len(prompts)), PROBES)
    alone = [answer(prompts[i], PROBE_TOKENS, "alone") for i in places]
    with ThreadPoolExecutor(len(prompts)) as pool:  # The others outlast the probes.
        lengths = [PROBE_TOKENS * (1 if i in places else 4) for i in range(len(prompts))]
        together = list(pool.map(answer, prompts, lengths, ["together"] * len(prompts)))
    pairs = [(one, together[i]) for one, i in zip(alone, places, strict=True)]
    changed = {key: sum(a[key] != b[key] for a, b in pairs) for key in ("tokens", "token_logprobs")}
    return {"answers": PROBES, "changed": changed}


# `start` is not among them, as every server is timed while it starts.
MEASURES: dict[str, Callable[[Client, Row], Json]] = {
    measure.__name__: measure for measure in (decode, prefill, chat, rate, shared, rollouts, crowd)
}
KINDS = ("start", *MEASURES)
UNSIZED = ("start", "chat")


def parse_row(word: str) -> Row:
    kind, colon, size = word.partition(":")
    if kind not in KINDS:
        raise Failed(f"'{word}' is not a row; the kinds are {', '.join(KINDS)}")
    if kind in UNSIZED and colon:
        raise Failed(f"the row {kind} takes no size")
    if kind not in UNSIZED and not (size.isdecimal() and 1 <= int(size) <= MAX_SIZE):
        raise Failed(f"the size in '{word}' must be from 1 to {MAX_SIZE}")
    return Row(kind, int(size or 0))


def parse(text: str) -> list[Row]:
    """A kind alone stands for its default sizes. A repeat is dropped: the cache would answer it."""
    defaults, rows = [parse_row(word) for word in DEFAULT.split(",")], []
    for word in map(str.strip, text.split(",")):
        rows += [row for row in defaults if row.kind == word] or [parse_row(word)]
    return list(dict.fromkeys(rows))


def warm_up(client: Client, context: int) -> None:
    """Passes through many batch sizes, so that no row pays for a kernel's first use."""
    client.load("warm-up", [(min(prompt, context - output), output) for prompt, output in WARM_UP])
