"""Tells the user's code from a library's, and knows libraries' objects without importing them."""

import sys
import sysconfig

_LIBRARY_PATHS = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")


def is_library(module: str, file: str) -> bool:
    """Whether code is dtrain's, Python's or an installed package's. `file` is empty if it has none."""
    package = module.partition(".")[0]
    installed = file.startswith(_LIBRARY_PATHS) or "site-packages" in file or "dist-packages" in file
    return package == "dtrain" or installed or (not file and package in sys.stdlib_module_names)


def is_data_frame(value: object) -> bool:
    """Whether a value is a pandas DataFrame. It cannot be one unless pandas has been imported."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)
