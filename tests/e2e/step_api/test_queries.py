"""The calls beside the steps: Info, Load, the prefix cache, text, and Generate."""

import itertools
import json
import re
import struct
import urllib.request

import pytest
import tokenizers
import xxhash
from serving import (
    CONTEXT,
    PAGE,
    PAGES,
    SLOTS,
    STEP_TOKENS,
    Code,
    admit,
    json_tops,
    prompt,
    refused,
    step,
    tops,
    wait_for,
)

from lockstep import pb

Event = pb.CacheEvent


def http_get(server, route):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(server.logged(r"HTTP on (\S+)")[1] + route, timeout=60)


def test_info_and_the_http_probes_of_an_external_server(external, client, lockstep):
    info = client.info()
    assert (info.api_version, info.model, info.tensor_parallel_size) == (5, "tiny", 1)
    assert info.server_version in lockstep.run("--version").stdout
    assert info.fingerprint == external.logged(r"fingerprint (fp_\w+)")[1]
    assert info.scheduler == pb.SCHEDULER_MODE_EXTERNAL
    assert (info.vocab_size, info.eos_token_ids, info.has_tokenizer) == (2100, [2099], True)
    assert (info.page_size, info.total_pages, info.prefix_caching) == (PAGE, PAGES, True)
    limits = info.limits
    assert (limits.max_model_len, limits.max_num_seqs) == (CONTEXT, SLOTS)
    assert (limits.max_num_batched_tokens, limits.max_steps_in_flight) == (STEP_TOKENS, 2)
    assert limits.max_message_bytes == 64 << 20
    assert re.match(r"127\.0\.0\.1:\d+$|unix:/", external.address)
    for route in ("/health", "/ready"):
        with http_get(external, route) as reply:
            assert reply.status == 200


def test_the_metrics_count_an_external_schedulers_tokens(external, session):
    def generated():
        with http_get(external, "/metrics") as reply:
            return int(re.search(rb"\nlockstep_generation_tokens_total\S* (\d+)", reply.read())[1])

    before = generated()
    session.step(step([(1, 3), (2, 3), (3, 2)], admit=[admit(i, prompt(3)) for i in (1, 2, 3)]))
    assert generated() == before + 2


def test_generate_is_refused_under_an_external_scheduler(client):
    with refused(Code.FAILED_PRECONDITION, "--scheduler builtin"):
        next(client.generate(pb.GenerateRequest(prompt="Hi")))


def test_steps_are_refused_under_the_built_in_scheduler(user):
    assert user.info().scheduler == pb.SCHEDULER_MODE_BUILTIN
    for call in (
        user.attach,
        lambda: next(user.sequences()),
        lambda: user.stub.Step(step(), metadata=user.metadata),
        lambda: next(user.stub.Steps(iter([]), metadata=user.metadata)),
    ):
        with refused(Code.FAILED_PRECONDITION, "--scheduler external"):
            call()


def test_load_and_match_prefix_follow_the_cache(session, client):
    before = client.load()
    session.step(step([(1, 20)], admit=[admit(1, prompt(20))]))
    session.step(step(admit=[admit(2, prompt(30)), admit(3, prompt(30), cache_salt="x")]))
    assert client.load() == pb.LoadResponse(
        total_pages=PAGES,
        used_pages=3,
        available_pages=PAGES - 3,
        cached_pages=2,
        total_slots=SLOTS,
        running_sequences=1,
        waiting_sequences=2,
        backlog_tokens=1 + (30 - 16) + 30,
        computed_tokens_total=before.computed_tokens_total + 20,
        output_tokens_total=before.output_tokens_total + 1,
        preemptions_total=before.preemptions_total,
    )
    hits = {length: client.match_prefix(prompt(length)).cached_tokens for length in (0, 16, 17, 99)}
    assert hits == {0: 0, 16: 8, 17: 16, 99: 16}
    assert client.match_prefix(prompt(30), "x").cached_tokens == 0
    assert client.match_prefix(prompt(30)).evictable_pages == 0
    session.step(step(preempt=[1]))
    assert client.match_prefix(prompt(30)).evictable_pages == 2
    assert client.load().preemptions_total == before.preemptions_total + 1
    result = session.step(step([(2, 30)])).results[0]
    assert (result.cached_tokens, result.run_tokens) == (16, 14)
    with refused(Code.INVALID_ARGUMENT, "token id -1"):
        client.match_prefix([1, -1])


