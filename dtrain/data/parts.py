"""The sets, samplers and transforms in a source."""

from collections.abc import Mapping
from inspect import isroutine
from typing import Any

from torch.utils.data import DataLoader

FEW = 32  # items in a container that holds parts, not samples


def parts_of(name: str, value: Any, depth: int = 6) -> dict[str, Any]:
    """The sets, samplers and transforms in a source, by name: the objects whose attributes a hook may set."""
    if isinstance(value, list | tuple):
        own, inside = {}, {f"{name}[{i}]": item for i, item in enumerate(value if len(value) <= FEW else ())}
    elif _is_part(value):
        own = {} if isinstance(value, DataLoader) else {name: value}
        inside = {f"{name}.{key}": item for key, item in vars(value).items()}
    else:
        return {}
    for place, item in inside.items() if depth else ():
        own |= parts_of(place, item, depth - 1)
    return own


def _is_part(value: Any) -> bool:
    code = isinstance(value, type) or isroutine(value)
    data = hasattr(type(value), "__array__") or isinstance(value, Mapping)
    works = callable(value) or hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return works and hasattr(value, "__dict__") and not (code or data)
