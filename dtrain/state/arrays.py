"""Tensors and numpy arrays of any layout, taken apart into an ArraySpec and bytes, and put together again."""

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
BASE_ARRAY_TYPES = Tensor, nn.Parameter, np.ndarray


class UnreadableArray(Exception):
    """An array whose content cannot be read as bytes. The message says what kind of array it is."""


class ArraySpec(NamedTuple):
    """Everything needed to create an array, apart from its bytes."""

    device: str  # a device's type, or "numpy"
    dtype: Any
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the dimensions in memory, from the outermost
    stored_shape: tuple[int, ...]  # the shape, with 1 for a dimension that repeats by a stride of 0
    requires_grad: bool

    @property
    def nbytes(self) -> int:
        """The bytes in memory, where a broadcast dimension counts unbroadcast."""
        return math.prod(self.stored_shape) * self.dtype.itemsize

    @property
    def expanded_nbytes(self) -> int:
        """The bytes of a contiguous copy, with broadcast dimensions expanded."""
        return math.prod(self.shape) * self.dtype.itemsize


def group_key(cls: type) -> Callable[[Array], Hashable]:
    """Return a key function for arrays of a class. Arrays with equal keys have the same facets and can be joined."""
    if issubclass(cls, np.ndarray):
        return attrgetter("dtype", "flags.writeable")
    return attrgetter("dtype", "device", "layout", "is_nested", "requires_grad", "is_leaf")


def facets_of(array: Array) -> tuple[list[facets.Facet], bool]:
    """Return the facets by which an array holds objects, and whether it has bytes. Raises UnreadableArray."""
    return _numpy_facets(array) if isinstance(array, np.ndarray) else _tensor_facets(array)


def _numpy_facets(array: np.ndarray) -> tuple[list[facets.Facet], bool]:
    if isinstance(array, np.memmap) and array.filename:
        if array.flags.writeable and array.mode != "r":
            raise UnreadableArray("a file that is mapped for writing")
        return [], False
    if array.dtype == object:
        return [facets.Elements()], False
    if array.dtype.hasobject:
        raise UnreadableArray(f"an array of {array.dtype}")
    return [], True


def _tensor_facets(tensor: Tensor) -> tuple[list[facets.Facet], bool]:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return [], False
    if tensor.is_quantized or tensor.is_nested or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UnreadableArray(f"a tensor of a kind of its own ({type(tensor).__name__}, {tensor.dtype})")
    if tensor.layout is not torch.strided:
        return [facets.Sparse()], False
    if isinstance(tensor, nn.Parameter):  # its gradient is recomputed in each step, and so is not state
        return [facets.GradientHooks()], True
    if tensor.requires_grad and tensor.is_leaf:
        return [facets.Gradient()], True
    return [], True


def strides_of(array: Array) -> tuple[int, ...]:
    """Return the strides in bytes, for tensors too."""
    return array.strides if isinstance(array, np.ndarray) else tuple(n * array.itemsize for n in array.stride())


def spec_of(array: Array) -> ArraySpec:
    shape = tuple(array.shape)
    strides = strides_of(array)
    if len(shape) > 1:
        order = tuple(sorted(range(len(shape)), key=lambda dim: -abs(strides[dim])))
    else:
        order = (0,) if shape else ()
    stored_shape = shape
    if 0 in strides:
        stored_shape = tuple(size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))
    if isinstance(array, np.ndarray):
        return ArraySpec("numpy", array.dtype, shape, order, stored_shape, False)
    return ArraySpec(array.device.type, array.dtype, shape, order, stored_shape, array.requires_grad and array.is_leaf)


def contiguous_spec(array: Array) -> ArraySpec:
    """Return the spec that a copy of the array in C order would have."""
    shape = tuple(array.shape)
    return spec_of(array)._replace(order=tuple(range(len(shape))), stored_shape=shape)


def _stored_view(array: Array, spec: ArraySpec) -> Array:
    """Return a view of the elements that the array stores, with its dimensions in the spec's order."""
    unbroadcast: Any = (*(slice(size) for size in spec.stored_shape), ...)
    if isinstance(array, np.ndarray):
        return np.asarray(array)[unbroadcast].transpose(spec.order)
    return array.detach().as_subclass(Tensor)[unbroadcast].permute(spec.order)


