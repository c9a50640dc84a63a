"""The options that all the Python tests share, and the markers that go with them."""

import signal

import pytest

# A shell's background job ignores SIGINT, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="where the workers run; with cuda, all ranks share one GPU",
    )
    parser.addoption("--faults", type=int, default=10, help="in the seeded fault test")
    parser.addoption("--record-bits", action="store_true", help="rewrite tests/data/bits/")
    parser.addoption("--offline", action="store_true", help="skip tests that download a model")


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")
    for item in items:
        if "hub_model" in item.fixturenames:
            item.add_marker(pytest.mark.hub)
        if item.get_closest_marker("hub") and config.getoption("--offline"):
            item.add_marker(pytest.mark.skip(reason="needs the Hugging Face hub (--offline)"))
        if item.get_closest_marker("gpu") and device != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a GPU (--device cuda)"))
        if item.get_closest_marker("cpu") and device != "cpu":
            item.add_marker(pytest.mark.skip(reason="tests the CPU back end (--device cpu)"))
