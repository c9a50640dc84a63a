"""Starting, stopping and failing; flags and variables; metrics and the log."""

import json
import os
import re
import shutil
import signal
import socket
import time

import checkpoints
import numpy as np
import openai
import psutil
import pytest
from api_server import CHAT, COMPLETIONS, ENDLESS, HELLO, NAME, TIMEOUT, Reply, encode, wait_until

SHORT = {"prompt": "a", "max_tokens": 30, "ignore_eos": True, "seed": 1}


def await_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)), "the workers have gone")


@pytest.fixture
def gated(tmp_path):
    """An environment in which the workers start only once the file `gate` has been written."""
    mpirun = tmp_path / "mpirun"
    os.mkfifo(tmp_path / "gate")
    mpirun.write_text(f'#!/bin/sh\ncat {tmp_path}/gate\nexec {shutil.which("mpirun")} "$@"\n')
    mpirun.chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


def test_a_signal_while_the_model_loads_is_a_clean_stop(start, gated, tmp_path):
    with start(ready=False, env=gated) as server, open(tmp_path / "gate", "w"):
        server.process.terminate()
        server.process.wait(TIMEOUT)
    assert "ready" not in server.log() and "error" not in server.log()


def test_probes_fail_while_the_model_loads(start, gated, tmp_path):
    with start(ready=False, env=gated) as server:
        for reply in (server.get("/health"), server.get("/ready"), server.post(COMPLETIONS, SHORT)):
            assert "still loading" in reply.error(503)["message"] and reply.headers["Retry-After"]
        assert server.metrics()["generation_tokens_total"] == 0
        (tmp_path / "gate").write_text("")
        wait_until(lambda: server.get("/health").status == 200, "it is healthy")
        assert server.get("/ready").status == server.post(COMPLETIONS, SHORT).status == 200


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_lets_open_requests_finish(start, number):
    with start(prefix=["env", "--default-signal"]) as server:
        workers = server.workers()
        with server.frozen():
            plain, stream = (
                server.send(encode(COMPLETIONS, SHORT | {"stream": s})) for s in (False, True)
            )
            server.await_load(2)
            server.process.send_signal(number)
            server.await_log("stopping")
            assert server.get("/health").status == 200
            for reply in (server.get("/ready"), server.post(COMPLETIONS, SHORT)):
                assert "stopping" in reply.error(503)["message"]
        with plain, stream:
            assert Reply(plain).json()["usage"]["completion_tokens"] == 30
            assert len(Reply(stream).events()) == 30
        server.process.wait(TIMEOUT)
    await_gone(workers)


def test_the_drain_has_a_time_limit(start):
    with start("--shutdown-timeout", 0) as server, server.client() as client:
        stream = client.completions.create(model=NAME, prompt="a", stream=True, extra_body=ENDLESS)
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopped before the request had finished"):
            list(stream)
        server.process.wait(TIMEOUT)


def test_a_second_signal_stops_at_once(start):
    with start(status=-signal.SIGTERM) as server, server.send(encode(COMPLETIONS, ENDLESS)):
        workers = server.workers()
        server.await_load(1)
        server.process.terminate()
        server.await_log("stopping")
        time.sleep(1)  # Any sooner, it would count as the same signal.
    await_gone(workers)


def test_a_dead_worker_fails_open_requests_and_the_server(start):
    with start("--tp", 2, "--max-restarts", 0, status=1) as server:
        workers = server.workers()
        plain, stream = (
            server.send(encode(COMPLETIONS, ENDLESS | {"stream": s})) for s in (False, True)
        )
        server.await_load(2)
        with plain, stream, server.send(b"GET /ready HTTP/1.1\r\n") as probe:
            workers[1].kill()
            cause = rf"rank \d \(pid {workers[1].pid}\)"
            assert re.search(cause, Reply(plain).error(503)["message"])
            assert re.search(cause, Reply(stream).events()[-1]["error"]["message"])
            server.process.wait(TIMEOUT)
            assert probe.recv(1) == b""
    assert re.search("error: " + cause, server.log())
    await_gone(workers)


@pytest.mark.cpu
def test_under_mpirun(start, server):
    prefix = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    with start(prefix=prefix, status=None) as job:
        ranks = psutil.Process(job.process.pid).children(recursive=True)
        assert job.log().count("lives and dies with the job") == 1
        assert (
            job.post(COMPLETIONS, SHORT).json()["choices"]
            == server.post(COMPLETIONS, SHORT).json()["choices"]
        )
    await_gone(ranks)


def test_a_port_in_use_is_found_before_the_model_is_looked_at(lockstep, server):
    done = lockstep.run("serve", "/no/such/model", "--port", server.address[1], status=1)
    assert f"cannot listen on 127.0.0.1:{server.address[1]}: Address already in use" in done.stderr


