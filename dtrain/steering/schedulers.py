"""A scheduler of torch, transformers or timm as a pure function of the step."""

import math
import warnings
from array import array
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from dtrain.errors import ConfigError
from dtrain.optim import PER_EPOCH

_LOOKAHEAD = 100  # scheduler steps that are computed beyond the one that is asked for
_EARLY_SHARE = 0.05  # of a run, in which a schedule that counts steps does not halve its rate
_MAX_EARLY_STEPS = 2000
_MIN_EPOCH_STEPS = 3  # with fewer, epochs cannot be told from steps


class _Values(NamedTuple):
    """Each parameter group's options after some number of scheduler steps."""

    lrs: Sequence[float]
    momenta: Sequence[float]


def is_scheduler(curve: object) -> bool:
    return isinstance(curve, LRScheduler) or _is_timm_scheduler(curve)


def _is_timm_scheduler(scheduler: object) -> bool:
    """Whether a scheduler is timm's, which is no LRScheduler and is given the count of epochs or updates."""
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")


class SchedulerCurve:
    """A scheduler's learning rates, as a function of the step. Calling it gives that of the `lead` group.

    It steps a copy of the scheduler, on an optimizer without parameters, and caches the values. The real optimizer
    gets back the rates that it was built with.
    """

    def __init__(self, scheduler: Any, steps_per_epoch: int | None) -> None:
        self.name = type(scheduler).__name__
        is_timm = _is_timm_scheduler(scheduler)
        self.per_epoch = scheduler.t_in_epochs if is_timm else getattr(scheduler, PER_EPOCH, False)
        self._has_known_unit = is_timm or hasattr(scheduler, PER_EPOCH) or isinstance(scheduler, CyclicLR | OneCycleLR)
        if isinstance(getattr(scheduler, "lr_scheduler", scheduler), ReduceLROnPlateau):  # timm's wraps torch's
            raise ConfigError(f"{self.name} is no function of the step. Use the hook dt.Plateau in its place.")
        if self.per_epoch and not steps_per_epoch:
            raise ConfigError(f"{self.name} is to step once an epoch, and the data has no known length.")
        self._steps_per_update = steps_per_epoch if self.per_epoch and steps_per_epoch else 1
        groups = scheduler.optimizer.param_groups
        self._dummy_optimizer = torch.optim.SGD([torch.zeros(1)])
        self._dummy_optimizer.param_groups = [group | {"params": []} for group in groups]
        self._scheduler = deepcopy(scheduler, {id(scheduler.optimizer): self._dummy_optimizer})
        self.initial_lrs = [group["initial_lr"] * (group.get("lr_scale", 1) if is_timm else 1) for group in groups]
        for group, initial in zip(groups, self.initial_lrs, strict=True):
            group["lr"] = initial
        if not any(self.initial_lrs):
            raise ConfigError(f"{self.name} starts from a rate of 0 in every group. Give the optimizer a rate above 0.")
        self.lead = 0  # the group whose rate is the run's, which OptimizerGroups chooses
        self.cycles_momentum = "base_momentum" in groups[0] or bool(getattr(scheduler, "cycle_momentum", False))
        self._cache = [self._current_values()]

    def __call__(self, step: int) -> float:
        return self.lrs(step)[self.lead]

    def early_halving(self, steps_per_epoch: int | None, total: int | None) -> int | None:
        """The step by which the rate has halved, if that is so early that the scheduler seems to count epochs.

        A scheduler of torch does not say what it counts. It is None for one whose unit is known.
        """
        if self._has_known_unit or not (total and steps_per_epoch and steps_per_epoch >= _MIN_EPOCH_STEPS):
            return None
        early_steps = int(max(total / steps_per_epoch, _EARLY_SHARE * total))
        peak = 0.0
        for step in range(min(early_steps, _MAX_EARLY_STEPS) + 1):
            peak = max(peak, self(step))
            if peak and self(step) <= peak / 2:
                return step
        return None

    def momentum(self, step: int) -> float:
        return self.momenta(step)[self.lead]

    def lrs(self, step: int) -> Sequence[float]:
        """Each group's rate for the step that follows `step` finished ones."""
        if type(self._scheduler) is not LambdaLR:  # which, like all of transformers', needs no stepping
            return self._values_at(step).lrs
        count = step // self._steps_per_update + self._scheduler.last_epoch
        factors = self._scheduler.lr_lambdas
        lrs = [float(initial * factor(count)) for initial, factor in zip(self.initial_lrs, factors, strict=True)]
        if not all(0 <= lr < math.inf for lr in lrs):
            raise ConfigError(f"{self.name} gave the rates {lrs} at step {step}; a rate is 0 or more.")
        return lrs

    def momenta(self, step: int) -> Sequence[float]:
        """Each group's momentum or beta1, for a scheduler that cycles it."""
        return self._values_at(step).momenta

    def _values_at(self, step: int) -> _Values:
        count = step // self._steps_per_update
        if len(self._cache) <= count:
            with warnings.catch_warnings(action="ignore"):  # torch warns that no optimizer has stepped
                while len(self._cache) <= count + _LOOKAHEAD:
                    self._advance(len(self._cache))
                    self._cache.append(self._current_values())
        return self._cache[count]

    def _advance(self, count: int) -> None:
        """Take the scheduler's step number `count`."""
        if not _is_timm_scheduler(self._scheduler):
            with suppress(ValueError):  # OneCycleLR raises it past its end
                self._scheduler.step()
        elif self.per_epoch:
            self._scheduler.step(count)
        else:
            self._scheduler.step_update(count)

    def _current_values(self) -> _Values:
        groups: list[dict[str, Any]] = self._dummy_optimizer.param_groups
        lrs = (max(0.0, float(group["lr"])) for group in groups)
        momenta = (group["betas"][0] if "betas" in group else group.get("momentum", 0.0) for group in groups)
        return _Values(array("d", lrs), array("d", momenta) if self.cycles_momentum else ())
