"""The one loop: steps, with a sync point between two of them about five times a second.

At a sync point the ranks combine their metrics and look for a non-finite loss; whatever the settings ask for at this
step is done; then the ranks agree on commands, on stopping, and on the next sync point. Only the last part depends on
the clock, and it leaves the weights alone unless a command says otherwise.
"""

import math
from collections.abc import Generator, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from time import monotonic, sleep

import numpy as np

from dtrain import log
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.data.splits.base import Batch
from dtrain.engine.advice import DataWatch
from dtrain.engine.build import Engine
from dtrain.engine.evaluator import Abandoned
from dtrain.engine.rescue import StepUndo
from dtrain.errors import ConfigError, Diverged, LostContact, WriteError
from dtrain.link.messages import Message
from dtrain.metrics.meter import Tally
from dtrain.model.weights import check_replicas, non_finite
from dtrain.progress import limit_reached
from dtrain.reporting.reporter import Reporter
from dtrain.run import profile_requests
from dtrain.run.commands import CommandRunner
from dtrain.run.inbox import Inbox, RankMessage
from dtrain.run.recovery import Recovery
from dtrain.run.signals import Signals
from dtrain.storage.changes import SCHEDULE
from dtrain.storage.run_dir import RunDir

REPLICA_SECONDS = 10.0
PAUSE_SECONDS = 0.05


class Next(Enum):
    """What a sync point tells the loop to do."""

    GO_ON = auto()
    RELOAD = auto()  # the run has moved to another step, so the data is read from there
    STOP = auto()


class Spiked(Exception):
    """The run has gone back, to pass over a batch at which its loss spiked."""


