"""The GPU that a child process will see first, asked of the driver without taking any memory."""

import ctypes
import platform
import uuid
from typing import TypedDict


class Card(TypedDict):
    name: str
    uuid: str


def first_card() -> Card:
    """Without a GPU it stands for this machine's CPU."""
    cpu = Card(name="CPU", uuid=platform.node())
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return cpu
    device = ctypes.c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetUuid_v2(identity, device)
    ):
        return cpu
    return Card(name=name.value.decode(), uuid=str(uuid.UUID(bytes=identity.raw)))
