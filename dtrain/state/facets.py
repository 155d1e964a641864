"""The ways in which an object holds others: as items, as entries, as attributes, or as `pickle` would be told.

An object has one facet or several: an instance of a subclass of dict has entries and attributes. A facet's contents
are a flat list, in which the keyed ones alternate between key and value.
"""

import copyreg
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from types import CodeType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.utils import private

Contents = list[Any]
# Of the attributes that dtrain and FSDP leave on users' objects
INTERNAL_PREFIXES = "_dtrain_", private.FSDP_ATTRIBUTE_PREFIX


class Facet:
    """Reads and writes one kind of an object's contents, such as its items or its attributes."""

    name = ""  # stored in checkpoints, as part of each path
    keyed = False  # whether the contents alternate between key and value
    mutable = True
    computed = False  # whether the contents are created at each read, and so compare by value

    def read(self, owner: Any) -> Iterable[Any]:
        """Return the contents that the owner has now."""
        raise NotImplementedError

    def read_all(self, owners: Sequence[Any]) -> tuple[list[int], Contents]:
        """Return the length of each owner's contents, and all the contents concatenated."""
        rows = [list(self.read(owner)) for owner in owners]
        return list(map(len, rows)), list(chain.from_iterable(rows))

    def dicts(self, owners: Sequence[Any]) -> Sequence[dict[Any, Any]] | None:
        """Return the built-in dict that holds each owner's contents, or None if they are not held in such dicts."""
        return None

    def write(self, owner: Any, contents: Contents) -> None:
        """Give the owner these contents in place. Raises NotInPlace if only a new object can have them."""
        raise NotInPlace


class NotInPlace(Exception):
    """An object cannot be given other contents in place."""


def pairs(contents: Contents) -> Iterator[tuple[Any, Any]]:
    """Return the (key, value) pairs of a keyed facet's contents."""
    return zip(contents[::2], contents[1::2], strict=True)


def flatten_pairs(entries: Iterable[tuple[Any, Any]]) -> Contents:
    """Return the contents that have these (key, value) pairs. The inverse of `pairs`."""
    return list(chain.from_iterable(entries))


class Items(Facet):
    """The items of a list, tuple, deque or set. The built-in type's methods are called, not a subclass's."""

    def __init__(self, base: Any) -> None:
        self._base = base
        self.mutable = base not in (tuple, frozenset)
        self.name = "member" if base in (set, frozenset) else "item"

    def read(self, owner: Any) -> Iterable[Any]:
        return self._base.__iter__(owner)

    def read_all(self, owners: Sequence[Any]) -> tuple[list[int], Contents]:
        return list(map(self._base.__len__, owners)), list(chain.from_iterable(map(self._base.__iter__, owners)))

    def write(self, owner: Any, contents: Contents) -> None:
        self._base.clear(owner)
        add = self._base.update if self._base is set else self._base.extend
        add(owner, contents)


class Entries(Facet):
    """The entries of a dict, in their order."""

    name = "entry"
    keyed = True

    def __init__(self, base: Any) -> None:
        self._base = base

    def read(self, owner: Any) -> Iterable[Any]:
        return chain.from_iterable(self._base.items(owner))

    def read_all(self, owners: Sequence[Any]) -> tuple[list[int], Contents]:
        entries = chain.from_iterable(map(self._base.items, owners))
        return [2 * size for size in map(dict.__len__, owners)], flatten_pairs(entries)

    def dicts(self, owners: Sequence[Any]) -> Sequence[dict[Any, Any]] | None:
        return owners if type(owners[0]) is dict else None

    def write(self, owner: Any, contents: Contents) -> None:
        self._base.clear(owner)
        for key, value in pairs(contents):
            self._base.__setitem__(owner, key, value)


class ReadOnlyEntries(Facet):
    """The entries of a `MappingProxyType`."""

    name = "read-only entry"
    keyed = True
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        return flatten_pairs(owner.items())


