"""Finding out whether a batch may be divided: whether the loss of the whole is the mean of its parts' losses."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple

import torch

from dtrain.data.order import Rows
from dtrain.errors import some_of
from dtrain.estimator import step_names
from dtrain.probes import counters
from dtrain.probes.dispatch import CannotRehearse
from dtrain.probes.rehearsal import Outcome, Pass, Rehearsal

DRAWS = 5  # of a loss that is random

FIX = (
    "If it is a mean over tokens or with class weights, return dt.Step(loss, count). If padding reaches it, mask that."
    " If it compares samples, take them through dt.gather and keep accumulate at 1. To train on the parts' losses all"
    " the same, set allow_coupling."
)


class Coupling(NamedTuple):
    """What a test has found."""

    coupled: str = ""  # if the loss of a sample depends on the others: the evidence
    carried: str = ""  # if a pass depends on the one before: the attribute that it depends on
    pooled: str = ""  # such an attribute that is made from all the samples together
    gathers: bool = False  # whether the step calls `dt.gather`
    random: bool = False  # whether it has draws that cannot be held still, and that may hide a small difference
    untested: str = ""  # if the test could not be finished: the cause

    def refusal(self, ranks: int, passes: int) -> str:
        """Why steps cannot be divided so, if they cannot."""
        if self.gathers and passes > 1:
            return "A loss that uses dt.gather needs all its samples in one pass. Keep accumulate at 1, without length."
        if self.gathers:
            return ""
        if self.carried and passes > 1:
            return (
                f"Each call of step depends on the one before, through {self.pooled or self.carried}, so accumulate"
                " would change the result. Keep accumulate at 1, or count steps by self.progress.step."
            )
        if self.pooled and ranks > 1:
            return (
                f"The step updates {self.pooled} from its samples, so each rank would keep another. Update it from"
                " dt.gather's samples, or set allow_coupling to let the ranks differ."
            )
        if self.coupled and ranks * passes > 1:
            return f"{self.coupled}, so dividing the batch over ranks or by accumulate would change it. {FIX}"
        return ""


class Tolerance(NamedTuple):
    """The relative differences that rounding may make."""

    loss: float
    gradient: float


FIRST = Tolerance(1e-3, 3e-3)
LATER = Tolerance(1e-3, 3e-2)  # a trained model's gradient is what is left of terms that nearly cancel
UNDER_AUTOCAST = Tolerance(1e-2, 5e-2)
HALF_WEIGHTS = Tolerance(3e-2, math.inf)


class Probe:
    """Compares some `groups` of samples, each as large as a real pass, with their parts. `found` grows as it goes.

    `collated(rows, seed)` makes a pass. `shared` gives all ranks that rehearse together one value to decide by.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        groups: Sequence[Rows],
        collated: Callable[[Rows, int], Any],
        shared: Callable[[Any], Any],
    ) -> None:
        self._rehearsal, self._groups, self._collated, self._shared = rehearsal, groups, collated, shared
        self._estimator = rehearsal.estimator
        self._stateful = False
        self.found = Coupling()

    def examine(self, divisible: bool) -> None:
        whole = self._run(self._groups[:1])
        self._stateful = self._shared(bool(self._rehearsal.changed))
        if self._shared(self._rehearsal.gathers):
            return
        if not whole.means.isfinite().all():
            raise CannotRehearse("the loss of its rehearsal is not finite. Later batches are still tried")
        if self._stateful:
            self._examine_state(divisible)
        if not divisible:
            raise CannotRehearse("the data makes its own batches. Give dtrain the samples, and a collate function")
        if self._groups[1:]:
            whole = whole.plus(self._run(self._groups[1:]))
        evidence = self._difference(whole)
        if evidence and self._is_autocast():
            # 16 bits round differently with the size of a pass. If full precision fails, the evidence stands.
            self.found = self.found._replace(coupled=evidence)
            self._rehearsal.autocast = nullcontext
            evidence = self._difference(self._run(self._groups))
        self.found = self.found._replace(coupled=evidence)

    # Whether a sample's loss depends on the others.

    def _difference(self, whole: Outcome) -> str:
        """The evidence, if the parts give another loss or gradient."""
        pieces, tolerance = [piece for group in self._groups for piece in _parts(group)], self._tolerance()
        if len(pieces) == len(self._groups):
            return ""
        parts = self._run(pieces)
        if _agree(whole, parts, tolerance):
            return ""
        again = self._run(self._groups, seed=1)
        if _agree(whole, again, FIRST._replace(gradient=tolerance.gradient)):
            evidence, gap = self._described(whole.means, parts.means), _gap(whole, parts)
            return f"{evidence}, with a gradient that is {gap:.1%} off" if gap > tolerance.gradient else evidence
        self.found = self.found._replace(random=True)
        wholes, divided = [whole.means, again.means], [parts.means, self._run(pieces, 1, backward=False).means]
        while _differ_beyond_chance(torch.stack(wholes), torch.stack(divided), tolerance):
            if (seed := len(wholes)) == DRAWS:
                return self._described(torch.stack(wholes).mean(0), torch.stack(divided).mean(0))
            wholes.append(self._run(self._groups, seed, backward=False).means)
            divided.append(self._run(pieces, seed, backward=False).means)
        return ""

    def _described(self, whole: torch.Tensor, parts: torch.Tensor) -> str:
        worst = int((whole - parts).abs().nan_to_num(math.inf).argmax())
        loss = f"{step_names(self._estimator)[worst]} loss".strip()
        return (
            f"The {loss} of {len(self._groups[0])} samples is {whole[worst]:.4g}, and of their parts {parts[worst]:.4g}"
        )

    def _tolerance(self) -> Tolerance:
        if any(weight.element_size() < 4 for weight in self._estimator.named_parameters().values()):
            return HALF_WEIGHTS
        if self._is_autocast():
            return UNDER_AUTOCAST
        return LATER if self._estimator.progress.step else FIRST

    def _is_autocast(self) -> bool:
        with self._rehearsal.autocast():
            return torch.is_autocast_enabled(self._estimator.device.type)

    # Whether a call depends on the one before.

    def _examine_state(self, divisible: bool) -> None:
        after_whole, group = self._rehearsal.changed, self._groups[0]
        if carried := self._shared(self._carried(group)):
            self.found = self.found._replace(carried=carried)
            if divisible and len(group) > 1:
                self._run(_parts(group)[:1], backward=False)
                self.found = self.found._replace(pooled=self._shared(_pooled(after_whole, self._rehearsal.changed)))
        elif divisible and len(step_names(self._estimator)) > 1:
            # One optimizer's call may leave something for the next one's, which would get only the last pass's.
            together, apart = self._trial(_parts(group), 0, False), self._run(_parts(group), backward=False)
            if not _agree(together, apart, self._tolerance()):
                self.found = self.found._replace(carried=some_of(after_whole))

    def _carried(self, group: Rows) -> str:
        """What changes, if a later call on the same samples gives another loss. The first may only set things up."""
        rehearsal, progress, position = self._rehearsal, self._estimator.progress, self._estimator.progress.position
        passes = [self._pass(group, 0) for _ in range(5)]

        def loss() -> list[float]:
            with rehearsal.held_still():
                outcome = rehearsal.step([passes.pop()], backward=False)
            progress.position += 1  # a step may let go of its state where an epoch begins
            return list(self._shared(outcome.means.tolist()))

        try:
            with rehearsal.trial():
                loss()
                second, numbers = loss(), counters.changed_numbers(rehearsal.state)
                differs = loss() != second or self._differs_much_later(numbers, lambda: loss() != second)
        finally:
            progress.position = position
        return some_of(rehearsal.changed) if differs else ""

    def _differs_much_later(self, before: dict[Any, counters.Number], differs: Callable[[], bool]) -> bool:
        """Two calls are tried, since a step may read its counter before it adds to it, or after."""
        state = self._rehearsal.state
        try:
            return self._shared(counters.wind_forward(before, counters.changed_numbers(state))) and (
                differs() or differs()
            )
        except (LookupError, OverflowError) as error:
            cause = f"step keeps a count, and raised {error!r:.100} at a high one. Count by self.progress.step."
            self.found = self.found._replace(untested=cause)
            return False

    # Running the step.

    def _run(self, pieces: Sequence[Rows], seed: int = 0, backward: bool = True) -> Outcome:
        """Each piece starts from the same state, as it would on a rank of its own."""
        lots = [[piece] for piece in pieces] if self._stateful else [pieces]
        return reduce(Outcome.plus, (self._trial(lot, seed, backward) for lot in lots))

    def _trial(self, pieces: Sequence[Rows], seed: int, backward: bool) -> Outcome:
        passes = [self._pass(piece, seed) for piece in pieces]
        with self._rehearsal.trial(), self._rehearsal.held_still():
            outcome = self._rehearsal.step(passes, seed, backward)
        shared: Outcome = self._shared(outcome)
        return shared

    def _pass(self, rows: Rows, seed: int) -> Pass:
        return self._collated(rows, seed), len(rows)


