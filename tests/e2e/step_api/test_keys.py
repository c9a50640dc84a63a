"""One API key learns nothing of another's prompts, and a caller without one nothing of the host."""

import http.client
import json
import struct

import pytest
import xxhash
from serving import EXTERNAL, KEY, PAGE, SMALL, Code, prompt, refused

from lockstep import pb

OTHER = "another-key"
Event = pb.CacheEvent


@pytest.fixture(scope="module")
def server(start):
    with start(*SMALL, "--api-key", OTHER) as server:
        yield server


def over_http(server, path, key=None, body=None):
    connection = http.client.HTTPConnection(server.logged(r"HTTP on http://(\S+)")[1])
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    text = connection.getresponse().read().decode()
    connection.close()
    return text


def cached_over_http(server, key, tokens):
    reply = over_http(server, "/v1/completions", key, {"prompt": tokens, "max_tokens": 1})
    return json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]


def cached_over_grpc(server, key, tokens):
    request = pb.GenerateRequest(prompt_token_ids=tokens, sampling=pb.SamplingParams(max_tokens=1))
    with server.client(key) as client:
        first, *_ = client.generate(request)
    return first.start.cached_tokens


def first_hash(tokens):
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{PAGE}i", *tokens[:PAGE]))


@pytest.mark.parametrize(("cached", "first"), [(cached_over_http, 100), (cached_over_grpc, 200)])
def test_a_right_guess_at_another_keys_prompt_looks_like_a_wrong_one(server, cached, first):
    def with_pin(pin):
        return [*prompt(PAGE, first), *[pin] * PAGE, 1]

    assert [cached(server, KEY, with_pin(7)) for _ in range(2)] == [0, 2 * PAGE]
    assert [cached(server, OTHER, with_pin(pin)) for pin in (6, 7, 8)] == [0, PAGE, PAGE]


def test_a_key_has_one_cache_for_http_and_grpc(server):
    tokens = prompt(PAGE + 1, 300)
    cached_over_http(server, OTHER, tokens)
    with server.client(KEY) as stranger, server.client(OTHER) as owner:
        assert owner.match_prefix(tokens).cached_tokens == PAGE
        assert stranger.match_prefix(tokens).cached_tokens == 0
    assert cached_over_grpc(server, OTHER, tokens) == PAGE


@pytest.mark.parametrize(("key", "stranger"), [(KEY, OTHER), (OTHER, KEY)])
def test_cache_events_show_only_a_keys_own_pages(server, key, stranger):
    old, new = prompt(PAGE + 1, 400), prompt(PAGE + 1, 500)
    with server.client(key) as client:
        client.clear_cache()
        cached_over_grpc(server, stranger, prompt(PAGE + 1, 600))
        cached_over_grpc(server, key, old)
        events = client.cache_events(include_token_ids=True)
        page, end = next(events), next(events)
        assert (page.token_ids, end.kind) == (old[:PAGE], Event.KIND_SNAPSHOT_END)

        cached_over_grpc(server, stranger, prompt(PAGE + 1, 700))
        cached_over_grpc(server, key, new)
        client.clear_cache()
        assert [(e.number - end.number, e.kind, e.hash) for e in (next(events), next(events))] == [
            (1, Event.KIND_STORED, first_hash(new)),
            (2, Event.KIND_CLEARED, 0),
        ]
        events.close()


def test_only_the_first_key_may_schedule(start):
    with (
        start(*EXTERNAL, *SMALL, "--api-key", OTHER) as server,
        server.client(KEY) as first,
        server.client(OTHER) as second,
    ):
        first.attach()
        with refused(Code.PERMISSION_DENIED, "first API key"):
            second.attach(take_over=True)
        with refused(Code.PERMISSION_DENIED):
            list(second.sequences())
        assert second.load().total_slots > 0


@pytest.mark.parametrize("path", ["/metrics", "/health", "/ready", "/v1/models", "/nowhere"])
def test_without_a_key_no_route_shows_the_models_path(server, model, path):
    assert str(model.parent) not in over_http(server, path)


def test_the_metrics_name_a_folder_by_its_last_part(server, model):
    assert f'model_name="{model.name}"' in over_http(server, "/metrics")
