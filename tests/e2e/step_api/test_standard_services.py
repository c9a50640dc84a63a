"""Health and reflection, through the clients that gRPC's own packages and grpcurl have."""

import json
import shutil
import subprocess

import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from serving import KEY, TIMEOUT, Code, admit, refused, step, wait_for

from lockstep import pb

Health = health_pb2.HealthCheckResponse
SERVICES = [
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
    "lockstep.v1.Lockstep",
]


def asking(service=""):
    return health_pb2.HealthCheckRequest(service=service)


def test_health_needs_no_key(client):
    health = health_pb2_grpc.HealthStub(client.channel)
    for service in ("", "lockstep.v1.Lockstep"):
        assert health.Check(asking(service)).status == Health.SERVING
    with refused(Code.NOT_FOUND):
        health.Check(asking("lockstep.v2.Lockstep"))
    assert next(health.Watch(asking("lockstep.v2.Lockstep"))).status == Health.SERVICE_UNKNOWN


def test_health_follows_the_life_of_the_server(start, tmp_path, monkeypatch):
    # The workers cannot start until the test lets them.
    gate = tmp_path / "gate"
    wait = f'until [ -e "{gate}" ]; do sleep 0.05; done'
    (tmp_path / "mpirun").write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("mpirun")} "$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with start(ready=False) as server, server.client() as client:
        watch = health_pb2_grpc.HealthStub(client.channel).Watch(asking(), TIMEOUT)
        assert next(watch).status == Health.NOT_SERVING
        with refused(Code.UNAVAILABLE, "loading"):
            client.info()
        gate.touch()
        assert next(watch).status == Health.SERVING

        request = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 50, "ignore_eos": True})
        # The open request keeps the server up. grpcio can lose a call that races its exit.
        with server.frozen():
            answer = client.stub.Generate(request, TIMEOUT, client.metadata)
            wait_for(lambda: client.load().steps_in_flight > 0)
            server.process.terminate()
            assert next(watch).status == Health.NOT_SERVING
            with refused(Code.UNAVAILABLE):
                next(client.generate(request))
        next(answer)
        assert len(list(answer)) == 49
        with refused(Code.UNAVAILABLE):
            next(watch)
        assert server.process.wait(TIMEOUT) == 0


@pytest.fixture(params=["v1", "v1alpha"])
def reflect(client, request):
    call = client.channel.stream_stream(
        f"/grpc.reflection.{request.param}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )

    def ask(*questions):
        requests = [reflection_pb2.ServerReflectionRequest(host="h", **q) for q in questions]
        replies = list(call(iter(requests), metadata=client.metadata))
        assert [reply.original_request for reply in replies] == requests
        return replies

    return ask


def file_of(reply):
    (packed,) = reply.file_descriptor_response.file_descriptor_proto
    return descriptor_pb2.FileDescriptorProto.FromString(packed)


def test_reflection_lists_the_services_and_finds_every_kind_of_symbol(reflect):
    (listing,) = reflect({"list_services": ""})
    assert sorted(s.name for s in listing.list_services_response.service) == SERVICES
    replies = reflect(*({"file_containing_symbol": name} for name in SERVICES))
    assert [f"{f.package}.{f.service[0].name}" for f in map(file_of, replies)] == SERVICES
    names = ["Lockstep.Step", "Run", "Run.tokens", "CacheEvent.Kind", "FINISH_REASON_STOP"]
    questions = [{"file_containing_symbol": f"lockstep.v1.{name}"} for name in names]
    for reply in reflect(*questions, {"file_by_filename": pb.DESCRIPTOR.name}):
        assert file_of(reply).name == pb.DESCRIPTOR.name
    (none,) = reflect({"all_extension_numbers_of_type": "lockstep.v1.Run"})
    assert none.all_extension_numbers_response.base_type_name == "lockstep.v1.Run"


def test_reflection_answers_what_it_cannot_find_inside_the_stream(reflect):
    replies = reflect(
        {"file_containing_symbol": "lockstep.v1.Ru"},
        {"file_containing_symbol": "lockstep.v1.Run\0"},
        {"file_by_filename": "lockstep.v1.Run"},
        {"file_containing_extension": {"containing_type": "lockstep.v1.Run"}},
        {"all_extension_numbers_of_type": "lockstep.v1.Lockstep"},
        {},
    )
    codes = [Code.NOT_FOUND] * 5 + [Code.INVALID_ARGUMENT]
    assert [reply.error_response.error_code for reply in replies] == [c.value[0] for c in codes]


def messages(descriptors):
    for message in descriptors:
        yield message
        yield from messages(message.nested_type)


def test_the_python_stubs_are_those_of_the_proto_that_the_server_was_built_from(reflect):
    served = file_of(reflect({"file_by_filename": pb.DESCRIPTOR.name})[0])
    served.ClearField("source_code_info")
    for message in messages(served.message_type):
        for field in message.field:
            field.ClearField("json_name")
    stubs = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    assert served == stubs, "run python/generate.sh"


def test_every_field_value_and_call_has_a_comment(reflect):
    served = file_of(reflect({"file_by_filename": pb.DESCRIPTOR.name})[0])
    # A path of even length that ends in (2, i) is a field, an enum's value or a method.
    members = [
        p
        for p in served.source_code_info.location
        if len(p.path) in (4, 6) and p.path[-2] == 2 and p.path[0] in (4, 5, 6)
    ]
    assert len(members) > 150
    assert [f"line {p.span[0] + 1}" for p in members if not p.leading_comments] == []


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")
def test_grpcurl_lists_the_services_and_runs_a_step_by_reflection_alone(external, session):
    def grpcurl(*args, data=None):
        target = external.address.replace("unix:", "unix://")
        command = ["grpcurl", "-plaintext", "-H", f"authorization: Bearer {KEY}"]
        command += ["-d", json.dumps(data)] if data is not None else []
        return subprocess.check_output([*command, target, *args], text=True, timeout=TIMEOUT)

    assert grpcurl("list").split() == SERVICES
    assert "wholly or not at all" in grpcurl("describe", "lockstep.v1.Lockstep.Step")
    want = session.step(step([(1, 3)], admit=[admit(1, [4, 5, 6])])).results[0]

    attached = json.loads(grpcurl("lockstep.v1.Lockstep/Attach", data={"take_over": True}))
    request = {
        "session_id": attached["sessionId"],
        "number": attached["nextStep"],
        "admit": [{"sequence_id": 2, "prompt_token_ids": [4, 5, 6], "sampling": {"seed": 7}}],
        "run": [{"sequence_id": 2, "tokens": 3}],
    }
    reply = json.loads(grpcurl("lockstep.v1.Lockstep/Step", data=request))
    assert reply["results"][0]["tokenIds"] == want.token_ids