def bytes_of(array: Array, spec: ArraySpec) -> Bytes:
    """Return the array's bytes in the spec's order. They are copied only if the array has gaps in memory."""
    view = _stored_view(array, spec)
    if isinstance(view, np.ndarray):
        return np.ascontiguousarray(view).reshape(-1).view(np.uint8)
    return _flat_bytes(view.resolve_conj().resolve_neg().contiguous())


def _flat_bytes(tensor: Tensor) -> Bytes:
    flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return np.from_dlpack(flat) if flat.is_cpu else flat  # `numpy()` would forbid resizing the tensor from then on


def joined_bytes(group: Sequence[Array], shapes: Collection[Any] = ()) -> bytes:
    """Concatenate the bytes of small arrays that have the same `group_key`, each in C order.

    `shapes` are the distinct shapes among them, if the caller knows them.
    """
    if isinstance(group[0], np.ndarray):
        return b"".join(map(np.ndarray.tobytes, group))
    shapes = shapes or set(map(attrgetter("shape"), group))
    with torch.no_grad():
        if len({shape[1:] for shape in shapes}) == 1 and all(shapes):
            joined = torch.cat(list(group))
        elif len(shapes) == 1:
            joined = torch.stack(list(group))
        else:
            joined = torch.cat([tensor.reshape(-1) for tensor in group])
    return _flat_bytes(joined.as_subclass(Tensor).cpu().resolve_conj().resolve_neg().contiguous()).tobytes()


def to_host(part: Bytes) -> Any:
    """Return the bytes in the host's memory, copying them if they are on an accelerator."""
    return part.cpu().numpy() if isinstance(part, Tensor) else part


def empty(spec: ArraySpec, device: torch.device) -> Array:
    """Create an array of zeros with this spec. An array that was on an accelerator is created on `device`."""
    shape = [spec.stored_shape[dim] for dim in spec.order]
    inverse_order = sorted(range(len(spec.order)), key=spec.order.__getitem__)
    if spec.device == "numpy":
        array = np.zeros(shape, spec.dtype)
        # A needless transpose would give a view, which does not own its memory.
        if inverse_order != sorted(inverse_order):
            array = array.transpose(inverse_order)
        return array if spec.stored_shape == spec.shape else np.broadcast_to(array, spec.shape)
    tensor = torch.zeros(shape, dtype=spec.dtype, device="cpu" if spec.device == "cpu" else device).permute(
        inverse_order
    )
    return tensor.expand(spec.shape).detach()


def write(array: Array, spec: ArraySpec, content: bytes | np.ndarray) -> None:
    """Write bytes from `bytes_of` or `joined_bytes` into an array that has the spec's shape and dtype."""
    if not len(content):
        return
    shape = [spec.stored_shape[dim] for dim in spec.order]
    inverse_order = sorted(range(len(spec.order)), key=spec.order.__getitem__)
    unbroadcast: Any = (*(slice(size) for size in spec_of(array).stored_shape), ...)
    if isinstance(array, np.ndarray):
        source = np.frombuffer(content, spec.dtype).reshape(shape).transpose(inverse_order)
        target = np.asarray(array)[unbroadcast]
        if not target.flags.writeable:  # a read-only view, whose memory was changed through another array
            target = np.asarray(_WritableView(target))
        target[...] = source[unbroadcast]
    else:
        raw = torch.frombuffer(bytearray(content) if isinstance(content, bytes) else content, dtype=torch.uint8)
        tensor = raw.view(spec.dtype).view(shape).permute(inverse_order)
        with torch.inference_mode():
            array.detach().as_subclass(Tensor)[unbroadcast].copy_(tensor[unbroadcast])


class _WritableView:
    """Exposes the memory of a read-only numpy array as writable, through the array interface."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (address(array), False)}


def address(array: Array) -> int:
    """Return the memory address of the array's first element."""
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data_ptr()
