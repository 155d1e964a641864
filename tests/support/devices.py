"""The device of the suite, which `pytest --device` chooses. Every run that says `auto` trains on it."""

import os
from copy import deepcopy

from support import second_device

VARIABLE = "DTRAIN_TEST_DEVICE"  # by which the programs that the tests start know it
DEVICE = os.environ.get(VARIABLE, "cpu")

# The tests that meet a limit of the second device, by the beginning of their id.
BEYOND_SIM = {
    "tests/compiling": "it has no compiler",
    "tests/sharding": "its ranks cannot all-gather or reduce-scatter",
    "tests/test_optim.py::test_the_default_optimizer_is_fused_and_copes_with_sparse": "it has no sparse tensors",
    "tests/tools/test_dry_run.py::test_looking_leaves_the_run_and_the_users_model_as_they_were[summary]": (
        "it lacks the BatchNorm kernel that torch counts FLOPs through"
    ),
}


def use(device):
    """Call this before torch is imported."""
    global DEVICE
    DEVICE = os.environ[VARIABLE] = device
    if device == "sim":
        second_device.install()
    elif device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def can_run(item):
    if DEVICE == "sim" and item.nodeid.startswith(tuple(BEYOND_SIM)):
        return False
    if item.get_closest_marker("gpu") and DEVICE not in ("cpu", "cuda"):
        return False
    return all(device == DEVICE or not item.get_closest_marker(device) for device in ("cpu", "sim"))


def on_cpu(model):
    """A copy of a trained model, for a test's own inputs."""
    return deepcopy(model).cpu()
