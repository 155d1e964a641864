"""Taking back a step that has run out of memory, so that it can be taken again in more passes."""

from dtrain import log
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.cluster.shortage import CANNOT_FOLLOW, OutOfMemorySignal, Shortage
from dtrain.engine.build import Engine
from dtrain.engine.step_undo import StepUndo
from dtrain.errors import ConfigError
from dtrain.link.messages import Command
from dtrain.reporting.reporter import Reporter
from dtrain.run.rollback import Rollbacks
from dtrain.storage.changes import OUT_OF_MEMORY
from dtrain.utils.memory import is_out_of_memory, release_frames


class MemoryRecovery:
    """Undoes the failed step in place if that is known to leave no trace, and else goes back to the last checkpoint.

    Either way the division holds from the failed step on, so the result does not depend on where checkpoints fall.
    Every rank calls its methods.
    """

    def __init__(
        self, engine: Engine, undo: StepUndo, checkpointer: Checkpointer, rollbacks: Rollbacks, reporter: Reporter
    ) -> None:
        self._divider = engine.divider
        self._runner = engine.runner
        self._hooks = engine.hooks
        self._progress = engine.state.progress
        self._cluster = engine.runtime.cluster
        self._undo = undo
        self._checkpointer = checkpointer
        self._rollbacks = rollbacks
        self._has_gone_back = False  # and has yet to reach the failed step again
        self._divider.announce = lambda step, text: reporter.alert("memory", step, text, None)

    def before_steps(self) -> float:
        """See to it that there is a way back, and return the step at which the loop must hold a sync point."""
        step = self._progress.step
        retried = self._divider.retried_step
        self._checkpointer.keep_in_reserve()
        if step == retried and self._has_gone_back:
            self._has_gone_back = False
            self._checkpointer.save()  # so that a further attempt has no steps to repeat
        return retried if step < retried else retried + 1

    def after_steps(self) -> None:
        """Record the division of a step that has been taken again. Call once no rank is known to have failed."""
        if self._progress.step > self._divider.retried_step:
            self._divider.confirm("train")

    def shortage_in(self, error: Exception, in_step: bool) -> Shortage:
        """Return the shortage that every rank is about to recover from. Any other error is raised."""
        step = self._progress.step
        if isinstance(error, OutOfMemorySignal):
            return error.shortage
        is_newly_divided = in_step and step == self._divider.retried_step and self._divider.cut.accumulate > 1
        if is_newly_divided and isinstance(error, ConfigError):
            self._divider.refuse_attempt(error)
        if not (in_step and is_out_of_memory(error)):
            raise error
        release_frames(error)
        shortage = Shortage.of(error, step, "train")
        if self._cluster.size > 1:
            passes = 2 * self._divider.cut.accumulate
            self._divider.refuse(shortage, f"{CANNOT_FOLLOW} Start again with accumulate = {passes} or more.")
        return shortage

    def recover(self, shortage: Shortage, in_step: bool) -> bool:
        """Plan the next attempt, and return whether the run has gone back for it. Raises OutOfMemory if it cannot."""
        if shortage.phase == "valid":  # the evaluator has planned it, and could not take its hooks' deeds back
            self._go_back(shortage)
            return True
        self._runner.abandon_step()
        is_undone = all(self._cluster.all_gather(in_step and self._undo_in_place(shortage)))
        self._runner.updated |= not is_undone and self._cluster.size > 1  # so that no rank saves it
        self._divider.divide_step(shortage)
        if is_undone:
            self._checkpointer.repeat_check.forget()
        else:
            self._go_back(shortage)
        return not is_undone

    def _undo_in_place(self, shortage: Shortage) -> bool:
        callbacks = self._hooks.callbacks
        # A hook may have edited the weights or given a command, and would do so again.
        has_called_hooks = callbacks["pre_step"] or (callbacks["pre_epoch"] and self._progress.position == 0)
        if self._runner.updated or has_called_hooks or shortage.step != self._progress.step:
            return False
        return self._undo.restore()

    def _go_back(self, shortage: Shortage) -> None:
        self._runner.updated = True
        if not self._checkpointer.write_reserve():
            advice = f"Set accumulate = {self._divider.cut.accumulate} or more."
            if shortage.phase == "valid":
                advice = "Set a lower valid_size."
            self._divider.refuse(shortage, f"There is no checkpoint from which to do it again. {advice}")
        self._runner.forget_metrics()
        self._rollbacks.go_to(lambda tree: tree.along()[-1], Command(a="rollback"), OUT_OF_MEMORY)
        self._runner.updated = False
        self._has_gone_back = self._progress.step < shortage.step
        if self._has_gone_back:
            log.train.info("%s. Going back to the checkpoint of step %d.", shortage, self._progress.step)
