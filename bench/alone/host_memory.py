"""The host memory that a worker holds, from /proc."""

import contextlib
from pathlib import Path


def read(pid: int | str, name: str) -> str:
    """Empty once the process has ended."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(encoding="utf-8", errors="replace")
    return ""


def parent(pid: int) -> int:
    fields = read(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if fields else 0


def find_worker(coordinator: int) -> int | None:
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        if read(pid, "cmdline").split("\0")[1:2] == ["worker"]:
            ancestor = pid
            while ancestor not in (0, coordinator):
                ancestor = parent(ancestor)
            if ancestor:
                return pid
    return None


def held_bytes(smaps: str) -> int:
    """Anonymous pages, and every writable shared mapping in full. That is at least RssAnon plus
    RssShmem, and takes in pinned memory, which the kernel may count as a device's file, or not at
    all. Files that are only read, such as the checkpoint, are left out."""
    kilobytes, wanted = 0, ""
    for key, value, *_ in (line.split() for line in smaps.splitlines() if " " in line.strip()):
        if not key.endswith(":"):  # a mapping's addresses and permissions
            wanted = "Size:" if "w" in value and "s" in value else "Anonymous:"
        elif key == wanted:
            kilobytes += int(value)
    return 1024 * kilobytes