class Attributes(Facet):
    """An instance's `__dict__` and slots, less the names that are `skipped` for it, by its id.

    No `__getattr__` or `__setattr__` of the object's runs, since it may be a proxy, be frozen, or open a file.
    """

    name = "attribute"
    keyed = True

    def __init__(self, cls: type, skipped: Mapping[int, Collection[str]]) -> None:
        self._slots = slots_of(cls)
        self._has_dict = bool(cls.__dictoffset__)
        self._skipped = skipped

    def read(self, owner: Any) -> Iterable[Any]:
        skipped = self._skipped.get(id(owner), ())
        return flatten_pairs(
            (name, value)
            for name, value in self._unfiltered(owner).items()
            if name not in skipped and not str(name).startswith(INTERNAL_PREFIXES)
        )

    def dicts(self, owners: Sequence[Any]) -> Sequence[dict[Any, Any]] | None:
        if self._has_dict and not self._slots and type(owners[0]).__getattribute__ is object.__getattribute__:
            return list(map(vars, owners))
        return None

    def _unfiltered(self, owner: Any) -> dict[str, Any]:
        found = dict(object.__getattribute__(owner, "__dict__")) if self._has_dict else {}
        for name, slot in self._slots.items():
            with suppress(AttributeError):  # it has no value yet
                found[name] = slot.__get__(owner)
        return found

    def write(self, owner: Any, contents: Contents) -> None:
        wanted = dict(pairs(contents))
        present = dict(pairs(list(self.read(owner))))
        instance_dict = object.__getattribute__(owner, "__dict__") if self._has_dict else {}
        for name in present.keys() - wanted.keys():
            if name in self._slots:
                self._slots[name].__delete__(owner)
            else:
                del instance_dict[name]
        for name, value in wanted.items():
            if name in self._slots:
                self._slots[name].__set__(owner, value)
            else:
                instance_dict[name] = value


@cache
def slots_of(cls: type) -> dict[str, Any]:
    """Return the descriptors of a class's slots, by name. A defaultdict's `default_factory` counts as a slot."""
    declaring = (base for base in reversed(cls.__mro__) if "__slots__" in vars(base) or base is defaultdict)
    members = (item for base in declaring for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


class Elements(Facet):
    """The elements of a numpy array of objects."""

    name = "item"

    def read(self, owner: Any) -> Iterable[Any]:
        return np.asarray(owner).ravel().tolist()

    def write(self, owner: Any, contents: Contents) -> None:
        np.asarray(owner)[...] = np.fromiter(contents, object, len(contents)).reshape(owner.shape)


class Gradient(Facet):
    """The gradient of a tensor that the user's own code trains."""

    name = "grad"

    def read(self, owner: Any) -> Iterable[Any]:
        return [owner.grad]

    def write(self, owner: Any, contents: Contents) -> None:
        owner.grad = contents[0]


class GradientHooks(Facet):
    """The table that a parameter's `register_hook` fills."""

    name = "hooks"

    def read(self, owner: Any) -> Iterable[Any]:
        return [private.gradient_hooks(owner)]

    def write(self, owner: Any, contents: Contents) -> None:
        private.set_gradient_hooks(owner, contents[0])


class LayerClass(Facet):
    """A module's class, which a parametrization replaces, as does some code that quantizes or adapts a layer."""

    name = "class"

    def read(self, owner: Any) -> Iterable[Any]:
        return [type(owner)]

    def write(self, owner: Any, contents: Contents) -> None:
        object.__setattr__(owner, "__class__", contents[0])


class StateDict(Facet):
    """The `state_dict` of an object that has one, in place of its attributes."""

    name = "state_dict"
    computed = True

    def read(self, owner: Any) -> Iterable[Any]:
        return [owner.state_dict()]

    def write(self, owner: Any, contents: Contents) -> None:
        owner.load_state_dict(contents[0])


class Sparse(Facet):
    """The layout, shape, indices and values of a sparse tensor."""

    name = "sparse"
    computed = True

    def read(self, owner: Any) -> Iterable[Any]:
        coordinates = owner.detach().to_sparse_coo().coalesce()
        return str(owner.layout), tuple(owner.shape), coordinates.indices(), coordinates.values()

    def make(self, contents: Contents) -> Any:
        layout, shape, indices, values = contents
        instance = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
        return instance.to_sparse(layout=getattr(torch, layout.removeprefix("torch.")))


class Recipe(NamedTuple):
    """The result of an object's `__reduce_ex__`, which says how to create it. Checkpoints store this class's name."""

    constructor: Any
    args: tuple[Any, ...]
    state: Any = None
    items: Sequence[Any] = ()
    entries: Sequence[tuple[Any, Any]] = ()


class Reduced(Facet):
    """The Recipe of an object that keeps its state in compiled code, such as an RNG."""

    name = "part"
    computed = True

    def read(self, owner: Any) -> Iterable[Any]:
        reducer = copyreg.dispatch_table.get(type(owner))
        reduced = reducer(owner) if reducer else owner.__reduce_ex__(4)
        if isinstance(reduced, str):
            raise TypeError("it is pickled by its name")
        recipe = Recipe(*reduced)
        recipe = recipe._replace(items=tuple(recipe.items or ()), entries=tuple(recipe.entries or ()))
        return [self._to_recipes(part) for part in recipe] if _is_pandas(owner) else recipe

    def _to_recipes(self, part: Any) -> Any:
        """Replace pandas' inner objects by recipes too, since pandas changes them in ways that cannot be undone."""
        if _is_pandas(part):
            return Recipe(*self.read(part))
        return _map_container(self._to_recipes, part)

    def _from_recipes(self, part: Any) -> Any:
        """Create the objects for the recipes that `_to_recipes` has put in."""
        return self.make(list(part)) if type(part) is Recipe else _map_container(self._from_recipes, part)

    def make(self, contents: Contents) -> Any:
        """Create a new object from a Recipe's contents, as unpickling would."""
        recipe = Recipe(*contents)
        args = self._from_recipes(recipe.args) if _has_recipes(recipe.args) else recipe.args
        instance = recipe.constructor(*args)
        if recipe.state is not None:
            self._set_state(instance, recipe.state)
        for item in recipe.items:
            instance.append(item)
        for key, value in recipe.entries:
            instance[key] = value
        return instance

    def write(self, owner: Any, contents: Contents) -> None:
        """Set the object's state. What `__setstate__` cannot change stays, so read the object again to check."""
        state = Recipe(*contents).state
        if state is None or _is_pybind11(owner):
            raise NotInPlace
        self._set_state(owner, state)

    def _set_state(self, owner: Any, state: Any) -> None:
        state = self._from_recipes(state) if _is_pandas(owner) else state
        if hasattr(type(owner), "__setstate__"):
            owner.__setstate__(state)
        else:
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            Attributes(type(owner), {}).write(owner, flatten_pairs(((attributes or {}) | slots).items()))


def _is_pandas(value: Any) -> bool:
    is_singleton = type(value).__name__ == "NAType"
    return type(value).__module__.partition(".")[0] == "pandas" and not is_singleton and not callable(value)


def _is_pybind11(value: Any) -> bool:
    """Whether pybind11 made the class. Its `__setstate__` is a constructor, and must not run a second time."""
    return any(base.__name__ == "pybind11_object" for base in type(value).__mro__)


def _has_recipes(part: Any) -> bool:
    if type(part) is dict:
        return any(map(_has_recipes, part.values()))
    if type(part) in (list, tuple):
        return any(map(_has_recipes, part))
    return type(part) is Recipe


def _map_container(function: Any, part: Any) -> Any:
    """Apply a function to the values of a built-in dict, list or tuple. Anything else is returned as it is."""
    if type(part) is dict:
        return {key: function(value) for key, value in part.items()}
    return type(part)(map(function, part)) if type(part) in (list, tuple) else part


class Closure(Facet):
    """The cells of a function's closure."""

    name = "attribute"
    keyed = True
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        return flatten_pairs(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))