def _parts(rows: Rows) -> list[Rows]:
    """Uneven ones, since halves often have the same mix of classes or lengths. Where it can, none has one sample."""
    cut = len(rows) // 4 + 1
    return [part for part in (rows[:cut], rows[cut:]) if len(part)]


def _pooled(whole: dict[str, list[torch.Tensor]], part: dict[str, list[torch.Tensor]]) -> str:
    """A state that is made from all the samples, as a queue or a codebook is, and not one for each of them."""
    for name, ours in part.items():
        theirs = whole.get(name, [])
        if [tensor.shape for tensor in ours] == [tensor.shape for tensor in theirs]:
            pairs = ((a, b) for a, b in zip(ours, theirs, strict=True) if a.ndim and a.is_floating_point())
            if not all(a.equal(b) for a, b in pairs):
                return name
    return ""


def _gap(one: Outcome, other: Outcome) -> float:
    """Between the gradients, relative to the first."""
    keys = one.gradients.keys() | other.gradients.keys()
    apart = math.hypot(*(float((one.mean_gradient(key) - other.mean_gradient(key)).norm()) for key in keys))
    return apart / (math.hypot(*(float(one.mean_gradient(key).norm()) for key in keys)) + 1e-4)


def _agree(one: Outcome, other: Outcome, tolerance: Tolerance) -> bool:
    return other.means.allclose(one.means, tolerance.loss, 1e-6) and not _gap(one, other) > tolerance.gradient


def _differ_beyond_chance(wholes: torch.Tensor, parts: torch.Tensor, tolerance: Tolerance) -> bool:
    """Each has a row of losses for each seed."""
    noise = 6 * torch.maximum(wholes.std(0), parts.std(0)) + tolerance.loss * wholes.mean(0).abs() + 1e-6
    return bool(((wholes.mean(0) - parts.mean(0)).abs() > noise).any())
