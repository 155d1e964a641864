"""Compiling the model alone, in place, so that it keeps its keys and its type. Its graph may break."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from dtrain.utils import private


class CompiledModel:
    """Compiles the model, or each module of a ModuleDict, for the calls inside `running`.

    Shapes are fixed, since the kernels for changing ones depend on which came first. If torch cannot compile a call,
    it is made eagerly, and `on_failure` gets the error.
    """

    def __init__(self, model: nn.Module, autotune: bool, on_failure: Callable[[Exception], None]) -> None:
        self._options: dict[str, Any] = {"max_autotune": autotune}
        self._on_failure = on_failure
        self._has_failed = False
        torch.compiler.reset()  # or earlier runs' graphs would count towards Dynamo's limit
        parts = model.values() if isinstance(model, nn.ModuleDict) else [model]
        self._calls = {part: self._compile(private.plain_call(part)) for part in parts}

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module, call in self._calls.items():
                undo.enter_context(private.replacing_call(module, call))
            yield

    def _compile(self, call: Callable[..., Any]) -> Callable[..., Any]:
        # Through a function of our own, since torch 2.11 skips a `forward` of torch's, such as Sequential's.
        compiled = torch.compile(lambda *args, **kwargs: call(*args, **kwargs), dynamic=False, options=self._options)

        def compiled_or_eager(*args: Any, **kwargs: Any) -> Any:
            if not self._has_failed:
                try:
                    return compiled(*args, **kwargs)
                except Exception as error:
                    if not private.is_compiler_error(error):
                        raise
                    self._has_failed = True
                    self._on_failure(error)
            return call(*args, **kwargs)

        return compiled_or_eager
