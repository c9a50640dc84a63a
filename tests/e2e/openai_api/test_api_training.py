"""The fields for trainers, over HTTP and gRPC: a prefix of the output, listed alternatives, and
the experts that each token took."""

import base64
import io

import numpy as np
import pytest
from api_server import CHAT, COMPLETIONS, HELLO

from lockstep import Client, pb

PROMPT = list(range(1, 41))
SAMPLING = {"max_tokens": 9, "seed": 5, "ignore_eos": True, "temperature": 0.8, "top_k": 40}
BODY = {"prompt": PROMPT, "logprobs": 1, "return_token_ids": True} | SAMPLING
LAYERS, TOP_K, EXPERTS = 3, 3, 12


@pytest.fixture(scope="module")
def trainer(start, checkpoint, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('rpc')}/s"
    flags = ["--enable-return-routed-experts", "--logprobs-mode", "processed_logprobs"]
    flags += ["--max-logprobs", 64, "--grpc", address, "--max-num-batched-tokens", 16]
    flags += ["--ngram", "--fixed-speculation", "--block-size", 4, "--max-model-len", 256]
    with start(*flags, model=checkpoint("qwen3_moe")) as server, Client(address) as server.rpc:
        yield server


def choices(server, **fields):
    return server.post(COMPLETIONS, BODY | fields).json()["choices"]


def routes(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"], validate=True)))


def test_a_rollout_is_resumed_and_rescored_alone(trainer):
    *_, last = choices(trainer, n=3)
    for given in (0, 4, 9):
        fields = {"choice_index": 2, "output_prefix": last["token_ids"][:given]}
        assert choices(trainer, **fields) == [last | {"index": 0}]
    events = trainer.post(COMPLETIONS, BODY | fields | {"stream": True}).events()
    streamed = [event["choices"][0]["logprobs"] or {"token_logprobs": []} for event in events]
    assert sum((s["token_logprobs"] for s in streamed), []) == last["logprobs"]["token_logprobs"]

    request = pb.GenerateRequest(prompt_token_ids=PROMPT, sampling=pb.SamplingParams(**SAMPLING))
    request.choice_index = 2
    request.output_prefix.extend(last["token_ids"][:4])
    replies = list(trainer.rpc.generate(request))
    assert [x for r in replies for x in r.logprobs] == last["logprobs"]["token_logprobs"]


def test_the_prefix_counts_as_output(trainer):
    body = BODY | {"output_prefix": [7] * 30, "max_tokens": None}
    usage = trainer.post(COMPLETIONS, body).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (40, 30)


def test_listed_tokens_take_the_place_of_the_best(trainer):
    ids = {"return_tokens_as_token_ids": True, "max_tokens": 1}
    best = choices(trainer, logprobs=64, **ids)[0]["logprobs"]
    (own,), (top,) = best["tokens"], best["top_logprobs"]
    assert len(top) == 64
    keys = [key for key in top if key != own][::-9]
    listed = [int(key.removeprefix("token_id:")) for key in keys]
    (got,) = choices(trainer, logprob_token_ids=listed, **ids)[0]["logprobs"]["top_logprobs"]
    assert list(got.items()) == [(key, top[key]) for key in [own, *keys]]

    chat = {"messages": HELLO, "logprobs": True, "logprob_token_ids": listed} | ids | {"seed": 1}
    (token,) = trainer.post(CHAT, chat).json()["choices"][0]["logprobs"]["content"]
    assert [t["token"] for t in token["top_logprobs"]] == [token["token"], *keys]

    sampling = pb.SamplingParams(**SAMPLING | {"max_tokens": 1}, logprob_token_ids=listed)
    (reply,) = trainer.rpc.generate(pb.GenerateRequest(prompt_token_ids=PROMPT, sampling=sampling))
    assert reply.top_logprobs[0].token_ids == listed
    assert [max(x, -9999) for x in reply.top_logprobs[0].logprobs] == [top[key] for key in keys]
    assert trainer.rpc.info().limits.max_logprobs == 64


def test_each_choice_has_the_routes_of_its_own_tokens(trainer):
    for choice in choices(trainer, n=3):
        got = routes(choice)
        assert (got.shape, got.dtype) == ((40 + 9 - 1, LAYERS, TOP_K), np.uint8)
        assert not got[:, 1].any()  # a dense layer
        assert all(len(set(row)) == TOP_K and max(row) < EXPERTS for row in got[:, 0])
        (prefilled,) = choices(trainer, prompt=PROMPT + choice["token_ids"], max_tokens=0)
        assert np.array_equal(routes(prefilled), got)


@pytest.mark.parametrize("skipped", [13, 39, 40])
def test_routes_may_start_later(trainer, skipped):
    whole = choices(trainer, n=2)
    reply = trainer.post(COMPLETIONS, BODY | {"n": 2, "routed_experts_prompt_start": skipped})
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > skipped - 8
    for got, want in zip(reply.json()["choices"], whole, strict=True):
        assert np.array_equal(routes(got), routes(want)[skipped:])


def test_routes_end_where_a_stop_string_cuts_a_round(trainer):
    repeats = {"prompt": [97] * 8, "logit_bias": {97: 100}, "stop": "aaa"}
    (choice,) = choices(trainer, **repeats)
    assert len(routes(choice)) == 8 + 3 - 1


def test_grpc_streams_the_same_routes(trainer):
    sampling = pb.SamplingParams(**SAMPLING, return_routed_experts=True)
    rows = []
    for reply in trainer.rpc.generate(
        pb.GenerateRequest(prompt_token_ids=PROMPT, sampling=sampling)
    ):
        part = reply.routed_experts
        assert part.first_position == len(rows)
        rows += [*np.frombuffer(part.expert_ids, "<u2").reshape(-1, part.layers, part.top_k)]
    assert np.array_equal(rows, routes(choices(trainer)[0]))


def test_a_request_may_decline_them(trainer):
    assert choices(trainer, return_routed_experts=False)[0]["routed_experts"] is None


def test_a_batch_has_them_on_request(lockstep, checkpoint, trainer):
    line = {"prompt": PROMPT, "return_routed_experts": True} | SAMPLING
    lines = [
        line,
        line | {"routed_experts_prompt_start": 1},
        line | {"return_routed_experts": False},
    ]
    results = lockstep.generate(checkpoint("qwen3_moe"), lines, "--tp", 2)
    assert results[0]["routed_experts"] == choices(trainer)[0]["routed_experts"]
    assert "routed_experts" not in results[2]
    assert len({result["settings_hash"] for result in results}) == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"routed_experts_prompt_start": 41}, "routed_experts_prompt_start"),
        ({"routed_experts_prompt_start": -1}, "routed_experts_prompt_start"),
        ({"return_routed_experts": True, "stream": True}, "return_routed_experts"),
        ({"logprobs": 65}, "logprobs"),
        ({"logprobs": None, "logprob_token_ids": [1]}, "logprob_token_ids"),
        ({"output_prefix": [1], "n": 2}, "output_prefix"),
    ],
)
def test_refusals(trainer, fields, param):
    assert trainer.post(COMPLETIONS, BODY | fields).error(400)["param"] == param


def test_a_model_without_experts_has_no_routes(lockstep, model, server):
    error = server.post(COMPLETIONS, BODY | {"return_routed_experts": True}).error(400)
    assert "needs a model with experts" in error["message"]
    done = lockstep.run("serve", model, "--port", 0, "--enable-return-routed-experts", status=1)
    assert "needs a model with experts" in done.stderr
