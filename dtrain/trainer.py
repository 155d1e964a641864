"""The Trainer: what users and hooks call."""

import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial, wraps
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import Tensor

from dtrain import log, sharding
from dtrain.cluster import launch, process
from dtrain.cluster.local import Cluster
from dtrain.cluster.nproc import chief
from dtrain.config.config import Config
from dtrain.config.opt import Frozen
from dtrain.config.paths import FilePath, local_path
from dtrain.data.splits.steps_only import can_validate
from dtrain.engine.build import Engine, build
from dtrain.engine.loop import Loop
from dtrain.errors import ConfigError, Error
from dtrain.estimator import Estimator, class_names
from dtrain.link.messages import MAX_CLASSES, Command, Message
from dtrain.reporting.exhibits import exhibit_message
from dtrain.reporting.profiling import Profile
from dtrain.reporting.terminal import Terminal, format_confusion_matrix, format_scores
from dtrain.result import Result
from dtrain.run import announce, identity, lifecycle, start
from dtrain.run.invocation import CommandLine, Origin
from dtrain.run.job import JobTracker
from dtrain.run.resolve import collect_settings, resolve
from dtrain.run.signals import Interrupted, Signals
from dtrain.storage import checkpoints
from dtrain.storage.changes import HOOK
from dtrain.storage.checkpoints import Checkpoint
from dtrain.storage.module_state import load_unwrapped_state_dict
from dtrain.summaries.best_trial import best_trial
from dtrain.tools import dry_run
from dtrain.tools.check import Check, check
from dtrain.tools.find_lr import RangeTest
from dtrain.tools.needs import Needs, for_export, for_predict, stand_in, warn_of_other_training_data
from dtrain.tools.summary import Summary, summarize
from dtrain.tools.tune import Tuning
from dtrain.utils import nests
from dtrain.utils.libraries import is_data_frame
from dtrain.viz.launch import Dashboard

if TYPE_CHECKING:
    from dtrain.tools.inference import Predictor

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])
_PURPOSES = {"valid": "validate", "test": "test"}  # of scoring, by split
Which = str | int | Path  # a checkpoint: "best", "latest", a step or a path


def _on_all_ranks(method: Method) -> Method:
    """Have a trainer's method run on the ranks that `nproc` asks for. Each new one gets a copy of the trainer."""

    @wraps(method)
    def wrapper(trainer: "Trainer", *args: Any, **kwargs: Any) -> Any:
        size = chief.rank_count(trainer.config) if trainer._starts_ranks else 1  # noqa: SLF001
        if size == 1:
            return method(trainer, *args, **kwargs)
        call = partial(_call_in_cluster, partial(wrapper, trainer, *args, **kwargs), trainer)
        return chief.call_on_ranks(call, size, trainer.config)

    return cast(Method, wrapper)


def _call_in_cluster(call: Callable[[], T], trainer: "Trainer", cluster: Cluster) -> T:
    trainer.cluster = cluster
    try:
        return call()
    finally:
        trainer.cluster = Cluster()


