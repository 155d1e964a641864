"""The sync point: all that happens between two steps, about five times a second.

In order: the ranks combine their metrics and look for a non-finite loss; whatever the settings ask for at this step
is done (validation, the schedule, a checkpoint); then the ranks agree on commands, on stopping, and on the next
sync point. Only the last part depends on the clock, and it leaves the weights alone unless a command says otherwise.
"""

import math
from collections import deque
from collections.abc import Sequence
from time import monotonic, sleep
from typing import NamedTuple

import numpy as np

from dtrain import log
from dtrain.errors import ConfigError, Diverged, Error, did_you_mean
from dtrain.link.messages import RESERVED, Command
from dtrain.metrics.meter import Meter, Tally
from dtrain.metrics.named import direction
from dtrain.training import checkpoint, orders, terminal, validation
from dtrain.training.callbacks import Callbacks
from dtrain.training.run import Run
from dtrain.training.signals import Signals
from dtrain.training.update import Update

MAX_RECOVERIES = 5
RECOVERY_FACTOR = 0.5
REPLICA_SECONDS = 10.0
PAUSE_SECONDS = 0.05


class _Word(NamedTuple):
    """What each rank brings to the agreement. Where they differ, the chief's holds."""

    stop: str
    asked: list[tuple[Command, str]]  # by hooks and the schedule
    received: list[tuple[Command, str]]  # from outside
    changes: int  # in force
    stride: int
    save: bool
    compare: bool


