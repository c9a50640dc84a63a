"""gRPC itself: keys, limits, framing, deadlines, pings and flow control."""

import contextlib
import struct

import grpc
import h2.errors
import pytest
import raw
from grpc_reflection.v1alpha import reflection_pb2
from raw import frame
from serving import EXTERNAL, KEY, Code, admit, prompt, refused, step, wait_for

from lockstep import pb

MIB = 1 << 20


@pytest.fixture
def connection(external):
    with raw.Connection(external.address) as connection:
        yield connection


@pytest.mark.parametrize("key", [None, "wrong", KEY[:-1], KEY + "x"])
def test_every_call_needs_the_key(external, key):
    paths = [f"/{m.containing_service.full_name}/{m.name}" for m in service_methods()]
    paths += ["/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", "/no.Such/Method"]
    with external.client(api_key=key) as client:
        for path in paths:
            with refused(Code.UNAUTHENTICATED, "authorization"):
                client.channel.unary_unary(path)(b"", metadata=client.metadata)


def service_methods():
    return pb.DESCRIPTOR.services_by_name["Lockstep"].methods


def test_a_compressed_request_is_refused(client):
    with refused(Code.UNIMPLEMENTED, "compressed"):
        list(
            client.channel.unary_stream("/lockstep.v1.Lockstep/Tokenize")(
                b"\x0a\x7f" + b"a" * 127,
                metadata=client.metadata,
                compression=grpc.Compression.Gzip,
            )
        )


# The method, headers, body, and the code and words of the answer.
BAD_CALLS = {
    "unknown method": ("Infos", {}, frame(b""), Code.UNIMPLEMENTED, "Lockstep/Infos"),
    "unknown service": ("/100%/Info", {}, frame(b""), Code.UNIMPLEMENTED, "/100%/Info"),
    "no request": ("Info", {}, b"", Code.UNIMPLEMENTED, "none"),
    "two requests": ("Info", {}, frame(b"") * 2, Code.UNIMPLEMENTED, "not more"),
    "half a header": ("Info", {}, b"\0\0", Code.INTERNAL, "middle"),
    "half a request": ("Steps", {}, frame(b"\x10\x01")[:-1], Code.INTERNAL, "middle"),
    "not protobuf": ("Step", {}, frame(b"\xff" * 9), Code.INTERNAL, "StepRequest"),
    "a million parts": ("Step", {}, frame(b"\x2a\0" * MIB), Code.RESOURCE_EXHAUSTED, "parts"),
    "bad timeout": ("Info", {"grpc-timeout": "1x"}, frame(b""), Code.INTERNAL, "grpc-timeout"),
    "no time": ("Info", {"grpc-timeout": "0n"}, frame(b""), Code.DEADLINE_EXCEEDED, "deadline"),
    "much metadata": ("Info", {"x": "x" * 20_000}, frame(b""), Code.RESOURCE_EXHAUSTED, "metadata"),
    "a long name for health": (
        "/grpc.health.v1.Health/Check",
        {},
        frame(b"\0" * 4097),
        Code.RESOURCE_EXHAUSTED,
        "4096",
    ),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_is_refused_and_its_connection_goes_on(connection, name):
    method, headers, body, code, words = BAD_CALLS[name]
    stream = connection.open(method, headers)
    connection.send(stream, body, end=True)
    got, message = connection.status(stream)
    assert got == code.value[0] and words in message
    stream = connection.open("Load")
    connection.send(stream, frame(b""), end=True)
    assert connection.status(stream) == (0, "")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({":method": "GET"}, "405"),
        ({"content-type": "application/json"}, "415"),
        ({"content-type": "application/grpc-web"}, "415"),
        ({"content-type": "application/grpc+proto"}, "200"),
    ],
)
def test_other_protocols_get_an_http_error(connection, headers, status):
    stream = connection.open("Load", headers)
    connection.send(stream, frame(b""), end=True)
    connection.status(stream)
    assert connection.headers[stream][":status"] == status


