"""Servers that the tests share: one for each scheduler mode, over TCP and over a Unix socket."""

import checkpoints
import pytest
import serving
from serving import EXTERNAL, SMALL

from lockstep import pb


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return checkpoints.write(serving.TINY, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def start(lockstep, model, tmp_path_factory):
    """`with start(*flags) as server` runs a server of the test's own."""

    def serve(*flags, **options):
        return serving.serve(lockstep, model, tmp_path_factory.mktemp("rpc"), *flags, **options)

    return serve


@pytest.fixture(scope="package", params=["tcp", "unix"])
def external(start, request):
    with start(*EXTERNAL, *SMALL, "--served-model-name", "tiny", transport=request.param) as server:
        yield server


@pytest.fixture(scope="package", params=["tcp", "unix"])
def builtin(start, request):
    with start("--max-num-seqs", 8, "--max-waiting", 16, transport=request.param) as server:
        yield server


@pytest.fixture
def client(external):
    with external.client() as client:
        yield client


@pytest.fixture
def session(client):
    """Of an external server with no sequence and nothing cached."""
    session = client.attach("test", take_over=True)
    session.step(pb.StepRequest(release=[s.sequence_id for s in client.sequences()]))
    client.clear_cache()
    return session


@pytest.fixture
def user(builtin):
    """A client of the built-in scheduler."""
    with builtin.client() as client:
        yield client
