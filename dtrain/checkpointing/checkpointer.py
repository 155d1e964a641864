"""Moving the state to and from the run folder: saves and rollbacks."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from dtrain.checkpointing.contents import Contents
from dtrain.checkpointing.frozen import FrozenWeights
from dtrain.checkpointing.outcomes import Outcomes
from dtrain.checkpointing.shard_saver import ShardSaver
from dtrain.config.settings import LENGTHS
from dtrain.engine.build import Engine
from dtrain.errors import ConfigError, Diverged
from dtrain.estimator import all_buffers
from dtrain.link.messages import Command
from dtrain.link.status import LOCK
from dtrain.reporting.reporter import Reporter
from dtrain.run.safeguard import Safeguard
from dtrain.storage.changes import RESTART, SCHEDULE, USER
from dtrain.storage.checkpoints import Checkpoint, require_seen
from dtrain.storage.run_dir import RunDir
from dtrain.storage.tree import Info, Move, Tree


class Checkpointer:
    """Knows which step is saved. Every rank calls its methods; only the chief has a `run_dir`, and a dry run none."""

    def __init__(self, engine: Engine, reporter: Reporter, run_dir: RunDir | None) -> None:
        self._state, self._progress, self._steering = engine.state, engine.state.progress, engine.steering
        self._scores, self._cluster, estimator = engine.evaluator.scores, engine.runtime.cluster, engine.state.estimator
        self._reporter, self._run_dir, self._evaluator = reporter, run_dir, engine.evaluator
        self.checkpoints = checkpoints = run_dir.checkpoints if run_dir else None
        self.dry = not self._cluster.broadcast(run_dir is not None)
        self.folder = self._cluster.broadcast(reporter.folder.absolute())  # as the chief sees it
        self._lazy = bool(engine.runtime.sharding)
        if self._lazy and not self.dry:
            require_seen(self.folder / LOCK)
        self._shards = ShardSaver(estimator, self._cluster, self.folder)
        self._saved = None if estimator.fresh else self._here()
        self.saved_at = monotonic()
        self._owed: bool | None = None  # if a save has to wait for the hooks' `begin`: whether it is an anchor
        self.outcomes = Outcomes(estimator, self._cluster, checkpoints)
        self._contents = Contents(engine.hooks.read_by_data, self._progress.step)
        self.safeguard = Safeguard(checkpoints, self._progress, engine.evaluator, engine.losses, reporter)
        self._frozen = checkpoints and FrozenWeights(
            lambda: [*estimator.named_parameters().values(), *all_buffers(estimator)]
        )

    def _here(self) -> tuple[int, bool]:
        return self._progress.step, self._progress.settled

    # Saving.

    def save(self, anchor: bool = False, again: bool = False) -> None:
        """Start to write a checkpoint of this step, unless there is one and it is not wanted `again`.

        `on_nan` goes back to an `anchor`.
        """
        progress, scores, frozen = self._progress, self._scores, self._frozen
        if self.dry or (self._saved == self._here() and not again):
            return
        if self._state.waits_for_begin:
            self._owed = anchor
            return
        if self.checkpoints:
            self.checkpoints.wait()  # so that there is one snapshot in memory at a time
        shared = self._cluster.broadcast(self.checkpoints.shared() if self.checkpoints else set[str]())
        about = {"valid": scores.valid, "settings": self._steering.plain()}
        self._shards.begin()
        checkpoint = self._state.capture(about, frozen.unchanged if frozen else list, self._shards.store, shared)
        progress.anchor = progress.step if anchor else progress.anchor  # now that the weights are known to be finite
        self._saved, self.saved_at = self._here(), monotonic()
        self.outcomes.after_save()
        if self.checkpoints and checkpoint:
            checkpoint["state"]["progress"]["anchor"] = progress.anchor
            self._contents.announce(checkpoint, self._state)
            blocks = [name for name, block in checkpoint["state"]["blocks"].items() if isinstance(block, dict)]
            info = Info(
                step=progress.step,
                settled=progress.settled,
                epoch=progress.epochs(self._state.estimator.data.train.num_total),
                valid=scores.valid if scores.valid_step == progress.step else {},
                best_step=scores.best_step,
                fallback_step=progress.anchor if self._steering.ctx.on_nan == "rollback" else None,
                frozen=sorted({*self._shards.frozen, *blocks, *(digest for _, digest in checkpoint["frozen"])}),
                whole=checkpoint["whole"],
            )
            tree = self.checkpoints.tree
            tree.metric, tree.sign = self._evaluator.metric, self._evaluator.sign  # which a first validation settles
            for tensor, digest in checkpoint["frozen"]:
                self.checkpoints.share(digest, tensor)
            checkpoint["shards"] = self._shards.drafts
            self.checkpoints.save(info, checkpoint)

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise what went wrong with it."""
        if self.checkpoints:
            self.checkpoints.wait()
            self._reporter.saved()

    def poll(self) -> None:
        if self.checkpoints and self.checkpoints.write_finished:
            self.wait()

    def come_to_rest(self) -> None:
        """The start is over: finish the last save, and the model files."""
        self.wait()
        if self.checkpoints:
            self.checkpoints.publish(at_rest=True)

    # Changes.

    def keep_before(self, command: Command, was: dict[str, Any] | None = None) -> None:
        """Save this step, and keep it until the run has recovered from a change that follows.

        For a setting that is not steered, `was` has the value that it had.
        """
        self.save()
        self.outcomes.forget()
        suspect, lr = command.key not in (*LENGTHS, "patience"), self._steering.rates.lr(self._progress.step)
        fields = {"suspect": suspect, "undoable": suspect and not was, "was": was if suspect and was else {}, "lr": lr}
        self.safeguard.pin_change(str(command).removeprefix("set "), fields)

    def save_then_apply(self, command: Command, by: str) -> None:
        """Make a change by hand that has been checked."""
        self.keep_before(command)
        self._steering.record_and_apply(command, by, self._progress.step)

    def take_up(self) -> None:
        """At a checkpoint that has just been loaded: make the changes of its step, which it is from before."""
        step = self._progress.step
        for command in self._steering.scheduled(step) if self._progress.settled else ():
            if command.is_change:  # it was added to the schedule after the checkpoint was written
                self._steering.record_and_apply(command, SCHEDULE, step)
        self.catch_up()

    def catch_up(self) -> None:
        """Put the recorded changes whose turn has come in force."""
        if self._owed is not None and not self._state.waits_for_begin:
            anchor, self._owed = self._owed, None
            self.save(anchor, again=True)
        changes = self._steering.due_changes(self._progress.step, self._progress.settled)
        for change in changes:
            if change.by in (USER, RESTART):
                self.keep_before(change.command)
        for change in changes:
            self._steering.apply(change)

    # Going back.

    def rollback(self, command: Command, by: str) -> None:
        """Save this step and go to a checkpoint. Raises ConfigError, with nothing changed, if there is no such one."""
        label, now = command.val, self._progress.step
        assert label is None or isinstance(label, int | str)
        self.move(command, by, lambda tree: tree.target(label, now), saving=True)

    def move(
        self, command: Command, by: str, choose: Callable[[Tree], Info], saving: bool = False, recovering: bool = False
    ) -> None:
        """Go to the checkpoint that the chief chooses, on a new line, and record it as the answer to `command`."""
        run_dir, now = self._run_dir, self._progress.step

        def load() -> tuple[Info, Checkpoint]:
            assert run_dir and run_dir.stored
            run_dir.checkpoints.wait()
            run_dir.stored.refuse_before_fork((target := choose(run_dir.checkpoints.tree)).step)
            checkpoint = run_dir.checkpoints.load(target, self._lazy)
            run_dir.checkpoints.tree.bound_for = target
            return target, checkpoint

        def plan() -> Move:
            assert run_dir
            run_dir.checkpoints.wait()
            return run_dir.checkpoints.tree.plan(target, now)

        if self.dry:
            raise ConfigError("a dry run has no checkpoints")
        target, checkpoint = self._cluster.from_chief(load)
        if saving:
            with suppress(Diverged):  # weights that are not finite are no loss
                self.save()
        move = self._cluster.from_chief(plan)
        self._steering.changes.record_rollback(command, by, move, recovering)
        self._state.restore(checkpoint)
        self._saved = self._here()
        self._reporter.at_checkpoint(checkpoint["history"], move)
        if run_dir:  # only now that the journal has it, from which a start would finish it after a kill
            run_dir.take_back(self._steering.changes.restart_settings())
            run_dir.checkpoints.switch(move.parent, move.step)
        self.outcomes.after_restore()
        if by != USER:  # a hook or a recovery goes back in order to do otherwise
            self.outcomes.forget()
        self.take_up()
        self.wait()
