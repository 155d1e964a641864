"""The Trainer, and the one loop."""

import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from dtrain import log
from dtrain.cluster import launch
from dtrain.config.opt import Frozen
from dtrain.config.schema import Schema
from dtrain.config.sources import Given, gather
from dtrain.errors import ConfigError, Diverged, Error
from dtrain.estimator import Estimator
from dtrain.link.messages import Command
from dtrain.metrics.meter import Meter
from dtrain.run import saver
from dtrain.training import checkpoint, orders, terminal, validation
from dtrain.training.callbacks import Callbacks
from dtrain.training.parts import Parts
from dtrain.training.run import Run
from dtrain.training.signals import Interrupted, Signals
from dtrain.training.start import Start
from dtrain.training.sync import SyncPoint
from dtrain.training.terminal import Terminal
from dtrain.training.update import Update
from dtrain.viz.launch import Dashboard

Files = str | PathLike[str] | Sequence[str | PathLike[str]] | None


class CommandLine(NamedTuple):
    """What `dt.main` was started with."""

    flags: Sequence[Given]
    words: Sequence[str]


@dataclass(frozen=True)
class Result:
    state: str  # "finished", or "stopped" if the run can go on
    reason: str  # max_ep, max_steps or patience; command or time_limit
    step: int
    valid: dict[str, float]  # the metrics of the last validation
    best: dict[str, float]  # and of the best
    history: list[dict[str, Any]]  # a row per epoch and validation: step, epoch, lr, train, valid
    run_dir: Path
    model: nn.Module  # with the last weights, or their average


