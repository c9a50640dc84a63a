"""Two sets of weights, what a fresh server makes of each, and servers that can be updated."""

import checkpoints
import pytest
import rl_server
import trials


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    return [
        checkpoints.write(trials.TINY, tmp_path_factory.mktemp("weights"), seed=seed)
        for seed in range(2)
    ]


@pytest.fixture(scope="package")
def simulated(lockstep):
    return lockstep.build / "testbin" / "lockstep-simulated-gpu"


@pytest.fixture(scope="package")
def start(simulated, folders):
    """`with start(*flags) as server` runs one on the simulated GPU, where a wrong move with device
    memory crashes."""

    def serve(*flags, model=folders[0], **options):
        own = ["--device", "cuda", "--share-gpu", *trials.SMALL]
        return rl_server.serve(simulated, model, *own, *flags, **options)

    return serve


@pytest.fixture(scope="package")
def fresh(start, folders):
    """trials.probe for each folder."""
    found = []
    for folder in folders:
        with start(model=folder, updates=False) as server:
            found.append(trials.probe(server))
    assert all(a != b for a, b in zip(*found, strict=True))
    return found


@pytest.fixture(scope="package")
def shared(start):
    with start("--tp", 2, "--max-restarts", 10, "--grpc", ":0") as server:
        yield server


@pytest.fixture
def server(shared, folders):
    """Awake, idle, and with the first weights."""
    shared.post("/wake_up")
    shared.post("/abort_requests", {})
    shared.update(folders[0], "first")
    return shared
