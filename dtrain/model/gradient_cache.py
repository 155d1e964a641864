"""Gradient caching: `dt.gather` gives the whole batch's rows, while only one pass's activations are kept.

The passes run three times. The first round collects the rows that each pass gathers. The second finds the gradient of
the loss for those rows. The third sends each pass's share of that gradient back through the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from dtrain.cluster import gathering
from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError
from dtrain.utils import nests
from dtrain.utils.seeding import CPU

MAX_DRIFT = 0.05  # by which kernels that are not deterministic may make a pass's rows differ between two rounds
_UNEQUAL_CALLS = "With accumulate, step must call dt.gather equally often in every pass."


class GatherCall(NamedTuple):
    """One call of `dt.gather` in a pass that is run again."""

    given: Tensor  # this pass's rows, with their graph
    gathered: Tensor  # all rows, as a leaf


class GradientCache:
    """The rows that one batch's passes gather, and the loss's gradient for them. Every rank makes the same calls."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._rows: list[list[Tensor]] = []  # by pass, then by call
        self._gathered: list[Tensor] = []  # by call
        self._first_rows: list[int] = []  # by call: where this rank's rows begin
        self._gradients: list[Tensor] = []  # by call
        self._has_drifted: list[Tensor] = []

    # The first round.

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note the rows that the next pass gathers. It gets only its own back, so its loss is of no use."""
        rows: list[Tensor] = []
        self._rows.append(rows)

        def collect(tensor: Tensor) -> Tensor:
            rows.append(tensor.detach().clone())
            return tensor

        with gathering.using_cluster(self._cluster, collect):
            yield

    def join_rows(self, device: torch.device) -> None:
        """Join the rows of all passes and ranks, and put them on a device. A rank may have had no pass."""
        by_rank = self._cluster.all_gather(self._rows if self._cluster.size == 1 else nests.to_device(self._rows, CPU))
        passes = [rows for of_rank in by_rank for rows in of_rank]
        if len({len(rows) for rows in passes}) > 1:
            raise ConfigError(_UNEQUAL_CALLS)
        self._gathered = [torch.cat(column).to(device) for column in zip(*passes, strict=True)]
        earlier = [rows for of_rank in by_rank[: self._cluster.rank] for rows in of_rank]
        self._first_rows = [sum(len(rows[call]) for rows in earlier) for call in range(len(self._gathered))]
        self._gradients = [
            torch.zeros_like(rows, dtype=torch.promote_types(rows.dtype, torch.float32)) for rows in self._gathered
        ]

    # The later rounds.

    @contextmanager
    def replaying(self) -> Iterator[list[GatherCall]]:
        """Give a pass the whole batch's rows from `dt.gather`, and yield the list of its calls."""
        calls: list[GatherCall] = []

        def replay(tensor: Tensor) -> Tensor:
            if len(calls) == len(self._gathered):
                raise ConfigError(_UNEQUAL_CALLS)
            gathered = self._gathered[len(calls)].detach().requires_grad_(tensor.requires_grad)
            calls.append(GatherCall(tensor, gathered))
            return gathered.clone()  # which the step may change in place

        with gathering.using_cluster(self._cluster, replay):
            yield calls

    def add_gradients(self, number: int, calls: list[GatherCall], loss: Tensor) -> None:
        """Add the gradient of one pass's loss for the gathered rows. It goes no further back than these."""
        for call, first_time in zip(calls, self._rows[number], strict=False):
            self._has_drifted.append(_has_drifted(call.given.detach(), first_time))
        trained = {index: call.gathered for index, call in enumerate(calls) if call.gathered.requires_grad}
        if trained and loss.requires_grad:
            gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
            for index, gradient in zip(trained, gradients, strict=True):
                self._gradients[index] += gradient

    def sum_gradients(self) -> None:
        """Sum the rows' gradients over the ranks. Raises ConfigError if a pass did not give the same rows again."""
        has_drifted = bool(self._has_drifted) and bool(torch.stack(self._has_drifted).any())
        if any(self._cluster.all_gather(has_drifted)):
            raise ConfigError(
                "With accumulate, step runs several times on each pass, and has given dt.gather other rows the second"
                " time. Gather nothing that depends on an earlier dt.gather, or keep accumulate at 1."
            )
        if self._cluster.size > 1:
            for gradient in self._gradients:
                self._cluster.start_all_reduce(gradient)()

    def backward(self, number: int, calls: list[GatherCall], loss: Tensor) -> None:
        """Make one pass's backward pass: from its loss, and from the rows that it gave to every pass's loss."""
        roots = [loss]
        gradients = [torch.ones_like(loss)]
        for index, call in enumerate(calls):
            if call.given.requires_grad:
                first = self._first_rows[index] + sum(len(rows[index]) for rows in self._rows[:number])
                roots.append(call.given)
                gradients.append(self._gradients[index][first : first + len(call.given)].to(call.given.dtype))
        torch.autograd.backward(roots, gradients)


def _has_drifted(rows: Tensor, first_time: Tensor) -> Tensor:
    if rows.shape != first_time.shape:
        return torch.tensor(True, device=rows.device)
    if not rows.is_floating_point():
        return (rows != first_time).any()
    return (rows - first_time).float().norm() > MAX_DRIFT * first_time.float().norm()
