"""A model's blocks: the parts that are gathered one at a time when it is sharded, or computed again to save memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from dtrain.errors import ConfigError, did_you_mean

MIN_LARGE_BLOCK_SIZE = 1 << 20  # elements in a block that is not an item of a ModuleList or Sequential
ROOT = "root"  # as the only pattern, it asks for no blocks


def find(modules: Mapping[str, nn.Module], patterns: Sequence[str] = ()) -> dict[str, nn.Module]:
    """The blocks of these modules, by name. No block lies in another, or shares a parameter with anything outside it.

    `patterns` are layers' class names, or globs of their names. By default the blocks are the layers in a ModuleList
    or Sequential, or in a model without any, its large parts.
    """
    if list(patterns) == [ROOT]:
        return {}
    prefixes = {module: "" if name == "model" else name for name, module in modules.items()}
    layers = {name: layer for module, prefix in prefixes.items() for name, layer in module.named_modules(prefix=prefix)}
    if patterns:
        chosen = {layer for pattern in patterns for layer in _matching_layers(pattern, layers)}
    else:
        chosen = _default_blocks(list(prefixes))
    nested = {layer for block in chosen for layer in block.modules() if layer is not block}
    chosen -= nested
    uses = Counter(param for layer in set(layers.values()) for param in layer.parameters(recurse=False))
    return {name: layer for name, layer in layers.items() if layer in chosen and _shares_no_parameter(layer, uses)}


def _matching_layers(pattern: str, layers: Mapping[str, nn.Module]) -> list[nn.Module]:
    """The layers that match a pattern and can be blocks. Raises ConfigError if there is none."""
    named = [layer for name, layer in layers.items() if fnmatchcase(name, pattern) or type(layer).__name__ == pattern]
    usable = [layer for layer in named if _has_forward(layer) and _size(layer)]
    if not usable:
        known = {*layers, *(type(layer).__name__ for layer in layers.values())} - {pattern}
        raise ConfigError(
            f"shard_blocks: no layer with weights and a forward has the class or name {pattern}."
            + did_you_mean(pattern, known)
        )
    return usable


def _default_blocks(modules: Sequence[nn.Module]) -> set[nn.Module]:
    """The blocks when no pattern names any. One of over a third of all weights is divided further if it can be."""
    size_limit = sum(map(_size, modules)) / 3
    blocks: set[nn.Module] = set()
    for module in modules:
        blocks.update(list(_list_items(module, size_limit)) or _large_parts(module, size_limit))
    return blocks


def _list_items(module: nn.Module, size_limit: float) -> Iterator[nn.Module]:
    """The outermost layers that are items of a ModuleList or Sequential.

    An item over the limit that has no sibling of its class and size, such as a whole encoder, gives way to those in it.
    """
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    children = [child for child in module.children() if _size(child)]
    siblings = Counter((type(child), _size(child)) for child in children)
    for child in children:
        nested = list(_list_items(child, size_limit))
        is_repeated = siblings[type(child), _size(child)] > 1
        should_divide = bool(nested) and _size(child) > size_limit and not is_repeated
        if is_list and _has_forward(child) and not should_divide:
            yield child
        else:
            yield from nested


def _large_parts(module: nn.Module, size_limit: float) -> Iterator[nn.Module]:
    """The outermost large layers within the limit, and those over it that have no large layer inside."""
    for child in module.children():
        if _size(child) < MIN_LARGE_BLOCK_SIZE:
            continue
        if _has_forward(child) and _size(child) <= size_limit:
            yield child
        elif nested := list(_large_parts(child, size_limit)):
            yield from nested
        elif _has_forward(child):
            yield child


def _size(module: nn.Module) -> int:
    """The number of elements in the module's matrices."""
    return sum(param.numel() for param in module.parameters() if param.ndim > 1)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _shares_no_parameter(block: nn.Module, uses: Counter[nn.Parameter]) -> bool:
    """Whether all `uses` of the block's parameters, counted over the whole model, lie in the block."""
    uses_in_block = Counter(param for layer in block.modules() for param in layer.parameters(recurse=False))
    return all(uses[param] == count for param, count in uses_in_block.items())
