"""Tells the user's code from a library's, and knows libraries' objects without importing them."""

import sys
import sysconfig
from types import ModuleType

_LIBRARY_PATHS = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")


def is_library(module: str, file: str) -> bool:
    """Whether code is dtrain's, Python's or an installed package's. `file` is empty if it has none."""
    package = module.partition(".")[0]
    installed = file.startswith(_LIBRARY_PATHS) or "site-packages" in file or "dist-packages" in file
    return package == "dtrain" or installed or (not file and package in sys.stdlib_module_names)


def is_user_module(value: object) -> bool:
    """Whether a value is a module of the user's own: their script, or one from a file outside the libraries."""
    if type(value) is not ModuleType:
        return False
    file = vars(value).get("__file__") or ""
    return value.__name__ == "__main__" or (bool(file) and not is_library(value.__name__, file))


def is_opacus(optimizer: object) -> bool:
    """Whether an optimizer is one of Opacus's, or derives from one."""
    return any(base.__module__.startswith("opacus.") for base in type(optimizer).__mro__)


def is_data_frame(value: object) -> bool:
    """Whether a value is a pandas DataFrame. It cannot be one unless pandas has been imported."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)
