"""Tracing a step with Dynamo, and handing each call of its graph to the caller's runner.

Dynamo keeps its graphs for the whole process, so the trials of a study trace once. They hold nothing of any run.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, fx

from dtrain.compiling.blind_spots import careful_tracing, refuse_blind_spots
from dtrain.compiling.traced_graph import TracedGraph, mark_loss
from dtrain.estimator import Estimator, call_step, call_valid_step
from dtrain.metrics.meter import Step
from dtrain.update import Objective

RunGraph = Callable[[TracedGraph, Sequence[Any]], Sequence[Any]]  # from a graph's arguments to its outputs

_runner: ContextVar[RunGraph] = ContextVar("runner")
_graphs: WeakSet[TracedGraph] = WeakSet()  # that Dynamo holds


class DynamoSettings:
    """Sets Dynamo up for tracing steps, from `apply` until `close`."""

    def __init__(self) -> None:
        self._patch = ExitStack()
        self._graphs_allowed_for: int | None = None

    def apply(self) -> None:
        """Dynamo's limits count the graphs of all runs, and each run has `Limits` of its own. So these do not count."""
        if self._graphs_allowed_for == len(_graphs):
            return
        self.close()
        self._graphs_allowed_for = len(_graphs)
        config = torch.compiler.config
        settings = {
            "recompile_limit": config.recompile_limit + len(_graphs),
            "accumulated_recompile_limit": config.accumulated_recompile_limit + len(_graphs),
            "allow_unspec_int_on_nn_module": True,  # so that a layer's counter becomes an input too
        }
        self._patch.enter_context(careful_tracing(**settings))

    def close(self) -> None:
        self._patch.close()
        self._graphs_allowed_for = None


def run_step(runner: RunGraph, estimator: Estimator, inputs: Any, objective: Objective, hooks: str) -> Step | None:
    """Call the step as `call_step` does, but with `runner` computing its tensors.

    Dynamo does not notice a layer's first hook, so `hooks` must change whenever one is added.
    """
    return _run(_step, runner, estimator, inputs, objective.optimizer, objective.function, hooks)


def run_valid_step(runner: RunGraph, estimator: Estimator, inputs: Any, hooks: str) -> Step | None:
    """The same for `valid_step`."""
    return _run(_valid_step, runner, estimator, inputs, hooks)


def _step(estimator: Estimator, inputs: Any, name: str, function: Any, hooks: str) -> Step | None:
    step = call_step(estimator, inputs, name, function) if hooks else None  # reading `hooks` makes a guard of it
    if step is None:
        return None
    # A metric may be a parameter, which the update changes before the meter can copy it.
    metrics = step.metrics and {key: _copy(value) for key, value in step.metrics.items()}
    return Step(mark_loss(step.loss), step.count, metrics, step.output, step.target, step.sample_losses)


def _valid_step(estimator: Estimator, inputs: Any, hooks: str) -> Step | None:
    return call_valid_step(estimator, inputs) if hooks else None


def _copy(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_copy(part) for part in value)
    return value.detach().clone() if isinstance(value, Tensor) else value


def _run(function: Callable[..., Any], runner: RunGraph, *arguments: Any) -> Any:
    token = _runner.set(runner)
    try:
        return _traced(function)(*arguments)
    finally:
        _runner.reset(token)


@cache
def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.allow_in_graph(mark_loss)
    return torch.compile(function, backend=_backend, fullgraph=True, options={"guard_filter_fn": refuse_blind_spots})


def _backend(module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    graph = TracedGraph(module)
    _graphs.add(graph)
    return lambda *arguments: _runner.get()(graph, arguments)
