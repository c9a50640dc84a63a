"""Runs the driver programs of this folder, and fetches published tokenizer files."""

import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
from huggingface_hub import hf_hub_download

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).parents[2] / "build"))


class Refused(Exception):
    """The driver could not load its folder."""


def drive(name: str, requests: Iterable[dict[str, Any]], *args: object) -> list[dict[str, Any]]:
    lines = [json.dumps(request) + "\n" for request in requests]
    done = subprocess.run(
        [str(BUILD / "testbin" / f"{name}_driver"), *map(str, args)],
        input="".join(lines).encode(),
        capture_output=True,
        timeout=300,
        check=False,
    )
    if done.returncode == 2:
        raise Refused(done.stderr.decode())
    assert done.returncode == 0, done.stderr.decode()
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(replies) == len(lines)
    return replies


def published(model: str, *names: str) -> Path:
    """The folder that holds these files of a model. Skips the test if the hub withholds them."""
    try:
        paths = [hf_hub_download(model, name) for name in names]
    except Exception as error:  # The hub's errors share no narrower class.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403):
            pytest.skip(f"the hub withholds {model}")
        pytest.skip(f"the hub does not serve {model} here: {type(error).__name__}")
    return Path(paths[0]).parent
