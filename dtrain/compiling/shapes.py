"""Choosing the shapes of a pass that are worth compiling for."""

from typing import Any

from dtrain.utils import nests

MAX_SHAPES = 4  # that are compiled for
MIN_SHARE = 1 / 8  # of the passes so far
MAX_COUNTED = 64  # shapes. A new one then replaces the rarest.

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(inputs: Any) -> Shapes:
    return tuple([tensor.shape for tensor in nests.tensors(inputs)])


class CommonShapes:
    """Counts the passes by their tensors' shapes. A rare one, such as a last short batch's, is left to eager mode.

    Its containers are replaced and never changed, so a shallow copy is a snapshot.
    """

    def __init__(self) -> None:
        self.chosen: list[Shapes] = []
        self.passes = 0
        self.left_out = 0  # of those passes
        self._counts: dict[Shapes, int] = {}

    def admit(self, inputs: Any) -> bool:
        """Count a pass, and return whether to compile it. The first with its shapes never is."""
        shapes = shapes_of(inputs)
        self.passes += 1
        if shapes in self.chosen:
            return True
        self._counts = dict(self._counts)
        count = self._counts.pop(shapes, 0) + 1
        if count > 1 and count >= MIN_SHARE * self.passes and len(self.chosen) < MAX_SHAPES:
            self.chosen = [*self.chosen, shapes]
            return True
        if len(self._counts) == MAX_COUNTED:
            del self._counts[min(self._counts, key=self._counts.__getitem__)]
        self._counts[shapes] = count
        self.left_out += 1
        return False

    def state_dict(self) -> dict[str, Any]:
        return {
            "chosen": [_as_lists(shapes) for shapes in self.chosen],
            "counts": [[_as_lists(shapes), count] for shapes, count in self._counts.items()],
            "passes": self.passes,
            "left_out": self.left_out,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.chosen = [_as_tuples(shapes) for shapes in state["chosen"]]
        self._counts = {_as_tuples(shapes): count for shapes, count in state["counts"]}
        self.passes = state["passes"]
        self.left_out = state["left_out"]


def _as_lists(shapes: Shapes) -> list[list[int]]:
    return [list(shape) for shape in shapes]


def _as_tuples(shapes: list[list[int]]) -> Shapes:
    return tuple(tuple(shape) for shape in shapes)
