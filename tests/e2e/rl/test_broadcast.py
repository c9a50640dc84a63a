"""New weights from a trainer, with a socket in NCCL's place. tests/gpu/run has the real thing."""

import contextlib
import ctypes
import datetime
import http.client
import pickle
import socket

import pytest
import rl_server
import trainers
import trials
from rl_server import Refused

pytestmark = pytest.mark.cpu

BUFFER = 100_008  # not a multiple of 16, and less than some tensors
# The model ignores it, but it puts what follows off every boundary.
ODD = ("value_head.bias", "uint8", [3], b"odd")


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


@pytest.fixture
def trainer(server):
    with contextlib.closing(trainers.SimulatedTrainer(server.port)) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def tensors(folders):
    return [ODD, *trainers.read_tensors(folders[1])]


@pytest.mark.slow
def test_updates_and_kills_under_traffic(simulated):
    flags = ["--device", "cuda", "--share-gpu", "--tp", "2", "--weight-update-timeout", "10"]
    flags += ["--ways", "folder,broadcast", "--weights", "3", "--max-tokens", "20"]
    trials.main([str(simulated), *flags, "--kills", "4"])


def test_tensors_may_come_in_several_calls_and_again(server, trainer, folders, tensors, fresh):
    trainer.join()
    server.post("/start_weight_update", {"is_checkpoint_format": True})
    queued = server.send("/v1/completions", {"prompt": [1], "max_tokens": 1})
    server.await_open(1)
    trainer.send(trainers.read_tensors(folders[0])[:3])
    trainer.send(tensors[:-1])
    with pytest.raises(
        Refused, match=f"400: .*what the trainer sent lacks tensor {tensors[-1][0]}"
    ):
        server.post("/finish_weight_update")
    assert "not finished" in server.why_not_ready()
    trainer.send(tensors[-1:])
    assert server.post("/finish_weight_update")["weight_version"] == fresh[1][0]
    assert rl_server.read(queued)["system_fingerprint"] == fresh[1][0]
    assert trials.probe(server) == fresh[1]


def test_older_trainers_say_with_each_transfer_that_they_pack(server, trainer, tensors, fresh):
    trainer.join()
    server.post("/start_weight_update")
    chunks = trainers.pack_whole(tensors, BUFFER)
    trainer.send(tensors, chunks, packed=True, packed_buffer_size_bytes=BUFFER)
    server.post("/finish_weight_update")
    assert trials.probe(server) == fresh[1]


@pytest.mark.parametrize("packing", ["split", "whole"])
def test_the_flag_says_how_newer_ones_pack(start, tensors, fresh, packing):
    chunks = getattr(trainers, f"pack_{packing}")(tensors, BUFFER)
    with start("--weight-packing", packing) as server:
        with contextlib.closing(trainers.SimulatedTrainer(server.port)) as trainer:
            trainer.join(packed=True, packed_buffer_size_bytes=BUFFER)
            for repeats in {}, {"names": [], "dtype_names": [], "shapes": []}:
                server.post("/start_weight_update")
                trainer.send(tensors, chunks, **repeats)
                server.post("/finish_weight_update")
        assert trials.probe(server) == fresh[1]


def test_the_packing_is_never_guessed(server, trainer, tensors, fresh):
    trainer.join(packed=True, packed_buffer_size_bytes=BUFFER)
    with pytest.raises(Refused, match="409: .*--weight-packing"):
        server.post("/start_weight_update")
    trainer.join(packed=True)
    server.post("/start_weight_update")
    trainer.send(tensors[1:], trainers.pack_split(tensors[1:], 1 << 30))  # Both ways agree here.
    server.post("/finish_weight_update")
    assert trials.probe(server) == fresh[1]
    server.post("/start_weight_update")
    with pytest.raises(Refused, match="409: .*--weight-packing"):
        trainer.send(tensors, [])


def test_a_trainer_that_goes_away_leaves_the_server_in_need(server, trainer, tensors):
    trainer.join()
    server.post("/start_weight_update")
    queued = server.send("/v1/completions", {"prompt": [1], "max_tokens": 1})
    server.await_open(1)
    with contextlib.closing(
        server.send("/update_weights", {"update_info": trainers.describe(tensors)})
    ):
        trainer.send_chunks([data for *_, data in tensors[:-1]])
    assert rl_server.read(queued)["choices"][0]["finish_reason"] == "abort"
    assert "needs weights" in server.why_not_ready()


