"""Tests whether a batch may be divided, that is, whether its loss is the mean of its parts' losses."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple

import torch

from dtrain.data.order import Indices
from dtrain.errors import join_names
from dtrain.probes import counters
from dtrain.probes.dispatch import CannotRehearse
from dtrain.probes.rehearsal import Outcome, Pass, Rehearsal

MAX_SEEDS = 5  # with which a random loss is computed before a difference counts
NOISE_DEVIATIONS = 6  # standard deviations by which random losses may differ by chance

COUPLING_ADVICE = (
    "If it is a mean over tokens or with class weights, return dt.Step(loss, count). If padding reaches it, mask that."
    " If it compares samples, take them through dt.gather. To train on the parts' losses all"
    " the same, set allow_coupling."
)
GATHER_ADVICE = (
    "Gather all that the loss compares, labels too, and compute it over all the gathered rows. A pass does not know"
    " where its own rows lie among them."
)


class Coupling(NamedTuple):
    """The result of a test: the ways in which a batch's samples or passes depend on each other."""

    coupled: str = ""  # if the loss of a sample depends on the others: the evidence
    carried: str = ""  # if a pass depends on the one before: the attribute that it depends on
    pooled: str = ""  # such an attribute that is made from all the samples together
    gathers: bool = False  # whether the step calls `dt.gather`
    random: bool = False  # whether it has random draws that cannot be fixed, and that may hide a small difference
    untested: str = ""  # if the test could not be finished: the cause
    stateful: bool = False  # whether a call changes the user's objects

    def refusal(self, ranks: int, passes: int) -> str:
        """Return why a batch cannot be divided over so many ranks and passes, or "" if it can."""
        if self.gathers and passes == 1:
            return ""
        if self.carried and passes > 1:
            return (
                f"Each call of step depends on the one before, through {self.pooled or self.carried}, so accumulate"
                " would change the result. Keep accumulate at 1, or count steps by self.progress.step."
            )
        if self.gathers and self.coupled:
            return f"{self.coupled}, so accumulate would change it. {GATHER_ADVICE}"
        if self.pooled and ranks > 1:
            return (
                f"The step updates {self.pooled} from its samples, so each rank would keep another. Update it from"
                " dt.gather's samples, or set allow_coupling to let the ranks differ."
            )
        if self.coupled and ranks * passes > 1:
            return (
                f"{self.coupled}, so dividing the batch over ranks or by accumulate would change it. {COUPLING_ADVICE}"
            )
        return ""


class Tolerance(NamedTuple):
    """The relative differences that rounding may make."""

    loss: float
    gradient: float


AT_START = Tolerance(1e-3, 3e-3)
AFTER_TRAINING = Tolerance(1e-3, 3e-2)  # a trained model's gradient is what is left of terms that nearly cancel
UNDER_AUTOCAST = Tolerance(1e-2, 5e-2)
HALF_WEIGHTS = Tolerance(3e-2, math.inf)


