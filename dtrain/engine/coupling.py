"""Finding out whether a batch may be divided: whether the loss of the whole is the mean of its parts' losses."""

from contextlib import suppress
from itertools import pairwise
from statistics import mean, stdev
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain import log, nests, optim, seeding
from dtrain.cluster import gathering, shards
from dtrain.cluster.local import Cluster
from dtrain.engine.derandomizing import derandomized
from dtrain.engine.preserving import preserved
from dtrain.engine.user_state import UserState
from dtrain.estimator import Estimator, call_step, named_buffers, step_names
from dtrain.metrics.meter import Step

SAMPLES = 16
DRAWS = 5  # of a loss that is random
TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 3e-3
KEPT = 4096  # numbers of each parameter's gradient


class Coupling(NamedTuple):
    coupled: str = ""  # if the loss of a sample depends on the others: the evidence
    carried: str = ""  # if a pass depends on the one before: the attribute that it depends on
    gathers: bool = False  # whether the step calls `dt.gather`
    pooled: bool = False  # whether what is carried is made from all the samples together

    def refusal(self, ranks: int, passes: int) -> str:
        """Why steps cannot be divided so, if they cannot."""
        if self.carried and passes > 1:
            return (
                f"Each call of step depends on the one before, through {self.carried}, so accumulate would change the"
                " result. Keep accumulate at 1, or count steps by self.progress.step."
            )
        if self.pooled and ranks > 1 and not self.gathers:
            return (
                f"The step updates {self.carried} from its samples, so each rank would keep another. Update it from"
                " dt.gather's samples, or set allow_coupling to let the ranks differ."
            )
        if self.gathers and passes > 1:
            return "A loss that uses dt.gather needs all its samples in one pass. Keep accumulate at 1, without length."
        if self.coupled and not self.gathers and ranks * passes > 1:
            return f"{self.coupled}, so dividing the batch over ranks or by accumulate would change it. {FIX}"
        return ""


FIX = (
    "If it is a mean over tokens, return dt.Step(loss, count). If it compares samples, take them through dt.gather and"
    " keep accumulate at 1. To train on the parts' losses all the same, set allow_coupling."
)


def examine(estimator: Estimator, together: Cluster | None = None) -> Coupling:
    """Try the step on a few samples and on two parts of them. It leaves no trace.

    This rank does so alone, or all ranks of a cluster `together`, on the chief's samples.
    """
    attributes, found = UserState(estimator), Coupling()
    with gathering.over(Cluster()) as gather, suppress(Exception):  # a real step will raise it again
        with preserved(estimator):
            batch = _undivided(estimator)
        if together:
            batch = nests.to_device(together.broadcast(nests.to_device(batch, seeding.CPU)), estimator.device)
        found = max(_Probe(estimator, attributes, batch, name).examine() for name in step_names(estimator))
    attributes.reset()
    log.model.debug("%s", found)
    return found._replace(gathers=gather.used)


def _undivided(estimator: Estimator) -> Any:
    passes = estimator.data.placement.accumulate
    estimator.data.set_accumulate(1)
    try:
        return estimator.data.train.peek()
    finally:
        estimator.data.set_accumulate(passes)


class _Outcome(NamedTuple):
    loss: float
    gradient: Tensor  # some of its numbers
    state: dict[str, Any]  # the attributes and buffers that the step has changed


