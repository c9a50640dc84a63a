"""What a client written for vLLM relies on. The members are those of vLLM 0.36's replies."""

import json

import pytest
import tokenizers
from api_server import CHAT, COMPLETIONS, HELLO, encode

BOS = 2098
TEXT = "once upon a time there was a server that always gave the same answer"
TWO_TOKENS = {"max_tokens": 2, "ignore_eos": True, "seed": 7}
INPUTS = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}}

# Lockstep adds the seed, and has the fingerprint in every event.
ENVELOPE = "id object created model choices system_fingerprint seed"
WHOLE = f"{ENVELOPE} usage service_tier kv_transfer_params ec_transfer_params metrics"
CHOICE = "index logprobs finish_reason stop_reason token_ids weight_versions"


def has_members(found, names):
    assert sorted(found) == sorted(names.split())


def test_the_members_of_a_completion(server):
    reply = server.post(COMPLETIONS, {"prompt": "a", **TWO_TOKENS}).json()
    has_members(reply, WHOLE)
    (choice,) = reply["choices"]
    has_members(choice, f"{CHOICE} text prompt_logprobs prompt_token_ids routed_experts")
    assert {name for name, value in choice.items() if value} == {"text", "finish_reason"}
    assert reply["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 2,
        "total_tokens": 4,
        "prompt_tokens_details": {
            "cached_tokens": 0,
            "created_cache_tokens": None,
            "multimodal_tokens": None,
        },
        "completion_tokens_details": None,
    }


def test_the_members_of_a_chat(server):
    reply = server.post(CHAT, {"messages": HELLO, **TWO_TOKENS}).json()
    has_members(reply, f"{WHOLE} prompt_logprobs prompt_token_ids prompt_text")
    (choice,) = reply["choices"]
    has_members(choice, f"{CHOICE} message routed_experts")
    has_members(choice["message"], "role content refusal audio function_call reasoning")


EVENTS = {
    COMPLETIONS: [("kv_transfer_params", f"{CHOICE} text prompt_token_ids")] * 2,
    CHAT: [
        ("prompt_token_ids prompt_text", "index delta logprobs finish_reason"),
        ("kv_transfer_params", "index delta logprobs finish_reason token_ids"),
        ("kv_transfer_params", f"{CHOICE} delta"),
    ],
}


@pytest.mark.parametrize("path", EVENTS)
def test_the_members_of_a_stream(server, path):
    events = server.post(path, INPUTS[path] | TWO_TOKENS | {"stream": True}).events()
    for event, (beside, within) in zip(events, EVENTS[path], strict=True):
        has_members(event, f"{ENVELOPE} {beside}")
        has_members(event["choices"][0], within)


def test_continuous_usage_counts_one_choice(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    request = {"prompt": [[1], [1, 2, 3]], "stream": True, "stream_options": options, **TWO_TOKENS}
    *events, last = server.post(COMPLETIONS, request).events()
    counts = [(e["usage"]["prompt_tokens"], e["usage"]["completion_tokens"]) for e in events]
    assert sorted(counts) == [(1, 1), (1, 2), (3, 1), (3, 2)]
    assert last["usage"]["total_tokens"] == 8


def test_a_tokens_own_score_comes_first(server):
    request = {"prompt": TEXT, "echo": True, "logprobs": 2, "prompt_logprobs": 2, "max_tokens": 0}
    request |= {"return_tokens_as_token_ids": True, "return_token_ids": True}
    (choice,) = server.post(COMPLETIONS, request).json()["choices"]
    scores = choice["logprobs"]
    assert [next(iter(top)) for top in scores["top_logprobs"][1:]] == scores["tokens"][1:]
    firsts = [int(next(iter(top))) for top in choice["prompt_logprobs"][1:]]
    assert firsts == choice["prompt_token_ids"][1:]


def test_a_chat_echoes_the_message_that_it_continues(server):
    def ask(role, **fields):
        parts = [{"type": "text", "text": "an apple"}, {"type": "text", "text": "a day"}]
        messages = [*HELLO, {"role": role, "content": parts}]
        request = {"messages": messages, **TWO_TOKENS, **fields}
        return server.post(CHAT, request).json()["choices"][0]["message"]

    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    plain, echoed = (ask("assistant", echo=echo, **going_on) for echo in (False, True))
    assert echoed["content"] == "an apple\na day" + plain["content"]
    assert ask("user", echo=True) == ask("user")
    assert ask("user", **going_on)["role"] == "user"


def test_return_prompt_text(server):
    request = {"messages": HELLO, **TWO_TOKENS}
    plain, shown = (server.post(CHAT, request | {"return_prompt_text": b}) for b in (False, True))
    assert shown.json()["prompt_text"] == "<s>user\nhello</s><s>assistant\n"
    assert shown.json()["choices"] == plain.json()["choices"]


IDS = {
    "the start is cut": ({"truncate_prompt_tokens": 3}, [15, 16, 17]),
    "left": ({"truncate_prompt_tokens": 3, "truncation_side": "left"}, [15, 16, 17]),
    "right": ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, [10, 11, 12]),
    "short enough": ({"truncate_prompt_tokens": 8}, list(range(10, 18))),
    "a side alone": ({"truncation_side": "right"}, list(range(10, 18))),
    "all that fit": ({"truncate_prompt_tokens": -1, "max_tokens": 16382}, [16, 17]),
}


