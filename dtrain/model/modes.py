"""Choosing which layers are in training mode, and which stay in eval mode."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import nn

from dtrain import optim
from dtrain.estimator import Estimator, named_layers

_requires_grad = attrgetter("requires_grad")


class TrainingModes:
    """Puts the layers in training mode, except those that the user has chosen to keep in eval mode.

    Such a choice holds for a frozen part, and for a single layer. A part that is trained, and is in eval mode as a
    whole, has only arrived so, as `from_pretrained`'s models do. Layers are identified by their names.
    """

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._chosen_at_start = self._in_eval()  # before training began
        self._chosen_later: set[str] = set()
        # As of the last time that the modes were applied:
        self._applied_eval: set[str] | None = None  # the layers in eval mode, or None before the first time
        self._params: list[nn.Parameter] = []
        self._trainable: list[bool] | None = None  # for each of those parameters

    def _in_eval(self) -> set[str]:
        """The names of the layers that are in eval mode now."""
        return {name for name, layer in named_layers(self._estimator).items() if not layer.training}

    @contextmanager
    def recording_choices(self) -> Iterator[None]:
        """Count the layers that are put in eval mode inside as chosen before training."""
        before = self._in_eval()
        yield
        self._chosen_at_start |= self._in_eval() - before

    def apply(self) -> None:
        """Set training mode, except for the user's choices, frozen norm layers, and a frozen module like a teacher."""
        self._record_new_choices()
        for module in self._estimator.modules().values():
            module.train(module is self._estimator.model or self._is_trained(module))  # a class may override it
        for layer in self._layers_kept_in_eval():
            layer.training = False
        self._params = list(self._estimator.named_parameters().values())
        self._trainable = list(map(_requires_grad, self._params))
        self._applied_eval = self._in_eval()
        self._chosen_later &= self._applied_eval

    def update_after_freezing(self, has_new_groups: bool = False) -> None:
        """Give new modes to the layers that hooks have just frozen, unfrozen or added, and leave the rest as it is."""
        is_unchanged = not has_new_groups and list(map(_requires_grad, self._params)) == self._trainable
        if is_unchanged or self._applied_eval is None:
            return
        layers = named_layers(self._estimator)
        in_eval_before = self._in_eval()
        applied_before = self._applied_eval
        self.apply()
        for name, layer in layers.items():
            is_unaffected = (name in applied_before) == (name in self._applied_eval)
            if is_unaffected:
                layer.training = name not in in_eval_before

    def _record_new_choices(self) -> None:
        """Record the layers that the user has switched since the modes were last applied.

        `eval()` on a whole module, as for drawing samples, is no choice.
        """
        if self._applied_eval is None:
            return
        in_eval = self._in_eval()
        self._chosen_later &= in_eval
        switched = in_eval - self._applied_eval
        whole_modules = [f"self.{name}" for name in self._estimator.modules() if f"self.{name}" in switched]
        self._chosen_later |= {
            name for name in switched if not any(optim.has_prefix(name, top) for top in whole_modules)
        }

    def _trained_ids(self) -> Collection[int]:
        """The ids of the parameters that an optimizer updates."""
        optimizers = optim.flatten(self._estimator.optimizer).values()
        return {id(param) for optimizer in optimizers for param in optim.parameters(optimizer) if param.requires_grad}

    def _is_trained(self, module: nn.Module) -> bool:
        """Whether an optimizer updates any of the module's parameters, or it has none."""
        param_ids = {id(param) for param in module.parameters()}
        return not param_ids or not param_ids.isdisjoint(self._trained_ids())

    def _layers_kept_in_eval(self) -> Iterator[nn.Module]:
        layers = named_layers(self._estimator)
        trained_ids = self._trained_ids()
        chosen_ids = {id(layers[name]) for name in self._chosen_at_start | self._chosen_later if name in layers}
        for module in self._estimator.modules().values():
            # A top-level module is never a single layer of a model, so it is treated as one whose parent is chosen.
            yield from _kept_in_eval(module, chosen_ids, trained_ids, parent_frozen=False, parent_chosen=True)

    def state_dict(self) -> dict[str, Any]:
        applied = None if self._applied_eval is None else sorted(self._applied_eval)
        return {"in_eval": sorted(self._in_eval()), "given": applied, "chosen_later": sorted(self._chosen_later)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        in_eval = {*state["in_eval"]}
        for name, layer in named_layers(self._estimator).items():
            layer.training = name not in in_eval
        self._applied_eval = None if state["given"] is None else {*state["given"]}
        self._chosen_later = {*state["chosen_later"]}
        self._trainable = None


def _kept_in_eval(
    module: nn.Module,
    chosen_ids: Collection[int],
    trained_ids: Collection[int],
    parent_frozen: bool,
    parent_chosen: bool,
) -> Iterator[nn.Module]:
    """The layers of a module that stay in eval mode. One without parameters is frozen if its parent is."""
    params = list(module.parameters())
    is_frozen = not any(id(param) in trained_ids for param in params) if params else parent_frozen
    children = list(module.children())
    is_chosen = id(module) in chosen_ids
    is_single_layer = not children and not parent_chosen  # rather than a part of something that is in eval mode
    is_frozen_norm = is_frozen and getattr(module, "track_running_stats", False)
    if is_frozen_norm or (is_chosen and (is_frozen or is_single_layer)):
        yield module
    for child in children:
        yield from _kept_in_eval(child, chosen_ids, trained_ids, is_frozen, is_chosen)
