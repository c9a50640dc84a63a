"""Attach, Step, Steps and Sequences, through grpcio."""

import concurrent.futures

import checkpoints
import numpy as np
import pytest
from serving import (
    CONTEXT,
    EXTERNAL,
    PAGES,
    SLOTS,
    SMALL,
    STEP_TOKENS,
    Code,
    admit,
    json_tops,
    prompt,
    refused,
    serve,
    step,
    tops,
    wait_for,
)

from lockstep import Refused, pb

SAMPLED = {
    "max_tokens": 6,
    "min_tokens": 2,
    "temperature": 0.9,
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.001,
    "repetition_penalty": 1.5,
    "frequency_penalty": 0.5,
    "presence_penalty": -0.25,
    "logit_bias": {5: 3.0, 9: -100.0},
    "seed": -12345,
    "stop_token_ids": [2000],
    "ignore_eos": True,
    "logprobs": 3,
    "prompt_logprobs": 2,
    "cache_salt": "nul\0é",
}


@pytest.fixture(scope="module")
def expected(lockstep, model):
    return lockstep.generate(model, [{"prompt": prompt(20), **SAMPLED, "n": 2}])


def state(client):
    return list(client.sequences()), client.load()


def numbered(session, request, ahead=0):
    request.session_id, request.number = session.id, session.next_step + ahead
    return request


def call_step(client, request, timeout=60):
    return client.stub.Step(request, timeout, client.metadata)


def finish(session, sequence_id):
    results = [session.step(step([(sequence_id, 1)])).results[0]]
    return results if results[0].finish_reason else results + finish(session, sequence_id)


def test_chunks_and_decodes_report_progress_and_equal_a_batch(session, expected):
    first = session.step(step([(1, 13)], admit=[admit(1, prompt(20), **SAMPLED)]))
    assert (first.seeds, first.available_pages, first.available_slots) == ([-12345], 14, 3)
    assert first.timings.total_seconds > first.timings.device_seconds > 0
    assert first.timings.total_seconds > first.timings.host_seconds > 0
    results = [*first.results, *session.step(step([(1, 20)])).results, *finish(session, 1)]

    progress = [(r.run_tokens, r.computed_tokens, r.length, len(r.token_ids)) for r in results]
    assert progress == [(13, 13, 20, 0), (7, 20, 21, 1), *[(1, n, n + 1, 1) for n in range(21, 26)]]
    assert [r.finish_reason for r in results] == [0] * 6 + [pb.FINISH_REASON_LENGTH]
    want = expected[0]
    assert [token for r in results for token in r.token_ids] == want["token_ids"]
    assert [logprob for r in results for logprob in r.logprobs] == want["logprobs"]
    assert tops(top for r in results for top in r.top_logprobs) == json_tops(want["top_logprobs"])
    scores = [r.prompt_logprobs for r in results if r.HasField("prompt_logprobs")]
    assert [part.first_position for part in scores] == [1, 14]
    assert [logprob for part in scores for logprob in part.logprobs] == want["prompt_logprobs"][1:]
    assert tops(top for part in scores for top in part.top_logprobs) == json_tops(
        want["prompt_top_logprobs"][1:]
    )


def test_a_fork_is_another_choice_and_shares_pages(session, expected):
    session.step(step([(1, 20)], admit=[admit(1, prompt(20), **SAMPLED)]))
    forked = session.step(step(fork=[pb.Fork(sequence_id=2, parent_id=1, choice_index=1)]))
    assert forked.available_pages == PAGES - 4
    results = finish(session, 2)
    assert results[0].cached_tokens == 19
    assert [r.token_ids[0] for r in results] == expected[1]["token_ids"] != expected[0]["token_ids"]


@pytest.mark.parametrize("seed", [None, -1])
def test_a_drawn_seed_is_reported_and_repeats_the_output(session, seed):
    seeds = session.step(step(admit=[admit(i, [3], seed=seed) for i in (1, 2)])).seeds
    assert seeds[0] != seeds[1]
    session.step(step(admit=[admit(3, [3], seed=seeds[0])]))
    outputs = [[r.token_ids[0] for r in finish(session, i)] for i in (1, 2, 3)]
    assert outputs[0] == outputs[2] != outputs[1]


