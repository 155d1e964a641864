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
from dtrain.hooks import ARGUMENTS, Hook
from dtrain.state.kinds import declares_state
from dtrain.utils import seeding

_KINDS = defaultdict, Counter, OrderedDict, list, tuple, set, frozenset, deque, dict, int, float, str
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}


def load(state: Mapping[str, Any], estimator: Estimator, hooks: Mapping[str, Hook]) -> None:
    """Into objects that are as the start has built them."""
    owners: dict[str, Any] = {"self": estimator, **named_layers(estimator), **hooks}
    for (name, key), form in state["grown"].items():
        if name in owners:
            owners[name].register_buffer(key, form and torch.zeros(form[0], dtype=form[1], device=estimator.device))
    for (name, key), encoded in state["values"].items():
        owner = owners[name] if name in owners else _part_of_data(estimator, name)
        if owner is not None:
            first, arguments = vars(owner).get(key), vars(owner).get(ARGUMENTS, ())
            if repr(first) not in arguments or repr(first) in state["arguments"].get(name, ()):
                vars(owner)[key] = _decoded(encoded, first, estimator.device)


def _part_of_data(estimator: Estimator, name: str) -> Any:
    """By a name such as "data.valid noisy.datasets[0].transform"."""
    if not (match := re.fullmatch(r"(data\.\w+)(?: ([^.\[]+))?(.*)", name)):
        return None
    part = estimator.data.roots.get(match[1])
    try:
        part = part[match[2]] if part and match[2] else part
        for attribute, index in re.findall(r"\.(\w+)|\[(\d+)\]", match[3]):
            part = vars(part)[attribute] if attribute else part[int(index)]  # type: ignore[index]
    except (LookupError, TypeError):
        return None
    return part


def _decoded(encoded: Any, now: Any, device: torch.device) -> Any:
    """Where it can, it is `now` itself, changed, so that whatever else refers to that follows."""
    kind, content = encoded
    if kind in ("large", "same"):
        return now
    if kind == "enum":
        return type(now)[content] if isinstance(now, Enum) else now
    if kind in ("is", "path"):
        return Path(content) if kind == "path" else content
    if kind == "tensor":
        tensor, where, needs_grad = content
        if isinstance(now, Tensor) and (now.shape, now.dtype) == (tensor.shape, tensor.dtype) and now.is_contiguous():
            now.detach().copy_(tensor)
            return now
        return tensor.to("cpu" if where == "cpu" else device, copy=True).requires_grad_(needs_grad)
    if kind == "array":
        if (
            isinstance(now, np.ndarray)
            and now.flags.writeable
            and (now.shape, now.dtype) == (content.shape, content.dtype)
        ):
            now[...] = content
            return now
        return content
    present = _parts(now)
    parts = {key: _decoded(item, present.get(key), device) for key, item in content}
    return _filled_object(now, parts) if kind == "object" else _filled_container(kind[0], kind[1], now, parts)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict | list | tuple | deque):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if type(value) in seeding.GENERATORS:
        return {"state": seeding.state_of(value)}
    return {"state": value.state_dict()} if hasattr(value, "state_dict") else dict(getattr(value, "__dict__", {}))


def _filled_object(now: Any, parts: dict[Any, Any]) -> Any:
    if type(now) in seeding.GENERATORS:
        seeding.restore(now, parts["state"])
    elif declares_state(type(now)) or isinstance(now, torch.nn.Module):
        now.load_state_dict(parts["state"])
    elif hasattr(now, "__dict__"):
        vars(now).clear()
        vars(now).update(parts)
    return now


def _filled_container(name: str, detail: Any, now: Any, parts: dict[Any, Any]) -> Any:
    """`detail` is a deque's `maxlen`, or the name of a defaultdict's factory."""
    kind, items = _BY_NAME[name], list(parts.values())
    if kind in (tuple, frozenset):
        return type(now)(*items) if len(getattr(now, "_fields", ())) == len(items) > 0 else kind(items)
    if not isinstance(now, kind) or getattr(now, "maxlen", detail) != detail:
        now = deque(maxlen=detail) if kind is deque else kind(_BY_NAME[detail]) if detail else kind()
    now.clear()
    if isinstance(now, dict):
        for key, item in parts.items():
            now[key] = item
    elif kind is set:
        now.update(items)
    else:
        now.extend(items)
    return now
