"""What web pages and slow readers can do to a server."""

import contextlib
import http.client

import psutil
import pytest
from api_server import COMPLETIONS, Reply, encode, parse_events, wait_until

SMALL = {"prompt": "a", "max_tokens": 1}
BROWSER = "User-Agent: Mozilla/5.0 (X11; Linux x86_64)"
LISTED = "https://app.test"
KEY = "Authorization: Bearer secret"


@pytest.fixture(scope="module")
def guarded(start):
    with start("--cors-origin", LISTED, "--max-total-unsent-bytes", "64M") as server:
        yield server


# The second is what a page sends once its name has been rebound to the server's address.
@pytest.mark.parametrize("origin", ["https://example.org", "http://test", "null", LISTED + ".test"])
def test_a_page_cannot_post_to_a_server_without_a_key(server, origin):
    steps = server.metrics()["prompt_tokens_total"]
    reply = server.post(COMPLETIONS, SMALL, f"Origin: {origin}", "Content-Type: text/plain")
    assert "--cors-origin" in reply.error(403)["message"]
    assert server.metrics()["prompt_tokens_total"] == steps


def test_a_listed_origin_may_post(guarded):
    assert guarded.post(COMPLETIONS, SMALL, f"Origin: {LISTED}").status == 200
    assert guarded.post(COMPLETIONS, SMALL, f"Origin: {LISTED}.test").status == 403


def test_a_key_is_enough_from_any_origin(start):
    with start("--api-key", "secret") as server:
        assert server.post(COMPLETIONS, SMALL, "Origin: app://editor", KEY).status == 200
        assert server.post(COMPLETIONS, SMALL, "Origin: app://editor").status == 401
        assert server.get("/metrics", BROWSER).status == 403
        assert server.get("/v1/models", BROWSER, KEY).status == 200


READS = {
    "a rebound name": ("/v1/models", "rebound.test:8000", BROWSER, 403),
    "its metrics": ("/metrics", "rebound.test", BROWSER, 403),
    "a name that starts as localhost": ("/v1/models", "localhost.rebound.test", BROWSER, 403),
    "localhost": ("/v1/models", "localhost:8000", BROWSER, 200),
    "an address": ("/v1/models", "127.0.0.1:8000", BROWSER, 200),
    "an IPv6 address": ("/v1/models", "[::1]:8000", BROWSER, 200),
    "a listed name": ("/v1/models", "app.test", BROWSER, 200),
    "a client behind a proxy": ("/v1/models", "llm.test", "User-Agent: curl/8.5.0", 200),
    "a probe": ("/health", "llm.test", BROWSER, 200),
}


@pytest.mark.parametrize("case", READS)
def test_a_browser_reads_only_by_a_name_that_cannot_be_rebound(guarded, case):
    path, host, agent, status = READS[case]
    request = f"GET {path} HTTP/1.1\r\nHost: {host}\r\n{agent}\r\n\r\n"
    assert guarded.exchange(request.encode()).status == status


def large(tokens, **fields):
    """Its reply has about 100 KB for each token."""
    return {
        "prompt": [5] * tokens,
        "n": 128,
        "echo": True,
        "logprobs": 20,
        "max_tokens": 1,
    } | fields


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_unread_replies_have_a_limit_together(guarded, stream):
    request = encode(COMPLETIONS, large(300, stream=stream))
    with contextlib.ExitStack() as stack:
        replies = []
        while not replies or replies[-1].status == 200:
            assert len(replies) < 4
            connection = stack.enter_context(guarded.send(request, receive_buffer=4096))
            replies.append(stack.enter_context(http.client.HTTPResponse(connection, method="POST")))
            replies[-1].begin()
        first, *_, refused = replies
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert b"--max-total-unsent-bytes" in refused.read()
        assert guarded.post(COMPLETIONS, SMALL).status == 200
        body = first.read()
        assert len(body) > 10 << 20 and (not stream or len(parse_events(body)) == 256)
    wait_until(lambda: guarded.get("/load").json()["server_load"] == 0, "the readers have gone")
    # Only a lone reply may pass the limit, so all of the others' bytes were given back.
    assert guarded.post(COMPLETIONS, large(400)).status == 200


@pytest.mark.slow
def test_an_unread_stream_takes_no_more_memory_than_its_size(start):
    with start() as server:
        process = psutil.Process(server.process.pid)
        assert server.post(COMPLETIONS, large(20)).status == 200
        before = process.memory_info().data
        with server.send(encode(COMPLETIONS, large(300, stream=True)), 4096) as connection:
            reply = http.client.HTTPResponse(connection, method="POST")
            reply.begin()
            reply.read(1)
            held = process.memory_info().data - before
            assert held < 1.5 * len(reply.read())


def test_the_default_limit_refuses_slow_readers_before_they_run(server):
    """Each would hold about 100 MiB."""
    request = encode(COMPLETIONS, large(1400))
    with server.frozen(), contextlib.ExitStack() as stack:
        for count in (1, 2):
            stack.enter_context(server.send(request))
            server.await_load(128 * count)
        with server.send(request) as third:
            third.settimeout(20)
            assert "--max-total-unsent-bytes" in Reply(third).error(429)["message"]
    server.await_load(0)
