"""The same calls over gRPC, under both schedulers."""

import concurrent.futures

import grpc
import pytest
import rl_server
import trials

from lockstep import Client, pb

pytestmark = pytest.mark.cpu

GREEDY = pb.SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)


def connect(server, key=None):
    return Client(server.await_log(r"gRPC on (\S+)")[1], key, rl_server.TIMEOUT)


def code_of(call, *arguments):
    with pytest.raises(grpc.RpcError) as refusal:
        call(*arguments)
    return refusal.value.code()


def test_generate_names_its_weights_and_can_be_aborted(server, folders, fresh, tmp_path):
    with connect(server) as client:
        assert code_of(client.update_weights_from_disk, str(tmp_path)) == grpc.StatusCode.NOT_FOUND
        assert client.sleep(drop_weights=True).needs_weights
        assert code_of(client.resume) == grpc.StatusCode.FAILED_PRECONDITION
        state = client.wake_up(only_weights=True)
        assert (state.paused, state.weights_asleep, state.kv_cache_asleep) == (True, False, True)
        client.update_weights_from_disk(str(folders[1]), "second")
        state = pb.ControlState(fingerprint=fresh[1][0], weight_version="second")
        assert client.wake_up() == client.control_state() == state
        assert client.info().fingerprint == fresh[1][0]

        client.pause(pb.PAUSE_MODE_KEEP)
        replies = client.generate(pb.GenerateRequest(prompt_token_ids=[1], sampling=GREEDY))
        server.await_open(1)
        server.sample_a_little()
        first = next(replies)
        assert (first.fingerprint, first.weight_version) == (fresh[1][0], "second")
        assert client.abort_requests([first.start.request_id]) == 1
        assert list(replies)[-1].finish_reason == pb.FINISH_REASON_ABORT


def test_an_external_scheduler_sees_only_a_slow_step(start, server, folders, fresh):
    def run(tokens=1, **more):
        return session.step(pb.StepRequest(run=[pb.Run(sequence_id=1, tokens=tokens)], **more))

    flags = ["--scheduler", "external", "--grpc", ":0", "--api-key", "a", "--api-key", "b"]
    with (
        start(*flags) as external,
        connect(external, "a") as client,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        with connect(external, "b") as other:
            assert code_of(other.pause) == grpc.StatusCode.PERMISSION_DENIED
        session = client.attach()
        admit = pb.Admit(sequence_id=1, prompt_token_ids=trials.PREFIX, sampling=GREEDY)
        replies = [run(len(trials.PREFIX), admit=[admit])]
        assert code_of(client.pause) == grpc.StatusCode.FAILED_PRECONDITION
        for begin, end in [
            (client.pause, lambda: None),
            (client.sleep, lambda: None),
            (client.pause, lambda: client.update_weights_from_disk(str(folders[1]))),
        ]:
            begin(pb.PAUSE_MODE_KEEP)
            step = pool.submit(run)
            rl_server.wait_until(lambda: client.load().steps_in_flight, "the step is accepted")
            end()
            assert not step.done()
            client.wake_up()
            replies.append(step.result())
    assert [reply.fingerprint for reply in replies] == [fresh[0][0]] * 3 + [fresh[1][0]]
    found = [(r.results[0].token_ids[0], r.results[0].logprobs[0]) for r in replies]
    old = server.complete(prompt=trials.PREFIX, max_tokens=3, temperature=0)
    server.update(folders[1])
    new = server.complete(
        prompt=trials.PREFIX + old["choices"][0]["token_ids"], max_tokens=1, temperature=0
    )
    expected = [pair for r in (old, new) for pair in zip(*trials.answers_of(r)[0], strict=True)]
    assert found == [(token, pytest.approx(score, rel=1e-7)) for token, score in expected]


def test_the_calls_need_the_flag(start):
    with start("--grpc", ":0", updates=False) as server, connect(server) as client:
        assert code_of(client.pause) == grpc.StatusCode.FAILED_PRECONDITION
