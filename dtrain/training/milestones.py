"""What the settings ask for at given steps: validation, the best so far, the history, and checkpoints."""

import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from dtrain import log
from dtrain.errors import ConfigError, Error, did_you_mean
from dtrain.link.messages import RESERVED
from dtrain.metrics.meter import Tally
from dtrain.parts import checkpoint
from dtrain.training import goal, terminal, validation
from dtrain.training.callbacks import Callbacks
from dtrain.training.run import Run


def _every(interval: int | None, count: int) -> bool:
    return bool(interval and count and count % interval == 0)


class Milestones:
    """Nothing here depends on the clock. `stopping` says whether a validation should be given up."""

    def __init__(self, run: Run, hooks: Callbacks, stopping: Callable[[], object]) -> None:
        self.run, self.parts, self.hooks, self.stopping = run, run.parts, hooks, stopping
        self._since = monotonic()

    def next_due(self) -> float:
        """The next step that has one, apart from the end of the epoch."""
        ctx, step = self.run.controls.ctx, self.parts.progress.step
        validation_due = (step // ctx.validate_steps + 1) * ctx.validate_steps if ctx.validate_steps else math.inf
        return min(validation_due, ctx.max_steps or math.inf)

    def settle(self, run_schedule: Callable[[], None]) -> None:
        """Do what is due at this step. If a validation is given up, the step stays unsettled for the next start."""
        run, progress, ctx = self.run, self.parts.progress, self.run.controls.ctx
        step, epoch_ended = progress.step, progress.step > 0 and progress.position == 0
        regular = (epoch_ended and _every(ctx.validate_ep, progress.epoch)) or _every(ctx.validate_steps, step)
        if (
            step
            and (epoch_ended or goal.reached(self.parts))
            and not (progress.train if epoch_ended else progress.sums)
        ):
            raise ConfigError("step has returned None for every batch. It must return the loss.")
        scores: dict[str, float] = {}
        improved = False
        if regular or goal.reached(self.parts):
            validation.measure_statistics(self.parts)
            if self.parts.data.valid:
                try:
                    progress.valid = scores = self._validate(regular)
                except validation.Abandoned:
                    return
                except Exception:
                    if self.parts.cluster.size == 1:  # other ranks may not have failed, and would not take part
                        self._keep_progress()
                    raise
                improved = bool(scores) and self._judge(scores, regular)
                run.bulletin.measured("tm", **scores, **({"best": True} if improved else {}))
        if scores or epoch_ended or goal.reached(self.parts):
            train = progress.train if epoch_ended else Tally(progress.sums).values(self.parts.sum_metrics)
            row = {
                "step": step,
                "epoch": run.bulletin.epoch(),
                "lr": run.controls.rate(step - 1),
                "train": train,
                "valid": scores,
            }
            progress.history.append(row)
            log.train.info(terminal.row_line(row, ctx.max_ep, improved, monotonic() - self._since))
            self._since = monotonic()
        run_schedule()
        progress.settled = True
        anchor = (epoch_ended and _every(ctx.save_interval, progress.epoch)) or (step == 0 and ctx.on_nan == "rollback")
        if anchor or improved:
            run.save(anchor=anchor)

    def validate_by_hand(self) -> None:
        if not self.parts.data.valid:
            raise ConfigError("the data has no valid split")
        try:
            scores = self._validate(regular=False)
        except validation.Abandoned:
            raise ConfigError("the run is stopping") from None
        self.run.bulletin.measured("tm", **scores, by_hand=True)
        log.valid.info("step %d, on request: valid %s", self.parts.progress.step, terminal.scores_text(scores))

    def _validate(self, regular: bool) -> dict[str, float]:
        """Hooks see every validation, but only a whole one at a regular step may leave a mark on the run."""
        before = checkpoint.hook_states(self.parts)
        self.hooks.muted = undo = not regular
        try:
            scores = validation.validate(self.parts, self.hooks, self.stopping)
        except validation.Abandoned:
            undo = True
            raise
        finally:
            self.hooks.muted = False
            if undo:
                checkpoint.load_hook_states(self.parts, before)
        if clash := RESERVED & scores.keys():
            raise ConfigError(f"{min(clash)!r} is taken, so it cannot name a metric. Rename it.")
        return scores

    def _keep_progress(self) -> None:
        """A fault in validation should not cost what has been trained."""
        with suppress(Error):
            self.run.save()
            self.run.wait_for_save()

    def _judge(self, scores: dict[str, float], regular: bool) -> bool:
        progress, name = self.parts.progress, goal.metric(self.parts)
        if name not in scores:
            self._keep_progress()
            hint = did_you_mean(name, scores) or f" There are: {', '.join(scores) or 'none'}."
            raise self.run.start.config.mistake("best_metric", f"validation gave no {name}.{hint}")
        sign = 1 if goal.mode(self.parts) == "max" else -1
        to_beat = sign * progress.best.get(name, -sign * math.inf)
        improved = math.isfinite(scores[name]) and not sign * scores[name] <= to_beat
        if improved:
            progress.best, progress.best_step, progress.stale = scores, progress.step, 0
        elif regular:
            progress.stale += 1
        return improved
