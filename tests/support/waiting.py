"""Waiting on a condition, and a delay that a profile cannot miss, for tests with or without torch."""

import time

DELAY = 0.05  # so much longer than a toy's step that the order of causes does not depend on the machine


def wait_for(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value
