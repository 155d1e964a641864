"""Moving the state to and from the run folder: saves, rollbacks, and recovery from a non-finite loss."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import NoReturn

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.engine.evaluator import Abandoned
from dtrain.engine.state import TrainState
from dtrain.errors import ConfigError, Diverged, Error
from dtrain.link.messages import Command
from dtrain.progress import Scores
from dtrain.reporting.reporter import Reporter
from dtrain.steering.steering import Steering
from dtrain.storage.changes import ON_NAN, USER
from dtrain.storage.checkpoints import Checkpoints, Key

MAX_TRIES = 5
FACTOR = 0.5


class Checkpointer:
    """Knows which step is saved. Every rank calls its methods; only the chief has `checkpoints`, and a dry run none."""

    def __init__(
        self,
        state: TrainState,
        steering: Steering,
        scores: Scores,
        reporter: Reporter,
        cluster: Cluster,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._state, self._progress, self._steering, self._scores = state, state.progress, steering, scores
        self._reporter, self._cluster, self._checkpoints = reporter, cluster, checkpoints
        self._dry = not cluster.broadcast(checkpoints is not None)
        self._saved = None if state.estimator.fresh else self._key()
        self.saved_at = monotonic()

    def _key(self) -> Key:
        return Key(self._progress.step, self._progress.settled)

    @property
    def _pinned(self) -> int | None:
        """The step of the latest change by hand."""
        return next((change.step for change in reversed(self._steering.in_force) if change.by == USER), None)

    def save(self, anchor: bool = False, pin: bool = False) -> None:
        """Start to write a checkpoint of this step, unless there is one. `on_nan` goes back to an `anchor`."""
        progress, key = self._progress, self._key()
        if self._saved == key or self._dry:
            return
        if self._checkpoints:
            self._checkpoints.wait()  # so that there is one snapshot in memory at a time
        checkpoint = self._state.capture({"valid": self._scores.valid, "settings": self._steering.plain()})
        progress.anchor = key.step if anchor else progress.anchor  # only now that the weights are known to be finite
        self._saved, self.saved_at = key, monotonic()
        if self._checkpoints and checkpoint:
            checkpoint["state"]["progress"]["anchor"] = progress.anchor
            fallback = progress.anchor if self._steering.ctx.on_nan == "rollback" else None
            self._checkpoints.save(key, checkpoint, self._scores.best_step, fallback, None if pin else self._pinned)

    def change(self, command: Command, by: str) -> None:
        """Make a change that has been checked, once the step before it is saved."""
        self.save(pin=True)
        self._steering.make(command, by, self._progress.step)

    def catch_up(self) -> None:
        """Put the recorded changes whose turn has come in force."""
        for change in self._steering.recorded(self._progress.step, self._progress.settled):
            self._steering.enforce(change)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """A fault in validation should not cost what has been trained."""
        try:
            yield
        except Exception as error:
            if self._cluster.size == 1 and not isinstance(error, Abandoned):  # other ranks may not have failed
                with suppress(Error):
                    self.save()
                    self.wait()
            raise

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise what went wrong with it."""
        if self._checkpoints:
            self._checkpoints.wait()
            self._reporter.saved(self._checkpoints.steps(), self._pinned)

    def poll(self) -> None:
        if self._checkpoints and self._checkpoints.write_finished:
            self.wait()

    def rollback(self, command: Command, by: str, recovering: bool = False) -> None:
        """Go back to a checkpoint. Raises ConfigError, with nothing changed, if there is no such one."""
        left, checkpoints = self._progress.step, self._checkpoints
        checkpoint = self._cluster.from_chief(
            lambda: checkpoints and checkpoints.rewind(command.val, self._pinned, left)
        )
        assert checkpoint
        self._state.restore(checkpoint)
        self._saved = self._key()
        self._steering.changes.record_rollback(command, by, self._progress.step, left, recovering)
        self._reporter.moved(checkpoint["history"])
        self.catch_up()
        self.wait()

    def recover(self, error: Diverged) -> None:
        """Go back to the latest checkpoint that the settings asked for, at a lower rate, or else raise."""
        steering, anchor, step = self._steering, self._progress.anchor, self._progress.step
        if steering.ctx.on_nan != "rollback" or anchor is None:
            self._give_up(error, "Try a lower lr_initial, or clip_norm.")
        if steering.changes.recoveries >= MAX_TRIES:
            self._give_up(error, f"Lowering the rate {MAX_TRIES} times has not helped.")
        steered = steering.rates.lr(step)
        try:
            self.rollback(Command(a="rollback", val=anchor), ON_NAN, recovering=True)
        except ConfigError as refusal:
            self._give_up(error, f"It cannot be rolled back: {refusal}.")
        # The rollback abandons later changes of the rate, but one that had lowered it still counts.
        factor = FACTOR * (steered / restored if 0 < steered < (restored := steering.rates.lr(step)) else 1)
        log.train.warning("%s Going back to step %d at %.3g times the rate.", error, anchor, factor)
        steering.make(Command(a="scale", val=factor), ON_NAN, anchor)
        self._reporter.acks()

    def _give_up(self, error: Diverged, advice: str) -> NoReturn:
        """If a resume would only apply the latest manual change again and diverge again, undo that change first."""
        if (pinned := self._pinned) is not None and self._saved == (pinned, True):
            command = next(change.command for change in reversed(self._steering.in_force) if change.by == USER)
            self.rollback(Command(a="rollback", val=pinned), ON_NAN)
            advice = f"The run is back at step {pinned}, from before `{command}`. Start it again to go on from there."
        raise Diverged(f"{error} {advice}", error.step)