class SyncPoint:
    """Call it once `due` steps are done. It returns whether the loop may go on with its next batch."""

    def __init__(self, run: Run, hooks: Callbacks, signals: Signals, meter: Meter, updates: Sequence[Update]) -> None:
        self.run, self.parts, self.steering, self.cluster = run, run.parts, run.steering, run.cluster
        self.hooks, self.signals, self.meter, self.updates = hooks, signals, meter, updates
        self.due: float = 0
        self.end: tuple[str, str] | None = None  # the last state and its reason
        self._asked: list[tuple[Command, str]] = []
        self._inbox: deque[Command] = deque()
        self._paused = False
        self._planned: object = None
        self._began = self._compared = self._row_began = monotonic()

    def wake(self) -> None:
        """A single process need not wait for the agreed step."""
        if self.cluster.size == 1:
            self.due = 0

    def receive(self, command: Command) -> None:
        """Take a command from another thread."""
        self._inbox.append(command)
        self.wake()

    def ask(self, command: Command, by: str) -> None:
        """Take a command from a hook or the schedule. A change is made at once, on the rank that asks."""
        if self.hooks.muted:
            return
        step = self.parts.progress.step
        if command.is_change:
            self.steering.change(self.run.controls.check(step, command), by, step)
        else:
            self._asked.append((command, by))
            self.wake()

    def __call__(self) -> bool:
        progress = self.parts.progress
        self.report()
        try:
            if not progress.settled:
                self._settle()
        except validation.Abandoned:
            pass  # the agreement finds the reason
        self._agree()
        while self._paused and not self.end and progress is self.parts.progress:
            sleep(PAUSE_SECONDS)
            self._agree()
        self.run.pace.start_lap()
        return not self.end and progress is self.parts.progress  # a rollback brings another Progress

    def report(self) -> None:
        """Combine and publish the steps since the last time. Raises Diverged, on every rank."""
        if not (steps := self.meter.steps):
            return
        run, progress, tally = self.run, self.parts.progress, Tally()
        drained = self.meter.drain()
        lap = run.pace.end_lap(steps, sum(update.take_waited() for update in self.updates))
        tallies, by_step, laps = zip(*self.cluster.exchange((*drained, lap)), strict=True)
        for part in tallies:
            tally.add(part)
        Tally(progress.sums).add(tally)
        sums, counts = np.sum(by_step, 0)
        losses = np.divide(sums, counts, out=np.full(steps, np.nan), where=counts > 0)
        listed = {
            "losses": [
                float(f"{loss:.6g}") if n else None for loss, n in zip(losses.tolist(), counts.tolist(), strict=True)
            ]
        }
        scores = tally.values(self.parts.sum_metrics)
        run.publisher.send(
            "tb", s=progress.step, ep=run.epoch(), lr=run.controls.lr, **scores, **(listed if steps > 1 else {})
        )
        if system := run.pace.system(progress.step, list(laps)):
            run.publisher.send(
                "sys", s=progress.step, eta=run.pace.eta(progress.step, run.controls.extent.total), **system
            )
        log.train.log(log.TRACE, "step %d: %s", progress.step, scores)
        bad = np.flatnonzero(~np.isfinite(sums))
        names = [u.loss_name for u in self.updates if not np.isfinite(tally.sums.get(u.loss_name, 0)).all()]
        if names:
            step = progress.step - steps + 1 + int(bad[0]) if bad.size else progress.step
            value = losses[bad[0]] if bad.size else scores[names[0]]
            affected = checkpoint.non_finite(self.parts)
            weights = (
                f"Not finite by step {progress.step}: {affected}." if affected else "The weights are still finite."
            )
            raise Diverged(f"The {names[0]} became {value} at step {step}. {weights}", step)

    def end_epoch(self) -> None:
        self.report()
        progress = self.parts.progress
        progress.train, progress.sums = Tally(progress.sums).values(self.parts.sum_metrics), {}
        progress.epoch, progress.position = progress.epoch + 1, 0
        self.hooks.metrics = dict(progress.train)
        self.hooks.call("post_epoch")

    def _settle(self) -> None:
        """Do what the settings ask for at this step."""
        run, progress, ctx = self.run, self.parts.progress, self.run.controls.ctx
        step, epoch_ended = progress.step, progress.step > 0 and progress.position == 0

        def every(interval: int | None, count: int) -> bool:
            return bool(interval and count and count % interval == 0)

        regular = (epoch_ended and every(ctx.validate_ep, progress.epoch)) or every(ctx.validate_steps, step)
        scores, improved = {}, False
        if regular or run.done():
            validation.measure_statistics(self.parts)
            if self.parts.data.valid:
                progress.valid = scores = self._validate(regular)
                improved = self._judge(scores, regular)
                run.publisher.send("tm", s=step, ep=run.epoch(), **scores, **({"best": True} if improved else {}))
        if scores or epoch_ended or run.done():
            train = progress.train if epoch_ended else Tally(progress.sums).values(self.parts.sum_metrics)
            row = {
                "step": step,
                "epoch": run.epoch(),
                "lr": run.controls.rate(step - 1),
                "train": train,
                "valid": scores,
            }
            progress.history.append(row)
            log.train.info(terminal.row_line(row, ctx.max_ep, improved, monotonic() - self._row_began))
            self._row_began = monotonic()
        for command in self.steering.schedule.get(step, ()):
            self.ask(command, orders.SCHEDULE)
        progress.settled = True
        anchor = (epoch_ended and every(ctx.save_interval, progress.epoch)) or (step == 0 and ctx.on_nan == "rollback")
        if anchor or improved:
            run.save(anchor=anchor)

    def _validate(self, regular: bool) -> dict[str, float]:
        """Hooks see every validation, but only one that the settings ask for may leave a mark on the run."""
        before = checkpoint.hook_states(self.parts)
        self.hooks.muted = undo = not regular
        try:
            scores = validation.validate(self.parts, self.hooks, lambda: self.signals.received)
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

    def _judge(self, scores: dict[str, float], regular: bool) -> bool:
        progress, name = self.parts.progress, self.run.goal()
        if name not in scores:
            hint = did_you_mean(name, scores) or f" There are: {', '.join(scores) or 'none'}."
            self.run.save()  # so that the epoch is not lost
            self.run.wait_for_save()
            raise ConfigError(f"best_metric = {name}: validation gave no such metric.{hint}")
        sign = 1 if (self.run.controls.ctx.best_mode or direction(name)) == "max" else -1
        improved = math.isfinite(scores[name]) and sign * scores[name] > sign * progress.best.get(
            name, -sign * math.inf
        )
        if improved:
            progress.best, progress.best_step, progress.stale = scores, progress.step, 0
        elif regular:
            progress.stale += 1
        return improved

    def _agree(self) -> None:
        run, ctx, now = self.run, self.run.controls.ctx, monotonic()
        if self.parts.progress.settled:
            self.steering.catch_up(self.parts.progress.step)
        self.due = math.inf  # from here on, `wake` is noticed
        word = _Word(
            stop=self.signals.received or ("time_limit" if now - self._began > (ctx.time_limit or math.inf) else ""),
            asked=self._asked,
            received=[(self._inbox.popleft(), orders.USER) for _ in range(len(self._inbox))],
            changes=len(self.steering.in_force),
            stride=run.pace.stride,
            save=now - run.saved_at > 60 * (ctx.save_minutes or math.inf),
            compare=now - self._compared > REPLICA_SECONDS,
        )
        self._asked = []
        words = self.cluster.exchange(word)
        chief = words[0]
        if any(other.changes != chief.changes for other in words):
            raise Error("A hook changed the rate or a setting on some ranks only. It must do the same on every rank.")
        if chief.compare:
            checkpoint.check_replicas(self.parts)
            self._compared = now
        stop = next((other.stop for other in words if other.stop), "")
        for command, by in next((other.asked for other in words if other.asked), []) + chief.received:
            try:
                if stop and not self.parts.progress.settled:
                    raise ConfigError("the run is stopping")
                stop = self._obey(command, by) or stop
            except ConfigError as error:
                self.steering.answer(command, by, self.parts.progress.step, why=str(error))
            run.publish_acks()
        run.publish_acks()
        progress = self.parts.progress
        if progress.settled and (limit := run.done()) and (stop or not self._paused):
            self.end = "finished", limit
        elif stop:
            self.end = "stopped", stop
        self.signals.received = self.signals.received or (stop if stop.startswith("SIG") else "")
        if chief.save or self.end:
            run.save()
        if self._planned != (in_force := self.steering.in_force[-1:], id(progress)):
            self._planned = in_force, id(progress)
            run.publish_plan()
        run.publish_status()
        every = ctx.validate_steps
        validation_due = (progress.step // every + 1) * every if every else math.inf
        limits = (self.steering.next_due(progress.step), run.controls.ctx.max_steps or math.inf, validation_due)
        self.due = min(self.due, progress.step + chief.stride, *limits)

    def _obey(self, command: Command, by: str) -> str:
        """Returns a reason to stop, if the command is one. Raises ConfigError to refuse it."""
        run, step = self.run, self.parts.progress.step
        if command.is_change:
            command = run.controls.check(step, command)
            run.save(pin=True)
            self.steering.change(command, by, step)
            return ""
        if command.a == "rollback":
            run.rollback(command, by)
            return ""
        if command.a in ("pause", "resume"):
            if self._paused == (command.a == "pause"):
                raise ConfigError(f"the run is {run.state} already")
            self._paused = not self._paused
            run.pace.forget()
            run.publish_status("paused" if self._paused else "running")
        elif command.a in ("save", "stop"):
            run.save()
            run.wait_for_save()
        elif command.a == "validate":
            self._validate_by_hand()
        self.steering.answer(command, by, step)
        return "command" if command.a == "stop" else ""

    def _validate_by_hand(self) -> None:
        if not self.parts.data.valid:
            raise ConfigError("the data has no valid split")
        try:
            scores = self._validate(regular=False)
        except validation.Abandoned:
            raise ConfigError("the run is stopping") from None
        self.run.publisher.send("tm", s=self.parts.progress.step, ep=self.run.epoch(), **scores, by_hand=True)
        log.valid.info("step %d, on request: valid %s", self.parts.progress.step, terminal.scores_text(scores))

    def recover(self, error: Diverged) -> None:
        """Go back to the latest checkpoint that the settings asked for, at a lower rate, or else raise."""
        run, anchor = self.run, self.parts.progress.anchor
        if run.controls.ctx.on_nan != "rollback" or anchor is None:
            raise error
        if self.steering.recoveries >= MAX_RECOVERIES:
            raise Diverged(f"{error} Lowering the rate {MAX_RECOVERIES} times has not helped.", error.step)
        log.train.warning("%s Going back to step %d at %g times the rate.", error, anchor, RECOVERY_FACTOR)
        try:
            run.rollback(Command(a="rollback", val=anchor), orders.ON_NAN)
        except ConfigError as refusal:
            raise Diverged(f"{error} It cannot be rolled back: {refusal}.", error.step) from None
        self.steering.recoveries += 1
        self.steering.change(Command(a="scale", val=RECOVERY_FACTOR), orders.ON_NAN, anchor)
        run.publish_acks()

    def refuse_the_rest(self) -> None:
        while self._inbox:
            self.steering.answer(self._inbox.popleft(), orders.USER, self.parts.progress.step, why="the run has ended")
        self.run.publish_acks()
