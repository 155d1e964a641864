"""The Trainer: what users and hooks call."""

import shlex
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from dtrain import log
from dtrain.cluster import launch
from dtrain.config.opt import Frozen
from dtrain.config.schema import Schema
from dtrain.config.sources import Given, gather
from dtrain.errors import ConfigError, Diverged, Error
from dtrain.estimator import Estimator
from dtrain.link.messages import Command
from dtrain.parts.parts import Parts
from dtrain.steering import orders
from dtrain.tools.find_lr import RangeTest
from dtrain.tools.profile import Profile
from dtrain.tools.summary import Summary, summarize
from dtrain.tools.tune import Tuning
from dtrain.training import announce, pictures, rehearsal, terminal, validation
from dtrain.training.callbacks import Callbacks
from dtrain.training.loop import Loop
from dtrain.training.run import Run
from dtrain.training.signals import Interrupted, Signals
from dtrain.training.start import Start
from dtrain.training.sync import SyncPoint
from dtrain.training.terminal import Terminal
from dtrain.viz.launch import Dashboard

T = TypeVar("T")
File = str | PathLike[str]
Which = str | int | Path  # a checkpoint: "best", "latest", a step or a path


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
    model: nn.Module  # in eval mode, with the last weights or their average


class Trainer:
    """Resolves the settings at once, and builds nothing until a method needs it. Only `train` changes a run."""

    def __init__(
        self,
        estimator: type[Estimator],
        config: File | Sequence[File] | None = None,
        *,
        command_line: CommandLine | None = None,
        **settings: Any,
    ) -> None:
        if not (isinstance(estimator, type) and issubclass(estimator, Estimator)):
            raise ConfigError(f"Give a subclass of dt.Estimator itself, not {estimator!r:.60}.")
        files = [Path(file) for file in ([config] if isinstance(config, str | PathLike) else config or [])]
        schema, self._command_line = Schema(estimator.Settings), command_line
        given = gather(schema, files, command_line.flags if command_line else [], settings)
        self._start = Start.resolve(estimator, schema, given, None)
        self._parts: Parts | None = None
        self._sync: SyncPoint | None = None
        self._hooks = Callbacks([], self)
        self.config, self.cluster = self._start.config, self._start.cluster

    def train(self) -> Result:
        """Start the run, or resume it. After a signal it saves, then raises KeyboardInterrupt."""
        with ExitStack() as outer:
            signals = outer.enter_context(Signals(launched=bool(launch.launch().launcher)).installed())
            screen = outer.enter_context(self._attached())
            with ExitStack() as stack:
                run = Run(self._start, stack)
                self._parts, dashboard = run.parts, None
                if run.finished_before():
                    limit = run.bulletin.reason
                    log.std.info("This run is finished: it has reached %s = %s.", limit, self.ctx[limit])
                else:
                    run.bulletin.listeners.append(screen.listen)
                    dashboard = self._train(run, signals, outer)
                announce.closing(run, self._command_line.words if self._command_line else None)
            if dashboard:
                self._linger(dashboard, signals)
        if signals.received:
            raise Interrupted(signals.received)
        if run.parts.average:
            run.parts.average.adopt()
        done, end, folder = run.parts.progress, run.bulletin, Path(str(self.run_dir))
        return Result(end.state, end.reason, done.step, done.valid, done.best, done.history, folder, self.model.eval())

    def _train(self, run: Run, signals: Signals, outer: ExitStack) -> Dashboard | None:
        self._hooks, dashboard = Callbacks(run.parts.hooks, self), None
        loop = outer.enter_context(closing(Loop(run, self._hooks)))
        sync = outer.enter_context(closing(SyncPoint(loop, signals)))
        try:
            run.open(sync.receive)
            self._sync, self._thread = sync, threading.current_thread()
            announce.opening(run)
            if self.ctx.dashboard and (server := run.bulletin.server) and self.run_dir:
                dashboard = outer.enter_context(closing(Dashboard(self.run_dir, server.token)))
                print(f"page    {dashboard.url}", flush=True)  # not logged, because it holds the token
            signals.defer(sync.wake)
            with self._hooks.begun(self.parts):
                while not sync.end:
                    try:
                        loop.advance(sync)
                    except Diverged as error:
                        sync.recover(error)
                self.cluster.from_chief(run.wait_for_save)
            sync.refuse_the_rest()
            run.bulletin.enter(*sync.end)
            self.cluster.exchange(None)  # a launcher may kill the chief as soon as another rank exits
        except BaseException as error:
            with suppress(Error):
                sync.refuse_the_rest()
            run.bulletin.fail(error)
            raise
        finally:
            self._sync = None
        return dashboard

    def _linger(self, dashboard: Dashboard, signals: Signals) -> None:
        if self._command_line and sys.stdout.isatty() and not signals.received and not launch.launch().launcher:
            print(f"The dashboard stays up at {dashboard.url} until Ctrl-C.", flush=True)
            signals.defer(None)
            dashboard.wait()
        log.std.info("To see the run again: %s", shlex.join(["dtrain", "viz", str(self.run_dir)]))

    def validate(self, checkpoint: Which = "best") -> dict[str, float]:
        """Score a checkpoint of the run: "best", "latest", a step or a path."""
        with self._attached(), self._start.loaded(checkpoint) as self._parts:
            if not self.parts.data.valid:
                raise ConfigError("The data has no valid split.")
            self._hooks = Callbacks(self.parts.hooks, self)
            self._hooks.muted = True
            with self._hooks.begun(self.parts):
                scores = validation.validate(self.parts, self._hooks)
            log.valid.info("step %d: valid %s", self.step, terminal.scores_text(scores))
        return scores

    def predict(self, input: File | None = None, output: File | None = None, checkpoint: Which = "best") -> Path:
        """Write a CSV of predictions for the test split, a folder of images or a CSV, and return its path."""
        from dtrain.tools.predict import predict

        def work() -> Path:
            with self._start.alone().loaded(checkpoint, described=input is not None) as parts:
                return predict(parts, None if input is None else Path(input), Path(output or "predictions.csv"))

        with self._attached():
            return self.cluster.from_chief(work)

    def export(self, output: File | None = None, checkpoint: Which = "best") -> Path:
        """Write the model as ONNX (.onnx) or for torch.export (.pt2), and return the file's path."""
        from dtrain.tools.export import export

        def work() -> Path:
            with self._start.alone().loaded(checkpoint, described=True) as parts:
                return export(parts, Path(output or "model.onnx"))

        with self._attached():
            return self.cluster.from_chief(work)

    def summary(self) -> Summary:
        """The module tree with output shapes, parameters and FLOPs, from a real batch."""

        def work() -> Summary:
            with self._start.alone().changed(compile=False).built(fresh=True) as parts:
                return summarize(parts)

        with self._attached():
            return _shown(self.cluster.from_chief(work))

    def profile(self, steps: int = 20, output: File = "profile") -> Profile:
        """Time some steps after a warm-up, and write profile.csv and a Chrome trace per rank into `output`."""
        if not str(steps).isdecimal() or not 1 <= int(steps) <= 1000:
            raise ConfigError(f"steps = {steps}: a profile takes from 1 to 1000 steps.")
        with self._attached():
            return _shown(rehearsal.profile(self._start, int(steps), Path(output)))

    def find_lr(self, output: File = "find_lr.html") -> RangeTest:
        """Suggest a learning rate from a range test, and plot the test."""
        if Path(output).suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"output = {output}: the plot is a web page, so end the name in .html.")
        with self._attached():
            return _shown(rehearsal.range_test(self._start, Path(output)))

    def tune(self, output: File = "tuned.ini") -> Tuning:
        """Time the settings that affect speed, and write the winners as an ini file."""
        with self._attached():
            return _shown(rehearsal.tuning(self._start, Path(output)))

    @contextmanager
    def _attached(self) -> Iterator[Terminal]:
        """Resolve again, since the run may have been started meanwhile, and attach the terminal."""
        self._start = self._start.again()
        self.config, self._parts = self._start.config, None
        with Terminal.attached(self.config.ctx, self.cluster.rank) as screen:
            for note in self.config.overridden_flags():
                log.std.warning(note)
            yield screen

    # What hooks may call and look at.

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

    def plot(self, values: Mapping[str, float | Tensor]) -> None:
        """Add a point at this step to each named series in the dashboard."""
        if self._sync is not None and self.cluster.is_chief:
            self._sync.run.bulletin.send("mon", s=self.step, values={k: float(v) for k, v in values.items()})

    def show(self, name: str, images: Tensor) -> None:
        """Show images, of shape [count, 1 or 3, height, width] and values from 0 to 1, in the dashboard."""
        if self._sync is not None and self.cluster.is_chief:
            self._sync.run.bulletin.send("image", s=self.step, name=name, png=pictures.sheet(images))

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
        """Either "train" or "valid"."""
        return self._hooks.phase

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the epoch or validation that ended last, over all ranks."""
        return self._hooks.metrics


def _shown(report: T) -> T:
    log.std.info(str(report))
    return report


def train(estimator: type[Estimator], config: File | Sequence[File] | None = None, **settings: Any) -> Result:
    """`Trainer(estimator, config, **settings).train()`."""
    return Trainer(estimator, config, **settings).train()
