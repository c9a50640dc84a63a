"""The kernel library and its PyTorch operators. LOCKSTEP_BUILD names the build folder.

tests/run tests/ops [--device cuda]
"""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def device(request, build):
    """The name of the suite's device. The operators load this build's library."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCKSTEP_KERNELS_LIBRARY", str(build / "lib" / "liblockstep_kernels.so"))
        yield request.config.getoption("--device")
