"""Finding out which package a class or a function comes from."""

import sys
from typing import Any

from dtrain.utils.libraries import is_library


def package_of(code: Any) -> str:
    """Return the top-level package that defines a class or a function."""
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_installed(code: Any) -> bool:
    """Whether a class or a function comes from an installed library, and not from the user's program."""
    module = str(code.__module__)
    return module != "__main__" and is_library(module, getattr(sys.modules.get(module), "__file__", None) or "")
