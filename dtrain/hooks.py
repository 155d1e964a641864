"""Hooks: a user's code at fixed places in the loop."""

import math
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from dtrain.cluster import shards
from dtrain.errors import ConfigError, did_you_mean
from dtrain.optim import has_prefix
from dtrain.utils.directions import direction

if TYPE_CHECKING:
    from dtrain.trainer import Trainer

EVENTS = ("begin", "pre_epoch", "pre_step", "post_step", "post_epoch", "end")
ARGUMENTS_ATTRIBUTE = "_dtrain_arguments"  # the attribute in which a hook keeps its constructor's numeric arguments


class Hook:
    """Your code at fixed places in the loop. Subclass it, and give it to `dt.fit` or return it from `build_hooks`.

    Hooks run on every rank, in the order given, in training and in validation: `trainer.phase` tells which.

    Attributes that change during a run are saved with each checkpoint, and restored after `begin`. A hook with a
    `state_dict` of its own has that saved instead.
    """

    transient: Collection[str] = ()  # names of attributes that are no state, such as a log

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        hook = super().__new__(cls)
        vars(hook)[ARGUMENTS_ATTRIBUTE] = [
            repr(value) for value in (*args, *kwargs.values()) if isinstance(value, int | float)
        ]
        return hook

    def __init__(self) -> None:
        pass

    def begin(self, trainer: "Trainer") -> None:
        """Called once per start, after any checkpoint is loaded."""

    def pre_epoch(self, trainer: "Trainer") -> None:
        """Called before the first step of an epoch or a validation. A resume in mid-epoch does not repeat it."""

    def pre_step(self, trainer: "Trainer") -> None:
        """Called before each step. `trainer.step` is the number of steps done."""

    def post_step(self, trainer: "Trainer") -> None:
        """Called after the update, with the gradients still in place. `trainer.step` and `metrics` include it."""

    def post_epoch(self, trainer: "Trainer") -> None:
        """Called after an epoch or a validation. `trainer.metrics` holds its metrics over all ranks.

        After a validation, `trainer.score` adds to them.
        """

    def finish_epoch(self, trainer: "Trainer") -> None:
        """Called after a training epoch and any validation that follows it, before the epoch is reported and saved.

        The model is as training has left it. `trainer.metrics` holds the epoch's, and `trainer.score` adds to them.
        """

    def end(self, trainer: "Trainer") -> None:
        """Called once per start, however it ends."""

    def post_save(self, trainer: "Trainer", path: Path) -> None:
        """Called on the chief alone, once the checkpoint in the folder `path` is whole on the disk.

        It is written in the background, so training may be some steps further. Do nothing here that affects training.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what to save with each checkpoint. Unless you override this, the attributes that change are saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. By default it sets an attribute for each key."""
        vars(self).update(state)


def as_hook_list(built: Any) -> list[Any]:
    """The result of `build_hooks` as a list, since it may also be one hook or None."""
    return [built] if isinstance(built, Hook) else list(built or [])


class Plateau(Hook):
    """A hook that multiplies the rate by `factor` whenever `patience` validations in a row have not improved `metric`.

    An improvement is one of more than `threshold` times the best score. `mode` is "min" or "max", for a metric whose
    direction dtrain does not know.
    """

    def __init__(
        self,
        metric: str = "loss",
        factor: float = 0.1,
        patience: int = 3,
        threshold: float = 1e-4,
        mode: str | None = None,
    ) -> None:
        mode = mode or direction(metric)
        if mode not in ("min", "max"):
            raise ConfigError(f'Plateau cannot tell which way {metric} improves. Give mode="min" or mode="max".')
        if not 0 < factor < 1 or patience < 1:
            raise ConfigError(
                f"Plateau needs a factor between 0 and 1 and a patience of 1 or more: {factor}, {patience}."
            )
        self.metric = metric
        self.factor = factor
        self.patience = patience
        self.threshold = threshold
        self.sign = 1 if mode == "min" else -1  # a score times this is better when it is lower
        self.best = math.inf
        self.stale = 0  # validations without an improvement

    def post_epoch(self, trainer: "Trainer") -> None:
        """Compare a validation's score with the best, and lower the rate if patience has run out."""
        if trainer.phase != "valid":
            return
        if self.metric not in trainer.metrics:
            hint = did_you_mean(self.metric, trainer.metrics) or " If a hook scores it, put that hook before Plateau."
            raise ConfigError(f"Plateau: no metric is named {self.metric}.{hint}")
        score = self.sign * trainer.metrics[self.metric]
        if score + abs(score) * self.threshold < self.best:
            self.best = score
            self.stale = 0
        else:
            self.stale += 1
        if self.stale >= self.patience:
            self.stale = 0
            trainer.command("scale", self.factor)

    def state_dict(self) -> dict[str, Any]:
        """The best score, and the number of validations since it or since the last cut."""
        return {"best": self.best, "stale": self.stale}


class Monitor(Hook):
    """A hook that plots the norms of weights and gradients, once in `every` steps. The setting `monitor` adds one.

    `pattern` chooses up to 64 parameters by name, as in "layer4.*.weight".
    """

    MAX_PARAMETERS = 64  # each makes two series

    def __init__(self, pattern: str = "*", every: int = 50) -> None:
        if every < 1:
            raise ConfigError(f"Monitor needs an interval of 1 step or more, not {every}.")
        self.pattern = pattern
        self.every = every

    def begin(self, trainer: "Trainer") -> None:
        """Find the parameters, and refuse a pattern that matches none or too many."""
        named = trainer.estimator.named_parameters()
        self.watched = {
            name: param
            for name, param in named.items()
            if fnmatchcase(name, self.pattern) or has_prefix(name, self.pattern)
        }
        if not 0 < len(self.watched) <= self.MAX_PARAMETERS:
            raise ConfigError(
                f"monitor = {self.pattern}: it matches {len(self.watched)} parameters, and may match from 1 to"
                f" {self.MAX_PARAMETERS}. Their names are like {', '.join(list(named)[:3])}."
            )

    @torch.no_grad()
    def post_step(self, trainer: "Trainer") -> None:
        """Plot the parameters' norms, if they are due at this step."""
        if trainer.phase == "train" and trainer.step % self.every == 0:
            tensors = {f"weight norm/{name}": param for name, param in self.watched.items()}
            tensors |= {
                f"gradient norm/{name}": param.grad for name, param in self.watched.items() if param.grad is not None
            }
            norms = torch.stack([shards.norm([tensor.float()]) for tensor in tensors.values()])
            trainer.plot(dict(zip(tensors, norms.tolist(), strict=True)))