MISTAKES = {
    "no model there": ([], {}, 1, "/no/such/model"),
    "port too high": (["--port", 65536], {}, 2, "from 0 to 65535"),
    "external scheduler alone": (["--scheduler", "external"], {}, 2, "needs --grpc"),
    "address without a port": (["--grpc", "127.0.0.1"], {}, None, "HOST:PORT or unix:PATH"),
    "impossible date": (["--chat-template-date", "2025-06-31"], {}, None, "must be a date"),
    "bad number in a variable": ([], {"LOCKSTEP_MAX_N": "many"}, 2, "LOCKSTEP_MAX_N: 'many'"),
    "bad switch in a variable": ([], {"LOCKSTEP_ENFORCE_EAGER": "2"}, 2, "is neither true nor"),
    "key that went missing": (
        [],
        {"LOCKSTEP_API_KEY": ""},
        2,
        "LOCKSTEP_API_KEY: the value is empty",
    ),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_what_cannot_work_is_refused_at_the_start(lockstep, case):
    flags, env, status, message = MISTAKES[case]
    done = lockstep.run("serve", "/no/such/model", "--port", 0, *flags, env=env, status=status)
    assert message in done.stderr and done.returncode in (1, 2)


def test_variables_set_flags_unless_the_command_line_does(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    env = {
        "LOCKSTEP_UDS": path,
        "LOCKSTEP_API_KEY": "sesame",
        "LOCKSTEP_MAX_MODEL_LEN": 40,
        "LOCKSTEP_ENABLE_PREFIX_CACHING": "false",
        "LOCKSTEP_NO_ENABLE_LOG_REQUESTS": "1",
        "LOCKSTEP_SERVED_MODEL_NAME": "overridden",
        "LOCKSTEP_HOST": "",
        "LOCKSTEP_VERSION": "1",
    }
    key = "Authorization: Bearer sesame"
    with start(env=env) as server:
        assert server.get("/v1/models").status == 401
        assert [m["id"] for m in server.get("/v1/models", key).json()["data"]] == [NAME]
        for _ in range(2):  # A chat goes on to the context's end.
            request = {"messages": HELLO * 3, "ignore_eos": True}
            usage = server.post(CHAT, request, key).json()["usage"]
            assert usage["total_tokens"] == 40
            assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert "id=" not in server.log() and not path.exists()


def test_a_template_of_ones_own_with_variables_and_a_date(start, tmp_path):
    (tmp_path / "template").write_text(
        "{% if refuse %}{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% for i in range(loops | default(0)) %}"
        "{% for j in range(loops) %}{% endfor %}{% endfor %}"
        "{{ strftime_now('%a %d %b %Y') }} {{ mood }} "
        "{{ messages[-1].tool_calls[0].function.arguments.x }}"
    )
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 5}'}}
    flags = ["--chat-template", tmp_path / "template", "--chat-template-date", "2024-02-29"]
    with start(*flags) as server:

        def chat(**variables):
            messages = [{"role": "assistant", "tool_calls": [call]}]
            request = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
            return server.post(CHAT, request | {"chat_template_kwargs": variables})

        assert "roles must alternate" in chat(refuse=True).error(400)["message"]
        assert chat(loops=100000).error(400)["param"] == "messages"
        ids = chat(mood="calm").json()["prompt_token_ids"]
        assert (
            server.post("/detokenize", {"tokens": ids}).json()["prompt"] == "Thu 29 Feb 2024 calm 5"
        )


def test_without_a_tokenizer_ids_go_in_and_come_out(start):
    with start("--skip-tokenizer-init", "--load-format", "dummy") as server:
        request = SHORT | {"prompt": [1, 2, 3], "logprobs": 1, "echo": True}
        (choice,) = server.post(COMPLETIONS, request).json()["choices"]
        events = server.post(COMPLETIONS, request | {"stream": True, "echo": False}).events()
        assert [e["choices"][0]["token_ids"] for e in events] == [[t] for t in choice["token_ids"]]
        assert (choice["text"], choice["logprobs"]["tokens"][0]) == ("", "token_id:1")
        for path, body in [
            (COMPLETIONS, SHORT),
            (COMPLETIONS, request | {"stop": "a"}),
            (CHAT, {"messages": HELLO}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [1]}),
        ]:
            assert "--skip-tokenizer-init" in server.post(path, body).error(400)["message"]


def test_a_model_without_a_template_or_bos_and_with_a_broken_token(start, tmp_path):
    variant = checkpoints.Variant(layers=1, vocab=300)
    folder = checkpoints.write(variant, tmp_path)
    tensors = checkpoints.make_tensors(variant)
    tensors["model.embed_tokens.weight"][0] = np.nan
    checkpoints.write_weights(folder, tensors)
    (folder / "tokenizer_config.json").write_text(json.dumps({}))
    with start(model=folder) as server:
        assert "--chat-template" in server.post(CHAT, {"messages": HELLO}).error(400)["message"]
        assert server.post(COMPLETIONS, {"prompt": ""}).error(400)["param"] == "prompt"
        broken = {"prompt": [[1], [0]], "logit_bias": {"0": -100}}
        assert "NaN" in server.post(COMPLETIONS, broken).error(500)["message"]
        events = server.post(COMPLETIONS, broken | {"stream": True}).events()
        assert events[-1]["error"]["type"] == "server_error"
        assert server.post(COMPLETIONS, broken | {"prompt": "a"}).status == 200


