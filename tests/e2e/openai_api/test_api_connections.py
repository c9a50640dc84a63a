"""HTTP itself: framing, the limits, slow clients and disconnects."""

import contextlib
import json
import re
import threading

import openai
import psutil
import pytest
from api_server import COMPLETIONS, ENDLESS, NAME, Reply, encode, parse_events, wait_until

pytestmark = pytest.mark.cpu

REQUEST = {"prompt": "a", "max_tokens": 3, "seed": 1, "ignore_eos": True}
BODY = json.dumps(REQUEST).encode()
POST = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n"
KEY = "Authorization: Bearer sesame"


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def test_a_body_in_chunks_after_100_continue(server):
    with server.send(POST + b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n") as c:
        assert c.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        for piece in (BODY[:7], BODY[7:], b""):
            c.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))
        assert Reply(c).json()["choices"] == server.post(COMPLETIONS, BODY).json()["choices"]


def test_pipelined_requests_are_answered_in_order(server):
    requests = [
        encode(COMPLETIONS, REQUEST | {"stream": True}, "X-Request-Id: first"),
        b"HEAD /v1/models?x=1 HTTP/1.1\r\nX-Request-Id: second\r\n\r\n",
        encode(COMPLETIONS, REQUEST, "X-Request-Id: third", "Connection: close"),
    ]
    with server.send(b"".join(requests)) as connection:
        replies = read_to_end(connection)
    assert re.findall(rb"HTTP/1.1 200 OK.*?Id: (\w+)", replies, re.S) == [
        b"first",
        b"second",
        b"third",
    ]
    assert b"owned_by" not in replies and b'"id":"cmpl-third"' in replies


def numbered(count):
    return b"".join(b"GET /health HTTP/1.1\r\nX-Request-Id: %d\r\n\r\n" % i for i in range(count))


def test_a_client_may_pipeline_far_ahead(server):
    requests = numbered(4000) + encode(
        COMPLETIONS, REQUEST, "X-Request-Id: 4000", "Connection: close"
    )
    with server.send(b"") as connection:
        sender = threading.Thread(target=connection.sendall, args=[requests])
        sender.start()
        replies = read_to_end(connection)
        sender.join()
    assert list(map(int, re.findall(rb"Id: (\d+)", replies))) == list(range(4001))


def test_a_client_that_leaves_while_far_ahead_is_noticed(server):
    with server.send(encode(COMPLETIONS, ENDLESS, "X-Request-Id: left") + numbered(1600)):
        wait_until(lambda: server.get("/load").json()["server_load"], "the request runs")
    server.await_log("disconnected id=(cmpl-)?left")


