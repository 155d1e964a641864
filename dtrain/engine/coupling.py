"""Finding out whether a batch may be divided: whether the loss of the whole is the mean of its parts' losses."""

import statistics
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from dtrain import log, nests, seeding
from dtrain.cluster import gathering
from dtrain.cluster.local import Cluster
from dtrain.engine.attributes import Attributes
from dtrain.engine.modes import trial
from dtrain.engine.values import Values, is_generator
from dtrain.estimator import Estimator, call_step, step_names

SAMPLES = 16
DRAWS = 5  # of a loss that is random
TOLERANCE = 1e-3


class Coupling(NamedTuple):
    coupled: str = ""  # if the loss of a sample depends on the others: the evidence
    carried: str = ""  # if a pass depends on the one before: the attribute that it depends on
    gathers: bool = False  # whether the step calls `dt.gather`
    random: bool = False

    def refusal(self, ranks: int, passes: int) -> str:
        """Why steps cannot be divided so, if they cannot."""
        if self.carried and passes > 1:
            return (
                f"Each call of step depends on the one before, through {self.carried}, so accumulate would change the"
                " result. Keep accumulate at 1, or count steps by self.progress.step."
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


def examine(estimator: Estimator) -> Coupling:
    """Run the step on a few samples and on each half of them, in eval mode and on this rank. It leaves no trace."""
    attributes, found = Attributes(estimator, []), Coupling()
    with trial(estimator), gathering.over(Cluster()) as gather, suppress(Exception):  # a real step will raise it again
        for module in estimator.modules().values():
            module.eval()
        batch = _undivided(estimator)
        for name in step_names(estimator):
            found = max(found, _examine(estimator, attributes, batch, name))
    attributes.load_state_dict({})
    log.model.debug("%s", found)
    return found._replace(gathers=gather.used)


def _undivided(estimator: Estimator) -> Any:
    passes = estimator.data.placement.accumulate
    estimator.data.set_accumulate(1)
    try:
        return estimator.data.train.peek()
    finally:
        estimator.data.set_accumulate(passes)


def _examine(estimator: Estimator, attributes: Attributes, batch: Any, name: str) -> Coupling:
    total, own_draws = nests.count_samples(batch), False

    def loss(*pieces: tuple[int, int], anew: bool = True) -> float:
        sums = counts = 0.0
        for start, end in pieces:
            if anew and not own_draws:
                attributes.load_state_dict({})
            step = call_step(estimator, batch if end - start == total else _rows(batch, start, end, total), name)
            if step and step.loss is not None and (count := float(step.counted(end - start))):
                sums, counts = sums + float(step.loss.detach()) * count, counts + count
        return sums / counts if counts else 0.0

    size = min(total, SAMPLES) if _can_be_cut(batch, total) else total
    streams = Values(set()).mark(seeding.get_state(estimator.device))
    try:
        first = loss((0, size))
    except Exception:  # it may need the batch as it comes, as a carried state does
        first = loss((0, size := total))
    changed = attributes.changed()
    generators = {place for place, value in changed.items() if is_generator(value)}
    random = bool(generators) or streams != Values(set()).mark(seeding.get_state(estimator.device))
    if changed.keys() - generators and not random:
        estimator.progress.position += 1  # a step may let go of its state where an epoch begins
        try:
            if loss((0, size), anew=False) != loss((0, size), anew=False):
                return Coupling(carried=".".join(next(iter(changed))))
        finally:
            estimator.progress.position -= 1
    own_draws = bool(generators)
    if size < 4 or not _can_be_cut(batch, total):
        return Coupling(random=random)
    wholes = [first, *(loss((0, size)) for _ in range((DRAWS - 1) * random))]
    halves = [loss((0, size // 2), (size // 2, size)) for _ in wholes]
    noise = 6 * max(map(statistics.stdev, (wholes, halves))) if random else 0
    whole, half = statistics.mean(wholes), statistics.mean(halves)
    coupled = abs(whole - half) > noise + TOLERANCE * abs(whole) + 1e-6
    return Coupling(
        f"The loss of {size} samples is {whole:.4g}, and of their halves {half:.4g}" * coupled, random=random
    )


def _can_be_cut(batch: Any, total: int) -> bool:
    """Only if it is plain that each part has a row for each sample: a sequence may have time as its first dimension."""
    leaves = nests.leaves(batch)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    rows = len(tensors) == len(leaves) and all(tensor.shape[:1] == (total,) for tensor in tensors)
    return rows and any(tensor.shape[1:2] != (total,) for tensor in tensors)


def _rows(batch: Any, start: int, end: int, total: int) -> Any:
    return nests.map_tensors(lambda tensor: tensor[start:end].clone(), batch)
