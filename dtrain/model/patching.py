"""Putting dtrain between a user's method and its callers, for as long as a run lasts."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any


def wrap(owner: Any, method: str, around: Callable[..., Any], undo: ExitStack) -> None:
    """Calls of the method go to `around(method, *args, **kwargs)`. Its signature, and the owner's class, stay."""
    own, inner = vars(owner), getattr(owner, method)
    undo.callback(own.__setitem__, method, inner) if method in own else undo.callback(own.pop, method)
    own[method] = update_wrapper(partial(around, inner), inner)
