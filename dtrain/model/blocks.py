"""A model's blocks: the parts that are gathered one at a time when it is sharded, or computed again to save memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from dtrain.errors import ConfigError, did_you_mean

LEAST_UNLISTED = 1 << 20  # numbers in a block that is not one of a list
ROOT = "root"  # as the only pattern, it asks for no blocks


def find(modules: Mapping[str, nn.Module], patterns: Sequence[str] = ()) -> dict[str, nn.Module]:
    """By name. No block lies in another, or shares a parameter with anything outside it.

    By default they are the layers in a ModuleList or Sequential, or in a model without any, its large parts.
    """
    if list(patterns) == [ROOT]:
        return {}
    prefixes = {module: "" if name == "model" else name for name, module in modules.items()}
    layers = {name: layer for module, top in prefixes.items() for name, layer in module.named_modules(prefix=top)}
    if patterns:
        chosen = {layer for pattern in patterns for layer in _matching(pattern, layers)}
    else:
        third = sum(map(_size, prefixes)) / 3
        chosen = {block for top in prefixes for block in [*_listed(top, third)] or _large(top, third)}
    uses = Counter(param for layer in set(layers.values()) for param in layer.parameters(recurse=False))
    chosen -= {layer for block in chosen for layer in block.modules() if layer is not block}
    return {name: layer for name, layer in layers.items() if layer in chosen and _is_separate(layer, uses)}


def _matching(pattern: str, layers: Mapping[str, nn.Module]) -> list[nn.Module]:
    found = [layer for name, layer in layers.items() if fnmatchcase(name, pattern) or type(layer).__name__ == pattern]
    if not (found := [layer for layer in found if _is_called(layer) and _size(layer)]):
        known = {*layers, *(type(layer).__name__ for layer in layers.values())} - {pattern}
        raise ConfigError(
            f"shard_blocks: no layer with weights and a forward has the class or name {pattern}."
            + did_you_mean(pattern, known)
        )
    return found


def _listed(module: nn.Module, third: float) -> Iterator[nn.Module]:
    """An item that is much of the model and has no twin, such as a whole encoder, gives way to those inside it."""
    children = [child for child in module.children() if _size(child)]
    kinds = Counter((type(child), _size(child)) for child in children)
    for child in children:
        inside = list(_listed(child, third))
        listed = isinstance(module, nn.ModuleList | nn.Sequential) and _is_called(child)
        if listed and (not inside or _size(child) <= third or kinds[type(child), _size(child)] > 1):
            yield child
        else:
            yield from inside


def _large(module: nn.Module, third: float) -> Iterator[nn.Module]:
    for child in (child for child in module.children() if _size(child) >= LEAST_UNLISTED):
        inside = [] if _is_called(child) and _size(child) <= third else list(_large(child, third))
        yield from inside or [child] * _is_called(child)


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters() if param.ndim > 1)


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_separate(block: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    own = Counter(param for layer in block.modules() for param in layer.parameters(recurse=False))
    return all(uses[param] == count for param, count in own.items())
