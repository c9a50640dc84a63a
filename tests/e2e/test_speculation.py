"""Speculative decoding through `generate`. test_verify.py has every K and size, and the APIs' own
folders have their counts and cuts."""

import collections
import dataclasses
import itertools
import json
import math
import re
import shutil

import checkpoints
import numpy as np
import pytest

TINY = checkpoints.Variant(hidden=64, heads=4, ffn=128, vocab=600, positions=128)
FIXED, REJECTION = ["--fixed-speculation"], ["--accept", "rejection"]
Counts = collections.namedtuple("Counts", "rounds drafted accepted emitted")


def write_pair(variant, folder, error=0.1, tokenizer=True):
    """A model, and a draft whose weights are that far from the model's."""
    model, draft = (
        checkpoints.write(variant, folder / name, tokenizer=tokenizer) for name in ("m", "d")
    )
    own, other = (checkpoints.make_tensors(variant, seed) for seed in (0, 1))
    checkpoints.write_weights(draft, {k: (1 - error) * own[k] + error * other[k] for k in own})
    return model, draft


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(TINY, tmp_path_factory.mktemp("pair"))


def run(lockstep, model, requests, *flags):
    """The results and the log."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    flags = ["--input", "-", "--ignore-eos", "--threads", 1, *flags]
    done = lockstep.run("generate", model, *flags, input=lines)
    return [json.loads(line) for line in done.stdout.split("\n") if line], done.stderr


def answers(results):
    """Without the fingerprint, which names the way of accepting."""
    return [result | {"fingerprint": None} for result in results]


def counts(log):
    found = re.search(r"(\d+) rounds: (\d+) tokens drafted, (\d+) accepted .*?(\d+) emitted", log)
    return Counts(*map(int, found.groups()))


def mixed_requests(vocab, context, tokens):
    """The first ends exactly at the context's end, and shares a prefix with the second."""
    long = checkpoints.prompt_ids(vocab, context - tokens)
    requests = [
        {"prompt": long, "temperature": 0, "logprobs": 2},
        {"prompt": long[: len(long) // 2], "top_k": 20, "top_p": 0.9, "n": 2},
        {"prompt": long[:9], "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_p": 0.05},
        {"prompt": long[:20], "prompt_logprobs": 1, "temperature": 0.5},
        {"prompt": [1], "logit_bias": {"7": 8}, "stop_token_ids": [7], "min_tokens": 6},
        {"prompt": [2, 3], "logit_bias": {"2": 100, "3": 100}, "temperature": 9, "top_k": 2},
    ]
    return [request | {"seed": i, "max_tokens": tokens} for i, request in enumerate(requests)]


MISTAKES = {
    "both proposers": (["--ngram", "--draft-model", "d"], "either --draft-model or --ngram"),
    "no proposer": (["--num-speculative-tokens", 2], "--num-speculative-tokens needs --draft-"),
    "nothing to accept": (REJECTION, "--accept needs --draft-model MODEL or --ngram"),
    "nothing to fix": (FIXED, "--fixed-speculation needs"),
    "a revision of nothing": (["--ngram", "--draft-revision", "x"], "needs --draft-model"),
    "too many": (["--ngram", "--num-speculative-tokens", 9], "8"),
    "none": (["--ngram", "--num-speculative-tokens", 0], "--num-speculative-tokens"),
    "an unknown way": (["--ngram", "--accept", "typical"], "rejection"),
    "somebody else's server": (["--ngram", "--url", "u", "--workload", "w"], "to the server"),
}


@pytest.mark.parametrize(("flags", "message"), MISTAKES.values(), ids=MISTAKES)
def test_flags_that_make_no_sense_are_refused(lockstep, flags, message):
    assert message in lockstep.run("bench", "model", *flags, status=2).stderr


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["A"], vocab["B"] = vocab["B"], vocab["A"]
    checkpoints.write_json(folder / "tokenizer.json", tokenizer)


def shrink(folder):
    shutil.rmtree(folder)
    checkpoints.write(dataclasses.replace(TINY, vocab=599), folder, tokenizer=False)


def lose_the_weights(folder):
    (folder / "model.safetensors").unlink()


BAD_DRAFTS = {
    "another token": (swap_two_tokens, [], "token 65 is 'A' in the model's and 'B' in the draft's"),
    "too few rows": (shrink, [], "vocabulary of 600 tokens, but has 599"),
    "too few rows, no tokenizers": (shrink, ["--skip-tokenizer-init"], "600 tokens, but has 599"),
    "no weights": (lose_the_weights, [], "safetensors"),
}


@pytest.mark.parametrize(("spoil", "flags", "message"), BAD_DRAFTS.values(), ids=BAD_DRAFTS)
def test_a_draft_that_cannot_work_is_refused(lockstep, pair, tmp_path, spoil, flags, message):
    draft = shutil.copytree(pair[1], tmp_path / "draft")
    spoil(draft)
    flags = ["--input", "-", "--draft-model", draft, *flags]
    done = lockstep.run("generate", pair[0], *flags, input="", status=1)
    assert re.search(f"error: --draft-model: .*{message}", done.stderr)


def test_a_block_sparse_draft_is_refused_for_a_window(lockstep, checkpoint):
    flags = ["--draft-model", checkpoint("phi3small")]
    done = lockstep.run("generate", checkpoint("mistral"), "Hi", *flags, status=1)
    assert "a block-sparse model cannot draft for one with a sliding window" in done.stderr


def test_vocabularies_may_differ_in_padding(lockstep, tmp_path):
    """The first rows of a seeded table do not depend on its length, so the draft is perfect."""
    small, large = (
        checkpoints.write(dataclasses.replace(TINY, vocab=rows), tmp_path / str(rows))
        for rows in (640, 2100)
    )
    for folder in small, large:
        checkpoints.write_tokenizer(folder, 600)
    requests = [{"prompt": "hi", "max_tokens": 11, "temperature": t, "seed": 1} for t in (0, 2)]
    for model, draft in (large, small), (small, large):
        results, log = run(lockstep, model, requests, "--draft-model", draft, *FIXED)
        assert results == run(lockstep, model, requests)[0]
        assert counts(log) == (4, 16, 16, 20)


def test_a_draft_with_few_learned_positions_limits_the_context(lockstep, pair, tmp_path):
    gpt2 = dataclasses.replace(checkpoints.VARIANTS["gpt2"], layers=1, vocab=600, positions=40)
    flags = ["--draft-model", checkpoints.write(gpt2, tmp_path), *FIXED]
    done = lockstep.run("generate", pair[0], "Hi", "--max-model-len", 41, *flags, status=1)
    assert "is 41, but the draft model has only 40 positions: lower it" in done.stderr

    requests = mixed_requests(600, 40, 12)
    results, log = run(lockstep, pair[0], requests, *flags)
    assert "the context is lowered from 128 to 40 tokens" in log
    assert results == run(lockstep, pair[0], requests)[0]


@pytest.mark.slow
def test_the_fingerprint_covers_speculation_only_under_rejection(lockstep, pair):
    def fingerprint(*flags):
        return re.search(r"fp_\w+", run(lockstep, model, [], *flags)[1])[0]

    model, draft = pair
    plain = fingerprint()
    assert fingerprint("--draft-model", draft, "--num-speculative-tokens", 7) == plain
    others = [
        fingerprint("--ngram", *REJECTION),
        fingerprint("--draft-model", model, *REJECTION),
        fingerprint("--draft-model", draft, *REJECTION),
        fingerprint("--draft-model", draft, *REJECTION, "--num-speculative-tokens", 3),
    ]
    assert len({plain, *others}) == 5


FAMILIES = ["llama", "gpt2", *checkpoints.ONE_OF_EACH]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), list(zip(FAMILIES, itertools.cycle([1, 2, 1, 4]))))
def test_every_family_keeps_its_bits(lockstep, tmp_path, name, ranks):
    """300 tokens pass the sliding windows and several sparse blocks, and are all of the learned
    positions."""
    variant = dataclasses.replace(checkpoints.VARIANTS[name], positions=300)
    model, draft = write_pair(variant, tmp_path, tokenizer=False)
    requests = mixed_requests(variant.vocab, 300, 19)
    common = ["--skip-tokenizer-init", "--max-model-len", 300]
    flags = ["--draft-model", draft, *FIXED, "--tp", ranks, "--max-num-batched-tokens", 64]
    results, log = run(lockstep, model, requests, *common, *flags)
    assert results == run(lockstep, model, requests, *common)[0]
    assert 0 < counts(log).accepted < counts(log).drafted / 1.2


