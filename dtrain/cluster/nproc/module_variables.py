"""The variables of the user's own modules, such as `config.SCALE`, which a script may have set since their import."""

import pickle
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from dtrain.utils.libraries import is_user_module

Variables = dict[tuple[str, str], bytes]  # pickled values, by a class's name or "", and the variable's

_ATOMS = type(None), int, float, str, bytes, PurePath, Enum, torch.dtype


def collect() -> dict[str, Variables]:
    """By module, the variables that hold plain data. Those of its classes count too."""
    return {name: _read(module) for name, module in _user_modules()}


def assign(by_module: dict[str, Variables]) -> None:
    """Give the modules that this process has imported the values that `collect` has found in another."""
    for name, module in _user_modules():
        own = _read(module)
        for (class_name, key), pickled in by_module.get(name, {}).items():
            owner = vars(module).get(class_name) if class_name else module
            if owner is not None and own.get((class_name, key)) != pickled:
                setattr(owner, key, pickle.loads(pickled))


def _user_modules() -> Iterator[tuple[str, ModuleType]]:
    for name, module in list(sys.modules.items()):
        if name not in ("__main__", "__mp_main__") and is_user_module(module):
            yield name, module


def _read(module: ModuleType) -> Variables:
    owners: dict[str, Any] = {"": module}
    for name, value in vars(module).items():
        if isinstance(value, type) and value.__module__ == module.__name__ and not issubclass(value, Enum):
            owners[name] = value
    variables = {}
    for class_name, owner in owners.items():
        for key, value in list(vars(owner).items()):
            # What refers to itself, or is of a class that cannot be imported, is no plain data.
            with suppress(RecursionError, pickle.PicklingError, AttributeError):
                if not key.startswith("__") and _is_plain(value):
                    variables[class_name, key] = pickle.dumps(value)
    return variables


def _is_plain(value: Any) -> bool:
    """Whether a value is made of numbers, text and paths, in containers, namespaces and dataclasses."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(type(value)):
        return _is_plain(vars(value)) if hasattr(value, "__dict__") else False
    return isinstance(value, _ATOMS)