def chain(tokens, salt=""):
    """The documented hashes: the start's, and then each full page's."""
    hashes = [xxhash.xxh3_64_intdigest(salt.encode()) if salt else 0]
    for at in range(0, len(tokens) - PAGE + 1, PAGE):
        page = struct.pack(f"<{PAGE}i", *tokens[at : at + PAGE])
        hashes.append(xxhash.xxh3_64_intdigest(page, seed=hashes[-1]))
    return hashes


def test_cache_events_give_a_snapshot_and_then_each_change(session, client):
    old, new = chain(prompt(16)), chain(prompt(64, 100), "salt")
    session.step(step([(1, 16)], admit=[admit(1, prompt(16))]))
    events = client.cache_events(include_token_ids=True)
    bare = client.cache_events(omit_snapshot=True)
    at = next(bare).number
    page = {"number": at, "kind": Event.KIND_SNAPSHOT_PAGE}
    assert list(itertools.islice(events, 3)) == [
        Event(**page, hash=old[1], first_page=True, token_ids=prompt(8)),
        Event(**page, hash=old[2], parent_hash=old[1], token_ids=prompt(8, 9)),
        Event(number=at, kind=Event.KIND_SNAPSHOT_END),
    ]

    session.step(step([(2, 64)], release=[1], admit=[admit(2, prompt(64, 100), cache_salt="salt")]))
    session.step(step([(3, 50)], admit=[admit(3, prompt(60, 300))]))
    assert client.clear_cache() == 1 + 8 + 6
    changes = list(itertools.islice(events, 16))
    assert [event.number for event in changes] == list(range(at + 1, at + 17))
    assert [(event.kind, event.hash) for event in changes] == [
        *[(Event.KIND_STORED, value) for value in new[1:]],
        (Event.KIND_EVICTED, old[2]),
        *[(Event.KIND_STORED, value) for value in chain(prompt(50, 300))[1:]],
        (Event.KIND_CLEARED, 0),
    ]
    assert (changes[0].first_page, changes[0].parent_hash) == (True, new[0])
    for event in changes:
        event.ClearField("token_ids")
    assert list(itertools.islice(bare, 16)) == changes
    assert client.match_prefix(prompt(64, 100), "salt").cached_tokens == 0


def test_subscribers_are_limited(client):
    streams = [client.cache_events(omit_snapshot=True) for _ in range(64)]
    assert all(next(stream).kind == Event.KIND_SNAPSHOT_END for stream in streams)
    with refused(Code.RESOURCE_EXHAUSTED, "64 calls"):
        next(client.cache_events())


TEXTS = {"empty": "", "words": "Hello, world", "NUL and more": "a\0é 中😀", "long": "ab " * 400_000}


@pytest.mark.parametrize("name", TEXTS)
def test_tokenize_and_detokenize_equal_the_reference(client, model, name):
    reference = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    text = TEXTS[name]
    ids = reference.encode(text, add_special_tokens=False).ids
    assert client.tokenize(text, add_special_tokens=False) == ids
    assert client.detokenize(ids) == text
    assert client.tokenize(text[:99]) == reference.encode(text[:99]).ids


def test_special_tokens_and_bad_text(client):
    assert client.detokenize([2099]) and not client.detokenize([2099], skip_special_tokens=True)
    for token in (-1, 2100):
        with refused(Code.INVALID_ARGUMENT, f"token id {token}"):
            client.detokenize([1, token])
    with refused(Code.INVALID_ARGUMENT, "limit"):
        client.tokenize("a" * (16 << 20) + "a")
    for method, field in (("Tokenize", b"\x0a"), ("Attach", b"\x0a"), ("MatchPrefix", b"\x12")):
        raw = client.channel.unary_unary(f"/lockstep.v1.Lockstep/{method}")
        with refused(Code.INVALID_ARGUMENT, "UTF-8"):
            raw(field + b"\x01\xff", metadata=client.metadata)


