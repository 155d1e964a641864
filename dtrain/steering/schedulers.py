"""A scheduler of torch, transformers or timm as a pure function of the step."""

import math
import warnings
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from dtrain.errors import ConfigError
from dtrain.optim import PER_EPOCH


def is_scheduler(curve: object) -> bool:
    return isinstance(curve, LRScheduler) or _is_timms(curve)


def _is_timms(scheduler: object) -> bool:
    """They have a base class of their own, and are told the count of epochs or updates at each call."""
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")


class SchedulerCurve:
    """Steps a copy of the scheduler, on an optimizer of no parameters, and remembers what that gave.

    The real optimizer gets back the rates that it was built with. The curve is the first group's.
    """

    def __init__(self, scheduler: Any, steps_per_epoch: int | None) -> None:
        self.name, timms = type(scheduler).__name__, _is_timms(scheduler)
        self.per_epoch = scheduler.t_in_epochs if timms else getattr(scheduler, PER_EPOCH, False)
        if isinstance(getattr(scheduler, "lr_scheduler", scheduler), ReduceLROnPlateau):  # timm's wraps torch's
            raise ConfigError(f"{self.name} is no function of the step. Use the hook dt.Plateau in its place.")
        if self.per_epoch and not steps_per_epoch:
            raise ConfigError(f"{self.name} is to step once an epoch, and the data has no known length.")
        self._interval = steps_per_epoch if self.per_epoch and steps_per_epoch else 1
        groups = scheduler.optimizer.param_groups
        self._shadow = torch.optim.SGD([torch.zeros(1)])
        self._shadow.param_groups = [group | {"params": []} for group in groups]
        self._copy = deepcopy(scheduler, {id(scheduler.optimizer): self._shadow})
        self._initial = [group["initial_lr"] * (group.get("lr_scale", 1) if timms else 1) for group in groups]
        for group, initial in zip(groups, self._initial, strict=True):
            group["lr"] = initial
        self.first_rate = self._initial[0]
        self.cycles_momentum = "base_momentum" in groups[0] or bool(getattr(scheduler, "cycle_momentum", False))
        self._table = [self._read()]

    def __call__(self, step: int) -> float:
        if type(self._copy) is LambdaLR:  # as all of transformers' are
            at = step // self._interval + self._copy.last_epoch
            return self._first_of([base * f(at) for base, f in zip(self._initial, self._copy.lr_lambdas, strict=True)])
        return self._at(step)[0]

    def momentum(self, step: int) -> float:
        return self._at(step)[1]

    def _at(self, step: int) -> tuple[float, float]:
        if len(self._table) <= step // self._interval:
            with warnings.catch_warnings(action="ignore"):  # that no optimizer has stepped
                while len(self._table) <= step // self._interval + 100:
                    self._advance(len(self._table))
                    self._table.append(self._read())
        return self._table[step // self._interval]

    def _advance(self, count: int) -> None:
        if _is_timms(self._copy):
            (self._copy.step if self.per_epoch else self._copy.step_update)(count)
        else:
            with suppress(ValueError):  # OneCycleLR's, past its end
                self._copy.step()

    def _read(self) -> tuple[float, float]:
        groups: list[dict[str, Any]] = self._shadow.param_groups
        momentum = groups[0]["betas"][0] if "betas" in groups[0] else groups[0].get("momentum", 0.0)
        return max(0.0, self._first_of([float(group["lr"]) for group in groups])), momentum

    def _first_of(self, rates: list[float]) -> float:
        for rate, initial in zip(rates[1:], self._initial[1:], strict=True):
            if not math.isclose(rate * self.first_rate, rates[0] * initial, rel_tol=1e-6, abs_tol=1e-20):
                raise ConfigError(
                    f"{self.name} gives the optimizer's groups curves of different shapes, and dtrain keeps their rates"
                    " in proportion. Give it one shape for all, with no floor in absolute terms."
                )
        return rates[0]
