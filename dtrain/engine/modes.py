"""Which layers are in training mode."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from dtrain import optim
from dtrain.estimator import Estimator, all_layers


class Modes:
    """Owns which layers the user has put in eval mode. Such a choice holds for a frozen part, and for a single layer.

    A part that is trained, and is in eval mode as a whole, has only arrived so, as `from_pretrained`'s models do.
    """

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._in_eval = {layer for layer in all_layers(estimator) if not layer.training}

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Layers that are put in eval mode inside count as chosen too."""
        training = [layer for layer in all_layers(self._estimator) if layer.training]
        yield
        self._in_eval |= {layer for layer in training if not layer.training}

    def set(self) -> None:
        """Training mode, except for those choices, for frozen norm layers, and for a frozen module like a teacher."""
        optimizers = optim.flat(self._estimator.optimizer).values()
        trained = {param for optimizer in optimizers for param in optim.parameters(optimizer) if param.requires_grad}
        for module in self._estimator.modules().values():
            params = list(module.parameters())
            module.train(module is self._estimator.model or not params or any(param in trained for param in params))
            self._hold(module, trained, frozen=False, arrived_so=True)

    def _hold(self, module: nn.Module, trained: Collection[Tensor], frozen: bool, arrived_so: bool) -> None:
        """A layer without parameters goes with the module around it."""
        if params := list(module.parameters()):
            frozen = not any(param in trained for param in params)
        children, chosen = list(module.children()), module in self._in_eval
        if (chosen and (frozen or not (children or arrived_so))) or (
            frozen and getattr(module, "track_running_stats", False)
        ):
            module.training = False
        for child in children:
            self._hold(child, trained, frozen, chosen)
