"""Finding the modules and parameters that some attributes hold."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from dtrain.errors import ConfigError
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import Graph, Rules

LARGE = 1000  # items in an attribute, above which it is not searched at each call

# A module answers for what it holds. The rest refer to weights, or have some that are not to be trained.
_NOT_SEARCHED = nn.Module, Tensor, Optimizer, LRScheduler, Dataset, DataLoader, Sampler

Found = list[tuple[list[str], Any]]  # with the keys that lead to each


def held_in(value: Any, not_searched: tuple[type, ...]) -> Graph:
    """Objects of these classes, and dtrain's own, are not entered. The root is a list of the value."""

    def stop(cls: type) -> bool:
        return issubclass(cls, _NOT_SEARCHED + not_searched) or str(cls.__module__).startswith("dtrain.")

    return Graph({"": [value]}, Rules(stop, closures=False))


class ModuleFinder:
    """Owns what was found in each large attribute, for as long as that is the same object."""

    def __init__(self, not_searched: tuple[type, ...]) -> None:
        self._not_searched = not_searched
        self._large: dict[str, tuple[Any, Found]] = {}

    def find(self, model: nn.Module, attributes: Mapping[str, Any]) -> dict[str, nn.Module]:
        """By name, the model first. A parameter is put in a list of its own."""
        found, seen = {"model": model}, {id(model)}
        held = [(name, keys, item) for name, value in attributes.items() for keys, item in self._in(name, value)]
        inner = _parts([model, *(item for _, _, item in held)]) if any(keys for _, keys, _ in held) else set()
        for attribute, keys, item in held:
            name = "".join([attribute, *keys[:1]])
            if len(keys) > 1 or name in found or (keys and name in attributes):
                name = ".".join([attribute, *keys])
            if id(item) not in seen and not (keys and id(item) in inner):
                seen.add(id(item))
                found[name] = item if isinstance(item, nn.Module) else nn.ParameterList([item])
        return found

    def _in(self, name: str, value: Any) -> Found:
        if isinstance(value, nn.Module | nn.Parameter):
            return [([], value)]
        if isinstance(value, Tensor | ModuleFinder) or kind_of(type(value)) is Kind.VALUE:
            return []
        if name in self._large and self._large[name][0] is value:
            return self._large[name][1]
        graph, found = held_in(value, self._not_searched), []
        for item in sorted(graph.instances(nn.Module | nn.Parameter), key=graph.order):
            steps = graph.path(item)[2:]
            if any(how == "member" for how, _ in steps):
                raise ConfigError(
                    f"self.{name} keeps modules in a set, which has no order to save them by. Use a list."
                )
            found.append(([str(key) for _, key in steps], item))
        self._large.pop(name, None)
        if sum(len(table.items) for group in graph.groups for table in group.tables) > LARGE:
            self._large[name] = value, found
        return found


def _parts(items: list[Any]) -> set[int]:
    """The ids of the layers and parameters inside these."""
    modules = [item for item in items if isinstance(item, nn.Module)]
    layers = (layer for module in modules for child in module.children() for layer in child.modules())
    return {*map(id, layers), *(id(param) for module in modules for param in module.parameters())}
