"""The one loop: steps, with a sync point between two of them about five times a second.

A sync point has three parts. The ranks combine their metrics, and look for a loss that is not finite. The step is
*settled*: whatever the settings ask for at it is done, such as a validation and a save. Then the ranks agree on
commands, on stopping, and on the next sync point. Only the last part depends on the clock, and it leaves the weights
alone unless a command says otherwise.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import numpy as np

from dtrain import log
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.cluster.shortage import Shortage, raise_first
from dtrain.compiling.advice import CompileAdvice
from dtrain.data.splits.base import Batch
from dtrain.data.splits.steps_only import NoData, can_validate
from dtrain.engine.build import Engine
from dtrain.engine.data_stall import DataStallDetector
from dtrain.engine.divider import Cut
from dtrain.engine.evaluator import Abandoned
from dtrain.engine.step_undo import StepUndo
from dtrain.errors import ConfigError, Diverged, LostContact, WriteError
from dtrain.estimator import has_default_step, has_own_optimize, known_loss
from dtrain.link.messages import Message
from dtrain.metrics.meter import MetricSums
from dtrain.metrics.named import Sums
from dtrain.model.weights import check_replicas, non_finite_names
from dtrain.progress import limit_reached
from dtrain.reporting.reporter import Reporter
from dtrain.run import profile_requests
from dtrain.run.commands import CommandRunner
from dtrain.run.fork_requests import ForkRequests
from dtrain.run.inbox import Inbox, RankMessage
from dtrain.run.memory_recovery import MemoryRecovery
from dtrain.run.recovery import Recovery
from dtrain.run.rollback import Rollbacks
from dtrain.run.safeguard import Safeguard
from dtrain.run.signals import Signals
from dtrain.storage.changes import SCHEDULE
from dtrain.storage.run_dir import RunDir

REPLICA_SECONDS = 10.0  # between two comparisons of the ranks' weights
PAUSE_SECONDS = 0.05  # between two looks for commands while the run is paused


class Next(Enum):
    """A sync point's verdict on what the loop does next."""

    CONTINUE = auto()
    RELOAD = auto()  # the run has moved to another step, or cuts its batches anew, so the data is read again
    STOP = auto()


class Spiked(Exception):
    """The run has gone back, to pass over a batch at which its loss spiked."""


