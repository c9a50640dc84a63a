"""An answer that is given back as `output_prefix` gets the bits that it was sampled with."""

import math

import checkpoints
import padded
import pytest

EOS, STEPS = 4499, 12
PROCESSED = ["--logprobs-mode", "processed_logprobs"]
BASE = {"prompt": checkpoints.prompt_ids(4000, 40), "max_tokens": STEPS, "seed": 3, "logprobs": 2}
SETTINGS = {
    "plain": {},
    "greedy": {"temperature": 0},
    "filters": {"temperature": 0.7, "top_k": 30, "top_p": 0.8, "min_p": 0.01},
    "penalties": {"frequency_penalty": -2, "presence_penalty": -2, "repetition_penalty": 0.5},
    "ends at EOS": {"logit_bias": {EOS: 100}, "min_tokens": 5},
    "stop string": {"allowed_token_ids": [ord("a"), ord("b")], "stop": "aab", "max_tokens": 60},
    "grammar": {"structured_outputs": {"regex": "[a-f]{30,40}"}, "temperature": 1.3},
    "prompt scored too": {"prompt_logprobs": 1, "top_k": 5, "bad_words": ["a"]},
    "listed": {"logprob_token_ids": [7, 3, 4000], "top_k": 2000},
    "many": {"logprobs": 1024, "top_p": 0.9},
}


def bits(result):
    return result | {"settings_hash": None}


@pytest.mark.parametrize("mode", [[], PROCESSED], ids=["raw", "processed"])
def test_a_given_output_is_answered_as_the_sampled_one(lockstep, checkpoint, mode):
    flags = [*mode, "--max-logprobs", 1024]
    requests = [BASE | settings | {"id": name} for name, settings in SETTINGS.items()]
    sampled = lockstep.generate(checkpoint("llama"), requests, *flags)
    assert [len(top) for top in sampled[-1]["top_logprobs"]] == [1024] * STEPS
    # The originals go first, so that the prefix cache holds what must be scored all the same.
    again = list(requests)
    for share in (2, 1):
        for request, result in zip(requests, sampled, strict=True):
            ids = result["token_ids"]
            again.append(request | {"output_prefix": ids[: len(ids) // share]})
    tight = ["--tp", 3, "--block-size", 4, "--num-gpu-blocks-override", 40, "--ngram"]
    tight += ["--max-num-batched-tokens", 16, "--max-num-seqs", 6, "--max-model-len", 120]
    results = lockstep.generate(checkpoint("llama"), again, *flags, *tight)
    assert [*map(bits, results)] == [*map(bits, sampled)] * 3


def test_where_nothing_is_processed_a_scored_prompt_has_the_sampled_bits(lockstep, tmp_path):
    """The model has padding, which is never sampled."""
    model = padded.write(tmp_path, *padded.SIZES[1])
    request = {"prompt": [1, 2, 3], "max_tokens": 32, "seed": 1, "ignore_eos": True}
    sampled = lockstep.generate(model, [request, request | {"temperature": 0}], *PROCESSED)
    requests = [{"prompt": [1, 2, 3] + result["token_ids"]} for result in sampled]
    scored = lockstep.generate(model, requests, *PROCESSED, "--max-tokens=0", "--prompt-logprobs=0")
    assert [r["prompt_logprobs"][3:] for r in scored] == [r["logprobs"] for r in sampled]


def test_alternatives_of_several_blocks_of_rows_come_from_every_rank(lockstep, checkpoint):
    request = BASE | {"prompt": checkpoints.prompt_ids(4000, 300), "prompt_logprobs": 21}
    one, three = (
        lockstep.generate(checkpoint("llama"), [request], "--max-logprobs", 21, "--tp", ranks)
        for ranks in (1, 3)
    )
    assert one == three and len(one[0]["prompt_top_logprobs"][-1]) == 21


@pytest.fixture(scope="module")
def result(lockstep, checkpoint):
    a, two_letters = ord("a"), {"structured_outputs": {"regex": "aa"}}
    requests = {
        "group": {"n": 3},
        "alone": {"choice_index": 2},
        "best": {"logprobs": 300, "max_tokens": 1},
        "all": {"logprob_token_ids": [*range(300, 0, -1)], "allowed_token_ids": [*range(1, 301)]},
        "dropped": {"top_k": 1, "output_prefix": [5, 6], "max_tokens": 2},
        "past a stop": {"output_prefix": [5, EOS, 6]},
        "long": {"output_prefix": [5] * 300, "max_tokens": None},
        "against the grammar": two_letters | {"output_prefix": [a, 6]},
        "only scored against it": two_letters | {"output_prefix": [a, 6], "max_tokens": 2},
        "ended too soon": two_letters | {"output_prefix": [a, EOS]},
        "ended in time": two_letters | {"output_prefix": [a, a, EOS, 6]},
        "too long": {"output_prefix": [5] * 13},
        "two choices": {"output_prefix": [5], "n": 2},
        "unknown token": {"output_prefix": [4500]},
        "no list": {"output_prefix": "text"},
        "too many": {"logprobs": 301},
        "too many listed": {"logprob_token_ids": [*range(301)]},
        "listed twice": {"logprob_token_ids": [4, 5, 4]},
        "unknown listed": {"logprob_token_ids": [-1]},
        "negative index": {"choice_index": -1},
    }
    lines = [BASE | request | {"id": name} for name, request in requests.items()]
    flags = [*PROCESSED, "--max-logprobs", 300]
    return {r["id"]: r for r in lockstep.generate(checkpoint("llama"), lines, *flags, status=1)}


def test_a_choice_runs_alone(result):
    assert result["group"]["index"] == 2
    assert result["alone"]["logprobs"] == result["group"]["logprobs"]


def test_alternatives(result):
    best = [top["logprob"] for top in result["best"]["top_logprobs"][0]]
    assert len(best) == 300 and best == sorted(best, reverse=True)
    listed = result["all"]
    for token, own, tops in zip(
        listed["token_ids"], listed["logprobs"], listed["top_logprobs"], strict=True
    ):
        assert [top["token_id"] for top in tops] == [*range(300, 0, -1)]
        assert tops[300 - token]["logprob"] == own
        assert sum(math.exp(top["logprob"]) for top in tops) == pytest.approx(1, abs=1e-5)


def test_prefixes_that_were_never_sampled(result):
    assert result["dropped"]["logprobs"] == [-9999, -9999]
    assert result["past a stop"]["token_ids"] == [5, EOS]
    assert result["past a stop"]["finish_reason"] == "stop"
    assert (result["ended in time"]["text"], result["ended in time"]["finish_reason"]) == (
        "aa",
        "stop",
    )
    assert result["long"]["token_ids"] == [5] * 300


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("against the grammar", "output_prefix[1] is token 6, which the grammar"),
        ("only scored against it", "output_prefix[1] is token 6, which the grammar"),
        ("ended too soon", f"output_prefix[1] is token {EOS}, which the grammar"),
        ("too long", "output_prefix has 13 tokens, but max_tokens"),
        ("two choices", "output_prefix is for one choice"),
        ("unknown token", "output_prefix holds the token id 4500"),
        ("no list", "output_prefix must be a list of token ids"),
        ("too many", "logprobs must be from 0 to 300, not 301 (--max-logprobs)"),
        ("too many listed", "logprob_token_ids has 301 ids, but the limit is 300"),
        ("listed twice", "logprob_token_ids names token 4 twice"),
        ("unknown listed", "logprob_token_ids holds the token id -1"),
        ("negative index", "choice_index must be an integer from 0"),
    ],
)
def test_refusals(result, name, message):
    assert message in result[name]["error"]
