"""Wrapping a method of a user's object for as long as a run lasts."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Send calls of a method to `wrapper(method, *args, **kwargs)` until `undo` closes.

    The method's signature and the owner's class stay as they are.
    """
    attributes = vars(owner)
    method = getattr(owner, name)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, method)
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = update_wrapper(partial(wrapper, method), method)
