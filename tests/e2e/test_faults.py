"""Workers that die, freeze, hang or diverge, and answers that go on with the same bits.

The seeded test has 10 faults; `pytest tests/e2e/test_faults.py -k seeded --faults 100` has 100.
"""

import collections
import contextlib
import copy
import json
import random
import re
import shutil
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import checkpoints
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from openai_api.api_server import COMPLETIONS, ENDLESS, TIMEOUT, Reply, encode, serve, wait_until
from step_api import serving
from step_api.serving import admit, prompt, step

from lockstep import pb

STREAMS = 50
FIRST_TOKENS = "time_to_first_token_seconds_count"
DEADLY = {"prompt": [1, 2, 3], "max_tokens": 20, "ignore_eos": True, "seed": 666}
GIVEN_UP = "the workers failed each time that they ran this request"
PLAIN = [
    {"prompt": prompt(4 + 9 * i), "max_tokens": 20, "ignore_eos": True, "seed": i, "logprobs": 1}
    for i in range(3)
]
ENDLESS_GRAMMAR = {"regex": "([a-z]{1,5}[0-9] )+"}
PLAIN[2]["structured_outputs"] = ENDLESS_GRAMMAR


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="module")
def undisturbed(lockstep, model):
    return lockstep.generate(model, PLAIN)


@pytest.fixture
def faulty(lockstep, tmp_path, monkeypatch):
    """The build of tests/worker/wrap_faults.c. A file in tmp_path plants a fault."""
    program = copy.copy(lockstep)
    program.path = lockstep.build / "testbin" / "lockstep-faulty"
    monkeypatch.setenv("FAULTS", str(tmp_path))
    return program


class Job:
    """A server's processes and files, which are known by its TMPDIR."""

    def __init__(self):
        self.scratch = Path(tempfile.mkdtemp(prefix="lks-", dir="/tmp"))  # short, for a socket
        self.env = {"TMPDIR": self.scratch}
        self.folders = set()

    def processes(self):
        found = []
        for process in psutil.process_iter(["environ"]):
            env = process.info["environ"] or {}
            if any(env.get(name, "").startswith(str(self.scratch)) for name in ("TMPDIR", "A")):
                found.append(process)
                self.folders |= {Path(env[name]) for name in "AB" if name in env}  # a janitor's
        return found

    def roles(self):
        found = {}
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.cmdline()[1:2] == ["worker"]:
                    found[f"rank {process.environ().get('OMPI_COMM_WORLD_RANK')}"] = process
                elif process.name() in ("mpirun", "orterun", "prterun"):
                    found["mpirun"] = process
        return found

    def await_role(self, role, known=()):
        def look():
            process = self.roles().get(role)
            return process not in known and process

        return wait_until(look, f"there is a new {role}")


@pytest.fixture
def job():
    job = Job()
    try:
        yield job
        wait_until(lambda: not job.processes(), "no process is left")
        assert list(job.scratch.iterdir()) == []
        assert [folder for folder in job.folders if folder.exists()] == []
    finally:
        for process in job.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(job.scratch)


# The seeded test.


def random_requests(chance):
    """With shared prefixes, forks, scored prompts and masks, which a replay must all get right."""
    stems = [[chance.randrange(250) for _ in range(48)] for _ in range(5)]
    return [
        {
            "prompt": chance.choice(stems)[: chance.randrange(49)]
            + [chance.randrange(250) for _ in range(chance.randint(1, 60))],
            "max_tokens": chance.randint(40, 60),
            "temperature": chance.choice([0, 0.7, 1]),
            "n": chance.choice([1] * 9 + [2]),
            "echo": chance.random() < 0.1,
            "presence_penalty": chance.choice([0, 0.5]),
            "seed": seed,
            "logprobs": 1,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "structured_outputs": ENDLESS_GRAMMAR if seed % 5 == 0 else None,
        }
        for seed in range(STREAMS)
    ]


def read_answer(connection):
    """Each choice's text, tokens and log-probabilities, however they were cut into events."""
    answer = collections.defaultdict(list)
    with connection:
        events = Reply(connection).events()
    for event in events:
        assert "error" not in event, event
        for choice in event["choices"]:
            parts = {**choice, **(choice["logprobs"] or {})}
            for name in ("text", "token_ids", "token_logprobs", "top_logprobs", "finish_reason"):
                answer[choice["index"], name] += parts.get(name) or []
    return answer


