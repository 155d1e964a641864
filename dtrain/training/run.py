"""A run in progress, tied to its folder: beginning or resuming it, saving it, and rolling it back.

Every rank calls the same methods in the same order, and only the chief reads or writes the folder.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import monotonic
from typing import Any

from dtrain import log
from dtrain.data import Data
from dtrain.errors import ConfigError
from dtrain.link.messages import Command
from dtrain.link.status import read_status
from dtrain.parts import checkpoint
from dtrain.parts.average import Average
from dtrain.run import folder as folders
from dtrain.run import saver as savers
from dtrain.run.saver import Checkpoint, Key, Saver
from dtrain.run.tensorboard import TensorBoard
from dtrain.steering import orders
from dtrain.steering.controls import Controls
from dtrain.steering.steering import Steering
from dtrain.training import goal
from dtrain.training.bulletin import Bulletin
from dtrain.training.pace import Pace
from dtrain.training.start import Start


class Run:
    """Construction builds the parts and loads the latest checkpoint. Nothing is written before `open`."""

    def __init__(self, start: Start, stack: ExitStack, data: Data | None = None) -> None:
        self.start, self.cluster, self._stack = start, start.cluster, stack
        self._saver: Saver | None = None
        self._log = log.File()
        if self.cluster.is_chief:
            stack.enter_context(log.handled_by(self._log))
        saved, ledger, self._was_finished = self.cluster.from_chief(self._read)
        self.parts = parts = stack.enter_context(start.built(saved is None, data))
        if not parts.data.train:
            raise ConfigError("build_data gave no training samples.")
        self.controls = Controls(start.config, parts.optimizers, parts.data.train.num_batch, parts.curve)
        self.steering = Steering(self.controls, parts.estimator, ledger)
        self.pace = Pace(parts.device)
        self.bulletin = Bulletin(parts, self.steering, self.pace)
        if start.config.ctx.average != "none":
            parts.average = Average(parts.model, start.config.ctx, lambda: self.controls.extent)
        goal.check(parts)
        checkpoint.hook_states(parts)  # a state that cannot be saved is better found now
        self.saved: Key | None = None
        self.saved_at = monotonic()
        if saved or ledger.surviving:
            start.refuse_fixed_changes(parts.data.train.num_total)
        if saved:
            self._restore(saved)
        if saved or ledger.surviving:
            self.steering.restarted(parts.progress.step, start.steered_changes())
        elif source := start.config.ctx.replay:
            self.steering.replay(self.cluster.from_chief(lambda: orders.to_replay(source)))
        self.catch_up()

    def catch_up(self) -> None:
        self.steering.catch_up(self.parts.progress.step, self.parts.progress.settled)

    def _read(self) -> tuple[Checkpoint | None, orders.Ledger, bool]:
        folder, finished = self.start.folder, False
        if folder is None or self.start.stored is None:
            return None, orders.read_ledger(None), False
        saver = self._claim(folder)
        with suppress(OSError, ValueError, KeyError):
            finished = read_status(folder)["state"] == "finished"
        return saver.load_latest(), orders.read_ledger(folder), finished

    def _claim(self, folder: Path) -> Saver:
        self._stack.callback(folders.lock(folder).release)
        self._saver = Saver(folder, self.start.config.ctx.keep)
        self._stack.callback(self._saver.close)
        return self._saver

    def _restore(self, saved: Checkpoint) -> None:
        checkpoint.restore(self.parts, saved)
        progress = self.parts.progress
        self.steering.restore(progress.step, saved["state"]["changes"])
        self.saved = Key(progress.step, progress.settled)
        self.pace.forget()

    def finished_before(self) -> bool:
        """Whether an earlier start finished the run. Raises if this one tries to change it without extending it."""
        if not (self._was_finished and (limit := goal.reached(self.parts))):
            return False
        for key, (old, new) in self.start.steered_changes().items():
            if old != new and key not in ("max_ep", "max_steps"):
                raise self.start.config.mistake(
                    key, f"the run is finished, with {old}. Raise {limit} too, to extend it"
                )
        self.bulletin.enter("finished", limit)  # to no one, since it is not open
        return True

    def open(self, on_command: Callable[[Command], None]) -> None:
        """Make the folder if it is new, start the datalink, and record this start."""
        self.start.folder = self.cluster.from_chief(lambda: self._open(on_command))

    def _open(self, on_command: Callable[[Command], None]) -> Path:
        start, parts, ctx = self.start, self.parts, self.start.config.ctx
        folder = folders.make(start.folder, ctx.work_dir, ctx.name, ctx.tag)
        if self._saver is None:
            self._claim(folder)
            if folders.read_stored(folder):
                raise ConfigError(f"Another process has started a run in {folder} meanwhile. Start again to resume it.")
        self._log.path = folder / "log.txt"
        self._stack.callback(self.bulletin.close)
        server = self.bulletin.open(folder, ctx.host, ctx.port, on_command)
        log.net.debug("The datalink listens on %s", server.address)
        if ctx.tensorboard:
            self.bulletin.listeners.append(
                self._stack.enter_context(closing(TensorBoard(folder / "tensorboard"))).listen
            )
        stored = start.to_store(parts)
        self.bulletin.start(stored, start.changes())
        self.bulletin.acks()  # before the new settings are stored, or a kill between the two would lose the change
        folders.write_stored(folder, stored, start.config.to_ini())
        assert self._saver is not None
        self._saver.link()
        self.wait_for_save()
        self.bulletin.enter("running")
        return folder

    def save(self, pin: bool = False, anchor: bool = False) -> None:
        """Start to write a checkpoint of this step, unless there is one.

        `pin` keeps it as the one before a manual change, and `anchor` as the one that `on_nan` goes back to.
        """
        parts, progress = self.parts, self.parts.progress
        if self.saved == (key := Key(progress.step, progress.settled)):
            return
        if self._saver is not None:
            self._saver.wait()  # so that there is one snapshot in memory at a time
        changes = [order.to_message() for order in self.steering.in_force]
        about = {"step": key.step, "epoch": progress.epoch, "valid": progress.valid, "data": parts.data.about}
        snapshot = checkpoint.capture(parts, changes, about | {"settings": self.start.config.plain()})
        progress.anchor = key.step if anchor else progress.anchor  # only now that the weights are known to be finite
        self.saved, self.saved_at = key, monotonic()
        if self._saver is not None and snapshot is not None:
            snapshot["state"]["progress"]["anchor"] = progress.anchor
            fallback = progress.anchor if self.controls.ctx.on_nan == "rollback" else None
            self._saver.save(key, snapshot, progress.best_step, fallback, None if pin else self.steering.pinned)

    def wait_for_save(self) -> None:
        if self._saver is not None:
            self._saver.wait()
            self.bulletin.checkpoints(sorted({key.step for key in savers.listed(self._saver.folder)}))

    def poll_save(self) -> None:
        """If a save has ended, announce it, or raise what went wrong with it."""
        if self._saver is not None and self._saver.has_news:
            self.wait_for_save()

    def rollback(self, command: Command, by: str, recovering: bool = False) -> None:
        """Go back to a checkpoint. Raises ConfigError, with nothing changed, if there is no such one."""
        left = self.parts.progress.step
        self._restore(self.cluster.from_chief(lambda: self._rewind(command.val)))
        self.steering.rolled_back(command, by, self.parts.progress.step, left, recovering)
        self.catch_up()
        self.wait_for_save()

    def _rewind(self, step: Any) -> Checkpoint:
        """Without a step: to just before the latest manual change, or else to the latest checkpoint."""
        assert self._saver is not None
        self._saver.wait()
        folder, now = self._saver.folder, self.parts.progress.step
        keys = {key.step: key for key in savers.listed(folder)}
        if step is None:
            step = (
                self.steering.pinned if self.steering.pinned in keys else max((s for s in keys if s < now), default=now)
            )
        if step not in keys:
            raise ConfigError(
                f"there is no checkpoint of step {step}; there are: {', '.join(map(str, keys)) or 'none'}"
            )
        try:
            saved = savers.read(folder / folders.CHECKPOINTS / str(keys[step]))
        except ValueError as error:
            raise ConfigError(f"the checkpoint of step {step} is damaged: {error}") from None
        self._saver.rewind(keys[step])
        return saved