def test_http_1_is_hung_up_on(external, client):
    with raw.connect(external.address) as peer, contextlib.suppress(ConnectionResetError):
        peer.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while peer.recv(4096):
            pass
    assert client.info().api_version == 5


def test_a_request_may_come_a_byte_at_a_time(connection, client):
    stream = connection.open("Tokenize")
    for byte in frame(pb.TokenizeRequest(text="Hi there").SerializeToString()):
        connection.send(stream, bytes([byte]))
        connection.sync()
    connection.send(stream, b"", end=True)
    assert connection.status(stream) == (0, "")
    reply = pb.TokenizeResponse(token_ids=client.tokenize("Hi there"))
    assert connection.data[stream] == frame(reply.SerializeToString())


def test_a_message_over_the_limit_is_refused_for_its_header_alone(connection):
    stream = connection.open("Steps")
    connection.send(stream, struct.pack(">BI", 0, 64 * MIB + 1))
    assert connection.status(stream) == (
        8,
        f"the request has {64 * MIB + 1} bytes, but the limit is {64 * MIB}",
    )
    connection.wait(lambda: stream in connection.resets)


def test_grpcio_may_send_up_to_the_limit(client):
    def padded(size):  # with a field that Info does not know
        return (
            b"\x0a"
            + bytes([(size - 5) >> shift & 127 | 128 for shift in (0, 7, 14)] + [(size - 5) >> 21])
            + bytes(size - 5)
        )

    info = client.channel.unary_unary("/lockstep.v1.Lockstep/Info")
    assert info(padded(64 * MIB), metadata=client.metadata)
    with refused(Code.RESOURCE_EXHAUSTED, "limit"):
        info(padded(64 * MIB + 1), metadata=client.metadata)


def test_the_server_keeps_a_deadline_that_the_client_forgets(connection):
    unsent = connection.open("Info", {"grpc-timeout": "50m"})
    endless = connection.open("CacheEvents", {"grpc-timeout": "50000u"})
    connection.send(endless, frame(b""), end=True)
    assert [connection.status(stream)[0] for stream in (unsent, endless)] == [4, 4]


def test_a_deadline_frees_replies_that_are_not_read(connection):
    stream = connection.open("Tokenize", {"grpc-timeout": "2S"})
    text = pb.TokenizeRequest(text="\0" * 70_000)
    connection.send(stream, frame(text.SerializeToString()), end=True)
    connection.wait(lambda: stream in connection.resets)
    assert connection.resets[stream] == h2.errors.ErrorCodes.CANCEL


def test_pings_are_answered_however_often_they_come(connection):
    for _ in range(200):
        connection.sync()
    assert connection.pongs == 402


