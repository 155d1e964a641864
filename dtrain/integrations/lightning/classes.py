"""Lightning's classes, as an object has them. They come from `lightning.pytorch` or from `pytorch_lightning`."""

from importlib import import_module
from types import ModuleType
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def find_base(value: object, name: str) -> type | None:
    """Lightning's class of this name, if the value is an instance of it."""
    bases = type(value).__mro__
    return next((cls for cls in bases if cls.__name__ == name and cls.__module__.startswith(PACKAGES)), None)


def base_of(owner: object) -> Any:
    """LightningModule or LightningDataModule, whichever the object derives from, or else None."""
    return find_base(owner, "LightningModule") or find_base(owner, "LightningDataModule")


def overrides(owner: object, name: str) -> bool:
    """Whether a module or a data module has a method of this name that is not Lightning's own."""
    method = getattr(owner, name, None)
    return callable(method) and getattr(method, "__func__", method) is not getattr(base_of(owner), name, None)


def import_beside(owner: object, path: str = "") -> ModuleType:
    """Import a part of the package that a module's base class is from, such as "trainer.states"."""
    package = next(name for name in PACKAGES if base_of(owner).__module__.startswith(name))
    return import_module(f"{package}.{path}" if path else package)
