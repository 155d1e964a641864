"""The files of this checkout that lie outside the package."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def app(name):
    """The module of one of the example apps."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, ROOT / "apps" / f"{name}.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