@pytest.mark.slow
def test_a_window_slides_through_a_cache_shorter_than_the_answer(lockstep, tmp_path):
    variant = dataclasses.replace(TINY, family="mistral", config={"sliding_window": 13})
    model, draft = write_pair(variant, tmp_path)
    requests = mixed_requests(600, 128, 90)
    small = ["--block-size", 4, "--num-gpu-blocks-override", 14, "--draft-model", draft]
    assert run(lockstep, model, requests, *small, *FIXED)[0] == run(lockstep, model, requests)[0]
    rejected = run(lockstep, model, requests, "--draft-model", draft, *REJECTION)[0]
    assert run(lockstep, model, requests, *small, *REJECTION)[0] == rejected


CROWD = [
    request | {"seed": seed, "max_tokens": min(request["max_tokens"], 3 + seed * 7 % 60)}
    for seed, request in enumerate(mixed_requests(600, 128, 60) * 12)
]
SMALL_CACHE = ["--block-size", 4, "--num-gpu-blocks-override", 90, "--max-num-batched-tokens", 24]


@pytest.fixture(scope="module")
def plain_crowd(lockstep, pair):
    return run(lockstep, pair[0], CROWD)[0]


CROWD_FLAGS = {
    "as it pays": ("model", []),
    "a small cache": ("model", [*FIXED, *SMALL_CACHE]),
    "8 n-grams": ("n-grams", [*FIXED, "--num-speculative-tokens", 8]),
}


