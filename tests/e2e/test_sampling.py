"""Each request field reaches the sampler, and means what docs/requests.md says."""

import collections
import math

import pytest

EOS, STEPS, DRAWS = 4499, 24, 1000
BASE = {"prompt": "Once upon a time", "max_tokens": STEPS, "ignore_eos": True, "seed": 1}
BASE |= {"logprobs": 20}
GREEDY = {"temperature": 0}
ONLY_A = GREEDY | {"logit_bias": {ord("a"): 100}}

REQUESTS = {
    "greedy": GREEDY,
    "sampled": {},
    "high seed bits": {"seed": 1 + 2**40},
    "random seed": {"seed": None},
    "another random seed": {"seed": None},
    "top_k 1": {"top_k": 1},
    "top_p 0": {"top_p": 0},
    "min_p 1": {"min_p": 1},
    "top_p 1": {"top_p": 1},
    "top_k -1": {"top_k": -1},
    "salt and priority": {"cache_salt": "s", "priority": -5},
    "top_k": {"top_k": 3, "temperature": 3},
    "top_p": {"top_p": 0.05},
    "min_p": {"min_p": 0.5},
    "eos": {"logit_bias": {EOS: 100}, "ignore_eos": False},
    "min_tokens": {"logit_bias": {EOS: 100}, "ignore_eos": False, "min_tokens": 3},
    "ignore_eos": {"logit_bias": {EOS: 100}, "max_tokens": 2},
    "special shown": {"logit_bias": {EOS: 100}, "max_tokens": 2, "skip_special_tokens": False},
    "stop token": ONLY_A | {"stop_token_ids": [ord("a")]},
    "stop string": ONLY_A | {"stop": ["b", "aaaa"]},
    "stop string kept": ONLY_A | {"stop": "aaaa", "include_stop_str_in_output": True},
    "stop string missed": ONLY_A | {"stop": "aaab", "max_tokens": 5},
    "frequency": GREEDY | {"frequency_penalty": -2, "max_tokens": 60},
    "presence": GREEDY | {"presence_penalty": -2, "max_tokens": 60},
    "repetition": GREEDY | {"repetition_penalty": 0.01},
    "draws": {"n": DRAWS, "max_tokens": 1, "temperature": 0.7, "top_k": 4},
}


@pytest.fixture(scope="module")
def choices(lockstep, checkpoint):
    requests = [BASE | request | {"id": name} for name, request in REQUESTS.items()]
    found = collections.defaultdict(list)
    for line in lockstep.generate(checkpoint("llama"), requests):
        found[line["id"]].append(line)
    return found


@pytest.fixture(scope="module")
def result(choices):
    return {name: lines[0] for name, lines in choices.items()}


def steps(result):
    """Each step's token, and the log-probabilities of the 20 best."""
    for token, top in zip(result["token_ids"], result["top_logprobs"], strict=True):
        yield token, {entry["token_id"]: entry["logprob"] for entry in top}


def test_greedy_takes_the_best(result):
    greedy = result["greedy"]
    for (token, top), logprob in zip(steps(greedy), greedy["logprobs"], strict=True):
        assert top[token] == logprob == max(top.values())


@pytest.mark.parametrize(
    ("name", "same_as"),
    [(name, "greedy") for name in ("top_k 1", "top_p 0", "min_p 1")]
    + [(name, "sampled") for name in ("top_p 1", "top_k -1", "salt and priority")],
)
def test_edges_of_the_filters_leave_scores_alone(result, name, same_as):
    ignored = {"id": 0, "settings_hash": 0}
    assert result[name] | ignored == result[same_as] | ignored


def test_seeds_matter_and_reproduce(result, lockstep, checkpoint):
    names = ["greedy", "sampled", "high seed bits", "random seed", "another random seed"]
    assert len({tuple(result[name]["token_ids"]) for name in names}) == len(names)
    first = result["random seed"]
    request = BASE | {"id": first["id"], "seed": float(first["seed"])}
    assert lockstep.generate(checkpoint("llama"), [request]) == [first]