def test_a_few_ids_cannot_ask_for_a_huge_text(start, tmp_path):
    folder = checkpoints.write(checkpoints.Variant(layers=1, vocab=300), tmp_path)
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<s>", "<" * 1024))
    (folder / "tokenizer_config.json").write_text(json.dumps({}))
    ids = [298] * 16384
    with start(model=folder) as server:
        assert len(server.post("/detokenize", {"tokens": ids}).json()["prompt"]) == 16 << 20
        for route, field, more in [
            ("/detokenize", "tokens", {}),
            (COMPLETIONS, "prompt", {"echo": True}),
        ]:
            error = server.post(route, {field: [*ids, 97], **more}).error(400)
            assert error["param"] == field
            assert "stand for 16777217 bytes" in error["message"]


def test_an_external_scheduler_leaves_http_all_but_generation(start):
    with start("--scheduler", "external", "--grpc", "127.0.0.1:0") as server:
        for path, body in ((COMPLETIONS, SHORT), (CHAT, {"messages": HELLO})):
            assert "--scheduler external" in server.post(path, body).error(400)["message"]
        assert [server.get(path).status for path in ("/health", "/ready", "/v1/models")] == [
            200
        ] * 3
        assert server.post("/tokenize", {"prompt": "a"}).json()["count"] == 2
        server.await_load(0)


def test_metrics_count_what_was_served(start):
    name = 'a "quoted"\\\nname'
    flags = ["--num-gpu-blocks-override", 24, "--max-model-len", 384]
    with start(*flags, "--served-model-name", name) as server:
        request = {"prompt": list(range(40)), "max_tokens": 10, "ignore_eos": True}
        server.post(COMPLETIONS, request).json()
        server.post(COMPLETIONS, request | {"stream": True, "n": 2}).events()
        server.await_load(0)
        wanted = {
            "prompt_tokens_total": 80,
            "generation_tokens_total": 30,
            "prefix_cache_hits_total": 32,
            "request_success_total:length": 3,
            "time_to_first_token_seconds_count": 3,
            "time_to_first_token_seconds_bucket:+Inf": 3,
            "inter_token_latency_seconds_count": 27,
            "request_time_per_output_token_seconds_count": 3,
            "request_queue_time_seconds_count": 2,
            "e2e_request_latency_seconds_count": 3,
            "kv_cache_pages": 24,
            "num_preemptions_total": 0,
        }
        found = server.metrics()
        assert {key: found[key] for key in wanted} == wanted
        times = ["request_queue_time", "time_to_first_token", "e2e_request_latency"]
        sums = [found[f"{time}_seconds_sum"] for time in times]
        assert 0 < sums[0] < sums[1] < sums[2] < TIMEOUT

        with server.frozen():
            connection = server.send(encode(COMPLETIONS, request | {"n": 4, "max_tokens": 300}))
            server.await_load(4)
            assert server.metrics()["kv_cache_usage_perc"] > 0
        with connection:
            assert Reply(connection).status == 200
        assert server.metrics()["num_preemptions_total"] > 0


def test_a_request_gets_one_line_with_its_id_and_without_its_text(server):
    secret = "xyzzy"
    reply = server.post(COMPLETIONS, SHORT | {"prompt": secret}, "X-Request-Id: mine-1")
    assert (reply.json()["id"], reply.headers["X-Request-Id"]) == ("cmpl-mine-1", "mine-1")
    server.post(COMPLETIONS, {"prompt": [secret, 1]}, "X-Request-Id: mine-2").error(400)
    server.get(f"/nowhere?{secret}", "X-Request-Id: mine-3").error(404)
    odd = server.get("/v1/models", f"X-Request-Id: {secret} status=200").headers["X-Request-Id"]
    server.await_log(f"id=req-{odd}")
    lines = [
        re.sub(r"[\d.]+s\b", "T", line) for line in server.log().split("\n") if "mine-" in line
    ]
    tokens = reply.json()["usage"]["prompt_tokens"]
    assert lines == [
        f"lockstep: POST /v1/completions 200 id=cmpl-mine-1 prompt_tokens={tokens} cached_tokens=0 "
        "completion_tokens=30 first_token=T time=T",
        'lockstep: POST /v1/completions 400 id=cmpl-mine-2 field="prompt" time=T',
        'lockstep: HTTP 404 id=req-mine-3 method="GET" path="/nowhere" reason="there is no route '
        "/nowhere; the APIs are under /v1, with completions, chat/completions, responses, "
        'messages and models" time=T',
    ]
    assert secret not in server.log()