class Loop:
    """Owns the next sync point and the end of the run. Every rank runs one, in step with the others."""

    def __init__(
        self,
        engine: Engine,
        signals: Signals,
        folder: Path | None = None,
        run_dir: RunDir | None = None,
        rows: Sequence[Message] = (),
    ) -> None:
        """Only the chief has a `run_dir`, and in a dry run no one. `rows` are those of the history that it may lack."""
        self.engine, self.signals, self.progress = engine, signals, engine.state.progress
        self.state, self.steering, self.runner = engine.state, engine.steering, engine.runner
        self.evaluator, self.hooks, self.cluster = engine.evaluator, engine.hooks, engine.runtime.cluster
        estimator, evaluator = engine.state.estimator, engine.evaluator
        self.data, self.inbox = estimator.data, Inbox(self.cluster)
        self.reporter = Reporter(
            estimator, self.steering, evaluator.scores, evaluator.goal, folder or Path(), run_dir, rows
        )
        self.checkpointer = Checkpointer(engine, self.reporter, run_dir)
        self._recovery = Recovery(engine, self.checkpointer, self.reporter)
        self.end: tuple[str, str] | None = None  # the run's last state, and the reason
        self.losses = np.zeros(0)  # of the steps before the latest sync point
        self._due: float = 0  # the step after which the next sync point falls
        self._until = math.inf  # the step at which `run` returns, in place of the run's own limits
        self._batches: Generator[Batch, None, None] | None = None  # the rest of this epoch
        self._undo, self._data_watch = StepUndo(estimator, self.hooks), DataWatch(self.data)
        self._in_step = self._epoch_over = False
        self._profiles = profile_requests.ProfileRequests(
            estimator, self.cluster, self.steering.changes, self.reporter.folder
        )
        self.commands = CommandRunner(engine, self.inbox, self.checkpointer, self.reporter, self._profiles, signals)
        self._began = self._compared = monotonic()

    def run(self, steps: float = math.inf) -> None:
        """Train until the run ends, or for so many steps whatever its limits."""
        self._until = self.progress.step + steps
        while True:
            try:
                verdict = self._sync()
                if verdict is Next.STOP and self._batches is not None:
                    self.checkpointer.outcomes.read_ahead(self._batches)
                if verdict is Next.STOP or self.progress.step >= self._until:
                    return
                if verdict is Next.RELOAD:
                    self._close_batches()
                self._train(min(self._due, self._until, self._retest_division()))
            except Spiked:
                self._start_over()
            except Diverged as error:
                self._start_over()
                self._recovery.after_divergence(error)
            except Exception as error:
                self._rescue(error)
                raise

    def _retest_division(self) -> float:
        """Returns the step of the next test. A dry run makes none, since it may be timed."""
        if self._until < math.inf:
            return math.inf
        return self.engine.runtime.division.retest(self.steering.ctx.accumulate)

    def _train(self, until: float) -> None:
        """Take steps until a sync point is due, or the epoch ends."""
        progress, steering, runner, average = self.progress, self.steering, self.runner, self.state.average
        hooks, inbox = self.hooks, self.inbox
        pre_step, post_step, hooks.meter = hooks.calls["pre_step"], hooks.calls["post_step"], runner.meter
        self._profiles.start()
        self.reporter.timer.start()
        self._undo.after_sync()
        self._in_step = True
        if self._batches is None:
            self._batches = self._read()
        for batch in self.reporter.timer.timed(self.checkpointer.outcomes.watched(self._batches)):
            hooks.batch = batch
            for hook in pre_step:
                hook()
            steering.update_optimizers(progress.step)
            runner.run(batch._replace(passes=[]) if progress.step in steering.skipped else batch)
            progress.step += 1
            progress.position += batch.samples
            progress.settled = False
            if average.wanted:
                average.update(progress.step, steering.rates.extent)
            self._in_step, runner.updated, self._epoch_over = False, False, batch.last
            for hook in post_step:
                hook()
            if batch.last:
                break
            if progress.step >= until or inbox.urgent:
                return
            self._undo.before_step()
            self._in_step = True
        self._end_epoch()

    def _read(self) -> Generator[Batch, None, None]:
        progress = self.progress
        if progress.position == 0:
            self.state.modes.set()
            self.hooks.call("pre_epoch")
        self.data.set_accumulate(self.steering.ctx.accumulate)
        return self.data.train.read(progress.epoch, progress.position)

    def _end_epoch(self) -> None:
        progress = self.progress
        self._in_step = self._epoch_over = False
        self._close_batches()
        self._collect()
        progress.train, progress.sums = Tally(progress.sums).values(self.evaluator.additive), {}
        progress.epoch, progress.position = progress.epoch + 1, 0
        self.hooks.totals = dict(progress.train)
        self.hooks.call("post_epoch")

    def _sync(self) -> Next:
        self._profiles.finish()
        self._collect()
        if not self.progress.settled:
            self._settle()
        verdict = self._agree()
        while self.commands.paused and not self.end:
            sleep(PAUSE_SECONDS)
            verdict = Next.RELOAD if self._agree() is Next.RELOAD else verdict
        recut = self.steering.ctx.accumulate != self.data.placement.accumulate
        return Next.STOP if self.end else Next.RELOAD if recut else verdict

    def _collect(self) -> None:
        """Combine and report the ranks' metrics since the last call. Raises Diverged or Spiked, on every rank."""
        if not (steps := self.runner.meter.steps):
            return
        own = *self.runner.meter.drain(), self.reporter.timer.stop(steps, self.runner.take_waited())
        tallies, by_step, intervals = zip(*self.cluster.exchange(own), strict=True)
        Tally(self.progress.sums).add(tally := Tally.of(tallies))
        sums, counts = np.sum(by_step, 0)
        self.losses = np.divide(sums, counts, out=np.full(steps, np.nan), where=counts > 0)
        metrics = tally.values(self.evaluator.additive)
        self.reporter.trained(self.runner.take_norms() | metrics, self.losses, counts, list(intervals))
        self._data_watch.add(intervals[0])
        first = self.progress.step - steps + 1
        for name in self.runner.loss_names.values():
            if not np.isfinite(tally.sums.get(name, 0)).all():
                bad = np.flatnonzero(~np.isfinite(sums))
                step = first + int(bad[0]) if bad.size else self.progress.step
                value = f"{self.losses[bad[0]]} at" if bad.size else f"{metrics[name]} by"
                affected = non_finite(self.state.estimator)
                weights = f"Parameters affected: {affected}." if affected else "The weights are still finite."
                raise Diverged(f"The {name} became {value} step {step}. {weights}", step)
        self.checkpointer.outcomes.compare_losses(first, self.losses.tolist())
        spike = self.engine.losses.add(self.losses)
        if spike is not None and self._recovery.after_spike(first + spike, self.losses[spike]):
            raise Spiked
        self.checkpointer.safeguard.judge()

    def _limit(self) -> str:
        steering = self.steering
        limit = limit_reached(steering.ctx, self.progress, self.evaluator.scores, steering.rates.extent)
        return limit if self._until == math.inf else ""

    def _settle(self) -> None:
        """Do what the settings ask for at this step. If a signal cuts a validation short, the next start does it."""
        progress, ctx, step = self.progress, self.steering.ctx, self.progress.step
        epoch_ended, finished = step > 0 and progress.position == 0, self._limit()
        has_losses = progress.train if epoch_ended else progress.sums
        if step and (epoch_ended or finished) and not has_losses and step - 1 not in self.steering.skipped:
            raise ConfigError("step has returned None for every batch. It must return the loss.")
        regular = (epoch_ended and _every(ctx.validate_ep, progress.epoch)) or _every(ctx.validate_steps, step)
        valid, best = dict[str, float](), False
        if regular or finished:
            self.evaluator.measure_statistics()
        if (regular or finished) and self.data.valid:
            try:
                valid = self.evaluator.validate(regular, lambda: self.signals.received, bool(finished))
            except Abandoned:
                return
            best = bool(valid) and self.evaluator.judge(valid, step, regular)
            self.reporter.validated(valid, self.evaluator.exhibits(), best=best)
            self.checkpointer.safeguard.judge(valid)
        if valid or epoch_ended or finished:
            train = progress.train if epoch_ended else Tally(progress.sums).values(self.evaluator.additive)
            self.reporter.send_row(train, valid, best)
        for command in self.steering.scheduled(step):
            self.commands.submit(command, SCHEDULE)
        progress.settled = True
        first = step == 0 and "rollback" in (ctx.on_nan, self.steering.builtin("on_spike"))
        anchor = first or (epoch_ended and _every(ctx.save_interval, progress.epoch))
        if anchor or best:
            self.checkpointer.save(anchor)

    def _agree(self) -> Next:
        """Obey the commands that have come, end the run if it is to end, and plan the next sync point."""
        progress, ctx, now = self.progress, self.steering.ctx, monotonic()
        self.checkpointer.catch_up()
        own = RankMessage(
            stop=self.signals.received or ("time_limit" if now - self._began > (ctx.time_limit or math.inf) else ""),
            changes=len(self.steering.in_force),
            stride=self.reporter.timer.stride,
            save=now - self.checkpointer.saved_at > 60 * (ctx.save_minutes or math.inf),
            compare=now - self._compared > REPLICA_SECONDS,
        )
        message = self.inbox.agree(own)
        if message.compare:
            check_replicas(self.state.estimator, self.cluster)
            self._compared = monotonic()
        obeyed = self.commands.obey_agreed(stopping=bool(message.stop))
        stop = "command" if "stop" in obeyed else message.stop
        self.hooks.spare_none()

        limit = progress.settled and (stop or not self.commands.paused) and self._limit()
        if message.stop.startswith("SIG"):
            self.signals.received = message.stop
        if message.save or limit or stop:
            self.checkpointer.save()  # which may raise Diverged, so the end is set only now
            self.end = ("finished", limit) if limit else ("stopped", stop) if stop else None
        self.reporter.synced()
        self.checkpointer.poll()
        step, ctx = progress.step, self.steering.ctx
        validation = (step // ctx.validate_steps + 1) * ctx.validate_steps if ctx.validate_steps else math.inf
        end = total if (total := self.steering.rates.extent.total or 0) > step else math.inf
        stride = profile_requests.STEPS if self._profiles.waiting else message.stride
        self._due = min(step + stride, self.steering.next_due(step), validation, end)
        return Next.RELOAD if "rollback" in obeyed else Next.GO_ON

    def _start_over(self) -> None:
        """The run goes back by itself. What hooks have asked for since, they will ask for again."""
        self.close()
        self.inbox.drop_asked()

    def _rescue(self, error: Exception) -> None:
        """Save the last whole step, if the state is still that step's on every rank, and every rank has failed."""
        if isinstance(error, WriteError | LostContact) or not self.progress.step:
            return
        with suppress(Exception):  # it is the first error that the user needs
            if self.runner.updated or (self._in_step and not self._undo.take_back()):
                log.std.warning("The failed step has changed the state, so the run stays at its last checkpoint.")
            elif self.cluster.meet(f"{self.reporter.folder} {self.progress.step}"):
                self.runner.meter.drop_unfinished()
                if self._epoch_over:
                    self._end_epoch()
                else:
                    self._collect()
                self.checkpointer.save()
                self.checkpointer.wait()
                log.std.info("Step %d is saved, and the run can be resumed from there.", self.progress.step)

    def _close_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def close(self) -> None:
        """Let go of the epoch's reader and of any profile that was being taken."""
        self._close_batches()
        self._profiles.close()


def _every(interval: int | None, count: int) -> bool:
    return bool(interval and count and count % interval == 0)
