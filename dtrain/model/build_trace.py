"""Records what building a model does to tensors on `meta`, so that it can be repeated later with real ones."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtrain.utils import nests, private, seeding

_SENTINEL_BYTE = 0xA5  # marks a tensor that cannot hold NaN as uninitialised
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__iand__", "__ior__"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}
_CONVERSIONS = {"to", "type", "clone", "contiguous", "half", "bfloat16", "float", "double"}
_WITHOUT_WRITES = {"requires_grad_", "detach_", "share_memory_"}
_REPLACED_ARGUMENTS: Any = Tensor, torch.device, str, torch.Generator


class Call(NamedTuple):
    """One call of a torch function that has made or written tensors on `meta`."""

    number: int
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs)
    results: list[Tensor | None]  # for each tensor that it has returned: that tensor, if its storage is new
    inputs: list["Call"]  # the calls that had last written its arguments
    in_place: bool
    in_reset: bool  # whether the modules' own methods of initialisation stand for it


class BuildTrace(TorchFunctionMode):
    """A context that records the calls which give tensors on `meta` their values. Other tensors are ignored."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = count()
        self._last_writes: dict[int, Call] = {}  # by storage, which the call keeps alive

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        if result is True and func == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            self._record_skipped_initializer(args[0])
        elif func is Tensor.__deepcopy__:
            self._record(Tensor.clone, args[:1], {}, result)
        else:
            self._record(func, args, kwargs or {}, result)
        return result

    def _record_skipped_initializer(self, tensor: Tensor) -> None:
        """Record a call such as `nn.init.trunc_normal_`, which only asks whether its tensor is on `meta`."""
        outer_frames = (frame for frame in _stack() if frame.f_globals is not globals())
        caller = next(frame for frame in outer_frames if frame.f_code.co_name != "__torch_function__")
        if caller.f_globals is vars(nn.init):
            names, _, _, values = inspect.getargvalues(caller)
            function = caller.f_globals[caller.f_code.co_name]
            self._record(function, tuple(values[name] for name in names), {}, tensor)

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "")
        written = [tensor for tensor in _written(name, args, kwargs) if _is_traced(tensor)]
        first = result[0] if isinstance(result, tuple | list) and result else result
        returned = nests.tensors(result) if isinstance(first, Tensor) else []  # `tolist` may give millions of numbers
        if not (written or any(map(_is_traced, returned))):
            return
        given = {private.storage_id(tensor) for tensor in nests.tensors([args, kwargs]) if _is_traced(tensor)}
        results = [t.detach() if _is_traced(t) and private.storage_id(t) not in given else None for t in returned]
        written += [tensor for tensor in results if tensor is not None]
        if not written or (name in _CONVERSIONS and not given):  # a view, or a real tensor, which must not be kept
            return
        # Detached, since `param.data = ...` gives the same object another storage.
        arguments = nests.map_tensors(lambda tensor: tensor.detach() if _is_traced(tensor) else tensor, (args, kwargs))
        inputs = [self._last_writes[storage] for storage in given & self._last_writes.keys()]
        in_place = all(tensor is None for tensor in results)
        in_reset = any(map(_is_reset, _stack()))
        call = Call(next(self._numbers), function, arguments, results, inputs, in_place, in_reset)
        self._last_writes |= {private.storage_id(tensor): call for tensor in written}

    def has(self, tensor: Tensor) -> bool:
        """Whether the tensor was made or written inside the context."""
        return _is_traced(tensor) and private.storage_id(tensor) in self._last_writes

    def last_write(self, tensor: Tensor) -> Call | None:
        """The last call that has given a tensor its values. Copying it, or changing its dtype, does not count."""
        call = self._last_writes[private.storage_id(tensor)] if self.has(tensor) else None
        while call and call.function.__name__ in _CONVERSIONS and len(call.inputs) == 1:
            call = call.inputs[0]
        return call

    def replay(self, tensor: Tensor, seed: int) -> Tensor:
        """Repeat on the CPU the calls that a traced tensor depends on, and return its value. Each has its own seed."""
        storages: dict[int, Any] = {}
        to_real = partial(_on_cpu, storages=storages)
        with seeding.fork_rng(), torch.no_grad(), torch.device("cpu"):
            for call in _with_ancestors(self._last_writes[private.storage_id(tensor)]):
                if call.function.__name__ in _ALLOCATIONS:
                    continue
                seeding.seed(seeding.derive_seed(seed, "traced", call.number))
                args, kwargs = nests.map_instances(_REPLACED_ARGUMENTS, to_real, call.arguments)
                for traced, value in zip(call.results, nests.tensors(call.function(*args, **kwargs)), strict=False):
                    if traced is not None:
                        to_real(traced).copy_(value)
        return to_real(tensor)


def uninitialized(shape: Any, dtype: torch.dtype) -> Tensor:
    """A CPU tensor filled with what no initialiser would choose."""
    value = torch.empty(shape, dtype=dtype, device="cpu")
    if value.is_floating_point():
        value.fill_(math.nan)
    else:
        value.view(-1).view(torch.uint8).fill_(_SENTINEL_BYTE)
    return value


def is_uninitialized(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return bool(tensor.numel()) and bool((tensor.contiguous().view(-1).view(torch.uint8) == _SENTINEL_BYTE).all())


def _is_traced(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.is_meta and value.layout is torch.strided


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch function writes to, as its name tells."""
    is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and name not in _WITHOUT_WRITES:
        return [args[0] if args else kwargs.get("tensor")]
    return [kwargs.get("out")]


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _is_reset(frame: FrameType) -> bool:
    """Whether a frame is a `reset_parameters`, or is in transformers, whose `_init_weights` has the last word."""
    module = str(frame.f_globals.get("__name__"))
    return frame.f_code.co_name in private.RESET_METHODS or module.startswith("transformers.")


def _with_ancestors(last: Call) -> list[Call]:
    """A call and all that it depends on, in their order."""
    found = {}
    pending = [last]
    while pending:
        call = pending.pop()
        if call.number not in found:
            found[call.number] = call
            pending += call.inputs
    return [found[number] for number in sorted(found)]


def _on_cpu(argument: Any, storages: dict[int, Any]) -> Any:
    """What stands for an argument in a replay. Tensors that share a storage on `meta` share one of `storages`."""
    if isinstance(argument, torch.Generator):  # its draws would depend on the order of the replays
        return None
    if not isinstance(argument, Tensor):
        return "cpu" if str(argument) == "meta" else argument
    if not _is_traced(argument):
        return argument
    key = private.storage_id(argument)
    if key not in storages:
        elements = argument.untyped_storage().nbytes() // argument.itemsize
        storages[key] = uninitialized([elements], argument.dtype).untyped_storage()
    view = torch.empty(0, dtype=argument.dtype, device="cpu")
    return view.set_(storages[key], argument.storage_offset(), argument.shape, argument.stride())
