"""Tensors and numpy arrays of any layout, as a form and bytes."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dtrain.state import facets

Array = Any  # a tensor, or a numpy array
Bytes = Any  # flat: a numpy array of uint8, or such a tensor on an accelerator
PLAIN = Tensor, nn.Parameter, np.ndarray


class Unreadable(Exception):
    """The message says what kind of array it is."""


class Form(NamedTuple):
    """All that it takes to make an array, apart from its bytes."""

    device: str  # a device's type, or "numpy"
    dtype: Any
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the dimensions in memory, from the outermost
    stored: tuple[int, ...]  # the shape, with 1 for a dimension that repeats by a stride of 0
    requires_grad: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored) * self.dtype.itemsize

    @property
    def full_bytes(self) -> int:
        """With what repeats."""
        return math.prod(self.shape) * self.dtype.itemsize


def sort_key(cls: type) -> Callable[[Array], Hashable]:
    """Arrays of one class that are equal by this have the same facets, and their bytes can be joined."""
    if issubclass(cls, np.ndarray):
        return attrgetter("dtype", "flags.writeable")
    return attrgetter("dtype", "device", "layout", "is_nested", "requires_grad", "is_leaf")


def facets_of(array: Array) -> tuple[list[facets.Facet], bool]:
    """The ways in which an array holds objects, and whether it has bytes. Raises Unreadable."""
    if isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename:
            if array.flags.writeable and array.mode != "r":
                raise Unreadable("a file that is mapped for writing")
            return [], False
        if array.dtype.hasobject and array.dtype != object:
            raise Unreadable(f"an array of {array.dtype}")
        return ([facets.Elements()], False) if array.dtype == object else ([], True)
    if array.is_meta or nn.parameter.is_lazy(array):
        return [], False
    if array.is_quantized or array.is_nested or type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Unreadable(f"a tensor of a kind of its own ({type(array).__name__}, {array.dtype})")
    if array.layout is not torch.strided:
        return [facets.Sparse()], False
    if isinstance(array, nn.Parameter):  # whose gradient is made anew in each step
        return [facets.GradientHooks()], True
    return [facets.Gradient()] if array.requires_grad and array.is_leaf else [], True


def strides_of(array: Array) -> tuple[int, ...]:
    """In bytes."""
    return array.strides if isinstance(array, np.ndarray) else tuple(n * array.itemsize for n in array.stride())


def form_of(array: Array) -> Form:
    shape, strides = tuple(array.shape), strides_of(array)
    order = (
        tuple(sorted(range(len(shape)), key=lambda dim: -abs(strides[dim]))) if len(shape) > 1 else (0,)[: len(shape)]
    )
    stored = shape
    if 0 in strides:
        stored = tuple(size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))
    if isinstance(array, np.ndarray):
        return Form("numpy", array.dtype, shape, order, stored, False)
    return Form(array.device.type, array.dtype, shape, order, stored, array.requires_grad and array.is_leaf)


def plain_form(array: Array) -> Form:
    """The form of a copy in C order."""
    shape = tuple(array.shape)
    return form_of(array)._replace(order=tuple(range(len(shape))), stored=shape)


def _stored(array: Array, form: Form) -> Array:
    """A view of what the array stores, with its dimensions in the form's order."""
    once: Any = (*(slice(size) for size in form.stored), ...)
    if isinstance(array, np.ndarray):
        return np.asarray(array)[once].transpose(form.order)
    return array.detach().as_subclass(Tensor)[once].permute(form.order)


def bytes_of(array: Array, form: Form) -> Bytes:
    """Not copied, if it has no gaps in memory."""
    stored = _stored(array, form)
    if isinstance(stored, np.ndarray):
        return np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
    return _flat_bytes(stored.resolve_conj().resolve_neg().contiguous())


def _flat_bytes(tensor: Tensor) -> Bytes:
    flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return np.from_dlpack(flat) if flat.is_cpu else flat  # `numpy()` would forbid resizing the tensor from then on


def joined_bytes(alike: Sequence[Array], shapes: Collection[Any] = ()) -> bytes:
    """Of small arrays that are equal by `sort_key`, each in C order. `shapes` are those that occur, if known."""
    if isinstance(alike[0], np.ndarray):
        return b"".join(map(np.ndarray.tobytes, alike))
    shapes = shapes or set(map(attrgetter("shape"), alike))
    with torch.no_grad():
        if len({shape[1:] for shape in shapes}) == 1 and all(shapes):
            joined = torch.cat(list(alike))
        else:
            joined = torch.stack(list(alike)) if len(shapes) == 1 else torch.cat([part.reshape(-1) for part in alike])
    return _flat_bytes(joined.as_subclass(Tensor).cpu().resolve_conj().resolve_neg().contiguous()).tobytes()


def on_host(part: Bytes) -> Any:
    return part.cpu().numpy() if isinstance(part, Tensor) else part


def empty(form: Form, device: torch.device) -> Array:
    """An array of this form. One that was on an accelerator is made on `device`."""
    shape = [form.stored[dim] for dim in form.order]
    back = sorted(range(len(form.order)), key=form.order.__getitem__)
    if form.device == "numpy":
        array = np.zeros(shape, form.dtype).transpose(back) if back != sorted(back) else np.zeros(shape, form.dtype)
        return array if form.stored == form.shape else np.broadcast_to(array, form.shape)
    tensor = torch.zeros(shape, dtype=form.dtype, device="cpu" if form.device == "cpu" else device).permute(back)
    return tensor.expand(form.shape).detach()


def write(array: Array, form: Form, content: bytes | np.ndarray) -> None:
    """Give an array of the form's shape and dtype the bytes that `bytes_of` or `joined_bytes` gave."""
    if not len(content):
        return
    shape = [form.stored[dim] for dim in form.order]
    back = sorted(range(len(form.order)), key=form.order.__getitem__)
    once: Any = (*(slice(size) for size in form_of(array).stored), ...)
    if isinstance(array, np.ndarray):
        source, target = np.frombuffer(content, form.dtype).reshape(shape).transpose(back), np.asarray(array)[once]
        if not target.flags.writeable:  # a view for reading, of what has been changed through another
            target = np.asarray(_Writable(target))
        target[...] = source[once]
    else:
        raw = torch.frombuffer(bytearray(content) if isinstance(content, bytes) else content, dtype=torch.uint8)
        tensor = raw.view(form.dtype).view(shape).permute(back)
        with torch.inference_mode():
            array.detach().as_subclass(Tensor)[once].copy_(tensor[once])


class _Writable:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (address(array), False)}


def address(array: Array) -> int:
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data_ptr()