class CouplingProbe:
    """Compares some `groups` of samples, each as large as a real pass, with their parts.

    `result` is updated as the test goes, so it is of use even if the test raises. `collate` makes a pass's inputs from
    rows and a seed. `broadcast` gives all ranks that rehearse together the same value to decide by.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        groups: Sequence[Indices],
        collate: Callable[[Indices, int], Any],
        broadcast: Callable[[Any], Any],
    ) -> None:
        self._rehearsal = rehearsal
        self._groups = groups
        self._collate = collate
        self._broadcast = broadcast
        self._estimator = rehearsal.estimator
        self._stateful = False  # whether a call of `step` changes the user's objects
        self.result = Coupling()

    def run(self, divisible: bool) -> None:
        """Run the test. `divisible` says whether the data's batches can be split. Raises CannotRehearse."""
        whole = self._run_pieces(self._groups[:1])
        self._stateful = self._broadcast(bool(self._rehearsal.changed))
        self.result = self.result._replace(stateful=self._stateful)
        if self._broadcast(self._rehearsal.gathers):
            self._rehearsal.gathers = True
            if self._rehearsal.has_backward and divisible:  # or else such a step is never run in several passes
                self._test_gathering(whole)
            return
        if not whole.means.isfinite().all():
            raise CannotRehearse("the loss of its rehearsal is not finite. Later batches are still tried")
        if self._stateful:
            self._test_state(divisible)
        if not divisible:
            raise CannotRehearse("the data makes its own batches. Give dtrain the samples, and a collate function")
        if self._groups[1:]:
            whole = whole.plus(self._run_pieces(self._groups[1:]))
        evidence = self._find_difference(whole)
        if evidence and self._is_autocast():
            # 16 bits round differently with the size of a pass. If full precision fails, the evidence stands.
            self.result = self.result._replace(coupled=evidence)
            self._rehearsal.autocast = nullcontext
            evidence = self._find_difference(self._run_pieces(self._groups))
        self.result = self.result._replace(coupled=evidence)

    def _test_gathering(self, whole: Outcome) -> None:
        """Test whether passes that gather each other's rows give the loss of the first group, which is `whole`."""
        pieces = _split_unevenly(self._groups[0])
        if self._stateful:
            self.result = self.result._replace(carried=self._find_carried_state(self._groups[0]))
        parts = self._run_trial(pieces, seed=0, backward=False)
        if parts.means.allclose(whole.means, self._tolerance().loss, 1e-6):
            return
        reseeded = self._run_trial(self._groups[:1], seed=1, backward=False)
        if reseeded.means.allclose(whole.means, AT_START.loss, 1e-6):
            self.result = self.result._replace(coupled=self._describe_losses(whole.means, parts.means))
        else:
            self.result = self.result._replace(untested="its loss is random, and it uses dt.gather.")

    # Whether a sample's loss depends on the others.

    def _find_difference(self, whole: Outcome) -> str:
        """Return the evidence that the parts give another loss or gradient than the whole groups, or ""."""
        pieces = [piece for group in self._groups for piece in _split_unevenly(group)]
        tolerance = self._tolerance()
        if len(pieces) == len(self._groups):
            return ""
        parts = self._run_pieces(pieces)
        if _agree(whole, parts, tolerance):
            return ""
        reseeded = self._run_pieces(self._groups, seed=1)
        if _agree(whole, reseeded, AT_START._replace(gradient=tolerance.gradient)):
            evidence = self._describe_losses(whole.means, parts.means)
            gap = _gradient_difference(whole, parts)
            return f"{evidence}, with a gradient that is {gap:.1%} off" if gap > tolerance.gradient else evidence
        self.result = self.result._replace(random=True)
        return self._find_random_difference(pieces, [whole.means, reseeded.means], parts.means, tolerance)

    def _find_random_difference(
        self, pieces: Sequence[Indices], wholes: list[torch.Tensor], parts: torch.Tensor, tolerance: Tolerance
    ) -> str:
        """Compare a random loss with more and more seeds, and return the evidence if the difference stays, or "".

        `wholes` has the whole groups' losses with seeds 0 and 1, and `parts` the pieces' losses with seed 0.
        """
        divided = [parts, self._run_pieces(pieces, seed=1, backward=False).means]
        while _differ_beyond_chance(torch.stack(wholes), torch.stack(divided), tolerance):
            seed = len(wholes)
            if seed == MAX_SEEDS:
                return self._describe_losses(torch.stack(wholes).mean(0), torch.stack(divided).mean(0))
            wholes.append(self._run_pieces(self._groups, seed, backward=False).means)
            divided.append(self._run_pieces(pieces, seed, backward=False).means)
        return ""

    def _describe_losses(self, whole: torch.Tensor, parts: torch.Tensor) -> str:
        worst = int((whole - parts).abs().nan_to_num(math.inf).argmax())
        loss = f"{self._rehearsal.objectives[worst].optimizer} loss".strip()
        return (
            f"The {loss} of {len(self._groups[0])} samples is {whole[worst]:.4g}, and of their parts {parts[worst]:.4g}"
        )

    def _tolerance(self) -> Tolerance:
        if any(weight.element_size() < 4 for weight in self._estimator.named_parameters().values()):
            return HALF_WEIGHTS
        if self._is_autocast():
            return UNDER_AUTOCAST
        return AFTER_TRAINING if self._estimator.progress.step else AT_START

    def _is_autocast(self) -> bool:
        with self._rehearsal.autocast():
            return torch.is_autocast_enabled(self._estimator.device.type)

    # Whether a call depends on the one before.

    def _test_state(self, divisible: bool) -> None:
        """Test whether a call of `step` depends on the state that an earlier call has left."""
        after_whole = self._rehearsal.changed
        group = self._groups[0]
        if carried := self._broadcast(self._find_carried_state(group)):
            self.result = self.result._replace(carried=carried)
            if divisible and len(group) > 1:
                self._run_pieces(_split_unevenly(group)[:1], backward=False)
                self.result = self.result._replace(
                    pooled=self._broadcast(_find_pooled_state(after_whole, self._rehearsal.changed))
                )
        elif divisible and self._later_call_reads_last_pass(_split_unevenly(group)):
            self.result = self.result._replace(carried=join_names(after_whole))

    def _later_call_reads_last_pass(self, pieces: Sequence[Indices]) -> bool:
        """Whether one objective leaves something for the next one, which would get only the last pass's."""
        if len(self._rehearsal.objectives) == 1:
            return False
        separately = self._run_pieces(pieces, backward=False)
        try:
            together = self._run_trial(pieces, seed=0, backward=False)
        except (RuntimeError, IndexError):  # each piece has run alone, so it has met values of the other's size
            return True
        return not _agree(together, separately, self._tolerance())

    def _find_carried_state(self, group: Indices) -> str:
        """Return the names of what changes, if a later call on the same samples gives another loss, or else "".

        The first call is not compared, since it may only set things up.
        """
        rehearsal = self._rehearsal
        progress = self._estimator.progress
        position = progress.position
        passes = [self._make_pass(group, 0) for _ in range(5)]  # three calls here, and two with the counters advanced

        def loss() -> list[float]:
            with rehearsal.batch_independent():
                outcome = rehearsal.step([passes.pop()], backward=False)
            progress.position += 1  # a step may reset its state where an epoch begins
            return list(self._broadcast(outcome.means.tolist()))

        try:
            with rehearsal.trial():
                loss()
                second = loss()
                numbers = counters.changed_numbers(rehearsal.state)
                differs = loss() != second or self._differs_much_later(numbers, lambda: loss() != second)
        finally:
            progress.position = position
        return join_names(rehearsal.changed) if differs else ""

    def _differs_much_later(self, before: dict[Any, counters.Number], differs: Callable[[], bool]) -> bool:
        """Whether the loss differs once the step's counters have been advanced far ahead.

        Two calls are tried, since a step may read its counter before it increments it, or after.
        """
        state = self._rehearsal.state
        try:
            has_counters = self._broadcast(counters.fast_forward(before, counters.changed_numbers(state)))
            return has_counters and (differs() or differs())
        except (LookupError, OverflowError) as error:
            cause = f"step keeps a count, and raised {error!r:.100} at a high one. Count by self.progress.step."
            self.result = self.result._replace(untested=cause)
            return False

    # Running the step.

    def _run_pieces(self, pieces: Sequence[Indices], seed: int = 0, backward: bool = True) -> Outcome:
        """Run each piece as a pass and sum the outcomes. Each starts from the same state, as on a rank of its own."""
        trials = [[piece] for piece in pieces] if self._stateful else [pieces]
        return reduce(Outcome.plus, (self._run_trial(trial_pieces, seed, backward) for trial_pieces in trials))

    def _run_trial(self, pieces: Sequence[Indices], seed: int, backward: bool) -> Outcome:
        passes = [self._make_pass(piece, seed) for piece in pieces]
        with self._rehearsal.trial(), self._rehearsal.batch_independent():
            outcome = self._rehearsal.step(passes, seed, backward)
        common_outcome: Outcome = self._broadcast(outcome)
        return common_outcome

    def _make_pass(self, rows: Indices, seed: int) -> Pass:
        return self._collate(rows, seed), len(rows)


