"""The time left, on a clock that the test sets."""

import pytest
import torch

from dtrain.reporting import timer


def time_left(monkeypatch, seconds_of_step, steps, total):
    """The estimate after so many steps, each of which takes `seconds_of_step(step)`."""
    now = 0.0
    monkeypatch.setattr(timer, "perf_counter", lambda: now)
    step_timer = timer.StepTimer(torch.device("cpu"))
    for step in range(1, steps + 1):
        now += seconds_of_step(step)
        step_timer.system_stats(step, [timer.Interval(1, 1, seconds_of_step(step))])
    return step_timer.eta(steps, total)


def test_the_time_left_forgets_the_time_to_compile(monkeypatch):
    assert time_left(monkeypatch, lambda step: 500 if step == 2 else 1, 20, 1020) == 1000


@pytest.mark.parametrize("steps", [110, 129, 199, 257, 513])
def test_the_time_left_counts_validations(monkeypatch, steps):
    left = time_left(monkeypatch, lambda step: 101 if step % 100 == 0 else 1, steps, steps + 1000)
    assert 1500 < left < 2600
