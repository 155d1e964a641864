"""Pinning the checkpoint before each change and loss spike, and judging how the run has fared since."""

import math
from collections.abc import Mapping

from dtrain.engine.evaluator import Evaluator
from dtrain.engine.loss_watch import LEVEL_STEPS, LossWatch
from dtrain.progress import Progress
from dtrain.reporting.reporter import Reporter
from dtrain.storage.checkpoints import Checkpoints
from dtrain.storage.tree import Pin

LEAST_STEPS = 3  # after a change, before the loss is held against it


class Safeguard:
    """Owns the verdicts on the pins. It acts on the chief alone: elsewhere `checkpoints` is None."""

    def __init__(
        self,
        checkpoints: Checkpoints | None,
        progress: Progress,
        evaluator: Evaluator,
        losses: LossWatch,
        reporter: Reporter,
    ) -> None:
        self._checkpoints, self._progress, self._evaluator = checkpoints, progress, evaluator
        self._losses, self._reporter = losses, reporter

    def pin_change(self, cause: str, fields: Mapping[str, object]) -> None:
        """Keep the checkpoint of this step, which is saved or being saved. `fields` are more of the Pin's."""
        losses = self._losses
        self._pin(
            self._progress.step, cause, loss=losses.level(), ceiling=losses.ceiling(), peak=losses.peak(), **fields
        )

    def pin_spike(self, step: int, loss: float) -> None:
        """Say that the loss of a step has spiked, and keep the last checkpoint before that."""
        if not self._checkpoints:
            return
        self._checkpoints.wait()
        tree, usual = self._checkpoints.tree, self._losses.level(ago=self._progress.step - step + 1)
        back = next((info for info in reversed(tree.along()) if info.step < step), None)
        if back:
            self._pin(back.step, f"the loss spike at {step:,}", spike=True, loss=usual)
        words = f"The loss spiked to {loss:.4g} at step {step:,}" + (
            "." if usual is None else f", from about {usual:.4g}."
        )
        self._reporter.alert("spike", step, words, tree.label(back) if back else None)

    def _pin(self, step: int, cause: str, **fields: object) -> None:
        if self._checkpoints:
            metric, sign = self._evaluator.metric, self._evaluator.sign
            score = self._evaluator.scores.valid.get(metric, math.nan)
            fields |= {"metric": metric, "sign": sign, "score": score if math.isfinite(score) else None}
            tree = self._checkpoints.tree
            tree.add_pin(Pin.model_validate({"line": tree.head, "step": step, "causes": [cause], **fields}))
            self._publish()

    def judge(self, valid: Mapping[str, float] | None = None) -> None:
        """Call after new training losses, and with the metrics of each validation."""
        if not (self._checkpoints and (tree := self._checkpoints.tree).pins):
            return
        pins = [pin for pin in (*tree.pins_along(), *tree.pins_along(spikes=True)) if not pin.recovered]
        by_loss, by_score, changed = [], [], False
        for pin in pins:
            steps = self._progress.step - pin.step
            level = self._losses.level(steps) if steps >= LEAST_STEPS else None
            # A few losses are noisy, and have to pass the highest of before too.
            limits = [pin.ceiling, pin.peak if steps < LEVEL_STEPS else pin.ceiling]
            if level is not None and all(limit is not None and level > limit for limit in limits):
                by_loss += [pin] * pin.suspect
            elif pin.score is not None and pin.metric in (valid or self._evaluator.scores.valid):
                gain = pin.sign * (valid[pin.metric] - pin.score) if valid and steps else None
                pin.recovered = gain is not None and gain >= 0
                if gain is not None and not gain > -abs(pin.score) / (4 if pin.sign > 0 else 2) and pin.suspect:
                    by_score.append(pin)
            elif level is not None and steps >= LEVEL_STEPS:
                pin.recovered = pin.loss is None or level <= pin.loss
            changed |= pin.recovered
        # The loss is seen before each next change, so it blames the latest. A validation cannot tell between those
        # since the one before it, and blames the first of them.
        blamed = by_loss[-1:] or [pin for pin in by_score if pin.score == by_score[-1].score][:1]
        for pin in blamed if tree.culprit() is None else ():
            pin.worse, back = True, tree.pinned(pin)
            words = f"The run is clearly worse since `{', '.join(pin.causes)}` at step {pin.step:,}."
            self._reporter.alert("worse", self._progress.step, words, tree.label(back) if back else str(pin.step))
            changed = True
        if changed:
            self._publish()

    def _publish(self) -> None:
        assert self._checkpoints
        self._checkpoints.write_tree()
        if self._checkpoints.idle:
            self._reporter.saved()
