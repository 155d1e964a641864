"""Detects changes to the user's code, by a digest of each function and of each value that the functions can read.

A library's functions and classes count only by their names.
"""

import importlib.util
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.jit import ScriptFunction, ScriptModule

from dtrain.config.settings import Settings
from dtrain.state import digest, facets, source
from dtrain.state.kinds import Kind, is_framework_code, kind_of
from dtrain.state.walker import ObjectGraph, WalkRules
from dtrain.utils import private
from dtrain.utils.libraries import is_library

UNKNOWN = ""  # in place of a digest
_MODULE_BOOKKEEPING = vars(nn.Module()).keys() - private.MODULE_TABLES  # its mode and its hooks


class CodeDigests:
    """Digests of the values that were added and of all the code that they lead to, by names such as `App.step`.

    Installed packages count as libraries, unless they define one of the `user_objects`. Instances of the classes in
    `stop`, and the attributes of the objects in `outside`, do not count. Of `trained` parameters only the shapes do.
    """

    def __init__(
        self,
        user_objects: Iterable[Any],
        stop: tuple[type, ...] = (),
        outside: Iterable[Any] = (),
        trained: Iterable[Any] = (),
    ) -> None:
        self.digests: dict[str, str] = {}
        self.unknown: dict[str, str] = {}  # the reason, for each name whose digest is UNKNOWN
        codes = (value if isinstance(value, type | FunctionType) else type(value) for value in user_objects)
        self._packages = {str(code.__module__).partition(".")[0] for code in codes if not is_framework_code(code)}
        self._stop = (*stop, nn.Parameter)
        self._trained = set(map(id, trained))
        skipped = {id(value): set(vars(value)) for value in outside}
        self._rules = WalkRules(stop=lambda cls: issubclass(cls, self._stop), skipped=skipped, closures=False)
        self._seen: dict[int, Any] = {}  # by id
        self._files: set[str] = set()
        self._globals: set[tuple[int, str]] = set()  # with the id of their module's namespace
        self._queue: deque[Any] = deque()

    def add(self, name: str, value: Any) -> None:
        """Add one digest for the value, and one for each piece of code that it leads to."""
        self._add_value(name, value)
        while self._queue:
            self._add_code(self._queue.popleft())

    def add_by_attribute(self, name: str, value: Any) -> None:
        """Add an object with a separate digest for each attribute, so that a change can be named."""
        if kind_of(type(value)) is not Kind.INSTANCE or isinstance(value, self._stop):
            self.add(name, value)
            return
        attributes = dict(facets.pairs(list(facets.Attributes(type(value), self._rules.skipped).read(value))))
        if isinstance(value, nn.Module):
            attributes = {key: attribute for key, attribute in attributes.items() if key not in _MODULE_BOOKKEEPING}
            for key in private.MODULE_TABLES:
                attributes |= attributes.pop(key, {})
        self.add(name, [type(value), sorted(attributes) if self.is_user_code(type(value)) else None])
        for key, attribute in attributes.items():
            self.add(f"{name}.{key}", attribute)

    def is_user_code(self, code: type | FunctionType | ModuleType) -> bool:
        """Whether the code is the user's, and not a library's."""
        if isinstance(code, FunctionType):  # a decorator's wrapper claims the module of what it wraps
            return self._is_user_module(str(code.__globals__.get("__name__")), code.__code__.co_filename)
        name = code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
        return self._is_user_module(name, getattr(sys.modules.get(name), "__file__", None) or "")

    def _is_user_module(self, name: str, file: str) -> bool:
        return name.partition(".")[0] in self._packages or not is_library(name, file)

    def _record(self, name: str, part_digest: str, why_unknown: str = "") -> None:
        """Record a digest. A name that is taken gets a number."""
        key = name
        number = 1
        while key in self.digests:
            number += 1
            key = f"{name} ({number})"
        self.digests[key] = part_digest
        if part_digest == UNKNOWN:
            self.unknown[key] = why_unknown

    def _add_value(self, name: str, value: Any) -> None:
        """Record the digest of a value, and queue the classes and functions that it refers to."""
        root = [value] if isinstance(value, self._stop) else value  # the walker enters a root even if it is a `stop`
        graph = ObjectGraph({name: root}, self._rules)
        for group in graph.groups:
            is_code = kind_of(group.cls) in (Kind.FUNCTION, Kind.NAMED)
            if not issubclass(group.cls, self._stop):
                self._enqueue(group.objects if is_code else [group.cls])
        bookkeeping = dict.fromkeys(map(id, graph.instances(nn.Module)), _MODULE_BOOKKEEPING)
        rules = replace(self._rules, skipped={**bookkeeping, **self._rules.skipped})
        frozen = [param.detach() for param in graph.instances(nn.Parameter) if id(param) not in self._trained]
        for script in graph.instances((ScriptFunction, ScriptModule)):  # which the walker does not enter
            self._record(f"the script in {name}", UNKNOWN, f"{graph.name(script)} is TorchScript")
        try:
            self._record(name, digest.of_object([digest.of_object(root, rules, name), frozen], name=name))
        except digest.DigestError as error:
            self._record(name, UNKNOWN, str(error))

    def _enqueue(self, codes: Iterable[Any]) -> None:
        for code in codes:
            if id(code) not in self._seen:
                self._seen[id(code)] = code
                self._queue.append(code)

    def _add_code(self, code: Any) -> None:
        if isinstance(code, ModuleType):
            self._add_module(code.__name__)
        elif isinstance(code, type):
            self._add_class(code)
        elif isinstance(code, Enum):
            self._enqueue([type(code)])
        elif isinstance(code, FunctionType) and self.is_user_code(code):
            self._add_function(code)
        elif hasattr(code, "__wrapped__"):
            self._enqueue([code.__wrapped__])
        elif isinstance(code, FunctionType) and not is_framework_code(code):
            self._add_closure(code)

    def _add_class(self, cls: type) -> None:
        if not self.is_user_code(cls):
            return
        members = dict(facets.pairs(list(facets.Members().read(cls))))
        members = {name: member for name, member in members.items() if self._is_user_written(name, member)}
        bases = [base for base in cls.__bases__ if self.is_user_code(base) or base.__module__ not in ("typing", "abc")]
        factories = [(field.name, field.default_factory) for field in fields(cls)] if is_dataclass(cls) else []
        self._add_value(cls.__name__, [bases, sorted(members), factories])
        for name, member in sorted(members.items()):
            if isinstance(member, FunctionType) and member.__qualname__ == f"{cls.__qualname__}.{name}":
                self._enqueue([member])
            else:
                self._add_value(f"{cls.__name__}.{name}", member.value if isinstance(member, Enum) else member)

    def _is_user_written(self, name: str, member: Any) -> bool:
        """Whether a member is the user's code, and not Python's own addition. Settings count by their values."""
        if name.startswith("_") and name.endswith("_"):
            function = getattr(member, "__wrapped__", member)
            return isinstance(function, FunctionType) and self.is_user_code(function) and not _is_generated(function)
        return not (isinstance(member, type) and issubclass(member, Settings))

    def _add_function(self, function: FunctionType) -> None:
        name = _short_name(function)
        found = source.of_function(function.__code__, function.__code__.co_filename)
        self._record(name, found.digest if found else UNKNOWN, f"the source of {name} cannot be found")
        self._add_closure(function)
        if function.__defaults__ or function.__kwdefaults__:
            self._add_value(f"the defaults of {name}", [function.__defaults__, function.__kwdefaults__])
        if found:
            self._add_globals(function, found.globals)
            self._add_imports(function.__globals__.get("__package__") or "", found.imports)

    def _add_closure(self, function: FunctionType) -> None:
        for name, cell in facets.pairs(list(facets.Closure().read(function))):
            for value in facets.Cell().read(cell):
                self._add_value(f"{name} in {_short_name(function)}", value)

    def _add_globals(self, function: FunctionType, uses: Collection[str]) -> None:
        """Add each global that the function uses. A dotted name is followed through the user's modules."""
        for use in uses:
            namespace = function.__globals__
            names = deque(use.split("."))
            name = names.popleft()
            while names:
                module = namespace.get(name)
                if not (isinstance(module, ModuleType) and self.is_user_code(module) and names[0] in vars(module)):
                    break
                namespace = vars(module)
                name = names.popleft()
            if name in namespace and (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                is_code = kind_of(type(namespace[name])) in (Kind.FUNCTION, Kind.NAMED)  # which has a digest of its own
                self._add_value(f"what {name} names" if is_code else name, namespace[name])

    def _add_imports(self, package: str, imports: Iterable[tuple[int, str]]) -> None:
        for level, name in imports:
            if level == 0 or (package and level <= package.count(".") + 1):
                self._add_module(importlib.util.resolve_name("." * level + name, package))

    def _add_module(self, dotted: str) -> None:
        """Add a module's entire file, since the module is used as a value, or may not have been imported yet."""
        for name, package, file in source.modules_along(dotted):
            if not self._is_user_module(name, file):
                return
            if file not in self._files:
                self._files.add(file)
                found = source.of_file(file) if file.endswith(".py") else None
                self._record(f"the module {name}", found.digest if found else UNKNOWN, f"{name} has no Python source")
                self._add_imports(package, found.imports if found else ())


def changed(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the names whose digests differ. An added or removed part shows as a change of the part that uses it."""
    return [name for name in new if name in old and old[name] != new[name] and UNKNOWN not in (old[name], new[name])]


def _short_name(function: FunctionType) -> str:
    return function.__code__.co_qualname.rpartition("<locals>.")[2]


def _is_generated(function: FunctionType) -> bool:
    """Whether `dataclass` or `namedtuple` generated the function, or Python did for annotations."""
    is_from_namedtuple = str(function.__globals__.get("__name__")).startswith("namedtuple_")
    return is_from_namedtuple or "__create_fn__" in function.__code__.co_qualname or function.__name__ == "__annotate__"
