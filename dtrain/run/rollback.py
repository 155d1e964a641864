"""Taking a live run to one of its checkpoints. `Tree.rollback_target_for` and recovery.py choose which."""

from collections.abc import Callable
from contextlib import suppress

from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.engine.build import Engine
from dtrain.errors import ConfigError, Diverged
from dtrain.link.messages import Command
from dtrain.reporting.reporter import Reporter
from dtrain.run.safeguard import Safeguard
from dtrain.storage.changes import USER
from dtrain.storage.checkpoints import Checkpoint
from dtrain.storage.run_dir import RunDir
from dtrain.storage.tree import Info, Move, Tree


class Rollbacks:
    """Makes and records rollbacks. Every rank calls its methods; only the chief has a `run_dir`."""

    def __init__(
        self,
        engine: Engine,
        checkpointer: Checkpointer,
        safeguard: Safeguard,
        reporter: Reporter,
        run_dir: RunDir | None,
    ) -> None:
        self._state = engine.state
        self._steering = engine.steering
        self._cluster = engine.runtime.cluster
        self._sharded = bool(engine.runtime.sharding)
        self._checkpointer = checkpointer
        self._safeguard = safeguard
        self._reporter = reporter
        self._run_dir = run_dir

    def obey(self, command: Command, by: str) -> None:
        """Save this step and go where a `rollback` command says. A ConfigError leaves all unchanged."""
        label = command.val
        assert label is None or isinstance(label, int | str)
        now = self._state.progress.step
        self._state.app.share_rollback_exemptions(self._cluster)
        if label in (None, 0):
            self._checkpointer.write_reserve()
        self.go_to(lambda tree: tree.rollback_target_for(label, now), command, by, save_first=True)

    def go_to(
        self,
        choose: Callable[[Tree], Info],
        command: Command,
        by: str,
        save_first: bool = False,
        recovering: bool = False,
    ) -> None:
        """Go to the checkpoint that the chief chooses, on a new line, and record that as the answer to `command`."""
        if self._checkpointer.is_dry_run:
            raise ConfigError("a dry run has no checkpoints")
        if self._checkpointer.sender.has_parcels:  # a rank may need shards that are on another's disk
            self._checkpointer.send()
        target, checkpoint = self._cluster.from_chief(lambda: self._load(choose))
        if save_first:
            with suppress(Diverged):  # weights that are not finite are no loss
                self._checkpointer.save()
        move = self._cluster.from_chief(lambda: self._plan(target))

        self._steering.changes.record_rollback(command, by, move, recovering)
        self._checkpointer.restore(checkpoint)
        self._reporter.at_checkpoint(checkpoint["history"], move)
        self._cluster.on_chief(lambda: self._switch(move))

        self._checkpointer.repeat_check.after_restore()
        if by != USER:  # a hook or a recovery goes back in order to do otherwise
            self._checkpointer.repeat_check.forget()
        self._steering.replay_changes(self._safeguard.pin_before_change)
        self._checkpointer.wait()

    def _switch(self, move: Move) -> None:
        """Store a rollback. The journal must have it, from which a start would finish it after a kill."""
        assert self._run_dir
        self._run_dir.revert_settings(self._steering.changes.restart_settings(), move)
        self._run_dir.checkpoints.switch(move.parent, move.step)

    def _load(self, choose: Callable[[Tree], Info]) -> tuple[Info, Checkpoint]:
        """Choose and read the checkpoint, and keep it from being pruned until the run is there."""
        assert self._run_dir and self._run_dir.stored
        store = self._run_dir.checkpoints
        store.wait()
        target = choose(store.tree)
        self._run_dir.stored.check_not_before_fork(target.step)
        checkpoint = store.load(target, lazy=self._sharded)
        store.tree.rollback_target = target
        return target, checkpoint

    def _plan(self, target: Info) -> Move:
        assert self._run_dir
        self._run_dir.checkpoints.wait()
        return self._run_dir.checkpoints.tree.plan(target, self._state.progress.step)
