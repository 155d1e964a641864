"""Stepping the optimizers that evaluate the loss for themselves through a closure, such as LBFGS and SAM."""

import inspect
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.optim import Optimizer

from dtrain import optim
from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.state import digest


class Closures:
    """Gives a closure to each optimizer that may call one. Every rank makes the same calls.

    Most call it once, before they move the weights, and then get the gradient that has just been computed.
    """

    def __init__(self, optimizers: Iterable[Optimizer], cluster: Cluster) -> None:
        self._cluster = cluster
        self.takers = set(filter(_may_call_closure, optimizers))
        self._plain: set[Optimizer] = set()  # those whose latest step needed no second evaluation

    def step(self, optimizer: Optimizer, loss: Tensor, evaluate: Callable[[], Tensor]) -> None:
        """Step an optimizer whose parameters have the gradient of `loss`. `evaluate` computes both anew."""
        before = self._describe(optimizer)
        calls = 0
        evaluations = 0

        def closure() -> Tensor:
            nonlocal calls, evaluations
            calls += 1
            if calls == 1 and self._is_unchanged(optimizer, before):
                return loss
            evaluations += 1
            return evaluate()

        optimizer.step(closure)  # type: ignore[arg-type]
        if evaluations:
            self._plain.discard(optimizer)
        else:
            self._plain.add(optimizer)

    def _describe(self, optimizer: Optimizer) -> object:
        """What tells whether an optimizer has touched its weights or gradients. A plain one is spared the digest."""
        params = optim.parameters(optimizer)
        if optimizer in self._plain:
            return [param.grad is None for param in params]
        tensors = [*params, *(param.grad for param in params if param.grad is not None)]
        return digest.of_object([shards.local(tensor).detach() for tensor in tensors])

    def _is_unchanged(self, optimizer: Optimizer, before: object) -> bool:
        is_unchanged = self._describe(optimizer) == before
        return is_unchanged if optimizer in self._plain else all(self._cluster.all_gather(is_unchanged))


def _may_call_closure(optimizer: Optimizer) -> bool:
    """Whether `step` takes a closure, and is not one of torch's own that do the same without."""
    if optim.needs_closure(optimizer):
        return True
    step = inspect.unwrap(type(optimizer).step)
    return "closure" in inspect.signature(step).parameters and not step.__module__.startswith("torch.optim.")
