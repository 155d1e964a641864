"""How a run's lines of training branch off one another, as the rollbacks in its journal say."""

import math

from dtrain.link.messages import Message
from dtrain.link.view import parent_and_new_line
from dtrain.storage.tree import Route, Tree


class Lines:
    """A run begins on line 0, and each rollback begins a new line at a step of an earlier one."""

    def __init__(self) -> None:
        self._tree = Tree()
        self._left_at: dict[int, int] = {}  # by step: the latest line that a rollback left there

    @property
    def head(self) -> int:
        """The line that the run is on."""
        return self._tree.head

    def add_rollback(self, ack: Message) -> None:
        parent, _ = parent_and_new_line(ack, self.head)
        self._left_at[ack.get("left", -1)] = self.head
        self._tree.lines.append((self._known(parent), int(ack["s"])))

    def left_at(self, step: int) -> int:
        """The latest line that a rollback left at a step, or else the first."""
        return self._left_at.get(step, 0)

    def route(self, line: int, step: float = math.inf) -> Route:
        """The route to a step of a line."""
        return self._tree.route(self._known(line), step)

    def _known(self, line: int) -> int:
        """A line that the journal has not come to yet is taken for the present one."""
        return line if 0 <= line <= self.head else self.head


def last_shared_step(one: Route, other: Route) -> float:
    """The step after which two routes part."""
    line = max(one.keys() & other.keys())
    return min(one[line], other[line])