def is_dropped(trainer):
    """Whether every rank has closed its end."""
    for rank in trainer.ranks:
        rank.settimeout(30)  # well under --weight-update-timeout
    return all(rank.recv(1) == b"" for rank in trainer.ranks)


ONE = trainers.describe([ODD])


@pytest.mark.parametrize(
    "body, error",
    [
        (b"{", "400: invalid JSON"),
        ({"update_info": ONE | {"dtype_names": ["x"]}}, "400: .*its dtype"),
        ({"update_info": ONE | {"src": 1}}, "400: src is 1"),
    ],
)
def test_a_refused_transfer_ends_the_group(server, trainer, folders, fresh, body, error):
    trainer.join()
    server.post("/start_weight_update")
    with pytest.raises(Refused, match=error):
        server.post("/update_weights", body)
    assert is_dropped(trainer)
    assert "needs weights" in server.why_not_ready()
    trainer.broadcast(folders[1])
    assert trials.probe(server) == fresh[1]


def test_a_transfer_outside_an_update_ends_the_group_alone(server, trainer, fresh):
    trainer.join()
    with pytest.raises(Refused, match="409: no weight update is open"):
        trainer.send([ODD], [])
    assert is_dropped(trainer)
    assert trials.probe(server) == fresh[0]


def test_a_body_that_is_too_large_ends_it_unless_a_web_page_sent_it(server, trainer):
    def status_of(**headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
            link.request("POST", "/update_weights", headers=headers | {"Content-Length": 1 << 30})
            return link.getresponse().status

    trainer.join()
    assert status_of(Origin="http://localhost:1") == 403
    server.post("/start_weight_update")
    assert status_of() == 413
    assert is_dropped(trainer)


def test_a_silent_trainer_is_given_up(start, folders, tensors, fresh):
    with start("--weight-update-timeout", 1) as server, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = {"master_address": "127.0.0.1", "master_port": silent.getsockname()[1]}
        with contextlib.closing(trainers.SimulatedTrainer(server.port)) as trainer:
            with pytest.raises(Refused, match="503: the trainer's store .* nothing came in 1 s"):
                trainer.join(lambda group: None, **address)
            assert trials.probe(server) == fresh[0]
            trainer.join()
            server.post("/start_weight_update")
            server.await_log("broke off: the trainer made no call")
            assert "needs weights" in server.why_not_ready()


def test_waiting_for_a_trainer_is_no_fault_of_the_workers(start):
    flags = ["--startup-timeout", 3, "--weight-update-timeout", 5]
    with start(*flags) as server, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = {"master_address": "127.0.0.1", "master_port": silent.getsockname()[1]}
        body = {"init_info": address | {"rank_offset": 1, "world_size": 2}}
        with pytest.raises(Refused, match="nothing came in 5 s"):
            server.post("/init_weight_transfer_engine", body)


def test_broadcast_weights_are_lost_with_the_workers(server, trainer, folders, fresh):
    trainer.broadcast(folders[1])
    server.kill_rank()
    assert server.get("/weight_info")["needs_weights"]
    with pytest.raises(Refused, match="503: the server needs weights"):
        trials.probe(server)
    trainer.broadcast(folders[1])
    assert trials.probe(server) == fresh[1]


@pytest.mark.slow
def test_ranks_meet_a_trainer_at_pytorchs_store(server, trainer, folders, fresh):
    distributed = pytest.importorskip("torch.distributed")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    stores = []

    def publish(group):
        patience = datetime.timedelta(seconds=rl_server.TIMEOUT)
        stores.append(distributed.TCPStore("127.0.0.1", port, 3, True, patience))
        stores[0].set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(group)))

    trainer.join(publish, master_address="localhost", master_port=port)
    trainer.broadcast(folders[1])
    assert trials.probe(server) == fresh[1]


def test_the_cpu_refuses_nccl_by_name(lockstep, folders):
    with rl_server.serve(lockstep.path, folders[0], "--device", "cpu", *trials.SMALL) as server:
        with pytest.raises(Refused, match="400: .*NCCL needs a GPU"):
            trainers.SimulatedTrainer(server.port).join()
        assert server.why_not_ready() == ""
