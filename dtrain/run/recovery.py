"""Going back without being told to: from a loss that is not finite, and from a spike."""

from dtrain import log
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.config.settings import LENGTHS
from dtrain.engine.build import Engine
from dtrain.errors import ConfigError, Diverged
from dtrain.link.messages import Command
from dtrain.reporting.reporter import Reporter
from dtrain.storage.changes import ON_NAN, ON_SPIKE, RESTART, USER
from dtrain.storage.tree import Info, Tree

MAX_TRIES = 5
FACTOR = 0.5
AFTERMATH_STEPS = 5
MAX_SKIPS = 16  # around one spike


class Recovery:
    """Chooses the checkpoint to go back to, and what to do otherwise from there. Every rank calls its methods."""

    def __init__(self, engine: Engine, checkpointer: Checkpointer, reporter: Reporter) -> None:
        self._steering, self._progress, self._cluster = engine.steering, engine.state.progress, engine.runtime.cluster
        self._checkpointer, self._checkpoints, self._reporter = checkpointer, checkpointer.checkpoints, reporter

    def after_divergence(self, error: Diverged) -> None:
        """Undo the change that is to blame, or else do as `on_nan` says. Raises Diverged if the run cannot go on."""
        steering, anchor, step = self._steering, self._progress.anchor, self._progress.step
        retrying, steered = steering.ctx.on_nan == "rollback" and anchor is not None, steering.rates.lr(step)

        def blame() -> tuple[str, Info] | None:
            assert self._checkpoints
            self._checkpoints.wait()
            tree = self._checkpoints.tree
            # Where the rate is lowered anyway, a change that has not been seen to do harm is one only if it raised it.
            suspects = [pin for pin in tree.pins_along() if not pin.recovered and (steered > pin.lr or not retrying)]
            for pin in filter(None, (tree.culprit(), *reversed(suspects))):
                if pin.undoable and (info := tree.pinned(pin)):
                    return ", ".join(pin.causes), info
            return None

        try:
            if not self._checkpointer.dry and (blamed := self._cluster.from_chief(blame)):
                cause, info = blamed
                log.train.warning("%s Going back to step %d and on from there, without `%s`.", error, info.step, cause)
                self._checkpointer.move(Command(a="rollback", val=info.step), ON_NAN, lambda _: info)
                return
            if not retrying or anchor is None:
                raise Diverged(f"{error} {self._cluster.from_chief(self._advice)}", error.step)
            if steering.changes.recoveries >= MAX_TRIES:
                raise Diverged(f"{error} Lowering the rate {MAX_TRIES} times has not helped.", error.step)
            self._checkpointer.move(
                Command(a="rollback", val=anchor), ON_NAN, lambda tree: tree.find(anchor), recovering=True
            )
        except ConfigError as refusal:
            raise Diverged(f"{error} It cannot be rolled back: {refusal}.", error.step) from None
        # The rollback abandons later changes of the rate, but one that had lowered it still counts.
        factor = FACTOR * (steered / restored if 0 < steered < (restored := steering.rates.lr(step)) else 1)
        log.train.warning("%s Going back to step %d at %.3g times the rate.", error, anchor, factor)
        steering.record_and_apply(Command(a="scale", val=factor), ON_NAN, anchor)
        self._reporter.send_acks()

    def _advice(self) -> str:
        """What to do about a loss that is not finite."""
        pins = self._checkpoints.tree.pins_along() if self._checkpoints else []
        for pin in (pin for pin in pins if pin.was and not pin.recovered):
            undo = f"`dtrain ctl {self._reporter.folder} rollback {pin.step}` takes that back."
            return f"It has not recovered from `{', '.join(pin.causes)}` at step {pin.step:,}. {undo}"
        return "Try a lower lr_initial, or clip_norm."

    def after_spike(self, step: int, loss: float) -> bool:
        """Do as `on_spike` says, and return whether the run has moved. One just after a change is held against that."""
        by_hand = (c for c in self._steering.in_force if c.by in (USER, RESTART) and c.command.key not in LENGTHS)
        if any(step - change.step <= AFTERMATH_STEPS for change in by_hand):
            return False
        self._checkpointer.safeguard.pin_spike(step, loss)
        return self._steering.builtin("on_spike") == "rollback" and self._skip(step)

    def _skip(self, spike: int) -> bool:
        """If the loss spikes again close by, the cause lies in an earlier update, so earlier batches go too."""
        skipped = self._steering.skipped
        tries = sum(step in skipped for step in range(spike - 1 - MAX_SKIPS, spike))
        first = max(0, spike - 1 - 2 * tries)

        def choose(tree: Tree) -> Info:
            return tree.find(max((info.step for info in tree.along() if info.step <= first), default=first))

        if tries >= MAX_SKIPS // 2:
            return False
        steps = [step for step in range(first, spike) if step not in skipped]
        try:
            self._checkpointer.move(Command(a="rollback"), ON_SPIKE, choose)
        except ConfigError:
            return False
        for step in steps:
            self._steering.changes.answer(Command(a="skip"), ON_SPIKE, step)
        self._reporter.send_acks()
        return True
