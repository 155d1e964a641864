"""Loading the user's state from a checkpoint of format 2, which had the value of each attribute that had changed."""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.estimator import Estimator, named_layers
from dtrain.hooks import ARGUMENTS_ATTRIBUTE, Hook
from dtrain.state.kinds import has_state_dict
from dtrain.utils import seeding

_BUILTIN_TYPES = defaultdict, Counter, OrderedDict, list, tuple, set, frozenset, deque, dict, int, float, str
_TYPES_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in _BUILTIN_TYPES}


def load(state: Mapping[str, Any], estimator: Estimator, hooks: Mapping[str, Hook]) -> None:
    """Load the state into objects that are still as this start has built them."""
    owners: dict[str, Any] = {"self": estimator, **named_layers(estimator), **hooks}
    for (name, key), spec in state["grown"].items():
        if name in owners:
            buffer = torch.zeros(spec[0], dtype=spec[1], device=estimator.device) if spec else None
            owners[name].register_buffer(key, buffer)
    for (name, key), encoded in state["values"].items():
        owner = owners[name] if name in owners else _find_in_data(estimator, name)
        if owner is not None:
            initial = vars(owner).get(key)
            is_argument = repr(initial) in vars(owner).get(ARGUMENTS_ATTRIBUTE, ())
            is_new_argument = is_argument and repr(initial) not in state["arguments"].get(name, ())
            if not is_new_argument:  # a hook's new argument wins over the saved value
                vars(owner)[key] = _decode(encoded, initial, estimator.device)


def _find_in_data(estimator: Estimator, name: str) -> Any:
    """Return the object with a name such as "data.valid noisy.datasets[0].transform", or None if there is none."""
    match = re.fullmatch(r"(data\.\w+)(?: ([^.\[]+))?(.*)", name)
    if not match:
        return None
    root, set_name, steps = match.groups()
    part = estimator.data.roots.get(root)
    try:
        if part and set_name:
            part = part[set_name]
        for attribute, index in re.findall(r"\.(\w+)|\[(\d+)\]", steps):
            part = vars(part)[attribute] if attribute else part[int(index)]  # type: ignore[index]
    except (LookupError, TypeError):
        return None
    return part


def _decode(encoded: Any, current: Any, device: torch.device) -> Any:
    """Decode a value. If possible it is `current`, changed in place, so that other references see the change."""
    kind, content = encoded
    if kind in ("large", "same"):
        return current
    if kind == "enum":
        return type(current)[content] if isinstance(current, Enum) else current
    if kind == "is":
        return content
    if kind == "path":
        return Path(content)
    if kind == "tensor":
        return _decode_tensor(content, current, device)
    if kind == "array":
        return _decode_array(content, current)
    current_parts = _parts(current)
    parts = {key: _decode(item, current_parts.get(key), device) for key, item in content}
    return _fill_object(current, parts) if kind == "object" else _fill_container(kind[0], kind[1], current, parts)


def _decode_tensor(content: tuple[Tensor, str, bool], current: Any, device: torch.device) -> Tensor:
    saved, device_type, requires_grad = content
    if (
        isinstance(current, Tensor)
        and (current.shape, current.dtype) == (saved.shape, saved.dtype)
        and current.is_contiguous()
    ):
        current.detach().copy_(saved)
        return current
    return saved.to("cpu" if device_type == "cpu" else device, copy=True).requires_grad_(requires_grad)


def _decode_array(saved: np.ndarray, current: Any) -> np.ndarray:
    if (
        isinstance(current, np.ndarray)
        and current.flags.writeable
        and (current.shape, current.dtype) == (saved.shape, saved.dtype)
    ):
        current[...] = saved
        return current
    return saved


def _parts(value: Any) -> dict[Any, Any]:
    """Return what a value holds, by the keys that format 2 used for it."""
    if isinstance(value, dict | list | tuple | deque):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if type(value) in seeding.GENERATOR_TYPES:
        return {"state": seeding.generator_state(value)}
    return {"state": value.state_dict()} if hasattr(value, "state_dict") else dict(getattr(value, "__dict__", {}))


def _fill_object(current: Any, parts: dict[Any, Any]) -> Any:
    if type(current) in seeding.GENERATOR_TYPES:
        seeding.restore_generator(current, parts["state"])
    elif has_state_dict(type(current)) or isinstance(current, torch.nn.Module):
        current.load_state_dict(parts["state"])
    elif hasattr(current, "__dict__"):
        vars(current).clear()
        vars(current).update(parts)
    return current


def _empty_container(kind: Any, detail: Any) -> Any:
    if kind is deque:
        return deque(maxlen=detail)
    return kind(_TYPES_BY_NAME[detail]) if detail else kind()


def _fill_container(name: str, detail: Any, current: Any, parts: dict[Any, Any]) -> Any:
    """Fill `current` with the parts, or a new container if `current` is of another type or cannot be changed.

    `detail` is a deque's `maxlen`, or the name of a defaultdict's factory.
    """
    kind = _TYPES_BY_NAME[name]
    items = list(parts.values())
    if kind in (tuple, frozenset):
        fits_namedtuple = items and len(getattr(current, "_fields", ())) == len(items)
        return type(current)(*items) if fits_namedtuple else kind(items)
    if not isinstance(current, kind) or getattr(current, "maxlen", detail) != detail:
        current = _empty_container(kind, detail)
    current.clear()
    if isinstance(current, dict):
        for key, item in parts.items():
            current[key] = item
    elif kind is set:
        current.update(items)
    else:
        current.extend(items)
    return current
