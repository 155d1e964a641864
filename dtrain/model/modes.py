"""Which layers are in training mode."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import nn

from dtrain import optim
from dtrain.estimator import Estimator, named_layers

_requires_grad = attrgetter("requires_grad")


class Modes:
    """Owns which layers the user has put in eval mode. Such a choice holds for a frozen part, and for a single layer.

    A part that is trained, and is in eval mode as a whole, has only arrived so, as `from_pretrained`'s models do.
    Layers go by their names.
    """

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._chosen = self._in_eval()  # before training began
        self._chosen_later: set[str] = set()
        self._given: set[str] | None = None  # those that were last put in eval mode here
        self._params: list[nn.Parameter] = []
        self._trainable: list[bool] | None = None  # of those parameters, at that time

    def _in_eval(self) -> set[str]:
        return {name for name, layer in named_layers(self._estimator).items() if not layer.training}

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Layers that are put in eval mode inside count as chosen too."""
        before = self._in_eval()
        yield
        self._chosen |= self._in_eval() - before

    def set(self) -> None:
        """Training mode, except for those choices, for frozen norm layers, and for a frozen module like a teacher."""
        self._note_choices()
        for module in self._estimator.modules().values():
            module.train(module is self._estimator.model or self._is_trained(module))  # a class may override it
        for layer in self._held():
            layer.training = False
        self._params = list(self._estimator.named_parameters().values())
        self._trainable = list(map(_requires_grad, self._params))
        self._given = self._in_eval()
        self._chosen_later &= self._given

    def follow_freezing(self) -> None:
        """Call after hooks. The layers that they have frozen or thawed get their new modes, and the rest stay."""
        if list(map(_requires_grad, self._params)) == self._trainable or self._given is None:
            return
        layers, before, given = named_layers(self._estimator), self._in_eval(), self._given
        self.set()
        for name, layer in layers.items():
            if (name in given) == (name in self._given):
                layer.training = name not in before

    def _note_choices(self) -> None:
        """What has been switched since. `eval()` on a whole module, as for drawing samples, is no choice."""
        if self._given is None:
            return
        in_eval = self._in_eval()
        self._chosen_later &= in_eval
        switched = in_eval - self._given
        whole = [f"self.{name}" for name in self._estimator.modules() if f"self.{name}" in switched]
        self._chosen_later |= {name for name in switched if not any(optim.under(name, top) for top in whole)}

    def _trained(self) -> Collection[int]:
        optimizers = optim.flat(self._estimator.optimizer).values()
        return {id(param) for optimizer in optimizers for param in optim.parameters(optimizer) if param.requires_grad}

    def _is_trained(self, module: nn.Module) -> bool:
        params = {id(param) for param in module.parameters()}
        return not params or not params.isdisjoint(self._trained())

    def _held(self) -> Iterator[nn.Module]:
        layers, trained = named_layers(self._estimator), self._trained()
        chosen = {id(layers[name]) for name in self._chosen | self._chosen_later if name in layers}
        for module in self._estimator.modules().values():
            yield from _held_in(module, chosen, trained, frozen=False, arrived_so=True)

    def state_dict(self) -> dict[str, Any]:
        given = None if self._given is None else sorted(self._given)
        return {"in_eval": sorted(self._in_eval()), "given": given, "chosen_later": sorted(self._chosen_later)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        in_eval = {*state["in_eval"]}
        for name, layer in named_layers(self._estimator).items():
            layer.training = name not in in_eval
        self._given = None if state["given"] is None else {*state["given"]}
        self._chosen_later, self._trainable = {*state["chosen_later"]}, None


def _held_in(
    module: nn.Module, chosen: Collection[int], trained: Collection[int], frozen: bool, arrived_so: bool
) -> Iterator[nn.Module]:
    """The layers that stay in eval mode. One without parameters is frozen if the module around it is."""
    if params := list(module.parameters()):
        frozen = not any(id(param) in trained for param in params)
    children, is_chosen = list(module.children()), id(module) in chosen
    is_single = not (children or arrived_so)
    if (is_chosen and (frozen or is_single)) or (frozen and getattr(module, "track_running_stats", False)):
        yield module
    for child in children:
        yield from _held_in(child, chosen, trained, frozen, is_chosen)
