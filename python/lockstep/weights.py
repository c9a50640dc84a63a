"""Sends a PyTorch model's weights to `lockstep serve --enable-weight-updates`. See docs/rl.md.

It needs PyTorch, and safetensors for a folder. It needs neither gRPC nor vLLM.
"""

from __future__ import annotations

import base64
import ctypes
import json
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

Json = dict[str, Any]
NCCL_UINT8, NCCL_FLOAT32, NCCL_SUM = 1, 7, 0
# What DistributedDataParallel, torch.compile, activation checkpointing and FSDP add to names.
WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class UpdateError(Exception):
    """The server's refusal, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class _Group:
    """Rank 0 of an NCCL group, in the library that PyTorch has loaded."""

    def __init__(self, device: torch.device) -> None:
        self.nccl = ctypes.CDLL("libnccl.so.2")
        self.nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self.device, self.id, self.comm = device, _UniqueId(), ctypes.c_void_p()
        self.call("ncclGetUniqueId", ctypes.byref(self.id))

    def call(self, name: str, *arguments: object) -> None:
        if result := getattr(self.nccl, name)(*arguments):
            raise RuntimeError(f"{name} failed: {self.nccl.ncclGetErrorString(result).decode()}")

    def run(self, name: str, tensor: torch.Tensor, count: int, *arguments: int) -> None:
        """A collective in place, which it waits for."""
        data, stream = ctypes.c_void_p(tensor.data_ptr()), torch.cuda.current_stream()
        queue = ctypes.c_void_p(stream.cuda_stream)
        self.call(name, data, data, ctypes.c_size_t(count), *arguments, self.comm, queue)
        stream.synchronize()

    def join(self, ranks: int) -> None:
        with torch.cuda.device(self.device):
            zero, comm = torch.zeros(1, device=self.device), ctypes.c_void_p()
            self.call("ncclCommInitRank", ctypes.byref(comm), ranks, self.id, 0)
            self.comm = comm
            self.run("ncclAllReduce", zero, 1, NCCL_FLOAT32, NCCL_SUM)

    def send(self, tensors: Mapping[str, torch.Tensor]) -> None:
        with torch.cuda.device(self.device):
            for tensor in tensors.values():
                data = tensor.to(self.device).contiguous()
                self.run("ncclBroadcast", data, data.nbytes, NCCL_UINT8, 0)

    def close(self) -> None:
        comm, self.comm = self.comm, ctypes.c_void_p()
        if comm:
            self.nccl.ncclCommAbort(comm)


def _named_tensors(model: torch.nn.Module | Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Checks what it can before anything is sent, since a broadcast gives up the old weights."""
    tensors: dict[str, torch.Tensor] = {}
    places = set()
    for key, tensor in (model if isinstance(model, Mapping) else model.state_dict()).items():
        if not isinstance(tensor, torch.Tensor):  # a module's extra state
            continue
        if tensor.is_meta or hasattr(tensor, "full_tensor"):
            raise ValueError(f"{key} is sharded or has no data; gather a whole state dict first")
        if ".base_layer." in key or ".modules_to_save." in key:
            raise ValueError(f"{key} belongs to a PEFT adapter; merge and unload that first")
        name = ".".join(part for part in key.split(".") if part not in WRAPPERS)
        if name in tensors:
            raise ValueError(f"{key} is a second tensor for {name}")
        place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
        if place not in places:
            tensors[name] = tensor.detach()
        elif not name.endswith("lm_head.weight"):  # The server ties a head, and nothing else.
            tensors[name] = tensor.detach().clone()
        places.add(place)
    return tensors


class WeightSender:
    """For the server at `url`, such as "http://127.0.0.1:8000".

    A model is a module or its state dict, with the checkpoint's names and whole tensors. Both ways
    of sending return the server's reply, which has the new `system_fingerprint`, once requests are
    answered by the new weights.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        self.url, self.timeout = url.rstrip("/"), timeout
        self.headers = {"Content-Type": "application/json"}
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key}"
        self._group: _Group | None = None

    def call(self, path: str, body: Json | None = None, method: str = "POST") -> Json:
        """Any route, as in call("/pause?mode=keep"). Raises UpdateError if the server refuses."""
        data = json.dumps(body or {}).encode() if method == "POST" else None
        request = urllib.request.Request(self.url + path, data, self.headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=self.timeout) as response:
                reply: Json = json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                raise UpdateError(error.code, error.read().decode(errors="replace")) from None
        return reply

    def through_folder(
        self,
        model: torch.nn.Module | Mapping[str, torch.Tensor],
        folder: str | os.PathLike[str],
        version: str | None = None,
    ) -> Json:
        """Writes model.safetensors in `folder`, which the server must see at the same path."""
        from safetensors.torch import save_file

        folder = Path(folder).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor.contiguous() for name, tensor in _named_tensors(model).items()}
        # Workers that restart meanwhile read the old file or the new, and never half of one.
        save_file(tensors, folder / "model.safetensors.new", {"format": "pt"})
        os.replace(folder / "model.safetensors.new", folder / "model.safetensors")
        body = {"model_path": str(folder), "weight_version": version}
        return self.call("/update_weights_from_disk", body)

    def broadcast(
        self, model: torch.nn.Module | Mapping[str, torch.Tensor], version: str | None = None
    ) -> Json:
        """By NCCL, from the current GPU. It forms the group if there is none, or no longer."""
        tensors = _named_tensors(model)
        info = {
            "names": list(tensors),
            "dtype_names": [str(t.dtype).removeprefix("torch.") for t in tensors.values()],
            "shapes": [list(t.shape) for t in tensors.values()],
        }
        torch.cuda.synchronize()
        group = self._start_update()
        self._call_beside("/update_weights", {"update_info": info}, lambda: group.send(tensors))
        return self.call("/finish_weight_update", {"weight_version": version})

    def close(self) -> None:
        """Leaves the NCCL group, if there is one."""
        group, self._group = self._group, None
        if group:
            group.close()

    def _start_update(self) -> _Group:
        if self._group:
            try:
                self.call("/start_weight_update")
                return self._group
            except UpdateError:
                self.close()
        ranks = 1 + self.call("/get_world_size", method="GET")["world_size"]
        group = self._group = _Group(torch.device("cuda", torch.cuda.current_device()))
        unique_id = base64.b64encode(bytes(group.id)).decode()
        body = {
            "init_info": {"nccl_unique_id_b64": unique_id, "rank_offset": 1, "world_size": ranks}
        }
        self._call_beside("/init_weight_transfer_engine", body, lambda: group.join(ranks))
        self.call("/start_weight_update")
        return group

    def _call_beside(self, path: str, body: Json, own_part: Callable[[], None]) -> None:
        """NCCL would wait for ever for a server that has failed, so it gets a thread of its own."""
        failures: list[Exception] = []

        def run() -> None:
            try:
                own_part()
            except Exception as failure:
                failures.append(failure)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            self.call(path, body)
        except BaseException as error:
            self.close()
            raise error from (failures[0] if failures else None)
        thread.join()
        if failures:
            self.close()
            raise failures[0]