def test_a_finished_sequence_is_a_no_op_until_it_is_released(session, client):
    stops = admit(1, [3], logit_bias={77: 100}, stop_token_ids=[77])
    with session.pipeline() as steps:
        steps.send(step([(1, 1)], admit=[stops]))
        steps.send(step([(1, 1)]))
        last, behind = steps.receive().results[0], steps.receive().results[0]
    later = session.step(step([(1, 1)])).results[0]
    assert (last.token_ids, last.finish_reason, last.skipped) == (
        [77],
        pb.FINISH_REASON_STOP,
        False,
    )
    for result in (behind, later):
        assert (result.token_ids, result.run_tokens, result.skipped) == ([], 0, True)
        assert result.finish_reason == pb.FINISH_REASON_STOP
    assert session.step(step(release=[1])).available_pages == PAGES
    assert list(client.sequences()) == []


def test_logits_that_are_not_finite_end_their_sequence_and_no_other(lockstep, tmp_path):
    variant = checkpoints.Variant(layers=1, vocab=300)
    model = checkpoints.write(variant, tmp_path / "model")
    tensors = checkpoints.make_tensors(variant)
    tensors["model.embed_tokens.weight"][0] = np.nan
    checkpoints.write_weights(model, tensors)
    with serve(lockstep, model, tmp_path, *EXTERNAL) as server, server.client() as client:
        session = client.attach("test")
        alone = session.step(step([(1, 2)], admit=[admit(1, [5, 6])])).results[0]
        admits = [admit(2, [5, 0]), admit(3, [5, 6])]
        broken, beside = session.step(step([(2, 2), (3, 2)], admit=admits)).results
        assert (broken.finish_reason, broken.token_ids) == (pb.FINISH_REASON_ERROR, [])
        assert (beside.finish_reason, len(beside.token_ids)) == (0, 1)
        assert (beside.token_ids, beside.logprobs) == (alone.token_ids, alone.logprobs)
        again = session.step(step([(2, 1)])).results[0]
        assert (again.finish_reason, again.skipped) == (pb.FINISH_REASON_ERROR, True)
        released = session.step(step(release=[1, 2, 3]))
        assert released.available_pages == client.info().total_pages


def test_sequences_lists_all_that_a_new_scheduler_needs(session, client, expected):
    admits = [admit(2**64 - 1, prompt(20), **SAMPLED), admit(0, prompt(9)), admit(5, [3])]
    admits.append(pb.Admit(sequence_id=6, prompt_token_ids=prompt(90), choice_index=4))
    seeds = session.step(step([(2**64 - 1, 20), (0, 4), (5, 1)], admit=admits)).seeds
    session.step(step(preempt=[5]))

    listed = list(client.sequences())
    assert [
        (s.sequence_id, s.length, s.computed_tokens, s.remaining_tokens, s.pages, s.has_slot)
        for s in listed
    ] == [
        (0, 9, 4, 5, 1, True),
        (5, 2, 0, 2, 0, False),
        (6, 90, 0, 90, 0, False),
        (2**64 - 1, 21, 20, 1, 3, True),
    ]
    assert listed[3].sampling == pb.SamplingParams(**SAMPLED)
    assert listed[3].prompt_token_ids == prompt(20)
    assert listed[3].token_ids == expected[0]["token_ids"][:1]
    defaults = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    defaults |= {"frequency_penalty": 0, "presence_penalty": 0}
    assert listed[2].sampling == pb.SamplingParams(max_tokens=6, seed=seeds[3], **defaults)
    assert listed[2].choice_index == 4
    brief = list(client.sequences(omit_token_ids=True))[3]
    assert (brief.prompt_token_ids, brief.token_ids, brief.prompt_length) == ([], [], 20)


def test_sequences_come_in_pages_and_their_number_is_bounded(session, client):
    most = client.info().limits.max_live_sequences
    session.step(step(admit=[admit(0, prompt(20), max_tokens=1)]))
    for first in range(1, most, 50_000):
        ids = range(first, min(first + 50_000, most))
        session.step(step(fork=[pb.Fork(sequence_id=i, parent_id=0) for i in ids]))
    page = client.stub.Sequences(pb.SequencesRequest(), metadata=client.metadata)
    assert page.ByteSize() < 4 << 20 and page.next_id == len(page.sequences)
    assert page.next_step == session.next_step
    assert [s.sequence_id for s in client.sequences()] == list(range(most))
    with refused(Code.RESOURCE_EXHAUSTED, f"sequence {most} ", "live sequences", "1 short"):
        session.step(step(admit=[admit(most, [1])]))
    session.step(step(release=[7], admit=[admit(most, [1])]))


