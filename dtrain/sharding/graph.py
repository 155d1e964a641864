"""What a backward pass will do, read from the autograd graph before it begins."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from dtrain.utils import private


def position() -> int:
    """Nodes are numbered as they are made, and a backward pass runs them from the highest down."""
    return private.next_node_number()


class Graph:
    def __init__(self, losses: Iterable[Tensor]) -> None:
        seen: set[Any] = {None}
        waiting: list[Any] = [loss.grad_fn for loss in losses]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        self._nodes = seen - {None}

    def leaves(self) -> list[Tensor]:
        """The tensors that will get a gradient."""
        return [node.variable for node in self._nodes if hasattr(node, "variable")]

    def is_reentrant(self) -> bool:
        """Whether a checkpoint of the old kind hides a part of it."""
        return any(map(private.is_reentrant_checkpoint, self._nodes))

    def first_nodes(self, spans: Sequence[tuple[int, int]]) -> dict[int, Any]:
        """By index, the node that runs first of those made between two positions. The spans are in order."""
        starts, first = [start for start, _ in spans], dict[int, Any]()
        numbered = ((private.node_number(node), node) for node in self._nodes)
        for number, node in sorted(numbered, key=lambda pair: pair[0]):
            if (index := bisect_right(starts, number) - 1) >= 0 and number < spans[index][1]:
                first[index] = node
        return first
