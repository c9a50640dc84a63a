"""No request shuts others out. Progress is counted in the large requests' choices, not in time."""

import contextlib

import pytest
from api_server import COMPLETIONS, ENDLESS, encode, wait_until

SLOTS = 64
SMALL = {"prompt": "hello", "max_tokens": 1, "temperature": 0, "logprobs": 1}
LONG = ENDLESS | {"max_tokens": 2000}
ALICE, BOB = "Authorization: Bearer alice", "Authorization: Bearer bob"


@pytest.fixture(scope="module")
def shared(start):
    flags = ["--max-num-seqs", SLOTS, "--max-waiting", 64, "--num-gpu-blocks-override", 9000]
    with start(*flags, "--api-key", "alice", "bob") as server:
        yield server


def finished(server):
    return server.metrics()["request_success_total:length"]


@pytest.mark.parametrize(
    ("large", "count", "key"),
    [
        pytest.param(LONG | {"n": 128}, 1, ALICE, id="choices"),
        pytest.param(LONG | {"prompt": ["a long story"] * 100}, 1, ALICE, id="prompts"),
        pytest.param(LONG | {"priority": -1}, 100, BOB, id="another key's priority"),
    ],
)
def test_one_token_does_not_wait_for_the_requests_in_the_slots(shared, large, count, key):
    shared.await_load(0)
    alone = shared.post(COMPLETIONS, SMALL, key).json()["choices"]
    before = finished(shared)
    with contextlib.ExitStack() as stack:
        for sent in range(1, count + 1):
            stack.enter_context(shared.send(encode(COMPLETIONS, large, ALICE)))
            if count > 1:
                shared.await_load(sent)
        wait_until(lambda: shared.metrics()["num_requests_running"] == SLOTS, "the slots are full")
        assert shared.post(COMPLETIONS, SMALL, key).json()["choices"] == alone
        assert finished(shared) == before + 1


def test_one_key_cannot_fill_the_queue_for_another(shared):
    shared.await_load(0)
    with contextlib.ExitStack() as stack:
        for sent in range(1, SLOTS + 64 + 1):
            stack.enter_context(shared.send(encode(COMPLETIONS, ENDLESS, ALICE)))
            shared.await_load(sent)
            if sent == SLOTS:
                wait_until(lambda: shared.metrics()["num_requests_waiting"] == 0, "all run")
        assert "--max-waiting" in shared.post(COMPLETIONS, SMALL, ALICE).error(429)["message"]
        assert shared.post(COMPLETIONS, SMALL, BOB).status == 200