class Wrapped(Facet):
    """The function that a decorator wraps."""

    name = "wrapped"
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        return [vars(owner).get("__wrapped__")]


class Referent(Facet):
    """The target of a weak reference."""

    name = "referent"
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        return [owner()]


class Cell(Facet):
    """The value of a closure's variable, if it has one yet."""

    name = "cell"

    def read(self, owner: Any) -> Iterable[Any]:
        with suppress(ValueError):
            return [owner.cell_contents]
        return []

    def write(self, owner: Any, contents: Contents) -> None:
        if contents:
            owner.cell_contents = contents[0]
        else:
            del owner.cell_contents


class Binding(Facet):
    """The object of a bound method, and the method's name."""

    name = "bound"
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        return owner.__self__, getattr(owner, "__func__", owner.__name__)


class Scope(Facet):
    """The values that a function's code can name: its defaults, and the globals that it uses, also in other modules."""

    name = "attribute"
    keyed = True
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        names = sorted(set(names_used(owner.__code__)))
        found = {name: owner.__globals__[name] for name in names if name in owner.__globals__}
        for key, module in [(key, value) for key, value in found.items() if isinstance(value, ModuleType)]:
            found |= {f"{key}.{name}": vars(module)[name] for name in names if name in vars(module)}
        return flatten_pairs([*found.items(), ("defaults", owner.__defaults__), ("keywords", owner.__kwdefaults__)])


def names_used(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that code names, also in its inner functions."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_used(inner)


class Members(Facet):
    """A class's attributes, its methods and its bases."""

    name = "attribute"
    keyed = True
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        found = {"__bases__": owner.__bases__}
        for name, member in vars(owner).items():
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            found[name] = member.fget if isinstance(member, property) else member
        return flatten_pairs(found.items())


class Class(Facet):
    """An instance's class."""

    name = "attribute"
    keyed = True
    mutable = False

    def read(self, owner: Any) -> Iterable[Any]:
        return "__class__", type(owner)


CONTAINERS: dict[type, Facet] = {base: Items(base) for base in (list, tuple, deque, set, frozenset)}
CONTAINERS |= {OrderedDict: Entries(OrderedDict), dict: Entries(dict), defaultdict: Entries(dict)}
