"""Imports optional libraries, with an error that says how to install one that is missing."""

import importlib
from typing import Any

from dtrain.errors import ConfigError


def require(module: str, purpose: str, packages: str = "") -> Any:
    """Import a library that dtrain does not install by itself, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        fix = f"pip install {packages or module.partition('.')[0]}"
        raise ConfigError(f"{purpose} needs {error.name}, which is not installed. Install it with: {fix}") from None
