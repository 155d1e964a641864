"""The device of the suite, which `pytest --device` chooses. Every run that says `auto` trains on it."""

import os

from support import second_device

VARIABLE = "DTRAIN_TEST_DEVICE"  # by which the programs that the tests start know it
DEVICE = os.environ.get(VARIABLE, "cpu")

# What the second device cannot do, by the beginning of a test's id.
BEYOND_SIM = {}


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
    return all(device == DEVICE or not item.get_closest_marker(device) for device in ("cpu", "sim"))
