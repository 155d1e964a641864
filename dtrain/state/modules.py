"""Finding the modules and parameters that some attributes hold."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from dtrain.errors import ConfigError
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import ObjectGraph, WalkRules

MAX_UNCACHED_ITEMS = 1000  # an attribute that holds more is searched only once

# A module saves what it holds itself. The rest refer to weights, or have some that are not to be trained.
_NOT_SEARCHED = nn.Module, Tensor, Optimizer, LRScheduler, Dataset, DataLoader, Sampler

Matches = list[tuple[list[str], Any]]  # modules and parameters, each after the keys that lead to it


def walk_attribute(value: Any, not_searched: tuple[type, ...]) -> ObjectGraph:
    """Walk a value without entering instances of `not_searched` or of dtrain's classes. The root is `[value]`."""

    def stop(cls: type) -> bool:
        return issubclass(cls, _NOT_SEARCHED + not_searched) or str(cls.__module__).startswith("dtrain.")

    return ObjectGraph({"": [value]}, WalkRules(stop, closures=False))


class ModuleFinder:
    """Finds modules in attributes. The result for a large attribute is cached while it stays the same object."""

    def __init__(self, not_searched: tuple[type, ...]) -> None:
        self._not_searched = not_searched
        self._cache: dict[str, tuple[Any, Matches]] = {}

    def find(self, model: nn.Module, attributes: Mapping[str, Any]) -> dict[str, nn.Module]:
        """Return the modules by name, with the model first. A bare parameter is wrapped in a ParameterList."""
        matches = [(name, keys, item) for name, value in attributes.items() for keys, item in self._search(name, value)]
        descendants: set[int] = set()
        if any(keys for _, keys, _ in matches):
            descendants = _ids_of_descendants([model, *(item for _, _, item in matches)])
        found = {"model": model}
        seen = {id(model)}
        for attribute, keys, item in matches:
            name = "".join([attribute, *keys[:1]])
            if len(keys) > 1 or name in found or (keys and name in attributes):
                name = ".".join([attribute, *keys])
            is_part_of_another = keys and id(item) in descendants
            if id(item) not in seen and not is_part_of_another:
                seen.add(id(item))
                found[name] = item if isinstance(item, nn.Module) else nn.ParameterList([item])
        return found

    def _search(self, name: str, value: Any) -> Matches:
        """Return the modules and parameters that one attribute holds."""
        if isinstance(value, nn.Module | nn.Parameter):
            return [([], value)]
        if isinstance(value, Tensor | ModuleFinder) or kind_of(type(value)) is Kind.VALUE:
            return []
        if name in self._cache and self._cache[name][0] is value:
            return self._cache[name][1]
        graph = walk_attribute(value, self._not_searched)
        found = []
        for item in sorted(graph.instances(nn.Module | nn.Parameter), key=graph.order):
            steps = graph.path(item)[2:]  # after the root's name, and the step into the list around the value
            if any(facet_name == "member" for facet_name, _ in steps):
                raise ConfigError(
                    f"self.{name} keeps modules in a set, which has no order to save them by. Use a list."
                )
            found.append(([str(key) for _, key in steps], item))
        self._cache.pop(name, None)
        if sum(len(table.items) for group in graph.groups for table in group.tables) > MAX_UNCACHED_ITEMS:
            self._cache[name] = value, found
        return found


def _ids_of_descendants(items: list[Any]) -> set[int]:
    """Return the ids of the layers and parameters inside these modules."""
    modules = [item for item in items if isinstance(item, nn.Module)]
    layers = (layer for module in modules for child in module.children() for layer in child.modules())
    return {*map(id, layers), *(id(param) for module in modules for param in module.parameters())}
