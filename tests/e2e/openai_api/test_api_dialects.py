"""Every guard of the request path holds for /v1/responses and /v1/messages."""

import contextlib
import http.client
import re

import anthropic
import openai
import pytest
from agent_api import (
    MESSAGES,
    RESPONSES,
    anthropic_client,
    error_message,
    hello,
    named_events,
    openai_client,
)
from api_server import NAME, TIMEOUT, Reply, encode

GENERATING = [RESPONSES, MESSAGES]
ALL = [*GENERATING, f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens"]
ENDLESS = {"max_tokens": 16000, "ignore_eos": True}
ONE, TWO = "Authorization: Bearer one", "Authorization: Bearer two"


@pytest.fixture(scope="module")
def guarded(start):
    keys = ["--api-key", "one", "--api-key", "two"]
    sizes = ["--max-body-bytes", "1M", "--max-total-unsent-bytes", "256K"]
    with start(*keys, *sizes) as server:
        yield server


@pytest.mark.parametrize("path", ALL)
def test_a_key_is_needed(guarded, path):
    body = hello(path, max_tokens=1)
    assert "missing" in error_message(guarded.post(path, body), path, 401)
    assert "wrong" in error_message(guarded.post(path, body, ONE + "s"), path, 401)
    assert guarded.post(path, body, ONE).status == 200
    assert guarded.post(path, body, "X-Api-Key: one").status == (200 if MESSAGES in path else 401)


def test_anthropics_key_may_be_in_either_header(guarded):
    def send(**credentials):
        with anthropic_client(guarded, **credentials) as client:
            return client.messages.create(**hello(MESSAGES, max_tokens=1))

    assert send(api_key="one").role == send(auth_token="two").role == "assistant"
    for both in (["X-Api-Key: one", "Authorization: Bearer no"], ["X-Api-Key: no", TWO]):
        assert guarded.post(MESSAGES, hello(MESSAGES, max_tokens=1), *both).status == 200
    with pytest.raises(anthropic.AuthenticationError, match="is wrong: send the header X-Api-Key"):
        send(api_key="no")


def test_each_key_has_its_own_cache(guarded):
    def cached(path, header):
        body = hello(path, path * 50, max_tokens=1)
        usage = guarded.post(path, body, header).json()["usage"]
        return usage.get("cache_read_input_tokens") or usage.get("input_tokens_details", {}).get(
            "cached_tokens", 0
        )

    assert [cached(RESPONSES, key) > 0 for key in (ONE, TWO, TWO)] == [False, False, True]
    keys = (ONE, "X-Api-Key: two", TWO, "X-Api-Key: one")
    assert [cached(MESSAGES, key) > 0 for key in keys] == [False, False, True, True]


@pytest.mark.parametrize("path", ALL)
def test_a_page_cannot_post(server, path):
    reply = server.post(path, hello(path, max_tokens=1), "Origin: https://example.org")
    assert "--cors-origin" in error_message(reply, path, 403)


@pytest.mark.parametrize("path", ALL)
def test_a_bad_request_gets_the_apis_own_error(guarded, path):
    def message(status, body):
        return error_message(guarded.post(path, body, ONE), path, status)

    assert "invalid JSON" in message(400, b"{")
    assert "--max-json-depth" in message(400, b'{"metadata":' + b"[" * 500)
    assert "does not exist" in message(404, hello(path, model="other"))
    assert "not GET" in error_message(guarded.get(path, ONE), path, 405)
    head = f"POST {path} HTTP/1.1\r\n{ONE}\r\nContent-Length: {2 << 20}\r\n\r\n"
    assert "--max-body-bytes" in error_message(guarded.exchange(head.encode()), path, 413)


@pytest.mark.parametrize("path", GENERATING)
def test_the_rule_for_unknown_fields(server, path):
    def post(**fields):
        return server.post(path, hello(path, max_tokens=1) | fields)

    assert "did you mean temperature" in error_message(post(temprature=0), path, 400)
    for field in ("best_of", "n", "logprobs", "prompt_logprobs", "return_token_ids"):
        assert error_message(post(**{field: 2}), path, 400).startswith(field)
    many = {f"novelty_{i}": 1 for i in range(65)}
    assert "limit of 64" in error_message(post(**many), path, 400)
    assert post(n=1, logprobs=False, next_years_field={"a": 1}).status == 200
    assert server.log().count("'next_years_field'") == 1


@pytest.mark.parametrize("path", GENERATING)
def test_the_log_has_the_call_and_none_of_its_text(server, path):
    name = path.rsplit("/")[-1]
    server.post(path, hello(path, "private words", max_tokens=2), f"X-Request-Id: good-{name}")
    server.post(path, hello(path, top_k="private words"), f"X-Request-Id: bad-{name}")
    assert path in server.await_log(f".*_good-{name}.*")[0]
    assert 'field="top_k"' in server.await_log(f".*_bad-{name}.*")[0]
    pattern = {"structured_outputs": {"regex": "(private words"}}
    assert server.post(path, hello(path, **pattern), f"X-Request-Id: regex-{name}").status == 400
    server.await_log(f"regex-{name}")
    assert "private words" not in server.log()


@pytest.mark.parametrize("path", GENERATING)
def test_a_client_that_leaves_cancels_its_request(server, path):
    with server.send(encode(path, hello(path, stream=True, **ENDLESS))):
        server.await_load(1)
    server.await_load(0)


def test_what_a_response_repeats_counts_against_the_limit_on_replies(guarded):
    body = hello(RESPONSES, metadata={"a": "x" * 200_000}, max_tokens=1)
    with guarded.send(encode(RESPONSES, body | ENDLESS | {"stream": True}, ONE)) as connection:
        stream = http.client.HTTPResponse(connection, method="POST")
        stream.begin()
        assert any(b"output_text.delta" in line for line in stream)
        reply = guarded.post(RESPONSES, body, ONE)
        stream.close()
        assert "--max-total-unsent-bytes" in reply.error(429)["message"]


def test_a_full_queue_and_a_dead_worker_are_told_in_each_apis_way(start):
    flags = ["--max-num-seqs", 2, "--max-waiting", 2, "--max-restarts", 0]
    with start(*flags, status=1) as server, contextlib.ExitStack() as stack:
        openai_sdk = stack.enter_context(openai_client(server))
        anthropic_sdk = stack.enter_context(anthropic_client(server))
        endless = {"extra_body": ENDLESS, "stream": True}
        streams = {
            openai.APIError: openai_sdk.responses.create(**hello(RESPONSES), **endless),
            anthropic.APIError: anthropic_sdk.messages.create(
                **hello(MESSAGES, max_tokens=1), **endless
            ),
        }
        for stream in streams.values():
            next(stream)  # It has left the queue.
        waiting = [
            stack.enter_context(server.send(encode(path, hello(path, stream=True, **ENDLESS))))
            for path in GENERATING
        ]
        server.await_load(4)
        for path in GENERATING:
            reply = server.post(path, hello(path))
            assert "queue" in error_message(reply, path, 429) and reply.headers["Retry-After"]

        server.workers()[0].kill()
        for error, stream in streams.items():
            with pytest.raises(error, match="rank 0"):
                list(stream)
        response, message = (named_events(Reply(connection)) for connection in waiting)
        server.process.wait(TIMEOUT)
    assert [response[i]["type"] for i in (0, -2, -1)] == [
        "response.created",
        "error",
        "response.failed",
    ]
    failed = openai.types.responses.Response.model_validate(response[-1]["response"])
    assert (failed.model, failed.status) == (NAME, "failed")
    assert re.search("rank 0", failed.error.message)
    assert message[-1]["error"]["type"] == "overloaded_error"
