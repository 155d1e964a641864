"""A run in progress, tied to its folder: beginning or resuming it, saving it, and rolling it back.

Every rank calls the same methods in the same order, and only the chief reads or writes the folder.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from time import monotonic, time
from typing import Any

from dtrain import log
from dtrain.data import Data
from dtrain.errors import ConfigError, Error
from dtrain.link.messages import Command
from dtrain.link.status import read_status
from dtrain.metrics.named import direction
from dtrain.parts import checkpoint
from dtrain.parts.average import Average
from dtrain.run import folder as folders
from dtrain.run import saver as savers
from dtrain.run.publisher import Publisher
from dtrain.run.saver import Checkpoint, Key, Saver
from dtrain.run.tensorboard import TensorBoard
from dtrain.steering import orders
from dtrain.steering.controls import Controls
from dtrain.steering.steering import Steering
from dtrain.training.pace import Pace
from dtrain.training.start import Start

LIVE = ("running", "paused")


class Run:
    """Construction builds the parts and loads the latest checkpoint. Nothing is written before `open`."""

    def __init__(self, start: Start, stack: ExitStack, data: Data | None = None) -> None:
        self.start, self.cluster, self._stack = start, start.cluster, stack
        self.publisher = Publisher()
        self._saver: Saver | None = None
        self.state, self.reason = "running", ""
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
        if start.config.ctx.average != "none":
            parts.average = Average(parts.model, start.config.ctx, lambda: self.controls.extent)
        self._check_goal()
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

    def _check_goal(self) -> None:
        config = self.start.config
        if (name := config.ctx.best_metric) and not (config.ctx.best_mode or direction(name)):
            raise config.mistake("best_metric", "dtrain cannot tell which way it improves. Give best_mode = min or max")
        if config.ctx.patience and not self.parts.data.valid:
            raise config.mistake("patience", "it counts validations, and the data has no valid split")

    def goal(self) -> str:
        """The metric that picks the best: as set, or else the first set's top1 or loss."""
        label, known = next(iter(self.parts.data.valid_sets), ""), self.parts.progress.valid
        names = [self.controls.ctx.best_metric] if self.controls.ctx.best_metric else ["top1", "loss"]
        options = [option for name in names for option in (name, f"{label}/{name}")]
        expected = "top1" if len(names) > 1 and "top1" in self.parts.sum_metrics else names[-1]
        return next((option for option in options if option in known), expected)

    def done(self) -> str:
        """Why the run has reached its end, if it has."""
        ctx, progress = self.controls.ctx, self.parts.progress
        if ctx.max_ep and progress.epoch >= ctx.max_ep:
            return "max_ep"
        if ctx.max_steps and progress.step >= ctx.max_steps:
            return "max_steps"
        return "patience" if ctx.patience and progress.stale >= ctx.patience else ""

    def finished_before(self) -> bool:
        """Whether an earlier start finished the run. Raises if this one tries to change it without extending it."""
        if not (self._was_finished and (limit := self.done())):
            return False
        for key, (old, new) in self.start.steered_changes().items():
            if old != new and key not in ("max_ep", "max_steps"):
                raise self.start.config.mistake(
                    key, f"the run is finished, with {old}. Raise {limit} too, to extend it"
                )
        self.state, self.reason = "finished", limit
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
        self._stack.callback(self.publisher.close)
        server = self.publisher.open(folder, ctx.host, ctx.port, on_command)
        # Once more on the way out, since torch reports a dead loader worker at any moment, even during `fail`.
        self._stack.push(lambda _, error, __: self.fail(error) if error and self.state in LIVE else None)
        log.net.debug("The datalink listens on %s", server.address)
        if ctx.tensorboard:
            self.publisher.listeners.append(
                self._stack.enter_context(closing(TensorBoard(folder / "tensorboard"))).listen
            )
        stored = start.to_store(parts)
        self.publisher.send(
            "start",
            s=parts.progress.step,
            name=ctx.name,
            settings=stored.values,
            origins=stored.origins,
            changed=start.changes(),
            total=self.controls.extent.total,
            steps_per_epoch=self.controls.extent.per_epoch,
            workers=self.cluster.size,
            device=str(parts.device),
            parameters=sum(param.numel() for param in parts.model.parameters()),
            best_metric=self.goal(),
            best_mode=ctx.best_mode or direction(self.goal()),
        )
        self.publish_acks()  # before the new settings are stored, or a kill between the two would lose the change
        folders.write_stored(folder, stored, start.config.to_ini())
        assert self._saver is not None
        self._saver.link()
        self._publish_checkpoints()
        self.publish_status("running")
        return folder

    def publish_acks(self) -> None:
        acks, self.steering.acks = self.steering.acks, []
        lasting = any(ack["ok"] and ack["by"] not in (orders.HOOK, orders.SCHEDULE) for ack in acks)
        self.publisher.send_all("ack", acks, sync=lasting)

    def publish_plan(self) -> None:
        step, total = self.parts.progress.step, self.controls.extent.total
        if total and step < total:
            steps = sorted({step + (total - 1 - step) * i // 400 for i in range(401)})
            self.publisher.send("plan", s=step, total=total, steps=steps, lr=[self.controls.rate(s) for s in steps])

    def epoch(self) -> float:
        """Epochs done, with the fraction where the data's length is known."""
        progress, samples = self.parts.progress, self.parts.data.train.num_total
        return round(progress.epoch + (progress.position / samples if samples else 0), 5)

    def publish_status(self, state: str = "", reason: str = "") -> None:
        """Rewrite status.json, and with `state` say that it has changed."""
        progress, total = self.parts.progress, self.controls.extent.total
        if state:
            self.state, self.reason = state, reason
        running = self.state == "running"
        status: dict[str, Any] = {
            "state": self.state,
            "reason": self.reason,
            "name": self.controls.ctx.name,
            "step": progress.step,
            "total": total,
            "epoch": self.epoch(),
            "lr": self.controls.rate(min(progress.step, (total or progress.step + 1) - 1)),
            "eta": self.pace.eta(progress.step, total) if running else None,
            "speed": self.pace.speed,
            "valid": progress.valid,
            "best": progress.best,
            "best_step": progress.best_step,
            "best_metric": self.goal(),
            "workers": self.cluster.size,
            "ts": round(time(), 3),
        }
        self.publisher.set_status(status)
        if state:
            self.publisher.send("state", s=progress.step, state=state, reason=reason)
        if self._saver is not None and self._saver.has_news:
            self.wait_for_save()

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
            self._publish_checkpoints()

    def _publish_checkpoints(self) -> None:
        assert self._saver is not None
        steps = sorted({key.step for key in savers.listed(self._saver.folder)})
        pinned = self.steering.pinned if self.steering.pinned in steps else None
        self.publisher.send("save", s=self.parts.progress.step, checkpoints=steps, pinned=pinned)

    def rollback(self, command: Command, by: str, recovering: bool = False) -> None:
        """Go back to a checkpoint. Raises ConfigError, with nothing changed, if there is no such one."""
        left = self.parts.progress.step
        self._restore(self.cluster.from_chief(lambda: self._rewind(command.val)))
        self.steering.rolled_back(command, by, self.parts.progress.step, left, recovering)
        self.catch_up()
        if self._saver is not None:
            self._publish_checkpoints()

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

    def fail(self, error: BaseException) -> None:
        """Leave a last word, if the folder can still be written."""
        interrupted = isinstance(error, KeyboardInterrupt)
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if not interrupted:
            log.std.error("The run failed.", exc_info=error)
        with suppress(Error):
            self.publish_status("stopped" if interrupted else "failed", reason[:1000])