@pytest.mark.parametrize(("proposer", "flags"), CROWD_FLAGS.values(), ids=CROWD_FLAGS)
def test_a_crowd_keeps_its_bits(lockstep, pair, plain_crowd, proposer, flags):
    drafts = ["--draft-model", pair[1]] if proposer == "model" else ["--ngram"]
    results, log = run(lockstep, pair[0], CROWD, *drafts, *flags)
    assert results == plain_crowd
    assert counts(log).accepted > 0 or not flags
    assert (" 0 preemptions" not in log) == ("--block-size" in flags)


def test_rejection_depends_on_no_batch_size_or_cut(lockstep, pair, plain_crowd):
    flags = ["--draft-model", pair[1], *REJECTION]
    results = run(lockstep, pair[0], CROWD, *flags)[0]
    assert answers(results) != answers(plain_crowd)
    assert answers(results[::7]) == answers(plain_crowd[::7])  # the greedy ones

    some = CROWD[:18]
    shorter = [request | {"max_tokens": 6} for request in some]
    squeezed, log = run(lockstep, pair[0], some + shorter, *flags, *SMALL_CACHE, "--tp", 2)
    assert " 0 preemptions" not in log
    count = len(squeezed) // 2
    assert squeezed[:count] == results[:count]
    for short, whole in zip(squeezed[count:], results, strict=False):
        n = min(6, len(whole["token_ids"]))
        assert short["token_ids"][:n] == whole["token_ids"][:n]


def test_the_summary_counts_what_was_output(lockstep, pair):
    """A perfect draft gives 1 + 5 + 5 tokens in three steps, and the stop token is the ninth."""
    request = {"prompt": "hi", "seed": 3, "max_tokens": 20, "repetition_penalty": 100}
    tokens = run(lockstep, pair[0], [request])[0][0]["token_ids"]
    assert tokens[8] not in tokens[:8]
    request["stop_token_ids"] = [tokens[8]]
    (result,), log = run(lockstep, pair[0], [request], "--draft-model", pair[0], *FIXED)
    assert result["token_ids"] == tokens[:9]
    assert "9 tokens generated" in log
    assert (
        "speculation: 2 rounds: 8 tokens drafted, 7 accepted (88%), 8 emitted (4.00 a round); "
        "accepted by position: 100% 100% 100% 50%\n"
    ) in log


VOCAB, LENGTH, PROMPT = 4, 4, [0, 1, 2, 0, 1]
SAMPLING = {"temperature": 2.0, "frequency_penalty": 0.7, "top_k": 3}


def answer_probabilities(lockstep, model):
    """Of every answer, from the plain model's scores and the formulas of docs/requests.md."""
    answers = list(itertools.product(range(VOCAB), repeat=LENGTH))
    requests = [{"prompt": [*PROMPT, *a], "max_tokens": 0, "prompt_logprobs": 4} for a in answers]
    scored = run(lockstep, model, requests, "--skip-tokenizer-init")[0]
    probabilities = np.ones(len(answers))
    for i, (answer, result) in enumerate(zip(answers, scored, strict=True)):
        for at, top in enumerate(result["prompt_top_logprobs"][len(PROMPT) :]):
            z = np.array([best["logprob"] for best in sorted(top, key=lambda b: b["token_id"])])
            z -= SAMPLING["frequency_penalty"] * np.bincount(answer[:at], minlength=VOCAB)
            weights = np.exp(z / SAMPLING["temperature"]) * (z > z.min())
            probabilities[i] *= weights[answer[at]] / weights.sum()
    return probabilities


def excess(observed, probabilities):
    """Pearson's statistic, in standard deviations above its mean. Rare answers count as one."""
    expected = probabilities * observed.sum()
    rare = expected < 10
    observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    freedom = len(expected) - 1
    statistic = ((observed - expected) ** 2 / np.maximum(expected, 1)).sum()
    return (statistic - freedom) / math.sqrt(2 * freedom)


@pytest.mark.slow
def test_rejection_keeps_the_distribution(lockstep, tmp_path):
    variant = dataclasses.replace(TINY, layers=1, hidden=32, heads=1, kv_heads=1, vocab=VOCAB)
    model, draft = write_pair(variant, tmp_path, error=0.4, tokenizer=False)
    wanted = answer_probabilities(lockstep, model)
    requests = [
        {"prompt": PROMPT, "max_tokens": LENGTH, "n": 1000, "seed": seed} | SAMPLING
        for seed in range(12)
    ]
    flags = ["--skip-tokenizer-init", "--num-speculative-tokens", 2, *REJECTION]
    for proposer in ["--draft-model", draft], ["--ngram"]:
        results, log = run(lockstep, model, requests, *flags, *proposer, "--max-num-seqs", 256)
        cells = [np.ravel_multi_index(r["token_ids"], [VOCAB] * LENGTH) for r in results]
        observed = np.bincount(cells, minlength=len(wanted))
        assert 0.05 < counts(log).accepted / counts(log).drafted < 0.8
        assert not observed[wanted == 0].any()
        assert excess(observed, wanted) < 4