class Loop:
    """Runs the steps and the sync points until the run ends. Every rank runs one, in step with the others.

    Only the chief has a `run_dir`, and in a dry run no one. `rows` are those of the history that its journal may lack.
    """

    def __init__(
        self,
        engine: Engine,
        signals: Signals,
        folder: Path | None = None,
        run_dir: RunDir | None = None,
        rows: Sequence[Message] = (),
    ) -> None:
        self.engine = engine
        self.signals = signals
        self.state = state = engine.state
        self.steering = steering = engine.steering
        self.evaluator = evaluator = engine.evaluator
        self.runner = engine.runner
        self.hooks = engine.hooks
        self.progress = state.progress
        self.cluster = state.cluster
        self.data = state.estimator.data

        self.inbox = Inbox(self.cluster)
        self.reporter = reporter = Reporter(
            state.estimator, steering, evaluator.scores, evaluator.goal, folder or Path(), run_dir, rows
        )
        sharded = bool(engine.runtime.sharding)
        self.checkpointer = checkpointer = Checkpointer(
            state, steering, evaluator.scores, evaluator.goal, reporter, run_dir, sharded, self._post_save
        )
        self.safeguard = Safeguard(engine, checkpointer, reporter)
        rollbacks = Rollbacks(engine, checkpointer, self.safeguard, reporter, run_dir)
        self._recovery = Recovery(engine, checkpointer, rollbacks, self.safeguard, reporter)
        self._profiles = profile_requests.ProfileRequests(
            state.estimator, self.cluster, steering.changes, reporter.folder
        )
        self.forks = ForkRequests(engine, checkpointer, run_dir)
        self.commands = CommandRunner(
            engine, self.inbox, checkpointer, rollbacks, self.safeguard, reporter, self._profiles, self.forks, signals
        )
        self._repeat_check = checkpointer.repeat_check
        self._undo = StepUndo(state.estimator, state.app)
        self._memory = MemoryRecovery(engine, self._undo, checkpointer, rollbacks, reporter)
        self._data_watch = DataStallDetector(self.data)
        self._compile_advice = CompileAdvice(state.estimator)
        if train := self.data.train:
            estimator = state.estimator
            is_default = has_default_step(estimator) and not has_own_optimize(estimator)
            self.runner.meter.track_sources(train.source_names, known_loss(estimator), train.keeps_order, is_default)

        self.end: tuple[str, str] | None = None  # the run's last state, and the reason
        self.losses = np.zeros(0)  # of the steps before the latest sync point
        self._next_sync: float = 0  # the step after which the next sync point falls
        self._return_at = math.inf  # the step at which `run` returns, in place of the run's own limits
        self._batches: Generator[Batch, None, None] | None = None  # the rest of this epoch
        self._cut: Cut | None = None  # of those batches
        self._in_step = False
        self._epoch_end_pending = False  # whether an epoch's last step is done, and `_end_epoch` is not
        self._started_at = self._replicas_checked_at = monotonic()

    def run(self, steps: float = math.inf) -> None:
        """Train until the run ends, or for so many steps whatever its limits."""
        self._return_at = self.progress.step + steps
        while True:
            try:
                verdict = self._sync()
                if verdict is Next.STOP and self._batches is not None:
                    self._repeat_check.read_ahead(self._batches)
                if verdict is Next.STOP or self.progress.step >= self._return_at:
                    return
                if verdict is Next.RELOAD:
                    self._close_batches()
                self._train(
                    until=min(self._next_sync, self._return_at, self._retest_division(), self._memory.before_steps())
                )
            except Spiked:
                self._prepare_to_repeat_steps()
            except Diverged as error:
                self._prepare_to_repeat_steps()
                self._recovery.after_divergence(error)
            except Exception as error:
                try:
                    self._prepare_to_divide(self._memory.shortage_in(error, self._in_step))
                except Exception as final_error:
                    self._save_after_error(final_error)
                    raise

    def close(self) -> None:
        """Let go of the epoch's reader and of any profile that was being taken."""
        self._close_batches()
        self._profiles.close()

    def _post_save(self, checkpoint: Path) -> None:
        self.hooks.post_save(checkpoint, self.engine.runtime.isolated_rng("post_save"))

    # Steps.

    def _train(self, until: float) -> None:
        """Take steps until a sync point is due, or the epoch ends."""
        progress = self.progress
        steering = self.steering
        average = self.state.average
        pre_step = self.hooks.callbacks["pre_step"]
        post_step = self.hooks.callbacks["post_step"]
        self.hooks.meter = self.runner.meter
        self._profiles.start()
        self.reporter.timer.start()
        self._undo.after_sync()
        self._in_step = True
        if self._batches is None:
            self._batches = self._open_batches()

        for batch in self.reporter.timer.timed(self._repeat_check.watched(self._batches), self._sync_soon):
            self.hooks.batch = batch
            for callback in pre_step:
                callback()
            if pre_step:  # which may have changed the weights of a Mix
                self.hooks.batch = batch = self.data.train.revise(batch)
            self.runner.meter.expect_sources(batch.sources, batch.passes)
            steering.update_optimizers(progress.step)
            if progress.step in steering.skipped:
                self.runner.skip()
            else:
                self.runner.run(batch)
            if average.enabled:
                average.update(progress.step + 1, steering.rates.extent)
            progress.step += 1
            progress.position += batch.samples
            progress.settled = False
            self._in_step = False
            self.runner.updated = False
            self._epoch_end_pending = batch.last
            for callback in post_step:
                callback()
            if batch.last:
                break
            if progress.step >= until or self.inbox.sync_point_due:
                return
            self._undo.before_step()
            self._in_step = True
        self._end_epoch()

    def _sync_soon(self) -> None:
        """Ask for a sync point after this step, unless that would cut a profile short."""
        if not self._profiles.waiting:
            self.inbox.wake()

    def _open_batches(self) -> Generator[Batch, None, None]:
        """Start to read the epoch from the run's position in it."""
        if self.progress.position == 0:
            self.state.modes.apply()
            self.hooks.call("pre_epoch")
        self._cut = self.engine.divider.apply()
        return self.data.train.read_for_training(self.progress.epoch, self.progress.position)

    def _close_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _end_epoch(self) -> None:
        progress = self.progress
        self._in_step = False
        self._epoch_end_pending = False
        self._close_batches()
        self._reduce_metrics()
        progress.train = self._epoch_metrics_so_far()
        progress.sums = {}
        progress.epoch += 1
        progress.position = 0
        self.hooks.totals = dict(progress.train)
        self.hooks.call("post_epoch")

    def _epoch_metrics_so_far(self) -> dict[str, float]:
        return MetricSums(self.progress.sums).values(self.evaluator.additive)

    def _retest_division(self) -> float:
        """Test the division of a batch if that is due, and return the step of the next test."""
        if self._return_at < math.inf:  # a dry run may be timed
            return math.inf
        return self.engine.runtime.division.retest(self.engine.divider.cut.accumulate)

    # A sync point.

    def _sync(self) -> Next:
        self._profiles.finish()
        self._reduce_metrics()
        if not self.progress.settled:
            self.steering.apply_due_changes(self.safeguard.pin_before_change)
            self._settle()
        rolled_back = self._agree()
        while self.commands.paused and not self.end:
            sleep(PAUSE_SECONDS)
            rolled_back |= self._agree()
        if self.end:
            return Next.STOP
        if rolled_back or self.engine.divider.cut != self._cut:
            return Next.RELOAD
        return Next.CONTINUE

    def _reduce_metrics(self) -> None:
        """Combine, report and judge the ranks' metrics since the last call. All raise alike, such as Diverged."""
        steps = self.runner.meter.steps
        if not steps:
            return
        shortage = self.runner.passes.shortage
        drained = (None, None) if shortage else self.runner.meter.drain()
        own = *drained, self.reporter.timer.stop(steps, self.runner.passes.take_waited()), shortage
        tallies, sums_by_step, intervals, shortages = zip(*self.cluster.all_gather(own), strict=True)
        raise_first(shortages)
        self._memory.after_steps()
        tally = MetricSums.merge(tallies)
        MetricSums(self.progress.sums).add(tally)
        loss_sums, counts = np.sum(sums_by_step, 0)
        self.losses = np.divide(loss_sums, counts, out=np.full(steps, np.nan), where=counts > 0)
        metrics = tally.values(self.evaluator.additive)
        if self.signals.was_suspended:
            self.signals.was_suspended = False
            self.reporter.restart_clock(self.progress.step - steps)
        self.reporter.trained(self.runner.take_norms() | metrics, self.losses, counts, list(intervals))
        self._data_watch.add(intervals[0])
        self._compile_advice.add(intervals[0], (self.steering.rates.extent.total or 0) - self.progress.step)

        first_step = self.progress.step - steps + 1
        for name in self.runner.passes.loss_names.values():
            if not np.isfinite(tally.sums.get(name, 0)).all():
                raise self._divergence(name, metrics, loss_sums, first_step)
        self._repeat_check.compare_losses(first_step, self.losses.tolist())
        spike = self.engine.losses.add(self.losses)
        if spike is not None and self._recovery.after_spike(first_step + spike, self.losses[spike]):
            raise Spiked
        self.safeguard.judge()

    def _divergence(self, name: str, metrics: dict[str, float], loss_sums: Sums, first_step: int) -> Diverged:
        """The error for a loss that is not finite. Only of the first optimizer's loss is each step's known."""
        bad = np.flatnonzero(~np.isfinite(loss_sums))
        if bad.size:
            step = first_step + int(bad[0])
            what = f"The {name} became {self.losses[bad[0]]} at step {step}."
        else:
            step = self.progress.step
            what = f"The {name} became {metrics[name]} by step {step}."
        affected = non_finite_names(self.state.estimator)
        weights = f"Parameters affected: {affected}." if affected else "The weights are still finite."
        return Diverged(f"{what} {weights}", step)

    def _limit_reached(self) -> str:
        """The setting by which the run is finished, if it is."""
        limit = limit_reached(self.steering.ctx, self.progress, self.evaluator.scores, self.steering.rates.extent)
        return limit if self._return_at == math.inf else ""

    def _settle(self) -> None:
        """Do what the settings ask for at this step. If a signal cuts a validation short, the next start does it."""
        progress = self.progress
        ctx = self.steering.ctx
        step = progress.step
        epoch_ended = step > 0 and progress.position == 0
        finished = bool(self._limit_reached())
        if step and (epoch_ended or finished):
            self._require_losses(progress.train if epoch_ended else progress.sums)
            self.runner.update_check.after_epoch()

        regular = (epoch_ended and _is_due(ctx.validate_ep, progress.epoch)) or _is_due(ctx.validate_steps, step)
        try:
            valid, is_best = self._validate(regular, finished) if regular or finished else ({}, False)
        except Abandoned:
            return
        if epoch_ended:
            progress.train = self.hooks.finish_epoch(progress.train)
        if valid or epoch_ended or finished:
            self.reporter.send_row(progress.train if epoch_ended else self._epoch_metrics_so_far(), valid, is_best)
        for command in self.steering.scheduled():
            self.commands.submit(command, SCHEDULE)
        progress.settled = True

        may_go_back_to_start = step == 0 and "rollback" in (ctx.on_nan, self.steering.builtin("on_spike"))
        is_anchor = may_go_back_to_start or (epoch_ended and _is_due(ctx.save_interval, progress.epoch))
        if is_anchor or is_best:
            self.checkpointer.save(is_anchor)

    def _require_losses(self, epoch_metrics: Mapping[str, Any]) -> None:
        """Raise ConfigError after an epoch in which nothing was learnt. One with no data set may only have explored."""
        if epoch_metrics or self.progress.step - 1 in self.steering.skipped or isinstance(self.data, NoData):
            return
        if has_own_optimize(self.state.estimator):
            raise ConfigError("optimize has computed no loss in a whole epoch. It must call compute_gradients.")
        raise ConfigError("step has returned None for every batch. It must return the loss.")

    def _validate(self, regular: bool, last: bool) -> tuple[dict[str, float], bool]:
        """Validate, if there is data for it, and return the metrics and whether they are the best so far."""
        self.evaluator.measure_statistics()
        if not can_validate(self.data):
            return {}, False
        valid = self.evaluator.validate(regular, lambda: self.signals.received, last)
        is_best = bool(valid) and self.evaluator.update_best(valid, self.progress.step, regular)
        self.reporter.validated(valid, self.evaluator.exhibits(), best=is_best)
        self.safeguard.judge(valid)
        return valid, is_best

    def _agree(self) -> bool:
        """Obey commands, end the run if it is to end, and plan the next sync point. Returns whether it rolled back."""
        self.checkpointer.save_if_deferred()
        self.steering.apply_due_changes(self.safeguard.pin_before_change)
        agreed = self.inbox.agree(self._rank_message())
        if agreed.compare:
            check_replicas(self.state.estimator, self.cluster)
            self._replicas_checked_at = monotonic()
        obeyed = self.commands.obey_agreed(stopping=bool(agreed.stop))
        self.state.app.clear_rollback_exemptions()

        if agreed.stop.startswith("SIG"):
            self.signals.received = agreed.stop
        end = self._end_for(stop_reason="command" if "stop" in obeyed else agreed.stop)
        if end or agreed.save:
            self.checkpointer.save()  # which may raise Diverged, so the end is set only now
            self.end = end
        self.reporter.synced()
        self.checkpointer.poll()
        self._next_sync = self._plan_next_sync(agreed.steps_per_sync)
        return "rollback" in obeyed

    def _rank_message(self) -> RankMessage:
        """The requests of this rank's clock and signals."""
        ctx = self.steering.ctx
        now = monotonic()
        out_of_time = now - self._started_at > (ctx.time_limit or math.inf)
        return RankMessage(
            stop=self.signals.received or ("time_limit" if out_of_time else ""),
            changes=len(self.steering.in_force),
            steps_per_sync=self.reporter.timer.steps_per_sync,
            save=now - self.checkpointer.saved_at > 60 * (ctx.save_minutes or math.inf),
            compare=now - self._replicas_checked_at > REPLICA_SECONDS,
        )

    def _end_for(self, stop_reason: str) -> tuple[str, str] | None:
        """The state in which the run ends now, and the reason. A paused one waits even at its limit."""
        may_finish = self.progress.settled and (stop_reason or not self.commands.paused)
        if may_finish and (limit := self._limit_reached()):
            return "finished", limit
        return ("stopped", stop_reason) if stop_reason else None

    def _plan_next_sync(self, stride: int) -> float:
        """The step of the next sync point: after `stride` steps, or sooner if something is due."""
        step = self.progress.step
        steps = [
            step + (profile_requests.PROFILED_STEPS if self._profiles.waiting else stride),
            self.steering.next_due(step),
        ]
        if interval := self.steering.ctx.validate_steps:
            steps.append((step // interval + 1) * interval)
        total = self.steering.rates.extent.total
        if total and total > step:
            steps.append(total)
        return min(steps)

    # After something has gone wrong.

    def _prepare_to_repeat_steps(self) -> None:
        """Drop the reader, and what hooks have asked for, since they will ask again after the run has gone back."""
        self.close()
        self.inbox.drop_internal_requests()

    def _prepare_to_divide(self, shortage: Shortage) -> None:
        """Take back what has run out of memory. The batches are then read again, in more passes."""
        self._close_batches()
        self.hooks.batch = None
        if self._memory.recover(shortage, self._in_step):
            self._prepare_to_repeat_steps()
        self._in_step = False

    def _save_after_error(self, error: Exception) -> None:
        """Save the last whole step, if the state is still that step's on every rank, and every rank has failed."""
        if isinstance(error, WriteError | LostContact) or not self.progress.step:
            return
        with suppress(Exception):  # it is the first error that the user needs
            if self.runner.updated or (self._in_step and not self._undo.restore()):
                log.std.warning("The failed step may have changed the state, so the run stays at its last checkpoint.")
            elif self.cluster.try_barrier(f"{self.reporter.folder} {self.progress.step}"):
                self.runner.meter.drop_unfinished()
                if self._epoch_end_pending:
                    self._end_epoch()
                else:
                    self._reduce_metrics()
                self.checkpointer.save()
                self.checkpointer.wait()
                self.checkpointer.send()
                log.std.info("Step %d is saved, and the run can be resumed from there.", self.progress.step)


def _is_due(interval: int | None, count: int) -> bool:
    return bool(interval and count and count % interval == 0)
