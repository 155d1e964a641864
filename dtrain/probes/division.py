"""Decides when and on which samples the division of a batch is tested, and refuses a division that is unsafe."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from torch.optim import Optimizer

from dtrain import log, optim
from dtrain.cluster.local import Cluster
from dtrain.data import Data
from dtrain.data.order import Indices
from dtrain.data.probe_batches import ProbeBatches
from dtrain.data.splits.base import Split
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.probes.coupling import Coupling, CouplingProbe
from dtrain.probes.dispatch import CannotRehearse, FixedDraws
from dtrain.probes.rehearsal import RAN_OUT_OF_MEMORY, Autocast, Rehearsal, explain_failure
from dtrain.probes.scoring import ScoringRehearsal
from dtrain.update import Objective
from dtrain.utils import nests, seeding
from dtrain.utils.libraries import is_opacus

MAX_TESTED_PASSES = 4  # that a rank tests in mid-run
_FUNCTION_ATTRIBUTE = "<step function>"


class DivisionGuard:
    """Refuses to divide batches over ranks or passes if that would change the result. Every rank makes the same calls.

    Each rank tests its own share of a batch. With a `sharded` model, all ranks test the chief's share together.
    `allowed` is the setting allow_coupling.
    """

    def __init__(
        self,
        estimator: Estimator,
        cluster: Cluster,
        autocast: Autocast = nullcontext,
        sharded: bool = False,
        allowed: bool = False,
    ) -> None:
        self._estimator = estimator
        self._cluster = cluster
        self._autocast = autocast
        self._sharded = sharded
        self._allowed = allowed
        self.objectives: Sequence[Objective] = []  # what is tested in place of `step`
        self.valid_split: Split | None = None  # on which `valid_step` is tested instead
        self._result: Coupling | None = None
        self._tested_at = -1  # the step of the latest test
        self._retested_at = -1
        self._logged: set[str] = set()

    @property
    def caches_gradients(self) -> bool:
        """Whether the step uses `dt.gather` across passes, which takes gradient caching."""
        return self.gathers and self._has_several_passes() and not self._allowed

    @property
    def gathers(self) -> bool:
        """Whether the step has called `dt.gather` in its latest test."""
        return self._result is not None and self._result.gathers

    @property
    def untested(self) -> str:
        """Why the latest test could not be finished, if so."""
        return self._result.untested if self._result else ""

    @property
    def is_stateful(self) -> bool:
        """Whether a call leaves something in the estimator, for a later pass or function to find."""
        return self._result is not None and self._result.stateful and not self._sharded

    @property
    def forbids_gathering(self) -> bool:
        """Whether a call of `dt.gather` would get only its own pass's rows, since no test has seen it coming."""
        return not self._allowed and not self.gathers and self._has_several_passes()

    def _has_several_passes(self) -> bool:
        return self._passes(self._estimator.data.placement.accumulate) > 1

    def check(self, accumulate: int) -> None:
        """Raise ConfigError if this division changes the result. Call before a start or a new `accumulate`."""
        ranks = self._cluster.size
        passes = self._passes(accumulate)
        step = self._estimator.progress.step
        if ranks * passes == 1 or (self._allowed and ranks == 1):  # several ranks still have to know of dt.gather
            return
        if not self._allowed and any(map(is_opacus, self._optimizers())):
            raise ConfigError(
                "Opacus clips and averages the gradients of one whole batch, so it takes neither accumulate nor several"
                " ranks."
            )
        if self._result is None or (ranks == 1 and self._tested_at != step):
            self._result = self._test(passes, 1)
            self._tested_at = step
        if not self._allowed and (refusal := self._refusal(self._result, passes)):
            raise ConfigError(refusal)
        would_cache = passes > 1 and not self._allowed  # and then a rank may go without a pass
        if self._result.gathers and ranks > 1 and not would_cache:
            require_samples_in_every_pass(self._estimator.data, accumulate, "dt.gather")

    def _refusal(self, result: Coupling, passes: int) -> str:
        if result.gathers and passes > 1 and self._sharded:
            return "With shard, a loss that uses dt.gather needs each rank's samples in one pass. Keep accumulate at 1."
        return result.refusal(self._cluster.size, passes)

    def retest(self, accumulate: int) -> float:
        """Test again if a test is due, and return the step at which the next is. Call between two steps.

        Tests are due after steps 1, 2, 4, 8 and so on, each on another batch, since a term may warm up or a class be
        rare. The test at a start comes before the hooks have begun, so if that one could not be finished, the next step
        repeats it.
        """
        ranks = self._cluster.size
        passes = self._passes(accumulate)
        step = self._estimator.progress.step
        if ranks * passes == 1 or self._allowed:
            return math.inf
        needs_test = self._result is None or bool(self._result.untested and "untested" not in self._logged)
        is_due = step.bit_count() == 1 and step != self._retested_at
        if is_due or (needs_test and step != self._tested_at):
            self._retested_at = step
            self._result = self._test(passes, MAX_TESTED_PASSES)
            self._tested_at = step
            needs_test = False
            if refusal := self._refusal(self._result, passes):
                raise ConfigError(
                    f"A test after step {step:,} has failed, and earlier steps may be affected. {refusal}"
                )
            self._log_limitations(self._result)
        return step + 1 if needs_test else 1 << step.bit_length()

    def _test(self, passes: int, max_passes: int) -> Coupling:
        result = self.examine(passes, max_passes)
        if result.gathers and passes == 1:  # only a division into passes would need the rest of the test
            return result._replace(untested="")
        return result

    def _log_limitations(self, result: Coupling) -> None:
        """Log what the test cannot show, once for each cause."""
        if result.untested and "untested" not in self._logged:
            self._logged.add("untested")
            log.std.warning("It is not tested whether dividing a batch changes the step, since %s", result.untested)
        if optim.overrides_zero_grad(self._optimizers()) and "optimizer" not in self._logged:
            self._logged.add("optimizer")
            log.std.info(
                "The optimizer has a zero_grad of its own, so the test of dividing a batch compares only losses. If it"
                " works on more than the batch's gradient, do not divide the batch.",
                extra=log.NOTICE,
            )
        if result.random and "random" not in self._logged:
            self._logged.add("random")
            log.std.info(
                "The step or collate draws numbers that cannot be held still, so the test of dividing a batch finds"
                " only a large change. It is exact for torch.rand, randn, randint and dropout.",
                extra=log.NOTICE,
            )

    def _optimizers(self) -> list[Optimizer]:
        return list(optim.flatten(self._estimator.optimizer).values())

    def _passes(self, accumulate: int) -> int:
        """Return the number of passes to assume. Data that is batched by `length` may take several in any step."""
        return max(accumulate, 2) if self._estimator.data.train.pipeline.length else accumulate

    def examine(self, passes: int, max_passes: int) -> Coupling:
        """Test up to `max_passes` of a rank's `passes`, on a batch that the step number selects. It leaves no trace.

        If a pass does not fit into memory, smaller ones are tested.
        """
        most_passes = self._samples.split.batch_size / self._cluster.size / 2  # of two samples each
        while (result := self._examine(passes, max_passes)).untested == RAN_OUT_OF_MEMORY and passes < most_passes:
            gc.collect()
            passes *= 2
        return result

    def _examine(self, passes: int, max_passes: int) -> Coupling:
        rehearsal = None
        probe = None
        untested = ""
        try:
            if groups := self._groups(passes)[:max_passes]:
                with _held_by(self._estimator, self.objectives):
                    rehearsal = self._new_rehearsal()
                    probe = CouplingProbe(rehearsal, groups, self._collate, self._broadcast)
                    probe.run(self._samples.is_divisible)
        except Exception as error:
            log.model.debug("The rehearsal of dividing a batch failed.", exc_info=True)
            untested = explain_failure(error)
        result = probe.result if probe else Coupling()
        result = result._replace(untested=untested or result.untested, gathers=bool(rehearsal and rehearsal.gathers))
        result = self._merge_ranks(result)
        log.model.debug("%s", result)
        return result

    def _new_rehearsal(self) -> Rehearsal:
        if self.valid_split is None:
            return Rehearsal(self._estimator, self._autocast, self.objectives)
        return ScoringRehearsal(self._estimator, self._autocast)

    def _merge_ranks(self, result: Coupling) -> Coupling:
        """Merge the results of all ranks.

        A rank that has failed alone meets the others in the middle of their test, which ends their test too. It then
        repeats its exchange until all have a result, and its cause is the one that is reported.
        """
        by_rank = self._cluster.all_gather(result)
        first_cause = ""
        while not all(isinstance(received, Coupling) for received in by_rank):
            by_rank = self._cluster.all_gather(result)
            first_cause = result.untested
        merged = Coupling(*map(max, zip(*by_rank, strict=True)))
        if merged.untested:
            return merged._replace(untested=max(self._cluster.all_gather(first_cause)) or merged.untested)
        return merged

    @cached_property
    def _samples(self) -> ProbeBatches:
        return ProbeBatches(self._estimator.data.train if self.valid_split is None else self.valid_split)

    def _groups(self, passes: int) -> list[Indices]:
        """Return the samples of each of this rank's passes. If a pass has only one, two passes make a group."""
        ranks = self._cluster.size
        rows = self._broadcast(self._samples.read(self._estimator.progress.step.bit_length()))
        if not (self._samples.is_divisible and len(rows)):
            return [rows] if len(rows) else []
        groups = np.array_split(rows, min(ranks * passes, math.ceil(len(rows) / 2)))
        first = 0 if self._sharded else self._cluster.rank
        return groups[first::ranks]

    def _collate(self, rows: Indices, seed: int) -> Any:
        """Collate the rows with fixed draws. With a sharded model, every rank gets the chief's inputs."""
        inputs = None
        if self._cluster.is_chief or not self._sharded:
            with FixedDraws():
                inputs = self._samples.make_pass(rows, seed)
        if self._sharded:
            return nests.to_device(self._broadcast(nests.to_device(inputs, seeding.CPU)), self._estimator.device)
        return inputs

    def _broadcast(self, value: Any) -> Any:
        """Return the chief's value if the ranks test together, and otherwise this rank's own."""
        if not self._sharded:
            return value
        values = self._cluster.all_gather(value)
        if any(isinstance(received, Coupling) for received in values):
            raise CannotRehearse("another rank's rehearsal has failed")
        return values[0]


def require_samples_in_every_pass(data: Data, accumulate: int, setting: str) -> None:
    """Raise ConfigError, in the name of `setting`, if this `accumulate` would leave any rank a pass without samples."""
    present = data.placement.accumulate
    data.set_accumulate(accumulate)
    try:
        data.train.require_samples_in_every_pass(setting)
    finally:
        data.set_accumulate(present)


@contextmanager
def _held_by(estimator: Estimator, objectives: Sequence[Objective]) -> Iterator[None]:
    """Make the objectives' functions attributes for a while, so that a rehearsal undoes what their closures collect."""
    vars(estimator)[_FUNCTION_ATTRIBUTE] = [objective.function for objective in objectives]
    try:
        yield
    finally:
        del vars(estimator)[_FUNCTION_ATTRIBUTE]
