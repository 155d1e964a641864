"""Named regions of code, which cost nothing unless a profile is being taken."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

_NO_OP = nullcontext()
marker: Callable[[str], AbstractContextManager[Any]] | None = None  # set by the profiler while it runs


def region(name: str) -> AbstractContextManager[Any]:
    """Time a stretch of your own code: `with dt.region("tokenize"):` makes a row of that name in a profile.

    It does nothing unless a profile is being taken.
    """
    return _NO_OP if marker is None else marker(name)
