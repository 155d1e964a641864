"""What a Dataset or a transform can reach: its attributes and their parts, and whatever its code names."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from dtrain.libraries import is_library

FEW = 32  # items in a container that holds parts, not samples
_CALLED = "__getitem__", "__getitems__", "__call__", "forward"  # the methods that run without being named
_CODE = FunctionType, MethodType, BuiltinMethodType, staticmethod, classmethod, partial

# The names that some code uses. Of a value that it leads to, only those attributes count. With None, all do.
Names = tuple[str, ...] | None
Part = tuple[Any, Any, Names]  # a key, and its value


def reachable(holder: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Each value with the path to it, the nearest first. Following a call takes none of the depth."""
    level: list[Part] = [("", holder, None)]
    seen: dict[tuple[int, Names], Any] = {}  # it holds the values, so that no id is used again
    for _ in range(depth + 1):
        values, level = level, []
        for path, value, names in values:
            is_code = issubclass(type(value), _CODE)
            if (mark := (id(value), None if is_code else names)) not in seen:
                seen[mark] = value
                yield path, value
                for key, part, own in _of_code(value) if is_code else _of_object(value, names):
                    is_call = is_code or part is value or issubclass(type(part), _CODE)
                    (values if is_call else level).append((f"{path}.{key}", part, own))


def _of_object(value: Any, names: Names) -> Iterator[Part]:
    """The value is asked for no attribute, since it may be a proxy, or open a file when it is."""
    kind = type(value)
    if issubclass(kind, type | ModuleType) and names is None:
        return
    if issubclass(kind, dict | list | tuple) and len(value) <= FEW:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((key, item, names) for key, item in items)
    with suppress(AttributeError):
        yield from _among(object.__getattribute__(value, "__dict__"), names)
    for base in value.__mro__ if issubclass(kind, type) else kind.__mro__:
        for key, member, _ in _among(vars(base), (*_CALLED, *(names or ()))):
            code = member.fget if type(member) is property else member
            yield key, code, names or ()
            if used := _names(code.__func__ if type(code) is classmethod else code):
                yield key, value, used  # as that method's `self`


def _of_code(value: Any) -> Iterator[Part]:
    kind = type(value)
    if issubclass(kind, partial):
        given = {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
        yield from ((key, part, _names(value.func)) for key, part in given.items())
    elif kind is FunctionType:
        names = _names(value)
        yield from _among(value.__globals__, names)
        defaults = dict(enumerate(value.__defaults__ or ())) | (value.__kwdefaults__ or {})
        yield from ((key, default, names) for key, default in defaults.items())
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                yield key, cell.cell_contents, names
    else:
        function = getattr(value, "__func__", None)
        yield "func", function, ()
        yield "self", getattr(value, "__self__", None), _names(function)
    if kind is FunctionType or issubclass(kind, partial):
        yield from _among(vars(value), None)


def _among(space: Mapping[str, Any], names: Names) -> list[Part]:
    return [(key, space[key], names) for key in (list(space) if names is None else names) if key in space]


def _names(function: Any) -> tuple[str, ...]:
    """The globals and attributes in a function of the user's. A library's code would lead through all of it."""
    if type(function) is not FunctionType:
        return ()
    if is_library(str(function.__globals__.get("__name__")), function.__code__.co_filename):
        return ()
    return tuple(dict.fromkeys(_names_in(function.__code__)))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
