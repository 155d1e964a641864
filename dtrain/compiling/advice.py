"""Noticing that a long run spends its time on overhead, which `compile` would remove."""

from dtrain import log
from dtrain.compiling.compiler import Level, update_limit
from dtrain.estimator import Estimator
from dtrain.reporting.timer import Interval

WINDOW_SECONDS = 10.0  # of training, before its pace is held to be typical
MIN_SECONDS_LEFT = 120.0  # for compiling to pay
# Python and autograd take some 40 microseconds a step for each weight tensor, and a GPU's launches more.
MAX_SECONDS_PER_TENSOR = 120e-6


class CompileAdvice:
    """Says once in each start that `compile` should help, if a step takes little more than its overhead."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._window = Interval()
        self._is_done = bool(estimator.ctx.compile) or update_limit(estimator).level < Level.WHOLE

    def add(self, interval: Interval, steps_left: int) -> None:
        """Count the time between two sync points, and judge the window once it is full."""
        if self._is_done:
            return
        window = self._window = self._window.plus(interval)
        if window.seconds < WINDOW_SECONDS:
            return
        self._is_done = True
        seconds = (window.seconds - window.data_wait) / window.steps
        tensors = sum(param.requires_grad for param in self._estimator.named_parameters().values())
        is_overhead = seconds < tensors * MAX_SECONDS_PER_TENSOR and window.data_wait < window.seconds / 2
        if is_overhead and seconds * steps_left > MIN_SECONDS_LEFT:
            log.std.info(
                "A step takes only %.2g ms, much of it overhead, so compile = yes should make this run faster. The"
                " command tune measures by how much.",
                seconds * 1e3,
            )
