"""When the division of a batch is tested, on which samples, and what follows from the result."""

import math
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
from torch.optim import Optimizer

from dtrain import log, optim
from dtrain.cluster.local import Cluster
from dtrain.data.order import Rows
from dtrain.data.reading.samples import Samples
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.probes.coupling import Coupling, Probe
from dtrain.probes.dispatch import CannotRehearse, FixedDraws
from dtrain.probes.rehearsal import Autocast, Rehearsal, cause_of
from dtrain.utils import nests, seeding

MOST_PASSES = 4  # that a rank tests in mid-run


class DivisionGuard:
    """Owns the latest test's result. Every rank calls its methods alike.

    Each rank tests its own share of a batch. With a `sharded` model, all test the chief's together.
    """

    def __init__(
        self,
        estimator: Estimator,
        cluster: Cluster,
        autocast: Autocast = nullcontext,
        sharded: bool = False,
        allowed: bool = False,
    ) -> None:
        self._estimator, self._cluster, self._autocast = estimator, cluster, autocast
        self._sharded, self._allowed = sharded, allowed
        self._found: Coupling | None = None
        self._tested_at = -1
        self._said: set[str] = set()

    def check(self, accumulate: int) -> Coupling:
        """Before a run starts or `accumulate` changes. Raises ConfigError if that division would change the result."""
        ranks, passes, step = self._cluster.size, self._passes(accumulate), self._estimator.progress.step
        if ranks * passes == 1 or (self._allowed and ranks == 1):  # several ranks still have to know of dt.gather
            return Coupling()
        if not self._allowed and any(type(own).__module__.startswith("opacus") for own in self._optimizers()):
            raise ConfigError(
                "Opacus clips and averages the gradients of one whole batch, so it takes neither accumulate nor several"
                " ranks."
            )
        if self._found is None or (ranks == 1 and self._tested_at != step):
            self._found, self._tested_at = self.examine(passes, 1), step
        if not self._allowed and (refusal := self._found.refusal(ranks, passes)):
            raise ConfigError(refusal)
        return self._found

    def retest(self, accumulate: int) -> float:
        """Between two steps: test again if a test is due, and return the step of the next.

        They are due after steps 1, 2, 4, 8 and so on, each on another batch, since a term may warm up or a class be
        rare. A start's own test comes before the hooks have begun, so if that has failed, the next step repeats it.
        """
        ranks, passes, step = self._cluster.size, self._passes(accumulate), self._estimator.progress.step
        if ranks * passes == 1 or self._allowed:
            return math.inf
        owed = self._found is None or bool(self._found.untested and "untested" not in self._said)
        if step.bit_count() == 1 or (owed and step != self._tested_at):
            self._found, self._tested_at, owed = self.examine(passes, MOST_PASSES), step, False
            if refusal := self._found.refusal(ranks, passes):
                raise ConfigError(
                    f"A test after step {step:,} has failed, and earlier steps may be affected. {refusal}"
                )
            self._say_what_is_unknown(self._found)
        return step + 1 if owed else 1 << step.bit_length()

    def _say_what_is_unknown(self, found: Coupling) -> None:
        if found.untested and "untested" not in self._said:
            self._said.add("untested")
            log.std.warning("It is not tested whether dividing a batch changes the step, since %s", found.untested)
        if optim.has_own_zero_grad(self._optimizers()) and "optimizer" not in self._said:
            self._said.add("optimizer")
            log.std.info(
                "The optimizer has a zero_grad of its own, so the test of dividing a batch compares only losses. If it"
                " works on more than the batch's gradient, do not divide the batch."
            )
        if found.random and "random" not in self._said:
            self._said.add("random")
            log.std.info(
                "The step or collate draws numbers that cannot be held still, so the test of dividing a batch finds"
                " only a large change. It is exact for torch.rand, randn, randint and dropout."
            )

    def _optimizers(self) -> list[Optimizer]:
        return list(optim.flat(self._estimator.optimizer).values())

    def _passes(self, accumulate: int) -> int:
        return max(accumulate, 2) if self._estimator.data.train.pipeline.length else accumulate

    def examine(self, passes: int, most: int) -> Coupling:
        """Test at `most` so many of a rank's `passes`, on a batch that follows from the step. It leaves no trace."""
        rehearsal = probe = None
        untested = ""
        try:
            if groups := self._groups(passes)[:most]:
                rehearsal = Rehearsal(self._estimator, self._autocast)
                probe = Probe(rehearsal, groups, self._collated, self._shared)
                probe.examine(self._samples.is_divisible)
        except Exception as error:
            log.model.debug("The rehearsal of dividing a batch failed.", exc_info=True)
            untested = cause_of(error)
        found = probe.found if probe else Coupling()
        found = found._replace(untested=untested or found.untested, gathers=bool(rehearsal and rehearsal.gathers))
        found = self._of_all_ranks(found)
        log.model.debug("%s", found)
        return found

    def _of_all_ranks(self, found: Coupling) -> Coupling:
        """A rank that has failed alone meets the others in the middle of their test, which ends theirs too."""
        by_rank, first_cause = self._cluster.exchange(found), ""
        while not all(isinstance(one, Coupling) for one in by_rank):
            by_rank, first_cause = self._cluster.exchange(found), found.untested
        merged = Coupling(*map(max, zip(*by_rank, strict=True)))
        if merged.untested:
            return merged._replace(untested=max(self._cluster.exchange(first_cause)) or merged.untested)
        return merged

    @cached_property
    def _samples(self) -> Samples:
        return Samples(self._estimator.data.train)

    def _groups(self, passes: int) -> list[Rows]:
        """The samples of each of this rank's passes. Where a pass has but one, two passes make a group."""
        rank, ranks = self._cluster.rank, self._cluster.size
        rows = self._shared(self._samples.read(self._estimator.progress.step.bit_length()))
        if not (self._samples.is_divisible and len(rows)):
            return [rows] if len(rows) else []
        groups = np.array_split(rows, min(ranks * passes, math.ceil(len(rows) / 2)))
        return groups[0 if self._sharded else rank :: ranks]

    def _collated(self, rows: Rows, seed: int) -> Any:
        inputs = None
        if self._cluster.is_chief or not self._sharded:
            with FixedDraws():
                inputs = self._samples.collated(rows, seed)
        if self._sharded:
            return nests.to_device(self._shared(nests.to_device(inputs, seeding.CPU)), self._estimator.device)
        return inputs

    def _shared(self, value: Any) -> Any:
        if not self._sharded:
            return value
        values = self._cluster.exchange(value)
        if any(isinstance(one, Coupling) for one in values):
            raise CannotRehearse("another rank's rehearsal has failed")
        return values[0]
