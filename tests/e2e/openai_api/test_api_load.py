"""Many clients at once: the same bits among them, and everything back afterwards."""

import contextlib
import random
import resource
import select
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from api_server import CHAT, COMPLETIONS, Reply, encode, wait_until

PROBE = {
    "prompt": "the quick brown fox jumps over the lazy dog " * 3,
    "seed": 1234,
    "max_tokens": 24,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "ignore_eos": True,
    "logprobs": 2,
}

# Its choices start together and then outgrow the cache, so something must be preempted.
HOG = {"prompt": [5], "n": 6, "max_tokens": 400, "ignore_eos": True}


def bits(replies):
    """Of a plain reply, in a list, or of a stream's events."""
    choices = [reply["choices"][0] for reply in replies]
    scores = [choice["logprobs"] for choice in choices]
    return (
        "".join(choice["text"] for choice in choices),
        tuple(value.hex() for part in scores for value in part["token_logprobs"]),
        str([top for part in scores for top in part["top_logprobs"]]),
        *{reply["system_fingerprint"] for reply in replies},
    )


def random_request(rng):
    text = PROBE["prompt"][: rng.randrange(130)] + " and so on" * rng.randrange(1, 30)
    fields = {
        "max_tokens": rng.choice([1, 5, 20, 90]),
        "temperature": rng.choice([0, 0.7, 1.5]),
        "n": rng.choice([1, 1, 3]),
        "stream": rng.random() < 0.5,
        "priority": rng.choice([-1, 0, 1]),
        "prompt_logprobs": rng.choice([None, None, None, 1]),
    }
    if rng.random() < 0.3:
        return CHAT, fields | {"messages": [{"role": "user", "content": text}]}
    return COMPLETIONS, fields | {"prompt": text}


def probe_among_traffic(server, index):
    rng = random.Random(index)
    hogs = index % 50 == 0
    with server.send(encode(*((COMPLETIONS, HOG) if hogs else random_request(rng)))) as other:
        stream = index % 2 == 1
        reply = server.post(COMPLETIONS, PROBE | {"stream": stream})
        if hogs or rng.random() < 0.8:  # The others are dropped.
            assert Reply(other).status == 200
    return bits(reply.events() if stream else [reply.json()])


@pytest.mark.slow
def test_a_seeded_request_gets_one_answer_among_any_traffic(start):
    answers = set()
    small = ["--num-gpu-blocks-override", 60, "--max-model-len", 512]
    for ranks in (1, 2):
        with start("--tp", ranks, *small, "--max-num-batched-tokens", 100) as server:
            with ThreadPoolExecutor(16) as pool:
                answers.update(pool.map(probe_among_traffic, [server] * 200, range(200)))
            server.await_load(0)
            metrics = server.metrics()
            assert metrics["num_preemptions_total"] > 0 and metrics["prefix_cache_hits_total"] > 0
    assert len(answers) == 1


@pytest.fixture
def many_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(limits[0], 4096), limits[1]), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def run_a_thousand_streams(server):
    """All are open before any runs. Each third could go on for ever, and is dropped midway."""
    aborted = server.metrics()["request_success_total:abort"]
    request = {"max_tokens": 8, "ignore_eos": True, "seed": 5, "logprobs": 1}
    wanted = [bits([server.post(COMPLETIONS, request | {"prompt": [k]}).json()]) for k in range(10)]
    with contextlib.ExitStack() as stack:
        with server.frozen():
            connections = []
            for i in range(1000):
                own = {"prompt": [i % 10], "stream": True, "max_tokens": 8 if i % 3 else 10000}
                connections.append(
                    stack.enter_context(server.send(encode(COMPLETIONS, request | own)))
                )
            server.await_load(1000)
        for connection in connections[::3]:
            received = b""
            while received.count(b"data: ") < 4:
                received += (more := connection.recv(1 << 16))
                assert more
            connection.close()
        for i, connection in enumerate(connections):
            assert i % 3 == 0 or bits(Reply(connection).events()) == wanted[i % 10]
    server.await_load(0)
    assert server.metrics()["request_success_total:abort"] - aborted == 334


def test_a_thousand_streams_with_a_third_dropped(start, many_files):
    # The server must raise this limit for itself.
    limited = ["sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh"]
    with start("--max-num-seqs", 1000, "--max-num-batched-tokens", 1024, prefix=limited) as server:
        process = psutil.Process(server.process.pid)
        files = process.num_fds()
        run_a_thousand_streams(server)
        wait_until(lambda: process.num_fds() <= files, "every socket is closed")
        if any("libasan" in region.path for region in process.memory_maps()):
            return  # It keeps freed memory for a while, and looks for leaks at the end.
        time.sleep(2)  # It gives memory back after a second's rest.
        resident = process.memory_info().rss
        for _ in range(3):
            run_a_thousand_streams(server)
        # On a busy machine, fragments of the heap keep up to 3 MB however many bursts come.
        wait_until(lambda: process.memory_info().rss < resident + 4000000, "the memory is back")


@pytest.mark.slow
def test_a_huge_prompt_does_not_hold_up_other_requests(server):
    huge = encode(COMPLETIONS, {"prompt": "a" * 2000000})
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(server.send(huge)) for _ in range(5)]
        assert len(server.post(COMPLETIONS, PROBE | {"stream": True}).events()) == 24
        assert len(select.select(connections, [], [], 0)[0]) < len(connections)
        for connection in connections:
            assert Reply(connection).error(400)["code"] == "context_length_exceeded"


GROWING = {
    "words": lambda n: (COMPLETIONS, {"prompt": "some plain words " * (n // 17)}),
    "one word": lambda n: (COMPLETIONS, {"prompt": "ab" * (n // 2)}),
    "spaces": lambda n: (COMPLETIONS, {"prompt": " " * n}),
    "token ids": lambda n: (COMPLETIONS, {"prompt": [5] * (n // 3)}),
    "messages": lambda n: (CHAT, {"messages": [{"role": "user", "content": "hello"}] * (n // 40)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", GROWING)
def test_the_front_ends_work_grows_with_the_prompt_and_not_with_its_square(server, case):
    process = psutil.Process(server.process.pid)

    def cost(size, repeats):
        request = encode(*GROWING[case](size))
        before = sum(process.cpu_times()[:2])
        for _ in range(repeats):
            assert server.exchange(request).error(400)["code"] == "context_length_exceeded"
        return (sum(process.cpu_times()[:2]) - before) / repeats

    assert cost(2000000, 2) < 30 * cost(200000, 20)
