"""An embedding with rows past the tokenizer's end: they count in raw scores, and are never sampled.

tests/reference/make_expected.py wrote the expected values.
"""

import padded
import pytest
from padded import PROMPT, TOP

GREEDY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
SAMPLED = GREEDY | {"temperature": 1, "seed": 1, "n": 8}
REJECTION = ["--accept", "rejection", "--num-speculative-tokens", 3]

# The sizes, the flags, and the rows of a draft model's embedding.
SETUPS = {
    "one rank": (603, 640, [], None),
    "three ranks": (603, 640, ["--tp", 3], None),
    "a draft with more padding": (603, 640, REJECTION, 704),
    "a rank of padding, and a draft with none": (2030, 2112, [*REJECTION, "--tp", 2], 2030),
}


@pytest.fixture(scope="module", params=SETUPS)
def run(request, lockstep, tmp_path_factory):
    """(the number of tokens, transformers' values, each request's results by name)"""
    tokens, rows, flags, draft_rows = SETUPS[request.param]
    model = padded.write(tmp_path_factory.mktemp("model"), tokens, rows)
    if draft_rows:
        draft = padded.write(tmp_path_factory.mktemp("draft"), tokens, draft_rows)
        flags = [*flags, "--draft-model", draft]
    want = padded.expected(rows)
    requests = {
        "greedy": GREEDY | {"logprobs": TOP, "prompt_logprobs": TOP},
        "sampled": SAMPLED,
        "hot": SAMPLED | {"temperature": 2, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 2},
        "top 1": SAMPLED | {"top_k": 1},
        "top 3": SAMPLED | {"top_k": 3, "temperature": 2, "n": 64, "max_tokens": 1},
        "best one barred": GREEDY | {"logit_bias": {want["token_ids"][0]: -100}},
        "padding favoured": GREEDY | {"logit_bias": {tokens: 100}},
    }
    lines = [{"id": name} | fields for name, fields in requests.items()]
    flags = [*flags, "--num-gpu-blocks-override", 256, "--max-num-seqs", 64]
    flags += ["--dtype", "float32"] * (lockstep.device == "cpu")
    results = lockstep.generate(model, lines, *flags, status=1)  # the last request is refused
    return tokens, want, {name: [r for r in results if r["id"] == name] for name in requests}


def test_padding_is_never_sampled(run):
    tokens, want, results = run
    assert sum(top[0] >= tokens for top in want["top_ids"]) > len(want["top_ids"]) / 2
    for name in "greedy", "sampled", "hot", "top 1", "top 3", "best one barred":
        assert max(token for r in results[name] for token in r["token_ids"]) < tokens, name
    [refused] = results["padding favoured"]
    assert "logit_bias" in str(refused["error"])


@pytest.mark.cpu
def test_raw_scores_cover_every_row(run):
    tokens, want, results = run
    [result] = results["greedy"]
    assert result["token_ids"] == want["token_ids"]
    scores = result["prompt_logprobs"][1:] + result["logprobs"]
    assert scores == pytest.approx(want["logprobs"], abs=1e-3)
    tops = result["prompt_top_logprobs"][1:] + result["top_logprobs"]
    for top, ids, logprobs in zip(tops, want["top_ids"], want["top_logprobs"], strict=True):
        assert [item["token_id"] for item in top] == ids
        assert [item["logprob"] for item in top] == pytest.approx(logprobs, abs=1e-3)
        assert [item["token"] == "" for item in top] == [token >= tokens for token in ids]


@pytest.mark.cpu
def test_padding_takes_no_place_among_the_candidates(run):
    _, want, results = run
    assert [r["token_ids"] for r in results["top 1"]] == [want["token_ids"]] * 8
    assert {r["token_ids"][0] for r in results["top 3"]} == set(want["first_candidates"])
    assert results["best one barred"][0]["token_ids"][0] == want["first_candidates"][1]
    for result in results["top 1"]:
        assert result["logprobs"] == pytest.approx(want["logprobs"][-12:], abs=1e-3)