class Saboteur:
    """Holds the workers still and lets them go in short bursts, so that a fault comes in the phase
    that was chosen for it, however fast or slow the machine is."""

    def __init__(self, server, job, chance):
        self.server, self.job, self.chance = server, job, chance
        self.restarts = 0
        self.struck = collections.Counter()

    def strike(self, phase, known=()):
        """Kills or freezes a process that is not among `known`."""
        role = self.chance.choice(["rank 0", "rank 1", "mpirun"])
        how = self.chance.choice(["kill", "freeze"])
        victim = self.job.await_role(role, known)
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill() if how == "kill" else victim.suspend()
        self.struck[phase, how, role.split()[0]] += 1
        self.restarts += 1
        return victim

    def await_restart(self):
        def restarted():
            assert self.server.process.poll() is None, self.server.log()[-4000:]
            return self.server.log().count("restarting the workers") >= self.restarts

        wait_until(restarted, "the fault is noticed")

    def strike_loading(self, known=()):
        self.strike("loading", known)
        self.await_restart()

    def await_ready(self):
        wait_until(lambda: self.server.get("/ready").status == 200, "it has recovered")
        self.restarts = self.server.log().count("restarting the workers")

    def progress(self):
        """The choices that are open, and all that ever had a token. Quicker than metrics()."""
        text = self.server.get("/metrics").body.decode()
        running, waiting, begun = (
            int(re.search(rf"^lockstep_{name}\S* (\d+)$", text, re.MULTILINE)[1])
            for name in ("num_requests_running", "num_requests_waiting", FIRST_TOKENS)
        )
        return running + waiting, begun

    def run_to_a_phase(self, brake, choices, before):
        """Leaves `brake`, a rank, suspended. Returns the phase, or None if a choice has ended."""
        goal = before + self.chance.choice([self.chance.randint(1, choices // 2), choices])
        wait_until(lambda: self.progress()[0] == choices or not brake.is_running(), "all are open")
        while (now := self.progress())[1] < goal:
            brake.resume()
            time.sleep(0.002)
            brake.suspend()
        if now[0] == choices:
            return "decode" if now[1] == before + choices else "prefill"

    def disturb(self, requests, faults):
        """Sends the requests, and has up to `faults` faults while all of them are open."""
        known, brake = self.job.processes(), self.job.await_role("rank 1")
        before, victim = self.progress()[1], None
        brake.suspend()
        streams = [self.server.send(encode(COMPLETIONS, request)) for request in requests]
        # On a very slow machine the brake itself is taken for a fault, which is not counted.
        with contextlib.suppress(psutil.NoSuchProcess):
            if phase := self.run_to_a_phase(brake, sum(r["n"] for r in requests), before):
                victim = self.strike(phase)
            if victim != brake:
                brake.resume()
        self.await_restart()
        if victim and faults > 1 and self.chance.random() < 0.4:
            self.strike_loading(known)
        self.await_ready()
        return streams


SMALL = checkpoints.Variant(hidden=32, heads=2, kv_heads=2, ffn=128, vocab=300)
WINDOWED = replace(SMALL, family="mistral", config={"sliding_window": 24})
SETUPS = {
    # checkpoint, flags, and its share of the faults
    "plain": (SMALL, [], 1),
    "match, with a window": (WINDOWED, ["--accept", "match", "--fixed-speculation"], 0.2),
    "cache groups": (
        checkpoints.with_windowed_layers(SMALL, 24),
        ["--accept", "match", "--fixed-speculation"],
        0.2,
    ),
    "recurrent state": (replace(checkpoints.TINY_RECURRENT, vocab=300), [], 0.2),
    "rejection": (SMALL, ["--accept", "rejection"], 0.2),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.slow
def test_seeded_faults_change_no_answer(lockstep, job, tmp_path, request, setup):
    variant, flags, share = SETUPS[setup]
    model = checkpoints.write(variant, tmp_path / "model")
    faults = round(share * request.config.getoption("--faults"))
    chance = random.Random(setup)
    requests = random_requests(chance)
    if flags:  # The draft is the model's first layer, which is right often enough.
        draft = checkpoints.write(replace(variant, layers=1), tmp_path / "draft")
        flags = [*flags, "--draft-model", draft]
    flags = [*flags, "--tp", 2, "--max-num-batched-tokens", 256, "--max-num-seqs", 64]
    flags += ["--heartbeat-timeout", 1, "--max-restarts", 1000, "--write-timeout", 3600]

    with serve(lockstep, model, tmp_path, *flags, ready=False, env=job.env) as server:
        saboteur = Saboteur(server, job, chance)
        if setup == "plain":
            saboteur.strike_loading()
        saboteur.await_ready()
        streams = [server.send(encode(COMPLETIONS, request)) for request in requests]
        expected = [read_answer(stream) for stream in streams]
        descriptors = psutil.Process(server.process.pid).num_fds()

        while (left := faults - saboteur.struck.total()) > 0:
            streams = saboteur.disturb(requests, left)
            assert [read_answer(stream) for stream in streams] == expected
        wait_until(
            lambda: psutil.Process(server.process.pid).num_fds() <= descriptors,
            "it has closed what it opened",
        )
    print(f"{faults} faults:", sorted(saboteur.struck.items()))
    assert all(len(answer[0, "token_logprobs"]) >= 40 for answer in expected)


# Faults from within.

PLANTED = {
    # flags, and what the log must say
    "hang.1": (
        ["--step-timeout", 1],
        r"no progress in 1 s \(--step-timeout\): .*rank 1 \(pid \d+\) on \S+ .* \(in step 5\);",
    ),
    "device-error.1": ([], r"rank 1.*: an uncorrectable ECC error \(in step [45]\);"),
    "diverge.0": (["--tp", 3], r"differ: rank 0 \(pid \d+\) on \S+ diverged \(in step 5\);"),
    "hang-in-test.1": (
        ["--startup-timeout", 2],
        r"if .*firewall.*lockstep doctor --tp 2.*\n.*no progress in 2 s .*while connecting",
    ),
    "wrong-collective.1": ([], r"rank 0.*all-to-all got wrong values from rank 1"),
}


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.slow
def test_a_fault_is_named_and_changes_no_answer(faulty, model, undisturbed, tmp_path, fault):
    flags, named = PLANTED[fault]
    (tmp_path / fault).touch()
    lines = "".join(json.dumps(request) + "\n" for request in PLAIN)
    done = faulty.run("generate", model, "--input", "-", "--tp", 2, *flags, input=lines)
    assert re.search(named, done.stderr), done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == undisturbed


def test_a_chat_goes_on(faulty, model, tmp_path):
    chat = ["chat", model, "--max-tokens", 8, "--ignore-eos", "--seed", 1]
    expected = faulty.run(*chat, input="Hi\nWhy?\n")
    (tmp_path / "device-error.0").touch()
    done = faulty.run(*chat, input="Hi\nWhy?\n")
    assert done.stdout == expected.stdout and "restarting" in done.stderr


@pytest.mark.slow
def test_a_deadly_request_fails_alone_in_a_batch(faulty, model, undisturbed):
    requests = [PLAIN[0], DEADLY | {"n": 5}, *PLAIN[1:]]  # Some choices wait for a slot.
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    flags = ["--tp", 2, "--max-num-seqs", 3]
    done = faulty.run("generate", model, "--input", "-", *flags, input=lines, status=1)
    others = [json.loads(line) for line in done.stdout.splitlines()]
    deadly = others.pop(1)
    assert GIVEN_UP in deadly["error"] and done.stderr.count("restarting") == 4
    assert [other | {"id": None} for other in others] == [r | {"id": None} for r in undisturbed]


@pytest.mark.slow
def test_a_deadly_request_fails_alone_over_http_and_spends_no_restarts(faulty, model, tmp_path):
    with serve(faulty, model, tmp_path, "--max-restarts", 4) as server:
        expected = server.post(COMPLETIONS, PLAIN[0]).json()["choices"]
        many = DEADLY | {"prompt": [[1, 2, 3], [4, 5, 6]], "n": 3}
        with server.frozen():
            deadly, other = (server.send(encode(COMPLETIONS, r)) for r in (many, PLAIN[0]))
            server.await_load(7)
        with deadly, other:
            assert GIVEN_UP in Reply(deadly).error(500)["message"]
            assert Reply(other).json()["choices"] == expected
        assert server.metrics()["worker_restarts_total"] == 4
        server.workers()[0].kill()
        assert server.post(COMPLETIONS, PLAIN[0]).json()["choices"] == expected


# The server meanwhile.


@pytest.fixture
def gate(tmp_path, job):
    """While this file exists, no workers start."""
    gate, mpirun = tmp_path / "gate", tmp_path / "bin" / "mpirun"
    mpirun.parent.mkdir()
    wait = f"while [ -e {gate} ]; do sleep 0.02; done"
    mpirun.write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("mpirun")} "$@"\n')
    mpirun.chmod(0o755)
    job.env["PATH"] = f"{mpirun.parent}:{psutil.Process().environ()['PATH']}"
    return gate


def interrupt(server, gate):
    gate.touch()
    server.workers()[0].kill()
    server.await_log("restarting the workers")


def test_probes_and_a_drain_during_a_recovery(lockstep, model, job, gate, tmp_path):
    with serve(lockstep, model, tmp_path, env=job.env) as server:
        expected = server.post(COMPLETIONS, PLAIN[0]).json()["choices"]
        interrupt(server, gate)
        assert "restarted" in server.get("/ready").error(503)["message"]
        assert server.get("/health").status == server.get("/v1/models").status == 200
        metrics = server.metrics()
        assert (metrics["workers_ready"], metrics["worker_restarts_total"]) == (0, 1)

        with server.send(encode(COMPLETIONS, PLAIN[0])) as waiting:
            server.await_load(1)
            server.process.terminate()
            server.await_log("stopping")
            gate.unlink()
            assert Reply(waiting).json()["choices"] == expected
        server.process.wait(TIMEOUT)
    assert re.search(r"rank 0 \(pid \d+\) on \S+ was killed .* \(after step 20\);", server.log())


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.slow
def test_a_recovery_does_not_hold_up_a_stop(lockstep, model, job, gate, tmp_path, signals):
    seconds, status = (0, 0) if signals == 1 else (1000, -signal.SIGTERM)
    flags = ["--shutdown-timeout", seconds]
    with serve(lockstep, model, tmp_path, *flags, env=job.env, status=status) as server:
        interrupt(server, gate)
        with server.send(encode(COMPLETIONS, ENDLESS | {"max_tokens": 99})) as waiting:
            server.await_load(1)
            server.process.terminate()
            server.await_log("stopping")
            if signals == 1:
                assert "server stopped before" in Reply(waiting).error(503)["message"]
            else:
                time.sleep(1)  # Any sooner, it would count as the same signal.
                server.process.terminate()
            server.process.wait(TIMEOUT)
    gate.unlink()


@pytest.mark.slow
def test_workers_that_cannot_start_are_tried_again_later(lockstep, model, job, gate, tmp_path):
    mpirun = tmp_path / "bin" / "mpirun"
    with serve(lockstep, model, tmp_path, env=job.env) as server:
        script = mpirun.read_text()
        mpirun.write_text("#!/bin/sh\nexit 7\n")
        server.workers()[0].kill()
        server.await_log("exited with status 7")
        mpirun.write_text(script)
        assert server.post(COMPLETIONS, PLAIN[0]).status == 200
        assert server.metrics()["worker_pause_seconds_total"] >= 1


@pytest.mark.slow
def test_a_signal_stops_a_chat_that_has_no_workers(lockstep, model, job, gate, tmp_path):
    mpirun = tmp_path / "bin" / "mpirun"
    mpirun.write_text(mpirun.read_text().replace("\n", f"\nPATH='{job.env['PATH']}'\n", 1))
    env = job.env | {"PATH": mpirun.parent}
    with lockstep.start("chat", model, env=env) as chat:
        try:
            assert any("KV cache" in line for line in chat.stderr)
            mpirun.unlink()
            job.await_role("rank 0").kill()
            print("Hi", file=chat.stdin, flush=True)
            assert any("mpirun is not on PATH" in line for line in chat.stderr)
            chat.terminate()
            assert chat.wait(10) == -signal.SIGTERM
        finally:
            chat.kill()


def test_restarts_are_bounded(lockstep, model, job, tmp_path):
    with serve(lockstep, model, tmp_path, "--max-restarts", 1, env=job.env, status=1) as server:
        server.workers()[0].kill()
        server.await_log("caught up")
        (worker,) = server.workers()
        worker.suspend()
        with server.send(encode(COMPLETIONS, PLAIN[0])) as request:
            server.await_load(1)
            worker.kill()
            assert "giving up after 1 restart" in Reply(request).error(503)["message"]
        server.process.wait(TIMEOUT)


@pytest.mark.slow
def test_new_workers_must_find_the_same_weights(lockstep, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with serve(lockstep, folder, tmp_path, status=1) as server:
        checkpoints.write("llama", folder, seed=1)
        server.workers()[0].kill()
        server.process.wait(TIMEOUT)
    assert re.search(r"error: rank 0 on \S+ read other weights", server.log())
    assert server.log().count("restarting") == 1


@pytest.mark.cpu
@pytest.mark.slow
def test_under_mpirun_a_killed_rank_ends_everything(lockstep, model, tmp_path):
    prefix = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    with serve(lockstep, model, tmp_path, prefix=prefix, status=None) as server:
        assert server.post(COMPLETIONS, PLAIN[0]).status == 200
        job = psutil.Process(server.process.pid)
        processes = job.children(recursive=True)
        next(p for p in job.children() if p.environ()["OMPI_COMM_WORLD_RANK"] == "1").kill()
        assert server.process.wait(TIMEOUT) != 0
    assert "restarting" not in server.log()

    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(running, processes)), "no process is left")


# An external scheduler.


def drive(server, client, first_id, fault):
    """Returns the replies to a hit, a fork, scoring and a preemption, with `fault` in flight."""
    a, b, c, d = range(first_id, first_id + 4)
    replies = []
    client.clear_cache()
    with client.attach(take_over=True).pipeline() as steps:
        steps.send(step([(a, 20)], admit=[admit(a, prompt(20))]))
        replies.append(steps.receive())
        with server.frozen() if not fault else contextlib.nullcontext():
            if fault:
                server.workers()[0].suspend()
            newcomers = [admit(b, prompt(19)), admit(c, prompt(9, 50), prompt_logprobs=1)]
            steps.send(step([(a, 1), (b, 19), (c, 5)], admit=newcomers))
            fork = pb.Fork(sequence_id=d, parent_id=b, seed=9)
            steps.send(step([(b, 1), (c, 4), (d, 1)], preempt=[a], fork=[fork]))
            wait_until(lambda: client.load().steps_in_flight == 2, "both are in flight")
            if fault:
                fault()
        replies += [steps.receive(), steps.receive()]
        steps.send(step([(b, 1), (c, 1), (d, 1)]))
        replies.append(steps.receive())
        steps.send(step(release=[a, b, c, d]))
        steps.receive()
    for reply in replies:
        reply.ClearField("number")
        reply.ClearField("timings")
    return replies


@pytest.mark.slow
def test_an_external_scheduler_sees_a_slow_step(faulty, model, job, gate, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", job.env["PATH"])
    flags = [*serving.EXTERNAL, *serving.SMALL]
    with serving.serve(faulty, model, tmp_path, *flags) as server, server.client() as client:
        health = health_pb2_grpc.HealthStub(client.channel).Watch(health_pb2.HealthCheckRequest())

        def fault():
            assert next(health).status == health_pb2.HealthCheckResponse.SERVING
            gate.touch()
            server.workers()[0].kill()
            assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert client.match_prefix(prompt(20)).cached_tokens == 16
            events = client.cache_events()
            next(events)
            gate.unlink()
            assert next(health).status == health_pb2.HealthCheckResponse.SERVING
            assert any(event.kind == pb.CacheEvent.KIND_CLEARED for event in events)

        assert drive(server, client, 1, None) == drive(server, client, 1, fault)

        session = client.attach(take_over=True)
        deadly = admit(1, prompt(12), seed=DEADLY["seed"])
        reply = session.step(step([(1, 12), (2, 3)], admit=[deadly, admit(2, prompt(3))]))
        failed, other = reply.results
        assert failed.finish_reason == pb.FINISH_REASON_ERROR and not failed.skipped
        assert GIVEN_UP in failed.error
        assert len(other.token_ids) == 1 and not other.error
        session.step(step(release=[1, 2]))
        health.cancel()