def test_a_scheduler_that_does_not_read_is_not_read_and_stalls_nobody(session, client, connection):
    request = step([(1, 60)], admit=[admit(1, prompt(60), prompt_logprobs=20)])
    reply = session.step(request)
    again = frame(
        step(
            [(1, 60)], admit=request.admit, session_id=session.id, number=request.number
        ).SerializeToString()
    )
    stream, sent = connection.open("Steps"), 0
    while (room := connection.window(stream) // len(again)) > 0:
        connection.send(stream, again * room)
        sent += room
        connection.sync()
        assert sent * len(again) < 2 * MIB, "the server takes requests without bound"

    assert session.step(step([(1, 1)])).results[0].length == 62
    beside = connection.open("Load")
    connection.send(beside, frame(b""), end=True)
    assert connection.status(beside) == (0, "")

    # What it has read is the backlog's worth, and it goes on when the client does.
    connection.h2.increment_flow_control_window(6 * MIB, stream)
    connection.wait(lambda: len(connection.data[stream]) > 6 * MIB)
    size = struct.unpack(">I", connection.data[stream][1:5])[0] + 5
    assert pb.StepResponse.FromString(connection.data[stream][5:size]) == reply
    assert connection.data[stream].startswith(connection.data[stream][:size] * (6 * MIB // size))


def test_one_connection_can_hold_only_so_much(start):
    with start("--grpc-max-message-bytes", MIB) as server, server.client() as client:
        assert client.info().limits.max_message_bytes == MIB
        with raw.Connection(server.address) as connection:
            streams = []
            for _ in range(70):
                streams.append(connection.open("Tokenize"))
                connection.send(streams[-1], frame(bytes(MIB))[:-1])
            connection.sync()
            ended = list(filter(connection.ended, streams))
            assert len(streams) - len(ended) in (64, 65)
            code, message = connection.status(ended[0])
            assert code == 8 and "this connection" in message
            assert client.tokenize("others go on")


def test_replies_count_towards_that_too(start):
    method = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    question = reflection_pb2.ServerReflectionRequest(file_by_filename=pb.DESCRIPTOR.name)
    flags = ["--grpc-max-message-bytes", MIB]
    with start(*flags) as server, raw.Connection(server.address) as connection:
        streams = []
        for _ in range(17):  # Each is read until it is 4 MiB behind.
            streams.append(connection.open(method))
            connection.send(streams[-1], frame(question.SerializeToString()) * 400, end=True)
            connection.sync()
        code, message = connection.status(streams[-1])
        assert code == 8 and "this connection" in message
        assert len(connection.data[streams[-1]]) < 2 * MIB


def test_a_router_may_cancel_thousands_of_calls_at_once(connection):
    for _ in range(3000):
        connection.h2.reset_stream(connection.open("Info"), h2.errors.ErrorCodes.CANCEL)
    stream = connection.open("Load")
    connection.send(stream, frame(b""), end=True)
    assert connection.status(stream) == (0, "")


@pytest.mark.slow
def test_an_answer_that_is_not_read_is_cancelled(start):
    sampling = {"max_tokens": 4000, "ignore_eos": True, "logprobs": 20}
    request = pb.GenerateRequest(prompt_token_ids=[1], n=128, sampling=sampling)
    with start("--max-num-seqs", 129) as server, raw.Connection(server.address) as connection:
        stream = connection.open("Generate")
        connection.send(stream, frame(request.SerializeToString()), end=True)
        with server.client() as client:
            small = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 3, "ignore_eos": True})
            assert len(list(client.generate(small))) == 3
            server.logged("not read")
            assert wait_for(lambda: client.load().used_pages == 0)
        code, message = connection.status(stream)
        assert code == 8 and "not read" in message
        assert 4 * MIB < len(connection.data[stream]) < 5 * MIB


@pytest.mark.slow
def test_events_that_are_not_read_end_their_stream(start):
    flags = [*EXTERNAL, "--block-size", 1, "--num-gpu-blocks-override", 512, "--max-model-len", 16]
    with start(*flags) as server, raw.Connection(server.address) as connection:
        stream = connection.open("CacheEvents")
        connection.send(stream, frame(b""), end=True)
        connection.sync()
        with server.client() as client:
            session, ids = client.attach(), range(32)
            for salt in range(240):
                admits = [admit(i, prompt(16, i), max_tokens=0, cache_salt=str(salt)) for i in ids]
                session.step(step([(i, 16) for i in ids], admit=admits))
                session.step(step(release=ids))
        code, message = connection.status(stream)
        assert code == 8 and "new snapshot" in message
        assert 4 * MIB < len(connection.data[stream]) < 5 * MIB


def test_cancelled_calls_leave_nothing_behind(client):
    request = pb.TokenizeRequest(text="word " * 100_000)
    for _ in range(20):
        with contextlib.suppress(grpc.RpcError):
            client.stub.Tokenize(request, 0.005, client.metadata)
    assert (
        client.detokenize(client.tokenize("still here", add_special_tokens=False)) == "still here"
    )


@pytest.mark.parametrize("address", ["localhost:port", "unix:", "unix:/no/such/folder/s"])
def test_a_bad_address_is_refused_at_start_up(lockstep, model, address):
    done = lockstep.run("serve", model, "--port", 0, "--grpc", address, status=None)
    assert done.returncode != 0 and "--grpc" in done.stderr
