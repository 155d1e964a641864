"""This checkout's own files: the example apps, and the tests."""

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


def has_quick_tests(test_file):
    """Whether a file has tests that are marked `quick`, told without importing it."""
    return "pytest.mark.quick" in test_file.read_text()
