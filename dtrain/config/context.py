"""The nested context that `dt.ctx` opens."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from dtrain.config.opt import Opt

F = TypeVar("F", bound=Callable[..., Any])

_current: ContextVar[Opt] = ContextVar("dtrain.ctx")


@contextmanager
def ctx(**values: Any) -> Iterator[Opt]:
    """Add values to the context of this thread or task: `with dt.ctx(batch_size=64):`. Yields the merged context.

    The innermost value wins, and mappings merge. A Trainer made inside takes those that are settings.
    """
    with replace_ctx(get_ctx() * values):
        yield get_ctx()


@contextmanager
def replace_ctx(context: Opt) -> Iterator[None]:
    """Replace the entire context inside the block, where `ctx` would merge into it."""
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def get_ctx() -> Opt:
    """A copy of the values that the enclosing `dt.ctx` blocks give. In an estimator's methods, it has the settings."""
    return _current.get(Opt()).copy()


def with_ctx(function: F) -> F:
    """A decorator that gives a function the arguments that its caller left out, where the context has their names."""
    signature = inspect.signature(function)
    names = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        passed = signature.bind_partial(*args, **kwargs).arguments
        context = get_ctx()
        from_context = {name: context[name] for name in names if name in context and name not in passed}
        return function(*args, **kwargs, **from_context)

    return cast(F, wrapper)
