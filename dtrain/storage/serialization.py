"""States in a form that `torch.load(weights_only=True)` accepts."""

import pickle
import zipfile
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrain.cluster import shards
from dtrain.errors import ConfigError

_ARRAY, _DEQUE = "__ndarray__", "__deque__"


def snapshot(state: Any, place: str = "the state", copies: dict[Any, Any] | None = None) -> Any:
    """A copy on the CPU that later steps cannot change. Tensors that are tied stay tied."""
    copies = {} if copies is None else copies
    if isinstance(state, Tensor):
        shards.refuse_as_state(state, place)
        key = identity(state)
        if key not in copies:
            copy = state.detach().to("meta" if state.is_meta else "cpu", copy=True)
            copies[key] = copy, state  # the original is kept, or its key might be used again
        return copies[key][0]
    if state is None or type(state) in (bool, int, float, complex, str, bytes):
        return state
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, np.ndarray) and state.dtype.kind in "biufc":
        return {_ARRAY: (torch.from_numpy(state.flatten().view(np.uint8)), state.dtype.str, state.shape)}
    if isinstance(state, str | PurePath):
        return "".join(str(state))
    if isinstance(state, Mapping):
        return {snapshot(k, place): snapshot(v, f"{place}[{k!r}]", copies) for k, v in state.items()}
    if isinstance(state, deque):
        return {_DEQUE: (snapshot(list(state), place, copies), state.maxlen)}
    if type(state) is tuple and set(map(type, state)) == {int}:  # such as the 625 of Python's generator
        return state
    for kind in (list, tuple, set):
        if isinstance(state, kind):
            return kind(snapshot(item, place, copies) for item in state)
    if isinstance(state, torch.dtype | torch.device):
        return state
    raise ConfigError(
        f"{place} is a {type(state).__name__}, which cannot be saved. Use tensors, numbers, text and lists."
    )


def identity(tensor: Tensor) -> Any:
    """Only an ordinary tensor has an address of its own: an empty one has 0."""
    address = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.data_ptr()
    return (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()) if address else id(tensor)


def revive(state: Any) -> Any:
    """Undo what `snapshot` did to arrays and deques."""
    if isinstance(state, dict):
        if _ARRAY in state:
            content, dtype, shape = state[_ARRAY]
            return content.numpy().view(dtype).reshape(shape).copy()
        if _DEQUE in state:
            return deque(*revive(state[_DEQUE]))
        return {key: revive(value) for key, value in state.items()}
    return type(state)(map(revive, state)) if type(state) in (list, tuple) else state


def as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def write(content: Any, path: Path, after_each_part: Callable[[], None] = lambda: None) -> None:
    if isinstance(content, Tensor):  # a view would be saved with all that it is a view of
        whole = content.untyped_storage().nbytes() == content.nbytes
        content = content.detach().to("cpu", copy=not whole)

    def write_part(part: bytes) -> None:
        file.write(part)
        after_each_part()

    with path.open("wb") as file:
        sink: Any = SimpleNamespace(write=write_part, flush=file.flush)
        try:
            torch.save(content, sink)
        except RuntimeError as error:  # torch hides the system's error behind its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read(path: Path, mmap: bool = False, verify: bool = True) -> Any:
    """Raises ValueError, with the cause, for a file that is damaged or that holds code."""
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip():
                raise ValueError(f"{path.name} fails its checksum")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise ValueError(f"{path.name} holds code or other objects, which dtrain does not load") from None
    except OSError as error:
        raise ValueError(f"{path.name}: {error.strerror}") from None
    except (zipfile.BadZipFile, RuntimeError, EOFError):
        raise ValueError(f"{path.name} is cut short, or is not a file of torch.save") from None
