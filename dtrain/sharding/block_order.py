"""The order in which passes have run the blocks, by which the ranks keep together without asking each other.

While a rank runs the blocks that are expected, it exchanges nothing. One that leaves that order first takes part in the
all-gathers of the remaining blocks, which the others may be waiting in. Then all are free to compare their places.
"""

from collections import deque
from collections.abc import Hashable

from dtrain.sharding.unit import Unit


class BlockOrder:
    """Expects a pass to run the blocks that the last two of its kind did. All ranks expect the same."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, list[Unit]] = {}  # by kind of pass
        self._steady: dict[Hashable, list[Unit]] = {}  # those of `_latest` that are expected again
        self._expected: deque[Unit] = deque()  # in the rest of this pass
        self.called: list[Unit] = []  # in this pass

    def begin_pass(self, kind: Hashable) -> None:
        self._expected = deque(self._steady.pop(kind, ()))
        self.called = []

    def follows(self, unit: Unit) -> bool:
        """Note the call of a block, and return whether it was expected. If not, the ranks must compare their places."""
        self.called.append(unit)
        if self._expected and self._expected[0] is unit:
            self._expected.popleft()
            return True
        self.serve_remaining()
        return False

    def serve_remaining(self) -> None:
        """Take part in the all-gathers of the expected blocks that this rank has not run."""
        while self._expected:
            module = self._expected.popleft().module
            module.unshard()
            module.reshard()

    def end_pass(self, kind: Hashable, has_own_collectives: bool) -> None:
        """Learn from a pass that all ranks have ended alike.

        One with collectives of its own, such as shared BatchNorm's, is not relied on: no rank could stand in for those.
        """
        if self._latest.get(kind) == self.called and not has_own_collectives:
            self._steady[kind] = self.called
        self._latest[kind] = self.called
