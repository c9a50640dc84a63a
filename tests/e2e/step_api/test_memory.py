"""All connections together hold only so much."""

import struct

import pytest
import raw
from raw import frame

from lockstep import pb

KIB = 1 << 10


@pytest.fixture(scope="module")
def server(start):
    with start("--max-total-unsent-bytes", "1M", "--max-total-body-bytes", "1M") as server:
        yield server


def tokenize(connection, size):
    """The reply has a byte for each of the text's."""
    stream = connection.open("Tokenize")
    text = pb.TokenizeRequest(text="\0" * size)
    connection.send(stream, frame(text.SerializeToString()), end=True)
    connection.wait(lambda: connection.headers[stream])
    return stream


def test_unread_replies_have_a_limit_together(server):
    with raw.Connection(server.address) as first, raw.Connection(server.address) as second:
        unread = tokenize(first, 800 * KIB)
        code, message = second.status(tokenize(second, 800 * KIB))
        assert code == 8 and "--max-total-unsent-bytes" in message
        assert second.status(tokenize(second, KIB)) == (0, "")
        assert first.status(unread) == (0, "")
        assert second.status(tokenize(second, 1100 * KIB)) == (0, "")


def test_unfinished_requests_have_a_limit_together(server):
    with raw.Connection(server.address) as first, raw.Connection(server.address) as second:
        unfinished = first.open("Tokenize")
        first.send(unfinished, struct.pack(">BI", 0, 900 * KIB) + bytes(800 * KIB))
        first.sync()
        stream = second.open("Tokenize")
        second.send(stream, struct.pack(">BI", 0, 900 * KIB) + bytes(800 * KIB))
        second.sync()
        assert second.ended(stream) and "--max-total-body-bytes" in second.status(stream)[1]
        first.h2.reset_stream(unfinished)
        first.sync()
        assert second.status(tokenize(second, 1100 * KIB)) == (0, "")
