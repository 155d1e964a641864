"""Each source's share and loss in the steps of a Mix, from what those steps return anyway."""

from collections.abc import Sequence
from itertools import groupby
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.metrics import criteria
from dtrain.metrics.named import Sums
from dtrain.utils import nests, seeding

MAX_PENDING_ELEMENTS = 1 << 18  # elements of output that may wait to be scored together
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 3e-2
_FIX = "To have it, return dt.Step(loss, sample_losses=...), with each sample's loss in the order of the samples."


class _Unknown(Exception):
    """The sources' losses do not follow from a step. The message says why."""


class _Pass(NamedTuple):
    """A pass whose sources have yet to be scored."""

    sources: np.ndarray  # the number of each sample's source
    output: Tensor
    target: Tensor
    loss: Tensor


class SourceMeter:
    """Sums each source's samples and loss, without reading from the device until it is drained.

    A source's loss is the `criterion` of its rows of the output and target. It is reported only as long as those
    losses add up to the steps' own, and the rows are known to be in the samples' order: `keeps_order` says that of the
    data, and `is_default_step` of the step. A step may also give its `sample_losses`.
    """

    def __init__(
        self,
        names: Sequence[str],
        criterion: Any,
        keeps_order: bool,
        is_default_step: bool,
    ) -> None:
        self._keeps_order = keeps_order
        self._is_default_step = is_default_step
        self._passes: Sequence[tuple[Any, int]] = ()  # of this step
        self._names = names
        self._criterion = criterion
        self._is_known = True
        self._expected: Sequence[np.ndarray] = ()  # the sources of this step's passes
        self._staged: list[Any] = []  # for each pass of this step so far: a _Pass, its sums, or None
        self._drawn: list[np.ndarray] = []
        self._pending: list[_Pass] = []
        self._pending_elements = 0
        self._sums: list[Tensor] = []  # see `_score`

    def begin_step(self, sources: Sequence[np.ndarray], passes: Sequence[tuple[Any, int]] = ()) -> None:
        """Expect a step whose passes have samples of these sources."""
        self._end_step()
        self._passes = passes
        self._expected = sources

    def add(self, step: Any) -> None:
        """Record the `Step` of the next pass. Any further evaluation of the same batch is left out."""
        if len(self._staged) >= len(self._expected):
            return
        try:
            entry = self._entry(step, self._expected[len(self._staged)]) if self._is_known else None
        except _Unknown as why:
            self._give_up(why)
            entry = None
        self._staged.append(entry)

    def _end_step(self) -> None:
        """Count the step. If a pass has returned None, no one knows which, so the losses of this step are left out."""
        if self._staged:
            self._drawn += self._expected
        if len(self._staged) == len(self._expected):
            for entry in self._staged:
                if isinstance(entry, _Pass):
                    self._pending.append(entry)
                    self._pending_elements += entry.output.numel()
                elif entry is not None:
                    self._sums.append(entry)
        self._staged = []
        if self._pending_elements > MAX_PENDING_ELEMENTS:
            self._score_pending()

    def drop_step(self) -> None:
        """Forget the passes of the present step."""
        self._staged = []

    def clear(self) -> None:
        """Forget all steps."""
        self._staged = []
        self._drawn = []
        self._pending = []
        self._pending_elements = 0
        self._sums = []

    def drain(self) -> dict[str, Sums]:
        """Read and reset the sums, each a total and its count, under names such as "web/share" and "web/loss"."""
        self.begin_step(())
        self._score_pending()
        found = {}
        if self._drawn:
            counts = np.bincount(np.concatenate(self._drawn), minlength=len(self._names))
            found = {
                f"{name}/share": np.array([n, counts.sum()], float) for name, n in zip(self._names, counts, strict=True)
            }
        if self._sums and self._is_known:
            sums = torch.stack(self._sums).cpu().double().numpy()
            if (sums[:, -1, 0] > sums[:, -1, 1]).any():
                self._give_up(_Unknown("the step's loss is not the mean of the criterion over its samples"))
            else:
                by_source = zip(self._names, sums[:, :-1].sum(0), strict=True)
                found |= {f"{name}/loss": pair for name, pair in by_source if pair[1] > 0}
        self.clear()
        return found

    def _give_up(self, why: _Unknown) -> None:
        if self._is_known:
            log.std.info("Each source's loss is not reported, since %s. %s", why, _FIX, extra=log.NOTICE)
        self._is_known = False

    def _entry(self, step: Any, sources: np.ndarray) -> _Pass | Tensor:
        if step.sample_losses is not None:
            return self._sum_given(step.sample_losses, sources)
        output = step.output
        target = step.target
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            raise _Unknown("step gives no tensors as its output and target")
        if not output.shape[:1] == target.shape[:1] == sources.shape:
            raise _Unknown("the step's output and target do not have a row for each sample")
        if not self._keeps_order:
            raise _Unknown("a collate function may have reordered the samples")
        if not (self._is_default_step or _is_part_of(self._passes[len(self._staged)][0], _given_target(step))):
            raise _Unknown("the step's target is not the batch's own tensor, so its rows may be in another order")
        if not _is_stateless(self._criterion):
            raise _Unknown("the criterion is neither a loss of torch.nn nor a plain function")
        entry = _Pass(sources, output.detach(), target, step.loss.detach())
        return entry if output.numel() <= MAX_PENDING_ELEMENTS else self._score([entry])

    def _sum_given(self, given: Any, sources: np.ndarray) -> Tensor:
        losses, counts = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if not all(
            isinstance(each, Tensor) and each.shape == sources.shape for each in (losses, counts) if each is not None
        ):
            raise ConfigError(
                f"sample_losses must be a tensor with a loss for each of the {len(sources)} samples. A collate function"
                " must keep them all, in their order."
            )
        losses = losses.detach().float()
        counts = torch.ones_like(losses) if counts is None else counts.detach().float()
        pairs = torch.stack([torch.where(counts > 0, losses * counts, 0), counts], 1)
        index = torch.from_numpy(sources).to(losses.device, non_blocking=True)
        return pairs.new_zeros(len(self._names) + 1, 2).index_add_(0, index, pairs)

    def _score_pending(self) -> None:
        try:
            for _, alike in groupby(self._pending, lambda entry: (entry.output.shape[1:], entry.target.shape[1:])):
                self._sums.append(self._score(list(alike)))
        except _Unknown as why:
            self._give_up(why)
        self._pending = []
        self._pending_elements = 0

    @torch.no_grad()
    def _score(self, passes: list[_Pass]) -> Tensor:
        """Return a row for each source with its summed loss and its count.

        A last row has the gap between their total and that of the passes' own losses, and the gap that rounding allows.
        """
        sources = np.concatenate([entry.sources for entry in passes])
        output, target = (_concatenate([entry[field] for entry in passes]) for field in (1, 2))
        counts = self._count_by_sample(output, target)
        rows = []
        for number in range(len(self._names)):
            own = torch.from_numpy(np.flatnonzero(sources == number)).to(output.device, non_blocking=True)
            count = counts[own].sum()
            loss = self._mean_loss(output[own], target[own]) if len(own) else count
            rows.append(torch.stack([torch.where(count > 0, loss * count, 0), count]))

        sizes = torch.tensor([len(entry.sources) for entry in passes])
        pass_of_sample = torch.repeat_interleave(sizes).to(output.device, non_blocking=True)
        step_losses = torch.stack([entry.loss.reshape(()) for entry in passes]).float()[pass_of_sample]
        terms = torch.where(counts > 0, step_losses * counts, 0)
        gap = (terms.sum() - sum(row[0] for row in rows)).abs()
        tolerance = _HALF_TOLERANCE if output.element_size() < 4 else _TOLERANCE
        return torch.stack([*rows, torch.stack([gap, tolerance * terms.abs().sum() + 1e-6 * counts.sum()])])

    def _count_by_sample(self, output: Tensor, target: Tensor) -> Tensor:
        """How much each sample counts in the criterion's mean: by its labels for a cross-entropy, and otherwise 1."""
        criterion = self._criterion
        if not (isinstance(criterion, criteria.CLASS_LOSSES) and target.dtype == torch.int64):
            return torch.ones(len(output), device=output.device)
        counted = (target != criterion.ignore_index).float()
        if criterion.weight is not None:
            counted *= criterion.weight[target.clamp(0, len(criterion.weight) - 1)]
        return counted.reshape(len(target), -1).sum(1)

    def _mean_loss(self, output: Tensor, target: Tensor) -> Tensor:
        if output.is_floating_point() and output.element_size() < 4:
            output = output.float()
        try:
            if isinstance(self._criterion, nn.Module):
                loss = self._criterion.forward(output, target)  # not the module's hooks, which are for training
            else:
                with seeding.fork_rng(output.device):
                    loss = self._criterion(output, target)
            return loss.float().reshape(())
        except Exception as error:
            raise _Unknown(f"the criterion raised {error!r:.100} on one source's samples") from None


def _given_target(step: Any) -> Any:
    """A step's target as it was given. On an accelerator the default step reports a copy, with its labels in range."""
    has_labels = type(step.count) is criteria.Labels and step.count.total is None
    return step.count.target if has_labels else step.target


def _is_part_of(inputs: Any, target: Tensor) -> bool:
    """Whether the target is a tensor of the pass, or a view of all of one in the same order."""
    return any(
        part.data_ptr() == target.data_ptr()
        and part.numel() == target.numel()
        and part.stride()[:1] == target.stride()[:1]
        for part in nests.tensors(inputs)
    )


def _concatenate(tensors: list[Any]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _is_stateless(criterion: Any) -> bool:
    """Whether calling a criterion once more is known to leave the run as it is."""
    if isinstance(criterion, FunctionType):
        held = [cell.cell_contents for cell in criterion.__closure__ or ()]
        return all(isinstance(value, int | float | str | None) for value in held)
    return type(criterion).__module__ == nn.CrossEntropyLoss.__module__