def test_a_stream_to_a_proxy_that_speaks_http_1_0(server):
    request = encode(COMPLETIONS, REQUEST | {"stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0")
    with server.send(request) as connection:
        head, body = read_to_end(connection).split(b"\r\n\r\n")
    assert b"chunked" not in head and len(parse_events(body)) == 3


FAULTS = {
    "TLS": (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
    "long header": (POST + b"Cookie: " + b"a" * 70000 + b"\r\n\r\n", 431),
    "gzip": (POST + b"Content-Encoding: gzip\r\nContent-Length: 1\r\n\r\na", 415),
    "large body announced": (POST + b"Content-Length: 99999999999999999999999\r\n\r\n", 413),
    "large chunk announced": (POST + b"Transfer-Encoding: chunked\r\n\r\n1000001\r\n", 413),
    "large body sent": (encode(COMPLETIONS, b" " * (17 << 20)), 413),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_gets_an_error_and_ends_the_connection(server, case):
    data, status = FAULTS[case]
    with server.send(data) as connection:
        reply = Reply(connection)
        assert reply.error(status)["message"] and reply.headers["Connection"] == "close"
        assert connection.recv(1) == b""


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("stage", ["queued", "prefilling", "decoding"])
def test_a_disconnect_frees_the_request_and_no_other(server, stage, stream):
    bystander = REQUEST | {"max_tokens": 50}
    wanted = server.post(COMPLETIONS, bystander).json()["choices"]
    request = ENDLESS | {"stream": stream, "n": 2}
    if stage == "prefilling":
        request |= {"prompt": [9] * 12000, "max_tokens": 4000, "cache_salt": str(stream)}
    before = server.metrics()

    with contextlib.ExitStack() as stack:
        if stage == "decoding":
            victim = server.send(encode(COMPLETIONS, request))
            wait_until(
                lambda: (
                    server.metrics()["generation_tokens_total"] > before["generation_tokens_total"]
                ),
                "it decodes",
            )
        with server.frozen():
            if stage == "prefilling":
                victim = server.send(encode(COMPLETIONS, request))
                server.await_load(2)
            other = stack.enter_context(server.send(encode(COMPLETIONS, bystander)))
            if stage == "queued":  # behind the bystander's two steps in flight
                server.await_load(1)
                victim = server.send(encode(COMPLETIONS, request))
            server.await_load(3)
            victim.close()
            server.await_load(1)
        assert Reply(other).json()["choices"] == wanted
    server.await_load(0)
    aborts = "request_success_total:abort"
    assert server.metrics()[aborts] - before[aborts] == 2


def test_a_disconnect_while_the_request_is_read_or_tokenized(server):
    request = encode("/tokenize", {"prompt": "a" * 500000}, "X-Request-Id: gone")
    for data in (request[:-1], request, request, request):
        server.send(data).close()
    wait_until(lambda: server.log().count("disconnected id=req-gone") == 4, "all are logged")
    assert server.post(COMPLETIONS, REQUEST).status == 200


def test_a_client_that_gives_up_in_the_tokenizers_queue_leaves_no_body_behind(start):
    slow = encode(COMPLETIONS, {"prompt": "ab" * 250000})
    large = encode("/tokenize", {"prompt": "a", "user": "a" * 8000000}, "X-Request-Id: gone")
    with start() as server, contextlib.ExitStack() as stack:
        process = psutil.Process(server.process.pid)
        if any("libasan" in region.path for region in process.memory_maps()):
            pytest.skip("the sanitizer keeps freed memory for a while")
        resident = process.memory_info().rss
        for _ in range(100):
            stack.enter_context(server.send(slow))
        for _ in range(30):
            server.send(large).close()
        wait_until(lambda: server.log().count("id=req-gone") == 30, "all are logged")
        assert process.memory_info().rss - resident < 150000000  # They sent 240 MB.


@pytest.fixture(scope="module")
def strict(start):
    flags = "--max-body-bytes 200K --max-total-body-bytes 300K --max-json-depth 3 --max-n 32"
    flags += " --max-prompts 2 --max-stop-strings 1 --max-waiting 3 --max-num-seqs 32"
    flags += " --idle-timeout 1 --read-timeout 2 --write-timeout 1 --cors-origin https://app.test"
    with start(*flags.split(), "--api-key", "other", "sesame") as server:
        yield server


LIMITS = {
    "--max-body-bytes": ({"user": "a" * 204000}, {"user": "a" * 204800}, 413),
    "--max-json-depth": ({"metadata": [[]]}, {"metadata": [[[]]]}, 400),
    "--max-n": ({"n": 32}, {"n": 33}, 400),
    "--max-prompts": ({"prompt": ["a"] * 2}, {"prompt": ["a"] * 3}, 400),
    "--max-stop-strings": ({"stop": ["a"]}, {"stop": ["a", "b"]}, 400),
}


@pytest.mark.parametrize("flag", LIMITS)
def test_a_limit_follows_its_flag(strict, flag):
    within, past, status = LIMITS[flag]
    assert strict.post(COMPLETIONS, REQUEST | within, KEY).status == 200
    assert flag in strict.post(COMPLETIONS, REQUEST | past, KEY).error(status)["message"]


def test_a_full_queue_gets_429(strict):
    with contextlib.ExitStack() as stack, strict.client("sesame") as client:
        with strict.frozen():
            held = []
            for count in range(1, 5):  # One runs, and three wait.
                held.append(stack.enter_context(strict.send(encode(COMPLETIONS, REQUEST, KEY))))
                strict.await_load(count)
            with pytest.raises(openai.RateLimitError) as refusal:
                client.completions.create(model=NAME, prompt="a", stream=True)
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert [Reply(connection).status for connection in held] == [200] * 4
        assert client.completions.create(model=NAME, prompt="a").choices
    assert strict.metrics()["requests_refused_total"] == 1


def test_large_bodies_share_a_budget(strict):
    large = encode(COMPLETIONS, REQUEST | {"user": "a" * 200000}, KEY)
    with contextlib.ExitStack() as stack:
        with strict.frozen():
            first = stack.enter_context(strict.send(large))
            strict.await_load(1)
            assert "--max-total-body-bytes" in strict.exchange(large).error(429)["message"]
        assert Reply(first).status == 200
    assert strict.exchange(large).status == 200


def test_idle_and_slow_clients_are_cut_off_but_not_one_that_waits_for_us(strict):
    request = encode(COMPLETIONS, REQUEST, KEY)
    with contextlib.ExitStack() as stack:
        with strict.frozen():
            patient, idle, slow_head, slow_body = (
                stack.enter_context(strict.send(data))
                for data in (request, b"", request[:20], request[:-20])
            )
            assert idle.recv(1) == b""
            slow_head.sendall(request[20:21])  # Progress does not move the deadline.
            for connection in (slow_head, slow_body):
                assert "--read-timeout" in Reply(connection).error(408)["message"]
        assert Reply(patient).status == 200


UNREAD = ENDLESS | {"stream": True, "n": 32, "logprobs": 20}


def test_a_client_that_reads_nothing_is_dropped(strict):
    with strict.send(encode(COMPLETIONS, UNREAD, KEY), receive_buffer=4096):
        strict.await_log("POST /v1/completions unread")
        strict.await_load(0)


def test_limits_of_unsent_bytes_and_connections(start):
    with start("--max-unsent-bytes", "100K", "--max-connections", 3) as server:
        with server.send(encode(COMPLETIONS, UNREAD), receive_buffer=4096):
            server.await_log("POST /v1/completions unread")
        error = server.post(COMPLETIONS, UNREAD | {"stream": False}).error(400)
        assert "--max-unsent-bytes" in error["message"]
        server.await_load(0)

        with contextlib.ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(server.send(b""))
            assert "--max-connections" in server.get("/v1/models").error(503)["message"]
            assert server.get("/health").status == 200
        wait_until(lambda: server.get("/v1/models").status == 200, "there is room")


def test_out_of_descriptors_clients_wait_their_turn(start):
    with start() as server, contextlib.ExitStack() as stack:
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 10,) * 2)
        request = encode(COMPLETIONS, REQUEST)
        connections = [stack.enter_context(server.send(request)) for _ in range(30)]
        server.await_log("cannot accept connections")
        for connection in connections:
            assert Reply(connection).status == 200
            connection.close()


KEYS = {
    "first key": ("Bearer other", 200),
    "second key": ("bearer  sesame", 200),
    "wrong key": ("Bearer sesamo", 401),
    "start of a key": ("Bearer sesam", 401),
    "key and more": ("Bearer sesame1", 401),
    "no key": ("Bearer", 401),
    "no scheme": ("sesame", 401),
}


@pytest.mark.parametrize("case", KEYS)
def test_api_keys(strict, case):
    value, status = KEYS[case]
    assert strict.get("/v1/models", f"Authorization: {value}").status == status


def test_the_key_guards_all_but_the_probes(strict):
    for path in (COMPLETIONS, "/v1/chat/completions", "/tokenize", "/detokenize"):
        # The answer does not wait for the body.
        reply = strict.exchange(encode(path, REQUEST)[:-5])
        assert reply.error(401)["code"] == "invalid_api_key"
    assert [strict.get(path).status for path in ("/health", "/ready", "/metrics")] == [200] * 3
    with strict.client("wrong") as client, pytest.raises(openai.AuthenticationError):
        client.models.retrieve(NAME)
    assert "sesame" not in strict.log()


def test_only_a_listed_origin_may_call_from_a_browser(strict, server):
    def preflight(target, origin):
        asked = "Access-Control-Request-Headers: authorization"
        return target.get(COMPLETIONS, f"Origin: {origin}", asked, method="OPTIONS").headers

    allowed = preflight(strict, "https://app.test")
    assert allowed["Access-Control-Allow-Origin"] == "https://app.test"
    assert allowed["Access-Control-Allow-Headers"] == "authorization"
    assert "Access-Control-Allow-Origin" not in preflight(strict, "https://app.test.other.test")
    assert "Access-Control-Allow-Origin" not in preflight(server, "https://app.test")
