"""Classes and functions by name. A checkpoint holds no code, and loading one calls only safe constructors."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from types import ModuleType
from typing import Any

import torch

from dtrain.state.codec import parametrized
from dtrain.state.kinds import Kind, kind_of
from dtrain.utils import private

Name = tuple[str, str]  # a module's, and the name in it
PARAMETRIZED_SEPARATOR = " with parametrized "  # between the name of a layer's class and those of its tensors

# Of Python's own library only these can be named, since much of the rest runs programs or writes files.
_SAFE_STDLIB_NAMES = re.compile(
    r"builtins:(list|tuple|dict|set|frozenset|int|float|complex|str|bool|bytes|bytearray|slice|range|object|Ellipsis"
    r"|iter|reversed|enumerate|zip)|(math|collections|itertools|random|datetime|decimal|fractions|array):[\w.]+"
    r"|functools:partial|types:SimpleNamespace|argparse:Namespace|copyreg:__newobj__|re:RegexFlag"
    rf"|pathlib:(Pure)?PosixPath|{private.SAFE_STDLIB_NAMES}"
)
_SAFE_CONSTRUCTORS = re.compile(
    r"torch:(Generator|Size|device)|numpy:dtype|numpy\.random\.[\w.]+:\w+"
    r"|pandas[\w.]*:\w*(Index|Array|Dtype|Manager|Placement|Categorical)"
    rf"|pyarrow\.lib:(py_buffer|type_for_alias|chunked_array)|{private.SAFE_CONSTRUCTOR_NAMES}"
)


def name_of(named: Any) -> Name | None:
    """Return the name under which another process finds a class, a function or a module, or None if it cannot."""
    if isinstance(named, type):
        return _name_of_class(named)
    if isinstance(named, ModuleType):
        candidates = [(named.__name__, "")]
    else:
        module = getattr(named, "__module__", None) or type(named).__module__
        attributes = getattr(named, "__qualname__", ""), getattr(named, "__name__", str(named).removeprefix("torch."))
        candidates = [(module, name) for name in attributes if "<" not in name]
    for name in candidates:
        with suppress(LookupError):
            if named is _import_name(name):
                return name
    return None


def _name_of_class(cls: type) -> Name | None:
    if description := parametrized.describe_class(cls):
        base, tensor_names = description
        base_name = _name_of_class(base)
        if base_name is None:
            return None
        return base_name[0], base_name[1] + PARAMETRIZED_SEPARATOR + ",".join(tensor_names)
    name = cls.__module__, cls.__qualname__
    return name if _is_allowed_name(name) else None


def _is_allowed_name(name: Name) -> bool:
    package = name[0].partition(".")[0]
    return (
        package == "__main__"
        or package not in sys.stdlib_module_names
        or bool(_SAFE_STDLIB_NAMES.fullmatch(":".join(name)))
    )


def look_up(name: Name) -> Any:
    """Return what a name stands for, or raise LookupError. A class need not be an attribute of its module."""
    try:
        return _import_name(name)
    except LookupError:
        if not _is_allowed_name(name):
            raise
        return [cls for cls in _all_classes() if (cls.__module__, cls.__qualname__) == name][-1]


def _import_name(name: Name) -> Any:
    """Resolve a name as an attribute of its module. A module is imported only if its package already has been."""
    module, path = name
    package = module.partition(".")[0]
    if not _is_allowed_name(name):
        raise LookupError(name)
    try:
        if module not in sys.modules and package in sys.modules and "__" not in module:
            importlib.import_module(module)
        found = reduce(getattr, path.split("."), sys.modules[module]) if path else sys.modules[module]
    except (ImportError, AttributeError):
        raise LookupError(name) from None
    defining_package = str(getattr(found, "__module__", None) or package).partition(".")[0]
    is_reexported = defining_package != package and defining_package.lstrip("_") != package
    if is_reexported and defining_package in sys.stdlib_module_names:
        raise LookupError(name)  # or any module's imports would get round the allowlist
    return found


def _all_classes() -> Iterator[type]:
    """Yield every class in the process. Those with the same base come in the order in which they were defined."""
    seen = {id(object)}
    queue = [object]
    for cls in queue:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                queue.append(child)
                yield child


def is_safe_to_call(name: Name) -> bool:
    """Whether loading may call the named function with arguments from a checkpoint."""
    qualified = ":".join(name)
    if _SAFE_STDLIB_NAMES.fullmatch(qualified) or _SAFE_CONSTRUCTORS.fullmatch(qualified):
        return True
    return name[0] == "torch" and isinstance(getattr(torch, name[1], None), torch.dtype)


def is_safe_constructor(function: Any) -> bool:
    """Whether loading may call this function to create an object."""
    name = name_of(function)
    return name is not None and is_safe_to_call(name)


def is_safe_to_instantiate(cls: type) -> bool:
    """Whether loading may create an empty instance of the class and give it attributes."""
    return kind_of(cls) in (Kind.CONTAINER, Kind.INSTANCE, Kind.ARRAY)
