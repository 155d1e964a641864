"""Copying, writing and reading state in a form that `torch.load(weights_only=True)` accepts."""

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

# A snapshot holds a numpy array or a deque as a dict with one of these keys.
_ARRAY_KEY = "__ndarray__"
_DEQUE_KEY = "__deque__"


def snapshot(state: Any, place: str = "the state", copies: dict[Any, Any] | None = None) -> Any:
    """Copy a state to the CPU, so that later steps cannot change it. Tensors that are tied stay tied.

    `place` names the state in errors. `copies` is the memo: by `tensor_key`, each tensor's copy and the tensor itself.
    """
    copies = {} if copies is None else copies
    if isinstance(state, Tensor):
        shards.refuse_as_state(state, place)
        key = tensor_key(state)
        if key not in copies:
            copy = state.detach().to("meta" if state.is_meta else "cpu", copy=True)
            copies[key] = copy, state  # the original is kept, or its key might be used again
        return copies[key][0]
    if state is None or type(state) in (bool, int, float, complex, str, bytes):
        return state
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, np.ndarray) and state.dtype.kind in "biufc":
        return {_ARRAY_KEY: (torch.from_numpy(state.flatten().view(np.uint8)), state.dtype.str, state.shape)}
    if isinstance(state, str | PurePath):
        return "".join(str(state))  # an exact str, even of a subclass
    if isinstance(state, Mapping):
        return {snapshot(key, place): snapshot(value, f"{place}[{key!r}]", copies) for key, value in state.items()}
    if isinstance(state, deque):
        return {_DEQUE_KEY: (snapshot(list(state), place, copies), state.maxlen)}
    if type(state) is tuple and set(map(type, state)) == {int}:  # such as the 625 of Python's RNG state
        return state
    for kind in (list, tuple, set):
        if isinstance(state, kind):
            return kind(snapshot(item, place, copies) for item in state)
    if isinstance(state, torch.dtype | torch.device):
        return state
    raise ConfigError(
        f"{place} is a {type(state).__name__}, which cannot be saved. Use tensors, numbers, text and lists."
    )


def tensor_key(tensor: Tensor) -> Any:
    """A key that tied tensors share: their memory and layout, or the id of one that has no address of its own."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    address = tensor.data_ptr() if is_ordinary else 0  # an empty tensor has 0 too
    return (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()) if address else id(tensor)


def decode_snapshot(state: Any) -> Any:
    """Turn the numpy arrays and deques that `snapshot` has encoded back into themselves."""
    if isinstance(state, dict):
        if _ARRAY_KEY in state:
            content, dtype, shape = state[_ARRAY_KEY]
            return content.numpy().view(dtype).reshape(shape).copy()
        if _DEQUE_KEY in state:
            return deque(*decode_snapshot(state[_DEQUE_KEY]))
        return {key: decode_snapshot(value) for key, value in state.items()}
    return type(state)(map(decode_snapshot, state)) if type(state) in (list, tuple) else state


def bytes_to_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def write(content: Any, path: Path, after_each_chunk: Callable[[], None] = lambda: None) -> None:
    """Write a file as `torch.save` does, but raise the system's own OSError if that fails."""
    if isinstance(content, Tensor):  # a view would be saved with all of its storage
        is_partial_view = content.untyped_storage().nbytes() != content.nbytes
        content = content.detach().to("cpu", copy=is_partial_view)

    def write_chunk(chunk: bytes) -> None:
        file.write(chunk)
        after_each_chunk()

    with path.open("wb") as file:
        sink: Any = SimpleNamespace(write=write_chunk, flush=file.flush)
        try:
            torch.save(content, sink)
        except RuntimeError as error:  # torch hides the system's error behind its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read(path: Path, mmap: bool = False, verify: bool = True) -> Any:
    """Load a file of `torch.save` onto the CPU. Raises ValueError, with the cause, if it is damaged or holds code."""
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
