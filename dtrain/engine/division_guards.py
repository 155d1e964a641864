"""Seeing to it that each loss which is computed on a divided batch has been tested for that."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dtrain import log
from dtrain.data.splits.base import Split
from dtrain.data.splits.steps_only import NoData
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, has_own_optimize
from dtrain.probes.division import DivisionGuard
from dtrain.update import Objective


class DivisionGuards:
    """Keeps a DivisionGuard for the default update, or one for each function that an own `optimize` computes.

    The default update's tests before a start and between steps. The others test as their function is computed, since
    only then is it known. Every rank makes the same calls.
    """

    def __init__(self, estimator: Estimator, new_guard: Callable[[], DivisionGuard]) -> None:
        self._estimator = estimator
        self.new_guard = new_guard
        self._has_data = not isinstance(estimator.data, NoData)
        self.default = new_guard() if self._has_data and not has_own_optimize(estimator) else None
        self._by_function: dict[tuple[Any, str, int], DivisionGuard] = {}
        self._has_warned = False  # of an untested validation

    def check(self, accumulate: int) -> None:
        """Raise ConfigError if the run cannot take this `accumulate`, as far as can be told before a step."""
        if not self._has_data and accumulate > 1:
            raise ConfigError("accumulate divides the data's batches, and build_data has returned None. Keep it at 1.")
        if self.default:
            self.default.check(accumulate)

    def retest(self, accumulate: int) -> float:
        """Test the default update again if that is due, and return the step of the next test."""
        return self.default.retest(accumulate) if self.default else math.inf

    @property
    def untested(self) -> str:
        """Why the default update's latest test could not be finished, if so."""
        return self.default.untested if self.default else ""

    def couples_scores(self, split: Split, passes: int) -> bool:
        """Test whether what `valid_step` reports for a sample depends on the others of its pass.

        Where that cannot be tested, the default update's loss stands in for it.
        """
        guard = self.new_guard()
        guard.valid_split = split
        result = guard.examine(passes, 1)
        if result.untested and not result.gathers and self.default and self._estimator.data.train:
            result = self.new_guard().examine(2 * self._estimator.data.placement.accumulate, 1)
        if result.untested and not (result.gathers or self._has_warned):
            self._has_warned = True
            log.std.warning("It is not tested whether dividing a validation changes it, since %s", result.untested)
        return bool(result.coupled or result.gathers)

    def guard_for(self, objectives: Sequence[Objective], runnable: Objective) -> DivisionGuard | None:
        """Return the guard of the last of a step's `objectives` so far, after any test that is due.

        `runnable` is that objective as the runtime has wrapped it. It is tested together with the earlier ones that
        leave something in the estimator, since it may read what their last pass has left.
        """
        if not self._has_data:
            return None
        accumulate = self._estimator.data.placement.accumulate
        *earlier, key = [(_code_of(objective.function), objective.optimizer, accumulate) for objective in objectives]
        is_new = key not in self._by_function
        if is_new:
            self._by_function[key] = self.new_guard()
        guard = self._by_function[key]
        stateful = {
            other: objective
            for other, objective in zip(earlier, objectives, strict=False)
            if other != key and self._by_function[other].is_stateful
        }
        guard.objectives = [*stateful.values(), runnable]
        if is_new:
            guard.check(accumulate)
        guard.retest(accumulate)
        guard.objectives = []  # whose closures may hold a step's tensors
        return guard


def _code_of(function: Any) -> Any:
    """What a function has in common with itself in the next step, where it may be a new closure."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__code__", type(function))