class Trainer:
    """Trains an estimator, and scores, inspects and exports what it has trained.

    `estimator` is a subclass of `dt.Estimator`, not an instance. `config` is an ini, YAML or TOML file, or a list of
    them. The keywords are settings, which win over the files. `command_line` is for `dt.main`.

    The settings are checked at once, and nothing is built until a method needs it. Only `train` changes a run. Hooks
    are given the trainer, to read its properties and to call `command`, `score`, `plot` and `show`.
    """

    _quiet = False  # whether it leaves the terminal to others
    _starts_ranks = True  # whether it obeys `nproc`

    def __init__(
        self,
        estimator: type[Estimator],
        config: FilePath | Sequence[FilePath] | None = None,
        *,
        command_line: CommandLine | None = None,
        **settings: Any,
    ) -> None:
        schema, given = collect_settings(estimator, config, command_line, settings)
        self._command_line = command_line
        self._spec, self.cluster = resolve(estimator, given, schema, None)
        self._given = given
        self._folder = self._spec.folder
        self._cwd = Path.cwd()
        self._engine: Engine | None = None  # the last that was built
        self._loop: Loop | None = None  # while it trains
        self._thread = threading.get_ident()
        self._training = False
        self._split = "valid"

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another rank has nothing built."""
        return vars(self) | {"_engine": None}

    @_on_all_ranks
    def train(self) -> Result:
        """Start the run, or resume the one in `model_dir`, and return its `dt.Result`.

        A finished run is not trained again. After a signal such as Ctrl-C it saves, then raises KeyboardInterrupt.
        """
        origin = Origin.of(self._command_line, self.config)
        job = JobTracker(self._spec, self._given, self.cluster)
        self._folder = self._folder or job.previous_folder(self.ctx.work_dir)
        with self._attached() as terminal, ExitStack() as stack:
            self._training = True
            stack.callback(setattr, self, "_training", False)
            signals = stack.enter_context(Signals().installed())
            dashboard = None
            for spec in lifecycle.segments(job.claim(self._spec), self.cluster):
                with start.open_run(spec, self.cluster, self, signals, terminal.on_message, origin) as loop:
                    self._engine = loop.engine
                    self._folder = loop.reporter.folder
                    if self.ctx.dashboard and not dashboard and (server := loop.reporter.server):
                        dashboard = stack.enter_context(closing(Dashboard(self._folder.absolute(), server.token)))
                        print(f"page    {dashboard.url}", flush=True)  # not logged, because it holds the token
                    with job.tracking(loop), self._steerable(loop):
                        if not loop.end:
                            lifecycle.run(loop, spec)
                        elif loop.state.waits_for_begin:  # a finished run's model gets its layers from `begin`
                            with lifecycle.hooks_active(loop.engine):
                                pass
                    if loop.end:
                        history = self.cluster.from_chief(loop.reporter.history)
                        best = self.cluster.from_chief(lambda: checkpoints.choose(self.run_dir, "best").absolute())
                        announce.log_run_end(loop, origin.program)
            if dashboard:
                self._keep_dashboard_up(dashboard, signals)
        if signals.received:
            raise Interrupted(signals.received)
        return self._result(loop, history, best)

    def _result(self, loop: Loop, history: list[Message], best_checkpoint: Path) -> Result:
        assert loop.end and self.run_dir
        state, reason = loop.end
        scores = loop.evaluator.scores
        latest = scores.valid | scores.matrices
        best = scores.best | scores.best_matrices
        model = loop.evaluator.scored.module.eval()
        modules = self.estimator.modules()
        return Result(state, reason, self.step, latest, best, history, self.run_dir, model, best_checkpoint, modules)

    @contextmanager
    def _steerable(self, loop: Loop) -> Iterator[None]:
        """Let `command`, `plot` and `show` reach the loop."""
        self._loop = loop
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._loop = None

    def _keep_dashboard_up(self, dashboard: Dashboard, signals: Signals) -> None:
        is_interactive = self._command_line and sys.stdout.isatty() and not launch.detect_launch().is_external
        if is_interactive and not signals.received:
            print(f"The dashboard stays up at {dashboard.url} until Ctrl-C.", flush=True)
            signals.defer(None)
            dashboard.wait()
        log.std.info("To see the run again: %s", shlex.join(["dtrain", "viz", str(self.run_dir)]))

    def validate(self, checkpoint: Which = "best") -> dict[str, Any]:
        """Score a checkpoint on the validation data, and return the metrics by name.

        `checkpoint` is "best", "latest", a step or a path, here and in the methods that follow. With no run and no
        `init_from`, this and `test` score the model as it is built, which may be pretrained.
        """
        return self._score("valid", checkpoint)

    def test(self, checkpoint: Which = "best") -> dict[str, Any]:
        """Score a checkpoint on the data's `test` split, and return the metrics by name."""
        return self._score("test", checkpoint)

    @_on_all_ranks
    def _score(self, name: str, checkpoint: Which) -> dict[str, Any]:
        with self._attached(), self._loaded(checkpoint, self.cluster, _PURPOSES[name]) as engine:
            data = self.estimator.data
            evaluator = engine.evaluator
            if not (data.test if name == "test" else can_validate(data)):
                raise ConfigError(f"The data has no {name} split.")
            if self._spec.stored and (sentence := identity.layer_mismatch(self._spec.stored, self.estimator)):
                raise ConfigError(f"{sentence}. Restore that, or score these weights by init_from.")
            engine.hooks.muted = True
            with lifecycle.hooks_active(engine), self._scoring(name):
                scores = evaluator.validate(sets={"": data.test} if name == "test" else None)
            if not (scores or getattr(data, name)):
                raise ConfigError("The data has no valid split, and no hook has called trainer.score.")
            log.valid.info("step %d: %s %s", self.step, name, format_scores(scores))
            for title, counts in evaluator.matrices.items():
                if len(counts) <= MAX_CLASSES:
                    log.valid.info(
                        "%s\n%s", title, format_confusion_matrix(class_names(self.estimator, len(counts)), counts)
                    )
        return scores | evaluator.matrices

    @contextmanager
    def _scoring(self, split: str) -> Iterator[None]:
        self._split = split
        try:
            yield
        finally:
            self._split = "valid"

    def predict(
        self, input: Any = None, output: FilePath | None = None, checkpoint: Which = "best", *, loss: bool = False
    ) -> Any:
        """The outputs of a checkpoint's model, on the CPU and in the input's order.

        `input` is tensors, arrays, a Dataset, a split's name, or a `Data` with a test split. With `loss`, the result is
        a named tuple of `output`, `target` and each sample's `loss`.

        It writes a CSV file instead, and returns its path, if `input` is a file, a folder of images or a DataFrame, if
        it is left out and so means the test split, or if `output` is given. The file is by default predictions.csv.
        """
        from dtrain.tools import samples
        from dtrain.tools.inference import packs_targets, predict_tensors
        from dtrain.tools.predict import predict

        if reason := self._spec.estimator.cannot_predict:
            raise ConfigError(f"predict does not apply to {self._spec.estimator.__name__}. {reason}")
        target = local_path(output or "predictions.csv", "output")
        is_name = isinstance(input, str | PathLike)  # of a file or a split
        if is_name:
            local_path(input, "input")
        elif loss and (output or is_data_frame(input)):
            raise ConfigError(
                "With loss, predict takes samples and returns tensors. Leave out either that or the file."
            )

        def work() -> Any:
            source = "test" if input is None else Path(input) if is_name and samples.is_path(input) else input
            split_name = source if isinstance(source, str) else ""
            is_file = isinstance(source, Path) or is_data_frame(source)
            writes_file = input is None or is_file or output or (is_name and self._command_line)
            needs = None if split_name else for_predict(source, is_file, loss)
            with self._loaded(checkpoint, Cluster(), "predict", needs=needs) as engine, engine.evaluator.eval_mode():
                estimator = self.estimator
                packed = bool(split_name or loss) and packs_targets(estimator, split_name)
                answer = self._make_predictor(engine.runtime.autocast, packed)
                if writes_file:
                    return predict(estimator, answer, source, target)
                with closing(estimator.data.prediction_split(source, samples.pass_size(estimator))) as split:
                    return predict_tensors(answer, split, loss)

        with self._attached():
            return self.cluster.from_chief(work)

    def _make_predictor(self, autocast: Callable[[], Any], packed: bool) -> "Predictor":
        from dtrain.tools.inference import Predictor

        return Predictor(self.estimator, autocast, packed)

    def export(self, output: FilePath | None = None, checkpoint: Which = "best", *, example: Any = None) -> Path:
        """Write a checkpoint's model to a file that runs without dtrain, and return the file's path.

        The suffix of `output` chooses the format: .onnx, .pt2 for `torch.export`, or .safetensors for the weights
        alone. The default is model.onnx. `example` is a batch of inputs to trace the model with, before any scaling.
        By default it has the form of a training batch.

        If the estimator has a method `export(self, output)`, that writes the file or folder instead, on one rank and
        with the checkpoint's weights loaded. Then `output` must be new, and is by default `exported`. If the estimator
        names an `export_suffix`, its method writes only files with that suffix, by default one named model.
        """
        from dtrain.tools.export import export, export_with_custom_method, has_custom_export, is_weights_only

        own = has_custom_export(self._spec.estimator)
        own_suffix = self._spec.estimator.export_suffix if own else ""
        default = f"model{own_suffix}" if own_suffix else "exported" if own else "model.onnx"
        target = local_path(output or default, "output")
        own = own and own_suffix in ("", target.suffix)
        traces = not (own or is_weights_only(target))
        if example is not None and not traces:
            raise ConfigError(f"example does not apply, since the model is not traced for {target}. Leave it out.")
        needs = for_export(own, traces, has_example=example is not None)

        def work() -> Path:
            with self._loaded(checkpoint, Cluster(), "export", needs=needs) as engine, engine.evaluator.eval_mode():
                if own:
                    return export_with_custom_method(self.estimator, target)
                return export(self.estimator, target, example)

        with self._attached():
            return self.cluster.from_chief(work)

    def check(self) -> Check:
        """Test in a dry run that the app resumes exactly, can be divided over workers, learns and is fed in time.

        It prints its findings and writes nothing. The result is true if no test failed.
        """

        @contextmanager
        def opened(checkpoint: Checkpoint | None, settings: dict[str, Any]) -> Iterator[Loop]:
            with dry_run.dry_loop(self._spec, Cluster(), settings, checkpoint=checkpoint, trainer=self) as loop:
                self._engine = loop.engine
                with self._steerable(loop), lifecycle.hooks_active(loop.engine):
                    yield loop

        with self._attached():
            return _printed(self.cluster.from_chief(lambda: check(self._spec, opened)))

    def summary(self) -> Summary:
        """Print and return the module tree with output shapes, parameters and FLOPs, from a real batch."""

        def work() -> Summary:
            with build(self._spec.for_dry_run(compile=False), Cluster()) as engine, engine.evaluator.eval_mode():
                return summarize(engine.state.estimator)

        with self._attached():
            return _printed(self.cluster.from_chief(work))

    @_on_all_ranks
    def profile(self, steps: int = 20, output: FilePath = "profile") -> Profile:
        """Time `steps` steps of a fresh model after a warm-up, and print and return where the time goes.

        It writes profile.csv, and a Chrome trace for each rank, into the folder `output`.
        """
        if not str(steps).isdecimal() or not 1 <= int(steps) <= 1000:
            raise ConfigError(f"steps = {steps}: a profile takes from 1 to 1000 steps.")
        with self._attached():
            return _printed(dry_run.profile(self._spec, self.cluster, int(steps), local_path(output, "output")))

    @_on_all_ranks
    def find_lr(self, output: FilePath = "find_lr.html") -> RangeTest:
        """Raise the learning rate of a fresh model until the loss blows up, and suggest a rate from that.

        The result has the `suggestion`. The test is plotted in the web page `output`.
        """
        if Path(output).suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"output = {output}: the plot is a web page, so end the name in .html.")
        with self._attached():
            return _printed(dry_run.range_test(self._spec, self.cluster, local_path(output, "output")))

    @_on_all_ranks
    def tune(self, output: FilePath = "tuned.ini") -> Tuning:
        """Find the settings that make a step fastest on this machine, and write them to the ini file `output`.

        It times threads, memory layout, precision and the like. To search for hyper-parameters, use `dt.sweep`.
        """
        with self._attached():
            return _printed(dry_run.tune_settings(self._spec, self.cluster, local_path(output, "output")))

    @contextmanager
    def _attached(self) -> Iterator[Terminal]:
        """Resolve again, since the run may have been started meanwhile, and attach the terminal."""
        with process.trainer_lock():
            self._engine = None
            self._spec, _ = resolve(self._spec.estimator, self._given, self.config.schema, self.run_dir)
            attached = Terminal.attached(self.ctx, self.cluster.rank, self._quiet)
            with attached as terminal, log.masking_secrets(self.config.secrets.values()):
                for note in self.config.overridden_flags():
                    log.std.warning(note)
                yield terminal

    @contextmanager
    def _loaded(self, which: Which, cluster: Cluster, purpose: str, needs: Needs | None = None) -> Iterator[Engine]:
        """Build with a checkpoint's weights and live settings, or with those of `init_from` if there is no run.

        In scoring the hooks run, and with neither of those the weights are as `build_model` makes them.
        With `needs`, what the run stored of its data stands in for the data, where that is enough for them.
        """
        spec = self._spec
        scoring = purpose in _PURPOSES.values()
        checkpoint = None
        data = None
        if not spec.stored and (trial := cluster.from_chief(lambda: best_trial(spec.folder))):
            raise ConfigError(
                f"{spec.folder} is a study. For its best trial, give model_dir = {shlex.quote(str(trial))}"
            )
        names_a_run = spec.folder or which != "best"
        has_other_weights = spec.config.ctx.init_from
        if scoring and not (names_a_run or has_other_weights or spec.stored):
            log.valid.info("No model_dir or init_from is given, so this scores the model as build_model makes it.")
        elif names_a_run or not has_other_weights:
            lazy = sharding.is_enabled(spec.config, cluster)
            checkpoint = cluster.from_chief(lambda: checkpoints.read_chosen(spec.folder, which, lazy))
            about = checkpoint["model"]["model_params"]["data"]
            spec = spec.with_settings_of(checkpoint["state"]["settings"])
            data = stand_in(spec, about, needs) if needs else None
        trainer = self if scoring else None
        with build(spec, cluster, checkpoint, trainer=trainer, data=data, purpose=purpose) as self._engine:
            if needs and checkpoint and data is None:
                warn_of_other_training_data(spec, self._engine.state.estimator)
            if checkpoint and not scoring and "model" in checkpoint["model"].get("modules", {}):  # a copy was scored
                load_unwrapped_state_dict(self.model, checkpoint["model"]["model_state_dict"])
            yield self._engine

    # What hooks may call and look at.

    def command(self, action: str, *values: Any) -> None:
        """Steer the run as `dtrain ctl` does: `command("lr", 0.01)`, `command("set", "momentum", 0.8)`.

        From a hook, a change holds from the next step, and a bad one raises. From another thread, the command is taken
        as one from outside. It raises `dt.Error` unless the trainer is training.
        """
        command = Command.from_words([action, *values])
        loop = self._loop
        if loop and command.a == "rollback" and (hook := loop.hooks.running_hook):
            loop.state.app.exempt_from_rollback(hook)
        if loop and threading.get_ident() != self._thread:
            loop.inbox.receive(command)
        elif self._engine and self._engine.hooks.muted:
            return
        elif loop:
            loop.commands.submit(command, HOOK)
        else:
            raise Error("The trainer takes commands only while it trains.")

    def score(self, values: Mapping[str, Any]) -> None:
        """Add metrics to the validation that is ending: `score({"bleu": 0.31})`, in `post_epoch` of the phase "valid".

        They are reported like any other, can be `best_metric`, and are in `metrics` for the hooks that follow. Each is
        the mean over the ranks that give it. To weigh the ranks, give a pair of a mean and its count.

        In `finish_epoch` it adds to the epoch's training metrics instead.
        """
        self._built.hooks.score(values)

    def record(self, values: Mapping[str, Any]) -> None:
        """Add metrics to the step that has just ended, as those of a `dt.Step`: `record({"sparsity": share})`.

        Call it in `post_step` of either phase. Each is a mean over this rank's samples, or a pair of a mean and its
        count. Tensors stay on their device until the run reports.
        """
        self._built.hooks.record(values)

    def plot(self, values: Mapping[str, float | Tensor]) -> None:
        """Add a point at this step to each named series: `plot({"temperature": 0.7})`.

        The series appear in the dashboard and go to the loggers. Only the chief's calls during training count.
        """
        if self._loop and self.cluster.is_chief:
            points = {}
            for name, value in values.items():
                with log.display_only(f"plot({name!r})"):
                    points[name] = float(value)
            if points:
                self._loop.reporter.send("mon", values=points)

    def show(self, name: str, content: Any) -> None:
        """Show text, a table or images in the dashboard, under the title `name`.

        Text is a string. A table is a list of dicts or of lists, whose cells are numbers, text or single images. Images
        are a tensor of shape [count, 1 or 3, height, width] with values from 0 to 1. Only the chief's calls during
        training count. What cannot be shown gets a warning, and training goes on.
        """
        if self._loop and self.cluster.is_chief:
            messages = []
            with log.display_only(f"show({name!r})"):
                messages.append(exhibit_message(name, content))
            self._loop.reporter.show(messages)

    @property
    def config(self) -> Config:
        """The settings of this start, with their origins."""
        return self._spec.config

    @property
    def _built(self) -> Engine:
        if self._engine is None:
            raise Error("Nothing is built until the trainer trains or validates.")
        return self._engine

    @property
    def ctx(self) -> Frozen:
        """The settings with any live changes, read as in `trainer.ctx.batch_size`."""
        return self._engine.steering.ctx if self._engine else self.config.ctx

    @property
    def run_dir(self) -> Path | None:
        """The run's folder. Without `model_dir`, it is None until training has made one."""
        return self._folder if self._folder is None or Path.cwd() == self._cwd else self._cwd / self._folder

    @property
    def estimator(self) -> Any:
        """The estimator that was built last. Before one is, this and the properties below raise `dt.Error`."""
        return self._built.state.estimator

    @property
    def model(self) -> Any:
        """The model, as the estimator's `build_model` returned it."""
        return self.estimator.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the list or dict of them that the estimator's `build_optimizer` returned."""
        return self.estimator.optimizer

    @property
    def step(self) -> int:
        """The number of optimizer steps done."""
        return self._built.state.progress.step

    @property
    def total_steps(self) -> int | None:
        """The run's length in steps, or None if its data is a stream that does not tell."""
        return self._built.steering.rates.extent.total

    @property
    def epoch(self) -> int:
        """The number of whole epochs done."""
        return self._built.state.progress.epoch

    @property
    def is_training(self) -> bool:
        """Whether `train` is under way, validations included. `validate`, `test` and `check` call hooks too."""
        return self._training

    @property
    def phase(self) -> str:
        """Whether a hook is being called in training, "train", or in validation, "valid"."""
        return self._built.hooks.phase

    @property
    def split(self) -> str:
        """The split that the phase "valid" scores: "test" under `test`, and otherwise "valid"."""
        return self._split

    @property
    def valid_set(self) -> str:
        """The name of the set that a step of the phase "valid" is from, if `valid` is a dict of sets, or else ""."""
        return self._built.hooks.valid_set

    @property
    def metrics(self) -> dict[str, float]:
        """The loss and the metrics by name.

        In `post_step` they are that step's, on this rank. Elsewhere they are the last epoch's or validation's, over all
        ranks.
        """
        return self._built.hooks.metrics

    @property
    def batch(self) -> Any:
        """The batch that `step` is given in this step. Of several passes it is the last, and without any, None."""
        batch = self._built.hooks.batch
        return batch.passes[-1][0] if batch and batch.passes else None

    @property
    def output(self) -> Any:
        """The `output` of the `dt.Step` for `batch`, detached. It is there in `post_step`."""
        return nests.map_tensors(Tensor.detach, self._built.hooks.meter.latest_output)


def _printed(report: T) -> T:
    log.std.info(str(report))
    return report


def train(estimator: type[Estimator], config: FilePath | Sequence[FilePath] | None = None, **settings: Any) -> Result:
    """Train an estimator in one call. It is short for `Trainer(estimator, config, **settings).train()`."""
    return Trainer(estimator, config, **settings).train()
