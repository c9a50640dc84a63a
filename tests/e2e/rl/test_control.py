"""Pause, abort, sleep and waking, and who may ask for them."""

import json

import pytest
import rl_server
import trials
from rl_server import TRACED, Refused

pytestmark = pytest.mark.cpu

LONG = {"prompt": trials.PREFIX, "max_tokens": 200, "seed": 1}


def open_stream(server, **body):
    """Returns the events of a request that has some tokens, and is kept in a pause."""
    server.post("/pause?mode=keep")
    connection = server.send("/v1/completions", TRACED | LONG | {"stream": True} | body)
    server.await_open(body.get("n", 1))
    server.sample_a_little()
    return rl_server.events(connection)


def tokens_of(events):
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def test_a_pause_keeps_requests_and_queues_new_ones(server):
    expected = server.complete(**LONG)["choices"][0]["token_ids"]
    events = open_stream(server)
    assert server.get("/is_paused") == {"is_paused": True}
    assert "paused" in server.why_not_ready()
    generated = server.metric("generation_tokens_total")
    queued = server.send("/v1/completions", TRACED | LONG)
    server.await_open(2)
    assert server.metric("generation_tokens_total") == generated
    assert server.post("/resume")["status"] == "resumed"
    assert tokens_of(events) == rl_server.read(queued)["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    "query, reason",
    [
        ("mode=abort&wait_for_inflight_requests=false", "abort"),
        ("mode=wait", "length"),
        ("wait_for_inflight_requests=True&mode=abort", "length"),
    ],
)
def test_other_pauses_end_requests_and_refuse_new_ones(server, query, reason):
    events = open_stream(server, n=2)
    assert server.post(f"/pause?{query}")["status"] == "paused"
    reasons = [event["choices"][0]["finish_reason"] for event in events]
    assert list(filter(None, reasons)) == [reason] * 2
    with pytest.raises(Refused, match="503: the server is paused"):
        server.complete(**LONG)


def test_abort_takes_ids_and_says_what_became_of_each_request(server):
    server.post("/pause?mode=keep")
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 5}
    named = server.send("/v1/completions", LONG | {"request_id": "mine"})
    other = server.send("/v1/chat/completions", chat)
    scoring = server.send("/v1/completions", LONG | {"prompt_logprobs": 0, "stream": True})
    anthropic = server.send("/v1/messages", chat | {"model": ""})
    server.await_open(4)
    assert server.post("/abort_requests", {"request_ids": ["cmpl-mine", "nobody"]})["aborted"] == 1
    assert rl_server.read(named)["choices"][0]["finish_reason"] == "abort"
    assert server.post("/abort_requests", {})["aborted"] == 3
    assert rl_server.read(other)["choices"][0]["finish_reason"] == "abort"
    assert [event["error"]["code"] for event in rl_server.events(scoring)] == ["aborted"]
    with pytest.raises(Refused, match="503: the request was aborted"):
        rl_server.read(anthropic)