@pytest.mark.parametrize(
    ("name", "allows"),
    [
        ("top_k", lambda better, own: len(better) < 3),
        ("top_p", lambda better, own: sum(better) < 0.05 + 1e-5),
        ("min_p", lambda better, own: own >= 0.5 * max(better, default=0) - 1e-6),
    ],
)
def test_filters_keep_only_what_they_should(result, name, allows):
    for (_, top), own in zip(steps(result[name]), result[name]["logprobs"], strict=True):
        assert allows([math.exp(value) for value in top.values() if value > own], math.exp(own))
    assert result[name]["token_ids"] != result["greedy"]["token_ids"]


@pytest.mark.parametrize(
    ("name", "bonus"), [("frequency", lambda n: 2 * n), ("presence", lambda n: 2 * (n > 0))]
)
def test_penalties_count_the_output(result, name, bonus):
    counts, overturned = collections.Counter(), 0
    for (token, top), own in zip(steps(result[name]), result[name]["logprobs"], strict=True):
        best = max(value + bonus(counts[other]) for other, value in top.items())
        assert own + bonus(counts[token]) >= best - 1e-4
        overturned += own < max(top.values())
        counts[token] += 1
    assert overturned > 0


def test_repetition_counts_the_prompt(result):
    assert result["repetition"]["token_ids"][0] in result["repetition"]["prompt_token_ids"]
    assert result["greedy"]["token_ids"][0] not in result["greedy"]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("name", "n_tokens", "text", "finish", "stop_reason"),
    [
        ("eos", 1, "", "stop", None),
        ("ignore_eos", 2, "", "length", None),
        ("special shown", 2, "</s></s>", "length", None),
        ("stop token", 1, "", "stop", ord("a")),
        ("stop string", 4, "", "stop", "aaaa"),
        ("stop string kept", 4, "aaaa", "stop", "aaaa"),
        ("stop string missed", 5, "aaaaa", "length", None),
    ],
)
def test_stopping(result, name, n_tokens, text, finish, stop_reason):
    r = result[name]
    assert len(r["token_ids"]) == len(r["logprobs"]) == n_tokens
    assert (r["text"], r["finish_reason"], r.get("stop_reason")) == (text, finish, stop_reason)


def test_min_tokens_holds_off_eos(result):
    assert result["min_tokens"]["token_ids"].index(EOS) == 3


def test_draws_follow_the_distribution(choices):
    top = choices["draws"][0]["top_logprobs"][0][:4]
    weights = {entry["token_id"]: math.exp(entry["logprob"] / 0.7) for entry in top}
    counts = collections.Counter(line["token_ids"][0] for line in choices["draws"])
    assert counts.keys() == weights.keys()
    expected = {token: DRAWS * weight / sum(weights.values()) for token, weight in weights.items()}
    # Chi-squared with 3 degrees of freedom passes 16.3 once in 1,000.
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items()) < 16.3


def test_processed_logprobs_are_the_distribution_sampled_from(lockstep, checkpoint):
    requests = [
        BASE | {"temperature": 0.7, "top_k": 4, "prompt_logprobs": 2},
        BASE | GREEDY | {"top_k": 4},
    ]
    raw, raw_greedy = lockstep.generate(checkpoint("llama"), requests)
    flags = ["--logprobs-mode", "processed_logprobs", "--tp", "2"]
    processed, greedy = lockstep.generate(checkpoint("llama"), requests, *flags)

    for field in ("token_ids", "prompt_logprobs", "prompt_top_logprobs"):
        assert processed[field] == raw[field]
    assert greedy["logprobs"] == pytest.approx(raw_greedy["logprobs"], abs=1e-5)
    for (token, before), (_, after), own in zip(
        steps(raw), steps(processed), processed["logprobs"], strict=True
    ):
        kept = {v: value / 0.7 for v, value in before.items() if value >= [*before.values()][3]}
        log_sum = math.log(sum(map(math.exp, kept.values())))
        want = dict.fromkeys(before, -9999) | {v: value - log_sum for v, value in kept.items()}
        assert after == pytest.approx(want, abs=1e-5)
        assert own == after[token]
