"""Calling the user's hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from dtrain.checkpointing.app_state import AppState
from dtrain.data.splits.base import Batch
from dtrain.hooks import EVENTS, Hook
from dtrain.metrics.meter import Meter
from dtrain.model.modes import TrainingModes

_EVENTS_THAT_MAY_FREEZE = ("pre_epoch", "pre_step", "post_step")


class HookRunner:
    """Calls the hooks at each event, and holds what the trainer's properties show them meanwhile."""

    def __init__(self, hooks: Sequence[Hook], trainer: Any, app_state: AppState, modes: TrainingModes) -> None:
        self.hooks = hooks
        self._trainer = trainer
        self._app_state = app_state
        self._modes = modes

        self.phase = "train"
        self.totals: dict[str, float] = {}  # the metrics of the epoch or validation that ended last
        self.batch: Batch | None = None
        self.meter = Meter({})  # of the phase
        self.muted = False  # whether the hooks' commands are dropped
        self.running_hook: Hook | None = None
        self._running_event = ""
        self.callbacks = {event: self._callbacks_for(event) for event in EVENTS}

    def _callbacks_for(self, event: str) -> list[Callable[[], None]]:
        """The calls to make at an event. Hooks that do not override it are left out, and so cost nothing."""
        callbacks: list[Callable[[], None]] = [
            partial(self._call, event, hook) for hook in self.hooks if _overrides(hook, event)
        ]
        if callbacks and event in _EVENTS_THAT_MAY_FREEZE:
            callbacks.append(self._follow_freezing)
        return callbacks

    def call(self, event: str) -> None:
        for callback in self.callbacks[event]:
            callback()

    def _call(self, event: str, hook: Hook) -> None:
        self._running_event = event
        self.running_hook = hook
        try:
            getattr(hook, event)(self._trainer)
        finally:
            self._running_event = ""
            self.running_hook = None

    def _follow_freezing(self) -> None:
        if self.phase == "train":
            self._modes.update_after_freezing()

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
            yield
        finally:
            self.call("end")


def _overrides(hook: Hook, event: str) -> bool:
    return getattr(getattr(hook, event), "__func__", None) is not getattr(Hook, event)