@pytest.mark.slow
def test_the_tokens_of_live_sequences_are_bounded(start):
    with start(*EXTERNAL, "--max-model-len", 4096) as server, server.client() as client:
        most = client.info().limits.max_live_tokens // 4096
        session = client.attach()
        session.step(step(admit=[admit(0, [1], max_tokens=4095)]))
        forks = [pb.Fork(sequence_id=i, parent_id=0) for i in range(1, most + 1)]
        with refused(Code.RESOURCE_EXHAUSTED, f"sequence {most} ", "max_tokens", "4096 short"):
            session.step(step(fork=forks))
        session.step(step(fork=forks[:-1]))
        session.step(step(release=[1], fork=forks[-1:]))


def from_the_future(message):
    message.MergeFromString(b"\x98\x06\x01")  # Field 99 is 1.
    return message


def bad_admit(tokens=(1,), **sampling):
    return step(admit=[admit(9, tokens, **sampling)])


INVALID, FULL = Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED
# Sequences 1 and 2 hold 5 pages and a slot each. 3 is waiting, and needs 8 pages.
REFUSALS = {
    "run unknown": (step([(1, 1), (9, 1)]), Code.NOT_FOUND, "run sequence 9"),
    "release unknown": (step(release=[1, 9]), Code.NOT_FOUND, "release sequence 9"),
    "preempt unknown": (step(preempt=[1, 9]), Code.NOT_FOUND, "preempt sequence 9"),
    "fork unknown": (step(fork=[{"sequence_id": 8, "parent_id": 9}]), Code.NOT_FOUND, "sequence 9"),
    "run twice": (step([(1, 1), (1, 1)]), INVALID, "sequence 1"),
    "release and run": (step([(1, 1)], release=[1]), INVALID, "sequence 1"),
    "admit a live id": (step(admit=[admit(2, [1])]), Code.ALREADY_EXISTS, "sequence 2"),
    "admit twice": (step(admit=[admit(9, [1])] * 2), Code.ALREADY_EXISTS, "sequence 9"),
    "fork to a live id": (
        step(fork=[{"sequence_id": 2, "parent_id": 1}]),
        Code.ALREADY_EXISTS,
        "sequence 2",
    ),
    "fork past the output": (
        step(fork=[{"sequence_id": 9, "parent_id": 1, "output_tokens": 2**32 - 1}]),
        INVALID,
        "sequence 1",
    ),
    "negative token": (bad_admit([-1]), INVALID, "sequence 9", "token id -1"),
    "token past the vocabulary": (bad_admit([2100]), INVALID, "sequence 9", "0 to 2099"),
    "bad stop token": (bad_admit(stop_token_ids=[-1]), INVALID, "sequence 9", "stop_token_ids"),
    "bad bias": (bad_admit(logit_bias={2100: 1}), INVALID, "sequence 9", "logit_bias"),
    "empty prompt": (bad_admit([]), INVALID, "sequence 9", "empty"),
    "past the context": (bad_admit(prompt(90)), INVALID, "sequence 9", f"is {CONTEXT}"),
    "huge max_tokens": (bad_admit(max_tokens=2**32 - 1), INVALID, "sequence 9", "max_tokens"),
    "huge logprobs": (bad_admit(logprobs=2**32 - 1), INVALID, "sequence 9", "logprobs"),
    "NaN": (bad_admit(temperature=float("nan")), INVALID, "sequence 9", "temperature"),
    "long salt": (bad_admit(cache_salt="s" * 1025), INVALID, "sequence 9", "cache_salt"),
    "unknown parameter": (
        step(admit=[{"prompt_token_ids": [1], "sampling": from_the_future(pb.SamplingParams())}]),
        INVALID,
        "field 99 of SamplingParams",
    ),
    "unknown choice": (from_the_future(step()), INVALID, "field 99 of StepRequest"),
    "no tokens": (step([(1, 0)]), INVALID, "0 tokens of sequence 1"),
    "more tokens than it has": (step([(3, 61)]), INVALID, "61 tokens of sequence 3"),
    "more tokens than a step has": (
        step([(1, 30), (3, STEP_TOKENS - 27)]),
        INVALID,
        "sequence 3",
        "3 short",
    ),
    "too few pages": (step([(1, 1), (3, 60)]), FULL, "sequence 3", "8 pages", "2 short"),
    "too few slots": (
        step([(3, 1), (8, 1), (9, 1)], admit=[admit(8, [1]), admit(9, [2])]),
        FULL,
        "sequence 9",
        "slots",
        "1 short",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(session, client, name):
    request, code, *words = REFUSALS[name]
    session.step(step([(1, 35)], admit=[admit(1, prompt(35)), admit(3, prompt(60, 200))]))
    session.step(step([(2, 35)], admit=[admit(2, prompt(35, 100))]))
    before = state(client)
    with refused(code, *words):
        session.step(request)
    with session.pipeline() as steps:
        steps.send(request)
        with refused(code, *words):
            steps.receive()
        assert state(client) == before
        steps.send(step([(1, 1)]))
        assert steps.receive().results[0].length == 37


def test_a_refusal_in_a_stream_keeps_its_place_and_refuses_the_step_behind(session, client):
    requests = [
        numbered(session, step([(1, 3)], admit=[admit(1, prompt(3))])),
        numbered(session, step([(9, 1)]), 1),
        numbered(session, step([(1, 1)]), 2),
        numbered(session, step([(1, 1)]), 1),
        numbered(session, step(release=[1]), 2),
        step(number=77),
    ]
    replies = list(client.stub.Steps(iter(requests), metadata=client.metadata))
    assert [reply.number for reply in replies] == [request.number for request in requests]
    codes = [Code.OK, Code.NOT_FOUND, Code.OUT_OF_RANGE, Code.OK, Code.OK, Code.FAILED_PRECONDITION]
    assert [reply.refusal.code for reply in replies] == [code.value[0] for code in codes]
    assert f"behind step {session.next_step + 1}, which was refused" in replies[2].refusal.message
    assert replies[2].refusal.next_step == session.next_step + 1


@pytest.mark.parametrize(("back", "code"), [(1, Code.ALREADY_EXISTS), (3, Code.OUT_OF_RANGE)])
def test_a_used_number_ends_the_stream_before_the_steps_behind_it(session, client, back, code):
    session.step(step(admit=[admit(1, [3])]))
    session.step(step())
    requests = [numbered(session, step([(1, 1)]))]
    requests += [numbered(session, step(release=[1]), ahead) for ahead in range(1 - back, 2)]
    replies = client.stub.Steps(iter(requests), metadata=client.metadata)
    assert next(replies).results[0].length == 2
    with refused(code, f"the next is {session.next_step + 1}"):
        next(replies)
    assert [sequence.length for sequence in client.sequences()] == [2]


def test_the_pipeline_hands_back_both_refused_steps(session):
    requests = [step([(9, 1)]), step(admit=[admit(1, [1])])]
    with session.pipeline() as steps:
        for request in requests:
            steps.send(request)
        with pytest.raises(Refused) as caught:
            steps.receive()
        assert (caught.value.steps, steps.in_flight) == (requests, 0)
        steps.send(requests[1])
        assert steps.receive().seeds == [7]


def test_either_of_the_last_two_steps_can_be_sent_again(session, client):
    requests = [step(admit=[admit(1, [3])]), step([(1, 1)]), step([(1, 1)], admit=[admit(2, [4])])]
    replies = [session.step(request) for request in requests]
    before = state(client)
    assert [call_step(client, requests[i]) for i in (2, 1, 2)] == [replies[i] for i in (2, 1, 2)]
    assert list(client.stub.Steps(iter(requests[1:]), metadata=client.metadata)) == replies[1:]
    with refused(Code.OUT_OF_RANGE, f"the next is {session.next_step}"):
        call_step(client, requests[0])
    with refused(Code.OUT_OF_RANGE, f"the next is {session.next_step}"):
        call_step(client, numbered(session, step(), 1))
    with refused(Code.OUT_OF_RANGE):
        call_step(client, step(session_id=session.id))
    with refused(Code.ALREADY_EXISTS, "a different step"):
        call_step(client, numbered(session, step([(1, 2)]), -2))
    assert state(client) == before


def test_a_step_with_other_sampling_is_no_repeat(session, client):
    def request(fork_seed=1, **sampling):
        fork = pb.Fork(sequence_id=2, parent_id=1, seed=fork_seed)
        return step(admit=[admit(1, [3], **SAMPLED | sampling)], fork=[fork])

    reply = session.step(request())
    reordered = request(logit_bias={9: -100.0, 5: 3.0})
    assert call_step(client, numbered(session, reordered, -1)) == reply
    for other in (request(seed=8), request(logit_bias={9: 3.0, 5: -100.0}), request(fork_seed=2)):
        with refused(Code.ALREADY_EXISTS, "a different step"):
            call_step(client, numbered(session, other, -1))


def test_a_step_outlives_its_deadline_and_two_are_the_limit(external, session, client):
    session.step(step(admit=[admit(1, [3])]))
    first, second, third = (numbered(session, step([(1, 1)]), ahead) for ahead in range(3))
    with external.frozen():
        with refused(Code.DEADLINE_EXCEEDED):
            call_step(client, first, timeout=0.3)
        again = client.stub.Step.future(first, metadata=client.metadata)
        wait_for(lambda: client.load().steps_in_flight == 1)
        cancelled = client.stub.Step.future(second, metadata=client.metadata)
        wait_for(lambda: client.load().steps_in_flight == 2)
        assert cancelled.cancel()
        with refused(Code.FAILED_PRECONDITION, f"step {first.number} is still in flight"):
            call_step(client, third)
    replies = [again.result(), call_step(client, second), call_step(client, third)]
    assert [reply.results[0].length for reply in replies] == [2, 3, 4]


def test_a_stream_reads_a_third_step_only_when_the_first_is_done(external, session, client):
    session.step(step(admit=[admit(1, [3])]))
    with session.pipeline() as steps:
        with external.frozen():
            for _ in range(5):
                steps.send(step([(1, 1)]))
            wait_for(lambda: client.load().steps_in_flight == 2)
        assert [steps.receive().results[0].length for _ in range(5)] == [2, 3, 4, 5, 6]


def test_a_pipeline_that_reconnects_loses_and_repeats_nothing(external, session, client):
    session.step(step(admit=[admit(1, [3])]))
    with session.pipeline() as steps:
        with external.frozen():
            steps.send(step([(1, 1)]))
            steps.send(step([(1, 1)]))
            wait_for(lambda: client.load().steps_in_flight == 2)
            steps.reconnect()
        assert [steps.receive().results[0].length for _ in range(2)] == [2, 3]
    assert next(client.sequences()).length == 3


def test_a_new_scheduler_takes_over_and_hears_of_the_steps_in_flight(external, session, client):
    session.step(step(admit=[admit(1, [3])]))
    with external.client() as other, session.pipeline() as steps:
        with refused(Code.FAILED_PRECONDITION, "'test'", "take_over"):
            other.attach("rival")
        with concurrent.futures.ThreadPoolExecutor() as pool, external.frozen():
            steps.send(step([(1, 1)]))
            steps.send(step([(1, 1)]))
            wait_for(lambda: client.load().steps_in_flight == 2)
            attaching = pool.submit(other.attach, "rival", take_over=True)
            with refused(Code.ABORTED, "taken over"):
                steps.receive()
            assert not attaching.done()
        rival = attaching.result()
        assert rival.next_step == session.next_step
        output = [token for reply in rival.last_steps for token in reply.results[0].token_ids]
        assert len(output) == 2 and next(other.sequences()).token_ids == output
        with refused(Code.ABORTED):
            session.step(step([(1, 1)]))
        steps.reconnect()
        with refused(Code.ABORTED):
            steps.receive()
        assert rival.step(step([(1, 1)])).results[0].length == 4


def test_an_idle_server_needs_no_take_over_but_a_step_needs_a_session(session, client):
    assert client.attach().id not in (0, session.id)
    with refused(Code.FAILED_PRECONDITION, "Attach"):
        call_step(client, step(number=session.next_step))
    with refused(Code.INVALID_ARGUMENT, "name has 129 bytes"):
        client.attach("n" * 129)


def test_a_scheduler_may_finish_its_sequences_during_a_shutdown(start):
    with start(*EXTERNAL, *SMALL) as server, server.client() as client:
        session = client.attach()
        assert (session.next_step, session.last_steps) == (1, [])
        with session.pipeline() as steps:
            with server.frozen():
                steps.send(step([(1, 1)], admit=[admit(1, [3])]))
                wait_for(lambda: client.load().steps_in_flight == 1)
                server.process.terminate()
                server.logged("stopping")
                steps.send(step(admit=[admit(2, [3])]))
            assert steps.receive().available_slots == SLOTS - 1
            with refused(Code.UNAVAILABLE):
                steps.receive()
            steps.send(step([(1, 1)]))
            assert steps.receive().results[0].length == 3
        assert server.process.wait(60) == 0


def test_a_dead_worker_ends_the_stream_with_its_cause(start):
    flags = [*EXTERNAL, *SMALL, "--max-restarts", 0]
    with start(*flags, status=1) as server, server.client() as client:
        with client.attach().pipeline() as steps:
            worker = server.workers()[0]
            worker.suspend()
            steps.send(step([(1, 1)], admit=[admit(1, [3])]))
            wait_for(lambda: client.load().steps_in_flight == 1)
            worker.kill()
            with refused(Code.UNAVAILABLE, "rank 0"):
                steps.receive()
        server.process.wait(60)