@pytest.mark.parametrize("case", IDS)
def test_token_ids_are_truncated(server, case):
    fields, kept = IDS[case]
    request = {"seed": 7, "logprobs": 0, "return_token_ids": True, "logit_bias": {"2099": 100}}
    reply = server.post(COMPLETIONS, request | {"prompt": list(range(10, 18)), **fields}).json()
    assert (
        reply["choices"] == server.post(COMPLETIONS, request | {"prompt": kept}).json()["choices"]
    )
    assert reply["usage"]["prompt_tokens"] == len(kept)


@pytest.mark.parametrize("keep", [1, 4])
@pytest.mark.parametrize("side", ["left", "right"])
def test_text_is_truncated_as_by_the_tokenizers_library(server, tokenizer, side, keep):
    reference = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    reference.enable_truncation(keep, direction=side)
    ids = reference.encode(TEXT).ids if keep > 1 else [BOS]
    request = {"prompt": TEXT, "truncate_prompt_tokens": keep, "truncation_side": side}
    request |= {"echo": True, "logprobs": 0, "max_tokens": 0, "return_token_ids": True}
    (choice,) = server.post(COMPLETIONS, request).json()["choices"]
    assert choice["prompt_token_ids"] == ids and ids[0] == BOS
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == tokenizer.decode(ids)


def test_a_chat_and_a_batch_line_are_truncated_alike(server, lockstep, model):
    request = {"messages": HELLO, "truncate_prompt_tokens": 3, **TWO_TOKENS}
    (line,) = lockstep.generate(model, [request])
    reply = server.post(CHAT, request | {"return_token_ids": True}).json()
    whole = server.post("/tokenize", {"messages": HELLO}).json()["tokens"]
    assert reply["prompt_token_ids"] == line["prompt_token_ids"] == whole[-3:]
    assert reply["choices"][0]["token_ids"] == line["token_ids"]


def test_tokenizer_info(server, model):
    info = server.get("/tokenizer_info").json()
    config = json.loads((model / "tokenizer_config.json").read_text())
    assert info["tokenizer_class"] and info["eos_token"] == "</s>"
    assert info.items() >= config.items()


@pytest.mark.parametrize("path", INPUTS)
def test_invocations_goes_by_the_body(server, path):
    own, general = (
        server.post(p, INPUTS[path] | TWO_TOKENS).json() for p in (path, "/invocations")
    )
    assert (own["choices"], own["id"][:4]) == (general["choices"], general["id"][:4])


def test_load_counts_open_requests(server):
    assert server.get("/ping").status == 200
    with server.frozen(), server.send(encode(COMPLETIONS, {"prompt": "a", "n": 2})):
        server.await_load(2)
        assert server.get("/load").json() == {"server_load": 1}
    server.await_load(0)
    assert server.get("/load").json() == {"server_load": 0}


def test_request_id_names_the_reply_unless_the_header_does(server):
    def ids(request_id, *headers):
        reply = server.post(COMPLETIONS, {"prompt": "a", "request_id": request_id}, *headers)
        return reply.json()["id"], reply.headers["X-Request-Id"]

    assert ids("mine") == ("cmpl-mine", "mine")
    assert ids("mine", "X-Request-Id: proxy") == ("cmpl-proxy", "proxy")
    assert len(ids("a\r\nSet-Cookie: b")[1]) == 32


def test_an_unknown_field_is_ignored_and_logged_once(server):
    request = {"prompt": "a", **TWO_TOKENS}
    extras = {"trace_tag": 1, "text": "a column", "stream_options": {"chunk_size": 1}}
    wanted = server.post(COMPLETIONS, request).json()["choices"]
    for _ in range(2):
        assert server.post(COMPLETIONS, request | extras).json()["choices"] == wanted
    server.await_log("unknown field 'chunk_size'")
    assert server.log().count("ignoring the unknown field 'trace_tag'") == 1


def test_server_wide_switches_and_the_bound_on_logged_fields(start):
    with start("--return-tokens-as-token-ids", "--enable-force-include-usage") as server:
        request = {"prompt": "a", "logprobs": 0, "stream": True, **TWO_TOKENS}
        first, _, last = server.post(COMPLETIONS, request).events()
        assert first["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")
        assert (first["usage"]["completion_tokens"], last["choices"]) == (1, [])

        for batch in range(5):
            names = {f"extra_{batch}_{i}": 1 for i in range(64)}
            assert server.post("/tokenize", {"prompt": "a", **names}).status == 200
    assert server.log().count("ignoring the unknown field") == 256
    assert server.log().count("no more such fields") == 1
