"""Classifies objects for the walker. Where a class is installed makes no difference."""

import datetime
import re
import sys
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from functools import lru_cache
from io import IOBase
from pathlib import PosixPath, PurePosixPath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GenericAlias,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    UnionType,
)
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dtrain.state.facets import CONTAINERS
from dtrain.utils import private

T = TypeVar("T")


class Kind(Enum):
    """How the walker treats the instances of a class."""

    VALUE = auto()  # immutable and holds no objects, such as a number or a string
    NAMED = auto()  # a class, a module or a member of an enum, which is known by its name
    FUNCTION = auto()
    METHOD = auto()
    CELL = auto()
    WEAK_REFERENCE = auto()
    CONTAINER = auto()
    READ_ONLY_MAPPING = auto()
    ARRAY = auto()  # a tensor too
    INSTANCE = auto()  # all that it holds is in its attributes
    COMPILED = auto()  # only `__reduce_ex__` can tell what it holds
    RESOURCE = auto()  # a file, a lock or a connection: a way to what lies outside the program, and no state
    CONSTANT = auto()  # a library's object that training does not change, and that is too large to look at


PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_OTHER_VALUE_TYPES = {
    range,
    Decimal,
    Fraction,
    re.Pattern,
    torch.dtype,
    torch.device,
    type(...),
    PosixPath,
    PurePosixPath,
}
_OTHER_VALUE_TYPES |= {datetime.date, datetime.time, datetime.timedelta, datetime.datetime, datetime.timezone}
_RESOURCE_MODULES = re.compile(
    r"(threading|queue|socket|ssl|select(ors)?|logging|multiprocessing|concurrent|asyncio|subprocess"
    r"|sqlite3|weakref|contextvars|tempfile|mmap|zipfile|tarfile|csv|http|urllib3|h5py|lmdb|tqdm"
    r"|tensorboard|tensorboardX|wandb|mlflow|optuna|rich|matplotlib|pygame|psutil"
    rf"|torch\.(utils\.tensorboard|distributed|cuda\.streams|futures|profiler)|{private.RESOURCE_MODULES})(\.|$)"
)
_CONSTANT_MODULES = re.compile(
    rf"(pyarrow|tokenizers|sentencepiece|tiktoken|regex|typing|{private.CONSTANT_MODULES})(\.|$)"
)
_PICKLE_ONLY_MODULES = re.compile(r"(pandas|PIL)(\.|$)")  # their attributes are caches, or wrap compiled code
_CALLABLES = np.ufunc, type(np.mean), type(list.append), type(object.__init__), type(lru_cache(len)), property
_VIEWS = KeysView, ValuesView, ItemsView, memoryview, CodeType, UnionType, GenericAlias
_CYTHON_FUNCTIONS = "cython_function_or_method", "fused_cython_function"
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def _cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=4096)(function)


@_cached_by_class
def kind_of(cls: type) -> Kind:
    """Classify a class. The order of the tests matters: the first that matches decides."""
    if cls in PRIMITIVE_TYPES or cls in _OTHER_VALUE_TYPES or issubclass(cls, np.dtype):
        return Kind.VALUE
    if issubclass(cls, np.generic) and not issubclass(cls, np.void):
        return Kind.VALUE
    if issubclass(cls, (type, ModuleType, Enum, *_CALLABLES)):
        return Kind.NAMED
    if cls in (torch.qscheme, torch.layout, torch.memory_format) or cls.__name__ in _CYTHON_FUNCTIONS:
        return Kind.NAMED
    if cls is FunctionType:
        return Kind.FUNCTION
    if issubclass(cls, MethodType | BuiltinFunctionType | MethodWrapperType):
        return Kind.METHOD
    if cls is CellType:
        return Kind.CELL
    if cls is MappingProxyType:
        return Kind.READ_ONLY_MAPPING
    if cls is weakref.ref:
        return Kind.WEAK_REFERENCE
    if issubclass(cls, Tensor | np.ndarray):
        return Kind.ARRAY
    module = str(cls.__module__)
    if _is_resource(cls, module):
        return Kind.RESOURCE
    if _is_constant(cls, module):
        return Kind.CONSTANT
    if _PICKLE_ONLY_MODULES.match(module):
        return Kind.COMPILED
    if compiled_base(cls) in CONTAINERS:
        return Kind.CONTAINER
    return Kind.INSTANCE if compiled_base(cls) in (object, SimpleNamespace) else Kind.COMPILED


def _is_constant(cls: type, module: str) -> bool:
    is_builtin_view = module in ("builtins", "types") and issubclass(cls, _VIEWS)
    return bool(_CONSTANT_MODULES.match(module)) or cls is object or is_builtin_view


def _is_resource(cls: type, module: str) -> bool:
    if issubclass(cls, nn.Module | torch.optim.Optimizer | torch.utils.data.Sampler | torch.Generator):
        return False  # these hold state, even if a module such as torch.distributed defines them
    is_script = module == "torch" and cls.__name__.startswith(("Script", "ParameterDict", "BufferDict", "ModuleDict"))
    return issubclass(cls, IOBase | np.lib.npyio.NpzFile) or is_script or bool(_RESOURCE_MODULES.match(module))


@_cached_by_class
def compiled_base(cls: type) -> Any:
    """Return the nearest base class that is not written in Python, and so may hold more than attributes."""
    for base in cls.__mro__:
        if base.__module__ == "typing":  # Generic, which is compiled in newer Pythons, and holds nothing
            continue
        is_python = base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE
        if not is_python or isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            return base
    return object


def has_state_dict(cls: type) -> bool:
    """Whether a class has `state_dict` and `load_state_dict`. Modules do not count: theirs has only the weights."""
    has_both = callable(getattr(cls, "state_dict", None)) and callable(getattr(cls, "load_state_dict", None))
    return has_both and not issubclass(cls, nn.Module)


def is_iterator_with_getstate(cls: type) -> bool:
    """Whether a class is an iterator that overrides `__getstate__`, as a DataLoader's does in order to raise."""
    return issubclass(cls, Iterator) and cls.__getstate__ is not object.__getstate__


def is_framework_code(code: Any) -> bool:
    """Whether a function or class is from Python, numpy, torch or dtrain, whose globals hold no user state."""
    module = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
    package = str(module).partition(".")[0]
    return package in ("torch", "numpy", "dtrain") or (package in sys.stdlib_module_names and package != "__main__")


def describe_kind(value: Any) -> str:
    """Describe an object for a message, as "an iterator" or "the function f"."""
    name = type(value).__name__
    if isinstance(value, Iterator) and not isinstance(value, IOBase):
        return "an iterator"
    if isinstance(value, type):
        return f"the class {value.__qualname__}"
    if isinstance(value, FunctionType):
        return f"the function {value.__qualname__}"
    article = "an" if name[:1].lower() in "aeiou" else "a"
    return f"{article} {name}"
