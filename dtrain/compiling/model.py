"""Compiling the model alone, in place, so that it keeps its keys and its type. Its graph may break."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn

from dtrain.compiling.blind_spots import careful_tracing, refuse_blind_spots
from dtrain.compiling.limits import MAX_TRACES, Limits
from dtrain.utils import private

# Past Dynamo's limit a model runs eagerly, and after a resume compiled again. So the run's own `Limits` come first.
_RECOMPILE_LIMIT = 2 * MAX_TRACES


class CompiledModel:
    """Compiles the model, or each module of a ModuleDict, for the calls inside `running`.

    Shapes are fixed, since the kernels for changing ones depend on which came first. If torch cannot compile a call,
    it is made eagerly, and `on_failure` gets the error.
    """

    def __init__(self, model: nn.Module, autotune: bool, on_failure: Callable[[Exception], None]) -> None:
        self._options = {"max_autotune": autotune}
        self._on_failure = on_failure
        self._has_failed = False
        self._has_traced = False
        self._hooks: str | None = None
        parts = model.values() if isinstance(model, nn.ModuleDict) else [model]
        self._calls = {part: self._compile(private.plain_call(part)) for part in parts}

    @contextmanager
    def running(self, hooks: str, limits: Limits) -> Iterator[None]:
        """Compile the calls of one pass, and count any trace in `limits`. `hooks` describes the layers' hooks."""
        if hooks != self._hooks:  # Dynamo does not notice a layer's first hook, in this run or since an earlier one
            self._hooks = hooks
            torch.compiler.reset()
        self._has_traced = False
        with ExitStack() as undo:
            undo.enter_context(careful_tracing(recompile_limit=_RECOMPILE_LIMIT))
            for module, call in self._calls.items():
                undo.enter_context(private.replacing_call(module, call))
            yield
        if self._has_traced:
            limits.count_trace()

    def _on_trace(self, guards: Sequence[Any]) -> list[bool]:
        self._has_traced = True
        return refuse_blind_spots(guards)

    def _compile(self, call: Callable[..., Any]) -> Callable[..., Any]:
        # Through a function of our own, since torch 2.11 skips a `forward` of torch's, such as Sequential's.
        compiled = torch.compile(
            lambda *args, **kwargs: call(*args, **kwargs),
            backend=self._compile_graph,
            dynamic=False,
            options={"guard_filter_fn": self._on_trace},
        )

        def compiled_or_eager(*args: Any, **kwargs: Any) -> Any:
            if not self._has_failed:
                try:
                    return compiled(*args, **kwargs)
                except Exception as error:
                    if not private.is_compiler_error(error):
                        raise
                    self._fail(error)
            return call(*args, **kwargs)

        return compiled_or_eager

    def _compile_graph(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """Leave a graph as it is if Inductor fails. The call cannot start again, as its part before a break has run."""
        if not self._has_failed:
            try:
                return private.compile_with_inductor(module, inputs, self._options)
            except Exception as error:
                if not private.is_inductor_error(error):
                    raise
                self._fail(error)
        return module.forward

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        self._on_failure(error)
