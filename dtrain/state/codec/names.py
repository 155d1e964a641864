"""Classes and functions by name. A checkpoint holds no code, and loading one calls only what makes plain values."""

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
PARAMETRIZED = " with parametrized "  # between the name of a layer's class and those of its tensors

# Of Python's own library only these can be named, since much of the rest runs programs or writes files.
_HARMLESS = re.compile(
    r"builtins:(list|tuple|dict|set|frozenset|int|float|complex|str|bool|bytes|bytearray|slice|range|object|Ellipsis"
    r"|iter|reversed|enumerate|zip)|(math|collections|itertools|random|datetime|decimal|fractions|array):[\w.]+"
    r"|functools:partial|types:SimpleNamespace|argparse:Namespace|copyreg:__newobj__|re:RegexFlag"
    rf"|pathlib:(Pure)?PosixPath|{private.HARMLESS_NAMES}"
)
_MAKERS = re.compile(
    r"torch:(Generator|Size|device)|numpy:dtype|numpy\.random\.[\w.]+:\w+"
    r"|pandas[\w.]*:\w*(Index|Array|Dtype|Manager|Placement|Categorical)"
    rf"|pyarrow\.lib:(py_buffer|type_for_alias|chunked_array)|{private.MAKER_NAMES}"
)


def name_of(named: Any) -> Name | None:
    """The name under which another start finds a class, a function or a module, if it can."""
    if isinstance(named, type):
        return _name_of_class(named)
    if isinstance(named, ModuleType):
        candidates = [(named.__name__, "")]
    else:
        module = getattr(named, "__module__", None) or type(named).__module__
        own = getattr(named, "__qualname__", ""), getattr(named, "__name__", str(named).removeprefix("torch."))
        candidates = [(module, name) for name in own if "<" not in name]
    for name in candidates:
        with suppress(LookupError):
            if named is _attribute(name):
                return name
    return None


def _name_of_class(cls: type) -> Name | None:
    if recipe := parametrized.recipe_of(cls):
        base = _name_of_class(recipe[0])
        return base and (base[0], base[1] + PARAMETRIZED + ",".join(recipe[1]))
    name = cls.__module__, cls.__qualname__
    return name if _may_be_named(name) else None


def _may_be_named(name: Name) -> bool:
    package = name[0].partition(".")[0]
    return package == "__main__" or package not in sys.stdlib_module_names or bool(_HARMLESS.fullmatch(":".join(name)))


def look_up(name: Name) -> Any:
    """Raises LookupError unless the program has it. A class need not be its module's attribute of that name."""
    try:
        return _attribute(name)
    except LookupError:
        if not _may_be_named(name):
            raise
        return [cls for cls in _classes() if (cls.__module__, cls.__qualname__) == name][-1]


def _attribute(name: Name) -> Any:
    """Only a part of a package that the program has imported is imported."""
    module, path = name
    package = module.partition(".")[0]
    if not _may_be_named(name):
        raise LookupError(name)
    try:
        if module not in sys.modules and package in sys.modules and "__" not in module:
            importlib.import_module(module)
        found = reduce(getattr, path.split("."), sys.modules[module]) if path else sys.modules[module]
    except (ImportError, AttributeError):
        raise LookupError(name) from None
    home = str(getattr(found, "__module__", None) or package).partition(".")[0]
    if home != package and home.lstrip("_") != package and home in sys.stdlib_module_names:  # it is only imported there
        raise LookupError(name)
    return found


def _classes() -> Iterator[type]:
    """Every class in the process. Those with one base come in the order in which they were defined."""
    seen, waiting = {id(object)}, [object]
    for cls in waiting:
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)
                yield child


def may_be_called(name: Name) -> bool:
    """Whether loading may call it with a checkpoint's arguments."""
    if _HARMLESS.fullmatch(words := ":".join(name)) or _MAKERS.fullmatch(words):
        return True
    return name[0] == "torch" and isinstance(getattr(torch, name[1], None), torch.dtype)


def is_maker(function: Any) -> bool:
    return (name := name_of(function)) is not None and may_be_called(name)


def may_be_made(cls: type) -> bool:
    """Whether loading may make an empty instance and give it attributes."""
    return kind_of(cls) in (Kind.CONTAINER, Kind.INSTANCE, Kind.ARRAY)
