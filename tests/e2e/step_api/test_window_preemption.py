"""Sequences whose first pages a sliding window has freed: preempted, and longer than the cache."""

import checkpoints
import pytest
import serving
from serving import CONTEXT, EXTERNAL, PAGE, SMALL, admit, prompt, step

from lockstep import pb
from scheduler import Scheduler

WINDOW, PROMPT = 20, prompt(60)
SAMPLING = {"max_tokens": 12, "seed": 3, "ignore_eos": True, "prompt_logprobs": 0}
CHUNK = 15
MIXED = checkpoints.with_windowed_layers(serving.TINY, WINDOW)
GPT_OSS = checkpoints.changed(checkpoints.VARIANTS["gpt_oss"], sliding_window=WINDOW)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    variant = checkpoints.changed(checkpoints.VARIANTS["mistral"], sliding_window=WINDOW)
    return checkpoints.write(variant, tmp_path_factory.mktemp("windowed"))


@pytest.fixture(scope="module")
def undisturbed(lockstep, windowed):
    flags = ["--max-model-len", CONTEXT, "--no-enable-prefix-caching"]
    return lockstep.generate(windowed, [{"prompt": PROMPT, **SAMPLING}], *flags)[0]


@pytest.fixture(scope="module")
def external(lockstep, windowed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpc")
    with serving.serve(lockstep, windowed, folder, *EXTERNAL, *SMALL, "--tp", 2) as server:
        yield server


def run(session, sequence_id, until=CONTEXT):
    """The results of running it in chunks to its end, or until that many tokens are computed."""
    results = []
    while not results or not (results[-1].finish_reason or results[-1].computed_tokens >= until):
        results += session.step(step([(sequence_id, CHUNK)])).results
    return results


@pytest.mark.parametrize(
    ("computed", "other_tokens", "hit"),
    [
        pytest.param(45, 0, 40, id="while it is scored"),
        pytest.param(66, 0, 64, id="while it decodes"),
        # Of the 16 pages, it has left 8 in the cache. The other sequence takes 11.
        pytest.param(66, 88, 64, id="and the pages behind the window are evicted"),
        pytest.param(66, None, 0, id="and the cache is cleared"),
    ],
)
def test_it_resumes_with_the_same_bits(client, session, undisturbed, computed, other_tokens, hit):
    session.step(step(admit=[admit(1, PROMPT, **SAMPLING)]))
    before = run(session, 1, computed)
    assert client.load().used_pages < computed // PAGE
    session.step(step(preempt=[1]))
    if other_tokens:
        session.step(step(admit=[admit(2, prompt(other_tokens, start=500), max_tokens=1)]))
        run(session, 2)
        session.step(step(release=[2]))
    elif other_tokens is None:
        client.clear_cache()
    after = run(session, 1)

    assert after[0].computed_tokens - after[0].run_tokens == hit
    assert after[-1].finish_reason == pb.FINISH_REASON_LENGTH
    results = before + after
    assert [token for r in results for token in r.token_ids] == undisturbed["token_ids"]
    assert [logprob for r in results for logprob in r.logprobs] == undisturbed["logprobs"]
    scores = [logprob for r in results for logprob in r.prompt_logprobs.logprobs]
    assert scores == undisturbed["prompt_logprobs"][1:]


@pytest.mark.parametrize(
    ("variant", "drafts", "fewest_pages"),
    [
        pytest.param(None, False, 4, id="plain"),
        pytest.param(None, True, 5, id="drafts"),
        pytest.param(MIXED, False, 7, id="cache groups"),
        pytest.param(MIXED, True, 8, id="cache groups and drafts"),
        pytest.param(GPT_OSS, True, 16, id="experts and sinks"),
    ],
)
def test_the_example_runs_jobs_that_outgrow_the_cache(
    lockstep, windowed, tmp_path, variant, drafts, fewest_pages
):
    model = checkpoints.write(variant, tmp_path / "mixed") if variant else windowed
    requests = [
        {"prompt": prompt(length), "max_tokens": count, "seed": length, "ignore_eos": True}
        for length, count in [(80, 10), (3, 60), (5, 4), (70, 3), (30, 30)]
    ]
    flags = [*EXTERNAL, *SMALL, "--num-gpu-blocks-override", fewest_pages]
    flags += ["--ngram", "--fixed-speculation"] * drafts
    with serving.serve(lockstep, model, tmp_path, *flags) as server, server.client() as client:
        scheduler = Scheduler(client)
        jobs = [
            scheduler.submit(r.pop("prompt"), pb.SamplingParams(**r)) for r in map(dict, requests)
        ]
        assert len(list(scheduler.run())) == len(jobs)
    assert [(job.token_ids, job.logprobs) for job in jobs] == [
        (want["token_ids"], want["logprobs"]) for want in lockstep.generate(model, requests)
    ]