class Trainer:
    """Resolves the settings at once, and builds nothing until a method needs it."""

    def __init__(
        self,
        estimator: type[Estimator],
        config: Files = None,
        *,
        command_line: CommandLine | None = None,
        **settings: Any,
    ) -> None:
        if not (isinstance(estimator, type) and issubclass(estimator, Estimator)):
            raise ConfigError(f"Give a subclass of dt.Estimator itself, not {estimator!r:.60}.")
        files = [config] if isinstance(config, str | PathLike) else config or []
        self._command_line, self._schema = command_line, Schema(estimator.Settings)
        self._given = gather(
            self._schema, [Path(f) for f in files], command_line.flags if command_line else [], settings
        )
        self._start = Start.resolve(estimator, self._schema, self._given, None)
        self._parts: Parts | None = None
        self._sync: SyncPoint | None = None
        self._hooks = Callbacks([], self)
        self.config, self.cluster = self._start.config, self._start.cluster

    def train(self) -> Result:
        """Start the run, or resume it. After a signal it saves, then raises KeyboardInterrupt."""
        with ExitStack() as outer:
            signals = outer.enter_context(Signals(launched=bool(launch.launch().launcher)).installed())
            screen = outer.enter_context(self._restarted())
            with ExitStack() as stack:
                run = Run(self._start, stack)
                self._parts, dashboard = run.parts, None
                if run.finished_before():
                    run.state, run.reason = "finished", run.done()
                    log.std.info("This run is finished, and stays as it is.")
                else:
                    run.publisher.listeners.append(screen.listen)
                    dashboard = self._train(run, signals, outer)
                result = self._conclude(run)
            if dashboard:
                self._linger(dashboard, signals)
        if signals.received:
            raise Interrupted(signals.received)
        return result

    def _train(self, run: Run, signals: Signals, outer: ExitStack) -> Dashboard | None:
        parts, dashboard = run.parts, None
        self._hooks, meter = Callbacks(parts.hooks, self), Meter(parts.sum_metrics)
        updates = [outer.enter_context(closing(Update(parts, name, meter))) for name in parts.optimizers]
        sync = SyncPoint(run, self._hooks, signals, meter, updates)
        try:
            run.open(sync.receive)
            self._sync, self._thread = sync, threading.current_thread()
            if self.ctx.dashboard and (server := run.publisher.server) and self.run_dir:
                dashboard = outer.enter_context(closing(Dashboard(self.run_dir, server.token)))
            self._introduce(dashboard)
            run.publish_status("running")
            signals.defer(sync.wake)
            try:
                self._hooks.call("begin")
                while not sync.end:
                    try:
                        self._loop(run, sync)
                    except Diverged as error:
                        sync.recover(error)
                self.cluster.from_chief(run.wait_for_save)  # a launcher kills the chief once another rank exits
            finally:
                self._hooks.call("end")
            sync.refuse_the_rest()
            run.publish_status(*sync.end)
            self.cluster.exchange(None)
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt):
                log.std.error("The run failed.", exc_info=error)
            run.fail(error)
            raise
        finally:
            self._sync = None
        return dashboard

    def _loop(self, run: Run, sync: SyncPoint) -> None:
        """Train until the epoch ends, or until a sync point stops the run or moves it to another step."""
        if not sync():
            return
        parts, controls, meter = run.parts, run.controls, sync.meter
        progress, pre_step, post_step = parts.progress, self._hooks.of("pre_step"), self._hooks.of("post_step")
        if progress.position == 0:
            parts.set_modes()
            self._hooks.call("pre_epoch")
        with closing(parts.data.train.read(progress.epoch, progress.position)) as batches:
            for batch in run.pace.timed(batches):
                for hook in pre_step:
                    hook()
                controls.write(progress.step)
                for update in sync.updates:
                    update(batch)
                progress.step += 1
                progress.position += batch.samples
                progress.settled = False
                meter.steps += 1
                if parts.average:
                    parts.average.update(progress.step)
                for hook in post_step:
                    hook()
                if progress.step >= sync.due and not batch.last and not sync():
                    return
        sync.end_epoch()

    def validate(self, checkpoint: str | int | Path = "best") -> dict[str, float]:
        """Score a checkpoint of the run: "best", "latest", a step or a path. The run is left as it is."""
        with self.loaded(checkpoint) as parts:
            if not parts.data.valid:
                raise ConfigError("The data has no valid split.")
            self._hooks = Callbacks(parts.hooks, self)
            self._hooks.muted = True
            try:
                self._hooks.call("begin")
                scores = validation.validate(parts, self._hooks)
            finally:
                self._hooks.call("end")
            log.valid.info("step %d: valid %s", parts.progress.step, terminal.scores_text(scores))
        return scores

    def command(self, action: str, *values: Any) -> None:
        """Steer the run as `dtrain ctl` does: `command("lr", 0.01)`, `command("set", "momentum", 0.8)`.

        From a hook, a change holds from the next step, and a bad one raises. From another thread, the command is
        taken as one from outside.
        """
        command, sync = Command.from_words([action, *values]), self._sync
        if sync is None:
            if not self._hooks.muted:
                raise Error("The trainer takes commands only while it trains.")
        elif threading.current_thread() is self._thread:
            sync.ask(command, orders.HOOK)
        else:
            sync.receive(command)

    @contextmanager
    def loaded(self, which: str | int | Path = "best") -> Iterator[Parts]:
        """The built parts with a checkpoint's weights. With `init_from` and no run, those weights serve."""
        with self._restarted():
            start, saved = self._start, None
            if start.folder or which != "best" or not start.config.ctx.init_from:
                saved = self.cluster.from_chief(lambda: saver.read_chosen(start.folder, which))
            with start.built(fresh=saved is None) as self._parts:
                if saved:
                    checkpoint.load_weights(self._parts, saved)
                    checkpoint.load_hook_states(self._parts, saved["state"]["hooks"])
                yield self._parts

    @contextmanager
    def _restarted(self) -> Iterator[Terminal]:
        """Resolve again, since the run may have been started meanwhile, and attach the terminal."""
        self._start = Start.resolve(self._start.kind, self._schema, self._given, self._start.folder)
        self.config, self._parts = self._start.config, None
        with Terminal.attached(self.config.ctx, self.cluster.rank) as screen:
            yield screen

    def _introduce(self, dashboard: Dashboard | None) -> None:
        for line in terminal.header(self.parts):
            log.std.info(line)
        log.std.info("run     %s%s", self.run_dir, f", resumed at step {self.step:,}" if self.step else "")
        if dashboard:
            print(f"page    {dashboard.url}", flush=True)  # not logged, because it holds the token
        for key, (old, new) in self._start.changes().items():
            log.std.info("%s changes from %s to %s.", key, old, new)

    def _conclude(self, run: Run) -> Result:
        progress, goal = run.parts.progress, run.goal()
        best = (
            f" Best {terminal.scores_text({goal: progress.best[goal]})} at step {progress.best_step:,}."
            if goal in progress.best
            else ""
        )
        log.std.info("%s at step %s (%s).%s", run.state.capitalize(), f"{progress.step:,}", run.reason, best)
        more = {run.reason: 2 * self.ctx[run.reason]} if run.state == "finished" else {}
        log.std.info(
            "To %s: %s", "train on" if more else "resume", self._how_to({"model_dir": str(self.run_dir), **more})
        )
        if run.parts.average:
            run.parts.average.adopt()
        assert self.run_dir is not None
        return Result(
            run.state,
            run.reason,
            progress.step,
            progress.valid,
            progress.best,
            progress.history,
            self.run_dir,
            self.model,
        )

    def _how_to(self, settings: dict[str, Any]) -> str:
        if self._command_line is None:
            return ", ".join(f"{key}={value!r}" for key, value in settings.items())
        flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
        return shlex.join(["python", *self._command_line.words, *flags])

    def _linger(self, dashboard: Dashboard, signals: Signals) -> None:
        if self._command_line and sys.stdout.isatty() and not signals.received and not launch.launch().launcher:
            print(f"The dashboard stays up at {dashboard.url} until Ctrl-C.", flush=True)
            signals.defer(None)
            dashboard.wait()
        log.std.info("To see the run again: %s", shlex.join(["dtrain", "viz", str(self.run_dir)]))

    # What hooks and callers may look at.

    @property
    def parts(self) -> Parts:
        if self._parts is None:
            raise Error("Nothing is built until the trainer trains or validates.")
        return self._parts

    @property
    def ctx(self) -> Frozen:
        """The resolved settings, with any live changes."""
        return self._parts.estimator.ctx if self._parts else self.config.ctx

    @property
    def run_dir(self) -> Path | None:
        return self._start.folder

    @property
    def estimator(self) -> Any:
        return self.parts.estimator

    @property
    def model(self) -> Any:
        return self.parts.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the Mapping of named ones."""
        return self.parts.estimator.optimizer

    @property
    def step(self) -> int:
        """Optimizer steps done."""
        return self.parts.progress.step

    @property
    def epoch(self) -> int:
        """Epochs done."""
        return self.parts.progress.epoch

    @property
    def phase(self) -> str:
        """ "train" or "valid"."""
        return self._hooks.phase

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the epoch or validation that ended last, over all ranks."""
        return self._hooks.metrics


def train(estimator: type[Estimator], config: Files = None, **settings: Any) -> Result:
    """`Trainer(estimator, config, **settings).train()`."""
    return Trainer(estimator, config, **settings).train()
