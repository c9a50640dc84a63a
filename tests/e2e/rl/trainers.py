"""Trainers that send a folder's tensors to a server: by NCCL, or to the simulated GPU by the socket
of tests/worker/wrap_trainer.c."""

import base64
import contextlib
import json
import multiprocessing
import socket
import struct
import tempfile
from pathlib import Path

import rl_server

TORCH_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}
TORCH_NAMES |= {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64"}


def read_tensors(folder):
    """Each as its name, dtype, shape and bytes."""
    data = (Path(folder) / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return [
        (name, TORCH_NAMES[t["dtype"]], t["shape"], data[start:][slice(*t["data_offsets"])])
        for name, t in header.items()
    ]


def describe(tensors):
    names, dtypes, shapes, _ = zip(*tensors, strict=True)
    return {"names": names, "dtype_names": dtypes, "shapes": shapes}


def pack_whole(tensors, buffer):
    """As vLLM does up to 0.34."""
    chunks = [b""]
    for *_, data in tensors:
        chunks[-1] += data
        chunks += [b""] * (len(chunks[-1]) > buffer)
    return list(filter(None, chunks))


def pack_split(tensors, buffer):
    """As vLLM does from 0.35 on. No broadcast ends in padding."""
    size, stream, ends = buffer // 16 * 16, b"", {}
    for *_, data in tensors:
        stream += b"\xff" * (-len(stream) % 16) + data
        ends[(len(stream) - 1) // size] = len(stream)
    chunks = []
    for index, start in enumerate(range(0, len(stream), size)):
        end = ends.get(index, 0)
        padded = end > start + size - 16 or end == len(stream)
        chunks.append(stream[start : end if padded else start + size])
    return chunks


class SimulatedTrainer:
    def __init__(self, port):
        self.server = rl_server.Endpoint(port)
        self.ranks = []

    def join(self, publish=None, **init_info):
        """`publish` puts the group's id where `init_info` says that it is."""
        self.close()
        world = self.server.get("/get_world_size")["world_size"]
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/group")
            listener.listen()
            group = f"{folder}/group".encode().ljust(128, b"\0")
            if not publish:
                init_info["nccl_unique_id_b64"] = base64.b64encode(group).decode()
            body = {"init_info": {"rank_offset": 1, "world_size": 1 + world} | init_info}
            pending = self.server.send("/init_weight_transfer_engine", body)
            if publish:
                publish(group)
            rl_server.read(pending)
            self.ranks = [listener.accept()[0] for _ in range(world)]
        numbers = [struct.unpack("i", rank.recv(4))[0] for rank in self.ranks]
        assert sorted(numbers) == list(range(1, 1 + world))

    def send_chunks(self, chunks):
        with contextlib.suppress(ConnectionError):  # The server's reply says why.
            for chunk in chunks:
                for rank in self.ranks:
                    rank.sendall(struct.pack("Q", len(chunk)) + chunk)

    def send(self, tensors, chunks=None, **update_info):
        body = {"update_info": describe(tensors) | update_info}
        pending = self.server.send("/update_weights", body)
        self.send_chunks([data for *_, data in tensors] if chunks is None else chunks)
        return rl_server.read(pending)

    def broadcast(self, folder, version=None):
        try:
            if not self.ranks:
                self.join()
            self.server.post("/start_weight_update")
        except rl_server.Refused:
            self.join()
            self.server.post("/start_weight_update")
        self.send(read_tensors(folder))
        return self.server.post("/finish_weight_update", {"weight_version": version})

    def close(self):
        while self.ranks:
            self.ranks.pop().close()


class NcclTrainer:
    def __init__(self, port):
        from lockstep.weights import WeightSender

        self.sender = WeightSender(rl_server.Endpoint(port).url)

    def broadcast(self, folder, version):
        from safetensors.torch import load_file

        from lockstep.weights import UpdateError

        try:
            return self.sender.broadcast(load_file(f"{folder}/model.safetensors", "cuda"), version)
        except UpdateError as error:
            raise rl_server.Refused(error.status, str(error)) from error


def obey(kind, port, pipe):
    server, trainer = rl_server.Endpoint(port), kind and kind(port)
    pipe.send("ready")
    while True:
        way, folder, version = pipe.recv()
        try:
            pipe.send((server.update if way == "folder" else trainer.broadcast)(folder, version))
        except rl_server.Refused as refusal:
            pipe.send({"error": str(refusal)})


class TrainerProcess:
    """A trainer that can be killed."""

    def __init__(self, kind, port):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"] if kind is NcclTrainer else [])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=obey, args=(kind, port, theirs), daemon=True)
        self.process.start()
        theirs.close()
        assert self.result() == "ready"

    def begin(self, way, folder, version):
        self.pipe.send((way, str(folder), version))

    def result(self):
        assert self.pipe.poll(rl_server.TIMEOUT), "the trainer hangs"
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()
