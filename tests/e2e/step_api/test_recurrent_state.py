"""A model with recurrent layers: a scheduler that knows only pages and slots still drives it, and a
router still knows every hit."""

import checkpoints
import pytest
import serving
from serving import EXTERNAL, Code, admit, prompt, refused, step

from lockstep import pb
from scheduler import Scheduler

# Two layers keep 64 KiB and three inputs of the convolution, in tiles of 4 KiB. A page has 8 KiB.
PAGE, STATE_PAGES, SLOTS, PAGES = 16, 18, 3, 60
FLAGS = ["--max-num-seqs", SLOTS, "--num-gpu-blocks-override", PAGES + SLOTS * STATE_PAGES]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.write(checkpoints.TINY_RECURRENT, tmp_path_factory.mktemp("recurrent"))


@pytest.fixture(scope="module")
def external(lockstep, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpc")
    with serving.serve(lockstep, model, folder, *EXTERNAL, *FLAGS) as server:
        yield server


def test_the_states_of_all_slots_are_set_aside(external, client, session):
    info = client.info()
    assert (info.total_pages, info.state_pages) == (PAGES, STATE_PAGES)
    assert external.logged(r"as 288 tokens do: up to 3 sequences run at once, and their states")

    lengths = {1: 20 * PAGE, 2: 10 * PAGE, 3: 30 * PAGE + 1}
    admits = [admit(i, prompt(n, start=i), max_tokens=1) for i, n in lengths.items()]
    reply = session.step(step([(1, lengths[1]), (2, lengths[2])], admit=admits))
    assert reply.available_pages == client.load().available_pages == 30
    with refused(Code.RESOURCE_EXHAUSTED, "needs 31 pages and may have 30"):
        session.step(step([(3, lengths[3])]))
    assert session.step(step([(3, 30 * PAGE)])).available_pages == 0


def test_a_hit_ends_where_the_events_say_that_a_state_is(client, session):
    session.step(step([(1, 200)], admit=[admit(1, prompt(200), max_tokens=1)]))
    session.step(step(release=[1]))
    kinds = []
    for event in client.cache_events():
        if event.kind == event.KIND_SNAPSHOT_END:
            break
        kinds.append(event.kind)
    assert kinds.count(event.KIND_SNAPSHOT_PAGE) == 12
    assert kinds.index(event.KIND_STATE_STORED) == 10

    assert client.match_prefix(prompt(160)).cached_tokens == 0
    assert client.match_prefix(prompt(300)).cached_tokens == 160
    reply = session.step(step([(2, 1)], admit=[admit(2, prompt(300))]))
    assert (reply.results[0].cached_tokens, reply.results[0].computed_tokens) == (160, 161)
    client.clear_cache()
    assert client.match_prefix(prompt(300)).cached_tokens == 0


def test_a_fork_starts_from_the_latest_state_that_it_can(session):
    """Each fork has its parent's seed, and so must repeat it."""
    output = session.step(step([(1, 40)], admit=[admit(1, prompt(40))])).results[0].token_ids[:]
    for _ in range(4):
        output += session.step(step([(1, 1)])).results[0].token_ids

    def fork(count, tokens):
        request = step(
            [(2, tokens)], fork=[pb.Fork(sequence_id=2, parent_id=1, output_tokens=count)]
        )
        result = session.step(request).results[0]
        session.step(step(release=[2]))
        return result.cached_tokens, result.token_ids

    assert fork(0, 1) == (39, output[:1])
    assert fork(2, 1) == (39, [])
    assert fork(2, 3) == (39, output[2:3])

    # One that is not run at once keeps a copy, though its parent moves on and goes.
    session.step(step([(1, 1)], fork=[pb.Fork(sequence_id=2, parent_id=1, output_tokens=5)]))
    result = session.step(step([(2, 1)], release=[1])).results[0]
    assert (result.cached_tokens, len(result.token_ids)) == (44, 1)


def test_a_fork_takes_no_state_from_past_where_it_left_its_parent(session):
    def fork(child, parent, count, **fields):
        return [pb.Fork(sequence_id=child, parent_id=parent, output_tokens=count, **fields)]

    def decode(sequence, steps):
        return [session.step(step([(sequence, 126)])).results[0].logprobs[0] for _ in range(steps)]

    session.step(step(admit=[admit(1, prompt(126), max_tokens=20)]))
    decode(1, 8)
    session.step(step(fork=fork(2, 1, 8)))  # The parent now keeps its state after 133 tokens.
    session.step(step(fork=fork(3, 1, 3, seed=8)))  # It starts from the one saved after 128.
    logprobs = decode(3, 8)
    session.step(step(fork=fork(4, 3, 9)))
    assert decode(4, 1) == [logprobs[9 - 3]]


def test_the_example_gives_the_bits_of_a_batch(lockstep, model, client, session):
    requests = [
        {"prompt": prompt(170 + 37 * i), "max_tokens": 60, "seed": i, "ignore_eos": True}
        for i in range(10)
    ]
    scheduler = Scheduler(client)
    jobs = [
        scheduler.submit(
            r["prompt"], pb.SamplingParams(max_tokens=60, seed=r["seed"], ignore_eos=True)
        )
        for r in requests
    ]
    before = client.load()
    assert len(list(scheduler.run())) == len(jobs)
    after = client.load()
    assert after.preemptions_total > before.preemptions_total and after.available_pages == PAGES
    expected = lockstep.generate(model, requests, "--no-enable-prefix-caching")
    assert [(job.token_ids, job.logprobs) for job in jobs] == [
        (want["token_ids"], want["logprobs"]) for want in expected
    ]


def test_the_number_of_sequences_follows_from_the_cache(lockstep, model):
    def generate(pages, **options):
        flags = ["--num-gpu-blocks-override", pages, "--max-num-seqs", 8, "--max-tokens", 1]
        return lockstep.run("generate", model, "Hi", *flags, **options).stderr

    assert "--max-num-seqs is lowered from 8 to 2" in generate(3 * STATE_PAGES)
    assert "state takes 18 pages and its tokens at least one, but the cache has 18" in generate(
        STATE_PAGES, status=1
    )


def test_a_context_that_the_states_crowd_out_is_blamed_on_the_slots(lockstep, model):
    flags = [*EXTERNAL, *FLAGS, "--port", 0, "--grpc", ":0", "--max-model-len", PAGES * PAGE + 2]
    log = lockstep.run("serve", model, *flags, status=1).stderr
    assert "lower it, or set fewer recurrent states aside with --max-num-seqs" in log
