"""The CUDA path. `make gpu` gives each file a process of its own, and has no test extras but pytest."""

import pytest

import dtrain as dt


@pytest.fixture(autouse=True)
def on_cuda():
    with dt.ctx(device="cuda"):
        yield