def test_a_server_without_a_tokenizer_works_on_ids(start):
    with start("--skip-tokenizer-init") as server, server.client() as client:
        assert not client.info().has_tokenizer
        replies = list(client.generate(request([1, 2], max_tokens=3, ignore_eos=True)))
        assert [(len(reply.token_ids), reply.text) for reply in replies] == [(1, "")] * 3
        for call in (lambda: client.tokenize("a"), lambda: client.detokenize([1])):
            with refused(Code.FAILED_PRECONDITION, "--skip-tokenizer-init"):
                call()
        for bad in (request("a"), request([1], stop=["a"])):
            with refused(Code.INVALID_ARGUMENT, "--skip-tokenizer-init"):
                next(client.generate(bad))


def request(prompt, **fields):
    """The GenerateRequest of a batch line's fields."""
    own = pb.GenerateRequest.DESCRIPTOR.fields_by_name
    return pb.GenerateRequest(
        **{"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt},
        **{name: value for name, value in fields.items() if name in own},
        sampling={name: value for name, value in fields.items() if name not in own},
    )


REQUESTS = {
    "text": {"prompt": "Once upon\0 a time", "max_tokens": 12, "seed": 1},
    "defaults": {"prompt": [5], "seed": 2},
    "choices": {"prompt": prompt(40), "n": 3, "max_tokens": 9, "seed": 3, "logprobs": 2},
    "scores only": {"prompt": prompt(700), "max_tokens": 0, "seed": 4, "prompt_logprobs": 1},
    "stop string": {"prompt": "Hi", "stop": ["never seen", "e"], "seed": 5},
    "stop string kept": {
        "prompt": "Hi",
        "stop": ["e"],
        "include_stop_str_in_output": True,
        "seed": 5,
    },
    "stop token": {"prompt": [5], "stop_token_ids": [0], "logit_bias": {0: 100}, "seed": 6},
    "special tokens": {
        "prompt": "Hi",
        "add_special_tokens": False,
        "skip_special_tokens": False,
        "ignore_eos": True,
        "logit_bias": {2099: 100},
        "max_tokens": 2,
        "seed": 7,
    },
}
STOP_REASONS = {"stop string": "e", "stop string kept": "e", "stop token": 0}


@pytest.fixture(scope="module")
def batch(lockstep, model):
    return lockstep.generate(model, [{"id": name, **fields} for name, fields in REQUESTS.items()])


@pytest.mark.parametrize("name", REQUESTS)
def test_generate_equals_a_batch(user, batch, name):
    replies = list(user.generate(request(**REQUESTS[name])))
    expected = [result for result in batch if result["id"] == name]
    start = replies[0].start
    assert (start.prompt_token_ids, start.seed) == (
        expected[0]["prompt_token_ids"],
        expected[0]["seed"],
    )
    assert start.fingerprint == user.info().fingerprint
    assert not any(reply.HasField("start") for reply in replies[1:])
    for index, want in enumerate(expected):
        own = [reply for reply in replies if reply.choice_index == index]
        assert "".join(reply.text for reply in own) == want["text"]
        assert [token for reply in own for token in reply.token_ids] == want["token_ids"]
        assert [logprob for reply in own for logprob in reply.logprobs] == want["logprobs"]
        best = tops(top for reply in own for top in reply.top_logprobs)
        assert best == json_tops(want.get("top_logprobs", []))
        reason = pb.FinishReason.Value(f"FINISH_REASON_{want['finish_reason'].upper()}")
        assert [reply.finish_reason for reply in own] == [0] * (len(own) - 1) + [reason]
        stop = own[-1].WhichOneof("stop_reason")
        assert (stop and getattr(own[-1], stop)) == STOP_REASONS.get(name)
    scores = [None]
    for part in (reply.prompt_logprobs for reply in replies if reply.HasField("prompt_logprobs")):
        assert part.first_position == len(scores)
        scores += part.logprobs
    assert json.dumps(scores) == json.dumps(expected[0].get("prompt_logprobs", [None]))


BAD_REQUESTS = {
    "no prompt": (pb.GenerateRequest(), "empty"),
    "two prompts": (pb.GenerateRequest(prompt="a", prompt_token_ids=[1]), "not both"),
    "token out of range": (request([-1]), "token id -1"),
    "past the context": (request("Hi", max_tokens=4096), "4096"),
    "huge n": (request([1], n=2**32 - 1), "--max-n"),
    "empty stop": (request([1], stop=[""]), "stop"),
    "many stops": (request([1], stop=["a"] * 1000), "--max-stop-strings"),
    "top_p": (request("Hi", top_p=1.5), "top_p"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_generate_refuses(user, name):
    bad, word = BAD_REQUESTS[name]
    with refused(Code.INVALID_ARGUMENT, word):
        next(user.generate(bad))


def test_a_penalty_of_zero_turns_off_the_model_s(start, user):
    def tokens(client, **fields):
        favoured = {"temperature": 0, "max_tokens": 24, "logit_bias": {5: 100, 6: 90}}
        replies = client.generate(request(prompt(20), **favoured, **fields))
        return [token for reply in replies for token in reply.token_ids]

    penalties = {"frequency_penalty": 2, "presence_penalty": 2}
    flags = ["--override-generation-config", json.dumps(penalties)]
    with start(*flags) as server, server.client() as client:
        assert tokens(client) == tokens(user, **penalties) != tokens(user)
        assert tokens(client, frequency_penalty=0, presence_penalty=0) == tokens(user)


def is_idle(client):
    load = client.load()
    return load.used_pages == load.running_sequences == load.waiting_sequences == 0


@pytest.mark.parametrize("ending", ["cancel", "deadline", "disconnect"])
def test_an_abandoned_generate_is_freed_at_once(builtin, user, ending):
    before = user.load().output_tokens_total
    with builtin.client() as other, builtin.frozen():
        long = request(prompt(30), n=3, max_tokens=4000, ignore_eos=True)
        call = other.stub.Generate(long, 1 if ending == "deadline" else None, other.metadata)
        wait_for(lambda: user.load().used_pages)
        if ending == "deadline":
            with refused(Code.DEADLINE_EXCEEDED):
                next(call)
        else:
            (call.cancel if ending == "cancel" else other.close)()
        wait_for(lambda: is_idle(user))
    wait_for(lambda: user.load().steps_in_flight == 0)
    assert user.load().output_tokens_total == before


def test_the_backlog_counts_the_queue_and_a_full_queue_refuses(builtin, user):
    assert next(user.generate(request(prompt(50, 900), max_tokens=1))).start.cached_tokens < 50
    wait_for(lambda: is_idle(user))
    with builtin.frozen():
        # Both steps in flight are taken, so what comes next has to wait.
        calls = [user.stub.Generate(request([1], max_tokens=2), metadata=user.metadata)]
        wait_for(lambda: user.load().steps_in_flight == 2)
        waiting = request(prompt(60, 900), n=16, max_tokens=2, priority=-5)
        calls.append(user.stub.Generate(waiting, metadata=user.metadata))
        wait_for(lambda: user.load().waiting_sequences == 16)
        assert user.load().backlog_tokens == 60 - 48
        with refused(Code.RESOURCE_EXHAUSTED, "--max-waiting"):
            next(user.generate(request([1], n=15)))  # The 16 count as 2, their share.
    replies = list(calls[1])
    assert replies[0].start.cached_tokens == 48
    assert sum(bool(reply.finish_reason) for reply in replies) == 16


def test_clearing_the_cache_changes_no_answer(user, batch):
    expected = [result["token_ids"] for result in batch if result["id"] == "choices"]
    outputs = [[], [], []]
    for reply in user.generate(request(**REQUESTS["choices"])):
        user.clear_cache()
        outputs[reply.choice_index] += reply.token_ids
    assert outputs == expected
