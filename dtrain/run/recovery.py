"""Rolling back without being told to: from a loss that is not finite, and from a spike."""

from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.config.paths import address_of
from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.engine.build import Engine
from dtrain.errors import ConfigError, Diverged
from dtrain.link.messages import Command
from dtrain.reporting.reporter import Reporter
from dtrain.run.rollback import Rollbacks
from dtrain.run.safeguard import Safeguard
from dtrain.storage.changes import ON_NAN, ON_SPIKE, RESTART, USER
from dtrain.storage.tree import Info, Tree

MAX_RETRIES = 5  # at a lower rate, in a run's life
LR_FACTOR = 0.5  # of each such retry
STEPS_AFTER_CHANGE = 5  # within which a spike is held against a change by hand
MAX_SKIPS = 16  # around one spike


class Recovery:
    """Chooses the checkpoint to go back to, and what to do otherwise from there. Every rank calls its methods."""

    def __init__(
        self, engine: Engine, checkpointer: Checkpointer, rollbacks: Rollbacks, safeguard: Safeguard, reporter: Reporter
    ) -> None:
        self._steering = engine.steering
        self._progress = engine.state.progress
        self._cluster = engine.runtime.cluster
        self._is_dry_run = checkpointer.is_dry_run
        self._store = checkpointer.store
        self._rollbacks = rollbacks
        self._safeguard = safeguard
        self._reporter = reporter

    def _alert(self, kind: str, text: str) -> None:
        """Say why the run has gone back. The alert is of the step that it went to, or it would be abandoned too."""
        self._reporter.alert(kind, self._progress.step, text, None)

    # A loss that is not finite.

    def after_divergence(self, error: Diverged) -> None:
        """Undo the change that is to blame, or else do as `on_nan` says. Raises Diverged if the run cannot go on."""
        anchor = self._progress.anchor if self._steering.ctx.on_nan == "rollback" else None
        try:
            if self._undo_harmful_change(error, can_retry=anchor is not None):
                return
            if anchor is None:
                raise Diverged(f"{error} {self._cluster.from_chief(self._advice)}", error.step)
            self._retry_at_lower_rate(error, anchor)
        except ConfigError as refusal:
            raise Diverged(f"{error} It cannot be rolled back: {refusal}.", error.step) from None

    def _undo_harmful_change(self, error: Diverged, can_retry: bool) -> bool:
        """Go back to before a change that may have caused the divergence, and return whether there was one."""
        if self._is_dry_run:
            return False
        found = self._cluster.from_chief(lambda: self._find_harmful_change(can_retry))
        if not found:
            return False
        cause, info = found
        self._rollbacks.go_to(lambda _: info, Command(a="rollback", val=info.step), ON_NAN)
        self._alert(ON_NAN, f"{error} The run went back to step {info.step:,} and on from there, without `{cause}`.")
        return True

    def _find_harmful_change(self, can_retry: bool) -> tuple[str, Info] | None:
        """Find the blamed change, or else the latest that the run has not recovered from, and its checkpoint."""
        assert self._store
        self._store.wait()
        tree = self._store.tree
        suspects = [pin for pin in tree.pins_along() if not pin.recovered]
        if can_retry:  # the rate is lowered anyway, so a change that has not been blamed counts only if it raised it
            lr = self._steering.rates.lr(self._progress.step)
            suspects = [pin for pin in suspects if lr > pin.lr]
        for pin in (tree.culprit(), *reversed(suspects)):
            if pin and pin.undoable and (info := tree.pinned(pin)):
                return ", ".join(pin.causes), info
        return None

    def _retry_at_lower_rate(self, error: Diverged, anchor: int) -> None:
        steering = self._steering
        if steering.changes.nan_recoveries >= MAX_RETRIES:
            raise Diverged(f"{error} Lowering the rate {MAX_RETRIES} times has not helped.", error.step)
        step = self._progress.step
        lr_before = steering.rates.lr(step)
        command = Command(a="rollback", val=anchor)
        self._rollbacks.go_to(lambda tree: tree.find(anchor), command, ON_NAN, recovering=True)
        lr_after = steering.rates.lr(step)
        factor = LR_FACTOR
        if 0 < lr_before < lr_after:  # the rollback has abandoned a cut of the rate, which still counts
            factor *= lr_before / lr_after
        self._alert(ON_NAN, f"{error} The run went back to step {anchor:,}, at {factor:.3g} times the rate.")
        steering.record_and_apply(Command(a="scale", val=factor), ON_NAN)
        self._reporter.send_acks()

    def _advice(self) -> str:
        """Advice for the user on a loss that is not finite."""
        pins = self._store.tree.pins_along() if self._store else []
        for pin in pins:
            if pin.was and not pin.recovered:
                undo = f"`dtrain ctl {address_of(self._reporter.folder)} rollback {pin.step}` takes that back."
                return f"It has not recovered from `{', '.join(pin.causes)}` at step {pin.step:,}. {undo}"
        return "Try a lower lr_initial, or clip_norm."

    # A spike.

    def after_spike(self, step: int, loss: float) -> bool:
        """Do as `on_spike` says, and return whether the run has gone back."""
        if self._follows_manual_change(step):
            return False
        self._safeguard.pin_before_spike(step, loss)
        return self._steering.builtin("on_spike") == "rollback" and self._go_back_and_skip(step)

    def _follows_manual_change(self, step: int) -> bool:
        return any(
            change.by in (USER, RESTART)
            and change.command.key not in LENGTH_SETTINGS
            and step - change.step <= STEPS_AFTER_CHANGE
            for change in self._steering.in_force
        )

    def _go_back_and_skip(self, spike: int) -> bool:
        """Go back, and pass over the batch of the spike. Returns whether that could be done.

        If the loss spikes again close by, the cause lies in an earlier update, so earlier batches go too.
        """
        skipped = self._steering.skipped
        skipped_nearby = sum(step in skipped for step in range(spike - 1 - MAX_SKIPS, spike))
        if skipped_nearby >= MAX_SKIPS // 2:
            return False
        first = max(0, spike - 1 - 2 * skipped_nearby)
        to_skip = [step for step in range(first, spike) if step not in skipped]

        def latest_before(tree: Tree) -> Info:
            return tree.find(max((info.step for info in tree.along() if info.step <= first), default=first))

        try:
            self._rollbacks.go_to(latest_before, Command(a="rollback"), ON_SPIKE)
        except ConfigError:
            return False
        for step in to_skip:
            self._steering.changes.acknowledge(Command(a="skip"), ON_SPIKE, step)
        self._reporter.send_acks()
        batches = "that batch" if first == spike - 1 else f"the batches of steps {first + 1:,} to {spike:,}"
        went_back = f"The run went back to step {self._progress.step:,}"
        self._alert(ON_SPIKE, f"The loss spiked at step {spike:,}. {went_back}, to skip {batches}.")
        return True