def _split_unevenly(rows: Indices) -> list[Indices]:
    """Split rows in two uneven parts, since halves often have the same mix of classes or lengths.

    If possible, neither part has just one sample.
    """
    cut = len(rows) // 4 + 1
    return [part for part in (rows[:cut], rows[cut:]) if len(part)]


def _find_pooled_state(whole: dict[str, list[torch.Tensor]], part: dict[str, list[torch.Tensor]]) -> str:
    """Return the name of a state that is computed from all samples together, as a queue or a codebook is, or "".

    Such a state has the same shape after a part of the batch as after all of it, but other values.
    """
    for name, after_part in part.items():
        after_whole = whole.get(name, [])
        if [tensor.shape for tensor in after_part] == [tensor.shape for tensor in after_whole]:
            pairs = ((a, b) for a, b in zip(after_part, after_whole, strict=True) if a.ndim and a.is_floating_point())
            if not all(a.equal(b) for a, b in pairs):
                return name
    return ""


def _gradient_difference(reference: Outcome, other: Outcome) -> float:
    """Return the distance between two outcomes' gradients, relative to the norm of the first."""
    keys = reference.gradients.keys() | other.gradients.keys()
    distance = math.hypot(*(float((reference.mean_gradient(key) - other.mean_gradient(key)).norm()) for key in keys))
    return distance / (math.hypot(*(float(reference.mean_gradient(key).norm()) for key in keys)) + 1e-4)


def _agree(reference: Outcome, other: Outcome, tolerance: Tolerance) -> bool:
    return (
        other.means.allclose(reference.means, tolerance.loss, 1e-6)
        and not _gradient_difference(reference, other) > tolerance.gradient
    )


def _differ_beyond_chance(wholes: torch.Tensor, parts: torch.Tensor, tolerance: Tolerance) -> bool:
    """Whether the mean losses differ by more than their noise. Each tensor has a row of losses for each seed."""
    noise = NOISE_DEVIATIONS * torch.maximum(wholes.std(0), parts.std(0)) + tolerance.loss * wholes.mean(0).abs() + 1e-6
    return bool(((wholes.mean(0) - parts.mean(0)).abs() > noise).any())
