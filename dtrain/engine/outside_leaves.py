"""The gradients of tensors that no optimizer has, such as an adversarial perturbation that `optimize` updates."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dtrain.sharding.graph import AutogradGraph


class OutsideLeaves:
    """Gives such tensors what a plain backward pass of the batch's loss would, during one `compute_gradients`.

    The passes leave gradients with a loss scale and a provisional weight in them, which `finish` takes out.
    """

    def __init__(self, is_outside: Callable[[Tensor], bool]) -> None:
        self._is_outside = is_outside
        # By id: each tensor, and the gradient that it had before. One that a pass has made may go with that pass.
        self._found: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}

    def set_aside(self, loss: Tensor) -> None:
        """Find the tensors that a pass's loss reaches, and take away their earlier gradients. Call before backward."""
        for leaf in filter(self._is_outside, AutogradGraph([loss]).leaves()):
            known = self._found.get(id(leaf))
            if known is None or known[0]() is not leaf:
                self._found[id(leaf)] = weakref.ref(leaf), leaf.grad
                leaf.grad = None

    def alive(self) -> list[tuple[Tensor, Tensor | None]]:
        """The tensors that something still holds, each with its earlier gradient."""
        return [(leaf, earlier) for ref, earlier in self._found.values() if (leaf := ref()) is not None]

    def finish(self, factor: Any) -> None:
        """Scale the new gradients, and add the earlier ones."""
        for leaf, earlier in self.alive():
            if leaf.grad is None:
                leaf.grad = earlier
            else:
                leaf.grad = leaf.grad * factor if earlier is None else leaf.grad * factor + earlier

    def undo(self) -> None:
        """Put the earlier gradients back, since these are to be computed again."""
        for leaf, earlier in self.alive():
            leaf.grad = earlier