@pytest.mark.parametrize(
    "path, kept",
    [("/reset_prefix_cache", 0), ("/pause", 0), ("/pause?clear_cache=False", 32), ("/sleep", 0)],
)
def test_what_empties_the_prefix_cache(server, path, kept):
    server.complete(prompt=trials.PREFIX, max_tokens=1)
    server.post(path)
    server.post("/wake_up")
    usage = server.complete(prompt=trials.PREFIX, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == kept


def test_a_request_goes_on_after_a_sleep(server):
    expected = server.complete(**LONG)["choices"][0]["token_ids"]
    faults = server.log().count("restarting")
    events = open_stream(server)
    assert server.post("/sleep?level=1&mode=keep")["status"] == "sleeping"
    for path in "/resume", "/pause?mode=wait", "/start_weight_update":
        with pytest.raises(Refused, match="409: .*asleep"):
            server.post(path)
    assert server.post("/wake_up?tags=weights")["status"] == "sleeping"
    assert server.get("/is_sleeping") == {"is_sleeping": True}
    assert server.post("/wake_up?tags=kv_cache")["status"] == "awake"
    assert tokens_of(events) == expected
    assert server.log().count("restarting") == faults


def test_a_deep_sleep_drops_the_weights(server, folders, fresh):
    server.post("/sleep?level=2")
    server.post("/wake_up")
    assert "needs weights" in server.why_not_ready()
    with pytest.raises(Refused, match="503: the server needs weights"):
        server.complete(**LONG)
    server.post("/sleep?level=2")
    server.post("/wake_up?tags=weights")
    server.update(folders[1])
    server.post("/wake_up?tags=kv_cache")
    assert trials.probe(server) == fresh[1]


def test_workers_that_fail_asleep_take_no_memory_until_woken(server, fresh):
    server.post("/sleep")
    restarts = server.metric("worker_restarts_total")
    server.kill_rank()
    server.post("/sleep")
    assert server.metric("worker_restarts_total") == restarts
    assert server.post("/wake_up")["status"] == "awake"
    assert trials.probe(server) == fresh[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_draft_model_survives_a_sleep_and_an_update(start, folders, device):
    flags = ["--device", device, "--draft-model", folders[1], "--accept", "rejection"]
    with start(*flags, model=folders[1], updates=False) as server:
        expected = trials.probe(server)
    with start(*flags) as server:
        before = trials.probe(server)
        server.post("/sleep")
        server.post("/wake_up")
        assert trials.probe(server) == before
        server.post("/sleep?level=2")
        server.post("/wake_up")
        server.update(folders[1])
        assert trials.probe(server) == expected
        server.post("/sleep")
        server.kill_rank()  # It still stops cleanly.


GROUP = {"rank_offset": 1, "world_size": 3, "master_address": "127.0.0.1", "master_port": 1}
TENSOR = {"names": ["w"], "dtype_names": ["float32"], "shapes": [[1]]}


@pytest.mark.parametrize(
    "path, body, error",
    [
        ("/pause?mode=later", None, "400: mode must be abort, wait or keep, not 'later'"),
        ("/pause?mdoe=keep", None, "400: this route has no parameter 'mdoe'"),
        ("/pause?mode", None, "400: the query must be"),
        ("/sleep?level=3", None, "400: level must be 0, 1 or 2"),
        ("/wake_up?tags=all", None, "400: tags must be"),
        ("/abort_requests", {"request_ids": "a"}, "400: request_ids must be a list"),
        ("/abort_requests", {"request_id": ["a"]}, "400: .*request_id"),
        ("/update_weights_from_disk", {}, "400: model_path is missing"),
        ("/update_weights_from_disk", {"model_path": "a\0b"}, "400: .*NUL"),
        ("/update_weight_version", {"new_version": "v" * 129}, "400: .* to 128 bytes, not 129"),
        ("/init_weight_transfer_engine", {"init_info": GROUP | {"world_size": 2}}, "at least 3"),
        ("/init_weight_transfer_engine", {"init_info": GROUP | {"master_port": 0}}, "1 to 65535"),
        (
            "/init_weight_transfer_engine",
            {"init_info": GROUP | {"nccl_unique_id_b64": "a"}},
            "either",
        ),
        ("/update_weights", {"update_info": TENSOR | {"shapes": []}}, "but shapes has 0"),
        ("/update_weights", {"update_info": TENSOR | {"shapes": [[2**30] * 3]}}, "limit of 1 TiB"),
        (
            "/update_weights",
            {"update_info": TENSOR | {"dtype_names": ["x"]}},
            "tensor w: its dtype",
        ),
        ("/update_weights", {"update_info": TENSOR}, "409: "),
        ("/finish_weight_update", None, "409: "),
    ],
)
def test_a_bad_call_names_its_fault_and_changes_nothing(shared, path, body, error):
    before = shared.why_not_ready(), shared.get("/weight_info")
    with pytest.raises(Refused, match=error):
        shared.post(path, body)
    assert (shared.why_not_ready(), shared.get("/weight_info")) == before


def test_a_version_stays_text(server):
    label = 'step "7"\né\\'
    assert server.post("/update_weight_version", {"new_version": label})["new_version"] == label
    reply = server.complete(prompt=[1], max_tokens=1, return_weight_versions=True)
    assert reply["choices"][0]["weight_versions"][0]["version"] == label
    assert json.dumps(label)[1:-1] not in server.log()


def test_the_routes_need_the_flag(start):
    with start(updates=False) as server:
        for path in "/pause", "/update_weights_from_disk", "/sleep":
            with pytest.raises(Refused, match="404: .* needs --enable-weight-updates"):
                server.post(path, {})


def test_the_routes_need_the_first_key(start):
    with start("--api-key", "first", "--api-key", "second") as server:
        for key, status in (None, 401), ("second", 403):
            with pytest.raises(Refused, match=f"{status}: "):
                server.post("/pause", key=key)
        assert server.get("/is_paused", key="first") == {"is_paused": False}


@pytest.mark.parametrize("listener", [("--host", "0.0.0.0"), ("--grpc", "0.0.0.0:0")])
def test_it_does_not_start_beyond_loopback_without_a_key(lockstep, folders, listener):
    flags = ["--port", 0, "--enable-weight-updates", *listener]
    done = lockstep.run("serve", folders[0], *flags, status=None)
    assert done.returncode != 0 and "could replace the model: set --api-key" in done.stderr
