"""Pinning the checkpoint before each change and loss spike, and judging how the run has fared since."""

import math
from collections.abc import Mapping
from typing import Any

from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.data.splits.steps_only import can_validate
from dtrain.engine.build import Engine
from dtrain.engine.loss_watch import LEVEL_STEPS
from dtrain.link.messages import Command
from dtrain.reporting.reporter import Reporter
from dtrain.storage.tree import Pin

MIN_STEPS = 3  # after a change, before the loss is held against it
# A score is clearly worse once it has lost this share of itself, by whether higher (1) or lower (-1) is better.
CLEARLY_WORSE = {1: 1 / 4, -1: 1 / 2}
CLEARLY_LOWER = 1 / 10  # the share by which a loss has to fall, to show that the run still learns


class Safeguard:
    """Keeps a way back from each change, and says when one has done harm.

    Every rank calls its methods, and the chief alone keeps the pins.
    """

    def __init__(self, engine: Engine, checkpointer: Checkpointer, reporter: Reporter) -> None:
        self._progress = engine.state.progress
        self._steering = engine.steering
        self._evaluator = engine.evaluator
        self._losses = engine.losses
        self._validates = can_validate(engine.state.estimator.data)
        self._checkpointer = checkpointer
        self._store = checkpointer.store
        self._reporter = reporter

    # Pinning.

    def pin_before_change(self, command: Command, was: dict[str, Any] | None = None) -> None:
        """Save this step, and keep it until the run has recovered from the change that follows.

        For a setting that is not steered, `was` has the value that it had.
        """
        self._checkpointer.save()
        self._checkpointer.repeat_check.forget()
        could_harm = command.key not in (*LENGTH_SETTINGS, "patience")
        self._add_pin(
            self._progress.step,
            str(command).removeprefix("set "),
            suspect=could_harm,
            undoable=could_harm and not was,
            was=was if could_harm and was else {},
            lr=self._steering.rates.lr(self._progress.step),
            loss=self._losses.level(),
            ceiling=self._losses.ceiling(),
            peak=self._losses.peak(),
        )

    def pin_before_spike(self, step: int, loss: float) -> None:
        """Say that the loss of a step has spiked, and keep the last checkpoint before that."""
        self._checkpointer.write_reserve()
        if not self._store:
            return
        tree = self._store.coming_tree
        usual = self._losses.level(ago=self._progress.step - step + 1)
        before = next((info for info in reversed(tree.along()) if info.step < step), None)
        if before:
            self._add_pin(before.step, f"the loss spike at {step:,}", spike=True, loss=usual)
        text = f"The loss spiked to {loss:.4g} at step {step:,}"
        if usual is not None:
            text += f", from about {usual:.4g}"
        self._reporter.alert("spike", step, f"{text}.", tree.label(before) if before else None)

    def _add_pin(self, step: int, cause: str, **fields: Any) -> None:
        if not self._store:
            return
        metric = self._evaluator.metric
        score = self._evaluator.scores.valid.get(metric, math.nan)
        pin = Pin(
            line=self._store.tree.head,
            step=step,
            causes=[cause],
            metric=metric,
            sign=self._evaluator.sign,
            score=score if math.isfinite(score) else None,
            **fields,
        )
        self._store.tree.add_pin(pin)
        self._publish()

    def _publish(self) -> None:
        assert self._store
        self._store.write_tree()
        if self._store.idle:
            self._reporter.saved()

    # Judging.

    def judge(self, valid: Mapping[str, float] | None = None) -> None:
        """Mark the pins that the run has recovered from, and blame one if the run is clearly worse since.

        Call it after new training losses, and with the metrics of each validation.
        """
        if not (self._store and self._store.tree.pins):
            return
        tree = self._store.tree
        pins = [pin for pin in (*tree.pins_along(), *tree.pins_along(spikes=True)) if not pin.recovered]
        worse_loss: list[Pin] = []
        worse_score: list[Pin] = []
        for pin in pins:
            if self._loss_is_clearly_worse(pin):
                worse_loss.append(pin)
            elif self._can_compare_scores(pin, valid):
                gain = self._gain_in_score(pin, valid)
                pin.recovered = gain is not None and gain >= 0
                if gain is not None and _is_clear_loss(pin, gain):
                    worse_score.append(pin)
            else:
                pin.recovered = self._loss_is_as_good(pin)

        blamed = None if tree.culprit() else _choose_culprit(worse_loss, worse_score)
        if blamed:
            self._blame(blamed)
        if blamed or any(pin.recovered for pin in pins):
            self._publish()

    def _steps_since(self, pin: Pin) -> int:
        return self._progress.step - pin.step

    def _loss_is_clearly_worse(self, pin: Pin) -> bool:
        steps = self._steps_since(pin)
        level = self._losses.level(steps) if steps >= MIN_STEPS else None
        if level is None or pin.ceiling is None or not level > pin.ceiling:
            return False
        # A few losses are noisy, and have to pass the highest of before too.
        return steps >= LEVEL_STEPS or (pin.peak is not None and level > pin.peak)

    def _loss_is_as_good(self, pin: Pin) -> bool:
        level = self._losses.level() if self._steps_since(pin) >= LEVEL_STEPS else None
        if level is None or pin.loss is None:
            return level is not None
        # Before the first validation the loss may still be that of chance, at which a ruined model ends up too.
        may_be_ruined = self._validates and (pin.worse or pin.spike)
        return level <= pin.loss - (abs(pin.loss) * CLEARLY_LOWER if may_be_ruined else 0)

    def _can_compare_scores(self, pin: Pin, valid: Mapping[str, float] | None) -> bool:
        return pin.score is not None and pin.metric in (valid or self._evaluator.scores.valid)

    def _gain_in_score(self, pin: Pin, valid: Mapping[str, float] | None) -> float | None:
        """How much better a validation is than the pin's, or None if there is none from after the pin."""
        if not valid or pin.score is None or not self._steps_since(pin):
            return None
        return pin.sign * (valid[pin.metric] - pin.score)

    def _blame(self, pin: Pin) -> None:
        assert self._store
        pin.worse = True
        tree = self._store.coming_tree
        pinned = tree.pinned(pin)
        label = tree.label(pinned) if pinned else str(pin.step)
        text = f"The run is clearly worse since `{', '.join(pin.causes)}` at step {pin.step:,}."
        self._reporter.alert("worse", self._progress.step, text, label)


def _is_clear_loss(pin: Pin, gain: float) -> bool:
    assert pin.score is not None
    return math.isnan(gain) or gain <= -abs(pin.score) * CLEARLY_WORSE[pin.sign]


def _choose_culprit(worse_loss: list[Pin], worse_score: list[Pin]) -> Pin | None:
    """Choose which change to blame, of those that could do harm and that the run is worse since.

    The loss is seen before each next change, so it blames the latest. A validation cannot tell between the changes
    since the one before it, and blames the first of them.
    """
    if by_loss := [pin for pin in worse_loss if pin.suspect]:
        return by_loss[-1]
    by_score = [pin for pin in worse_score if pin.suspect]
    return next((pin for pin in by_score if pin.score == by_score[-1].score), None)
