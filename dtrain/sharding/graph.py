"""Reading from the autograd graph what a backward pass will do, before it begins."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from dtrain.utils import private


def next_sequence_number() -> int:
    """The number of the next autograd node. Nodes are numbered as they are made, and run from the highest down."""
    return private.next_node_number()


class AutogradGraph:
    """The autograd nodes that a backward pass from these losses would run."""

    def __init__(self, losses: Iterable[Tensor]) -> None:
        seen: set[Any] = {None}
        stack: list[Any] = [loss.grad_fn for loss in losses]
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                stack += [earlier for earlier, _ in node.next_functions]
        self._nodes = seen - {None}

    def leaves(self) -> list[Tensor]:
        """The tensors that will get a gradient."""
        return [node.variable for node in self._nodes if hasattr(node, "variable")]

    def has_reentrant_checkpoint(self) -> bool:
        """Whether a checkpoint with `use_reentrant=True` hides a part of the graph."""
        return any(map(private.is_reentrant_checkpoint, self._nodes))

    def first_nodes(self, spans: Sequence[tuple[int, int]]) -> dict[int, Any]:
        """For each span's index, the node of that span that runs first in the backward pass, if it has any.

        A span is a half-open range of sequence numbers. The spans must be in ascending order.
        """
        starts = [start for start, _ in spans]
        first: dict[int, Any] = {}
        numbered = ((private.node_number(node), node) for node in self._nodes)
        for number, node in sorted(numbered, key=lambda pair: pair[0]):
            index = bisect_right(starts, number) - 1
            if index >= 0 and number < spans[index][1]:
                first[index] = node  # replaces one with a lower number, which runs later
        return first
