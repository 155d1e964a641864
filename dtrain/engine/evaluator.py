"""Scoring every validation sample exactly once, and judging the scores."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

import torch

from dtrain import log
from dtrain.checkpointing.app_state import AppState
from dtrain.checkpointing.scored import ScoredWeights
from dtrain.cluster.local import Cluster
from dtrain.cluster.shortage import CANNOT_FOLLOW, OutOfMemorySignal, Shortage, raise_first
from dtrain.compiling.validation import ValidationCompiler
from dtrain.data.splits.base import Batch, Split
from dtrain.engine.divider import Divider
from dtrain.engine.hook_runner import HookRunner
from dtrain.engine.misclassified import MisclassificationCollector, MisclassificationReporter, Misclassifications
from dtrain.engine.runtime import Runtime
from dtrain.errors import ConfigError, LostContact, PeerFailed, did_you_mean, join_names
from dtrain.estimator import ClassEstimator, Estimator, all_buffers, call_valid_step
from dtrain.link.messages import RESERVED, Message
from dtrain.metrics.confusion import CONFUSION
from dtrain.metrics.meter import SCORED_STEP, Meter, MetricSums, Step
from dtrain.metrics.named import Additive
from dtrain.metrics.whole_set import WholeSetMetrics
from dtrain.model.average import WeightAverage
from dtrain.model.preserving import state_preserved
from dtrain.progress import Scores
from dtrain.reporting.timer import next_steps_per_sync
from dtrain.utils.directions import direction
from dtrain.utils.memory import is_out_of_memory, release_frames

STATISTICS_STEPS = 200  # batches over which BatchNorm's statistics are measured for averaged weights
# A validation can be taken back if noting the user's state before it takes no more than one of these.
UNDO_SECONDS = 0.02
UNDO_SHARE = 0.005  # of the time since the last validation


class Abandoned(Exception):
    """A rank was asked to stop before the validation was through."""


class Evaluator:
    """Validates the model, and keeps the best score and the count towards patience."""

    def __init__(
        self,
        estimator: Estimator,
        metrics: Mapping[str, Any],
        runtime: Runtime,
        hooks: HookRunner,
        app_state: AppState,
        average: WeightAverage,
        divider: Divider,
    ) -> None:
        self._estimator = estimator
        self._runtime = runtime
        self._cluster = runtime.cluster
        self._hooks = hooks
        self._app_state = app_state
        self._average = average
        self._divider = divider
        self._valid_step = partial(call_valid_step, estimator)
        self._compiler = ValidationCompiler(estimator, runtime.compiler) if runtime.compiler else None
        self.scores = Scores()
        has_hooks_before_pass = bool(hooks.callbacks["pre_epoch"] or hooks.callbacks["pre_step"])
        self.scored = ScoredWeights(estimator, hooks.hooks, has_hooks_before_pass, self.scores)

        # A metric is a sum over batches, a confusion matrix, or a function of the whole set.
        self.additive = {name: metric for name, metric in metrics.items() if isinstance(metric, Additive)}
        self._matrix_names = [name for name, metric in metrics.items() if metric is CONFUSION]
        self._whole_set_metrics = {
            name: metric for name, metric in metrics.items() if name not in (*self.additive, *self._matrix_names)
        }
        self._unseen_metrics = [*self.additive, *self._whole_set_metrics]  # until the first validation
        self.matrices: dict[str, list[list[int]]] = {}  # of the latest validation
        self._findings: list[Misclassifications] = []  # of the latest validation, for each set
        self._messages = MisclassificationReporter(estimator)
        self._validated_at = perf_counter()

    # The best score.

    def goal(self, valid: Mapping[str, float] | None = None) -> tuple[str, str | None]:
        """The metric that picks the best validation, and which way it improves: "min", "max", or None if unknown.

        It is one of `valid`, by default the latest validation's.
        """
        metric = self._choose_metric(valid or self.scores.valid)
        return metric, self._estimator.ctx.best_mode or direction(metric)

    def _choose_metric(self, valid: Mapping[str, float]) -> str:
        """Choose `best_metric`, or else the first set's top1 or loss, or any metric of known direction."""
        first_set = next(iter(self._estimator.data.valid_sets), "")
        chosen = self._estimator.ctx.best_metric
        wanted = [chosen] if chosen else ["top1", "loss"]
        for name in wanted:
            for full_name in (name, f"{first_set}/{name}"):
                if full_name in valid:
                    return full_name
        if chosen:
            return chosen
        expected = "top1" if "top1" in self.additive else "loss"
        return next(filter(direction, valid), expected)

    @property
    def metric(self) -> str:
        return self.goal()[0]

    @property
    def mode(self) -> str | None:
        return self.goal()[1]

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and else -1."""
        return 1 if self.mode == "max" else -1

    def update_best(self, valid: dict[str, float], step: int, regular: bool) -> bool:
        """Take in a validation's metrics, and return whether they are the best. Only a regular one tries patience."""
        scores = self.scores
        is_first = not scores.valid
        scores.valid = valid
        scores.matrices = self.matrices
        scores.valid_step = step
        name = self.metric
        if name not in valid:
            self._report_missing_goal(name, valid, is_first)
            return False
        sign = self.sign
        best = scores.best.get(name, -sign * math.inf)
        improved = math.isfinite(valid[name]) and (math.isnan(best) or sign * valid[name] > sign * best)
        if improved:
            scores.best = valid
            scores.best_matrices = self.matrices
            scores.best_step = step
            scores.stale = 0
        elif regular:
            scores.stale += 1
        return improved

    def _report_missing_goal(self, name: str, valid: Mapping[str, float], is_first: bool) -> None:
        """Raise ConfigError if anything goes by the best score. Otherwise say once that there is none."""
        ctx = self._estimator.ctx
        names = ", ".join(valid) or "none"
        if ctx.best_metric:
            hint = did_you_mean(name, valid) or f" There are: {names}."
            raise ConfigError(f"best_metric = {name!r}: validation gave no {name}.{hint}")
        problem = f"Validation gave no metric whose name tells which way it improves ({names})"
        way_out = "Choose one as best_metric, with best_mode = min or max."
        if ctx.patience or ctx.best_mode or self._estimator.needs_best_metric:
            raise ConfigError(f"{problem}. {way_out}")
        if is_first:
            log.valid.info("%s, so the last checkpoint counts as the best. %s", problem, way_out)

    # Validation.

    def validate(
        self,
        regular: bool = False,
        stopping: Callable[[], object] = lambda: False,
        last: bool = False,
        sets: Mapping[str, Split] | None = None,
    ) -> dict[str, float]:
        """Return the metrics over all ranks. With several sets, each name begins with its set's: "noisy/top1".

        Hooks see every validation, but only a whole, regular one may change users' state or take their commands.
        Raises Abandoned once `stopping` says so on any rank, unless the validation could not be taken back. `sets`
        stand in for the validation sets. With no set at all, the metrics are only those of `Trainer.score`.

        If a pass runs out of memory, it starts again in more passes. Where it cannot be taken back for that, it raises
        OutOfMemorySignal.
        """
        sets = sets or self._estimator.data.valid_sets
        while True:
            can_undo = not regular or all(self._cluster.all_gather(self._can_afford_undo()))
            change_count = self._divider.change_count
            self._divider.apply()
            try:
                valid = self._validate_once(regular, stopping, last, sets, can_undo)
            except OutOfMemorySignal as signal:
                release_frames(signal)
                self._divider.divide_validation(signal.shortage, list(sets.values()))
                if not can_undo or self._divider.change_count != change_count:
                    raise
            else:
                self._divider.confirm("valid")
                return valid

    def _validate_once(
        self, regular: bool, stopping: Callable[[], object], last: bool, sets: Mapping[str, Split], can_undo: bool
    ) -> dict[str, float]:
        hooks = self._hooks
        undo = self._app_state.undo_point() if can_undo else _say_not_undone
        keep_changes = False
        was_muted = hooks.muted
        hooks.phase = "valid"
        hooks.muted = not regular
        self.matrices = {}
        self._findings = []
        try:
            wants_table = self._cluster.all_gather(last or not regular or self._messages.table_due)[0]
            with self.eval_mode():
                self.scored.begin()
                hooks.call("pre_epoch")
                valid = self._score_sets(sets, lambda: can_undo and stopping(), wants_table)
                valid = hooks.end_validation(valid, taken=self.matrices)
            keep_changes = regular
        except (Abandoned, OutOfMemorySignal, PeerFailed, LostContact):
            raise
        except Exception:
            self._cluster.announce_failure()  # the others wait at an exchange, and can then save with this one
            raise
        finally:
            hooks.phase = "train"
            hooks.muted = was_muted
            if not keep_changes:
                undo()
            self._validated_at = perf_counter()
        return valid

    def _can_afford_undo(self) -> bool:
        """Whether noting the user's state is cheap enough. If not, validations are short, and so worth finishing."""
        assert self._app_state.attributes
        since_last = perf_counter() - self._validated_at
        return self._app_state.attributes.cost <= max(UNDO_SECONDS, UNDO_SHARE * since_last)

    def exhibits(self) -> list[Message]:
        """The messages that show what a classifier got wrong in the first set of the latest validation."""
        return self._messages.to_messages(self._findings[0]) if self._cluster.is_chief and self._findings else []

    def _score_sets(
        self, sets: Mapping[str, Split], stopping: Callable[[], object], wants_table: bool
    ) -> dict[str, float]:
        valid: dict[str, float] = {}
        for label, split in sets.items():
            self._hooks.valid_set = label
            is_first_set = not self._findings
            misclassified = MisclassificationCollector(
                self._estimator, split, bool(self._matrix_names), wants_table and is_first_set
            )
            scores, findings = self._score_set(split, stopping, misclassified)
            self._findings.append(findings)
            for name, score in scores.items():
                valid[f"{label}/{name}".lstrip("/")] = score
            for name in self._matrix_names:
                self.matrices[f"{label}/{name}".lstrip("/")] = findings.confusion.matrix()
        if clash := RESERVED & valid.keys():
            raise ConfigError(f"{min(clash)!r} is taken, so it cannot name a metric. Rename it.")
        self._warn_if_no_metric_has_a_value(valid)
        return valid

    def _score_set(
        self, split: Split, stopping: Callable[[], object], misclassified: MisclassificationCollector
    ) -> tuple[dict[str, float], Misclassifications]:
        hooks = self._hooks
        meter = Meter(self.additive)
        run_pass = partial(self._pass, self._compiler.for_set(split.num_batch) if self._compiler else self._valid_step)
        whole_set = WholeSetMetrics(self._whole_set_metrics, self._cluster)
        stop_poll = _StopPoll(self._cluster, stopping)
        shortage: Shortage | None = None

        def score_passes(number: int, batch: Batch) -> None:
            for inputs, samples in batch.passes:
                is_first = number == 1 and not self._findings
                step = self.scored.watch(partial(run_pass, inputs)) if is_first else run_pass(inputs)
                if step is None:
                    misclassified.skip(samples)
                else:
                    meter.add(step, samples)
                    whole_set.add(number, samples, step.output, step.target)
                    misclassified.add(inputs, samples, step.output, step.target)

        with self._signalling_shortage(), closing(split.read()) as batches:
            for number, batch in enumerate(batches, 1):
                hooks.batch = batch
                hooks.meter = meter
                hooks.call("pre_step")
                if shortage is None:
                    try:
                        score_passes(number, batch)
                    except Exception as error:
                        shortage = self._runtime.sit_out(error, "valid")
                if shortage:
                    meter.add_placeholders()
                self._runtime.stand_by(batch)
                meter.steps += 1
                hooks.call("post_step")
                if number == stop_poll.due and not batch.last:
                    stop_poll.poll()
        own = (None, None, shortage) if shortage else (meter.drain()[0], misclassified.result(), None)
        tallies, findings_by_rank, shortages = zip(*self._cluster.all_gather(own), strict=True)
        raise_first(shortages)
        valid = MetricSums.merge(tallies).values(self.additive) | whole_set.values()
        findings = Misclassifications.merge(findings_by_rank)
        self._require_named_metrics(valid, findings)
        return valid, findings

    @contextmanager
    def _signalling_shortage(self) -> Iterator[None]:
        """Turn a failed allocation into OutOfMemorySignal, or where the other ranks cannot follow, into advice."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            shortage = Shortage.of(error, self._estimator.progress.step, "valid")
            if self._cluster.size > 1:
                self._divider.refuse(shortage, f"{CANNOT_FOLLOW} Start again with a lower valid_size.")
            raise OutOfMemorySignal(shortage) from error

    def _require_named_metrics(self, valid: Mapping[str, float], findings: Misclassifications) -> None:
        missing = [name for name in self._estimator.ctx.metrics if name in self.additive and name not in valid]
        if not findings.confusion.classes:
            missing += self._matrix_names
        if missing:
            raise ConfigError(f"metrics = {missing[0]}: it needs a step that returns {SCORED_STEP}.")

    def _warn_if_no_metric_has_a_value(self, scores: Collection[str]) -> None:
        """Say once that `build_metrics` is in vain. A classifier's own step may do without the default top1."""
        names, self._unseen_metrics = self._unseen_metrics, []
        if type(self._estimator).build_metrics is ClassEstimator.build_metrics:
            return
        if names and not any(f"/{name}/" in f"/{score}/" for name in names for score in scores):
            log.std.warning(
                "Validation gives no %s. The metrics of build_metrics need a step that returns %s.",
                join_names(names),
                SCORED_STEP,
            )

    def _pass(self, valid_step: Callable[[Any], Step | None], inputs: Any) -> Step | None:
        with self._runtime.autocast():
            return valid_step(inputs)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Set the model up for scoring: the averaged weights, the chief's buffers and the same draws each time.

        Afterwards training goes on as if unbroken.
        """
        assert self._app_state.attributes
        with (
            state_preserved(self._estimator),
            self._runtime.isolated_rng("valid"),
            self._app_state.attributes.generators_seeded(torch.initial_seed()),
            torch.no_grad(),
            self._average.applied(),
        ):
            self._cluster.copy_from_chief(all_buffers(self._estimator))
            for module in self._estimator.modules().values():
                module.eval()
            yield

    def measure_statistics(self) -> None:
        """Measure BatchNorm's statistics anew for scored weights that no training batch has passed through."""
        if not self._average.needs_norm_statistics:
            return
        layers: list[Any] = [layer for layer in self._estimator.model.modules() if layer.training]
        momenta = {layer: layer.momentum for layer in layers if getattr(layer, "track_running_stats", False)}
        if not momenta:
            return
        with self.eval_mode(), closing(self._estimator.data.train.read()) as batches:
            try:
                for layer in momenta:
                    layer.train().reset_running_stats()
                    layer.momentum = None
                for batch in islice(batches, STATISTICS_STEPS):
                    for inputs, _ in batch.passes:
                        with self._runtime.autocast():
                            self._estimator.valid_step(inputs)
                    self._runtime.stand_by(batch)
                self._average.store_norm_statistics()
            finally:
                for layer, momentum in momenta.items():
                    layer.momentum = momentum


class _StopPoll:
    """Asks the ranks a few times a second whether to stop, as a job's grace period may be shorter than a validation."""

    def __init__(self, cluster: Cluster, stopping: Callable[[], object]) -> None:
        self.due = 1  # the number of the batch after which to poll
        self._cluster = cluster
        self._stopping = stopping
        self._stride = 1
        self._polled_at = perf_counter()

    def poll(self) -> None:
        """Raise Abandoned if any rank is to stop, and else plan the next poll by the chief's clock."""
        stride = next_steps_per_sync(self._stride, perf_counter() - self._polled_at)
        stops, strides = zip(*self._cluster.all_gather((bool(self._stopping()), stride)), strict=True)
        if any(stops):
            raise Abandoned
        self._stride = strides[0]
        self.due += self._stride
        self._polled_at = perf_counter()


def _say_not_undone() -> None:
    log.std.warning(
        "Whatever the failed validation has changed in the attributes of the estimator and the hooks stays so. If"
        " training depends on that, roll back to the checkpoint before this one."
    )
