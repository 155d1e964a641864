"""Scoring every validation sample exactly once, and judging the scores."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

import torch

from dtrain import log
from dtrain.checkpointing.scored import ScoredWeights
from dtrain.data.splits.base import Split
from dtrain.engine.hook_runner import HookRunner
from dtrain.engine.misclassified import Findings, Misclassified, MisclassifiedMessages
from dtrain.engine.runtime import Runtime
from dtrain.errors import ConfigError, LostContact, PeerFailed, did_you_mean
from dtrain.estimator import Estimator, all_buffers, as_step
from dtrain.link.messages import RESERVED, Message
from dtrain.metrics.confusion import CONFUSION
from dtrain.metrics.meter import Meter, Step, Tally
from dtrain.metrics.named import Additive, direction
from dtrain.metrics.whole import WholeSet
from dtrain.model.average import Average
from dtrain.model.preserving import preserved
from dtrain.progress import Scores
from dtrain.reporting.timer import next_stride

STATISTICS_STEPS = 200
# A validation can be taken back if noting the user's state before it takes no more than one of these.
UNDO_SECONDS, UNDO_SHARE = 0.02, 0.005


class Abandoned(Exception):
    """A rank was asked to stop before the validation was through."""


class Evaluator:
    """Owns validation, the best score and the count towards patience."""

    def __init__(
        self, estimator: Estimator, metrics: Mapping[str, Any], runtime: Runtime, hooks: HookRunner, average: Average
    ) -> None:
        self.scores = Scores()
        self.scored = ScoredWeights(estimator, hooks, self.scores)
        self.additive = {name: metric for name, metric in metrics.items() if isinstance(metric, Additive)}
        self.matrices: dict[str, list[list[int]]] = {}  # those that the latest call of `validate` was asked for
        self._matrix_names = [name for name, metric in metrics.items() if metric is CONFUSION]
        self._whole = {n: metric for n, metric in metrics.items() if n not in (*self.additive, *self._matrix_names)}
        self._messages, self._findings = MisclassifiedMessages(estimator), list[Findings]()
        self._estimator, self._runtime, self._hooks, self._average = estimator, runtime, hooks, average
        self._validated_at = perf_counter()

    def goal(self, valid: Mapping[str, float] | None = None) -> tuple[str, str | None]:
        """Which of a validation's metrics, by default the latest's, picks the best, and which way it improves.

        It is as set, or else the first set's top1 or loss, or any metric of known direction.
        """
        valid = valid or self.scores.valid
        label, chosen = next(iter(self._estimator.data.valid_sets), ""), self._estimator.ctx.best_metric
        options = (
            option for name in ([chosen] if chosen else ["top1", "loss"]) for option in (name, f"{label}/{name}")
        )
        expected = chosen or ("top1" if "top1" in self.additive else "loss")
        known = () if chosen else filter(direction, valid)
        metric = next((option for option in (*options, *known) if option in valid), expected)
        return metric, self._estimator.ctx.best_mode or direction(metric)

    @property
    def metric(self) -> str:
        return self.goal()[0]

    @property
    def mode(self) -> str | None:
        return self.goal()[1]

    @property
    def sign(self) -> int:
        """1 if a higher score is better."""
        return 1 if self.mode == "max" else -1

    def judge(self, valid: dict[str, float], step: int, regular: bool) -> bool:
        """Take in a validation's metrics, and return whether they are the best. Only a regular one tries patience."""
        scores, sign = self.scores, self.sign
        scores.valid, scores.matrices, scores.valid_step = valid, self.matrices, step
        if (name := self.metric) not in valid:
            hint = did_you_mean(name, valid) or f" There are: {', '.join(valid) or 'none'}."
            raise ConfigError(f"best_metric = {name!r}: validation gave no {name}.{hint}")
        improved = math.isfinite(valid[name]) and not sign * valid[name] <= sign * scores.best.get(
            name, -sign * math.inf
        )
        if improved:
            scores.best, scores.best_matrices, scores.best_step, scores.stale = valid, self.matrices, step, 0
        elif regular:
            scores.stale += 1
        return improved

    def validate(
        self,
        regular: bool = False,
        stopping: Callable[[], object] = lambda: False,
        last: bool = False,
        sets: Mapping[str, Split] | None = None,
    ) -> dict[str, float]:
        """The metrics over all ranks. With several sets, each name begins with its set's: "noisy/top1".

        Hooks see every validation, but only a whole, regular one may change users' state or take their commands.
        Raises Abandoned once `stopping` says so on any rank, unless the validation could not be taken back. `sets`
        stand in for the validation sets.
        """
        hooks, valid, lasting = self._hooks, dict[str, float](), False
        can_undo = not regular or all(self._runtime.cluster.exchange(self._can_afford_undo()))
        undo, stopping = (hooks.undo_point(), stopping) if can_undo else (_say_not_undone, lambda: False)
        hooks.phase, muted, hooks.muted = "valid", hooks.muted, not regular
        self.matrices, self._findings = {}, []
        try:
            table_due = self._runtime.cluster.exchange(last or not regular or self._messages.table_due)[0]
            with self.eval_mode():
                self.scored.begin()
                hooks.call("pre_epoch")
                for label, split in (sets or self._estimator.data.valid_sets).items():
                    wrong = Misclassified(self._estimator, bool(self._matrix_names), table_due and not self._findings)
                    scores, findings = self._score(split, stopping, wrong)
                    self._findings.append(findings)
                    valid |= {f"{label}/{name}".lstrip("/"): score for name, score in scores.items()}
                    self.matrices |= {
                        f"{label}/{n}".lstrip("/"): findings.confusion.matrix() for n in self._matrix_names
                    }
                if clash := RESERVED & valid.keys():
                    raise ConfigError(f"{min(clash)!r} is taken, so it cannot name a metric. Rename it.")
                hooks.totals = dict(valid)
                hooks.call("post_epoch")
            self._runtime.cluster.exchange(None)  # so that a failure in the last hook is heard of too
            lasting = regular
        except (Abandoned, PeerFailed, LostContact):
            raise
        except Exception:
            self._runtime.cluster.announce_failure()  # the others wait at an exchange, and can then save with this one
            raise
        finally:
            hooks.phase, hooks.muted = "train", muted
            if not lasting:
                undo()
            self._validated_at = perf_counter()
        return valid

    def _can_afford_undo(self) -> bool:
        """If not, the validations are close together, and so short enough to be finished after a signal."""
        assert self._hooks.attributes
        return self._hooks.attributes.cost <= max(UNDO_SECONDS, UNDO_SHARE * (perf_counter() - self._validated_at))

    def exhibits(self) -> list[Message]:
        """What a classifier got wrong in the first set of the latest validation."""
        return self._messages.of(self._findings[0]) if self._runtime.cluster.is_chief else []

    def _score(
        self, split: Split, stopping: Callable[[], object], wrong: Misclassified
    ) -> tuple[dict[str, float], Findings]:
        cluster, hooks = self._runtime.cluster, self._hooks
        meter, whole = Meter(self.additive, self._runtime.cuda_graphs), WholeSet(self._whole, cluster)
        stride, due, since = 1, 1, perf_counter()
        with closing(split.read()) as batches:
            for number, batch in enumerate(batches, 1):
                hooks.batch, hooks.meter = batch, meter
                hooks.call("pre_step")
                for inputs, samples in batch.passes:
                    is_first = number == 1 and not self._findings
                    step = self.scored.watch(partial(self._pass, inputs)) if is_first else self._pass(inputs)
                    if step is not None:
                        meter.add(step, samples)
                        whole.add(number, samples, step.output, step.target)
                        wrong.add(inputs, samples, step.output, step.target)
                self._runtime.stand_by(batch)
                meter.steps += 1
                hooks.call("post_step")
                if number == due and not batch.last:  # a scheduler's grace period may be shorter than a validation
                    ranks = cluster.exchange((bool(stopping()), next_stride(stride, perf_counter() - since)))
                    if any(stop for stop, _ in ranks):
                        raise Abandoned
                    stride, due, since = ranks[0][1], number + ranks[0][1], perf_counter()
        tallies, parts = zip(*cluster.exchange((meter.drain()[0], wrong.findings())), strict=True)
        valid, findings = Tally.of(tallies).values(self.additive) | whole.values(), Findings.of(parts)
        missing = [name for name in self._estimator.ctx.metrics if name in self.additive and name not in valid]
        if missing := missing + self._matrix_names * (not findings.confusion.classes):
            raise ConfigError(
                f"metrics = {missing[0]}: it needs a step that returns dt.Step(loss, output=..., target=...)."
            )
        return valid, findings

    def _pass(self, inputs: Any) -> Step | None:
        with self._runtime.autocast():
            return as_step(self._estimator.valid_step(inputs), scoring=True)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """With the averaged weights, the chief's buffers and the same draws. Training goes on as if unbroken."""
        assert self._hooks.attributes
        with (
            preserved(self._estimator),
            self._runtime.isolated_rng("valid"),
            self._hooks.attributes.generators_seeded(torch.initial_seed()),
            torch.no_grad(),
            self._average.applied(),
        ):
            self._runtime.cluster.copy_from_chief(all_buffers(self._estimator))
            for module in self._estimator.modules().values():
                module.eval()
            yield

    def measure_statistics(self) -> None:
        """Measure BatchNorm's statistics anew for scored weights that no training batch has passed through."""
        layers: list[Any] = list(self._estimator.model.modules()) if self._average.needs_statistics else []
        momenta = {n: n.momentum for n in layers if getattr(n, "track_running_stats", False) and n.training}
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
                self._average.keep_statistics()
            finally:
                for layer, momentum in momenta.items():
                    layer.momentum = momentum


def _say_not_undone() -> None:
    log.std.warning(
        "Whatever the failed validation has changed in the attributes of the estimator and the hooks stays so. If"
        " training depends on that, roll back to the checkpoint before this one."
    )
