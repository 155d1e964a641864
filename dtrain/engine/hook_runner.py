"""Calling the user's hooks."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from inspect import signature
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from dtrain import optim
from dtrain.checkpointing.app_state import AppState
from dtrain.cluster.local import Cluster
from dtrain.data.splits.base import Batch
from dtrain.engine.hook_scores import HookScores
from dtrain.errors import ConfigError
from dtrain.hooks import EVENTS, Hook
from dtrain.metrics.meter import Meter
from dtrain.model.modes import TrainingModes
from dtrain.model.optimizers import admit_added_groups

_EVENTS_THAT_MAY_FREEZE = ("pre_epoch", "pre_step", "post_step", "finish_epoch")


class HookRunner:
    """Calls the hooks at each event, and holds what the trainer's properties show them meanwhile."""

    def __init__(self, hooks: Sequence[Hook], trainer: Any, app_state: AppState, modes: TrainingModes) -> None:
        self.hooks = hooks
        self._trainer = trainer
        self._app_state = app_state
        self._modes = modes

        self.phase = "train"
        self.valid_set = ""  # the name of the set that is being scored, if there are several
        self.totals: dict[str, float] = {}  # the metrics of the epoch or validation that ended last
        self.batch: Batch | None = None
        self.meter = Meter({})  # of the phase
        self.muted = False  # whether the hooks' commands are dropped
        self.running_hook: Hook | None = None
        self._running_event = ""
        self._scores: HookScores | None = None  # while a validation or an epoch ends
        self.callbacks = {event: self._callbacks_for(event) for event in EVENTS}
        self._told_of_saves = [hook for hook in hooks if _has_event(hook, "post_save", "path")]
        self._is_active = False  # between `begin` and `end`

    def _callbacks_for(self, event: str) -> list[Callable[[], None]]:
        """The calls to make at an event. Hooks that do not override it are left out, and so cost nothing."""
        callbacks: list[Callable[[], None]] = [
            partial(self._call, event, hook) for hook in self.hooks if _overrides(hook, event)
        ]
        if callbacks and event != "end":
            callbacks.append(partial(self._follow_changes, event))
        return callbacks

    def call(self, event: str) -> None:
        for callback in self.callbacks[event]:
            callback()

    def _call(self, event: str, hook: Hook, *arguments: Any) -> None:
        outer_event = self._running_event  # a hook's command may save, and so lead to `post_save`
        outer_hook = self.running_hook
        self._running_event = event
        self.running_hook = hook
        try:
            getattr(hook, event)(self._trainer, *arguments)
        finally:
            self._running_event = outer_event
            self.running_hook = outer_hook

    def post_save(self, checkpoint: Path, isolated_rng: AbstractContextManager[None]) -> None:
        """Call `post_save`. The disk decides when that is, so its draws must not count."""
        if self._told_of_saves and self._is_active:
            with isolated_rng:
                for hook in self._told_of_saves:
                    self._call("post_save", hook, checkpoint)

    @cached_property
    def _optimizers(self) -> list[Optimizer]:
        return list(optim.flatten(self._app_state.estimator.optimizer).values())

    @property
    def _cluster(self) -> Cluster:
        return self._app_state.estimator.data.placement.cluster

    def _follow_changes(self, event: str) -> None:
        """Take up the groups that an event's hooks have added, and the layers that they have frozen or unfrozen."""
        has_new_groups = admit_added_groups(self._optimizers, self._cluster)
        if self.phase == "train" and event in _EVENTS_THAT_MAY_FREEZE:
            self._modes.update_after_freezing(has_new_groups)

    def end_validation(self, metrics: Mapping[str, float], taken: Collection[str]) -> dict[str, float]:
        """Call `post_epoch`, and return the metrics with the hooks' scores, which may not have a `taken` name."""
        waiting = [hook for hook in self.hooks if _overrides(hook, "post_epoch")]
        return self._call_for_scores("post_epoch", waiting, metrics, taken)

    def finish_epoch(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Call `finish_epoch`, and return the epoch's training metrics with the hooks' scores."""
        waiting = [hook for hook in self.hooks if _has_event(hook, "finish_epoch")]
        if not any(self._cluster.all_gather(bool(waiting))):
            return dict(metrics)
        totals = self.totals
        try:
            return self._call_for_scores("finish_epoch", waiting, metrics, taken=())
        finally:
            self.totals = totals

    def _call_for_scores(
        self, event: str, waiting: list[Hook], metrics: Mapping[str, float], taken: Collection[str]
    ) -> dict[str, float]:
        """Call hooks that may score. The ranks combine the scores after each, so that a later one sees the same."""
        self.totals = dict(metrics)
        chiefs_order = self._cluster.all_gather(_class_names(waiting))[0]  # another rank may lack some, or have more
        self._scores = scores = HookScores(self._cluster, {*metrics, *taken})
        try:
            for name in chiefs_order:
                while name in _class_names(waiting):
                    hook = waiting.pop(0)
                    self._call(event, hook)
                    if type(hook).__name__ == name:
                        break
                self.totals |= scores.exchange()
            for hook in waiting:
                self._call(event, hook)
            self.totals |= scores.exchange()
        finally:
            self._scores = None
        self._follow_changes(event)
        return {**metrics, **scores.values}

    def score(self, values: Mapping[str, Any]) -> None:
        """Do what `Trainer.score` promises."""
        if self._scores is None:
            now = f"in {self._running_event} of {self.phase!r}" if self._running_event else "outside a hook"
            raise ConfigError(
                f"trainer.score was called {now}. Call it in a hook's post_epoch, if trainer.phase is 'valid', or in"
                " finish_epoch. To draw a curve at other times, use trainer.plot."
            )
        self._scores.add(values)

    def record(self, values: Mapping[str, Any]) -> None:
        """Do what `Trainer.record` promises."""
        if self._running_event != "post_step" or self.batch is None:
            raise ConfigError("trainer.record adds to the step that has just ended, so call it in a hook's post_step.")
        self.meter.add_to_latest(values, sum(samples for _, samples in self.batch.passes))

    @property
    def metrics(self) -> dict[str, float]:
        """The latest step's metrics in `post_step`, and otherwise the totals."""
        return self.meter.latest_values() if self._running_event == "post_step" else self.totals

    @contextmanager
    def active(self, isolated_rng: AbstractContextManager[None]) -> Iterator[None]:
        """Call `begin` on entry and `end` on exit. `begin` runs once per start, so its draws must not count."""
        try:
            self._app_state.before_begin()
            with isolated_rng, self._modes.recording_choices():
                self.call("begin")
            self._app_state.start_tracking()
            self._is_active = True
            yield
        finally:
            self._is_active = False
            self.call("end")


def _overrides(hook: Hook, event: str) -> bool:
    return getattr(getattr(hook, event), "__func__", None) is not getattr(Hook, event)


def _has_event(hook: Hook, event: str, *arguments: str) -> bool:
    """Whether a hook has a method for dtrain to call with the trainer and these. Any other is the app's own."""
    try:
        signature(getattr(hook, event)).bind("trainer", *arguments)
    except (TypeError, ValueError):
        return False
    return _overrides(hook, event)


def _class_names(hooks: Sequence[Hook]) -> list[str]:
    return [type(hook).__name__ for hook in hooks]