class _Probe:
    def __init__(self, estimator: Estimator, attributes: UserState, batch: Any, name: str) -> None:
        self._estimator, self._attributes, self._batch, self._name = estimator, attributes, batch, name
        self._total = nests.count_samples(batch)
        # An optimizer with hooks in the layers, as Opacus has, would keep what a backward pass leaves.
        hooked = optim.has_own_zero_grad(optim.flat(estimator.optimizer).values())
        params = estimator.named_parameters().values()
        hooked |= any(map(shards.is_sharded, params))  # and so would FSDP
        self._params = [param for param in params if param.requires_grad and not hooked]

    def examine(self) -> Coupling:
        size = min(self._total, SAMPLES) if _can_be_cut(self._batch, self._total) else self._total
        try:
            whole = self._run(size)
        except Exception:  # it may need the batch as it comes, as a carried state does
            whole = self._run(size := self._total)
        cut = max(2, size // 4 + 1)  # uneven, since halves often have the same mix of classes or lengths
        divisible = size >= 4 and _can_be_cut(self._batch, self._total)
        if whole.state and self._depends_on_last_call(size):
            pooled = self._pooled(whole, cut) if divisible else ""
            return Coupling(carried=pooled or next(iter(whole.state)), pooled=bool(pooled))
        if not divisible:
            return Coupling()
        parts = self._run(cut, size)
        # numpy and Python still draw, so their part is told by the spread over seeds.
        if not _agree(whole, self._run(size, seed=1)):
            return self._by_chance(cut, size)
        if not _agree(whole, parts):
            gap = _gap(whole.gradient, parts.gradient)
            losses = f"The loss of {size} samples is {whole.loss:.4g}, and of their parts {parts.loss:.4g}"
            return Coupling(losses + f", with a gradient that is {gap:.1%} off" * (gap > GRADIENT_TOLERANCE))
        return Coupling()

    def _depends_on_last_call(self, size: int) -> bool:
        """The first call may only set things up."""
        return self._run(size, before=1).loss != self._run(size, before=2).loss

    def _pooled(self, whole: _Outcome, cut: int) -> str:
        """A state that is made from all the samples, as a queue or a codebook is, and not one for each of them."""
        with suppress(Exception):  # it needs the batch as it comes
            for name, value in self._run(cut).state.items():
                ours, theirs = nests.tensors(value), nests.tensors(whole.state.get(name))
                alike = [tensor.shape for tensor in ours] == [tensor.shape for tensor in theirs]
                if alike and any(
                    a.ndim and a.is_floating_point() and not a.equal(b) for a, b in zip(ours, theirs, strict=True)
                ):
                    return name
        return ""

    def _by_chance(self, cut: int, size: int) -> Coupling:
        wholes, parts = ([self._run(*ends, seed=seed).loss for seed in range(DRAWS)] for ends in ([size], [cut, size]))
        whole, part, noise = mean(wholes), mean(parts), 6 * max(stdev(wholes), stdev(parts))
        coupled = abs(whole - part) > noise + TOLERANCE * abs(whole) + 1e-6
        return Coupling(f"The loss of {size} samples is {whole:.4g}, and of their parts {part:.4g}" * coupled)

    def _run(self, *ends: int, seed: int = 0, before: int = 0) -> _Outcome:
        """The mean over the pieces of the batch that end at these rows, after so many calls `before`."""
        estimator, sums, counts, gradient = self._estimator, 0.0, 0.0, torch.zeros(())
        for start, end in pairwise([0, *ends]):
            self._attributes.reset()
            first = {name: buffer.clone() for name, buffer in named_buffers(estimator).items()}
            rows = self._batch if end - start == self._total else _rows(self._batch, start, end)
            with derandomized(estimator):
                step = [self._call(rows, seed, calls) for calls in range(before + 1)][-1]
                if step and step.loss is not None and (count := float(step.counted(end - start))):
                    sums, counts = sums + float(step.loss.detach()) * count, counts + count
                    gradient = gradient + self._gradient(step.loss) * count if not before else gradient
                now = named_buffers(estimator)
                state = {name: b.clone() for name, b in now.items() if name not in first or not b.equal(first[name])}
            state |= {place: _kept(value) for place, value in self._attributes.changed().items()}
        return _Outcome(sums / (counts or 1), gradient / (counts or 1), state)

    def _call(self, rows: Any, seed: int, calls: int) -> Step | None:
        seeding.seed(seed, self._estimator.device)
        self._estimator.progress.position += calls  # a step may let go of its state where an epoch begins
        try:
            with self._attributes.generators_seeded(seed):
                return call_step(self._estimator, rows, self._name)
        finally:
            self._estimator.progress.position -= calls

    def _gradient(self, loss: Tensor) -> Tensor:
        with suppress(RuntimeError, ValueError):  # the losses alone are compared then
            grads = torch.autograd.grad(loss, self._params, allow_unused=True, materialize_grads=True)
            flat = (grad.to_dense().flatten() for grad in grads)
            weights = self._estimator.named_parameters().values()  # frozen ones round the gradient too
            coarse = any(weight.element_size() < 4 for weight in weights)
            return torch.cat([grad[:: len(grad) // KEPT | 1].cpu().double() for grad in flat]) * (not coarse)
        return torch.zeros(())


def _kept(value: Any) -> Any:
    return [tensor.detach().clone() for tensor in nests.tensors(value)]


def _gap(one: Tensor, other: Tensor) -> float:
    return float((one - other).norm() / (one.norm() + 1e-4))


def _agree(one: _Outcome, other: _Outcome) -> bool:
    losses = abs(one.loss - other.loss) <= TOLERANCE * abs(one.loss) + 1e-6
    return losses and not _gap(one.gradient, other.gradient) > GRADIENT_TOLERANCE


def _can_be_cut(batch: Any, total: int) -> bool:
    """Only if it is plain that each part has a row for each sample: a sequence may have time as its first dimension."""
    leaves = [leaf for leaf in nests.leaves(batch) if not isinstance(leaf, str)]
    rows = all(isinstance(leaf, Tensor) and leaf.shape[:1] == (total,) for leaf in leaves)
    return rows and any(leaf.shape[1:2] != (total,) for leaf in leaves)


def _rows(batch: Any, start: int, end: int) -> Any:
    if isinstance(batch, Tensor):
        return batch[start:end].clone()
    if isinstance(batch, list | tuple) and all(isinstance(item, str) for item in batch):
        return batch[start:end]
    return nests.map_children(lambda child: _rows(child, start, end), batch)
